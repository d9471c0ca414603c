"""Non-temporal stores, which write whole cache lines without reading them first. They are the CPU's "cs" policy."""

from __future__ import annotations

from llvmlite import ir

from tilewright.ir import build
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Expr
from tilewright.ir.facts import Facts
from tilewright.ir.simplify import simplify
from tilewright.ir.statements import Region
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm.builder import Val

ALIGNMENT = 16
SHORTEST_RUN = 1024
"""In bytes. A run that starts inside a line writes two lines in part, which is slow."""


def is_wanted(element: Region, isa: InstructionSet) -> Expr:
    """The condition on which a store streams. An automatic choice holds only for a tensor that outgrows the cache."""
    if element.cache is None or element.cache.operator != "cs":
        return build.FALSE
    if not element.cache.is_automatic:
        return build.TRUE
    size = build.product([element.buffer.dtype.bytes, *element.buffer.shape])
    return simplify(build.less(isa.last_cache_bytes, size), Facts())


def store(wanted: Val, address: Val, value: Val) -> None:
    code = address.code
    # Laid out for the plain store: a stream waits for memory whichever way its branch goes.
    with code.either(wanted & (address.to(INDEX) & ALIGNMENT - 1).eq(0), likely=False) as (streamed, plain):
        with streamed:
            instruction = code.builder.store(value.ref, address.ref, align=ALIGNMENT)
            instruction.set_metadata("nontemporal", code.module.add_metadata([ir.IntType(32)(1)]))
        with plain:
            code.store(value, address)
