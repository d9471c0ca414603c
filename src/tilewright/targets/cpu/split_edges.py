"""Gives whole tiles a path with no bounds checks.

                                              if r + 127 < n:
    for i in parallel(128):                       for i in parallel(128): t[i] <- x[r + i]    (proved in range)
        t[i] <- x[r + i]              →       else:
                                                  for i in parallel(128): t[i] <- x[r + i]

The second loop stops at the edge if it only stores to one place that ends there. Otherwise a long one is cut in two.
A stencil's first and last vectors, which always reach over an edge, get loops of their own.
Where the rows lie irregularly, as in a gather, each row is tested for itself.
Always legal: both sides are the same loop, and the facts of the first let a target drop its checks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.accesses import extreme
from tilewright.analysis.facts import Facts, map_blocks_with_facts, walk_with_facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, buffers_written, may_leave, regions_read, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Var, static_value
from tilewright.ir.statements import Block, Declaration, For, Function, If, Let, Parallel, Prefetch, Stmt, Store
from tilewright.ir.traversal import allocated, bound_variables, substitute, walk

_MAX_TESTS = 64
_LONG_ROW, _WIDEST = 512, 32  # In elements.


def split_edges(function: Function, lanes: int) -> Function:
    def split(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            if not isinstance(stmt, Parallel):
                yield map_blocks_with_facts(stmt, facts, split)
            elif _gathers_rows(stmt, facts):
                row = replace(stmt, vars=stmt.vars[-1:], extents=stmt.extents[-1:])
                rows = replace(stmt, vars=stmt.vars[:-1], extents=stmt.extents[:-1])
                yield replace(rows, body=Block(_by_row(row, facts.counting(rows.counters), buffers_written([stmt]))))
            else:
                yield from (_versioned(part, facts) for part in _without_borders(stmt, lanes))

    return replace(function, body=Block(split(function.body, Facts())))


def _without_borders(loop: Parallel, lanes: int) -> Iterator[Parallel]:
    var, length = loop.vars[-1], static_value(loop.extents[-1]) or 0
    start, stop = 0, length
    for element in (box for stmt in walk(loop.body) for box in regions_read(stmt) if box.origin):
        form, size = Affine.of(element.origin[-1]), static_value(element.buffer.shape[-1])
        if form.terms.keys() == {var} and (step := form.terms[var]) > 0 and size:
            start, stop = max(start, -(form.constant // step)), min(stop, -((form.constant - size) // step))
    start, stop = start + -start % lanes, stop if stop == length else (min(stop, length - lanes // 2)) & -lanes
    if not 0 < length - (stop - start) <= min(3 * lanes, length // 2) or may_leave(loop.body):
        yield loop
        return
    for first, end in ((0, start), (start, stop), (stop, length)):
        if first < end:
            body = substitute(loop.body, {var: build.add(var, first)})
            yield replace(loop, extents=(*loop.extents[:-1], build.index(end - first)), body=body)


def _versioned(loop: Parallel, facts: Facts) -> Stmt:
    condition = build.all_of(_strictest(_conditions(loop, facts)))
    if condition is build.TRUE:
        return loop
    trimmed = _trimmed(loop, facts)
    ragged = _cut_at_edge(loop, facts) if trimmed.extents == loop.extents else [trimmed]
    return If(condition, Block([loop]), Block(ragged), location=loop.location)


def _steps_to_edge(index: Expr, size: Expr, var: Var) -> Expr:
    """The value of `var` at which the index reaches `size`. It still holds `var` unless the index steps by one."""
    return (Affine.of(size) - Affine.of(index) + Affine.of(var)).expr


def _cut_at_edge(loop: Parallel, facts: Facts) -> list[Stmt]:
    """A long row's whole vectors before the edge, which need no masks, and then the rest."""
    var, length, swept = loop.vars[-1], loop.extents[-1], bound_variables([loop])
    if (static_value(length) or 0) < _LONG_ROW or may_leave(loop.body):
        return [loop]
    for box in (box for stmt in loop.body for box in regions_read(stmt) if box.buffer.space == "global" and box.origin):
        left = _steps_to_edge(box.origin[-1], box.buffer.shape[-1], var)
        if not left.loads and left.variables.isdisjoint(swept) and facts.is_exact(left):
            whole = simplify(build.mul(build.floordiv(build.minimum(left, length), _WIDEST), _WIDEST), facts)
            start = build.maximum(whole, 0)
            rest = substitute(loop.body, {var: build.add(var, start)})
            outer = loop.extents[:-1]
            return [
                replace(loop, extents=(*outer, whole)),
                replace(loop, extents=(*outer, build.sub(length, start)), body=rest),
            ]
    return [loop]


def _trimmed(loop: Parallel, facts: Facts) -> Parallel:
    """Without the iterations past a tensor's end, where all that they would do is a store that is dropped."""
    statements, inner = list(walk(loop.body)), bound_variables([loop])
    stores = {box for stmt in statements for box in stmt.writes if box.buffer.space != "var"}
    is_plain = all(isinstance(stmt, Let | Declaration | Store | If | For | Prefetch) for stmt in statements)
    if (
        not is_plain
        or len(stores) != 1
        or not buffers_written(loop.body) <= {*allocated(loop.body), *(box.buffer for box in stores)}
    ):
        return loop
    (store,), extents = stores, dict(loop.counters)
    for index, size in zip(store.origin, store.buffer.shape, strict=True):
        for var in index.variables.intersection(loop.vars):
            left = _steps_to_edge(index, size, var)
            is_exact = facts.counting(loop.counters).is_exact(index) and facts.is_exact(left)
            if is_exact and not left.loads and not left.variables & inner:
                extents[var] = simplify(build.minimum(extents[var], left), facts)
    return replace(loop, extents=tuple(extents.values()))


def _gathers_rows(loop: Parallel, facts: Facts) -> bool:
    """Whether the last variable runs along a tensor's rows, which the others pick in a way that is not linear."""
    (*outer, last), inner = loop.vars, bound_variables(loop.body)
    if not outer or may_leave(loop.body) or any(isinstance(stmt, Parallel) for stmt in walk(loop.body)):
        return False
    for stmt, known in walk_with_facts([loop], facts):
        for element in (box for box in regions_touched(stmt) if box.buffer.space == "global" and box.origin):
            *leading, along = (Affine.of(index).step(last) for index in element.origin)
            unproved = (
                i
                for i, size in zip(element.origin, element.buffer.shape, strict=True)
                if not known.proves_in_range(i, size)
            )
            is_irregular = any(
                i.variables & inner or any(Affine.of(i).step(var) is None for var in outer) for i in unproved
            )
            if along == 1 and all(step == 0 for step in leading) and is_irregular:
                return True
    return False


def _by_row(row: Parallel, facts: Facts, written: set[Buffer]) -> Iterator[Stmt]:
    """What a row's elements all load alike is loaded first, so that it can be tested."""
    body, varying = list(row.body), bound_variables([row])
    while (
        body
        and isinstance(let := body[0], Let)
        and not let.value.variables & varying
        and not buffers_read([let]) & written
    ):
        varying.remove(let.var)
        yield body.pop(0)
    indices = (index for stmt in walk(body) for element in regions_touched(stmt) for index in element.origin)
    shared = (load for index in indices for load in index.loads if not load.variables & varying)
    names: dict[Expr, Var] = {
        load: Var("row", load.dtype)
        for load in shared
        if not any(x.buffer.memory in written or x.buffer.space == "var" for x in load.loads)
    }
    yield from (Let(name, load) for load, name in names.items())
    yield _versioned(replace(row, body=substitute(body, names)), facts)


def _strictest(tests: Iterable[tuple[Affine, Expr]]) -> list[Expr]:
    """Of conditions that differ by a constant, as an unrolled stencil's do, keeps the one that implies the rest."""
    kept: dict[frozenset[tuple[Expr, int]], tuple[int, Expr]] = {}
    for margin, test in tests:
        family = frozenset(margin.terms.items())
        if family not in kept or margin.constant < kept[family][0]:
            kept[family] = margin.constant, test
    return [test for _, test in kept.values()][:_MAX_TESTS]


def _conditions(loop: Parallel, outer: Facts) -> Iterator[tuple[Affine, Expr]]:
    """Tests, made once before the loop, that each settle a check which it would otherwise make for every element.

    Each comes after its margin, which is what it asks to be nonnegative.
    """
    swept = frozenset(bound_variables([loop]))
    for stmt, facts in walk_with_facts([loop], outer):
        for element in regions_touched(stmt):
            for index, size in zip(element.origin, element.buffer.shape, strict=True):
                form = Affine.of(index)
                from_data = index.loads or (index.variables & swept).difference(facts.extents)
                if from_data or facts.proves_in_range(index, size):
                    continue
                first, last = extreme(form, -1, swept, facts), extreme(form, 1, swept, facts)
                if first and last:
                    tests = [
                        simplify(test, outer) for test in (build.at_most(0, first.expr), build.less(last.expr, size))
                    ]
                    if build.FALSE not in tests:
                        margins = first, Affine.of(size) - last - 1
                        yield from (pair for pair in zip(margins, tests, strict=True) if pair[1] is not build.TRUE)
