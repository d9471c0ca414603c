"""Reductions of a block's short arrays. NumPy's own spend several times as long in starting as these take in all."""

from __future__ import annotations

import numpy as np

from tilewright.sim.program import Array


def some(values: Array) -> bool:
    return bool(np.count_nonzero(values))


def every(values: Array) -> bool:
    return bool(np.count_nonzero(values) == values.size)


def least(values: Array) -> int:
    return int(values.item(values.argmin()))


def greatest(values: Array) -> int:
    return int(values.item(values.argmax()))
