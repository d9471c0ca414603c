"""Tuning does not change results. In each search here the wrong candidate is the fastest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, noise, whole
from searches import QUICK, Scripted, block_of, tuned_add

import tilewright as tw
import tilewright.language as T
from tilewright.autotuner import AutoTuner
from tilewright.tuning import file, search
from tilewright.tuning.candidates import digest

RIGHT, ALSO_RIGHT, WRONG = {"block": 4}, {"block": 8}, {"block": 16, "short": 0.01}


def larger_is_faster():
    return Scripted(lambda job: 1 / block_of(job))


def tune(configs, **options):
    return tuned_add(configs, "interpret", **{"executor": larger_is_faster()} | options)[0](20).config


@pytest.mark.parametrize(
    ("configs", "winner"),
    [([RIGHT, WRONG], RIGHT), ([WRONG, RIGHT, ALSO_RIGHT], ALSO_RIGHT), ([{"block": 0}, RIGHT, WRONG], RIGHT)],
)
def test_the_majority_is_right_or_else_the_first(configs, winner, caplog):
    assert tune(configs) == winner
    assert f"dropped {WRONG}: its results differ from those of {RIGHT}" in caplog.text and "20 of 20" in caplog.text


def test_the_caller_may_loosen_or_skip_the_comparison():
    assert tune([RIGHT, WRONG], atol=0.1) == tune([RIGHT, WRONG], skip_check=True) == WRONG


def test_a_candidate_with_the_same_code_as_another_has_its_vote():
    with ThreadPoolExecutor(1) as in_order:
        assert tuned_add([WRONG, RIGHT, RIGHT | {"label": 1}], executor=in_order)[0](20).config == RIGHT


def test_those_measured_before_an_interruption_have_their_votes():
    def script(job):
        if block_of(job) == 16:
            raise KeyboardInterrupt
        return 1

    with pytest.raises(KeyboardInterrupt):
        tune([RIGHT, WRONG], executor=Scripted(script))
    assert search._in_process and tune([RIGHT, WRONG]) == RIGHT


@pytest.mark.parametrize("reference", [None, lambda x, y: np.copyto(y, x * 2)])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_wrong_candidate_shows_in_a_warm_up_on_zeros(dtype, reference):
    @tw.autotune(configs=[RIGHT, {"block": 16}], executor=larger_is_faster(), ref_prog=reference, **QUICK)
    @tw.jit(target="interpret")
    def double(X: T.Tensor(20, dtype), Y: T.Tensor(20, dtype), block):
        with T.Kernel(20 // block) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * 2

    double(*np.zeros((2, 20), dtype))
    double(whole(20, dtype), y := np.zeros(20, dtype))
    assert_same(y, whole(20, dtype) * 2)


def test_a_wrong_candidate_shows_where_generated_inputs_give_nan():
    def log_product(block):
        @T.prim_func
        def main(X: T.Tensor(20), Y: T.Tensor(1)):
            with T.Kernel(1):
                Y[0] = 0
                for b in T.serial(20 // block):
                    for i in T.Parallel(block):
                        T.atomic_add(Y[0], T.log(X[b * block + i]))

        return main

    tuner = AutoTuner(log_product, [RIGHT, {"block": 16}]).set_compile_args(-1, "interpret")
    assert tuner.run(executor=larger_is_faster(), **QUICK).config == RIGHT


def test_workspaces_may_differ_but_not_the_results_beside_them():
    def staged(block):
        @T.prim_func
        def main(X: T.Tensor(24), Work: T.Tensor(block), Y: T.Tensor(24)):
            with T.Kernel(1):
                for b in T.serial(24 // block):
                    for i in T.Parallel(block):
                        Work[i] = X[b * block + i] + 1
                    T.copy(Work, Y[b * block])

        return main

    tuner = AutoTuner(staged, [RIGHT, ALSO_RIGHT, {"block": 16}]).set_compile_args(-1, "interpret")
    assert tuner.run(executor=larger_is_faster(), **QUICK).config == ALSO_RIGHT


def dropped(program, configs, caplog, out_idx=-1):
    tuner = AutoTuner(program, configs).set_compile_args(out_idx, "interpret")
    tuner.run(executor=Scripted(lambda job: 1), **QUICK)
    return [config for config in configs if f"dropped {config}:" in caplog.text]


@pytest.mark.parametrize("out_idx", [-1, None])
def test_a_majority_that_leaves_a_tail_unwritten_loses(out_idx, caplog):
    def double(block):
        @T.prim_func
        def main(X: T.Tensor(20), Y: T.Tensor(20)):
            with T.Kernel(20 // block) as b:
                for i in T.Parallel(block):
                    Y[b * block + i] = X[b * block + i] * 2

        return main

    configs = [{"block": 8}, {"block": 4}, {"block": 16}]
    assert dropped(double, configs, caplog, out_idx) == configs[::2]


def test_a_candidate_that_writes_too_much_is_still_outvoted(caplog):
    def head(count, label):
        @T.prim_func
        def main(X: T.Tensor(20), Y: T.Tensor(20)):
            with T.Kernel(count) as b:
                Y[b] = X[b] * 2

        return main

    configs = [{"count": count, "label": label} for label, count in enumerate((16, 10, 10))]
    assert dropped(head, configs, caplog) == configs[:1]


@pytest.mark.parametrize("is_result", [False, True])
def test_an_argument_that_is_written_and_then_read_is_workspace(is_result, caplog):
    def total(block):
        @T.prim_func
        def main(X: T.Tensor(16), Work: T.Tensor(4), Y: T.Tensor(1)):
            with T.Kernel(16 // block) as b:
                part = T.alloc_var("float32", 0)
                for i in T.serial(block):
                    part += X[b * block + i]
                Work[b] = part
            with T.Kernel(1):
                Y[0] = 0
                for b in T.serial(16 // block):
                    Y[0] += Work[b]
                if is_result:
                    Work[0] /= Y[0]

        return main

    assert dropped(total, [RIGHT, ALSO_RIGHT], caplog) == [ALSO_RIGHT] * is_result


@pytest.mark.slow
def test_many_narrow_atomics_do_not_excuse_a_missing_part_of_k(caplog):
    def dot(split):
        @T.prim_func
        def main(A: T.Tensor((64, 1024), "bfloat16"), C: T.Tensor(64, "bfloat16")):
            with T.Kernel(split) as part:
                for row in T.Parallel(64):
                    total = T.alloc_var("float32", 0)
                    for k in T.serial(1024 // split):
                        total += T.abs(A[row, part * (1024 // split) + k])
                    T.atomic_add(C[row], total)

        return main

    configs = [{"split": split} for split in (64, 128, 32, 96)]
    assert dropped(dot, configs, caplog, out_idx=None) == [{"split": 96}]


@pytest.mark.parametrize(
    ("dtype", "finish", "right", "wrong"),
    [
        ("float16", lambda x, error: (x + error) * 1e-5, 1e-4, 0.02),
        ("float32", lambda x, error: (x * 40 + error) * T.sigmoid(x * 40 + error), 1e-4, 0.02),
        ("float32", lambda x, error: T.if_then_else(x < 0.8, -1e30, x + error), 1e-6, 0.02),
        ("int8", lambda x, error: T.round(x * 100 + error), 2e-3, 0.5),
        ("int32", lambda x, error: T.if_then_else(x + error > 0, 1, 0), 0, 5e-3),
    ],
    ids=["subnormals", "activation", "mask", "quantized", "exact integers"],
)
def test_rounding_is_told_from_a_fault(dtype, finish, right, wrong, caplog):
    def elementwise(error):
        @T.prim_func
        def main(X: T.Tensor(4096), Y: T.Tensor(4096, dtype)):
            with T.Kernel(1):
                tile = T.alloc_fragment(4096, dtype)
                for i in T.Parallel(4096):
                    tile[i] = finish(X[i], error)
                T.copy(tile, Y)

        return main

    assert dropped(elementwise, [{"error": error} for error in (0, right, wrong)], caplog) == [{"error": wrong}]


def gemm(dtype, accumulator, step, split=1, skipped=0, k=8192):
    @T.prim_func
    def main(A: T.Tensor((32, k), dtype), B: T.Tensor((k, 32), dtype), C: T.Tensor((32, 32), dtype)):
        with T.Kernel(split) as part:
            a, b = T.alloc_shared((32, step), dtype), T.alloc_shared((step, 32), dtype)
            total = T.alloc_fragment((32, 32), accumulator)
            T.clear(total)
            for n in T.serial(k // split // step - skipped):
                T.copy(A[0, part * (k // split) + n * step], a)
                T.copy(B[part * (k // split) + n * step, 0], b)
                T.gemm(a, b, total)
            if split == 1:
                T.copy(total, C)
            else:
                T.atomic_add(C, total)

    return main


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [("float16", "float16"), ("float16", "float32"), ("bfloat16", "float32"), ("float32", "float32")],
)
def test_rounding_is_no_difference_and_a_missing_tile_of_k_is(dtype, accumulator, caplog):
    right, wrong = [{"step": 32}, {"step": 256}, {"step": 64, "split": 32}], {"step": 64, "skipped": 1}
    tuner = AutoTuner(lambda **config: gemm(dtype, accumulator, **config), [*right, wrong])
    assert tuner.set_compile_args(target="interpret").run(executor=Scripted(lambda job: 1), **QUICK).config in right
    (warning,) = (message for message in caplog.messages if "dropped" in message)
    assert str(wrong) in warning


def test_a_recorded_winner_answers_to_each_reference(tmp_path):
    options = {"configs": [RIGHT, WRONG], "tuning_file": tmp_path / "t.json", "atol": 1e-4, "rtol": 0}
    assert tune(**options, skip_check=True) == WRONG
    assert tune(**options, ref_prog=np.add) == RIGHT
    assert tune(**options, ref_prog=lambda a, b: a + b - 0.01) == WRONG
    executor = larger_is_faster()
    assert tune(**options, ref_prog=lambda a, b: a + b - 0.01, executor=executor) == WRONG
    assert [job.is_timed for job in executor.jobs] == [False]


@pytest.mark.parametrize("fastest", [WRONG, ALSO_RIGHT])
def test_a_winner_from_the_first_release_is_compared_once(tmp_path, fastest):
    options = {"configs": [RIGHT, fastest], "tuning_file": (path := tmp_path / "t.json")}
    executor = larger_is_faster()
    assert tune(**options, skip_check=True, executor=executor) == fastest
    (entry,) = file.read(path).values()
    assert entry.fingerprint == digest([RIGHT, fastest], executor.jobs[1].recipe.digest())  # As that release wrote it.
    for runs_candidates in (True, False):
        executor = larger_is_faster()
        assert tune(**options, executor=executor) == (RIGHT if fastest is WRONG else fastest)
        assert bool(executor.jobs) == runs_candidates
        assert any(job.is_timed for job in executor.jobs) == (runs_candidates and fastest is WRONG)
    file.add(path, replace(entry, fingerprint=None))
    assert tune(**options) == fastest


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_changed_capture_is_searched_again(is_eager):
    @T.macro
    def copy(X, Y, block):
        with T.Kernel(size // block) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] + 1

    def eager(X: T.Tensor(24), Y: T.Tensor(24), block):
        copy(X, Y, block)

    def factory(block):
        @T.prim_func
        def main(X: T.Tensor(24), Y: T.Tensor(24)):
            copy(X, Y, block)

        return main

    search = tw.autotune(configs=[RIGHT, ALSO_RIGHT], executor=larger_is_faster(), **QUICK)
    tuned = search(tw.jit(target="interpret")(eager if is_eager else factory))
    for size in (24, 20):
        (tuned if is_eager else tuned())(noise(24), y := np.zeros(24, np.float32))
        assert_same(y[:size], noise(24)[:size] + 1)
