"""The operators that AOTAutograd is to write in simpler ones. Each is here because kernels compute all of its parts."""

from __future__ import annotations

from functools import cache
from operator import attrgetter, ge
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn import functional

from tilewright.torch.backend.convolutions import ONLY_FILTERS

aten = torch.ops.aten

_MEAN = 1
"""Among a loss's reductions."""

_PYTORCHS = """
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _native_batch_norm_legit _native_batch_norm_legit_functional
    native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    threshold threshold_backward sigmoid_backward tanh_backward silu_backward leaky_relu leaky_relu_backward
    elu elu_backward hardtanh hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    softplus softplus_backward mish mish_backward glu glu_backward native_dropout_backward
    addcmul addcdiv masked_fill mse_loss mse_loss_backward sgn std.correction tril triu
    slice_backward select_backward stack pixel_shuffle pixel_unshuffle
"""


def _batch_norm_for_inference(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float) -> Any:
    """As one scale and one shift, which depend only on the weights."""
    working = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(working) + eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    per_channel = -1, *[1] * (x.dim() - 2)
    result = (x * scale.view(per_channel) + shift.view(per_channel)).to(x.dtype)
    return (result, x.new_empty(0), x.new_empty(0)) if x.is_cpu else (result, mean.to(working), scale)


def _convolution_backward(gradient: Any, x: Any, w: Any, _: Any, *options: Any) -> Any:
    """The input's gradient is the adjoint convolution. The filters' is this operator, asked for it alone."""
    *window, is_transposed, extra, groups, wanted = options
    zeros = [0] * (w.dim() - 2)
    stride, padding, dilation, extra = ([*numbers] * (len(zeros) // len(numbers)) for numbers in (*window, extra))
    is_filter_gradient = list(wanted) == ONLY_FILTERS and not is_transposed
    outgrows_input = is_transposed and any(map(ge, extra, stride))
    if is_filter_gradient or outgrows_input or w.dim() > 4:
        return NotImplemented
    images, of_images = (gradient, x) if is_transposed else (x, gradient)

    def of_input() -> Any:
        if is_transposed:
            return aten.convolution(gradient, w, None, *window, False, zeros, groups)
        axes = zip(x.shape[2:], gradient.shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
        unreached = [size + 2 * pad - (n - 1) * step - gap * (taps - 1) - 1 for size, n, taps, step, pad, gap in axes]
        return aten.convolution(gradient, w, None, *window, True, unreached, groups)

    def of_filters() -> Any:
        return aten.convolution_backward(of_images, images, w, None, *window, False, zeros, groups, ONLY_FILTERS)[1]

    def of_bias() -> Any:
        return gradient.sum([0, *range(2, gradient.dim())])

    parts = zip((of_input, of_filters, of_bias), wanted, strict=True)
    return tuple(make() if is_wanted else None for make, is_wanted in parts)


def _nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """By a comparison where PyTorch scatters, so that it fuses with the gradient of the softmax."""
    if x.dim() == 1:
        return NotImplemented
    per_class = -1, *[1] * (x.dim() - 2)
    classes = torch.arange(x.shape[1], device=x.device).view(per_class)
    slope = -(gradient / total if reduction == _MEAN else gradient).expand(target.shape).unsqueeze(1)
    slope = slope if weight is None else slope * weight.reshape(per_class)
    return torch.where((classes == target.unsqueeze(1)) & (classes != ignored), slope, 0).contiguous()


def _self_attention(x: Any, heads: int, qkv_weight: Any, qkv_bias: Any, weight: Any, bias: Any) -> Any:
    q, k, v = functional.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return functional.linear(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), weight, bias)


def _multi_head_attention(q: Any, k: Any, v: Any, width: int, heads: int, *others: Any) -> Any:
    """What `nn.MultiheadAttention` calls for inference. The arguments after the weights may be left out."""
    is_plain = len(others) > 5 and others[4] is None and not others[5]  # With no mask, and no weights returned.
    if not is_plain or q.is_nested or not (q is k is v):
        return NotImplemented
    return _self_attention(q, heads, *others[:4]), None


def _encoder_layer(x: Any, width: int, heads: int, *others: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls for inference."""
    attention, (uses_gelu, is_norm_first, eps), norms, dense = others[:4], others[4:7], others[7:11], others[11:15]
    if x.is_nested or any(mask is not None for mask in others[15:16]):
        return NotImplemented

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    def attend(x: Any) -> Any:
        return _self_attention(x, heads, *attention)

    for layer, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if is_norm_first:
            x = x + layer(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + layer(x), [width], weight, bias, eps)
    return x.contiguous()


@cache
def decompositions() -> dict[Any, Any]:
    operators = [attrgetter(name)(aten) for name in _PYTORCHS.split()]
    return {
        **get_decompositions(operators),
        aten._native_batch_norm_legit_no_training.default: _batch_norm_for_inference,
        aten.convolution_backward.default: _convolution_backward,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
