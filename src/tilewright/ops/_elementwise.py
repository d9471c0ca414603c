"""Operators that do little but move memory: a sum, a gated activation and a transposition."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import ACTIVATIONS, approximate_for, check_activation
from tilewright.ops.operands import Operand, Parameter, show

_SMALL = 256  # For so few elements, making views of fewer axes takes longer than it saves.


def add(a: Any, b: Any, *, out: Any = None, target: str | None = None) -> Any:
    """`a + b`, with NumPy's broadcasting."""
    return dispatch("add", _plan_add, (a, b), (), out, target)


def gated_activation(
    gate: Any, up: Any = None, *, activation: str | None = "silu", out: Any = None, target: str | None = None
) -> Any:
    """`activation(gate) * up`. With no `up`, they are the first and the second half of `gate`'s last axis."""
    return dispatch("gated_activation", _plan_gated, (gate, up), (activation,), out, target)


def transpose(x: Any, *, out: Any = None, target: str | None = None) -> Any:
    """A copy of `x` with its last two axes exchanged."""
    return dispatch("transpose", _plan_transpose, (x,), (), out, target)


@T.macro
def _fill(Y: Any, element: Callable[[list[Any]], Any], tile: tiles.Tile) -> None:
    """A launch that stores `element(indices)` throughout a tensor."""
    *batch, rows, columns = (1, *tuple(Y.shape))  # A vector is one row.
    grid = T.ceildiv(columns, tile.columns), T.ceildiv(rows, tile.rows), math.prod(batch)
    with T.Kernel(*grid, threads=tile.threads) as (bx, by, bz):
        for i, j in T.Parallel(tile.rows, tile.columns):
            _, *at = [*T.index_to_coordinates(bz, batch), by * tile.rows + i, bx * tile.columns + j]
            Y[at] = element(at)


def add_program(a: Parameter, b: Parameter, c: Parameter, tile: tiles.Tile) -> Any:
    @T.prim_func
    def add(A: a.type, B: b.type, C: c.type):
        _fill(C, lambda at: A[a.broadcast(at)] + B[b.broadcast(at)], tile)

    return add


def gated_program(gate: Parameter, up: Parameter | None, y: Parameter, activation: str | None, tile: tiles.Tile) -> Any:
    @T.prim_func
    def gated_activation(Gate: gate.type, Up: (up or gate).type, Y: y.type):
        approximate_for(gate.dtype)

        def element(at: list[Any]) -> Any:
            factor = Up[at] if up else Gate[(*at[:-1], Y.shape[-1] + at[-1])]
            return ACTIVATIONS[activation](T.float32(Gate[at])) * factor

        _fill(Y, element, tile)

    return gated_activation


def transpose_program(x: Parameter, y: Parameter, tile: tiles.Tile) -> Any:
    @T.prim_func
    def transpose(X: x.type, Y: y.type):
        *batch, rows, columns = X.shape
        grid = T.ceildiv(columns, tile.columns), T.ceildiv(rows, tile.rows), math.prod(batch)
        with T.Kernel(*grid, threads=tile.threads) as (bx, by, bz):
            square, at = T.alloc_shared((tile.rows, tile.columns), x.dtype), T.index_to_coordinates(bz, batch)
            T.copy(X[(*at, by * tile.rows, bx * tile.columns)], square)
            for j, i in T.Parallel(tile.columns, tile.rows):
                Y[(*at, bx * tile.columns + j, by * tile.rows + i)] = square[i, j]

    return transpose


def _merged(operands: list[Operand]) -> list[Operand]:
    """Views with as few axes as all of them allow. The last operand is the result."""
    for axis in reversed(range(len(operands[-1].shape) - 1)):
        full = math.prod(operands[-1].shape[axis : axis + 2])
        shapes = [(*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]) for x in operands]
        if all(shape[axis] in (1, full) and x.can_view(shape) for x, shape in zip(operands, shapes, strict=True)):
            operands = [x.reshaped(*shape) for x, shape in zip(operands, shapes, strict=True)]
    return operands


def _plan_add(call: Call) -> Plan:
    a, b = call.inputs("a b")
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise call.error(f"the shapes do not broadcast: `a` is {show(a.shape)} and `b` is {show(b.shape)}") from None
    views = [
        x.reshaped(*(1,) * (max(len(shape), 1) - len(x.shape)), *x.shape)
        for x in (a, b, *call.outputs(a.dtype, out=shape))
    ]
    # Other layouts are merged at any size, or a few tokens would need a kernel that neither one nor many do.
    is_small = views[-1].size <= _SMALL and all(x.is_contiguous and x.size == views[-1].size for x in views)
    if not is_small:
        views = _merged(views)
    shape = views[-1].shape
    names = ([f"n{axis}" if size == shape[axis] else None for axis, size in enumerate(x.shape)] for x in views)
    declared = [x.declared(axes) for x, axes in zip(views, names, strict=True)]
    if len(shape) > 1 and any(x.is_transposed() for x in declared):
        tile = tiles.transpose(call.on_gpu)
    else:
        tile = tiles.elementwise(call.on_gpu, shape[-1] if len(shape) > 1 and not is_small else None)
    return call.plan(call.kernel(add_program, *declared, call.tile(tile, "rows columns")), views)


def _plan_gated(call: Call, activation: str | None) -> Plan:
    gate, up = call.inputs("gate up?")
    check_activation(call, activation)
    if not gate.shape or (gate.shape[-1] % 2 and not up):
        raise call.error(f"`gate` is {show(gate.shape)}", "It needs a last axis, and with no `up` an even one.")
    call.require(up, gate.shape, "the shape of `gate`")
    columns = gate.shape[-1] // (1 if up else 2)
    operands = gate, up, *call.outputs(gate.dtype, out=(*gate.shape[:-1], columns))
    views = [operand and operand.contiguous_along(-1) for operand in operands]
    tile = call.tile(tiles.elementwise(call.on_gpu, columns), "rows columns")
    axes = [f"n{axis}" for axis in range(len(gate.shape) - 1)]
    declared = (view and view.declared_strided(axes) for view in views)
    return call.plan(call.kernel(gated_program, *declared, activation, tile), views)


def _plan_transpose(call: Call) -> Plan:
    (x,) = call.inputs("x")
    if len(x.shape) < 2:
        raise call.error(f"`x` is {show(x.shape)}", "It needs at least two axes.")
    *batch, rows, columns = x.shape
    (y,) = call.outputs(x.dtype, out=(*batch, columns, rows))
    axes = [f"batch{axis}" for axis in range(len(batch))]
    declared = x.declared([*axes, "rows", "columns"]), y.declared([*axes, "columns", "rows"])
    tile = call.tile(tiles.transpose(call.on_gpu), "rows columns")
    return call.plan(call.kernel(transpose_program, *declared, tile), [x, y])
