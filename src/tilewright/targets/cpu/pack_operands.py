"""Gives each GEMM operands that a micro-kernel can read, copying those that it cannot.

                                      alloc b_packed; copy(b[k, n], b_packed)
    gemm(a[m, k], b[k, n], acc)   →   if a[m, k] is in range: gemm(a[m, k], b_packed, acc)
                                      else: alloc a_packed; copy(a[m, k], a_packed); gemm(a_packed, b_packed, acc)

The right operand is packed into panels, unless it is one already, or a few rows are all that would ever use it. The
left one and the result are used where they lie if they have the type of the arithmetic and contiguous rows. GEMMs that
share an operand share its copy.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace

from tilewright.analysis.dependences import Dependences, synchronizes
from tilewright.analysis.divisibility import divisor
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.dtypes import DType
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer, Const, Expr
from tilewright.ir.report import Report
from tilewright.ir.statements import Alloc, Block, Copy, Function, Gemm, If, Launch, Region, Stmt
from tilewright.ir.traversal import allocated, rewrite_launches
from tilewright.targets.cpu.dots import Multiplier, multiplier, plain
from tilewright.targets.cpu.gemm import has_panel
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.keep_tiles import Origins
from tilewright.targets.cpu.layout import PackedTile, contiguous_axis, strides
from tilewright.targets.cpu.microkernel import compute_type, panel_vectors, prefetched_rows, row_groups

_THIN_ROWS, _SHORTEST_DOT = 16, 64

_Form = tuple[Region, DType, Multiplier, int | None]


def pack_operands(function: Function, report: Report, isa: InstructionSet) -> Function:
    dependences = Dependences.of(function)

    def pack_launch(launch: Launch) -> Launch:
        origins, grid = Origins(launch.body), {var for var, extent in launch.counters if extent is not build.ONE}

        def pack_block(block: Block, facts: Facts) -> Iterator[Stmt]:
            packer = _Packer(facts, dependences, report, isa, lambda region: grid <= origins.of(*region.origin))
            for stmt in block:
                yield from packer.product(stmt) if isinstance(stmt, Gemm) else [stmt]
                if packer.copies:
                    by_others = (*dependences.written, *allocated(launch.body)) if synchronizes([stmt]) else ()
                    packer.forget(buffers_written([stmt]).union(by_others))

        return replace(launch, body=rewrite_blocks(launch.body, Facts().counting(launch.counters), pack_block))

    return rewrite_launches(function, pack_launch)


@dataclass
class _Packer:
    facts: Facts
    dependences: Dependences
    report: Report
    isa: InstructionSet
    is_private: Callable[[Region], bool]
    """Whether no other block reads a region."""
    copies: dict[Buffer | None, dict[_Form, Region]] = field(default_factory=dict, init=False)
    """By the alias class of their source."""

    def forget(self, written: set[Buffer]) -> None:
        for buffer in written:
            self.copies.pop(self.dependences.alias_class(buffer), None)

    def product(self, gemm: Gemm) -> Iterator[Stmt]:
        compute = compute_type(gemm.c.buffer.dtype)
        if not _is_plain(gemm.c, compute) or simplify(gemm.c.in_range(), self.facts) is not build.TRUE:
            accumulator = Region.whole(Buffer(f"{gemm.c.buffer.name}_total", gemm.c.shape, compute, "fragment"))
            yield Alloc(accumulator.buffer)
            if gemm.clear is not build.TRUE:
                yield Copy(gemm.c, accumulator, location=gemm.location)
            yield from self.product(replace(gemm, c=accumulator))
            yield Copy(accumulator, gemm.c, location=gemm.location)
            return
        if gemm.c.shape[1] is build.ONE and _is_plain(flipped := gemm.c.permuted((1, 0)), compute):
            # One column is one row of the transposed GEMM.
            a, b, live = gemm.b.permuted((1, 0)), gemm.a.permuted((1, 0)), gemm.live and gemm.live[::-1]
            gemm = replace(gemm, a=a, b=b, c=flipped, live=live)
        b = gemm.b
        # Interleaving a panel's rows pays sooner, as it unlocks a faster multiplier.
        most = _THIN_ROWS // (self._multiplier(gemm).group if contiguous_axis(b) == 1 else 1)
        is_thin = self.facts.interval(gemm.c.shape[0])[1] <= most and self._is_read_once(gemm, b)
        is_usable = is_thin and gemm.dtype.holds(b.buffer.dtype) and contiguous_axis(b) is not None
        yield from self._either(b.in_range() if is_usable else build.FALSE, gemm, _Packer._thin, _Packer._with_panels)

    def _is_read_once(self, gemm: Gemm, operand: Region) -> bool:
        """A tile that the block has computed, as from quantised weights, would need a transpose to be packed."""
        if operand.buffer.space == "global":
            return self.is_private(operand)
        is_long = self.facts.interval(operand.shape[0])[1] >= _SHORTEST_DOT
        return is_long and contiguous_axis(operand) == 0 and operand.buffer.memory is not gemm.c.buffer.memory

    def _multiplier(self, gemm: Gemm) -> Multiplier:
        unit = multiplier(gemm.dtype, gemm.c.buffer.dtype, self.isa)
        return plain(gemm.c.buffer.dtype) if divisor(gemm.a.shape[1]) % unit.group else unit

    def _either(self, condition: Expr, gemm: Gemm, first: _Way, second: _Way) -> Iterator[Stmt]:
        condition = simplify(condition, self.facts)
        if isinstance(condition, Const):
            yield from (first if condition.value else second)(self, gemm)
        else:  # What one side copies is not there for what follows.
            yield If(condition, *(Block(way(replace(self), gemm)) for way in (first, second)), location=gemm.location)

    def _thin(self, gemm: Gemm) -> Iterator[Stmt]:
        self.report.note(gemm, "gemm", f"few rows, so {gemm.b.buffer.name} is read where it lies")
        unit = self._multiplier(gemm)
        has_words = (
            contiguous_axis(gemm.b) == 0 and unit.storage is gemm.dtype is gemm.b.buffer.dtype and not unit.left_bias
        )
        yield from self._packing_left(gemm, unit if has_words else plain(gemm.c.buffer.dtype))

    def _with_panels(self, gemm: Gemm) -> Iterator[Stmt]:
        compute, isa, unit = gemm.c.buffer.dtype, self.isa, self._multiplier(gemm)
        rows, columns = (self.facts.interval(extent)[1] for extent in gemm.c.shape)
        vectors = panel_vectors(rows, columns, compute, isa)
        panel, height = vectors * isa.lanes_of(compute), row_groups(rows, vectors, isa)[0][0]
        self.report.note(gemm, "gemm", f"{height}×{panel} {unit.name} micro-kernel")
        if has_panel(gemm, self.facts, isa) and simplify(gemm.b.in_range(), self.facts) is build.TRUE:
            self.report.note(gemm, "gemm", f"{gemm.b.buffer.name} is already in panels, and is read where it lies")
        else:
            gemm = replace(gemm, b=(yield from self._packed(gemm, gemm.b, unit, panel)))

        a = gemm.a
        is_usable = (
            _is_plain(a, unit.storage) and gemm.dtype is unit.storage and a.buffer.memory is not gemm.c.buffer.memory
        )
        in_place = a.in_range() if is_usable else build.FALSE
        # Rows that are a multiple of a page apart share a cache set, and too many would evict each other.
        if height + prefetched_rows(height, columns, panel) > isa.cache_ways * 3 // 4:
            row_bytes = build.mul(strides(a.buffer)[a.axes[0]], unit.storage.bytes)
            in_place = build.all_of([in_place, build.less(0, build.floormod(row_bytes, 4096))])
        yield from self._either(
            in_place, gemm, lambda *_: iter([gemm]), lambda packer, _: packer._packing_left(gemm, unit)
        )

    def _packing_left(self, gemm: Gemm, unit: Multiplier) -> Iterator[Stmt]:
        packed = yield from self._packed(gemm, gemm.a, unit, None)
        yield replace(gemm, a=packed)

    def _packed(
        self, gemm: Gemm, operand: Region, unit: Multiplier, panel: int | None
    ) -> Generator[Stmt, None, Region]:
        key = (operand, gemm.dtype, unit, panel)
        copies = self.copies.setdefault(self.dependences.alias_class(operand.buffer), {})
        if key not in copies:
            most = max(1, min(gemm.max_depth, self.facts.interval(gemm.a.shape[1])[1]))
            k_size = build.index(-(-most // unit.group) * unit.group)
            shape = (k_size, operand.shape[1]) if panel else (operand.shape[0], k_size)
            tile = PackedTile(
                f"{operand.buffer.name}_packed", shape, gemm.dtype, "shared", multiplier=unit, panel=panel
            )
            copies[key] = replace(Region.whole(tile), shape=operand.shape)
            shaped = f"panels of {panel} columns" if panel else "rows"
            self.report.note(gemm, "packed", f"{operand.buffer.name} is copied into {unit.storage} {shaped}")
            yield from (Alloc(tile), Copy(operand, copies[key], location=gemm.location))
        return copies[key]


_Way = Callable[[_Packer, Gemm], Iterator[Stmt]]


def _is_plain(matrix: Region, dtype: DType) -> bool:
    return matrix.buffer.dtype is dtype and strides(matrix.buffer)[matrix.axes[1]] is build.ONE
