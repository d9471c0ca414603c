"""The few ways to define a tensor by others, in which every operation is written."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import tilewright.language as T
from tilewright.torch.backend import functions
from tilewright.torch.backend.indexing import ZERO, Index, Indices, Shape, Size, hint, reshaped, tidy
from tilewright.torch.backend.tensors import Apply, Constant, Position, Reader, Tensor


def view(x: Tensor, shape: Sequence[Size], locate: Callable[[Indices], Sequence[Index]]) -> Tensor:
    return Tensor(tuple(shape), x.dtype, (x,), lambda kernel, at: kernel.read(x, tuple(locate(at))), locate)


def copy(x: Tensor) -> Tensor:
    return Tensor(x.shape, x.dtype, (x,), lambda kernel, at: kernel.read(x, at))


def laid_out(x: Tensor, strides: Shape) -> Tensor:
    """A copy that has these strides if it is stored."""
    result = copy(x)
    result.eager_strides, result.needs_eager_strides = strides, True
    return result


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return view(x, shape, lambda at: reshaped(at, tuple(shape), x.shape))


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return view(x, [x.shape[dim] for dim in dims], lambda at: [at[dims.index(dim)] for dim in range(len(dims))])


def expand(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    lead = len(shape) - len(x.shape)
    # PyTorch guards on a size that it broadcasts, and may leave it written as an expression.
    is_kept = [size == full or hint(size) != 1 for size, full in zip(x.shape, shape[lead:], strict=True)]
    return view(x, shape, lambda at: [index if kept else ZERO for index, kept in zip(at[lead:], is_kept, strict=True)])


def window(x: Tensor, shape: Sequence[Size], starts: dict[int, Size], steps: dict[int, Size] | None = None) -> Tensor:
    """A slice, by dimension. What lies outside `x` has any value."""
    scales = steps or {}
    return view(x, shape, lambda at: [index * scales.get(dim, 1) + starts.get(dim, 0) for dim, index in enumerate(at)])


def constant(value: bool | int | float, dtype: str) -> Tensor:
    return Tensor((), dtype, (), lambda kernel, _: kernel.add(Constant(value, dtype, repr(value))))


def positions(shape: Shape, index: Callable[[Indices], Index]) -> Tensor:
    return Tensor(shape, "int64", (), lambda kernel, at: kernel.add(Position(index(at))))


def apply(function: Callable[..., Any], dtype: str, *operands: Tensor, **options: Any) -> Tensor:
    """The operands have one shape, or none."""
    shape = max((x.shape for x in operands), key=len)
    inputs = tuple(expand(x, shape) for x in operands)

    def element(kernel: Reader, at: Indices) -> int:
        return kernel.add(Apply(function, tuple(kernel.read(x, at) for x in inputs), dtype, tuple(options.items())))

    return Tensor(shape, dtype, inputs, element)


def convert(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else apply(functions.converted, dtype, x, to=dtype)


def reduction(kind: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    """The reduced dimensions stay, with a size of 1."""
    if not (reduced := [dim for dim in dims if x.shape[dim] != 1]):
        return x
    shape = tuple(1 if dim in reduced else size for dim, size in enumerate(x.shape))
    return Tensor(shape, x.dtype, (x,), lambda kernel, at: kernel.reduce(kind, x, at, reduced))


def overlay(base: Tensor, patch: Tensor, starts: dict[int, Size]) -> Tensor:
    """`base` with `patch` laid over it. Along the dimensions that have no start, they coincide."""
    moved = window(patch, base.shape, {dim: -start for dim, start in starts.items()})

    def element(kernel: Reader, at: Indices) -> int:
        tests = []
        for dim, start in starts.items():
            index, stop = at[dim], tidy(start + patch.shape[dim])
            if index.is_below(start) or index.is_at_least(stop):
                return kernel.read(base, at)
            for compare, edge, holds in ((operator.ge, start, index.is_at_least), (operator.lt, stop, index.is_below)):
                if not holds(edge):
                    sides = kernel.add(Position(index)), kernel.add(Position(ZERO + edge))
                    tests.append(kernel.add(Apply(compare, sides, "bool")))
        if not tests:
            return kernel.read(moved, at)
        inside = reduce(lambda a, b: kernel.add(Apply(operator.and_, (a, b), "bool")), tests)
        return kernel.add(Apply(T.if_then_else, (inside, kernel.read(moved, at), kernel.read(base, at)), base.dtype))

    return Tensor(base.shape, base.dtype, (base, moved), element)
