"""Promotion, arithmetic, conversions and math."""

import math
import operator

import numpy as np
import pytest
import torch
from helpers import assert_same, assert_same_signs, elementwise, extreme, formulas_of, noise, on_each_kind_of_target

import tilewright as tw
import tilewright.language as T

INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
SPECIAL = [0.0, -0.0, 1.0, -1.5, 2.5, 1e-40, 6e-8, 65520.0, 3e9, -3e9, 1e30, math.inf, -math.inf, math.nan]


def awkward(dtype):
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.array([*SPECIAL, *noise(5) * 100]).astype(dtype)
    limits = np.iinfo(dtype)
    return np.array([v for v in (0, 1, 2, 7, 33, 100, -1, -3, -7, limits.min, limits.max) if v >= limits.min], dtype)


def all_pairs(dtype):
    return [axis.ravel() for axis in np.meshgrid(awkward(dtype), awkward(dtype))]


@pytest.mark.parametrize(
    ("left", "formula", "right", "expected"),
    [
        ("float16", operator.add, "float32", "float32"),
        ("bfloat16", operator.mul, "float16", "float16"),
        ("float16", operator.add, "int64", "float16"),
        ("float16", lambda a, b: a * 2, "int8", "float16"),
        ("float16", lambda a, b: a * 0.5, "int8", "float32"),
        ("float64", lambda a, b: a * 0.1, "int8", "float64"),
        ("int32", lambda a, b: a * 0.5, "int8", "float32"),
        ("int8", operator.add, "int8", "int8"),
        ("int32", T.max, "uint32", "uint32"),
        ("uint8", operator.sub, "int16", "int16"),
        ("uint8", lambda a, b: a + 1, "int8", "int32"),
        ("int32", lambda a, b: a + 2**40, "int8", "int64"),
        ("uint8", lambda a, b: a << 4, "int8", "uint8"),
        ("bool", operator.add, "float16", "float16"),
        ("float16", operator.lt, "float32", "bool"),
        ("bfloat16", lambda a, b: T.if_then_else(b > 0, a, 0), "int8", "bfloat16"),
        ("int32", lambda a, b: T.exp(a), "int8", "float32"),
        ("float16", lambda a, b: T.log2(a), "int8", "float16"),
    ],
)
def test_promotion(left, formula, right, expected):
    kernel, *_ = elementwise(formula, np.zeros(1, left), np.zeros(1, right))
    assert tw.compile(kernel).params[-1].dtype == expected


@pytest.mark.parametrize(
    ("dtype", "formula", "message"),
    [
        ("int32", lambda a: a / 2, "between two integers"),
        ("float32", lambda a: a // 2, "takes integers"),
        ("float32", lambda a: a & 1, "takes integers"),
        ("uint32", lambda a: a + -1, "is negative"),
        ("uint8", lambda a: a & 256, "does not fit"),
        ("int32", lambda a: T.if_then_else(a, 1, 2), "must be boolean"),
        ("int32", lambda a: T.reinterpret(a, "float16"), "one width"),
        ("float32", lambda a: T.cast(a, "float16", round="rs"), "nearest even"),
        ("float32", lambda a: T.cast(a, "float7"), "is not a dtype"),
        ("float32", lambda a: math.exp(a), "only at run time"),
    ],
)
def test_ill_typed_arithmetic_is_refused(dtype, formula, message):
    with pytest.raises(tw.CompileError, match=message):
        elementwise(formula, np.zeros(1, dtype))


def test_dtypes_are_their_names():
    assert T.half == T.dtype(torch.float16) == T.dtype(np.float16) == "float16"
    assert (T.dtype(float), T.dtype(int), T.dtype("long")) == ("float32", "int32", "int64")
    assert (T.bfloat16.bits, T.bfloat16.bytes, T.bfloat16.as_torch()) == (16, 2, torch.bfloat16)
    assert {"int32": 1}[T.int32] == 1


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_wrap_and_never_trap(run, dtype):
    bits = np.iinfo(dtype).bits

    def truncated(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    meanings = {
        **{op: op for op in (operator.add, operator.sub, operator.mul, operator.and_, operator.xor, operator.lt)},
        operator.floordiv: lambda a, b: b and a // b,
        operator.mod: lambda a, b: b and a % b,
        T.truncdiv: lambda a, b: b and truncated(a, b),
        T.truncmod: lambda a, b: b and a - b * truncated(a, b),
        T.ceildiv: lambda a, b: b and -(-a // b),
        operator.lshift: lambda a, b: a << b if 0 <= b < bits else 0,
        operator.rshift: lambda a, b: a >> (b if 0 <= b < bits else bits),
        T.min: min,
        lambda a, b: a // a.dtype(7) + a % a.dtype(8) - a % a.dtype(3): lambda a, b: a // 7 + a % 8 - a % 3,
        lambda a, b: abs(a) + ~b - -a: lambda a, b: abs(a) + ~b + a,
    }
    a, b = all_pairs(dtype)
    expected = [[int(f(x, y)) % 2**64 for x, y in zip(a.tolist(), b.tolist(), strict=True)] for f in meanings.values()]
    assert_same(formulas_of(run, list(meanings), a, b, dtype), np.array(expected, np.uint64).astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators_round_after_each_step(run, dtype):
    meanings = {
        **{op: op for op in (operator.add, operator.truediv, operator.le, operator.ne)},
        (chain := lambda a, b: a * b - a): chain,
        T.max: np.fmax,
        T.min: np.fmin,
        lambda a, b: T.floor(a) + T.ceil(b): lambda a, b: np.floor(a) + np.ceil(b),
        lambda a, b: T.trunc(a) + T.nearbyint(b): lambda a, b: np.trunc(a) + np.rint(b),
        lambda a, b: T.sqrt(T.abs(-a)): lambda a, b: np.sqrt(abs(a)),
        lambda a, b: a * 0: lambda a, b: a * np.zeros_like(a),
        lambda a, b: a - a: lambda a, b: a - a,
        lambda a, b: a**3: lambda a, b: a * a * a,
    }
    a, b = all_pairs(dtype)
    with np.errstate(all="ignore"):
        expected = np.array([meaning(a, b).astype(dtype) for meaning in meanings.values()])
    assert_same(formulas_of(run, list(meanings), a, b, dtype), expected)


@pytest.mark.sweep("gfx950")
@pytest.mark.parametrize("source", ["bool", "uint8", "int32", "uint64", *FLOATS])
def test_conversions(run, source):
    a = np.array([True, False]) if source == "bool" else awkward(source)
    targets = ["bool", "int8", "uint32", "int64", *FLOATS]

    def converted(target):
        if source in FLOATS and target in INTEGERS:
            low, high = np.iinfo(target).min, np.iinfo(target).max
            return np.array([0 if x != x else int(min(max(x, low), high)) for x in a.astype(float).tolist()], target)
        return a.astype(target)

    with np.errstate(all="ignore"):
        expected = np.array([converted(target).astype(np.float64) for target in targets])
    assert_same(formulas_of(run, [lambda a, b, t=t: a.astype(t) for t in targets], a, a, "float64"), expected)


def test_narrowing_rounds_once_and_keeps_nan(run):
    nan = np.array([0x7FFF8C22, 0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(run(*elementwise(T.bfloat16, nan)).astype(np.float32)).all()
    just_above_a_tie = np.array([1 + 2**-8 + 2**-40, 1 + 2**-8])
    assert run(*elementwise(T.bfloat16, just_above_a_tie)).tolist() == [1 + 2**-7, 1]


def test_reinterpret_keeps_the_bits(run):
    a = noise(19, "bfloat16")
    assert_same(run(*elementwise(lambda x: T.reinterpret("float16", T.reinterpret(x, "int16")), a)), a.view(np.float16))


def test_constants_fold_in_their_own_type(run):
    formulas = [
        lambda a, b: T.ceil(T.float32(8388608.5)),
        lambda a, b: T.float16(2048) + 1,
        lambda a, b: T.int8(127) + T.int8(1),
        lambda a, b: T.ceildiv(7, -3),
        lambda a, b: T.ceildiv(T.int32(7), -3),
        lambda a, b: T.truncdiv(-7, 2),
        lambda a, b: a * 0.1,
        lambda a, b: T.max_value("bfloat16"),
        lambda a, b: T.min_value("float16"),
    ]
    found = formulas_of(run, formulas, np.ones(1), np.ones(1), "float64")[:, 0].tolist()
    assert found == [8388608, 2048, -128, -2, -2, -3, 0.1, 255 * 2.0**120, -65504]


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_keeps_its_dtype(run, dtype):
    x = noise(37, dtype)
    found, exact = run(*elementwise(T.sigmoid, x)), 1 / (1 + np.exp(-x.astype(np.float64)))
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found.astype(np.float64), exact, rtol={"float32": 3e-7, "float64": 1e-15}.get(dtype, 4e-3)
    )


def test_index_arithmetic_is_exact_and_data_arithmetic_wraps(run):
    @T.prim_func
    def kernel(A: T.Tensor(20, "int32"), Out: T.Tensor((3, 20), "int64")):
        with T.Kernel(1):
            for i in T.Parallel(20):
                Out[0, i] = i * 1_000_000_007 // 3
                Out[1, i] = A[i] * 1_000_000_007 // 3
                Out[2, i] = A[A[i] * 1_000_000_007 % 20]

    a = np.arange(20, dtype=np.int32)
    wrapped = a * np.int32(1_000_000_007)
    assert_same(run(kernel, a), np.array([a.astype(np.int64) * 1_000_000_007 // 3, wrapped // 3, wrapped % 20]))


def test_an_8_bit_infinity_survives_what_does_not_round(run):
    a, b = (np.array(values, "float8_e5m2") for values in ([np.inf, -np.inf, 2], [np.inf, 1, np.inf]))
    found = formulas_of(run, [T.min, T.max, lambda x, _: -x, lambda x, _: T.abs(x)], a, b, "float32")
    assert_same(found, np.stack([np.minimum(a, b), np.maximum(a, b), -a, abs(a)]).astype("float32"))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_decodes_every_code_and_saturates(run, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    assert_same(run(*elementwise(T.float32, codes)), values)
    assert_same(run(*elementwise(lambda x: x, codes)), codes)
    ladder = np.sort(values[np.isfinite(values)])
    ties = (ladder[1:] + ladder[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [1e9, -np.inf, 1e-30]], dtype="f")
    found, expected = run(*elementwise(T.dtype(dtype), x)), x.clip(ladder[0], ladder[-1]).astype(dtype)
    assert_same(found, expected)
    assert (found.view(np.uint8) == expected.view(np.uint8))[~np.isnan(x)].all()


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64"])
def test_the_remaining_integer_functions(run, dtype):
    bits = np.iinfo(dtype).bits
    meanings = {
        lambda a, b: T.popcount(a): lambda a: (a % 2**bits).bit_count(),
        lambda a, b: T.clz(a): lambda a: bits - (a % 2**bits).bit_length(),
        lambda a, b: T.bitwise_xor(T.bitwise_or(T.bitwise_and(T.bitwise_not(a), 12), 1), 5): lambda a: (
            (~a & 12 | 1) ^ 5
        ),
        lambda a, b: T.shift_right(T.shift_left(a & 7, 4), 1): lambda a: (a & 7) << 3,
        lambda a, b: T.index_to_coordinates(T.int32(a & 63), [4, 2, 8])[1]: lambda a: (a & 63) // 8 % 2,
    }
    a = np.array([0, 1, 6, 77, 127, -1, -128]).astype(dtype)
    assert formulas_of(run, list(meanings), a, a, "int32").tolist() == [
        list(map(f, a.tolist())) for f in meanings.values()
    ]


def test_narrow_operands_do_not_narrow_a_power_or_a_comparison():
    @T.prim_func
    def kernel(bits: T.uint8, Out: T.Tensor(4, "int64")):
        with T.Kernel(1):
            for i in range(4, 5):
                Out[0], Out[1] = 2**bits, bits ** T.int32(3)
                Out[2], Out[3] = i * 2**30 < T.int8(3), bits < T.int32(2**30) * 4

    assert tw.compile(kernel, -1, target="interpret")(9).tolist() == [512, 729, 0, 1]


def test_a_power_of_one_half_is_no_square_root(run):
    a = np.array([-math.inf, -0.0, 4], "float32")
    (found,) = formulas_of(run, [lambda x, _: x**0.5], a, a, "float32")
    assert list(map(str, found)) == ["inf", "0.0", "2.0"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float8_e5m2"])
def test_minus_zero_is_less_than_plus_zero(run, dtype):
    values = [0.0, -0.0, -1.0, math.nan, math.inf]
    a, b = (side.ravel() for side in np.meshgrid(values, values))
    sides = [(lambda x, y: x, a), (lambda x, y: y, b)]
    sides += [(lambda x, y, zero=zero: x.dtype(zero), np.full_like(a, zero)) for zero in (0.0, -0.0)]
    cases = [(name, first, second) for name in ("max", "min") for first in sides for second in sides]
    formulas = [lambda x, y, name=name, f=f, g=g: getattr(T, name)(f(x, y), g(x, y)) for name, (f, _), (g, _) in cases]
    expected = np.array([extreme(name, [first, second], 0) for name, (_, first), (_, second) in cases])
    assert_same_signs(formulas_of(run, formulas, a.astype(dtype), b.astype(dtype), dtype), expected.astype(dtype))


def test_an_8_bit_infinity(run):
    formulas = [
        lambda x, y: T.infinity(x.dtype),
        lambda x, y: -T.infinity(x.dtype),
        lambda x, y: -math.inf,
        lambda x, y: T.if_then_else(x > 0, T.infinity(x.dtype), x),
        lambda x, y: T.max_value(x.dtype),
    ]
    x = np.array([1, -1], "float8_e5m2")
    expected = [[math.inf] * 2, [-math.inf] * 2, [-math.inf] * 2, [math.inf, -1], [57344] * 2]
    assert_same(formulas_of(run, formulas, x, x, "float8_e5m2"), np.array(expected, x.dtype))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "int32"])
def test_some_types_have_no_infinity(dtype):
    with pytest.raises(tw.CompileError, match=f"{dtype} has no infinity"):
        T.infinity(dtype)


def test_a_cast_to_8_bits_cannot_stop_saturating():
    with pytest.raises(tw.CompileError, match="always saturates"):
        T.cast(1e6, "float8_e5m2", sat=False)


@T.macro
def named_shift(x):
    shifted = x << 5
    return T.int64(shifted)


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_a_narrow_shift_is_done_in_the_type_that_it_is_converted_to(run, dtype):
    x = awkward(dtype)
    counts = (np.arange(len(x)) * 2).astype(dtype)
    wide, wrapped = x.astype(np.int64), x << 5
    cases = [
        (lambda x, n: T.cast(x << 16, "int64"), wide << 16),
        (lambda x, n: (x << n).astype("int32"), (wide << counts).astype(np.int32)),
        (lambda x, n: T.uint32(T.shift_left(x, 9)), (wide << 9).astype(np.uint32)),
        (lambda x, n: T.float32(x << 5), wide << 5),
        (lambda x, n: x << 40, wide << 40),
        (lambda x, n: (x << 8) | T.int32(n), wide << 8 | counts),
        (lambda x, n: (x << 8) + 70000, (wide << 8) + 70000),
        (lambda x, n: (x << 5) + 1, wrapped.astype(np.int64) + 1),
        (lambda x, n: (x << 5) < 0, wrapped < 0),
        (lambda x, n: (x << 5) == 0, wrapped == 0),
        (lambda x, n: (x << 5) // 32, wrapped >> 5),
        (lambda x, n: 0.03125 * (x << 5), wrapped >> 5),
        (lambda x, n: T.if_then_else(n > 4, x << 5, 0), np.where(counts > 4, wrapped, 0)),
        (lambda x, n: (x << 5) >> 5, wrapped >> 5),
        (lambda x, n: (x << 5) >> T.int32(5), wrapped >> 5),
        (lambda x, n: T.cast(x << 5, dtype), wrapped),
        (lambda x, n: named_shift(x), wrapped),
    ]
    formulas, expected = zip(*cases, strict=True)
    assert_same(formulas_of(run, formulas, x, counts, "int64"), np.array(expected, np.int64))


def test_a_chosen_literal_keeps_its_precision_beside_a_float64(run):
    @T.prim_func
    def kernel(X: T.Tensor((32,), "float64"), Out: T.Tensor((8, 32), "float64")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            rate = 0.12 if X[t] > 0 else 0.7
            Out[0, t] = X[t] * rate
            Out[1, t] = T.if_then_else(X[t] > 0, 0.1, 3)
            Out[2, t] = X[t] + T.Select(X[t] > 1, 0.3, T.Select(X[t] > 0, 0.2, -rate))
            Out[3, t] = X[t] * (1 - (0.5 if t > 3 else 2.0) * 0.1)
            Out[4, t] = 0.1 if X[t] > 0 else T.float32(X[t])
            Out[5, t] = 0.1 if X[t] > 0 else (0.2 if T.shfl_sync(t, t) > 8 else 0.3)
            Out[6, t] = T.float32(rate)
            Out[7, t] = rate * T.float32(X[t])

    x, t = noise(32, "float64"), np.arange(32)
    rate = np.where(x > 0, 0.12, 0.7)
    expected = [
        x * rate,
        np.where(x > 0, 0.1, 3),
        x + np.where(x > 1, 0.3, np.where(x > 0, 0.2, -rate)),
        x * (1 - np.where(t > 3, 0.5, 2.0) * 0.1),
        np.where(x > 0, 0.1, x.astype(np.float32).astype(float)),
        np.where(x > 0, 0.1, np.where(t > 8, 0.2, 0.3)),
        rate.astype(np.float32),
        rate.astype(np.float32) * x.astype(np.float32),
    ]
    assert_same(run(kernel, x), expected)


@on_each_kind_of_target("interpret")
def test_products_and_sums_of_booleans_are_conditions(run):
    meanings = {
        lambda a, b: T.if_then_else((a > 0) * (b > 0), 1, 2): lambda a, b: np.where((a > 0) & (b > 0), 1, 2),
        lambda a, b: T.Not(T.min(a > 0, T.max(b > 1, b < 0))): lambda a, b: ~((a > 0) & ((b > 1) | (b < 0))),
        lambda a, b: T.Select((a > 0) * (b > 0) + (a < b), 5, 6): lambda a, b: np.where(
            (a > 0) & (b > 0) | (a < b), 5, 6
        ),
        lambda a, b: (a > 0) + (b > 0) - (a > b) * True: lambda a, b: 1 * (a > 0) + (b > 0) - (a > b),
    }
    a, b = (x.ravel() for x in np.mgrid[-1:3, -1:3].astype(np.int32))
    found = formulas_of(run, list(meanings), a, b, "int32")
    assert found.tolist() == [meaning(a, b).tolist() for meaning in meanings.values()]


@on_each_kind_of_target("interpret")
def test_finding_set_bits(run):
    def nth(mask, base, offset):
        places = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
        return [*(place for place in places if mask >> place & 1), *[2**32 - 1] * 32][max(abs(offset) - 1, 0)]

    rng, offsets = np.random.default_rng(0), (0, 1, 5, -1, -4)
    masks = np.append(rng.integers(0, 2**32, 61), [0, 2**31, 2**32 - 1]).astype(np.uint32)
    bases = np.arange(64, dtype=np.uint32) % 32
    formulas = [lambda a, b, n=n: T.__fns(a, b, n) for n in offsets]
    found = formulas_of(
        run, [*formulas, lambda a, b: T.__ffs(a), lambda a, b: T.__ffs(T.int64(a) << 9)], masks, bases, "int64"
    )
    first = [(mask & -mask).bit_length() for mask in masks.tolist()]
    expected = [[nth(*pair, n) for pair in zip(masks.tolist(), bases.tolist(), strict=True)] for n in offsets]
    assert found.tolist() == [*expected, first, [place and place + 9 for place in first]]


@on_each_kind_of_target("interpret")
def test_a_mask_may_be_written_as_a_negative_literal(run):
    a = np.array([0, 0x1234, 0xFFFFFFFF], np.uint32)
    found = formulas_of(run, [lambda a, b: a & ~0xFFF, lambda a, b: T.uint8(a) ^ ~0x8F], a, a, "uint32")
    assert found.tolist() == [[0, 0x1000, 0xFFFFF000], [0x70, 0x44, 0x8F]]


def test_host_code_may_compare_a_dynamic_size_and_read_a_quotient_as_a_constant():
    n, m = T.dynamic("n m")
    assert [n, 4] == [T.dynamic("n"), 4] and n != m and n not in (1, 128)
    assert (T.ceildiv(100, 16).value, T.max(3, 4).dtype, float(T.min(3, 4).astype("float32"))) == (7, "int32", 3)
    with pytest.raises(tw.CompileError, match="known only at run time"):
        bool(n < 128)


def test_a_third_operand_is_not_taken_for_a_span():
    with pytest.raises(tw.CompileError, match="takes two operands"):
        T.max(1, 2, 3)


def test_two_to_an_integer_is_an_integer_or_a_float_as_in_python(run):
    cases = [
        lambda i, j, n: 2 ** -(i + 1) * 3,
        lambda i, j, n: 2 ** (i - j),
        lambda i, j, n: 2**n,
        lambda i, j, n: 1.5 - 2 ** (-n * 2),
        lambda i, j, n: 64 >> 2 ** (3 - i) // 2,
        lambda i, j, n: 2 ** (n & 15 | 16) - 1,
    ]

    @T.prim_func
    def kernel(X: T.Tensor((4, 4), "int32"), Y: T.Tensor((len(cases), 4, 4), "float64")):
        with T.Kernel(1):
            for i, j in T.Parallel(4, 4):
                for number, case in enumerate(cases):
                    Y[number, i, j] = case(i, j, X[i, j])

    x = np.int32([[-200, -9, -3, -2], [0, 1, 2, 3], [-4, 5, 9, 14], [28, 29, 40, 60]])
    assert_same(
        run(kernel, x), np.float64([[[f(i, j, int(x[i, j])) for j in range(4)] for i in range(4)] for f in cases])
    )


@pytest.mark.parametrize(
    "use", [lambda X: 2 ** X[0] - 1, lambda X: -(2 ** X[0]) + X[1], lambda X: X[2 ** X[0]], lambda X: 8 >> 2 ** X[0]]
)
def test_two_to_an_integer_of_either_sign_is_refused_beside_an_integer(use):
    with pytest.raises(tw.CompileError, match="Write `1 << n` for an integer"):

        @T.prim_func
        def kernel(X: T.Tensor(4, "int32")):
            with T.Kernel(1):
                X[0] = use(X)


@pytest.mark.sweep("gfx950")
def test_a_product_that_is_narrowed_keeps_the_sign_of_zero(run):
    @T.prim_func
    def scale(X: T.Tensor(64, "float32"), a: T.float32, Y: T.Tensor(64, "float16"), Z: T.Tensor(1, "float16")):
        with T.Kernel(1, threads=64):
            products = T.alloc_fragment(64, "float32")
            for i in T.Parallel(64):
                products[i] = X[i] * a
            T.copy(products, Y)
            Z[0] = X[32] * a  # All threads have the same one, which a GPU may keep in another kind of register.

    x = np.arange(-32, 32, dtype="float32")
    y, z = run(scale, x, -0.75)
    expected = (x * -0.75).astype("float16").view("uint16")
    np.testing.assert_array_equal(y.view("uint16"), expected)
    assert z.view("uint16")[0] == expected[32]
