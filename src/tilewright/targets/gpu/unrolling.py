"""Which of a thread's short serial loops to unroll, and which can also share their accesses to memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, static_value
from tilewright.ir.facts import Facts
from tilewright.ir.traversal import allocated, bound_variables, walk
from tilewright.targets.gpu.alignment import depends_on
from tilewright.targets.gpu.coalescing import memory_accesses, vector_width
from tilewright.targets.gpu.code_size import operations
from tilewright.targets.gpu.plan import Plan

_MAX_STATEMENTS = 2048
_MAX_OPERATIONS = 12_000
_MAX_SIDE_BY_SIDE = 64


def should_unroll(loop: s.For, copies: int) -> bool:
    """An array stays in registers only if all its indices are constants."""
    arrays = [r for stmt in walk(loop.body) for r in regions_touched(stmt) if r.buffer.space == "local"]
    if not any(loop.var in index.variables for array in arrays for index in array.origin):
        return False
    is_plain = not any(isinstance(stmt, s.Attach | s.Parallel | s.TileOp) for stmt in walk(loop.body))
    if not is_plain or static_value(loop.extent) is None:
        return False
    is_short = copies * _unrolled([loop], lambda stmt: len(list(walk([stmt])))) <= _MAX_STATEMENTS
    return is_short and copies * _unrolled([loop], lambda stmt: operations([stmt])) <= _MAX_OPERATIONS


def _unrolled(block: Iterable[s.Stmt], size: Callable[[s.Stmt], int]) -> int:
    return sum(
        (static_value(stmt.extent) or 1) * _unrolled(stmt.body, size) if isinstance(stmt, s.For) else size(stmt)
        for stmt in block
    )


def serial_width(loop: s.For, facts: Facts, plan: Plan) -> int:
    """How many iterations can go through the body side by side, and gain by it."""
    trips, statements = static_value(loop.extent), list(walk(loop.body))
    if trips is None or trips > _MAX_SIDE_BY_SIDE:
        return 1
    if not all(type(stmt) in (s.Let, s.Store, s.If, s.Alloc) for stmt in statements):
        return 1
    inner, inside = bound_variables(loop.body), facts.counting(loop.counters)
    accesses = [a for a in memory_accesses(loop.body) if not any(index.variables & inner for index in a.origin)]
    width = max((vector_width(access, loop.var, inside, plan, trips & -trips) for access in accesses), default=1)
    written = {region.buffer for stmt in statements for region in stmt.writes} - set(allocated(loop.body))
    return width if width > 1 and all(_keeps_order(buffer, written, loop, plan) for buffer in written) else 1


def _keeps_order(buffer: Buffer, written: set[Buffer], loop: s.For, plan: Plan) -> bool:
    """Either each iteration has an element of its own, or one store is all that touches a thread's own buffer."""
    touches = [
        (stmt, r)
        for stmt in walk(loop.body)
        for r in regions_touched(stmt)
        if plan.dependences.may_alias(r.buffer, buffer)
    ]
    if buffer.is_private and len({stmt for stmt, _ in touches}) == 1:
        return not any(depends_on(index, [buffer]) for access in memory_accesses(loop.body) for index in access.origin)
    changing = {*written, *allocated(loop.body), *bound_variables(loop.body)}
    first = touches[0][1]
    fixed = [index for index in first.origin if not depends_on(index, changing)]
    return all(region == first for _, region in touches) and any(Affine.of(index).step(loop.var) for index in fixed)
