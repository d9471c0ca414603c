"""Floating-point arithmetic. The hardware's approximations, good to about an ulp, are rounded correctly here."""

from __future__ import annotations

import math
from functools import cache, reduce
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.alu import alu, define
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.instructions.bits import moving
from tilewright.sim.amdgcn.operands import SELECTS, type_of
from tilewright.sim.elementwise import Function
from tilewright.sim.formats import BFLOAT16, FLOAT32, Rounding
from tilewright.sim.program import Array, Step
from tilewright.sim.reductions import some
from tilewright.sim.rounding import fused_multiply_add


def fma(a: Array, b: Array, c: Array) -> Array:
    format = type_of(f"f{8 * c.itemsize}").format
    assert format
    return fused_multiply_add(a, b, c, format, Rounding.NEAREST_EVEN).view(c.dtype)


def is_signalling(x: Array) -> Any:
    return np.isnan(x) & (x.view(f"u{x.itemsize}") >> np.finfo(x.dtype).nmant - 1 & 1 == 0)


def _extreme(is_maximum: bool, keeps_nan: bool = False) -> Function:
    """-0 is less than +0. A quiet NaN gives way to a number, unless the instruction `keeps_nan`."""

    def function(a: Array, b: Array) -> Any:
        first = (a > b if is_maximum else a < b) | (a == b) & (np.signbit(a) != is_maximum)
        result = np.where(first, a, b)
        if not some(nans := np.isnan(a) | np.isnan(b)):
            return result
        spoiled = nans if keeps_nan else is_signalling(a) | is_signalling(b)
        return np.where(spoiled, np.nan, np.where(np.isnan(b), a, result))

    return lambda *operands: reduce(function, operands)


_minimum, _maximum = _extreme(False), _extreme(True)


def _median(a: Array, b: Array, c: Array) -> Any:
    middle = _maximum(_minimum(a, b), _minimum(_maximum(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), _minimum(a, b, c), middle)


def _flushed(x: Array) -> Array:
    return FLOAT32.flush(x.view(np.uint32)).view(np.float32)


def _approximation(function: Function) -> Function:
    """In float32, these instructions treat subnormal operands and results as zeros, whatever the mode."""

    def run(x: Array) -> Any:
        if x.dtype != np.float32:
            return function(x.astype(np.float64))
        return _flushed(function(_flushed(x).astype(np.float64)).astype(np.float32))

    return run


def _fraction(x: Array) -> Any:
    return np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0)))


def _sine(turns: Array) -> Any:
    halves = np.rint(2 * turns)
    return np.where(turns == 0, turns, np.sin(2 * np.pi * (turns - halves / 2)) * (1 - 2 * (halves % 2)) + 0.0)


@cache
def _two_over_pi() -> int:
    """Its first 1,200 bits, by Machin's formula."""
    one = 1 << 1300
    fifth, small = (sum((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(300)) for n in (5, 239))
    return int((one << 1201) // (16 * fifth - 4 * small))


def _reduction_factor(x: float, segment: int) -> float:
    """53 bits of 2/π, counting from the first that matters to x·2/π modulo 4."""
    exponent = math.frexp(x)[1] + 1022
    shift = 53 * (segment & 31) + max(exponent - 1077, 0)
    return math.ldexp(_two_over_pi() << shift >> 1200 - 53 & 2**53 - 1, 128 * (exponent >= 1968) - 53 - shift)


def _dot(a: Array, b: Array, c: Array) -> Any:
    if a.dtype == np.uint16:
        a, b = BFLOAT16.decode(a), BFLOAT16.decode(b)
    return (a.astype(np.float64) * b).sum(axis=0) + c


_APPROXIMATIONS: dict[str, Function] = {
    "rcp": np.reciprocal,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "exp": np.exp2,
    "log": np.log2,
    "sin": _sine,
    "cos": lambda turns: _sine(0.25 - np.abs(turns) % 1),
}
_BINARY: dict[str, Function] = {"add": np.add, "mul": np.multiply, "min": _minimum, "max": _maximum}
_EXACT: dict[str, Function] = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}
_EXACT |= {"fract": _fraction, "frexp_mant": lambda x: np.frexp(x)[0]}

for _t in ("f16", "f32", "f64"):
    _one, _two, _three = (f"{_t} = " + f"{_t} " * count for count in (1, 2, 3))
    _half, _exponent = _t == "f16", "i16" if _t == "f16" else "i32"
    for _name, _function in _BINARY.items():
        define(f"v_{_name}_{_t}", _two, _function)
    for _name, _function in _EXACT.items():
        define(f"v_{_name}_{_t}", _one, _function)
    for _name in list(_APPROXIMATIONS)[: 3 if _t == "f64" else None]:
        define(f"v_{_name}_{_t}", _one, _approximation(_APPROXIMATIONS[_name]))
    define(f"v_fma_{_t}", _three, fma, keeps_half=_half)
    define(f"v_ldexp_{_t}", f"{_t} = {_t} {_exponent}", np.ldexp)
    define(f"v_frexp_exp_{_exponent}_{_t}", f"{_exponent} = {_t}", lambda x: np.frexp(x)[1] * np.isfinite(x))
    if _t != "f64":
        define(f"v_sub_{_t}", _two, np.subtract)
        define(f"v_subrev_{_t}", _two, lambda a, b: b - a)
        for _name, _function in {"min3": _minimum, "max3": _maximum, "med3": _median}.items():
            define(f"v_{_name}_{_t}", _three, _function, keeps_half=_half)

define("v_rcp_iflag_f32", "f32 = f32", _approximation(np.reciprocal))
define("v_mul_legacy_f32", "f32 = f32 f32", lambda a, b: np.where((a == 0) | (b == 0), 0, a * b))
define("v_trig_preop_f64", "f64 = f64 u32", np.frompyfunc(_reduction_factor, 2, 1))
define("v_fmac_f32", "f32 = f32 f32 f32@0", fma)
define("v_fmac_f64", "f64 = f64 f64 f64@0", fma)
define("v_fmaak_f32 v_fmamk_f32", "f32 = f32 f32 f32", fma)
define("v_fma_legacy_f16", "f16 = f16 f16 f16", fma)
define("v_mad_f16", "f16 = f16 f16 f16", lambda a, b, c: a * b + c, keeps_half=True)
define("v_mad_legacy_f16 v_madak_f16 v_madmk_f16", "f16 = f16 f16 f16", lambda a, b, c: a * b + c)
define("v_mac_f16", "f16 = f16 f16 f16@0", lambda a, b, c: a * b + c)
define("v_pack_b32_f16", "2f16 = f16 f16", *moving(lambda a, b: np.array([a, b])))

for _t in ("f16", "f32"):
    define(f"v_pk_add_{_t}", f"2{_t} = 2{_t} 2{_t}", np.add)
    define(f"v_pk_mul_{_t}", f"2{_t} = 2{_t} 2{_t}", np.multiply)
    define(f"v_pk_fma_{_t}", f"2{_t} = 2{_t} 2{_t} 2{_t}", fma)
define("v_pk_fmac_f16", "2f16 = 2f16 2f16 2f16@0", fma)
define("v_pk_min_f16", "2f16 = 2f16 2f16", _minimum)
define("v_pk_max_f16", "2f16 = 2f16 2f16", _maximum)
for _name in ("minimum3", "maximum3"):
    _function = _extreme(_name == "maximum3", keeps_nan=True)
    define(f"v_{_name}_f32", "f32 = f32 f32 f32", _function, gfx950=True)
    define(f"v_pk_{_name}_f16", "2f16 = 2f16 2f16 2f16", _function, gfx950=True)

define("v_dot2_f32_f16", "f32 = 2f16 2f16 f32", _dot)
define("v_dot2c_f32_f16", "f32 = 2f16 2f16 f32@0", _dot)
define("v_dot2_f32_bf16", "f32 = 2b16 2b16 f32", _dot, gfx950=True)
define("v_dot2c_f32_bf16", "f32 = 2b16 2b16 f32@0", _dot, gfx950=True)


@instruction("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16")
def mixed_fma(d: Decoder) -> Step:
    """op_sel_hi says which operands are float16, and op_sel in which half of its register each of those is."""
    halves, narrow = d.bits("op_sel"), d.bits("op_sel_hi")
    fields = {i + 1: SELECTS[f"WORD_{halves[i]}"] for i in range(3) if narrow[i]}
    if d.name.endswith("f16"):
        fields[0] = SELECTS["WORD_1" if "hi" in d.name else "WORD_0"]
    signature = f"{d.name[-3:]} = " + " ".join("f16" if each else "f32" for each in narrow[:3])
    return alu(d, signature, lambda *xs: fma(*(x.astype(np.float32) for x in xs)), fields=fields, keeps_half=True)
