"""Finds the elements that several iterations of a `T.Parallel` store to."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from tilewright.analysis.facts import Facts
from tilewright.analysis.instances import Nest, conjuncts
from tilewright.analysis.ownership import as_index_mod_2_32, determined
from tilewright.analysis.simplify import simplify
from tilewright.caching import cached_property
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_written, jumps
from tilewright.ir.expressions import (
    MAX_EXPRESSION_DEPTH,
    MAX_EXPRESSION_SIZE,
    Apply,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
)
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, Block, Break, Continue, If, Let, Parallel, Store
from tilewright.ir.traversal import allocated, blocks, bound_variables, loads, used_variables, walk


class Write(NamedTuple):
    stmt: Store | Atomic
    nest: Nest
    may_be_skipped: bool
    """Whether a `break` or `continue` comes before it, or in a loop around it."""


class Iterations:
    """What a loop's iterations write, and from what. `extents` has those of the loops around it, and may have more.

    `varying` are the names from outside the loop that differ by thread. Without it, any private buffer may.
    """

    def __init__(
        self, loop: Parallel, extents: Mapping[Var, Expr], varying: Container[Var | Buffer] | None = None
    ) -> None:
        self.loop, self._inner, self._written = loop, bound_variables([loop]), buffers_written([loop])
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
        self._varying = {load.buffer for load in self.read if load.buffer.is_private} if varying is None else varying
        writes = list(_writes(loop.body, Nest(self._outer).inside(loop, loop.body), False))
        self.writes = [write for write in writes if not write.stmt.buffer.is_private]
        self._temporaries: dict[Buffer, list[Write]] = {buffer: [] for buffer in allocated(loop.body)}
        for write in writes:
            self._temporaries.get(write.stmt.buffer, []).append(write)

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

    @cached_property
    def _values(self) -> dict[Expr, Expr]:
        """What the names of integers and conditions stand for, where that is small and the loop cannot change it."""
        values: dict[Expr, Expr] = {}
        for stmt in walk(self.loop.body):
            if isinstance(stmt, Let) and not stmt.var.dtype.is_float:
                value = build.substitute(stmt.value, values)
                is_small = value.depth <= MAX_EXPRESSION_DEPTH and value.tree_size <= MAX_EXPRESSION_SIZE
                if is_small and self._written.isdisjoint(load.buffer.memory for load in value.loads):
                    values[stmt.var] = value
        return values

    def _inlined(self, expr: Expr) -> Expr:
        return build.substitute(expr, self._values) if any(var in self._definitions for var in expr.variables) else expr

    def agree(self, exprs: Iterable[Expr], terms: Set[Expr], at: Write | None = None) -> bool:
        """Whether iterations that agree on some terms compute the same values. Loops that end before `at` run whole."""
        parts, seen = list(exprs), set(terms)
        for part in parts:
            if part in seen:
                continue
            seen.add(part)
            parts += part.operands
            if isinstance(part, Var) and part in self._definitions:
                parts += self._definitions[part]
            elif isinstance(part, Var) and at and part in self._counters and part not in at.nest.extents:
                parts.append(self._counters[part])
            elif isinstance(part, Var) and (part in self._inner or part in self._varying):
                return False
            elif isinstance(part, Load) and part.buffer in self._temporaries:
                for stmt, nest, may_be_skipped in self._temporaries[part.buffer]:
                    if may_be_skipped:
                        return False
                    parts += [stmt.value, *stmt.indices, *nest.conditions]
                    parts += [n for var, n in nest.extents.items() if var in self._inner and var not in self.loop.vars]
            elif isinstance(part, Load) and part.buffer.is_private:
                if part.buffer in self._varying or part.buffer.memory in self._written:
                    return False
        return True

    def _is_fixed(self, expr: Expr, terms: Set[Expr]) -> bool:
        """Whether it has one value, at any time, in all iterations that agree on some terms."""
        return self.agree([expr], terms) and not any(x.buffer.memory in self._written for x in self.loads_behind(expr))

    def determined(self, places: Iterable[tuple[Expr, ...]], conditions: Sequence[Expr] = ()) -> set[Expr]:
        """The terms, such as `i` or `n // 8`, on which two iterations agree if any of these subscripts meet.

        `conditions` hold in both.
        """
        axes = (set(map(self._inlined, axis)) for axis in zip(*places, strict=True))
        equal = [*(axis.pop() for axis in axes if len(axis) == 1), *_differences(conditions)]
        return determined(equal, reduce(Facts.assuming, conditions, self._facts), self._is_fixed)

    def _split(self, index: Expr, terms: Set[Expr]) -> tuple[Affine, Affine]:
        """An index as the part that is fixed among the iterations that agree on some terms, and the rest."""
        form = Affine.of(simplify(index, self._facts) if index.operands else index)
        fixed = Affine({atom: n for atom, n in form.terms.items() if self._is_fixed(atom, terms)})
        return fixed, form - fixed

    def collide(self, writes: Sequence[Write], agents: Sequence[Var], *, surely: bool = False) -> bool | None:
        """Whether two values of `agents` may, or `surely` do, write one element. None where that depends on data."""
        if self._shared(writes).issuperset(agents):
            return False
        listed = self._list_collisions(writes, agents, surely)
        if listed is False or surely:
            return listed
        pairs = combinations_with_replacement(writes, 2)
        is_free = all(self._shared(pair).issuperset(agents) or self.are_apart(*pair) for pair in pairs)
        return False if is_free else listed

    def _shared(self, writes: Sequence[Write]) -> set[Expr]:
        """The terms on which two iterations agree if they make any of these writes to one element."""
        first, *others = (list(conjuncts(map(self._inlined, write.nest.conditions))) for write in writes)
        common = [condition for condition in first if all(condition in own for own in others)]
        return self.determined((write.stmt.indices for write in writes), common)

    def are_apart(self, a: Write, b: Write) -> bool:
        """Whether two writes are proved never to meet, as `x[j]` and `x[j + half]` where `j < half`."""
        axes = zip(a.stmt.indices, b.stmt.indices, strict=True)
        if any(x is not y and isinstance(x, Const) and isinstance(y, Const) for x, y in axes):
            return True
        shared, names = self._shared([a, b]), dict[tuple[Expr, int | None], Var]()

        def seen_by(side: int, expr: Expr) -> Expr:
            if isinstance(expr, Load) and expr.buffer.memory in self._written:
                return Var("changing", expr.dtype)
            if isinstance(expr, Load) or expr in self._inner or expr in self._varying:
                return names.setdefault((expr, None if self._is_fixed(expr, shared) else side), Var("own", expr.dtype))
            return build.with_operands(expr, tuple(seen_by(side, x) for x in expr.operands)) if expr.operands else expr

        facts, places = Facts(), []
        for side, (stmt, nest, _) in enumerate((a, b)):
            for var, extent in nest.extents.items():
                counter = seen_by(side, var)
                assert isinstance(counter, Var)
                facts = facts.counting([(counter, seen_by(side, self._inlined(extent)))])
            facts = reduce(Facts.assuming, (seen_by(side, self._inlined(x)) for x in nest.conditions), facts)
            places.append([seen_by(side, self._inlined(index)) for index in stmt.indices])
        return any(facts.proves_at_most(x, y, 1) or facts.proves_at_most(y, x, 1) for x, y in zip(*places, strict=True))

    def _list_collisions(self, writes: Sequence[Write], agents: Sequence[Var], surely: bool) -> bool | None:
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
        forms = [[self._split(self._inlined(index), set()) for index in write.stmt.indices] for write in writes]
        offsets = [fixed for fixed, _ in forms[0]]
        return [[(a + b - offset).expr for (a, b), offset in zip(own, offsets, strict=True)] for own in forms]


def _differences(conditions: Iterable[Expr]) -> Iterator[Expr]:
    """The indices that are zero where some conditions hold."""
    for condition in conditions:
        match condition:
            case Apply(op=Op.EQ, args=(a, b)) | Apply(op=Op.NOT, args=(Apply(op=Op.NE, args=(a, b)),)):
                if a.dtype.is_integer:
                    yield build.sub(as_index_mod_2_32(a), as_index_mod_2_32(b))


def _writes(block: Block, nest: Nest, may_be_skipped: bool) -> Iterator[Write]:
    for stmt in block:
        if isinstance(stmt, Store | Atomic) and stmt.writes:
            yield Write(stmt, nest, may_be_skipped)
        for inner in blocks(stmt):
            loop_jumps = not isinstance(stmt, If) and any(jumps(inner))
            yield from _writes(inner, nest.inside(stmt, inner), may_be_skipped or loop_jumps)
        may_be_skipped = may_be_skipped or any(jumps([stmt]))
        if isinstance(stmt, If) and any(isinstance(inner, Break | Continue) for inner in stmt.then):
            nest = nest.assuming(build.negate(stmt.condition))
