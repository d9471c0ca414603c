"""What the operators should give, in float64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def wide(array: Any) -> Any:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def gelu(x: Any) -> Any:
    return x * (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(np.float64)) / 2


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    hidden = np.triu(np.full((q.shape[2], k.shape[2]), -np.inf), 1) if causal else 0
    heads = (softmax(q[at] @ k[at].T / math.sqrt(q.shape[3]) + hidden) @ v[at] for at in np.ndindex(q.shape[:2]))
    return np.stack(list(heads)).reshape(q.shape)


def normalized(x: Any, centred: bool = True) -> tuple[Any, Any]:
    """Each row, and the factor that scaled it."""
    x = x - x.mean(-1, keepdims=True) * centred
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    return x * scale, scale


def layer_norm_backward(dy: Any, x: Any, weight: Any) -> tuple[Any, Any, Any]:
    (rows, scale), gradient = normalized(x), dy * weight
    dx = (gradient - gradient.mean(-1, keepdims=True) - rows * (gradient * rows).mean(-1, keepdims=True)) * scale
    return dx, (dy * rows).sum(0), dy.sum(0)


def conv2d(
    x: Any, w: Any, stride: tuple[int, int], padding: tuple[int, int], dilation: tuple[int, int], groups: int
) -> Any:
    padded = np.pad(x, [(0, 0), *((pad, pad) for pad in padding), (0, 0)])
    reach = [(taps - 1) * step + 1 for taps, step in zip(w.shape, dilation, strict=False)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups, 3), strict=True)
    return np.concatenate([np.tensordot(part, filters, ((4, 5, 3), (0, 1, 2))) for part, filters in pairs], -1)
