"""gfx950's `ds_read_b64_tr`, for any loop that fills a fragment across a tile's rows.

Each 16 lanes read a matrix of 16 columns, 8 bytes to a lane and row after row, and every lane receives one column.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INT16, INT32, UINT32
from tilewright.ir.expressions import Buffer, Expr, Load, static_shape
from tilewright.ir.layouts import Digit, Layout, digit_of
from tilewright.targets.amd.code import parts_of
from tilewright.targets.amd.memory import Memory
from tilewright.targets.gpu.coalescing import vector_width
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import element
from tilewright.targets.gpu.vectors import bounds_check
from tilewright.targets.llvm.builder import mangled


@dataclass(frozen=True, eq=False)
class TransposedRead(s.Stmt):
    """This lane addresses `row`, and its column goes to the registers from `held` on."""

    row: s.Region
    held: s.Region

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (self.row,)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.held,)


def read_transposed(loop: s.DistributedLoop, facts: Facts, context: Context) -> list[s.Stmt] | None:
    match loop.body:
        case [s.Store(buffer=Buffer(space="fragment") as fragment, value=Load(buffer=Buffer(space="shared")) as load)]:
            point, layout, inside = s.Region.of(load), loop.layout, facts.counting(loop.counters)
        case _:
            return None
    (lanes, _), *others = layout.thread_digits(16)
    if load.dtype.bytes > 2 or layout.rank != 2 or lanes.axis is None or (lanes.size, lanes.stride) != (16, 1):
        return None
    across, down, count = lanes.axis, 1 - lanes.axis, 8 // load.dtype.bytes
    if fragment.known_layout != layout or loop.body[0].writes[0].origin != loop.vars:
        return None
    if layout.span != static_shape(loop.extents) or any(index.loads for index in point.origin):
        return None
    if [(d.axis, d.stride, d.size % count) for d in layout.registers[:1]] != [(down, 1, 0)]:
        return None
    if vector_width(point, loop.vars[across], inside, context) < count or bounds_check(point, inside) is not build.TRUE:
        return None

    start = list(Layout(2, (), (Digit(16), *(digit for digit, _ in others))).start(context.thread))
    start[across] += Affine.of(digit_of(context.thread, 1, 16 // count)) * count
    start[down] += Affine.of(digit_of(context.thread, 16 // count, count))
    reads: list[s.Stmt] = []
    for corner, register in list(layout.offsets.items())[::count]:
        values: dict[Expr, Expr] = {var: (at + n).expr for var, at, n in zip(loop.vars, start, corner, strict=True)}
        row = s.Region(point.buffer, tuple(build.substitute(index, values) for index in point.origin))
        reads.append(TransposedRead(row, element(fragment.registers, register)))
    return reads


def emit_transposed_read(read: TransposedRead, memory: Memory, evaluator: ThreadEvaluator) -> None:
    code, dtype, place = memory.code, read.row.buffer.dtype, memory.pointer(evaluator.address(read.row))
    like = code.const(0, INT16, 4) if dtype.bytes == 2 else code.const(0, INT32, 2)
    name = f"ds.read.tr{dtype.bits}.b64.{mangled(like)}"
    words = code.amdgcn(name, [place], like.dtype, like.lanes, notes=memory.landed).regrouped(UINT32)
    evaluator.write_words(read.held, 8 // dtype.bytes, parts_of(words))
