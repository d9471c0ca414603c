"""The operators that training needs, each a PyTorch custom operator whose backward is made of others."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright import ops
from tilewright.ops._norms import rms_norm_backward
from tilewright.ops._softmax import softmax_backward
from tilewright.torch.registration import define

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


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Any:
    """`ops.attention`. Where a gradient is wanted, it saves its result and its log-sum-exp."""
    if _wants_gradient(q, k, v):
        return _attention_with_lse(q, k, v, causal, scale)[0]
    return _attention(q, k, v, causal, scale)


def _attention_like(q: Any, _: Any, v: Any, *__: object) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    """The backward pass checks the saved result, so autograd need not forbid changing it in place."""
    (q, k, v, *ctx.options), (result, lse) = inputs, output
    ctx.mark_non_differentiable(lse)
    ctx.save_for_backward(q, k, v, result.data, lse)


def _attention_gradients(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    q, k, v, *saved = ctx.saved_tensors
    return *_attention_backward(grad, q, k, v, *ctx.options, *saved), None, None


_attention_backward = define(
    "tilewright::attention_backward",
    "(Tensor dout, Tensor q, Tensor k, Tensor v, bool causal, float? scale, Tensor? result=None, Tensor? lse=None)"
    " -> (Tensor, Tensor, Tensor)",
    lambda dout, q, k, v, causal, scale, result=None, lse=None: ops.attention_backward(
        dout, q, k, v, causal=causal, scale=scale, result=result, lse=lse
    ),
    lambda _, q, k, v, *__: (_like(q), _like(k), _like(v)),
)
_attention = define(
    "tilewright::attention",
    "(Tensor q, Tensor k, Tensor v, bool causal, float? scale) -> Tensor",
    lambda q, k, v, causal, scale: ops.attention(q, k, v, causal=causal, scale=scale),
    _attention_like,
    lambda grad, _, *args: (*_attention_backward(grad, *args), None, None),
)
_attention_with_lse = define(
    "tilewright::attention_with_lse",
    "(Tensor q, Tensor k, Tensor v, bool causal, float? scale) -> (Tensor, Tensor)",
    lambda q, k, v, causal, scale: ops.attention(q, k, v, causal=causal, scale=scale, return_lse=True),
    lambda q, *others: (_attention_like(q, *others), q.new_empty(q.shape[:-1], dtype=torch.float32)),
)
_attention_with_lse.register_autograd(_attention_gradients, setup_context=_save_attention)
