"""cvt. Its registers may be wider than its types: a source is then cut, and a result extended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.sim.elementwise import Function, elementwise, moved_by
from tilewright.sim.formats import FLOAT32, TFLOAT32, Format, Rounding
from tilewright.sim.program import Array, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.floats import ROUNDINGS, canonical, clamping
from tilewright.sim.ptx.types import B32, FLOATS, INTEGERS, S32, Type
from tilewright.sim.registers import smear
from tilewright.sim.rounding import from_integer

_TYPES = ("u8", "s8", *INTEGERS, *FLOATS, "tf32", "e4m3x2", "e5m2x2")
_TO_FLOAT = ROUNDINGS | {"rna": Rounding.NEAREST_AWAY}
_TO_INTEGER = {f"{name}i": rounding for name, rounding in ROUNDINGS.items()}


@instruction("cvt")
def convert(d: Decoder) -> Step:
    result, source = d.type(*_TYPES), d.type(*_TYPES)
    if any(type.name[0] == "e" for type in (result, source)):
        d.needs(89)
    if source.count > result.count:
        raise d.unknown("its types do not match")
    first, *rest = d.operands(1 + result.count // source.count)
    target, sources = d.target(first, result, wider=True), [d.source(each, source, wider=True) for each in rest]
    register = d.storage.dtypes[target]
    only_moves = not result.format and not source.format and "sat" not in d.modifiers
    scalar = _scalar_conversion(d, result, source)

    def elements(operands: Sequence[Array]) -> Array:
        """Of two sources, the first goes in the upper half."""
        if len(operands) == 1:
            return operands[0].astype(source.raw, copy=False).view(source.element)
        return np.stack(operands[::-1], axis=1).astype(source.raw, copy=False).ravel().view(source.element)

    def extended(converted: Array) -> Array:
        return (converted.view(result.raw) if result.count > 1 else converted).astype(register, copy=False)

    def function(*operands: Array) -> Array:
        return extended(scalar(elements(operands)))

    def by_element(values: object, poison: Sequence[Array]) -> Array:
        return extended(smear(elements(poison) != 0, result.element))

    return elementwise(function, target, sources, moved_by(function) if only_moves else by_element)


def _scalar_conversion(d: Decoder, result: Type, source: Type) -> Function:
    """Between the types' `element` dtypes."""
    if source.format and result.format:
        function = canonical(_between_floats(d, result.format, source.format), result.format)
        return clamping(d, function, result.format)
    if source.format:
        return _float_to_integer(d, result.element, source.format)
    if format := result.format:
        rounding = ROUNDINGS[d.choice(*ROUNDINGS)]
        d.flag("ftz")
        return clamping(d, lambda x: from_integer(x, format, rounding), format)
    if d.flag("sat"):
        low = max(np.iinfo(type.element).min for type in (result, source))
        high = min(np.iinfo(type.element).max for type in (result, source))
        return lambda x: np.clip(x, low, high).astype(result.element)
    return lambda x: x.astype(result.element)


def _reader(format: Format, flushes: bool) -> Function:
    return (lambda bits: format.decode(format.flush(bits))) if flushes and format is FLOAT32 else format.decode


def _between_floats(d: Decoder, result: Format, source: Format) -> Function:
    flushes, saturates = d.flag("ftz"), d.flag("satfinite")
    read = _reader(source, flushes)
    whole = _TO_INTEGER.get(d.option(*_TO_INTEGER) or "") if result is source else None
    narrows = result.storage.itemsize < source.storage.itemsize or result is TFLOAT32
    rounding = _TO_FLOAT[d.choice(*_TO_FLOAT) if narrows else d.option(*_TO_FLOAT) or "rn"]

    def function(bits: Array) -> Array:
        bits = result.encode(whole.to_integer(read(bits)) if whole else read(bits), rounding, saturates)
        if result is TFLOAT32:
            return bits << 13
        return result.flush(bits) if flushes and result is FLOAT32 else bits

    return function


def _float_to_integer(d: Decoder, dtype: np.dtype, source: Format) -> Function:
    """Always saturates. NaN becomes 0, or the top bit alone where either type has 64 bits."""
    rounding, read, limits = _TO_INTEGER[d.choice(*_TO_INTEGER)], _reader(source, d.flag("ftz")), np.iinfo(dtype)
    d.flag("sat")
    from_nan = np.array(1 << limits.bits - 1 if 8 in (dtype.itemsize, source.storage.itemsize) else 0).astype(dtype)

    def function(bits: Array) -> Array:
        x = rounding.to_integer(read(bits).astype(np.float64))
        too_large = x >= limits.max
        inside = np.where(too_large | (x != x), 0, np.maximum(x, limits.min)).astype(dtype)
        return np.where(too_large, dtype.type(limits.max), np.where(x != x, from_nan, inside))

    return function


@instruction("cvt.pack")
def pack_saturated(d: Decoder) -> Step:
    d.choice("sat")
    name = d.choice(*(f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)))
    bits = int(name[1:])
    low, mask = -(1 << bits - 1) if name[0] == "s" else 0, (1 << bits) - 1
    types = [d.type("s32"), S32, *([d.type("b32")] if bits < 16 else [])]

    def function(a: Array, b: Array, c: Array | int = 0) -> Array:
        upper, lower = (np.clip(x.view(np.int32), low, low + mask).view(np.uint32) & mask for x in (a, b))
        return np.asarray(c << 2 * bits | upper << bits | lower)

    return elementwise(function, *d.plain(B32, *types))
