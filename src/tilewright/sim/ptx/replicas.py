"""Finds the registers in which threads hold copies of a sum that may differ in their rounding.

After a butterfly reduction every lane has the same sum, and Triton lets them all store it to one place. But where the
terms are products, LLVM fuses the first step into `fma(a, b, shuffled)`: each lane rounds its partner's product and not
its own. The copies then differ in their last bits, or by more where the terms cancel. Any of them will do, so storing
them together is no race.
"""

from __future__ import annotations

import numpy as np

from tilewright.sim.program import Array


class Replicas:
    def __init__(self) -> None:
        self.inexact: set[int] = set()
        self._shuffled: set[int] = set()

    def trace(self, name: str, read: list[int], written: list[int]) -> None:
        """Called for each instruction, in the order of the text."""
        shuffled = not self._shuffled.isdisjoint(read)
        if name == "shfl" or (shuffled and name in ("mov", "cvt", "prmt")):
            self._shuffled.update(written)
        if (shuffled and name == "fma") or not self.inexact.isdisjoint(read):
            self.inexact.update(written)


def agreed(addresses: Array, data: Array) -> Array:
    """The data, with the first row of each address in place of the others."""
    _, first, group = np.unique(addresses, return_index=True, return_inverse=True)
    return data.take(first[group], axis=0)
