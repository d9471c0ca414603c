"""Float32 and float64 math as plain arithmetic, for any number of lanes and any back end.

LLVM's own would call the C library for each lane, and a GPU has none. A target whose instructions do a function better
says so for each module:

    math.specialize(module, {(Op.EXP2, FLOAT32): lambda x: x.code.elementwise("exp2", x)})
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from tilewright.ir.dtypes import FLOAT64, DType
from tilewright.ir.operators import Op
from tilewright.targets.llvm.builder import Module
from tilewright.targets.llvm.math import angles, exponentials, hyperbolic, remainder, trigonometric
from tilewright.targets.llvm.math.arithmetic import call_shared
from tilewright.targets.llvm.values import Val

Specializations = Mapping[tuple[Op, DType], Callable[..., Val]]

_PORTABLE: dict[Op, Callable[..., Val]] = {
    Op.EXP: exponentials.exp,
    Op.EXP2: exponentials.exp2,
    Op.LOG: exponentials.log,
    Op.LOG2: exponentials.log2,
    Op.LOG10: exponentials.log10,
    Op.LOG1P: exponentials.log1p,
    Op.POW: exponentials.power,
    Op.RSQRT: exponentials.rsqrt,
    Op.TANH: exponentials.tanh,
    Op.ERF: exponentials.erf,
    Op.SIN: trigonometric.sin,
    Op.COS: trigonometric.cos,
    Op.TAN: trigonometric.tan,
    Op.FMOD: remainder.fmod,
    Op.ATAN2: angles.atan2,
    Op.ASIN: angles.asin,
    Op.ACOS: angles.acos,
    Op.HYPOT: angles.hypot,
    Op.SINH: hyperbolic.sinh,
    Op.COSH: hyperbolic.cosh,
    Op.ASINH: hyperbolic.asinh,
    Op.ACOSH: hyperbolic.acosh,
    Op.ATANH: hyperbolic.atanh,
}

_specializations: WeakKeyDictionary[Any, Specializations] = WeakKeyDictionary()


def specialize(module: Module, functions: Specializations) -> None:
    """Have `functions` emitted in this module, in place of the portable ones."""
    _specializations[module] = functions


def approximate(op: Op, *args: Val) -> Val:
    dtype = args[0].dtype
    function = _specializations.get(args[0].code.module, {}).get((op, dtype), _PORTABLE[op])
    is_long = op is Op.POW or dtype is FLOAT64
    return call_shared(op, function, *args) if is_long else function(*args)
