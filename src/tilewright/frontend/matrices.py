"""A tile operation's operands, for the operations that are spelled out element by element while tracing."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.frontend.buffers import Element, Slice, WholeBuffer
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.operands import Operand, matrix, region, squeezed
from tilewright.frontend.values import Value, as_index
from tilewright.ir import build
from tilewright.ir.expressions import Expr, static_shape
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Region


@dataclass(frozen=True, eq=False)
class Matrix:
    """Two axes of a tile, in either order."""

    whole: WholeBuffer
    box: Region

    @staticmethod
    def of(operation: str, operand: Operand, transposed: bool = False) -> Matrix:
        box = matrix(operation, operand, transposed)  # First, as it refuses what is no operand.
        return Matrix(operand.whole, box)

    def __str__(self) -> str:
        return f"{self.name} ({format_shape(self.box.shape)})"

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def dtype(self) -> dtype:
        return self.whole.dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = static_shape(self.box.shape) or ()
        return rows, columns

    @property
    def slice(self) -> Slice:
        return Slice(self.whole, self.box, {})

    @property
    def transposed(self) -> Matrix:
        return replace(self, box=self.box.permuted((1, 0)))

    def columns(self, start: Expr, count: int) -> Matrix:
        shape = (self.box.shape[0], build.index(count))
        return replace(self, box=replace(self.box, origin=self.box.indices((build.ZERO, start)), shape=shape))

    def __getitem__(self, position: tuple[Value | Expr, Value | Expr]) -> Element:
        indices = [at if isinstance(at, Expr) else as_index(at, "an index") for at in position]
        return Element(self.whole, self.box.indices(indices))


def element_at(operand: Operand, number: Value) -> Element:
    """An element of a buffer or slice, counting in row-major order."""
    box = squeezed(region("", operand))
    return Element(operand.whole, box.indices(build.unraveled(as_index(number, "an index"), box.shape)))
