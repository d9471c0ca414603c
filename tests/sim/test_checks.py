"""Each check finds its fault, and lets the nearest correct program pass."""

import numpy as np
import pytest
from sim.snippets import faults, kernel, results, run

import tilewright as tw
from tilewright.sim.arguments import pack_arguments
from tilewright.sim.launch import Checks
from tilewright.sim.ptx.kernel import kernel_of
from tilewright.sim.ptx.run import launch
from tilewright.sim.ptx.syntax import parse

THREADS = range(64)


def exchange(distance, between):
    return (
        f"st.shared.u32 [%mine], %t; {between} xor.b32 %r1, %mine, {4 * distance};\nld.shared.u32 %r0, [%r1]; // here\n"
    )


def test_a_read_needs_a_barrier_after_the_write():
    assert results(exchange(32, "bar.sync 0;")) == [t ^ 32 for t in THREADS]
    assert results(exchange(0, "")) == list(THREADS)
    assert "which thread 32 wrote at line 10: st.shared" in faults("race", exchange(32, ""))


def test_a_warp_barrier_orders_only_its_members():
    assert results(exchange(1, "bar.warp.sync -1;")) == [t ^ 1 for t in THREADS]
    halves = "and.b32 %r2, %t, 16; shl.b32 %r2, 0xffff, %r2; bar.warp.sync %r2;"
    assert results(exchange(8, halves)) == [t ^ 8 for t in THREADS]
    for distance, between in ((1, ""), (16, halves), (32, "bar.warp.sync -1;")):
        faults("race", exchange(distance, between))


def test_a_named_barrier_orders_only_those_that_meet_at_it():
    pairs = "shr.u32 %r2, %t, 6; bar.sync %r2, 64;"
    assert results(exchange(32, pairs), threads=128) == [t ^ 32 for t in range(128)]
    faults("race", exchange(64, pairs), threads=128)


def test_order_is_passed_on_from_warp_to_warp():
    body = """shr.u32 %r2, %t, 5; setp.eq.u32 %p0, %r2, 0; setp.eq.u32 %p1, %r2, 1; setp.eq.u32 %p2, %r2, 2;
    mov.u32 %r0, 0; @%p0 st.shared.u32 [%mine], %t; @%p0 bar.arrive 1, 64; @%p1 bar.sync 1, 64;
    @%p1 bar.arrive 2, 64; @%p2 bar.sync 2, 64; @%p2 ld.shared.u32 %r0, [%mine+-256]; // here"""
    assert results(body, threads=96)[64:] == list(range(32))
    faults("race", body.replace("@%p1 bar.sync 1", "@%p1 bar.arrive 1"), threads=96)


def test_a_write_needs_a_barrier_after_every_read():
    body = """st.shared.u32 [%mine], %t; bar.sync 0; ld.shared.u32 %r0, [%s+252]; ld.shared.u32 %r1, [%mine]; {}
    st.shared.u32 [%mine], 99; // here"""
    assert results(body.format("bar.sync 0;")) == [63] * 64
    faults("race: it writes .* read at", body.format("bar.warp.sync -1;"))


def test_writes_of_one_value_are_no_race():
    assert results("st.shared.u32 [%s], 7; ld.shared.u32 %r0, [%s]; st.shared.u32 [%s], 7;") == [7] * 64
    faults("different values", "st.shared.u32 [%s], %t; // here")
    faults("race", "setp.eq.u32 %p1, %t, 63; st.shared.u32 [%s], 7;\n@%p1 st.shared.u32 [%s], 8; // here")


def test_copies_of_a_sum_may_differ_by_a_fused_rounding():
    body = """cvt.rn.f32.u32 %r1, %t; sin.approx.f32 %r1, %r1; mul.f32 %r2, %r1, %r1;
    shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1; fma.rn.f32 %r0, %r1, %r1, %r3;
    and.b32 %r4, %mine, -8; st.shared.f32 [%r4], %r0;"""
    sums = results(body)
    assert sums[::2] != sums[1::2]


def test_atomics_race_only_with_plain_accesses():
    body = """st.shared.u32 [%s], 0; bar.sync 0; red.shared.add.u32 [%s], 1; red.shared.max.u32 [%s], 9; {}
    ld.shared.u32 %r0, [%s]; // here"""
    assert results(body.format("bar.sync 0;")) == [64] * 64
    faults("race: it reads .* updated at", body.format(""))


@pytest.mark.parametrize("update", ["atom.shared.cas.b32 %r0, [%s], 0, 1", "atom.shared.or.b32 %r0, [%s], 1"])
def test_an_atomic_on_part_of_a_word_races_with_that_part_alone(update):
    body = f"st.shared.u32 [%s], 0; bar.sync 0; {update};\n ld.shared.u8 %r0, [%s+{{}}]; // here"
    assert results(body.format(1)) == [0] * 64
    faults("race: it reads .* updated at", body.format(0))


def test_a_copy_lands_at_the_wait_that_covers_it():
    body = """cp.async.ca.shared.global [%mine], [%own1], 4; cp.async.commit_group;
    cp.async.ca.shared.global [%mine+256], [%own1], 4, 1; cp.async.commit_group; cp.async.wait_group {};
    ld.shared.u32 %r0, [%mine+{}]; // here"""
    source = np.arange(64, dtype=np.uint32) + 256
    assert results(body.format(1, 0), source) == source.tolist()
    assert results(body.format(0, 256), source) == list(THREADS)
    faults("missing wait", body.format(1, 256), source)
    faults("race", body.format(0, 4), source)


@pytest.mark.parametrize(
    "pattern, body",
    [
        ("offset 256 from argument 0, of 256 bytes", "ld.global.u32 %r0, [%own0+4];"),
        ("offset -4 from argument 0", "st.global.u32 [%own0+-4], 1;"),
        ("null pointer", "ld.global.u32 %r0, [%wide];"),
        ("misaligned access: 8 bytes", "ld.global.v2.u32 {%r0, %r1}, [%own0];"),
        ("misaligned", "ld.shared.u32 %r0, [%s+2];"),
        ("outside the 4096 bytes of shared memory", "st.shared.u32 [%s+4096], 1;"),
        ("outside the 8 bytes of local memory", ".local .b32 stack[2]; st.local.u32 [stack+8], 1;"),
        ("outside the 8 bytes of the kernel's parameters", "ld.param.u32 %r0, [array0+8];"),
        (
            "undefined value .* uninitialised shared memory",
            "ld.shared.u32 %r1, [%s]; add.u32 %r0, %r1, 1; st.u32 [%a0], %r0;",
        ),
        (
            "undefined value .* %r5, an uninitialised",
            "st.shared.u32 [%mine], %r5; ld.shared.u32 %r0, [%mine]; st.u32 [%a0], %r0;",
        ),
        (
            "undefined value .* took no part",
            "setp.eq.u32 %p1, %t, 3; @%p1 exit; shfl.sync.idx.b32 %r0, %t, 3, 31, -1; st.u32 [%a0], %r0;",
        ),
        ("the address is undefined", "ld.global.u32 %r0, [%d5];"),
        ("the guard predicate is undefined", "setp.eq.u32 %p1, %r5, 0; @%p1 exit;"),
    ],
)
def test_bad_accesses(pattern, body):
    faults(pattern, body + " // here")


@pytest.mark.parametrize(
    "body",
    [
        "selp.b32 %r0, %r5, %t, 0;",
        "and.b32 %r1, %r5, 0; or.b32 %r0, %r1, %t;",
        "cvt.u16.u32 %h1, %t; mov.b32 %r1, {%h1, %h5}; add.f16x2 %r1, %r1, 0; and.b32 %r0, %r1, 0xffff;",
        "shl.b32 %r1, %r5, 8; add.u32 %r1, %r1, %t; bfe.u32 %r0, %r1, 0, 8;",
        "prmt.b32 %r0, %t, %r5, 0x3210;",
        "st.shared.u8 [%mine], %t; ld.shared.u32 %r1, [%mine]; cvt.u32.u8 %r0, %r1;",
        "setp.ne.u32 %p1, %r5, 0; or.pred %p1, %p1, 1; @%p1 mov.u32 %r0, %t;",
    ],
)
def test_poison_that_is_discarded_is_no_fault(body):
    assert results(body) == list(THREADS)


def test_views_are_checked_element_by_element():
    matrix = np.arange(128, dtype=np.uint32).reshape(2, 64)
    assert results("ld.global.u32 %r0, [%own1+-256];", matrix[::-1]) == list(THREADS)
    faults("between the elements of argument 1", "ld.global.u32 %r0, [%own1]; // here", matrix[:, :40])
    frozen = matrix[1]
    frozen.flags.writeable = False
    faults("read-only", "st.global.u32 [%own1], 0; // here", frozen)
    assert results("st.global.u32 [%own2+256], 5; ld.global.u32 %r0, [%own1];", frozen, matrix) == [5] * 64


def launch_with(checks, body, array, blocks=1):
    module = parse(kernel(body, 1))
    launch(module, *pack_arguments(kernel_of(module, None).parameters, [array]), grid=blocks, block=64, checks=checks)


def test_an_endless_block_reaches_the_step_limit_before_others_start():
    started, body = np.zeros(1, np.int32), "red.add.u32 [%a0], 1; again: add.u32 %t, %t, 1; bra again;"
    with pytest.raises(tw.KernelError, match=r"step limit(.|\n)*bra again"):
        launch_with(Checks(step_limit=30000), body, started, blocks=50)
    assert started[0] == 64


def test_races_in_global_memory_are_found_on_request():
    body = "ld.global.u32 %r0, [%own0+4]; {} st.global.u32 [%own0], %r0;"
    launch_with(Checks(global_races=True), body.format("bar.sync 0;"), array := np.arange(65, dtype=np.int32))
    assert array.tolist() == [*range(1, 65), 64]
    with pytest.raises(tw.KernelError, match="race: it writes byte 4 of argument 0, which thread 0 read"):
        launch_with(Checks(global_races=True), body.format(""), array)


@pytest.mark.parametrize(
    "load, stride, conflicts",
    [("u32 %r0", 4, 0), ("u32 %r0", 0, 0), ("u32 %r0", 8, 1), ("u32 %r0", 128, 31), ("u32 %r0", 132, 0),
     ("u8 %r0", 1, 0), ("u64 %d0", 8, 0), ("u64 %d0", 16, 2), ("v2.u64 {%d0, %d1}", 16, 0),
     ("v2.u64 {%d0, %d1}", 64, 12)],
)  # fmt: skip
def test_bank_conflicts(load, stride, conflicts):
    statistics = run(f"mad.lo.u32 %r1, %t, {stride}, %s;\nld.shared.{load}, [%r1];", shared=16384)
    assert statistics.bank_conflicts == statistics.bank_conflicts_by_line[11] == 2 * conflicts


@pytest.mark.parametrize("stride, start, sectors", [(4, 0, 4), (4, 4, 5), (0, 0, 1), (16, 0, 16), (64, 0, 32)])
def test_sectors_and_counts(stride, start, sectors):
    body = f"mad.wide.u32 %d1, %t, {stride}, %a0;\nld.global.u32 %r0, [%d1+{start}];"
    statistics = run(body, np.zeros(1024, np.int32), blocks=3)
    assert statistics.global_sectors == statistics.global_sectors_by_line[11] == 6 * sectors
    assert statistics.executed_by_opcode["ld.global.u32"] == statistics.executed_by_line[11] == 6


def test_atomics_keep_poison_bit_by_bit():
    nibbles = """shl.b32 %r1, %t, 2; shl.b32 %r2, 15, %r1; not.b32 %r2, %r2; shl.b32 %r3, %t, %r1;
    red.shared.and.b32 [%s], %r2; red.shared.or.b32 [%s], %r3; bar.sync 0; ld.shared.{} %r0, [%s];
    st.global.b32 [%own0], %r0; // here"""
    assert results(nibbles.format("u16"), threads=4) == [0x3210] * 4
    faults("undefined value", nibbles.format("u32"), threads=4)
    swaps = """add.u32 %r1, %s, %t; st.shared.u8 [%r1], %t; bar.sync 0; ld.shared.b32 %r2, [%s]; bar.sync 0;
    shl.b32 %r3, %t, 3; shl.b32 %r3, 16, %r3;
    again: or.b32 %r4, %r2, %r3; atom.shared.cas.b32 %r5, [%s], %r2, %r4;
    setp.ne.b32 %p1, %r5, %r2; mov.b32 %r2, %r5; @%p1 bra again; bar.sync 0; ld.shared.{} %r0, [%s];
    st.global.b32 [%own0], %r0; // here"""
    assert results(swaps.format("u16"), threads=2) == [0x1110] * 2
    faults("undefined value", swaps.format("u32"), threads=2)


def test_atomics_that_take_turns_count_towards_the_step_limit():
    body, counts = "red.global.add.u32 [{}], 1;", np.zeros(64, np.int32)
    launch_with(Checks(step_limit=50), body.format("%own0"), counts)
    assert counts.all()
    with pytest.raises(tw.KernelError, match="step limit"):
        launch_with(Checks(step_limit=50), body.format("%a0"), counts)
