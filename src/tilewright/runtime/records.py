"""Generated code's access to C structures."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from tilewright.ir.dtypes import INT8, INT32, INT64, UINT32, DType
from tilewright.runtime.native import WORD
from tilewright.targets.llvm.builder import POINTER, Val

_TYPES: dict[object, DType] = {WORD: INT64, ctypes.c_int32: INT32, ctypes.c_uint32: UINT32, ctypes.c_int8: INT8}


@dataclass(frozen=True)
class Record:
    """Generated code's view of a structure at an address: `record["field"]` loads, and assigning to it stores."""

    layout: type[ctypes.Structure]
    address: Val

    def at(self, field: str) -> Val:
        return self.address.offset(getattr(self.layout, field).offset)

    def _type(self, field: str) -> DType:
        return _TYPES.get(next(kind for name, kind, *_ in self.layout._fields_ if name == field), POINTER)

    def __getitem__(self, field: str) -> Val:
        return self.address.code.load(self.at(field), self._type(field))

    def __setitem__(self, field: str, value: Val | int) -> None:
        code = self.address.code
        code.store(value if isinstance(value, Val) else code.const(value, self._type(field)), self.at(field))

    def acquire(self, field: str) -> Val:
        return self.address.code.load(self.at(field), self._type(field), order="acquire")

    def exchange(self, field: str, value: Val | int) -> Val:
        code = self.address.code
        return code.atomic("xchg", self.at(field), value if isinstance(value, Val) else code.const(value, INT64))
