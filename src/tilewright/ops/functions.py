"""Scalar functions that the operators' programs share: the activations, and quick exponentials."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewright.language as T
from tilewright.ops.dispatch import Call

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: T.if_then_else(x < 0, 0, x),  # T.max would lose a NaN.
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * T.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),  # 1 + tanh u = 2 sigmoid 2u
    "silu": lambda x: x * T.sigmoid(x),
}


def check_activation(call: Call, activation: object) -> None:
    if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
        raise call.error(f"`activation` is one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}")


LOG2_E = math.log2(math.e)
"""exp(x) is exp2(x * LOG2_E), and the factor often folds into another."""


def approximate_for(dtype: str) -> None:
    """A GPU's own exponential is several times faster, and errs by far less than a 16-bit result can show."""
    T.annotate_pass_configs({"tl.enable_fast_math": T.dtype(dtype).bits == 16})
