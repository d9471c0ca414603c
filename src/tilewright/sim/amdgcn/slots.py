"""Where each register lives in the register file.

Every slot holds 32 bits for each thread. A scalar register holds the same bits for all the lanes of a wave.
"""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np

from tilewright.sim.amdgcn.architecture import WAVE_SIZE
from tilewright.sim.program import Array, Fault

VCC, M0, EXEC, SCC, MODE = 106, 124, 126, 128, 129
SHUFFLED = 130  # an operand that DPP has fetched from other lanes
VGPRS, AGPRS, CONSTANTS = 256, 512, 768

FILES = {"s": range(102), "v": range(VGPRS, AGPRS), "a": range(AGPRS, CONSTANTS)}
_SPECIAL = {"m0": range(M0, M0 + 1), "scc": range(SCC, SCC + 1), "src_scc": range(SCC, SCC + 1)}
for _name, _slot in {"flat_scratch": 102, "vcc": VCC, "exec": EXEC}.items():
    _SPECIAL[_name] = range(_slot, _slot + 2)
    _SPECIAL |= {f"{_name}_lo": range(_slot, _slot + 1), f"{_name}_hi": range(_slot + 1, _slot + 2)}

_NAMES = {slot: f"{file}{i}" for file, slots in FILES.items() for i, slot in enumerate(slots)}
_NAMES |= {slots[0]: name for name, slots in reversed(_SPECIAL.items()) if len(slots) == 1}
NAMES = [_NAMES.get(slot, "a hidden register") for slot in range(CONSTANTS)]

_REGISTERS = re.compile(r"([sva])(?:(\d+)|\[(\d+)(?::(\d+))?\])", re.ASCII)


@lru_cache(maxsize=8192)
def named(text: str) -> range | None:
    """The slots of an operand such as `v[4:7]`, if it is made of registers."""
    if not (match := _REGISTERS.fullmatch(text)):
        return _SPECIAL.get(text)
    file, first = FILES[match[1]], int(match[2] or match[3])
    last = int(match[4] or first)
    if not first <= last < len(file):
        raise Fault(f"there are no registers {text}")
    alignment = 1 if first == last else 4 if match[1] == "s" and last - first > 1 else 2
    if first % alignment:
        raise Fault(f"{text} must start at a multiple of {alignment}")
    return file[first : last + 1]


def mask_bytes(low: Array, high: Array) -> Array:
    """Converts a pair of scalar registers to a bit for each thread."""
    words = np.empty(len(low) // 32, np.uint32)
    words[0::2], words[1::2] = low[::WAVE_SIZE], high[::WAVE_SIZE]
    return words.view(np.uint8)


def mask_words(mask: Array) -> tuple[Array, Array]:
    """Converts a boolean for each thread to a pair of scalar registers."""
    words = np.packbits(mask, bitorder="little").view(np.uint32)
    return words[0::2].repeat(WAVE_SIZE), words[1::2].repeat(WAVE_SIZE)
