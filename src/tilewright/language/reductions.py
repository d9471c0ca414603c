"""Reductions and reducers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.analysis.accesses import may_overlap
from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, WholeBuffer, as_place, indices_in
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.lines import axis_last
from tilewright.frontend.loops import each_element
from tilewright.frontend.operands import Operand, is_per_thread, point, region, squeezed, tile_region
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_condition, binary, convert, describe
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL
from tilewright.ir.elementwise import combined
from tilewright.ir.operators import Op
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Reduce
from tilewright.language.memory import alloc_fragment, alloc_local, alloc_var
from tilewright.language.tiles import copy, fill, move

_OPS = {"sum": Op.ADD, "max": Op.MAX, "min": Op.MIN, "bitand": Op.AND, "bitor": Op.OR, "bitxor": Op.XOR}
_BITWISE = (Op.AND, Op.OR, Op.XOR)


def _operator(name: str, kind: object, allowed: list[str]) -> Op:
    if not isinstance(kind, str) or kind not in allowed:
        raise CompileError(f"{name}: {kind!r} is not one of {', '.join(allowed)}")
    return _OPS[kind.removeprefix("abs")]


def operator_for(name: str, op: Op, source: Dtype, target: Dtype) -> Op:
    """The operator that combines elements of one type into another."""
    is_senseless = op in _BITWISE if target.storage.is_float else target.storage is BOOL and op is Op.ADD
    if is_senseless or source.is_packed or target.is_packed:
        raise CompileError(f"{name} cannot combine {source} into {target}", "T.copy to a tile of another dtype.")
    return {Op.MAX: Op.OR, Op.MIN: Op.AND}.get(op, op) if target.storage is BOOL else op


def reduce(
    buffer: Operand,
    out: Operand,
    reduce_type: str,
    dim: int,
    clear: bool,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: object = None,
) -> None:
    """Combine along an axis into `out`, or onto its old value if `clear` is false.

    `reduce_type` is sum, max, min, abssum, absmax, bitand, bitor or bitxor. A maximum or minimum passes over a NaN
    unless `nan_propagate` is set.
    """
    name, op = f"T.reduce_{reduce_type}", _operator("T.reduce", reduce_type, [*_OPS, "abssum", "absmax"])
    given, result = tile_region(name, buffer), tile_region(name, out)
    source, target = axis_last(name, given, dim), squeezed(result)
    if source.shape[:-1] != target.shape:
        raise CompileError(
            f"{name}: {given.buffer.name} is {format_shape(given.extents)}, "
            f"but {result.buffer.name} is {format_shape(result.extents)}",
            f"Give the result the input's shape with axis {source.axes[-1]} removed or set to 1.",
        )
    op = operator_for(name, op, buffer.whole.dtype, out.whole.dtype)
    reduction = Reduce(op, source, target, bool(clear), bool(nan_propagate), reduce_type.startswith("abs"))
    if is_per_thread(buffer, out):
        _reduce_in_thread(reduction, buffer.whole, out.whole)
    else:
        tracer().emit(reduction)


def _reduce_in_thread(reduction: Reduce, source: WholeBuffer, target: WholeBuffer) -> None:
    dtype, op = target.storage.dtype, reduction.op
    if may_overlap(reduction.source, reduction.target, tracer().annotations.facts):
        staged = alloc_local(tuple(map(Value, reduction.source.shape)), source.dtype)
        move(source, staged, reduction.source, staged.box)
        reduction, source = replace(reduction, source=staged.box), staged

    def include(total: Element, value: Value) -> None:
        total.store(Value(combined(op, total.expr, convert(value, dtype.working).expr, reduction.propagate_nan)))

    with each_element(reduction.target.shape, serial=True) as row:
        start = build.reduction_identity(Op.ADD if reduction.absolute else op, dtype.working)
        total = alloc_var(dtype.working, Value(start))
        if not reduction.clear:
            include(total, Element(target, reduction.target.indices(row)))
        with each_element(reduction.source.shape[-1:], serial=True) as step:
            element = convert(Element(source, reduction.source.indices((*row, *step))), dtype)
            include(total, abs(element) if reduction.absolute else element)
        target.store(reduction.target.indices(row), Value(build.reduction_result(op, total.expr, dtype)))


def _plain(kind: str) -> Callable[..., None]:
    def function(
        buffer: Operand, out: Operand, dim: int = -1, clear: bool = True, batch: int = 1, annotations: object = None
    ) -> None:
        """`T.reduce` with this operator."""
        reduce(buffer, out, kind, dim, clear)

    return function


def _extreme(kind: str) -> Callable[..., None]:
    def function(
        buffer: Operand,
        out: Operand,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: object = None,
    ) -> None:
        """`T.reduce` with this operator."""
        reduce(buffer, out, kind, dim, clear, nan_propagate=nan_propagate)

    return function


reduce_sum, reduce_bitand, reduce_bitor, reduce_bitxor = map(_plain, ("sum", "bitand", "bitor", "bitxor"))
reduce_max, reduce_min, reduce_absmax = map(_extreme, ("max", "min", "absmax"))


def reduce_abssum(buffer: Operand, out: Operand, dim: int = -1, batch: int = 1, annotations: object = None) -> None:
    """The sum of the magnitudes along an axis."""
    reduce(buffer, out, "abssum", dim, True)


def _test(name: str, op: Op, operand: Operand) -> Value:
    box, outcome = squeezed(region(name, operand, takes_steps=True)), alloc_var("bool", op is Op.AND)
    with each_element(box.shape, serial=True) as position:
        element = Element(as_place(operand).whole, indices_in(operand, box, position))
        outcome.store(binary(op, outcome, Value(as_condition(element))))
    return outcome.current()


def any_of(buffer: Operand) -> Value:
    """Whether some element is true, or not zero."""
    return _test("T.any_of", Op.OR, buffer)


def all_of(buffer: Operand) -> Value:
    """Whether every element is true, or not zero."""
    return _test("T.all_of", Op.AND, buffer)


def alloc_reducer(shape: object, dtype: object, op: str = "sum", replication: object = None) -> WholeBuffer:
    """A tile that many `T.Parallel` iterations may update: with `r[i] += x`, or with `T.reducer_update`."""
    reducer = alloc_fragment(shape, dtype)
    combine = _operator("T.alloc_reducer", op, list(_OPS))
    tracer().annotations.reducers[reducer.storage] = operator_for(
        "T.alloc_reducer", combine, reducer.dtype, reducer.dtype
    )
    return reducer


def _reducer_op(name: str, operand: object) -> Op:
    op = tracer().annotations.reducers.get(operand.storage) if isinstance(operand, WholeBuffer | Element) else None
    if op is None:
        raise CompileError(f"{name} takes a T.alloc_reducer, not {describe(operand)}")
    return op


def reducer_init(reducer: WholeBuffer, init: object = None) -> None:
    """Start a reduction, from `init` or the operator's identity."""
    identity = build.reduction_identity(_reducer_op("T.reducer_init", reducer), reducer.storage.dtype)
    fill(reducer, Value(identity) if init is None else init)


def reducer_update(target: Element, value: object) -> None:
    """Contribute a value to one element of a reducer."""
    element = point("T.reducer_update", target)
    element.store(binary(_reducer_op("T.reducer_update", element), element, element.dtype(value)))


def finalize_reducer(
    reducer: WholeBuffer, dst: Operand | None = None, batch: int = 1, annotations: object = None
) -> None:
    """End a reduction. The result is then in `dst`, or without one in the reducer itself."""
    _reducer_op("T.finalize_reducer", reducer)
    if dst is not None:
        copy(reducer, dst)
