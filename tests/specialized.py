"""Warp-specialised kernels that several test files share. A `fault` plants one mistake."""

import tilewright as tw
import tilewright.language as T

MANUAL = {tw.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


def relay(steps=5, slots=2, fault=None):
    """One warpgroup loads rows into a ring, and another doubles them."""

    @T.prim_func
    def kernel(X: T.Tensor((steps, 128), "float32"), Y: T.Tensor((steps, 128), "float32")):
        with T.Kernel(1, threads=256):
            ring = T.alloc_shared((slots, 128), "float32")
            full = T.alloc_barrier([{"count": 160, "straddle": 96}.get(fault, 128)] * slots)
            free = T.alloc_barrier([128] * slots)
            t = T.get_thread_binding()
            if t < 128:
                for k in T.serial(steps):
                    if fault != "unawaited":
                        T.barrier_wait(full[k % slots], k // slots % 2)  # consumer
                    if fault == "early release":
                        T.barrier_arrive(free[k % slots])
                    Y[k, t] = 2 * ring[k % slots, 127 - t]  # read
                    if fault not in ("early release", "no release"):
                        T.barrier_arrive(free[k % (slots + (fault == "index"))])  # release
            else:
                for k in T.serial(steps):
                    T.barrier_wait(free[k % slots], (k // slots + (fault != "parity")) % 2)  # producer
                    if fault == "late load":
                        T.barrier_arrive(full[k % slots])
                    if fault == "bytes":
                        T.mbarrier_expect_tx(full[k % slots], 4)
                    T.tma_copy(X[k, :], ring[k % slots, :], barrier=full[k % slots])  # load
                    if fault != "late load":
                        T.barrier_arrive(full[k % slots])  # publish

    return kernel


def ring_gemm(m, n, k, tile=(64, 64, 32), stages=3, consumers=1, fault=None, dtype="float16"):
    """A producer's TMA ring, and consumers that leave one wgmma running while they wait for the next slot."""
    (rows, columns, depth), each = tile, tile[0] // consumers

    @T.macro
    def consume(group, a, b, full, free, C, row, column):
        T.inc_max_nreg(232)
        acc = T.alloc_fragment((each, columns), "float32")
        T.clear(acc)
        for step in T.serial(T.ceildiv(k, depth)):
            T.barrier_wait(full[step % stages], step // stages % 2)
            T.wgmma_gemm(a[step % stages, group * each : (group + 1) * each, :], b[step % stages, :, :], acc)  # gemm
            if fault != "running gemm":
                T.wait_wgmma(1)
            if step > 0:
                T.barrier_arrive(free[(step - 1) % stages])
        T.wait_wgmma(0)
        T.copy(acc, C[row + group * each, column])

    @T.prim_func
    def kernel(A: T.Tensor((m, k), dtype), B: T.Tensor((k, n), dtype), C: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=128 * (consumers + 1)) as (bx, by):
            a, b = T.alloc_shared((stages, rows, depth), dtype), T.alloc_shared((stages, depth, columns), dtype)
            full, free = T.alloc_barrier([128] * stages), T.alloc_barrier([128 * consumers] * stages)
            t = T.get_thread_binding()
            if t < 128:
                T.dec_max_nreg(40)
                for step in T.serial(T.ceildiv(k, depth)):
                    slot = step % stages
                    T.barrier_wait(free[slot], (step // stages + 1) % 2)
                    T.tma_copy(A[by * rows, step * depth], a[slot, :, :], barrier=full[slot])
                    T.tma_copy(B[step * depth, bx * columns], b[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])
            elif t < 256:
                consume(0, a, b, full, free, C, by * rows, bx * columns)
            elif consumers > 1:
                consume(1, a, b, full, free, C, by * rows, bx * columns)

    return kernel


def turns(rounds=3, first=100, counts=(256, 256)):
    """Two warpgroups take turns to update one tile, each waiting at its own number and arriving at the other's."""

    @T.prim_func
    def kernel(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tile, t = T.alloc_shared((128,), "int32"), T.get_thread_binding()
            T.copy(X, tile)
            if t < 128:
                for _ in T.serial(rounds):
                    T.sync_threads(first, counts[0])  # first turn
                    tile[t] = tile[t] * 3
                    T.named_barrier_arrive(first + 1, 256)
            else:
                T.named_barrier_arrive(first, counts[1])
                for _ in T.serial(rounds):
                    T.sync_threads(first + 1, 256)
                    tile[255 - t] = tile[255 - t] + t
                    T.named_barrier_arrive(first, counts[1])
            T.copy(tile, Y)

    return kernel
