"""Reads, writes and atomics of the local data share. A wave's LDS operations take effect in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.idioms import polling_reads, starts_swap_loop
from tilewright.sim.amdgcn.instructions.transfers import (
    Atomic,
    Shape,
    deliver,
    mapped,
    shapes,
)
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.lanes import Lanes, first_thread
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.registers import Poison

_WORDS = {f"b{8 * size}": Shape(size) for size in (4, 8, 12, 16)}
_READS = shapes(_WORDS | {"u8": Shape(1), "i8": Shape(1, True), "u16": Shape(2), "i16": Shape(2, True)})
_WRITES = shapes(_WORDS | {"b8": Shape(1), "b16": Shape(2)})
_PAIRS = [f"2{stride}_b{bits}" for stride in ("", "st64") for bits in (32, 64)]


def _accesses(
    d: Decoder, address: str, size: int, perform: Callable[[AmdBlock, Lanes, list[Access]], None], atomic: bool = False
) -> Step:
    """One access, or two for the instructions that have two offsets."""
    slot = d.registers(address, 1, "v")[0]
    if d.name.split("_")[1].endswith(("2", "2st64")):
        offsets = [d.option(f"offset{i}", range(256)) * size * (64 if "st64" in d.name else 1) for i in (0, 1)]
    else:
        offsets = [d.option("offset", range(1 << 16))]

    def run(block: AmdBlock, waves: Lanes) -> None:
        if (lanes := block.active(waves)).bits:
            base = lanes.pick(block.registers.defined(slot, lanes, "the address"))
            block.in_order(waves)
            accesses = [
                Access(block.instruction, lanes.threads, (base + at).astype(np.int64), size, atomic) for at in offsets
            ]
            perform(block, lanes, accesses)
        block.counters.lds.commit(waves)

    return run


def _read(block: AmdBlock, lanes: Lanes, access: Access) -> tuple[Array, Poison | None]:
    loaded = block.shared.load(access)
    block.count("lds", access, reads=True)
    if not access.atomic:
        block.counters.access_lds(access, lanes, writes=False)
    return loaded


@instruction(*(f"ds_read_{name}" for name in _READS), *(f"ds_read{name}" for name in _PAIRS))
def read(d: Decoder) -> Step:
    shape, (result, address) = _READS[d.name.split("_", 2)[2]], d.operands(2)
    slots = d.registers(result, shape.words * (2 if "read2" in d.name else 1), "va")
    polls = d.pc in polling_reads(d.kernel.module)

    def perform(block: AmdBlock, lanes: Lanes, accesses: list[Access]) -> None:
        if polls:
            block.ordering.signal(accesses[0].threads, accesses[0].addresses, acquires=True, releases=False)
            block.ordering.join_warps(block.geometry.lanes(lanes.whole_warps))  # Its idle lanes have waited too.
            block.poll()
        for i, access in enumerate(accesses):
            words, poison = mapped(shape.widen, *_read(block, lanes, access))
            deliver(block, block.counters.lds, slots[i * shape.words :][: shape.words], lanes, words, poison)

    is_guess = d.name in ("ds_read_b32", "ds_read_b64") and starts_swap_loop(d.kernel.module, d.pc, "ds_cmpst")
    return _accesses(d, address, shape.size, perform, atomic=is_guess or polls)


@instruction("ds_read_b64_tr_b16", "ds_read_b64_tr_b8", "ds_read_b64_tr_b4")
def read_transposed(d: Decoder) -> Step:
    """Each 16 lanes read a matrix with 16 columns, row after row, and each of them receives a column."""
    d.needs_gfx950()
    (result, address), width = d.operands(2), int(d.name.rsplit("b")[-1])
    slots = d.registers(result, 2, "va")

    def transpose(data: Array) -> Any:
        elements = np.stack([data & 15, data >> 4], axis=-1) if width == 4 else data.view(f"u{width // 8}")
        columns = np.ascontiguousarray(elements.reshape(-1, 64 // width, 16).swapaxes(1, 2)).reshape(len(data), -1)
        return (columns[:, ::2] | columns[:, 1::2] << 4 if width == 4 else columns).view(np.uint32)

    def perform(block: AmdBlock, lanes: Lanes, accesses: list[Access]) -> None:
        if idle := lanes.whole_warps ^ lanes.bits:
            raise Fault("a transposed read needs every lane of its wave", first_thread(idle))
        accesses[0].check_alignment(8)
        deliver(block, block.counters.lds, slots, lanes, *mapped(transpose, *_read(block, lanes, accesses[0])))

    return _accesses(d, address, 8, perform)


@instruction(*(f"ds_write_{name}" for name in _WRITES), *(f"ds_write{name}" for name in _PAIRS))
def write(d: Decoder) -> Step:
    shape, (address, *texts) = _WRITES[d.name.split("_", 2)[2]], d.operands(3 if "write2" in d.name else 2)
    sources = [d.registers(text, shape.words, "va") for text in texts]
    may_be_polled = bool(polling_reads(d.kernel.module))

    def perform(block: AmdBlock, lanes: Lanes, accesses: list[Access]) -> None:
        for slots, access in zip(sources, accesses, strict=True):
            block.shared.store(access, *mapped(shape.narrow, *block.registers.gather(slots, lanes)))
            block.count("lds", access, reads=False)
            block.counters.access_lds(access, lanes, writes=True)
            if may_be_polled:
                block.ordering.signal(access.threads, access.addresses, acquires=False, releases=True)

    return _accesses(d, address, shape.size, perform)


_KINDS = dict.fromkeys(("sub", "rsub", "inc", "dec"), "u") | {"add": "uf", "min": "uif", "max": "uif"}
_KINDS |= dict.fromkeys(("and", "or", "xor", "mskor", "wrxchg", "cmpst"), "b")
_ATOMICS = [(name, f"{kind}{bits}") for name, kinds in _KINDS.items() for kind in kinds for bits in (32, 64)]
_ATOMICS += [("pk_add", "f16"), ("pk_add", "bf16")]


@instruction(*(f"ds_{name}{returns}_{type}" for name, type in _ATOMICS for returns in ("", "_rtn")))
def atomic(d: Decoder) -> Step:
    *_, name, type = d.name.replace("_rtn", "").split("_")
    update = Atomic({"wrxchg": "exch", "cmpst": "cas"}.get(name, name), type, returns="_rtn" in d.name)
    texts, words = d.operands(update.returns + (3 if name in ("cmpst", "mskor") else 2)), update.size // 4
    results = d.registers(texts.pop(0), words, "va") if update.returns else ()
    sources = [d.registers(text, words, "va") for text in texts[1:]]

    def perform(block: AmdBlock, lanes: Lanes, accesses: list[Access]) -> None:
        found = update.apply(block, "lds", accesses[0], [block.registers.gather(each, lanes) for each in sources])
        block.counters.access_lds(accesses[0], lanes, writes=True)
        if results:
            deliver(block, block.counters.lds, results, lanes, *found)

    return _accesses(d, texts[0], update.size, perform, atomic=True)
