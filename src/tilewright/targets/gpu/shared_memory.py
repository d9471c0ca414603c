"""Where each element of a shared tile lies.

A matrix is cut into panels of 128, 64 or 32 bytes across. Within a panel, each row's 16-byte chunks are permuted by an
exclusive-or with the row's number, so that eight rows of one column fall in different banks. This is also the form that
copy engines write and that matrix instructions read. Tiles whose lives do not overlap share their memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Expr, static_shape
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, map_blocks, walk
from tilewright.targets.gpu.expand import leaves_copies_in_flight
from tilewright.targets.gpu.nodes import Landing, Spread
from tilewright.targets.gpu.plan import Plan

SWIZZLE_ROWS = 8
_LINE = 128

Swizzle = Literal["standard", "skewed"]
"""A skewed one also mixes in the number of each group of eight rows, for threads that are 2, 4 or 8 rows apart."""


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


def byte_offset(tile: Buffer, indices: Sequence[Expr], facts: Facts, swizzle: Swizzle | None = "standard") -> Affine:
    """Of an element that is in range. Whatever the swizzle leaves alone stays affine, so constants can be split off."""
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


def mark_landings(body: s.Block, plan: Plan) -> s.Block:
    """Tells each wait what it lets land, which keeps those tiles alive until then, and shows it to the barriers."""

    def visit(block: s.Block, in_flight: list[s.Stmt]) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, s.Wait):
                copies = list(walk(in_flight))
                sources = (r.buffer for copy in copies for r in regions_touched(copy) if r.buffer.space == "global")
                targets = (r.buffer for copy in copies for r in copy.writes if r.buffer.space == "shared")
                boxes = (tuple(map(s.Region.whole, dict.fromkeys(side))) for side in (sources, targets))
                yield Landing(stmt.pending, *boxes, location=stmt.location)
                in_flight = in_flight if stmt.pending else []
                continue
            groups: list[s.Stmt] = [inner for inner in walk([stmt]) if type(inner) is s.Async]
            is_pipeline = isinstance(stmt, s.For) and (stmt.num_stages or 0) > 1
            inherited = in_flight + groups if is_pipeline else []
            yield map_blocks(stmt, lambda inner, inherited=inherited: visit(inner, inherited)) if groups else stmt  # type: ignore[misc]
            in_flight += groups if leaves_copies_in_flight(stmt) else []

    return s.Block(visit(body, []))


def skew_tiles(body: s.Block, plan: Plan) -> s.Block:
    """Those of which a thread takes several rows at a time, as in a transposition, and that only loops touch."""
    in_loops: set[s.Stmt] = set()
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, Spread)):
        in_loops.update(walk(loop.body))
        runs = {
            var
            for axis, var in enumerate(loop.vars)
            if loop.layout.run(axis) > 1 and loop.layout.threads[0].axis == axis
        }
        elements = (region for stmt in walk(loop.body) for region in regions_touched(stmt) if len(region.origin) > 1)
        plan.skewed |= {r.buffer for r in elements if r.buffer.space == "shared" and r.origin[-2].variables & runs}
    others = (stmt for stmt in walk(body) if stmt not in in_loops and not isinstance(stmt, Landing))
    plan.skewed -= {region.buffer for stmt in others for region in regions_touched(stmt)}
    return body


def place_tiles(body: s.Block, plan: Plan) -> s.Block:
    """First fit, largest first."""
    lives = _lives(body)
    for tile in sorted(lives, key=tile_bytes, reverse=True):
        first, last = lives[tile]
        rivals = [other for other in plan.offsets if lives[other][0] <= last and first <= lives[other][1]]
        alignment, offset = SWIZZLE_ROWS * panel_bytes(tile) or (_LINE if tile_bytes(tile) >= _LINE else 16), 0
        for rival in sorted(rivals, key=plan.offsets.__getitem__):
            if offset + tile_bytes(tile) > plan.offsets[rival]:
                offset = max(offset, -(-(plan.offsets[rival] + tile_bytes(rival)) // alignment) * alignment)
        plan.offsets[tile] = offset
        whole_words = -(-tile_bytes(tile) // 4) * 4  # A narrow atomic works on the word around its element.
        plan.shared_bytes = max(plan.shared_bytes, offset + whole_words)
    return body


def overlap(a: Buffer, b: Buffer, plan: Plan) -> bool:
    (first, start), (second, other) = ((tile.memory, plan.offsets[tile.memory]) for tile in (a, b))
    return start < other + tile_bytes(second) and other < start + tile_bytes(first)


def _lives(body: s.Block) -> dict[Buffer, tuple[int, int]]:
    """From the first statement that touches a tile to the last, and all of any loop that it outlives."""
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
