"""The operators that training needs, each a PyTorch custom operator whose backward is made of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright import ops
from tilewright.errors import ArgumentError
from tilewright.ops._conv2d import Pair
from tilewright.ops._norms import rms_norm_backward
from tilewright.ops._softmax import softmax_backward
from tilewright.ops.score_mod import TracedScoreMod, traced
from tilewright.ops.windows import Window
from tilewright.torch import autocast
from tilewright.torch.operators import Operator, is_unseen, keep_results, wants_gradient

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


def _like(tensor: Any, *_: object) -> Any:
    return tensor.new_empty(tensor.shape)


def _activated(operator: Operator, activation: str | None, *arguments: Any) -> Any:
    """Where a gradient is wanted, PyTorch applies the activation, as it needs what came before that."""
    if activation is not None and wants_gradient(*arguments) and activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation](operator.call(*arguments, None))
    return operator.call(*arguments, activation)


def _before_activation(operator: Operator, activation: str | None, grad: Any, *arguments: Any) -> Any:
    """The gradient there. `_activated` avoids this, but the registered operator may be called without it."""
    if activation is None:
        return grad
    before = operator.call(*arguments, None).detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(_ACTIVATIONS[activation](before), before, grad)[0]


def matmul(a: Any, b: Any, *, bias: Any = None, activation: str | None = None) -> Any:
    """`ops.matmul`."""
    if type(b) is ops.PackedWeight:
        return _packed_matmul(a, b, bias, activation)
    if autocast.is_on():
        a, b, bias = autocast.lowered(a, b, bias)
    return _activated(_matmul, activation, a, b, bias)


def _packed_matmul(a: Any, b: ops.PackedWeight, bias: Any, activation: str | None) -> Any:
    """The weight is no tensor, so no gradient passes. A dense one keeps its dtype, and only the result is lowered."""
    if not autocast.is_on() or autocast.dtype_for(a) is None:
        return ops.matmul(a, b, bias=bias, activation=activation)
    a, bias = autocast.lowered(a, bias) if b.bits else autocast.cast(torch.float32, a, bias)
    return autocast.lowered(ops.matmul(a, b, bias=bias, activation=activation))[0]


def _matmul_like(a: Any, b: Any, *_: object) -> Any:
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())
    return a.new_empty(shape, dtype=torch.int32 if a.dtype is torch.int8 else a.dtype)


def _matmul_gradients(grad: Any, _: None, a: Any, b: Any, bias: Any, activation: str | None) -> tuple[Any, ...]:
    grad = _before_activation(_matmul, activation, grad, a, b, bias)
    left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    grad = grad if b.dim() > 1 else grad[..., None]
    grad = grad if a.dim() > 1 else grad[..., None, :]
    da = db = None
    if a.requires_grad:
        da = _matmul.call(grad, right.mT, None, None).sum_to_size(left.shape).reshape(a.shape)
    if b.requires_grad:
        # For one matrix of weights, a batch is more rows, and no gradient is made for each of its members.
        rows, grads = (left.flatten(0, -2), grad.flatten(0, -2)) if right.dim() == 2 else (left, grad)
        db = _matmul.call(rows.mT, grads, None, None).sum_to_size(right.shape).reshape(b.shape).to(b.dtype)
    return da, db, None if bias is None else grad.sum_to_size(bias.shape), None


_matmul = Operator(
    "tilewright::matmul",
    "(Tensor a, Tensor b, Tensor? bias, str? activation) -> Tensor",
    lambda a, b, bias, activation: ops.matmul(a, b, bias=bias, activation=activation),
    _matmul_like,
    _matmul_gradients,
)


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    bias: Any = None,
    activation: str | None = None,
) -> Any:
    """`ops.conv2d`, on channels-last images."""
    if autocast.is_on():
        x, w, bias = autocast.lowered(x, w, bias)
    if is_unseen(x, w, bias):
        return _convolve(x, w, bias, stride, padding, dilation, groups, activation)
    return _activated(_conv2d, activation, x, w, bias, _pair(stride), _pair(padding), _pair(dilation), groups)


def _pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def _convolve(
    x: Any, w: Any, bias: Any, stride: Pair, padding: Pair, dilation: Pair, groups: int, activation: str | None
) -> Any:
    return ops.conv2d(
        x, w, bias=bias, stride=stride, padding=padding, dilation=dilation, groups=groups, activation=activation
    )


def _conv2d_like(x: Any, w: Any, _: Any, stride: Any, padding: Any, dilation: Any, *__: object) -> Any:
    size = map(Window.outputs, map(Window, stride, padding, dilation), x.shape[1:3], w.shape[:2])
    return x.new_empty((x.shape[0], *size, w.shape[3]))


def _conv2d_gradients(grad: Any, _: None, x: Any, w: Any, bias: Any, *options: Any) -> tuple[Any, ...]:
    """By PyTorch's operator, which the backend of `torch.compile` turns into kernels."""
    stride, padding, dilation, groups, activation = options
    grad = _before_activation(_conv2d, activation, grad, x, w, bias, *options[:-1])
    images, geometry = (image.permute(0, 3, 1, 2) for image in (grad, x)), (stride, padding, dilation, False, (0, 0))
    wanted = [x.requires_grad, w.requires_grad, False]
    dx, dw, _ = torch.ops.aten.convolution_backward(*images, w.permute(3, 2, 0, 1), None, *geometry, groups, wanted)
    return (
        dx.permute(0, 2, 3, 1) if x.requires_grad else None,
        dw.permute(2, 3, 1, 0) if w.requires_grad else None,
        None if bias is None else grad.sum((0, 1, 2)),
        *[None] * len(options),
    )


_conv2d = Operator(
    "tilewright::conv2d",
    "(Tensor x, Tensor w, Tensor? bias, int[2] stride, int[2] padding, int[2] dilation, int groups, str? activation)"
    " -> Tensor",
    _convolve,
    _conv2d_like,
    _conv2d_gradients,
)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """`ops.layer_norm`."""
    if autocast.is_on():
        x, weight, bias = autocast.widened_on_gpu(x, weight, bias)
    return _layer_norm.call(x, weight, bias, eps)


def rms_norm(x: Any, weight: Any, eps: float = 1e-5) -> Any:
    """`ops.rms_norm`."""
    if autocast.is_on():
        x, weight = autocast.widened_on_gpu(x, weight)
    return _rms_norm.call(x, weight, eps)


def _norm_gradients(centred: bool, grad: Any, x: Any, eps: float, *parameters: Any) -> tuple[Any, ...]:
    dx, *sums = _norm_backward.call(grad, x, parameters[0], eps, centred)
    return dx, *(None if given is None else found for given, found in zip(parameters, sums, strict=False)), None


_norm_backward = Operator(
    "tilewright::norm_backward",
    "(Tensor dy, Tensor x, Tensor? weight, float eps, bool centred) -> (Tensor, Tensor, Tensor)",
    lambda dy, x, weight, eps, centred: (ops.layer_norm_backward if centred else rms_norm_backward)(dy, x, weight, eps),
    lambda _, x, *__: (_like(x), x.new_empty(x.shape[-1:]), x.new_empty(x.shape[-1:])),
)
_layer_norm = Operator(
    "tilewright::layer_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    ops.layer_norm,
    _like,
    lambda grad, _, x, weight, bias, eps: _norm_gradients(True, grad, x, eps, weight, bias),
)
_rms_norm = Operator(
    "tilewright::rms_norm",
    "(Tensor x, Tensor? weight, float eps) -> Tensor",
    ops.rms_norm,
    _like,
    lambda grad, _, x, weight, eps: _norm_gradients(False, grad, x, eps, weight),
)


def softmax(x: Any) -> Any:
    """`ops.softmax`."""
    if autocast.is_on():
        (x,) = autocast.widened_on_gpu(x)
    return _softmax.call(x)


_softmax_backward = Operator("tilewright::softmax_backward", "(Tensor dy, Tensor y) -> Tensor", softmax_backward, _like)
_softmax = Operator(
    "tilewright::softmax",
    "(Tensor x) -> Tensor",
    ops.softmax,
    _like,
    lambda grad, y, _: _softmax_backward.call(grad, y),
    keep=keep_results,
)


def cross_entropy(logits: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    """`ops.cross_entropy`. It saves only its arguments."""
    return _cross_entropy.call(logits, labels, ignore_index, reduction)


_cross_entropy_backward = Operator(
    "tilewright::cross_entropy_backward",
    "(Tensor dloss, Tensor logits, Tensor labels, int ignore_index, str reduction) -> Tensor",
    lambda dloss, logits, labels, ignore_index, reduction: ops.cross_entropy_backward(
        dloss, logits, labels, ignore_index=ignore_index, reduction=reduction
    ),
    lambda _, logits, *__: _like(logits),
)
_cross_entropy = Operator(
    "tilewright::cross_entropy",
    "(Tensor logits, Tensor labels, int ignore_index, str reduction) -> Tensor",
    lambda logits, labels, ignore_index, reduction: ops.cross_entropy(
        logits, labels, ignore_index=ignore_index, reduction=reduction
    ),
    lambda logits, labels, _, reduction: logits.new_empty(
        labels.shape if reduction == "none" else (), dtype=torch.float32
    ),
    lambda grad, _, *args: (_cross_entropy_backward.call(grad, *args), None, None, None),
)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Any = None,
    query_offset: Any = None,
    key_lengths: Any = None,
    window: int | None = None,
    page_table: Any = None,
    score_mod: Callable[..., Any] | None = None,
) -> Any:
    """`ops.attention`. Where a gradient is wanted, it saves its result and its log-sum-exp."""
    if autocast.is_on():
        q, k, v = autocast.lowered(q, k, v)
    # A custom operator cannot take a function. It is traced once, so that both passes see the same numbers.
    mod = None if score_mod is None else traced(score_mod)
    if is_unseen(q, k, v, mask) if mod is None else not wants_gradient(q, k, v, mask, *mod.tables):
        return ops.attention(
            q,
            k,
            v,
            causal=causal,
            scale=scale,
            mask=mask,
            query_offset=query_offset,
            key_lengths=key_lengths,
            window=window,
            page_table=page_table,
            score_mod=mod,
        )
    offsets = (None, query_offset) if isinstance(query_offset, torch.Tensor) else (query_offset, None)
    arguments = q, k, v, causal, scale, mask, *offsets, key_lengths, window, page_table
    if mod is not None:
        # Dynamo refuses an autograd function that is given one tensor twice.
        inputs = [x.view_as(x) if isinstance(x, torch.Tensor) else x for x in (*arguments, *mod.tables)]
        return _AttentionWithScoreMod.apply(mod, *inputs)[0]
    return _attention_with_lse.call(*arguments)[0] if wants_gradient(q, k, v) else _attention.call(*arguments)


_MASKING = (
    "Tensor? mask=None, SymInt? query_offset=None, Tensor? query_offsets=None, Tensor? key_lengths=None,"
    " int? window=None, Tensor? page_table=None"
)


def _keywords(causal: bool, scale: float | None, *masking: Any) -> dict[str, Any]:
    """For `ops`, from an operator's arguments after `v`. PyTorch leaves out the last ones if they are None."""
    names = "mask", "query_offset", "query_offset", "key_lengths", "window", "page_table"
    given = {name: value for name, value in zip(names, masking, strict=False) if value is not None}
    return {"causal": causal, "scale": scale, **given}


def _attention_like(q: Any, _: Any, v: Any, *__: object) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _refuse_missing_gradients(keywords: dict[str, Any], *tables: Any) -> None:
    if "page_table" in keywords:
        raise ArgumentError("attention: there is no backward pass through `page_table`", "Gather the pages first.")
    if any(tensor is not None and tensor.requires_grad for tensor in (keywords.get("mask"), *tables)):
        raise ArgumentError("attention: it has no gradient for `mask` or a tensor in `score_mod`", "Detach that.")


def _attention_gradients(grad: Any, saved: Sequence[Any], *arguments: Any) -> tuple[Any, ...]:
    _refuse_missing_gradients(_keywords(*arguments[3:]))
    return *_attention_backward.call(grad, *arguments[:5], *saved, *arguments[5:]), *[None] * len(arguments[3:])


def _keep_attention(ctx: Any, output: tuple[Any, Any]) -> tuple[Any, Any]:
    """The backward pass checks the saved result, so autograd need not forbid changing it in place."""
    result, lse = output
    ctx.mark_non_differentiable(lse)
    return result.data, lse


_attention_backward = Operator(
    "tilewright::attention_backward",
    "(Tensor dout, Tensor q, Tensor k, Tensor v, bool causal, float? scale, Tensor? result=None, Tensor? lse=None,"
    f" {_MASKING}) -> (Tensor, Tensor, Tensor)",
    lambda dout, q, k, v, causal, scale, result=None, lse=None, *masking: ops.attention_backward(
        dout, q, k, v, result=result, lse=lse, **_keywords(causal, scale, *masking)
    ),
    lambda _, q, k, v, *__: (_like(q), _like(k), _like(v)),
)
_attention = Operator(
    "tilewright::attention",
    f"(Tensor q, Tensor k, Tensor v, bool causal, float? scale, {_MASKING}) -> Tensor",
    lambda q, k, v, *options: ops.attention(q, k, v, **_keywords(*options)),
    _attention_like,
    lambda grad, _, *arguments: _attention_gradients(grad, (None, None), *arguments),
)
_attention_with_lse = Operator(
    "tilewright::attention_with_lse",
    f"(Tensor q, Tensor k, Tensor v, bool causal, float? scale, {_MASKING}) -> (Tensor, Tensor)",
    lambda q, k, v, *options: ops.attention(q, k, v, return_lse=True, **_keywords(*options)),
    lambda q, *others: (_attention_like(q, *others), q.new_empty(q.shape[:-1], dtype=torch.float32)),
    lambda grads, saved, *arguments: _attention_gradients(grads[0], saved, *arguments),
    keep=_keep_attention,
)


class _AttentionWithScoreMod(torch.autograd.Function):  # type: ignore[misc]
    """Its inputs are the traced function, the operator's arguments, and the function's tensors."""

    @staticmethod
    def forward(ctx: Any, mod: TracedScoreMod, q: Any, k: Any, v: Any, *others: Any) -> Any:
        ctx.mod, ctx.keywords = mod, _keywords(*others[: len(others) - len(mod.tables)])
        output = ops.attention(q, k, v, score_mod=mod, return_lse=True, **ctx.keywords)
        # The other tensors are saved so that autograd notices if they change.
        tensors = [other for other in others if isinstance(other, torch.Tensor)]
        ctx.save_for_backward(q, k, v, *_keep_attention(ctx, output), *tensors)
        ctx.count = len(others)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any, _: Any) -> Any:
        q, k, v, result, lse, *_ = ctx.saved_tensors
        _refuse_missing_gradients(ctx.keywords, *ctx.mod.tables)
        gradients = ops.attention_backward(grad, q, k, v, score_mod=ctx.mod, result=result, lse=lse, **ctx.keywords)
        return None, *gradients, *[None] * ctx.count
