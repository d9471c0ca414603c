"""Keeps `interpolate` whole. AOTAutograd would write it as gathers and scatters, which PyTorch runs far more slowly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor
from torch.nn import functional

_OPERATORS = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    **{mode: f"upsample_{mode}{{}}d" for mode in ("linear", "bilinear", "bicubic", "trilinear")},
}
_SCHEMA = "(Tensor x, SymInt[] sizes, str mode, bool align_corners, float[]? scales) -> Tensor"


def keep_interpolations(module: Any) -> None:
    """In Dynamo's graphs. Tangents, and tensors of a subclass or of `torch.func`, would need rules of their own."""
    parts = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    called = {getattr(node.target, "__name__", None) for part in parts for node in part.graph.nodes}
    if "_enter_dual_level" in called or torch.autograd.forward_ad._current_level >= 0:
        return
    for part in parts:
        calls = part.graph.find_nodes(op="call_function", target=functional.interpolate)
        plain = [node for node in calls if isinstance(node.meta.get("example_value"), FakeTensor)]
        for node in plain:
            arguments = node.meta["example_value"].dtype, *node.args
            with part.graph.inserting_before(node):
                whole = part.graph.call_function(_interpolate, arguments, node.kwargs)
            whole.meta = node.meta
            node.replace_all_uses_with(whole)
            part.graph.erase_node(node)
        if plain:
            part.recompile()


def _interpolate(
    dtype: Any,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """`dtype` is the result's, which autocast may have chosen. Dynamo has checked the other arguments."""
    given = scale_factor if size is None else size
    numbers = list(given) if isinstance(given, Sequence) else [given] * (input.dim() - 2)
    if antialias or mode not in _OPERATORS or any(isinstance(x, torch.Tensor) for x in numbers):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    scales = list(map(float, numbers)) if size is None else None
    sizes = upsample_compute_output_size(input.shape, None, scales) if scales else numbers
    return _resize(input.to(dtype), sizes, mode, bool(align_corners), None if recompute_scale_factor else scales)


def _call(suffix: str, x: Any, shapes: list[Any], mode: str, align_corners: bool, scales: list[float] | None) -> Any:
    operator = getattr(torch.ops.aten, _OPERATORS[mode].format(x.dim() - 2) + suffix).default
    return operator(x, *shapes, *[align_corners] * ("nearest" not in mode), *(scales or ()))


def _empty_result(x: Any, sizes: Sequence[Any], *_: Any) -> Any:
    return torch.empty((*x.shape[:2], *sizes), dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _forward(x: Any, sizes: Sequence[int], *options: Any) -> Any:
    return _call("", x, [sizes], *options)


def _backward(gradient: Any, sizes: Sequence[int], *options: Any) -> Any:
    """`sizes` are those of the forward pass's input."""
    return _call("_backward", gradient, [gradient.shape[2:], (*gradient.shape[:2], *sizes)], *options)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, _, *ctx.options = inputs
    ctx.sizes = x.shape[2:]


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return _resize_backward(gradient, ctx.sizes, *ctx.options), None, *[None] * len(ctx.options)


_resize = torch.library.custom_op("tilewright::interpolate", _forward, mutates_args=(), schema=_SCHEMA)
_resize_backward = torch.library.custom_op(
    "tilewright::interpolate_backward", _backward, mutates_args=(), schema=_SCHEMA
)
_resize.register_fake(_empty_result)
_resize_backward.register_fake(_empty_result)
_resize.register_autograd(_gradients, setup_context=_save)

INTERPOLATIONS = torch.ops.tilewright.interpolate, torch.ops.tilewright.interpolate_backward
