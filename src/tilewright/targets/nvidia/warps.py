"""Ways to name a warp or a lane that show the assembler what is the same throughout a warp."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tilewright.analysis.roles import Warps
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, INDEX, INT32
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.traversal import rewrite_statements, used_variables
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.nvidia.assembly import Assembly
from tilewright.targets.nvidia.tma import ProxyFence, TmaIssue

WARPGROUP_THREADS = 128

_warps: WeakKeyDictionary[Var, Var] = WeakKeyDictionary()
"""For the thread's variable of a block or a role, the one that `bind_warp` gives its warp's number."""


def are_warpgroups(warps: Warps) -> bool:
    size = WARPGROUP_THREADS // s.WARP
    return len(warps) == size * len({warp // size for warp in warps})


def _warp(context: Context) -> Var:
    return _warps.setdefault(context.thread, Var("warp", INT32, (0, 31), serial=-1))


def warp_number(context: Context) -> Expr:
    return build.cast(_warp(context), INDEX)


@dataclass(frozen=True, eq=False)
class Elect(s.Stmt):
    """True in one lane of the warp."""

    var: Var

    @property
    def binds(self) -> Var:
        return self.var


def elect_issuers(body: s.Block, context: Context) -> s.Block:
    """The assembler knows that an elected lane is alone, and would otherwise loop over lanes for each TMA load."""

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, TmaIssue):
            chosen, issue = Var("chosen", BOOL), s.Block([ProxyFence(), *stmt.body]) if stmt.fences else stmt.body
            in_first_warp = s.Block([Elect(chosen), s.If(chosen, issue)])
            yield from [s.If(build.equal(warp_number(context), 0), in_first_warp)] if stmt.elects else issue
        else:
            yield stmt

    return rewrite_statements(body, rule)


def emit_election(stmt: Elect, evaluator: ThreadEvaluator) -> None:
    asm = Assembly(evaluator.code)
    (evaluator.values[stmt.var],) = asm.emit(f"elect.sync _|{asm.output(BOOL)}, 0xffffffff;", is_collective=True)


def bind_warp(body: s.Block, context: Context) -> s.Block:
    """A shuffle shows the assembler that this is the same throughout a warp, and so can be in a uniform register."""
    number = build.cast(build.floordiv(context.thread, s.WARP), INT32)
    return s.Block([s.Shuffle(_warp(context), number, build.ZERO), *body])


def drop_unused_warp(body: s.Block, context: Context) -> s.Block:
    warp = _warp(context)
    return body if warp in used_variables(body) else s.Block(stmt for stmt in body if stmt.binds is not warp)
