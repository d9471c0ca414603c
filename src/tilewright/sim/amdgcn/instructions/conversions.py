"""Conversions between number formats."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.alu import alu, define
from tilewright.sim.amdgcn.architecture import E2M1
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.operands import SELECTS, Field, type_of
from tilewright.sim.elementwise import Function, Rule
from tilewright.sim.formats import BFLOAT16, FLOAT16, Format, Rounding
from tilewright.sim.program import Array, Step
from tilewright.sim.registers import smear

_ROUNDINGS = (Rounding.NEAREST_EVEN, Rounding.UP, Rounding.DOWN, Rounding.ZERO)
_SATURATES = 23, 1  # the MODE bit that makes overflow give the largest number


def _to_integer(type: str, rounding: Function = np.trunc) -> Function:
    limits = np.iinfo(type_of(type).dtype)
    return lambda x: np.nan_to_num(rounding(x.astype(np.float64))).clip(limits.min, limits.max).astype(np.int64)


def _quieted(x: Array) -> Any:
    """A conversion quiets a signalling NaN, which NumPy's does not."""
    return x * x.dtype.type(1)


def _separately(values: Sequence[Array], poison: Sequence[Array]) -> Array:
    """The rule for two numbers that are converted side by side."""
    return smear(np.array(poison[:2]) != 0, np.dtype(np.uint32))


def _encode(d: Decoder, format: Format, rounding: Rounding = Rounding.NEAREST_EVEN) -> Function:
    if format is E2M1:
        return lambda x: format.encode(np.nan_to_num(x), rounding, saturate=True)
    if format.sign <= 1 << 15 and d.mode(*_SATURATES):
        return lambda x: np.where(np.isinf(x), format.encode(x), format.encode(x, rounding, saturate=True))
    return lambda x: format.encode(x, rounding)


for _to, _from in [*product(("i32", "u32"), ("f32", "f64")), ("i16", "f16"), ("u16", "f16")]:
    define(f"v_cvt_{_to}_{_from}", f"{_to} = {_from}", _to_integer(_to))
for _to, _from in [("f32", "f16"), ("f64", "f32"), ("f64", "i32"), ("f64", "u32")]:
    define(f"v_cvt_{_to}_{_from}", f"{_to} = {_from}", _quieted, rounds=True)
for _byte in range(4):
    define(
        f"v_cvt_f32_ubyte{_byte}",
        "f32 = u32",
        lambda a, shift=8 * _byte: a >> shift & 0xFF,
        lambda values, poison, shift=8 * _byte: smear(poison[0] >> shift & 0xFF != 0, poison[0].dtype),  # type: ignore[misc]
    )
define("v_cvt_flr_i32_f32", "i32 = f32", _to_integer("i32", np.floor))
define("v_cvt_rpi_i32_f32", "i32 = f32", _to_integer("i32", lambda x: np.floor(x + 0.5)))
define("v_cvt_off_f32_i4", "f32 = i32", lambda a: (a << 28 >> 28) / 16)
define("v_cvt_f32_bf16", "f32 = b16", BFLOAT16.decode, gfx950=True)
define("v_cvt_pk_u16_u32", "2u16 = u32 u32", lambda a, b: np.minimum([a, b], 0xFFFF), _separately)
define("v_cvt_pk_i16_i32", "2i16 = i32 i32", lambda a, b: np.clip([a, b], -0x8000, 0x7FFF), _separately)
define("v_sat_pk_u8_i16", "u16 = 2i16", lambda a: a[0].clip(0, 255) | a[1].clip(0, 255) << 8)


@instruction(*(f"v_cvt_{pair}" for pair in ("f16_f32", "f32_f64", "f32_i32", "f32_u32", "f16_i16", "f16_u16")))
def narrow(d: Decoder) -> Step:
    to, origin = d.name.split("_")[2:]
    type = type_of(to)
    assert type.format
    encode = _encode(d, type.format, _ROUNDINGS[d.mode(0 if to == "f32" else 2, 2)])
    return alu(d, f"{to} = {origin}", lambda x: encode(x).view(type.dtype), rounds=True)


@instruction("v_cvt_pkrtz_f16_f32", "v_cvt_pk_f16_f32", "v_cvt_pk_bf16_f32")
def narrow_pair(d: Decoder) -> Step:
    if "rtz" not in d.name:
        d.needs_gfx950()
    rounding = Rounding.ZERO if "rtz" in d.name else Rounding.NEAREST_EVEN
    if "bf16" in d.name:
        return alu(d, "2u16 = f32 f32", lambda a, b: BFLOAT16.encode(np.array([a, b])), _separately)
    encode = _encode(d, FLOAT16, rounding)
    return alu(d, "2f16 = f32 f32", lambda a, b: encode(np.array([a, b])).view(np.float16), _separately)


def _small_format(d: Decoder, name: str) -> tuple[Format, int]:
    """With its width."""
    return (E2M1, 4) if name == "fp4" else (d.architecture.float8[name], 8)


def _power_of_two(scale: Array) -> Array:
    """Only a scale's exponent counts."""
    exponent = (scale >> 23 & 0xFF).astype(np.int32)
    return np.where(exponent == 0xFF, np.nan, np.ldexp(1.0, exponent - 127))


def _splitter(width: int, count: int) -> Function:
    shifts = np.arange(count, dtype=np.uint32)[:, None] * width
    return lambda a: (a >> shifts & (1 << width) - 1).squeeze()


def _widening_rule(split: Function) -> Rule:
    return lambda values, poison: smear((split(poison[0]) | (poison[1] if poison[1:] else 0)) != 0, poison[0].dtype)


@instruction(*(f"v_cvt_{pk}f32_{name}" for pk in ("", "pk_") for name in ("fp8", "bf8")))
def widen_float8(d: Decoder) -> Step:
    format, count = d.architecture.float8[d.name[-3:]], 1 + ("pk" in d.name)
    split = _splitter(8, count)
    return alu(d, f"{'2f32' if count > 1 else 'f32'} = u32", lambda a: format.decode(split(a)), _widening_rule(split))


@instruction(
    *(f"v_cvt_scalef32_pk_{to}_{name}" for to in ("f32", "f16", "bf16") for name in ("fp8", "bf8", "fp4")),
    *(f"v_cvt_scalef32_{to}_{name}" for to in ("f32", "f16") for name in ("fp8", "bf8")),
)
def widen_scaled(d: Decoder) -> Step:
    d.needs_gfx950()
    *_, to, name = d.name.split("_")
    (format, width), count, chosen = _small_format(d, name), 1 + ("_pk_" in d.name), d.bits("op_sel")
    size, split = width * count, _splitter(width, count)
    fields = {1: Field(size * (chosen[0] + 2 * chosen[1] * (size == 8)), size)}
    if count == 1 and to == "f16":
        fields[0] = SELECTS[f"WORD_{chosen[2]}"]

    def function(a: Array, scale: Array) -> Any:
        x = format.decode(split(a)) * _power_of_two(scale)
        return BFLOAT16.encode(x) if to == "bf16" else x

    signature = f"{'2' * (count - 1)}{'u16' if to == 'bf16' else to} = u32 u32"
    return alu(d, signature, function, _widening_rule(split), fields=fields, keeps_half=True)


@instruction(
    "v_cvt_pk_fp8_f32",
    "v_cvt_pk_bf8_f32",
    *(f"v_cvt_scalef32_pk_{name}_{origin}" for origin in ("f32", "f16", "bf16") for name in ("fp8", "bf8", "fp4")),
)
def narrow_to_small(d: Decoder) -> Step:
    """Two numbers go to one part of the result's register, and the rest of it stays."""
    *_, name, origin = d.name.split("_")
    (format, width), scales, chosen = _small_format(d, name), "scale" in d.name, d.bits("op_sel")
    if scales:
        d.needs_gfx950()
    operands = {"f32": "f32 f32", "f16": "2f16", "bf16": "2b16"}[origin] + (" u32" if scales else "")
    part = chosen[2] + 2 * chosen[3] if name == "fp4" else chosen[len(operands.split())]
    encode = _encode(d, format)

    def join(pair: Array) -> Any:
        return pair[0] & (1 << width) - 1 | pair[1].astype(np.uint32) << width

    def function(*operands: Array) -> Any:
        pair = np.array(operands[:2]) if origin == "f32" else operands[0]
        pair = (BFLOAT16.decode(pair) if origin == "bf16" else pair).astype(np.float64)
        return join(encode(pair / _power_of_two(operands[-1]) if scales else pair))

    def rule(values: Sequence[Array], poison: Sequence[Array]) -> Any:
        pair = np.array(poison[:2]) if origin == "f32" else poison[0]
        return join(smear((pair | poison[-1] * scales if scales else pair) != 0, np.dtype(np.uint8)))

    return alu(d, f"u32 = {operands}", function, rule, fields={0: Field(2 * width * part, 2 * width)}, keeps_half=True)
