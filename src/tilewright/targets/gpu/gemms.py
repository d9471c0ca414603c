"""Chooses an instruction and a tiling for each GEMM, and later writes it as steps along K.

    gemm(a, b, acc)      →      for each step:  a_part <- a[:, step];  b_part <- b[step, :];  multiply

The parts are fragments in the instruction's own layouts, which ordinary loops fill. So conversion, transposition and
padding need no code here, and a vendor has only to recognise the loops that its special loads can do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import FLOAT32, DType
from tilewright.ir.elementwise import as_loop, in_pieces
from tilewright.ir.expressions import Buffer, Const, Expr, Var, static_shape
from tilewright.ir.layouts import Layout
from tilewright.ir.printer import format_shape
from tilewright.ir.traversal import annotated, rewrite_statements, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Mma, TiledGemm
from tilewright.targets.gpu.residence import MOST_ELEMENTS
from tilewright.targets.gpu.tilings import FMA, Tiling, fma_instruction

_MAX_UNROLLED = 512
_MOST_ACCUMULATORS, _SHORTEST_PART = 128, 32


def gemm_shape(gemm: s.Gemm) -> tuple[int, int, int]:
    sizes = static_shape((*gemm.c.shape, gemm.a.shape[1]))
    assert sizes
    return sizes[0], sizes[1], sizes[2]


def operand_type(gemm: s.Gemm, operand: s.Region) -> DType:
    """The narrowest type known to hold an operand's values."""
    return operand.buffer.dtype if gemm.dtype.holds(operand.buffer.dtype) else gemm.dtype


def allows_tf32(gemm: s.Gemm, context: Context) -> bool:
    return gemm.dtype is FLOAT32 and (gemm.allows_tf32 or context.schedule.tf32)


def is_stored_by_rows(operand: s.Region) -> bool:
    """Whether it is in a shared tile, whose contiguous axis is its columns."""
    return operand.buffer.space == "shared" and operand.axes[1] == len(operand.origin) - 1


def as_stored(layout: Layout, region: s.Region) -> Layout:
    """A layout of a region that is its whole buffer, in terms of the buffer's axes."""
    return layout.project([region.axes.index(n) if n in region.axes else None for n in range(len(region.origin))])


def wants_whole_rows(body: s.Block) -> bool:
    """Whether results are reduced or multiplied again, which is cheapest with each row in one warp."""
    gemms = [stmt for stmt in walk(body) if isinstance(stmt, s.Gemm)]
    is_chained = len(gemms) > 1 and any(gemm.a.buffer.space == "fragment" for gemm in gemms)
    return is_chained or any(isinstance(stmt, s.Reduce) for stmt in walk(body))


def tile_gemms(body: s.Block, context: Context) -> s.Block:
    whole_rows = wants_whole_rows(body)
    layouts: dict[Buffer, Layout] = {}

    def rule(gemm: s.Stmt) -> Iterator[s.Stmt]:
        if not isinstance(gemm, s.Gemm):
            yield gemm
            return
        tiling = choose_tiling(gemm, whole_rows, bool(layouts), context)
        if parts := s.Block(_in_parts(gemm, tiling)):
            yield from rewrite_statements(parts, rule)
            return
        _report(gemm, tiling, context)
        yield from _in_registers(gemm, tiling, layouts)

    return annotated(rewrite_statements(body, rule), "layout", layouts)


def _in_parts(gemm: s.Gemm, tiling: Tiling) -> Iterator[s.Stmt]:
    """The two halves of a result that is too large for the threads' registers, or nothing if it is not.

    Halving a fragment moves it to shared memory, so that is put off for as long as it can be.
    """
    sizes, operands = gemm_shape(gemm)[:2], (gemm.a.buffer, gemm.b.buffer)
    has_fragment = any(buffer.space == "fragment" for buffer in (*operands, gemm.c.buffer))
    most, axis = MOST_ELEMENTS if has_fragment else _MOST_ACCUMULATORS, sizes.index(max(sizes))
    if math.prod(digit.size for digit in tiling.c.registers) <= most or sizes[axis] <= _SHORTEST_PART:
        return
    if any(operand.memory is gemm.c.buffer.memory for operand in operands):
        c = s.Region.whole(Buffer(gemm.c.buffer.name, gemm.c.shape, gemm.c.buffer.dtype, "shared"))
        copies = (as_loop(s.Copy(*sides, location=gemm.location)) for sides in ((gemm.c, c), (c, gemm.c)))
        yield from (s.Alloc(c.buffer), next(copies), replace(gemm, c=c), next(copies))
        return

    def part(start: Expr, length: int) -> list[s.Stmt]:
        a, b = (gemm.a, gemm.b.part(1, start, length)) if axis else (gemm.a.part(0, start, length), gemm.b)
        return [replace(gemm, a=a, b=b, c=gemm.c.part(axis, start, length))]

    yield from in_pieces(sizes[axis], -(-sizes[axis] // (2 * _SHORTEST_PART)) * _SHORTEST_PART, part, gemm)


def choose_tiling(gemm: s.Gemm, whole_rows: bool, follows_gemm: bool, context: Context) -> Tiling:
    a, b, accumulator = operand_type(gemm, gemm.a), operand_type(gemm, gemm.b), gemm.c.buffer.dtype.working
    shape, lanes = gemm_shape(gemm), context.architecture.lanes
    for candidate in context.architecture.matrix_instructions(gemm, follows_gemm, context):
        if candidate.c_type is accumulator and candidate.a_type.holds(a) and candidate.b_type.holds(b):
            # Several warps that multiply together share the right operand, and gain from long rows.
            tiling = Tiling.choose(
                candidate, *shape[:2], context.threads, whole_rows or candidate.c.thread_count > lanes
            )
            if context.architecture.accepts(gemm, tiling, context):
                return tiling
    return Tiling.choose(
        fma_instruction(accumulator, shape, lanes, context.warps), *shape[:2], context.threads, whole_rows
    )


def _report(gemm: s.Gemm, tiling: Tiling, context: Context) -> None:
    instruction, shape = tiling.instruction, gemm_shape(gemm)
    together = instruction.c.thread_count // context.architecture.lanes
    unit = "warps" if together == 1 else "warpgroups"
    grid = f"{tiling.warp_grid[0]}×{tiling.warp_grid[1]} {unit}"
    if instruction.name == FMA:
        text = f"no matrix instruction multiplies {gemm.dtype} into {instruction.c_type}, so {grid} use FMA"
        remedy = "Use 16-bit or 8-bit operands, or for float32 tw.Schedule(tf32=True)."
        return context.report.warn(gemm, "gemm", text, remedy)
    context.report.note(gemm, "gemm", f"{instruction.name} on {grid}")
    padded = (*tiling.c.span, tiling.steps(shape[2]) * instruction.shape[2])
    if padded != shape or tiling.copies > 1:
        before, after = (format_shape(map(build.index, sizes)) for sizes in (shape, padded))
        text = f"{before} is padded to {after}" if padded != shape else f"{before} is too small to share out"
        units = format_shape(map(build.index, instruction.shape))
        context.report.warn(
            gemm, "padded", text, f"Give each of the {context.warps // together} {unit} a multiple of {units}."
        )
    return None


def _in_registers(gemm: s.Gemm, tiling: Tiling, layouts: dict[Buffer, Layout]) -> Iterator[s.Stmt]:
    """Unless the result is a whole fragment that suits the instruction, the sum is made in a new one."""
    c, location, result = gemm.c, gemm.location, gemm.c.buffer
    is_plain = result.space == "fragment" and c.is_whole and not result.strides
    is_usable = is_plain and result.dtype is tiling.instruction.c_type and result not in (gemm.a.buffer, gemm.b.buffer)
    if not is_usable or layouts.setdefault(result, as_stored(tiling.c, c)) != as_stored(tiling.c, c):
        c = s.Region.whole(Buffer(result.name, c.shape, tiling.instruction.c_type, "fragment"))
        layouts[c.buffer] = tiling.c
        yield s.Alloc(c.buffer, location=location)
        if gemm.clear is not build.TRUE:
            yield as_loop(s.Copy(gemm.c, c, location=location))
    clears = gemm.clear
    if not isinstance(clears, Const) and (clears.loads or not tiling.instruction.can_overwrite):
        clear = as_loop(s.Fill(c, build.const(0, c.buffer.dtype), location=location))
        yield s.If(gemm.clear, s.Block([clear]), location=location)
        clears = build.FALSE
    yield TiledGemm(gemm.a, gemm.b, c, gemm.dtype, gemm.max_depth, clears, tiling=tiling, location=location)
    if c is not gemm.c:
        yield as_loop(s.Copy(c, gemm.c, location=location))


def lower_gemm(gemm: TiledGemm) -> Iterator[s.Stmt]:
    tiling, k_size = gemm.tiling, gemm_shape(gemm)[2]
    instruction, steps, each = tiling.instruction, tiling.steps(k_size), tiling.instruction.shape[2]

    def step(start: Expr, length: int) -> Iterator[s.Stmt]:
        a, load_a = operand_part(gemm, "a", start, length, tiling.a())
        b, load_b = operand_part(gemm, "b", start, length, tiling.b())
        yield from (*load_a, *load_b)
        yield Mma(tiling, a, b, gemm.c.buffer.registers, location=gemm.location)

    if gemm.clear is build.TRUE:
        yield s.Alloc(gemm.c.buffer)
    cost = len(tiling.c.offsets) * each if instruction.name == FMA else tiling.repeats[0] * tiling.repeats[1]
    rolled = 0
    if cost * steps > _MAX_UNROLLED and "fragment" not in (gemm.a.buffer.space, gemm.b.buffer.space):
        counter, rolled = Var("step"), k_size // each
        yield s.For(counter, build.index(rolled), s.Block(step(build.mul(counter, each), each)))
    for start in range(rolled * each, k_size, each):
        yield from step(build.index(start), min(each, k_size - start))


def operand_part(gemm: TiledGemm, side: str, start: Expr, length: int, layout: Layout) -> tuple[Buffer, list[s.Stmt]]:
    """A thread's array of an operand, for so much of K, and the statements that fill it. Padding is zero."""
    instruction, position = gemm.tiling.instruction, (Var("row"), Var("column"))
    if side == "a":
        source, dtype, extents = gemm.a, instruction.a_type, (gemm.a.shape[0], build.index(length))
        value = source.load((position[0], build.add(start, position[1])))
    else:
        source, dtype, extents = gemm.b, instruction.b_type, (build.index(length), gemm.b.shape[1])
        value = source.load((build.add(start, position[0]), position[1]))
    part = Buffer(side, tuple(map(build.index, layout.span)), dtype, "fragment", layout=layout)
    converted = build.cast(value, operand_type(gemm, source))
    store = s.Region.whole(part).store(position, converted, gemm.location)
    return part.registers, [s.Alloc(part), s.DistributedLoop(position, extents, s.Block([store]), layout, True)]
