"""Writes tile operations as parallel loops, except where a special routine does better.

What remains afterwards: products, reductions along contiguous memory, and transposing copies that are in range and a
whole number of vectors on both axes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.facts import Facts
from tilewright.ir.operators import Op
from tilewright.ir.simplify import simplify
from tilewright.ir.statements import Alloc, Block, Copy, Fill, For, Function, If, Parallel, Reduce, Region, Stmt, Store
from tilewright.ir.traversal import rewrite_blocks
from tilewright.targets.cpu.layout import contiguous_axis


def expand_tiles(function: Function, lanes: int) -> Function:
    def expand(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            match stmt:
                case Copy() if _transposes(stmt):
                    yield from _transposition(stmt, lanes, facts)
                case Copy() | Fill():
                    yield _elementwise(stmt)
                case Reduce() if contiguous_axis(stmt.source) != len(stmt.target.shape):
                    yield _reduction_across_rows(stmt)
                case _:
                    yield stmt

    return replace(function, body=rewrite_blocks(function.body, Facts(), expand))


def _position(region: Region) -> tuple[Var, ...]:
    return tuple(Var(f"x{axis}") for axis in range(len(region.shape)))


def _loop(position: tuple[Var, ...], body: list[Stmt], origin: Copy | Fill | Reduce) -> Stmt:
    if not position:
        return For(Var("once"), build.ONE, Block(body), location=origin.location)
    return Parallel(position, origin.target.shape, Block(body), location=origin.location)


def _elementwise(op: Copy | Fill) -> Stmt:
    target, position = op.target, _position(op.target)
    value = op.value if isinstance(op, Fill) else Load(op.source.buffer, op.source.indices(position))
    store = Store(target.buffer, target.indices(position), build.cast(value, target.buffer.dtype), location=op.location)
    return _loop(position, [store], op)


def _transposes(copy: Copy) -> bool:
    axes = {contiguous_axis(copy.source), contiguous_axis(copy.target)}
    return len(axes) == 2 and None not in axes


def _transposition(copy: Copy, lanes: int, facts: Facts) -> Iterator[Stmt]:
    in_range = simplify(build.all_of([copy.source.in_range(), copy.target.in_range()]), facts)
    core, margins = copy, []
    for axis in (contiguous_axis(copy.source), contiguous_axis(copy.target)):
        assert axis is not None
        extent = core.source.shape[axis]
        whole = simplify(build.mul(build.floordiv(build.maximum(extent, 0), lanes), lanes), facts)
        margins.append(_elementwise(_part(core, axis, whole, simplify(build.sub(extent, whole), facts))))
        core = _part(core, axis, build.ZERO, whole)
    yield If(in_range, Block([core, *margins]), Block([_elementwise(copy)]), location=copy.location)


def _part(copy: Copy, axis: int, start: Expr, extent: Expr) -> Copy:
    def cut(region: Region) -> Region:
        origin = region.indices([start if n == axis else build.ZERO for n in range(len(region.shape))])
        return replace(region, origin=origin, shape=(*region.shape[:axis], extent, *region.shape[axis + 1 :]))

    return replace(copy, source=cut(copy.source), target=cut(copy.target))


def combined(reduce: Reduce, total: Expr, value: Expr) -> Expr:
    """One step of a reduction. `total` is NaN only if a NaN has propagated into it."""
    if reduce.op is Op.ADD:
        return build.apply(Op.ADD, total, value)
    wins = build.apply(Op.LT, *((total, value) if reduce.op is Op.MAX else (value, total)))
    if reduce.propagate_nan:
        wins = build.apply(Op.OR, wins, build.apply(Op.NE, value, value))
    return build.select(wins, value, total)


def reduced_element(reduce: Reduce, position: tuple[Expr, ...]) -> Expr:
    dtype = reduce.target.buffer.dtype
    return build.cast(build.cast(Load(reduce.source.buffer, reduce.source.indices(position)), dtype), dtype.working)


def store_total(reduce: Reduce, position: tuple[Expr, ...], total: Expr) -> Store:
    buffer, indices = reduce.target.buffer, reduce.target.indices(position)
    if not reduce.clear:
        total = combined(reduce, total, build.cast(Load(buffer, indices), total.dtype))
    return Store(buffer, indices, build.cast(total, buffer.dtype), location=reduce.location)


def _reduction_across_rows(reduce: Reduce) -> Stmt:
    position, step = _position(reduce.target), Var("r")
    total = Load(Buffer("total", (), reduce.target.buffer.dtype.working, "var"), ())
    update = Store(total.buffer, (), combined(reduce, total, reduced_element(reduce, (*position, step))))
    body = [
        Alloc(total.buffer),
        Store(total.buffer, (), build.reduction_identity(reduce.op, total.dtype)),
        For(step, reduce.source.shape[-1], Block([update])),
        store_total(reduce, position, total),
    ]
    return _loop(position, body, reduce)
