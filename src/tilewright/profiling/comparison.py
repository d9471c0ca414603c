"""Compares results, NumPy's or PyTorch's, within a tolerance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import dtype_name, is_torch, place_of, to_host

_CHUNK = 1 << 18
"""Elements compared at a time, so that comparing in float64 takes little memory."""
_NOISE = 1e-6
"""What float32 rounding leaves of terms near 1 that cancel."""
_SHORTEST_ROW = 32
"""Fewer elements may all be near zero by chance."""


class Mismatch(Error, AssertionError):
    """A result differs from its reference."""


@dataclass(frozen=True)
class Tolerance:
    """Elements agree where `abs(a - b) <= atol + rtol * abs(b)`. What is None, the caller left to the default."""

    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None

    def or_else(self, defaults: Tolerance) -> Tolerance:
        return replace(defaults, **{name: amount for name, amount in vars(self).items() if amount is not None})


_REFERENCE_DEFAULTS = Tolerance(rtol=1e-2, atol=1e-2)


def assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_mismatched_ratio: float = 0,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "the result",
    ref_name: str = "the reference",
) -> None:
    """Raise unless every element has `abs(a - b) <= atol + rtol * abs(b)`, or all but `max_mismatched_ratio` of them.

    By default floats have rtol=1e-2 and atol=1e-3, or a tenth of the largest in the row of `b` if that is less, down to
    1e-6. Integers must be equal. No ratio excuses a NaN or an infinity.

    Shapes and dtypes must match, where FP8 counts as float32. Devices, layouts and strides are never compared.
    """
    tolerance, names = Tolerance(rtol, atol, max_mismatched_ratio), (base_name, ref_name)
    compare(tensor_a, tensor_b, tolerance, Tolerance(1e-2, 1e-3), names, equal_nan=equal_nan, check_dtype=check_dtype)


def compare(
    result: Any,
    reference: Any,
    tolerance: Tolerance,
    float_defaults: Tolerance,
    names: tuple[str, str],
    *,
    equal_nan: bool = True,
    check_dtype: bool = True,
) -> None:
    """Raise a `Mismatch` that calls the two by their `names`."""
    (a, b), (base_name, ref_name) = map(_readable, (result, reference)), names
    shape = tuple(a.shape)
    if shape != tuple(b.shape):
        raise Mismatch(f"{base_name} has shape {shape}, and {ref_name} has {tuple(b.shape)}")
    if check_dtype and _compared_dtype(a) != _compared_dtype(b):
        raise Mismatch(f"{base_name} has dtype {dtype_name(a.dtype)}, and {ref_name} has {dtype_name(b.dtype)}")
    a, b = a.reshape(-1), b.reshape(-1)
    row, caps = _row_length(shape), None
    if is_inexact(a) or is_inexact(b):
        if tolerance.atol is None and len(b):
            caps = _atol_caps(b, row)
        tolerance = tolerance.or_else(float_defaults)
    rtol, atol, ratio = tolerance.rtol or 0, tolerance.atol or 0, tolerance.max_mismatched_ratio or 0

    wrong, example, atol_there, is_excusable = 0, "", atol, True
    for start in range(0, len(a), _CHUNK):
        actual, expected = _widened(a[start : start + _CHUNK]), _widened(b[start : start + _CHUNK])
        atols = np.minimum(atol, math.inf if caps is None else caps[np.arange(start, start + len(actual)) // row])
        with np.errstate(all="ignore"):
            places = np.flatnonzero(~np.isclose(actual, expected, rtol, atols, equal_nan))
        special = places[~(np.isfinite(actual[places]) & np.isfinite(expected[places]))]
        if (shown := special if wrong or special.size else places).size and is_excusable:
            index = list(map(int, np.unravel_index(start + shown[0], shape)))
            example = f"at {index} it is {actual[shown[0]]}, not {expected[shown[0]]}"
            atol_there = np.broadcast_to(atols, actual.shape)[shown[0]]
        wrong, is_excusable = wrong + places.size, is_excusable and not special.size
    if not (is_excusable and wrong <= len(a) * ratio):
        allowed = (
            f"at most {100 * ratio:g}% may differ, and none by a NaN or an infinity" if ratio else "none may differ"
        )
        raise Mismatch(
            f"{base_name} differs from {ref_name} in {wrong} of {len(a)} elements: {example}",
            f"With rtol={rtol:.3g} and atol={atol_there:.3g}, {allowed}.",
        )


def _row_length(shape: tuple[int, ...]) -> int:
    """The length of the last axis, or of as many last axes as make a long enough row."""
    length = 1
    for extent in reversed(shape):
        if length < _SHORTEST_ROW:
            length *= extent
    return length


def _atol_caps(reference: Any, row: int) -> Array:
    """A tenth of each row's largest value. With more, zeros would pass for a long softmax.

    A row of zeros or noise does not show how large its terms were, so it goes by the other rows.
    """
    largest = np.zeros(len(reference) // row)
    for start in range(0, len(reference), _CHUNK):
        sizes = np.abs(_widened(reference[start : start + _CHUNK]))
        row_starts = np.maximum(np.arange(-(start % row), len(sizes), row), 0)
        rows = largest[start // row :][: len(row_starts)]
        rows[:] = np.maximum(rows, np.maximum.reduceat(np.where(np.isfinite(sizes), sizes, 0), row_starts))
    return np.maximum(np.where(largest > _NOISE, largest, largest.max() or math.inf) / 10, _NOISE)


def as_outputs(result: object) -> list[Any]:
    """What a kernel or a reference returned, as a list."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def assert_outputs_close(actual: Sequence[object], expected: Sequence[object], tolerance: Tolerance) -> None:
    """Compare pairwise. A reference gives None for an output that it does not check."""
    if len(actual) != len(expected):
        raise Mismatch(f"the kernel has {len(actual)} outputs, and the reference has {len(expected)}")
    if all(b is None for b in expected):
        raise Mismatch(
            "nothing was compared: the reference has no result for any tensor that the kernel returns or writes",
            "Return the expected values from it. Memory behind a raw address needs a `manual_check_prog`.",
        )
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if b is not None:
            compare(a, b, tolerance, _REFERENCE_DEFAULTS, (f"output {number}", "the reference"))


def check_manually(check: Callable[..., object], actual: list[Any], expected: list[Any]) -> None:
    """The caller's own check fails by raising, or by returning False as `np.allclose` does."""
    verdict = check(actual, expected)
    is_boolean = isinstance(verdict, bool) or str(getattr(verdict, "dtype", "")).endswith("bool")
    if is_boolean and not _readable(verdict).all():
        raise Mismatch("`manual_check_prog` returned False")


def is_identical(a: Any, b: Any) -> bool:
    return bool(np.array_equal(_widened(_readable(a)), _widened(_readable(b)), equal_nan=True))


def is_inexact(tensor: Any) -> bool:
    return not dtype_name(tensor.dtype).startswith(("int", "uint", "bool"))


def _readable(tensor: Any) -> Any:
    return tensor if is_torch(tensor) else to_host(tensor) if place_of(tensor) else np.asarray(tensor)


def _compared_dtype(tensor: Any) -> str:
    return "float32" if dtype_name(tensor.dtype).startswith("float8") else dtype_name(tensor.dtype)


def _widened(tensor: Any) -> Array:
    if is_torch(tensor):
        tensor = (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
    if tensor.dtype.kind == "c":
        return tensor
    return tensor.astype(np.longdouble if tensor.dtype.name in ("int64", "uint64") else np.float64)
