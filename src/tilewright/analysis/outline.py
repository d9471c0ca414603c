"""A block as a flat list of steps, each with the branches around it, and excerpts of it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tilewright.ir.statements import Block, If, Stmt
from tilewright.ir.traversal import map_blocks, used_variables


@dataclass(frozen=True)
class Step:
    """A statement other than a branch. `branches` are those that it is in, each with the outcome that leads to it."""

    stmt: Stmt
    branches: tuple[tuple[If, bool], ...]


def steps(block: Block, branches: tuple[tuple[If, bool], ...] = ()) -> Iterator[Step]:
    for stmt in block:
        if isinstance(stmt, If):
            yield from steps(stmt.then, (*branches, (stmt, True)))
            yield from steps(stmt.otherwise, (*branches, (stmt, False)))
        else:
            yield Step(stmt, branches)


class Outline:
    def __init__(self, block: Block) -> None:
        self.steps = list(steps(block))
        self._positions = {step.stmt: position for position, step in enumerate(self.steps)}
        self._binders = {step.stmt.binds: position for position, step in enumerate(self.steps) if step.stmt.binds}

    def excerpt(self, kept: Iterable[Stmt]) -> Block:
        """Some of the steps, under their conditions and with the bindings that they need."""
        picked = {self._positions[stmt] for stmt in kept}
        pending = list(picked)
        while pending:
            step = self.steps[pending.pop()]
            needed = used_variables([step.stmt]).union(*(branch.condition.variables for branch, _ in step.branches))
            fresh = {self._binders[var] for var in needed if var in self._binders} - picked
            picked |= fresh
            pending += fresh
        return Block(_nested([self.steps[position] for position in sorted(picked)], 0))


def excerpt(block: Block, kept: Iterable[Stmt]) -> Block:
    return Outline(block).excerpt(kept)


def _nested(picked: Sequence[Step], depth: int) -> Iterator[Stmt]:
    for branch, group in groupby(picked, lambda step: step.branches[depth][0] if depth < len(step.branches) else None):
        inside = list(group)
        if branch is None:
            yield from (step.stmt for step in inside)
        else:
            sides = ([step for step in inside if step.branches[depth][1] is outcome] for outcome in (True, False))
            yield If(branch.condition, *(Block(_nested(side, depth + 1)) for side in sides), location=branch.location)


def without(block: Block, dropped: Container[Stmt]) -> Block:
    return Block(map_blocks(stmt, lambda inner: without(inner, dropped)) for stmt in block if stmt not in dropped)
