"""Blocks that wait for each other, and `T.sync_grid`."""

import numpy as np
import pytest
from helpers import assert_same, refused, slow, whole
from waiting import counter_barrier, look_back_scan, relay, stream_sums

import tilewright as tw
import tilewright.language as T
from tilewright.analysis.roles import has_roles


def test_a_counter_barrier(run):
    x = expected = whole((5, 40), "int32")
    for _ in range(3):
        expected = expected + np.roll(expected, -1, 0)[:, ::-1]
    assert_same(run(counter_barrier(5, 3), x.copy(), np.zeros(1, np.int32)), expected)


def test_a_scan_that_looks_back(run):
    x = whole(11 * 48, "int32")
    assert_same(run(look_back_scan(11), x, np.zeros(11, np.int32)), np.cumsum(x, dtype=np.int32))


def test_partial_sums_under_locks(run):
    x = whole((3, 7, 16), "int32")
    assert_same(run(stream_sums(3, 7, 5), x, *np.zeros((2, 3), np.int32)), x.sum(1, dtype=np.int32))


POLLS = {
    "load": lambda flag: T.atomic_load(flag, "acquire"),
    "add": lambda flag: T.atomic_add(flag, 0, "acquire", return_prev=True),
    "max": lambda flag: T.atomic_max(flag, 0, "acq_rel", return_prev=True),
}


@pytest.mark.parametrize(("step", "poll"), [(1, "load"), slow(-1, "load"), slow(1, "add"), slow(1, "max")])
def test_one_thread_waits_for_a_neighbour_while_the_others_are_at_a_barrier(run, step, poll):
    x = whole((6, 96), "int32")
    found = run(relay(6, step, POLLS[poll]), x, np.zeros(6, np.int32))
    assert_same(found, np.cumsum(x[::-step], 0, np.int32)[::-step])


@pytest.mark.parametrize("waiter", [slow("block"), "thread", slow("iteration")])
def test_a_plain_load_is_repeated(target, waiter):
    @T.macro
    def wait(Flags, b, lane):
        while Flags[b + 1, lane] == 0:
            pass

    @T.prim_func
    def kernel(Flags: T.Tensor((3, 4), "int32")):
        with T.Kernel(3, threads=4) as b:
            if b < 2:
                if waiter == "iteration":
                    for i in T.Parallel(4):
                        wait(Flags, b, i)
                else:
                    wait(Flags, b, 0 if waiter == "block" else T.get_thread_binding())
            for i in T.Parallel(4):
                T.atomic_store(Flags[b, i], T.atomic_load(Flags[b + 1, 0 if waiter == "block" else i]) + 1)

    compiled, flags = tw.compile(kernel, target=target), np.zeros((3, 4), np.int32)
    if target == "interpret":
        with pytest.raises(tw.KernelError, match=r"race on Flags"):
            compiled(flags)
    else:
        compiled(flags)
        assert flags.tolist() == [[3] * 4, [2] * 4, [1] * 4]


@pytest.mark.slow
def test_every_lane_signals_before_any_waits(run):
    @T.prim_func
    def kernel(Ping: T.Tensor(8, "int32"), Pong: T.Tensor(8, "int32"), Out: T.Tensor((2, 8), "int32")):
        with T.Kernel(2, threads=40) as b:
            tx, seen = T.get_thread_binding(), T.alloc_var("int32", 0)
            if tx < 8:
                if b == 0:
                    T.atomic_store(Ping[tx], tx + 1, "relaxed")
                    while seen == 0:
                        seen = T.atomic_load(Pong[tx], "relaxed")
                else:
                    while seen == 0:
                        seen = T.atomic_load(Ping[7 - tx], "relaxed")
                    T.atomic_store(Pong[tx], 10 * seen, "relaxed")
                Out[b, tx] = seen

    assert run(kernel, *np.zeros((2, 8), np.int32)).tolist() == [[*range(80, 0, -10)], [*range(8, 0, -1)]]


@pytest.mark.slow
def test_lanes_may_take_and_free_a_lock_within_their_loop(run):
    @T.prim_func
    def kernel(Locks: T.Tensor(4, "int32"), Counts: T.Tensor(4, "int32")):
        with T.Kernel(3, threads=32):
            row, done = T.get_thread_binding() % 4, T.alloc_var("int32", 0)
            while done == 0:
                if T.atomic_max(Locks[row], 1, "acquire", return_prev=True) == 0:
                    T.atomic_store(Counts[row], T.atomic_load(Counts[row]) + 1)
                    T.atomic_store(Locks[row], 0, "release")
                    done = 1

    run(kernel, np.zeros(4, np.int32), counts := np.zeros(4, np.int32))
    assert counts.tolist() == [24] * 4


@pytest.mark.slow
def test_a_wait_with_a_limit_gives_others_their_turn(run):
    @T.prim_func
    def kernel(Flags: T.Tensor(4, "int32"), Out: T.Tensor(4, "int32")):
        with T.Kernel(4, threads=1) as b:
            T.atomic_store(Flags[b], b + 1)
            for _ in T.serial(2**31 - 1):
                seen = T.atomic_load(Flags[3 - b])
                if seen != 0:
                    Out[b] = seen
                    break

    assert run(kernel, np.zeros(4, np.int32)).tolist() == [4, 3, 2, 1]


@pytest.mark.slow
def test_arguments_that_overlap_do_not_stop_blocks_from_waiting(target):
    x = whole((4, 96), "int32")
    expected, flags = np.cumsum(x[::-1], 0, np.int32)[::-1], np.zeros(4, np.int32)
    tw.compile(relay(4, 1, POLLS["load"]), target=target)(x, flags, x)
    assert_same(x, expected)


@pytest.mark.slow
def test_a_failed_assertion_ends_the_waits_for_its_block(run):
    with refused("the flags start at zero", tw.KernelError):

        @T.prim_func
        def kernel(Flags: T.Tensor(3, "int32")):
            with T.Kernel(3, threads=64) as b:
                if T.get_thread_binding() == 0:
                    assert T.atomic_load(Flags[b]) == 0, "the flags start at zero"  # here
                    while b < 2 and T.atomic_load(Flags[b + 1]) != 1:
                        pass
                    T.atomic_store(Flags[b], 1)

        run(kernel, np.array([0, 0, 7], np.int32))


@pytest.mark.parametrize("poll", [POLLS["load"], slow(lambda flag: flag), slow(POLLS["max"])])
def test_a_hopeless_wait_is_a_deadlock(run, impatient, poll):
    @T.prim_func
    def kernel(Flags: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=1) as b:
            while poll(Flags[1 - b]) == 0:
                pass

    with pytest.raises(tw.KernelError, match="deadlock"):
        run(kernel, np.zeros(2, np.int32))


@pytest.mark.parametrize("signaller", [0, 32])
def test_a_hopeless_wait_of_one_thread_is_a_deadlock(run, impatient, signaller):
    """It takes roles only if another warp signals."""

    @T.prim_func
    def kernel(Flags: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=64) as b:
            if T.get_thread_binding() == 0:
                while T.atomic_load(Flags[1 - b]) == 0:
                    pass
            T.sync_threads()
            if T.get_thread_binding() == signaller:
                T.atomic_store(Flags[b], 1)

    assert has_roles(kernel.function.body) == (signaller == 32)
    with pytest.raises(tw.KernelError, match="deadlock"):
        run(kernel, np.zeros(2, np.int32))


@pytest.mark.parametrize(("target", "steps"), [("interpret", 50), slow("cpu", 1 << 21)], indirect=["target"])
def test_a_wait_beside_roles_that_get_on_is_no_deadlock(run, impatient, steps):
    @T.prim_func
    def kernel(Flags: T.Tensor(2, "int32"), Out: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=96) as b:
            t = T.get_thread_binding()
            if t == 0:
                while T.atomic_load(Flags[1 - b]) == 0:
                    pass
                Out[b] = T.atomic_load(Flags[1 - b])
            elif 32 <= t < 64:
                for _ in T.serial(steps):
                    T.sync_threads(1, 64)
                if t == 32:
                    T.atomic_store(Flags[b], 7 + b)
            elif t >= 64:
                for _ in T.serial(steps):
                    T.sync_threads(1, 64)

    assert run(kernel, np.zeros(2, np.int32)).tolist() == [8, 7]


@pytest.mark.slow
def test_a_search_by_atomics_is_not_stopped(run):
    length = 2100

    @T.prim_func
    def kernel(Parents: T.Tensor(length, "int32"), Root: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            node = T.alloc_var("int32", 0)
            while T.atomic_load(Parents[node], "relaxed") != node:
                node += 1
            Root[0] = node

    assert run(kernel, np.minimum(np.arange(1, length + 1, dtype=np.int32), length - 1)).tolist() == [length - 1]


def test_all_that_a_block_holds_is_kept_across_a_grid_barrier(run):
    @T.prim_func
    def kernel(X: T.Tensor((6, 32), "int32"), Out: T.Tensor((6, 32), "int32")):
        with T.Kernel(2, 3, threads=32) as (bx, by):
            b, tx = by * 2 + bx, T.get_thread_binding()
            tile, fragment = T.alloc_shared(32, "int32"), T.alloc_fragment(32, "int32")
            array, total, first = T.alloc_local(2, "int32"), T.alloc_var("int32", 0), X[b, 0]
            T.copy(X[b, :], tile)
            T.copy(X[5 - b, :], fragment)
            array[1] = X[b, 31 - tx]
            for _ in T.serial(2):
                T.sync_grid()
                for i in T.Parallel(32):
                    X[b, i] += fragment[i]
                T.sync_grid()
                total += X[(b + 1) % 6, tx]
            Out[b, tx] = total + 3 * tile[tx] + 5 * array[1] + 7 * first

    x = whole((6, 32), "int32")
    expected = np.roll(2 * x + 3 * x[::-1], -1, 0) + 3 * x + 5 * x[:, ::-1] + 7 * x[:, :1]
    assert_same(run(kernel, x.copy()), expected)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["while", "break"])
def test_data_may_decide_how_many_grid_barriers_there_are(run, loop):
    """Halves all the numbers until the largest is below 4, and then reverses them if asked."""

    @T.macro
    def halve(X, Largest, b, step):
        X[b] //= 2
        T.atomic_max(Largest[step], X[b])
        T.sync_grid()

    @T.prim_func
    def kernel(X: T.Tensor(3, "int32"), Largest: T.Tensor(9, "int32"), flips: T.int32, Out: T.Tensor(3, "int32")):
        with T.Kernel(3, threads=1) as b:
            if loop == "while":
                steps = T.alloc_var("int32", 0)
                while steps == 0 or Largest[steps] >= 4:
                    steps += 1
                    halve(X, Largest, b, steps)
            else:
                for step in T.serial(9):
                    halve(X, Largest, b, step)
                    if Largest[step] < 4:
                        break
            Out[b] = X[b]
            if flips > 0:
                X[b] += 1
                T.sync_grid()
                Out[b] = X[2 - b]

    for flips, expected in enumerate([[0, 3, 1], [2, 4, 1]]):
        assert run(kernel, np.array([9, 100, 50], np.int32), np.zeros(9, np.int32), flips).tolist() == expected


def test_a_grid_barrier_in_a_parallel_loop_is_refused():
    with refused("T.sync_grid cannot be inside T.Parallel"):

        @T.prim_func
        def kernel(X: T.Tensor(4)):
            with T.Kernel(1):
                for i in T.Parallel(4):
                    X[i] = 1
                    T.sync_grid()  # here
