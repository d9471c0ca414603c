"""Tier 3: thread-level code."""

import numpy as np
import pytest
from helpers import assert_same, on_each_kind_of_target, refused, whole

import tilewright as tw
import tilewright.language as T

LANE, GROUP = np.arange(64) % 32, np.arange(64) % 8


def per_thread(body, dtype="int32", rows=1, threads=64):
    """A kernel in which each thread stores what `body(x)` gives for its own element."""

    @T.prim_func
    def kernel(X: T.Tensor(64, dtype), Out: T.Tensor((rows, 64), "int64")):
        with T.Kernel(1, threads=threads):
            tx, ty, tz = T.get_thread_bindings()
            thread = (tz * T.get_thread_extent(1) + ty) * T.get_thread_extent(0) + tx
            for row, value in enumerate(body(X[thread])):
                Out[row, thread] = value

    return kernel


def test_shuffles_votes_and_warp_reductions(run):
    x, thread = np.random.default_rng(0).permutation(64).astype(np.int32), np.arange(64)
    warps = x.reshape(2, 32)
    meanings = {
        lambda v: T.get_lane_idx() + 100 * T.get_warp_idx(): LANE + 100 * (thread // 32),
        lambda v: T.shfl_sync(v, 35): x[thread - LANE + 3],
        lambda v: T.shfl_sync(v, v, width=8): x[thread - GROUP + x % 8],
        lambda v: T.shfl_xor(v, 5): x[thread ^ 5],
        lambda v: T.shfl_down(v, 3, 8): x[np.where(GROUP < 5, thread + 3, thread)],
        lambda v: T.shfl_up(v, 2): x[np.where(LANE >= 2, thread - 2, thread)],
        lambda v: T.tvm_warp_shuffle(0xFFFFFFFF, v, 1, 32, 32): x[thread - LANE + 1],
        lambda v: T.tvm_warp_shuffle_up(0xFFFFFFFF, v, 1, 32, 32): x[np.where(LANE > 0, thread - 1, thread)],
        lambda v: T.tvm_warp_shuffle_down(0xFFFFFFFF, v, 1, 32, 32): x[np.where(LANE < 31, thread + 1, thread)],
        lambda v: T.warp_reduce_sum(T.float16(v)): warps.sum(1).repeat(32),
        T.warp_reduce_max: warps.max(1).repeat(32),
        T.warp_reduce_min: warps.min(1).repeat(32),
        lambda v: T.warp_reduce_bitand(v | 64): np.full(64, 64),
        lambda v: T.warp_reduce_bitor(v): np.full(64, 63),
        lambda v: T.ballot_sync(v % 3 == 0): ((warps % 3 == 0) << np.arange(32)).sum(1).repeat(32),
        lambda v: T.any_sync(v == 7): (warps == 7).any(1).repeat(32),
        lambda v: T.all_sync(v != 7): (warps != 7).all(1).repeat(32),
    }
    found = run(per_thread(lambda v: [f(v) for f in meanings], rows=len(meanings), threads=(16, 2, 2)), x)
    assert_same(found, np.array(list(meanings.values()), np.int64))


def test_all_reduce_along_an_axis_of_the_threads(run):
    @T.macro
    def body(value):
        along_x, along_y = T.alloc_local(1, "int32"), T.alloc_local(1, "int32")
        with T.attr(
            T.comm_reducer(lambda a, b: a + b, [T.int32(0)]), "reduce_scope", T.reinterpret(T.uint64(0), "int64")
        ):
            T.evaluate(
                T.tvm_thread_allreduce(T.uint32(1), value, True, along_x[0], T.get_thread_binding(0), dtype="handle")
            )
        with T.attr(T.comm_reducer(T.max, [T.min_value("int32")]), "reduce_scope", 0):
            T.evaluate(T.tvm_thread_allreduce(1, value, True, along_y[0], T.get_thread_binding(1)))
        return along_x[0], along_y[0]

    x = whole((4, 16), "int32")
    found = run(per_thread(body, rows=2, threads=(16, 4)), x.ravel())
    assert found.tolist() == [x.sum(1).repeat(16).tolist(), np.tile(x.max(0), 4).tolist()]


@pytest.mark.parametrize("explicit", [True, False])
def test_a_tree_reduction_with_or_without_its_barriers(run, explicit):
    @T.prim_func
    def kernel(X: T.Tensor((3, 200)), Out: T.Tensor(3)):
        with T.Kernel(3, threads=64) as b:
            tx, partial, mine = T.get_thread_binding(), T.alloc_shared(64, "float32"), T.alloc_local(4, "float32")
            T.copy(X[b, tx * 4], mine)
            partial[tx] = mine[0] + mine[1] + mine[2] + mine[3]
            span = T.alloc_var("int32", 32)
            while span > 0:
                if explicit:
                    T.sync_threads()
                if tx < span:
                    partial[tx] += partial[tx + span]
                span //= 2
            if tx == 63:
                Out[b] = partial[0]

    x = whole((3, 200))
    assert_same(run(kernel, x), x.sum(1))


def test_threads_under_a_condition_see_each_others_writes(run):
    @T.macro
    def body(value):
        tx, cells, counts = T.get_thread_binding(), T.alloc_shared(48, "int32"), T.alloc_shared(8, "int32")
        result = T.alloc_var("int32", -1)
        T.clear(counts)
        if tx < 48:
            cells[tx] = value
            result = cells[47 - tx]
        T.atomic_add(counts[tx % 8], value)
        return result, counts[(tx + 1) % 8]

    x = np.arange(64, dtype=np.int32) * 3
    found = run(per_thread(body, rows=2), x)
    assert found.tolist() == [[*x[47::-1], *[-1] * 16], x.reshape(8, 8).sum(0)[(GROUP + 1) % 8].tolist()]


def test_exchanges_inside_divergent_loops_and_branches(run):
    @T.macro
    def body(value):
        warp, total, turns = T.get_warp_idx(), T.alloc_var("int32"), T.alloc_var("int32")
        for step in range(3 + 4 * warp):
            if step == 1 + warp:
                continue
            if warp == 1:
                if step == 5:
                    break
                total += T.shfl_xor(value, step)
            else:
                total += T.warp_reduce_max(value + step)
            T.sync_warp()
        while T.any_sync(value > turns):
            turns += 10
        return total, turns

    x, high = np.arange(64, dtype=np.int32), np.arange(32, 64)
    found = run(per_thread(body, rows=2), x)
    assert found.tolist() == [[64] * 32 + sum(high ^ step for step in (0, 1, 3, 4)).tolist(), [40] * 32 + [70] * 32]


def test_threads_and_blocks_may_return(target):
    @T.prim_func
    def kernel(Out: T.Tensor((3, 40), "int32")):
        with T.Kernel(3, threads=40) as b:
            cells = T.alloc_shared(40, "int32")
            if b == 1:
                T.thread_return()
            for tx in T.thread_binding(0, 36, thread="threadIdx.x"):
                for step in range(4):
                    if tx >= 30 - step:
                        T.thread_return()
                    cells[tx] = step
                    Out[b, tx] += cells[0] + 1
            T.sync_threads()
            Out[b, 39] += 1

    out = np.zeros((3, 40), np.int32)
    tw.compile(kernel, target=target)(out)
    row = [10] * 27 + [6, 3, 1] + [0] * 9 + [1]
    assert out.tolist() == [row, [0] * 40, row]


def test_tile_operations_are_collective_and_a_plain_atomic_counts_every_thread(run):
    @T.prim_func
    def kernel(X: T.Tensor((8, 8)), Out: T.Tensor((9, 8))):
        with T.Kernel(1, threads=96):
            tx, x, acc = T.get_thread_binding(), T.alloc_shared((8, 8), "float32"), T.alloc_fragment((8, 8), "float32")
            scale = T.alloc_local(1, "float32")
            scale[0] = X[0, 0]
            T.clear(Out)
            T.clear(acc)
            if tx < 8:
                T.copy(X[tx, :], x[7 - tx, :])
            if tx >= 64:
                T.gemm(x, x, acc)
                T.sync_threads(1, 32)
            if tx > 500 + X[0, 0]:
                T.clear(acc)
            for i, j in T.Parallel(8, 8):
                Out[i, j] = acc[i, j] * scale[0]
            T.atomic_add(Out[8, 0], 1)
            Out[8, 1] += 1

    x = whole((8, 8), seed=3)
    assert_same(run(kernel, x), np.vstack([x[::-1] @ x[::-1] * x[0, 0], [96, 1, 0, 0, 0, 0, 0, 0]], dtype="f"))


@pytest.mark.parametrize("annotated", [False, True])
def test_which_thread_runs_an_iteration(run, annotated):
    @T.prim_func
    def kernel(X: T.Tensor((6, 10), "int32"), Out: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=8):
            tile, mine = T.alloc_fragment((6, 10), "int32"), T.alloc_var("int32")
            if annotated:
                T.annotate_layout({tile: T.Fragment((6, 10), forward_fn=lambda i, j: (i, j))})
            T.copy(X, tile)
            for i, j in T.Parallel(6, 10):
                mine += tile[i, j]
            Out[T.get_thread_binding()] = mine

    x = whole((6, 10), "int32")
    assert run(kernel, x).tolist() == ([*x.sum(1), 0, 0] if annotated else [x.ravel()[t::8].sum() for t in range(8)])


def test_a_barrier_that_some_threads_skip_is_an_error(run):
    with refused("threads of the block reach this barrier together", tw.KernelError):

        @T.prim_func
        def kernel(Out: T.Tensor(64)):
            with T.Kernel(1, threads=64):
                Out[T.get_thread_binding()] = 1
                if T.get_thread_binding() < 48:
                    T.sync_threads()  # here

        run(kernel)


def test_a_grid_barrier(run):
    @T.prim_func
    def kernel(X: T.Tensor((4, 8)), Y: T.Tensor((4, 8))):
        with T.Kernel(4) as b:
            tile = T.alloc_shared(8, "float32")
            for _ in range(3):
                T.copy(X[(b + 1) % 4, :], tile)
                T.copy(tile, Y[b, :])
                T.sync_grid()
                for i in T.Parallel(8):
                    X[b, i] = Y[b, i] + Y[3 - b, i]
                T.sync_grid()

    x = whole((4, 8))
    found = run(kernel, x.copy())
    for _ in range(3):
        y = np.roll(x, -1, 0)
        x = y + y[::-1]
    assert_same(found, y)


def test_exchanges_in_conditional_expressions_and_parallel_loops(run):
    @T.prim_func
    def kernel(X: T.Tensor(64, "int32"), Out: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Out[0, i] = T.warp_reduce_sum(X[i])
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            Out[1, tx] = T.shfl_xor(X[tx], 1) if tx < 32 else -1
            Out[2, tx] = tx > 3 and T.any_of(X[tx : tx + 1])

    x = whole(64, "int32")
    assert run(kernel, x).tolist() == [
        x.reshape(2, 32).sum(1).repeat(32).tolist(),
        [*x[np.arange(32) ^ 1], *[-1] * 32],
        ((np.arange(64) > 3) & (x != 0)).tolist(),
    ]


def test_a_fragment_that_nothing_spreads_is_each_threads_own(run):
    @T.prim_func
    def kernel(X: T.Tensor((40, 4)), Out: T.Tensor((2, 40))):
        with T.Kernel(1, threads=40):
            tx, total, row = T.get_thread_binding(), T.alloc_fragment(1, "float32"), T.alloc_fragment(4, "float32")
            T.clear(total)
            T.copy(X[tx, :], row)
            for j in range(4):
                total[0] += row[j] * X[tx, j]
            Out[0, tx] = total[0]
        with T.Kernel(1):
            temporary = T.alloc_fragment(1, "float32")
            for i in T.Parallel(40):
                temporary[0] = X[i, 0]
                Out[1, i] = temporary[0] + 1

    x = whole((40, 4))
    assert_same(run(kernel, x), np.stack([(x * x).sum(1), x[:, 0] + 1]))


def test_a_long_search_is_not_a_wait(run):
    @T.prim_func
    def kernel(X: T.Tensor(2500, "int32"), Found: T.Tensor(1, "int32")):
        with T.Kernel(1):
            position = T.alloc_var("int32")
            while X[position] < 2400:
                position += 1
            Found[0] = position

    assert run(kernel, np.arange(2500, dtype=np.int32)).tolist() == [2400]


def test_threads_run_their_own_iterations_of_a_layout_in_step(run):
    @T.prim_func
    def kernel(X: T.Tensor((32, 3), "int32"), Out: T.Tensor((32, 3), "int32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(32, 3, loop_layout=T.Fragment((32, 3), forward_thread_fn=lambda i, j: 31 - i)):
                Out[i, j] = T.warp_reduce_sum(X[i, j]) * 100 + T.get_thread_binding()

    x = whole((32, 3), "int32")
    assert (run(kernel, x) == x.sum(0) * 100 + np.arange(31, -1, -1)[:, None]).all()


def test_a_copy_by_elements_reads_everything_before_it_writes(run):
    @T.prim_func
    def kernel(X: T.Tensor((2, 4), "int32"), Out: T.Tensor((3, 2, 4), "int32")):
        with T.Kernel(1, threads=2):
            own, rows = T.alloc_local(4, "int32"), T.alloc_shared((2, 4), "int32")
            nibbles, tx = T.alloc_shared((2, 4), "int4"), T.get_thread_binding()
            T.copy(X[tx, :], own)
            T.copy(X, rows)
            T.copy(X, nibbles)
            T.copy(own[0:3], own[1:4])
            T.copy(rows[tx, 0:3], rows[tx, 1:4])
            T.copy(nibbles[:, 0:3], nibbles[:, 1:4])
            T.copy(own, Out[0, tx, :])
            T.copy(rows, Out[1, :, :])
            T.copy(nibbles, Out[2, :, :])

    assert run(kernel, np.arange(8, dtype=np.int32).reshape(2, 4)).tolist() == [[[0, 0, 1, 2], [4, 4, 5, 6]]] * 3


def test_a_long_loop_ends_once_every_thread_has_returned(run):
    @T.prim_func
    def kernel(Trips: T.Tensor(32, "int32"), Out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            Out[tx] = 0
            for i in T.serial(1 << 40):
                if Trips[tx] <= i:
                    T.thread_return()
                Out[tx] += 1
                T.sync_warp()
                if i == 100:
                    break

    trips = np.arange(32, dtype=np.int32) % 5
    assert (run(kernel, trips) == trips).all()


def test_a_threads_updates_that_collide_through_a_wrapped_index_are_all_made(run):
    @T.prim_func
    def kernel(A: T.Tensor(8, "int32"), Out: T.Tensor(10, "int32")):
        with T.Kernel(1, threads=1):
            T.clear(Out)
            for i in T.serial(8):
                Out[T.cast(T.cast(i - 4, T.uint32), T.int64) % 10] += A[i]

    assert run(kernel, np.arange(1, 9, dtype=np.int32)).tolist() == [5, 6, 8, 10, 3, 4, 0, 0, 0, 0]


@on_each_kind_of_target("interpret")
def test_a_binding_of_a_whole_axis_is_its_index(run):
    @T.prim_func
    def kernel(Out: T.Tensor((3, 2, 4), "int32")):
        with T.Kernel(3, threads=(4, 2)):
            b, y = T.thread_binding(3, thread="blockIdx.x"), T.launch_thread("threadIdx.y", 2)
            x = T.thread_binding(10, 14, thread="threadIdx.x")
            Out[b, y, x - 10] = b * 8 + y * 4 + x

    assert run(kernel).ravel().tolist() == list(range(10, 34))


def test_a_binding_of_part_of_an_axis_needs_a_loop():
    with refused("It leaves out some threads"):

        @T.prim_func
        def kernel(Out: T.Tensor(1, "int32")):
            with T.Kernel(threads=64):
                Out[0] = T.thread_binding(32, thread="threadIdx.x")  # here


@on_each_kind_of_target("interpret")
def test_votes_of_a_warp_and_of_a_block(run):
    @T.prim_func
    def kernel(X: T.Tensor(160, "int32"), Bits: T.Tensor(1, "int32"), Out: T.Tensor((8, 160), "int64")):
        with T.Kernel(threads=160):
            t = T.get_thread_binding()
            x = X[t]
            Out[0, t] = T.syncthreads_count(x % 3)
            Out[1, t] = T.syncthreads_and(x >= 0) + 2 * T.syncthreads_and(x > 0)
            Out[2, t] = T.syncthreads_or(x == 7) + 2 * T.syncthreads_or(x < 0)
            Out[3, t] = 63 - T.clz(T.ballot(x % 5 == 0))
            Out[4, t] = T.get_warp_group_idx() * 100 + T.get_warp_group_idx(16, 3) * 10 + T.get_warp_idx_sync()
            for scope in ("shared", "warp"):
                T.tvm_storage_sync(scope)
            if t % 32 < 3:
                Out[5, t], Out[6, t] = T.activemask(), T.tvm_warp_activemask()
                T.atomic_or(Bits[0], 1 << t // 32 * 2)

    t = np.arange(160)
    x = np.random.default_rng(0).permutation(t).astype("i")
    out = run(kernel, x, bits := np.zeros(1, "i"))
    last = np.array([np.flatnonzero(warp % 5 == 0)[-1] for warp in x.reshape(5, 32)]).repeat(32)
    active = np.where(t % 32 < 3, 7, 0)
    expected = [106, 1, 1, last, t // 128 * 100 + t // 48 * 10 + t // 32, active, active, 0]
    assert_same(out, np.broadcast_arrays(*expected))
    assert bits[0] == 0b101010101


def test_each_thread_runs_all_of_a_parallel_loop_that_writes_only_local_arrays(run):
    @T.prim_func
    def kernel(X: T.Tensor((64, 4), "int32"), Out: T.Tensor((64, 4), "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            own, total = T.alloc_local(4, "int32"), T.alloc_local(1, "int32")
            total[0] = 0
            for i in T.Parallel(64):
                total[0] += X[i, 0]
            for i in T.Parallel(4):
                own[i] = X[tx, i] + total[0]
            T.copy(own, Out[tx, :])

    x = whole((64, 4), "int32")
    assert_same(run(kernel, x), x + int(x[:, 0].sum()))


def test_some_warps_share_a_parallel_loop_with_a_local_temporary(run):
    @T.prim_func
    def kernel(X: T.Tensor((40, 4), "int32"), Out: T.Tensor(40, "int32")):
        with T.Kernel(1, threads=64):
            total = T.alloc_local(1, "int32")
            if T.get_thread_binding() >= 32:
                for i in T.Parallel(40):
                    total[0] = 0
                    for j in T.Pipelined(4):
                        total[0] += X[i, j]
                    Out[i] = total[0]

    x = whole((40, 4), "int32")
    assert_same(run(kernel, x), x.sum(1, dtype=np.int32))


def test_an_iteration_with_a_thread_to_itself_keeps_its_variable(run):
    @T.prim_func
    def kernel(X: T.Tensor((3, 40), "int32"), Out: T.Tensor(40, "int32")):
        with T.Kernel(1, threads=64):
            total = T.alloc_var("int32", init=1)
            for k in T.serial(3):
                for i in T.Parallel(40):
                    total += X[k, i]
            for i in T.Parallel(40):
                Out[i] = total

    x = whole((3, 40), "int32")
    assert_same(run(kernel, x), 1 + x.sum(0, dtype=np.int32))


@pytest.mark.parametrize("threads", [64, 96])
def test_a_barrier_in_a_parallel_loop_orders_its_iterations(run, threads):
    @T.prim_func
    def kernel(X: T.Tensor(64, "int32"), Out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared(64, "int32")
            for i in T.Parallel(64):
                tile[i] = X[i]
                T.sync_threads()
                Out[i] = tile[63 - i]

    x = whole(64, "int32")
    assert_same(run(kernel, x), x[::-1])


def test_one_warp_updates_an_element_of_a_fragment_once(run):
    @T.prim_func
    def kernel(X: T.Tensor(8, "int32"), Out: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=96):
            if T.get_thread_binding() < 32:
                total = T.alloc_fragment(1, "int32")
                total[0] = 0
                for k in T.serial(8):
                    total[0] += X[k]
                for i in T.Parallel(8):
                    Out[i] = X[i] * total[0]

    x = whole(8, "int32")
    assert_same(run(kernel, x), x * int(x.sum()))
