"""Gives each product operands that a micro-kernel can read, copying those that it cannot.

                                      alloc b_packed; copy(b[k, n], b_packed)
    gemm(a[m, k], b[k, n], acc)   →   if a[m, k] is in range: gemm(a[m, k], b_packed, acc)
                                      else: alloc a_packed; copy(a[m, k], a_packed); gemm(a_packed, b_packed, acc)

The right operand is always packed into panels. The left one and the result are used where they lie if they have the
type of the arithmetic and contiguous rows. Products that share an operand share its copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.dependences import Dependences, synchronizes
from tilewright.ir.dtypes import DType
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer
from tilewright.ir.facts import Facts
from tilewright.ir.simplify import simplify
from tilewright.ir.statements import Alloc, Block, Copy, Function, Gemm, If, Region, Stmt
from tilewright.ir.traversal import rewrite_blocks
from tilewright.passes.report import Report
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.layout import PackedTile, strides
from tilewright.targets.cpu.microtile import compute_type, panel_vectors, prefetched_rows, row_groups


def pack_operands(function: Function, report: Report, isa: InstructionSet) -> Function:
    dependences = Dependences.of(function)

    def pack_block(block: Block, facts: Facts) -> Iterator[Stmt]:
        packer = _Packer(facts, report, isa)
        for stmt in block:
            yield from packer.product(stmt) if isinstance(stmt, Gemm) else [stmt]
            if packer.copies:
                by_others = dependences.written if synchronizes([stmt]) else ()
                packer.forget(buffers_written([stmt]).union(by_others), dependences)

    return replace(function, body=rewrite_blocks(function.body, Facts(), pack_block))


class _Packer:
    def __init__(self, facts: Facts, report: Report, isa: InstructionSet) -> None:
        self.facts, self.report, self.isa = facts, report, isa
        self.copies: dict[tuple[Region, DType, DType, int | None], Region] = {}

    def forget(self, written: set[Buffer], dependences: Dependences) -> None:
        for key in list(self.copies):
            if any(dependences.may_alias(key[0].buffer, buffer) for buffer in written):
                del self.copies[key]

    def product(self, gemm: Gemm) -> Iterator[Stmt]:
        compute = compute_type(gemm.c.buffer.dtype)
        if not _is_plain(gemm.c, compute) or simplify(gemm.c.in_range(), self.facts) is not build.TRUE:
            total = Region.whole(Buffer(f"{gemm.c.buffer.name}_total", gemm.c.shape, compute, "fragment"))
            yield Alloc(total.buffer)
            if gemm.clear is not build.TRUE:
                yield Copy(gemm.c, total, location=gemm.location)
            yield from self.product(replace(gemm, c=total))
            yield Copy(total, gemm.c, location=gemm.location)
            return
        rows, columns = (self.facts.interval(extent)[1] for extent in gemm.c.shape)
        vectors = panel_vectors(rows, columns, compute, self.isa)
        panel, height = vectors * self.isa.lanes_of(compute), row_groups(rows, vectors, self.isa)[0][0]
        self.report.note(gemm, "product", f"{height}×{panel} {compute} micro-kernel")
        statements: list[Stmt] = []
        gemm = replace(gemm, b=self._packed(gemm, gemm.b, panel, statements))
        yield from statements

        is_usable = (
            _is_plain(gemm.a, compute) and gemm.dtype is compute and gemm.a.buffer.memory is not gemm.c.buffer.memory
        )
        in_place = gemm.a.in_range() if is_usable else build.FALSE
        # Rows that are a multiple of a page apart share a cache set, and too many would evict each other.
        if height + prefetched_rows(height, columns, panel) > self.isa.cache_ways * 3 // 4:
            row_bytes = build.mul(strides(gemm.a.buffer)[gemm.a.axes[0]], compute.bytes)
            in_place = build.all_of([in_place, build.less(0, build.floormod(row_bytes, 4096))])
        in_place = simplify(in_place, self.facts)
        if in_place is build.TRUE:
            yield gemm
            return
        fallback: list[Stmt] = []
        packer = self if in_place is build.FALSE else _Packer(self.facts, self.report, self.isa)
        fallback.append(replace(gemm, a=packer._packed(gemm, gemm.a, None, fallback)))
        if in_place is build.FALSE:
            yield from fallback
        else:
            yield If(in_place, Block([gemm]), Block(fallback), location=gemm.location)

    def _packed(self, gemm: Gemm, operand: Region, panel: int | None, statements: list[Stmt]) -> Region:
        storage = compute_type(gemm.c.buffer.dtype)
        key = (operand, gemm.dtype, storage, panel)
        if key not in self.copies:
            depth = build.index(max(1, min(gemm.max_depth, self.facts.interval(gemm.a.shape[1])[1])))
            shape = (depth, operand.shape[1]) if panel else (operand.shape[0], depth)
            tile = PackedTile(
                f"{operand.buffer.name}_packed", shape, gemm.dtype, "shared", storage=storage, panel=panel
            )
            self.copies[key] = replace(Region.whole(tile), shape=operand.shape)
            shaped = f"panels of {panel} columns" if panel else "rows"
            self.report.note(gemm, "packed", f"{operand.buffer.name} is copied into {storage} {shaped}")
            statements += [Alloc(tile), Copy(operand, self.copies[key], location=gemm.location)]
        return self.copies[key]


def _is_plain(matrix: Region, dtype: DType) -> bool:
    return matrix.buffer.dtype is dtype and strides(matrix.buffer)[matrix.axes[1]] is build.ONE
