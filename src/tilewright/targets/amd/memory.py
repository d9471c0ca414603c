"""Accesses by pointer: the LDS, atomics, and the tensors that `buffers` leaves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from tilewright.ir.dtypes import BFLOAT16, BOOL, BY_NAME, FLOAT16, FLOAT32, INT32, DType
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder
from tilewright.targets.amd.code import LDS, KernelCode, parts_of
from tilewright.targets.gpu.instructions import Address
from tilewright.targets.llvm.values import Val, llvm_type, structure_of

_SHARED = "shared_memory"


class Memory:
    def __init__(self, code: KernelCode) -> None:
        self.code = code
        code.shared_memory(_SHARED, alignment=16)
        scopes = '!{!{!"direct loads", !{!"LDS"}}}'
        self.in_flight, self.landed = f", !alias.scope {scopes}", f", !noalias {scopes}"
        """Without these notes, LLVM would wait for every direct load before any access to the LDS."""

    def pointer(self, address: Address) -> Val:
        code = self.code
        if address.space == "shared":
            return code.literal(f"@{_SHARED}", LDS).offset(address.base + address.offset)
        return code.global_pointer(address.base).offset(address.offset)

    def _place(self, address: Address, words: Val) -> str:
        notes = self.landed if address.space == "shared" else ""
        notes += ", !nontemporal !{i32 1}" if address.cache and address.cache.operator == "cs" else ""
        return f"{self.pointer(address).typed}, align {words.lanes * words.dtype.bytes}{notes}"

    @contextmanager
    def _only_if(self, condition: Val | None) -> Iterator[None]:
        if condition is None:
            yield
        else:
            with self.code.when(condition):
                yield

    def load(self, address: Address, fill: list[Val], condition: Val | None) -> list[Val]:
        code, absent = self.code, self.code.joined(fill)
        result = code.variable(absent)
        with self._only_if(condition):
            # A scalar load can serve a whole wave, if the memory is constant.
            notes = ", !invariant.load !{}" if address.is_constant else ""
            text = f"load {llvm_type(absent.dtype, absent.lanes)}, {self._place(address, absent)}{notes}"
            result.set(code.write(text, absent.dtype, absent.lanes))
        return parts_of(result.get())

    def store(self, address: Address, words: list[Val], condition: Val | None) -> None:
        with self._only_if(condition):
            value = self.code.joined(words)
            self.code.write(f"store {value.typed}, {self._place(address, value)}")

    def add(self, address: Address, words: list[Val], dtype: DType, condition: Val | None) -> None:
        with self._only_if(condition):
            self._update("fadd", address, words[0].regrouped(dtype), "relaxed")

    def atomic(
        self, op: Op | Literal["load", "store"], address: Address, value: Val, dtype: DType, order: MemoryOrder
    ) -> Val | None:
        code, bits = self.code, value.bits_as(BY_NAME[f"uint{dtype.bits}"])
        if op in ("load", "store"):
            order = order if order in ("relaxed", "seq_cst") else "acquire" if op == "load" else "release"
            place = f"{self.pointer(address).typed} {_ordering(address, order)}, align {dtype.bytes}"
            if op == "load":
                return code.write(f"load atomic {llvm_type(bits.dtype)}, {place}", bits.dtype).bits_as(value.dtype)
            code.write(f"store atomic {bits.typed}, {place}")
            return value
        if dtype.bits < 32 or (dtype.is_float and op is not Op.ADD):
            return None
        prefix = "f" if dtype.is_float else ("u" if dtype.kind == "uint" and op in (Op.MIN, Op.MAX) else "")
        return self._update(f"{prefix}{op}", address, value, order)

    def _update(self, operation: str, address: Address, value: Val, order: MemoryOrder) -> Val:
        place = f"{self.pointer(address).typed}, {value.typed} {_ordering(address, order)}"
        return self.code.write(f"atomicrmw {operation} {place}", value.dtype, value.lanes)

    def compare_and_swap(self, address: Address, expected: Val, desired: Val, order: MemoryOrder) -> Val:
        text = f"cmpxchg {self.pointer(address).typed}, {expected.typed}, {desired.typed} {_ordering(address, order)}"
        return self.code.write(f"{text} monotonic", structure_of([expected.dtype, BOOL])).member(0, expected.dtype)

    def shared(self, offset: Val | int) -> Address:
        return Address("shared", offset if isinstance(offset, Val) else self.code.const(offset, INT32), 0)


def widest_addition(dtype: DType) -> int:
    return 4 if dtype in (FLOAT32, FLOAT16, BFLOAT16) else 0


def _ordering(address: Address, order: MemoryOrder) -> str:
    scope = "agent" if address.space == "global" else "workgroup"
    return f'syncscope("{scope}") {"monotonic" if order == "relaxed" else order}'
