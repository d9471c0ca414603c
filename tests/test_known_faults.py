"""Kinds of fault that other tile compilers have shipped, each on every target that it could touch."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from fuzz.programs import generate
from helpers import assert_same, formulas_of, run_script, whole
from programs import matmul
from searches import BLOCKS, QUICK, tuned_add

import tilewright as tw
import tilewright.language as T

COMPILED = ("cpu", "cuda:sm_80", "cuda:sm_90a", "hip:gfx942")
TUNED = ("cpu", "interpret", "sim:sm_80", "sim:gfx942")


def in_new_process(cache):
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TILEWRIGHT_CACHE_DIR": str(cache)}


def test_a_short_pipeline_is_the_serial_loop(target):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), trips: T.int32, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(trips, num_stages=4):
                T.copy(A[0, k * 16], a)
                T.copy(A[k * 16, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    compiled, a = tw.compile(kernel, -1, target=target), whole((64, 64))
    for trips in (0, 1, 2):
        assert_same(compiled(a.astype("float16"), trips), a[:, : 16 * trips] @ a[: 16 * trips])


def test_ceildiv_is_the_true_ceiling_folded_or_not(run):
    a, b = np.array([7, -7, -7, 7, 6], np.int32), np.array([-3, 3, -3, 3, -3], np.int32)
    formulas = [T.ceildiv, lambda a, b: T.ceildiv(a, -3), lambda a, b: T.ceildiv(7, -3)]
    assert formulas_of(run, formulas, a, b, "int32").tolist() == [[-2, -2, 3, 3, -2], [-2, 3, 3, -2, -2], [-2] * 5]


def test_a_margin_gets_the_safe_value(run):
    @T.prim_func
    def kernel(A: T.Tensor((60, 60)), Out: T.Tensor((64, 64))):
        with T.Kernel(1):
            T.annotate_safe_value({A: -99})
            tile = T.alloc_shared((64, 64), "float32")
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(A[0, 0], tile)
                T.copy(tile, Out)

    a = whole((60, 60))
    assert_same(run(kernel, a), np.pad(a, (0, 4), constant_values=-99))


@pytest.mark.parametrize(("dtype", "size"), [("int8", 37), ("float16", 259)])
def test_a_store_writes_its_tail_and_nothing_beyond(target, dtype, size):
    @T.prim_func
    def kernel(Out: T.Tensor(size, dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared(512, dtype)
            T.fill(tile, 1)
            T.copy(tile, Out[0])

    memory = np.zeros(512, dtype)
    tw.compile(kernel, target=target)(memory[:size])
    assert memory.tolist() == [1] * size + [0] * (512 - size)


@pytest.mark.parametrize("shape", [(64, 32, 24), (16, 104, 32)], ids=["odd inner size", "odd warp count"])
def test_an_odd_product_is_whole(run, shape):
    m, n, k = shape
    a, b = whole((m, k)), whole((k, n), seed=1)
    assert_same(run(matmul(m, n, k, shape, "float16"), a.astype("float16"), b.astype("float16")), a @ b)


@pytest.mark.parametrize(("size", "expected"), [(48, 1176), (192, 18528)])
def test_an_odd_reduction(run, size, expected):
    @T.prim_func
    def kernel(Out: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            numbers, total = T.alloc_fragment((1, size), "float32"), T.alloc_fragment(1, "float32")
            for i in T.Parallel(size):
                numbers[0, i] = i + 1
            T.reduce_sum(numbers, total)
            T.copy(total, Out)

    assert run(kernel).tolist() == [expected]


def test_a_reducer_narrower_than_the_block_counts_each_element_once(run):
    @T.prim_func
    def kernel(A: T.Tensor((3, 8)), Out: T.Tensor(3)):
        with T.Kernel(1, threads=256):
            totals = T.alloc_reducer(3, "float32", replication="all")
            T.fill(totals, 5)
            for i, j in T.Parallel(3, 8):
                totals[i] += A[i, j]
            T.finalize_reducer(totals)
            T.copy(totals, Out)

    a = whole((3, 8))
    assert_same(run(kernel, a), a.sum(1) + 5)


def test_without_clear_the_old_value_counts_once_and_a_nan_wins_on_request(run):
    @T.prim_func
    def kernel(A: T.Tensor((4, 24)), Sums: T.Tensor(4), Peaks: T.Tensor(4)):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((4, 24), "float32"), T.alloc_shared(4, "float32")
            peaks = T.alloc_fragment(4, "float32")
            T.copy(A, tile)
            T.fill(sums, 100)
            for i in T.Parallel(4):
                peaks[i] = float("nan") if i == 0 else 0
            T.reduce_sum(tile, sums, clear=False)
            T.reduce_max(tile, peaks, clear=False, nan_propagate=True)
            T.copy(sums, Sums)
            T.copy(peaks, Peaks)

    a = whole((4, 24))
    a[1, 17] = np.nan
    sums, peaks = run(kernel, a)
    assert_same(sums, a.sum(1) + 100)
    assert_same(peaks, np.maximum(a.max(1), np.array([np.nan, 0, 0, 0], np.float32)))


def test_a_load_sees_a_store_through_another_argument(target):
    @T.prim_func
    def kernel(In: T.Tensor(40), Out: T.Tensor(40), Seen: T.Tensor(40)):
        with T.Kernel(1):
            for i in T.Parallel(40):
                Out[i] = In[i] + 1
            for i in T.Parallel(40):
                Seen[i] = In[39 - i]

    x = whole(40)
    assert_same(tw.compile(kernel, -1, target=target)(x, x), whole(40)[::-1] + 1)


def test_threads_under_a_condition_see_each_others_cells(run):
    @T.prim_func
    def kernel(Out: T.Tensor(48, "int32")):
        with T.Kernel(1, threads=128):
            cells, thread = T.alloc_shared(48, "int32"), T.get_thread_binding()
            if thread < 48:
                cells[thread] = thread
                Out[thread] = cells[47 - thread]

    assert run(kernel).tolist() == list(range(47, -1, -1))


def test_a_shared_atomic_is_a_write(run):
    @T.prim_func
    def kernel(Out: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            cells, thread = T.alloc_shared(128, "int32"), T.get_thread_binding()
            T.fill(cells, 1)
            T.atomic_add(cells[thread], thread)
            Out[thread] = cells[127 - thread]

    assert run(kernel).tolist() == list(range(128, 0, -1))


def test_a_flat_index_above_two_to_the_31(target):
    @T.prim_func
    def kernel(A: T.Tensor((3, 2**30), "int8"), row: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared(64, "int8")
            T.copy(A[row, 0:64], tile)
            T.copy(tile, A[row, 2**30 - 64 : 2**30])

    a = np.zeros((3, 2**30), np.int8)  # Pages that are never touched cost nothing.
    a[2, :64] = np.arange(64)
    tw.compile(kernel, target=target)(a, 2)
    assert a[2, -65:].tolist() == [0, *range(64)]


def test_folding_keeps_nan_and_each_types_precision(run):
    x = np.array([np.inf, -np.inf, np.nan], np.float32)
    formulas = [lambda a, b: a * 0.0, lambda a, b: a - a, lambda a, b: T.ceil(T.float32(8388608.5))]
    assert_same(formulas_of(run, formulas, x, x, "float64"), np.array([[np.nan] * 3] * 2 + [[8388608] * 3]))


def test_a_nan_survives_narrowing(run):
    x = np.array([0x7FFF8C22, 0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    formulas = [lambda a, b: T.bfloat16(a), lambda a, b: T.float16(a)]
    assert np.isnan(formulas_of(run, formulas, x, x, "float32")).all()


def test_an_edit_between_runs_is_compiled_anew(target, cache_folder, tmp_path):
    source = """if True:
        import tilewright.language as T
        GLOBAL = {}
        def helper(x):
            return x * {}
        def make(closure):
            @T.prim_func
            def kernel(Out: T.Tensor(1, "int32")):
                with T.Kernel(1) as b:
                    Out[0] = helper(b + GLOBAL) + closure
            return kernel
        kernel = make({})
    """
    for values in ((1, 1, 0), (2, 1, 0), (2, 10, 0), (2, 10, 300)):
        (script := tmp_path / "edited.py").write_text(source.format(*values))
        kernel = tw.compile(runpy.run_path(str(script))["kernel"], 0, target=target)
        assert kernel().tolist() == [values[0] * values[1] + values[2]]


@pytest.mark.slow
def test_the_order_of_compiling_does_not_change_the_code(tmp_path):
    for seed in (2, 4, 7):
        (tmp_path / f"program{seed}.py").write_text(generate(seed).script())
    source = """
        import hashlib, runpy
        import tilewright as tw
        for seed in {}:
            kernel = runpy.run_path(f"program{{seed}}.py")["kernel"]
            for target in {}:
                code = tw.compile(kernel, target=target).get_kernel_source()
                print(seed, target, hashlib.sha256(code.encode()).hexdigest())
    """
    first, second = (
        run_script(tmp_path, source.format(order, COMPILED), cwd=tmp_path, env=in_new_process(tmp_path / str(order[0])))
        for order in ((2, 4, 7), (7, 4, 2))
    )
    assert sorted(first.splitlines()) == sorted(second.splitlines()) and first.count("\n") == 3 * len(COMPILED)


def test_a_remainder_in_an_index_and_a_view_that_starts_one_element_in(target):
    @T.prim_func
    def kernel(A: T.Tensor(256, "float16"), Out: T.Tensor(256, "float16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                Out[i] = A[(i + 3) % 256] + A[i % 10]

    compiled, i = tw.compile(kernel, target=target), np.arange(256)
    for start in (0, 1):
        a, out = whole(257, "float16")[start:][:256], np.zeros(257, "float16")[start:][:256]
        compiled(a, out)
        assert_same(out, a[(i + 3) % 256] + a[i % 10])


@pytest.mark.parametrize("name", TUNED)
def test_tuning_updates_an_argument_once(name):
    @tw.autotune(configs=BLOCKS[:2], **QUICK)
    @tw.jit(target=name)
    def bump(X, block):
        X: T.Tensor(20)
        with T.Kernel(T.ceildiv(20, block)) as b:
            for i in T.Parallel(block):
                X[b * block + i] += 1

    bump(x := whole(20))
    assert_same(x, whole(20) + 1)


@pytest.mark.parametrize("name", TUNED)
def test_another_shape_is_another_search(name):
    factory, traced = tuned_add(BLOCKS[:2], name)
    for size in (20, 24):
        assert_same(factory(size)(whole(size), whole(size)), 2 * whole(size))
    assert set(traced) == {(size, block) for size in (20, 24) for block in (4, 8)}


@pytest.mark.slow
def test_processes_may_compile_one_kernel_into_one_folder(tmp_path):
    source = """if True:
        import numpy as np, tilewright as tw
        from programs import add
        x = np.ones(100, np.float32)
        for target in ("cpu", "sim:sm_80", "sim:sm_90a", "sim:gfx942"):
            assert (tw.compile(add(100), -1, target=target)(x, x) == 2).all()
    """
    racers = [
        subprocess.Popen([sys.executable, "-c", source], env=in_new_process(tmp_path / "cache")) for _ in range(4)
    ]
    assert [racer.wait() for racer in racers] == [0] * 4
    assert any((tmp_path / "cache").rglob("*"))
