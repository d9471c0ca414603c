"""CUDA's integer intrinsics."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

from tilewright.frontend.dtypes import dtype
from tilewright.frontend.values import Value, convert, select
from tilewright.frontend.vectors import lanes_of, reinterpreted
from tilewright.ir.dtypes import INT32, INT64, UINT32, UINT64
from tilewright.language.cuda.declarations import Builtin
from tilewright.language.scalars import clz, first_set, max, min, nth_set, popcount


def _count_ones(x: Value) -> Value:
    return convert(popcount(x), INT32)


def _reversed_bits(x: Any) -> Any:
    """Exchange neighbouring bits, then pairs, and so on."""
    bits = x.dtype.bits
    for size in (1 << level for level in range(bits.bit_length() - 1)):
        lower = sum(1 << bit for bit in range(bits) if not bit & size)
        x = (x & lower) << size | x >> size & lower
    return x


def _joined(low: Value, high: Value) -> Any:
    return convert(high, UINT64) << 32 | convert(low, UINT64)


def _permuted_bytes(x: Value, y: Value, selectors: Value) -> Any:
    picked = (convert(_joined(x, y) >> (selectors >> 4 * n & 7) * 8, UINT32) & 0xFF for n in range(4))
    return reduce(or_, (byte << 8 * n for n, byte in enumerate(picked)))


def _wide(x: Value) -> Any:
    """Every sum or product of two 32-bit integers of one type fits in this."""
    return convert(x, INT64 if x.expr.dtype is INT32 else UINT64)


def _high_product(x: Value, y: Value) -> Any:
    return x.dtype(_wide(x) * _wide(y) >> 32)


def _unsigned_high_product_64(x: Value, y: Value) -> Any:
    (x0, x1), (y0, y1) = ((side & 0xFFFFFFFF, side >> 32) for side in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 32)
    return x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)


def _signed_high_product_64(x: Value, y: Value) -> Any:
    """Taken as unsigned, a negative factor is 2⁶⁴ too large, which adds the other factor to the high half."""
    unsigned = _unsigned_high_product_64(convert(x, UINT64), convert(y, UINT64))
    return convert(unsigned, INT64) - (x >> 63 & y) - (y >> 63 & x)


def _product_24(x: Value, y: Value) -> Any:
    return (x << 8 >> 8) * (y << 8 >> 8)


def _difference_added(x: Value, y: Value, z: Value) -> Any:
    a, b = convert(x, UINT32), convert(y, UINT32)
    return select((x < y).expr, b - a, a - b) + z


def average(x: Value, y: Value, rounding: int = 0) -> Any:
    return x.dtype(_wide(x) + _wide(y) + rounding >> 1)


def _funnel_left(low: Value, high: Value, shift: Value) -> Value:
    return convert(_joined(low, high) << shift >> 32, UINT32)


def _funnel_right(low: Value, high: Value, shift: Value) -> Value:
    return convert(_joined(low, high) >> shift, UINT32)


def _dot_of_bytes(x: Value, y: Value, z: Value) -> Any:
    """The bytes are signed if the first operand is."""
    word, packed = map(dtype, ("uint32", "uint8x4") if x.expr.dtype.kind == "uint" else ("int32", "int8x4"))
    left, right = (lanes_of(reinterpreted(side, packed), 4) for side in (x, y))
    return sum((word(a) * word(b) for a, b in zip(left, right, strict=True)), word(z))


_WORDS = "uint32 uint32 uint32"

BUILTINS = {
    **{
        f"__{name}{suffix}": Builtin(kind, function)
        for name, function in {"popc": _count_ones, "clz": clz, "ffs": first_set, "brev": _reversed_bits}.items()
        for suffix, kind in {"": "uint32", "ll": "uint64"}.items()
    },
    "__fns": Builtin("uint32 uint32 int32", nth_set),
    "__byte_perm": Builtin(_WORDS, _permuted_bytes),
    "__mulhi": Builtin("int32 int32", _high_product),
    "__umulhi": Builtin("uint32 uint32", _high_product),
    "__mul64hi": Builtin("int64 int64", _signed_high_product_64),
    "__umul64hi": Builtin("uint64 uint64", _unsigned_high_product_64),
    "__mul24": Builtin("int32 int32", _product_24),
    "__umul24": Builtin("uint32 uint32", _product_24),
    "__sad": Builtin("int32 int32 uint32", _difference_added),
    "__usad": Builtin(_WORDS, _difference_added),
    "__uhadd": Builtin("uint32 uint32", average),
    "__rhadd": Builtin("int32 int32", lambda x, y: average(x, y, 1)),
    "__urhadd": Builtin("uint32 uint32", lambda x, y: average(x, y, 1)),
    "__funnelshift_l": Builtin(_WORDS, lambda low, high, shift: _funnel_left(low, high, shift & 31)),
    "__funnelshift_lc": Builtin(_WORDS, lambda low, high, shift: _funnel_left(low, high, min(shift, 32))),
    "__funnelshift_r": Builtin(_WORDS, lambda low, high, shift: _funnel_right(low, high, shift & 31)),
    "__funnelshift_rc": Builtin(_WORDS, lambda low, high, shift: _funnel_right(low, high, min(shift, 32))),
    "__dp4a": Builtin("any any any", _dot_of_bytes),
    "abs": Builtin("any", abs),
    "llabs": Builtin("int64", abs),
    "min": Builtin("any any", min),
    "max": Builtin("any any", max),
}
