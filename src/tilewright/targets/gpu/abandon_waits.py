"""Ends the waits of a launch in which an assertion has failed, since the block that is waited for may be gone.

while …:       →      while …:
    …                     assert atomic_load(records[0]) == 0
                          …

The host reports only the first failure, so this one's message is never seen.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.waits import waits_between_blocks
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Var
from tilewright.ir.traversal import map_blocks, rewrite_launches, walk
from tilewright.targets.gpu.converge import meeting
from tilewright.targets.gpu.program import RECORDS


def abandon_waits(function: s.Function) -> s.Function:
    if not any(isinstance(stmt, s.Launch) and _may_strand(stmt) for stmt in walk(function.body)):
        return function
    return rewrite_launches(replace(function, scratch=(*function.scratch, RECORDS)), _with_checks)


def _may_strand(launch: s.Launch) -> bool:
    return launch.has_waits and any(isinstance(stmt, s.Assert) for stmt in walk(launch.body))


def _with_checks(launch: s.Launch) -> s.Launch:
    waits = waits_between_blocks(launch) if _may_strand(launch) else {}

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            new = map_blocks(stmt, visit)
            if stmt in waits and isinstance(new, s.For | s.While):
                new = replace(new, body=s.Block([*_check(new), *new.body]))
            yield new

    return replace(launch, body=s.Block(visit(launch.body)))


def _check(loop: s.For | s.While) -> s.Block:
    """Threads that meet in the loop must leave it together."""
    failure, at = Var("failure"), loop.location
    load = s.Atomic("load", RECORDS, (build.ZERO,), build.ZERO, failure, location=at)
    check = s.Block([load, s.Assert(build.equal(failure, 0), "no other block has failed", location=at)])
    return s.Block([s.Parallel((Var("once"),), (build.ONE,), check, location=at)]) if meeting(loop.body) else check
