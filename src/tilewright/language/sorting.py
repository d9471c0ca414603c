"""Sorting and selection, spelled out as loops over shared tiles.

Elements are compared by integer keys, and equal ones keep their order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.lines import Lines, Row, each_line
from tilewright.frontend.loops import each_element
from tilewright.frontend.operands import Operand
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, convert, describe, select
from tilewright.ir import build
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic
from tilewright.language.memory import alloc_fragment, alloc_shared, alloc_var
from tilewright.language.tiles import fill

Keys = Callable[[Row, Value], Value]
"""The key at a position of a line."""

_RUN = 128
"""Runs of this length are sorted by counting, and then merged."""
_SHORTEST_GROUPED = 512


def sort(
    src: Operand, dst: Operand | None = None, indices: Operand | None = None, dim: int = -1, descending: bool = False
) -> None:
    """A stable sort along an axis, in place without `dst`. `indices` gets where each element was. NaN is greatest."""
    source = Lines.of("T.sort", src, dim)
    results = [
        None if out is None else source.beside(out, source.length) for out in (src if dst is None else dst, indices)
    ]
    _select(source, source.length, *results, largest=bool(descending))


def topk(
    src: Operand, values: Operand | None, indices: Operand | None = None, dim: int = -1, largest: bool = True
) -> None:
    """The start of a stable sort along an axis: as many elements, and their positions, as the results have room for."""
    source, first = Lines.of("T.topk", src, dim), indices if values is None else values
    if first is None:
        raise CompileError("T.topk needs `values` or `indices`")
    if (k := source.beside(first).length) > source.length:
        raise CompileError(f"T.topk: {describe(src)} has {source.length} elements along that axis, not {k}")
    results = [None if out is None else source.beside(out, k) for out in (values, indices)]
    _select(source, k, *results, largest=bool(largest))


def _select(source: Lines, k: int, values: Lines | None, indices: Lines | None, *, largest: bool) -> None:
    if indices:
        indices.require_positions(source.length)
    rows = source.rows
    positions = _least(lambda row, at: _key(source[row, at], largest), rows, source.length, k, _key_type(source.dtype))
    chosen = _tile(rows, k, source.dtype)  # The results may overlap the source.
    for row, at in each_line(rows, k):
        chosen[row, at] = source[row, positions[row, at]]
    for result, tile in ((values, chosen), (indices, positions)):
        if result:
            for row, at in each_line(rows, k):
                result[row, at] = tile[row, at]


def _tile(rows: Sequence[int], length: int, dtype: object) -> Lines:
    tile = alloc_shared((*rows, length), dtype)
    return Lines("", tile, tile.box, tuple(rows), length)


def _each_in_groups(rows: Sequence[int], groups: int, size: int) -> Iterator[tuple[Row, Value, Value]]:
    return ((row[:-1], row[-1], at) for row, at in each_line((*rows, groups), size))


def _lower(least: Element, value: Value) -> None:
    tracer().emit(Atomic(Op.MIN, least.storage, least.place().origin, convert(value, least.expr.dtype).expr))


def _key_type(dtype: Dtype) -> DType:
    return INT64 if dtype.bits > 32 else INT32


def _key(element: Value, descending: bool) -> Value:
    kind, stored = _key_type(element.dtype), element.expr.dtype
    lowest, highest = (Value(build.const(limit, kind)) for limit in kind.limits)
    key = convert(element, stored.working if stored.is_float else kind)
    if stored.is_float:
        bits = Value(build.reinterpret(key.expr, kind))
        magnitude = bits & highest
        key = select((key == key).expr, select((bits < 0).expr, -magnitude, magnitude), highest)
    elif stored.kind == "uint" and stored.bits == kind.bits:
        key ^= lowest
    return ~key if descending else key


def _least(keys: Keys, rows: Sequence[int], length: int, k: int, kind: DType) -> Lines:
    """Lines that start with the positions of the `k` least keys, which lie in the `k` groups with the least minima."""
    size = 1 << (length // k).bit_length() // 2
    if length < _SHORTEST_GROUPED or size < 4:
        return _sorted(keys, rows, length, kind)
    padded, minima = _padded(keys, length, kind), _tile(rows, -(-length // size), kind)
    fill(minima.whole, kind.limits[1])
    for row, group, at in _each_in_groups(rows, minima.length, size):
        _lower(minima[row, group], padded(row, group * size + at))
    best = _least(lambda row, at: minima[row, at], rows, minima.length, k, kind)
    in_order = _sorted(lambda row, at: best[row, at], rows, k, INT32)  # So that equal keys keep their order.

    def position(row: Row, group: Value, at: Value) -> Any:
        return best[row, in_order[row, group]] * size + at

    candidates, positions = _tile(rows, k * size, kind), _tile(rows, k, INT32)
    for row, group, at in _each_in_groups(rows, k, size):
        candidates[row, group * size + at] = padded(row, position(row, group, at))
    winners = _least(lambda row, at: candidates[row, at], rows, k * size, k, kind)
    for row, at in each_line(rows, k):
        positions[row, at] = position(row, winners[row, at] // size, winners[row, at] % size)
    return positions


def _padded(keys: Keys, length: int, kind: DType) -> Keys:
    """Nothing comes after the padding's key, and among equals it is the latest."""
    return lambda row, at: select((at < length).expr, keys(row, at), Value(build.const(kind.limits[1], kind)))


def _sorted(keys: Keys, rows: Sequence[int], length: int, kind: DType) -> Lines:
    """The positions, by merge sort. Each element finds its own place, from how many others come before it."""
    width = length if length <= 2 * _RUN else _RUN
    total = -(-length // width) * width
    given, ordered, positions = (_tile(rows, total, dtype) for dtype in (kind, kind, INT32))
    for row, at in each_line(rows, total):
        given[row, at] = _padded(keys, length, kind)(row, at)
    for row, run, at in _each_in_groups(rows, total // width, width):
        start, before = run * width, alloc_var(INT32, 0)
        key = _held(given[row, start + at])
        with each_element([build.index(width)], serial=True) as (counter,):
            other = given[row, start + Value.index(counter)]
            before += (other < key) | ((other == key) & (Value.index(counter) < at))
        ordered[row, start + before], positions[row, start + before] = key, start + at
    while width < total:
        ordered, positions = _merged(ordered, positions, width)
        width *= 2
    return positions


def _merged(keys: Lines, positions: Lines, width: int) -> tuple[Lines, Lines]:
    """Each pair of sorted runs as one. A binary search counts the other run's elements that come first."""
    merged, moved = (_tile(keys.rows, keys.length, lines.dtype) for lines in (keys, positions))
    for row, at in each_line(keys.rows, keys.length):
        key, pair, is_late = _held(keys[row, at]), at // (2 * width) * (2 * width), at // width % 2 == 1
        start, before = pair + select(is_late.expr, 0, width), alloc_var(INT32, 0)
        with each_element([build.index(width.bit_length())], serial=True) as (counter,):
            count = _held(before + (width >> Value.index(counter)))
            exists = (count <= width) & (start + count <= keys.length)
            other = keys[row, select(exists.expr, start + count - 1, at)]
            before.store(select((exists & ((other < key) | ((other == key) & is_late))).expr, count, before))
        merged[row, pair + at % width + before], moved[row, pair + at % width + before] = key, positions[row, at]
    return merged, moved


def _held(value: Value) -> Value:
    return Value(tracer().let(value.expr))


def _position_of_extreme(name: str, largest: bool, src: Operand, out: Operand, dim: int, nan_propagate: bool) -> None:
    source = Lines.of(name, src, dim)
    result, rows, length, kind = source.beside(out, 1), source.rows, source.length, _key_type(source.dtype)
    result.require_positions(length)

    def key(row: Row, at: Value) -> Value:
        element = source[row, at]
        nan = Value(build.const(kind.limits[not nan_propagate], kind))
        return select((element == element).expr, _key(element, largest), nan)

    def minima(dtype: DType, value: Keys) -> Lines:
        least = source.beside(alloc_fragment(rows or 1, dtype))
        fill(least.whole, dtype.limits[1])
        for row, at in each_line(rows, length):
            _lower(least[row, at], value(row, at))
        return least

    extreme = minima(kind, key)
    first = minima(INT32, lambda row, at: select((key(row, at) == extreme[row, at]).expr, at, length))
    for row, at in each_line(rows, 1):
        result[row, at] = first[row, at]


def reduce_argmax(buffer: Operand, out: Operand, dim: int = -1, nan_propagate: bool = False) -> None:
    """The position of the first maximum along an axis. As in `T.reduce_max`, a NaN wins only with `nan_propagate`."""
    _position_of_extreme("T.reduce_argmax", True, buffer, out, dim, nan_propagate)


def reduce_argmin(buffer: Operand, out: Operand, dim: int = -1, nan_propagate: bool = False) -> None:
    """The position of the first minimum along an axis. As in `T.reduce_min`, a NaN wins only with `nan_propagate`."""
    _position_of_extreme("T.reduce_argmin", False, buffer, out, dim, nan_propagate)
