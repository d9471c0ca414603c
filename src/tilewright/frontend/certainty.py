"""Tells a run-time guard that may keep an index in range from one that only decides whether the code runs at all.

`if i < n` may bound `tile[i]`. `if b < n` cannot, so a fault under it is as certain as one under no guard.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from functools import cached_property

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Apply, Buffer, Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.instances import Instances, Nest, conjuncts, contradicted
from tilewright.ir.operators import Op
from tilewright.ir.traversal import walk


class Guards:
    def __init__(self, body: s.Block) -> None:
        self._body = body

    @cached_property
    def _bindings(self) -> dict[Var, s.Stmt]:
        return {stmt.binds: stmt for stmt in walk(self._body) if stmt.binds}

    @cached_property
    def _changed(self) -> dict[Var, set[Buffer]]:
        """For each counter, the buffers whose contents may depend on it."""
        changed: dict[Var, set[Buffer]] = {}
        for stmt in walk(self._body):
            if stmt.counters:
                written = buffers_written([stmt])
                changed |= {var: written for var, _ in stmt.counters}
                changed |= {stmt.thread: written} if isinstance(stmt, s.Launch) else {}
        return changed

    def instances(self, nest: Nest, exprs: Sequence[Expr], carriers: Set[Var]) -> Instances | None:
        """Some instances that run if any do, with the counters that `exprs` need. None where a guard may bound those.

        A guard that may depend on `carriers` counts as one on `exprs`.
        """
        if not all(map(nest.knows, exprs)):
            return None
        related = {*carriers, *(var for expr in exprs for var in expr.variables)}
        conditions = self._parts(nest.conditions)
        if contradicted((*nest.conditions, *conditions)):
            return None
        open_ended = {var: extent for var, extent in nest.extents.items() if not nest.knows(extent)}
        unknown = [x for x in conditions if not nest.knows(x) and not _holds_until_the_end(x, nest, related)]
        deciding = self._counters_behind([*unknown, *open_ended.values()], nest)
        if not deciding.isdisjoint(related):
            return None
        # The guards are taken to let their counters' first values through.
        known = (*filter(nest.knows, conditions), *(build.equal(var, 0) for var in deciding))
        nest = Nest({**nest.extents, **dict.fromkeys(open_ended, build.ONE)}, known)
        return _solved(nest, exprs).certain(exprs)

    def _parts(self, conditions: Iterable[Expr]) -> list[Expr]:
        """The distinct conjuncts of some conditions, those behind a name included."""
        pending, parts = list(conjuncts(conditions)), dict[Expr, None]()
        for part in pending:
            is_negated = isinstance(part, Apply) and part.op is Op.NOT
            name = part.operands[0] if is_negated else part
            if isinstance(name, Var) and isinstance(let := self._bindings.get(name), s.Let):
                pending += conjuncts([build.negate(let.value) if is_negated else let.value])
            else:
                parts[part] = None
        return list(parts)

    def _counters_behind(self, exprs: Iterable[Expr], nest: Nest) -> set[Var]:
        """The counters of a nest that some values may depend on."""
        parts, seen = list(exprs), set[Var]()
        for part in parts:
            for load in part.loads:
                seen |= {var for var in nest.extents if load.buffer.memory in self._changed.get(var, ())}
            for var in part.variables - seen:
                seen.add(var)
                if isinstance(binding := self._bindings.get(var), s.Let):
                    parts.append(binding.value)
                elif binding:
                    return set(nest.extents)
        return seen.intersection(nest.extents)


def _solved(nest: Nest, exprs: Sequence[Expr]) -> Nest:
    """With far fewer instances to list: a counter that an equality gives, and that `exprs` do not need, is replaced."""
    needed = {var for expr in (*exprs, *nest.extents.values()) for var in expr.variables}
    conditions = list(nest.conditions)
    for place in range(len(conditions)):
        match conditions[place]:
            case Apply(op=Op.EQ, args=(value, Var() as var)) if var not in needed | value.variables:
                conditions = [build.substitute(condition, {var: value}) for condition in conditions]
                conditions += [build.at_most(0, value), build.less(value, nest.extents[var])]
    return Nest(nest.extents, tuple(conditions))


def _holds_until_the_end(condition: Expr, nest: Nest, related: Set[Var]) -> bool:
    """Whether it only trims the last block of a grid or loop of run-time length, as `b * 64 + i < n` does."""
    ragged = (var for var in condition.variables - related if var in nest.extents and not nest.knows(nest.extents[var]))
    facts = Facts({**nest.extents, **{var: build.sub(nest.extents[var], 1) for var in ragged}})
    match condition:
        case Apply(op=Op.LT | Op.LE, args=(a, b)):
            return facts.proves_at_most(a, b, int(condition.op is Op.LT))
        case Apply(op=Op.NOT, args=(Apply(op=Op.LT | Op.LE as op, args=(a, b)),)):
            return facts.proves_at_most(b, a, int(op is Op.LE))
    return False
