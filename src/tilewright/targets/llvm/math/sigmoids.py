"""tanh and erf: an odd polynomial near zero, and beyond it 1 less an exponential tail."""

from __future__ import annotations

from tilewright.ir.dtypes import FLOAT32, FLOAT64
from tilewright.targets.llvm.builder import Val
from tilewright.targets.llvm.math.arithmetic import at_most, fma, magnitude, polynomial, with_sign_of
from tilewright.targets.llvm.math.coefficients import ERF, ERFC, SHORT_EXP2, TANH
from tilewright.targets.llvm.math.exponential import LOG2_E, exp2_factors

_ERF_IS_ONE = {FLOAT32: 4, FLOAT64: 6}


def tanh(x: Val) -> Val:
    size, square = magnitude(x), x * x
    near = fma(size * square, polynomial(square, TANH[x.dtype]), size)
    mantissa, scale = exp2_factors(size.min(20), 2 * LOG2_E, SHORT_EXP2[x.dtype])
    return with_sign_of(x, x.code.select(size > 0.625, 1 - 2 / fma(mantissa, scale, 1), near))


def erf(x: Val) -> Val:
    size = at_most(magnitude(x), _ERF_IS_ONE[x.dtype])
    near = fma(size, polynomial(size * size, ERF[x.dtype]), size)
    mantissa, scale = exp2_factors(polynomial(size - 1, ERFC[x.dtype]), 1, SHORT_EXP2[x.dtype])
    return with_sign_of(x, x.code.select(size > 1, fma(-mantissa, scale, 1), near))
