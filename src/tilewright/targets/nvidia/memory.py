"""Loads, stores, asynchronous copies and atomics."""

from __future__ import annotations

from typing import Literal

from tilewright.ir.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, UINT8, UINT16, UINT64, DType
from tilewright.ir.expressions import CachePolicy
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder
from tilewright.targets.gpu.instructions import Address
from tilewright.targets.llvm.values import Val
from tilewright.targets.nvidia.assembly import Assembly, vector


def operand(asm: Assembly, address: Address) -> str:
    return f"[{asm.input(address.base)}{f'+{address.offset}' if address.offset else ''}]"


def _in_register(word: Val) -> Val:
    """PTX has no 8-bit registers."""
    return word.to(UINT16) if word.dtype.bits == 8 else word


def _shape(words: list[Val]) -> str:
    return f".v{len(words)}" * (len(words) > 1) + f".b{words[0].dtype.bits}"


def load(address: Address, fill: list[Val], condition: Val | None) -> list[Val]:
    asm, policy = Assembly(address.base.code), address.cache
    name = f"ld.{address.space}" + (f".{policy.operator}" if policy else "")
    if address.is_constant and (policy is None or policy.is_automatic):
        name += ".nc"  # The assembler may then move the load past stores.
    registers = [_in_register(word) for word in fill]
    results = vector([asm.output(word.dtype) if condition is None else asm.update(word) for word in registers])
    words = asm.emit(f"{asm.guard(condition)}{name}{_shape(fill)} {results}, {operand(asm, address)};")
    return [word.to(fill[0].dtype) for word in words]


def store(address: Address, words: list[Val], condition: Val | None) -> None:
    asm, policy = Assembly(address.base.code), address.cache
    operator = f".{policy.operator}" if policy and policy.operator != "ca" else ""  # Write-back is the default.
    values = vector([asm.input(_in_register(word)) for word in words])
    asm.emit(f"{asm.guard(condition)}st.{address.space}{operator}{_shape(words)} {operand(asm, address)}, {values};")


def copy_async(source: Address, target: Address, size: int, reads: Val | None, runs: Val | None) -> None:
    """Only a 16-byte copy can bypass the first cache, and none can stream but by a hint to the second."""
    code, asm = source.base.code, Assembly(source.base.code)
    name = f"cp.async.{'ca' if size < 16 or (source.cache and source.cache.operator == 'ca') else 'cg'}.shared.global"
    operands = [operand(asm, target), operand(asm, source), str(size)]
    if reads is not None:
        operands.append(asm.input(~reads))
    if source.cache == CachePolicy("cs"):
        making = Assembly(code)
        (policy,) = making.emit(f"createpolicy.fractional.L2::evict_first.b64 {making.output(UINT64)};", is_pure=True)
        name, operands = f"{name}.L2::cache_hint", [*operands, asm.input(policy)]
    asm.emit(f"{asm.guard(runs)}{name} {', '.join(operands)};")


def widest_addition(dtype: DType, generation: int) -> int:
    if generation >= 90 and dtype in (FLOAT32, FLOAT16, BFLOAT16):
        return 16
    return 4 if dtype in (FLOAT32, FLOAT16) else 0


def add(address: Address, words: list[Val], dtype: DType, condition: Val | None) -> None:
    asm, kind = Assembly(address.base.code), {FLOAT32: "f32", FLOAT16: "f16", BFLOAT16: "bf16"}[dtype]
    name = "red.relaxed.gpu.global.add" + (".noftz" if dtype.bits == 16 else "") + f".v{len(words)}" * (len(words) > 1)
    values = vector([asm.input(word) for word in words])
    kind += "x2" if words[0].dtype.bits > dtype.bits else ""
    asm.emit(f"{asm.guard(condition)}{name}.{kind} {operand(asm, address)}, {values};")


def _ordering(address: Address, order: MemoryOrder, strongest: str) -> str:
    """The qualifiers for an order. Sequential consistency also takes a fence, which this emits."""
    scope = "gpu" if address.space == "global" else "cta"
    if order == "seq_cst":
        Assembly(address.base.code).emit(f"fence.sc.{scope};")
    is_offered = order == "relaxed" or (strongest == "acq_rel" and order != "seq_cst")
    return f"{order if is_offered else strongest}.{scope}.{address.space}"


def atomic(
    op: Op | Literal["load", "store"], address: Address, value: Val, dtype: DType, order: MemoryOrder, generation: int
) -> Val | None:
    asm, word = Assembly(value.code), _in_register(value.bits_as(BY_NAME[f"uint{dtype.bits}"]))
    if op == "store":
        asm.emit(f"st.{_ordering(address, order, 'release')}.b{dtype.bits} {operand(asm, address)}, {asm.input(word)};")
        return value
    if op == "load":
        name = f"ld.{_ordering(address, order, 'acquire')}.b{dtype.bits}"
        text = f"{name} {asm.output(word.dtype)}, {operand(asm, address)};"
    elif update := _update(op, dtype, generation):
        word = value if value.dtype.is_float else word
        name = f"atom.{_ordering(address, order, 'acq_rel')}.{update}"
        text = f"{name} {asm.output(word.dtype)}, {operand(asm, address)}, {asm.input(word)};"
    else:
        return None
    (old,) = asm.emit(text)
    return (old.to(UINT8) if dtype.bits == 8 else old).bits_as(value.dtype)


def _update(op: Op, dtype: DType, generation: int) -> str | None:
    if dtype.is_float:
        narrow = {FLOAT16: "noftz.f16", BFLOAT16: "noftz.bf16" if generation >= 90 else None}
        kind = f"f{dtype.bits}" if dtype.bits >= 32 else narrow.get(dtype)
        return f"add.{kind}" if kind and op is Op.ADD else None
    if dtype.bits < 32:
        return None
    letter = {Op.ADD: "u", Op.MIN: "s" if dtype.kind == "int" else "u", Op.MAX: "s" if dtype.kind == "int" else "u"}
    return f"{op}.{letter.get(op, 'b')}{dtype.bits}"


def compare_and_swap(address: Address, expected: Val, desired: Val, order: MemoryOrder) -> Val:
    asm, name = Assembly(expected.code), f"atom.{_ordering(address, order, 'acq_rel')}.cas.b{expected.dtype.bits}"
    old = asm.output(expected.dtype)
    return asm.emit(f"{name} {old}, {operand(asm, address)}, {asm.input(expected)}, {asm.input(desired)};")[0]
