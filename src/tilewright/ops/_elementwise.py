"""Operators that do little but move memory: a sum, a gated activation and a transposition."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.families import all_counts
from tilewright.ops.functions import ACTIVATIONS, approximate_for, check_activation
from tilewright.ops.operands import Operand, Parameter, broadcast_shapes, show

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
        # It always holds, and proves that a broadcast index is in range.
        if math.prod((X.shape[axis] > 0 for x, X in ((a, A), (b, B)) for axis in x.broadcast_axes), start=True):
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
    if (shape := broadcast_shapes(a.shape, b.shape)) is None:
        raise call.error(f"the shapes do not broadcast: `a` is {show(a.shape)} and `b` is {show(b.shape)}")
    views = [x.with_rank(max(len(shape), 1)) for x in (a, b, *call.outputs(a.dtype, out=shape))]
    is_small = views[-1].size <= _SMALL
    merged = views if is_small else _merged(views)
    general = [_with_unit_stride(x.with_rank(len(views[-1].shape))) for x in merged]
    declared = tuple(_declared_for_add(x, general[-1], may_be_result=call.out is not None) for x in general)

    history = call.history("add", a.dtype, len(shape), call.out is None)
    history.layouts[declared] = declared
    if history.varies((a, b), is_a_count=1 in shape):
        call.compile_family(add_program, _flat(views), [(tiles.elementwise(call.on_gpu, None),)])
        for layout in list(history.layouts.values()):
            call.compile_family(add_program, layout, ((_add_tile(call, layout, n),) for (n,) in all_counts(1)))

    if not is_small and all(x.is_contiguous and x.shape == (views[-1].size,) for x in merged):
        views, declared, tile = merged, _flat(views), tiles.elementwise(call.on_gpu, None)
    else:
        views, tile = general, _add_tile(call, declared, general[-1].shape[-1])
    return call.plan(call.kernel(add_program, *declared, call.tile(tile, "rows columns")), views)


def _with_unit_stride(x: Operand) -> Operand:
    """A copy, where the contiguous axis is not one of the two that a tile spans."""
    units = [axis for axis, stride in enumerate(x.strides) if stride == 1 and x.shape[axis] > 1]
    return x.contiguous() if units and units[-1] < len(x.shape) - 2 else x


def _flat(operands: list[Operand]) -> tuple[Parameter, ...]:
    return tuple(Parameter(("size",), x.dtype) for x in operands)


def _declared_matrices(x: Operand, names: Sequence[str | None]) -> Parameter:
    is_transposed = x.is_column_major and x.shape[-1] > 1
    return x.declared_along(-2, names) if is_transposed else x.declared_strided(names)


def _declared_for_add(x: Operand, result: Operand, *, may_be_result: bool) -> Parameter:
    """One type for all the ways in which the leading axes may broadcast. Working in place needs the result's sizes."""
    *leading, last = (f"n{axis}" for axis in range(len(x.shape)))
    declared = _declared_matrices(x, [*leading, last if x.shape[-1] == result.shape[-1] else None])
    is_whole = x is result or (may_be_result and x.shape == result.shape)
    return declared if is_whole else declared.broadcasting(x.name, range(len(leading)))


def _add_tile(call: Call, declared: Sequence[Parameter], length: int) -> tiles.Tile:
    if len(declared[-1].shape) > 1 and any(x.is_transposed() for x in declared):
        return tiles.transpose(call.on_gpu)
    return tiles.add(call.on_gpu, length)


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
    declared = _declared_matrices(x, [*axes, "rows", "columns"]), _declared_matrices(y, [*axes, "columns", "rows"])
    tile = call.tile(tiles.transpose(call.on_gpu), "rows columns")
    return call.plan(call.kernel(transpose_program, *declared, tile), [x, y])
