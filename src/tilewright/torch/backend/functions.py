"""What PyTorch's pointwise operators compute, as functions of the kernel language.

Each takes its operator's numbers in the schema's order, all of one type, and the other arguments by name.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

import tilewright.language as T
from tilewright.ir.dtypes import BY_NAME
from tilewright.ops.functions import ACTIVATIONS

aten = torch.ops.aten


def is_float(dtype: str) -> bool:
    return BY_NAME[dtype].is_float


def working_type(dtype: str) -> str:
    return BY_NAME[dtype].working.name


def converted(x: Any, to: str) -> Any:
    if to == "bool":
        return x != 0
    # In PyTorch a float wraps into a narrow integer, and in the language it saturates.
    return T.int64(x) if is_float(x.dtype) and to in ("uint8", "int8", "int16") else x


def known_value(x: Any) -> Any:
    """None for what is known only when the kernel runs."""
    return x if isinstance(x, int) else getattr(x, "value", None)


def _add(a: Any, b: Any, alpha: Any) -> Any:
    return a + (b if known_value(alpha) == 1 else b * alpha)


def _subtract(a: Any, b: Any, alpha: Any) -> Any:
    return a - (b if known_value(alpha) == 1 else b * alpha)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    return a // b if rounding_mode == "floor" else T.truncdiv(a, b)


def _power(x: Any, y: Any) -> Any:
    roots: dict[Any, Callable[[Any], Any]] = {
        0.5: T.sqrt,
        -0.5: T.rsqrt,
        -1: lambda x: 1 / x,
        -2: lambda x: 1 / (x * x),
    }
    if (known := known_value(y)) in roots:
        return roots[known](x)
    return T.pow(x, y if known is None or is_float(x.dtype) else int(known))


def maximum(a: Any, b: Any) -> Any:
    """Unlike `T.max`, it keeps a NaN."""
    return T.if_then_else(T.isnan(a) | (a > b), a, b) if is_float(a.dtype) else T.max(a, b)


def _minimum(a: Any, b: Any) -> Any:
    return T.if_then_else(T.isnan(a) | (a < b), a, b) if is_float(a.dtype) else T.min(a, b)


def _clamp(x: Any, *bounds: Any, **absent: None) -> Any:
    limits = (limit for name, limit in (("min", maximum), ("max", _minimum)) if name not in absent)
    for limit, bound in zip(limits, bounds, strict=True):
        x = limit(bound, x)
    return x


def _expm1(x: Any) -> Any:
    """Near zero, the rounding of the exponential cancels against that of its logarithm."""
    e = T.exp(x)
    return T.if_then_else(abs(x) < 1, T.if_then_else(e == 1, x, (e - 1) * x / T.log(e)), e - 1)


def _gelu_slope(x: Any, approximate: str) -> Any:
    if approximate == "none":
        return 0.5 * (1 + T.erf(x * math.sqrt(0.5))) + x * T.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    scale = math.sqrt(8 / math.pi)
    share = T.sigmoid(scale * (x + 0.044715 * x**3))
    return share + x * share * (1 - share) * (scale + 3 * 0.044715 * scale * x * x)


_SAME_NAME = (
    "exp exp2 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_COSTLY: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): getattr(T, name) for name in (*_SAME_NAME.split(), "erf", "sigmoid", "hypot")},
    aten.expm1: _expm1,
    aten.silu: ACTIVATIONS["silu"],
    aten.gelu: lambda x, approximate: ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"](x),
    aten.gelu_backward: lambda grad, x, approximate: grad * _gelu_slope(x, approximate),
}
COSTLY = frozenset(_COSTLY.values())
"""Those that are worth computing only once."""

ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **_COSTLY,
    aten.add: _add,
    aten.sub: _subtract,
    aten.rsub: lambda a, b, alpha: _subtract(b, a, alpha),
    aten.mul: operator.mul,
    aten.div: _divide,
    aten.floor_divide: operator.floordiv,
    aten.remainder: operator.mod,
    aten.reciprocal: lambda x: 1 / x,
    aten.pow: _power,
    aten.pow.Tensor_Tensor: T.pow,
    aten.neg: operator.neg,
    aten.abs: abs,
    aten.sign: lambda x: T.int32(x > 0) - T.int32(x < 0),
    aten.floor: T.floor,
    aten.ceil: T.ceil,
    aten.trunc: T.trunc,
    aten.round.default: T.nearbyint,
    aten.maximum: maximum,
    aten.minimum: _minimum,
    aten.clamp: _clamp,
    aten.clamp_min: maximum,
    aten.clamp_max: _minimum,
    aten.relu: ACTIVATIONS["relu"],
    aten.where.self: T.if_then_else,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
}
"""They work in their result's type."""

COMPARISONS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    aten.isnan: T.isnan,
    aten.isinf: T.isinf,
    aten.logical_not: lambda x: x == 0,
    aten.logical_and: lambda a, b: (a != 0) & (b != 0),
    aten.logical_or: lambda a, b: (a != 0) | (b != 0),
    aten.logical_xor: lambda a, b: (a != 0) ^ (b != 0),
}
"""They work in their operands' common type."""
