"""Convolutions with narrow groups, their adjoints and their filters' gradients, in the layouts of `convolutions`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.gemm import launch_gemm
from tilewright.ops.narrow_groups import NarrowConvolution, first_channel
from tilewright.ops.splits import Split, split_k
from tilewright.ops.tiles import GpuTraits, Tile
from tilewright.ops.windows import Window
from tilewright.torch.backend.algebra import permute, reshape
from tilewright.torch.backend.indexing import Shape, hint
from tilewright.torch.backend.products import Factors, Finish, Operand, Plan, product_of
from tilewright.torch.backend.tensors import Tensor


class NarrowLaunch(NarrowConvolution):
    """Its coordinates are the image, the row, the column and the filter."""

    name: ClassVar[str] = "narrow_conv2d"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        self.launch(Left, Right, shape, finish)


@dataclass(frozen=True)
class NarrowFilterGradient:
    """It sums over the pixels. Its coordinates are the weight, counted through one filter, and the filter."""

    tile: Tile
    split: Split | None
    down: Window
    across: Window
    filter_shape: Shape
    """(height, width, channels / groups)"""
    run: int
    """How many weights share each load of the gradient."""

    name: ClassVar[str] = "narrow_conv2d_filter_gradient"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        (images, rows, columns, filters), tile, run = Right.shape, self.tile, self.run

        def multiply(acc: Any, _: Any, first_weight: Any, first_filter: Any, image: Any, row: Any, step: Any) -> None:
            with T.Parallel(tile.rows // run, tile.columns) as (i, j):
                totals = [T.alloc_var("float32", 0) for _ in range(run)]
                channel = first_channel(first_filter + j, Left, (*self.filter_shape, filters))
                with T.serial(step * tile.depth, T.min((step + 1) * tile.depth, columns)) as column:
                    gradient = T.float32(Right[image, row, column, first_filter + j])
                    for n, total in enumerate(totals):
                        r, s, k = T.index_to_coordinates(first_weight + i * run + n, self.filter_shape)
                        element = Left[image, self.down.position(row, r), self.across.position(column, s), channel + k]
                        total.store(T.fma(T.float32(element), gradient, total))
                for n, total in enumerate(totals):
                    acc[i * run + n, j] += total

        def store(acc: Any, _: Any, first_weight: Any, first_filter: Any) -> None:
            with T.Parallel(*acc.shape) as (i, j):
                finish(acc[i, j], first_weight + i, first_filter + j)

        steps = images, rows, T.ceildiv(columns, tile.depth)
        launch_gemm((1, *shape), steps, tile, self.split, "float32", multiply, store)


def _channels_last(x: Tensor) -> Operand:
    return Operand(x, x.shape, (3,))


def convolution(
    x: Tensor, w: Tensor, down: Window, across: Window, size: Shape, spacing: tuple[int, int] = (1, 1)
) -> Tensor:
    def plan(gpu: GpuTraits | None, _: bool) -> Plan:
        launch = NarrowLaunch(down, across, tiles.narrow_conv2d(bool(gpu), w.shape[-1]), spacing)
        return Plan(launch, _channels_last(x), _channels_last(w))

    return product_of((x.shape[0], *size, w.shape[-1]), Factors(x, w, plan))


def transposed_convolution(x: Tensor, w: Tensor, down: Window, across: Window, size: Shape, groups: int) -> Tensor:
    """The taps run backwards over an image whose pixels are a stride apart."""
    *taps, depth, filters = w.shape
    exchanged = permute(reshape(w, (*taps, depth, groups, filters // groups)), [0, 1, 4, 3, 2])
    up, back = (Window(1, -window.padding, -window.dilation) for window in (down, across))
    w = reshape(exchanged, (*taps, filters // groups, groups * depth))
    return convolution(x, w, up, back, size, (down.stride, across.stride))


def filter_gradient(x: Tensor, gradient: Tensor, down: Window, across: Window, filter_shape: Shape) -> Tensor:
    images, rows, columns, filters = map(hint, gradient.shape)
    shape = math.prod(filter_shape[1:]), filters

    def plan(gpu: GpuTraits | None, _: bool) -> Plan:
        tile, run = tiles.narrow_filter_gradient(bool(gpu), *shape)
        split = split_k(gpu, tile, (1, *shape), images * rows * -(-columns // tile.depth))
        launch = NarrowFilterGradient(tile, split, down, across, filter_shape[1:], run)
        return Plan(launch, _channels_last(x), _channels_last(gradient))

    return reshape(permute(product_of(shape, Factors(x, gradient, plan)), [1, 0]), filter_shape)
