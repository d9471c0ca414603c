"""A warp's matrix instructions: mma, ldmatrix, stmatrix and movmatrix."""

from __future__ import annotations

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Step
from tilewright.sim.ptx.decoder import Address, Decoder, instruction
from tilewright.sim.ptx.instructions.fragments import Fragment, multiply_add
from tilewright.sim.ptx.instructions.warps import aligned
from tilewright.sim.ptx.operands import Operand
from tilewright.sim.ptx.state import WARP_SIZE, PtxBlock
from tilewright.sim.ptx.types import B32, B64, Type
from tilewright.sim.registers import Poison

# The types that may be multiplied together, with their accumulators and their shapes.
_PRODUCTS = {
    ("f16",): (("f16", "f32"), ("m16n8k8", "m16n8k16")),
    ("bf16",): (("f32",), ("m16n8k8", "m16n8k16")),
    ("tf32",): (("f32",), ("m16n8k4", "m16n8k8")),
    ("f64",): (("f64",), ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16")),
    ("s8", "u8"): (("s32",), ("m8n8k16", "m16n8k16", "m16n8k32")),
    ("e4m3", "e5m2"): (("f16", "f32"), ("m16n8k16", "m16n8k32")),
}
_ROW_BYTES = 16


@instruction("mma")
def matrix_multiply(d: Decoder) -> Step:
    result = d.type("f16", "f32", "f64", "s32")
    left = d.type(*(name for family in _PRODUCTS for name in family))
    family = next(family for family in _PRODUCTS if left.name in family)
    accumulators, shapes = _PRODUCTS[family]
    right, addend, shape = d.type(*family), d.type(*accumulators), d.choice(*shapes)
    if result.name not in accumulators or (d.option("row", "col"), d.option("row", "col")) != ("row", "col"):
        raise d.unknown("its types or layouts do not go together")
    d.needs(89 if "e4m3" in family else 90 if left.name == "f64" and shape != "m8n8k4" else 75)
    d.option(*(["rn"] if left.name == "f64" else []))
    saturates = not result.format and d.flag("satfinite")
    m, n, k = map(int, shape[1:].replace("n", "k").split("k"))

    def fragment(operand: Operand, type: Type, rows: int, columns: int, run: int, written: bool = False) -> Fragment:
        register = B64 if type.size == 8 else B32
        count = rows * columns * type.size // (WARP_SIZE * register.size)
        return Fragment((d.targets if written else d.sources)(operand, register, count), type, rows, columns, run)

    operands, per_register = d.operands(4), max(4 // left.size, 1)
    a, b = fragment(operands[1], left, m, k, per_register), fragment(operands[2], right, n, k, per_register)
    c, destination = fragment(operands[3], addend, m, n, 2), fragment(operands[0], result, m, n, 2, written=True)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        product = multiply_add(a.read(block, lanes), b.read(block, lanes), c.read(block, lanes), not left.format)
        destination.write(block, lanes, product, saturates)

    return aligned(d, run)


def _row_access(block: PtxBlock, lanes: Lanes, address: Address, count: int) -> Access:
    """Each of the first 8·count lanes of a warp gives the address of one row."""
    givers = block.geometry.lanes(lanes.bits & block.geometry.bits(block.geometry.lane_of < 8 * count))
    access = Access(block.instruction, givers.threads, address.of(block, givers), _ROW_BYTES)
    return block.in_shared(address.space, access)


def _to_registers(rows: Array, count: int, transposed: bool) -> Array:
    tiles = rows.view(np.uint16).reshape(-1, count, 8, 8)
    tiles = tiles.swapaxes(2, 3) if transposed else tiles
    return tiles.reshape(-1, count, WARP_SIZE, 2).swapaxes(1, 2).copy().reshape(-1, 2 * count).view(np.uint32)


def _to_rows(registers: Array, count: int, transposed: bool) -> Array:
    tiles = registers.view(np.uint16).reshape(-1, WARP_SIZE, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
    return (tiles.swapaxes(2, 3) if transposed else tiles).copy().reshape(-1, 8).view(np.uint8)


@instruction("ldmatrix", "stmatrix")
def move_matrices(d: Decoder) -> Step:
    d.choice("m8n8")
    d.type("b16")
    count, transposed, space = int(d.choice("x1", "x2", "x4")[1]), d.flag("trans"), d.space()
    loads = d.name == "ldmatrix"
    d.needs(75 if loads else 90)
    registers, location = d.operands(2)[:: 1 if loads else -1]
    slots, address = (d.targets if loads else d.sources)(registers, B32, count), d.address(location, space)

    def load(block: PtxBlock, lanes: Lanes) -> None:
        rows, poison = block.load("shared", _row_access(block, lanes, address, count))
        poison = poison and Poison(_to_registers(poison.bits, count, transposed), poison.origin)
        block.registers.scatter(slots, _to_registers(rows, count, transposed), lanes, poison)
        block.ordering.converge(lanes)

    def store(block: PtxBlock, lanes: Lanes) -> None:
        values, poison = block.registers.gather(slots, lanes)
        poison = poison and Poison(_to_rows(poison.bits, count, transposed), poison.origin)
        block.store("shared", _row_access(block, lanes, address, count), _to_rows(values, count, transposed), poison)
        block.ordering.converge(lanes)

    return aligned(d, load if loads else store)


@instruction("movmatrix")
def transpose(d: Decoder) -> Step:
    for modifier in ("m8n8", "trans", "b16"):
        d.choice(modifier)
    target, sources = d.plain(B32, B32)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        values, poison = block.registers.gather(sources, lanes)
        poison = poison and Poison(_to_registers(poison.bits, 1, transposed=True), poison.origin)
        block.registers.scatter([target], _to_registers(values, 1, transposed=True), lanes, poison)

    return aligned(d, run)
