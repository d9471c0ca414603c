"""Kernels whose blocks wait for each other. `release` and `acquire` are memory orders, which a test may weaken."""

import tilewright.language as T


def counter_barrier(blocks, rounds, release="release", acquire="acquire", absent=0):
    """In each round, a row gains the next row, reversed. The barrier opens with `absent` blocks too few."""

    @T.macro
    def barrier(Count, number):
        T.sync_threads()
        if T.get_thread_binding() == 0:
            T.atomic_add(Count[0], 1, release)
            while T.atomic_load(Count[0], acquire) < (number + 1) * blocks - absent:  # the barrier's wait
                pass
        T.sync_threads()

    @T.prim_func
    def kernel(X: T.Tensor((blocks, 40), "int32"), Count: T.Tensor(1, "int32"), Out: T.Tensor((blocks, 40), "int32")):
        with T.Kernel(blocks, threads=64) as b:
            row = T.alloc_fragment(40, "int32")
            T.copy(X[b, :], row)
            for step in T.serial(rounds):
                for i in T.Parallel(40):
                    row[i] += X[(b + 1) % blocks, 39 - i]
                barrier(Count, 2 * step)
                T.copy(row, X[b, :])
                barrier(Count, 2 * step + 1)
            T.copy(row, Out[b, :])

    return kernel


def look_back_scan(blocks, release="release", acquire="acquire"):
    """A block publishes its own sum, with the status 1, and then the sum up to its end, with the status 2."""
    width = 48

    @T.prim_func
    def kernel(
        X: T.Tensor(blocks * width, "int32"), Status: T.Tensor(blocks, "int32"), Out: T.Tensor(blocks * width, "int32")
    ):
        Sums = T.alloc_global((blocks, 2), "int32")
        with T.Kernel(blocks, threads=64) as b:
            tile, before = T.alloc_shared(width, "int32"), T.alloc_shared(1, "int32")
            T.copy(X[b * width], tile)
            T.cumsum(tile)
            if T.get_thread_binding() == 0:
                Sums[b, 0] = tile[width - 1]
                T.atomic_store(Status[b], 1, release)
                total, back = T.alloc_var("int32", 0), T.alloc_var("int32", b - 1)
                while back >= 0:
                    status = T.atomic_load(Status[back], acquire)
                    if status != 0:
                        total += Sums[back, status - 1]
                        back = T.if_then_else(status == 2, -1, back - 1)
                Sums[b, 1] = total + tile[width - 1]
                T.atomic_store(Status[b], 2, release)
                before[0] = total
            for i in T.Parallel(width):
                Out[b * width + i] = before[0] + tile[i]

    return kernel


def stream_sums(rows, depth, blocks, release="release", acquire="acquire"):
    """Stream-K's fix-up: blocks have equal runs of (row, k), and add their parts of a row's sum under its lock."""
    each = -(-rows * depth // blocks)

    @T.prim_func
    def kernel(
        X: T.Tensor((rows, depth, 16), "int32"),
        Locks: T.Tensor(rows, "int32"),
        Begun: T.Tensor(rows, "int32"),
        Out: T.Tensor((rows, 16), "int32"),
    ):
        with T.Kernel(blocks, threads=32) as b:
            part, at = T.alloc_fragment(16, "int32"), T.alloc_var("int32", b * each)
            while at < T.min((b + 1) * each, rows * depth):
                row, first = at // depth, at % depth
                at = T.min((b + 1) * each, (row + 1) * depth)
                T.clear(part)
                for k in T.serial(first, at - row * depth):
                    for i in T.Parallel(16):
                        part[i] += X[row, k, i]
                if T.get_thread_binding() == 0:
                    while T.atomic_max(Locks[row], 1, acquire, return_prev=True) == 1:
                        pass
                T.sync_threads()
                for i in T.Parallel(16):
                    Out[row, i] = part[i] + T.if_then_else(Begun[row] == 1, Out[row, i], 0)
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    Begun[row] = 1
                    T.atomic_store(Locks[row], 0, release)

    return kernel


def relay(blocks, step, poll):
    """Each block adds its row to the finished row of the block that is `step` further on."""
    Rows = T.Tensor((blocks, 96), "int32")

    @T.prim_func
    def kernel(X: Rows, Flags: T.Tensor(blocks, "int32"), Out: Rows):
        with T.Kernel(blocks, threads=96) as b:
            tx, mine = T.get_thread_binding(), X[b, T.get_thread_binding()]
            if tx == 70 and 0 <= b + step < blocks:
                while poll(Flags[b + step]) == 0:
                    pass
            T.sync_threads()
            Out[b, tx] = mine + Out[b + step, tx]
            T.sync_threads()
            if tx == 0:
                T.atomic_store(Flags[b], 1, "release")

    return kernel


def swap_rows():
    """Reverses the order of rows in place, each of which waits out a grid barrier in a tile of 16 kB."""
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(X: T.Tensor((rows, 1 << 14), "int8")):
        with T.Kernel(rows) as b:
            tile = T.alloc_shared(1 << 14, "int8")
            T.copy(X[b, :], tile)
            T.sync_grid()
            T.copy(tile, X[rows - 1 - b, :])

    return kernel
