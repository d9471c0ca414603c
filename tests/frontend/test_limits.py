"""A kernel that is too large is refused early, and one that is merely long takes time in proportion."""

import itertools
import runpy
import textwrap

import numpy as np
import pytest
from helpers import count_calls, refused

import tilewright as tw
import tilewright.language as T
from tilewright.frontend import tracer

Integers = T.Tensor(8, "int32")


def definition(folder, body):
    """A function that traces a kernel with this body."""
    header = """
        import tilewright.language as T
        @T.prim_func
        def kernel(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
            with T.Kernel(1) as b:
    """
    (path := folder / f"kernel{len(body)}.py").write_text(textwrap.dedent(header) + textwrap.indent(body, " " * 8))
    return lambda: runpy.run_path(str(path))["kernel"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("T.alloc_shared(2**26 + 1, 'float32')", "limit is 256 MiB"),
        ("tiles = [T.alloc_fragment(2**24, 'float32') for _ in range(5)]", "335,544,320 bytes"),
        ("T.alloc_local(2**20, 'float32')", "limit is 256 MiB"),
        ("T.reshape(A, (2**32, 2**32))", "fewer than 2⁴⁷ elements"),
        ("for i in [0] * 10**6:\n B[0] = i", "unrolls over 100,000"),
        ("for i in [0] * 50:\n for j in [0] * 50:\n  for k in [0] * 50:\n   B[0] = i", "unrolls over 100,000"),
        ("if A[0] == 0:\n pass\n" + "elif A[0] == 1:\n pass\n" * 48, "nest more than 48 deep"),
        ("B[0] = " + " + ".join(["b"] * 900), "nest deeper than Python allows"),
        ("def endless(x):\n return endless(x + 1)\nendless(0)", "nest deeper than Python allows"),
        ("T.Fragment((4,), abs, replicate=10**9)", "`replicate` is from 1"),
    ],
    ids=lambda text: text[:24],
)
def test_a_kernel_beyond_a_limit_is_refused(tmp_path, body, message):
    with pytest.raises(tw.CompileError, match=message) as caught:
        definition(tmp_path, body)()
    assert caught.value.location.file.startswith(str(tmp_path)) and len(str(caught.value).splitlines()) < 16


def test_a_recursion_under_a_run_time_test_is_refused():
    with refused("more than 64 deep"):

        @T.macro
        def descend(depth):
            descend(depth + 1)  # here

        @T.prim_func
        def kernel():
            descend(0)


@pytest.mark.parametrize(
    ("limit", "work", "message"),
    [
        ("MAX_EXPANSIONS", lambda fork, A: fork(A, 60, False), "unrolls over 500"),
        ("MAX_STATEMENTS", lambda fork, A: fork(A, 60, True), "over 500 statements"),
        ("MAX_STATEMENTS", lambda fork, A: sum(A[n] for n in itertools.count()), "over 500 statements"),
    ],
)
def test_work_whose_length_is_not_known_ahead_is_counted(monkeypatch, limit, work, message):
    @T.macro
    def fork(A, depth, stores):
        if stores:
            A[0] = depth
        for _ in itertools.repeat(None, 2 if depth else 0):
            fork(A, depth - 1, stores)

    monkeypatch.setattr(tracer, limit, 500)
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                work(fork, A)


def test_a_search_of_a_long_sequence_may_end_early(tmp_path):
    kernel = definition(
        tmp_path, "for n in reversed([*range(10**6)]):\n break\nfor m in [n] * 10**6:\n break\nT.fill(B, m)"
    )()
    assert tw.compile(kernel, -1, target="interpret")(np.zeros(8, "i"))[0] == 10**6 - 1


def test_a_much_shared_expression_can_be_printed_and_run(tmp_path):
    body = "x = A[0] * 0 + b + 3\nfor _ in [0] * 38:\n x = T.if_then_else(x > 0, x, x - 1) ^ (x << 1)\nT.fill(B, x)"
    kernel, x = definition(tmp_path, body)(), np.array([3], "i")
    for _ in range(38):
        x = np.where(x > 0, x, x - 1) ^ (x << 1)
    assert len(kernel.script()) < 1 << 20
    assert tw.compile(kernel, -1, target="interpret")(np.zeros(8, "i"))[0] == x[0]


def test_a_huge_count_of_stages_or_of_unrolled_turns_is_only_a_hint():
    @T.prim_func
    def kernel(A: Integers, B: Integers):
        with T.Kernel(1):
            tile = T.alloc_shared(8, "int32")
            for k in T.Pipelined(10**9, num_stages=10**9):
                T.copy(A[k], tile)
                T.copy(tile, B)
            for i in T.unroll(10**6):
                for j in T.unroll(10**6):
                    B[i] = A[j]

    assert "num_stages=32" in kernel.script()
    assert len(tw.compile(kernel, target="cuda:sm_80").get_kernel_source().splitlines()) < 2000


LONG = {
    "statements": ("", "x# = A[#] if b > # else 1\nif x# > 0:\n B[#] = x#"),
    "a chain": ("x = A[0]", "x = x * x + A[1]"),
    "tiles": ("", "t# = T.alloc_fragment(4, 'int32')\nT.copy(A[0], t#)\nfor i in T.Parallel(4):\n B[i] = t#[i]"),
    "a parallel loop": ("for i in T.Parallel(8):\n x = A[i]", " x = A[x]\n B[i] = x"),
    "a while loop": ("v = T.alloc_var('int32')\nwhile v < 9:", " x# = A[v]\n v += x#"),
    "grid barriers": ("", "t# = T.alloc_shared(4, 'int32')\nT.clear(t#)\nB[0] = t#[0]\nT.sync_grid()"),
    "threads": ("tx = T.get_thread_binding()", "v# = T.alloc_var('int32', tx)\nfor i in T.Parallel(4):\n B[i] = v#"),
}


@pytest.mark.slow
@pytest.mark.parametrize("length", [5, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", LONG)
def test_a_kernel_ten_times_as_long_takes_ten_times_the_calls_to_trace(tmp_path, kind, length):
    def calls(count):
        opening, step = LONG[kind]
        trace = definition(tmp_path, "\n".join([opening, *(step.replace("#", str(n + 2)) for n in range(count))]))
        return count_calls(trace)[0]

    calls(1)
    assert calls(10 * length) < 12 * calls(length)
