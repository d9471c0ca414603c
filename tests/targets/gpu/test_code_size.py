"""The work of compiling follows a kernel's length, and what would unroll too far is rolled or refused."""

import numpy as np
import pytest
from gpus import remarks
from helpers import assert_same, count_calls, whole

import tilewright as tw
import tilewright.language as T


def loops(count):
    """No two depend on each other, so no barrier ends the stretch."""

    @T.prim_func
    def kernel(X: T.Tensor((count + 1, 128))):
        with T.Kernel(1):
            for n in list(range(count)):
                for i in T.Parallel(128):
                    X[n + 1, i] = X[0, 127 - i]

    return kernel


def assertions(count):
    @T.prim_func
    def kernel(X: T.Tensor((count, 128))):
        with T.Kernel(1):
            for i in T.Parallel(128):
                for n in list(range(count)):
                    assert X[n, i] > 0
                    X[n, i] -= 1

    return kernel


def tiles(count):
    """Layouts spread backwards along the chain of fragments, from the product at its end."""

    @T.prim_func
    def kernel(X: T.Tensor((16, 16), "float16"), Out: T.Tensor((16, 16))):
        with T.Kernel(1, threads=64):
            last = T.alloc_fragment((16, 16), "float32")
            T.copy(X, last)
            for _ in list(range(count)):
                x, following = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
                T.copy(X, x)
                for i, j in T.Parallel(16, 16):
                    following[i, j] = last[i, j] + x[15 - i, j]
                last = following
            T.gemm(x, x, last)
            T.copy(last, Out)

    return kernel


def products(count):
    @T.prim_func
    def kernel(X: T.Tensor((4, 16, 16), "float16"), Out: T.Tensor((16, 16))):
        with T.Kernel(1, threads=64):
            acc = T.alloc_fragment((16, 16), "float32")
            T.clear(acc)
            for _ in list(range(count)):
                x = T.alloc_shared((16, 16), "float16")
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(X[k, :, :], x)
                    T.gemm(x, x, acc)
            T.copy(acc, Out)

    return kernel


def calls(program, target):
    return count_calls(tw.compile, program, target=target)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "count", "target"),
    [
        (loops, 20, "cuda:sm_80"),
        (assertions, 20, "cuda:sm_80"),
        (tiles, 10, "cuda:sm_80"),
        (products, 3, "cuda:sm_90a"),
        (products, 3, "hip:gfx942"),
    ],
)
def test_a_kernel_ten_times_as_long_takes_about_ten_times_the_calls(program, count, target):
    tw.compile(program(1), target=target)  # For the imports.
    assert calls(program(10 * count), target) < 14 * calls(program(count), target)


def test_touches_that_were_merged_still_get_their_barrier(gpu):
    @T.prim_func
    def kernel(Out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            rows, tx = T.alloc_shared((36, 128), "int32"), T.get_thread_binding()
            for n in list(range(36)):
                rows[n, tx] = tx + n
            Out[tx] = rows[7, 127 - tx]

    assert_same(tw.compile(kernel, -1, target=gpu)(), np.arange(134, 6, -1, dtype=np.int32))


def test_a_loop_too_long_to_unroll_keeps_its_fragments_in_shared_memory():
    def program(size):
        @T.prim_func
        def kernel(X: T.Tensor(size), Out: T.Tensor((size, size))):
            with T.Kernel(1, threads=32):
                left, right = T.alloc_fragment(size, "float32"), T.alloc_fragment(size, "float32")
                T.copy(X, left)
                T.copy(X, right)
                for i, j in T.Parallel(size, size):
                    Out[i, j] = left[i] * right[j]

        return kernel

    small, x = tw.compile(program(192), -1, target="sim:sm_80"), whole(192)
    assert_same(small(x), np.outer(x, x))
    assert "left lives in shared memory, as this is too long to unroll" in remarks(small, "layout")
    assert tw.compile(program(4096), -1, target="cuda:sm_80").get_kernel_source().count("\n") < 2000


def test_a_threads_long_loop_of_costly_math_stays_a_loop():
    @T.prim_func
    def kernel(X: T.Tensor((512, 128))):
        with T.Kernel(1):
            own, tx = T.alloc_local(512, "float32"), T.get_thread_binding()
            for i in T.unroll(512):
                own[i] = T.pow(X[i, tx], X[0, 0])
            X[1, tx] = own[tx]

    assert tw.compile(kernel, target="cuda:sm_80").get_kernel_source().count("\n") < 2000


@pytest.mark.parametrize("gpu", ["sim:gfx942", pytest.param("sim:sm_80", marks=pytest.mark.slow)])
def test_many_sines_share_their_exact_reduction(gpu):
    @T.prim_func
    def kernel(X: T.Tensor((12, 64)), Y: T.Tensor((12, 64))):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(12, 64):
                Y[i, j] = T.sin(X[i, j])

    x = np.linspace(-9, 9, 12 * 64, dtype="f").reshape(12, 64)
    x[::5, ::7] *= 1e20
    compiled = tw.compile(kernel, -1, target=gpu)
    np.testing.assert_allclose(compiled(x), np.sin(x.astype("d")), atol=3e-7, rtol=0)
    assert compiled.get_kernel_source(stage="llvm").count("float @huge_sin") == 1 + 12
