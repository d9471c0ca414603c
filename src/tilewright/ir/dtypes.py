"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_in_numpy(self) -> bool:
        """Whether NumPy knows the type yet. `ml_dtypes` adds the others, and can take most of a second to import."""
        return self.name in np.sctypeDict

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if not self.is_in_numpy:
            import ml_dtypes  # noqa: F401
        return np.dtype(self.name)

    @property
    def largest_float(self) -> float:
        precision, exponent = {"float16": (11, 15), "bfloat16": (8, 127), "float32": (24, 127)}.get(
            self.name, (53, 1023)
        )
        return (2 - 2.0 ** (1 - precision)) * 2.0**exponent

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer type or bool."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    @property
    def working(self) -> DType:
        """The type that arithmetic on this one is carried out in, before the result is rounded back."""
        return FLOAT32 if self.is_float and self.bits < 32 else self

    def wrap(self, value: int) -> int:
        """Reduce an integer into this type's range, as two's-complement arithmetic does."""
        lowest, highest = self.limits
        return (value - lowest) % (highest - lowest + 1) + lowest

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` converts to this type unchanged."""
        if self.is_float or other.is_float:
            return self is other or (self.is_float and self.bits > other.bits)
        return self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]


BOOL = DType("bool", "bool", 8)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
BFLOAT16 = DType("bfloat16", "float", 16)

INDEX = INT64
"""The type of every index, extent and stride."""

BY_NAME = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}
