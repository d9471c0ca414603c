"""Generated code's access to C structures, and to the frames that `abi` describes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.dtypes import INT8, INT32, INT64, UINT32, DType
from tilewright.ir.expressions import Var
from tilewright.targets.host.abi import WORD, Name
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import POINTER, Val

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


def write_frame(code: Code, values: Sequence[Val]) -> Val:
    frame = code.stack(8 * len(values))
    for slot, value in enumerate(values):
        code.store(value, frame.offset(8 * slot))
    return frame


def read_frame(frame: Val, names: Sequence[Name]) -> list[Val]:
    types = (name.dtype.working if isinstance(name, Var) else POINTER for name in names)
    return [frame.code.load(frame.offset(8 * slot), dtype) for slot, dtype in enumerate(types)]
