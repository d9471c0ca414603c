"""Calls whose arguments are one array: which keep their blocks parallel, and what the others are told."""

import numpy as np
import pytest
from helpers import assert_same, slow, whole

import tilewright as tw
import tilewright.language as T
from tilewright.passes.merge_aliases import is_serial, specialize

L, M, N = T.dynamic("l m n")
FLAT, MATRIX = T.Tensor((N,)), T.Tensor((M, N))
both_kinds = pytest.mark.parametrize("target", ["cpu", "sim:sm_80"], indirect=True)


@T.prim_func
def capped_grid(X: FLAT, Y: FLAT):
    grid = T.min(T.ceildiv(N, 32), 3)
    with T.Kernel(grid, threads=32) as b:
        for step in T.serial(T.ceildiv(N, grid * 32)):
            for i in T.Parallel(32):
                Y[(step * grid + b) * 32 + i] = 2 * X[(step * grid + b) * 32 + i]


@T.prim_func
def stepped_range(X: FLAT, Y: FLAT):
    with T.Kernel(T.ceildiv(N, 100), threads=32) as b:
        for i in T.serial(b * 32 + T.get_thread_binding(), N, T.ceildiv(N, 100) * 32):
            Y[i] = 2 * X[i]


def while_loop(n, grid):
    @T.prim_func
    def while_loop(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(grid, threads=32) as b:
            i = T.alloc_var("int32")
            i = b * 32 + T.get_thread_binding()
            while i < n:
                Y[i] = 2 * X[i]
                i += grid * 32

    return while_loop


@T.prim_func
def persistent(X: MATRIX, Y: MATRIX):
    with T.Kernel(3, threads=32) as b:
        tile = T.alloc_fragment((4, 8), "float32")
        for by, bx in T.Persistent([T.ceildiv(M, 4), T.ceildiv(N, 8)], 3, b):
            T.copy(X[by * 4, bx * 8], tile)
            for i, j in T.Parallel(4, 8):
                Y[by * 4 + i, bx * 8 + j] = 2 * tile[i, j]


def flattened_tiles(m, n):
    @T.prim_func
    def flattened_tiles(X: T.Tensor((m, n)), Y: T.Tensor((m * n,))):
        with T.Kernel(T.ceildiv(n, 8), T.ceildiv(m, 4), threads=32) as (bx, by):
            tile = T.alloc_shared((4, 8), "float32")
            T.copy(X[by * 4, bx * 8], tile)
            for i, j in T.Parallel(4, 8):
                if bx * 8 + j < n:
                    Y[(by * 4 + i) * n + bx * 8 + j] = 2 * tile[i, j]

    return flattened_tiles


@T.prim_func
def flattened_elements(X: MATRIX, Y: T.Tensor((L,))):
    with T.Kernel(T.ceildiv(L, 32), threads=32) as b:
        for i in T.Parallel(32):
            Y[b * 32 + i] = 2 * X[(b * 32 + i) // N, (b * 32 + i) % N]


@T.prim_func
def flattened_cube(X: T.Tensor((L, M, N)), Y: T.Tensor((L * M * N,))):
    with T.Kernel(M, L, threads=32) as (row, layer):
        for j in T.Parallel(N):
            Y[(layer * M + row) * N + j] = 2 * X[layer, row, j]


@T.prim_func
def through_views(X: T.Tensor((10, 21)), Y: T.Tensor((21, 10), "int32")):
    with T.Kernel(7, threads=32) as b:
        x, y = T.reshape(X, (7, 30)), T.view(Y, (210,), "float32")
        for i in T.Parallel(30):
            y[b * 30 + i] = 2 * x[b, i]


def as_given(x):
    return x


SAFE = {
    "capped grid": (capped_grid, (210,), as_given),
    "stepped range": (stepped_range, (210,), as_given),
    "while": (while_loop(210, 3), (210,), as_given),
    "while that may wrap": (while_loop(N, 2), (210,), as_given),
    "persistent": (persistent, (10, 21), as_given),
    "tiles": (flattened_tiles(10, 21), (10, 21), np.ravel),
    "tiles of any size": (flattened_tiles(M, N), (10, 21), np.ravel),
    "elements": (flattened_elements, (10, 21), np.ravel),
    "cube": (flattened_cube, (2, 5, 21), np.ravel),
    "views": (through_views, (10, 21), lambda x: x.reshape(21, 10).view("int32")),
}


@pytest.mark.parametrize("name", SAFE)
def test_a_usual_sweep_is_proved_safe(name):
    function = SAFE[name][0].function
    assert not is_serial(specialize(function, overlapping=True, aliases=[function.params]).body)


@pytest.mark.parametrize(
    ("name", "target"),
    [("tiles", "sim:sm_80"), slow("views", "sim:gfx942"), *(slow(name, "cpu") for name in SAFE)],
    indirect=["target"],
)
def test_it_works_in_place_with_no_warning(target, name, caplog):
    (program, shape, other), x = SAFE[name], whole(210)
    expected = 2 * x
    tw.compile(program, target=target)(x.reshape(shape), other(x.reshape(shape)))
    assert_same(x, expected)
    assert not caplog.records


def scatter(is_declared):
    @T.prim_func
    def scatter(Rows: T.Tensor((4,), "int32"), X: T.Tensor((4, 32)), Y: T.Tensor((4, 32))):
        if is_declared:
            T.annotate_independent_blocks()
        with T.Kernel(4, threads=32) as r:
            for j in T.Parallel(32):
                Y[Rows[r], j] = X[Rows[r], j] + 1

    return scatter


@both_kinds
def test_a_call_that_is_not_proved_safe_runs_as_written_and_warns_once(target, caplog):
    kernel, x = tw.compile(scatter(False), target=target), np.zeros((4, 32), "f")
    for _ in range(2):
        kernel(np.int32([3, 1, 3, 3]), x, x)
    assert_same(x, np.float32([0, 2, 0, 6])[:, None].repeat(32, 1))
    (warning,) = caplog.messages
    assert warning.startswith("scatter: `X` and `Y` overlap, so its blocks run one at a time")
    assert "T.annotate_independent_blocks()" in warning


@both_kinds
@pytest.mark.parametrize("shift", [0, slow(4)])
def test_blocks_that_are_declared_independent_stay_parallel(target, shift, caplog):
    memory, rows = whole(160), np.int32([3, 1, -1, -1])
    x, y = (memory[start : start + 128].reshape(4, 32) for start in (0, shift * 8))
    expected = y.copy()
    expected[rows[:2]] = x[rows[:2]] + 1
    tw.compile(scatter(True), target=target)(rows, x, y)
    assert_same(y, expected)
    assert not caplog.records


def test_the_checker_finds_a_broken_promise():
    x = whole((5, 32))
    with pytest.raises(tw.KernelError, match="race"):
        tw.compile(scatter(True), target="interpret")(np.arange(4, dtype="int32"), x[:4], x[1:])


@both_kinds
@pytest.mark.slow
def test_a_reshaped_array_is_in_order_where_blocks_cross(target, caplog):
    @T.prim_func
    def transpose(X: T.Tensor((6, 6)), Y: T.Tensor((36,))):
        with T.Kernel(6, 6, threads=32) as (j, i):
            Y[i * 6 + j] = X[j, i] + 1

    x = whole((6, 6))
    expected = x.copy()
    for i, j in np.ndindex(6, 6):
        expected[i, j] = expected[j, i] + 1
    tw.compile(transpose, target=target)(x, x.ravel())
    assert_same(x, expected)
    assert "`X` and `Y` overlap" in caplog.text


def test_only_the_launch_that_is_not_proved_safe_runs_in_order():
    @T.prim_func
    def kernel(X: T.Tensor((8,)), Y: T.Tensor((8,))):
        with T.Kernel(8) as b:
            Y[b] = X[b] + 1
        with T.Kernel(8) as b:
            Y[b] = X[7 - b]

    launches = specialize(kernel.function, overlapping=True, aliases=[kernel.function.params]).body
    assert [launch.progress for launch in launches] == ["independent", "serial"]
