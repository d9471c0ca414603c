"""Accesses by pointer: the LDS, atomics, and the tensors that `buffers` leaves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from llvmlite import ir

from tilewright.ir.dtypes import BFLOAT16, BOOL, BY_NAME, FLOAT16, FLOAT32, INT32, DType
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder
from tilewright.targets.amd.code import GLOBAL, LDS, KernelCode, parts_of, typed
from tilewright.targets.gpu.instructions import Address
from tilewright.targets.llvm.values import Val

_SHARED = "shared_memory"


class Memory:
    def __init__(self, code: KernelCode) -> None:
        self.code = code
        module = code.module
        code.shared_memory(_SHARED, alignment=16)
        self._empty, self._one = (module.add_metadata(items).get_reference() for items in ([], [ir.IntType(32)(1)]))
        scope = module.add_metadata(["direct loads", module.add_metadata(["LDS"])])
        scopes = module.add_metadata([scope]).get_reference()
        self.in_flight, self.landed = f", !alias.scope {scopes}", f", !noalias {scopes}"
        """Without these notes, LLVM would wait for every direct load before any access to the LDS."""

    def pointer(self, address: Address) -> Val:
        code = self.code
        if address.space == "shared":
            return code.write(f"getelementptr i8, {LDS} @{_SHARED}, {typed(address.base + address.offset)}", kind=LDS)
        start = code.write(f"inttoptr {typed(address.base)} to {GLOBAL}", kind=GLOBAL)
        return code.write(f"getelementptr i8, {typed(start)}, i64 {address.offset}", kind=GLOBAL)

    def _place(self, address: Address, words: Val) -> str:
        notes = self.landed if address.space == "shared" else ""
        notes += f", !nontemporal {self._one}" if address.cache and address.cache.operator == "cs" else ""
        return f"{typed(self.pointer(address))}, align {words.lanes * words.dtype.bytes}{notes}"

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
            notes = f", !invariant.load {self._empty}" if address.is_constant else ""
            text = f"load {absent.ref.type}, {self._place(address, absent)}{notes}"
            result.set(code.write(text, absent.dtype, absent.lanes))
        return parts_of(result.get())

    def store(self, address: Address, words: list[Val], condition: Val | None) -> None:
        with self._only_if(condition):
            value = self.code.joined(words)
            self.code.write(f"store {typed(value)}, {self._place(address, value)}")

    def add(self, address: Address, words: list[Val], dtype: DType, condition: Val | None) -> None:
        with self._only_if(condition):
            self._update("fadd", address, words[0].regrouped(dtype), "relaxed")

    def atomic(
        self, op: Op | Literal["load", "store"], address: Address, value: Val, dtype: DType, order: MemoryOrder
    ) -> Val | None:
        code, bits = self.code, value.bits_as(BY_NAME[f"uint{dtype.bits}"])
        if op in ("load", "store"):
            order = order if order in ("relaxed", "seq_cst") else "acquire" if op == "load" else "release"
            place = f"{typed(self.pointer(address))} {_ordering(address, order)}, align {dtype.bytes}"
            if op == "load":
                return code.write(f"load atomic {bits.ref.type}, {place}", bits.dtype).bits_as(value.dtype)
            code.write(f"store atomic {typed(bits)}, {place}")
            return value
        if dtype.bits < 32 or (dtype.is_float and op is not Op.ADD):
            return None
        prefix = "f" if dtype.is_float else ("u" if dtype.kind == "uint" and op in (Op.MIN, Op.MAX) else "")
        return self._update(f"{prefix}{op}", address, value, order)

    def _update(self, operation: str, address: Address, value: Val, order: MemoryOrder) -> Val:
        place = f"{typed(self.pointer(address))}, {typed(value)} {_ordering(address, order)}"
        return self.code.write(f"atomicrmw {operation} {place}", value.dtype, value.lanes)

    def compare_and_swap(self, address: Address, expected: Val, desired: Val, order: MemoryOrder) -> Val:
        operands = ", ".join(map(typed, (self.pointer(address), expected, desired)))
        kind = ir.LiteralStructType([expected.ref.type, self.code.const(0, BOOL).ref.type])
        outcome = self.code.write(f"cmpxchg {operands} {_ordering(address, order)} monotonic", kind=kind)
        return expected.like(self.code.builder.extract_value(outcome.ref, 0))

    def shared(self, offset: Val | int) -> Address:
        return Address("shared", offset if isinstance(offset, Val) else self.code.const(offset, INT32), 0)


def widest_addition(dtype: DType) -> int:
    return 4 if dtype in (FLOAT32, FLOAT16, BFLOAT16) else 0


def _ordering(address: Address, order: MemoryOrder) -> str:
    scope = "agent" if address.space == "global" else "workgroup"
    return f'syncscope("{scope}") {"monotonic" if order == "relaxed" else order}'
