"""What the names in a function's body stand for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.sim.program import Fault
from tilewright.sim.ptx.storage import SHARED_START
from tilewright.sim.ptx.syntax import Variable

if TYPE_CHECKING:
    from tilewright.sim.ptx.state import PtxBlock


@dataclass
class Target:
    """A label. Its place is known once the whole function has been read."""

    pc: int = -1
    table: tuple[Any, ...] | None = None


class Names:
    def __init__(self, outer: Names | None = None) -> None:
        self.outer = outer
        self.symbols: dict[str, Variable | Target] = {}
        self.slots: dict[tuple[object, int], int] = {}  # of the registers that have been found, by name and width
        self._numbered: dict[str, Variable] = {}

    def declare(self, variable: Variable) -> None:
        self.slots.clear()
        if variable.numbered is None:
            self.symbols[variable.name] = variable
        else:
            self._numbered[variable.name] = variable

    def find(self, name: str) -> Variable | Target | None:
        if symbol := self.symbols.get(name):
            return symbol
        for cut in range(len(name.rstrip("0123456789")), len(name)):
            if (family := self._numbered.get(name[:cut])) and int(name[cut:][:18]) < (family.numbered or 0):
                return family
        return self.outer.find(name) if self.outer else None

    def label(self, name: object) -> Target:
        if isinstance(name, str) and isinstance(target := self.find(name), Target):
            return target
        raise Fault(f"{name} is not a label")


def _special_registers() -> dict[str, Callable[[PtxBlock], Any]]:
    def lanes_below(block: PtxBlock, extra: int) -> Any:
        return (1 << block.geometry.lane_of + extra) - 1

    registers: dict[str, Callable[[PtxBlock], Any]] = {
        "%laneid": lambda block: block.geometry.lane_of,
        "%warpid": lambda block: block.geometry.warp_of,
        "%nwarpid": lambda block: 64,
        "%smid": lambda block: 0,
        "%nsmid": lambda block: 1,
        "%gridid": lambda block: 0,
        "%cluster_ctarank": lambda block: 0,
        "%cluster_nctarank": lambda block: 1,
        "%is_explicit_cluster": lambda block: 0,
        "%lanemask_eq": lambda block: 1 << block.geometry.lane_of,
        "%lanemask_lt": lambda block: lanes_below(block, 0),
        "%lanemask_le": lambda block: lanes_below(block, 1),
        "%lanemask_ge": lambda block: ~lanes_below(block, 0),
        "%lanemask_gt": lambda block: ~lanes_below(block, 1),
        "%dynamic_smem_size": lambda block: block.launch.shared_bytes,
        "%total_smem_size": lambda block: block.launch.shared.stop - SHARED_START,
        "WARP_SZ": lambda block: 32,
    }

    def add_axis(name: str, axis: int) -> None:
        def thread(block: PtxBlock) -> Any:
            sizes = block.launch.block
            return np.arange(block.geometry.width) // (1, sizes[0], sizes[0] * sizes[1])[axis] % sizes[axis]

        registers[f"%tid.{name}"] = thread
        registers[f"%ntid.{name}"] = lambda block: block.launch.block[axis]
        registers[f"%ctaid.{name}"] = registers[f"%clusterid.{name}"] = lambda block: block.index[axis]
        registers[f"%nctaid.{name}"] = registers[f"%nclusterid.{name}"] = lambda block: block.launch.grid[axis]
        registers[f"%cluster_ctaid.{name}"] = lambda block: 0
        registers[f"%cluster_nctaid.{name}"] = lambda block: 1

    for axis, name in enumerate("xyz"):
        add_axis(name, axis)
    return registers


SPECIAL_REGISTERS = _special_registers()
