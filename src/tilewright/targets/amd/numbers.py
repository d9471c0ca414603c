"""The hardware's conversions, its exponential, and the approximations that fast math allows."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, UINT8, UINT16, DType
from tilewright.ir.operators import Op
from tilewright.targets.amd.mfma import FLOAT8_NAMES
from tilewright.targets.gpu.instructions import in_any_base
from tilewright.targets.llvm.math import Specializations
from tilewright.targets.llvm.math.exponentials import exp_from_exp2
from tilewright.targets.llvm.values import Val


def narrowed(value: Val, dtype: DType, architecture: str) -> Val | None:
    code = value.code
    if dtype is FLOAT16 or (dtype is BFLOAT16 and architecture == "gfx950"):
        return value.to(dtype).bits_as(UINT16)
    if name := FLOAT8_NAMES[architecture].get(dtype):
        assert dtype.format
        inside = code.select(value > dtype.format.largest, dtype.format.largest, value)
        inside = code.select(inside < -dtype.format.largest, -dtype.format.largest, inside)
        operands = [inside, inside, code.const(0, INT32), code.const(0, BOOL)]
        return code.intrinsic(f"amdgcn.cvt.pk.{name}.f32", operands, INT32).to(UINT8)
    return None


def widened(stored: Val, dtype: DType, architecture: str) -> Val | None:
    if name := FLOAT8_NAMES[architecture].get(dtype):
        return stored.code.intrinsic(f"amdgcn.cvt.f32.{name}", [stored.to(INT32), stored.code.const(0, INT32)], FLOAT32)
    return None


def _approximate(name: str) -> Callable[[Val], Val]:
    return lambda x: x.code.elementwise(f"amdgcn.{name}", x)


_exp2, _log2, _sin, _cos, _reciprocal = map(_approximate, ("exp2", "log", "sin", "cos", "rcp"))

FUNCTIONS: Specializations = {
    (Op.EXP2, FLOAT32): lambda x: x.code.elementwise("exp2", x),  # LLVM rescales where v_exp_f32 would flush.
    (Op.EXP, FLOAT32): lambda x: exp_from_exp2(x, _exp2, lambda y: y.code.elementwise("amdgcn.fmed3", y, 0.0, 1.0)),
}

APPROXIMATIONS: dict[Op, Callable[..., Val]] = {
    **in_any_base(_exp2, _log2),
    Op.SIN: lambda x: _sin(x * (1 / math.tau)),
    Op.COS: lambda x: _cos(x * (1 / math.tau)),
    Op.SQRT: _approximate("sqrt"),
    Op.RSQRT: _approximate("rsq"),
    Op.DIV: lambda a, b: a * _reciprocal(b),
}
