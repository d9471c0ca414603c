"""Roles run concurrently, with the same results on every target."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, on_each_kind_of_target, refused, slow, whole
from specialized import MANUAL, relay, ring_gemm, turns

import tilewright as tw
import tilewright.language as T


def test_a_ring_hands_rows_from_one_role_to_another(run):
    x = whole((5, 128))
    assert_same(run(relay(), x), 2 * x[:, ::-1])


@pytest.mark.parametrize("consumers", [1, slow(2)])
def test_a_producer_feeds_running_gemms(run, consumers):
    a, b = whole((100, 136), "float16"), whole((136, 64), "float16", seed=1)
    kernel = ring_gemm(100, 64, 136, (64 * consumers, 64, 32), consumers=consumers)
    assert_same(run(kernel, a, b), a.astype(np.float32) @ b)


def test_warpgroups_take_turns_at_numbered_barriers(run):
    x = expected = whole(128, "int32")
    for _ in range(3):
        expected = expected * 3 + np.arange(255, 127, -1, dtype=np.int32)
    assert_same(run(turns(), x), expected)


def test_one_piece_of_code_can_take_both_turns(target):
    @T.prim_func
    def kernel(Y: T.Tensor((8, 32), "int32")):
        with T.Kernel(1, threads=64):
            last, t = T.alloc_shared((32,), "int32"), T.get_thread_binding()
            if t >= 32:
                last[t - 32] = t
                T.named_barrier_arrive(1, 64)
            for k in T.serial(4):
                T.sync_threads(1 + t // 32, 64)
                last[t % 32] = last[t % 32] * 2 + t // 32
                Y[2 * k + t // 32, t % 32] = last[t % 32]
                T.named_barrier_arrive(2 - t // 32, 64)

    rows = [np.arange(32, 64, dtype=np.int32)]
    for step in range(8):
        rows.append(rows[-1] * 2 + step % 2)
    assert_same(tw.compile(kernel, -1, target=target, pass_configs=MANUAL)(), np.stack(rows[1:]))


def test_more_numbers_than_a_gpu_has_barriers(run):
    @T.prim_func
    def kernel(Y: T.Tensor((20, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared((20, 32), "int32"), T.get_thread_binding()
            if t < 32:
                for k in T.serial(20):
                    tile[k, t] = k * t
                    T.named_barrier_arrive(100 + k, 64)
            else:
                for k in T.serial(20):
                    T.sync_threads(100 + k, 64)
                    Y[k, t - 32] = tile[k, 63 - t]

    assert_same(run(kernel), np.outer(np.arange(20), np.arange(31, -1, -1)).astype(np.int32))


@on_each_kind_of_target("cpu")
def test_a_variable_may_hold_a_barriers_number(run):
    @T.prim_func
    def kernel(First: T.Tensor((1,), "int32"), Y: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, t, number = T.alloc_shared((4, 32), "int32"), T.get_thread_binding(), T.alloc_var("int32", First[0])
            if t < 32:
                for k in T.serial(4):
                    T.sync_threads(number, 64)
                    Y[k, t] = tile[k, 31 - t]
                    number += 1
            else:
                for k in T.serial(4):
                    tile[k, t - 32] = k * t
                    T.named_barrier_arrive(First[0] + k, 64)

    assert_same(run(kernel, np.array([100], np.int32)), np.outer(np.arange(4), np.arange(63, 31, -1)).astype(np.int32))
    with pytest.raises(tw.KernelError, match="computed at run time is below 128"):
        run(kernel, np.array([125], np.int32))


@on_each_kind_of_target("interpret")
@pytest.mark.parametrize("holder", [lambda: T.alloc_var("int32"), lambda: T.alloc_local((1,), "int32")])
def test_a_variable_may_hold_the_number_of_a_warp(run, holder):
    @T.prim_func
    def kernel(Y: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, full, t, warp = T.alloc_shared((32,), "int32"), T.alloc_barrier(32), T.get_thread_binding(), holder()
            warp[0] = t // 32
            if warp[0] == 0:
                T.barrier_wait(full, 0)
                for k in T.serial(2):
                    Y[k, t] = tile[31 - t] + warp[0]
                    warp[0] += 5
            else:
                tile[t - 32] = t
                T.barrier_arrive(full)

    assert_same(run(kernel), np.arange(63, 31, -1, dtype=np.int32) + np.array([[0], [5]], np.int32))


@pytest.mark.parametrize("with_mbarriers", [False, slow(True)])
def test_roles_alternate_in_a_common_loop_and_keep_their_fragments(run, with_mbarriers):
    """With no mbarriers, the barriers between consecutive roles are all that orders them."""

    @T.prim_func
    def kernel(A: T.Tensor((64, 96), "float16"), B: T.Tensor((96, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc, ready, done = T.alloc_fragment((64, 32), "float32"), T.alloc_barrier(128), T.alloc_barrier(128)
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                with T.ws(0):
                    if with_mbarriers:
                        T.barrier_wait(done, (k + 1) % 2)
                        T.tma_copy(A[0, k * 32], a, barrier=ready)
                    else:
                        T.copy(A[0, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    if with_mbarriers:
                        T.barrier_arrive(ready)
                with T.ws(1):
                    if with_mbarriers:
                        T.barrier_wait(ready, k % 2)
                    T.gemm(a, b, acc)
                    if with_mbarriers:
                        T.barrier_arrive(done)
            T.copy(acc, C)

    a, b = whole((64, 96), "float16"), whole((96, 32), "float16", seed=1)
    assert_same(run(kernel, a, b), a.astype(np.float32) @ b)


@pytest.mark.parametrize("configs", [MANUAL, slow(None)])
def test_consecutive_roles_may_each_hold_a_whole_loop(target, configs):
    @T.prim_func
    def kernel(X: T.Tensor((4, 64), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=256):
            slot, full, free = T.alloc_shared((64,), "float32"), T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                row, total = T.alloc_fragment((64,), "float32"), T.alloc_fragment((1,), "float32")
                for k in T.serial(4):
                    T.barrier_wait(full, k % 2)
                    T.copy(slot, row)
                    T.barrier_arrive(free)
                    T.reduce_sum(row, total)
                    Y[k] = total[0]
            with T.ws(1):
                for k in T.serial(4):
                    T.barrier_wait(free, (k + 1) % 2)
                    T.copy(X[k, :], slot)
                    T.barrier_arrive(full)

    x = whole((4, 64))
    assert_same(tw.compile(kernel, -1, target=target, pass_configs=configs)(x), x.sum(1))


def test_single_warps_and_threads_are_roles_with_their_own_counters(run):
    """Three warps of one warpgroup wait for each other, and two of them would share an AMD wavefront."""

    @T.prim_func
    def kernel(X: T.Tensor((7, 32), "float32"), Y: T.Tensor((7, 32), "float32")):
        with T.Kernel(1, threads=160):
            ring, staged = T.alloc_shared((3, 32), "float32"), T.alloc_shared((32,), "float32")
            full, free = T.alloc_barrier([1] * 3), T.alloc_barrier([32] * 3)
            made, taken = T.alloc_barrier(32), T.alloc_barrier(1)
            slot, phase, t = T.alloc_var("int32"), T.alloc_local((1,), "int32"), T.get_thread_binding()
            warp = T.shfl_sync(t // 32, 0)
            phase[0] = 0
            if warp < 3:
                for k in T.serial(7):
                    if t == 0:
                        T.barrier_wait(free[slot], phase[0] ^ 1)
                        T.tma_copy(X[k, :], ring[slot, :], barrier=full[slot])
                        T.barrier_arrive(full[slot])
                    elif warp == 1:
                        T.barrier_wait(full[slot], phase[0])
                        T.barrier_wait(taken, (k + 1) % 2)
                        staged[t - 32] = T.shfl_xor(ring[slot, t - 32], 1) + T.shfl_sync(ring[slot, t - 32], 5)
                        T.barrier_arrive(free[slot])
                        T.barrier_arrive(made)
                    elif 64 <= t < 96:
                        T.barrier_wait(made, k % 2)
                        T.copy(staged, Y[k, :])
                        if t == 70:
                            T.barrier_arrive(taken)
                    slot += 1
                    if slot == 3:
                        slot = 0
                        phase[0] ^= 1

    x = whole((7, 32))
    assert_same(run(kernel, x), x[:, np.arange(32) ^ 1] + x[:, 5:6])


def test_a_role_need_not_be_contiguous_and_deals_out_its_own_loops(run):
    @T.prim_func
    def kernel(X: T.Tensor((300,), "int32"), Y: T.Tensor((300,), "int32")):
        with T.Kernel(1, threads=384):
            tile, full, t = T.alloc_shared((300,), "int32"), T.alloc_barrier(128), T.get_thread_binding()
            if t // 128 != 1:
                T.barrier_wait(full, 0)
                for i in T.Parallel(300):
                    Y[i] = tile[i] + 10 * t
            else:
                T.copy(X, tile)
                T.barrier_arrive(full)

    x, rank = whole(300, "int32"), np.arange(300, dtype=np.int32) % 256
    assert_same(run(kernel, x), x + 10 * np.where(rank < 128, rank, rank + 128))


@pytest.mark.parametrize("configs", [None, MANUAL])
def test_a_bare_barrier_joins_its_role_or_with_manual_barriers_the_block(target, configs):
    @T.prim_func
    def kernel(Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            table, t = T.alloc_shared((128,), "int32"), T.get_thread_binding()
            if t < 64:
                table[t] = t
                T.sync_threads()
                Y[t] = table[127 - t if configs else 63 - t]
            else:
                table[t] = t
                T.sync_threads()
                Y[t] = table[127 - t if configs else 191 - t]

    expected = np.arange(128, dtype=np.int32)
    expected = expected[::-1] if configs else expected.reshape(2, 64)[:, ::-1].ravel()
    assert_same(tw.compile(kernel, -1, target=target, pass_configs=configs)(), expected)


def test_a_store_for_the_whole_block_counts_once_and_returned_warps_are_not_awaited(run):
    @T.prim_func
    def kernel(Y: T.Tensor((65,), "int32")):
        with T.Kernel(1, threads=128):
            done, t = T.alloc_barrier(32), T.get_thread_binding()
            Y[64] = 1
            Y[64] += 2
            if t >= 96:
                T.thread_return()
            if t < 32:
                T.barrier_wait(done, 0)
            elif t < 64:
                T.barrier_arrive(done)
            for i in T.Parallel(64):
                Y[i] = i

    assert_same(run(kernel), np.r_[0:64, 3].astype(np.int32))


@pytest.mark.parametrize("is_bounded", [False, slow(True)])
def test_roles_may_spin_on_a_flag_in_shared_memory(run, is_bounded):
    @T.prim_func
    def kernel(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=64):
            tile, flag, t = T.alloc_shared((32,), "int32"), T.alloc_shared((1,), "int32"), T.get_thread_binding()
            T.clear(flag)
            if t < 32:
                if is_bounded:
                    for _ in T.serial(10_000):
                        if T.atomic_load(flag[0], memory_order="acquire") == 32:
                            break
                else:
                    while T.atomic_load(flag[0], memory_order="acquire") < 32:
                        pass
                Y[t] = tile[31 - t]
            else:
                tile[t - 32] = t
                T.atomic_add(flag[0], 1, memory_order="release")

    assert_same(run(kernel), np.arange(63, 31, -1, dtype=np.int32))


def test_a_fragment_of_the_block_may_be_read_by_a_role(run):
    @T.prim_func
    def kernel(X: T.Tensor((256,), "float32"), Y: T.Tensor((2, 256), "float32")):
        with T.Kernel(1, threads=256):
            held = T.alloc_fragment((256,), "float32")
            T.copy(X, held)
            for group in (0, 1):
                with T.ws(group):
                    T.copy(held, Y[group, :])

    x = whole(256)
    assert_same(run(kernel, x), np.stack([x, x]))


def test_a_failed_assertion_in_a_role_leaves_nobody_waiting(run):
    @T.prim_func
    def kernel(X: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            done = T.alloc_barrier(128)
            with T.ws(0):
                T.barrier_wait(done, 0)
                Y[0] = 1
            with T.ws(1):
                T.device_assert(X[0] > 0, "positive")
                T.barrier_arrive(done)

    with pytest.raises(tw.KernelError, match="positive"):
        run(kernel, np.zeros(1, np.int32))


def test_a_deadlock_on_the_cpu_is_an_error(native):
    with pytest.raises(tw.KernelError, match="wait for each other"):
        tw.compile(relay(fault="no release"), -1, target=native)(whole((5, 128)))


def test_elected_threads(run):
    @T.prim_func
    def kernel(Y: T.Tensor((3, 128), "bool")):
        with T.Kernel(1, threads=128):
            for row, extent in enumerate((0, 32, 48)):
                Y[row, T.get_thread_binding()] = T.shuffle_elect(extent)

    assert_same(run(kernel), np.arange(128) % np.array([[128], [32], [64]]) == 0)


@pytest.mark.slow
def test_a_lane_of_each_warp_waits_for_its_own_turn(run):
    @T.prim_func
    def kernel(Y: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=160):
            tile, tx = T.alloc_shared(4, "int32"), T.get_thread_binding()
            full, taken = T.alloc_barrier([1] * 4), T.alloc_barrier([1] * 4)
            if tx < 128:
                if tx % 32 == 0:
                    T.barrier_wait(full[tx // 32], 0)
                    Y[tx // 32] = tile[tx // 32]
                    T.barrier_arrive(taken[tx // 32])
            elif tx == 128:
                for turn in T.serial(4):
                    tile[3 - turn] = turn
                    T.barrier_arrive(full[3 - turn])
                    T.barrier_wait(taken[3 - turn], 0)

    assert run(kernel).tolist() == [3, 2, 1, 0]


def test_two_roles_cannot_share_a_fragment():
    with refused("fragment acc is used by threads 0 to 127, and here by threads 128 to 255"):

        @T.prim_func
        def kernel(Y: T.Tensor((64,), "float32")):
            with T.Kernel(1, threads=256):
                acc = T.alloc_fragment((64,), "float32")
                with T.WarpSpecialize(0):
                    T.fill(acc, 1)
                with T.ws(1):
                    T.copy(acc, Y)  # here


def test_the_block_cannot_work_together_after_a_role_has_returned():
    with refused("a role may have returned"):

        @T.prim_func
        def kernel(X: T.Tensor((1,), "int32"), Y: T.Tensor((64,), "float32")):
            with T.Kernel(1, threads=256):
                with T.ws(0):
                    T.sync_threads()
                    if X[0] > 0:
                        T.thread_return()
                T.clear(Y)  # here


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda bars, x: T.ws(2), "warpgroups, which are 0 to 1"),
        (lambda bars, x: T.alloc_barrier([32, 0]), "counts from 1"),
        (lambda bars, x: T.barrier_arrive(x), "takes an mbarrier"),
        (lambda bars, x: T.barrier_wait(bars, 2), "0 or 1"),
        (lambda bars, x: bars[2], "outside"),
        (lambda bars, x: T.clear(bars), "holds no data"),
        (lambda bars, x: T.mbarrier_arrive(bars, cta_id=1), "cluster"),
        (lambda bars, x: T.named_barrier_arrive(1, 48), "whole warps"),
        (lambda bars, x: T.sync_threads(-1, 32), "negative"),
        (lambda bars, x: T.tma_copy(x, T.alloc_shared((8,), "float32")), "needs a `barrier`"),
        (lambda bars, x: T.tma_copy(x, x), "between a tensor and a shared tile"),
        (lambda bars, x: T.ptx_cp_async(T.alloc_shared((8,), "float32"), x, 3), "4, 8 or 16 bytes"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(X: T.Tensor((8,), "float32")):
            with T.Kernel(1, threads=256):
                misuse(T.alloc_barrier([1, 1]), X)


def test_some_warps_deal_out_a_loop_over_their_own_values(run):
    @T.prim_func
    def kernel(Y: T.Tensor((100,), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            if t >= 64:
                for i in T.Parallel(100):
                    Y[i] = t

    assert_same(run(kernel), 64 + np.arange(100, dtype=np.int32) % 64)


def test_blocks_with_roles_run_in_order_where_arguments_overlap(target):
    @T.prim_func
    def kernel(X: T.Tensor((3, 64), "float32"), Y: T.Tensor((3, 64), "float32")):
        with T.Kernel(3, threads=256) as b:
            tiles, full = T.alloc_shared((2, 64), "float32"), T.alloc_barrier(256)
            with T.ws(0):
                T.set_max_nreg(64, False)
                T.tma_copy(X[b, :], tiles[0, :], barrier=full)
                T.async_copy(X[b, :], tiles[1, :])
                T.cp_async_barrier_noinc(full)
                T.named_barrier_arrive(1, 256)
            with T.ws(1):
                T.mbarrier_expect_tx(full, 0)
                T.barrier_arrive(full)
                T.barrier_wait(full, 0)
                for i in T.Parallel(64):
                    Y[b, i] = tiles[0, i] + tiles[1, i]

    rows = whole((4, 64))
    expected = rows[0] * np.array([[1], [2], [4], [8]], np.float32)
    tw.compile(kernel, target=target, pass_configs=MANUAL)(rows[:3], rows[1:])
    assert_same(rows, expected)


def test_a_role_waits_for_another_block_and_the_block_for_the_grid(run):
    @T.prim_func
    def kernel(Flags: T.Tensor((3,), "int32"), Rows: T.Tensor((3, 32), "int32"), Y: T.Tensor((3, 32), "int32")):
        with T.Kernel(3, threads=64) as b:
            tile, full, t = T.alloc_shared((32,), "int32"), T.alloc_barrier(32), T.get_thread_binding()
            if t < 32:
                if b < 2:
                    while T.atomic_load(Flags[b + 1], memory_order="acquire") == 0:
                        pass
                tile[t] = Rows[b + 1, t] + t
                T.barrier_arrive(full)
            else:
                T.barrier_wait(full, 0)
                T.copy(tile, Rows[b, :])
                T.sync_threads()
                if t == 32:
                    T.atomic_store(Flags[b], 1, memory_order="release")
            T.sync_grid()
            for i in T.Parallel(32):
                Y[b, i] = Rows[2 - b, i] + 10 * tile[i]

    rows = np.outer([3, 2, 1], np.arange(32)).astype(np.int32)
    assert_same(run(kernel, np.zeros(3, np.int32), np.zeros((3, 32), np.int32)), rows[::-1] + 10 * rows)


def test_a_kernel_with_roles_can_be_pickled():
    a, b = whole((64, 64), "float16"), whole((64, 64), "float16", seed=1)
    kernel = pickle.loads(pickle.dumps(tw.compile(ring_gemm(64, 64, 64), -1, target="interpret")))
    assert_same(kernel(a, b), a.astype(np.float32) @ b)


def test_a_kernel_can_ask_for_manual_barriers_itself():
    @T.prim_func
    def kernel(Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            T.annotate_pass_configs(MANUAL)
            table, t = T.alloc_shared((1,), "int32"), T.get_thread_binding()
            if t < 32:
                T.sync_threads()
                Y[t], Y[t + 32] = table[0], table[0]
            else:
                table[0] = 7
                T.sync_threads()

    assert (tw.compile(kernel, -1, target="interpret")() == 7).all()


@pytest.mark.parametrize("producers", [1, 32])
def test_a_role_may_also_depend_on_memory(run, producers):
    @T.prim_func
    def kernel(X: T.Tensor((2, 64), "int32"), Out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=96):
            tx, tile, full = T.get_thread_binding(), T.alloc_shared(64, "int32"), T.alloc_barrier(producers)
            if tx >= 32 and X[0, 0] < 9:
                T.barrier_wait(full, 0)
                T.copy(tile, Out)
            elif X[0, 1] < 9 and tx < producers:
                T.copy(X[1, :], tile)
                T.barrier_arrive(full)

    x = whole((2, 64), "int32")
    assert_same(run(kernel, x), x[1])


@pytest.mark.parametrize("numbers", [(1, 1), slow((1, 2))])
def test_a_numbered_barrier_that_is_used_later_leaves_the_implied_one(run, numbers):
    @T.prim_func
    def kernel(Y: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=96):
            tile, t = T.alloc_shared(64, "float32"), T.get_thread_binding()
            T.fill(tile, 1)
            for number in numbers:
                if t >= 64:
                    for _ in T.serial(2):
                        T.named_barrier_arrive(number, 96)
                        T.sync_threads(number + 2, 96)
                else:
                    for _ in T.serial(2):
                        T.sync_threads(number, 96)
                        T.named_barrier_arrive(number + 2, 96)
                        T.copy(tile, Y)
                if t >= 32:
                    tile[95 - t] = t

    assert_same(run(kernel), 95 - np.arange(64, dtype="f"))


@pytest.mark.parametrize("steps", [4, slow(T.dynamic("steps"))])
def test_a_ring_that_is_used_again_leaves_the_implied_barrier(run, steps):
    @T.prim_func
    def kernel(X: T.Tensor((steps, 32), "float32"), Y: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=64):
            slot, total, t = T.alloc_shared(32, "float32"), T.alloc_shared(32, "float32"), T.get_thread_binding()
            ready, full, free = T.alloc_barrier(1), T.alloc_barrier(32), T.alloc_barrier(32)
            T.clear(total)
            for lap in (0, 1):
                if t < 32:
                    if t == 0:
                        T.barrier_arrive(ready)
                    for k in T.serial(steps):
                        T.barrier_wait(free, (k + 1) % 2)
                        slot[t] = X[k, t]
                        T.barrier_arrive(full)
                else:
                    for k in T.serial(steps):
                        T.barrier_wait(ready, lap)
                        T.barrier_wait(full, k % 2)
                        term = slot[t - 32]
                        T.barrier_arrive(free)
                        total[t - 32] += term
                if t < 32:
                    total[t] *= 2
            T.copy(total, Y)

    x = whole((4, 32))
    assert_same(run(kernel, x), 6 * x.sum(0))


def test_a_role_may_wait_for_later_ones_that_have_arrived_before(run):
    @T.prim_func
    def kernel(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((2, 4, 32), "float32")):
        with T.Kernel(1, threads=96):
            slot, t = T.alloc_shared(32, "float32"), T.get_thread_binding()
            full, free = T.alloc_barrier(32), T.alloc_barrier(64)
            if t >= 32:
                T.barrier_arrive(free)
            for warp in (0, 1, 2):
                if t // 32 == warp:
                    for k in T.serial(4):
                        T.barrier_wait(full if warp else free, k % 2)
                        if warp:
                            Y[warp - 1, k, t % 32] = slot[t % 32]
                        else:
                            slot[t] = X[k, t]
                        T.barrier_arrive(free if warp else full)

    x = whole((4, 32))
    assert_same(run(kernel, x), np.stack([x, x]))


@pytest.mark.parametrize("is_nested", [False, slow(True)])
@pytest.mark.parametrize("is_numbered", [False, slow(True)])
def test_a_role_may_wait_for_a_later_one_on_barriers_that_were_used_before(run, is_nested, is_numbered):
    @T.macro
    def lap(X, Y, row, slot, full, free):
        t = T.get_thread_binding()
        if t < 32:
            for k in T.serial(4):
                if is_numbered:
                    T.copy(X[k, :], slot)
                    T.named_barrier_arrive(1, 64)
                    T.sync_threads(2, 64)
                else:
                    T.barrier_wait(free, (k + 1) % 2)
                    T.copy(X[k, :], slot)
                    T.barrier_arrive(full)
        if t >= 32:
            for k in T.serial(4):
                T.sync_threads(1, 64) if is_numbered else T.barrier_wait(full, k % 2)
                T.copy(slot, Y[row, k, :])
                T.named_barrier_arrive(2, 64) if is_numbered else T.barrier_arrive(free)

    @T.prim_func
    def kernel(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((2, 4, 32), "float32")):
        with T.Kernel(1, threads=64):
            ring = T.alloc_shared(32, "float32"), T.alloc_barrier(32), T.alloc_barrier(32)
            lap(X, Y, 0, *ring)
            if not is_nested or X[0, 0] < 1000:
                lap(X, Y, 1, *ring)

    x = whole((4, 32))
    assert_same(run(kernel, x), np.stack([x, x]))


def test_arrivals_before_an_enclosing_branch_leave_the_implied_barrier(run):
    @T.prim_func
    def kernel(X: T.Tensor(32, "float32"), Y: T.Tensor((2, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile, full, t = T.alloc_shared(32, "float32"), T.alloc_barrier(32), T.get_thread_binding()
            if t < 32:
                T.copy(X, tile)
                T.barrier_arrive(full)
            if X[0] < 1000:
                if t >= 32:
                    for k in T.serial(2):
                        T.barrier_wait(full, 0)
                        T.copy(tile, Y[k, :])
                if t < 32:
                    T.clear(tile)
                    T.barrier_arrive(full)

    x = whole(32)
    assert_same(run(kernel, x), np.stack([x, x]))
