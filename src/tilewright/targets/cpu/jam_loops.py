"""Moves short loops inside a vector loop, where what their iterations share can stay in registers.

    for k in range(n):                              for k in range(n // 2):
        for t in parallel(64):               →          for t in parallel(64):
            sum[t] <- sum[t] + x[k, t]                      sum[t] <- sum[t] + x[2 * k, t]
                                                            sum[t] <- sum[t] + x[2 * k + 1, t]

    for t in parallel(64):                          for lane in parallel(32):
        y[t] <- w[t // 32, t % 32] * x[t % 32]  →       for r in range(2): y[32 * r + lane] <- w[r, lane] * x[lane]

    for i, f in parallel(64, 2):                    for i in parallel(64):
        y[i, f] <- x[f, i]                   →          y[i, 0] <- x[0, i]; y[i, 1] <- x[1, i]

The first, unroll-and-jam, is legal where the copies of the vector loop may be fused. The others always are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify_block
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, buffers_written, regions_touched
from tilewright.ir.expressions import Apply, Const, Load, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.statements import Alloc, Block, For, Function, If, Let, Parallel, Stmt, Store
from tilewright.ir.traversal import loads, renewed, subexpressions, substitute, walk
from tilewright.targets.cpu.fuse_loops import fused_loop
from tilewright.targets.cpu.layout import element_offset
from tilewright.targets.cpu.patterns import WIDEST_STRIDE
from tilewright.targets.cpu.vectorize import lane_variable

_MOST_COPIES, _MOST_OPERATIONS = 4, 128
_SEPARATE_STREAMS = range(256, 4096)  # In bytes apart.


def jam_loops(function: Function, lanes: int) -> Function:
    dependences = Dependences.of(function)

    def jam(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            yield from (isinstance(stmt, For) and _jammed(stmt, dependences, facts)) or [stmt]

    def share(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Parallel) and (period := _shared_period(stmt, lanes)):
                yield from simplify_block(Block([_by_runs(stmt, period)]), facts)
            elif isinstance(stmt, Parallel) and (field := _field_variable(stmt, lanes)):
                yield from simplify_block(Block([_by_records(stmt, field)]), facts)
            else:
                yield stmt

    return replace(function, body=rewrite_blocks(rewrite_blocks(function.body, Facts(), jam), Facts(), share))


def _has_only_stores(loop: Parallel) -> bool:
    return all(isinstance(stmt, Let | Store | If | Alloc) for stmt in walk(loop.body))


def _jammed(loop: For, dependences: Dependences, facts: Facts) -> list[Stmt] | None:
    """The loop's body is some names, and then a vector loop that accumulates."""
    if not loop.body or not isinstance(inner := loop.body[-1], Parallel) or not _has_only_stores(inner):
        return None
    names, written = loop.body[:-1], set(map(dependences.alias_class, buffers_written(inner.body)))
    if not all(isinstance(x, Let) for x in names) or written & set(map(dependences.alias_class, buffers_read(names))):
        return None
    count = min(_MOST_COPIES, _MOST_OPERATIONS // instruction_count([inner]), facts.interval(loop.extent)[1])
    if count < 2 or not any(buffer.space != "var" for buffer in buffers_written(inner.body) & buffers_read(inner.body)):
        return None
    if any(_turns_within_a_page(load, loop.var) for stmt in walk(inner.body) for load in loads(stmt)):
        return None
    count, rounds, rest = 1 << count.bit_length() - 1, Var(loop.var.name), Var(loop.var.name)
    copies = [renewed(substitute(loop.body, {loop.var: build.add(build.mul(rounds, count), n)})) for n in range(count)]
    merged, *others = (stmt for copy in copies for stmt in copy if isinstance(stmt, Parallel))
    for other in others:
        if other.extents != merged.extents or not (fused := fused_loop(merged, other, dependences, facts)):
            return None
        merged = fused
    body = [stmt for copy in copies for stmt in copy[:-1]]
    trips = build.maximum(loop.extent, 0)
    whole, left = build.floordiv(trips, count), build.floormod(trips, count)
    remainder = substitute(loop.body, {loop.var: build.add(build.mul(whole, count), rest)})
    loops = [
        For(rounds, whole, Block([*body, merged]), location=loop.location),
        For(rest, left, remainder, location=loop.location),
    ]
    return list(simplify_block(Block(loops[: 1 + (left is not build.ZERO)]), facts))


def _turns_within_a_page(load: Load, counter: Var) -> bool:
    """The hardware follows one stream in each page, and the copies would take turns at several."""
    step = Affine.of(element_offset(load.buffer, load.indices)).step(counter) if load.buffer.space == "global" else None
    return abs(step or 0) * load.dtype.bytes in _SEPARATE_STREAMS


def _shared_period(loop: Parallel, lanes: int) -> int | None:
    """The length of the runs of iterations that all load the same elements of some tensor or tile, if any do."""
    var, length = loop.vars[-1], static_value(loop.extents[-1])
    if not length or not _has_only_stores(loop):
        return None
    for load in (load for stmt in loop.body for load in loads(stmt)):
        for part in subexpressions([load]):
            match part:
                case Apply(op=Op.FLOORMOD, args=(Var() as dividend, Const(value=period))) if dividend is var:
                    is_periodic = var not in build.substitute(load, {part: build.ZERO}).variables
                    if is_periodic and lanes <= period < length and period % lanes == 0 == length % period:
                        return int(period)
    return None


def _by_runs(loop: Parallel, period: int) -> Parallel:
    var, run = loop.vars[-1], Var("run")
    body = substitute(loop.body, {var: build.add(build.mul(run, period), var)})
    runs = For(run, build.floordiv(loop.extents[-1], period), body, location=loop.location)
    return replace(loop, extents=(*loop.extents[:-1], build.index(period)), body=Block([runs]))


def _field_variable(loop: Parallel, lanes: int) -> Var | None:
    """The one that counts a short record's fields, where the lanes are to run along the records.

    If another operand has each field in a row of its own, they are made to, whatever `lane_variable` would choose.
    """
    if len(loop.vars) != 2 or not all(isinstance(stmt, Let | Store) for stmt in loop.body):
        return None
    offsets = [Affine.of(element_offset(x.buffer, x.origin)) for stmt in loop.body for x in regions_touched(stmt)]
    for (field, extent), (record, _) in (loop.counters, loop.counters[::-1]):
        fields, steps = static_value(extent) or 0, [(offset.step(field), offset.step(record)) for offset in offsets]
        is_short = 1 < fields < lanes and fields * instruction_count(loop.body) <= _MOST_OPERATIONS
        has_records = fields <= WIDEST_STRIDE and not {(1, fields), (-1, fields)}.isdisjoint(steps)
        has_rows = any(by_field != 0 and by_record == 1 for by_field, by_record in steps)
        if is_short and has_records and (has_rows or lane_variable(loop, lanes) is record):
            return field
    return None


def _by_records(loop: Parallel, field: Var) -> Parallel:
    extents = dict(loop.counters)
    numbers = range(static_value(extents.pop(field)) or 0)
    body = Block(stmt for n in numbers for stmt in renewed(substitute(loop.body, {field: build.index(n)})))
    return replace(loop, vars=tuple(extents), extents=tuple(extents.values()), body=body)
