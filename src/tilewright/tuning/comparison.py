"""Compares results, NumPy's or PyTorch's, within a tolerance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import is_torch
from tilewright.runtime.drivers.libraries import place_of
from tilewright.runtime.drivers.transfers import to_host

_CHUNK = 1 << 18
"""Elements compared at a time, so that comparing in float64 takes little memory."""


class Mismatch(Error, AssertionError):
    """A result differs from its reference."""


def assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "the result",
    ref_name: str = "the reference",
) -> None:
    """Raise unless at most that share of the elements have `abs(a - b) > atol + rtol * abs(b)`.

    Shapes and dtypes must match, where FP8 counts as float32. Devices, layouts and strides are never compared.
    """
    a, b = map(_readable, (tensor_a, tensor_b))
    shape = tuple(a.shape)
    if shape != tuple(b.shape):
        raise Mismatch(f"{base_name} has shape {shape}, and {ref_name} has {tuple(b.shape)}")
    if check_dtype and _compared_dtype(a) != _compared_dtype(b):
        raise Mismatch(f"{base_name} has dtype {_dtype_name(a)}, and {ref_name} has {_dtype_name(b)}")

    a, b = a.reshape(-1), b.reshape(-1)
    wrong, example = 0, ""
    for start in range(0, len(a), _CHUNK):
        actual, expected = _widened(a[start : start + _CHUNK]), _widened(b[start : start + _CHUNK])
        with np.errstate(all="ignore"):
            places = np.flatnonzero(~np.isclose(actual, expected, rtol, atol, equal_nan))
        if places.size and not wrong:
            index = list(map(int, np.unravel_index(start + places[0], shape)))
            example = f"at {index} it is {actual[places[0]]}, not {expected[places[0]]}"
        wrong += places.size
    if wrong > len(a) * max_mismatched_ratio:
        raise Mismatch(
            f"{base_name} differs from {ref_name} in {wrong} of {len(a)} elements: {example}",
            f"With rtol={rtol} and atol={atol}, at most {100 * max_mismatched_ratio:g}% may differ.",
        )


def as_outputs(result: object) -> list[Any]:
    """What a kernel or a reference returned, as a list."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def assert_outputs_close(
    actual: Sequence[object], expected: Sequence[object], rtol: float, atol: float, max_mismatched_ratio: float
) -> None:
    """Compare pairwise. A reference gives None for an output that it does not check."""
    if len(actual) != len(expected):
        raise Mismatch(f"the kernel has {len(actual)} outputs, and the reference has {len(expected)}")
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if b is not None:
            assert_close(a, b, rtol, atol, max_mismatched_ratio, base_name=f"output {number}")


def _readable(tensor: Any) -> Any:
    return tensor if is_torch(tensor) else to_host(tensor) if place_of(tensor) else np.asarray(tensor)


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _compared_dtype(tensor: Any) -> str:
    return "float32" if _dtype_name(tensor).startswith("float8") else _dtype_name(tensor)


def _widened(tensor: Any) -> Array:
    if is_torch(tensor):
        tensor = (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
    if tensor.dtype.kind == "c":
        return tensor
    return tensor.astype(np.longdouble if tensor.dtype.name in ("int64", "uint64") else np.float64)
