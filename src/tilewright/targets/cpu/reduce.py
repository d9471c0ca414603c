"""Reductions along contiguous memory: vectors are combined first, and their lanes last."""

from __future__ import annotations

from contextlib import ExitStack
from functools import reduce as fold

from tilewright.ir.expressions import Var
from tilewright.ir.statements import Reduce
from tilewright.targets.cpu.expand_tiles import combined, reduced_element, starting_value, store_total
from tilewright.targets.cpu.lanes import LaneEvaluator, Scope
from tilewright.targets.llvm.builder import Val, Variable
from tilewright.targets.llvm.expressions import Evaluator

_CHAINS = 4  # Independent running totals, to cover the latency of an addition.


def emit_reduce(reduce: Reduce, scope: Scope) -> None:
    code, dtype, length = scope.code, reduce.target.buffer.dtype.working, reduce.source.shape[-1]
    total, value, step = Var("total", dtype), Var("value", dtype), Var("r")
    position = tuple(Var("x") for _ in reduce.target.shape)

    def combine(a: Val, b: Val) -> Val:
        return Evaluator(code, {total: a, value: b})(combined(reduce, total, value))

    with ExitStack() as loops:
        for var, extent in zip(position, reduce.target.shape, strict=True):
            scope.values[var] = loops.enter_context(code.count(scope(extent)))
            scope = scope.counting(var, extent)
        identity, lanes = scope(starting_value(reduce)), scope.lanes_for(length)
        chains = _CHAINS if scope.facts.interval(length)[1] >= 4 * _CHAINS * lanes else 1
        totals: list[Variable] = [code.variable(identity.splat(lanes)) for _ in range(chains)]
        for inner in scope.vectors(step, length):
            assert inner.lanes
            element = inner(reduced_element(reduce, (*position, step)))
            if inner.lanes.mask is not None:
                element = code.select(inner.lanes.mask, element, identity)
            # The totals take turns, which needs no unrolling.
            oldest, *others = (running.get() for running in totals)
            for running, new in zip(totals, [*others, combine(oldest, element)], strict=True):
                running.set(new)
        scope.values[total] = fold(combine, (running.get() for running in totals)).fold(combine)
        store, evaluator = store_total(reduce, position, total), LaneEvaluator(scope)
        evaluator.store(store.writes[0], evaluator(store.value))
