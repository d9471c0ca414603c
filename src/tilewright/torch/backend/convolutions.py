"""Convolutions, their adjoints and the gradients of their filters, as products. Images are channels-last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._conv2d import Geometry, gather_patches
from tilewright.ops.narrow_groups import is_narrow
from tilewright.ops.splits import split_k
from tilewright.ops.tiles import GpuTraits, Tile
from tilewright.ops.windows import Window
from tilewright.torch.backend import narrow_groups
from tilewright.torch.backend.algebra import constant, expand, laid_out, overlay, permute, reshape, view, window
from tilewright.torch.backend.indexing import Indices, Shape, Size, dense_strides, hint, offset_of, product, tidy
from tilewright.torch.backend.products import (
    Factors,
    Finish,
    Gemm,
    Operand,
    Panels,
    Plan,
    batched_matmul,
    nominal,
    only_where,
    product_of,
)
from tilewright.torch.backend.tensors import Tensor, require

ONLY_FILTERS = [False, True, False]
"""The `output_mask` with which PyTorch's `convolution_backward` is `filter_gradient`."""


@dataclass(frozen=True)
class Convolution(Gemm):
    """Its coordinates are the pixel, counted through the batch, and the filter."""

    geometry: Geometry

    name = "conv2d"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        tile, geometry = self.tile, self.geometry._replace(size=tuple(sizes))
        pixels, filters = shape[0], shape[1] // geometry.groups
        steps = [*geometry.taps, -(-geometry.depth // tile.depth)]

        def multiply(acc: Any, group: Any, pixel: Any, column: Any, r: Any, s: Any, step: Any) -> None:
            patches = gather_patches(Left, geometry, tile, group, pixel, r, s, step)
            if self.panels:
                self.panels.multiply(patches, Right, acc, group, column, (r * steps[1] + s) * steps[2] + step)
            else:
                self._multiply(patches, Right[r, s, step * tile.depth, group * filters + column], acc)

        def store(acc: Any, group: Any, pixel: Any, column: Any) -> None:
            with T.Parallel(*acc.shape) as (i, j), only_where([column + j < filters] if geometry.groups > 1 else []):
                finish(acc[i, j], pixel + i, group * filters + column + j)

        self._launch((geometry.groups, pixels, filters), steps, multiply, store)


@dataclass(frozen=True)
class FilterGradient(Gemm):
    """It sums over the pixels. Its coordinates are the filter, the tap, and the place in the tap's run."""

    geometry: Geometry

    name = "conv2d_filter_gradient"

    def __call__(self, Left: Any, Right: Any, shape: Sequence[Any], sizes: Sequence[Any], finish: Finish) -> None:
        tile, geometry = self.tile, self.geometry._replace(size=tuple(sizes))
        filters, taps = shape[0] // geometry.groups, shape[1]
        patch_tile = Tile(rows=tile.depth, columns=0, depth=tile.columns)

        def multiply(acc: Any, entry: Any, row: Any, column: Any, step: Any) -> None:
            group, r, s = T.index_to_coordinates(entry, (geometry.groups, *geometry.taps))
            gradients = T.alloc_shared((tile.depth, tile.rows), Right.dtype)
            T.copy(Right[step * tile.depth, group * filters + row], gradients)
            patches = gather_patches(Left, geometry, patch_tile, group, step * tile.depth, r, s, column // tile.columns)
            T.gemm(gradients, patches, acc, transpose_A=True)

        def store(acc: Any, entry: Any, row: Any, column: Any) -> None:
            with T.Parallel(*acc.shape) as (i, j), only_where([row + i < filters] if geometry.groups > 1 else []):
                finish(acc[i, j], entry // taps * filters + row + i, entry % taps, column + j)

        steps = [T.ceildiv(Right.shape[0], tile.depth)]
        self._launch((geometry.groups * taps, filters, geometry.run), steps, multiply, store)


def _is_pointwise(taps: Shape, down: Window, across: Window, groups: int) -> bool:
    """Each pixel is then its own patch, so that the image is a plain matrix."""
    return (*taps, groups) == (1, 1, 1) and down[:2] == across[:2] == (1, 0)


def convolution(x: Tensor, w: Tensor, down: Window, across: Window, size: Shape, groups: int) -> Tensor:
    """In the layouts of `ops.conv2d`, and in float32. `size` is the result's height and width."""
    images, filters = x.shape[0], w.shape[-1]
    shape, pixels = (images, *size, filters), product((images, *size))
    if _is_pointwise(w.shape[:2], down, across, groups) and size == x.shape[1:3]:
        return reshape(batched_matmul(x, w, 1, pixels, filters), shape)
    if is_narrow(groups, w.shape[2], filters // groups):
        return narrow_groups.convolution(x, w, down, across, size)
    factors = Factors(x, w, partial(_plan_convolution, x, w, down, across, size, groups), size)
    return product_of(shape, factors, lambda at: (offset_of(at[:3], dense_strides(shape[:3])), at[3]))


def _plan_convolution(
    x: Tensor, w: Tensor, down: Window, across: Window, size: Shape, groups: int, gpu: GpuTraits | None, may_pack: bool
) -> Plan:
    geometry = Geometry.of(not gpu, down, across, (0, 0), w.shape[:3], groups)
    images, pixels, filters = hint(x.shape[0]), hint(product(size)), w.shape[-1] // groups
    taps, element_bytes, panels = math.prod(geometry.taps), T.dtype(x.dtype).bytes, None
    tile = tiles.conv2d(gpu, images, pixels, filters, taps, geometry.depth, element_bytes)
    if may_pack:
        tile, width = tiles.in_panels(tile, nominal(product((x.shape[0], *size))), filters, element_bytes)
        panels = Panels((taps, geometry.depth, groups, filters), tile.depth, tile.columns, width)
    split = split_k(gpu, tile, (groups, images * pixels, filters), taps * -(-geometry.depth // tile.depth))
    right = Operand(w, (*geometry.taps, geometry.depth, w.shape[-1]), (2, 3))
    return Plan(Convolution(tile, split, panels, geometry), _in_rows(x), right, panels)


def _in_rows(x: Tensor) -> Operand:
    return Operand(x, (*x.shape[:2], tidy(x.shape[2] * x.shape[3])), (2,))


def filter_gradient(x: Tensor, gradient: Tensor, down: Window, across: Window, filter_shape: Shape) -> Tensor:
    """`filter_shape` and the result's shape are (filters, height, width, channels / groups)."""
    size, pixels, groups = gradient.shape[1:3], product(gradient.shape[:3]), x.shape[-1] // filter_shape[-1]
    filters = filter_shape[0]
    if _is_pointwise(filter_shape[1:3], down, across, groups) and size == x.shape[1:3]:
        by_filter = permute(reshape(gradient, (pixels, filters)), [1, 0])
        return reshape(batched_matmul(by_filter, x, 1, filters, x.shape[-1]), filter_shape)
    if is_narrow(groups, filter_shape[-1], filters // groups):
        return narrow_groups.filter_gradient(x, gradient, down, across, filter_shape)
    geometry = Geometry.of(False, down, across, (0, 0), filter_shape[1:], groups)
    taps = math.prod(geometry.taps)

    def plan(gpu: GpuTraits | None, _: bool) -> Plan:
        shape = groups * taps, filters // groups, geometry.run
        tile = tiles.matmul(gpu, *shape, nominal(pixels), T.dtype(x.dtype).bytes, False)
        if groups > 1 and not gpu:  # Rows past a group are the next one's, so the GEMM cannot be trimmed of them.
            tile = tile._replace(rows=tiles.even_split(filters // groups, tile.rows))
        launch = FilterGradient(tile, split_k(gpu, tile, shape, -(-hint(pixels) // tile.depth)), None, geometry)
        return Plan(launch, _in_rows(x), Operand(gradient, (pixels, filters), (0, 1)))

    return reshape(product_of((filters, taps, geometry.run), Factors(x, gradient, plan, size)), filter_shape)


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution, an output's phase is its padded position modulo the stride.

    The outputs of one phase are a plain convolution with every stride-th tap. These `phases` have as many `taps`, so
    they share one.
    """

    phases: range
    taps: int
    window: Window

    @classmethod
    def along(cls, window: Window, taps: int) -> Iterator[_Phases]:
        stride, padding, dilation = window
        fewest, longer = divmod(taps, stride)
        for phases, count in ((range(longer), fewest + 1), (range(longer, stride), fewest)):
            if phases and count:
                yield cls(phases, count, Window(1, (count - 1) * dilation - padding // stride, dilation))


def _periods(window: Window, outputs: Size) -> Size:
    """How many strides the outputs span."""
    return outputs if window.stride == 1 else -(-(outputs + window.padding % window.stride) // window.stride)


def transposed_convolution(x: Tensor, w: Tensor, down: Window, across: Window, size: Shape, groups: int) -> Tensor:
    """The adjoint of `convolution` with these filters."""
    images, (*taps, depth, filters) = x.shape[0], w.shape
    if is_narrow(groups, filters // groups, depth):
        return narrow_groups.transposed_convolution(x, w, down, across, size, groups)
    for along, length in zip((down, across), size, strict=True):
        if along.stride > 1:
            require(type(length) is int, "it is transposed, with a stride along a size that changes")
            require(along.dilation == 1, "it is transposed, strided and dilated")
    periods = _periods(down, size[0]), _periods(across, size[1])
    grid = images, periods[0], down.stride, periods[1], across.stride, groups, depth
    result, w = expand(constant(0.0, "float32"), grid), reshape(w, (*taps, depth, groups, filters // groups))
    for rows, columns in itertools.product(*map(_Phases.along, (down, across), taps)):

        def locate(at: Indices, rows: _Phases = rows, columns: _Phases = columns) -> Indices:
            r, s, source, group, row_phase, column_phase, channel = at
            r = (r * -1 + (rows.taps - 1)) * down.stride + row_phase + rows.phases.start
            s = (s * -1 + (columns.taps - 1)) * across.stride + column_phase + columns.phases.start
            return r, s, channel, group, source

        made = groups, len(rows.phases), len(columns.phases), depth
        shape = rows.taps, columns.taps, filters // groups
        flipped = reshape(view(w, (*shape, *made), locate), (*shape, math.prod(made)))
        if rows.taps * columns.taps > 1:  # No strides run backwards, so it is stored: let that be as the GEMM reads it.
            flipped = laid_out(flipped, dense_strides(flipped.shape))
        total = convolution(x, flipped, rows.window, columns.window, periods, groups)
        interleaved = permute(reshape(total, (images, *periods, *made)), [0, 1, 4, 2, 5, 3, 6])
        result = overlay(result, interleaved, {2: rows.phases.start, 4: columns.phases.start})
    whole = reshape(result, (images, tidy(periods[0] * down.stride), tidy(periods[1] * across.stride), groups * depth))
    starts = {1: down.padding % down.stride, 2: across.padding % across.stride}
    return window(whole, (images, *size, groups * depth), starts)
