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
}


def element_type(spelling: object) -> DType:
    """The type that a name, a Python type, or a NumPy or PyTorch dtype stands for."""
    torch = sys.modules.get("torch")
    if spelling is float or spelling is int or spelling is bool:
        name = spelling.__name__
    elif isinstance(spelling, np.dtype) or (isinstance(spelling, type) and issubclass(spelling, np.generic)):
        name = np.dtype(spelling).name
    elif isinstance(spelling, str) or (torch and isinstance(spelling, torch.dtype)):
        name = str(spelling).removeprefix("torch.")
    else:
        name = ""
    if found := BY_NAME.get(ALIASES.get(name, name)):
        return found
    raise CompileError(f"{spelling!r} is not a dtype", f"The dtypes are {', '.join(BY_NAME)}.")


class dtype(str):
    """An element type. It equals its canonical name, and calling it converts: `T.float32(x)`."""

    __slots__ = ()

    def __new__(cls, spelling: object) -> dtype:
        return super().__new__(cls, spelling.name if isinstance(spelling, DType) else element_type(spelling).name)

    @property
    def bits(self) -> int:
        return BY_NAME[self].bits

    @property
    def bytes(self) -> int:
        return BY_NAME[self].bytes

    def as_torch(self) -> Any:
        import torch

        return getattr(torch, self)

    def __call__(self, value: object) -> Value:
        from tilewright.frontend.values import convert

        return convert(value, BY_NAME[self])
