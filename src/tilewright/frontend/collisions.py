"""Finds the elements that several iterations of a `T.Parallel` store to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Load, Var
from tilewright.ir.facts import Facts
from tilewright.ir.instances import Nest
from tilewright.ir.operators import Op
from tilewright.ir.simplify import simplify
from tilewright.ir.statements import Atomic, Block, If, Let, Parallel, Store
from tilewright.ir.traversal import blocks, bound_variables, loads, used_variables, walk


class Write(NamedTuple):
    stmt: Store | Atomic
    nest: Nest
    may_be_skipped: bool
    """Whether a `break` or `continue` comes before it, or in a loop around it."""


class Iterations:
    """What a loop's iterations write, and from what. `extents` has those of the loops around it, and may have more."""

    def __init__(self, loop: Parallel, extents: Mapping[Var, Expr]) -> None:
        self.loop, self._inner = loop, bound_variables([loop])
        self.repeated = [var for var, extent in loop.counters if not (isinstance(extent, Const) and extent.value <= 1)]
        used = sorted(used_variables([loop]) - self._inner, key=lambda var: var.serial)
        self._outer = {var: extents[var] for var in used if var in extents}
        self._counters = dict(counter for stmt in walk([loop]) for counter in stmt.counters)
        self._facts = Facts(self._outer | self._counters)
        self._definitions: dict[Var | Buffer, list[Expr]] = {}
        for stmt in walk(loop.body):
            if isinstance(stmt, Let):
                self._definitions[stmt.var] = [stmt.value]
            elif isinstance(stmt, Store) and stmt.buffer.space == "var":
                self._definitions.setdefault(stmt.buffer, []).append(stmt.value)
        self.read = {load for stmt in walk(loop.body) for load in loads(stmt)}
        self.writes = list(_writes(loop.body, Nest(self._outer).inside(loop, loop.body), False))

    def _inputs(self, exprs: Iterable[Expr]) -> Iterator[Expr]:
        """The expressions, and those that the loop's body computes them from."""
        parts, seen = list(exprs), set[Var | Buffer]()
        for part in parts:
            yield part
            fresh = part.variables.union(load.buffer for load in part.loads) - seen
            seen |= fresh
            parts += [value for name in fresh for value in self._definitions.get(name, ())]

    def loads_behind(self, *exprs: Expr) -> Iterator[Load]:
        return (load for part in self._inputs(exprs) for load in part.loads)

    def sources(self, *exprs: Expr) -> set[Var]:
        """The counters, of this loop and those inside it, that some values may depend on."""
        variables = {var for part in self._inputs(exprs) for var in part.variables} & self._inner
        is_opaque = any(var not in self._counters and var not in self._definitions for var in variables)
        if is_opaque or any(load.buffer.is_private for load in self.loads_behind(*exprs)):
            return set(self._counters)
        return variables.intersection(self._counters)

    def is_update(self, store: Store | Atomic) -> bool:
        old = Load(store.buffer, store.indices)
        return old in self.read and old in self.loads_behind(store.value)

    def determined(self, places: Iterable[tuple[Expr, ...]]) -> set[Expr]:
        """The terms, such as `i` or `n // 8`, on which two iterations agree if any of these subscripts meet."""
        found: set[Expr] = set()
        for index, *others in zip(*places, strict=True):
            if all(other is index for other in others):
                terms = sorted(self._split(index)[1].terms.items(), key=lambda term: abs(term[1]))
                while terms:  # As in a positional number, a digit that outweighs all lower ones can be read off.
                    atom, factor = terms.pop()
                    lowest, highest = self._facts.form_interval(Affine(dict(terms)))
                    if abs(factor) <= highest - lowest:
                        break
                    found.add(atom)
        quotients = [atom for atom in found if isinstance(atom, Apply) and atom.op is Op.FLOORDIV]
        return found | {atom.args[0] for atom in quotients if build.floormod(*atom.args) in found}

    def _split(self, index: Expr) -> tuple[Affine, Affine]:
        """An index as the terms that the loop leaves alone, and the rest."""
        form = Affine.of(simplify(index, self._facts) if index.operands else index)
        fixed = Affine({atom: n for atom, n in form.terms.items() if not (atom.loads or atom.variables & self._inner)})
        return fixed, form - fixed

    def collide(self, writes: Sequence[Write], agents: Sequence[Var], *, surely: bool = False) -> bool | None:
        """Whether two values of `agents` may, or `surely` do, write one element. None where that depends on data."""
        if self.determined(write.stmt.indices for write in writes).issuperset(agents):
            return False
        cells = self._cells(writes)
        outer = [var for var in self._outer if any(var in index.variables for cell in cells for index in cell)]
        parts = []
        for write, cell in zip(writes, cells, strict=True):
            columns = [*outer, *cell, *agents]
            if not surely:
                instances = write.nest.possible([*columns, *self._inner.intersection(write.nest.extents)])
            else:
                sizes = (self._facts.interval(size)[1] for size in write.stmt.buffer.shape)
                lands = (*(build.at_most(0, index) for index in cell), *map(build.less, cell, sizes))
                instances = None if write.may_be_skipped else write.nest.assuming(*lands).certain(columns)
            if not instances:
                return None
            parts.append(np.stack([instances(column) for column in columns]))
        table = np.concatenate(parts, axis=1)
        table = table[:, np.lexsort(table[::-1])]
        changes, split = table[:, 1:] != table[:, :-1], len(table) - len(agents)
        return bool((changes[split:].any(axis=0) & ~changes[:split].any(axis=0)).any())

    def _cells(self, writes: Sequence[Write]) -> list[list[Expr]]:
        """Each write's indices, less the first one's offset, which changes no collision and may not be known."""
        forms = [list(map(self._split, write.stmt.indices)) for write in writes]
        offsets = [fixed for fixed, _ in forms[0]]
        return [[(a + b - offset).expr for (a, b), offset in zip(own, offsets, strict=True)] for own in forms]


def _writes(block: Block, nest: Nest, may_be_skipped: bool) -> Iterator[Write]:
    for stmt in block:
        if isinstance(stmt, Store | Atomic) and stmt.writes and not stmt.buffer.is_private:
            yield Write(stmt, nest, may_be_skipped)
        for inner in blocks(stmt):
            loop_jumps = not isinstance(stmt, If) and any(jumps(inner))
            yield from _writes(inner, nest.inside(stmt, inner), may_be_skipped or loop_jumps)
        may_be_skipped = may_be_skipped or any(jumps([stmt]))
