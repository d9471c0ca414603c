"""Gives each tile the swizzle under which its own accesses meet in the fewest banks.

A line is one word from every bank. Each bit of a line's number may flip some bits of the place within it, above
those of the widest access. That is linear over exclusive-or, so whether two lanes collide depends only on the bits in
which their addresses differ, and a search has few cases to count.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.analysis.facts import walk_with_facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import Role
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Var
from tilewright.ir.layouts import XorSwizzle
from tilewright.ir.operators import Array, evaluate
from tilewright.ir.traversal import annotated, walk
from tilewright.targets.amd.direct_loads import directly_filled
from tilewright.targets.amd.transposed_reads import TransposedRead
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Move
from tilewright.targets.gpu.shared_memory import panel_bytes, tile_shape, unswizzled_offset

_LOOP_WEIGHT = 8


@dataclass(frozen=True)
class Banks:
    line: int
    wide_read_phases: tuple[int, ...]
    """For each four lanes of half a wave, the cycle in which their 16-byte reads are served."""

    def phase(self, lane: int, size: int, is_read: bool) -> tuple[int, int]:
        if is_read and size == VECTOR_BYTES:
            return lane // 32, self.wide_read_phases[lane % 32 // 4]
        return lane // (self.line // size), 0


def choose_swizzles(body: s.Block, context: Context, banks: Banks) -> s.Block:
    patterns: dict[Buffer, Counter[tuple[Expr, int, bool]]] = defaultdict(Counter)
    threads: dict[Expr, Expr] = {x.thread: context.thread for x in walk(body) if isinstance(x, Role) and x.thread}
    for stmt, facts in walk_with_facts(body, context.facts):
        for point, size, is_read in _accesses(stmt):
            if panel_bytes(point.buffer):
                offset = unswizzled_offset(point.buffer, point.origin, facts)
                offset = Affine.of(build.substitute(offset.expr, threads)) if threads else offset
                own = Affine({atom: n for atom, n in offset.terms.items() if context.thread in atom.variables})
                patterns[point.buffer][own.expr, max(size, 4), is_read] += _LOOP_WEIGHT ** len(facts.extents)
    filled = directly_filled(body)
    swizzles = dict.fromkeys(filled, XorSwizzle(VECTOR_BYTES, ()))
    for tile, found in patterns.items():
        gaps: Counter[tuple[int, int]] = Counter()
        for (offset_of, size, is_read), weight in found.items():
            offsets = np.broadcast_to(by_lane(offset_of, context.thread), context.architecture.lanes).tolist()
            served = sorted({(banks.phase(lane, size, is_read), at - at % size) for lane, at in enumerate(offsets)})
            for _, phase in itertools.groupby(served, operator.itemgetter(0)):
                for (_, a), (_, b) in itertools.combinations(phase, 2):
                    gaps[a ^ b, size] += weight
        rows, columns = tile_shape(tile)[-2:]
        lines = rows * columns * tile.dtype.bytes // banks.line
        chunk = VECTOR_BYTES if tile in filled else max(size for _, size, _ in found)
        swizzles[tile] = _search(gaps, banks.line, chunk, (lines & -lines).bit_length() - 1)
    return annotated(body, "swizzle", swizzles)


def _accesses(stmt: s.Stmt) -> Iterator[tuple[s.Region, int, bool]]:
    if isinstance(stmt, TransposedRead):
        yield stmt.row, 8, True
    elif isinstance(stmt, Move):
        for point, is_read in ((stmt.source, True), (stmt.target, False)):
            if point.buffer.space == "shared":
                yield point, stmt.count * point.buffer.dtype.bytes, is_read


def by_lane(index: Expr, thread: Var) -> Array:
    """In the first wave, with all else at zero."""
    if isinstance(index, Apply):
        return evaluate(index.op, index.args[0].dtype, *(by_lane(arg, thread) for arg in index.args))
    if index is thread:
        return np.arange(64)
    return np.asarray(index.value if isinstance(index, Const) else 0, index.dtype.working.numpy)


def _search(gaps: Counter[tuple[int, int]], line: int, chunk: int, bits: int) -> XorSwizzle:
    """One mask at a time, until none can be bettered."""

    def collisions(masks: tuple[int, ...]) -> int:
        swizzle = XorSwizzle(line, masks)
        return sum(weight for (gap, size), weight in gaps.items() if swizzle.of(gap) % line < size)

    masks, fewest = (0,) * bits, None
    while fewest != (fewest := collisions(masks)) and fewest:
        for bit in (bit for bit in range(bits) if any(gap & line << bit for gap, _ in gaps)):
            options = ((*masks[:bit], mask, *masks[bit + 1 :]) for mask in range(0, line, chunk))
            masks = min(options, key=collisions)
    return XorSwizzle(line, masks[: max((bit + 1 for bit, mask in enumerate(masks) if mask), default=0)])
