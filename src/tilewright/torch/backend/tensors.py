"""Tensors that are known by how an element is computed, and the steps that compute one.

Nothing is stored until something needs memory. A kernel then reads its result at its own axes, which reads that
tensor's inputs in turn, down to tensors that have memory. That is all that fusion is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import tilewright.language as T
from tilewright.caching import cached_property
from tilewright.torch.backend.indexing import Index, Indices, Shape, Size, product, tidy

if TYPE_CHECKING:
    from tilewright.torch.backend.products import Factors


class UnsupportedError(Exception):
    """Why an operation is left to PyTorch."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


@dataclass(eq=False)
class Memory:
    shape: Shape
    strides: Shape
    dtype: str
    node: Any = None
    """What gives it in the graph that is being written."""
    constant: Any = None
    """The node of PyTorch's graph, if it depends on frozen weights alone."""

    @property
    def span(self) -> Size:
        return tidy(1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)))


class View(NamedTuple):
    memory: Memory
    shape: Shape
    strides: Shape
    offset: Size = 0


# The steps of a kernel refer to earlier ones by number.


@dataclass(frozen=True)
class Load:
    memory: Memory
    offset: Index


@dataclass(frozen=True)
class Constant:
    value: bool | int | float = field(compare=False)
    dtype: str
    spelling: str
    """Unlike the value, it tells -0 from 0, and a NaN's equals itself."""


@dataclass(frozen=True)
class Position:
    """An index as an int64."""

    index: Index


@dataclass(frozen=True)
class Apply:
    """A function of the kernel language, whose result is converted to `dtype`."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    dtype: str
    options: tuple[tuple[str, Any], ...] = ()

    def evaluate(self, value: Callable[[int], Any]) -> Any:
        return T.cast(self.function(*map(value, self.operands), **dict(self.options)), self.dtype)


@dataclass(frozen=True)
class Reduce:
    """The "sum", "max" or "min" over the kernel's columns."""

    kind: str
    operands: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Product:
    """An element of the kernel's GEMM or convolution."""

    at: Indices


Step = Load | Constant | Position | Apply | Reduce | Product


def operands_of(step: object) -> tuple[int, ...]:
    return step.operands if isinstance(step, Apply | Reduce) else ()


class Reader(Protocol):
    """A kernel that is being formed. Each method gives the number of a step."""

    def add(self, step: Step) -> int: ...

    def read(self, tensor: Tensor, at: Indices) -> int: ...

    def reduce(self, kind: str, source: Tensor, at: Indices, dims: Sequence[int]) -> int: ...


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    inputs: tuple[Tensor, ...] = ()
    element: Callable[[Reader, Indices], int] | None = None
    """None for one that the graph is given, or that is computed outside the kernels."""
    locate: Callable[[Indices], Sequence[Index]] | None = None
    """For a view, the position in its input of each of its own."""
    factors: Factors | None = None
    """Those of a GEMM or a convolution. They are read from memory, and so are not among its inputs."""

    # What the graph says of it.
    origin: Any = None
    """The node that it is, or is part of."""
    device: Any = None
    number: int = -1
    users: list[Tensor] = field(default_factory=list)
    eager_strides: Shape | None = None
    needs_eager_strides: bool = False
    """Whether PyTorch will see its memory."""
    reshapes: list[Tensor] = field(default_factory=list)
    """The views of it that only some strides allow. Those of eager mode are known to."""

    # How far the schedule has got with it.
    memory: Memory | None = None
    demands: int = 0
    """How many calls and results have yet to take it from memory."""
    was_read: bool = False

    @cached_property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def is_view(self) -> bool:
        return self.locate is not None

    @property
    def base(self) -> Tensor:
        return self.inputs[0].base if self.is_view else self

    def in_base(self, at: Indices) -> Indices:
        return self.inputs[0].in_base(tuple(self.locate(at))) if self.locate else at

    @property
    def is_demanded(self) -> bool:
        return self.demands > 0 or any(user.is_view and user.is_demanded for user in self.users)
