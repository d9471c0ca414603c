"""Lists the instances of a statement: the values that the loop counters have each time that it runs.

`facts` proves that something never happens. This finds the case in which it does, by evaluating indices in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL
from tilewright.ir.evaluation import computed
from tilewright.ir.expressions import Apply, Const, Expr, Select, Var
from tilewright.ir.operators import Array, Op
from tilewright.ir.statements import Block, If, Launch, Stmt, While

_MOST_INSTANCES = 1 << 20


class Instances:
    """A table with a row for each instance. Calling it with an expression of the counters gives that column."""

    def __init__(self, counts: Mapping[Var, Array], conditions: Iterable[Expr]) -> None:
        grids = np.meshgrid(*counts.values(), indexing="ij") if counts else ()
        self.counters, self._rows = tuple(counts), math.prod(map(len, counts.values()))
        self._columns: dict[Expr, Array] = {var: grid.ravel() for var, grid in zip(counts, grids, strict=True)}
        for condition in conditions:
            kept = self(condition)
            self._rows, self._columns = int(kept.sum()), {var: self(var)[kept] for var in counts}

    def __call__(self, expr: Expr) -> Array:
        if expr not in self._columns:
            with np.errstate(all="ignore"):
                self._columns[expr] = np.broadcast_to(computed(expr, *map(self, expr.operands)), self._rows)
        return self._columns[expr]


@dataclass(frozen=True)
class Nest:
    """The loops around a statement, and the conditions under which it runs."""

    extents: Mapping[Var, Expr] = field(default_factory=dict)
    conditions: tuple[Expr, ...] = ()

    def assuming(self, *conditions: Expr) -> Nest:
        return replace(self, conditions=(*self.conditions, *conditions))

    def inside(self, stmt: Stmt, block: Block) -> Nest:
        if isinstance(stmt, If | While):
            return self.assuming(build.negate(stmt.condition) if _is_otherwise(stmt, block) else stmt.condition)
        threads = {stmt.thread: build.index(stmt.threads)} if isinstance(stmt, Launch) else {}
        return replace(self, extents={**self.extents, **dict(stmt.counters), **threads})

    def knows(self, expr: Expr) -> bool:
        """Whether an expression depends on the counters alone."""
        return not expr.loads and all(var in self.extents for var in expr.variables)

    def certain(self, exprs: Iterable[Expr]) -> Instances | None:
        """Some instances that are sure to run, with the counters that `exprs` need; None where that depends on data.

        A loop whose extent comes from sizes is taken to run once.
        """
        wanted, conditions = _variables([*exprs, *self.conditions]), list(self.conditions)
        if not all(map(self.knows, (*exprs, *conditions))):
            return None
        counts: dict[Var, int] = {}
        for var, extent in reversed(list(self.extents.items())):
            if self.knows(extent):
                conditions.append(build.less(var if var in wanted else 0, extent))
                wanted |= extent.variables
            elif extent.variables & wanted or not all(map(self._is_free_of_data, extent.variables)):
                return None
            if var in wanted:
                counts[var] = self._most(var) if self.knows(extent) else 1
        # Where there are too many, each counter keeps the values at its two ends.
        kept = dict(counts)
        while math.prod(kept.values()) > _MOST_INSTANCES:
            longest = max(kept, key=kept.__getitem__)
            kept[longest] = (kept[longest] + 1) // 2
        ends = {var: np.r_[: (n + 1) // 2, counts[var] - n // 2 : counts[var]] for var, n in reversed(kept.items())}
        return Instances(ends, conditions)

    def possible(self, exprs: Iterable[Expr]) -> Instances | None:
        """All instances that may run, with the counters that `exprs` need; None where they cannot be listed."""
        if not all(map(self.knows, exprs)):
            return None
        wanted = _variables(exprs)
        counts = {var: self._most(var) for var in self.extents if var in wanted}
        if math.prod(counts.values()) > _MOST_INSTANCES:
            return None
        conditions = (*self.conditions, *(build.less(var, self.extents[var]) for var in counts))
        usable = (condition for condition in conditions if not condition.loads and condition.variables <= wanted)
        return Instances({var: np.arange(count) for var, count in counts.items()}, usable)

    def _is_free_of_data(self, var: Var) -> bool:
        return var.serial < 0 or var in self.extents

    def _most(self, var: Var) -> int:
        return Facts(dict(self.extents)).interval(var)[1] + 1


def conjuncts(conditions: Iterable[Expr]) -> Iterator[Expr]:
    """The same conditions, with each conjunction in its parts."""
    for condition in conditions:
        match condition:
            case Apply(op=Op.AND) if condition.dtype is BOOL:
                yield from conjuncts(condition.args)
            case Select(if_false=Const(value=False)):
                yield from conjuncts((condition.condition, condition.if_true))
            case Apply(op=Op.NOT, args=(Apply(op=Op.OR, args=either),)):
                yield from conjuncts(map(build.negate, either))
            case Apply(op=Op.NOT, args=(Select(condition=first, if_true=Const(value=True), if_false=second),)):
                yield from conjuncts(map(build.negate, (first, second)))
            case _:
                yield condition


def contradicted(conditions: Iterable[Expr]) -> set[Expr]:
    """The conditions whose negation is among them too."""
    present = set(conditions)
    reversals = {Op.LT: Op.LE, Op.EQ: Op.NE}

    def opposites(condition: Expr) -> Iterator[Expr]:
        yield build.negate(condition)
        if isinstance(condition, Apply) and (op := reversals.get(condition.op)):
            yield build.apply(op, *(reversed(condition.args) if op is Op.LE else condition.args))

    return {condition for condition in present if not present.isdisjoint(opposites(condition))}


def _is_otherwise(stmt: If | While, block: Block) -> bool:
    return isinstance(stmt, If) and block is not stmt.then


def _variables(exprs: Iterable[Expr]) -> set[Var]:
    return {var for expr in exprs for var in expr.variables}
