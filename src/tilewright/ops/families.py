"""Notices that a token count or a batch size varies, so that the kernels for its other values can be compiled ahead.

A program's family is its kernels for all such counts. A caller whose count is fixed needs one of them. Once the count
is seen to vary, the rest are compiled there and then, so that no later call waits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.caching import BoundedCache

Parameters = tuple[Hashable, ...]
Choose = Callable[..., Parameters]
"""From counts to the parameters of a program that depend on them, such as its tile."""

_SETTLED = 1 << 16
"""Past this product of the counts, any machine is full, and no new choice is made."""


def rounded(count: int) -> int:
    """Up to four significant bits. Choices see only such counts, so all of them can be tried."""
    unit = 1 << max(count.bit_length() - 4, 0)
    return max(-(-count // unit) * unit, 1)


def all_counts(length: int, most: int = _SETTLED) -> Iterator[tuple[int, ...]]:
    """The tuples of so many rounded counts whose product is at most `most`."""
    count = 0
    while (count := rounded(count + 1)) <= most:
        yield from ((count, *rest) for rest in (all_counts(length - 1, most // count) if length > 1 else [()]))


@dataclass
class History:
    """What is remembered of the calls that agree in everything but some size."""

    layouts: dict[Hashable, Any] = field(default_factory=dict)
    """The latest operands of each layout. One token does not show how several will lie, so each gets its family."""
    is_compiled: bool = False
    _sizes: set[Hashable] = field(default_factory=set)
    _is_a_count: bool = False

    def varies(self, size: Hashable, *, is_a_count: bool) -> bool:
        """Notes a call. Two sizes may belong to two layers, unless one call has shown that the size `is_a_count`."""
        self._is_a_count |= is_a_count
        if len(self._sizes) < 2:
            self._sizes.add(size)
        return self._is_a_count and len(self._sizes) > 1


_histories = BoundedCache[Hashable, History](4096)


def history(*key: Hashable) -> History:
    return _histories.setdefault(key, History())
