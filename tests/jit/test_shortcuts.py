"""A `@tw.jit` function's second call must do what its first would have."""

import enum
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T
from tilewright.jit.decorator import JITFunction

SHIFT = 0


@tw.jit(target="interpret")
def affine(X, offset: T.float32 = 0.0, /, scale=1, *, terms=[]):  # noqa: B006
    N, S = T.const("N, S")
    X: T.StridedTensor((T.dynamic("rows"), N), (S, 1), "float32")
    Y = T.empty(X.shape, "float32")
    with T.Kernel(X.shape[0]) as row:
        for i in T.Parallel(N):
            Y[row, i] = X[row, i] * scale + offset + sum(terms) + SHIFT
    return Y


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_calls_that_differ_only_at_run_time_are_not_bound_again(kind, monkeypatch):
    x = whole((6, 8))
    affine(kind(x), 1.0, scale=2)
    monkeypatch.setattr(JITFunction, "_bind", None)
    for rows in range(2, 6):
        assert_same(np.asarray(affine(kind(x[:rows]), rows, scale=2)), x[:rows] * 2 + rows)


def test_whatever_is_known_at_compile_time_still_counts(monkeypatch):
    x, terms = whole((3, 8)), [1]
    for _ in range(2):
        for view in (x, x[:, :5], x[:, :5].copy()):
            assert_same(affine(view), view)
            assert_same(affine(view, 2, 3), view * 3 + 2)
            assert_same(affine(view, scale=3, terms=terms), view * 3 + sum(terms))
            assert_same(affine(view, terms=terms, scale=4), view * 4 + sum(terms))
        terms.append(5)
    monkeypatch.setitem(globals(), "SHIFT", 7)
    assert_same(affine(x), x + 7)


def test_a_default_that_changes_is_seen():
    @tw.jit(target="interpret")
    def fill(X: T.Tensor(1), values=[1]):  # noqa: B006
        with T.Kernel(1):
            X[0] = values[0]

    x = np.zeros(1, "f")
    assert fill(x) is None and fill(x) is None and x[0] == 1
    fill.__wrapped__.__defaults__[0][0] = 2
    fill(x)
    assert x[0] == 2


@pytest.mark.parametrize(
    "wrapped", [lambda function: function, T.macro, partial, lambda function: MethodType(function, 0)]
)
def test_a_function_that_is_an_argument_is_watched_like_a_helper(wrapped):
    @tw.jit(target="interpret")
    def fill(X: T.Tensor(1), value):
        with T.Kernel(1):
            X[0] = value()

    def latest(unused=None):
        return number

    x, value = np.zeros(1, "f"), wrapped(latest)
    for number in (1, 1, 2):
        fill(x, value)
        assert x[0] == number
    assert fill.compile(x, value) is fill.compile(x, value)


def test_an_eager_function_says_what_a_beginner_left_out():
    @tw.jit
    def unannotated(X):
        with T.Kernel(1):
            X[0] = 1

    for x in (whole(4), torch.ones(4)):
        with pytest.raises(tw.ArgumentError, match=r"`X` is a tensor.*\nAnnotate it as `X: T.Tensor"):
            unannotated(x)
    with pytest.raises(tw.ArgumentError, match=r"`terms` cannot be a compile-time argument"):
        affine(whole((3, 8)), terms=[bytearray()])
    with pytest.raises(AttributeError, match=r"affine.compile\(...\).explain"):
        affine.explain()


def test_a_factory_tells_apart_values_that_are_equal_and_takes_any_arguments():
    @tw.jit
    def factory(*sizes, **options):
        @T.prim_func
        def nothing(X: T.Tensor(1)):
            with T.Kernel(1):
                X[0] = 0

        return nothing

    values = [1, 1.0, True, 0.0, -0.0, np.float32(0), np.float32(-0.0), math.nan, -math.nan, 0j, -0j]
    values += [frozenset({1}), frozenset({1.0}), Decimal("0"), Decimal("-0"), slice(1), slice(1.0)]
    values += ["sum", *(enum.StrEnum(name, "sum").sum for name in ("Forward", "Backward"))]
    calls = [lambda v=v: factory(1, v) for v in values] + [lambda: factory(1, sizes=1)]
    first = [call() for call in calls]
    assert len(set(first)) == len(calls) and first == [call() for call in calls]


@pytest.mark.parametrize(
    ("bad", "message"), [(None, "`N` is not known"), ([1.0], "got a list"), (np.ones(8, "f"), "expected rank 2")]
)
def test_bad_arguments_are_still_explained(bad, message):
    affine(whole((3, 8)))
    with pytest.raises(tw.ArgumentError, match=message):
        affine(bad)


def test_threads_may_race_to_the_first_call():
    def work(width):
        x = whole((2, 1 + width % 3))
        assert_same(affine(x, 0, 9), x * 9)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(30)))


def test_a_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(affine)) is affine
