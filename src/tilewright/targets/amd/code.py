"""A kernel's function, with AMD's address spaces and intrinsics."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.dtypes import INT32, DType
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import Val, llvm_only

GLOBAL, LDS, BUFFER = (llvm_only(f"ptr addrspace({space})") for space in (1, 3, 8))


class KernelCode(Code):
    def amdgcn(
        self, name: str, args: Sequence[Val | int], dtype: DType | None = None, lanes: int = 1, *, notes: str = ""
    ) -> Val:
        """A call of an intrinsic, in which a number is an int32. `notes` are metadata."""
        values = [arg if isinstance(arg, Val) else self.const(arg, INT32) for arg in args]
        return self.call(f"llvm.amdgcn.{name}", values, dtype, lanes, notes=notes)

    def global_pointer(self, address: Val) -> Val:
        return self.compute(f"inttoptr {address.typed} to {GLOBAL}", GLOBAL)

    def joined(self, parts: Sequence[Val]) -> Val:
        vector = self.literal("poison", parts[0].dtype, len(parts))
        for position, part in enumerate(parts):
            vector = vector.with_lane(position, part)
        return vector

    def _allocation(self, name: str, kind: str) -> str:
        return f"{name}p = alloca {kind}, addrspace(5)\n{name} = addrspacecast ptr addrspace(5) {name}p to ptr"


def parts_of(vector: Val) -> list[Val]:
    return [vector.lane(position) for position in range(vector.lanes)]
