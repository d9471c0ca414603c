"""TMA overwrites memory that threads have used only after a proxy fence. The simulator faults where one is missing."""

import numpy as np
import pytest
from gpus import check, executed, simulate
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T

WARPS = 4
UNSPECIALIZED = tw.Schedule(warp_specialization=False, tma_stores=False)


def run(kernel, *arrays):
    """The result, and how many fences ran besides the one that follows the mbarriers' initialisation."""
    found, statistics = simulate(tw.compile(kernel, -1, target="sim:sm_90a", schedule=UNSPECIALIZED), *arrays)
    assert executed(statistics, "cp.async.bulk.tensor")
    return found, executed(statistics, "fence.proxy") - WARPS


@pytest.mark.parametrize("reader", ["loop", "scalar", "condition", "reduction", "skipping"])
def test_a_stage_that_threads_read_is_refilled(reader):
    @T.prim_func
    def kernel(X: T.Tensor((5, 16, 32)), Out: T.Tensor(16)):
        with T.Kernel(1):
            x, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment(16, "float32")
            T.clear(total)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(X[k, :, :], x)
                if reader == "reduction":
                    T.reduce_sum(x, total, clear=False)
                elif reader == "condition":
                    if x[3, 4] > 0:
                        for i in T.Parallel(16):
                            total[i] += 1
                else:
                    corner = x[3, 4] if reader == "scalar" else None
                    for i in T.Parallel(16):
                        total[i] += x[i, 4] if corner is None else corner
                    if reader == "skipping" and k == 3:
                        break
            T.copy(total, Out)

    x = whole((5, 16, 32))
    terms = {"reduction": x.sum(2), "condition": x[:, 3, 4] > 0, "scalar": x[:, 3, 4], "skipping": x[:4, :, 4]}
    found, fences = run(kernel, x)
    assert_same(found, np.broadcast_to(terms.get(reader, x[:, :, 4]).sum(0, np.float32), 16))
    assert fences <= 5


def test_a_stage_that_ldmatrix_read_is_refilled():
    _, statistics = check("sim:sm_90a", (32, 32, 128), tile=(32, 32, 32))
    assert executed(statistics, "ldmatrix") and executed(statistics, "cp.async.bulk.tensor")


def test_a_plain_gemm_has_only_the_fence_for_its_mbarriers():
    _, statistics = check("sim:sm_90a", (64, 64, 256), tile=(64, 64, 32), schedule=UNSPECIALIZED)
    assert executed(statistics, "wgmma.mma") and executed(statistics, "fence.proxy") == WARPS


@pytest.mark.parametrize("staged_first", [True, False])
def test_a_gemm_reuses_a_dead_tile_with_no_fence_in_its_main_loop(staged_first):
    """Threads use the tile before the pipeline, or after it and so before the outer loop's next."""

    def gemm(depth):
        @T.prim_func
        def kernel(A: T.Tensor((64, depth), "float16"), B: T.Tensor((depth, 64), "float16"), C: T.Tensor((2, 64, 64))):
            with T.Kernel(1):
                for n in range(2):
                    a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
                    staged, acc = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
                    if staged_first:
                        T.fill(staged, 0)
                        for i, j in T.Parallel(64, 64):
                            acc[i, j] = staged[j, i]
                    else:
                        T.clear(acc)
                    for k in T.Pipelined(depth // 32, num_stages=3):
                        T.copy(A[0, k * 32], a)
                        T.copy(B[k * 32, 0], b)
                        T.gemm(a, b, acc)
                    if staged_first:
                        T.copy(acc, C[n, :, :])
                    else:
                        T.copy(acc, staged)
                        T.copy(staged, C[n, :, :])

        a, b = whole((64, depth), "float16"), whole((depth, 64), "float16", seed=1)
        found, fences = run(kernel, a, b)
        assert_same(found, [a.astype(np.float32) @ b] * 2)
        return fences

    assert gemm(128) == gemm(192) > 0


def test_a_pipeline_reuses_the_tile_that_threads_read_in_the_one_before():
    @T.prim_func
    def kernel(A: T.Tensor((64, 96), "float16"), B: T.Tensor((96, 64), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            x, a, b = (T.alloc_shared(shape, "float16") for shape in ((64, 32), (64, 32), (32, 64)))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=3):
                T.copy(A[0, k * 32], x)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += x[i, j // 2]
            for k in T.Pipelined(3, num_stages=3):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    a, b = whole((64, 96), "float16"), whole((96, 64), "float16", seed=1)
    assert_same(run(kernel, a, b)[0], a.astype(np.float32) @ b + a.reshape(64, 3, 32).sum(1).repeat(2, 1))
