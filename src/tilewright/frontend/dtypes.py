"""Element types as the user spells them."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from tilewright.errors import CompileError
from tilewright.ir.dtypes import BY_NAME, DType

ALIASES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "uint": "uint32",
    "ulong": "uint64",
    "ptr": "int64",
    "handle": "int64",
    "float8_e4m3": "float8_e4m3fn",
    "float4_e2m1fn_x2": "float4_e2m1fn",
    "float4_e2m1_unpacked": "float4_e2m1fn",  # It names a tile's layout, which is the compiler's to choose.
}


_STORED_AS = {
    "tfloat32": "float32",
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), "uint8"),
}
"""The scalar types that the IR does not have. `packed` spells out the 4-bit ones in integer arithmetic."""

LANE_COUNTS = (2, 4, 8, 16, 32, 64)
_VECTOR = re.compile(rf"(.*[^_])x({'|'.join(map(str, LANE_COUNTS))})")
WORD_BITS = 64
"""A vector of up to so many bits is one integer in the IR."""


def _split(name: str) -> tuple[str, int]:
    """The type of a lane, and the number of lanes."""
    return (found[1], int(found[2])) if (found := _VECTOR.fullmatch(name)) else (name, 1)


def _canonical(spelling: object) -> str:
    torch = sys.modules.get("torch")
    if spelling is float or spelling is int or spelling is bool:
        name = spelling.__name__
    elif isinstance(spelling, np.dtype) or (isinstance(spelling, type) and issubclass(spelling, np.generic)):
        name = np.dtype(spelling).name
    elif isinstance(spelling, str | DType) or repr(spelling) == "ptr" or (torch and isinstance(spelling, torch.dtype)):
        name = str(spelling).removeprefix("torch.")
    else:
        name = ""
    lane, count = _split(name)
    lane = ALIASES.get(lane, lane)
    if (lane not in BY_NAME and lane not in _STORED_AS) or (lane == "bool" and count > 1):
        remedy = f"The dtypes are {', '.join([*BY_NAME, *_STORED_AS])}, and vectors of numbers such as float16x2."
        raise CompileError(f"{spelling!r} is not a dtype", remedy)
    return lane if count == 1 else f"{lane}x{count}"


def is_dtype(thing: object) -> bool:
    try:
        _canonical(thing)
    except CompileError:
        return False
    return True


def element_type(spelling: object) -> DType:
    """The IR's type for a name, a Python type, or a NumPy or PyTorch dtype."""
    if (user := dtype(spelling)).is_packed:
        raise CompileError(f"{user} is packed, so it can be a buffer's dtype but cannot be used here")
    return user.storage


class dtype(str):
    """An element type. It equals its canonical name, and calling it converts: `T.float32(x)`."""

    __slots__ = ()

    def __new__(cls, value: object) -> dtype:
        return super().__new__(cls, _canonical(value))

    @property
    def lanes(self) -> int:
        return _split(self)[1]

    def with_lanes(self, lanes: int) -> dtype:
        return dtype(f"{_split(self)[0]}x{lanes}".removesuffix("x1"))

    @property
    def bits(self) -> int:
        """The bits of one lane."""
        lane = _split(self)[0]
        return 4 if _STORED_AS.get(lane) == "uint8" else BY_NAME[_STORED_AS.get(lane, lane)].bits

    @property
    def width(self) -> int:
        """The bits of all lanes together."""
        return self.bits * self.lanes

    @property
    def bytes(self) -> int:
        return -(-self.width // 8)

    itemsize = bytes

    @property
    def storage(self) -> DType:
        if not self.is_vector:
            return BY_NAME[_STORED_AS.get(self, self)]
        if self.width > WORD_BITS:
            raise CompileError(
                f"a {self} has over {WORD_BITS} bits, so it can be a value but not a buffer's element or a variable",
                f"Keep {self.with_lanes(1)} elements, and move {self.lanes} at once as a slice: `x[i : i + n] = v`.",
            )
        return BY_NAME[f"uint{self.width}"]

    @property
    def is_vector(self) -> bool:
        return self.lanes > 1

    @property
    def is_packed(self) -> bool:
        return self.is_vector or self.bits == 4

    def is_float4(self) -> bool:
        return self.startswith("float4")

    is_float4_e2m1fn = is_float4

    def is_float4_e2m1_unpacked(self) -> bool:
        return False  # That name is an alias of float4_e2m1fn.

    def as_torch(self) -> Any:
        import torch

        if self in ("float4_e2m1fn", "float4_e2m1fnx2"):
            return torch.float4_e2m1fn_x2
        return torch.int8 if self == "int4" else getattr(torch, self.storage.name)

    def __call__(self, *values: object, expr: object = None, is_size_var: bool = False) -> Any:
        """Convert a value, or make a vector of one value for each lane."""
        from tilewright.frontend.vectors import construct

        return construct(self, values if expr is None else (*values, expr))
