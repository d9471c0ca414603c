"""Floating-point arithmetic. The approximate instructions give the correctly rounded result."""

from __future__ import annotations

import numpy as np

from tilewright.sim.elementwise import Function, by_element, elementwise
from tilewright.sim.formats import FLOAT32, FLOAT64, Format, Rounding
from tilewright.sim.program import Array, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.types import FLOATS, Type
from tilewright.sim.rounding import divide, fused_multiply_add, square_root

ROUNDINGS = {"rn": Rounding.NEAREST_EVEN, "rz": Rounding.ZERO, "rm": Rounding.DOWN, "rp": Rounding.UP}

_BASIC: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_APPROXIMATE: dict[str, Function] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


@instruction("fma", "rcp", "sqrt", "copysign", *_APPROXIMATE)
def float_arithmetic(d: Decoder) -> Step:
    type = d.type(*FLOATS, "f32x2")
    format = type.format
    assert format is not None
    function, arity = _on_bits(d, format) or _on_numbers(d, format)
    function = function if d.name in ("neg", "abs", "copysign") else canonical(function, format)
    function = flushing(function, format) if d.flag("ftz") else function
    function = clamping(d, function, format)
    target, sources = d.plain(type, *[type] * arity)
    return elementwise(_packed(function, type), target, sources, by_element(format.storage))


def canonical(function: Function, format: Format) -> Function:
    """Below float64, every NaN that is computed has all its bits set but the sign, whatever the host would give."""
    if (native := format.native) is None or format is FLOAT64:
        return function

    def run(*operands: Array) -> Array:
        bits: Array = function(*operands)
        is_nan = np.isnan(bits.view(native))
        return np.where(is_nan, format.nan, bits) if np.count_nonzero(is_nan) else bits

    return run


def flushing(function: Function, format: Format) -> Function:
    return lambda *operands: format.flush(function(*map(format.flush, operands)))


def clamping(d: Decoder, function: Function, format: Format) -> Function:
    """Applies .sat, which clamps to [0, 1] and turns NaN into 0, or .relu, which keeps NaN."""
    if not (clamp := d.option("sat", "relu")):
        return function

    def clamped(*operands: Array) -> Array:
        bits = function(*operands)
        x = format.decode(bits)
        return np.where(x <= 0, 0, bits) if clamp == "relu" else format.encode(np.where(x > 0, np.minimum(x, 1), 0))

    return clamped


def _packed(function: Function, type: Type) -> Function:
    if type.count == 1:
        return function
    return lambda *operands: function(*[operand.view(type.element) for operand in operands]).view(type.raw)


def _on_bits(d: Decoder, format: Format) -> tuple[Function, int] | None:
    sign = format.sign
    match d.name:
        case "neg":
            return lambda a: a ^ sign, 1
        case "abs":
            return lambda a: a & sign - 1, 1
        case "copysign":
            return lambda a, b: a & sign | b & sign - 1, 2
        case "min" | "max":
            choose = extremum(format, d.name, d.flag("NaN"))
            if d.flag("xorsign") and d.flag("abs"):
                return lambda a, b: choose(a & sign - 1, b & sign - 1) | (a ^ b) & sign, 2
            if len(d.statement.operands) == 4:
                return lambda a, b, c: choose(choose(a, b), c), 3
            return choose, 2
    return None


def extremum(format: Format, which: str, keeps_nan: bool = False) -> Function:
    """The minimum or maximum of two numbers' bits, in which -0 is less than +0."""
    beats, tie = (np.less, np.bitwise_or) if which == "min" else (np.greater, np.bitwise_and)

    def choose(a: Array, b: Array) -> Array:
        x, y = format.decode(a), format.decode(b)
        chosen = np.where(x == y, tie(a, b), np.where(beats(x, y) | (y != y), a, b))
        return np.where((x != x) | (y != y), format.nan, chosen) if keeps_nan else chosen

    return choose


def _on_numbers(d: Decoder, format: Format) -> tuple[Function, int]:
    decode, encode = format.decode, format.encode
    if d.name in _APPROXIMATE:
        d.choice("approx")
        exact = _APPROXIMATE[d.name]
        return lambda a: encode(exact(decode(a).astype(np.float64))), 1
    inexact = d.option("approx", "full") if d.name in ("div", "rcp", "sqrt") else None
    rounding = ROUNDINGS[(d.option(*ROUNDINGS) or "rn") if inexact or d.name in _BASIC else d.choice(*ROUNDINGS)]
    match d.name:
        case "add" | "sub" | "mul" if rounding is Rounding.NEAREST_EVEN:
            # float32 has over twice the precision of the narrower formats, so rounding twice does no harm.
            basic = _BASIC[d.name]
            return lambda a, b: encode(basic(decode(a), decode(b))), 2
        case "add" | "sub":
            unit = np.array([1.0 if d.name == "add" else -1.0])
            return lambda a, b: fused_multiply_add(decode(b), unit.repeat(len(b)), decode(a), format, rounding), 2
        case "mul":

            def multiply(a: Array, b: Array) -> Array:
                return fused_multiply_add(decode(a), decode(b), decode((a ^ b) & format.sign), format, rounding)

            return multiply, 2
        case "fma" | "mad":
            return lambda a, b, c: fused_multiply_add(decode(a), decode(b), decode(c), format, rounding), 3
        case "div" if inexact == "approx" and format is FLOAT32:  # the reciprocal of a huge divisor is flushed
            return lambda a, b: encode(
                decode(a) / np.where(abs(decode(b)) > 2.0**126, decode(b) * np.inf, decode(b))
            ), 2
        case "div":
            return lambda a, b: divide(decode(a), decode(b), format, rounding), 2
        case "rcp":
            return lambda a: divide(np.ones(len(a)), decode(a), format, rounding), 1
    return lambda a: square_root(decode(a), format, rounding), 1
