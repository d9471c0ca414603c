"""Keeps a GPU's threads together wherever they must meet.

A branch or loop that holds a barrier, an exchange or a tile operation is run by every thread, under the predicates of
`passes/predication.py`. Waiting threads still take their share of tile operations, and so do the threads that only fill
up the last warp. All other control flow is left to the hardware.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.roles import is_among
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierArrive
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.effects import buffers_read, buffers_written, has_exit, jumps
from tilewright.ir.expressions import Apply, Buffer, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import allocated, map_blocks, walk
from tilewright.passes.predication import ENDED, RUNNING, Among, Mode, Predicator
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.expand import fault_unless
from tilewright.targets.gpu.nodes import BlockWide, HiddenRoles, Sync, SyncThreadsCount, only_if


def meeting(block: Iterable[s.Stmt]) -> Among | None:
    """The most threads that some statement needs."""
    found: Among | None = None
    for stmt in walk(block):
        is_threads_own = isinstance(stmt, s.Async) and not stmt.commits
        if isinstance(stmt, s.Parallel | s.TileOp | s.Group | s.Wait | BlockWide) and not is_threads_own:
            return "block"
        if isinstance(stmt, s.Barrier | SyncThreadsCount) and stmt.among == "block":
            return "block"
        if isinstance(stmt, s.Barrier | SyncThreadsCount | s.Shuffle | s.ThreadReduce | HiddenRoles):
            found = "warp"
    return found


def lone_thread(branch: s.If, uniformity: Uniformity, context: Context) -> Expr | None:
    """The number of the one thread that can enter a branch, and go through it alone."""
    match branch.condition:
        case Apply(op=Op.EQ, args=(context.thread, number) | (number, context.thread)) if not number.loads:
            is_alone = not (meeting(branch.then) or any(jumps(branch.then)) or has_exit(branch.then))
            return number if is_alone and uniformity.varying.isdisjoint(number.variables) else None
    return None


def count_once(body: s.Block, context: Context) -> s.Block:
    """One thread makes a store or a print that is the same for all. Where none is sure to come, all read first."""
    uniformity = context.uniformity

    def visit(block: s.Block, has_first: bool) -> Iterator[s.Stmt]:
        for stmt in block:
            is_store = isinstance(stmt, s.Store) and stmt.buffer.space in ("global", "shared")
            if isinstance(stmt, s.Parallel) or (
                isinstance(stmt, s.If) and not stmt.otherwise and lone_thread(stmt, uniformity, context)
            ):
                yield stmt
            elif not (is_store or isinstance(stmt, s.Print)) or uniformity.varies(stmt):
                stays = has_first and stmt not in uniformity.divergent
                yield map_blocks(stmt, lambda inner, stays=stays: visit(inner, stays))  # type: ignore[misc]
            elif has_first:
                yield s.If(build.equal(context.thread, 0), s.Block([stmt]), location=stmt.location)
            elif isinstance(stmt, s.Store) and any(
                context.dependences.may_alias(b, stmt.buffer) for b in buffers_read([stmt])
            ):
                names = [Var("early", part.dtype) for part in (stmt.value, *stmt.indices)]
                yield from map(s.Let, names, (stmt.value, *stmt.indices))
                yield replace(stmt, value=names[0], indices=tuple(names[1:]))
            else:
                yield stmt

    return s.Block(visit(body, not has_exit(uniformity.divergent)))


def await_shares(body: s.Block, context: Context) -> s.Block:
    """All threads take a share of a tile's copy, so all wait for it where only some arrive after it."""
    looped = set(walk(stmt for stmt in walk(body) if isinstance(stmt, s.Parallel)))
    copies = [x for x in walk(body) if isinstance(x, s.Async) and x.queue == "copies" and (x.commits or x in looped)]
    tiles = dict.fromkeys(box.buffer for stmt in walk(copies) for box in stmt.writes if box.buffer.space == "shared")
    if not tiles:
        return body
    late = {x for x in walk(context.uniformity.divergent) if isinstance(x, MBarrierArrive) and x.after_copies}

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if stmt in late:
                yield from (s.Async(s.Block()), s.Wait(0, targets=tuple(map(s.Region.whole, tiles))))
            yield map_blocks(stmt, visit)

    return s.Block(visit(body)) if late else body


def converge(body: s.Block, context: Context) -> s.Block:
    convergence, spare = _Convergence(body, context), context.launch.spare_threads
    is_spare = is_among(context.thread, spare)
    start = [s.Alloc(convergence.waiting.buffer), convergence.set_code(RUNNING), convergence.set_code(ENDED, is_spare)]
    return s.Block([*start, *convergence.block(body, Mode(context.facts, convergence.masks_exits or bool(spare)))])


class _Convergence(Predicator):
    def __init__(self, body: s.Block, context: Context) -> None:
        self.meets, uniformity = meeting(body) is not None, context.uniformity
        self.has_role = context.role is not None
        waiting = Load(Buffer("waiting", (), INT32, "var"), ())
        super().__init__(uniformity, context.threads, waiting, self.meets and has_exit(uniformity.divergent))

    def in_each_thread(self, statements: list[s.Stmt], *, if_running: bool) -> list[s.Stmt]:
        return [s.If(self.has_code(), s.Block(statements))] if if_running and statements else statements

    def count(self, code: int, among: Among) -> tuple[list[s.Stmt], Var]:
        present = Var("present", INDEX, (0, self.threads))
        return [SyncThreadsCount(present, self.has_code(code), among)], present

    def check(self, assertion: s.Assert) -> s.Stmt:
        return fault_unless(assertion) if self.has_role else fault_unless(assertion, s.Exit())

    def meeting_in(self, loop: s.For | s.While) -> Among:
        return meeting([loop]) or "warp"

    def is_free(self, block: Sequence[s.Stmt], mode: Mode) -> bool:
        """Whether each thread can go through these statements by itself, and a waiting one skip them."""
        if meeting(block) or (self.meets and has_exit(block)) or (mode.is_masked and any(jumps(block))):
            return False
        if not mode.is_masked:
            return True
        held = {b for b in buffers_written(block) if b.is_private or b.space == "fragment"} - set(allocated(block))
        return held <= self.uniformity.varying

    def block(self, block: s.Block, mode: Mode) -> Iterator[s.Stmt]:
        if self.is_free(block, mode):
            yield from self.in_each_thread(list(block), if_running=mode.is_masked)
            return
        for stmt in block:
            if isinstance(stmt, s.Declaration | s.Wait | BlockWide | SyncThreadsCount):
                yield stmt
            elif not self.is_free([stmt], mode):
                yield from self.together(stmt, mode)
            elif not mode.is_masked or (isinstance(stmt, s.Let) and stmt.var not in self.uniformity.varying):
                yield stmt
            else:
                yield from only_if(self.has_code(), stmt)

    def collective(self, stmt: s.Stmt, mode: Mode) -> Iterator[s.Stmt]:
        match stmt:
            case s.Barrier(among="block"):
                yield Sync(location=stmt.location)
            case HiddenRoles() if mode.is_masked:  # A role's spare lanes go in with the rest of their warp.
                counting, running = self.count(RUNNING, "warp")
                yield from (*counting, s.If(build.less(0, running), s.Block([stmt])))
            case s.Shuffle() | s.ThreadReduce() if mode.is_masked:
                op, dtype = stmt.op if isinstance(stmt, s.ThreadReduce) else Op.ADD, stmt.var.dtype
                offered = Load(Buffer("offered", (), dtype, "var"), ())
                yield from (s.Alloc(offered.buffer), s.Store(offered.buffer, (), build.reduction_identity(op, dtype)))
                yield from self.in_each_thread([s.Store(offered.buffer, (), stmt.value)], if_running=True)
                yield replace(stmt, value=offered)
            case s.Parallel() | s.TileOp() if mode.is_divergent or self.masks_exits:
                yield from self.if_any_running(stmt)
            case _:
                yield stmt
