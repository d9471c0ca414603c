"""Arithmetic on sizes, for host code."""

from __future__ import annotations

from operator import index
from typing import SupportsIndex

from tilewright.errors import ArgumentError


def next_power_of_2(x: SupportsIndex) -> int:
    """The smallest power of two that is at least `x`."""
    try:
        return 1 << max(index(x) - 1, 0).bit_length()
    except TypeError:
        raise ArgumentError(f"next_power_of_2: expected an integer, got {x!r}") from None
