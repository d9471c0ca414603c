"""Generated inputs."""

from __future__ import annotations

from enum import Enum

import numpy as np

from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from tilewright.ir.operators import Array


class TensorSupplyType(Enum):
    """The values that a profiler fills its inputs with."""

    Integer = 1
    """Whole numbers from -2 to 2, or from 0 where the type has no sign."""
    Uniform = 2
    """From -1 to 1."""
    Normal = 3
    """Mean -1, deviation 1."""
    Randn = 4
    """Mean 0, deviation 1."""
    Zero = 5
    One = 6
    Auto = 7
    """`Uniform` for float16, bfloat16 and float32, and otherwise `Integer`."""


def generate(kind: TensorSupplyType, shape: tuple[int, ...], dtype: DType, random: np.random.Generator) -> Array:
    if kind is TensorSupplyType.Auto:
        kind = TensorSupplyType.Uniform if dtype in (FLOAT16, BFLOAT16, FLOAT32) else TensorSupplyType.Integer
    if dtype is INT8 and kind in (TensorSupplyType.Uniform, TensorSupplyType.Normal):
        kind = TensorSupplyType.One
    values: Array
    match kind:
        case TensorSupplyType.Integer:
            values = random.integers(*{"bool": (0, 1), "uint": (0, 2)}.get(dtype.kind, (-2, 2)), shape, endpoint=True)
        case TensorSupplyType.Uniform:
            values = random.uniform(-1, 1, shape)
        case TensorSupplyType.Normal | TensorSupplyType.Randn:
            values = random.normal(-1 if kind is TensorSupplyType.Normal else 0, 1, shape)
        case _:
            values = np.full(shape, int(kind is TensorSupplyType.One))
    return values.astype(np.int64 if dtype.is_integer else values.dtype).astype(dtype.numpy)
