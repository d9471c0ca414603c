"""Defines the results of PyTorch's operators as tensors, where a kernel can compute them.

A rule takes the result's `Spec`, or a list of them, and then the operator's arguments in the schema's order. Every
result is rounded to its type as in eager mode, so a value does not depend on what is fused with it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import sympy
import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv

from tilewright.ops.dispatch import FLOATS
from tilewright.ops.windows import Window
from tilewright.runtime.arrays import dtype_name
from tilewright.torch.backend import algebra, convolutions, functions, pooling, products
from tilewright.torch.backend.algebra import apply, constant, convert, expand, overlay, permute, reshape, window
from tilewright.torch.backend.functions import is_float, working_type
from tilewright.torch.backend.indexing import ZERO, Shape, Size, hint, is_at_most, is_row_major, product, tidy
from tilewright.torch.backend.pooling import Pool
from tilewright.torch.backend.tensors import Tensor, UnsupportedError, require

aten, prims = torch.ops.aten, torch.ops.prims

_DTYPES = (*FLOATS, "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
_MOST_PARTS, _MOST_TAPS = 8, 25
"""Each part of a concatenation, and each tap of a pooling, is a load for every element."""

Rule = Callable[..., Any]
_SomeRule = TypeVar("_SomeRule", bound=Rule)
_RULES: dict[Any, Rule] = {}


class Spec(NamedTuple):
    shape: Shape
    dtype: str


def spec_of(value: Any) -> Spec:
    """That of a fake tensor which a kernel can take."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested or value.is_neg():
        raise UnsupportedError("it has a value that is no plain tensor")
    if value.device.type not in ("cpu", "cuda") or dtype_name(value.dtype) not in _DTYPES:
        raise UnsupportedError(f"it has a tensor of {dtype_name(value.dtype)} on {value.device.type}")
    if free_unbacked_symbols(value):
        raise UnsupportedError("a size depends on the data")
    shape = tuple(map(tidy, value.shape))
    if not all(map(hint, shape)):
        raise UnsupportedError("it has an empty tensor")
    return Spec(shape, dtype_name(value.dtype))


def arguments_of(node: Any) -> dict[str, Any]:
    """By name and in the schema's order, with the defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def rule_for(node: Any) -> Rule:
    target = node.target
    for key in (target, getattr(target, "overloadpacket", None)):
        if key in _RULES:
            return _RULES[key]
        if key in functions.ARITHMETIC or key in functions.COMPARISONS:
            return partial(_pointwise, node, key)
    raise UnsupportedError("no kernel does this")


def _rule(*targets: Any) -> Callable[[_SomeRule], _SomeRule]:
    def register(rule: _SomeRule) -> _SomeRule:
        _RULES.update(dict.fromkeys(targets, rule))
        return rule

    return register


def _number(value: Any, dtype: str) -> Tensor:
    """A Python number or a size."""
    if isinstance(value, sympy.Expr):
        return convert(algebra.positions((), lambda _: ZERO + value), dtype)
    require(isinstance(value, int | float), f"it has a {type(value).__name__} for a number")
    if dtype == "bool" or is_float(dtype):
        return constant(bool(value) if dtype == "bool" else float(value), dtype)
    limits = torch.iinfo(getattr(torch, dtype))
    require(limits.min <= value <= limits.max, f"{value} is no {dtype}")
    return constant(int(value), dtype)


# Pointwise operators.


def _pointwise(node: Any, key: Any, out: Spec, *values: Any) -> Tensor:
    arguments = dict(zip(arguments_of(node), values, strict=True))
    options = {name: value for name, value in arguments.items() if isinstance(value, str | None)}
    common, is_comparison = out.dtype, key in functions.COMPARISONS
    if is_comparison:
        fakes = torch.fx.map_arg(node.args, lambda argument: argument.meta["val"])
        common = dtype_name(elementwise_dtypes(*fakes, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1])
    if key in (aten.floor_divide, aten.remainder) or options.get("rounding_mode") or not is_float(common):
        _check_exact_arithmetic(key, common, values)

    def keeps_precision(name: str) -> bool:
        """Whether eager mode takes a lone number in float32 for 16-bit arithmetic. A CPU's does so only to scale."""
        return not node.meta["val"].is_cpu or (key in (aten.mul, aten.div) and name == "other")

    def operand(name: str, value: Any) -> Tensor:
        is_rounded = is_comparison or (isinstance(value, Tensor) and value.shape) or not keeps_precision(name)
        dtype = "bool" if name == "condition" else common if is_rounded else working_type(common)
        found = convert(value, dtype) if isinstance(value, Tensor) else _number(value, dtype)
        return expand(convert(found, working_type(dtype)), out.shape)

    operands = (operand(name, value) for name, value in arguments.items() if name not in options)
    return apply(
        (functions.COMPARISONS if is_comparison else functions.ARITHMETIC)[key], out.dtype, *operands, **options
    )


def _check_exact_arithmetic(key: Any, dtype: str, values: Sequence[Any]) -> None:
    if key in (aten.div, aten.floor_divide, aten.remainder):
        require(not is_float(dtype), "it rounds a quotient of floats")
        require(isinstance(values[1], int) and values[1], "its divisor may be zero, which is an error")
    elif key in (aten.pow, aten.pow.Tensor_Tensor):
        require(type(values[1]) is int and values[1] >= 0 and dtype != "bool", "it is a power of integers")


@_rule(aten.clone, aten._to_copy, prims.convert_element_type, aten.lift_fresh_copy)
def _convert(out: Spec, x: Tensor, *_: Any) -> Tensor:
    return convert(x, out.dtype)


@_rule(aten.copy.default)
def _copy(out: Spec, _: Tensor, source: Tensor, *__: Any) -> Tensor:
    return expand(convert(source, out.dtype), out.shape)


@_rule(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def _full(out: Spec, _: Any, value: Any, *__: Any) -> Tensor:
    return expand(_number(value, out.dtype), out.shape)


def _full_of(value: int) -> Rule:
    return lambda out, *_: _full(out, None, value)


_rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)(_full_of(0))
_rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(_full_of(1))
_rule(aten.scalar_tensor.default)(lambda out, value, *_: _full(out, None, value))
_rule(aten.new_full.default)(lambda out, _, __, value, *___: _full(out, None, value))


@_rule(aten.arange.start_step)
def _arange(out: Spec, start: Any, _: Any, step: Any, *__: Any) -> Tensor:
    if not isinstance(start, float) and not isinstance(step, float):
        return convert(algebra.positions(out.shape, lambda at: at[0] * step + start), out.dtype)
    require(is_float(out.dtype), "it counts integers in floats")
    count = convert(algebra.positions(out.shape, operator.itemgetter(0)), "float64")
    return apply(functions.ARITHMETIC[aten.add], out.dtype, _number(start, "float64"), count, _number(step, "float64"))


_rule(aten.arange.default)(lambda out, *_: _arange(out, 0, None, 1))
_rule(aten.arange.start)(lambda out, start, *_: _arange(out, start, None, 1))


# Views. `VIEWS` are those whose results share their argument's memory.


@_rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach)
def _reshape(out: Spec, x: Tensor, *_: Any) -> Tensor:
    result = reshape(x, out.shape)
    if [size for size in out.shape if size != 1] != [size for size in x.shape if size != 1]:
        x.base.reshapes.append(result)
    return result


@_rule(aten.as_strided.default)
def _as_strided(out: Spec, x: Tensor, _: Any, strides: Shape, offset: Size | None) -> Tensor:
    """Group norms and global pooling reshape in this way."""
    assert x.eager_strides is not None
    are_row_major = is_row_major(x.shape, x.eager_strides) and is_row_major(out.shape, strides)
    require(are_row_major and offset is None and x.count == product(out.shape), "it is no plain reshape")
    return _reshape(out, x)


@_rule(aten.permute)
def _permute(_: Spec, x: Tensor, dims: Sequence[int]) -> Tensor:
    return permute(x, [dim % len(dims) for dim in dims])


@_rule(aten.transpose.int, aten.t)
def _transpose(_: Spec, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


@_rule(aten.expand)
def _expand(out: Spec, x: Tensor, *_: Any) -> Tensor:
    return reshape(x, out.shape) if x.shape == out.shape else expand(x, out.shape)


def _from_front(index: Size | None, size: Size) -> Size:
    """A slice's start. PyTorch guards on its sign."""
    if index is None or hint(index) >= 0:
        return index or 0
    return tidy(index + size if is_at_most(-index, size) else sympy.Max(index + size, 0))


@_rule(aten.slice.Tensor)
def _slice(out: Spec, x: Tensor, dim: int, start: Size | None, _: Any, step: Size) -> Tensor:
    dim %= len(x.shape)
    return window(x, out.shape, {dim: _from_front(start, x.shape[dim])}, {dim: step})


@_rule(aten.select.int)
def _select(out: Spec, x: Tensor, dim: int, index: Size) -> Tensor:
    dim %= len(x.shape)
    chosen = ZERO + (index + x.shape[dim] if hint(index) < 0 else index)
    return algebra.view(x, out.shape, lambda at: (*at[:dim], chosen, *at[dim:]))


@_rule(aten.split.Tensor, aten.split_with_sizes)
def _split(outs: list[Spec], x: Tensor, _: Any, dim: int) -> list[Tensor]:
    dim %= len(x.shape)
    starts = itertools.accumulate((out.shape[dim] for out in outs), initial=0)
    return [window(x, out.shape, {dim: start}) for out, start in zip(outs, starts, strict=False)]


@_rule(aten.unbind.int)
def _unbind(outs: list[Spec], x: Tensor, dim: int) -> list[Tensor]:
    return [_select(out, x, dim, index) for index, out in enumerate(outs)]


VIEWS = frozenset({_reshape, _as_strided, _permute, _transpose, _expand, _slice, _select, _split, _unbind})


# Operators that move elements.


@_rule(aten.flip)
def _flip(out: Spec, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = [dim % len(x.shape) for dim in dims if x.shape]
    return window(x, out.shape, {dim: x.shape[dim] - 1 for dim in flipped}, dict.fromkeys(flipped, -1))


@_rule(aten.cat.default)
def _cat(out: Spec, parts: Sequence[Tensor], dim: int) -> Tensor:
    require(len(parts) <= _MOST_PARTS, f"it joins more than {_MOST_PARTS} tensors")
    dim %= len(out.shape)
    *others, last = (convert(part, out.dtype) for part in parts)
    *starts, end = itertools.accumulate((part.shape[dim] for part in others), initial=0)
    result = window(last, out.shape, {dim: -end})
    for part, start in zip(others, starts, strict=True):
        result = overlay(result, part, {dim: start})
    return result


@_rule(aten.repeat.default)
def _repeat(out: Spec, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    sizes = *[1] * (len(repeats) - len(x.shape)), *x.shape
    once = reshape(x, [n for size in sizes for n in (1, size)])
    return reshape(expand(once, tuple(itertools.chain(*zip(repeats, sizes, strict=True)))), out.shape)


@_rule(aten.roll)
def _roll(out: Spec, x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    require(dims and x.shape, "it rolls the flattened tensor")
    for shift, dim in zip(shifts, dims, strict=True):
        dim %= len(x.shape)
        require(type(shift) is type(x.shape[dim]) is int, "its shift or its length changes")
        start = shift % x.shape[dim]
        x = overlay(window(x, out.shape, {dim: x.shape[dim] - start}), x, {dim: start})
    return x


@_rule(aten.constant_pad_nd)
def _pad(out: Spec, x: Tensor, widths: Sequence[Size], value: Any) -> Tensor:
    starts = {len(x.shape) - 1 - place: before for place, before in enumerate(widths[::2])}
    return overlay(_full(out, None, value), x, starts)


@_rule(aten.slice_scatter.default)
def _slice_scatter(out: Spec, x: Tensor, patch: Tensor, dim: int, start: Size | None, _: Any, step: Size) -> Tensor:
    dim %= len(x.shape)
    first, patch = _from_front(start, x.shape[dim]), convert(patch, out.dtype)
    if step == 1:
        return overlay(x, patch, {dim: first})
    require(type(step) is type(first) is int, "its slice has a step, and a start or a step that changes")
    # `x` is cut into periods of one step, and the patch takes one place in each.
    lead, size, rest = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    periods = tidy(FloorDiv(size + step - 1, step))
    whole = window(x, (*lead, tidy(periods * step), *rest), {})
    base, places = reshape(whole, (*lead, periods, step, *rest)), reshape(patch, (*patch.shape[: dim + 1], 1, *rest))
    scattered = overlay(base, places, {dim: first // step, dim + 1: first % step})
    return window(reshape(scattered, whole.shape), out.shape, {})


@_rule(aten.select_scatter.default)
def _select_scatter(out: Spec, x: Tensor, patch: Tensor, dim: int, index: Size) -> Tensor:
    dim %= len(x.shape)
    return _slice_scatter(out, x, reshape(patch, (*x.shape[:dim], 1, *x.shape[dim + 1 :])), dim, index, None, 1)


# Reductions.


def _dims(x: Tensor, dims: Sequence[int] | int | None) -> list[int]:
    """No dimensions means all of them."""
    given = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(dim % len(x.shape) for dim in given if x.shape)


def _reduce(kind: str, out: Spec, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    kind = "max" if kind == "sum" and out.dtype == "bool" else kind
    source = convert(convert(x, out.dtype), working_type(out.dtype))
    return convert(reshape(algebra.reduction(kind, source, _dims(x, dims)), out.shape), out.dtype)


def _test(kind: str, out: Spec, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    require(dims not in ([], ()), "it reduces no dimension")
    return convert(_reduce(kind, out._replace(dtype="bool"), x, dims), out.dtype)


_rule(aten.sum.dim_IntList)(partial(_reduce, "sum"))
_rule(aten.sum.default)(lambda out, x, _: _reduce("sum", out, x))
_rule(aten.amax, aten.max.default)(partial(_reduce, "max"))
_rule(aten.amin, aten.min.default)(partial(_reduce, "min"))
_rule(aten.any)(partial(_test, "max"))
_rule(aten.all)(partial(_test, "min"))


def _average(x: Tensor, dims: list[int], correction: Any = 0) -> Tensor:
    """With the dimensions kept."""
    count = _number(product(x.shape[dim] for dim in dims), x.dtype)
    if correction:
        fewer = apply(operator.sub, x.dtype, count, _number(correction, x.dtype))
        count = apply(functions.maximum, x.dtype, fewer, _number(0, x.dtype))
    return apply(operator.truediv, x.dtype, algebra.reduction("sum", x, dims), count)


@_rule(aten.mean.dim)
def _mean(out: Spec, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    return convert(reshape(_average(convert(x, working_type(out.dtype)), _dims(x, dims)), out.shape), out.dtype)


_rule(aten.mean.default)(lambda out, x, _: _mean(out, x))


@_rule(aten.var_mean.correction)
def _var_mean(outs: list[Spec], x: Tensor, dims: Any, correction: Any, _: bool) -> list[Tensor]:
    """In two passes, so that a large mean costs no accuracy."""
    x, dims = convert(x, working_type(x.dtype)), _dims(x, dims)
    mean = _average(x, dims)
    deviation = apply(operator.sub, x.dtype, x, expand(mean, x.shape))
    squares = apply(operator.mul, x.dtype, deviation, deviation)
    variance = _average(squares, dims, 1 if correction is None else correction)
    return [convert(reshape(found, out.shape), out.dtype) for found, out in zip((variance, mean), outs, strict=True)]


_rule(aten.var.correction)(lambda out, *arguments: _var_mean([out, out], *arguments)[0])


# Pooling.


def _pair(values: Sequence[int], neutral: int) -> list[int]:
    require(all(type(value) is int for value in values), "its window is not constant")
    return list(values or [neutral]) * (2 // max(len(values), 1))


def _pools(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any = ()) -> list[Pool]:
    taps, windows = _pair(size, 1), map(Window, _pair(stride or size, 1), _pair(padding, 0), _pair(dilation, 1))
    require(is_float(x.dtype) and math.prod(taps) <= _MOST_TAPS, "it pools integers, or a large window")
    return list(map(Pool, (len(x.shape) - 2, len(x.shape) - 1), taps, windows))


@_rule(aten.max_pool2d_with_indices.default)
def _max_pool(outs: list[Spec], x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> list[Any]:
    """It gives no indices."""
    return [pooling.maximum(x, outs[0].shape, _pools(x, size, stride, padding, dilation)), None]


def _shares(pooled: Tensor, image: Shape, pools: list[Pool], includes_padding: bool, divisor: int | None) -> Tensor:
    """Each element over the divisor of its average."""
    counts = pooling.counts(image, pooled.shape, pools, includes_padding=includes_padding)
    by = _number(divisor, pooled.dtype) if divisor else convert(counts, pooled.dtype)
    return apply(operator.truediv, pooled.dtype, pooled, by)


@_rule(aten.avg_pool2d.default)
def _average_pool(out: Spec, x: Tensor, size: Any, stride: Any, padding: Any, _: bool, *counting: Any) -> Tensor:
    pools = _pools(x, size, stride, padding)
    total = pooling.total(convert(x, working_type(x.dtype)), out.shape, pools)
    return convert(_shares(total, x.shape, pools, *counting), out.dtype)


@_rule(aten.avg_pool2d_backward.default)
def _average_pool_gradient(
    out: Spec, gradient: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, _: bool, *counting: Any
) -> Tensor:
    pools = _pools(x, size, stride, padding)
    shares = _shares(convert(gradient, working_type(x.dtype)), x.shape, pools, *counting)
    return convert(pooling.spread(shares, x.shape, pools), out.dtype)


# Products.


def _biased(out: Spec, total: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return convert(total, out.dtype)
    return apply(operator.add, out.dtype, total, expand(convert(bias, "float32"), out.shape))


@_rule(aten.mm.default, aten.bmm.default)
def _matmul(out: Spec, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    require(a.dtype == b.dtype == out.dtype in FLOATS, f"it multiplies {a.dtype}")
    return _biased(out, products.matmul(a, b), bias)


@_rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(out: Spec, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    require(beta == alpha == 1, "it scales its terms")
    return _matmul(out, a, b, bias)


def _windows(x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any) -> tuple[Window, Window]:
    require(len(w.shape) <= 4, "it has three dimensions")
    require(x.dtype == w.dtype in FLOATS, f"it multiplies {x.dtype}")
    require(all(type(size) is int for size in (*w.shape, x.shape[1], groups)), "its filters have no constant shape")
    down, across = map(Window, _pair(stride, 1), _pair(padding, 0), _pair(dilation, 1))
    return down if len(w.shape) == 4 else Window(1, 0, 1), across


def _as_images(x: Tensor) -> Tensor:
    """Channels-last, and with one row if it has no height."""
    return permute(reshape(x, (*x.shape[:2], *(1, *x.shape[2:])[-2:])), [0, 2, 3, 1])


@_rule(aten.convolution.default)
def _convolution(out: Spec, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, _, groups = options
    windows, size = _windows(x, w, stride, padding, dilation, groups), (1, *out.shape[2:])[-2:]
    convolve = convolutions.transposed_convolution if is_transposed else convolutions.convolution
    total = convolve(_as_images(x), permute(_as_images(w), [1, 2, 3, 0]), *windows, size, groups)
    channels = bias and reshape(bias, (*bias.shape, *[1] * len(out.shape[2:])))
    return _biased(out, reshape(permute(total, [0, 3, 1, 2]), out.shape), channels)


@_rule(aten.convolution_backward.default)
def _filter_gradient(outs: list[Any], gradient: Tensor, x: Tensor, w: Tensor, _: Any, *options: Any) -> list[Any]:
    """Its decomposition takes the other gradients out of it."""
    stride, padding, dilation, is_transposed, _, groups, wanted = options
    windows = _windows(x, w, stride, padding, dilation, groups)
    require(not is_transposed, "it is transposed, with a long output padding")
    assert list(wanted) == convolutions.ONLY_FILTERS
    total = convolutions.filter_gradient(_as_images(x), _as_images(gradient), *windows, _as_images(w).shape)
    return [None, convert(reshape(permute(total, [0, 3, 1, 2]), w.shape), w.dtype), None]
