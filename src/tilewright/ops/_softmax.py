"""Softmax over the last axis."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.families import all_counts
from tilewright.ops.functions import LOG2_E, approximate_for
from tilewright.ops.operands import Operand, Parameter
from tilewright.ops.splits import Split, split_rows

_AXES = "rows", "length"


def softmax(x: Any, *, out: Any = None, target: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))` over the last axis, whose length may change from call to call."""
    return dispatch("softmax", _plan, (x,), (), out, target)


def softmax_backward(dy: Any, y: Any) -> Any:
    """The gradient of `x`, given `y = softmax(x)` and its gradient."""
    return dispatch("softmax_backward", _plan_backward, (dy, y), (), None, None)


def _exp(x: Any) -> Any:
    """The product's rounding grows with -x, where the result no longer counts. It is quicker than T.exp."""
    return T.exp2(x * LOG2_E)


class Softmax:
    """That of a tile of rows, as each row's `peak`, and the `total` of its exponentials relative to that.

    The block has `pieces` of those rows, from number `start`. A row that `fits` the tile is read only once.
    """

    def __init__(self, X: Any, first: Any, start: Any, pieces: Any, tile: tiles.Tile, fits: bool) -> None:
        self.X, self.first, self.start, self.pieces, self.fits = X, first, start, pieces, fits
        self.values = T.alloc_fragment((tile.rows, tile.columns), "float32")
        self.peak, self.total = T.alloc_fragment(tile.rows, "float32"), T.alloc_fragment(tile.rows, "float32")

    @T.macro
    def measure(self) -> None:
        values, peak, total = self.values, self.peak, self.total
        old_peak = T.alloc_fragment(peak.shape, "float32")
        T.fill(peak, T.min_value("float32"))
        T.clear(total)
        for piece in T.serial(self.pieces):
            T.copy(self.X[self.first, (self.start + piece) * values.shape[1]], values)
            T.copy(peak, old_peak)
            T.reduce_max(values, peak, dim=1, clear=False)
            for i in T.Parallel(values.shape[0]):
                total[i] *= _exp(old_peak[i] - peak[i])
            for i, j in T.Parallel(*values.shape):
                values[i, j] = _exp(values[i, j] - peak[i])
            T.reduce_sum(values, total, dim=1, clear=False)

    @T.macro
    def combine(self, Peaks: Any, Totals: Any, most: int) -> None:
        """Measures one row from its parts, which are at most `most`."""
        peaks, totals = T.alloc_fragment((1, most), "float32"), T.alloc_fragment((1, most), "float32")
        for i, part in T.Parallel(1, most):
            peaks[i, part] = Peaks[self.first, T.min(part, Peaks.shape[1] - 1)]
        T.reduce_max(peaks, self.peak, dim=1)
        for i, part in T.Parallel(1, most):
            totals[i, part] = Totals[self.first, part] * _exp(peaks[i, part] - self.peak[i])
        T.reduce_sum(totals, self.total, dim=1)

    @T.macro
    def store(self, Y: Any, result: Callable[[Any, Any, Any], Any]) -> None:
        """Stores `result(i, column, probability)` for each of the block's elements. `i` is the tile's row."""
        inverse = T.alloc_fragment(self.total.shape, "float32")
        for i in T.Parallel(self.values.shape[0]):
            inverse[i] = 1 / self.total[i]
        for piece in T.serial(self.pieces):
            for i, j in T.Parallel(*self.values.shape):
                row, column = self.first + i, (self.start + piece) * self.values.shape[1] + j
                weight = self.values[i, j] if self.fits else _exp(self.X[row, column] - self.peak[i])
                Y[row, column] = result(i, column, weight * inverse[i])


@T.macro
def launch_softmax(
    X: Any, tile: tiles.Tile, split: Split | None, fits: bool, finish: Callable[[Softmax], None]
) -> None:
    """Each block gives `finish` its measured rows. Where blocks share a row, an earlier launch measures its parts."""
    T.annotate_safe_value({X: -T.infinity(X.dtype)})
    rows, pieces = X.shape[0], 1 if fits else T.ceildiv(X.shape[1], tile.columns)
    if split is None:
        with T.Kernel(T.ceildiv(rows, tile.rows), threads=tile.threads) as block:
            own = Softmax(X, block * tile.rows, 0, pieces, tile, fits)
            own.measure()
            finish(own)
        return

    each = split.steps_each(rows, pieces)
    parts = T.ceildiv(pieces, each)
    Peaks, Totals = T.alloc_global((rows, parts), "float32"), T.alloc_global((rows, parts), "float32")
    T.annotate_unaligned(Peaks, Totals)
    with T.Kernel(parts, rows, threads=tile.threads) as (part, row):
        own = Softmax(X, row, part * each, each, tile, fits)
        own.measure()
        Peaks[row, part], Totals[row, part] = own.peak[0], own.total[0]
    with T.Kernel(pieces, rows, threads=tile.threads) as (piece, row):
        own = Softmax(X, row, piece, 1, tile, fits)
        own.combine(Peaks, Totals, split.width)
        finish(own)


def softmax_kernel(call: Call, program: Callable[..., Any], x: Operand, *common: Hashable) -> Any:
    """For a program that passes its last three parameters to `launch_softmax`, for the matrix `x`."""
    rows, length = x.shape
    own = call.tile(tiles.softmax(call.on_gpu, length), "rows")
    return call.kernel_of_family(program, common, partial(_choose, call, own, length), rows, fixed=own)


def _choose(call: Call, own: tiles.Tile, length: int, rows: int) -> tuple[tiles.Tile, Split | None, bool]:
    return *split_rows(call.gpu, own, length, rows), length <= own.columns


def _length_varies(call: Call, x: Operand) -> bool:
    """Whether it is a token count, as in attention's scores: with one token, it and the axis before it were 1."""
    is_one_token = set(x.shape[-2:]) == {1}
    return call.history(call.name, x.dtype, len(x.shape)).varies(x.shape[-1], is_a_count=is_one_token)


def program(x: Parameter, y: Parameter, tile: tiles.Tile, split: Split | None, fits: bool) -> Any:
    @T.prim_func
    def softmax(X: x.type, Y: y.type):
        approximate_for(x.dtype)
        launch_softmax(X, tile, split, fits, lambda rows: rows.store(Y, lambda _, __, probability: probability))

    return softmax


def backward_program(dy: Parameter, y: Parameter, dx: Parameter, tile: tiles.Tile) -> Any:
    @T.prim_func
    def softmax_backward(DY: dy.type, Y: y.type, DX: dx.type):
        pieces = T.ceildiv(Y.shape[1], tile.columns)
        with T.Kernel(T.ceildiv(Y.shape[0], tile.rows), threads=tile.threads) as block:
            terms, mean = T.alloc_fragment((tile.rows, tile.columns), "float32"), T.alloc_fragment(tile.rows, "float32")
            T.clear(mean)
            for piece in T.serial(pieces):
                for i, j in T.Parallel(tile.rows, tile.columns):
                    at = block * tile.rows + i, piece * tile.columns + j
                    terms[i, j] = T.float32(DY[at]) * T.float32(Y[at])
                T.reduce_sum(terms, mean, dim=1, clear=False)
            for piece in T.serial(pieces):
                for i, j in T.Parallel(tile.rows, tile.columns):
                    at = block * tile.rows + i, piece * tile.columns + j
                    DX[at] = (DY[at] - mean[i]) * Y[at]

    return softmax_backward


def _plan_backward(call: Call) -> Plan:
    dy, y = call.inputs("dy y")
    call.require(dy, y.shape, "the shape of `y`")
    views = [matrix.as_rows().contiguous_along(-1) for matrix in (dy, y, *call.outputs(y.dtype, dx=y.shape))]
    declared = tuple(view.declared_strided(_AXES) for view in views)
    if _length_varies(call, y):
        call.compile_family(backward_program, declared, ((tiles.softmax(call.on_gpu, n),) for (n,) in all_counts(1)))
    return call.plan(call.kernel(backward_program, *declared, tiles.softmax(call.on_gpu, y.shape[-1])), views)


def _plan(call: Call) -> Plan:
    (x,) = call.inputs("x")
    if not x.shape:
        raise call.error("`x` is a scalar, and has no last axis")
    (y,), length_varies = call.outputs(x.dtype, out=x.shape), _length_varies(call, x)
    x, y = (matrix.as_rows().contiguous_along(-1) for matrix in (x, y))
    declared = x.declared_strided(_AXES), y.declared_strided(_AXES)
    if length_varies:
        sizes = ((length, rows) for (length,) in all_counts(1) for (rows,) in all_counts(1))
        call.compile_family(program, declared, (_choose(call, tiles.softmax(call.on_gpu, n), n, m) for n, m in sizes))
    return call.plan(softmax_kernel(call, program, x, *declared), [x, y])
