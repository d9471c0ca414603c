"""The tensor memory accelerator: bulk copies and reductions of plain bytes or of a tensor map's box."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.sim.formats import FLOAT32, TFLOAT32
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx import tensor_maps
from tilewright.sim.ptx.decoder import Address, Decoder, instruction
from tilewright.sim.ptx.instructions.async_copies import MOST_GROUPS
from tilewright.sim.ptx.instructions.atomics import OPERATIONS, Update
from tilewright.sim.ptx.instructions.loads import SCOPES, cache_hints
from tilewright.sim.ptx.instructions.mbarriers import barriers_at
from tilewright.sim.ptx.instructions.warps import aligned
from tilewright.sim.ptx.operands import Group, Operand
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.tensor_maps import TensorMap, swizzled
from tilewright.sim.ptx.types import B16, B32, B64, TYPES, Type
from tilewright.sim.registers import Poison

_CHUNK = 16
_TENSOR_ALIGNMENT = 128
_NAN = {2: b"\xf7\x7f", 4: b"\xf7\x7f" * 2, 8: b"\xf7\x7f" * 4}


class _Box(NamedTuple):
    """The global side of a copy: its elements, in the order that they have in shared memory before any swizzle."""

    addresses: Array
    inside: Array
    type: Type
    tensor: TensorMap | None = None


_Locator = Callable[[PtxBlock, Lanes], _Box]


def _access(block: PtxBlock, thread: Lanes, addresses: Array, size: int) -> Access:
    return Access(block.instruction, thread.threads[:1].repeat(len(addresses)), addresses, size)


def _scalar(block: PtxBlock, thread: Lanes, slot: int, role: str, dtype: type[np.integer] = np.int32) -> int:
    return int(block.registers.defined(slot, thread, role).view(dtype)[thread.threads[0]])


def _bytes_locator(d: Decoder, location: Operand, size: Operand, type: Type) -> _Locator:
    address, slot = d.address(location, "global"), d.source(size, B32)

    def locate(block: PtxBlock, thread: Lanes) -> _Box:
        start, size = address.of(block, thread), _scalar(block, thread, slot, "the size")
        _access(block, thread, start, _CHUNK).check_alignment(_CHUNK)
        if size % _CHUNK or not 0 <= size <= block.shared.size:
            raise Fault(f"a bulk copy's size must be a multiple of 16 that fits in shared memory, not {size}")
        return _Box(start + np.arange(0, size, type.size), np.ones(size // type.size, bool), type)

    return locate


def _tensor_map_at(block: PtxBlock, thread: Lanes, address: Address) -> TensorMap:
    words = _access(block, thread, address.of(block, thread) + np.arange(0, tensor_maps.SIZE, _CHUNK), _CHUNK)
    (space, _, words), *_ = block.resolve(address.space, words)
    if space in ("shared", "local"):
        raise Fault(f"a tensor map must be in .param, .const or .global memory, not .{space}")
    if space == "param":
        words.subset(np.array([0])).check_alignment(64)
    try:
        return TensorMap.unpack(block.memory(space).load(words)[0].tobytes())
    except ValueError as error:
        raise Fault(f"invalid tensor map: {error}") from None


def _tensor_locator(d: Decoder, operand: Operand, im2col_offsets: Operand | None, stores: bool) -> _Locator:
    is_im2col = im2col_offsets is not None
    rank = int(d.choice(*(f"{rank}d" for rank in (tensor_maps.IM2COL_BITS if is_im2col else tensor_maps.RANKS)))[0])
    offset_slots = [] if im2col_offsets is None else d.sources(im2col_offsets, B16, rank - 2)
    if not isinstance(operand, Group) or operand.opening != "[" or len(operand.items) != 2:
        raise Fault("an operand must be [tensor map, {coordinates}]")
    address, slots = d.address(Group("[", operand.items[:1]), None), d.sources(operand.items[1], B32, rank)

    def locate(block: PtxBlock, thread: Lanes) -> _Box:
        tensor = _tensor_map_at(block, thread, address)
        corner = [_scalar(block, thread, slot, "a coordinate") for slot in slots]
        offsets = [_scalar(block, thread, slot, "an im2col offset", np.uint16) for slot in offset_slots]
        if tensor.is_im2col != is_im2col:
            raise Fault("the copy and its tensor map must both be in the tiled mode, or both in im2col")
        if len(tensor.sizes) != rank:
            raise Fault(f"the copy has {rank} dimensions, but its tensor map has {len(tensor.sizes)}")
        if corner[0] * tensor.type.size % _CHUNK:
            raise Fault(f"misaligned access: a box's rows start at element {corner[0]}, which is not 16-byte aligned")
        if stores and min(corner) < 0:
            raise Fault(f"out-of-range access: a box that is stored cannot start at {tuple(corner)}")
        if tensor.swizzle > tensor.box[0] * tensor.type.size:
            raise Fault("a box whose rows are shorter than its swizzle is not simulated")
        return _Box(*tensor.locate(corner, offsets), tensor.type, tensor)

    return locate


def _shared_side(block: PtxBlock, thread: Lanes, address: Address, box: _Box) -> Access:
    first = block.in_shared(address.space, _access(block, thread, address.of(block, thread), _CHUNK))
    first.check_alignment(_TENSOR_ALIGNMENT if box.tensor else _CHUNK)
    chunks = first.addresses + np.arange(0, len(box.addresses) * box.type.size, _CHUNK)
    return _access(block, thread, swizzled(chunks, box.tensor.swizzle if box.tensor else 0), _CHUNK)


def _load(block: PtxBlock, thread: Lanes, box: _Box, destination: Access) -> Array:
    data = np.zeros((len(box.addresses), box.type.size), np.uint8)
    if box.tensor and box.tensor.fills_with_nan:
        data[:] = np.frombuffer(_NAN[box.type.size], np.uint8)
    if box.inside.any():
        data[box.inside], _ = block.load("global", _access(block, thread, box.addresses[box.inside], box.type.size))
    if box.type.format is TFLOAT32:
        data = (TFLOAT32.encode(FLOAT32.decode(data.view(np.uint32))) << 13).view(np.uint8)
    return block.proxy.begin_write(destination, data.reshape(-1, _CHUNK))


def _store(block: PtxBlock, thread: Lanes, box: _Box, source: Access, reduction: str | None) -> None:
    reads = [block.proxy.begin_read(thread.threads, block.shared.cells(source)[None], block.instruction)]
    data, poison = block.shared.contents(reads[0])
    block.bulk_stores.issue(thread, lambda _: block.proxy.end_reads(reads, ("store", thread.bits), thread.threads))
    if not box.inside.any():
        return
    access = _access(block, thread, box.addresses[box.inside], box.type.size)
    data = data.reshape(-1, box.type.size)[box.inside]
    poison = poison and Poison(poison.bits.reshape(-1, box.type.size)[box.inside], poison.origin)
    if reduction:
        Update(reduction, box.type, "global").apply(block, access._replace(atomic=True), [(data, poison)])
        block.count("global", access)
    else:
        block.store("global", access, data, poison)


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(d: Decoder) -> Step:
    d.needs(90)
    d.kernel.uses_async_proxy = True
    is_tensor, spaces = d.flag("tensor"), (d.space(), d.space())
    reduction = d.choice(*OPERATIONS[:-2]) if "reduce" in d.name else None
    stores = spaces == ("global", "shared")
    if not stores and (reduction or spaces != ("shared", "global")):
        raise d.unknown("only copies between global memory and the block's own shared memory are simulated")
    d.choice("bulk_group" if stores else "mbarrier::complete_tx::bytes")
    is_im2col = is_tensor and d.option("tile", *([] if stores else ["im2col"])) == "im2col"
    operands = d.operands(2 + (not is_tensor) + (not stores) + is_im2col + cache_hints(d))
    in_global, in_shared = operands[:2] if stores else operands[1::-1]
    if is_tensor:
        locate = _tensor_locator(d, in_global, operands[3] if is_im2col else None, stores)
    else:
        d.option(*(["noftz"] if reduction else []))
        type = (
            d.type("b32", "b64", "u32", "s32", "u64", "s64", "f16", "bf16", "f32", "f64")
            if reduction
            else TYPES["b128"]
        )
        locate = _bytes_locator(d, in_global, operands[2], type)
    address = d.address(in_shared, "shared")
    signal = None if stores else d.address(operands[2 + (not is_tensor)], "shared")

    def run(block: PtxBlock, lanes: Lanes) -> None:
        for number in lanes.threads.tolist():
            thread = block.geometry.lanes(1 << number)
            if not len((box := locate(block, thread)).addresses):
                continue
            access = _shared_side(block, thread, address, box)
            if signal is None:
                _store(block, thread, box, access, reduction)
            else:
                ((barrier, _),) = barriers_at(block, thread, signal)
                barrier.deliver(_load(block, thread, box, access))

    return run


@instruction("cp.async.bulk.commit_group")
def commit(d: Decoder) -> Step:
    d.operands(0)
    return lambda block, lanes: block.bulk_stores.commit(lanes)


@instruction("cp.async.bulk.wait_group")
def wait(d: Decoder) -> Step:
    d.flag("read")
    newest = d.integer(d.operands(1)[0], MOST_GROUPS)
    return lambda block, lanes: block.bulk_stores.wait(lanes, newest)


@instruction("prefetch.tensormap", "prefetch.param.tensormap", "prefetch.const.tensormap")
def prefetch_tensor_map(d: Decoder) -> Step:
    """Only a hint, but one that misses the map is a mistake."""
    d.needs(90)
    address = d.address(d.operands(1)[0], next((space for space in ("param", "const") if space in d.name), None))

    def run(block: PtxBlock, lanes: Lanes) -> None:
        _tensor_map_at(block, block.geometry.lanes(1 << int(lanes.threads[0])), address)

    return run


@instruction("tensormap.replace")
def replace_field(d: Decoder) -> Step:
    d.needs(90, specific=True)
    d.choice("tile")
    d.choice("b1024")
    offset, code, length = tensor_maps.FIELDS[d.choice(*tensor_maps.FIELDS)]
    size = struct.calcsize(code)
    location, *index, value = d.operands(3 if length > 1 else 2)
    offset += size * d.integer(index[0], range(length)) if index else 0
    address, slot = d.address(location, d.space()), d.source(value, d.type((B32 if size == 4 else B64).name))

    def run(block: PtxBlock, lanes: Lanes) -> None:
        values = lanes.pick(block.registers.defined(slot, lanes, "a tensor map's field"))
        access = Access(block.instruction, lanes.threads, address.of(block, lanes) + offset, size)
        block.store(address.space, access, values[:, None].view(np.uint8), None)

    return run


@instruction("tensormap.cp_fenceproxy")
def publish(d: Decoder) -> Step:
    d.needs(90)
    for choices in (("global",), ("shared::cta",), ("tensormap::generic",), ("release",), SCOPES):
        d.choice(*choices)
    into, out_of, size = d.operands(3)
    destination, source = d.address(into, "global"), d.address(out_of, "shared")
    offsets = np.arange(0, d.integer(size, (tensor_maps.SIZE,)), 4)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        read, write = (
            Access(block.instruction, lanes.threads, address.of(block, lanes) + np.tile(offsets, lanes.warp_count), 4)
            for address in (source, destination)
        )
        block.store("global", write, *block.load("shared", read))

    return aligned(d, run)
