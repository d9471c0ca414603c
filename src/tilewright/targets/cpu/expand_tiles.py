"""Writes tile operations as parallel loops, except where a special routine does better.

A reduction along contiguous memory becomes a loop of atomic updates, which can then fuse with the loop that computes
its elements. What remains afterwards: GEMMs, copies that interleave rows, and transposing copies that are in range
and a whole number of vectors on both axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.dtypes import DType
from tilewright.ir.elementwise import as_loop, combined, loop_over, reduced_element, store_result
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape
from tilewright.ir.operators import Op
from tilewright.ir.statements import (
    Alloc,
    Atomic,
    Block,
    Copy,
    Fill,
    For,
    Function,
    If,
    Reduce,
    Region,
    Scan,
    Stmt,
    Store,
)
from tilewright.targets.cpu.copies import MAX_STAGED, staging_tile, transposes
from tilewright.targets.cpu.layout import contiguous_axis, interleaved_rows
from tilewright.targets.cpu.reduce import ReductionStep, is_float_extreme, winning_zero

_Step = Callable[[tuple[Expr, ...]], list[Stmt]]


def expand_tiles(function: Function, lanes: int) -> Function:
    def expand(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            match stmt:
                case Copy() if transposes(stmt) and _needs_staging(stmt, lanes):
                    yield from expand(_staged(stmt), facts)
                case Copy() if transposes(stmt):
                    yield from _transposition(stmt, lanes, facts)
                case Copy() if interleaved_rows(stmt.target.buffer) > 1:
                    yield If(stmt.source.in_range(), Block([stmt]), Block([stmt]), location=stmt.location)
                case Copy() | Fill():
                    yield as_loop(stmt)
                case Reduce() if contiguous_axis(stmt.source) != len(stmt.target.shape):
                    yield _reduction_across_rows(stmt)
                case Reduce():
                    yield from _reduction_along_rows(stmt)
                case Scan():
                    yield _scan(stmt)
                case _:
                    yield stmt

    return replace(function, body=rewrite_blocks(function.body, Facts(), expand))


def _needs_staging(copy: Copy, lanes: int) -> bool:
    """A square of vectors is a short piece of many rows. A tensor takes long runs far better, and they can stream."""
    shape = static_shape(copy.target.shape)
    if copy.target.buffer.space != "global" or shape is None or math.prod(shape) > MAX_STAGED:
        return False
    sides = contiguous_axis(copy.source), contiguous_axis(copy.target)
    return all(extent >= lanes for axis, extent in enumerate(shape) if axis in sides)  # Or there is no square.


def _staged(copy: Copy) -> Block:
    along = contiguous_axis(copy.target)
    assert along is not None
    tile = staging_tile(copy.target, along)
    return Block([Alloc(tile.buffer), replace(copy, target=tile), replace(copy, source=tile)])


def _transposition(copy: Copy, lanes: int, facts: Facts) -> Iterator[Stmt]:
    """Squares of vectors cover most of what lies in both buffers, and loops do the rest.

    If the source reaches outside its buffer, all of the target first gets the safe value.
    """
    source, target = copy.source, copy.target
    core, margins = _clipped(copy, facts), []
    for side, step in ((source, lanes * interleaved_rows(target.buffer)), (target, lanes)):
        axis = contiguous_axis(side)
        assert axis is not None
        extent = core.source.shape[axis]
        whole = simplify(build.mul(build.floordiv(build.maximum(extent, 0), step), step), facts)
        margins.append(as_loop(_part(core, axis, whole, simplify(build.sub(extent, whole), facts))))
        core = _part(core, axis, build.ZERO, whole)
    fill = as_loop(Fill(target, build.cast(build.safe_value(source.buffer), target.buffer.dtype)))
    body = Block([If(simplify(source.in_range(), facts), Block(), Block([fill])), core, *margins])
    starts_inside = build.all_of(Region(side.buffer, side.origin).in_range() for side in (source, target))
    yield If(simplify(starts_inside, facts), body, Block([as_loop(copy)]), location=copy.location)


def _clipped(copy: Copy, facts: Facts) -> Copy:
    """The part that does not reach past the end of either buffer."""
    shape = copy.source.shape
    for side in (copy.source, copy.target):
        rooms = (build.sub(side.buffer.shape[axis], side.origin[axis]) for axis in side.axes)
        shape = tuple(simplify(build.minimum(*sizes), facts) for sizes in zip(shape, rooms, strict=True))
    return replace(copy, source=replace(copy.source, shape=shape), target=replace(copy.target, shape=shape))


def _part(copy: Copy, axis: int, start: Expr, extent: Expr) -> Copy:
    def cut(region: Region) -> Region:
        origin = region.indices([start if n == axis else build.ZERO for n in range(len(region.shape))])
        return replace(region, origin=origin, shape=(*region.shape[:axis], extent, *region.shape[axis + 1 :]))

    return replace(copy, source=cut(copy.source), target=cut(copy.target))


def _running_step(reduce: Reduce, accumulator: Expr, value: Expr) -> Expr:
    """One step of a reduction, which keeps the first of two zeros. Only a propagated NaN makes `accumulator` one."""
    if reduce.op not in (Op.MIN, Op.MAX):
        return build.apply(reduce.op, accumulator, value)
    wins = build.apply(Op.LT, *((accumulator, value) if reduce.op is Op.MAX else (value, accumulator)))
    if reduce.propagate_nan:
        wins = build.apply(Op.OR, wins, _is_nan(value))
    return build.select(wins, value, accumulator)


def _starting_value(reduce: Reduce) -> Expr:
    return build.reduction_identity(Op.ADD if reduce.absolute else reduce.op, reduce.target.buffer.dtype.working)


def _store_result(reduce: Reduce, position: tuple[Expr, ...], accumulator: Expr) -> Store:
    if not reduce.clear:
        old = build.cast(reduce.target.load(position), accumulator.dtype)
        accumulator = combined(reduce.op, accumulator, old, reduce.propagate_nan)
    return store_result(reduce, position, accumulator)


def _variable(name: str, dtype: DType) -> Load:
    return Load(Buffer(name, (), dtype, "var"), ())


def _along_rows(op: Reduce | Scan, starts: dict[Load, Expr], each: _Step, after: _Step) -> Stmt:
    """For every row at once, run along it with some variables."""
    step = Var("r")

    def body(row: tuple[Var, ...]) -> Iterator[Stmt]:
        for variable, start in starts.items():
            yield from (Alloc(variable.buffer), Store(variable.buffer, (), start))
        yield For(step, op.source.shape[-1], Block(each((*row, step))))
        yield from after(row)

    return loop_over(op.source.shape[:-1], body, op)


def _reduction_across_rows(reduce: Reduce) -> Stmt:
    start = _starting_value(reduce)
    accumulator = _variable("accumulator", start.dtype)
    starts: dict[Load, Expr] = {accumulator: start}
    steps: dict[Load, Callable[[Expr], Expr]] = {accumulator: partial(_running_step, reduce, accumulator)}
    result: Expr = accumulator
    if is_float_extreme(reduce.op, accumulator.dtype) and not reduce.absolute:
        zero, word = winning_zero(reduce.op, accumulator.dtype)
        least = _variable("least_bits", word)
        starts[least] = build.const(word.limits[1], word)
        steps[least] = lambda element: build.apply(Op.MIN, least, build.reinterpret(element, word))
        tests = build.apply(Op.EQ, accumulator, zero), build.apply(Op.EQ, least, build.reinterpret(zero, word))
        result = build.select(build.all_of(tests), zero, accumulator)

    def each(position: tuple[Expr, ...]) -> list[Stmt]:
        return [Store(variable.buffer, (), step(reduced_element(reduce, position))) for variable, step in steps.items()]

    return _along_rows(reduce, starts, each, lambda row: [_store_result(reduce, row, result)])


def _reduction_along_rows(reduce: Reduce) -> Iterator[Stmt]:
    start, shape, place = _starting_value(reduce), reduce.target.shape, reduce.location
    accumulators, nans = (
        Region.whole(Buffer(name, shape, start.dtype, "fragment")) for name in ("accumulators", "nans")
    )
    keeps_nan = reduce.propagate_nan and start.dtype.is_float
    zero = build.const(0, start.dtype)

    def update(position: tuple[Var, ...]) -> Iterator[Stmt]:
        element, row = reduced_element(reduce, position), position[:-1]
        yield ReductionStep(reduce.op, accumulators.buffer, row, element, location=place)
        if keeps_nan:
            yield Atomic(Op.ADD, nans.buffer, row, build.select(_is_nan(element), element, zero), location=place)

    def finish(row: tuple[Var, ...]) -> list[Stmt]:
        accumulator, nan = accumulators.load(row), nans.load(row)
        return [_store_result(reduce, row, build.select(_is_nan(nan), nan, accumulator) if keeps_nan else accumulator)]

    for tile, first in ((accumulators, start), (nans, zero))[: 1 + keeps_nan]:
        yield from (Alloc(tile.buffer), as_loop(Fill(tile, first)))
    yield from (loop_over(reduce.source.shape, update, reduce), loop_over(shape, finish, Stmt()))


def _is_nan(value: Expr) -> Expr:
    return build.apply(Op.NE, value, value)


def _scan(scan: Scan) -> Stmt:
    target, accumulator = scan.target, _variable("accumulator", scan.target.buffer.dtype.working)

    def each(position: tuple[Expr, ...]) -> list[Stmt]:
        if scan.reverse:
            position = (*position[:-1], build.sub(build.sub(target.shape[-1], 1), position[-1]))
        return [
            Store(accumulator.buffer, (), build.apply(scan.op, accumulator, reduced_element(scan, position))),
            store_result(scan, position, accumulator),
        ]

    return _along_rows(scan, {accumulator: build.reduction_identity(scan.op, accumulator.dtype)}, each, lambda _: [])
