"""What a launch executed, and how well its accesses suit the memory system."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tilewright.sim.program import Array


@dataclass
class Statistics:
    """Counts over a whole launch. An instruction counts once for each warp that reaches it. Lines count from 1."""

    executed_by_opcode: Counter[str] = field(default_factory=Counter)
    executed_by_line: Counter[int] = field(default_factory=Counter)
    bank_conflicts_by_line: Counter[int] = field(default_factory=Counter)
    global_sectors_by_line: Counter[int] = field(default_factory=Counter)

    @property
    def executed(self) -> int:
        return self.executed_by_line.total()

    @property
    def bank_conflicts(self) -> int:
        """The passes through shared memory beyond the fewest that accesses of these widths could take."""
        return self.bank_conflicts_by_line.total()

    @property
    def global_sectors(self) -> int:
        """The sectors of global memory that each warp's access touched, summed."""
        return self.global_sectors_by_line.total()


def bank_conflicts(phases: Array, addresses: Array, size: int, banks: int) -> int:
    """The extra passes that accesses need. Those of one phase are served together, a 4-byte word from each bank."""
    return _bank_conflicts((phases << 32 | addresses).tobytes(), max(size, 4), banks)


@lru_cache(maxsize=4096)  # every block, and every step of a loop, repeats the same few patterns
def _bank_conflicts(pattern: bytes, unit: int, banks: int) -> int:
    phases, addresses = np.divmod(np.frombuffer(pattern, np.int64), 1 << 32)
    phases, units = np.divmod(np.unique(phases << 32 | addresses // unit), 1 << 32)
    columns = banks * 4 // unit
    depth = np.bincount(phases * columns + units % columns, minlength=(phases[-1] + 1) * columns)
    passes = depth.reshape(-1, columns).max(axis=1)
    return int(passes.sum() - np.count_nonzero(passes))


def sectors(warps: Array, offsets: Array, sector_size: int) -> int:
    """The distinct sectors that each warp touches, summed. No access may straddle two."""
    keys = np.sort(offsets // sector_size * 64 + warps)
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))
