"""Complex arithmetic on a kernel's scalars, and DFTs that are short enough to write out."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import tilewright.language as T


class Complex(NamedTuple):
    real: Any
    imag: Any

    @staticmethod
    def unpacked(word: Any) -> Complex:
        """Splits the 64 bits of a complex64, which are loaded as one word."""
        return Complex(*(T.reinterpret(T.int32(half), "float32") for half in (word, word >> 32)))

    def packed(self) -> Any:
        low, high = (T.int64(T.reinterpret(part, "uint32")) for part in self)
        return low | high << 32

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: Complex | complex) -> Complex:
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def swapped(self) -> Complex:
        """An inverse DFT is a forward one with the parts exchanged before and after."""
        return Complex(self.imag, self.real)

    def turned(self, steps: int, circle: int) -> Complex:
        """Times exp(-2πi·steps/circle). A quarter turn costs nothing."""
        quarters, rest = divmod(4 * steps, circle)
        if rest:
            return self.times(cmath.rect(1, -2 * cmath.pi * steps / circle))
        for _ in range(quarters % 4):
            self = Complex(self.imag, -self.real)
        return self


def dft(points: Sequence[Complex]) -> list[Complex]:
    """The product with the DFT matrix, halved as long as its size is even."""
    n = len(points)
    if n % 2:
        rows = ([point.turned(j * k, n) for j, point in enumerate(points)] for k in range(n))
        return [reduce(Complex.plus, row) for row in rows]
    evens, odds = dft(points[::2]), [point.turned(k, n) for k, point in enumerate(dft(points[1::2]))]
    return [*map(Complex.plus, evens, odds), *map(Complex.minus, evens, odds)]


def radices(n: int) -> list[int] | None:
    """Sizes of small DFTs whose product is n, or None if it has a large prime factor."""
    found: list[int] = []
    for prime in (3, 5, 7):
        while n % prime == 0:
            found, n = [*found, prime], n // prime
    if n.bit_count() != 1:
        return None
    bits = n.bit_length() - 1
    count = -(-bits // 3)
    return [1 << (bits + stage) // count for stage in reversed(range(count))] + found or [1]
