"""MFMA: each wave multiplies one or several blocks of matrices, whatever EXEC says.

A lane holds consecutive elements along K of one row of A or column of B. The lanes go through the rows first, then the
blocks, then K. The sum is formed in float64 and rounded once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.sim.amdgcn import slots
from tilewright.sim.amdgcn.architecture import E2M1, E2M3, E3M2, GFX942, WAVE_SIZE
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.operands import source_slots, type_of
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, TFLOAT32
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.registers import Poison, smear

_HALF_SHAPES = "32x32x4_2b 16x16x4_4b 4x4x4_16b 32x32x8 16x16x16"
_SHAPES = {
    "f32 f32": "32x32x1_2b 16x16x1_4b 4x4x1_16b 32x32x2 16x16x4",
    "f32 xf32": "32x32x4 16x16x8",
    "f32 f16": _HALF_SHAPES,
    "f32 bf16": _HALF_SHAPES,
    "i32 i8": "32x32x4_2b 16x16x4_4b 4x4x4_16b 32x32x16 16x16x32",
    "f64 f64": "16x16x4 4x4x4_4b",
} | {f"f32 {a}_{b}": "32x32x16 16x16x32" for a in ("fp8", "bf8") for b in ("fp8", "bf8")}
_GFX950_SHAPES = dict.fromkeys(("f32 f16", "f32 bf16"), "32x32x16 16x16x32") | {"i32 i8": "32x32x32 16x16x64"}
_GFX950_SHAPES |= dict.fromkeys(("f32 f8f6f4", "scale_f32 f8f6f4"), "32x32x64 16x16x128")

_LANE = np.arange(WAVE_SIZE)
_B_LANES = [_LANE, _LANE % 32, _LANE % 32 + 32, (_LANE + 16) % 64, *(_LANE % 16 + 16 * i for i in range(4))]  # by blgp


class _Element(NamedTuple):
    bits: int
    decode: Callable[[Array], Array]

    def split(self, rows: Array) -> Any:
        if self.bits >= 8:
            return rows.view(f"u{self.bits // 8}")
        bits = np.unpackbits(rows.view(np.uint8), axis=1, bitorder="little").reshape(len(rows), -1, self.bits)
        return np.packbits(bits, axis=2, bitorder="little")[..., 0]


_ELEMENTS = {
    "f64": _Element(64, FLOAT64.decode),
    "f32": _Element(32, FLOAT32.decode),
    "xf32": _Element(32, lambda bits: TFLOAT32.decode(bits >> 13)),
    "f16": _Element(16, FLOAT16.decode),
    "bf16": _Element(16, BFLOAT16.decode),
    "i8": _Element(8, lambda bits: bits.view(np.int8)),
}
_F8F6F4 = [_Element(bits, f.decode) for bits, f in ((8, E4M3), (8, E5M2), (6, E2M3), (6, E3M2), (4, E2M1))]


def _names(table: dict[str, str]) -> list[str]:
    return [f"v_mfma_{types.replace(' ', f'_{shape}_')}" for types, shapes in table.items() for shape in shapes.split()]


@cache
def _factor_places(blocks: int, rows: int, k_size: int, pieces: int) -> Array:
    """For each block, row and k, its place among a wave's elements, which are listed lane by lane."""
    groups = WAVE_SIZE // (blocks * rows)
    places = np.arange(blocks * rows * k_size).reshape(groups, blocks, rows, pieces, -1)
    return places.transpose(1, 2, 3, 0, 4).reshape(blocks, rows, k_size)


@cache
def _result_places(blocks: int, size: int, is_double: bool) -> Array:
    """For each block, row and column of C and D, its place among a wave's elements."""
    b, i, j = np.indices((blocks, size, size))
    height = 1 if is_double else 4  # the consecutive rows that a lane holds
    across = max(WAVE_SIZE * height // size**2, 1)  # the blocks that share a register
    down = WAVE_SIZE // across // size  # the runs of rows that do
    item = i % height + height * (i // (height * down) + size // (height * down) * (b // across))
    lane = j + size * (b % across + across * (i // height % down))
    return np.asarray(lane * (blocks * size * size // WAVE_SIZE) + item)


class _Operand(NamedTuple):
    slots: Sequence[int]
    element: _Element
    places: Array

    def read(self, block: AmdBlock, waves: Lanes) -> tuple[Array, Poison | None]:
        """For each wave and block, a matrix, and which of its elements are undefined."""

        def arranged(rows: Array) -> Any:
            return self.element.split(rows).reshape(waves.warp_count, -1).take(self.places, axis=1)

        rows, poison = block.registers.gather(self.slots, waves)
        values = self.element.decode(arranged(rows)).astype(np.float64)
        return values, poison and Poison(arranged(poison.bits) != 0, poison.origin)


def _scale(d: Decoder, text: str, byte: int, rows: int, k_size: int) -> _Operand:
    """A lane has the power of two for 32 consecutive k of its row."""
    element = _Element(8, lambda bits: np.where(bits == 0xFF, np.nan, np.ldexp(1.0, bits.astype(np.int32) - 127)))
    places = _factor_places(1, rows, k_size // 32, 1).repeat(32, axis=2) * 4 + byte
    return _Operand(source_slots(d, text, type_of("u32")), element, places)


def _factors(d: Decoder, texts: list[str], types: list[str], blocks: int, size: int, k_size: int) -> list[_Operand]:
    """A, B, and their scales if they have any."""
    count = blocks * size * k_size // WAVE_SIZE
    if types == ["f8f6f4"]:  # 8-bit elements come in two runs of 16, each for one half of K
        elements = [_F8F6F4[d.option(name, range(5))] for name in ("cbsz", "blgp")]
        places = [_factor_places(1, size, k_size, 2 if element.bits == 8 else 1) for element in elements]
    else:
        float8 = {name: _Element(8, format.decode) for name, format in d.architecture.float8.items()}
        elements = [(_ELEMENTS | float8)[name] for name in (types[0], types[-1])]
        plain, sharing = _factor_places(blocks, size, k_size, 1), 1 << d.option("cbsz", range(blocks.bit_length()))
        places = [
            plain[np.arange(blocks) // sharing * sharing + d.option("abid", range(sharing))],
            _B_LANES[d.option("blgp", range(1 if types == ["f64"] else 8))][plain // count] * count + plain % count,
        ]
    factors = [
        _Operand(d.registers(text, count * element.bits // 32, "va"), element, where)
        for text, element, where in zip(texts, elements, places, strict=False)
    ]
    if scales := texts[3:]:
        low, high = d.bits("op_sel"), d.bits("op_sel_hi")
        factors += [_scale(d, text, low[i] + 2 * high[i], size, k_size) for i, text in enumerate(scales)]
    return factors


@instruction(*_names(_SHAPES), *_names(_GFX950_SHAPES))
def multiply(d: Decoder) -> Step:
    if d.name in _NEWER:
        d.needs_gfx950()
    if "xf32" in d.name and d.architecture is not GFX942:
        raise Fault(f"{d.architecture.name} has no xf32 instructions")
    result, shape, *types = d.name.replace("scale_", "").split("_")[2:]
    blocks = int(types.pop(0)[:-1]) if types[0][0].isdigit() else 1
    (size, _, k_size), type = map(int, shape.split("x")), type_of(result)
    destination, *texts = d.operands(6 if "scale" in d.name else 4)
    factors = _factors(d, texts, types, blocks, size, k_size)
    places = _result_places(blocks, size, result == "f64")
    words = places.size // WAVE_SIZE * type.bits // 32
    targets, order = d.registers(destination, words, "va"), np.argsort(places.ravel())
    if slots.named(texts[2]):
        addends: Sequence[int] = d.registers(texts[2], words, "va")
    else:
        addends = list(source_slots(d, texts[2], type)) * (places.size // WAVE_SIZE)
    operands = [*factors, _Operand(addends, _Element(type.bits, lambda bits: bits.view(type.dtype)), places)]
    negated = d.bits("neg") if result == "f64" else [0] * 3
    product_sign, addend_sign = (-1.0) ** (negated[0] + negated[1]), (-1.0) ** negated[2]

    def in_registers(matrices: Array) -> Any:
        return matrices.reshape(len(matrices), -1).take(order, axis=1).view(np.uint32).reshape(-1, words)

    def run(block: AmdBlock, waves: Lanes) -> None:
        (a, b, *scales, c), poisons = zip(*(operand.read(block, waves) for operand in operands), strict=True)
        if scales:
            a, b = a * scales[0], b * scales[1]
        total = product_sign * (a @ b.swapaxes(2, 3)) + addend_sign * c
        total = (total.astype(np.int64) if result == "i32" else total).astype(type.dtype)
        poison = None
        if found := next(filter(None, poisons), None):
            spoiled = poisons[-1].bits if poisons[-1] else np.zeros(c.shape, bool)
            for i, each in enumerate(poisons[:-1]):  # a row of A spoils a row, and one of B a column
                if each:
                    spoiled = spoiled | np.expand_dims(each.bits.any(axis=3), 3 - i % 2)
            poison = Poison(in_registers(smear(spoiled, type.raw)), found.origin)
        block.check_overwrite(targets, waves)
        block.registers.scatter(targets, in_registers(total), waves, poison)

    return run


_NEWER = set(_names(_GFX950_SHAPES))
