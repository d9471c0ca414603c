"""From a caller's Python values to a launch's dimensions, parameter bytes and allocations."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.errors import ArgumentError
from tilewright.sim.launch import Dimensions
from tilewright.sim.memory import Allocation
from tilewright.sim.program import Array

MOST_THREADS = 1024


class Parameter(NamedTuple):
    name: str
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Structure:
    """An argument that is passed by value, with the arrays that it points into."""

    data: bytes
    arrays: tuple[Array, ...] = ()

    def __bytes__(self) -> bytes:
        return self.data


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be an integer, not {value!r}") from None
    if not lowest <= number <= highest:
        raise ArgumentError(f"{name} must be from {lowest} to {highest}, not {number}")
    return number


def dimensions(name: str, value: Any, lowest: int, highest: Dimensions) -> Dimensions:
    sizes = list(value) if isinstance(value, Sequence) or np.ndim(value) else [value]
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{name} must be an integer or one to three integers, not {value!r}")
    x, y, z = (
        whole_number(f"{name}.{'xyz'[i]}", size, lowest, highest[i]) for i, size in enumerate([*sizes, 1, 1][:3])
    )
    return x, y, z


def allocation_of(array: Array, name: str) -> Allocation:
    if array.dtype.hasobject:
        raise ArgumentError(f"{name} is an array of Python objects")
    if array.size == 0 or array.flags.c_contiguous or array.flags.f_contiguous:
        return Allocation(array.ctypes.data, array.nbytes, array.flags.writeable, name)
    if (
        0 in array.strides
        and (once := array[tuple(slice(None if step else 1) for step in array.strides)]).size < array.size
    ):
        return allocation_of(once, name)
    start, end = byte_bounds(array)
    used = np.zeros(end - start, bool)
    np.ndarray((*array.shape, array.itemsize), bool, used, array.ctypes.data - start, (*array.strides, 1))[...] = True
    return Allocation(start, end - start, array.flags.writeable, name, used)


def pack_arguments(parameters: Sequence[Parameter], args: Sequence[Any]) -> tuple[bytes, list[Allocation]]:
    if not isinstance(args, list | tuple):
        raise ArgumentError(f"args must be a list or a tuple, not {type(args).__name__}")
    if len(args) != len(parameters):
        raise ArgumentError(f"the kernel takes {len(parameters)} arguments, but {len(args)} were given")
    packed = bytearray(max((parameter.offset + parameter.size for parameter in parameters), default=0))
    allocations = []
    for position, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
        name = f"argument {position}"
        if value is None:
            data = bytes(8)
        elif isinstance(value, np.ndarray):
            data = value.ctypes.data.to_bytes(8, "little")
            allocations.append(allocation_of(value, name))
        elif isinstance(value, Structure):
            data = value.data
            allocations += [allocation_of(array, f"the array of {name}") for array in value.arrays]
        elif isinstance(value, np.generic | bytes):
            data = value.tobytes() if isinstance(value, np.generic) else value
        else:
            remedy = "Pass a NumPy array for a pointer, None for a null one, or a NumPy scalar such as np.int32(3)."
            raise ArgumentError(
                f"{name} is of type {type(value).__name__}, whose size on the device is unknown", remedy
            )
        if len(data) != parameter.size:
            kind = "a pointer" if value is None or isinstance(value, np.ndarray) else type(value).__name__
            raise ArgumentError(f"{name} ({kind}) has {len(data)} bytes, but {parameter.name} has {parameter.size}")
        packed[parameter.offset : parameter.offset + parameter.size] = data
    return bytes(packed), allocations


def check_text(language: str, source: object, entry: object) -> None:
    if not isinstance(source, str):
        raise ArgumentError(f"the {language} source must be a str, not {type(source).__name__}")
    if not isinstance(entry, str | None):
        raise ArgumentError(f"entry must be a kernel's name, not {entry!r}")


def chosen_kernel(language: str, directive: str, names: Collection[str], entry: str | None) -> str:
    if not names:
        raise ArgumentError(f"the {language} has no kernel ({directive})")
    if entry not in names and (entry is not None or len(names) > 1):
        problem = "has several kernels" if entry is None else f"has no kernel named {entry!r}"
        raise ArgumentError(f"the {language} {problem}", f"Give one of these as `entry`: {', '.join(names)}.")
    return entry or next(iter(names))


def check_block(block: Dimensions, most: int, required: Sequence[int]) -> None:
    """`most` and `required` are what the kernel declares."""
    if (threads := math.prod(block)) > (most := min(most, MOST_THREADS)):
        raise ArgumentError(f"a block of {threads} threads is more than the {most} that the kernel allows")
    if required and block != (required := (*required, 1, 1)[:3]):
        raise ArgumentError(f"the kernel requires a block of {required} threads, not {block}")


def leading_parameters(parameters: bytes, size: int) -> bytes:
    if len(parameters) < size:
        raise ArgumentError(f"the kernel has {size} bytes of parameters, but {len(parameters)} were given")
    return bytes(parameters[:size])
