"""Lets the GEMMs that an author has started run on, and waits for one before anything else uses its registers.

    async: gemm(a, b, acc)              wgmma(a, b, acc, is_async)
    acc[i, j] <- acc[i, j] * 2    →     wgmma_wait(0, acc)
                                        acc[i, j] <- acc[i, j] * 2

Each GEMM that may be unfinished has an age: the fewest groups that have been closed after its own. A wait that leaves
so many unfinished is the weakest that covers it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright.analysis.roles import walk_with_roles
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written, regions_read
from tilewright.ir.traversal import allocated, rewrite_statements, walk
from tilewright.passes.portable import on_the_spot
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import TiledGemm
from tilewright.targets.gpu.roles import Entry, in_each_role
from tilewright.targets.nvidia.wgmma import WarpgroupGemm, WgmmaCommit, WgmmaWait

Ages = dict[WarpgroupGemm, int]


def await_gemms(body: s.Block, context: Context) -> s.Block:
    listed = list(walk_with_roles(body, ()))
    if not any(_is_gemms(stmt) for stmt, _ in listed):
        return body
    waiting = {warps for stmt, warps in listed if isinstance(stmt, s.Wait) and _is_gemms(stmt)}

    def rewrite(view: s.Block, context: Context) -> s.Block:
        own = context.role.warps if context.role else ()
        # A wait in another role, which some of these threads run too, would not know these registers.
        is_awaited_elsewhere = any(warps != own and set(warps) & set(own) for warps in waiting)
        if is_awaited_elsewhere or not any(_started_gemm(stmt) for stmt in walk(view)):
            return on_the_spot(view, lambda stmt: not _is_gemms(stmt))
        return _Awaiting().role(view)

    return in_each_role(rewrite)(body, context)


def pin_accumulators(body: s.Block, context: Context) -> s.Block:
    """A wait before a loop that may be split, so that its accumulators have their registers by then.

    Otherwise ptxas may copy zeros into them between the parts, and then serialises every wgmma of the kernel.
    """

    def rule(loop: s.Stmt) -> list[s.Stmt]:
        if not isinstance(loop, s.For) or loop.num_stages is None:
            return [loop]
        gemms = (x for x in walk(loop.body) if isinstance(x, WarpgroupGemm) and x.clear is not build.TRUE)
        carried = tuple(dict.fromkeys(gemm.c.buffer for gemm in gemms if gemm.c.buffer not in allocated(loop.body)))
        written = buffers_written(stmt for stmt in walk(loop.body) if isinstance(stmt, s.DistributedLoop))
        may_mask = any(tile.space == "fragment" for tile in written)
        return [WgmmaWait(0, carried), loop] if carried and may_mask else [loop]

    return rewrite_statements(body, rule)


def _is_gemms(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Async | s.Wait) and stmt.queue == "gemms"


def _started_gemm(group: s.Stmt) -> WarpgroupGemm | None:
    """One that cannot use wgmma, or whose result must then be copied, is done on the spot."""
    last = group.body[-1] if isinstance(group, s.Async) and _is_gemms(group) and group.body else None
    return last if isinstance(last, WarpgroupGemm) else None


def _merged(*paths: Ages) -> Ages:
    return {gemm: min(path[gemm] for path in paths if gemm in path) for path in paths for gemm in path}


class _Awaiting:
    def __init__(self) -> None:
        self.at_jumps: Ages = {}

    def role(self, view: s.Block) -> s.Block:
        if not any(isinstance(stmt, Entry) for stmt in view):
            return self.block(view, {})[0]
        return self.repeated(view, {})[0]

    def repeated(self, block: s.Block, ages: Ages) -> tuple[s.Block, Ages]:
        """A block that runs any number of times, and the ages at its start."""
        outer = self.at_jumps
        while True:
            self.at_jumps = {}
            rewritten, after = self.block(block, ages)
            if ages == (ages := _merged(ages, after, self.at_jumps)):
                self.at_jumps = outer
                return rewritten, ages

    def block(self, block: Iterable[s.Stmt], ages: Ages) -> tuple[s.Block, Ages]:
        result: list[s.Stmt] = []
        for stmt in block:
            waits, ages = _needed_wait(stmt, ages)
            rewritten, ages = self.statement(stmt, ages)
            result += [*waits, *rewritten]
        return s.Block(result), ages

    def statement(self, stmt: s.Stmt, ages: Ages) -> tuple[Sequence[s.Stmt], Ages]:
        match stmt:
            case s.Wait(queue="gemms"):
                wait, ages = _wait(stmt.pending, ages, stmt)
                return [replace(wait, operands=stmt.sources)], ages
            case s.Async(queue="gemms") if gemm := _started_gemm(stmt):
                before, ages = self.block(stmt.body[:-1], ages)
                waits, ages = _needed_wait(gemm, ages)
                return [*before, *waits, replace(gemm, is_async=True)], {**_aged(ages), gemm: 0}
            case s.Async(queue="gemms"):
                done, ages = self.block(stmt.body, ages)
                return [*done, WgmmaCommit()], _aged(ages)
            case TiledGemm() if ages:  # A plain GEMM ends by waiting for all.
                return [stmt, _wait(0, ages, stmt)[0]], {}
            case s.Break() | s.Continue():
                self.at_jumps = _merged(self.at_jumps, ages)
            case s.For() | s.While():
                body, ages = self.repeated(stmt.body, ages)
                return [replace(stmt, body=body)], ages
            case s.If():
                (then, first), (otherwise, second) = self.block(stmt.then, ages), self.block(stmt.otherwise, ages)
                return [replace(stmt, then=then, otherwise=otherwise)], _merged(first, second)
            case Entry():
                body, after = self.block(stmt.body, ages)
                return [replace(stmt, body=body)], _merged(ages, after, self.at_jumps)
        return [stmt], ages


def _aged(ages: Ages) -> Ages:
    return {gemm: age + 1 for gemm, age in ages.items()}


def _wait(pending: int, ages: Ages, cause: s.Stmt) -> tuple[WgmmaWait, Ages]:
    left = {gemm: age for gemm, age in ages.items() if age < pending}
    done = dict.fromkeys(gemm.c.buffer for gemm in ages if all(gemm.c.buffer is not other.c.buffer for other in left))
    return WgmmaWait(pending, tuple(done), location=cause.location), left


def _needed_wait(stmt: s.Stmt, ages: Ages) -> tuple[list[WgmmaWait], Ages]:
    if not (needed := [age for gemm, age in ages.items() if _must_wait(stmt, gemm)]):
        return [], ages
    wait, left = _wait(min(needed), ages, stmt)
    return [wait], left


def _must_wait(stmt: s.Stmt, gemm: WarpgroupGemm) -> bool:
    """Whether a statement itself uses a register that an unfinished GEMM does."""
    if isinstance(stmt, s.If | s.For | s.While | Entry) or _is_gemms(stmt):
        return any(region.buffer.memory is gemm.c.buffer for region in regions_read(stmt))
    if isinstance(stmt, WarpgroupGemm) and stmt.c.buffer is gemm.c.buffer and stmt.tiling == gemm.tiling:
        return stmt is gemm and not gemm.reads_a_in_place  # It would load the same registers again.
    written = buffers_written([stmt])
    return gemm.c.buffer in written | buffers_read([stmt]) or (
        gemm.a.buffer.space == "fragment" and gemm.a.buffer.memory in written
    )
