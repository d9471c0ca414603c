"""Bad arguments and damaged text."""

import numpy as np
import pytest
from sim.snippets import faults, kernel, results

import tilewright as tw

STORE = kernel("st.global.u32 [%own0], %t;", 1)


@pytest.mark.parametrize(
    "pattern, change",
    [
        ("takes 1 arguments, but 2", {"args": [None, None]}),
        ("type int, whose size", {"args": [3]}),
        (r"\(int32\) has 4 bytes, but array0 has 8", {"args": [np.int32(3)]}),
        ("Python objects", {"args": [np.array([None])]}),
        ("list or a tuple", {"args": np.zeros(1)}),
        ("grid.y must be from 0 to 65535", {"grid": (1, 65536)}),
        ("one to three", {"grid": ()}),
        ("block.x must be an integer", {"block": 1.5}),
        ("2048 threads", {"block": (64, 32)}),
        ("shared_bytes must be from 0", {"shared_bytes": -1}),
        ("needs 234096 bytes of shared", {"shared_bytes": 230000}),
        ("no kernel named 'other'", {"entry": "other"}),
        ("several kernels", {"source": STORE + ".entry other() { ret; }"}),
        (r"requires a block of \(128, 1, 1\)", {"source": STORE.replace(") {", ") .reqntid 128 {")}),
        ("must be a str", {"source": STORE.encode()}),
    ],
)
def test_bad_arguments(pattern, change):
    out = np.zeros(32, np.int32)
    with pytest.raises(tw.ArgumentError, match=pattern):
        tw.sim.run_ptx(**{"source": STORE, "grid": 1, "block": 32, "args": [out]} | change)
    assert not out.any()


def test_an_entry_is_chosen_by_name():
    out = np.zeros(32, np.int32)
    tw.sim.run_ptx(STORE + ".entry other() { unheard.of; }", grid=1, block=32, args=[out], entry="snippet")
    assert out.tolist() == list(range(32))


@pytest.mark.parametrize(
    "pattern, source",
    [
        ("must begin with", ""),
        ("must begin with", "__global__ void f() { return; }"),
        ("closing brace is missing", STORE[:-2]),
        ("no closing semicolon", STORE[:-4]),
        ("outside any function", STORE + "}"),
        ("line 10: st.global", STORE.replace("%own0], %t", "%own0, %t")),
        ("unknown directive .sharde", STORE.replace(".shared", ".sharde")),
        ("unknown target", STORE.replace("sm_90a", "sm_" + "9" * 5000)),
        ("only 64-bit", STORE.replace("size 64", "size 32")),
    ],
    ids=range(9),
)
def test_text_that_is_not_ptx(pattern, source):
    with pytest.raises(tw.CompileError, match=pattern):
        tw.sim.run_ptx(source, grid=1, block=32, args=[None])


@pytest.mark.parametrize(
    "pattern, body",
    [
        ("unknown instruction frob.u32", "frob.u32 %r0, %t;"),
        ("modifier .fast", "add.fast.u32 %r0, %t, %t;"),
        ("needs .lo or .hi", "mul.u32 %r0, %t, %t;"),
        ("takes 3 operands, not 2", "add.u32 %r0, %t;"),
        ("%r140 is not a declared register", "mov.u32 %r0, %r140;"),
        (r"\.b64 register, which cannot hold a \.u32", "add.u32 %r0, %d1, 1;"),
        ("nowhere is not a label", "bra nowhere;"),
        (r"among \(16,\)", "cp.async.cg.shared.global [%s], [%a0], 8;"),
        ("tile is in .shared memory, not .global", "ld.global.u32 %r0, [tile];"),
    ],
)
def test_instructions_that_are_wrong(pattern, body):
    faults(pattern, body + " // here")


def test_the_forms_of_comments_constants_and_scopes():
    body = """/* a comment; with {
    two lines */ mov.u32 %r0, 010 + 0x10*2 - 0b1U; { .reg .b32 %r0; mov.u32 %r0, 5; bra end; end: } // }
    { bra end; trap; end: add.u32 %r0, %r0, WARP_SZ; }"""
    assert results(body, threads=1) == [71]


def test_a_byte_order_mark_and_carriage_returns_change_nothing():
    tw.sim.run_ptx("\ufeff" + STORE.replace("\n", "\r\n"), grid=1, block=32, args=[out := np.zeros(32, np.int32)])
    assert out.tolist() == list(range(32))


def test_a_long_chain_of_calls_is_refused():
    functions = "".join(f".func f{n}() {{ call f{n + 1}, (); }}\n" for n in range(500)) + ".func f500() { ret; }"
    with pytest.raises(tw.KernelError, match="nested too deeply"):
        results("call f0, ();", module=functions)


def test_a_broadcast_array_is_as_quick_as_its_one_row():
    row = np.arange(64, dtype=np.uint32)
    assert results("ld.global.u32 %r0, [%own1];", np.broadcast_to(row, (2**50, 64))) == row.tolist()
