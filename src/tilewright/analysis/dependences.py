"""Whether the order of two accesses matters.

It does where one writes what the other touches. It also does after an acquire, or before a release, for any tensor that
another block might write. Nothing else is ordered: there is no one chain for all memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.analysis.accesses import Access, access, accesses
from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.concurrency import Yield
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Atomic, Barrier, For, Function, Region, Stmt
from tilewright.ir.traversal import bound_variables, substitute, walk


@dataclass(frozen=True)
class Dependences:
    """`disjoint` is a function's assumption about its tensors, and `written` are those that it writes."""

    disjoint: bool
    written: frozenset[Buffer]

    @staticmethod
    def of(function: Function) -> Dependences:
        tensors = (buffer for buffer in buffers_written(function.body) if buffer.space == "global")
        return Dependences(function.disjoint, frozenset(tensors))

    def alias_class(self, buffer: Buffer) -> Buffer | None:
        """A key that any two buffers which may overlap share, so that accesses can be looked up and not searched."""
        return None if buffer.space == "global" and not self.disjoint else buffer.memory

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        return self.alias_class(a) is self.alias_class(b)

    def others_may_write(self, buffer: Buffer) -> bool:
        return any(self.may_alias(buffer, tensor) for tensor in self.written)

    def conflict(self, first: Access, second: Access, facts: Facts) -> bool:
        """Whether `second` must stay after `first`."""
        if first.order not in ("relaxed", "release") and self.others_may_write(second.buffer):
            return True
        if second.order not in ("relaxed", "acquire") and self.others_may_write(first.buffer):
            return True
        if not (first.writes or second.writes) or not self.may_alias(first.buffer, second.buffer):
            return False
        pairs = zip(first.spans, second.spans, strict=True)
        return first.buffer is not second.buffer or not any(a and b and a.misses(b, facts) for a, b in pairs)

    def between(self, first: Iterable[Access], second: Iterable[Access], facts: Facts) -> bool:
        later = list(second)
        return any(self.conflict(a, b, facts) for a in first for b in later)

    def carried(
        self, loop: For, later: Iterable[Stmt], distance: int, facts: Facts, swept: Iterable[Var] = ()
    ) -> Access | None:
        """An access to a tensor that `later`, a part of the body, depends on up to `distance` iterations on."""
        gap = Var("gap")
        facts = facts.counting([*loop.counters, (gap, build.index(distance))])
        inner = bound_variables(loop.body).union(swept)
        ahead = accesses(substitute(later, {loop.var: build.add(loop.var, build.add(gap, 1))}), facts, inner)
        earlier = (found for found in accesses(loop.body, facts, inner) if found.buffer.space == "global")
        return next((found for found in earlier if self.between([found], ahead, facts)), None)

    def overwrites(self, block: Iterable[Stmt], region: Region, facts: Facts) -> bool:
        """Whether a region may hold something else after a block than before, by its own doing or another's."""
        statements = list(block)
        if self.others_may_write(region.buffer) and synchronizes(statements):
            return True
        writers = [s for s in statements if any(self.may_alias(region.buffer, b) for b in buffers_written([s]))]
        return self.between([access(region, facts)], accesses(writers, facts), facts)


def may_be_alike(a: Buffer, b: Buffer) -> bool:
    """Whether two tensors can have one type and one shape."""
    if a.dtype is not b.dtype or len(a.shape) != len(b.shape):
        return False
    return all(build.equal(*sizes) is not build.FALSE for sizes in zip(a.shape, b.shape, strict=True))


def synchronizes(block: Iterable[Stmt]) -> bool:
    """Whether the writes of other blocks or roles may become visible here, or this one's to them."""
    return any(
        (isinstance(stmt, Atomic) and stmt.order != "relaxed")
        or (isinstance(stmt, Barrier) and stmt.among == "grid")
        or isinstance(stmt, Yield)
        for stmt in walk(block)
    )
