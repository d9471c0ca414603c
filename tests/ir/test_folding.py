"""Every operator and conversion, in every type: folded, run, and worked out with Python's exact numbers."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend.functions import PrimFunc
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, BY_NAME, FLOAT8_E5M2, FLOAT8_E8M0FNU, FLOAT32, INT32
from tilewright.ir.expressions import Buffer, Const, Load, Var
from tilewright.ir.operators import APPROXIMATE, COMPARISONS, Op, result_type
from tilewright.ir.statements import Block, Function, Launch, Parallel, Store


def rounded(value, dtype):
    """The value of a type that is nearest to an exact number, an infinity or a NaN."""
    if dtype is BOOL:
        return value != 0
    if dtype.is_integer:
        lowest, highest = dtype.limits
        return (
            dtype.wrap(value)
            if isinstance(value, int)
            else 0
            if value != value
            else int(min(max(value, lowest), highest))
        )
    if value != value:
        return math.nan
    if dtype is FLOAT8_E8M0FNU:
        return next((2.0**exponent for exponent in range(-127, 127) if 2.0**exponent >= abs(value)), 2.0**127)
    kind, sign = dtype.format, math.copysign(1, value) if isinstance(value, float) else -1 if value < 0 else 1
    if (size := abs(value)) not in (0, math.inf):
        size = Fraction(size)
        exponent = size.numerator.bit_length() - size.denominator.bit_length()
        unit = Fraction(2) ** (max(exponent - (size < Fraction(2) ** exponent), 1 - kind.bias) - kind.fraction_bits)
        size = round(size / unit) * unit
    if size > kind.largest:
        size = kind.largest if dtype.bits == 8 else math.inf
    return 0.0 if size == 0 and kind.nan_is_minus_zero else math.copysign(float(size), sign)


def samples(dtype):
    if dtype is BOOL:
        return [False, True]
    if dtype.is_integer:
        return sorted({dtype.wrap(n) for n in (0, 1, 3, 7, dtype.bits, -1, -7, *dtype.limits)})
    smallest = 2.0 ** (1 - dtype.format.bias - dtype.format.fraction_bits)
    numbers = (0.0, -0.0, smallest, 1 / 3, -1.5, 2.5, dtype.format.largest, math.inf, -math.inf, math.nan)
    return [number if dtype is FLOAT8_E5M2 and math.isinf(number) else rounded(number, dtype) for number in numbers]


def exactly(function):
    """Where an operand or the result is a zero, an infinity or a NaN, float64's answer is exact and has the sign."""

    def meaning(a, b):
        is_plain = all(x != 0 and math.isfinite(x) for x in (a, b)) and function(Fraction(a), Fraction(b)) != 0
        with np.errstate(all="ignore"):
            return function(Fraction(a), Fraction(b)) if is_plain else float(function(np.float64(a), np.float64(b)))

    return meaning


def fused(a, b):
    """a * b + a. With a zero, an infinity or a NaN among them, float64's answer is exact."""
    is_plain = all(x != 0 and math.isfinite(x) for x in (a, b)) and b != -1
    return Fraction(a) * Fraction(b) + Fraction(a) if is_plain else a * b + a


def to_whole(function):
    return lambda a: math.copysign(function(a), a) if math.isfinite(a) else a


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def meanings(dtype):
    bits, arithmetic = dtype.bits, {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul}
    equality = {Op.EQ: operator.eq, Op.NE: operator.ne}
    bitwise = {Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor}
    if dtype is BOOL:
        return equality | bitwise | {Op.NOT: operator.not_}
    ordered = equality | {Op.LT: operator.lt, Op.LE: operator.le, Op.NEG: operator.neg}
    if dtype.is_float:
        return ordered | {
            **{op: exactly(function) for op, function in (arithmetic | {Op.DIV: operator.truediv}).items()},
            Op.MIN: lambda a, b: b if a != a else a if b != b else min(a, b),
            Op.MAX: lambda a, b: b if a != a else a if b != b else max(a, b),
            Op.ABS: abs,
            Op.FLOOR: to_whole(math.floor),
            Op.CEIL: to_whole(math.ceil),
            Op.TRUNC: to_whole(math.trunc),
            Op.RINT: to_whole(round),
            Op.SQRT: lambda a: math.nan if a < 0 else math.sqrt(a),
            Op.COPYSIGN: math.copysign,
            Op.IEEE_DIV: exactly(operator.truediv),
            Op.IEEE_SQRT: lambda a: math.nan if a < 0 else math.sqrt(a),
            Op.FMA: fused,
        }
    return {
        **ordered,
        **arithmetic,
        **bitwise,
        **({Op.ABS: abs} if dtype.kind == "int" else {}),
        Op.MIN: min,
        Op.MAX: max,
        Op.NOT: operator.invert,
        Op.FLOORDIV: lambda a, b: b and a // b,
        Op.FLOORMOD: lambda a, b: b and a % b,
        Op.TRUNCDIV: lambda a, b: b and truncated(a, b),
        Op.TRUNCMOD: lambda a, b: b and a - b * truncated(a, b),
        Op.SHL: lambda a, b: a << b if 0 <= b < bits else 0,
        Op.SHR: lambda a, b: a >> (b if 0 <= b < bits else bits),
        Op.POPCOUNT: lambda a: (a % 2**bits).bit_count(),
        Op.CLZ: lambda a: bits - (a % 2**bits).bit_length(),
    }


UNARY = {Op.NEG, Op.NOT, Op.ABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.SQRT, Op.IEEE_SQRT, Op.POPCOUNT, Op.CLZ}
KEEPS_INFINITY = {Op.MIN, Op.MAX, Op.NEG, Op.ABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT}


def operations(dtype):
    """For each operator: its name, how to build it, its result's type and its value."""
    for op, meaning in meanings(dtype).items():
        count, result = 1 if op in UNARY else 2, result_type(op, dtype)

        def expected(*operands, op=op, meaning=meaning, count=count, result=result):
            value = meaning(*operands[:count])
            if result is FLOAT8_E8M0FNU or (op is Op.FMA and dtype.bits < 32):  # These show their rounding in float32.
                value = rounded(value, FLOAT32)
            if op in (Op.MIN, Op.MAX) and dtype.is_float and operands == (0, 0):
                return None  # Either zero.
            if op is Op.COPYSIGN and math.isnan(operands[1]):
                return None  # A NaN's sign is not promised.
            return (
                value if dtype is FLOAT8_E5M2 and op in KEEPS_INFINITY and math.isinf(value) else rounded(value, result)
            )

        arity = 3 if op is Op.FMA else count
        yield op, lambda a, b, op=op, arity=arity: build.apply(op, *(a, b, a)[:arity]), result, expected


def conversions(dtype):
    for target in BY_NAME.values():
        if target is not dtype:
            yield target, lambda a, _, to=target: build.cast(a, to), target, lambda a, _, to=target: rounded(a, to)


def near_ties(dtype):
    """Just off the half-way points of narrower floats, where rounding twice goes wrong."""
    if dtype.bits < 32:
        return []
    top = 2 ** (dtype.bits - 2) if dtype.is_integer else 1.0
    nudge = 1 if dtype.is_integer else 2.0**-dtype.format.fraction_bits
    return [top + type(top)(top * 2.0**-bits) + step for bits in (3, 4, 8, 11, 24) for step in (0, nudge, -nudge)]


def cases(dtype):
    ties = [rounded(value, dtype) for value in near_ties(dtype)]
    return [*itertools.product(samples(dtype), repeat=2), *zip(ties, reversed(ties), strict=True)]


def wrong(name, pairs, found, expected):
    wanted = (expected(*pair) for pair in pairs)
    return [
        f"{name}{pair}: {value!r}, not {right!r}"
        for pair, value, right in zip(pairs, found, wanted, strict=True)
        if right is not None and repr(value) != repr(right)
    ][:3]


def test_the_reference_has_every_operator_that_folds():
    assert {*meanings(FLOAT32), *meanings(INT32)} == set(Op) - set(APPROXIMATE) >= COMPARISONS


@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_a_folded_constant_is_exact(dtype):
    pairs = cases(dtype)
    for name, make, _, expected in (*operations(dtype), *conversions(dtype)):
        folded = [make(Const(a, dtype), Const(b, dtype)).value for a, b in pairs]
        assert wrong(name, pairs, folded, expected) == []


@pytest.mark.parametrize("dtype", [dtype for dtype in BY_NAME.values() if dtype.is_float], ids=str)
def test_a_python_integer_is_rounded_once(dtype):
    numbers = [*near_ties(BY_NAME["int64"]), -(2**80) - 2**56 - 1]
    assert [build.const(number, dtype).value for number in numbers] == [rounded(number, dtype) for number in numbers]


def run_all(dtype, formulas, target, operands):
    """What each formula gives for each row of `operands`, through a kernel."""
    i, size = Var("i"), (build.index(len(operands)),)
    inputs = [Buffer(name, size, dtype, "global") for name in "AB"]
    values = [make(*(Load(buffer, (i,)) for buffer in inputs)) for make in formulas]
    outputs = [Buffer(f"Out{n}", size, value.dtype, "global") for n, value in enumerate(values)]
    loop = Parallel((i,), size, Block(Store(out, (i,), value) for out, value in zip(outputs, values, strict=True)))
    launch = Launch((Var("b"),), (build.ONE,), Var("thread", limits=(0, 127)), Block(), Block([loop]))
    program = PrimFunc(Function("formulas", (*inputs, *outputs), (), Block([launch])))
    kernel = tw.compile(program, list(range(2, 2 + len(outputs))), target=target)
    results = kernel(
        *(np.array(column, dtype.working.numpy).astype(dtype.numpy) for column in zip(*operands, strict=True))
    )
    return [result.astype(out.dtype.working.numpy).tolist() for result, out in zip(results, outputs, strict=True)]


@pytest.mark.parametrize("where", ["interpret", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_a_value_computed_at_run_time_is_exact(dtype, where):
    pairs, tests = cases(dtype), [*operations(dtype), *conversions(dtype)]
    results = run_all(dtype, [make for _, make, _, _ in tests], where, pairs)
    found = (wrong(name, pairs, row, expected) for (name, _, _, expected), row in zip(tests, results, strict=True))
    assert list(itertools.chain(*found)) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_an_identity_or_a_merged_conversion_keeps_the_value(dtype):
    values, formulas, expectations = samples(dtype), [], []
    for _, make, _, expected in operations(dtype):
        formulas.append(lambda a, _, make=make: make(a, a))
        expectations.append([expected(a, a) for a in values])
        for known in values[:4]:
            formulas.append(lambda a, _, make=make, known=known: make(a, Const(known, dtype)))
            expectations.append([expected(a, known) for a in values])
    for middle, last in itertools.product(BY_NAME.values(), repeat=2):
        if dtype is not middle is not last and middle.holds(dtype):
            formulas.append(lambda a, _, middle=middle, last=last: build.cast(build.cast(a, middle), last))
            expectations.append([rounded(rounded(a, middle), last) for a in values])
    for found, expected in zip(
        run_all(dtype, formulas, "interpret", [(a, a) for a in values]), expectations, strict=True
    ):
        assert [repr(a) for a, b in zip(found, expected, strict=True) if b is not None] == [
            repr(b) for b in expected if b is not None
        ]


def test_the_sign_of_a_nan_does_not_depend_on_which_was_made_first():
    assert math.copysign(1, build.const(-math.nan, FLOAT32).value) == 1
