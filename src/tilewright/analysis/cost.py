"""Counts what a program does, as it is stated: arithmetic, bytes to and from tensors, and roughly its instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tilewright.analysis.accesses import extreme
from tilewright.analysis.facts import Facts, walk_with_facts
from tilewright.analysis.roles import as_sequential
from tilewright.analysis.simplify import simplify, simplify_function
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Var
from tilewright.ir.operators import APPROXIMATE, Op
from tilewright.ir.printer import format_expr
from tilewright.ir.report import Report
from tilewright.ir.traversal import blocks, bound_variables, expressions, subexpressions, substitute, walk

Weight = Callable[[s.Stmt], Expr]


_INSTRUCTIONS = dict.fromkeys(APPROXIMATE, 30) | dict.fromkeys((Op.SIN, Op.COS, Op.TAN, Op.POW), 120)


def instruction_count(block: Iterable[s.Stmt]) -> int:
    """Roughly, for one copy of a block. An expression that appears twice is computed once."""
    statements = list(walk(block))
    nodes = (
        x for x in subexpressions(expr for stmt in statements for expr in expressions(stmt)) if not isinstance(x, Var)
    )
    return len(statements) + sum(_INSTRUCTIONS.get(node.op, 1) if isinstance(node, Apply) else 1 for node in nodes)


def measure_work(function: s.Function, report: Report) -> None:
    for launch, facts in walk_with_facts(simplify_function(as_sequential(function)).body, Facts()):
        if isinstance(launch, s.Launch):
            for_each_thread = _for_each_thread(launch)
            weights: dict[str, Weight] = {
                "flops": _flops,
                "bytes_read": lambda stmt: _tensor_bytes(dict.fromkeys(regions_read(stmt))),
                "bytes_written": lambda stmt: _tensor_bytes(stmt.writes),
            }
            totals = {name: total([launch], for_each_thread(weight), facts) for name, weight in weights.items()}
            report.measure(launch, blocks=figure(build.product(launch.extents)), **totals)


def work_of_call(function: s.Function, values: Mapping[Expr, Expr]) -> tuple[int | None, int]:
    """Operations, None if the data decides; and the bytes that must move: each element at most once each way."""
    function = simplify_function(replace(function, body=substitute(as_sequential(function).body, values)))
    weighers = {stmt: _for_each_thread(stmt) for stmt in walk(function.body) if isinstance(stmt, s.Launch)}
    owners = {stmt: weigher for launch, weigher in weighers.items() for stmt in walk(launch.body)}

    def count(weight: Weight) -> int | None:
        found = total(function.body, lambda stmt: owners[stmt](weight)(stmt) if stmt in owners else build.ZERO, Facts())
        return found if isinstance(found, int) else None

    def moved(tensor: Buffer, regions: Callable[[s.Stmt], Iterable[s.Region]]) -> int:
        size = figure(build.substitute(build.product([tensor.dtype.bytes, *tensor.shape]), values))
        traffic = count(lambda stmt: _tensor_bytes({box for box in regions(stmt) if box.buffer is tensor}))
        return min((amount for amount in (size, traffic) if isinstance(amount, int)), default=0)

    directions: list[Callable[[s.Stmt], Iterable[s.Region]]] = [regions_read, lambda stmt: stmt.writes]
    touched = {
        (box.buffer, regions)
        for stmt in owners
        for regions in directions
        for box in regions(stmt)
        if box.buffer.space == "global"
    }
    return count(_flops), sum(moved(tensor, regions) for tensor, regions in touched)


def _for_each_thread(launch: s.Launch) -> Callable[[Weight], Weight]:
    """Makes a weight count once for each thread, in the statements that the threads do not do as one."""
    uniformity = Uniformity.of(launch)
    together = {
        inner for stmt in walk(launch.body) if isinstance(stmt, s.Parallel | s.TileOp) for inner in walk([stmt])
    }
    own = {stmt for stmt in walk(launch.body) if isinstance(stmt, s.Atomic) or uniformity.varies(stmt)}
    own -= together
    return lambda weight: lambda stmt: build.mul(weight(stmt), launch.threads if stmt in own else 1)


def figure(count: Expr) -> int | str:
    count = simplify(count, Facts())
    return count.value if isinstance(count, Const) else format_expr(count)


def total(block: Iterable[s.Stmt], weight: Weight, facts: Facts) -> int | str:
    """The sum of a weight over every statement that runs. Loops and branches count at their heaviest."""
    statements = list(block)
    inner = frozenset(bound_variables(statements))
    data = {stmt.binds for stmt in walk(statements) if stmt.binds}
    is_known = True

    def most(count: Expr, facts: Facts) -> Expr:
        nonlocal is_known
        bound = extreme(Affine.of(count), 1, inner, facts)
        is_loose = bound is None or bound.constant >= 1 << 30 > Affine.of(count).constant  # From a type's range alone.
        is_known &= not is_loose and not count.variables & data
        return bound.expr if bound else build.ONE

    def of_block(block: Iterable[s.Stmt], facts: Facts) -> Expr:
        return sum((Affine.of(of_statement(stmt, facts)) for stmt in block), Affine({})).expr

    def of_statement(stmt: s.Stmt, facts: Facts) -> Expr:
        nonlocal is_known
        nested = [of_block(inside, facts.counting(stmt.counters)) for inside in blocks(stmt)]
        if all(count is build.ZERO for count in nested):
            return most(weight(stmt), facts)
        is_known &= not isinstance(stmt, s.While)
        each = simplify(build.maximum(nested[0], nested[-1]), facts)
        return build.add(weight(stmt), build.product([each, *(most(extent, facts) for _, extent in stmt.counters)]))

    count = of_block(statements, facts)
    return figure(count) if is_known else "depends on the data"


def _flops(stmt: s.Stmt) -> Expr:
    match stmt:
        case s.Gemm():
            return build.product([2, *stmt.a.shape, stmt.b.shape[1]])
        case s.Reduce() | s.Scan():
            return build.product(stmt.source.shape)
    parts = (part for part in subexpressions(expressions(stmt)) if isinstance(part, Apply))
    is_update = isinstance(stmt, s.Atomic) and isinstance(stmt.op, Op) and stmt.buffer.dtype.is_float
    return build.index(sum(part.dtype.is_float for part in parts) + is_update)


def _tensor_bytes(regions: Iterable[s.Region]) -> Expr:
    sizes = (build.product([box.buffer.dtype.bytes, *box.shape]) for box in regions if box.buffer.space == "global")
    return sum(map(Affine.of, sizes), Affine({})).expr
