"""`ldmatrix` and `stmatrix`, for any loop that moves a fragment in a matrix instruction's layout.

Each moves up to four matrices of 8 rows by 16 bytes. Every lane gives the address of one row, and has one word of
each matrix: lane 4r + c has word c of row r or, transposed, element r of rows 2c and 2c + 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import UINT32
from tilewright.ir.expressions import Buffer, Expr, Load, static_shape, static_value
from tilewright.ir.layouts import Digit, Layout, Offset, digit_of
from tilewright.ir.traversal import bound_variables
from tilewright.targets.gpu.coalescing import vector_width
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import UnzeroedAlloc, element
from tilewright.targets.gpu.residence import loop_axes
from tilewright.targets.gpu.vectors import bounds_check
from tilewright.targets.nvidia.assembly import Assembly, braced, computed
from tilewright.targets.nvidia.memory import operand
from tilewright.targets.nvidia.mma import TRANSPOSED_BYTES


@dataclass(frozen=True, eq=False)
class MatrixMove(s.Stmt):
    """`row` is this lane's, and `registers` say where in `array` each matrix's word starts."""

    row: s.Region
    array: Buffer
    registers: tuple[int, ...]
    is_transposed: bool
    is_store: bool

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (s.Region.whole(self.array) if self.is_store else self.row,)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.row if self.is_store else s.Region.whole(self.array),)


@dataclass(frozen=True, eq=False)
class TransposedByteLoad(MatrixMove):
    """Loads a warp's `TRANSPOSED_BYTES`. `ldmatrix` transposes pairs of bytes, and each lane then parts its own.

    Each of the eight rows of a matrix must lie in other banks. So a lane that `is_flipped` gets its later two bytes
    along K from the first of two matrices, and not from the second.
    """

    is_flipped: Expr


def load_matrices(loop: s.DistributedLoop, facts: Facts, context: Context) -> list[s.Stmt] | None:
    match loop.body:
        case [s.Store(buffer=Buffer(space="fragment"), value=Load(buffer=Buffer(space="shared")) as load) as store]:
            sides = loop, s.Region.of(load), store.writes[0], facts, context
            return _moves(*sides, is_store=False) or _transposed_bytes(*sides)
    return None


def store_matrices(loop: s.DistributedLoop, facts: Facts, context: Context) -> list[s.Stmt] | None:
    *bindings, store = loop.body
    if not isinstance(store, s.Store) or store.buffer.space != "shared" or loop.layout.has_replicas:
        return None
    if not all(isinstance(stmt, s.Let) for stmt in bindings) or static_shape(loop.extents) is None:
        return None
    held = s.Region(Buffer("outgoing", loop.extents, store.buffer.dtype, "fragment", layout=loop.layout), loop.vars)
    if (moves := _moves(loop, store.writes[0], held, facts, context, is_store=True)) is None:
        return None
    filling = replace(loop, body=s.Block([*bindings, held.store((), store.value, store.location)]))
    return [UnzeroedAlloc(held.buffer), filling, *moves]


def _moves(
    loop: s.DistributedLoop, point: s.Region, held: s.Region, facts: Facts, context: Context, *, is_store: bool
) -> list[s.Stmt] | None:
    size, layout, extents = point.buffer.dtype.bytes, loop.layout, static_shape(loop.extents)
    digits = list(layout.thread_digits(32))
    (quads, _), (rows, _), *_ = *digits, (Digit(1), 0)
    if size > 4 or extents is None or quads.axis is None or rows.axis is None:
        return None
    word, inside = 4 // size, facts.counting(loop.counters)
    if (quads.size, quads.stride, rows.size, rows.stride) != (4, word, 8, 1) or quads.axis == rows.axis:
        return None
    if any(index.loads or index.variables & bound_variables(loop.body) for index in point.origin):
        return None
    along = next(
        (a for a in (quads.axis, rows.axis) if vector_width(point, loop.vars[a], inside, context) == 4 * word), None
    )
    if along is None or (along == rows.axis and size != 2) or bounds_check(point, inside) is not build.TRUE:
        return None

    axes, fragment = loop_axes(held, loop), held.buffer.known_layout
    assert axes is not None

    def register(offset: Offset, step: int = 0) -> int:
        pairs = zip(axes, held.origin, strict=True)
        return fragment.offsets[
            tuple(
                static_value(at) or 0 if axis is None else offset[axis] + step * (axis == quads.axis)
                for axis, at in pairs
            )
        ]

    corners = [at for at in layout.offsets if at[quads.axis] % word == 0 and all(map(int.__lt__, at, extents))]
    reach = Layout(layout.rank, (Digit(word, quads.axis, 1),), layout.threads).span
    if any(span < extent for span, extent in zip(layout.span, extents, strict=True)):
        return None
    for corner in corners:
        if any(at + length > extent for at, length, extent in zip(corner, reach, extents, strict=True)):
            return None
        if register(corner) % word or register(corner, word - 1) != register(corner) + word - 1:
            return None

    start = list(_warp_start(layout, context))
    start[rows.axis if along == quads.axis else quads.axis] += Affine.of(digit_of(context.thread, 1, 8))
    moves: list[s.Stmt] = []
    for group in _groups(corners):
        values: dict[Expr, Expr] = {}
        for axis, var in enumerate(loop.vars):
            position = start[axis] + group[0][axis]
            for bit in range(len(group).bit_length() - 1):
                position += Affine.of(digit_of(context.thread, 8 << bit, 2)) * (group[1 << bit][axis] - group[0][axis])
            values[var] = position.expr
        row = _substituted(point, values)
        moves.append(MatrixMove(row, held.buffer.registers, tuple(map(register, group)), along == rows.axis, is_store))
    return moves


def _transposed_bytes(
    loop: s.DistributedLoop, point: s.Region, held: s.Region, facts: Facts, context: Context
) -> list[s.Stmt] | None:
    layout, piece, inside = loop.layout, TRANSPOSED_BYTES, facts.counting(loop.counters)
    lanes = tuple(digit for digit, weight in layout.thread_digits(32) if weight < 32)
    if point.buffer.dtype.bytes != 1 or lanes != piece.threads or not layout.offsets.items() >= piece.offsets.items():
        return None
    if (held.buffer.layout, held.origin, static_shape(loop.extents)) != (layout, loop.vars, layout.span):
        return None
    if any(index.loads for index in point.origin) or bounds_check(point, inside) is not build.TRUE:
        return None
    if vector_width(point, loop.vars[0], inside, context) != piece.span[0]:
        return None

    bits = [digit_of(context.thread, 1 << number, 2) for number in range(5)]
    pair = build.floormod(build.add(bits[2], bits[3]), 2)
    top, k = _warp_start(layout, context)
    for digit, weight in zip((bits[0], pair, bits[1], bits[2], bits[4]), (1, 2, 4, 8, 16), strict=True):
        k += Affine.of(digit) * weight
    loads: list[s.Stmt] = []
    for (down, across), first in list(layout.offsets.items())[:: len(piece.offsets)]:
        row = _substituted(point, {loop.vars[0]: (top + down).expr, loop.vars[1]: (k + across).expr})
        words = tuple(range(first, first + len(piece.offsets), 4))
        loads.append(TransposedByteLoad(row, held.buffer.registers, words, True, False, build.equal(bits[1], 1)))
    return loads


def _warp_start(layout: Layout, context: Context) -> tuple[Affine, ...]:
    warps = (digit for digit, weight in layout.thread_digits(32) if weight >= 32)
    return Layout(layout.rank, (), (Digit(32), *warps)).start(context.thread)


def _substituted(point: s.Region, values: dict[Expr, Expr]) -> s.Region:
    return s.Region(point.buffer, tuple(build.substitute(index, values) for index in point.origin))


def _groups(corners: list[Offset]) -> Iterator[list[Offset]]:
    """Four matrices go together if they make a parallelogram, so that a lane's address is linear in its number."""
    while corners:
        is_linear = len(corners) >= 4 and all(a + d == b + c for a, b, c, d in zip(*corners[:4], strict=True))
        count = 4 if is_linear else min(2, len(corners))
        yield corners[:count]
        corners = corners[count:]


def emit_matrix_move(move: MatrixMove, evaluator: ThreadEvaluator) -> None:
    asm, address, word = Assembly(evaluator.code), evaluator.address(move.row), 4 // move.array.dtype.bytes
    form = f"matrix.sync.aligned.m8n8.x{len(move.registers)}{'.trans' if move.is_transposed else ''}.shared.b16"
    if move.is_store:
        words = [evaluator.read_words(element(move.array, first), word)[0] for first in move.registers]
        asm.emit(f"st{form} {operand(asm, address)}, {braced(map(asm.input, words))};", is_collective=True)
        return
    results = braced(asm.output(UINT32) for _ in move.registers)
    words = asm.emit(f"ld{form} {results}, {operand(asm, address)};", is_collective=True)
    if isinstance(move, TransposedByteLoad):
        code, is_flipped = evaluator.code, evaluator(move.is_flipped)
        # The even bytes of two words, and the odd ones. Flipping bit 2 of a pick exchanges the words.
        picks = [code.select(is_flipped, code.const(each ^ 0x4444, UINT32), each) for each in (0x6420, 0x7531)]
        words = [computed("prmt.b32", UINT32, *words[n : n + 2], pick) for n in (0, 2) for pick in picks]
    for first, loaded in zip(move.registers, words, strict=True):
        evaluator.write_words(element(move.array, first), word, [loaded])
