"""The conditions on a call's arguments, as expressions of what is measured of each tensor.

The native entries compile them, `BoundCall` evaluates them, and a GPU's replay tests again those that depend on
addresses. They also say what is wrong when one fails, and how the arguments overlap, and so which variant runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tilewright.analysis.dependences import may_be_alike
from tilewright.caching import cached_property
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.evaluation import python_function
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Var
from tilewright.ir.operators import Op

if TYPE_CHECKING:
    from tilewright.targets.host.signature import Signature

Aliases = tuple[tuple[Buffer, Buffer], ...]
"""Arguments that are the same array, in any shape: each with the one that stands for it."""

Value = TypeVar("Value")
Text = list[str | Expr]
"""A message, in which each expression stands for its value."""

DISJOINT, ARBITRARY = 0, 1
"""Two values of `Guards.aliasing`. Every other is a mask, with a bit for each pair that is the same array."""
_MOST_PAIRS = 60


class Measures:
    """The variables for one tensor argument. They are all zero for one that is None.

    Its bytes lie from `start` up to `end`, which are zero if it is empty. `strides` count elements. It is irregular if
    it is not aligned to its elements, or if it is written and may overlap itself.
    """

    def __init__(self, tensor: Buffer) -> None:
        self.tensor = tensor
        self.is_given, self.is_irregular = Var("is_given", BOOL), Var("is_irregular", BOOL)
        self.start, self.end = Var("start"), Var("end")
        self.shape, self.strides = (tuple(Var(name) for _ in tensor.shape) for name in ("size", "stride"))

    @property
    def variables(self) -> tuple[Var, ...]:
        return self.is_given, self.is_irregular, self.start, self.end, *self.shape, *self.strides

    @property
    def byte_strides(self) -> list[Expr]:
        return [build.mul(stride, self.tensor.dtype.bytes) for stride in self.strides]

    def width(self, period: Expr) -> Expr:
        """The bytes that it covers within each period, counted from its start."""
        width: Expr = build.index(self.tensor.dtype.bytes)
        for size, stride in zip(self.shape, self.byte_strides, strict=True):
            is_whole = build.equal(build.floormod(stride, period), 0)
            width = build.add(width, build.select(is_whole, build.ZERO, build.mul(build.sub(size, 1), stride)))
        return width


@dataclass(frozen=True)
class Guard:
    """`subject` is what the message names besides the tensor: a size, or the other tensor."""

    holds: Expr
    kind: Literal["size", "shape", "strides", "even", "apart"]
    tensor: Buffer
    subject: Expr | Buffer | None = None


class Guards:
    """`sizes` binds the function's sizes in order, after which `checks` must all hold.

    Where the caller passes the outputs too, each must be like one that a call allocates: in memory of its own.
    """

    def __init__(self, signature: Signature, *, takes_outputs: bool = False) -> None:
        self._signature = signature
        given = signature.function.params if takes_outputs else signature.inputs
        self.measures = {param: Measures(param) for param in given if isinstance(param, Buffer)}
        self.sizes: list[tuple[Var, Expr]] = []
        self._known: dict[Var, Expr] = {}
        self.checks = [*self._solve_sizes(), *self._whole_bytes(), *self._geometry(), *self._separation()]

        touched = [tensor for tensor in self.measures if tensor in signature.touched]
        inputs = [tensor for tensor in touched if tensor not in signature.outputs]
        pairs = [pair for pair in combinations(inputs, 2) if signature.written.intersection(pair)]
        alike = [(a, b) for a, b in pairs if may_be_alike(a, b) or _may_be_reshaped(a, b)]
        self._bits = {pair: 2 << number for number, pair in enumerate(alike[:_MOST_PAIRS])}
        self._pairs = pairs
        self.is_irregular = _any([self.measures[tensor].is_irregular for tensor in touched])
        self.may_overlap = _any([self._ranges_meet(*pair) for pair in pairs])
        """A quick test, which holds wherever `aliasing` is not `DISJOINT`."""

    @cached_property
    def aliasing(self) -> Expr:
        """How the written tensors overlap the others."""
        meets = {pair: self._meet(*pair) for pair in self._pairs}
        harmless = {pair: build.all_of([self._are_same(*pair), build.negate(self.is_irregular)]) for pair in self._bits}
        arbitrary = [build.all_of([meets[pair], build.negate(harmless.get(pair, build.FALSE))]) for pair in meets]
        bits = [build.select(meets[pair], build.index(bit), build.ZERO) for pair, bit in self._bits.items()]
        return build.select(_any(arbitrary), build.index(ARBITRARY), build.balanced(Op.OR, bits, build.ZERO))

    def aliases(self, aliasing: int) -> Aliases:
        """A written tensor stands for those that are the same array. Arbitrary overlap has no aliases."""
        pairs = {frozenset(pair) for pair, bit in self._bits.items() if aliasing & bit}
        shared = [tensor for tensor in self.measures if any(tensor in pair for pair in pairs)]
        shared.sort(key=lambda tensor: tensor not in self._signature.written)
        firsts = {a: next(b for b in shared if a is b or {a, b} in pairs) for a in shared}
        return tuple((a, b) for a, b in firsts.items() if a is not b)

    def aliasing_of(self, aliases: Aliases) -> int:
        """The inverse of `aliases`."""
        array = dict(aliases)
        return sum(bit for (a, b), bit in self._bits.items() if array.get(a, a) is array.get(b, b))

    def complaint(self, guard: Guard, is_known: Callable[[Expr], bool] = lambda extent: True) -> tuple[Text, Text]:
        """What was expected of a guard's tensor, and what came."""
        tensor, subject = guard.tensor, guard.subject
        if guard.kind == "even":
            assert isinstance(subject, Expr)
            return [f"an even {subject}, as two values share a byte"], [subject]
        if isinstance(subject, Buffer):
            return [f"memory apart from `{subject.name}`'s"], ["an array that overlaps it"]
        actual = self.measures[tensor]
        if guard.kind == "size":
            (solution,) = (solution for solution in self._signature.solutions if solution.size is subject)
            size, entry = solution.size, solution.entry
            kind, found = ("stride", actual.strides) if entry.is_stride else ("size", actual.shape)
            most = (size.limits or INDEX.limits)[1]
            return [f"{kind} {entry.expected} on axis {entry.axis}, with {size} from 0 to {most}"], [found[entry.axis]]
        is_shape = guard.kind == "shape"
        wanted, found = (tensor.shape, actual.shape) if is_shape else (build.tensor_strides(tensor), actual.strides)
        return [f"{guard.kind} ", *extents_text(wanted, is_known)], tuple_text([[value] for value in found])

    def describe_overlap(self, measured: Sequence[Any]) -> str:
        """What keeps a call from the fast variant, given a value for each of `parameters`."""
        faults = {f"`{a.name}` and `{b.name}` overlap": self._meet(a, b) for a, b in self._pairs}
        for tensor in self._signature.touched.intersection(self.measures):
            faults[f"`{tensor.name}` overlaps itself or is not aligned"] = self.measures[tensor].is_irregular
        holds = python_function(self.parameters, list(faults.values()))(*measured)
        return ", and ".join(sorted(compress(faults, holds)))

    @cached_property
    def parameters(self) -> list[Var]:
        """The scalar arguments, and then each tensor's measures."""
        scalars = (param for param in self._signature.inputs if isinstance(param, Var))
        return [*scalars, *(var for measures in self.measures.values() for var in measures.variables)]

    @cached_property
    def evaluate(self) -> Callable[..., tuple[Any, ...]]:
        """From `parameters`: `aliasing`, `is_irregular`, each size and whether it is known, and each check."""
        sizes = (result for size, _ in self.sizes for result in (size, self._known[size]))
        results = [self.aliasing, self.is_irregular, *sizes, *(guard.holds for guard in self.checks)]
        return python_function(self.parameters, results, self.sizes)

    def _is_given(self, tensor: Buffer) -> Expr:
        return self.measures[tensor].is_given if tensor in self._signature.optional else build.TRUE

    def _knows(self, extent: Expr) -> Expr:
        """Whether the tensors that supply an extent's sizes were all given."""
        return build.all_of(known for size, known in self._known.items() if size in extent.variables)

    def _solve_sizes(self) -> Iterator[Guard]:
        for solution in self._signature.solutions:
            entry, size, measures = solution.entry, solution.size, self.measures[solution.entry.tensor]
            assert size.limits
            known = self._known[size] = build.all_of([self._is_given(entry.tensor), self._knows(solution.rest)])
            measured = (measures.strides if entry.is_stride else measures.shape)[entry.axis]
            multiple = build.sub(build.mul(measured, solution.scale), solution.rest)
            value = build.floordiv(multiple, solution.factor)
            self.sizes.append((size, build.select(known, value, build.ZERO)))
            is_exact = build.equal(build.mul(value, solution.factor), multiple)
            fits = [is_exact, build.at_most(size.limits[0], value), build.at_most(value, size.limits[1])]
            yield Guard(_implies([known], build.all_of(fits)), "size", entry.tensor, size)

    def _whole_bytes(self) -> Iterator[Guard]:
        for tensor in self._signature.function.tensors:
            for extent in (*tensor.shape[-1:], *(tensor.strides or ())):
                if values := values_counted(tensor, extent):
                    is_even = build.equal(build.floormod(values, 2), 0)
                    yield Guard(
                        _implies([self._is_given(tensor), self._knows(values)], is_even), "even", tensor, values
                    )

    def _geometry(self) -> Iterator[Guard]:
        for tensor, actual in self.measures.items():
            for size, extent in zip(actual.shape, tensor.shape, strict=True):
                applies = [self._is_given(tensor), self._knows(extent)]
                yield Guard(_implies(applies, build.equal(size, extent)), "shape", tensor)
            for size, step, stride in zip(actual.shape, actual.strides, build.tensor_strides(tensor), strict=True):
                matters = [self._knows(stride), build.less(0, actual.end), build.less(1, size)]
                yield Guard(_implies(matters, build.equal(step, stride)), "strides", tensor)

    def _separation(self) -> Iterator[Guard]:
        for source, target, keeps_index in self._signature.function.unstaged_copies:
            if source in self.measures and target in self.measures:
                is_in_place = self._are_laid_alike(source, target) if keeps_index else build.FALSE
                yield Guard(_implies([self._meet(source, target)], is_in_place), "apart", target, source)
        outputs = [tensor for tensor in self._signature.outputs if tensor in self.measures]
        others = [tensor for tensor in self.measures if tensor in self._signature.touched and tensor not in outputs]
        for output in outputs:
            for other in others:
                yield Guard(build.negate(self._meet(output, other)), "apart", output, other)
            others.append(output)

    def _ranges_meet(self, first: Buffer, second: Buffer) -> Expr:
        a, b = self.measures[first], self.measures[second]
        return build.all_of([build.less(a.start, b.end), build.less(b.start, a.end)])

    def _meet(self, first: Buffer, second: Buffer) -> Expr:
        """Strided tensors may interleave, as the halves of a matrix's rows do: modulo some stride, they are apart."""
        a, b, apart = self.measures[first], self.measures[second], []
        for stride in (*a.byte_strides, *b.byte_strides) if first.strides and second.strides else ():
            period = build.maximum(stride, 1)
            gap = build.floormod(build.sub(b.start, a.start), period)
            fits = build.at_most(a.width(period), gap), build.at_most(build.add(gap, b.width(period)), period)
            apart.append(build.all_of(fits))
        return build.all_of([self._ranges_meet(first, second), build.negate(_any(apart))])

    def _are_laid_alike(self, first: Buffer, second: Buffer) -> Expr:
        a, b = self.measures[first], self.measures[second]
        return build.all_of(map(build.equal, (a.start, *a.byte_strides), (b.start, *b.byte_strides)))

    def _are_same(self, first: Buffer, second: Buffer) -> Expr:
        """Tensors that cannot be alike are row-major, and need only have the same bytes."""
        if not may_be_alike(first, second):
            a, b = self.measures[first], self.measures[second]
            return build.all_of([build.equal(a.start, b.start), build.equal(a.end, b.end)])
        shapes = map(build.equal, self.measures[first].shape, self.measures[second].shape)
        return build.all_of([self._are_laid_alike(first, second), *shapes])


def extents_text(extents: Sequence[Expr], is_known: Callable[[Expr], bool]) -> Text:
    """As in `(n=3, 64)`."""
    items: list[Text] = [[f"{x}=", x] if not isinstance(x, Const) and is_known(x) else [str(x)] for x in extents]
    return tuple_text(items)


def tuple_text(items: Sequence[Sequence[str | Value]]) -> list[str | Value]:
    separated: list[str | Value] = [part for item in items for part in (", ", *item)]
    return ["(", *separated[1:], ",)" if len(items) == 1 else ")"]


def may_be_bytes(tensor: Buffer) -> bool:
    """Whether an array of int8 or uint8 is accepted for it."""
    return tensor.dtype is BOOL or tensor.is_packed


def values_counted(tensor: Buffer, extent: Expr) -> Expr | None:
    """The number of 4-bit values, where an extent is the bytes that hold them and does not show that it is even."""
    match extent:
        case Apply(op=Op.FLOORDIV, args=(values, Const(value=2))) if tensor.is_packed:
            return values
    return None


def _may_be_reshaped(a: Buffer, b: Buffer) -> bool:
    return a.dtype.bytes == b.dtype.bytes and all(
        build.tensor_strides(x) == build.row_major_strides(x.shape) for x in (a, b)
    )


def _any(conditions: list[Expr]) -> Expr:
    return build.balanced(Op.OR, conditions, build.FALSE)


def _implies(premises: list[Expr], conclusion: Expr) -> Expr:
    return build.apply(Op.OR, build.negate(build.all_of(premises)), conclusion)
