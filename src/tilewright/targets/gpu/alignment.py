"""What a variant assumes of its arguments, and the alignment of accesses that follows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tilewright.analysis.divisibility import Divisors, divisor
from tilewright.analysis.facts import Facts
from tilewright.analysis.instances import conjuncts
from tilewright.analysis.simplify import simplify
from tilewright.analysis.uniformity import depends_on
from tilewright.caching import cached_property
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Select, Var, static_shape
from tilewright.ir.operators import Op
from tilewright.ir.statements import Attach, Function, Let
from tilewright.ir.traversal import walk

VECTOR_BYTES = 16
SHORT_REACH = 1 << 31


@dataclass(frozen=True)
class Variant:
    """The default is the fast one: no overlap, and every tensor and size as `Assumptions` would have it.

    Where the only overlap is of tensors that are the same array, `aliases` pairs each with one that stands for it.
    """

    overlapping: bool = False
    irregular: frozenset[Buffer | Var] = frozenset()
    aliases: tuple[tuple[Buffer, Buffer], ...] = ()
    needs_64_bit_offsets: bool = False
    """Some tensor spans `SHORT_REACH` bytes or more."""


class Assumptions:
    """Tensors start on 16 bytes, and so do their rows: some sizes are `multiples`, and some strides are `units`."""

    def __init__(self, function: Function) -> None:
        self.tensors = function.tensors
        self.multiples: dict[Var, int] = {}
        strides = {
            tensor: build.tensor_strides(tensor) for tensor in self.tensors if tensor.shape and not tensor.is_unaligned
        }
        lasts = dict.fromkeys(steps[-1] for steps in strides.values() if build.ONE not in steps)
        self.units = [size for size in function.sizes if size in lasts]
        for tensor, steps in strides.items():
            inner = max(axis for axis, step in enumerate(steps) if step is build.ONE or build.ONE not in steps)
            extents = (tensor.shape[inner], *steps[:inner], *steps[inner + 1 :])
            per_vector = VECTOR_BYTES // tensor.dtype.bytes * (2 if tensor.is_packed else 1)
            uncertain = [extent for extent in extents if divisor(extent) % per_vector]
            for size in function.sizes:
                if size not in self.units and any(size in extent.variables for extent in uncertain):
                    self.multiples[size] = max(self.multiples.get(size, 1), per_vector)

    def general_variant(self, overlapping: bool) -> Variant:
        """The variant that assumes none of this."""
        return Variant(overlapping, frozenset([*self.tensors, *self.multiples, *self.units]), needs_64_bit_offsets=True)


class Alignment:
    def __init__(self, function: Function, variant: Variant) -> None:
        assumptions, self._body, self._irregular = Assumptions(function), function.body, variant.irregular
        multiples = {size: n for size, n in assumptions.multiples.items() if size not in variant.irregular}
        self.divisor = Divisors(multiples, lambda var: self._values.get(var))
        self._units: dict[Expr, Expr] = {unit: build.ONE for unit in assumptions.units if unit not in variant.irregular}
        self._short = set() if variant.needs_64_bit_offsets else set(assumptions.tensors)

    @cached_property
    def _loose(self) -> set[Buffer | Var]:
        return {*self._irregular, *(stmt.buffer for stmt in walk(self._body) if isinstance(stmt, Attach))}

    @cached_property
    def _values(self) -> dict[Var, Expr]:
        return {stmt.var: stmt.value for stmt in walk(self._body) if isinstance(stmt, Let)}

    def is_aligned(self, buffer: Buffer) -> bool:
        return buffer.memory not in self._loose and not buffer.memory.is_unaligned

    def is_short(self, tensor: Buffer) -> bool:
        """Whether no stride is negative, and every element lies within `SHORT_REACH` bytes of the first."""
        shape, strides = static_shape(tensor.shape), static_shape(self.strides(tensor))
        if shape is None or strides is None:
            return tensor.memory in self._short
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return min(strides, default=0) >= 0 and (last + 1) * tensor.dtype.bytes < SHORT_REACH

    def strides(self, buffer: Buffer) -> tuple[Expr, ...]:
        return tuple(self._units.get(stride, stride) for stride in build.tensor_strides(buffer))

    def contiguous_axis(
        self, buffer: Buffer, indices: tuple[Expr, ...], lane: Var, varying: Collection[object]
    ) -> int | None:
        """The axis along which `lane` steps from each element to the next in memory, in an aligned buffer."""
        steps = [Affine.of(index).step(lane) for index in indices]
        if steps.count(1) != 1 or steps.count(0) != len(steps) - 1 or not self.is_aligned(buffer):
            return None
        is_unit = self.strides(buffer)[steps.index(1)] is build.ONE
        return steps.index(1) if is_unit and not any(depends_on(index, varying) for index in indices) else None

    def width(
        self, buffer: Buffer, indices: tuple[Expr, ...], lane: Var, count: int, varying: Collection[object]
    ) -> int:
        """How many of `count` lanes one access serves. `varying` are the other names whose values differ by lane."""
        if (axis := self.contiguous_axis(buffer, indices, lane, varying)) is None:
            return 1
        starts = tuple((Affine.of(at) - Affine.of(lane) * int(n == axis)).expr for n, at in enumerate(indices))
        parts = (
            self.divisor(at) * self.divisor(stride) for at, stride in zip(starts, self.strides(buffer), strict=True)
        )
        widest = math.gcd(count, VECTOR_BYTES // buffer.dtype.bytes)
        width = math.gcd(widest, *parts)
        # A tensor's axes may make up for each other.
        while (
            buffer.space == "global" and width < widest and self.misalignment(buffer, starts, 2 * width) is build.ZERO
        ):
            width *= 2
        return width

    def misalignment(self, tensor: Buffer, indices: tuple[Expr, ...], count: int) -> Expr:
        """How many elements lie between an element and the last multiple of `count`, a power of two, before it."""
        pairs = zip(indices, self.strides(tensor), strict=True)
        size = sum((bytes_along(Affine.of(index), stride, tensor) for index, stride in pairs), Affine({}))
        offset, _ = size.split(tensor.dtype.bytes)
        rest = self._congruent(Affine.of(simplify(offset.expr, Facts())), count)
        factors = {atom: n % count for atom, n in rest.terms.items() if n * self.divisor(atom) % count}
        return build.floormod(Affine(factors, rest.constant % count).expr, count)

    def _congruent(self, form: Affine, count: int) -> Affine:
        """The same modulo `count`, without the remainders that make no difference to that."""
        for atom, factor in form.terms.items():
            match atom:
                case Apply(op=Op.FLOORMOD, args=(x, Const(value=by))) if by > 0 and factor * by % count == 0:
                    return self._congruent(form + (Affine.of(x) - Affine.of(atom)) * factor, count)
        return form

    def is_same_for(self, condition: Expr, lane: Var, count: int, varying: Collection[object]) -> bool:
        """Whether a condition holds for all of an aligned run of `count` lanes, or for none."""
        if count == 1 or not depends_on(condition, {lane, *varying}):
            return True
        match condition:
            case Apply(op=Op.AND | Op.OR | Op.NOT) | Select():
                return all(self.is_same_for(part, lane, count, varying) for part in condition.operands)
            case Apply(op=Op.LT | Op.LE, args=(a, b)) if a.dtype is INDEX and not depends_on(condition, varying):
                gap = Affine.of(b) - Affine.of(a) + int(condition.op is Op.LE)
                if (step := gap.step(lane)) in (1, -1):
                    return self.divisor((gap - Affine.of(lane) * step - int(step == 1)).expr) % count == 0
        return False


def bytes_along(index: Affine, stride: Expr, tensor: Buffer) -> Affine:
    """A run-time stride multiplies each term apart, so that what a loop leaves alone can be hoisted."""
    terms = (Affine.of(build.mul(atom, stride)) * factor for atom, factor in index.terms.items())
    return sum(terms, Affine.of(stride) * index.constant) * tensor.dtype.bytes


def unwrapped(
    exprs: Iterable[Expr], lane: Var, varying: Collection[object] = ()
) -> tuple[tuple[Expr, ...], list[Expr]]:
    """Indices as they are where they do not wrap around, as in a peeled row; and the conditions under which they do.

    If a condition fails for the first and the last of some lanes, it fails for all of them.
    """
    wraps: dict[Expr, None] = {}

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Select) and expr.if_false is build.ZERO and _is_monotonic(expr.condition, lane, varying):
            wraps[expr.condition] = None
            return build.ZERO
        return expr

    return tuple(map(build.rewriter(rule), exprs)), list(wraps)


def is_interval(condition: Expr, lane: Var, varying: Collection[object]) -> bool:
    """Whether a condition that holds for two lanes holds for those between, if no index wraps around there."""
    (straight,), _ = unwrapped([condition], lane, varying)
    parts = conjuncts([straight])
    return all(_is_monotonic(part, lane, varying) or not depends_on(part, {lane, *varying}) for part in parts)


def _is_monotonic(condition: Expr, lane: Var, varying: Collection[object]) -> bool:
    """Whether it changes with `lane`, and at most once."""
    match condition:
        case Apply(op=Op.NOT, args=(opposite,)):
            return _is_monotonic(opposite, lane, varying)
        case Apply(op=Op.LT | Op.LE, args=(a, b)) if a.dtype is INDEX and not depends_on(condition, varying):
            return (Affine.of(b) - Affine.of(a)).step(lane) in (1, -1)
    return False
