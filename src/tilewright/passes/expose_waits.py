"""Keeps compilers and hardware from spoiling a wait between blocks.

                                   barrier(warp)
    while flag[b] == 0:      →     while true:
        …                              for _ in parallel(1): polled[0] <- atomic_load(flag[b], acquire)
                                       if polled[0] != 0: break
                                       …

A plain load could be hoisted out of its loop, or be served by a stale cache for ever. One thread makes a load that is
the same for all, so that they cannot disagree. The barrier lets every lane finish what came before, which may be just
what the other block is waiting for: a CPU runs lanes one after another, and a wavefront runs one branch at a time.

An update of a polled tensor also releases and acquires, though by default it is relaxed: blocks signal through it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.uniformity import Uniformity, depends_on, uses_threads
from tilewright.analysis.waits import waits_between_blocks
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.elementwise import once
from tilewright.ir.expressions import Apply, Buffer, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.traversal import map_blocks, map_parts, walk

_REMARKS = {
    "ordered": "a loop may wait for another block, so blocks start in order, as many at once as fit",
    "coresident": "all blocks are resident at once, for the sake of T.sync_grid",
}


def expose_waits(launch: s.Launch, report: Report) -> s.Launch:
    if not launch.has_waits:
        return launch
    report.note(launch, "waits", _REMARKS[launch.progress])
    return replace(launch, body=_Exposure(launch).body)


class _Exposure:
    def __init__(self, launch: s.Launch) -> None:
        self._thread, self._varying = launch.thread, Uniformity.of(launch).varying
        self._waits = waits_between_blocks(launch)
        self._polled: defaultdict[s.Stmt, set[Buffer]] = defaultdict(set)
        for wait in self._waits.values():
            for stmt, region in wait.polls:
                self._polled[stmt].add(region.buffer)
        self._signals = {buffer for wait in self._waits.values() for buffer in wait.buffers}
        self._tiles: list[Buffer] = []
        body = list(self._block(launch.body, has_lanes=uses_threads(launch), in_parallel=False))
        self.body = s.Block([*map(s.Alloc, self._tiles), *body])

    def _block(self, block: s.Block, *, has_lanes: bool, in_parallel: bool) -> Iterator[s.Stmt]:
        for stmt in block:
            is_parallel = isinstance(stmt, s.Parallel)
            is_alone = self._is_for_one_thread(stmt) and any(inner in self._waits for inner in walk([stmt]))
            if has_lanes and (stmt in self._waits or is_alone):
                yield s.Barrier("warp", location=stmt.location)
            keeps_lanes = has_lanes and not (is_alone or is_parallel)
            new = map_blocks(stmt, partial(self._block, has_lanes=keeps_lanes, in_parallel=in_parallel or is_parallel))
            if keeps_lanes and stmt in self._waits and isinstance(new, s.For | s.While) and self._unlocks(stmt):
                new = replace(new, body=s.Block([s.Barrier("warp", location=stmt.location), *new.body]))
            if isinstance(new, s.Atomic) and isinstance(new.op, Op) and new.buffer.memory in self._signals:
                new = replace(new, order="acq_rel" if new.var else "release") if new.order == "relaxed" else new
            loading, new = self._with_atomic_loads(new, self._polled[stmt], in_parallel)
            if loading and isinstance(new, s.While):
                leave = s.If(build.negate(new.condition), s.Block([s.Break()]))
                yield replace(new, condition=build.TRUE, body=s.Block([*loading, leave, *new.body]))
            else:
                yield from (*loading, new)

    def _unlocks(self, loop: s.Stmt) -> bool:
        """Whether a lane may end another's wait from inside the loop. LLVM would move that to after its end."""
        polls = {stmt for stmt, _ in self._waits[loop].polls}
        writes = (region for stmt in walk([loop]) if stmt not in polls for region in stmt.writes)
        return any(region.buffer.memory in self._signals for region in writes)

    def _is_for_one_thread(self, stmt: s.Stmt) -> bool:
        match stmt:
            case s.If(condition=Apply(op=Op.EQ, args=(self._thread, number) | (number, self._thread)), otherwise=()):
                return not depends_on(number, self._varying)
        return False

    def _with_atomic_loads(self, stmt: s.Stmt, polled: set[Buffer], in_parallel: bool) -> tuple[list[s.Stmt], s.Stmt]:
        loading: list[s.Stmt] = []

        def rule(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.buffer not in polled:
                return expr
            seen, zero, at = Var("polled", expr.dtype), build.const(0, expr.dtype), stmt.location
            load = s.Atomic("load", expr.buffer, expr.indices, zero, seen, "acquire", location=at)
            if in_parallel or depends_on(expr, self._varying):
                self._varying.add(seen)
                loading.append(load)
                return seen
            self._tiles.append(tile := Buffer("polled", (build.ONE,), expr.dtype, "shared"))
            share = s.Store(tile, (build.ZERO,), seen, location=at)
            loading.append(once([load, share], at))
            return Load(tile, (build.ZERO,))

        return loading, map_parts(stmt, build.rewriter(rule)) if polled else stmt
