"""The asynchronous MMA of a warpgroup: four warps, each of which holds 16 rows of the result."""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.async_copies import MOST_GROUPS
from tilewright.sim.ptx.instructions.fragments import Fragment, Matrices, multiply_add, numbers
from tilewright.sim.ptx.instructions.warps import aligned
from tilewright.sim.ptx.state import WARP_SIZE, PtxBlock
from tilewright.sim.ptx.tensor_maps import swizzled
from tilewright.sim.ptx.types import B32, B64, PRED, Type
from tilewright.sim.registers import Delivery
from tilewright.sim.shared import ReadInFlight

_WARPS = 4
_THREADS = _WARPS * WARP_SIZE
_K = 32  # bytes
_ACCUMULATORS = {
    ("f16",): ("f16", "f32"),
    ("bf16",): ("f32",),
    ("tf32",): ("f32",),
    ("e4m3", "e5m2"): ("f16", "f32"),
    ("s8", "u8"): ("s32",),
}


@lru_cache(maxsize=512)
def _addresses(descriptor: int, rows: int, size: int, transposed: bool) -> Array:
    """The address of each byte of a matrix in shared memory, as `rows` rows along K: the manual's canonical layouts."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (0, 128, 64, 32)[descriptor >> 62]
    row, (k, byte) = np.arange(rows)[:, None], np.divmod(np.arange(_K), size)
    # One index runs along contiguous bytes. The other crosses them, in groups of 8.
    along, across = (row * size + byte, k) if transposed else (k * size + byte, row)
    width = span or 16
    next_run, next_group = (stride, leading) if transposed and not span else (leading, stride)
    offsets = along % width + along // width * next_run + across % 8 * width + across // 8 * next_group
    return swizzled(start + offsets, span, descriptor >> 49 & 7)


def _uniform(block: PtxBlock, group: Lanes, slot: int, role: str) -> int:
    values = group.pick(block.registers.defined(slot, group, role))
    if (differs := values != values[0]).any():
        raise Fault(f"{role} must be the same throughout the warpgroup", group.threads[differs.argmax()])
    return int(values[0])


class _SharedOperand:
    def __init__(self, slot: int, type: Type, rows: int, transposed: bool, split: bool) -> None:
        """Where it is `split`, each warp reads its own quarter of the rows."""
        self.slot, self.type, self.rows, self.transposed, self.split = slot, type, rows, transposed, split

    def read(self, block: PtxBlock, group: Lanes, reads: list[ReadInFlight]) -> Matrices:
        descriptor, shared = _uniform(block, group, self.slot, "a matrix descriptor"), block.shared
        cells = _addresses(descriptor, self.rows, self.type.size, self.transposed) - shared.start
        if cells.min() < 0 or cells.max() >= shared.size:
            problem = f"the matrix with descriptor {descriptor:#x} is outside the {shared.size} bytes of shared memory"
            raise Fault(f"out-of-range access: {problem}", group.threads[0])
        cells = cells.reshape(_WARPS if self.split else 1, -1, _K)
        reads.append(block.proxy.begin_read(group.threads[::WARP_SIZE], cells, block.instruction))
        data, poison = shared.contents(reads[-1])
        values = numbers(data.view(self.type.raw), self.type)
        return Matrices(values, poison.bits.view(self.type.raw) != 0, poison.origin) if poison else Matrices(values)


@instruction("wgmma.mma_async")
def multiply(d: Decoder) -> Step:
    d.needs(90, specific=True)
    d.kernel.uses_async_proxy = True
    result = d.type("f16", "f32", "s32")
    left = d.type(*(name for family in _ACCUMULATORS for name in family))
    family = next(family for family in _ACCUMULATORS if left.name in family)
    right, k, integers = d.type(*family), _K // left.size, not left.format
    shape = d.option(*(f"m64n{n}k{k}" for n in range(8, 257, 8) if not (integers and n > 32 and n % 16)))
    if shape is None or result.name not in _ACCUMULATORS[family]:
        raise d.unknown("its shape and types do not go together")
    n, saturates = int(re.split("[nk]", shape)[1]), integers and d.flag("satfinite")
    given = d.statement.operands
    in_registers = len(given) > 1 and len(d.vector(given[1])) > 1
    transposes = (2 - in_registers) * (left.size == 2)
    destination, a, b, keeps, *flags = d.operands(4 + 2 * (not integers) + transposes)
    sign = 1 if integers else d.integer(flags[0], (1, -1)) * d.integer(flags[1], (1, -1))
    *_, transposes_a, transposes_b = 0, 0, *(d.integer(flag, (0, 1)) for flag in flags[2:])
    accumulator = Fragment(d.targets(destination, B32, n * result.size // 8), result, 16, n, 2)
    matrix_a = (
        Fragment(d.sources(a, B32, 4), left, 16, k, 4 // left.size)
        if in_registers
        else _SharedOperand(d.source(a, B64), left, 64, bool(transposes_a), split=True)
    )
    matrix_b = _SharedOperand(d.source(b, B64), right, n, bool(transposes_b), split=False)
    keeps_slot = d.source(keeps, PRED)
    registers = accumulator.slots + (matrix_a.slots if isinstance(matrix_a, Fragment) else [])

    def run_group(block: PtxBlock, group: Lanes) -> None:
        reads: list[ReadInFlight] = []
        x = matrix_a.read(block, group) if isinstance(matrix_a, Fragment) else matrix_a.read(block, group, reads)
        y = matrix_b.read(block, group, reads)
        if _uniform(block, group, keeps_slot, "scale-d"):
            z = accumulator.read(block, group, delivered=False)  # wgmmas on one accumulator queue up
        else:
            z = Matrices(np.zeros(()))
        accumulator.write(block, group, multiply_add(x._replace(values=sign * x.values), y, z, integers), saturates)
        delivery = Delivery(0, "the wgmma", block.instruction)
        block.wgmma_registers.issue(delivery, group)
        for slot in accumulator.slots:
            block.registers.expect(slot, delivery, group.bits)

        def complete(bits: int) -> None:
            delivery.awaited &= ~bits
            block.proxy.end_reads(reads, ("wgmma", group.bits), block.geometry.lanes(bits).threads)

        block.gemms.issue(group, complete)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        block.wgmma_registers.check(block.registers, lanes, registers)
        block.ordering.join_warps(lanes)
        for first in lanes.threads[::_THREADS].tolist():
            run_group(block, block.geometry.lanes((1 << _THREADS) - 1 << first))

    return aligned(d, run, _WARPS)


@instruction("wgmma.fence")
def fence(d: Decoder) -> Step:
    d.needs(90, specific=True)
    return aligned(d, lambda block, lanes: block.wgmma_registers.fence(block.registers, lanes))


@instruction("wgmma.commit_group")
def commit(d: Decoder) -> Step:
    d.needs(90, specific=True)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        block.gemms.commit(lanes)
        block.wgmma_registers.commit(lanes)

    return aligned(d, run)


@instruction("wgmma.wait_group")
def wait(d: Decoder) -> Step:
    d.needs(90, specific=True)
    newest = d.integer(d.operands(1)[0], MOST_GROUPS)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        if (
            not newest
        ):  # wgmmas that were never committed are not covered by this wait, so their results may not be used
            block.wgmma_registers.commit(lanes)
        block.gemms.wait(lanes, newest)

    return aligned(d, run)
