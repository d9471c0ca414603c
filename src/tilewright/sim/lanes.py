"""Sets of a block's threads.

The threads that are at the same instruction execute it together, whichever warps they belong to. A set is both an
integer, for set algebra that costs next to nothing, and a mask for NumPy.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from tilewright.caching import cached_property
from tilewright.sim.program import Array

_CACHED_SETS = 2048


def first_thread(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


class Lanes:
    def __init__(self, geometry: BlockGeometry, bits: int, mask: Array) -> None:
        self.geometry = geometry
        self.bits = bits
        self.mask = mask
        self.threads = np.flatnonzero(mask)
        self.full = bits == geometry.everyone
        self.flags = bits | bits << geometry.width  # this set's part of a register's flags
        self.other_flags = ~self.flags
        self.warps = np.flatnonzero(mask.reshape(-1, geometry.warp_size).any(axis=1))
        self.warp_count = len(self.warps)

    @cached_property
    def whole_warps(self) -> int:
        """Every lane of each warp that has one in this set."""
        return sum(self.geometry.warp_bits[warp] for warp in self.warps)

    def pick(self, values: Array) -> Array:
        """This set's values, out of a value for each thread of the block."""
        return values if len(self.threads) == len(values) else values[self.threads]

    def spread(self, values: Array) -> Array:
        """The inverse of `pick`, with zeros for the other threads."""
        if len(values) == self.geometry.width:
            return values
        result = np.zeros((self.geometry.width, *values.shape[1:]), values.dtype)
        result[self.threads] = values
        return result


class BlockGeometry:
    """The threads of a block. Arrays over them are `width` long: the last warp is padded with lanes that never run."""

    def __init__(self, size: int, warp_size: int) -> None:
        self.size = size
        self.warp_size = warp_size
        self.warp_count = -(-size // warp_size)
        self.width = self.warp_count * warp_size
        self.everyone = (1 << size) - 1
        self.warp_bits = [((1 << warp_size) - 1) << warp * warp_size for warp in range(self.warp_count)]
        self.warp_of, self.lane_of = np.divmod(np.arange(self.width), warp_size)
        self._sets: dict[int, Lanes] = {}

    def lanes(self, bits: int) -> Lanes:
        lanes = self._sets.get(bits)
        if lanes is None:
            if len(self._sets) > _CACHED_SETS:
                self._sets.clear()
            lanes = self._sets[bits] = Lanes(self, bits, self.mask(bits))
        return lanes

    def mask(self, bits: int) -> Array:
        packed = np.frombuffer(bits.to_bytes(self.width // 8, "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little").view(bool)

    @staticmethod
    def bits(mask: Array) -> int:
        return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


geometry_of = cache(BlockGeometry)
