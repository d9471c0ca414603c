"""Tile operations, written out as loops over their elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from tilewright.errors import CompileError, Location
from tilewright.ir import build
from tilewright.ir.expressions import Apply, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Block, Copy, Fill, For, Parallel, Reduce, Region, Scan, Stmt, Store
from tilewright.ir.traversal import rewrite_statements


def nest(counters: Sequence[tuple[Var, Expr]], body: Iterable[Stmt], location: Location | None) -> Block:
    """Serial loops, last counter fastest."""
    block = Block(body)
    for var, extent in reversed(counters):
        block = Block([For(var, extent, block, location=location)])
    return block


def serialized(block: Iterable[Stmt]) -> Block:
    """With each parallel loop as serial ones."""
    return rewrite_statements(block, lambda x: nest(x.counters, x.body, x.location) if isinstance(x, Parallel) else [x])


def one_trip(body: Iterable[Stmt]) -> For:
    """A serial loop of one iteration, which gives a `break` or a `continue` something to end."""
    return For(Var("once"), build.ONE, Block(body))


def once(body: Iterable[Stmt], location: Location | None) -> Parallel:
    """A parallel loop of one iteration: one of the block's threads runs the body for all."""
    return Parallel((Var("once"),), (build.ONE,), Block(body), location=location)


def loop_over(
    shape: tuple[Expr, ...], body: Callable[[tuple[Var, ...]], Iterable[Stmt]], origin: Stmt, *, serial: bool = False
) -> Stmt:
    position = tuple(Var(f"x{axis}") for axis in range(len(shape)))
    if serial or not shape:
        counters = list(zip(position, shape, strict=True)) or [(Var("once"), build.ONE)]
        return nest(counters, body(position), origin.location)[0]
    return Parallel(position, shape, Block(body(position)), location=origin.location)


def in_pieces(
    length: int, piece: int, body: Callable[[Expr, int], Iterable[Stmt]], origin: Stmt, *, unrolled: bool = False
) -> Iterator[Stmt]:
    """`body(start, size)` for each piece of a range, in order. The last may be shorter."""
    number, rolled = Var("piece"), 0 if unrolled or length < 2 * piece else length // piece
    if rolled:
        yield For(number, build.index(rolled), Block(body(build.mul(number, piece), piece)), location=origin.location)
    for start in range(rolled * piece, length, piece):
        yield from body(build.index(start), min(piece, length - start))


def as_loop(op: Copy | Fill, *, serial: bool = False) -> Stmt:
    def body(position: tuple[Var, ...]) -> list[Stmt]:
        value = op.value if isinstance(op, Fill) else op.source.load(position)
        return [op.target.store(position, value, op.location)]

    return loop_over(op.target.shape, body, op, serial=serial)


def reduced_element(op: Reduce | Scan, position: Sequence[Expr]) -> Expr:
    """An element as a reduction or a scan combines it: converted to the target's type, and held in its working one."""
    dtype = op.target.buffer.dtype
    element = build.cast(build.cast(op.source.load(position), dtype), dtype.working)
    return build.apply(Op.ABS, element) if isinstance(op, Reduce) and op.absolute else element


def combined(op: Op, a: Expr, b: Expr, propagate_nan: bool = False) -> Expr:
    result = build.apply(op, a, b)
    if propagate_nan and op in (Op.MIN, Op.MAX) and a.dtype.is_float:
        for side in (a, b):
            result = build.select(build.apply(Op.NE, side, side), side, result)
    return result


def contracted(expr: Expr) -> Expr:
    """A sum with a product as one fused multiply-add, which rounds once. Fast math allows that."""
    if (
        isinstance(expr, Apply)
        and expr.op in (Op.ADD, Op.SUB)
        and expr.dtype.is_float
        and expr.dtype.working is expr.dtype
    ):
        for position, (term, rest) in enumerate((expr.args, expr.args[::-1])):
            if isinstance(term, Apply) and term.op is Op.MUL:
                (a, b), negated = term.args, partial(build.apply, Op.NEG)
                a, c = (a, rest) if expr.op is Op.ADD else (negated(a), rest) if position else (a, negated(rest))
                return build.apply(Op.FMA, a, b, c)
    return expr


def store_result(op: Reduce | Scan, position: Sequence[Expr], accumulator: Expr) -> Store:
    return op.target.store(position, build.reduction_result(op.op, accumulator, op.target.buffer.dtype), op.location)


def in_safe_order(
    source: Region,
    target: Region,
    source_steps: Mapping[int, int],
    target_steps: Mapping[int, int],
    location: Location | None = None,
) -> Callable[[Sequence[Expr]], list[Expr]]:
    """Maps a serial nest's counters to the position to copy, so that each axis runs against the data's movement."""
    if (source.buffer, source.axes, source_steps) != (target.buffer, target.axes, target_steps):
        raise CompileError(
            f"this copy of run-time length may overwrite the part of {source.buffer.memory.name} that it reads",
            "Copy through a tile, or give both slices the same axes and steps.",
            location,
        )

    def along(axis: int, extent: Expr, count: Expr) -> Expr:
        distance = build.mul(build.sub(target.origin[axis], source.origin[axis]), source_steps.get(axis, 1))
        return build.select(build.less(0, distance), build.sub(build.sub(extent, 1), count), count)

    return lambda counts: list(map(along, source.axes, source.shape, counts))
