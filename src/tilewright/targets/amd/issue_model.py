"""A model of the cycles that one wave takes for an iteration of its main loop, with its SIMD to itself.

It is for ranking the orders of one loop, and has not been compared with a GPU. Instructions issue in order. The matrix
core, the LDS and the vector memory path each work on one at a time, and `s_waitcnt` stalls until enough have ended.
docs/scheduling.md lists the constants with their sources.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.targets.amd.listing import MEMORY, Instruction

_ISSUE = 4
_TRANSCENDENTAL = 16
_L1_BYTES = 64
_LDS_LATENCY, _MEMORY_LATENCY = 20, 320
_QUEUE = 2
_SWITCH = 4
_SIZES = {"128": 16, "96": 12, "64": 8, "x4": 16, "x3": 12, "x2": 8}


def mfma_cycles(name: str) -> int:
    cycles = 32 if name.endswith(("_f32", "_f64", "f8f6f4")) else 16
    return 2 * cycles if "32x32" in name else cycles


def _bytes_per_lane(name: str) -> int:
    found = re.search(r"_b(128|96|64)|dword(x\d)", name)
    return (_SIZES[found[1] or found[2]] if found else 4) * (2 if re.match(r"ds_(read|write)2", name) else 1)


def modelled_cycles(loop: Sequence[Instruction], lds_bytes: int, waves: int) -> int:
    """The LDS serves `lds_bytes` a cycle. The block's `waves`, one on each SIMD at most, share it and the L1."""
    units = {"ds": ("lgkm", lds_bytes, _LDS_LATENCY), "vmem": ("vm", _L1_BYTES, _MEMORY_LATENCY)}
    served: dict[str, list[int]] = {unit: [0] * _QUEUE for unit in units}
    landed: dict[str, list[int]] = {"lgkm": [], "vm": []}
    now = matrix_free = start = 0
    previous = ""
    for _ in range(3):  # The last iteration is in the steady state.
        start = now
        for each in loop:
            if each.kind not in ("salu", "wait"):
                now += _SWITCH * ("valu" in (previous, each.kind) and (previous in MEMORY or each.kind in MEMORY))
                previous = each.kind
            if each.kind == "mfma":
                now = max(now, matrix_free)
                matrix_free = now + mfma_cycles(each.name)
            elif each.kind in MEMORY:
                counter, rate, latency = units[unit := each.kind.partition("_")[0]]
                now = max(now, served[unit][-_QUEUE])
                busy = 64 * _bytes_per_lane(each.name) * min(waves, 4) // rate
                served[unit].append(max(now, served[unit][-1]) + busy)
                landed[counter].append(served[unit][-1] + latency)
            elif each.name == "s_waitcnt":
                for counter, left in re.findall(r"(vm|lgkm)cnt\((\d+)\)", each.operands):
                    now = max([now, *landed[counter][: max(0, len(landed[counter]) - int(left))][-1:]])
            elif each.name == "s_nop":
                now += _ISSUE * int(each.operands, 0)
            now += _TRANSCENDENTAL if re.match(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_", each.name) else _ISSUE
    return now - start
