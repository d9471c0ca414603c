"""Gives each worker its own copy of a small tensor that a launch only updates atomically.

                                        once for each worker: alloc own[256]; own <- 0
    for i in parallel(n):               for i in parallel(n):
        atomic_add(bins[x[i]], 1)   →       atomic_add(own[x[i]], 1)
                                        at the end of each worker: atomic_add(bins, own), where own != 0

Legal where nothing in the launch can see the tensor's values, since the updates commute. A call makes the copies only
if it has enough work to repay clearing and reading them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.dependences import synchronizes
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, BY_NAME, FLOAT64
from tilewright.ir.effects import regions_touched
from tilewright.ir.elementwise import loop_over
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.traversal import loads, rewrite_statements, walk
from tilewright.targets.cpu.cost import block_nanoseconds

_MOST_BYTES = 1 << 20  # About a second-level cache.
_NS_PER_ELEMENT = 1.0  # Several times what a copy's element costs, so that it is a small part of a worker's time.


def privatize_atomics(function: s.Function, report: Report, lanes: int) -> s.Function:
    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Launch) and stmt.progress == "independent" and not synchronizes(stmt.body):
            for update in _only_updated(stmt):
                on_host, stmt = _privatized(stmt, update, report, lanes)
                yield from on_host
        yield stmt

    return replace(function, body=rewrite_statements(function.body, rule)) if function.disjoint else function


def _only_updated(launch: s.Launch) -> Iterator[s.Atomic]:
    """One update of each such tensor. The others have the same operation, and the same name for it."""
    users: defaultdict[Buffer, dict[s.Stmt, None]] = defaultdict(dict)
    for stmt in walk([launch]):
        if isinstance(stmt, s.Attach):
            return
        for region in regions_touched(stmt):
            users[region.buffer.memory][stmt] = None
    for tensor, statements in users.items():
        updates = [x for x in statements if isinstance(x, s.Atomic) and isinstance(x.op, Op) and not x.var]
        kinds, is_read = (
            {(x.op, x.buffer) for x in updates},
            any(tensor is y.buffer.memory for x in updates for y in loads(x)),
        )
        if tensor.space == "global" and len(updates) == len(statements) and len(kinds) == 1 and not is_read:
            if (dtype := updates[0].buffer.dtype).working is dtype and dtype is not BOOL:
                yield updates[0]


def _privatized(launch: s.Launch, update: s.Atomic, report: Report, lanes: int) -> tuple[list[s.Let], s.Launch]:
    """With what the host works out before it."""
    op, tensor = update.op, update.buffer
    assert isinstance(op, Op)
    if (condition := _repays(launch, tensor, lanes)) is build.FALSE:
        return [], launch
    on_host = [s.Let(repays := Var("is_private", BOOL), condition)]
    shape: list[Expr] = []
    for size in tensor.shape:
        if not isinstance(size, Const):
            on_host.append(s.Let(Var("own_size", limits=(0, _MOST_BYTES)), build.select(repays, size, build.ZERO)))
        shape.append(size if isinstance(size, Const) else on_host[-1].var)
    own, neutral = Buffer(f"{tensor.name}_own", tuple(shape), tensor.dtype, "shared"), build.neutral(op, tensor.dtype)

    def merge(position: tuple[Var, ...]) -> list[s.Stmt]:
        value, word = Load(own, position), BY_NAME[f"uint{tensor.dtype.bits}"]
        is_changed = build.apply(Op.NE, build.reinterpret(value, word), build.reinterpret(neutral, word))
        return [s.If(is_changed, s.Block([s.Atomic(op, tensor, position, value)]))]

    unless = "" if condition is build.TRUE else ", unless that has over 1 MiB or few updates, which then take locks"

    def redirect(stmt: s.Stmt) -> list[s.Stmt]:
        if not (isinstance(stmt, s.Atomic) and stmt.buffer is tensor):
            return [stmt]
        report.note(stmt, "privatised", f"each thread updates its own copy of {tensor.name}{unless}")
        return [s.If(repays, s.Block([replace(stmt, buffer=own)]), s.Block([replace(stmt, location=None)]))]

    unwritten = replace(update, location=None)
    clear = loop_over(own.shape, lambda position: [s.Store(own, position, neutral)], unwritten)
    launch = replace(
        launch,
        setup=s.Block([*launch.setup, s.Alloc(own), s.If(repays, s.Block([clear]))]),
        body=rewrite_statements(launch.body, redirect),
        teardown=s.Block([*(launch.teardown or ()), s.If(repays, s.Block([loop_over(own.shape, merge, unwritten)]))]),
    )
    return on_host, launch


def _repays(launch: s.Launch, tensor: Buffer, lanes: int) -> Expr:
    def times(first: Expr, *counts: Expr) -> Expr:
        return build.balanced(Op.MUL, [first, *(build.cast(count, FLOAT64) for count in counts)], first)

    cost = times(build.const(_NS_PER_ELEMENT, FLOAT64), s.MAX_WORKERS, *tensor.shape)
    size = times(build.const(tensor.dtype.bytes, FLOAT64), *(build.maximum(extent, 1) for extent in tensor.shape))
    is_small = build.apply(Op.LE, size, build.const(_MOST_BYTES, FLOAT64))
    is_cheap = build.apply(Op.LE, cost, times(block_nanoseconds(launch, lanes), *launch.extents))
    return simplify(build.all_of([is_small, is_cheap]), Facts())
