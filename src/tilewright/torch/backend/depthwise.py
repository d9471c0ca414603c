"""Convolutions with a filter for each channel, their adjoints and their filters' gradients, on channels-last images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._conv2d import Window, launch_depthwise
from tilewright.ops.splits import split_k
from tilewright.ops.tiles import GpuTraits, Tile
from tilewright.torch.backend.algebra import permute, reshape
from tilewright.torch.backend.indexing import Shape, hint
from tilewright.torch.backend.products import Factors, Finish, Gemm, Operand, Plan, only_where, product_of
from tilewright.torch.backend.tensors import Tensor


@dataclass(frozen=True)
class Adjoint:
    """An axis of a transposed convolution, whose outputs are the positions that `window` reads."""

    window: Window

    @contextmanager
    def source(self, position: Any, tap: Any) -> Iterator[Any]:
        distance, stride = position - self.window.position(0, tap), self.window.stride
        with only_where([distance % stride == 0] if stride > 1 else []):
            yield distance // stride


@dataclass(frozen=True)
class Depthwise:
    """Its coordinates are the image, the row, the column and the channel."""

    down: Window | Adjoint
    across: Window | Adjoint
    tile: Tile

    name: ClassVar[str] = "depthwise_conv2d"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        launch_depthwise(Left, Right, shape, self.down, self.across, self.tile, finish)


@dataclass(frozen=True)
class FilterGradient(Gemm):
    """It sums over the pixels. Its coordinates are the tap and the channel."""

    down: Window
    across: Window
    filter_width: int
    run: int
    """How many taps share each load of the gradient."""

    name = "depthwise_conv2d_filter_gradient"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        (images, rows, columns, _), tile, run = Right.shape, self.tile, self.run

        def multiply(acc: Any, _: Any, first_tap: Any, first_channel: Any, image: Any, row: Any, step: Any) -> None:
            with T.Parallel(tile.rows // run, tile.columns) as (i, j):
                totals, channel = [T.alloc_var("float32", 0) for _ in range(run)], first_channel + j
                with T.serial(step * tile.depth, T.min((step + 1) * tile.depth, columns)) as column:
                    gradient = T.float32(Right[image, row, column, channel])
                    for n, total in enumerate(totals):
                        tap = first_tap + i * run + n
                        r, s = tap // self.filter_width, tap % self.filter_width
                        element = Left[image, self.down.position(row, r), self.across.position(column, s), channel]
                        total.store(T.fma(T.float32(element), gradient, total))
                for n, total in enumerate(totals):
                    acc[i * run + n, j] += total

        def store(acc: Any, _: Any, first_tap: Any, first_channel: Any) -> None:
            with T.Parallel(*acc.shape) as (i, j):
                finish(acc[i, j], first_tap + i, first_channel + j)

        self._launch((1, *shape), [images, rows, T.ceildiv(columns, tile.depth)], multiply, store)


def _by_channels(x: Tensor) -> Operand:
    return Operand(x, x.shape, (3,))


def convolution(x: Tensor, w: Tensor, down: Window | Adjoint, across: Window | Adjoint, size: Shape) -> Tensor:
    def plan(gpu: GpuTraits | None, _: bool) -> Plan:
        return Plan(Depthwise(down, across, tiles.depthwise(bool(gpu), x.shape[-1])), _by_channels(x), _by_channels(w))

    return product_of((x.shape[0], *size, x.shape[-1]), Factors(x, w, plan))


def filter_gradient(x: Tensor, gradient: Tensor, down: Window, across: Window, taps: Shape) -> Tensor:
    """The result is (channels, height, width, 1)."""
    (images, rows, columns, _), channels = map(hint, gradient.shape), x.shape[-1]
    shape = taps[0] * taps[1], channels

    def plan(gpu: GpuTraits | None, _: bool) -> Plan:
        tile, run = tiles.depthwise_filter_gradient(bool(gpu), *shape)
        split = split_k(gpu, tile, (1, *shape), images * rows * -(-columns // tile.depth))
        launch = FilterGradient(tile, split, None, down, across, taps[1], run)
        return Plan(launch, _by_channels(x), _by_channels(gradient))

    return reshape(permute(product_of(shape, Factors(x, gradient, plan)), [1, 0]), (channels, *taps, 1))
