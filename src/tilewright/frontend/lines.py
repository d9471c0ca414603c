"""An operand as lines along one of its axes, for the operations that are spelled out element by element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.loops import each_element
from tilewright.frontend.operands import Operand, all_axes, is_per_thread, region, squeezed, tile_region
from tilewright.frontend.values import Value, as_index, as_static_int, describe
from tilewright.ir import build
from tilewright.ir.expressions import static_shape
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Region

Row = tuple[Value, ...]
"""Picks a line: an index for each other axis whose extent is not 1."""


def axis_last(name: str, box: Region, dim: object) -> Region:
    """A region with one axis moved to the end, and the others dropped if their extent is 1."""
    axis, rank = as_static_int(dim, f"{name}'s `dim`"), len(box.origin)
    if -len(box.axes) <= axis < len(box.axes) and axis % rank not in box.axes:
        axis = box.axes[axis]  # It cannot mean an axis that a scalar picks, so it counts only the sliced ones.
    box = all_axes(box)
    if not -rank <= axis < rank:
        raise CompileError(f"{name}: {box.buffer.name} has {rank} axes, so `dim` cannot be {axis}")
    rows = squeezed(box.permuted([other for other in range(rank) if other != axis % rank]))
    return replace(box, axes=(*rows.axes, box.axes[axis]), shape=(*rows.shape, box.shape[axis]))


@dataclass(frozen=True)
class Lines:
    """Part of a tile or a tensor, as an operand of the operation `name`. Its lines run along the box's last axis."""

    name: str
    whole: WholeBuffer
    box: Region
    rows: tuple[int, ...]
    length: int

    @staticmethod
    def of(name: str, operand: Operand, dim: object) -> Lines:
        return Lines._along_last(name, operand, axis_last(name, _shared_region(name, operand), dim))

    @staticmethod
    def _along_last(name: str, operand: Operand, box: Region) -> Lines:
        *rows, length = static_shape(box.shape) or ()
        return Lines(name, operand.whole, box, tuple(rows), length)

    def beside(self, operand: Operand, length: int | None = None) -> Lines:
        """Another operand with the same rows, in the same order. Axes of extent 1 do not count."""
        box, place = squeezed(_shared_region(self.name, operand)), sum(x < self.box.axes[-1] for x in self.box.axes)
        if len(box.axes) <= len(self.rows):  # Its lines have one element, at an index that is always zero.
            found = Lines(self.name, operand.whole, box, static_shape(box.shape) or (), 1)
        else:
            order = sorted(range(len(box.axes)), key=lambda axis: axis == place)
            found = Lines._along_last(self.name, operand, box.permuted(order))
        if found.rows != self.rows or length not in (None, found.length):
            wanted = (*self.rows[:place], length or "k", *self.rows[place:])
            raise CompileError(f"{self.name}: {describe(operand)} should be {'×'.join(map(str, wanted))}")
        return found

    @property
    def dtype(self) -> Dtype:
        return self.whole.dtype

    def require_positions(self, count: int) -> None:
        stored = self.dtype.storage
        if not stored.is_integer or stored.limits[1] < count - 1:
            raise CompileError(f"{self.name}: {self.dtype} cannot hold positions up to {count - 1}", "Use T.int32.")

    def __getitem__(self, place: tuple[Row, Value]) -> Element:
        position = [as_index(index, "") for index in (*place[0], place[1])]
        return Element(self.whole, self.box.indices(position[: len(self.box.axes)]))

    def __setitem__(self, place: tuple[Row, Value], value: Value) -> None:
        self[place].store(value)


def _shared_region(name: str, operand: Operand) -> Region:
    box = region(name, operand)
    if is_per_thread(operand) or operand.whole.dtype.is_packed:
        raise CompileError(f"{name} cannot take {describe(operand)}", "T.copy it to a tile of 8 bits or more.")
    if not all(static_shape(box.shape) or [not box.shape]):
        raise CompileError(f"{name}: the shape {format_shape(box.shape)} must be known while compiling, and not empty")
    return tile_region(name, operand) if box.buffer.is_tile else box


def each_line(rows: Sequence[int], length: int) -> Iterator[tuple[Row, Value]]:
    """The body of a loop over this is recorded once, as a parallel loop over the lines and their positions."""
    with each_element([*map(build.index, (*rows, length))], serial=False) as position:
        *row, at = map(Value.index, position)
        yield tuple(row), at
