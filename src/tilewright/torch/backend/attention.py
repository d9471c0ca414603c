"""PyTorch's fused attention operators, as calls of `ops.attention` and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import ops
from tilewright.ops.dispatch import FLOATS
from tilewright.torch.backend.lowering import arguments_of, spec_of
from tilewright.torch.backend.tensors import Tensor, UnsupportedError

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_ON_GPUS = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
"""Their other results are in forms that only their own backward passes know."""

OPERATORS = frozenset({_FORWARD, _BACKWARD, *_ON_GPUS})


@dataclass
class Attention:
    """`run(target, results, *inputs)` fills the operator's first results. Any input may be None."""

    name: str
    run: Callable[..., None]
    inputs: Sequence[Tensor | None]
    result_count: int


def read(node: Any, value: Callable[[Any], Any]) -> Attention:
    given = torch.fx.map_arg(arguments_of(node), value)
    q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask", given.get("attn_bias"))
    last_used = max(user.args[1] for user in node.users)
    if given["dropout_p"] or not isinstance(given["scale"], int | float | None):
        raise UnsupportedError("it has dropout, or a scale that varies")
    if not {q.dtype, mask.dtype if mask else q.dtype} <= {*FLOATS} or q.shape[0] != k.shape[0]:
        raise UnsupportedError("it is in float64, or its batch is broadcast")
    if node.target in _ON_GPUS and (last_used or (given["is_causal"] and q.shape[2] != k.shape[2])):
        raise UnsupportedError("its backward pass is PyTorch's, or it is causal and not square")
    keywords = {"scale": given["scale"], **({"causal": True, "query_offset": 0} if given["is_causal"] else {})}
    count = 3 if node.target is _BACKWARD else 1 + last_used
    for result in node.meta["val"][:count]:
        spec_of(result)

    def forward(target: str | None, results: tuple[Any, ...], mask: Any, *tensors: Any) -> None:
        out = results if count == 2 else results[0]
        ops.attention(*tensors, mask=mask, return_lse=count == 2, out=out, target=target, **keywords)

    def backward(target: str | None, results: tuple[Any, ...], mask: Any, result: Any, lse: Any, *tensors: Any) -> None:
        ops.attention_backward(*tensors, mask=mask, result=result, lse=lse, out=results, target=target, **keywords)

    if node.target is _BACKWARD:
        inputs = mask, given["out"], given["logsumexp"], given["grad_out"], q, k, v
        return Attention("attention_backward", backward, inputs, count)
    return Attention("attention", forward, (mask, q, k, v), count)
