"""Copies and GEMMs that are started and later awaited give what plain ones do."""

import numpy as np
import pytest
from helpers import assert_same, slow, whole

import tilewright.language as T


def test_each_thread_copies_its_own_part(run):
    @T.prim_func
    def kernel(X: T.Tensor((120,), "float32"), Y: T.Tensor((2, 128), "float32")):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_shared((2, 128), "float32"), T.get_thread_binding()
            T.ptx_cp_async(T.access_ptr(tile[0, t * 4], "w", 4), T.access_ptr(X[t * 4], "r", 4), 4)
            T.ptx_commit_group()
            for i in T.Parallel(64):
                T.ptx_cp_async(T.address_of(tile[1, 2 * i]), T.address_of(X[2 * i]), 2, i % 2 == 0)
            T.ptx_commit_group()
            T.ptx_wait_group(1)
            T.copy(tile[0, :], Y[0, :])
            T.ptx_wait_group(0)
            T.copy(tile[1, :], Y[1, :])

    x = whole(120)
    padded = np.pad(x, (0, 8))
    assert_same(run(kernel, x), np.stack([padded, padded * (np.arange(128) % 4 < 2)]))


def test_a_pipeline_by_hand(run):
    @T.prim_func
    def kernel(X: T.Tensor((5, 256), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            ring, total = T.alloc_shared((2, 256), "float32"), T.alloc_fragment((256,), "float32")
            T.clear(total)
            T.async_copy(X[0, :], ring[0, :])
            for k in T.serial(5):
                if k < 4:
                    T.async_copy(X[k + 1, :], ring[(k + 1) % 2, :])
                else:
                    T.ptx_commit_group()
                T.ptx_wait_group(1)
                for i in T.Parallel(256):
                    total[i] = 2 * total[i] + ring[k % 2, 255 - i]
            T.copy(total, Y)

    x = whole((5, 256))
    assert_same(run(kernel, x), (2.0 ** np.arange(4, -1, -1, dtype=np.float32) @ x)[::-1])


def test_a_gather_skips_rows_and_arrives_when_the_rest_have_landed(run):
    @T.prim_func
    def kernel(
        Q: T.Tensor((64, 32), "float16"),
        K: T.Tensor((50, 32), "float16"),
        Rows: T.Tensor((3, 16), "int32"),
        Y: T.Tensor((3, 64, 16), "float32"),
    ):
        with T.Kernel(1, threads=192):
            q, k = T.alloc_shared((64, 32), "float16"), T.alloc_shared((16, 32), "float16")
            valid, scores = T.alloc_shared((16,), "bool"), T.alloc_fragment((64, 16), "float32")
            full, free, t = T.alloc_barrier(64), T.alloc_barrier(128), T.get_thread_binding()
            T.copy(Q, q)
            if t < 128:
                for step in T.serial(3):
                    T.barrier_wait(full, step % 2)
                    for i, j in T.Parallel(64, 16):
                        scores[i, j] = T.if_then_else(valid[j], 0, -T.infinity("float32"))
                    T.wgmma_gemm(q, k, scores, transpose_B=True)
                    T.warpgroup_wait(0)
                    T.warpgroup_fence_operand(scores)
                    T.barrier_arrive(free)
                    T.copy(scores, Y[step, :, :])
            else:
                for step in T.serial(3):
                    T.barrier_wait(free, (step + 1) % 2)
                    row, column = (t - 128) // 4, t % 4 * 8
                    valid[row] = Rows[step, row] >= 0
                    if Rows[step, row] >= 0:
                        T.ptx_cp_async(T.address_of(k[row, column]), T.address_of(K[Rows[step, row], column]), 8)
                    T.cp_async_barrier_noinc(full)

    q, k = whole((64, 32), "float16"), whole((50, 32), "float16", seed=1)
    rows = np.random.default_rng(0).integers(-20, 50, (3, 16), np.int32)
    scores = np.einsum("id,sjd->sij", q.astype(np.float32), k[rows])
    assert_same(run(kernel, q, k, rows), np.where(rows[:, None] >= 0, scores, -np.inf))


def test_one_threads_arrival_follows_a_whole_tiles_copy(run):
    @T.prim_func
    def kernel(X: T.Tensor(256, "float32"), Y: T.Tensor(256, "float32")):
        with T.Kernel(1, threads=64):
            tile, full, t = T.alloc_shared(256, "float32"), T.alloc_barrier(1), T.get_thread_binding()
            if t == 32:
                T.async_copy(X, tile)
                T.cp_async_barrier_noinc(full)
            elif t < 32:
                T.barrier_wait(full, 0)
                T.copy(tile, Y)

    assert_same(run(kernel, x := whole(256)), x)


def test_a_use_of_a_running_gemms_fragments_waits_for_it(run):
    @T.prim_func
    def kernel(A: T.Tensor((64, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            first, second = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            narrow = T.alloc_fragment((64, 32), "float16")
            T.copy(A, a)
            T.copy(B, b)
            T.fence_proxy_async()
            T.warpgroup_arrive()
            for k in T.serial(3):
                T.wgmma_gemm(a, b, first, clear_accum=True)
                for i, j in T.Parallel(64, 32):
                    narrow[i, j] = T.clamp(first[i, j], -k, k)
                T.wgmma_gemm(narrow, b, second, clear_accum=k == 0)
                T.warpgroup_commit_batch()
            T.copy(second, C)

    a, b = whole((64, 32), "float16"), whole((32, 32), "float16", seed=1)
    assert_same(run(kernel, a, b), sum(np.clip(a.astype(np.float32) @ b, -k, k) for k in range(3)) @ b)


@pytest.mark.parametrize("columns", [64, slow(24), slow(7)])
def test_bulk_copies_are_cut_at_a_tensors_edges(run, columns):
    @T.prim_func
    def kernel(X: T.Tensor((40, columns), "float32"), Y: T.Tensor((40, columns), "float32")):
        with T.Kernel(1, threads=64):
            tile, full = T.alloc_shared((16, columns), "float32"), T.alloc_barrier(64)
            for k in T.serial(3):
                T.tma_copy(X[k * 16, 0], tile, barrier=full)
                T.mbarrier_arrive_expect_tx(full, 0)
                T.mbarrier_wait_parity(full, k % 2)
                for i, j in T.Parallel(16, columns):
                    tile[i, j] += k
                T.tma_copy(tile, Y[k * 16, 0])
                T.tma_store_arrive()
                T.tma_store_wait(1)

    x = whole((40, columns))
    assert_same(run(kernel, x), x + (np.arange(40, dtype=np.float32) // 16)[:, None])


def test_one_warp_multiplies_into_tensor_memory_for_another_role(run):
    @T.prim_func
    def kernel(A: T.Tensor((128, 32), "float16"), B: T.Tensor((64, 32), "float16"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(1, threads=160):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((64, 16), "float16")
            acc, held = T.alloc_tmem((128, 64), "float32"), T.alloc_fragment((128, 64), "float32")
            step, done, t = T.alloc_barrier(1), T.alloc_barrier(1), T.get_thread_binding()
            if t >= 128:
                for k in T.serial(2):
                    T.copy(A[0, k * 16], a)
                    T.copy(B[0, k * 16], b)
                    T.tcgen05_gemm(a, b, acc, transpose_B=True, clear_accum=k == 0, mbar=step)
                    T.barrier_wait(step, k)
                T.tcgen05_before_thread_sync()
                T.tcgen05_mma_arrive(done)
            else:
                T.barrier_wait(done, 0)
                T.tcgen05_after_thread_sync()
                T.copy(acc, held)
                T.copy(held, C)
            T.deallocate_tmem(acc)

    a, b = whole((128, 32), "float16"), whole((64, 32), "float16", seed=1)
    assert_same(run(kernel, a, b), a.astype(np.float32) @ b.T)


def test_second_names():
    assert (T.wgmma_mma, T.tcgen05_mma) == (T.wgmma_gemm, T.tcgen05_gemm)
