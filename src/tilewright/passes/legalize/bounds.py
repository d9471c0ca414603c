"""Refuses an access that is certain to fall outside its tile, with the counters' values at which it does.

As in the checker, a read counts where its value is used: in a tensor, a condition or a subscript. It is followed
through names, variables and tiles until then, and is no fault if it is dropped, or may have been overwritten.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from tilewright.analysis.collisions import Iterations
from tilewright.analysis.facts import Facts
from tilewright.analysis.instances import Instances, Nest, conjuncts, contradicted
from tilewright.analysis.roles import as_sequential
from tilewright.caching import cached_property
from tilewright.errors import CompileError, Location
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import buffers_written, has_exit, jumps
from tilewright.ir.expressions import Apply, Buffer, Expr, Load, Select, Var
from tilewright.ir.operators import Op
from tilewright.ir.printer import format_shape
from tilewright.ir.traversal import blocks, expressions, walk

# Following a value further costs more than it is likely to find.
_MOST_SUSPECTS, _MOST_COUNTERS = 8, 16


@dataclass(frozen=True)
class _Suspect:
    """An access to `region`, which may leave its tile, and the instances in which its value gets this far."""

    region: s.Region
    whole: s.Region
    """The slice that the user wrote, of which `region` may be one element."""
    location: Location | None
    nest: Nest
    held_in: s.Region | None = None
    """The element of a tile or variable in which the value was last stored."""
    carriers: frozenset[Var] = frozenset()
    """The counters of the subscripts through which it came."""

    def within(self, nest: Nest, *conditions: Expr) -> _Suspect:
        joined = dict.fromkeys((*self.nest.conditions, *nest.conditions, *conditions))
        return replace(self, nest=Nest({**self.nest.extents, **nest.extents}, tuple(joined)))


def refuse_outside_tiles(function: s.Function) -> s.Function:
    sequential = as_sequential(function)
    _Checker(sequential).block(sequential.body, Nest(), Facts())
    return function


class _Checker:
    def __init__(self, function: s.Function) -> None:
        self._guards, self._scratch = Guards(function.body), function.scratch
        self._suspects: dict[Var | Buffer, list[_Suspect]] = {}

    def block(self, block: s.Block, nest: Nest, facts: Facts) -> None:
        for stmt in block:
            if isinstance(stmt, s.TileOp):
                self._tile_operation(stmt, nest, facts)
            else:
                self._statement(stmt, nest, facts)
            if is_serial := isinstance(stmt, s.For | s.While):
                self._enter(stmt)
            for inner in blocks(stmt):
                within = nest.inside(stmt, inner)
                if isinstance(stmt, s.For) and _may_stop_early(inner):
                    within = within.assuming(build.equal(stmt.var, 0))
                self.block(inner, within, facts.counting(stmt.counters))
            if is_serial or isinstance(stmt, s.Parallel):
                self._leave(stmt, nest)
            if (goes_on := _goes_on([stmt])) is build.FALSE:
                return
            nest = nest if goes_on is build.TRUE else nest.assuming(goes_on)

    def _overwritten(self, loop: s.Stmt) -> set[Buffer]:
        """The buffers with suspects that a loop writes."""
        return buffers_written([loop]).intersection(self._suspects) if self._suspects else set()

    def _enter(self, loop: s.Stmt) -> None:
        """Only a serial loop's first iteration is sure to see what was in the buffers that it writes."""
        for memory in self._overwritten(loop):
            suspects = self._suspects.pop(memory)
            if isinstance(loop, s.For):
                first = Nest(dict(loop.counters), (build.equal(loop.var, 0),))
                self._hold(memory, (suspect.within(first) for suspect in suspects))

    def _leave(self, loop: s.Stmt, nest: Nest) -> None:
        """Forget the values that another iteration may overwrite."""

        def lasts(suspect: _Suspect) -> bool:
            assert suspect.held_in
            ended = {var: extent for var, extent in suspect.nest.extents.items() if var not in nest.extents}
            space = Iterations(s.Parallel(tuple(ended), tuple(ended.values()), s.Block()), nest.extents)
            return space.determined([suspect.held_in.origin]).issuperset(var for var, _ in loop.counters)

        for memory in self._overwritten(loop):
            writers = [stmt for stmt in walk([loop]) if any(box.buffer.memory is memory for box in stmt.writes)]
            if not all(map(_accumulates, writers)):
                is_plain = len(writers) == 1 and not isinstance(loop, s.While)
                self._hold(memory, filter(lasts, self._suspects[memory]) if is_plain else ())

    def _hold(self, name: Var | Buffer, suspects: Iterable[_Suspect]) -> None:
        kept = [suspect for suspect in suspects if len(suspect.nest.extents) <= _MOST_COUNTERS][:_MOST_SUSPECTS]
        self._suspects.pop(name, None)
        if kept:
            self._suspects[name] = kept

    def _statement(self, stmt: s.Stmt, nest: Nest, facts: Facts) -> None:
        def found_in(*exprs: Expr) -> list[_Suspect]:
            return [found for expr in exprs for found in self._in(expr, nest, facts, stmt.location)]

        if isinstance(stmt, s.Store | s.Atomic):
            element = s.Region(stmt.buffer, stmt.indices)
            self._refuse([*found_in(*stmt.indices), *_suspect(element, stmt.location, nest, facts)])
            self._store(element, found_in(stmt.value), nest, adds=isinstance(stmt, s.Atomic) and stmt.op != "store")
        elif isinstance(stmt, s.Let | s.ThreadReduce):
            self._hold(stmt.var, found_in(stmt.value))
        else:  # The value that a shuffle offers may be taken by no lane.
            self._refuse(found_in(*([stmt.source] if isinstance(stmt, s.Shuffle) else expressions(stmt))))

    def _tile_operation(self, op: s.TileOp, nest: Nest, facts: Facts) -> None:
        (target,) = op.writes
        if isinstance(op, s.Copy | s.Fill):  # What overhangs the target is dropped, so it need only be met.
            is_there = [region.in_range() for region in op.reads]
            for suspect in _suspect(target, op.location, nest.assuming(*is_there), facts):
                self._refuse(suspect.within(nest, condition) for condition in _misses(target))
        else:
            regions = (*op.reads, target)
            self._refuse(found for box in regions for found in _suspect(box, op.location, nest, facts))
        position = [Var(f"x{axis}") for axis in range(len(target.shape))]
        sources, across = _sources(op, position)
        nest = replace(nest, extents={**nest.extents, **dict(zip(position, target.shape, strict=True)), **across})
        suspects = list(self._in(op.value, nest, facts, op.location)) if isinstance(op, s.Fill) else []
        for box, at in sources:
            element = s.Region.of(box.load(at))
            suspects += self._held(element, nest)
            if isinstance(op, s.Copy) and _leaving_axes(box, facts):
                suspects += filter(self._problem, [_Suspect(element, box, op.location, nest)])
        self._store(s.Region.of(target.load(position)), suspects, nest, adds=False)

    def _store(self, element: s.Region, suspects: list[_Suspect], nest: Nest, *, adds: bool) -> None:
        buffer = element.buffer
        suspects = [suspect.within(nest, element.in_range()) for suspect in suspects]
        if buffer.space == "global":
            self._refuse(suspects if buffer.memory not in self._scratch else ())
        else:  # The checker takes a byte of packed values as sound, since one of them may be a margin.
            fresh = [] if buffer.is_packed else [replace(suspect, held_in=element) for suspect in suspects]
            self._hold(buffer.memory, [*(self._suspects.get(buffer.memory, ()) if adds else ()), *fresh])

    def _held(self, element: s.Region, nest: Nest) -> Iterator[_Suspect]:
        for suspect in self._suspects.get(element.buffer.memory, ()):
            if suspect.held_in and suspect.held_in.buffer is element.buffer:
                pairs = [(a, b) for a, b in zip(suspect.held_in.origin, element.origin, strict=True) if a is not b]
                carriers = suspect.carriers.union(*(index.variables for pair in pairs for index in pair))
                yield replace(suspect, carriers=carriers).within(nest, *(build.equal(*pair) for pair in pairs))

    def _in(self, expr: Expr, nest: Nest, facts: Facts, location: Location | None) -> Iterator[_Suspect]:
        if not expr.loads and self._suspects.keys().isdisjoint(expr.variables):
            return
        if isinstance(expr, Load):
            element = s.Region.of(expr)
            direct = _suspect(element, location, nest, facts)
            yield from (*filter(self._problem, direct), *self._held(element, nest))
        elif isinstance(expr, Var):
            yield from (suspect.within(nest) for suspect in self._suspects[expr])
        for operand, guards in _guarded_operands(expr):
            yield from self._in(operand, nest.assuming(*guards) if guards else nest, facts, location)

    def _refuse(self, suspects: Iterable[_Suspect]) -> None:
        for suspect in suspects:
            if problem := self._problem(suspect):
                remedy = "Make the tile larger or the loop shorter, or guard it with `if`."
                raise CompileError(problem, remedy, suspect.location)

    def _problem(self, suspect: _Suspect) -> str | None:
        """What to say of the first instance in which a region is sure to leave its tile."""
        region, whole, tile = suspect.region, suspect.whole, suspect.region.buffer
        nest = suspect.nest.assuming(*(build.less(0, n) for n in region.shape))
        for axis in _leaving_axes(region, Facts(dict(nest.extents))):
            start, extent, size = region.origin[axis], region.extents[axis], tile.shape[axis]
            first, length = whole.origin[axis], whole.extents[axis]
            if not (instances := self._guards.instances(nest, [start, extent, length], suspect.carriers)):
                continue
            is_outside = (instances(start) < 0) | (instances(start) + instances(extent) > instances(size))
            for row in np.flatnonzero(is_outside)[:1]:
                at = instances(first)[row]
                place = f"the slice {at}:{at + instances(length)[row]}" if axis in whole.axes else f"index {at}"
                used = (var for var in instances.counters if var in first.variables | length.variables)
                values = ", ".join(f"{var.name} = {instances(var)[row]}" for var in used)
                problem = f"{place} is outside axis {axis} of the {format_shape(tile.shape)} tile {tile.name}"
                return problem + (f", when {values}" if values else "")
        return None


def _suspect(region: s.Region, location: Location | None, nest: Nest, facts: Facts) -> list[_Suspect]:
    return [_Suspect(region, region, location, nest)] if _leaving_axes(region, facts) else []


def _leaving_axes(region: s.Region, facts: Facts) -> list[int]:
    """The axes along which a region is not proved to stay inside its tile."""
    spans = zip(region.origin, region.extents, region.buffer.shape, strict=True) if region.buffer.is_tile else ()
    return [
        axis
        for axis, (start, extent, size) in enumerate(spans)
        if facts.interval(start)[0] < 0 or not facts.proves_at_most(build.add(start, extent), size)
    ]


def _misses(region: s.Region) -> Iterator[Expr]:
    """Conditions under any of which all of a region is outside its buffer."""
    for start, extent, size in zip(region.origin, region.extents, region.buffer.shape, strict=True):
        yield from (build.at_most(size, start), build.at_most(build.add(start, extent), 0))


def _sources(op: s.TileOp, position: list[Var]) -> tuple[list[tuple[s.Region, list[Var]]], dict[Var, Expr]]:
    """Elements that one of a tile operation's results comes from, and the counter that runs over them."""
    k = Var("k")
    match op:
        case s.Copy() | s.Scan():
            return [(op.source, position)], {}
        case s.Reduce():
            old = [] if op.clear else [(op.target, position)]
            return [(op.source, [*position, k]), *old], {k: op.source.shape[-1]}
        case s.Gemm():
            old = [(op.c, position)] if op.clear is build.FALSE else []
            return [(op.a, [position[0], k]), (op.b, [k, position[1]]), *old], {k: op.a.shape[1]}
    return [], {}


def _accumulates(stmt: s.Stmt) -> bool:
    """Whether what a statement writes always depends on what was there."""

    def needs(expr: Expr, old: Load) -> bool:
        parts = (operand for operand, guards in _guarded_operands(expr) if not guards and old in operand.loads)
        return expr is old or any(needs(operand, old) for operand in parts)

    match stmt:
        case s.Store():
            return needs(stmt.value, Load(stmt.buffer, stmt.indices))
        case s.Atomic():
            return isinstance(stmt.op, Op)
        case s.Gemm():
            return stmt.clear is build.FALSE
    return isinstance(stmt, s.Reduce) and not stmt.clear


def _guarded_operands(expr: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
    """Each operand, with the conditions under which its value matters."""
    match expr:
        case Select(condition=test):
            return [(test, ()), (expr.if_true, (test,)), (expr.if_false, (build.negate(test),))]
        case Apply(op=Op.AND | Op.OR, args=(a, b)) if expr.dtype is BOOL:
            return [(own, (other if expr.op is Op.AND else build.negate(other),)) for own, other in ((a, b), (b, a))]
    return [(operand, ()) for operand in expr.operands]


def _may_stop_early(body: s.Block) -> bool:
    return any(isinstance(stmt, s.Break) for stmt in jumps(body)) or has_exit(body)


def _goes_on(block: s.Block | list[s.Stmt]) -> Expr:
    """A condition under which control is sure to reach the end of a block."""

    def passes(stmt: s.Stmt) -> Expr:
        if isinstance(stmt, s.If):
            return build.select(stmt.condition, _goes_on(stmt.then), _goes_on(stmt.otherwise))
        exits = not isinstance(stmt, s.Launch) and has_exit([stmt])
        return build.FALSE if exits or isinstance(stmt, s.Break | s.Continue) else build.TRUE

    return build.all_of(map(passes, block))


# Tells a run-time guard that may keep an index in range from one that only decides whether the code runs at all.
#
# `if i < n` may bound `tile[i]`. `if b < n` cannot, so a fault under it is as certain as one under no guard.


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
