"""Linear layouts: which register of which thread holds each element of a tile.

Write a thread's number and a register's number in mixed radix. Each digit moves along one axis of the tile by a fixed
stride, so an element's index is a linear function of the digits. The accumulator of NVIDIA's 16×8 MMA is

    registers: 2 along axis 1 by 1,  2 along axis 0 by 8
    threads:   4 along axis 1 by 2,  8 along axis 0 by 1

so register 3 (digits 1, 1) of thread 6 (digits 2, 1) holds the element (8 + 1, 1 + 2·2). A thread digit with no axis
makes replicas. Digits need not be powers of two, and a layout may reach past its tile, where it is masked.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.caching import cached_property
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.expressions import Expr, Var

Offset = tuple[int, ...]


@dataclass(frozen=True)
class Digit:
    size: int
    axis: int | None = None
    stride: int = 0

    def __str__(self) -> str:
        return f"{self.size} replicas" if self.axis is None else f"{self.size} along {self.axis} by {self.stride}"


@dataclass(frozen=True)
class Layout:
    """Digits come least significant first. They are kept merged, so equal layouts compare equal."""

    rank: int
    registers: tuple[Digit, ...]
    threads: tuple[Digit, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "registers", _merged(self.registers))
        object.__setattr__(self, "threads", _merged(self.threads))

    def __str__(self) -> str:
        return f"<registers: {', '.join(map(str, self.registers))}; threads: {', '.join(map(str, self.threads))}>"

    @property
    def thread_count(self) -> int:
        return math.prod(digit.size for digit in self.threads)

    @property
    def has_replicas(self) -> bool:
        return any(digit.axis is None for digit in self.threads)

    @cached_property
    def span(self) -> Offset:
        """The size of the tile that it covers."""
        digits = (*self.registers, *self.threads)
        return tuple(1 + sum((d.size - 1) * d.stride for d in digits if d.axis == axis) for axis in range(self.rank))

    @cached_property
    def offsets(self) -> dict[Offset, int]:
        """For each element that a thread holds, counted from its first, the register."""
        found: list[Offset] = [(0,) * self.rank]
        for digit in self.registers:
            found = [
                tuple(at + step * digit.stride * (axis == digit.axis) for axis, at in enumerate(offset))
                for step in range(digit.size)
                for offset in found
            ]
        return {offset: register for register, offset in enumerate(found)}

    def thread_digits(self, boundary: int = 1) -> Iterator[tuple[Digit, int]]:
        """Each with its weight in the thread's number. One that straddles `boundary`, a warp's size, is cut there."""
        weight = 1
        for digit in self.threads:
            if weight < boundary < weight * digit.size:
                low = boundary // weight
                yield Digit(low, digit.axis, digit.stride), weight
                yield Digit(digit.size // low, digit.axis, digit.stride * low), boundary
            else:
                yield digit, weight
            weight *= digit.size

    def start(self, thread: Var) -> tuple[Affine, ...]:
        """The index of a thread's first element."""
        index = [Affine({})] * self.rank
        for digit, weight in self.thread_digits():
            if digit.axis is not None:
                index[digit.axis] += Affine.of(digit_of(thread, weight, digit.size)) * digit.stride
        return tuple(index)

    def is_primary(self, thread: Var) -> Expr:
        """Whether a thread is the first of those that hold the same elements."""
        replicas = (digit_of(thread, weight, d.size) for d, weight in self.thread_digits() if d.axis is None)
        return build.all_of(build.equal(replica, 0) for replica in replicas)

    def project(self, axes: Sequence[int | None]) -> Layout:
        """The layout of a tile whose n-th axis is this one's `axes[n]`, or a unit axis for None.

        Threads that differed only along the other axes become replicas.
        """

        def renamed(digit: Digit) -> Digit:
            if digit.axis is None or digit.axis not in axes:
                return Digit(digit.size)
            return Digit(digit.size, axes.index(digit.axis), digit.stride)

        registers = tuple(digit for digit in map(renamed, self.registers) if digit.axis is not None)
        return Layout(len(axes), registers, tuple(map(renamed, self.threads)))

    def extended(self, registers: Iterable[Digit] = (), threads: Iterable[Digit] = ()) -> Layout:
        return Layout(self.rank, (*self.registers, *registers), (*self.threads, *threads))

    def holds(self, other: Layout) -> bool:
        """Whether every thread has, in some register, each element that `other` gives it."""
        return self.threads == other.threads and other.offsets.keys() <= self.offsets.keys()

    def run(self, axis: int, lanes: int = 1) -> int:
        """How many neighbours along an axis one thread holds, or the first `lanes` threads with one such run each."""
        length = _run(1, axis, self.registers)
        return _run(length, axis, [digit for digit, weight in self.thread_digits(lanes) if weight < lanes])


def _run(length: int, axis: int, digits: Iterable[Digit]) -> int:
    for digit in sorted(digits, key=lambda digit: digit.stride):
        if digit.axis == axis and digit.stride == length:
            length *= digit.size
    return length


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for digit in digits:
        if merged and merged[-1].axis == digit.axis and merged[-1].stride * merged[-1].size == digit.stride:
            merged[-1] = Digit(merged[-1].size * digit.size, digit.axis, merged[-1].stride)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


def digit_of(thread: Var, weight: int, size: int) -> Expr:
    assert thread.limits
    quotient = build.floordiv(thread, weight)
    return build.ZERO if size == 1 else quotient if weight * size > thread.limits[1] else build.floormod(quotient, size)


def divisors(number: int) -> list[int]:
    return [factor for factor in range(1, number + 1) if number % factor == 0]


def blocked(
    shape: Sequence[int],
    order: Sequence[int],
    vector: int,
    lanes: int,
    warps: int,
    *,
    budget: int = 1 << 30,
    whole: Collection[int] = (),
) -> Layout:
    """Neighbouring lanes take neighbouring runs of `vector` elements along `order[0]`, and warps take the slowest axes.

    A thread gets at most `budget` elements, though the axes in `whole` are always covered.
    """
    covered = [vector if axis == order[0] else 1 for axis in range(len(shape))] if order else []
    threads: list[Digit] = []
    for pool, axes in ((lanes, order), (warps, order[::-1])):
        for limits_idling, axis in [(limit, axis) for limit in (True, False) for axis in axes]:
            size = _share(pool, -(-shape[axis] // covered[axis]), limits_idling)
            threads.append(Digit(size, axis, covered[axis]))
            covered[axis], pool = covered[axis] * size, pool // size
        threads.append(Digit(pool))
    registers = [Digit(vector, axis, 1) for axis in order[:1]]
    for axis in sorted(order, key=lambda axis: axis not in whole):
        needed, room = -(-shape[axis] // covered[axis]), max(1, budget // math.prod(d.size for d in registers))
        fits = axis in whole or needed <= room
        size = needed if fits else max(size for size in range(1, room + 1) if needed % size == 0)
        registers.append(Digit(size, axis, covered[axis]))
    return Layout(len(shape), tuple(registers), tuple(threads))


def _share(pool: int, needed: int, limits_idling: bool) -> int:
    """How many of a pool of threads to put along an axis. With `limits_idling`, at most a quarter of them are left
    idle.
    """
    options = [size for size in divisors(pool) if not limits_idling or 3 * -(-needed // size) * size <= 4 * needed]
    return min(options, key=lambda size: -(-needed // size))


@dataclass(frozen=True)
class XorSwizzle:
    """Bit n of the number of a `line` of bytes flips the bits `masks[n]` within it. It is its own inverse."""

    line: int
    masks: tuple[int, ...]

    def of(self, offset: int) -> int:
        flips = (mask for bit, mask in enumerate(self.masks) if offset & self.line << bit)
        return functools.reduce(operator.xor, flips, offset)


Swizzle = Literal["standard", "skewed"] | XorSwizzle
"""How a shared tile's bytes are permuted. `targets/gpu/shared_memory.py` defines the two that have names."""
