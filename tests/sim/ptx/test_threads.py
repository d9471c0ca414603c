"""Control flow, calls, warp instructions, barriers and atomics."""

import numpy as np
import pytest
from sim.snippets import faults, results, run

THREADS = range(64)
ODD = "and.b32 %r1, %t, 1; setp.eq.u32 %p1, %r1, 1;"
SECOND_WARP = "setp.ge.u32 %p2, %t, 32;"


def test_threads_loop_different_numbers_of_times_and_meet_again():
    body = """mov.u32 %r0, 0; mov.u32 %r1, 0;
    again: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %t; @%p1 bra again;
    shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;"""
    assert results(body) == [sum(range((t ^ 1) + 1)) for t in THREADS]


def test_a_shuffle_waits_for_lanes_whose_code_is_further_down():
    body = f"""{ODD} mov.u32 %r0, %t; @%p1 bra far;
    back: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; bra end;
    far: add.u32 %r0, %r0, 100; bra back;
    end:"""
    assert results(body) == [t - 1 if t % 2 else t + 101 for t in THREADS]


def test_an_indexed_branch():
    body = """rem.u32 %r1, %t, 3; table: .branchtargets two, one, two;
    brx.idx %r1, table; // here
    one: mov.u32 %r0, 1; bra end; two: mov.u32 %r0, 2; end:"""
    assert results(body) == [1 if t % 3 == 1 else 2 for t in THREADS]
    faults("outside a table of 3", body.replace("%t, 3", "%t, 4"))


def test_indices_in_three_dimensions():
    out, terms = np.full(2 * 3 * 30, -1, np.int32), ("ctaid.y", "ctaid.x", "tid.z", "tid.y", "tid.x")
    steps = (f"mov.u32 %r2, %n{term}; mov.u32 %r3, %{term}; mad.lo.u32 %r1, %r1, %r2, %r3;" for term in terms)
    body = f"mov.u32 %r1, 0; {' '.join(steps)} mad.wide.u32 %d1, %r1, 4, %a0; mov.u32 %r0, %laneid; st.b32 [%d1], %r0;"
    run(body, out, blocks=(2, 3), threads=(5, 3, 2))
    assert out.tolist() == list(range(30)) * 6


TWICE = """.func (.param .b32 out) twice(.param .b32 in, .param .b64 place) {
.reg .b32 %r<2>; .reg .b64 %d; .reg .pred %p;
ld.param.b32 %r0, [in]; ld.param.b64 %d, [place]; st.b32 [%d], %r0; st.param.b32 [out], 0;
setp.gt.u32 %p, %r0, 50; @%p ret; add.u32 %r1, %r0, %r0; st.param.b32 [out], %r1; ret; }"""


def test_calls_and_generic_addresses_of_the_stack():
    body = f""".local .align 4 .b8 stack[8]; mov.u64 %d1, stack; cvta.local.u64 %d1, %d1; st.local.b32 [stack], 1000;
    {{ .param .b32 a; .param .b64 b; .param .b32 c; st.param.b32 [a], %t; st.param.b64 [b], %d1; st.param.b32 [c], 7;
    {ODD} @%p1 call.uni (c), twice, (a, b); ld.param.b32 %r0, [c]; }}
    ld.local.b32 %r2, [stack]; add.u32 %r0, %r0, %r2;"""
    assert results(body, module=TWICE) == [1007 if t % 2 == 0 else t if t > 50 else 3 * t for t in THREADS]


def test_one_generic_access_may_reach_several_spaces():
    module = """.const .u32 table[2] = {5, 6}; .global .align 4 .b8 bytes[8] = {0, 0, 0, 0, 1, 2};
    .global .u64 pointers[2] = {generic(table), bytes};"""
    body = f"""{ODD} mov.u64 %d1, pointers; mad.wide.u32 %d1, %r1, 8, %d1; ld.global.u64 %d2, [%d1];
    ld.u32 %r0, [%d2+4]; isspacep.const %p3, %d2; @%p3 add.u32 %r0, %r0, 10;"""
    assert results(body, module=module) == [513 if t % 2 else 16 for t in THREADS]


def text(name, string):
    return f".global .b8 {name}[] = {{{', '.join(map(str, string.encode()))}, 0}};"


def test_printf(capsys):
    module = ".extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);"
    module += text("form", "%03d %.2f %s %llx%%\n") + text("word", "ok")
    body = """.local .align 8 .b8 values[32]; mov.u64 %d1, word; neg.s32 %r1, %t; st.local.b32 [values], %r1;
    st.local.f64 [values+8], 1.5; st.local.v2.b64 [values+16], {%d1, 0xabc00000000};
    mov.u64 %d2, form; cvta.local.u64 %d3, values;
    { .param .b64 a; .param .b64 b; .param .b32 r; st.param.b64 [a], %d2; st.param.b64 [b], %d3;
    call (r), vprintf, (a, b); ld.param.b32 %r0, [r]; }""".replace(".align 8", ".align 16")
    assert results(body, module=module, threads=2) == [4, 4]
    assert capsys.readouterr().out == "000 1.50 ok abc00000000%\n-01 1.50 ok abc00000000%\n"


def test_assertions_and_traps():
    parameters = [f".param .b{32 if name == 'c' else 64} {name}" for name in "abcde"]
    module = f".extern .func __assertfail({', '.join(parameters)});" + text("why", "x > 0") + text("where", "f")
    body = f"""{{ {"; ".join(parameters)}; mov.u64 %d1, why; mov.u64 %d2, where; setp.eq.u32 %p1, %t, 9;
    st.param.b64 [a], %d1; st.param.b64 [b], %d2; st.param.b32 [c], 12; st.param.b64 [d], %d2; st.param.b64 [e], 1;
    @%p1 call __assertfail, (a, b, c, d, e); }} // here"""
    assert "thread 9" in faults(r"assertion failed: x > 0 \(f:12", body, module=module)
    faults("trapped", "trap; // here")


@pytest.mark.parametrize(
    "body, reference",
    [
        ("shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;", lambda t: t - 3 if t % 8 >= 3 else t),
        (
            "shfl.sync.down.b32 %r5|%p3, %t, 3, 0x101f, -1; selp.b32 %r0, %r5, 0, %p3;",
            lambda t: (t + 3) * (t % 16 < 13),
        ),
        ("shfl.sync.idx.b32 %r0, %t, 10, 0x181f, -1;", lambda t: t // 8 * 8 + 2),
        ("vote.sync.ballot.b32 %r0, !%p1, -1;", lambda t: 0x55555555),
        ("vote.sync.uni.pred %p3, %p1, %r2; selp.b32 %r0, 1, 0, %p3;", lambda t: 1),
        ("vote.sync.all.pred %p3, %p2, -1; selp.b32 %r0, 1, 0, %p3;", lambda t: t >= 32),
        ("shr.u32 %r3, %t, 2; match.any.sync.b32 %r0, %r3, -1;", lambda t: 15 << t % 32 // 4 * 4),
        ("match.all.sync.b32 %r0, %r1, %r2;", lambda t: 0x55555555 << t % 2),
        ("redux.sync.add.u32 %r0, %t, %r2;", lambda t: sum(range(t // 32 * 32 + t % 2, t // 32 * 32 + 32, 2))),
        ("sub.s32 %r3, %t, 5; redux.sync.min.s32 %r0, %r3, -1;", lambda t: 27 if t >= 32 else 2**32 - 5),
        ("elect.sync %r0|%p3, %r2; @%p3 mov.u32 %r0, 9;", lambda t: 9 if t % 32 < 2 else t % 2),
        ("mov.u32 %r0, 0; @%p1 activemask.b32 %r0;", lambda t: t % 2 * 0xAAAAAAAA),
        ("@%p1 exit; vote.sync.ballot.b32 %r0, 1, -1;", lambda t: 0 if t % 2 else 0x55555555),
        ("bar.red.popc.u32 %r0, 0, %p1;", lambda t: 32),
        ("selp.b32 %r3, 1, 2, %p2; bar.red.or.pred %p3, %r3, 32, %p2; selp.b32 %r0, 1, 0, %p3;", lambda t: t >= 32),
        ("@%p2 exit; bar.sync 0; mov.u32 %r0, %lanemask_le;", lambda t: 2 ** (t + 1) - 1 if t < 32 else 0),
    ],
)
def test_collectives(body, reference):
    """%r2 is the mask of the lanes that are odd or even as this one is."""
    assert results(f"{ODD} {SECOND_WARP} shl.b32 %r2, 0x55555555, %r1; {body}") == list(map(reference, THREADS))


@pytest.mark.parametrize(
    "operation, dtype, combine",
    [
        ("add.u64", "u8", lambda old, x: old + x),
        ("min.s32", "i4", min),
        ("xor.b32", "i4", lambda old, x: old ^ x),
        ("exch.b64", "i8", lambda old, x: x),
        ("inc.u32", "u4", lambda old, x: 0 if old >= x else old + 1),
        ("dec.u32", "u4", lambda old, x: x if old == 0 or old > x else old - 1),
        ("cas.b16", "i2", lambda old, x: 3 if old == x else old),
        ("add.f32", "f4", lambda old, x: old + x),
        ("add.f64", "f8", lambda old, x: old + x),
        ("add.noftz.f16", "f2", lambda old, x: old + x),
    ],
)
def test_atomics_take_turns(operation, dtype, combine):
    values = np.random.default_rng(0).integers(0 if dtype[0] == "u" else -2, 5, 64).astype(dtype)
    cells, size = np.ones(3, dtype), values.itemsize
    expected_cells, expected_found, register = [1] * 3, [], {2: "%h1", 4: "%r1", 8: "%d1"}[size]
    for t, x in enumerate(values.tolist()):
        expected_found.append(expected_cells[t % 3])
        expected_cells[t % 3] = combine(expected_cells[t % 3], x)
    body = f"""rem.u32 %r2, %t, 3; mad.wide.u32 %d2, %r2, {size}, %a0; mad.wide.u32 %d3, %t, {size}, %a1;
    ld.b{8 * size} {register}, [%d3]; atom.{operation} {register}, [%d2], {register}{", 3" * ("cas" in operation)};
    st.b{8 * size} [%d3], {register};"""
    run(body, cells, values)
    assert (cells.tolist(), values.tolist()) == (expected_cells, expected_found)


def test_wide_atomics_and_moves():
    sums, pair = np.zeros(4, np.float32), np.uint64([1, 2])
    body = """red.global.add.v2.f32 [%a0+8], {1.0, 0.5}; .reg .b128 x, y; mov.b128 x, {1, 2}; mov.b128 y, {3, 4};
    atom.global.cas.b128 x, [%a1], x, y; mov.b128 {_, %d1}, x; cvt.u32.u64 %r0, %d1;"""
    assert results(body.replace("%a1", "%a2").replace("%a0", "%a1"), sums, pair) == [2] + [4] * 63
    assert (sums.tolist(), pair.tolist()) == ([0, 0, 64, 32], [3, 4])


def test_an_atomic_word_may_overhang_an_array_if_it_leaves_the_rest_alone():
    array = np.ones(8, np.uint8)
    assert results("atom.global.add.u32 %r0, [%a1+4], 1;", array[:5], threads=2) == [1, 2]
    faults("out-of-range", "atom.global.add.u32 %r0, [%a1+4], 256; // here", array[:5])
    assert array.tolist() == [1, 1, 1, 1, 3, 1, 1, 1]


def test_a_block_may_wait_for_a_later_one():
    turn, order = np.int32([4]), np.zeros(5, np.int32)
    body = """mov.u32 %r1, %ctaid.x; setp.ne.u32 %p1, %t, 0; @%p1 bra end;
    spin: nanosleep.u32 20; ld.acquire.gpu.u32 %r2, [%a0]; setp.ne.u32 %p2, %r2, %r1; @%p2 bra spin;
    ld.u32 %r3, [%a1]; mad.lo.u32 %r3, %r3, 10, %r1; st.u32 [%a1], %r3; red.release.gpu.add.s32 [%a0], -1;
    end: bar.sync 0;"""
    run(body, turn, order, blocks=5)
    assert order[0] == 43210


def test_the_lanes_of_a_warp_may_contend_for_a_lock():
    body = """st.shared.v2.u32 [%s], {0, 0}; bar.sync 0;
    spin: atom.acquire.cta.shared.cas.b32 %r1, [%s], 0, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra spin;
    ld.shared.u32 %r0, [%s+4]; // here
    add.u32 %r2, %r0, 1; st.shared.u32 [%s+4], %r2; st.release.cta.shared.u32 [%s], 0;"""
    assert sorted(results(body)) == list(THREADS)
    faults("race", body.replace("release", "relaxed"))


def test_a_bounded_poll_is_no_deadlock():
    body = """mov.u32 %r0, 0;
    again: ld.volatile.u32 %r1, [%a0]; add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 50; @%p1 bra again;"""
    assert results(body, threads=1) == [50]


@pytest.mark.parametrize(
    "body",
    [
        "@%p2 bra other; bar.sync 0; // here\n other: bar.sync 1;",
        "bar.sync 0, 96; // here",
        "@%p1 bra other; shfl.sync.idx.b32 %r0, %t, 0, 31, -1; // here\n other: bar.sync 0;",
        "spin: ld.volatile.global.u32 %r0, [%a0]; // here\n setp.eq.u32 %p3, %r0, 0; @%p3 bra spin;",
        "forever: bra forever; // here",
    ],
)
def test_deadlocks(body):
    faults("deadlock", f"{ODD} {SECOND_WARP} {body}", blocks=2)


def test_a_warp_instruction_needs_its_lanes():
    faults("not in its own member mask", "shfl.sync.idx.b32 %r0, %t, 0, 31, 0xffff; // here")
    faults("needs 32 threads", f"{ODD} @%p1 exit; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t; // here")


@pytest.mark.slow
def test_a_waiting_block_that_keeps_writing_lets_others_start():
    body = """mov.u32 %r1, %ctaid.x; red.release.gpu.add.u32 [%a0], %r1; mov.u32 %r2, 0;
    spin: add.u32 %r2, %r2, 1; st.shared.u32 [%s], %r2; ld.acquire.gpu.u32 %r0, [%a0];
    setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;"""
    assert results(body, threads=1, blocks=2) == [1]
