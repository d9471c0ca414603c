"""Vector loads and stores that LLVM's plain ones cannot express."""

from __future__ import annotations

from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX, DType
from tilewright.ir.expressions import Expr
from tilewright.ir.statements import Region
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import POINTER, Val

# Loads and stores of some lanes of a vector. A lane that is off is never touched, and may be on an unmapped page.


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
            caller.module, name, [POINTER, (BOOL, lanes), *([] if is_load else [vector])], vector if is_load else None
        )
        code.add_attributes("noinline")
        address, mask, *value = code.args
        with code.when(mask.any()):
            if is_load:
                code.ret(_masked_load(address, dtype, mask))
            else:
                _masked_store(address, value[0], mask)
        code.finish(code.const(0, dtype, lanes))
    return name


# Non-temporal stores, which write whole cache lines without reading them first. They are the CPU's "cs" policy.


ALIGNMENT = 16
SHORTEST_RUN = 1024
"""In bytes. A run that starts inside a line writes two lines in part, which is slow."""


def wants_streaming(element: Region, isa: InstructionSet) -> Expr:
    """The condition on which a store streams. An automatic choice holds only for a tensor that outgrows the cache."""
    if element.cache is None or element.cache.operator != "cs":
        return build.FALSE
    if not element.cache.is_automatic:
        return build.TRUE
    size = build.product([element.buffer.dtype.bytes, *element.buffer.shape])
    return simplify(build.less(isa.last_cache_bytes, size), Facts())


def stream(wanted: Val, address: Val, value: Val) -> None:
    code = address.code
    # Laid out for the plain store: a stream waits for memory whichever way its branch goes.
    with code.either(wanted & (address.to(INDEX) & ALIGNMENT - 1).eq(0), likely=False) as (streamed, plain):
        with streamed:
            code.write(f"store {value.typed}, {address.typed}, align {ALIGNMENT}, !nontemporal !{{i32 1}}")
        with plain:
            code.store(value, address)
