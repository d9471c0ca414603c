"""Math functions."""

import numpy as np
import pytest
from helpers import formulas_of, on_each_kind_of_target, slow

import tilewright.language as T


def test_the_remaining_float_functions(run):
    def away(x):
        return np.sign(x) * np.floor(abs(x) + 0.5)

    meanings = {
        lambda a, b: T.log1p(a) + T.log10(b): lambda a, b: np.log1p(a) + np.log10(b),
        lambda a, b: T.sin(a) + T.cos(b) + T.tan(a): lambda a, b: np.sin(a) + np.cos(b) + np.tan(a),
        lambda a, b: T.exp10(a) + T.__exp(b) + T.__log(b): lambda a, b: 10**a + np.exp(b) + np.log(b),
        T.fmod: np.fmod,
        T.copysign: np.copysign,
        lambda a, b: T.round(a) + 10 * T.round(b, "ties-away-from-zero"): lambda a, b: np.rint(a) + 10 * away(b),
        lambda a, b: T.isnan(a) + 2 * T.isinf(a) + 4 * T.isfinite(b): lambda a, b: (
            np.isnan(a) + 2 * np.isinf(a) + 4 * np.isfinite(b)
        ),
        lambda a, b: T.clamp(a, 1, 0.5): lambda a, b: np.full_like(a, 0.5),
        lambda a, b: T.ieee_fdiv(T.ieee_add(a, b), T.ieee_mul(T.ieee_sub(a, 3), 2)): lambda a, b: (a + b) / (a - 3) / 2,
        lambda a, b: T.Select(T.Or(T.And(a > 0, b > 0), T.Not(b > -1)), a, b): lambda a, b: np.where(
            (a > 0) & (b > 0) | ~(b > -1), a, b
        ),
    }
    a, b = (x.ravel() for x in np.meshgrid(*[np.array([-2.5, -0.5, 0.25, 0.5, 1.5, 2.5, np.inf, np.nan], "f")] * 2))
    with np.errstate(all="ignore"):
        expected = [meaning(a.astype(float), b.astype(float)) for meaning in meanings.values()]
    np.testing.assert_allclose(formulas_of(run, list(meanings), a, b, "float32"), expected, rtol=1e-6, atol=1e-6)


def test_fast_math_and_division_by_name(run):
    meanings = {
        lambda a, b: T.__sin(a) + T.__cos(b) + T.__tan(a): lambda a, b: np.sin(a) + np.cos(b) + np.tan(a),
        lambda a, b: T.__exp10(a) + T.__log10(b) + T.__log2(b): lambda a, b: 10**a + np.log10(b) + np.log2(b),
        lambda a, b: T.floordiv(T.Cast("int32", a * 9), -2): lambda a, b: np.trunc(a * 9) // -2,
        lambda a, b: T.floormod(T.Cast("int32", a * 9), -4): lambda a, b: np.trunc(a * 9) % -4,
        lambda a, b: T.cdiv(T.Cast("int32", a * 9), -3): lambda a, b: np.ceil(np.trunc(a * 9) / -3),
    }
    a, b = np.linspace(-1, 1, 20, dtype="f"), np.linspace(1, 9, 20, dtype="f")
    found = formulas_of(run, list(meanings), a, b, "float32")
    np.testing.assert_allclose(found, [meaning(a, b) for meaning in meanings.values()], rtol=1e-5, atol=1e-6)


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize("dtype", ["float32", slow("float64")])
def test_inverse_and_hyperbolic_functions(run, dtype):
    meanings = {
        **{lambda a, b, name=name: getattr(T, name)(a): getattr(np, name) for name in ("asin", "acos", "atan", "fabs")},
        **{lambda a, b, name=name: getattr(T, name)(a): getattr(np, name) for name in ("sinh", "asinh", "atanh")},
        lambda a, b: T.cosh(a): np.cosh,
        lambda a, b: T.acosh(a): np.acosh,
        lambda a, b: T.fast_rcp(a): np.reciprocal,
    }
    values = np.array([-np.inf, -7, -1, -0.3, -0.0, 0.001, 0.75, 1, 1.25, 9, np.nan], dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        wide = a.astype(float), b.astype(float)
        expected = [*(meaning(wide[0]) for meaning in meanings.values()), np.atan2(*wide), np.hypot(*wide)]
    found = formulas_of(run, [*meanings, T.atan2, T.hypot], a, b, dtype)
    np.testing.assert_allclose(found, expected, rtol=3 * np.finfo(dtype).eps)
