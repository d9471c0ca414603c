"""Arithmetic and conversions with a rounding mode, and the other exact functions, against exact fractions."""

import math
import operator
from fractions import Fraction
from itertools import starmap

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same_signs, formulas_of, slow

import tilewright as tw
import tilewright.language as T

MODES = ("rn", "rz", "ru", "rd")


def on_some_targets(usual, *others, on_amd):
    """The usual dtype on the CPU. The slow tests add the other dtypes there, and one on each other kind of target."""
    targets = ("interpret", "sim:sm_80")
    cases = [*((target, usual) for target in targets), *(("cpu", dtype) for dtype in others), ("sim:gfx942", on_amd)]
    return pytest.mark.parametrize(("target", "dtype"), [("cpu", usual), *starmap(slow, cases)], indirect=["target"])


def operands(dtype):
    """Each pair of some special values, then any bits, then numbers of like size."""
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    sizes = [0, info.smallest_subnormal, info.tiny, 1, 3, info.max, math.inf]
    special = np.array([math.nan, *(sign * float(size) for size in sizes for sign in (1, -1))], dtype)
    anything = np.frombuffer(rng.bytes(2 * 48 * info.bits // 8), dtype).reshape(2, -1)
    pairs = np.reshape(np.meshgrid(special, special), (2, -1))
    return np.concatenate([pairs, anything, rng.standard_normal((2, 47)).astype(dtype)], axis=1)


def rounded(exact, dtype, mode):
    """A fraction that is not zero, rounded to a whole number of its last places."""
    info, size = ml_dtypes.finfo(dtype), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    place = Fraction(2) ** (max(exponent - (Fraction(2) ** exponent > size), int(info.minexp)) - int(info.nmant))
    to_whole = {"rn": round, "rz": math.trunc, "ru": math.ceil, "rd": math.floor}[mode]
    result = abs(to_whole(exact / place) * place)
    if result > Fraction(float(info.max)):
        result = math.inf if mode in ("rn", "ru" if exact > 0 else "rd") else float(info.max)
    return float(result) * (1 if exact > 0 else -1)


def root(x):
    """So near the square root that it rounds alike, and exact where that is a float."""
    if isinstance(x, float):
        return np.sqrt(x)
    whole = math.isqrt(scaled := int(x * 4**1200))
    return Fraction(2 * whole + (whole * whole != scaled), 2**1201)


@np.errstate(all="ignore")
def reference(function, a, b, dtype, mode, *, is_sum=False):
    try:
        exact = function(Fraction(a), Fraction(b))
    except (ArithmeticError, ValueError):  # An infinity, a NaN, a division by zero or the root of a negative number.
        return float(function(np.float64(a), np.float64(b)))
    if exact != 0:
        return rounded(exact, dtype, mode)
    if is_sum and mode == "rd":  # Only a sum of positive zeros is positive.
        return -float(is_sum(np.float64(a), np.float64(b)))
    return float(function(np.float64(a), np.float64(b)))


@on_some_targets("float32", "float64", "float16", "bfloat16", on_amd="float32")
@np.errstate(all="ignore")
def test_each_operation_rounds_once_in_each_mode(run, dtype):
    operations = [
        (T.ieee_add, operator.add, lambda a, b: -a - b),
        (T.ieee_sub, operator.sub, lambda a, b: -a + b),
        (T.ieee_mul, operator.mul, None),
        (T.ieee_fdiv, operator.truediv, None),
        (lambda a, b, mode: T.ieee_frcp(a, mode), lambda a, b: 1 / a, None),
        (lambda a, b, mode: T.ieee_fsqrt(a, mode), lambda a, b: root(a), None),
    ]
    if dtype == "float32":
        operations.append(
            (lambda a, b, mode: T.ieee_fmaf(a, b, a, mode), lambda a, b: a * b + a, lambda a, b: -a * b - a)
        )
    a, b = operands(dtype)
    cases = [(*operation, mode) for operation in operations for mode in MODES]
    formulas = [lambda a, b, function=function, mode=mode: function(a, b, mode) for function, _, _, mode in cases]
    for row, (_, meaning, negated, mode) in zip(formulas_of(run, formulas, a, b, dtype), cases, strict=True):
        is_unary = meaning(4.0, 1.0) == meaning(4.0, 2.0)
        pairs = zip(a.astype(float).tolist(), [1.0] * len(a) if is_unary else b.astype(float).tolist(), strict=True)
        expected = [reference(meaning, *pair, dtype, mode, is_sum=negated) for pair in pairs]
        assert_same_signs(row.astype(float), expected)


@on_some_targets("float16", "bfloat16", "int32", on_amd="float16")
def test_a_cast_takes_a_rounding_mode(run, dtype):
    a = operands("float32")[0, 200:]
    formulas = [lambda a, b, mode=mode: T.cast(a, dtype, round=mode) for mode in MODES]
    for row, mode in zip(formulas_of(run, formulas, a, a, dtype), MODES, strict=True):
        if dtype == "int32":
            whole = {"rn": np.rint, "rz": np.trunc, "ru": np.ceil, "rd": np.floor}[mode](a.astype(float))
            expected = np.nan_to_num(whole).clip(-(2**31), 2**31 - 1) + 0.0
        else:
            expected = [reference(lambda a, b: a, x, 1, dtype, mode) for x in a.tolist()]
        assert_same_signs(row.astype(float), expected)


@on_some_targets("float32", "float64", "bfloat16", on_amd="float16")
@np.errstate(all="ignore")
def test_scaling_and_stepping_are_exact(run, dtype):
    a, b = operands(dtype)
    reach = -int(ml_dtypes.finfo(dtype).minexp)
    powers = [1, -3, reach + 9, -reach - 5, -2 * reach - 8, 2 * reach + 9, 2**40, -(2**40)]
    formulas = [T.nextafter, *(lambda a, b, n=n: T.ldexp(a, n) for n in powers)]
    scaled = (np.ldexp(a.astype(float), np.clip(n, -9999, 9999)).astype(dtype) for n in powers)
    expected = [np.where(a == b, b, np.nextafter(a, b)), *scaled]
    assert_same_signs(formulas_of(run, formulas, a, b, dtype).astype(float), np.array(expected).astype(float))


@on_some_targets("float64", "float32", on_amd="float32")
def test_only_fma_keeps_the_whole_product(run, dtype):
    a = np.random.default_rng(0).uniform(1, 2, 32).astype(dtype)
    formulas = [lambda a, b: T.fma(a, a, -b), lambda a, b: T.fmul(a, a) - b]
    lost = [float(Fraction(x) ** 2 - Fraction(square)) for x, square in zip(a.tolist(), (a * a).tolist(), strict=True)]
    assert formulas_of(run, formulas, a, a * a, dtype).tolist() == [lost, [0] * 32]


@pytest.mark.slow
def test_fast_math_leaves_them_exact(gpu):
    @T.prim_func
    def kernel(A: T.Tensor(64), B: T.Tensor(64), Out: T.Tensor((5, 64))):
        with T.Kernel():
            T.annotate_pass_configs({"tl.enable_fast_math": True})
            for i in T.Parallel(64):
                a, b = A[i], B[i]
                Out[:, i] = [
                    T.ieee_mul(a, b) - a,
                    T.ieee_add(a * b, a),
                    T.ieee_fdiv(a, b),
                    T.ieee_fsqrt(a),
                    T.ieee_frsqrt(a),
                ]

    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype("f")
    a[:8] *= 1e-40
    expected = [a * b - a, a * b + a, a / b, np.sqrt(a), (1 / np.sqrt(a.astype(float))).astype("f")]
    assert_same_signs(tw.compile(kernel, -1, target=gpu)(a, b), expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: T.ieee_add(x, x, "up"), "one of rn, rz, ru, rd, not 'up'"),
        (lambda x: T.cast(x, "float8_e4m3fn", round="rz"), "rounds only to nearest even"),
        (lambda x: T.cast(x, "bfloat16", round="rs", rbits=1), "stochastic"),
        (lambda x: T.ieee_fmaf(T.float64(x), x, x, "rd"), "of float64 rounds only to nearest even"),
    ],
)
def test_a_mode_that_is_not_supported_is_named(formula, message):
    with pytest.raises(tw.CompileError, match=message):
        formula(T.float32(1))
