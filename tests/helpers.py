"""What several test files share."""

import cProfile
import gc
import inspect
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import ml_dtypes  # noqa: F401  (Gives NumPy the dtypes that the tests name.)
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T


def slow(*values):
    """A test's parameters that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


_KINDS_OF_TARGET = ("cpu", "sim:sm_80", "sim:sm_90a", "sim:gfx942")


def on_each_kind_of_target(usual):
    """For a test that is too costly for every `target`. Those other than `usual` are slow."""
    kinds = [kind if kind == usual else slow(kind) for kind in dict.fromkeys((usual, *_KINDS_OF_TARGET))]
    return pytest.mark.parametrize("target", kinds, indirect=True)


on_each_vendor = pytest.mark.parametrize("target", ["sim:sm_80", slow("sim:gfx942")], indirect=True)


def noise(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def whole(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def assert_same(actual, expected):
    """Equal shape, dtype and values, where NaN equals NaN."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wide = np.float64 if actual.dtype.kind not in "iub" else actual.dtype
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


def assert_same_signs(actual, expected):
    """`assert_same`, where -0 is not +0."""
    assert_same(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (actual, np.asarray(expected))))


def extreme(name, values, axis):
    """The "max" or "min" along an axis, where -0 is less than +0 and a NaN loses to a number."""
    values, sign = np.asarray(values, np.float64), 1 if name == "max" else -1
    keys = np.where(values == 0, np.copysign(5e-324, values), values) * sign
    keys = np.where(np.isnan(keys), -np.inf, np.maximum(keys, np.finfo(float).min))
    return np.take_along_axis(values, keys.argmax(axis, keepdims=True), axis).squeeze(axis)


def zeros_and_worse(name, shape, dtype):
    """Sparse zeros among what loses to them in a "max" or "min". The first rows have one kind of loser each."""
    losers = np.array([np.nan, -np.inf, -1, -0.0]) * (1 if name == "max" else -1)
    values = np.random.default_rng(0).choice([*losers, -losers[-1]], shape, p=[0.3, 0.3, 0.3, 0.07, 0.03])
    values[:4] = losers[:, None]
    return values.astype(dtype)


def elementwise(formula, *arrays):
    """A kernel that applies `formula` to vectors like `arrays`; its output has the dtype that the formula gives."""
    found, size = [], len(arrays[0])
    first, second = (T.Tensor((size,), array.dtype) for array in (arrays[0], arrays[-1]))

    @T.prim_func
    def probe(A: first, B: second):
        with T.Kernel(1):
            found.append(formula(*[A[0], B[0]][: len(arrays)]).dtype)

    @T.prim_func
    def kernel(A: first, B: second, C: T.Tensor((size,), found[0])):
        with T.Kernel(1):
            for i in T.Parallel(size):
                C[i] = formula(*[A[i], B[i]][: len(arrays)])

    return kernel, arrays[0], arrays[-1]


def formulas_of(run, formulas, a, b, dtype):
    """One kernel for several formulas, to save compiles."""

    @T.prim_func
    def kernel(
        A: T.Tensor(a.shape, a.dtype), B: T.Tensor(b.shape, b.dtype), C: T.Tensor((len(formulas), len(a)), dtype)
    ):
        with T.Kernel(1):
            for i in T.Parallel(len(a)):
                for row, formula in enumerate(formulas):
                    C[row, i] = formula(A[i], B[i])

    return run(kernel, a, b)


@contextmanager
def refused(message, error=tw.CompileError):
    """Expect an error that says `message` and points at the caller's line that ends with `# here`."""
    lines, first = inspect.getsourcelines(sys._getframe(2))
    after = sys._getframe(2).f_lineno - first
    marked = next(first + n for n, line in enumerate(lines) if n >= after and line.rstrip().endswith("# here"))
    with pytest.raises(error, match=message) as caught:
        yield
    assert caught.value.location.line == marked, str(caught.value)


@contextmanager
def paused_collector():
    """The finalizers of earlier tests' garbage would add to a count of calls, or swallow a signal's exception."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def count_calls(function, *args, **keywords):
    """How many Python calls it makes, and its result."""
    with paused_collector(), cProfile.Profile() as profile:
        result = function(*args, **keywords)
    return sum(entry.callcount for entry in profile.getstats()), result


def run_script(tmp_path, source, **options):
    """Run Python source in a new process, and give what it prints."""
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


_ROUNDING = {"float32": 2e-5, "complex64": 2e-6, "float16": 2e-3, "bfloat16": 1.6e-2}


def assert_near(actual, expected, dtype="float32"):
    """As close to a float64 result as `dtype` should get, relative to the result's own size."""
    assert (actual.shape, actual.dtype.name) == (expected.shape, dtype)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual.astype(expected.dtype), expected, rtol=0, atol=_ROUNDING[dtype] * scale)


def exact(array):
    """An array as a float64 PyTorch tensor, for a reference."""
    import torch

    return None if array is None else torch.from_numpy(array.astype(np.float64))
