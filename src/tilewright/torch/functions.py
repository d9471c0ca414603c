"""The operators that training needs, each a PyTorch custom operator whose backward is made of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright import ops
from tilewright.errors import ArgumentError
from tilewright.ops._norms import rms_norm_backward
from tilewright.ops._softmax import softmax_backward
from tilewright.ops.score_mod import TracedScoreMod, traced
from tilewright.runtime.autograd import outside_dynamo
from tilewright.torch.registration import define, save_values, saved_values

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
_ACTIVATION_GRADIENTS = {
    "relu": lambda grad, x: grad * (x > 0),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}


def _like(tensor: Any, *_: object) -> Any:
    return tensor.new_empty(tensor.shape)


def _wants_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)


def matmul(a: Any, b: Any, *, bias: Any = None, activation: str | None = None) -> Any:
    """`ops.matmul`. Where a gradient is wanted, PyTorch applies the activation, as it needs what came before that."""
    if isinstance(b, ops.PackedWeight):  # It is no tensor, so PyTorch cannot see the call.
        return ops.matmul(a, b, bias=bias, activation=activation)
    if _wants_gradient(a, b, bias) and activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation](_matmul(a, b, bias, None))
    return _matmul(a, b, bias, activation)


def _matmul_like(a: Any, b: Any, *_: object) -> Any:
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())
    return a.new_empty(shape, dtype=torch.int32 if a.dtype is torch.int8 else a.dtype)


def _matmul_gradients(grad: Any, _: None, a: Any, b: Any, bias: Any, activation: str | None) -> tuple[Any, ...]:
    if activation is not None:  # Only a direct call of the registered operator gets here.
        grad = _ACTIVATION_GRADIENTS[activation](grad, _matmul(a, b, bias, None))
    left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    grad = grad if b.dim() > 1 else grad[..., None]
    grad = grad if a.dim() > 1 else grad[..., None, :]
    da = db = None
    if a.requires_grad:
        da = matmul(grad, right.mT).sum_to_size(left.shape).reshape(a.shape)
    if b.requires_grad:
        # For one matrix of weights, a batch is more rows, and no gradient is made for each of its members.
        rows, grads = (left.flatten(0, -2), grad.flatten(0, -2)) if right.dim() == 2 else (left, grad)
        db = matmul(rows.mT, grads).sum_to_size(right.shape).reshape(b.shape).to(b.dtype)
    return da, db, None if bias is None else grad.sum_to_size(bias.shape), None


_matmul = define(
    "tilewright::matmul",
    "(Tensor a, Tensor b, Tensor? bias, str? activation) -> Tensor",
    lambda a, b, bias, activation: ops.matmul(a, b, bias=bias, activation=activation),
    _matmul_like,
    _matmul_gradients,
)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """`ops.layer_norm`."""
    return _layer_norm(x, weight, bias, eps)


def rms_norm(x: Any, weight: Any, eps: float = 1e-5) -> Any:
    """`ops.rms_norm`."""
    return _rms_norm(x, weight, eps)


def _norm_gradients(centred: bool, grad: Any, x: Any, eps: float, *parameters: Any) -> tuple[Any, ...]:
    dx, *sums = _norm_backward(grad, x, parameters[0], eps, centred)
    return dx, *(None if given is None else found for given, found in zip(parameters, sums, strict=False)), None


_norm_backward = define(
    "tilewright::norm_backward",
    "(Tensor dy, Tensor x, Tensor? weight, float eps, bool centred) -> (Tensor, Tensor, Tensor)",
    lambda dy, x, weight, eps, centred: (ops.layer_norm_backward if centred else rms_norm_backward)(dy, x, weight, eps),
    lambda _, x, *__: (_like(x), x.new_empty(x.shape[-1:]), x.new_empty(x.shape[-1:])),
)
_layer_norm = define(
    "tilewright::layer_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    ops.layer_norm,
    _like,
    lambda grad, _, x, weight, bias, eps: _norm_gradients(True, grad, x, eps, weight, bias),
)
_rms_norm = define(
    "tilewright::rms_norm",
    "(Tensor x, Tensor? weight, float eps) -> Tensor",
    ops.rms_norm,
    _like,
    lambda grad, _, x, weight, eps: _norm_gradients(False, grad, x, eps, weight),
)


def softmax(x: Any) -> Any:
    """`ops.softmax`."""
    return _softmax(x)


_softmax_backward = define("tilewright::softmax_backward", "(Tensor dy, Tensor y) -> Tensor", softmax_backward, _like)
_softmax = define(
    "tilewright::softmax",
    "(Tensor x) -> Tensor",
    ops.softmax,
    _like,
    lambda grad, y, _: _softmax_backward(grad, y),
    keeps_result=True,
)


def cross_entropy(logits: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    """`ops.cross_entropy`. It saves only its arguments."""
    return _cross_entropy(logits, labels, ignore_index, reduction)


_cross_entropy_backward = define(
    "tilewright::cross_entropy_backward",
    "(Tensor dloss, Tensor logits, Tensor labels, int ignore_index, str reduction) -> Tensor",
    lambda dloss, logits, labels, ignore_index, reduction: ops.cross_entropy_backward(
        dloss, logits, labels, ignore_index=ignore_index, reduction=reduction
    ),
    lambda _, logits, *__: _like(logits),
)
_cross_entropy = define(
    "tilewright::cross_entropy",
    "(Tensor logits, Tensor labels, int ignore_index, str reduction) -> Tensor",
    lambda logits, labels, ignore_index, reduction: ops.cross_entropy(
        logits, labels, ignore_index=ignore_index, reduction=reduction
    ),
    lambda logits, labels, _, reduction: logits.new_empty(
        labels.shape if reduction == "none" else (), dtype=torch.float32
    ),
    lambda grad, _, *args: (_cross_entropy_backward(grad, *args), None, None, None),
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
    offsets = (None, query_offset) if isinstance(query_offset, torch.Tensor) else (query_offset, None)
    arguments = q, k, v, causal, scale, mask, *offsets, key_lengths, window, page_table
    if score_mod is not None:
        return _attention_with_score_mod(score_mod, *arguments)
    return _attention_with_lse(*arguments)[0] if _wants_gradient(q, k, v) else _attention(*arguments)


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
    return *_attention_backward(grad, *arguments[:5], *saved, *arguments[5:]), *[None] * len(arguments[3:])


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    """The backward pass checks the saved result, so autograd need not forbid changing it in place."""
    result, lse = output
    ctx.mark_non_differentiable(lse)
    save_values(ctx, [result.data, lse, *inputs])


def _gradients_from_saved(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    result, lse, *arguments = saved_values(ctx)
    return _attention_gradients(grad, (result, lse), *arguments)


_attention_backward = define(
    "tilewright::attention_backward",
    "(Tensor dout, Tensor q, Tensor k, Tensor v, bool causal, float? scale, Tensor? result=None, Tensor? lse=None,"
    f" {_MASKING}) -> (Tensor, Tensor, Tensor)",
    lambda dout, q, k, v, causal, scale, result=None, lse=None, *masking: ops.attention_backward(
        dout, q, k, v, result=result, lse=lse, **_keywords(causal, scale, *masking)
    ),
    lambda _, q, k, v, *__: (_like(q), _like(k), _like(v)),
)
_attention = define(
    "tilewright::attention",
    f"(Tensor q, Tensor k, Tensor v, bool causal, float? scale, {_MASKING}) -> Tensor",
    lambda q, k, v, *options: ops.attention(q, k, v, **_keywords(*options)),
    _attention_like,
    lambda grad, _, *arguments: _attention_gradients(grad, (None, None), *arguments),
)
_attention_with_lse = define(
    "tilewright::attention_with_lse",
    f"(Tensor q, Tensor k, Tensor v, bool causal, float? scale, {_MASKING}) -> (Tensor, Tensor)",
    lambda q, k, v, *options: ops.attention(q, k, v, return_lse=True, **_keywords(*options)),
    lambda q, *others: (_attention_like(q, *others), q.new_empty(q.shape[:-1], dtype=torch.float32)),
)
_attention_with_lse.register_autograd(_gradients_from_saved, setup_context=_save_attention)


@outside_dynamo
def _attention_with_score_mod(score_mod: Callable[..., Any], *arguments: Any) -> Any:
    """A custom operator cannot take a function. It is traced once, so that both passes see the same numbers."""
    mod = traced(score_mod)
    return _AttentionWithScoreMod.apply(mod, len(arguments), *arguments, *mod.tables)[0]


class _AttentionWithScoreMod(torch.autograd.Function):  # type: ignore[misc]
    """Its inputs are the `count` arguments of the operator, and then the function's tensors."""

    @staticmethod
    def forward(ctx: Any, mod: TracedScoreMod, count: int, *inputs: Any) -> Any:
        ctx.mod, ctx.count = mod, count
        output = ops.attention(*inputs[:3], score_mod=mod, return_lse=True, **_keywords(*inputs[3:count]))
        _save_attention(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any, _: Any) -> Any:
        result, lse, *inputs = saved_values(ctx)
        keywords = _keywords(*inputs[3 : ctx.count])
        _refuse_missing_gradients(keywords, *inputs[ctx.count :])
        gradients = ops.attention_backward(grad, *inputs[:3], score_mod=ctx.mod, result=result, lse=lse, **keywords)
        return None, None, *gradients, *[None] * len(inputs[3:])
