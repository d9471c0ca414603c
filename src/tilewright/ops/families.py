"""Compiles ahead the kernels that other token counts and batch sizes will want.

A program's family is its kernels for all such counts. A caller whose count is fixed needs one of them. Once a second
is wanted, the count evidently varies, and the rest are compiled there and then, so that no later call waits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap

from tilewright.caching import BoundedCache
from tilewright.ops.operands import Parameter

Parameters = tuple[Hashable, ...]
Choose = Callable[..., Parameters]
"""From counts to the parameters of a program that depend on them, such as its tile."""

_SETTLED = 1 << 16
"""Past this product of the counts, any machine is full, and no new choice is made."""


def rounded(count: int) -> int:
    """Up to four significant bits. Choices see only such counts, so all of them can be tried."""
    unit = 1 << max(count.bit_length() - 4, 0)
    return max(-(-count // unit) * unit, 1)


def _all_counts(length: int, most: int = _SETTLED) -> Iterator[tuple[int, ...]]:
    """The tuples of so many rounded counts whose product is at most `most`."""
    count = 0
    while (count := rounded(count + 1)) <= most:
        yield from ((count, *rest) for rest in (_all_counts(length - 1, most // count) if length > 1 else [()]))


@dataclass
class _Family:
    choices: set[tuple[Parameters, bool]] = field(default_factory=set)
    """Those made so far, each with whether its count was 1: that and a greater one show that the count varies."""
    is_compiled: dict[Parameters, bool] = field(default_factory=dict)
    """For each layout of the arguments."""


_families = BoundedCache[Hashable, _Family](1024)


def siblings(owner: Hashable, common: Parameters, choose: Choose, counts: list[int]) -> Iterator[Parameters]:
    """Notes a call of `owner` with the parameters `(*common, *choose(*counts))`, and gives those to compile now."""
    unstrided = tuple(replace(p, strides=None) if isinstance(p, Parameter) else p for p in common)
    family, is_single = _families.setdefault((owner, unstrided), _Family()), math.prod(counts) == 1
    family.choices.add((choose(*counts), is_single))
    if not is_single:  # One row of a slice is contiguous, and says nothing of the layout of several.
        family.is_compiled.setdefault(common, False)
    waiting = [layout for layout, is_compiled in list(family.is_compiled.items()) if not is_compiled]
    if waiting and len(family.choices) > 1:
        family.is_compiled.update(dict.fromkeys(waiting, True))
        choices = dict.fromkeys(starmap(choose, _all_counts(len(counts))))
        yield from ((*layout, *choice) for layout in waiting for choice in choices)
