"""Chooses between NumPy arrays and PyTorch tensors where no argument shows which the program wants."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from tilewright.config import compatibility
from tilewright.runtime.arrays import as_torch, is_torch
from tilewright.runtime.gpu.libraries import place_of
from tilewright.runtime.gpu.places import gpu_at
from tilewright.runtime.gpu.transfers import to_gpu, to_host


def wants_torch(consumer: object = None) -> bool:
    """A TileLang script does. So does a program that has loaded PyTorch, unless `consumer` is written for NumPy."""
    if compatibility.is_installed:
        with suppress(ImportError):
            import torch  # noqa: F401
    if sys.modules.get("torch") is None:
        return False
    return compatibility.is_installed or not _is_written_for_numpy(consumer)


def _is_written_for_numpy(function: Any) -> bool:
    function = getattr(function, "func", function)  # Look through functools.partial.
    if not hasattr(function, "__code__"):
        return isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "numpy"
    names = set(_names(function.__code__))
    values = (function.__globals__.get(name) for name in names)
    modules = {value.__name__.partition(".")[0] for value in values if isinstance(value, ModuleType)}
    return ("numpy" in modules or "astype" in names) and "torch" not in modules and "numpy" not in names


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def as_wanted(result: Any) -> Any:
    """A call's result, with its NumPy arrays as PyTorch tensors if the program wants those."""
    if isinstance(result, list):
        return list(map(as_wanted, result))
    return as_torch(result) if isinstance(result, np.ndarray) and wants_torch() else result


def copy_of(value: Any) -> Any:
    """A tensor's copy with the same strides, which a strided parameter insists on. Anything else is itself."""
    if is_torch(value):
        span = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)) + 1
        memory = value.detach().as_strided((span if value.numel() else 0,), (1,)).clone()
        return memory.as_strided(value.shape, value.stride())
    if place := place_of(value):
        return to_gpu(to_host(value), gpu_at(place), value)
    if not isinstance(value, np.ndarray):
        return np.from_dlpack(value).copy() if hasattr(value, "__dlpack__") else value
    if value.flags.c_contiguous:
        return value.copy()
    lowest, highest = np.lib.array_utils.byte_bounds(value)
    memory = np.empty(highest - lowest, np.uint8)
    copy = np.ndarray(value.shape, value.dtype, memory, value.ctypes.data - lowest, value.strides)
    copy[...] = value
    return copy
