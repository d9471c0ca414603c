"""The hardware's conversions, its exponential, and the approximations that fast math allows."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir.dtypes import BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2, FLOAT16, FLOAT32, UINT8, UINT16, UINT32, DType
from tilewright.ir.operators import Op
from tilewright.targets.gpu.instructions import in_any_base
from tilewright.targets.llvm.math import Specializations
from tilewright.targets.llvm.math.exponentials import exp_from_exp2
from tilewright.targets.llvm.values import Val
from tilewright.targets.nvidia.assembly import computed

FLOAT8_NAMES = {FLOAT8_E4M3FN: "e4m3", FLOAT8_E5M2: "e5m2"}
FLOAT8_GENERATION = 89


def narrowed(value: Val, dtype: DType, generation: int) -> Val | None:
    """LLVM's own truncations, since it makes one instruction of two that fill a word."""
    if dtype in (FLOAT16, BFLOAT16):
        return value.to(dtype).bits_as(UINT16)
    if dtype in FLOAT8_NAMES and generation >= FLOAT8_GENERATION:
        return computed(f"cvt.rn.satfinite.{FLOAT8_NAMES[dtype]}x2.f32", UINT16, value, value).to(UINT8)
    return None


def widened(stored: Val, dtype: DType, generation: int) -> Val | None:
    if dtype is FLOAT8_E5M2:
        return (stored.to(UINT16) << 8).bits_as(FLOAT16).to(FLOAT32)
    if dtype is not FLOAT8_E4M3FN:
        return None
    bits = stored.to(UINT16)
    if generation >= FLOAT8_GENERATION:
        return computed("cvt.rn.f16x2.e4m3x2", UINT32, bits).to(UINT16).bits_as(FLOAT16).to(FLOAT32)
    # In a float16's place its exponent is 8 too low, for denormals as well.
    scaled = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).bits_as(FLOAT16) * 256.0
    return stored.code.select((bits & 0x7F).eq(0x7F), math.nan, scaled).to(FLOAT32)


def _approximate(name: str) -> Callable[..., Val]:
    return lambda *args: computed(f"{name}.f32", FLOAT32, *args)


_exp2, _log2 = _approximate("ex2.approx.ftz"), _approximate("lg2.approx.ftz")

FUNCTIONS: Specializations = {
    (Op.EXP2, FLOAT32): _approximate("ex2.approx"),
    (Op.EXP, FLOAT32): lambda x: exp_from_exp2(x, _exp2, lambda y: computed("cvt.sat.f32.f32", FLOAT32, y)),
}

APPROXIMATIONS: dict[Op, Callable[..., Val]] = {
    **in_any_base(_exp2, _log2),
    Op.TANH: _approximate("tanh.approx"),
    Op.SIN: _approximate("sin.approx.ftz"),
    Op.COS: _approximate("cos.approx.ftz"),
    Op.SQRT: _approximate("sqrt.approx.ftz"),
    Op.RSQRT: _approximate("rsqrt.approx.ftz"),
    Op.DIV: _approximate("div.full.ftz"),
}
