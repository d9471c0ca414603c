"""Where each element of a shared tile lies.

A matrix is cut into panels of 128, 64 or 32 bytes across. The standard swizzle permutes each row's 16-byte chunks
within a panel by an exclusive-or with the row's number, so that eight rows of one column fall in different banks. This
is also the form that TMA writes and that wgmma reads. The skewed swizzle also mixes in the number of each group of
eight rows, for threads that are 2, 4 or 8 rows apart. Tiles whose lives do not overlap share their memory.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tilewright.analysis.facts import Facts
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import Role
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Expr, static_shape
from tilewright.ir.layouts import XorSwizzle
from tilewright.ir.operators import Op
from tilewright.ir.traversal import allocated, annotated, blocks, walk
from tilewright.targets.gpu.context import Context

SWIZZLE_ROWS = 8
_LINE = 128


class SharedMemoryError(CompileError):
    pass


def tile_shape(tile: Buffer) -> tuple[int, ...]:
    shape = static_shape(tile.shape)
    assert shape is not None
    return shape


def tile_bytes(tile: Buffer) -> int:
    return (tile.static_size or 0) * tile.dtype.bytes


def panel_bytes(tile: Buffer) -> int:
    """Zero for a tile that is plainly row-major. Rows of an odd number of chunks need no swizzle."""
    shape = tile_shape(tile)
    if len(shape) < 2 or tile.strides or shape[-2] % SWIZZLE_ROWS or shape[-1] * tile.dtype.bytes % 32:
        return 0
    return math.gcd(shape[-1] * tile.dtype.bytes, _LINE)


def byte_offset(tile: Buffer, indices: Sequence[Expr], facts: Facts) -> Affine:
    """The offset of an element that is in range. Whatever the swizzle leaves alone stays affine, so constants can be
    split off.
    """
    if isinstance(tile.swizzle, XorSwizzle):
        return swizzled(tile.swizzle, unswizzled_offset(tile, indices, facts), facts)
    return _panel_offset(tile, indices, facts, tile.swizzle)


def unswizzled_offset(tile: Buffer, indices: Sequence[Expr], facts: Facts) -> Affine:
    return _panel_offset(tile, indices, facts, None)


def _panel_offset(tile: Buffer, indices: Sequence[Expr], facts: Facts, swizzle: str | None) -> Affine:
    shape, size, panel = tile_shape(tile), tile.dtype.bytes, panel_bytes(tile)
    forms = [Affine.of(index) for index in indices]
    offset = Affine({})
    for axis, form in enumerate(forms[: -2 if panel else None]):
        offset += form * (math.prod(shape[axis + 1 :]) * size)
    if not panel:
        return offset
    number, column = _divided(forms[-1], panel // size, facts)
    column *= size
    group, row = _divided(forms[-2], SWIZZLE_ROWS, facts)
    for part in {None: [], "standard": [row], "skewed": [row, _divided(group, SWIZZLE_ROWS, facts)[1]]}[swizzle]:
        phase, _ = _divided(part, _LINE // panel, facts)
        column = Affine.of(build.apply(Op.XOR, column.expr, (phase * 16).expr))
    return offset + (number * shape[-2] + forms[-2]) * panel + column


def _divided(form: Affine, divisor: int, facts: Facts) -> tuple[Affine, Affine]:
    quotient, rest = form.split(divisor)
    lowest, highest = facts.form_interval(rest)
    if lowest >= 0 and highest < divisor:
        return quotient, rest
    return quotient + Affine.of(build.floordiv(rest.expr, divisor)), Affine.of(build.floormod(rest.expr, divisor))


def swizzled(swizzle: XorSwizzle, offset: Affine, facts: Facts) -> Affine:
    """As much as possible of the constant stays outside, where it is free."""
    period = swizzle.line << len(swizzle.masks)
    far, near = offset.split(period)
    constant, bits = near.constant, _possible_bits(near - near.constant, facts)
    if bits & constant:
        constant, bits = 0, _possible_bits(near, facts)
    plain, mixed = (near - constant).expr, functools.reduce(operator.or_, swizzle.masks, bits)
    result = plain
    for bit, mask in enumerate(swizzle.masks):
        if mask and bits & swizzle.line << bit:
            is_set = build.floormod(build.floordiv(plain, swizzle.line << bit), 2)
            result = build.apply(Op.XOR, result, build.mul(is_set, mask))
    if flips := swizzle.of(constant) & mixed:
        result = build.apply(Op.XOR, result, build.index(flips))
    return far * period + Affine.of(result) + (swizzle.of(constant) & ~mixed)


def _possible_bits(form: Affine, facts: Facts) -> int:
    bits = form.constant
    for atom, factor in form.terms.items():
        lowest, highest = facts.interval(atom)
        if lowest < 0 or factor < 0:
            return -1
        own = (1 << (highest * factor).bit_length()) - (factor & -factor) if highest else 0
        both = bits | own
        bits = (1 << (bits + own).bit_length()) - (both & -both) if bits & own else both
    return bits


def skew_tiles(body: s.Block, context: Context) -> s.Block:
    """Skew the tiles that only loops touch, and of which a thread takes several rows at a time, as in a transpose."""
    in_loops: set[s.Stmt] = set()
    skewed: set[Buffer] = set()
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, s.DistributedLoop)):
        in_loops.update(walk(loop.body))
        runs = {
            var
            for axis, var in enumerate(loop.vars)
            if loop.layout.run(axis) > 1 and loop.layout.threads[0].axis == axis
        }
        elements = (region for stmt in walk(loop.body) for region in regions_touched(stmt) if len(region.origin) > 1)
        skewed |= {r.buffer for r in elements if r.buffer.space == "shared" and r.origin[-2].variables & runs}
    others = (stmt for stmt in walk(body) if stmt not in in_loops and not isinstance(stmt, s.Wait))
    skewed -= {region.buffer for stmt in others for region in regions_touched(stmt)}
    return annotated(body, "swizzle", dict.fromkeys(filter(panel_bytes, skewed), "skewed"))


def place_tiles(body: s.Block, context: Context) -> s.Block:
    """The mbarriers follow the tiles. Where room is short, the small tiles get it, and the others no offset."""
    lives, homes = _lives(body), _homes(body) | {tile: tile for tile in allocated(body) if tile.is_pinned}

    def first_fit(tiles: Iterable[Buffer]) -> dict[Buffer, int]:
        offsets: dict[Buffer, int] = {}
        for tile in sorted(tiles, key=tile_bytes, reverse=True):
            first, last = lives[tile]
            rivals = (
                x for x in offsets if homes[x] is not homes[tile] or (lives[x][0] <= last and first <= lives[x][1])
            )
            alignment, offset = SWIZZLE_ROWS * panel_bytes(tile) or (_LINE if tile_bytes(tile) >= _LINE else 16), 0
            for rival in sorted(rivals, key=offsets.__getitem__):
                if offset + tile_bytes(tile) > offsets[rival]:
                    offset = max(offset, _rounded_up(offsets[rival] + tile_bytes(rival), alignment))
            offsets[tile] = offset
        return offsets

    offsets, room = first_fit(lives), context.fit.room_for_tiles
    if room is not None and _end(offsets) > room:
        offsets = {}
        for tile in sorted(lives, key=tile_bytes):
            offsets = more if _end(more := first_fit([*offsets, tile])) <= room else offsets
    for mbarriers in allocated(body):
        if mbarriers.space == "mbarrier":
            offsets[mbarriers] = _rounded_up(_end(offsets), 8)
    return annotated(body, "offset", offsets)


def placed_bytes(body: s.Block, context: Context) -> int:
    """What a body would need if its tiles were placed now."""
    return shared_bytes(place_tiles(body, context))


def shared_bytes(body: s.Block, alignment: int = 1) -> int:
    """Where the last tile ends."""
    return _rounded_up(_end({tile: tile.offset for tile in allocated(body) if tile.offset is not None}), alignment)


def _end(offsets: Mapping[Buffer, int]) -> int:
    """In whole words, since a narrow atomic works on the word around its element."""
    return max((offset + _rounded_up(tile_bytes(tile), 4) for tile, offset in offsets.items()), default=0)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def check_shared_memory(body: s.Block, context: Context) -> s.Block:
    name, limit = context.architecture.name, context.architecture.max_shared_bytes
    if (needed := shared_bytes(body)) > limit:
        largest = sorted((tile for tile in allocated(body) if tile.offset is not None), key=tile_bytes, reverse=True)
        tiles = ", ".join(f"{tile.name} {tile_bytes(tile):,}" for tile in largest[:4])
        raise SharedMemoryError(
            f"a block needs {needed:,} bytes of shared memory, and on {name} it can have {limit:,}",
            f"Make these smaller, in bytes: {tiles}.",
            context.launch.location,
        )
    return body


def start_of(tile: Buffer) -> int:
    assert tile.memory.offset is not None, f"{tile.name} has not been placed"
    return tile.memory.offset


def overlap(a: Buffer, b: Buffer) -> bool:
    if a.memory.offset is None or b.memory.offset is None:
        return a.memory is b.memory
    return start_of(a) < start_of(b) + tile_bytes(b.memory) and start_of(b) < start_of(a) + tile_bytes(a.memory)


def _homes(body: s.Block) -> dict[Buffer, object]:
    """Only tiles with one home can share memory: the one entry into a role that uses them. Others are their own.

    What a producer fills is at home with its consumers. It comes before them, so such a tile lives from their start.
    """
    users: defaultdict[Buffer, dict[Role | None, None]] = defaultdict(dict)

    def visit(block: s.Block, entry: Role | None) -> None:
        for stmt in block:
            for tile in (region.buffer.memory for region in regions_touched(stmt) if region.buffer.space == "shared"):
                users[tile][entry] = None
            for inner in blocks(stmt):
                visit(inner, stmt if isinstance(stmt, Role) and not (entry and entry.is_producer) else entry)

    def home(tile: Buffer) -> object:
        first, *others = users[tile]
        return first if not others else others[0] if first and first.is_producer else tile

    visit(body, None)
    return {tile: home(tile) for tile in users}


def _lives(body: s.Block) -> dict[Buffer, tuple[int, int]]:
    """Each tile's life: from the first statement that touches it to the last, and all of any loop that it outlives."""
    lives: dict[Buffer, tuple[int, int]] = {}
    born: dict[Buffer, int] = {}
    clock = 0

    def visit(block: s.Block) -> set[Buffer]:
        nonlocal clock
        everything: set[Buffer] = set()
        for stmt in block:
            start = clock = clock + 1
            if isinstance(stmt, s.Alloc):
                born[stmt.buffer] = start
            own = [region.buffer.memory for region in regions_touched(stmt) if region.buffer.space == "shared"]
            for tile in own:
                lives[tile] = lives.get(tile, (start, start))[0], start
            inner = set[Buffer]().union(*map(visit, blocks(stmt)))
            if isinstance(stmt, s.For | s.While | s.Parallel):
                for tile in (tile for tile in inner if born.get(tile, 0) < start):
                    lives[tile] = min(lives[tile][0], start), clock
            everything |= inner.union(own)
        return everything

    visit(body)
    return lives
