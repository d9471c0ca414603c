"""Scans, as thread-level code on shared tiles: a thread for each row, or a warp that doubles its reach by shuffles."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX
from tilewright.ir.elementwise import reduced_element, store_result
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape
from tilewright.targets.gpu.context import Context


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
