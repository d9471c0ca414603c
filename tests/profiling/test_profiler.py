import time
from functools import partial

import numpy as np
import pytest
import torch
from helpers import noise, run_script
from programs import add, matmul

import tilewright as tw
import tilewright.language as T
from tilewright.config import defaults


def supplied(kind, dtype):
    seen = []
    tw.testing.set_random_seed()
    profiler = tw.compile(add(T.dynamic("n"), dtype), -1).get_profiler(tensor_supply_type=kind)
    profiler.do_bench(lambda a, b: seen.append(a), n_warmup=2, n_repeat=3, dynamic_symbolic_constraints={"n": 5000})
    assert len(seen) == 6 and seen[0].dtype == getattr(torch, dtype) and seen[0].shape == (5000,)
    return seen[0].double().numpy()


def test_each_supply_type():
    kinds = tw.TensorSupplyType
    assert set(supplied(kinds.Auto, "int32")) == {-2, -1, 0, 1, 2}
    assert set(supplied(kinds.Integer, "uint8")) == {0, 1, 2}
    assert set(supplied(kinds.Normal, "int8")) == set(supplied(kinds.One, "float16")) == {1}
    assert set(supplied(kinds.Zero, "bfloat16")) == {0}
    for kind, mean, deviation in ((kinds.Auto, 0, 3**-0.5), (kinds.Normal, -1, 1), (kinds.Randn, 0, 1)):
        values = supplied(kind, "float32")
        np.testing.assert_allclose([values.mean(), values.std()], [mean, deviation], atol=0.05)


def test_times_are_summarised_in_milliseconds(monkeypatch):
    profiler, now = tw.compile(add(8), -1).get_profiler(), [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def bench(**options):
        durations = iter([9, 0.001, 0.002, 0.006])
        return profiler.do_bench(lambda *_: now.__setitem__(0, now[0] + next(durations)), rep=8, **options)

    assert bench() == pytest.approx(3)
    assert bench(return_mode="min") == pytest.approx(1)
    assert bench(quantiles=[0.5]) == pytest.approx(2)
    assert bench(quantiles=[0, 1]) == pytest.approx([1, 6])


def test_what_cannot_be_generated_is_named():
    with pytest.raises(tw.ArgumentError, match="cannot generate `A`"):
        tw.compile(add(T.dynamic("n"))).get_profiler().do_bench()
    assert tw.compile(add(8), -1).get_profiler(tw.TensorSupplyType.One)().tolist() == [2] * 8


@pytest.fixture
def ticking(monkeypatch):
    """A function that takes `ms` on a fake clock, and the list of its calls."""
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(calls) / 1e3)
    return (lambda ms: partial(calls.append, ms)), calls


def test_budgets_decide_the_number_of_calls(ticking):
    taking, calls = ticking
    assert tw.profiler.do_bench(taking(7), warmup=20, rep=30, backend="cupti") == pytest.approx(7)
    assert len(calls) == 3 + 5
    calls.clear()
    assert tw.profiler.do_bench(taking(5000)) == pytest.approx(5000)
    assert len(calls) == 2


@pytest.mark.parametrize(("is_gpu_script", "expected"), [(False, 1 + 50 + 200), (True, 1 + 4 + 4)])
def test_counts_are_exact_except_in_gpu_scripts(ticking, monkeypatch, is_gpu_script, expected):
    taking, calls = ticking
    monkeypatch.setattr(defaults, "longest_timing_ms", 1000 if is_gpu_script else float("inf"))
    assert tw.profiler.do_bench(taking(300), _n_warmup=50, _n_repeat=200) == pytest.approx(300)
    assert len(calls) == expected


@pytest.mark.parametrize("option", [{"rep": -1}, {"warmup": "1"}, {"backend": "x"}, {"return_mode": "x"}])
def test_bad_timing_options_are_named(option):
    with pytest.raises(tw.ArgumentError, match=f"`{next(iter(option))}`"):
        tw.profiler.do_bench(list, **option)


def test_a_reference_gets_the_arrays_it_is_written_for(target):
    profiler = tw.compile(matmul(40, 24, 33, dtype="float16"), -1, target=target).get_profiler()
    profiler.assert_allclose(lambda a, b: a.float() @ b.float(), atol=1e-5, max_mismatched_ratio=0)
    profiler.assert_allclose(lambda a, b: a.astype(np.float32) @ b.astype(np.float32))
    kinds = []
    assert profiler.run_once(lambda a, b: kinds.append(type(a)) or np.var(np.maximum(a, 0)).shape) == ()
    assert profiler.run_once(lambda a, b: kinds.append(type(a)) or a.dim()) == 2
    assert profiler.run_once(lambda a, b: kinds.append(type(a)) or a.astype("f").ndim) == 2
    assert kinds == [np.ndarray, torch.Tensor, torch.Tensor, np.ndarray]
    with pytest.raises(NameError):
        profiler.run_once(lambda a, b: a.astype(misspelt))  # noqa: F821
    with pytest.raises(AssertionError, match="output 0 differs from the reference"):
        profiler.assert_allclose(lambda a, b: -a.float() @ b.float())
    with pytest.raises(tw.Error, match="has dtype float32, and the reference has float16"):
        profiler.assert_allclose(lambda a, b: a @ b)
    with pytest.raises(tw.Error, match="1 outputs, and the reference has 2"):
        profiler.assert_allclose(lambda a, b: (a, b))


def test_every_element_must_agree_unless_a_share_is_excused():
    profiler, inputs = tw.compile(add(200), -1).get_profiler(), [noise(200), noise(200, seed=1)]

    def wrong_in(count):
        return lambda a, b: a + b + (np.arange(200) < count)

    with pytest.raises(AssertionError, match="1 of 200"):
        profiler.assert_allclose(wrong_in(1), inputs)
    profiler.assert_allclose(wrong_in(2), inputs, max_mismatched_ratio=0.01)
    with pytest.raises(AssertionError, match="3 of 200"):
        profiler.assert_allclose(wrong_in(3), inputs, max_mismatched_ratio=0.01)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_no_share_excuses_a_nan_or_an_infinity(special):
    ones, spoiled = np.ones((2, 300_000))
    spoiled[[0, -1]] = 2, special
    for a, b in ((spoiled, ones), (ones, spoiled)):
        with pytest.raises(AssertionError, match=r"in 2 of 300000 elements: at \[299999\]"):
            tw.testing.assert_close(a, b, max_mismatched_ratio=1)


def test_zeros_do_not_pass_for_small_results():
    weights = np.full(4096, 1 / 4096)
    with pytest.raises(AssertionError, match="4096 of 4096"):
        tw.testing.assert_close(weights * 0, weights)
    tw.testing.assert_close(weights * 0, weights, atol=1e-3)
    tw.testing.assert_close(weights * 1.05, weights)
    tw.testing.assert_close(weights, weights * 0)


@pytest.mark.parametrize("length", [4096, 50_000])
def test_one_large_row_does_not_let_zeros_pass_for_the_others(length):
    weights = np.full((8, length), 1 / length)
    weights[0] = np.arange(length) == 0
    with pytest.raises(AssertionError, match=rf"in {7 * length} of .* at \[1, 0\]"):
        tw.testing.assert_close(weights * (np.arange(8) == 0)[:, None], weights)
    tw.testing.assert_close(weights * 1.05 - 0.05 * (weights == 1), weights)


def test_what_is_left_of_a_cancellation_is_no_small_result():
    tw.testing.assert_close(np.float32([1e-8, -2e-8]), np.float32([3e-9, 1e-8]))
    for shape in ((64, 1), (4, 64)):
        sums = np.ones(shape)
        sums[0] = 1e-4 if shape[1] == 1 else 1e-7
        tw.testing.assert_close(sums + 5e-4, sums)


def test_integers_must_be_equal_unless_a_tolerance_is_given():
    profiler, inputs = tw.compile(add(4, "int32"), -1).get_profiler(), [np.full(4, 500, np.int32)] * 2
    with pytest.raises(AssertionError, match="it is 1000"):
        profiler.assert_allclose(lambda a, b: a + b + 1, inputs)
    profiler.assert_allclose(lambda a, b: a + b + 1, inputs, atol=1)
    with pytest.raises(AssertionError):
        tw.testing.assert_close(torch.tensor([1 << 60]), torch.tensor([(1 << 60) + 1]))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda a, b: None, "the reference has 0"),
        (lambda a, b: [None], "nothing was compared"),
        (lambda a, b: (a + b)[None], "has shape"),
        (lambda a, b: (a + b)[:1], "has shape"),
    ],
)
def test_a_reference_must_cover_the_outputs(reference, message):
    with pytest.raises(AssertionError, match=message):
        tw.compile(add(4), -1, target="interpret").get_profiler(tw.TensorSupplyType.One).assert_allclose(reference)


def test_what_is_written_beside_an_output_is_checked_unless_it_is_workspace():
    @T.prim_func
    def step(State: T.Tensor(4), Old: T.Tensor(4)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Old[i] = State[i]
                State[i] += 1

    def advancing(by):
        return lambda state: (old := state.copy(), np.add(old, by, out=state))[0]

    profiler, inputs = tw.compile(step, -1, target="interpret").get_profiler(), [noise(4)]
    for reference in (advancing(1), np.copy, lambda state: (state, state + 1)):
        profiler.assert_allclose(reference, inputs)
    for reference in (advancing(2), lambda state: (state, state + 2)):
        with pytest.raises(AssertionError, match="output 1 differs"):
            profiler.assert_allclose(reference, inputs)


def test_a_tensor_written_through_a_pointer_is_checked():
    @T.prim_func
    def bump(address: T.ptr):
        with T.Kernel(1):
            T.make_tensor(address, (1,), T.float32)[0] += 1

    profiler, x = tw.compile(bump, target="interpret").get_profiler(), noise(1)
    profiler.assert_allclose(lambda x: x + 1, [x])
    with pytest.raises(AssertionError, match="output 0 differs"):
        profiler.assert_allclose(lambda x: None, [x])
    with pytest.raises(AssertionError, match="nothing was compared"):
        profiler.assert_allclose(lambda x: None, [x.ctypes.data])


def test_a_kernel_with_no_outputs_is_judged_by_what_it_writes():
    profiler, inputs = tw.compile(add(8), target="interpret").get_profiler(), [noise(8, seed=n) for n in range(3)]
    profiler.assert_allclose(lambda a, b, c: np.copyto(c, a + b), inputs)
    profiler.assert_allclose(lambda a, b, c: np.add(a, b, out=c), inputs)
    for wrong in (lambda a, b, c: np.copyto(c, a - b), lambda a, b, c: None):
        with pytest.raises(AssertionError, match="output 0 differs"):
            profiler.assert_allclose(wrong, inputs)


def test_a_reference_may_overwrite_its_inputs():
    profiler = tw.compile(add(8), -1, target="interpret").get_profiler()
    profiler.assert_allclose(lambda a, b: np.add(a, b, out=a))


def test_manual_checks_and_single_runs():
    profiler, seen = tw.compile(add(4), -1).get_profiler(tw.TensorSupplyType.One), []
    profiler.manual_assert_close(lambda a, b: a - b, manual_check_prog=lambda *lists: seen.extend(lists))
    assert [[output.tolist() for output in outputs] for outputs in seen] == [[[2] * 4], [[0] * 4]]
    assert profiler.run_once().tolist() == [2] * 4
    assert profiler.run_once(lambda a, b: a * 5).tolist() == [5] * 4
    with pytest.raises(tw.ArgumentError, match="manual_check_prog"):
        profiler.manual_assert_close(np.add)
    profiler.manual_assert_close(np.add, manual_check_prog=np.allclose)
    with pytest.raises(AssertionError, match="returned False"):
        profiler.manual_assert_close(np.subtract, manual_check_prog=np.allclose)


def test_consistency_covers_what_is_written_in_place():
    profiler, runs = tw.compile(add(4)).get_profiler(), iter(range(99))
    profiler.assert_consistent(repeat=3)
    profiler.func = lambda a, b, c: c.fill_(next(runs) // 2) is None or []
    with pytest.raises(AssertionError, match="run 3 differs from the first run"):
        profiler.assert_consistent()


def test_a_supply_makes_a_new_tensor_for_each_parameter():
    supply = tw.profiler.get_tensor_supply(tw.TensorSupplyType.Randn)
    a, b, _ = map(supply, tw.compile(add(50, "bfloat16")).params)
    assert (a.shape, a.dtype) == ((50,), torch.bfloat16) and not torch.equal(a, b)
    with pytest.raises(tw.ArgumentError, match="cannot generate `A`"):
        supply(tw.compile(add(T.dynamic("n"))).params[0])


def test_numpy_alone_is_enough(tmp_path):
    source = """
        import sys
        import tilewright as tw
        import tilewright.language as T

        print([name for name in ("torch", "ml_dtypes", "click", "tilewright.autotuner", "tilewright.compat")
               if name in sys.modules])

        @tw.autotune(configs=[{"block": 2}, {"block": 4}], ref_prog=lambda x: x * 2, rep=1, warmup=1)
        @tw.jit(out_idx=-1)
        def double(n, block=1):
            @T.prim_func
            def main(X: T.Tensor((n,)), Y: T.Tensor((n,))):
                with T.Kernel(n // block) as b:
                    for i in T.Parallel(block):
                        Y[b * block + i] = X[b * block + i] * 2
            return main

        double(8).get_profiler().assert_allclose(lambda x: x + x)
        print(type(double(8).get_profiler()()).__name__, "torch" in sys.modules)
    """
    assert run_script(tmp_path, source).splitlines() == ["[]", "ndarray False"]
