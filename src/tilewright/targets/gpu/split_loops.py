"""Gives the iterations of a GEMM's loop that need no mask a loop of their own.

                                                            for k in range(m):                     where 64 * m <= r
    for k in range(n):                                          gemm(q, keys, s, clear=True)
        s[i, j] <- select(64 * k + j <= r + i, 0, -inf)  →  for k in range(m, n):
        gemm(q, keys, s)                                        s[i, j] <- select(64 * k + j <= r + i, 0, -inf)
                                                                gemm(q, keys, s)

A mask is a condition that steers a write to a fragment. Each of its comparisons that is linear in the counter has one
outcome over a range of iterations. Legal for any loop with no `break`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.accesses import extreme
from tilewright.analysis.facts import MOST_TRIPS, Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify, simplify_block
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL, INDEX, INT32
from tilewright.ir.effects import buffers_touched, jumps
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Select, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import bound_variables, renewed, subexpressions, substitute, walk
from tilewright.passes.fold_clears import fold_clears_in
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import TiledGemm


def split_masked_loops(body: s.Block, context: Context) -> s.Block:
    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for stmt in block:
            yield from _split(stmt, facts, context) if isinstance(stmt, s.For) and _is_main_loop(stmt) else [stmt]

    return rewrite_blocks(body, context.facts, rule)


def _is_main_loop(loop: s.For) -> bool:
    """An innermost pipelined one, with a GEMM and no `break`."""
    if loop.num_stages is None:
        return False
    inner = (stmt for stmt in walk(loop.body) if isinstance(stmt, s.For) and stmt.num_stages is not None)
    has_gemm = any(isinstance(stmt, TiledGemm) for stmt in walk(loop.body))
    return has_gemm and not any(inner) and not any(isinstance(jump, s.Break) for jump in jumps(loop.body))


def _unmasked(loop: s.For, facts: Facts, context: Context) -> tuple[dict[Expr, Expr], list[tuple[Expr, Expr]]]:
    """The masks' comparisons with their outcomes, and ranges of iterations. In all of those at once, they have them."""
    outcomes, ranges = dict[Expr, Expr](), list[tuple[Expr, Expr]]()
    swept = frozenset(x for x in (*bound_variables([loop]), *context.uniformity.varying) if isinstance(x, Var))
    # An outcome replaces every use of its comparison, so it cannot rest on the branches around one of them.
    inside = facts.counting(counter for stmt in walk([loop]) for counter in stmt.counters)
    for stmt in walk(loop.body):
        for condition, wanted in (test for test in _tests(stmt) if loop.var in test[0].variables):
            for comparison, outcome in _comparisons(condition, wanted):
                found = [_range(margin, loop, swept, inside) for margin in _margins(comparison, outcome)]
                if all(found) and not depends_on(comparison, context.uniformity.varying):
                    outcomes.setdefault(comparison, build.const(outcome, BOOL))
                    ranges += filter(None, found)
    return outcomes, ranges


def _tests(stmt: s.Stmt) -> Iterator[tuple[Expr, bool]]:
    """The conditions that, by one outcome, keep a constant or a branch's stores out of a fragment."""
    if isinstance(stmt, s.If) and not any(isinstance(inner, TiledGemm) for inner in walk([stmt])):
        spaces = {buffer.space for buffer in buffers_touched([stmt])}
        if "fragment" in spaces and spaces <= {"fragment", "local", "var"}:
            yield stmt.condition, _masking(stmt.otherwise) > _masking(stmt.then)
    elif isinstance(stmt, s.Let) or (isinstance(stmt, s.Store) and stmt.buffer.space == "fragment"):
        for choice in (part for part in subexpressions([stmt.value]) if isinstance(part, Select)):
            is_value = choice.dtype is not BOOL and not (isinstance(stmt, s.Let) and stmt.var.dtype is INDEX)
            is_loaded = any(load.buffer.space == "global" for load in choice.if_true.loads)
            if is_value and not is_loaded and _fill(choice.if_false) != _fill(choice.if_true):
                yield choice.condition, _fill(choice.if_false) > _fill(choice.if_true)


def _fill(value: Expr) -> float:
    """How much a value looks like a mask's: a constant, and of two the larger in magnitude."""
    return abs(value.value) if isinstance(value, Const) else -1


def _masking(side: s.Block) -> float:
    return max((_fill(stmt.value) for stmt in walk(side) if isinstance(stmt, s.Store)), default=-2)


def _comparisons(condition: Expr, outcome: bool) -> Iterator[tuple[Apply, bool]]:
    match condition:
        case Apply(op=Op.NOT, args=(inner,)):
            yield from _comparisons(inner, not outcome)
        case Apply(op=Op.AND | Op.OR):
            yield from (found for part in condition.args for found in _comparisons(part, outcome))
        case Select():
            yield from (found for part in condition.operands for found in _comparisons(part, outcome))
        case Apply(op=Op.LT | Op.LE, args=(a, _)) if a.dtype in (INDEX, INT32) and not condition.loads:
            yield condition, outcome


def _margins(comparison: Apply, outcome: bool) -> list[tuple[Expr, Expr]]:
    """Pairs of indices. Where each first is at most its second, the comparison has that outcome, and nothing wraps."""
    narrow: list[Expr] = []

    def exact(expr: Expr) -> Expr:
        if isinstance(expr, Cast) and expr.value.dtype is INT32:
            narrow.append(whole := congruent(expr.value))
            return whole
        is_of_indices = all(operand.dtype is INDEX for operand in expr.operands)
        return build.with_operands(expr, tuple(map(exact, expr.operands))) if is_of_indices else expr

    def congruent(expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op in (Op.ADD, Op.SUB, Op.MUL):
            return build.apply(expr.op, *map(congruent, expr.args))
        return exact(expr.value) if isinstance(expr, Cast) and expr.value.dtype is INDEX else build.cast(expr, INDEX)

    low, high = (exact(build.cast(side, INDEX)) for side in comparison.args[:: 1 if outcome else -1])
    lowest, highest = map(build.index, INT32.limits)
    in_range = (pair for whole in narrow for pair in ((lowest, whole), (whole, highest)))
    return [(build.add(low, int((comparison.op is Op.LT) == outcome)), high), *in_range]


def _range(pair: tuple[Expr, Expr], loop: s.For, swept: frozenset[Var], facts: Facts) -> tuple[Expr, Expr] | None:
    """The iterations in which the first is at most the second, whatever values the other `swept` variables have."""
    if facts.proves_at_most(*pair):
        return build.ZERO, loop.extent
    margin = Affine.of(pair[1]) - Affine.of(pair[0])
    if (step := margin.step(loop.var)) is None or not all(map(facts.is_exact, pair)):
        return None
    least = extreme(margin - Affine.of(loop.var) * step, -1, swept, facts)
    if least is None or max(map(abs, facts.form_interval(least))) > 1 << 62:
        return None
    if not step:
        return build.ZERO, build.select(build.at_most(0, least.expr), loop.extent, build.ZERO)
    edge = build.floordiv(least.expr, abs(step))
    return (build.sub(0, edge), loop.extent) if step > 0 else (build.ZERO, build.add(edge, 1))


def _split(loop: s.For, facts: Facts, context: Context) -> list[s.Stmt]:
    trips = simplify(build.clamp(loop.extent, 0, MOST_TRIPS), facts)
    outcomes, ranges = _unmasked(replace(loop, extent=trips), facts, context)
    starts, stops = ([*dict.fromkeys(simplify(pair[side], facts) for pair in ranges)] for side in (0, 1))
    first = simplify(build.clamp(build.balanced(Op.MAX, starts, build.ZERO), 0, trips), facts)
    last = simplify(build.maximum(build.minimum(build.balanced(Op.MIN, stops, trips), trips), first), facts)
    if not outcomes or facts.proves_at_most(last, first):
        return [loop]
    context.report.note(loop, "split", "the iterations that mask nothing have a loop of their own")
    plain = fold_clears_in(simplify_block(substitute(loop.body, outcomes), facts.counting(loop.counters)))

    def between(start: Expr, stop: Expr, body: s.Block) -> s.Stmt:
        count = simplify(build.sub(stop, start), facts)
        shifted = substitute(body, {loop.var: build.add(loop.var, start)}) if start is not build.ZERO else body
        return renewed(s.Block([replace(loop, extent=count, body=shifted)]))[0]

    unmasked = between(first, last, plain)
    if first is build.ZERO:
        return [unmasked] if last is trips else [unmasked, between(last, trips, loop.body)]
    # One copy of the masked loop serves both ends.
    is_late = build.equal(end := Var("end"), 1)
    masked = between(build.select(is_late, last, build.ZERO), build.select(is_late, trips, first), loop.body)
    return [s.For(end, build.index(2), s.Block([masked, s.If(build.negate(is_late), s.Block([unmasked]))]))]
