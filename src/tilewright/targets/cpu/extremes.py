"""A running maximum or minimum of floats, in two instructions a step.

One plain comparison passes over a NaN if the total is never one, but cannot tell the zeros apart. So the values' bits
have a running minimum too, as integers of a type in which the winning zero is the lowest: +0 as unsigned, -0 as signed.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.expressions import Const
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic


@dataclass(frozen=True, eq=False)
class ReductionStep(Atomic):
    """An update of a reduction's own total, which starts at the identity. A maximum or minimum is then never NaN."""


def is_float_extreme(op: object, dtype: DType) -> bool:
    return dtype.is_float and op in (Op.MIN, Op.MAX)


def winning_zero(op: Op, dtype: DType) -> tuple[Const, DType]:
    """The zero that beats the other, and the integer type whose lowest value has its bits."""
    zero, kind = (0.0, "uint") if op is Op.MAX else (-0.0, "int")
    return build.const(zero, dtype), BY_NAME[f"{kind}{dtype.bits}"]
