"""Atomic updates of one place by a whole vector loop: vectors are combined in registers, and their lanes at the end."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Const, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, Parallel
from tilewright.ir.traversal import bound_variables, walk
from tilewright.targets.cpu.atomics import emit_atomic
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.llvm.expressions import apply
from tilewright.targets.llvm.values import Val

LONG_LOOP = 16  # In vectors.
_CHAINS = 4  # Independent accumulators, to cover the latency of an addition.


def reductions_in(loop: Parallel, var: Var) -> list[Atomic]:
    """The updates that every value of `var` makes to the same place, which nothing else in the loop touches."""
    inner = bound_variables(loop.body) | {var}
    touches = Counter(region.buffer.memory for stmt in walk(loop.body) for region in regions_touched(stmt))

    def is_plain_update(stmt: Atomic) -> bool:
        is_steady = not any(index.loads or index.variables & inner for index in stmt.indices)
        is_alone = stmt.buffer.is_tile and touches[stmt.buffer.memory] == 2 and not stmt.var
        return isinstance(stmt.op, Op) and is_steady and is_alone and stmt.buffer.dtype.working is stmt.buffer.dtype

    return [stmt for stmt in loop.body if isinstance(stmt, Atomic) and is_plain_update(stmt)]


class Accumulators:
    """The accumulators that stand in for one such update."""

    def __init__(self, update: Atomic, scope: Scope, lanes: int, length: int) -> None:
        assert isinstance(update.op, Op)
        self.update, self.op, self.dtype = update, update.op, update.buffer.dtype
        identity = scope(build.reduction_identity(self.op, self.dtype))
        width = scope.isa.lanes
        chains = max(1, _CHAINS * width // max(lanes, width)) if length >= LONG_LOOP * width else 1
        self.accumulators = [scope.code.variable(identity.splat(lanes)) for _ in range(chains)]
        self.missed = _Missed(self.op, self.dtype, scope, lanes) if is_float_extreme(self.op, self.dtype) else None

    def _combine(self, accumulator: Val, value: Val) -> Val:
        if self.op in (Op.MIN, Op.MAX):  # An accumulator is never NaN, so one comparison passes over a value that is.
            return value.max(accumulator) if self.op is Op.MAX else value.min(accumulator)
        return apply(self.op, self.dtype, accumulator, value)

    def add(self, scope: Scope) -> None:
        assert scope.lanes
        value, mask = scope(self.update.value), scope.lanes.mask
        value = value if mask is None else scope.code.select(mask, value, scope(build.neutral(self.op, self.dtype)))
        # The accumulators rotate, which needs no unrolling.
        oldest, *others = (running.get() for running in self.accumulators)
        for running, new in zip(self.accumulators, [*others, self._combine(oldest, value)], strict=True):
            running.set(new)
        if self.missed:
            self.missed.add(value)

    def finish(self, scope: Scope) -> None:
        accumulator = reduce(self._combine, (running.get() for running in self.accumulators)).fold(self._combine)
        if self.missed:
            accumulator = self.missed.with_zero(accumulator)
            accumulator = accumulator if isinstance(self.update, ReductionStep) else self.missed.with_nan(accumulator)
        scope.values[var := Var("accumulator", self.dtype)] = accumulator
        emit_atomic(replace(self.update, value=var), scope)


class _Missed:
    """What the comparisons of a running maximum or minimum miss: which zero came, and whether only NaN did."""

    def __init__(self, op: Op, dtype: DType, scope: Scope, lanes: int) -> None:
        self.code, (self.zero, self.word) = scope.code, winning_zero(op, dtype)
        self.least_bits = self.code.variable(self.code.const(self.word.limits[1], self.word, lanes))
        self.met_number = self.code.variable(self.code.const(0, self.word, lanes))

    def add(self, value: Val) -> None:
        self.least_bits.set(self.least_bits.get().min(value.bits_as(self.word)))
        self.met_number.set(self.met_number.get() | -value.eq(value).to(self.word))

    def with_zero(self, accumulator: Val) -> Val:
        signed = self.code.variable(accumulator)
        with self.code.when(accumulator.eq(0), likely=False):
            signed.set(
                self.code.select(self.least_bits.get().eq(self.word.limits[0]).any(), self.zero.value, accumulator)
            )
        return signed.get()

    def with_nan(self, accumulator: Val) -> Val:
        """In place of the identity, which would replace an element that is NaN."""
        return self.code.select(self.met_number.get().ne(0).any(), accumulator, math.nan)


# A running maximum or minimum of floats, in two instructions a step.
#
# One plain comparison passes over a NaN if the accumulator is never one, but cannot tell the zeros apart. So the
# values' bits have a running minimum too, as integers of a type in which the winning zero is the lowest: +0 as
# unsigned, -0 as signed.


@dataclass(frozen=True, eq=False)
class ReductionStep(Atomic):
    """An update of an accumulator that starts at the identity. A maximum or minimum is then never NaN."""


def is_float_extreme(op: object, dtype: DType) -> bool:
    return dtype.is_float and op in (Op.MIN, Op.MAX)


def winning_zero(op: Op, dtype: DType) -> tuple[Const, DType]:
    """The zero that beats the other, and the integer type whose lowest value has its bits."""
    zero, kind = (0.0, "uint") if op is Op.MAX else (-0.0, "int")
    return build.const(zero, dtype), BY_NAME[f"{kind}{dtype.bits}"]
