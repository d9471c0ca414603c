"""Strides, patterns and thread-level code run as whole vectors."""

import numpy as np
import pytest
from helpers import assert_same, slow, whole

import tilewright as tw
import tilewright.language as T


def compiled(program, target):
    """It must get no warning."""
    kernel = tw.compile(program, -1, target=target)
    assert not kernel.explain().to_dict()["warnings"]
    return kernel


PATTERNS = {
    "halves": lambda i: i // 2,
    "third": lambda i: 3 * i + 1,
    "eighth": lambda i: 8 * i + 5,
    "reversed": lambda i: 63 - i,
    "neighbour": lambda i: i ^ 1,
}


@pytest.mark.parametrize("dtype", ["float32", slow("uint8"), slow("float16"), slow("int64")])
def test_loads_in_patterns(native, dtype):
    @T.prim_func
    def kernel(X: T.Tensor(510, dtype), Y: T.Tensor((len(PATTERNS), 64), dtype)):
        with T.Kernel(1):
            for row, pattern in enumerate(PATTERNS.values()):
                for i in T.Parallel(64):
                    Y[row, i] = X[pattern(i)]

    x, found = np.arange(510).astype(dtype), compiled(kernel, native)
    assert_same(found(x), [x[pattern(np.arange(64))] for pattern in PATTERNS.values()])
    assert "masked.gather" not in found.get_kernel_source(stage="llvm")


@pytest.mark.parametrize("fields", [2, slow(3), slow(4)])
def test_records_are_read_and_written_whole_up_to_a_ragged_end(native, fields):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n), Y: T.Tensor(n)):
        with T.Kernel(T.ceildiv(n, 64 * fields)) as b:
            for i in T.Parallel(64):
                for field in T.unroll(fields):
                    Y[(b * 64 + i) * fields + field] = X[(b * 64 + i) * fields + fields - 1 - field]

    x = whole(101 * fields + 1)
    expected = np.pad(x, (0, fields - 1)).reshape(-1, fields)[:, ::-1].ravel()[: len(x)]
    assert_same(compiled(kernel, native)(x), expected)


def test_a_row_sum_by_threads(native):
    @T.prim_func
    def kernel(X: T.Tensor((2, 1024)), Y: T.Tensor(2)):
        with T.Kernel(2, threads=128) as row:
            tx, sums, total = T.get_thread_binding(), T.alloc_shared(128, "float32"), T.alloc_var("float32", 0)
            for k in T.serial(2):
                for v in T.vectorized(4):
                    total += X[row, (k * 128 + tx) * 4 + v]
            for step in (16, 8, 4, 2, 1):
                total += T.shfl_down(total, step)
            sums[tx] = total
            for level in T.serial(2):
                T.sync_threads()
                if tx < 64 >> level:
                    sums[tx] += sums[tx + (64 >> level)]
            if tx == 0:
                Y[row] = sums[0]

    assert_same(compiled(kernel, native)(x := whole((2, 1024))), x.sum(1))


def test_lanes_leave_a_loop_at_different_times(native):
    @T.prim_func
    def kernel(X: T.Tensor(45, "int32"), Y: T.Tensor(45, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(45):
                Y[i] = -1
                if i % 7 == 0:
                    continue
                x, odd_steps = T.alloc_var("int32", X[i]), T.alloc_var("int32", 0)
                while x != 1:
                    if x % 2 == 0:
                        x //= 2
                        continue
                    x, odd_steps = 3 * x + 1, odd_steps + 1
                    if x > 500:
                        break
                Y[i] = odd_steps

    def odd_steps(x):
        return 0 if x == 1 else odd_steps(x // 2) if x % 2 == 0 else 1 + (3 * x < 500 and odd_steps(3 * x + 1))

    found = compiled(kernel, native)(np.arange(1, 46, dtype=np.int32))
    assert found.tolist() == [odd_steps(i + 1) if i % 7 else -1 for i in range(45)]


@pytest.mark.parametrize("bits", [4, slow(8)])
def test_a_few_rows_multiply_quantised_weights_with_no_packed_copy(native, bits):
    @T.prim_func
    def kernel(X: T.Tensor((2, 256)), W: T.Tensor((20, 256), f"int{bits}"), Y: T.Tensor((2, 20))):
        with T.Kernel(2) as bx:
            x, w = T.alloc_shared((2, 128), "float32"), T.alloc_shared((10, 128), "float32")
            acc = T.alloc_fragment((2, 10), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[0, k * 128], x)
                T.copy(W[bx * 10, k * 128], w)
                T.gemm(x, w, acc, transpose_B=True)
            T.copy(acc, Y[0, bx * 10])

    x, w, found = whole((2, 256)), whole((20, 256), "int8", 1), compiled(kernel, native)
    assert_same(found(x, w if bits == 8 else w[:, ::2] & 15 | w[:, 1::2] << 4), x @ w.T)
    assert "read where it lies" in str(found.explain()) and "panels" not in str(found.explain())


@pytest.mark.parametrize("is_fast", [False, True])
def test_only_fast_math_fuses(native, is_fast):
    @T.prim_func
    def kernel(X: T.Tensor(20), Y: T.Tensor(20)):
        with T.Kernel(1):
            for i in T.Parallel(20):
                Y[i] = 1 - X[i] * X[i]

    x = 1 + np.arange(20, dtype="f") * np.float32(2**-13)
    found = tw.compile(kernel, -1, target=native, pass_configs={"tl.enable_fast_math": is_fast})(x)
    assert_same(found, (1 - x.astype(float) ** 2).astype("f") if is_fast else 1 - x * x)


def test_pairs_along_a_last_axis_are_records(native):
    @T.prim_func
    def kernel(X: T.Tensor((70, 2)), Y: T.Tensor((70, 2))):
        with T.Kernel(2) as b:
            for i in T.Parallel(48):
                Y[b * 48 + i, 0] = X[b * 48 + i, 1]
                Y[b * 48 + i, 1] = -X[b * 48 + i, 0]

    assert_same(compiled(kernel, native)(x := whole((70, 2))), x[:, ::-1] * np.float32([1, -1]))


def test_a_warps_sum_of_a_ragged_row_needs_no_gather(native):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n), Y: T.Tensor(3)):
        with T.Kernel(1, threads=96):
            tx, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            for j in T.serial(tx, n, 96):
                total += X[j]
            for level in T.serial(5):
                total += T.shfl_xor(total, 16 >> level)
            if tx % 32 == 3:
                Y[tx // 32] = total

    found = tw.compile(kernel, -1, target=native)
    for length in (0, 40, 96, 1001):
        x = whole(length)
        assert_same(found(x), np.pad(x, (0, -length % 96)).reshape(-1, 3, 32).sum((0, 2)))
    assert found.get_kernel_source(stage="llvm").count("call <32 x float> @llvm.masked.gather") == 0


def test_a_stencil_reads_zeros_beyond_both_borders(native):
    @T.prim_func
    def kernel(X: T.Tensor((2, 129)), Y: T.Tensor((2, 65))):
        with T.Kernel(1):
            for i, j in T.Parallel(2, 65):
                Y[i, j] = X[i, 2 * j - 1] + 2 * X[i, 2 * j] - X[i, 2 * j + 1]

    padded = np.pad(x := whole((2, 129)), ((0, 0), (1, 1)))
    assert_same(compiled(kernel, native)(x), padded[:, :-2:2] + 2 * padded[:, 1::2] - padded[:, 2::2])


@pytest.mark.parametrize("dtype", ["int8", slow("float16"), slow("float32")])
def test_long_runs_and_partners_across_blocks_need_no_gather(native, dtype):
    @T.prim_func
    def kernel(X: T.Tensor(1024, dtype), Y: T.Tensor(64, "float32")):
        with T.Kernel(2, threads=32) as b:
            at = b * 32 + T.get_thread_binding()
            total = T.alloc_var("float32", X[at ^ 1])
            for v in T.serial(16):
                total += T.float32(X[at * 16 + v]) * v
            Y[at] = total

    x, found = whole(1024, dtype), compiled(kernel, native)
    assert_same(found(x), x.astype("f").reshape(64, 16) @ np.arange(16, dtype="f") + x[np.arange(64) ^ 1])
    assert "gather" not in found.get_kernel_source(stage="llvm")


def test_a_warps_leader_gets_no_warning_for_its_own_variable(native):
    @T.prim_func
    def kernel(X: T.Tensor(256), Y: T.Tensor(8)):
        with T.Kernel(1, threads=256):
            total = T.warp_reduce_sum(X[tx := T.get_thread_binding()])
            if tx % 32 == 0:
                Y[tx // 32] = total

    assert_same(compiled(kernel, native)(x := whole(256)), x.reshape(8, 32).sum(1))
