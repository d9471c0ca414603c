"""Pooling over the last two dimensions, as a pointwise function of shifted slices."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops.windows import Window
from tilewright.torch.backend import functions
from tilewright.torch.backend.algebra import apply, constant, expand, overlay, positions, reshape, window
from tilewright.torch.backend.indexing import ZERO, Shape, is_at_most, product, tidy
from tilewright.torch.backend.tensors import Tensor


class Pool(NamedTuple):
    """The pooling along one dimension."""

    dim: int
    taps: int
    window: Window


def _fold(combine: Callable[..., Any], padding: float, x: Tensor, pooled: Shape, pools: Sequence[Pool]) -> Tensor:
    """Combines the taps of each output in eager mode's order."""
    reach = (tidy((pooled[dim] - 1) * w.stride + w.dilation * (taps - 1) + 1) for dim, taps, w in pools)
    canvas = expand(constant(padding, x.dtype), (*pooled[:-2], *reach))
    padded = overlay(canvas, x, {pool.dim: pool.window.padding for pool in pools})
    corners = itertools.product(*([(dim, tap * w.dilation) for tap in range(taps)] for dim, taps, w in pools))
    strides = {pool.dim: pool.window.stride for pool in pools}
    return reduce(partial(apply, combine, x.dtype), (window(padded, pooled, dict(at), strides) for at in corners))


maximum = partial(_fold, functions.maximum, -math.inf)
total = partial(_fold, operator.add, 0.0)


def counts(image: Shape, pooled: Shape, pools: Sequence[Pool], *, includes_padding: bool) -> Tensor:
    """How many taps of each output lie in the image. They have no dilation."""

    def along(pool: Pool) -> Tensor:
        dim, taps, (stride, padding, _) = pool
        margin = padding if includes_padding else 0
        end = tidy(image[dim] + margin + padding)
        if margin == padding and is_at_most((pooled[dim] - 1) * stride + taps, end):
            return constant(taps, "int64")
        starts = positions(tuple(n if d == dim else 1 for d, n in enumerate(pooled)), lambda at: at[dim] * stride)
        return apply(_overlap, "int64", starts, positions((), lambda _: ZERO + end), taps=taps, begin=padding - margin)

    return apply(operator.mul, "int64", *(expand(along(pool), pooled) for pool in pools))


def _overlap(start: Any, end: Any, taps: int, begin: int) -> Any:
    return T.min(start + taps, end) - T.max(start, begin)


def spread(x: Tensor, image: Shape, pools: Sequence[Pool]) -> Tensor:
    """The adjoint of `total`, with no dilation.

    The padded image is cut into cells of one stride, and each output reaches a few of them.
    """
    (down, across), (*lead, height, width), zero = pools, x.shape, constant(0.0, x.dtype)
    rows, columns = ([min(w.stride, left) for left in range(taps, 0, -w.stride)] for _, taps, w in pools)
    grid = tidy(height + len(rows) - 1), down.window.stride, tidy(width + len(columns) - 1), across.window.stride
    canvas, cells = expand(zero, (*lead, *grid)), reshape(x, (*lead, height, 1, width, 1))
    terms = (
        overlay(canvas, expand(cells, (*lead, height, tall, width, wide)), dict(enumerate((r, 0, s, 0), len(lead))))
        for (r, tall), (s, wide) in itertools.product(enumerate(rows), enumerate(columns))
    )
    padded = reshape(
        reduce(partial(apply, operator.add, x.dtype), terms), (*lead, product(grid[:2]), product(grid[2:]))
    )
    return overlay(expand(zero, image), padded, {pool.dim: -pool.window.padding for pool in pools})
