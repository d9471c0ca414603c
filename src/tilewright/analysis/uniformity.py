"""Which values and statements differ between agents that run in step: a block's threads, or a vector's lanes."""

from __future__ import annotations

from collections.abc import Container, Iterable
from functools import partial

from tilewright.analysis.roles import ThreadSet, Warps
from tilewright.caching import kept_on_argument
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Roles, Synchronization
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.traversal import allocated, blocks, loads, map_parts, used_variables, variables, walk


def uses_threads(launch: s.Launch) -> bool:
    """Whether anything in a launch can tell its threads apart, or count them."""

    def counts_threads(block: s.Block) -> bool:
        outside_parallel = (stmt for stmt in block if not isinstance(stmt, s.Parallel))
        return any(isinstance(stmt, s.Atomic) or any(map(counts_threads, blocks(stmt))) for stmt in outside_parallel)

    exchanges = any(
        isinstance(stmt, s.Shuffle | s.ThreadReduce | s.Exit | Roles | Synchronization) for stmt in walk(launch.body)
    )
    return exchanges or launch.thread in used_variables(launch.body) or counts_threads(launch.body)


def depends_on(expr: Expr, names: Container[object]) -> bool:
    """Whether an expression uses one of some variables or buffers."""
    return any(map(names.__contains__, expr.variables)) or any(load.buffer in names for load in expr.loads)


@kept_on_argument
def _memory_touched(stmt: s.Stmt) -> list[Buffer]:
    return [access.buffer.memory for accesses in (stmt.reads, stmt.writes, loads(stmt)) for access in accesses]


class Uniformity:
    """What differs between the agents that run a block, given the `sources` that differ from the start.

    `varying` are the names whose values may differ, and `divergent` the branches and loops that the agents may take
    differently. Where the agents are `among` a block's threads, what their numbers settle is the same for all.
    """

    def __init__(self, block: s.Block, sources: Iterable[Var | Buffer], among: ThreadSet | None = None) -> None:
        self._among = among
        self.varying: set[Var | Buffer] = set(sources)
        self.divergent: set[s.Stmt] = set()
        known = None
        while known != (known := (len(self.varying), len(self.divergent))):
            self._visit(block, None, False)

    @staticmethod
    def of(launch: s.Launch, warps: Warps | None = None) -> Uniformity:
        """Among the threads of a block, or of one of its roles."""
        return Uniformity(launch.body, [launch.thread], None if warps is None else ThreadSet.of(launch, warps))

    def varies(self, stmt: s.Stmt) -> bool:
        """Whether a statement itself, apart from its nested blocks, uses a varying name."""
        stmt = map_parts(stmt, self._among.fold) if self._among else stmt
        return not self.varying.isdisjoint(variables(stmt)) or not self.varying.isdisjoint(_memory_touched(stmt))

    def _visit(self, block: s.Block, loop: s.Stmt | None, diverged: bool) -> None:
        """`diverged` says that a divergent branch lies between the innermost loop and this block."""
        for stmt in block:
            if isinstance(stmt, s.Parallel):
                continue
            varies = self.varies(stmt) or isinstance(stmt, s.Atomic | s.Shuffle | s.ThreadReduce)
            if varies:
                self.varying.update(region.buffer.memory for region in stmt.writes if region.buffer.is_private)
                self.varying.update([stmt.binds] if stmt.binds else [])
                self.varying.update([stmt.buffer] if isinstance(stmt, s.Attach) else [])
            if isinstance(stmt, s.Break | s.Continue) and diverged and loop:
                self._diverge(loop)
            elif isinstance(stmt, s.Group | Roles):
                self._visit(next(blocks(stmt)), loop, diverged)
            elif isinstance(stmt, Role):
                is_for_all = self._among is not None and set(self._among.warps) <= set(stmt.warps)
                if self._may_enter(stmt, stmt.body):
                    if not is_for_all:
                        self._diverge(stmt)
                    self._visit(stmt.body, loop, diverged or not is_for_all)
            elif isinstance(stmt, s.If | s.For | s.While):
                if varies:
                    self._diverge(stmt)
                for inner in filter(partial(self._may_enter, stmt), blocks(stmt)):
                    self._visit(inner, *((loop, diverged or varies) if isinstance(stmt, s.If) else (stmt, False)))

    def _may_enter(self, stmt: s.Stmt, block: s.Block) -> bool:
        return self._among is None or len(self._among.inside(stmt, block)) > 0

    def _diverge(self, construct: s.Stmt) -> None:
        """Some threads skip its stores, unless the variable itself is made inside."""
        if construct not in self.divergent:
            self.divergent.add(construct)
            inner = {buffer for buffer in allocated([construct]) if buffer.space == "var"}
            written = {region.buffer.memory for stmt in walk([construct]) for region in stmt.writes}
            self.varying |= {buffer for buffer in written - inner if buffer.is_private}
