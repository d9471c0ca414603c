"""Reductions: each thread combines its own elements, a warp's lanes exchange theirs, and warps meet in shared memory.

    reduce_max(x, out)      →      for i, j in parallel(m, n): accumulate(accumulators[i], x[i, j])
                                   for i in parallel(m): out[i] <- accumulators[i]

The accumulators take the loop's layout without its reduced axes, so every thread that held part of a row gets its
accumulator.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import regions_touched
from tilewright.ir.elementwise import as_loop, combined, in_pieces, reduced_element, store_result
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape
from tilewright.ir.layouts import Digit, Layout
from tilewright.ir.operators import Op
from tilewright.ir.traversal import rewrite_statements, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Accumulate, Sync
from tilewright.targets.gpu.residence import MOST_ELEMENTS, can_unroll

_PART_RESULTS = 4096


def _over(shape: tuple[Expr, ...]) -> tuple[Var, ...]:
    return tuple(Var(f"x{axis}") for axis in range(len(shape)))


def _loop(position: tuple[Var, ...], shape: tuple[Expr, ...], body: s.Stmt, origin: s.Stmt) -> s.Stmt:
    position, shape = (position, shape) if position else ((Var("once"),), (build.ONE,))
    return s.Parallel(position, shape, s.Block([body]), location=origin.location)


def expand_reductions(body: s.Block, context: Context) -> s.Block:
    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        match stmt:
            case s.Reduce():
                yield from _in_parts(stmt, MOST_ELEMENTS * context.threads)
            case s.Parallel():
                yield from _gathered_updates(stmt, context)
            case s.ThreadReduce():
                yield from _over_threads(stmt, context)
            case s.Shuffle() if stmt.width > context.architecture.lanes:
                scratch = yield from _posted(stmt.value, context.thread, build.const(0, stmt.value.dtype), context)
                yield s.Let(stmt.var, Load(scratch, (stmt.source,)), location=stmt.location)
            case _:
                yield stmt

    return rewrite_statements(body, rule)


def _in_parts(reduce: s.Reduce, most: int) -> Iterator[s.Stmt]:
    """A reduction with more than so many results goes a part at a time, since registers hold them."""
    sizes = static_shape(reduce.target.shape) or ()
    if math.prod(sizes) <= most:
        return _reduction(reduce)
    axis = sizes.index(max(sizes))

    def part(start: Expr, length: int) -> Iterator[s.Stmt]:
        source, target = (side.part(axis, start, length) for side in (reduce.source, reduce.target))
        return _in_parts(replace(reduce, source=source, target=target), most)

    return in_pieces(sizes[axis], max(1, _PART_RESULTS * sizes[axis] // math.prod(sizes)), part, reduce)


def _reduction(reduce: s.Reduce) -> Iterator[s.Stmt]:
    dtype, shape = reduce.target.buffer.dtype, reduce.target.shape
    accumulators, position, row = (
        Buffer("accumulators", shape, dtype.working, "fragment"),
        _over(reduce.source.shape),
        _over(shape),
    )
    value = reduced_element(reduce, position)
    accumulator: Expr = Load(accumulators, row)
    if reduce.absolute:
        accumulator = combined(reduce.op, accumulator, build.const(0, dtype.working), reduce.propagate_nan)
    if not reduce.clear:
        accumulator = combined(
            reduce.op, accumulator, build.cast(reduce.target.load(row), dtype.working), reduce.propagate_nan
        )
    start = build.reduction_identity(reduce.op, dtype.working)
    add = Accumulate(reduce.op, accumulators, position[:-1], value, start=start, propagate_nan=reduce.propagate_nan)
    yield s.Alloc(accumulators, location=reduce.location)
    yield _loop(position, reduce.source.shape, add, reduce)
    yield _loop(row, shape, store_result(reduce, row, accumulator), reduce)


def _gathered_updates(loop: s.Parallel, context: Context) -> Iterator[s.Stmt]:
    """Atomic updates of a tile that the loop's own indices address are a reduction too, with one update at its end."""
    extents = dict[Expr, Expr](loop.counters)
    uses = Counter(region.buffer.memory for stmt in walk(loop.body) for region in regions_touched(stmt))
    atomics = Counter((x.buffer, x.op) for x in walk(loop.body) if isinstance(x, s.Atomic) and not x.var)
    before: list[s.Stmt] = []
    after: list[s.Stmt] = []

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if not isinstance(stmt, s.Atomic) or not isinstance(stmt.op, Op) or stmt.var or not stmt.buffer.is_tile:
            yield stmt
            return
        tile, kept = stmt.buffer, tuple(dict.fromkeys(index for index in stmt.indices if index.variables))
        shape = tuple(extents[index] for index in kept if index in extents)
        sizes, is_alone = static_shape(shape), uses[tile.memory] == 2 * atomics[tile, stmt.op]
        is_regular = len(shape) == len(kept) and not any(index.loads for index in stmt.indices)
        fits = sizes is not None and math.prod(sizes) <= MOST_ELEMENTS * context.threads
        axes = [axis for axis, var in enumerate(loop.vars) if var in kept]
        if not (is_alone and is_regular and fits and can_unroll(loop, axes, context)):
            yield stmt
            return
        accumulators, row = Buffer("accumulators", shape, tile.dtype.working, "fragment"), _over(shape)
        place = s.Region(
            tile, tuple(build.substitute(index, dict(zip(kept, row, strict=True))) for index in stmt.indices)
        )
        accumulator = combined(stmt.op, build.cast(place.load(), accumulators.dtype), Load(accumulators, row))
        accumulator = build.reduction_result(stmt.op, accumulator, tile.dtype)
        before.append(s.Alloc(accumulators))
        after.append(_loop(row, shape, place.store((), accumulator, stmt.location), loop))
        value, start = build.cast(stmt.value, accumulators.dtype), build.neutral(stmt.op, accumulators.dtype)
        yield Accumulate(stmt.op, accumulators, kept, value, start=start, location=stmt.location)

    body = rewrite_statements(loop.body, rule) if atomics else loop.body
    yield from (*before, replace(loop, body=body), *after)


def _posted(value: Expr, place: Expr, absent: Expr, context: Context) -> Generator[s.Stmt, None, Buffer]:
    """Statements that put each thread's value at its place in a shared tile; and that tile."""
    scratch = Buffer("scratch", (build.index(context.threads),), value.dtype, "shared")
    yield from (s.Alloc(scratch), as_loop(s.Fill(s.Region.whole(scratch), absent)))
    yield from (s.Store(scratch, (place,), value), Sync())
    return scratch


def _over_threads(stmt: s.ThreadReduce, context: Context) -> Iterator[s.Stmt]:
    """What is left for the hardware is a group of a warp's lanes, whose size and stride are powers of two."""
    lanes, dtype = context.architecture.lanes, stmt.var.dtype.working
    value, width, stride = build.cast(stmt.value, dtype), stmt.width, stmt.stride
    near = math.gcd(width, lanes // stride) if lanes % stride == 0 else 1

    def first_of(count: int) -> Expr:
        return build.sub(
            context.thread, build.mul(build.floormod(build.floordiv(context.thread, stride), count), stride)
        )

    if near > 1:
        partial = Var("partial", dtype)
        yield replace(stmt, var=partial, value=value, width=near)
        value = partial
    if near < width:
        # All the lanes that share a partial result post it, since any one of them may be absent.
        scratch = yield from _posted(value, first_of(near), build.reduction_identity(stmt.op, dtype), context)
        accumulator, step = Load(Buffer("accumulator", (), dtype, "var"), ()), Var("step", INDEX)
        offered = Load(scratch, (build.add(first_of(width), build.mul(step, stride * near)),))
        add = s.Store(accumulator.buffer, (), combined(stmt.op, accumulator, offered))
        yield from (
            s.Alloc(accumulator.buffer),
            s.Store(accumulator.buffer, (), build.reduction_identity(stmt.op, dtype)),
        )
        yield s.For(step, build.index(width // near), s.Block([add]))
        value = accumulator
    yield s.Let(stmt.var, build.cast(value, stmt.var.dtype), location=stmt.location)


def butterfly(op: Op, value: Expr, masks: Sequence[int], thread: Var, nan: bool = False) -> tuple[list[s.Stmt], Expr]:
    """Statements that combine a value over the lanes whose numbers differ in `masks`, and the result."""
    statements: list[s.Stmt] = []
    for mask in masks:
        own, other = Var("own", value.dtype), Var("other", value.dtype)
        statements += [s.Let(own, value), s.Shuffle(other, own, build.apply(Op.XOR, thread, build.index(mask)))]
        value = combined(op, own, other, nan)
    return statements, value


def finish_reductions(body: s.Block, context: Context) -> s.Block:
    """Once loops have their layouts, each accumulation gets its start and its exchanges."""

    def finish(loop: s.Stmt) -> Iterator[s.Stmt]:
        if not isinstance(loop, s.DistributedLoop):
            yield loop
            return
        additions = [stmt for stmt in walk(loop.body) if isinstance(stmt, Accumulate)]
        for add in additions:
            row = _over(add.buffer.shape)
            start = s.Store(add.buffer, row, add.start)
            yield s.DistributedLoop(row, add.buffer.shape, s.Block([start]), add.buffer.known_layout, True)
        yield replace(loop, body=rewrite_statements(loop.body, _in_registers))
        for add in additions:
            yield from _exchanges(add, loop, context)

    return rewrite_statements(body, finish)


def _in_registers(stmt: s.Stmt) -> Iterator[s.Stmt]:
    if isinstance(stmt, Accumulate):
        accumulator = combined(Op(stmt.op), Load(stmt.buffer, stmt.indices), stmt.value, stmt.propagate_nan)
        stmt = s.Store(stmt.buffer, stmt.indices, accumulator, location=stmt.location)
    yield stmt


def _exchanges(add: Accumulate, loop: s.DistributedLoop, context: Context) -> Iterator[s.Stmt]:
    accumulators, op, lanes = add.buffer, Op(add.op), context.architecture.lanes
    layout, row = accumulators.known_layout, _over(accumulators.shape)
    kept = [loop.vars.index(index) if isinstance(index, Var) else None for index in add.indices]
    masks: list[int] = []
    writers: list[Digit] = []
    warps = 1
    for digit, weight in loop.layout.thread_digits(lanes):
        if digit.axis is not None and digit.axis in kept:
            writers.append(Digit(digit.size, kept.index(digit.axis), digit.stride))
        elif digit.axis is None and loop.in_replicas:
            writers.append(digit)
        elif weight < lanes:
            masks += [weight << bit for bit in range(digit.size.bit_length() - 1)]
            writers.append(Digit(digit.size))
        else:
            writers.append(Digit(digit.size, len(row), warps))
            warps *= digit.size
    if masks:
        shuffles, accumulator = butterfly(op, Load(accumulators, row), masks, context.thread, add.propagate_nan)
        padded = tuple(map(build.index, layout.span))  # No lane may skip a shuffle.
        yield s.DistributedLoop(
            row, padded, s.Block([*shuffles, s.Store(accumulators, row, accumulator)]), layout, True
        )
    if warps > 1:
        context.report.note(
            loop, "reduction", f"{warps} warps share each accumulator, and combine theirs in shared memory"
        )
        partials, warp = (
            Buffer("partials", (build.index(warps), *accumulators.shape), accumulators.dtype, "shared"),
            Var("warp"),
        )
        post = s.Block([s.Store(partials, (warp, *row), Load(accumulators, row))])
        by_warp = Layout(len(row) + 1, layout.registers, tuple(writers))
        parts: list[Expr] = [Load(partials, (build.index(number), *row)) for number in range(warps)]
        accumulator = functools.reduce(lambda a, b: combined(op, a, b, add.propagate_nan), parts)
        yield s.Alloc(partials)
        yield s.DistributedLoop((*row, warp), (*accumulators.shape, build.index(warps)), post, by_warp, False)
        yield s.DistributedLoop(
            row, accumulators.shape, s.Block([s.Store(accumulators, row, accumulator)]), layout, True
        )


# Scans, as thread-level code on shared tiles: a thread for each row, or a warp that doubles its reach by shuffles.


def lower_scan(scan: s.Scan, context: Context) -> list[s.Stmt]:
    sizes, lanes, dtype = static_shape(scan.source.shape), context.architecture.lanes, scan.target.buffer.dtype
    assert sizes
    rows, length, identity = math.prod(sizes[:-1]), sizes[-1], build.reduction_identity(scan.op, dtype.working)
    is_across = scan.source.axes[-1] != len(scan.source.origin) - 1 and rows >= lanes
    per_row = 1 if is_across or length <= 4 else lanes
    batch, chunk, lane = Var("batch"), Var("chunk"), build.floormod(context.thread, per_row)
    row = build.add(build.mul(batch, context.threads // per_row), build.floordiv(context.thread, per_row))
    step = build.add(build.mul(chunk, per_row), lane)
    strides = build.row_major_strides(scan.source.shape[:-1])
    position = [build.floormod(build.floordiv(row, stride), size) for stride, size in zip(strides, sizes, strict=False)]
    position.append(build.sub(length - 1, step) if scan.reverse else step)
    carry, total = (Load(Buffer(name, (), dtype.working, "var"), ()) for name in ("carry", "total"))

    def inside(stmt: s.Stmt) -> s.Stmt:
        return s.If(build.less(step, length), s.Block([stmt]))

    def taken(source: Expr, use: Callable[[Var], s.Stmt]) -> list[s.Stmt]:
        other = Var("other", dtype.working)
        return [s.Shuffle(other, total, source, lanes), use(other)]

    def added(reach: int) -> Callable[[Var], s.Stmt]:
        sees = build.at_most(reach, lane)
        return lambda other: s.Store(total.buffer, (), build.select(sees, build.apply(scan.op, other, total), total))

    body = [s.Store(total.buffer, (), identity), inside(s.Store(total.buffer, (), reduced_element(scan, position)))]
    for reach in (1 << bit for bit in range(per_row.bit_length() - 1) if 1 << bit < length):
        body += taken(build.sub(context.thread, build.index(reach)), added(reach))
    body.append(s.Store(total.buffer, (), build.apply(scan.op, carry, total)))
    body.append(inside(store_result(scan, position, total)))
    if per_row == 1:
        body.append(s.Store(carry.buffer, (), total))
    else:
        body += taken(build.const(per_row - 1, INDEX), lambda last: s.Store(carry.buffer, (), last))
    start = [s.Alloc(carry.buffer), s.Alloc(total.buffer), s.Store(carry.buffer, (), identity)]
    one_row = s.Block([*start, s.For(chunk, build.ceildiv(length, per_row), s.Block(body))])
    return [
        s.For(batch, build.ceildiv(rows, context.threads // per_row), s.Block([s.If(build.less(row, rows), one_row)]))
    ]
