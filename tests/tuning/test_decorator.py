import re
import signal
import time

import numpy as np
import pytest
import torch
from helpers import assert_same, whole
from programs import add
from searches import BLOCKS, QUICK, Scripted, block_of, tuned_add

import tilewright as tw
import tilewright.language as T
from tilewright.autotuner import AutoTuner, set_autotune_inputs


def test_the_fastest_correct_candidate_wins():
    factory, traced = tuned_add(
        [{"block": 0}, {"block": 32, "short": 1}, *BLOCKS],
        ref_prog=np.add,
        executor=Scripted({32: 0.1, 4: 3, 8: 1, 16: 2}),
    )
    kernel = factory(20)
    assert (kernel.config, kernel.latency) == ({"block": 8}, 1) and kernel.ref_latency > 0
    assert_same(kernel(whole(20), whole(20, seed=1)), whole(20) + whole(20, seed=1))
    assert factory(n=20) is kernel and [block for _, block in traced] == [0, 32, 4, 8, 16, 8]


def test_unspecialised_names_share_a_search():
    factory, traced = tuned_add(do_not_specialize=["n"])
    first, second = factory(20), factory(24)
    assert traced[4:] == [(24, first.config["block"])] and second.config == first.config
    assert_same(second(whole(24), whole(24)), whole(24) * 2)


def test_passing_a_tuned_parameter_skips_the_search():
    factory, traced = tuned_add([{"block": 4, "short": 1}, {"block": 8, "short": 1}])
    assert factory(20, 5).config == {"block": 5, "short": 0}
    assert_same(factory(20, short=0)(whole(20), whole(20)), whole(20) * 2)
    assert traced == [(20, 5), (20, 2)]
    assert factory(20).config["short"] == 1


@pytest.mark.parametrize(
    "configs",
    [lambda *args, **keywords: [{"block": args[0] // 2}], lambda n: [{"block": n // 2}], lambda: iter([{"block": 10}])],
)
def test_a_function_can_list_the_candidates(configs):
    assert tuned_add(configs)[0](20, label="x").config == {"block": 10}


def test_a_candidate_may_bring_pass_configs():
    factory, _ = tuned_add([{"block": 4, "pass_configs": {"tl.disable_thread_storage_sync": True}}])
    assert factory(8).prim_func.function.manual_barriers
    assert not factory(8, block=4).prim_func.function.manual_barriers


def test_a_record_that_fits_two_candidates_stands_for_neither(tmp_path):
    def tuned():
        @tw.autotune(configs=configs, ref_prog=lambda: np.ones(1, "f"), do_not_specialize="n", **options)
        @tw.jit(out_idx=-1, target="interpret")
        def factory(n, value=None):
            @T.prim_func
            def main(X: T.Tensor(1)):
                with T.Kernel(1):
                    X[0] = value()

            return main

        return factory

    configs, options = [{"value": lambda: 0}, {"value": lambda: 1}], QUICK | {"tuning_file": tmp_path / "t.json"}
    assert [tuned()(1)()[0] for _ in range(2)] == [1, 1]


def test_schedules_are_searched():
    configs = [{"block": 4}, {"block": 8, "schedule": tw.Schedule(coalesce=False)}]
    executor = Scripted(lambda job: 1 if job.recipe.schedule == tw.Schedule(3, False, store_cache="cs") else 2)
    schedules = {"num_stages": [2, 3], "store_cache": ["ca", "cs"]}
    kernel = tuned_add(configs, schedules=schedules, executor=executor, target="sim:sm_80")[0](8)
    assert len({(block_of(job), job.recipe.schedule) for job in executor.jobs}) == 8
    assert kernel.config == {"block": 8, "schedule": tw.Schedule(3, False, store_cache="cs")}
    assert "st.global.cs" in kernel.get_kernel_source()
    for bad in ({"configs": [{"schedule": {"stages": 2}}]}, {"schedules": {"load_cache": ["fast"]}}):
        with pytest.raises(tw.CompileError, match="is one of"):
            tuned_add(**bad)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_an_argument_updated_in_place_is_updated_once(kind):
    def reference(x, step):
        x += step

    @tw.autotune(configs=[{"block": 8, "slip": 1}, *BLOCKS], ref_prog=reference, **QUICK)
    @tw.jit
    def bump(X, step: T.float32, block, slip=0):
        n = T.const("n")
        X: T.Tensor((n,), T.float32)
        with T.Kernel(T.ceildiv(n, block)) as b:
            for i in T.Parallel(block):
                X[b * block + i] += step + slip

    for n in (20, 33):
        x = kind(whole(n))
        bump(x, 2)
        assert x.tolist() == (whole(n) + 2).tolist()
    assert bump.compile(x, 5).config in BLOCKS and x.tolist() == (whole(33) + 2).tolist()


def test_an_eager_function_compiles_from_sizes_alone():
    @tw.autotune(configs=BLOCKS, ref_prog=lambda x: -x, **QUICK)
    @tw.jit
    def negate(X, block=1):
        n = T.const("n")
        X: T.Tensor((n,), T.float32)
        Y = T.empty((n,), T.float32)
        with T.Kernel(T.ceildiv(n, block)) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = -X[b * block + i]
        return Y

    kernel = negate.compile(n=10)
    assert kernel.config in BLOCKS
    assert_same(kernel(whole(10)), -whole(10))
    assert_same(negate(whole(7)), -whole(7))


def test_where_inputs_come_from():
    seen, supplied = [], []

    def reference(a, b):
        seen.append(a[0])
        return a + b

    def supply(params):
        supplied.append([param.name for param in params])
        return [np.full(param.shape, 7, param.dtype) for param in params]

    factory, _ = tuned_add(ref_prog=reference, supply_prog=supply)
    with set_autotune_inputs([np.full(5, 3, np.float32)] * 2):
        factory(5)
    assert set(seen) == {3}
    factory(6)
    assert set(seen) == {3, 7} and supplied == [["A", "B"]]


def test_inputs_that_cannot_be_generated_are_asked_for():
    tuned = tw.autotune(configs=BLOCKS, **QUICK)(tw.jit(add))
    with pytest.raises(tw.ArgumentError, match="set_autotune_inputs"):
        tuned(T.dynamic("n"))
    out = np.zeros(9, np.float32)
    with set_autotune_inputs(whole(9), whole(9), out):
        assert tuned(T.dynamic("n")).config in BLOCKS
    assert not out.any()


def test_checks_can_be_skipped_or_replaced():
    def off_by_one(outputs, expected):
        np.testing.assert_allclose(outputs[0] + 1, expected[0], atol=1e-5)

    wrong = [{"short": 1}]
    with pytest.raises(tw.CompileError, match=r"all 1 candidates failed.*differs from the reference"):
        tuned_add(wrong, ref_prog=np.add)[0](8)
    assert tuned_add(wrong, ref_prog=np.add, skip_check=True)[0](8).config == wrong[0]
    assert tuned_add([{"short": 0}, *wrong], ref_prog=np.add, manual_check_prog=off_by_one)[0](8).config == wrong[0]


def test_a_candidate_that_hangs_while_it_is_traced_is_skipped(caplog):
    caplog.set_level("INFO", "tilewright")

    def make(block):
        if block == 4:
            assert 0 < signal.setitimer(signal.ITIMER_REAL, 0.01)[0] <= 300  # Its time runs out early.
            time.sleep(600)
        return add(8, block=block)

    tuner = AutoTuner.from_kernel(make, BLOCKS[:2]).set_compile_args(-1, "interpret")
    assert tuner.run(timeout=300, **QUICK).config == {"block": 8}
    assert "it took more than 300 s" in caplog.text


def test_a_search_out_of_time_keeps_the_best_so_far(monkeypatch, caplog):
    monkeypatch.setenv("TILEWRIGHT_TUNING_SECONDS", "0")
    assert tuned_add([{"block": 0}, *({"block": n} for n in range(1, 20))])[0](8).config["block"] <= 9
    assert re.search(r"stopped after \d+ of 20", caplog.text)
    monkeypatch.setenv("TILEWRIGHT_TUNING_SECONDS", "soon")
    with pytest.raises(tw.ArgumentError, match="TILEWRIGHT_TUNING_SECONDS"):
        tuned_add()[0](8)


def test_the_object_form():
    result = (
        AutoTuner.from_kernel(kernel=lambda block=None: add(20, block=block), configs=BLOCKS)
        .set_compile_args(out_idx=[-1], target="auto")
        .set_profile_args(supply_type=tw.TensorSupplyType.Integer, ref_prog=torch.add, backend="cupti")
        .run(executor=Scripted({4: 2, 8: 3, 16: 1}), **QUICK)
    )
    assert (result.config, result.latency) == ({"block": 16}, 1) and result.ref_latency > 0
    assert (
        result.hardware.startswith("cpu:")
        and result.func is result.kernel.prim_func
        and result.libcode == result.kernel.get_kernel_source()
    )
    assert_same(result.kernel(whole(20), whole(20)), whole(20) * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": []}, "one or more dicts"),
        ({"configs": {"block": [4, 8]}}, "one or more dicts"),
        ({"configs": [{"blocks": 4}]}, "`blocks` is not a parameter"),
        ({"configs": lambda m: BLOCKS * m, "ref_prog": 3}, "`ref_prog`"),
        ({"configs": lambda m, k: BLOCKS}, "cannot take the arguments"),
        ({"schedules": {"num_stages": 2}}, "a dict of lists"),
        ({"executor": 4}, "concurrent.futures.Executor"),
        ({"tuning_file": 3}, "expected a path"),
        ({"supply_prog": lambda _: [whole(8)]}, r"takes \(A, B\), and is tuned on 1"),
        ({"supply_prog": lambda _: [lambda: 0] * 2}, "expected tensors and numbers"),
        ({"reps": 4}, "`reps` is not an option"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tuned_add(**options)[0](8)
