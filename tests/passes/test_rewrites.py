"""Each CPU pass keeps the program's meaning, fires where it should, and holds back where it must."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, whole
from programs import attention, matmul

import tilewright as tw
import tilewright.language as T
from tilewright.ir.report import Report
from tilewright.ir.statements import Gemm
from tilewright.ir.traversal import walk
from tilewright.targets.cpu.compiler import passes
from tilewright.targets.cpu.isa import best_instruction_set


def check(func, *inputs, expected=None, fired=(), withheld=(), tolerance=0):
    """Interpret the program after every pass, and run it natively. Gives the last form."""
    oracle = tw.compile(func, -1, target="interpret")(*inputs)
    if expected is not None:
        assert_same(oracle, expected)
    report, function = Report("", ""), replace(func.function, disjoint=True)
    for rewrite in passes(best_instruction_set(), tw.Schedule(), report):
        function, before = rewrite(function), T.PrimFunc(function).script()
        if T.PrimFunc(function).script() == before:
            continue
        found = tw.compile(T.PrimFunc(function), -1, target="interpret")(*inputs)
        np.testing.assert_allclose(found, oracle, rtol=0, atol=tolerance, err_msg=str(rewrite))
    np.testing.assert_allclose(tw.compile(func, -1)(*inputs), oracle, rtol=0, atol=tolerance)
    kinds = {remark.kind for remark in report.remarks}
    assert set(fired) <= kinds and not kinds.intersection(withheld)
    return function


def looped(step, after=None, *, k=600, dtype="float32", tile_dtype="float32"):
    """A 24×32 product in 16×16×8 tiles, around the loop body `step`."""

    @T.prim_func
    def kernel(A: T.Tensor((24, k), dtype), B: T.Tensor((k, 32), dtype), C: T.Tensor((24, 32))):
        with T.Kernel(2, 2) as (bx, by):
            a, b = T.alloc_shared((16, 8), tile_dtype), T.alloc_shared((8, 16), tile_dtype)
            acc = T.alloc_fragment((16, 16), "float32")
            T.clear(acc)
            for s in T.Pipelined(T.ceildiv(k, 8)):
                T.copy(A[by * 16, s * 8], a)
                T.copy(B[s * 8, bx * 16], b)
                step(a, b, acc, s)
            if after:
                after(acc)
            T.copy(acc, C[by * 16, bx * 16])

    return kernel


A, B = whole((24, 600)), whole((600, 32), seed=1)
ALL = ("forwarded", "merged", "kept")


@pytest.mark.slow
@pytest.mark.parametrize("flips", [(False, False), (True, True)])
@pytest.mark.parametrize("sizes", [(40, 48, 600), T.dynamic("m n k")])
def test_the_three_rewrites_fire(flips, sizes):
    left, right = whole((40, 600)), whole((600, 48), seed=1)
    a, b = (x.T.copy() if flip else x for x, flip in zip((left, right), flips, strict=True))
    lowered = check(matmul(*sizes, flip_a=flips[0], flip_b=flips[1]), a, b, expected=left @ right, fired=ALL)
    assert all(stmt.live for stmt in walk(lowered.body) if isinstance(stmt, Gemm))


@pytest.mark.slow
def test_a_clear_on_the_first_step_merges_and_one_on_another_does_not():
    check(looped(lambda a, b, acc, s: T.gemm(a, b, acc, clear_accum=s == 0)), A, B, expected=A @ B, fired=ALL)
    late = looped(lambda a, b, acc, s: T.gemm(a, b, acc, clear_accum=s == 70))
    check(late, A, B, expected=A[:, 560:] @ B[560:], withheld=["merged"])
    second = looped(lambda a, b, acc, s: (T.gemm(a, b, acc), T.gemm(a, b, acc, clear_accum=s == 0)))
    check(second, A, B, expected=2 * A @ B - A[:, :8] @ B[:8], withheld=["merged"])


def test_a_reduction_tiled_twice_merges():
    @T.macro
    def step(a, b, acc, s):
        for half in range(2):
            T.gemm(a[:, half * 4 : half * 4 + 4], b[half * 4 : half * 4 + 4, :], acc)

    lowered = check(looped(step), A, B, expected=A @ B, fired=ALL)
    assert "200" in T.PrimFunc(lowered).script()


@pytest.mark.slow
def test_steps_stay_apart_when_the_accumulator_is_used_between_them():
    @T.macro
    def negating(a, b, acc, s):
        T.gemm(a, b, acc)
        for i, j in T.Parallel(16, 16):
            acc[i, j] = -acc[i, j]

    @T.macro
    def leaving(a, b, acc, s):
        T.gemm(a, b, acc)
        if s == 2:
            T.loop_break()

    check(looped(negating), A, B, fired=["kept"], withheld=["merged"])
    check(looped(leaving), A, B, expected=A[:, :24] @ B[:24], withheld=["merged"])


@pytest.mark.slow
def test_a_tile_that_is_changed_is_not_read_in_place():
    @T.macro
    def step(a, b, acc, s):
        T.gemm(a, b, acc)
        a[3, 3] = 5
        T.gemm(a, b, acc)

    check(looped(step), A, B)


def test_a_narrowing_copy_still_rounds():
    kernel = looped(lambda a, b, acc, s: T.gemm(a, b, acc), tile_dtype="bfloat16")
    check(kernel, A * np.float32(1.001), B, expected=A @ B, fired=ALL)


def test_padded_rows_are_computed_when_something_uses_them():
    @T.macro
    def spread(acc):
        most = T.alloc_fragment(16, "float32")
        T.reduce_max(acc, most, dim=0, nan_propagate=True)
        for i, j in T.Parallel(16, 16):
            acc[i, j] = most[j]

    b = B.copy()
    b[0, 0] = np.inf
    kernel = looped(lambda a, b, acc, s: T.gemm(a, b, acc), spread)
    check(kernel, abs(A) + 1, b)
    assert np.isnan(tw.compile(kernel, -1)(abs(A) + 1, b)[:, 0]).tolist() == [False] * 16 + [True] * 8


def test_a_source_that_the_launch_writes_is_not_kept():
    @T.prim_func
    def kernel(X: T.Tensor((8, 8)), Out: T.Tensor((8, 8))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((8, 8), "float32"), T.alloc_fragment((8, 8), "float32")
            T.copy(X, Out)
            for _ in range(2):
                T.copy(Out, x)
                T.gemm(x, x, acc, clear_accum=True)
                T.copy(acc, Out)

    x = whole((8, 8))
    check(kernel, x, expected=np.linalg.matrix_power(x, 4), withheld=["kept"])


def test_tiles_chosen_by_data_are_kept_by_their_place():
    @T.prim_func
    def kernel(X: T.Tensor((48, 8)), W: T.Tensor((3, 8, 8)), experts: T.Tensor(6, "int32"), Out: T.Tensor((48, 8))):
        with T.Kernel(6) as b:
            x, w, acc = (T.alloc_shared((8, 8), "float32") for _ in range(3))
            T.copy(X[b * 8, 0], x)
            T.copy(W[experts[b], :, :], w)
            T.gemm(x, w, acc, clear_accum=True)
            T.copy(acc, Out[b * 8, 0])

    x, w, experts = whole((48, 8)), whole((3, 8, 8)), np.array([2, 2, 0, 7, 7, 2], np.int32)
    chosen = np.where(experts[:, None, None] < 3, w[experts % 3], 0)
    check(kernel, x, w, experts, expected=(x.reshape(6, 8, 8) @ chosen).reshape(48, 8), fired=["kept"])


def test_kept_tiles_do_not_outlive_a_call():
    kernel, a, b = tw.compile(matmul(40, 48, 600), -1), whole((40, 600)), whole((600, 48), seed=1)
    kernel(a, b)
    b += 1
    assert_same(kernel(a, b), a @ b)


def test_attention_keeps_its_keys_and_fuses_its_loops():
    q, k, v = whole((3, 2, 45, 24)) / 4
    check(attention(2, 45, 24), q, k, v, fired=["kept", "fused"], withheld=["merged"], tolerance=1e-5)


@pytest.mark.parametrize("shift", [0, 1])
def test_loops_fuse_only_where_each_iteration_needs_its_twin(shift):
    @T.prim_func
    def kernel(X: T.Tensor(40), Out: T.Tensor(40)):
        with T.Kernel(1):
            tile = T.alloc_shared(40, "float32")
            for i in T.Parallel(40):
                tile[i] = X[i] * 2
            for i in T.Parallel(40):
                Out[i] = tile[(i + shift) % 40] + 1

    x = whole(40)
    outcome = {"withheld" if shift else "fired": ["fused"]}
    lowered = check(kernel, x, expected=np.roll(x, -shift) * 2 + 1, **outcome)
    assert ("shared" in T.PrimFunc(lowered).script()) == bool(shift)


@pytest.mark.parametrize("size", ["int32", "int64"])
def test_a_bound_that_only_a_condition_gives_still_sizes_the_packed_tiles(size):
    k = T.dynamic("k", size)

    @T.prim_func
    def kernel(X: T.Tensor((16, k)), Out: T.Tensor((16, 16))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((16, 8), "float32"), T.alloc_fragment((16, 16), "float32")
            T.clear(acc)
            if k <= 256:
                for step in range(T.ceildiv(k, 8)):
                    T.copy(X[0, step * 8], x)
                    T.gemm(x, x, acc, transpose_B=True)
            T.copy(acc, Out)

    x = whole((16, 100))
    check(kernel, x, expected=x @ x.T, fired=["merged"])


def test_rows_that_a_loop_runs_on_are_never_left_as_garbage():
    @T.macro
    def halve(acc):
        for i, j in T.Parallel(16, 16):
            while acc[i, j] > 1:
                acc[i, j] /= 2

    lowered = check(looped(lambda a, b, acc, s: T.gemm(a, b, acc), halve), A, B)
    assert not any(stmt.live for stmt in walk(lowered.body) if isinstance(stmt, Gemm))


@pytest.mark.parametrize("between", [False, True])
def test_a_clear_folds_into_the_product_unless_the_tile_is_used_first(between):
    @T.prim_func
    def kernel(X: T.Tensor((8, 8)), Out: T.Tensor((8, 8))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((8, 8), "float32"), T.alloc_fragment((8, 8), "float32")
            for i, j in T.Parallel(8, 8):
                acc[i, j] = 0
            T.copy(X, x)
            if between:
                acc[1, 2] += 5
            T.gemm(x, x, acc)
            T.copy(acc, Out)

    x = whole((8, 8))
    expected = x @ x
    expected[1, 2] += 5 * between
    assert ("clear=True" in T.PrimFunc(check(kernel, x, expected=expected)).script()) != between


def test_a_tile_that_an_atomic_updates_stays_a_tile():
    @T.prim_func
    def kernel(X: T.Tensor(40), Out: T.Tensor(40)):
        with T.Kernel(1):
            tile = T.alloc_shared(40, "float32")
            T.fill(tile, 1)
            for i in T.Parallel(40):
                T.atomic_add(tile[i], X[i])
            T.copy(tile, Out)

    check(kernel, whole(40), expected=whole(40) + 1, fired=["fused"])


def test_a_tile_with_a_view_is_not_kept():
    @T.prim_func
    def kernel(X: T.Tensor((8, 8)), Out: T.Tensor((2, 8, 8))):
        with T.Kernel(2) as b:
            ones, acc = T.alloc_shared((8, 8), "float32"), T.alloc_fragment((8, 8), "float32")
            T.fill(ones, 1)
            x = T.alloc_shared((8, 8), "float32")
            T.copy(X, x)
            T.reshape(x, (64,))[3] = b + 7
            T.gemm(x, ones, acc, clear_accum=True)
            T.copy(acc, Out[b, :, :])

    changed = np.stack([whole((8, 8))] * 2)
    changed[:, 0, 3] = 7, 8
    check(kernel, whole((8, 8)), expected=changed @ np.ones((8, 8), "float32"), withheld=["kept"])


def test_an_8_bit_infinity_saturates_on_its_way_back_from_a_wider_tile():
    @T.prim_func
    def kernel(X: T.Tensor(2, "float8_e5m2"), Out: T.Tensor(2, "float8_e5m2")):
        with T.Kernel(1):
            wide = T.alloc_shared(2, "float32")
            T.copy(X, wide)
            T.copy(wide, Out)

    x, expected = np.array([[np.inf, 2], [57344, 2]]).astype("float8_e5m2")
    assert_same(tw.compile(kernel, -1)(x), expected)


@pytest.mark.parametrize("outer", [1, 2])
def test_a_shape_follows_the_counters_of_loops_that_are_rewritten(outer):
    @T.prim_func
    def kernel(address: T.ptr, Out: T.Tensor((outer, 4, 8))):
        with T.Kernel(1):
            for r in range(outer):
                for c in T.Pipelined(4, num_stages=2):
                    prefix = T.make_tensor(address, (r + c + 1,), "float32")
                    T.copy(prefix[0:8], Out[r, c, :])

    x, (r, c, i) = np.arange(1, 9, dtype="float32"), np.indices((outer, 4, 8))
    assert_same(tw.compile(kernel, -1)(x.ctypes.data), np.where(i <= r + c, x, 0))


def shifting(move):
    """A kernel that moves `N[0]` elements of `X` up by `N[1]`, given `X` and tensors over both ranges."""

    @T.prim_func
    def kernel(X: T.Tensor(64), N: T.Tensor(2, "int32"), address: T.ptr):
        with T.Kernel(1):
            n = N[0]
            move(X, *(T.make_tensor(start, (n,), "float32") for start in (address, address + N[1] * 4)), n)

    return kernel


@T.macro
def by_elements(X, source, target, n):
    for i in T.Parallel(n):
        target[i] = source[i]


@pytest.mark.parametrize(
    ("move", "shift"),
    [
        (lambda X, source, target, n: T.copy(X[0:n], target[0:n]), 1),
        (lambda X, source, target, n: T.copy(source[0 : T.min(n, 40)], target[0 : T.min(n, 40)]), 1),
        (by_elements, 30),
    ],
)
def test_a_copy_into_a_tensor_that_the_block_sizes(move, shift):
    x = np.arange(64, dtype="float32")
    expected = np.r_[x[:shift], x[:30], x[shift + 30 :]]
    tw.compile(shifting(move))(x, np.array([30, shift], "int32"), x.ctypes.data)
    assert_same(x, expected)


def test_a_copy_of_any_size_between_raw_addresses_is_refused():
    x = np.zeros(64, "float32")
    with pytest.raises(tw.CompileError, match="nothing bounds the size of this copy"):
        tw.compile(shifting(lambda X, source, target, n: T.copy(source, target)))(x, np.ones(2, "int32"), x.ctypes.data)


def test_a_launch_gets_the_sizes_of_a_tensor_that_the_host_made():
    @T.prim_func
    def kernel(address: T.ptr, Out: T.Tensor(4)):
        for step in range(2):
            prefix = T.make_tensor(address, (step + 2,), "float32")
            with T.Kernel(1):
                T.copy(prefix[0:4], Out)

    x = np.arange(1, 5, dtype="float32")
    assert tw.compile(kernel, -1)(x.ctypes.data).tolist() == [1, 2, 3, 0]


def test_a_tile_is_not_read_in_place_past_a_barrier_that_the_kernel_placed():
    @T.prim_func
    def kernel(X: T.Tensor(128), Out: T.Tensor((2, 128))):
        with T.Kernel(1, threads=128):
            thread, first, second = T.get_thread_binding(), *(T.alloc_shared(128, "float32") for _ in range(2))
            first[thread] = X[thread]
            T.sync_threads()
            T.copy(first, second)
            T.sync_threads()
            Out[0, thread] = second[127 - thread]
            first[thread] = -X[thread]
            T.sync_threads()
            Out[1, thread] = first[127 - thread]

    x, manual = whole(128), {"tl.disable_thread_storage_sync": True}
    assert_same(tw.compile(kernel, -1, target="sim:sm_80", pass_configs=manual)(x), np.stack([x, -x])[:, ::-1])


def test_a_tile_whose_index_changes_within_an_iteration_is_not_made_a_variable(run):
    @T.prim_func
    def kernel(A: T.Tensor(64, "int32"), Out: T.Tensor(64, "int32")):
        with T.Kernel(1):
            pair = T.alloc_shared((64, 2), "int32")
            for i in T.Parallel(64):
                side = T.alloc_var(T.int32)
                side = A[i]
                pair[i, side % 2] = 10
                side += 1
                pair[i, side % 2] = 20
                side += 1
                Out[i] = pair[i, side % 2]

    assert (run(kernel, np.arange(64, dtype=np.int32)) == 10).all()
