"""Atomics order blocks where they synchronise, and nowhere else."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

BLOCKS = 12
Ints = T.Tensor(BLOCKS, "int32")


def interpret(body, threads=1):
    """`body(block, Sync, Data, Out)` runs in each block, on zeros."""

    @T.prim_func
    def kernel(Sync: Ints, Data: Ints, Out: Ints):
        with T.Kernel(BLOCKS, threads=threads) as b:
            body(b, Sync, Data, Out)

    tensors = np.zeros((3, BLOCKS), np.int32)
    tw.compile(kernel, target="interpret")(*tensors)
    return tensors[-1].tolist()


def racing(is_race):
    return pytest.raises(tw.KernelError, match=r"race on \w+\[\d+\]: block") if is_race else nullcontext()


@T.macro
def own_cell(job, Data, Out):
    Out[job] = job + 1


@T.macro
def one_cell(job, Data, Out):
    Out[0] = job + 1


@T.macro
def neighbours_cell(job, Data, Out):
    Out[job] = Out[job - 1] + 1


@T.macro
def distant_cell(job, Data, Out):
    Out[job % 11] = job + 1


@T.macro
def one_ticket(job, Sync, Data, Out):
    job(T.atomic_add(Sync[0], 1, return_prev=True), Data, Out)


@T.macro
def until_empty(job, Sync, Data, Out):
    ticket = T.alloc_var("int32", T.atomic_add(Sync[0], 1, return_prev=True))
    while ticket < BLOCKS:
        job(ticket, Data, Out)
        ticket = T.atomic_add(Sync[0], 1, return_prev=True)


@T.macro
def through_shared_memory(job, Sync, Data, Out):
    ticket = T.alloc_shared(1, "int32")
    for _ in T.serial(BLOCKS):
        if T.get_thread_binding() == 0:
            ticket[0] = T.atomic_add(Sync[0], 1, return_prev=True)
        T.sync_threads()
        if ticket[0] >= BLOCKS:
            break
        job(ticket[0], Data, Out)


@pytest.mark.parametrize("job", [own_cell, one_cell, neighbours_cell, distant_cell])
@pytest.mark.parametrize("queue", [one_ticket, until_empty, through_shared_memory])
def test_tickets_do_not_order_the_jobs_of_a_queue(queue, job):
    threads = threading.active_count()
    with racing(job is not own_cell):
        found = interpret(lambda b, *tensors: queue(job, *tensors), 32 if queue is through_shared_memory else 1)
        assert found == list(range(1, BLOCKS + 1))
    assert threading.active_count() <= threads


def test_a_queues_workers_may_keep_totals_of_their_own():
    @T.macro
    def body(b, Sync, Data, Out):
        for _ in T.serial(BLOCKS + 1):
            ticket = T.atomic_add(Sync[0], 1, return_prev=True)
            if ticket >= BLOCKS:
                break
            Data[ticket] = 1
            Out[b] += ticket
        if T.atomic_add(Sync[1], 1, return_prev=True) == BLOCKS - 1:
            for i in T.serial(BLOCKS):
                Out[0] += Data[i]

    assert sum(interpret(body)) == sum(range(BLOCKS)) + BLOCKS


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("order", [None, "acq_rel"])
@pytest.mark.parametrize("is_last", [lambda done: done == BLOCKS - 1, lambda done: done + 1 >= BLOCKS])
def test_the_last_block_sees_what_the_others_wrote_before_they_counted(is_last, order, is_late):
    @T.macro
    def body(b, Sync, Data, Out):
        done = T.alloc_shared(1, "int32")
        Data[b] = b
        if T.get_thread_binding() == 0:
            T.atomic_add(Out[1], 1)
            done[0] = T.atomic_add(Sync[0], 1, order, return_prev=True)
        T.sync_threads()
        if is_late:
            Data[b] = b + 1
        if is_last(done[0]):
            if T.get_thread_binding() == 0:
                for i in T.serial(BLOCKS):
                    Out[0] += Data[i]
                Out[1] *= 2
                Sync[0] = 0

    with racing(is_late):
        assert interpret(body, 32)[:2] == [sum(range(BLOCKS)), 2 * BLOCKS]


@pytest.mark.parametrize("order", [None, "acq_rel"])
@pytest.mark.parametrize("is_last", [lambda ticket: ticket == BLOCKS - 1, lambda ticket: ticket >= BLOCKS - 1])
@pytest.mark.parametrize("reader", ["none", "every block", "highest block", "all but the first"])
def test_resetting_a_counter_orders_only_the_block_that_does_it(reader, is_last, order):
    @T.macro
    def body(b, Sync, Data, Out):
        Data[b] = b + 1
        ticket = T.atomic_add(Sync[0], 1, order, return_prev=True)
        Out[ticket] = 1
        if reader != "none":
            if {"every block": True, "highest block": b == BLOCKS - 1, "all but the first": ticket > 0}[reader]:
                Out[ticket] = Data[0]
        if is_last(ticket):
            Sync[0] = 0

    with racing(reader != "none"):
        assert interpret(body) == [1] * BLOCKS


def test_a_ticket_and_a_count_of_finished_blocks_may_share_a_tile():
    @T.macro
    def body(b, Sync, Data, Out):
        drawn = T.alloc_shared(2, "int32")
        drawn[0] = T.atomic_add(Sync[0], 1, return_prev=True)
        Data[drawn[0]] = 1
        drawn[1] = T.atomic_add(Sync[1], 1, return_prev=True)
        for i in T.serial(T.if_then_else(drawn[1] < BLOCKS - 1, 0, BLOCKS)):
            Out[0] += Data[i]

    assert interpret(body)[0] == BLOCKS


def test_the_last_worker_may_reset_a_queue():
    @T.macro
    def body(b, Sync, Data, Out):
        ticket = T.alloc_var("int32", T.atomic_add(Sync[0], 1, return_prev=True))
        while ticket < BLOCKS:
            Out[ticket] = 1
            ticket = T.atomic_add(Sync[0], 1, return_prev=True)
        ticket = T.atomic_add(Sync[1], 1, return_prev=True)
        if ticket >= BLOCKS - 1:
            Sync[0] = 0

    assert interpret(body) == [1] * BLOCKS


@pytest.mark.parametrize("loop", [T.serial, T.Parallel])
def test_a_block_may_be_the_last_at_any_of_several_counters(loop):
    @T.macro
    def body(b, Sync, Data, Out):
        done = T.alloc_shared(2, "int32")
        Data[b] = 1
        for side in loop(2):
            done[side] = T.atomic_add(Sync[(b + side) % BLOCKS], 1, return_prev=True)
        for side in T.serial(2):
            if done[side] == 1:
                edge = (b + side) % BLOCKS
                Out[edge] = Data[edge] + Data[(edge - 1) % BLOCKS]

    assert interpret(body) == [2] * BLOCKS


@T.macro
def counting_lock(Sync, number):
    while T.atomic_add(Sync[number], 1, return_prev=True) != 0:
        T.atomic_add(Sync[number], -1)


@T.macro
def spin_lock(Sync, number):
    while T.atomic_max(Sync[number], 1, return_prev=True) == 1:
        pass


@T.macro
def ticket_lock(Sync, number):
    mine = T.atomic_add(Sync[number + 2], 1, return_prev=True)
    while T.atomic_add(Sync[number], 0, return_prev=True) != mine:
        pass


@pytest.mark.parametrize("locks", [1, 2])
@pytest.mark.parametrize(
    ("lock", "unlock"),
    [
        (spin_lock, lambda cell: T.atomic_store(cell, 0)),
        (ticket_lock, lambda cell: T.atomic_add(cell, 1)),
        (counting_lock, lambda cell: T.atomic_add(cell, -1)),
    ],
)
def test_a_lock_orders_only_those_that_take_it(lock, unlock, locks):
    @T.macro
    def body(b, Sync, Data, Out):
        lock(Sync, b % locks)
        Out[0] += b + 1
        unlock(Sync[b % locks])

    with racing(locks == 2):
        assert interpret(body)[0] == sum(range(BLOCKS + 1))


@pytest.mark.parametrize(("waits_for", "reads", "is_race"), [(1, 1, False), (1, 3, False), (2, 2, False), (2, 1, True)])
def test_flags_order_blocks_transitively(waits_for, reads, is_race):
    @T.macro
    def body(b, Sync, Data, Out):
        if b >= waits_for:
            while T.atomic_load(Sync[b - waits_for], "acquire") == 0:
                pass
        Out[b] = Out[b - reads] + 1
        T.atomic_store(Sync[b], 1, "release")

    with racing(is_race):
        assert interpret(body) == [b // reads + 1 for b in range(BLOCKS)]


def test_a_scan_that_looks_back():
    @T.macro
    def body(b, Sync, Data, Out):
        tile = T.atomic_add(Sync[BLOCKS - 1], 1, return_prev=True)
        total, back = T.alloc_var("int32", tile), T.alloc_var("int32", tile - 1)
        Data[tile] = tile
        if tile < BLOCKS - 1:
            T.atomic_store(Sync[tile], 1)
        while back >= 0:
            status = T.alloc_var("int32", 0)
            while status == 0:
                status = T.atomic_load(Sync[back])
            total += T.if_then_else(status == 2, Out[back], Data[back])
            back = T.if_then_else(status == 2, -1, back - 1)
        Out[tile] = total
        if tile % 3 == 0:
            T.atomic_store(Sync[tile], 2)

    assert interpret(body) == np.cumsum(range(BLOCKS)).tolist()


@pytest.mark.parametrize("awaited", [1, 2])
def test_stream_k_waits_for_every_partial_sum(awaited):
    @T.macro
    def body(b, Sync, Data, Out):
        if b % 3 < 2:
            Data[b] = b + 1
            T.atomic_add(Sync[b], 1, "release")
        else:
            for peer in T.serial(awaited):
                while T.atomic_load(Sync[b - 1 - peer], "acquire") < 1:
                    pass
            Out[b // 3] = Data[b - 2] + Data[b - 1]

    with racing(awaited == 1):
        assert interpret(body)[:4] == [3, 9, 15, 21]


def test_naming_an_atomics_element_before_an_exchange_does_not_read_it():
    @T.macro
    def body(b, Sync, Data, Out):
        T.atomic_add(Out[0], T.warp_reduce_max(T.get_thread_binding()))

    assert interpret(body, 32)[0] == BLOCKS * 32 * 31
