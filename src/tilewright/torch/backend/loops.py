"""The launches of a kernel that has no GEMM: tiles of a space of axes, whose columns may be reduced."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.splits import Split, split_reduction
from tilewright.ops.tiles import GpuTraits, Tile
from tilewright.torch.backend.functions import COSTLY, is_float, known_value
from tilewright.torch.backend.indexing import Axis, Index, Size, hint, product
from tilewright.torch.backend.tensors import Apply, Reduce, operands_of

if TYPE_CHECKING:
    from tilewright.torch.backend.programs import Body, Element

_NO_AXIS = Axis(-1, 1)
_SHORT_RECORD = 4
"""A tile of so few columns takes the rows that follow each other in the result, so that it writes whole vectors."""
_MOST_IN_A_PASS = 4
"""Each reduction of a pass holds a tile of terms."""


def unravel(number: Any, extents: Sequence[Any]) -> list[Any]:
    """A number past the end gives an outermost index that is past its end."""
    return [number // math.prod(extents[1:]), *T.index_to_coordinates(number, extents[1:])] if extents else []


@dataclass(frozen=True)
class Loops:
    """A tile spans the last of the rows and the last of the columns. `is_across` if rows are neighbours in memory.

    With no reduction, the one column is the axis along which the result is contiguous.
    """

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    tile: Tile
    is_across: bool = False
    split: Split | None = None

    def renamed(self, new_axis: Callable[[Axis], Axis]) -> Loops:
        return replace(self, rows=tuple(map(new_axis, self.rows)), columns=tuple(map(new_axis, self.columns)))

    def oriented(self, of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
        """In the order of a tile's dimensions."""
        return (of_columns, of_rows) if self.is_across else (of_rows, of_columns)

    def __call__(self, body: Body) -> None:
        launch = _Launch(self, body)
        if not launch.passes:
            launch.pointwise()
        elif self.split:
            launch.shared_rows(self.split)
        else:
            launch.whole_rows()


def choose(gpu: GpuTraits | None, rows: list[Axis], columns: list[Axis], offsets: list[Index]) -> Loops:
    """`offsets` are those of the stores, and then those of the loads."""
    votes = Counter[Axis]()
    for offset in offsets:
        votes.update({axis: hint(product(x.extent for x in offset.axes)) for axis in _contiguous(offset)})
    model = max(offsets, key=lambda offset: len(offset.axes)).outermost_first

    def outermost_first(axes: list[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: (votes[axis], model.index(axis) if axis in model else -1)))

    if columns:
        kept, reduced = outermost_first(rows) or (_NO_AXIS,), outermost_first(columns)
        return _for_reductions(gpu, kept, reduced, is_across=votes[kept[-1]] > votes[reduced[-1]])
    last = [*_contiguous(offsets[0]), _NO_AXIS][0]
    others = outermost_first([axis for axis in rows if axis != last]) or (_NO_AXIS,)
    if hint(last.extent) <= _SHORT_RECORD and (records := [x for x in others if offsets[0].factor(x) == last.extent]):
        others = *(axis for axis in others if axis not in records), *records
    is_transpose = 2 * votes[others[-1]] > hint(product(axis.extent for axis in rows))
    most = tiles.transpose(bool(gpu)) if is_transpose else tiles.elementwise(bool(gpu), hint(last.extent))
    width = _piece(gpu, last.extent, most.columns)
    height = _piece(gpu, others[-1].extent, most.rows * most.columns // width, least=1)
    return Loops(others, (last,), most._replace(rows=height, columns=width))


def _contiguous(offset: Index) -> Iterator[Axis]:
    return (atom for atom, factor in offset.terms if isinstance(atom, Axis) and factor in (1, -1))


def _piece(gpu: GpuTraits | None, extent: Size, most: int, least: int = 64) -> int:
    """How much of an axis a tile takes. `least` is for one whose extent changes between calls."""
    if type(extent) is not int:
        return most if least == 1 else tiles.bucket(hint(extent), most, min(least, most))
    return tiles.bucket(extent, 1 << most.bit_length() - 1) if gpu else tiles.even_split(extent, most, min(most, 8))


def _for_reductions(
    gpu: GpuTraits | None, rows: tuple[Axis, ...], columns: tuple[Axis, ...], *, is_across: bool
) -> Loops:
    if is_across:
        # A CPU reads long runs of memory faster than short ones. With so many rows, fewer columns bound the tile.
        height = _piece(gpu, rows[-1].extent, 32 if gpu else 512)
        tile = Tile(height, _piece(gpu, columns[-1].extent, 64 if height <= 256 else 32))
    else:
        tile = tiles.rows(bool(gpu), _piece(gpu, columns[-1].extent, 4096))
        tile = tile._replace(rows=_piece(gpu, rows[-1].extent, tile.rows, least=1))

    def count(axes: tuple[Axis, ...], length: int) -> int:
        return hint(product(axis.extent for axis in axes[:-1])) * -(-hint(axes[-1].extent) // length)

    split = split_reduction(gpu, tile, count(rows, tile.rows), count(columns, tile.columns))
    return Loops(rows, columns, tile, is_across, split)


class _Launch:
    def __init__(self, loops: Loops, body: Body) -> None:
        self.loops, self.body, self.steps = loops, body, body.program.steps
        self.blocks = self._grid(loops.rows, loops.tile.rows)
        self.pieces = self._grid(loops.columns, loops.tile.columns)
        self.passes: list[list[int]] = []
        """The reductions of each pass along the rows. None needs another of its own pass."""
        self.after: list[int] = []
        """For each step, how many passes it needs."""
        self.varies: list[bool] = []
        """For each step, whether it differs along a row."""
        for number, step in enumerate(self.steps):
            operands, is_reduction = operands_of(step), isinstance(step, Reduce)
            needed = max((self.after[n] for n in operands), default=0)
            if is_reduction:
                if needed == len(self.passes) or len(self.passes[-1]) == _MOST_IN_A_PASS:
                    self.passes.append([])
                self.passes[-1].append(number)
            self.after.append(len(self.passes) if is_reduction else needed)
            varies = self._spans_columns(step) or any(self.varies[n] for n in operands)
            self.varies.append(varies and not is_reduction)
        self.kept: dict[int, Any] = {}
        """The fragments that hold some steps: for each row, or for the whole tile."""

    def _grid(self, axes: tuple[Axis, ...], length: int) -> list[Any]:
        *outer, last = (self.body.size(axis.extent) for axis in axes)
        return [*outer, T.ceildiv(last, length)]

    def _spans_columns(self, step: object) -> bool:
        return any(not index.axes.isdisjoint(self.loops.columns) for index in self.body.indices_of(step))

    def _element(self, block: Any, i: Any, piece: Any = None, j: Any = None) -> Element:
        loops = self.loops
        *outer, last = unravel(block, self.blocks)
        at = dict(zip(loops.rows, (*outer, last * loops.tile.rows + i), strict=True))
        if piece is not None:
            *outer, last = unravel(piece, self.pieces)
            at |= zip(loops.columns, (*outer, last * loops.tile.columns + j), strict=True)

        def known(number: int) -> Any:
            if (fragment := self.kept.get(number)) is None:
                return None
            return fragment[i] if len(fragment.shape) == 1 else fragment[self.loops.oriented(i, j)]

        return self.body.element(at, known)

    @contextmanager
    def _each_cell(self, block: Any, piece: Any) -> Iterator[tuple[Any, Element]]:
        with T.Parallel(*self.loops.oriented(*self.loops.tile[:2])) as cell:
            i, j = self.loops.oriented(*cell)
            yield tuple(cell), self._element(block, i, piece, j)

    def pointwise(self) -> None:
        with (
            T.Kernel(math.prod(self.pieces), math.prod(self.blocks), threads=self.loops.tile.threads) as (
                piece,
                block,
            ),
            self._each_cell(block, piece) as (_, element),
        ):
            element.store(self.body.program.stores)

    def whole_rows(self) -> None:
        pieces = math.prod(self.pieces)
        with T.Kernel(math.prod(self.blocks), threads=self.loops.tile.threads) as block:
            for done in range(len(self.passes)):
                self.kept |= self._reduce(done, block, 0, pieces)
                self._keep_rows(done + 1, block)
            self._store_rows(block)
            self._store_pieces(block, 0, pieces)

    def shared_rows(self, split: Split) -> None:
        """In each pass a block reduces a part of its rows, and a second launch combines the parts in a fixed order."""
        tile, blocks, pieces = self.loops.tile, math.prod(self.blocks), math.prod(self.pieces)
        each = split.steps_each(blocks, pieces)
        parts = T.ceildiv(pieces, each)
        Totals: dict[int, Any] = {}  # Of the reductions that a later launch needs.

        def scratch(number: int, *shape: Any) -> Any:
            T.annotate_unaligned(buffer := T.alloc_global((*shape, tile.rows), self.steps[number].dtype))
            return buffer

        def resume(done: int, block: Any) -> None:
            self.kept = {}
            for earlier in range(done):
                for number in self.passes[earlier]:
                    self.kept[number] = self._row_fragment(number)
                    T.copy(Totals[number][block, :], self.kept[number])
                self._keep_rows(earlier + 1, block)

        @contextmanager
        def each_part(done: int) -> Iterator[tuple[Any, Any, tuple[Any, Any]]]:
            with T.Kernel(parts, blocks, threads=tile.threads) as (part, block):
                resume(done, block)
                yield block, part, (part * each, T.min(each, pieces - part * each))

        for done, reductions in enumerate(self.passes):
            Parts = {number: scratch(number, blocks, parts) for number in reductions}
            is_last = reductions is self.passes[-1]
            if not is_last or self._stores_after(done + 1):
                Totals |= {number: scratch(number, blocks) for number in reductions}
            with each_part(done) as (block, part, span):
                for number, total in self._reduce(done, block, *span).items():
                    T.copy(total, Parts[number][block, part, :])
            with T.Kernel(blocks, threads=tile.threads) as block:
                resume(done, block)
                for number in reductions:
                    self.kept[number] = self._combine(number, Parts[number], block, split.width)
                    if number in Totals:
                        T.copy(self.kept[number], Totals[number][block, :])
                if is_last:
                    self._store_rows(block)
        if self._stores_after(len(self.passes)):
            with each_part(len(self.passes)) as (block, _, span):
                self._store_pieces(block, *span)

    def _row_fragment(self, number: int) -> Any:
        return T.alloc_fragment(self.loops.tile.rows, self.steps[number].dtype)

    def _combine(self, number: int, Parts: Any, block: Any, most_parts: int) -> Any:
        step, total = self.steps[number], self._row_fragment(number)
        terms = T.alloc_fragment((most_parts, self.loops.tile.rows), step.dtype)
        with T.Parallel(*terms.shape) as (part, i):
            terms[part, i] = T.if_then_else(part < Parts.shape[1], Parts[block, part, i], _identity(step))
        T.reduce(terms, total, step.kind, 0, True, nan_propagate=True)
        return total

    def _stores_after(self, done: int) -> list[Any]:
        """Those along a row that need just so many passes."""
        stores = self.body.program.stores
        return [(target, step) for target, step in stores if self._spans_columns(target) and self.after[step] == done]

    def _store_pieces(self, block: Any, first: Any, count: Any) -> None:
        if stores := self._stores_after(len(self.passes)):
            with T.serial(count) as offset, self._each_cell(block, first + offset) as (_, element):
                element.store(stores)

    def _store_rows(self, block: Any) -> None:
        if stores := [store for store in self.body.program.stores if not self._spans_columns(store[0])]:
            with T.Parallel(self.loops.tile.rows) as i:
                self._element(block, i).store(stores)

    def _reduce(self, done: int, block: Any, first: Any, count: Any) -> dict[int, Any]:
        """Makes the next pass over `count` pieces, and gives its reductions' fragments."""
        along, is_one_piece = self.loops.columns[-1], known_value(count) == 1
        running = {number: _Running(self.steps[number], self.loops, is_one_piece) for number in self.passes[done]}
        with T.serial(count) as offset:
            with self._each_cell(block, first + offset) as (cell, element):
                is_inside = element.at[along] < self.body.size(along.extent)
                for reduction in running.values():
                    term = element.value(reduction.step.operands[0])
                    reduction.terms[cell] = T.if_then_else(is_inside, term, _identity(reduction.step))
                element.store(self._stores_after(done))
            for reduction in running.values():
                reduction.add_terms()
        for reduction in running.values():
            (operand,) = reduction.step.operands
            is_costly = isinstance(source := self.steps[operand], Apply) and source.function in COSTLY
            if is_one_piece and is_costly and self.varies[operand]:
                self.kept[operand] = reduction.terms
        return {number: reduction.finish() for number, reduction in running.items()}

    def _keep_rows(self, done: int, block: Any) -> None:
        """Computes once for each row what its elements need of the pass that has just ended."""
        in_loops = (step for step, varies in zip(self.steps, self.varies, strict=True) if varies)
        needed = {n for step in in_loops for n in operands_of(step) if not self.varies[n] and self.after[n] == done}
        if fragments := {n: self._row_fragment(n) for n in sorted(needed - self.kept.keys())}:
            with T.Parallel(self.loops.tile.rows) as i:
                element = self._element(block, i)
                for number, fragment in fragments.items():
                    fragment[i] = element.value(number)
        self.kept |= fragments


class _Running:
    """A reduction that takes a tile of `terms` at a time."""

    def __init__(self, step: Reduce, loops: Loops, is_one_piece: bool) -> None:
        rows, self.step, self._dim = loops.tile.rows, step, 0 if loops.is_across else 1
        self.terms = T.alloc_fragment(loops.oriented(*loops.tile[:2]), step.dtype)
        self._total = T.alloc_fragment(rows, step.dtype)
        # The pieces' sums are added in float64, so that the error does not grow with the length of a row.
        self._is_long_sum = step.kind == "sum" and step.dtype == "float32" and not is_one_piece
        self._so_far = T.alloc_fragment(rows, "float64") if self._is_long_sum else self._total
        T.fill(self._so_far, _identity(step))

    def add_terms(self) -> None:
        T.reduce(self.terms, self._total, self.step.kind, self._dim, self._is_long_sum, nan_propagate=True)
        if self._is_long_sum:
            with T.Parallel(*self._total.shape) as i:
                self._so_far[i] = self._so_far[i] + self._total[i]

    def finish(self) -> Any:
        if self._is_long_sum:
            T.copy(self._so_far, self._total)
        return self._total


def _identity(step: Reduce) -> Any:
    if step.kind == "sum" or step.dtype == "bool":
        return T.cast(step.kind == "min", step.dtype)
    if is_float(step.dtype):
        return T.cast(math.inf if step.kind == "min" else -math.inf, step.dtype)
    return T.max_value(step.dtype) if step.kind == "min" else T.min_value(step.dtype)
