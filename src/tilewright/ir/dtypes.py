"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.caching import cached_property


@dataclass(frozen=True)
class FloatFormat:
    fraction_bits: int
    bias: int
    largest: float
    nan_is_minus_zero: bool = False
    """The "fnuz" formats spend the code of -0 on their only NaN."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    format: FloatFormat | None = None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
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

    @cached_property
    def is_float8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def has_infinity(self) -> bool:
        return self.is_float and (not self.is_float8 or self is FLOAT8_E5M2)

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer type or bool."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    @cached_property
    def working(self) -> DType:
        """The type that arithmetic on this one is carried out in, before the result is rounded back."""
        return FLOAT32 if self.is_float and self.bits < 32 else self

    def wrap(self, value: int) -> int:
        """Reduce an integer into this type's range, as two's-complement arithmetic does."""
        lowest, highest = self.limits
        return (value - lowest) % (highest - lowest + 1) + lowest

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` converts to this type unchanged."""
        if other is FLOAT8_E8M0FNU and self is FLOAT16:
            return False
        if self.is_float or other.is_float:
            return self is other or (self.is_float and self.bits > other.bits)
        return self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]


BOOL = DType("bool", "bool", 8)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
FLOAT64 = DType("float64", "float", 64, FloatFormat(52, 1023, (2 - 2.0**-52) * 2.0**1023))
FLOAT32 = DType("float32", "float", 32, FloatFormat(23, 127, (2 - 2.0**-23) * 2.0**127))
FLOAT16 = DType("float16", "float", 16, FloatFormat(10, 15, 65504.0))
BFLOAT16 = DType("bfloat16", "float", 16, FloatFormat(7, 127, (2 - 2.0**-7) * 2.0**127))
FLOAT8_E4M3FN = DType("float8_e4m3fn", "float", 8, FloatFormat(3, 7, 448.0))
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8, FloatFormat(2, 15, 57344.0))
FLOAT8_E4M3FNUZ = DType("float8_e4m3fnuz", "float", 8, FloatFormat(3, 8, 240.0, nan_is_minus_zero=True))
FLOAT8_E5M2FNUZ = DType("float8_e5m2fnuz", "float", 8, FloatFormat(2, 16, 57344.0, nan_is_minus_zero=True))
FLOAT8_E8M0FNU = DType("float8_e8m0fnu", "float", 8, FloatFormat(0, 127, 2.0**127))
"""A scale: the powers of two from 2⁻¹²⁷ up, and NaN. It has no sign and no zero."""

INDEX = INT64
"""The type of every index, extent and stride."""

BY_NAME = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}
