"""Gives each tile the swizzle under which its own accesses meet in the fewest banks.

A line is one word from every bank. Each bit of a line's number may flip some bits of the place within it, above
those of the widest access. That is linear over exclusive-or, so whether two lanes collide depends only on the bits in
which their addresses differ, and a search has few cases to count.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.analysis.facts import Facts, walk_with_facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Var
from tilewright.ir.operators import Array, Op, evaluate
from tilewright.ir.traversal import walk
from tilewright.targets.amd.transposed_reads import TransposedRead
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.nodes import Move
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.shared_memory import byte_offset, panel_bytes, tile_shape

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


@dataclass(frozen=True)
class Swizzle:
    """It is its own inverse."""

    line: int
    masks: tuple[int, ...]

    def of(self, offset: int) -> int:
        flips = (mask for bit, mask in enumerate(self.masks) if offset & self.line << bit)
        return functools.reduce(operator.xor, flips, offset)

    def __call__(self, offset: Affine, facts: Facts) -> Affine:
        """As much as possible of the constant stays outside, where it is free."""
        period = self.line << len(self.masks)
        far, near = offset.split(period)
        constant, bits = near.constant, _possible_bits(near - near.constant, facts)
        if bits & constant:
            constant, bits = 0, _possible_bits(near, facts)
        plain, mixed = (near - constant).expr, functools.reduce(operator.or_, self.masks, bits)
        result = plain
        for bit, mask in enumerate(self.masks):
            if mask and bits & self.line << bit:
                is_set = build.floormod(build.floordiv(plain, self.line << bit), 2)
                result = build.apply(Op.XOR, result, build.mul(is_set, mask))
        if flips := self.of(constant) & mixed:
            result = build.apply(Op.XOR, result, build.index(flips))
        return far * period + Affine.of(result) + (self.of(constant) & ~mixed)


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


def choose_swizzles(body: s.Block, plan: Plan, banks: Banks) -> s.Block:
    patterns: dict[Buffer, Counter[tuple[Expr, int, bool]]] = defaultdict(Counter)
    for stmt, facts in walk_with_facts(body, plan.facts):
        for point, size, is_read in _accesses(stmt):
            if panel_bytes(point.buffer):
                offset = byte_offset(point.buffer, point.origin, facts, None)
                own = Affine({atom: n for atom, n in offset.terms.items() if plan.thread in atom.variables})
                patterns[point.buffer][own.expr, max(size, 4), is_read] += _LOOP_WEIGHT ** len(facts.extents)
    filled = buffers_written(stmt for stmt in walk(body) if isinstance(stmt, s.TileOp))  # By direct loads.
    for tile, found in patterns.items():
        gaps: Counter[tuple[int, int]] = Counter()
        for (offset_of, size, is_read), weight in found.items():
            offsets = np.broadcast_to(by_lane(offset_of, plan.thread), plan.architecture.lanes).tolist()
            served = sorted({(banks.phase(lane, size, is_read), at - at % size) for lane, at in enumerate(offsets)})
            for _, phase in itertools.groupby(served, operator.itemgetter(0)):
                for (_, a), (_, b) in itertools.combinations(phase, 2):
                    gaps[a ^ b, size] += weight
        rows, columns = tile_shape(tile)[-2:]
        lines = rows * columns * tile.dtype.bytes // banks.line
        chunk = VECTOR_BYTES if tile in filled else max(size for _, size, _ in found)
        plan.swizzles[tile] = _search(gaps, banks.line, chunk, (lines & -lines).bit_length() - 1)
    return body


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


def _search(gaps: Counter[tuple[int, int]], line: int, chunk: int, bits: int) -> Swizzle:
    """One mask at a time, until none can be bettered."""

    def collisions(masks: tuple[int, ...]) -> int:
        swizzle = Swizzle(line, masks)
        return sum(weight for (gap, size), weight in gaps.items() if swizzle.of(gap) % line < size)

    masks, fewest = (0,) * bits, None
    while fewest != (fewest := collisions(masks)) and fewest:
        for bit in (bit for bit in range(bits) if any(gap & line << bit for gap, _ in gaps)):
            options = ((*masks[:bit], mask, *masks[bit + 1 :]) for mask in range(0, line, chunk))
            masks = min(options, key=collisions)
    return Swizzle(line, masks[: max((bit + 1 for bit, mask in enumerate(masks) if mask), default=0)])
