"""Softmax over the last axis."""

from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import LOG2_E, approximate_for
from tilewright.ops.operands import Parameter


def softmax(x: Any, *, out: Any = None, target: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))` over the last axis, whose length may change from call to call."""
    return dispatch("softmax", _plan, (x,), (), out, target)


def softmax_backward(dy: Any, y: Any) -> Any:
    """The gradient of `x`, given `y = softmax(x)` and its gradient."""
    return dispatch("softmax_backward", _plan_backward, (dy, y), (), None, None)


def _exp(x: Any) -> Any:
    """The product's rounding grows with -x, where the result no longer counts. It is quicker than T.exp."""
    return T.exp2(x * LOG2_E)


def program(x: Parameter, y: Parameter, tile: tiles.Tile, fits: bool) -> Any:
    """A row that `fits` the tile is read once. A longer one goes in pieces, with its total relative to its peak."""

    @T.prim_func
    def softmax(X: x.type, Y: y.type):
        approximate_for(x.dtype)
        pieces = 1 if fits else T.ceildiv(X.shape[1], tile.columns)
        with T.Kernel(T.ceildiv(X.shape[0], tile.rows), threads=tile.threads) as block:
            T.annotate_safe_value({X: -T.infinity(x.dtype)})
            values, first = T.alloc_fragment((tile.rows, tile.columns), "float32"), block * tile.rows
            peak, old_peak, total = (T.alloc_fragment(tile.rows, "float32") for _ in range(3))

            T.fill(peak, T.min_value("float32"))
            T.clear(total)
            for piece in T.serial(pieces):
                T.copy(X[first, piece * tile.columns], values)
                T.copy(peak, old_peak)
                T.reduce_max(values, peak, dim=1, clear=False)
                for i in T.Parallel(tile.rows):
                    total[i] *= _exp(old_peak[i] - peak[i])
                for i, j in T.Parallel(tile.rows, tile.columns):
                    values[i, j] = _exp(values[i, j] - peak[i])
                T.reduce_sum(values, total, dim=1, clear=False)

            for i in T.Parallel(tile.rows):
                total[i] = 1 / total[i]
            for piece in T.serial(pieces):
                for i, j in T.Parallel(tile.rows, tile.columns):
                    column = piece * tile.columns + j
                    weight = values[i, j] if fits else _exp(X[first + i, column] - peak[i])
                    Y[first + i, column] = weight * total[i]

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
    tile = tiles.rows(call.on_gpu, tiles.length_bucket(y.shape[-1]))
    return call.plan(call.kernel(backward_program, *(view.declared(("rows", "length")) for view in views), tile), views)


def _plan(call: Call) -> Plan:
    (x,) = call.inputs("x")
    if not x.shape:
        raise call.error("`x` is a scalar, and has no last axis")
    x, y = (matrix.as_rows().contiguous_along(-1) for matrix in (x, *call.outputs(x.dtype, out=x.shape)))
    tile, axes = call.tile(tiles.rows(call.on_gpu, tiles.length_bucket(x.shape[1])), "rows"), ("rows", "length")
    return call.plan(call.kernel(program, x.declared(axes), y.declared(axes), tile, x.shape[1] <= tile.columns), [x, y])
