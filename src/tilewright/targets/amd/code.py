"""The LLVM IR that llvmlite has no methods for: address spaces, scopes and metadata, written as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from tilewright.ir.dtypes import INT32, DType
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import POINTER, Val, llvm_type

GLOBAL, LDS, BUFFER = (ir.PointerType(addrspace=space) for space in (1, 3, 8))
_STACK = ir.PointerType(addrspace=5)


class _Written(ir.Instruction):  # type: ignore[misc]
    def __init__(self, block: Any, kind: Any, text: str) -> None:
        super().__init__(block, kind, "", [])
        self.text = text

    def descr(self, buffer: list[str]) -> None:
        buffer.append(self.text + "\n")


def typed(value: Val) -> str:
    return f"{value.ref.type} {value.ref.get_reference()}"


class KernelCode(Code):
    def write(self, text: str, dtype: DType | None = None, lanes: int = 1, *, kind: Any = None) -> Val:
        """One instruction. A result that no dtype describes has the LLVM type `kind`."""
        instruction = _Written(self.builder.block, kind or llvm_type(dtype, lanes), text)
        return Val(self, self.append(instruction), dtype or POINTER, lanes)

    def amdgcn(
        self,
        name: str,
        args: Sequence[Val | int],
        dtype: DType | None = None,
        lanes: int = 1,
        *,
        kind: Any = None,
        notes: str = "",
    ) -> Val:
        """A call of an intrinsic, in which a number is an int32. `notes` are metadata."""
        values = [arg if isinstance(arg, Val) else self.const(arg, INT32) for arg in args]
        name, kind = f"llvm.amdgcn.{name}", kind or llvm_type(dtype, lanes)
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(kind, [value.ref.type for value in values]), name)
        return self.write(f"call {kind} @{name}({', '.join(map(typed, values))}){notes}", dtype, lanes, kind=kind)

    def joined(self, parts: Sequence[Val]) -> Val:
        vector = self.literal("poison", parts[0].dtype, len(parts))
        for position, part in enumerate(parts):
            vector = vector.with_lane(position, part)
        return vector

    def _slot(self, kind: Any) -> Any:
        slot = _Written(self._entry.block, _STACK, f"alloca {kind}, addrspace(5)")
        generic = ir.CastInstr(self._entry.block, "addrspacecast", slot, kind.as_pointer())
        self._entry._insert(slot)
        self._entry._insert(generic)
        return generic


def parts_of(vector: Val) -> list[Val]:
    return [vector.lane(position) for position in range(vector.lanes)]


def overload(value: Val) -> str:
    """How an intrinsic's name ends, for a value of this type."""
    return (f"v{value.lanes}" if value.lanes > 1 else "") + f"{'f' if value.dtype.is_float else 'i'}{value.dtype.bits}"
