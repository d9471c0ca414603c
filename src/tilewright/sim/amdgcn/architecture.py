"""What differs between the architectures, beyond which instructions they have."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from tilewright.sim.formats import E4M3, E5M2, Format
from tilewright.sim.program import Array

WAVE_SIZE = 64


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    lds_size: int
    banks: int
    wide_read_phases: tuple[
        int, ...
    ]  # for each four lanes of half a wave, the phase of a 16-byte read that serves them
    float8: dict[str, Format]


GFX942 = Architecture(
    "gfx942",
    lds_size=64 << 10,
    banks=32,
    wide_read_phases=(0, 1, 2, 3, 1, 0, 3, 2),
    float8={
        "fp8": Format(4, 3, bias=8, largest=0x7F, infinity=None, nan=0x80),
        "bf8": Format(5, 2, bias=16, largest=0x7F, infinity=None, nan=0x80),
    },
)
GFX950 = Architecture(
    "gfx950", lds_size=160 << 10, banks=64, wide_read_phases=(0, 1, 1, 0, 1, 0, 0, 1), float8={"fp8": E4M3, "bf8": E5M2}
)
ARCHITECTURES = {each.name: each for each in (GFX942, GFX950)}

# gfx950's narrowest formats have neither infinities nor NaNs.
E2M3 = Format(2, 3, bias=1, largest=0x1F, infinity=None, nan=-1)
E3M2 = Format(3, 2, bias=3, largest=0x1F, infinity=None, nan=-1)
E2M1 = Format(2, 1, bias=1, largest=0x7, infinity=None, nan=-1)


@cache
def lds_phases(architecture: Architecture, width: int, size: int, reads: bool) -> Array:
    """For each thread, a number that it shares with those whose LDS accesses are served in the same cycle."""
    threads = np.arange(width)
    if reads and size == 16:
        return np.asarray(threads // 32 * 4 + np.take(architecture.wide_read_phases, threads % 32 // 4))
    return threads // (4 * architecture.banks // max(size, 4))
