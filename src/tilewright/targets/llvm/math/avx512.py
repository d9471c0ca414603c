"""The float32 functions that AVX-512 shortens. Its instructions on exponents know denormals, infinities and NaN."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.ir.dtypes import BOOL, FLOAT32, INT16, INT32
from tilewright.ir.operators import Op
from tilewright.targets.llvm.math import Specializations, exponentials
from tilewright.targets.llvm.math.arithmetic import at_most, fma, magnitude, nearest_whole, polynomial, with_sign_of
from tilewright.targets.llvm.math.coefficients import ERF_PIECES, TANH_PIECES
from tilewright.targets.llvm.values import Val

_LANES = 16
_CURRENT_ROUNDING = 4
_TO_NEAREST = 0b1000  # For vreduceps.
_AROUND_ONE = 0b1111  # For vgetmantps: from 3/4 to 3/2, and NaN for a negative number.


def _exp2(x: Val) -> Val:
    rest = _instruction("mask.reduce.ps", x, _TO_NEAREST)
    return _scaled(exponentials.exp2_near_zero(rest), x - rest)


def _exp(x: Val) -> Val:
    # A huge x needs no clamp. Its polynomial is nonsense, but being of even degree is positive, and so overflows.
    n, _ = nearest_whole(x, exponentials.LOG2_E)
    return _scaled(exponentials.exp_over_power_of_two(x, n), n)


def _scaled(mantissa: Val, n: Val) -> Val:
    """The mask spares a softmax's masked lanes an underflow, which some CPUs do slowly."""
    return _instruction("mask.scalef.ps", mantissa, n, where=~(n < -150))


def _split(x: Val) -> tuple[Val, Val]:
    mantissa = _instruction("mask.getmant.ps", x, _AROUND_ONE)
    return _instruction("mask.getexp.ps", x) - _instruction("mask.getexp.ps", mantissa), mantissa - 1


def _rsqrt(x: Val) -> Val:
    """A step of Newton's method. At zero and infinity that gives NaN, but the estimate is exact."""
    estimate = _instruction("rsqrt14.ps", x)
    error = fma(-x * estimate, estimate, 1)
    return x.code.select(error.eq(error), fma(estimate * 0.5, error, estimate), estimate)


def _odd_in_pieces(x: Val, slope: float, stretch: float, table: Sequence[Sequence[float]]) -> Val:
    """Sixteen polynomials, four for each binade of slope·|x| + 2. A register holds one coefficient of them all."""
    size = at_most(magnitude(x), 29.99 / slope)
    piece = fma(size, slope, 2).bits_as(INT32) >> 21
    centre, *coefficients = (_looked_up(row, piece) for row in table)
    return with_sign_of(x, polynomial(fma(size, stretch, -centre), coefficients))


def _looked_up(row: Sequence[float], index: Val) -> Val:
    code, table = index.code, index.code.vector(row, FLOAT32)
    found = [code.intrinsic("x86.avx512.permvar.sf.512", [table, part], FLOAT32, _LANES) for part in _registers(index)]
    return _joined(found, index.lanes)


def _instruction(name: str, *operands: Val | int, where: Val | None = None) -> Val:
    """An instruction, for vectors of any length. An integer is an immediate. Lanes outside `where` give zero."""
    vectors = [operand for operand in operands if isinstance(operand, Val)]
    code, lanes, results = vectors[0].code, vectors[0].lanes, []
    immediates = [code.const(operand, INT32) for operand in operands if isinstance(operand, int)]
    rounding = [code.const(_CURRENT_ROUNDING, INT32)] if name.startswith("mask.") else []
    where = code.const(1, BOOL, lanes) if where is None else where
    for mask, *parts in zip(*map(_registers, [where, *vectors]), strict=True):
        args = [*parts, *immediates, code.const(0, FLOAT32, _LANES), mask.regrouped(INT16), *rounding]
        results.append(code.intrinsic(f"x86.avx512.{name}.512", args, FLOAT32, _LANES))
    return _joined(results, lanes)


def _registers(value: Val) -> list[Val]:
    if value.lanes == 1 or value.lanes == _LANES:
        return [value.splat(_LANES)]
    zeros = value.code.const(0, value.dtype, value.lanes)
    starts = range(0, value.lanes, _LANES)
    return [value.shuffle([min(start + lane, value.lanes) for lane in range(_LANES)], zeros) for start in starts]


def _joined(parts: list[Val], lanes: int) -> Val:
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    (whole,) = parts
    return whole if lanes == whole.lanes else whole.lane(0) if lanes == 1 else whole.shuffle(range(lanes))


FUNCTIONS: Specializations = {
    (Op.EXP, FLOAT32): _exp,
    (Op.EXP2, FLOAT32): _exp2,
    (Op.LOG, FLOAT32): partial(exponentials.log, split=_split),
    (Op.LOG2, FLOAT32): partial(exponentials.log2, split=_split),
    (Op.LOG10, FLOAT32): partial(exponentials.log10, split=_split),
    (Op.LOG1P, FLOAT32): partial(exponentials.log1p, split=_split),
    (Op.POW, FLOAT32): partial(exponentials.power, split=_split),
    (Op.RSQRT, FLOAT32): _rsqrt,
    (Op.TANH, FLOAT32): lambda x: _odd_in_pieces(x, *TANH_PIECES),
    (Op.ERF, FLOAT32): lambda x: _odd_in_pieces(x, *ERF_PIECES),
}
