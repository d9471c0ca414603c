"""Loads and stores of some lanes of a vector. A lane that is off is never touched, and may be on an unmapped page."""

from __future__ import annotations

from tilewright.ir.dtypes import BOOL, FLOAT32, DType
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm.builder import POINTER, Code, Val


def load(isa: InstructionSet, address: Val, dtype: DType, lanes: int, mask: Val | None) -> Val:
    """From consecutive elements, or through a vector of addresses. A lane that is off reads as zero."""
    code = address.code
    if mask is None and address.lanes == 1:
        return code.load(address, dtype, lanes)
    mask = code.const(1, BOOL, lanes) if mask is None else mask
    if address.lanes > 1 or (mask.lanes > 1 and isa.has_masks):
        return _masked_load(address, dtype, mask.splat(lanes))
    result = code.variable(code.const(0, dtype, lanes))
    with code.either(mask.all(), likely=True) as (whole, partial):
        with whole:
            result.set(code.load(address, dtype, lanes))
        with partial:
            if mask.lanes > 1:
                result.set(code.call(_partial_access(code, dtype, lanes, "load"), [address, mask], dtype, lanes))
    return result.get()


def store(isa: InstructionSet, address: Val, value: Val, mask: Val | None) -> None:
    code = address.code
    if mask is None and address.lanes == 1:
        return code.store(value, address)
    mask = code.const(1, BOOL, value.lanes) if mask is None else mask
    if address.lanes > 1 or (mask.lanes > 1 and isa.has_masks):
        return _masked_store(address, value, mask.splat(value.lanes))
    with code.either(mask.all(), likely=True) as (whole, partial):
        with whole:
            code.store(value, address)
        with partial:
            if mask.lanes > 1:
                code.call(_partial_access(code, value.dtype, value.lanes, "store"), [address, mask, value])
    return None


def _masked_load(address: Val, dtype: DType, mask: Val) -> Val:
    zeros, name = address.code.const(0, dtype, mask.lanes), "masked.gather" if address.lanes > 1 else "masked.load"
    return address.code.intrinsic(name, [address, mask, zeros], dtype, mask.lanes, overloads=[zeros, address])


def _masked_store(address: Val, value: Val, mask: Val) -> None:
    name = "masked.scatter" if address.lanes > 1 else "masked.store"
    if not value.dtype.is_float and value.lanes * value.dtype.bits % 128 == 0:
        # LLVM merges a truncation into the store, and then, if one lane is on, stores that lane at its old width.
        value = address.code.elementwise("arithmetic.fence", value.regrouped(FLOAT32)).regrouped(value.dtype)
    address.code.intrinsic(name, [value, address, mask], None, overloads=[value, address])


def _partial_access(caller: Code, dtype: DType, lanes: int, kind: str) -> str:
    """A function for the rare vector that straddles an edge, where LLVM may need a branch for every lane."""
    name, vector = f"partial_{kind}_{lanes}x{dtype}", (dtype, lanes)
    if name not in caller.module.globals:
        is_load = kind == "load"
        code = Code(
            caller.module, name, [POINTER, (BOOL, lanes), *[vector] * (not is_load)], vector if is_load else None
        )
        code.function.attributes.add("noinline")
        address, mask, *value = code.args
        with code.when(mask.any()):
            if is_load:
                code.ret(_masked_load(address, dtype, mask))
            else:
                _masked_store(address, value[0], mask)
        code.finish(code.const(0, dtype, lanes))
    return name
