"""Positions in tensors, as sums of multiples of a kernel's axes.

A size is an int, or SymPy's expression of PyTorch's symbols. A remainder is written `x - n * (x // n)`, so the two
halves of an index that a reshape has cut cancel again wherever memory has them side by side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Size = Any
Shape = tuple[Size, ...]


def tidy(size: Size) -> Size:
    """One form for each size, so that equal ones compare equal. It may be given as a `torch.SymInt`."""
    if type(size) is int:
        return size
    expanded = (size.node.expr if isinstance(size, torch.SymInt) else size).expand()
    return int(expanded) if expanded.is_Integer else expanded


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def hint(size: Size) -> int:
    """Its value in the call that is being compiled."""
    if type(size) is int:
        return size
    return int(torch._guards.TracingContext.get().fake_mode.shape_env.optimization_hint(size))


def is_at_most(low: Size, high: Size) -> bool:
    """Whether that is proved for every call."""
    gap = tidy(high - low)
    return gap >= 0 if type(gap) is int else bool(gap.is_nonnegative)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    if type(size) is type(divisor) is int:
        return None if size % divisor else size // divisor
    return tidy(ratio) if (ratio := (size / divisor).cancel()).is_integer else None


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """With the dimensions in this order, outermost first, or else row-major."""
    order = range(len(shape)) if order is None else order
    strides = {dim: product(shape[inner] for inner in order[place + 1 :]) for place, dim in enumerate(order)}
    return tuple(strides[dim] for dim in range(len(shape)))


def are_same_strides(shape: Shape, first: Shape, second: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def is_row_major(shape: Shape, strides: Shape) -> bool:
    return are_same_strides(shape, strides, dense_strides(shape))


@dataclass(frozen=True)
class Axis:
    number: int
    extent: Size


@dataclass(frozen=True)
class Quotient:
    dividend: Index
    divisor: Size


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Axis | Quotient, Size], ...] = ()
    constant: Size = 0

    @staticmethod
    def of(terms: Iterable[tuple[Axis | Quotient, Size]], constant: Size = 0) -> Index:
        factors: dict[Axis | Quotient, Size] = {}
        for atom, factor in terms:
            factors[atom] = tidy(factors.get(atom, 0) + factor)
        atoms = sorted(factors, key=lambda atom: (0, atom.number) if isinstance(atom, Axis) else (1, repr(atom)))
        return Index(tuple((atom, factors[atom]) for atom in atoms if factors[atom] != 0), tidy(constant))

    @staticmethod
    def along(axis: Axis) -> Index:
        return Index(((axis, 1),))

    def __add__(self, other: Index | Size) -> Index:
        other = other if isinstance(other, Index) else Index((), other)
        return Index.of((*self.terms, *other.terms), self.constant + other.constant)

    def __mul__(self, size: Size) -> Index:
        return Index.of(((atom, factor * size) for atom, factor in self.terms), self.constant * size)

    def __floordiv__(self, divisor: Size) -> Index:
        quotients = {atom: exact_quotient(factor, divisor) for atom, factor in self.terms}
        is_static = type(self.constant) is type(divisor) is int
        constant = self.constant // divisor if is_static else exact_quotient(self.constant, divisor) or 0
        whole = Index.of(((atom, factor) for atom, factor in quotients.items() if factor is not None), constant)
        rest = self + whole * -divisor
        return whole if rest.is_within(divisor) else whole + Index(((Quotient(rest, divisor), 1),))

    def factor(self, axis: Axis) -> Size:
        return dict(self.terms).get(axis, 0)

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.terms)

    def parts(self) -> Iterator[Index]:
        """Itself, and whatever it divides."""
        yield self
        for atom, _ in self.terms:
            if isinstance(atom, Quotient):
                yield from atom.dividend.parts()

    @property
    def axes(self) -> set[Axis]:
        return {atom for part in self.parts() for atom, _ in part.terms if isinstance(atom, Axis)}

    @property
    def outermost_first(self) -> list[Axis]:
        return sorted(self.axes, key=lambda axis: (-abs(hint(self.factor(axis))), axis.number))

    def bounds(self) -> tuple[Size, Size] | None:
        """The least and the greatest value, if it is linear. A factor's sign is the same in every call."""
        low = high = self.constant
        for atom, factor in self.terms:
            if not isinstance(atom, Axis):
                return None
            if hint(factor) > 0:
                high += factor * (atom.extent - 1)
            else:
                low += factor * (atom.extent - 1)
        return low, high

    def is_at_least(self, size: Size) -> bool:
        return (bounds := self.bounds()) is not None and is_at_most(size, bounds[0])

    def is_below(self, size: Size) -> bool:
        return (bounds := self.bounds()) is not None and is_at_most(bounds[1] + 1, size)

    def is_within(self, size: Size) -> bool:
        return self.is_at_least(0) and self.is_below(size)

    def covers(self, size: Size) -> bool:
        """Whether it takes each value from 0 up to `size` exactly once."""
        if not self.is_linear or self.constant != 0:
            return False
        extents = tuple(axis.extent for axis in self.outermost_first)
        return tuple(map(self.factor, self.outermost_first)) == dense_strides(extents) and product(extents) == size

    def substituted(self, new: Mapping[Axis, Index]) -> Index:
        total = Index((), self.constant)
        for atom, factor in self.terms:
            if isinstance(atom, Axis):
                total += new.get(atom, Index.along(atom)) * factor
            else:
                total += atom.dividend.substituted(new) // atom.divisor * factor
        return total

    def renamed(self, new_axis: Callable[[Axis], Axis], new_size: Callable[[Size], Any]) -> Index:
        def new_atom(atom: Axis | Quotient) -> Axis | Quotient:
            if isinstance(atom, Axis):
                return new_axis(atom)
            return Quotient(atom.dividend.renamed(new_axis, new_size), new_size(atom.divisor))

        return Index(tuple((new_atom(atom), new_size(factor)) for atom, factor in self.terms), new_size(self.constant))


Indices = tuple[Index, ...]
ZERO = Index()


def each_position(shape: Shape) -> Indices:
    """With an axis for each dimension of more than one element, which has that dimension's number."""
    return tuple(ZERO if size == 1 else Index.along(Axis(dim, size)) for dim, size in enumerate(shape))


def offset_of(at: Sequence[Index], strides: Shape) -> Index:
    pairs = list(zip(at, strides, strict=True))
    terms = ((atom, factor * stride) for index, stride in pairs for atom, factor in index.terms)
    return Index.of(terms, sum(index.constant * stride for index, stride in pairs))


def reshaped(at: Sequence[Index], shape: Shape, other: Shape) -> Indices:
    """Where the element at this position of `shape` stands in another shape of as many."""
    found = [ZERO] * len(other)
    own, theirs = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (shape, other))
    while own and theirs:
        # The fewest dimensions of each that hold the same elements. The others take no part in the divisions.
        sources, targets = [own.pop(0)], [theirs.pop(0)]
        while (own or theirs) and (
            (held := product(shape[dim] for dim in sources)) != (wanted := product(other[dim] for dim in targets))
        ):
            if own and (not theirs or hint(held) < hint(wanted)):
                sources.append(own.pop(0))
            else:
                targets.append(theirs.pop(0))
        if not own or not theirs:  # What is left has sizes that are 1, though not in writing.
            sources, targets, own, theirs = sources + own, targets + theirs, [], []
        flat = offset_of([at[dim] for dim in sources], dense_strides(tuple(shape[dim] for dim in sources)))
        for dim in reversed(targets[1:]):
            quotient = flat // other[dim]
            found[dim], flat = flat + quotient * -other[dim], quotient
        found[targets[0]] = flat
    return tuple(found)
