"""Where fence.proxy.async must stand between a generic access to shared memory and an async one."""

import numpy as np
import pytest
from sim.snippets import faults, results

FENCE = "fence.proxy.async;"
COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%a1], 512, [%s+1024];"
# Thread 0, in %p0, starts the copies. The mbarrier at 1024 counts their bytes, and the one at 1032 all threads.
BEGIN = """setp.eq.u32 %p0, %t, 0; setp.ge.u32 %p2, %t, 32; mov.u32 %r0, 0;
@%p0 mbarrier.init.shared.b64 [%s+1024], 1; @%p0 mbarrier.init.shared.b64 [%s+1032], 64; bar.sync 0;"""
LOAD = f"""@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 512; @%p0 {COPY} // here
full: mbarrier.try_wait.parity.shared.b64 %p1, [%s+1024], 0; @!%p1 bra full; ld.shared.u32 %r0, [%mine];"""
STORE = """@%p0 cp.async.bulk.global.shared::cta.bulk_group [%a1], [%s], 256; // here
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
BARRIERS = {
    "bar": "bar.sync 0;",
    "mbarrier": """mbarrier.arrive.shared.b64 _, [%s+1032];
    empty: mbarrier.try_wait.parity.shared.b64 %p1, [%s+1032], 0; @!%p1 bra empty;""",
}
READ = "ld.shared.u32 %r1, [%mine];"
READS = [READ, "mad.lo.u32 %r2, %t, 16, %s; @!%p2 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r2];"]
WRITES = [
    "st.shared.u32 [%mine], %t;",
    f"st.shared.u32 [%mine], 0; {FENCE} red.shared.add.u32 [%mine], %t;",
    "cp.async.ca.shared.global [%mine], [%own1], 4; cp.async.wait_all;",
]


def numbers():
    return np.arange(128, dtype=np.uint32)


@pytest.mark.parametrize("barrier", BARRIERS.values(), ids=BARRIERS)
@pytest.mark.parametrize("access", READS + WRITES)
def test_a_copy_into_memory_that_threads_used_needs_a_fence_on_either_side_of_the_barrier(access, barrier):
    faults("missing proxy fence: it writes", BEGIN + access + barrier + LOAD, numbers())
    for between in (FENCE + barrier, f"{barrier} @%p0 {FENCE}"):
        assert results(BEGIN + access + between + LOAD, numbers()) == list(range(64))


@pytest.mark.parametrize("barrier", BARRIERS.values(), ids=BARRIERS)
@pytest.mark.parametrize("access", WRITES)
def test_so_does_a_copy_of_what_they_wrote(access, barrier):
    faults("missing proxy fence: it reads", BEGIN + access + barrier + STORE, numbers())
    for between in (FENCE + barrier, f"{barrier} @%p0 {FENCE}"):
        results(BEGIN + access + between + STORE, copied := numbers())
        assert copied[:64].tolist() == list(range(64))


@pytest.mark.parametrize("barrier", BARRIERS.values(), ids=BARRIERS)
@pytest.mark.parametrize(
    "order",
    [
        "{fence} {read} {barrier}",
        "{read} @%p0 {fence} {barrier}",  # The thread that copies has not yet seen the others' reads.
        "{read} @!%p2 {fence} {barrier}",
        "{read} {barrier} @%p2 {fence}",  # The thread that copies never sees this fence.
        "{read} fence.proxy.async.global; {barrier}",
        "{read} fence.acq_rel.cta; {barrier}",
    ],
)
def test_a_fence_off_the_chain_of_synchronisation_does_not_count(order, barrier):
    body = BEGIN + order.format(fence=FENCE, read=READ, barrier=barrier) + LOAD
    faults("missing proxy fence: it writes .* read at", body, numbers())


def test_a_third_thread_may_fence_between_two_barriers():
    body = BEGIN + READ + f"bar.sync 0; setp.eq.u32 %p3, %t, 40; @%p3 {FENCE}" + BARRIERS["mbarrier"] + LOAD
    assert results(body, numbers()) == list(range(64))


def test_each_reader_of_one_word_needs_the_fence():
    reads = f"@%p2 ld.shared.u32 %r1, [%s]; @!%p2 ld.shared.u32 %r1, [%s]; @!%p2 {FENCE} bar.sync 0;"
    faults("missing proxy fence: .* thread 32 read", BEGIN + reads + LOAD, numbers())


def test_a_fence_is_no_barrier():
    faults("race", BEGIN + READ + FENCE + LOAD, numbers())


def test_accesses_that_do_not_conflict_need_no_fence():
    elsewhere = "ld.shared.u32 %r1, [%mine+512]; bar.sync 0;"
    assert results(BEGIN + elsewhere + LOAD, numbers()) == list(range(64))
    # Two reads, and then an async write after an async read.
    body = f"{BEGIN} {WRITES[0]} {FENCE} {READ} bar.sync 0; {STORE}"
    results(body, copied := np.zeros(128, np.uint32))
    assert copied[:64].tolist() == list(range(64))
    assert results(body.replace(READ, "") + LOAD, np.zeros(128, np.uint32)) == list(range(64))
