"""A kernel's parameters, as `kernel.params` and a search's `supply_prog` see them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tilewright.frontend.buffers import WholeBuffer, size_value
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.functions import Parameter
from tilewright.ir.expressions import Buffer, Var


@dataclass(frozen=True)
class KernelParam:
    """A parameter's type and name. A scalar's shape is empty."""

    dtype: Dtype
    shape: list[Any]
    name: str = ""
    _is_tensor: bool = field(default=False, repr=False)
    """A tensor may have no axes too."""

    @classmethod
    def of(cls, param: Buffer | Var) -> KernelParam:
        shape = list(map(size_value, param.shape)) if isinstance(param, Buffer) else []
        return cls(Dtype(param.dtype), shape, param.name, isinstance(param, Buffer))

    @classmethod
    def from_buffer(cls, buffer: WholeBuffer) -> KernelParam:
        return cls.of(buffer.storage)

    @classmethod
    def from_var(cls, var: Parameter) -> KernelParam:
        return cls(Dtype(var.dtype), [], var.name)

    def is_scalar(self) -> bool:
        return not (self.shape or self._is_tensor)

    def is_boolean(self) -> bool:
        return self.dtype == "bool"

    def is_unsigned(self) -> bool:
        return self.dtype.startswith("uint")

    def is_float4(self) -> bool:
        return self.dtype.startswith("float4")

    def is_float8(self) -> bool:
        return self.dtype.startswith("float8")

    def tilelang_dtype(self) -> Dtype:
        return Dtype(self.dtype)

    def torch_dtype(self) -> Any:
        return Dtype(self.dtype).as_torch()
