"""Element types as the user spells them."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import CompileError
from tilewright.ir.dtypes import BY_NAME, DType

if TYPE_CHECKING:
    from tilewright.frontend.values import Value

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
}


_STORED_AS = {
    "tfloat32": "float32",
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), "uint8"),
    **dict.fromkeys(("float16x2", "bfloat16x2"), "uint32"),
    "float32x2": "uint64",
}
"""The types that the IR does not have. `packed` spells out the 4-bit ones and the pairs in integer arithmetic."""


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
    name = ALIASES.get(name, name)
    if name not in BY_NAME and name not in _STORED_AS:
        raise CompileError(f"{spelling!r} is not a dtype", f"The dtypes are {', '.join([*BY_NAME, *_STORED_AS])}.")
    return name


def element_type(spelling: object) -> DType:
    """The IR's type for a name, a Python type, or a NumPy or PyTorch dtype."""
    if (user := dtype(spelling)).is_packed:
        raise CompileError(f"{user} is packed, so it can be a buffer's dtype but cannot be used here")
    return user.storage


class dtype(str):
    """An element type. It equals its canonical name, and calling it converts: `T.float32(x)`."""

    __slots__ = ()

    def __new__(cls, spelling: object) -> dtype:
        return super().__new__(cls, _canonical(spelling))

    @property
    def storage(self) -> DType:
        return BY_NAME[_STORED_AS.get(self, self)]

    @property
    def is_packed(self) -> bool:
        return self in _STORED_AS and self != "tfloat32"

    @property
    def is_pair(self) -> bool:
        return self.endswith("x2")

    @property
    def bits(self) -> int:
        return 4 if _STORED_AS.get(self) == "uint8" else self.storage.bits

    @property
    def bytes(self) -> int:
        return self.storage.bytes

    def as_torch(self) -> Any:
        import torch

        return getattr(torch, {"int4": "int8", "float4_e2m1fn": "float4_e2m1fn_x2"}.get(self, self.storage.name))

    def __call__(self, value: object) -> Value:
        from tilewright.frontend.packed import cast

        return cast(value, self)
