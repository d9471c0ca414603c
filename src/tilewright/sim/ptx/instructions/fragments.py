"""How a warp's registers hold a matrix, and the product that the tensor cores compute.

The lanes of a warp form 8 groups of 4. A *tile* has 8 rows: each group holds one, and each lane of the group a run of
consecutive elements. Every operand of mma and wgmma is a grid of such tiles, listed down its columns.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.sim.formats import TFLOAT32
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array
from tilewright.sim.ptx.state import WARP_SIZE, PtxBlock
from tilewright.sim.ptx.types import Type
from tilewright.sim.registers import Poison, smear


class Matrices(NamedTuple):
    """A stack of matrices, as float64, which holds every product of the narrow types exactly."""

    values: Array
    undefined: Array | None = None
    origin: str = ""


def numbers(bits: Array, type: Type) -> Array:
    if type.format is TFLOAT32:  # the low bits of a float32 are ignored
        return TFLOAT32.decode(bits >> 13).astype(np.float64)
    return (type.format.decode(bits) if type.format else bits.view(type.element)).astype(np.float64)


@cache
def _places(rows: int, columns: int, run: int) -> Array:
    """For each lane and each of its elements, the index in the flattened matrix."""
    group, lane = np.divmod(np.arange(WARP_SIZE)[:, None], 4)
    tile, within = np.divmod(np.arange(rows * columns // WARP_SIZE), run)
    tile_column, tile_row = np.divmod(tile, rows // 8)
    return np.asarray((8 * tile_row + group) * columns + (4 * tile_column + lane) * run + within).ravel()


class Fragment:
    def __init__(self, slots: list[int], type: Type, rows: int, columns: int, run: int) -> None:
        self.slots, self.type, self.shape = slots, type, (rows, columns)
        self._places = _places(rows, columns, run)
        self._sources = np.argsort(self._places)

    def read(self, block: PtxBlock, lanes: Lanes, delivered: bool = True) -> Matrices:
        def arranged(rows: Array) -> Array:
            by_warp = rows.view(f"u{self.type.size}").reshape(-1, len(self._places))
            return by_warp.take(self._sources, axis=1).reshape(-1, *self.shape)

        rows, poison = block.registers.gather(self.slots, lanes, delivered)
        values = numbers(arranged(rows), self.type)
        return Matrices(values, arranged(poison.bits) != 0, poison.origin) if poison else Matrices(values)

    def write(self, block: PtxBlock, lanes: Lanes, result: Matrices, saturates: bool) -> None:
        def distributed(matrices: Array) -> Array:
            by_warp = matrices.reshape(-1, len(self._places)).take(self._places, axis=1)
            return by_warp.reshape(len(lanes.threads), -1).view(block.registers.values[self.slots[0]].dtype)

        if format := self.type.format:
            bits = format.encode(result.values)
        else:
            whole = np.clip(result.values, -(2**31), 2**31 - 1) if saturates else result.values
            bits = whole.astype(np.int64).astype(np.uint32)
        undefined = result.undefined
        poison = None if undefined is None else Poison(distributed(smear(undefined, bits.dtype)), result.origin)
        block.registers.scatter(self.slots, distributed(bits), lanes, poison)


def multiply_add(a: Matrices, b: Matrices, c: Matrices, exact: bool) -> Matrices:
    """a·bᵀ + c. Zero times an undefined number is undefined, since that may be NaN, except for `exact` integers."""
    values = a.values @ b.values.swapaxes(-1, -2) + c.values
    if not (origin := a.origin or b.origin or c.origin):
        return Matrices(values)
    undefined = np.zeros(values.shape, bool) if c.undefined is None else c.undefined.copy()
    for one, other, result in ((a, b, undefined), (b, a, undefined.swapaxes(-1, -2))):
        if one.undefined is not None:
            matters = (other.values != 0) | (not exact) | (False if other.undefined is None else other.undefined)
            result |= one.undefined.astype(np.float32) @ matters.astype(np.float32).swapaxes(-1, -2) > 0
    return Matrices(values, undefined, origin)
