"""Replaces a thread's array that has views by one flat array, which a GPU can still keep in registers.

    word = alloc(local int32[1])                    word = alloc(local uint16[2])
    word[0] <- x                             →      word[0] <- uint16(x); word[1] <- uint16(x >> 16)
    y <- view(word, int16[2])[1]                    y <- reinterpret(word[1], int16)

Its elements are as wide as the narrowest type that it is seen as, so no store has to keep a part of one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, BY_NAME, DType
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import map_parts, rewrite_statements, walk


def merge_local_views(launch: s.Launch, facts: Facts) -> s.Launch:
    names = defaultdict[Buffer, set[Buffer]](set)
    for region in (region for stmt in walk(launch.body) for region in regions_touched(stmt)):
        if region.buffer.space == "local":
            names[region.buffer.memory].add(region.buffer)
    flat = {memory: _flat_array(memory, seen) for memory, seen in names.items() if seen != {memory}}

    def places(buffer: Buffer, indices: Sequence[Expr]) -> list[tuple[Expr]]:
        count = buffer.dtype.bytes // flat[buffer.memory].dtype.bytes
        first = build.mul(flat_position(indices, buffer.shape, build.tensor_strides(buffer), facts), count)
        return [(build.add(first, part),) for part in range(count)]

    def load(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or (array := flat.get(expr.buffer.memory)) is None:
            return expr
        return _joined([Load(array, place) for place in places(expr.buffer, expr.indices)], expr.dtype)

    def rewrite(stmt: s.Stmt) -> Iterator[s.Stmt]:
        stmt = map_parts(stmt, with_flat_loads)
        if not isinstance(stmt, s.Alloc | s.Store | s.Atomic) or (array := flat.get(stmt.buffer.memory)) is None:
            yield stmt
        elif isinstance(stmt, s.Alloc):
            yield replace(stmt, buffer=array)
        else:  # The only atomics on a local array are those that store half a byte.
            yield s.Let(value := Var("stored", stmt.value.dtype), stmt.value, location=stmt.location)
            for place, part in zip(places(stmt.buffer, stmt.indices), _parts(value, array.dtype), strict=True):
                yield replace(stmt, buffer=array, indices=place, value=part)

    with_flat_loads = build.rewriter(load)
    return replace(launch, body=rewrite_statements(launch.body, rewrite)) if flat else launch


def flat_position(
    indices: Sequence[Expr], shape: Sequence[Expr], strides: Sequence[Expr], facts: Facts, offset: Expr = build.ZERO
) -> Expr:
    """An element's place in flat memory, or -1 where an index is outside its axis."""
    position = build.balanced(Op.ADD, [offset, *map(build.mul, indices, strides)], build.ZERO)
    inside = build.all_of(
        condition
        for at, size in zip(indices, shape, strict=True)
        for condition in (build.at_most(0, at), build.less(at, size))
    )
    return build.select(simplify(inside, facts), position, build.index(-1))


def _flat_array(memory: Buffer, views: set[Buffer]) -> Buffer:
    types = {view.dtype for view in views}
    dtype = types.pop() if len(types) == 1 else _unsigned(min(types, key=lambda kind: kind.bits))
    count = build.floordiv(build.product([*memory.shape, memory.dtype.bytes]), dtype.bytes)
    return Buffer(memory.name, (count,), dtype, "local", is_packed=any(view.is_packed for view in views))


def _unsigned(dtype: DType) -> DType:
    return BY_NAME[f"uint{dtype.bits}"]


def _joined(parts: list[Load], dtype: DType) -> Expr:
    if parts[0].dtype is dtype:
        return parts[0]
    word = _unsigned(dtype)
    shifted = [
        build.apply(Op.SHL, build.cast(part, word), build.const(n * part.dtype.bits, word))
        for n, part in enumerate(parts)
    ]
    bits = build.balanced(Op.OR, shifted, build.const(0, word))
    return build.cast(bits, BOOL) if dtype is BOOL else build.reinterpret(bits, dtype)


def _parts(value: Expr, unit: DType) -> list[Expr]:
    if value.dtype is unit or value.dtype is BOOL:
        return [build.cast(value, unit)]
    bits = build.reinterpret(value, _unsigned(value.dtype))
    shifts = (build.const(shift, bits.dtype) for shift in range(0, value.dtype.bits, unit.bits))
    return [build.cast(build.apply(Op.SHR, bits, shift), unit) for shift in shifts]
