"""Data-parallel primitives: an instruction's first operand comes from another lane."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from tilewright.sim.amdgcn.architecture import WAVE_SIZE
from tilewright.sim.amdgcn.decoder import Decoder
from tilewright.sim.amdgcn.slots import SHUFFLED
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault

_LANE = np.arange(WAVE_SIZE)
_ROW, _COLUMN = _LANE & ~15, _LANE & 15

# Each lane's source, or -1 for none, with the numbers that the control takes.
_CONTROLS: dict[str, tuple[Callable[[int], Array], range | tuple[int, ...]]] = {
    "row_shl": (lambda n: np.where(n + _COLUMN < 16, _LANE + n, -1), range(1, 16)),
    "row_shr": (lambda n: np.where(n <= _COLUMN, _LANE - n, -1), range(1, 16)),
    "row_ror": (lambda n: _ROW + (_COLUMN - n) % 16, range(1, 16)),
    "wave_shl": (lambda n: np.where(_LANE < 63, _LANE + 1, -1), (1,)),
    "wave_shr": (lambda n: _LANE - 1, (1,)),
    "wave_rol": (lambda n: (_LANE + 1) % 64, (1,)),
    "wave_ror": (lambda n: (_LANE - 1) % 64, (1,)),
    "row_mirror": (lambda n: _LANE ^ 15, (0,)),
    "row_half_mirror": (lambda n: _LANE ^ 7, (0,)),
    "row_bcast": (lambda n: (_LANE & ~n) - 1, (15, 31)),
    "row_newbcast": (lambda n: _ROW + n, range(16)),
}


def _sources(d: Decoder) -> Array:
    if match := re.fullmatch(r"\[([0-3]),([0-3]),([0-3]),([0-3])\]", d.modifiers.pop("quad_perm", "")):
        return np.add.outer(_LANE[::4], [int(lane) for lane in match.groups()]).ravel()
    for name, (function, allowed) in _CONTROLS.items():
        if name in d.modifiers:
            return function(d.integer(d.modifiers.pop(name) or "0", allowed))
    raise Fault("a DPP instruction needs a control, such as row_shr:1")


def shuffle(d: Decoder, slot: int) -> Callable[[AmdBlock, Lanes], Lanes]:
    """A function that fetches a register into SHUFFLED, and returns the lanes that execute the instruction."""
    sources = _sources(d)
    rows, banks = d.option("row_mask", range(16), 15), d.option("bank_mask", range(16), 15)
    enabled = (rows >> _LANE // 16 & banks >> _COLUMN // 4 & 1).astype(bool)
    zero_fills = d.flag("bound_ctrl")

    def fetch(block: AmdBlock, waves: Lanes) -> Lanes:
        team, active = block.team, block.active(waves)
        threads = team.warp_of * WAVE_SIZE + sources.take(team.lane_of)
        valid = (sources >= 0).take(team.lane_of) & active.mask.take(threads)
        block.rearrange([SHUFFLED], [slot], waves, active, lambda bits: [bits.take(threads) * valid])
        return team.lanes(active.bits & team.bits(enabled.take(team.lane_of) & (valid | zero_fills)))

    return fetch
