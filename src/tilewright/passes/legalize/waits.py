"""Chooses each launch's mode of progress.

Whom a wait is for can rarely be proved: a look-back scan waits for earlier blocks, a stream-K GEMM often for later
ones, and a barrier for all. `ordered` serves each of them wherever a GPU could, so any launch that waits gets it.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.waits import waits_between_blocks
from tilewright.ir.statements import Launch


def choose_progress(launch: Launch) -> Launch:
    if launch.progress == "independent" and waits_between_blocks(launch):
        return replace(launch, progress="ordered")
    return launch
