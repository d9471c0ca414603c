"""Integer arithmetic. Sums and the low halves of products are the same for signed and unsigned bits."""

from __future__ import annotations

import numpy as np

from tilewright.sim.elementwise import Function, by_element, carried_upwards, elementwise, elementwise_many
from tilewright.sim.program import Array, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.types import B32, INTEGERS, PRED, TYPES, Type

_WRAPPING: dict[str, tuple[Function, int]] = {"add": (np.add, 2), "sub": (np.subtract, 2), "neg": (np.negative, 1)}


def _divide(a: Array, b: Array) -> Array:
    """Division by zero is unspecified, not a fault. The hardware gives all ones."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


_TYPED: dict[str, tuple[Function, int]] = {
    **_WRAPPING,
    "abs": (np.abs, 1),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "div": (_divide, 2),
    "rem": (lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)), 2),
    "sad": (lambda a, b, c: c + np.where(a < b, b - a, a - b), 3),
}


def typed(function: Function, type: Type) -> Function:
    """Lets a function see its operands as the type's elements."""
    if type.element == type.raw:
        return function
    element, raw = type.element, type.raw
    return lambda *operands: function(*[operand.view(element) for operand in operands]).view(raw)


@instruction("rem", "sad", "addc", "subc", "madc")
def integer_arithmetic(d: Decoder) -> Step:
    type = d.type(*INTEGERS, "u16x2", "s16x2")
    if d.name in ("addc", "subc", "madc") or "cc" in d.modifiers:
        return _with_carry(d, type)
    if d.name in ("mul", "mad"):
        return _multiply(d, type)
    if d.name not in _TYPED:
        raise d.unknown("it is for floating-point types")
    function, arity = _TYPED[d.name]
    target, sources = d.plain(type, *[type] * arity)
    if d.name in ("add", "sub") and type.name == "s32" and d.flag("sat"):
        return elementwise(lambda a, b: _saturated(function(_signed64(a), _signed64(b))), target, sources)
    if d.name in _WRAPPING and type.count == 1:
        return elementwise(function, target, sources, carried_upwards)
    if d.name in ("min", "max") and d.flag("relu"):
        return elementwise(typed(lambda a, b: np.maximum(function(a, b), 0), type), target, sources)
    return elementwise(typed(function, type), target, sources, by_element(f"u{type.element.itemsize}"))


def _signed64(bits: Array) -> Array:
    return bits.view(np.int32).astype(np.int64)


def _saturated(x: Array) -> Array:
    return np.clip(x, -(2**31), 2**31 - 1).astype(np.uint32)


def _wide_product(type: Type) -> Function:
    element, wide = type.element, np.dtype(f"u{2 * type.size}")
    return lambda a, b: a.view(element).astype(wide) * b.view(element).astype(wide)


def _high_product(type: Type) -> Function:
    if type.bits < 64:
        wide = _wide_product(type)
        return lambda a, b: (wide(a, b) >> type.bits).astype(type.raw)

    def high(a: Array, b: Array) -> Array:
        (a1, a0), (b1, b0) = np.divmod(a, 1 << 32), np.divmod(b, 1 << 32)
        middle = a1 * b0 + (a0 * b0 >> 32)
        result: Array = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)
        return result - (a >> 63) * b - (b >> 63) * a if type.signed else result

    return high


def _multiply(d: Decoder, type: Type) -> Step:
    half = d.choice("lo", "hi", *(["wide"] if type.bits < 64 else []))
    product = np.multiply if half == "lo" else _high_product(type) if half == "hi" else _wide_product(type)
    result = TYPES[f"b{2 * type.bits}"] if half == "wide" else type
    rule = carried_upwards if half == "lo" else None
    if d.name == "mul":
        return elementwise(product, *d.plain(result, type, type), rule)
    target, sources = d.plain(result, type, type, result)
    if half == "hi" and type.name == "s32" and d.flag("sat"):
        return elementwise(lambda a, b, c: _saturated(_signed64(product(a, b)) + _signed64(c)), target, sources)
    return elementwise(lambda a, b, c: product(a, b) + c, target, sources, rule)


def _with_carry(d: Decoder, type: Type) -> Step:
    if (operation := d.name[:3]) not in ("add", "sub", "mad"):
        raise d.unknown("it has no carry")
    product = operation == "mad" and (np.multiply if d.choice("lo", "hi") == "lo" else _high_product(type))
    target, sources = d.plain(type, *[type] * (3 if product else 2))
    carry = d.scratch(PRED, "the carry flag")
    sources.append(carry if d.name[3:] else d.source(0, PRED))

    def function(*operands: Array) -> tuple[Array, Array]:
        a, b, carried = (product(*operands[:2]), *operands[2:]) if product else operands
        if operation == "sub":
            return a - b - carried, (a < b) | (a == b) & carried
        total = a + b + carried
        return total, (total < a) | (total == a) & carried

    return elementwise_many(function, [target, carry if d.flag("cc") else d.target("_", PRED)], sources)


@instruction("mul24", "mad24")
def multiply_24_bits(d: Decoder) -> Step:
    shift, type = 16 if d.choice("lo", "hi") == "hi" else 0, d.type("u32", "s32")

    def function(a: Array, b: Array, c: Array | int = 0) -> Array:
        x, y = (((operand << 8).view(type.element) >> 8).astype(np.int64) for operand in (a, b))
        result: Array = (x * y >> shift).astype(np.uint32) + c
        return result

    return elementwise(function, *d.plain(type, *[type] * (2 if d.name == "mul24" else 3)))


@instruction("dp4a", "dp2a")
def dot_product(d: Decoder) -> Step:
    count = int(d.name[2])
    start = 2 if count == 2 and d.choice("lo", "hi") == "hi" else 0
    left, right = (f"{'i' if d.type('u32', 's32').signed else 'u'}{size}" for size in (4 // count, 1))

    def function(a: Array, b: Array, c: Array) -> Array:
        products = a.view(left).reshape(-1, count).astype(np.int64) * b.view(right).reshape(-1, 4)[:, start:][:, :count]
        result: Array = products.sum(axis=1).astype(np.uint32) + c
        return result

    return elementwise(function, *d.plain(B32, B32, B32, B32))
