"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.sim.elementwise import Function, elementwise, elementwise_many, moved_by
from tilewright.sim.formats import FLOAT32
from tilewright.sim.program import Array, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.bits import LOGIC
from tilewright.sim.ptx.types import BITS, FLOATS, INTEGERS, PRED, Type
from tilewright.sim.registers import smear

_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED: dict[str, Function] = {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOATING: dict[str, Function] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_SELECTABLE = (*BITS, *INTEGERS, "f32", "f64")


def _comparison(d: Decoder, type: Type) -> Function:
    """A function from the bits of two operands to a boolean for each of their elements."""
    format, element = type.format, type.element
    table = _FLOATING if format else _ORDERED if type.signed else _ORDERED | _UNSIGNED
    compare = table[d.choice(*table)]
    if format is None:
        return (lambda a, b: compare(a.view(element), b.view(element))) if type.signed else compare
    read: Function = (lambda bits: format.decode(format.flush(bits))) if d.flag("ftz") else format.decode
    return lambda a, b: compare(read(a.view(element)), read(b.view(element)))


def _sources(d: Decoder, type: Type) -> tuple[Function | None, list[int]]:
    """The operator that combines the comparison with a predicate, if any, and the slots of the operands."""
    combine = LOGIC.get(d.option(*LOGIC) or "")
    _, a, b, *c = d.operands(4 if combine else 3)
    return combine, [d.source(a, type), d.source(b, type), *(d.source(each, PRED) for each in c)]


@instruction("setp")
def set_predicate(d: Decoder) -> Step:
    type = d.type(*BITS, *INTEGERS, *FLOATS)
    compare, (combine, sources) = _comparison(d, type), _sources(d, type)
    first, second = d.pair(d.statement.operands[0])
    if not combine and second is None and type.count == 1:
        # A loop that swaps a byte tests the whole word around it, and works whatever the other bytes hold.
        rule = None if d.kernel.swap_results.isdisjoint(sources) else lambda values, _: np.zeros(len(values[0]), bool)
        return elementwise(compare, d.target(first, PRED), sources, rule)

    def function(a: Array, b: Array, *c: Array) -> list[Array]:
        truth = compare(a, b)
        pair = (truth, ~truth) if type.count == 1 else (truth[0::2].copy(), truth[1::2].copy())
        return [combine(each, *c) if combine else each for each in pair]

    def halves(values: object, poison: Sequence[Array]) -> list[Array]:
        either = (poison[0] | poison[1]).view(type.element).reshape(-1, type.count) != 0
        return [either[:, i] | (poison[2] if combine else False) for i in (0, -1)]

    return elementwise_many(function, [d.target(first, PRED), d.target(second, PRED)], sources, halves)


@instruction("set")
def set_value(d: Decoder) -> Step:
    result, type = d.type(*INTEGERS, *FLOATS), d.type(*BITS, *INTEGERS, *FLOATS)
    compare, (combine, sources) = _comparison(d, type), _sources(d, type)
    if result.count > type.count or (type.count > 1 and result.bits != 32):
        raise d.unknown("its types do not match")
    element = np.dtype(f"u{result.size // type.count}")
    true = result.format.encode(np.ones(1)).astype(element) if result.format else ~np.zeros(1, element)

    def function(a: Array, b: Array, *c: Array) -> Array:
        truth = combine(compare(a, b), c[0].repeat(type.count)) if combine else compare(a, b)
        return np.asarray(smear(truth, element) & true).view(result.raw)

    return elementwise(function, d.target(d.statement.operands[0], result), sources)


@instruction("selp")
def select(d: Decoder) -> Step:
    type = d.type(*_SELECTABLE)

    def function(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    return elementwise(function, *d.plain(type, type, type, PRED), moved_by(function, [2]))


@instruction("slct")
def select_by_sign(d: Decoder) -> Step:
    type, test, flushes = d.type(*_SELECTABLE), d.type("s32", "f32"), d.flag("ftz")

    def function(a: Array, b: Array, c: Array) -> Array:
        c = FLOAT32.flush(c) if flushes else c
        return np.where(c.view(np.float32 if test.format else np.int32) >= 0, a, b)

    return elementwise(function, *d.plain(type, type, type, test), moved_by(function, [2]))


@instruction("testp")
def test_class(d: Decoder) -> Step:
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((x == 0) | (abs(x) >= np.finfo(x.dtype).tiny)),
        "subnormal": lambda x: (x != 0) & (abs(x) < np.finfo(x.dtype).tiny),
    }
    test, type = tests[d.choice(*tests)], d.type("f32", "f64")
    return elementwise(lambda a: test(a.view(f"f{type.size}")), *d.plain(PRED, type))
