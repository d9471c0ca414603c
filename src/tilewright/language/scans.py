"""Inclusive scans: by the IR's own operators, or spelled out as loops for a function of the user's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.lines import Lines, Row, axis_last, each_line
from tilewright.frontend.loops import each_element
from tilewright.frontend.operands import Operand, is_per_thread, tile_region
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, binary, convert, describe, select
from tilewright.ir import build
from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Op
from tilewright.ir.statements import Scan
from tilewright.language.memory import alloc_fragment, alloc_shared, alloc_var
from tilewright.language.reductions import operator_for
from tilewright.language.tiles import copy


def _scan(name: str, op: Op, src: Operand, dst: Operand | None, dim: int, reverse: bool) -> None:
    dst = src if dst is None else dst
    if isinstance(dst, Operand) and dst.whole.storage.space == "global":
        staged = alloc_fragment(tuple(map(Value, tile_region(name, src).extents)), dst.whole.dtype)
        _scan(name, op, src, staged, axis_last(name, tile_region(name, src), dim).axes[-1], reverse)
        return copy(staged, dst)
    given, result = tile_region(name, src), tile_region(name, dst)
    if given.extents != result.extents or is_per_thread(src, dst):
        raise CompileError(
            f"{name} takes shared tiles or fragments of one shape, not {describe(src)} and {describe(dst)}"
        )
    source = axis_last(name, given, dim)
    target = replace(result, axes=source.axes, shape=source.shape)
    return tracer().emit(Scan(operator_for(name, op, src.whole.dtype, dst.whole.dtype), source, target, bool(reverse)))


def cumsum(
    src: Operand, dst: Operand | None = None, dim: int = 0, reverse: bool = False, annotations: object = None
) -> None:
    """Inclusive running sums along an axis, in place without `dst`."""
    _scan("T.cumsum", Op.ADD, src, dst, dim, reverse)


def cummax(
    src: Operand, dst: Operand | None = None, dim: int = 0, reverse: bool = False, annotations: object = None
) -> None:
    """Inclusive running maxima along an axis, in place without `dst`."""
    _scan("T.cummax", Op.MAX, src, dst, dim, reverse)


_SCAN_CHUNK, _MANY_LINES = 16, 64

_State = tuple[Value, ...]
_Read = Callable[[Row, Value], _State]


def associative_scan(
    combine: Callable[[Any, Any], Any],
    src: Operand | Sequence[Operand],
    dst: Operand | Sequence[Operand] | None = None,
    dim: int = 0,
    reverse: bool = False,
) -> None:
    """An inclusive scan along an axis, in place without `dst`. `combine(earlier, later)` must be associative.

    With a tuple of tiles, it takes and gives tuples of elements.
    """
    name, is_tuple = "T.associative_scan", isinstance(src, Sequence)
    given, results = (list(x) if isinstance(x, Sequence) else [x] for x in (src, src if dst is None else dst))
    if not callable(combine) or not given or len(given) != len(results):
        raise CompileError(f"{name} takes a function, and then as many tiles in `dst` as in `src`")
    first = Lines.of(name, given[0], dim)
    sources, targets = ([first.beside(operand, first.length) for operand in side] for side in (given, results))
    types = [target.dtype.storage.working for target in targets]

    def held(values: Iterable[object]) -> _State:
        return tuple(Value(tracer().let(convert(*pair).expr)) for pair in zip(values, types, strict=True))

    def combined_states(earlier: _State, later: _State) -> _State:
        state = combine(earlier, later) if is_tuple else [combine(*earlier, *later)]
        if not isinstance(state, tuple | list) or len(state) != len(types):
            raise CompileError(f"{name}: `combine` must give {len(types)} values, not {describe(state)}")
        return held(state)

    def facing(at: Value) -> Value:
        return first.length - 1 - at if reverse else at

    read = _scanned(
        lambda row, at: held(x[row, facing(at)] for x in sources), combined_states, first.rows, first.length, types
    )
    for row, at in each_line(first.rows, first.length):
        for target, value in zip(targets, read(row, facing(at)), strict=True):
            target[row, at] = value


def _scanned(
    read: _Read, combine: Callable[[_State, _State], _State], rows: Sequence[int], length: int, types: list[DType]
) -> _Read:
    """Where there are few lines, chunks of them are scanned side by side, and then the chunks' totals."""
    size = length if length <= 2 * _SCAN_CHUNK or math.prod(rows) >= _MANY_LINES else _SCAN_CHUNK
    chunks = -(-length // size)
    tiles = [alloc_shared((size, *rows, chunks), dtype) for dtype in types]

    def own(row: Row, chunk: Value, step: Value | int) -> _State:
        return tuple(Value(tracer().let(tile[step, *row, chunk].expr)) for tile in tiles)  # type: ignore[union-attr]

    for row, chunk in each_line(rows, chunks):
        carried = [alloc_var(dtype, value) for dtype, value in zip(types, read(row, chunk * size), strict=True)]
        for tile, variable in zip(tiles, carried, strict=True):
            tile[0, *row, chunk] = variable
        with each_element([build.index(size - 1)], serial=True) as (counter,):
            step = Value.index(counter) + 1
            later = read(row, binary(Op.MIN, chunk * size + step, length - 1))
            state = combine(tuple(variable.current() for variable in carried), later)
            for tile, variable, value in zip(tiles, carried, state, strict=True):
                variable.store(value)
                tile[step, *row, chunk] = value
    if chunks == 1:
        return lambda row, at: own(row, Value.index(build.ZERO), at)
    totals = _scanned(lambda row, chunk: own(row, chunk, size - 1), combine, rows, chunks, types)

    def whole(row: Row, at: Value) -> _State:
        part = own(row, at // size, at % size)
        joined = combine(totals(row, binary(Op.MAX, at // size - 1, 0)), part)
        return tuple(select((at < size).expr, *pair) for pair in zip(part, joined, strict=True))

    return whole
