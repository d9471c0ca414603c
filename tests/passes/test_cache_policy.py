"""Every access to a tensor gets a cache policy, and none changes a result."""

import re

import numpy as np
import pytest
from helpers import assert_same, refused, whole
from programs import add, matmul
from scheduled import check, said

import tilewright as tw
import tilewright.language as T
from tilewright.ir.effects import regions_touched
from tilewright.ir.statements import Wait
from tilewright.ir.traversal import walk
from tilewright.passes.portable import scheduled_form


def policies(func, **options):
    """For each tensor, the policies of its accesses in the scheduled program."""
    found = {}
    for stmt in walk(scheduled_form(func.function, tw.Schedule(**options)).body):
        for box in () if isinstance(stmt, Wait) else regions_touched(stmt):
            if box.buffer.space == "global":
                found.setdefault(box.buffer.name, set()).add(box.cache.operator)
            else:
                assert box.cache is None
    return {name: " ".join(sorted(operators)) for name, operators in found.items()}


def in_blocks(body):
    @T.prim_func
    def kernel(X: T.Tensor((8, 64)), W: T.Tensor(512), rows: T.Tensor(8, "int32"), Y: T.Tensor((8, 64))):
        with T.Kernel(8, threads=64) as b:
            body(X, W, rows, Y, b)

    return kernel


def staged(load=(), store=()):
    def body(X, W, rows, Y, b):
        tile = T.alloc_shared(64, "float32")
        T.copy(X[rows[b], :], tile, **dict(load))
        T.copy(tile, Y[b, :], **dict(store))

    return in_blocks(body)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"cache": "ca"}, "ca"),
        ({"cache": "cg"}, "cg"),
        ({"cache": "cs"}, "cs"),
        ({"eviction_policy": "evict_first"}, "cs"),
        ({"eviction_policy": "evict_last"}, "ca"),
        ({"eviction_policy": "evict_first", "cache": "ca"}, "ca"),
        ({"eviction_policy": "evict_normal"}, None),
        ({"cache": "auto"}, None),
    ],
    ids=str,
)
def test_a_copys_own_policy_comes_before_the_schedules(keywords, expected):
    for other in ("ca", "cg"):
        found = policies(staged(keywords, keywords), load_cache=other, store_cache=other)
        assert found == {"X": expected or other, "Y": expected or other, "rows": other}


def test_the_schedule_sets_loads_and_stores_apart_in_loops_and_asynchronous_copies():
    assert policies(add(100), load_cache="cg", store_cache="ca") == {"A": "cg", "B": "cg", "C": "ca"}
    assert policies(matmul(64, 64, 64), load_cache="cs", store_cache="cg") == {"A": "cs", "B": "cs", "C": "cg"}


def test_a_hint_reaches_copies_that_go_by_elements_but_not_their_indices():
    @T.macro
    def body(X, W, rows, Y, b):
        thread, own = T.get_thread_binding(), T.alloc_local(4, "float32")
        T.copy(W[thread * 4 : thread * 4 + 4], own, cache="cg")
        T.copy(X[rows[b], thread], Y[b, thread], cache="cg")
        T.copy(own[0:1], Y[b, thread : thread + 1], cache="cg")

    assert policies(in_blocks(body), load_cache="ca") == {"X": "cg", "W": "cg", "Y": "cg", "rows": "ca"}


def test_a_patch_matrix_takes_an_eviction_policy():
    def body(X, W, rows, Y, b):
        patches = T.alloc_shared((8, 8), "float32")
        T.im2col(T.reshape(X, (1, 8, 8, 8)), patches, b, 0, 3, 1, 1, 1, eviction_policy="evict_first")
        T.copy(T.reshape(patches, (64,)), Y[b, :])

    assert set(policies(in_blocks(body), load_cache="ca").values()) == {"cs"}


def test_an_unknown_policy_lists_the_valid_ones():
    def body(keywords):
        return in_blocks(lambda X, W, rows, Y, b: T.copy(X, Y, **keywords))

    with pytest.raises(tw.CompileError, match="`cache` is one of 'auto', 'ca', 'cg', 'cs', not 'wb'"):
        body({"cache": "wb"})
    with refused("'evict_normal', 'evict_first', 'evict_last', not 1"):

        @T.prim_func
        def kernel(X: T.Tensor(4), Y: T.Tensor(4)):
            with T.Kernel(1):
                T.copy(X, Y, eviction_policy=1)  # here


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda W, rows, b, i: W[b * 64 + i], "cs"),
        (lambda W, rows, b, i: W[i * 8 + b], "cs"),
        (lambda W, rows, b, i: W[i], "cg"),
        (lambda W, rows, b, i: W[b * 32 + i], "cg"),
        (lambda W, rows, b, i: W[b], "ca"),
        (lambda W, rows, b, i: W[b * 64 + i // 2], "ca"),
        (lambda W, rows, b, i: W[b * 64 + i] + W[b * 64 + i + 1], "ca"),
        (lambda W, rows, b, i: W[b * 64 + i] + W[b * 64 + i + 64], "cg"),
        (lambda W, rows, b, i: W[b * 128 + i] + W[b * 128 + i + 64], "cs"),
        (lambda W, rows, b, i: W[b * 128 + 2 * i] + W[b * 128 + 2 * i + 1], "cs"),
        (lambda W, rows, b, i: W[b * 64 + i] * W[b * 64 + i], "cs"),
        (lambda W, rows, b, i: W[rows[b] + i], "ca"),
    ],
)
def test_auto_keeps_what_is_reused_and_streams_what_is_not(value, expected):
    @T.macro
    def body(X, W, rows, Y, b):
        for i in T.Parallel(64):
            Y[b, i] = value(W, rows, b, i)

    found = policies(in_blocks(body))
    assert (found["W"], found["Y"]) == (expected, "cs")


def test_auto_on_products_updates_branches_loops_and_threads():
    @T.macro
    def updating(X, W, rows, Y, b):
        for i in T.Parallel(64):
            Y[b, i] += 1

    @T.macro
    def branching(X, W, rows, Y, b):
        thread = T.get_thread_binding()
        if rows[b] > 0:
            Y[b, thread] = X[b, thread]
        else:
            Y[b, thread] = 0

    @T.macro
    def repeating(X, W, rows, Y, b):
        left = T.alloc_var("int32", 3)
        while left > 0:
            T.copy(X[b, :], Y[b, :])
            left -= 1

    assert policies(matmul(64, 32, 64)) == {"A": "cs", "B": "cg", "C": "cs"}
    assert policies(in_blocks(updating)) == {"Y": "ca"}
    assert policies(in_blocks(branching)) == {"rows": "ca", "X": "cs", "Y": "cs"}
    assert policies(in_blocks(repeating)) == {"X": "ca", "Y": "ca"}


def test_what_a_later_launch_reads_is_not_streamed():
    @T.prim_func
    def kernel(X: T.Tensor((8, 64)), Z: T.Tensor((8, 64)), Y: T.Tensor((8, 64))):
        with T.Kernel(8) as b:
            T.copy(X[b, :], Z[b, :])
            T.sync_grid()
            T.copy(Z[7 - b, :], Y[b, :])

    assert policies(kernel) == {"X": "cs", "Z": "cg", "Y": "cs"}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_streaming_changes_no_result_at_any_alignment_or_edge(native, dtype):
    schedule = tw.Schedule(load_cache="cs", store_cache="cs")
    kernel = tw.compile(add(T.dynamic("n"), dtype, 256), target=native, schedule=schedule)
    for offset in range(17):
        for size in (0, 5, 256, 777):
            a, room = whole(size, dtype, seed=offset), np.full(size + 40, 9, dtype)
            kernel(a, a, room[offset : offset + size])
            assert_same(room, np.pad(a + a, (offset, 40 - offset), constant_values=9))


def test_hints_change_no_result_in_a_pipelined_product():
    a, b, schedule = whole((40, 50)), whole((50, 70)), tw.Schedule(load_cache="cg", store_cache="cs")
    assert_same(check(matmul(40, 70, 50), (a, b, whole((40, 70))), schedule=schedule).results[0][-1], a @ b)


@pytest.mark.parametrize(
    ("size", "policy", "streams"),
    [(1 << 14, "cs", True), (1 << 14, "auto", False), (1 << 30, "auto", True), (1 << 30, "ca", False)],
)
def test_a_streamed_store_is_non_temporal_and_fenced(size, policy, streams):
    kernel = tw.compile(add(size, block=1024), target="cpu:avx2", schedule=tw.Schedule(store_cache=policy))
    assembly = kernel.get_kernel_source()
    assert ("movnt" in assembly) == bool(re.search(r"[ms]fence|lock\s+or", assembly)) == streams
    assert bool(said(kernel.explain(), "streamed")) == streams


def test_a_hint_that_cannot_be_honoured_is_reported():
    def ignored(func):
        return said(tw.compile(func, target="cpu").explain(), "ignored")

    def scattered(X, W, rows, Y, b):
        T.copy(W[0:8], Y[:, b], cache="cs")

    assert "cg on X cannot be honoured" in ignored(staged(load={"cache": "cg"}))
    assert "cs on Y cannot be honoured" in ignored(in_blocks(scattered))
    assert not ignored(staged({"cache": "ca"}, {"cache": "cs"}))


@pytest.mark.parametrize("space", [T.alloc_shared, T.alloc_fragment])
def test_a_hint_between_tiles_gets_a_warning(space):
    def body(X, W, rows, Y, b):
        first, second = T.alloc_shared(64, "float32"), space(64, "float32")
        T.copy(X[b, :], first)
        T.copy(first, second, cache="cs")
        T.copy(second, Y[b, :])

    (warning,) = tw.compile(in_blocks(body)).explain().to_dict()["warnings"]
    assert "has no effect" in warning["text"] and warning["line"] == body.__code__.co_firstlineno + 3
