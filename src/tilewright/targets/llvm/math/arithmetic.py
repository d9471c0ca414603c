"""The steps that the functions are made of: polynomials, a float's fields, and sums that lose nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir.dtypes import FLOAT32, UINT32, UINT64, DType
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import Val

_MOST_COLD_COPIES = 8

Pair = tuple[Val, Val]
"""A number of twice the precision: a float, and a far smaller one to add to it."""


def fma(a: Val, b: Val | float, c: Val | float) -> Val:
    return a.code.elementwise("fma", a, b, c)


def polynomial(x: Val, coefficients: Sequence[Val | float]) -> Val:
    """The coefficients are lowest degree first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def magnitude(x: Val) -> Val:
    return x.code.elementwise("fabs", x)


def sqrt(x: Val) -> Val:
    return x.code.elementwise("sqrt", x)


def with_sign_of(x: Val, size: Val) -> Val:
    return x.code.elementwise("copysign", size, x)


def at_most(x: Val, limit: float) -> Val:
    """Unlike `Val.min`, this keeps a NaN."""
    return x.code.select(x > limit, limit, x)


def clamped(x: Val, low: float, high: float) -> Val:
    return at_most(x.code.select(x < low, low, x), high)


def fields(dtype: DType) -> tuple[int, int]:
    """The number of fraction bits, and the exponent's bias."""
    assert dtype.format
    return dtype.format.fraction_bits, dtype.format.bias


def bits_of(x: Val) -> Val:
    return x.bits_as(UINT32 if x.dtype is FLOAT32 else UINT64)


def sign_bit(x: Val) -> Val:
    return bits_of(x) & 1 << x.dtype.bits - 1


def flipped(x: Val, sign: Val) -> Val:
    """-x where `sign`, an integer with no other bit, has its top bit set."""
    return (bits_of(x) ^ sign).bits_as(x.dtype)


def nearest_whole(x: Val, factor: float, offset: int = 0, addend: int = 0) -> tuple[Val, Val]:
    """The whole number n nearest to x·factor + addend, as a float, and an integer whose low bits hold n + offset."""
    shifter = 1.5 * 2.0 ** fields(x.dtype)[0] + offset  # Its last place is worth 1, so a sum with it is rounded there.
    shifted = x + (shifter + addend) if factor == 1 else fma(x, factor, shifter + addend)
    return shifted - shifter, bits_of(shifted)


def power_of_two(biased_exponent: Val, dtype: DType) -> Val:
    """Bits above the exponent's and the sign's fall off the top."""
    return (biased_exponent << fields(dtype)[0]).bits_as(dtype)


def exact_sum(larger: Val, smaller: Val) -> Pair:
    """`larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def exact_product(a: Val, b: Val | float) -> Pair:
    product = a * b
    return product, fma(a, b, -product)


def pair_product(a: Pair, b: Sequence[Val | float]) -> Pair:
    high, low = exact_product(a[0], b[0])
    return high, fma(a[0], b[1], fma(a[1], b[0], low))


# Branches, loops and calls that give values. They use no `Variable`, since back ends differ on where a stack is.


def unless(is_rare: Val, usual: Sequence[Val], general: Callable[[], Sequence[Val]]) -> list[Val]:
    """`usual`, or if any lane is rare then what `general` emits, which must be right for every lane."""
    code = is_rare.code
    any_is_rare, before = is_rare.any(), code.block
    with code.when(any_is_rare, likely=False):
        others, after = general(), code.block
    merged = [code.phi(value, before) for value in usual]
    for phi, value in zip(merged, others, strict=True):
        code.add_incoming(phi, value, after)
    return merged


def iterate(initial: Sequence[Val], step: Callable[..., tuple[Sequence[Val], Val]]) -> Sequence[Val]:
    """Apply `step` at least once. It gives the next state, and whether to go on."""
    code = initial[0].code
    before, body, after = code.block, code.new_label(), code.new_label()
    code.continue_in(body)
    state = [code.phi(value, before) for value in initial]
    following, goes_on = step(*state)
    for current, value in zip(state, following, strict=True):
        code.add_incoming(current, value, code.block)
    code.branch(goes_on, body, after)
    code.start(after)
    return following


def call_shared(name: str, function: Callable[..., Val], *args: Val, is_cold: bool = False) -> Val:
    """`function(*args)`, emitted once for a module and a type. LLVM inlines it if there is only one call.

    For a GPU it inlines far more, which is no use to a path that `is_cold`, and takes seconds where there are many.
    """
    code, dtype, lanes = args[0].code, args[0].dtype, args[0].lanes
    symbol = f"{name}_{dtype}x{lanes}"
    if not isinstance(callee := code.module.globals.get(symbol), Code):
        callee = Code(code.module, symbol, [(arg.dtype, arg.lanes) for arg in args], (dtype, lanes))
        callee.finish(function(*callee.args))
    if is_cold and code.module.calls[symbol] >= _MOST_COLD_COPIES:
        callee.add_attributes("noinline")
    return code.call(symbol, args, dtype, lanes)
