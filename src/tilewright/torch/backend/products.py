"""Matrix products: their tensors, and the launches that hand each sum to the rest of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.gemm import launch_gemm
from tilewright.ops.splits import Split, split_k
from tilewright.ops.tiles import GpuTraits, Tile
from tilewright.torch.backend.algebra import reshape
from tilewright.torch.backend.indexing import Indices, Shape, Size, hint, product
from tilewright.torch.backend.tensors import Product, Reader, Tensor, View

Finish = Callable[..., None]
"""Takes a sum and its coordinates, which may lie past the end of the result."""

_NOMINAL = 256
"""The least that a tile is chosen for, where a size changes between calls."""


def nominal(size: Size) -> int:
    return size if type(size) is int else max(hint(size), _NOMINAL)


class ProductLaunch(Protocol):
    """`shape` has the extents of its coordinates, and `sizes` are those of `Factors`."""

    name: ClassVar[str]

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None: ...


class Operand(NamedTuple):
    """A launch takes the tensor in this shape, with a stride of 1 along one of these dimensions."""

    tensor: Tensor
    shape: Shape
    contiguous: tuple[int, ...]


class Plan(NamedTuple):
    """With `pack`, the launch takes what that makes of the right operand."""

    launch: ProductLaunch
    left: Operand
    right: Operand
    pack: Panels | None = None


@dataclass
class Factors:
    left: Tensor
    right: Tensor
    plan: Callable[[GpuTraits | None, bool], Plan]
    """Takes the GPU, and whether the right factor may be packed."""
    sizes: Shape = ()
    """What the launch must know besides the shapes of its operands and its result."""
    planned: tuple[ProductLaunch, View, View] | None = None


@dataclass(frozen=True)
class Panels:
    """A right operand of (taps, K, groups, N), stored in the order in which blocks read it, and padded with zeros."""

    shape: tuple[int, int, int, int]
    depth: int
    columns: int
    width: int

    @property
    def stored_shape(self) -> Shape:
        taps, k, groups, n = self.shape
        return (
            groups,
            -(-n // self.columns),
            taps * -(-k // self.depth),
            self.columns // self.width,
            self.depth,
            self.width,
        )

    def __call__(self, weight: Any) -> Any:
        _, k, groups, n = self.shape
        padded = torch.nn.functional.pad(weight.reshape(self.shape), (0, -n % self.columns, 0, 0, 0, -k % self.depth))
        tiled = padded.reshape(self.stored_shape[2], self.depth, groups, -1, self.columns // self.width, self.width)
        return tiled.permute(2, 3, 0, 4, 1, 5).contiguous()

    def multiply(self, left: Any, Right: Any, acc: Any, group: Any, column: Any, step: Any) -> None:
        with T.serial(self.columns // self.width) as number:
            panel = T.alloc_shared((self.depth, self.width), Right.dtype)
            T.copy(Right[group, column // self.columns, step, number, 0, 0], panel)
            T.gemm(left, panel, acc[:, number * self.width : (number + 1) * self.width])


@dataclass(frozen=True)
class Gemm:
    """Its operands are (batch, M, K) and (batch, K, N), and its coordinates the batch entry, the row and the column."""

    tile: Tile
    split: Split | None
    panels: Panels | None

    name: ClassVar[str] = "matmul"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        tile = self.tile

        def multiply(acc: Any, entry: Any, row: Any, column: Any, step: Any) -> None:
            left = T.alloc_shared((tile.rows, tile.depth), Left.dtype)
            T.copy(Left[entry, row, step * tile.depth], left)
            if self.panels:
                self.panels.multiply(left, Right, acc, entry, column, step)
            else:
                self._multiply(left, Right[entry, step * tile.depth, column], acc)

        def store(acc: Any, entry: Any, row: Any, column: Any) -> None:
            with T.Parallel(*acc.shape) as (i, j):
                finish(acc[i, j], entry, row + i, column + j)

        self._launch(shape, [T.ceildiv(Left.shape[-1], tile.depth)], multiply, store)

    def _multiply(self, left: Any, corner: Any, acc: Any) -> None:
        right = T.alloc_shared((self.tile.depth, self.tile.columns), left.dtype)
        T.copy(corner, right)
        T.gemm(left, right, acc)

    def _launch(self, shape: Sequence[Any], steps: list[Any], multiply: Finish, store: Finish) -> None:
        launch_gemm(tuple(shape), steps, self.tile, self.split, "float32", multiply, store)


@contextmanager
def only_where(conditions: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as branches:
        for condition in conditions:
            branches.enter_context(T.If(condition))
            branches.enter_context(T.Then())
        yield


def product_of(shape: Shape, factors: Factors, coordinates: Callable[[Indices], Indices] = lambda at: at) -> Tensor:
    def element(kernel: Reader, at: Indices) -> int:
        return kernel.add(Product(coordinates(at)))

    return Tensor(shape, "float32", (), element, factors=factors)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices, or two batches of them, in float32."""
    shape = (*a.shape[:-1], b.shape[-1])
    return reshape(batched_matmul(a, b, product(shape[:-2]), *shape[-2:]), shape)


def batched_matmul(a: Tensor, b: Tensor, batch: Size, m: Size, n: Size) -> Tensor:
    """`a` and `b` may have any shapes that reshape to the launch's, with K as the last size of `a`."""
    k, element_bytes = a.shape[-1], T.dtype(a.dtype).bytes

    def plan(gpu: GpuTraits | None, may_pack: bool) -> Plan:
        rows, columns, depth, panels = nominal(m), nominal(n), nominal(k), None
        if may_pack and batch == 1 and type(n) is type(k) is int:
            tile, width = tiles.in_panels(Tile(0, 128, tiles.even_split(k, 256, 16)), rows, n, element_bytes)
            panels = Panels((1, k, 1, n), tile.depth, tile.columns, width)
        else:
            is_transposed = b.eager_strides is not None and b.eager_strides[-1] != 1
            tile = tiles.matmul(gpu, hint(batch), rows, columns, depth, element_bytes, is_transposed)
        split = split_k(gpu, tile, (hint(batch), hint(m), hint(n)), -(-hint(k) // tile.depth))
        left, right = Operand(a, (batch, m, k), (1, 2)), Operand(b, (batch, k, n), (1, 2))
        return Plan(Gemm(tile, split, panels), left, right, panels)

    return product_of((batch, m, n), Factors(a, b, plan))
