"""Gives each barrier among some of a block's warps one of the hardware's, or else a counter in shared memory.

A role of one warp needs neither. The numbers that a program uses are only names, and get the hardware's first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import Warps, has_roles
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierInit, NamedBarrier, Role, Yield
from tilewright.ir.dtypes import INDEX, INT32, UINT64
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import map_blocks, walk
from tilewright.passes.counter_barriers import CounterBarriers, has_parity, looked_up, possible_numbers
from tilewright.passes.order_roles import WHOLE_BLOCK
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Sync, SyncThreadsCount
from tilewright.targets.gpu.shared_memory import shared_bytes


def lower_role_barriers(body: s.Block, context: Context) -> s.Block:
    if not has_roles(body):
        return body
    body = _with_named_barriers(body, context)
    available = 0 if context.has_only_counters else context.architecture.named_barriers
    numbers, facts = _hardware_numbers(body, available, context.all_loops), context.all_loops

    def is_native(stmt: s.Stmt) -> bool:
        return possible_numbers(stmt, facts)[0] in numbers if isinstance(stmt, NamedBarrier) else available > 0

    counters = _Counters(
        [stmt for stmt in walk(body) if not is_native(stmt)], facts, shared_bytes(body, 8), context.thread
    )

    def visit(stmt: s.Stmt) -> Iterable[s.Stmt]:
        if not is_native(stmt):
            return counters.lowered(map_blocks(stmt, visit_all))
        if isinstance(stmt, NamedBarrier) and stmt.number is not None:
            return [
                replace(stmt, number=looked_up(stmt.number, {n: numbers[n] for n in possible_numbers(stmt, facts)}))
            ]
        return [map_blocks(stmt, visit_all)]

    def visit_all(block: Iterable[s.Stmt]) -> Iterator[s.Stmt]:
        return (new for stmt in block for new in visit(stmt))

    initial = [stmt for stmt in body if isinstance(stmt, MBarrierInit)]
    *declarations, roles = visit_all(stmt for stmt in body if stmt not in initial)
    setup = [*visit_all(initial), *counters.initialization()]
    opening = [s.If(build.equal(context.thread, 0), s.Block(setup)), Sync()] if setup else []
    return s.Block([*declarations, *counters.declarations(), *opening, roles])


def _with_named_barriers(body: s.Block, context: Context) -> s.Block:
    """In a role that is not the whole block, a barrier of the block is one of the role's own."""
    numbers: dict[Warps, int] = {}
    scratch: dict[Warps, Buffer] = {}
    lanes = context.architecture.lanes

    def sync(role: Role) -> s.Stmt:
        if (threads := len(role.warps) * s.WARP) == lanes:
            return s.Barrier("warp")
        return NamedBarrier(build.sub(WHOLE_BLOCK, numbers.setdefault(role.warps, len(numbers) + 1)), threads)

    def counted(stmt: SyncThreadsCount, role: Role) -> list[s.Stmt]:
        """Each warp posts its own count."""
        if (warps := len(role.warps) * s.WARP // lanes) == 1:
            return [sync(role), replace(stmt, among="warp")]
        if role.warps not in scratch:
            offset = shared_bytes(s.Block([*body, *map(s.Alloc, scratch.values())]), 8)
            scratch[role.warps] = Buffer("counts", (build.index(warps),), INT32, "shared", offset=offset)
        assert role.thread
        own, counts = Var("count", INDEX, (0, lanes)), scratch[role.warps]
        post = s.Region(counts, (build.floordiv(role.thread, lanes),)).store((), own, stmt.location)
        total = build.balanced(Op.ADD, [Load(counts, (build.index(n),)) for n in range(warps)], build.ZERO)
        return [
            replace(stmt, var=own, among="warp"),
            post,
            sync(role),
            s.Let(stmt.var, build.cast(total, INDEX)),
            sync(role),
        ]

    def visit(block: s.Block, role: Role | None) -> Iterator[s.Stmt]:
        for stmt in block:
            if role and isinstance(stmt, Sync):
                yield replace(sync(role), location=stmt.location)
            elif role and isinstance(stmt, SyncThreadsCount) and stmt.among == "block":
                yield from counted(stmt, role)
            else:
                is_part = isinstance(stmt, Role) and len(stmt.warps) * s.WARP < context.threads
                yield map_blocks(stmt, partial(visit, role=stmt if is_part and isinstance(stmt, Role) else role))

    lowered = list(visit(body, None))
    return s.Block([*map(s.Alloc, scratch.values()), *lowered])


def _hardware_numbers(body: s.Block, available: int, facts: Facts) -> dict[int, int]:
    """Number 0 is the block's. A program's own numbers all get one or none does, as it may choose among them."""
    used = {n for stmt in walk(body) if isinstance(stmt, NamedBarrier) for n in possible_numbers(stmt, facts)}
    named, of_roles = sorted(n for n in used if n >= 0), sorted((n for n in used if n < 0), reverse=True)
    return dict(zip([*(named if len(named) < available else ()), *of_roles], range(1, available), strict=False))


class _Counters(CounterBarriers):
    def __init__(self, barriers: Iterable[s.Stmt], facts: Facts, offset: int, thread: Var) -> None:
        super().__init__(barriers, facts, offset)
        self.thread = thread

    def read(self, counter: s.Region, var: Var) -> s.Stmt:
        return s.Atomic("load", counter.buffer, counter.origin, build.const(0, UINT64), var, "acquire")

    def arrive(self, counter: s.Region) -> list[s.Stmt]:
        return [s.Atomic(Op.ADD, counter.buffer, counter.origin, build.const(1, UINT64), None, "release")]

    def spin(self, poll: list[s.Stmt]) -> s.Block:
        """With the test last, LLVM does not copy it out of the loop."""
        return s.Block([Yield(is_blocked=True), *poll])

    def wait(self, counter: s.Region, count: Expr, parity: Expr) -> list[s.Stmt]:
        return [self.until(counter, lambda now: build.negate(has_parity(now, count, parity)))]

    def meet(self, barrier: NamedBarrier, counter: s.Region) -> list[s.Stmt]:
        """The first lane of each warp acts for the rest."""
        before = Var("arrivals", UINT64)
        first: list[s.Stmt] = [
            s.Atomic(Op.ADD, counter.buffer, counter.origin, build.const(s.WARP, UINT64), before, "acq_rel")
        ]
        first += [self.until_next_phase(counter, before, build.index(barrier.count))] if barrier.blocks else []
        is_first = build.equal(build.floormod(self.thread, s.WARP), 0)
        return [s.Barrier("warp"), s.If(is_first, s.Block(first), location=barrier.location), s.Barrier("warp")]
