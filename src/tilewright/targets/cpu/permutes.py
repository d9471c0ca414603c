"""Accesses whose lanes lie near each other in a known pattern, as wide ones and permutes in place of gathers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.dependences import Dependences
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BY_NAME, FLOAT32, DType
from tilewright.ir.effects import buffers_read
from tilewright.targets.cpu.patterns import Pattern
from tilewright.targets.llvm.values import Val, concatenated

_SEGMENT = 16
"""The bytes within which a narrow vector's permutes are cheap."""


def load_pattern(first: Val, dtype: DType, pattern: Pattern) -> Val:
    """`first` is the address of the first lane's element."""
    lowest, span = min(pattern), max(pattern) - min(pattern) + 1
    window = first.code.load(first.offset(lowest * dtype.bytes), dtype, span)
    return window.splat(len(pattern)) if span == 1 else window.shuffle([offset - lowest for offset in pattern])


def load_field(records: Val, dtype: DType, count: int, fields: int, field: int) -> Val:
    """One field of so many whole records. Loads of the other fields then share its instructions."""
    code, size = records.code, fields * dtype.bytes
    if size == 2 or (size % 4 == 0 and dtype.bytes < 4):  # Whole words move, and shifts take them apart.
        word = BY_NAME[f"uint{8 * min(size, 4)}"]
        number, within = divmod(field, word.bytes // dtype.bytes)
        words = (
            load_field(records, word, count, size // word.bytes, number)
            if size > 4
            else code.load(records, word, count)
        )
        return (words >> within * dtype.bits).to(BY_NAME[f"uint{dtype.bits}"]).bits_as(dtype)
    if size % _SEGMENT == 0 and dtype.bytes == 4 and count in (4, 8):
        return _transposed(records.offset(field // 4 * _SEGMENT), count, size, field % 4).bits_as(dtype)
    if fields.bit_count() > 1 or dtype.bytes < 4:
        return code.load(records, dtype, count * fields).shuffle(range(field, count * fields, fields))
    vectors = [code.load(records.offset(n * count * dtype.bytes), dtype, count) for n in range(fields)]
    while len(vectors) > 1:
        picks, field = range(field % 2, 2 * count, 2), field // 2
        vectors = [low.shuffle(picks, high) for low, high in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _transposed(start: Val, count: int, stride: int, column: int) -> Val:
    """A column of rows of four words. Loads do the crossing of segments, and fences keep LLVM from undoing that."""
    code = start.code

    def within_segments(picks: Sequence[int], low: Val, high: Val) -> Val:
        lanes = [first + pick % 4 + pick // 4 * count for first in range(0, count, 4) for pick in picks]
        return code.elementwise("arithmetic.fence", low.shuffle(lanes, high))

    def rows(number: int) -> Val:
        parts = [code.load(start.offset(row * stride), FLOAT32, 4) for row in range(number, count, 4)]
        return code.elementwise("arithmetic.fence", parts[0].shuffle(range(count), parts[-1]))

    half, pair = column // 2 * 2, column % 2 * 2
    low, high = (within_segments((half, half + 4, half + 1, half + 5), rows(n), rows(n + 1)) for n in (0, 2))
    return within_segments((pair, pair + 1, pair + 4, pair + 5), low, high)


def interleaved(fields: Sequence[Val]) -> Val:
    """The records whose fields these are."""
    count = fields[0].lanes
    return concatenated(fields).shuffle([field * count + lane for lane in range(count) for field in range(len(fields))])


def record_stores(block: Sequence[s.Stmt], fields: int, dependences: Dependences) -> list[s.Store] | None:
    """By field, the stores that fill a record together with the block's first, if each can wait for the last."""
    first = block[0]
    assert isinstance(first, s.Store)
    found = {0: first}
    for stmt in block[1:]:
        reads = buffers_read([stmt])
        if not isinstance(stmt, s.Let | s.Store) or any(dependences.may_alias(x, first.buffer) for x in reads):
            return None
        if isinstance(stmt, s.Store) and dependences.may_alias(stmt.buffer, first.buffer):
            gap = Affine.of(stmt.indices[-1]) - Affine.of(first.indices[-1]) if stmt.buffer is first.buffer else None
            if gap is None or gap.terms or stmt.indices[:-1] != first.indices[:-1] or gap.constant in found:
                return None
            found[gap.constant] = stmt
            if len(found) == fields:
                return [found[gap] for gap in sorted(found)] if max(found) - min(found) == fields - 1 else None
    return None
