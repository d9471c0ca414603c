"""Iterations of a T.Parallel that update one element."""

import numpy as np
import pytest
from helpers import assert_same, refused, whole

import tilewright as tw
import tilewright.language as T
from tilewright.ir.statements import For, Parallel
from tilewright.ir.traversal import walk

Vector, Cells = T.Tensor((60,), "int32"), T.Tensor((16,), "int32")
X = abs(whole(60, "int32")) + np.arange(60, dtype=np.int32) % 5


def folded(cells):
    """An update whose result shows the order."""
    result = np.zeros(16, np.int64)
    for cell, value in zip(cells, X, strict=True):
        result[cell] = (result[cell] * 3 + value) % 1009
    return result.astype(np.int32)


def loops(kernel, kind):
    return [[n.value for _, n in stmt.counters] for stmt in walk(kernel.function.body) if isinstance(stmt, kind)]


def test_updates_of_one_element_run_in_order(run):
    forms = [
        lambda n, x: n // 8,
        lambda n, x: n % 8,
        lambda n, x: 15 - (n >> 2),
        lambda n, x: n // 4 % 3,
        lambda n, x: 0,
        lambda n, x: x,
    ]

    @T.prim_func
    def kernel(A: Vector, Out: T.Tensor((len(forms), 16), "int32")):
        with T.Kernel(1, threads=32):
            values = T.alloc_fragment(60, "int32")
            T.copy(A, values)
            for row, cell in enumerate(forms):
                totals = T.alloc_fragment(16, "int32")
                T.clear(totals)
                for n in T.Parallel(60):
                    old = totals[cell(n, values[n])]
                    totals[cell(n, values[n])] = (old * 3 + values[n]) % 1009
                T.copy(totals, Out[row, :])

    assert_same(run(kernel, X), [folded(np.broadcast_to(cell(np.arange(60), X), 60)) for cell in forms])
    assert loops(kernel, Parallel) == [[8], [8], [15], [1], [1], [1]]


def test_conditional_and_overlapping_updates(run):
    @T.prim_func
    def kernel(A: T.Tensor((6, 10), "int32"), Out: T.Tensor((4, 7), "int32")):
        with T.Kernel(1, threads=32):
            tiles = best, where, last, pairs = [T.alloc_fragment(7, "int32") for _ in range(4)]
            for tile in tiles:
                T.clear(tile)
            for i, j in T.Parallel(6, 10):
                last[i] = A[i, j]
                if A[i, j] <= best[i]:
                    continue
                best[i], where[i] = A[i, j], j
            for i in T.Parallel(6):
                pairs[i] += A[i, 0]
                pairs[i + 1] += A[i, 1]
            for row, tile in enumerate(tiles):
                T.copy(tile, Out[row, :])

    a, expected = X.reshape(6, 10), np.zeros((4, 7), np.int32)
    expected[:, :6] = a.max(1), a.argmax(1), a[:, -1], a[:, 0]
    expected[3, 1:] += a[:, 1]
    assert_same(run(kernel, a), expected)


@pytest.mark.parametrize("is_owned", [True, False])
def test_updates_with_thread_local_values(run, is_owned):
    @T.prim_func
    def kernel(A: Vector, Out: Cells):
        with T.Kernel(1, threads=32):
            totals, own = T.alloc_fragment(16, "int32"), T.alloc_local(1, "int32")
            layout = T.Fragment((60,), forward_thread_fn=lambda n: n // 4) if is_owned else None
            T.clear(totals)
            for n in T.Parallel(60, loop_layout=layout):
                own[0] = A[n]
                totals[n // 4] = (totals[n // 4] * 3 + own[0]) % 1009
            T.copy(totals, Out)

    assert_same(run(kernel, X), folded(np.arange(60) // 4))
    assert ([60] in loops(kernel, For)) != is_owned


def test_independent_iterations_stay_parallel():
    @T.prim_func
    def kernel(A: T.Tensor((8, 8), "int32"), shift: T.int32):
        with T.Kernel(1):
            flat, row = T.alloc_fragment(64, "int32"), T.alloc_fragment(8, "int32")
            for i, j in T.Parallel(8, 8):
                flat[(i * 8 + j + shift) % 64] = A[i, j]
            for i, j in T.Parallel(8, 8):
                flat[(i * 8 + j) ^ 5] += A[i, j]
            for i, j in T.Parallel(8, 8):
                row[i] = A[i, 0] * 2
                flat[j * 8 + i] *= row[i]
            for i, j in T.Parallel(8, 8):
                if i == j:
                    row[i] += A[i, j]

    assert loops(kernel, Parallel) == [[8, 8]] * 4


def test_epilogues_with_a_value_for_each_row_stay_parallel(run):
    @T.prim_func
    def kernel(A: T.Tensor((6, 10), "int32"), n: T.int32, Out: T.Tensor((6, 15), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((6, 10), "int32")
            rows = picked, added, marked, scale, chosen = [T.alloc_fragment(6, "int32") for _ in range(5)]
            T.copy(A, tile)
            for row in rows:
                T.clear(row)
            for i, j in T.Parallel(6, 10):
                label = A[i, 0] % 10
                if j == label and i < n:
                    picked[i] = tile[i, j]
                if A[0, j] + j * 100 == A[0, 3] + 300:
                    marked[i] = tile[i, j]
                if j != label:
                    continue
                added[i] += tile[i, j]
            for i, j in T.Parallel(6, 10):
                if i == 5:
                    scale[i] = 0
                else:
                    if i < n:
                        scale[i] = A[i, 1]
                    if i >= n:
                        scale[i] = 0
                factor = T.alloc_var("int32", 1)
                if i >= n:
                    factor = 2
                chosen[i] = factor
                tile[i, j] *= scale[i] + chosen[i]
            T.copy(tile, Out[:, :10])
            for column, row in enumerate(rows, 10):
                T.copy(row, Out[:, column])

    a, live = X.reshape(6, 10), np.arange(6) < 4
    labelled, scale, chosen = a[np.arange(6), a[:, 0] % 10], a[:, 1] * live, 2 - live
    expected = np.c_[a * (scale + chosen)[:, None], labelled * live, labelled, a[:, 3], scale, chosen]
    assert_same(run(kernel, a, 4), expected.astype(np.int32))
    assert loops(kernel, Parallel) == [[6, 10]] * 2


@pytest.mark.parametrize(
    ("columns", "is_guarded", "parallel"),
    [
        (lambda P, n, i, j: [(j + n) % 8], False, [4, 8]),
        (lambda P, n, i, j: [(j + P[i]) & 7], False, [4, 8]),
        (lambda P, n, i, j: [j ^ n], False, [4, 8]),
        (lambda P, n, i, j: [P[0] + j, P[0] + j + 8], False, [4, 8]),
        (lambda P, n, i, j: [j % n], True, [4, 8]),
        (lambda P, n, i, j: [j, j + n], True, [4, 8]),
        (lambda P, n, i, j: [j, j + n], False, [4]),
        (lambda P, n, i, j: [j, j + n - 1], True, [4]),
        (lambda P, n, i, j: [(j + n) % 7], False, [4]),
        (lambda P, n, i, j: [(2 * j + n) % 8], False, [4]),
        (lambda P, n, i, j: [j + P[j]], False, [4]),
        (lambda P, n, i, j: [j // n], False, [4]),
        (lambda P, n, i, j: [j * P[1]], False, [4]),
    ],
)
def test_run_time_subscripts_are_ordered_only_if_they_may_meet(columns, is_guarded, parallel):
    @T.prim_func
    def kernel(P: T.Tensor((8,), "int32"), n: T.int32, Out: T.Tensor((4, 20), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((4, 20), "int32")
            T.clear(tile)
            for i, j in T.Parallel(4, 8):
                if not is_guarded or j < n:
                    for column in columns(P, n, i, j):
                        tile[i, column] += j + 1
            T.copy(tile, Out)

    offsets, expected = np.array([1, 0, 3, 2, 1, 0, 2, 1], np.int32), np.zeros((4, 20), np.int32)
    for i, j in np.ndindex(4, 3 if is_guarded else 8):
        np.add.at(expected[i], columns(offsets, 3, i, j), j + 1)
    assert_same(tw.compile(kernel, -1, target="interpret")(offsets, 3), expected)
    assert loops(kernel, Parallel) == [parallel]


def test_stores_that_differ_within_a_row_are_ordered():
    @T.prim_func
    def kernel(A: T.Tensor((8, 8), "int32"), n: T.int32):
        with T.Kernel(1):
            row = T.alloc_fragment(8, "int32")
            for i, j in T.Parallel(8, 8):
                if j < n:
                    row[i] = 1
                else:
                    row[i] = 2
                A[i, j] = row[i]
            for i, j in T.Parallel(8, 8):
                if i < n:
                    row[i] = A[i, j]
            for i, j in T.Parallel(8, 8):
                if j == A[i, j]:
                    row[i] += 1
            for i, j in T.Parallel(8, 8):
                choice = T.alloc_var("int32", 1)
                if j < n:
                    choice = 2
                row[i] = choice
                A[i, j] = row[i]

    assert loops(kernel, Parallel) == [[8]] * 4


def test_other_memory_has_no_owner():
    with refused("several iterations update the same element of totals"):

        @T.prim_func
        def kernel(A: Vector):
            with T.Kernel(1):
                totals = T.alloc_shared(16, "int32")
                for n in T.Parallel(60):
                    totals[n // 8] += A[n]  # here


def test_dropped_updates_do_not_collide():
    @T.prim_func
    def kernel(Out: Cells):
        with T.Kernel(1):
            for n in T.Parallel(32):
                Out[n // 2 if n % 2 == 0 else -1] += n

    tw.compile(kernel)(out := np.ones(16, np.int32))
    assert out.tolist() == list(range(1, 33, 2))


def test_threads_that_exchange_values_cannot_take_turns():
    with refused("several cannot update one element"):

        @T.prim_func
        def kernel(A: Vector):
            with T.Kernel(1, threads=32):
                totals = T.alloc_fragment(16, "int32")
                for n in T.Parallel(32):  # here
                    other = T.shfl_xor(A[n], 1)
                    totals[n // 8] += other
