"""PyTorch's fused attention operators and FlexAttention, as calls of `ops.attention` and its backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Literal, get_args

import torch
from torch.nn.attention import flex_attention

from tilewright import ops
from tilewright.ops.dispatch import FLOATS
from tilewright.ops.functions import LOG2_E
from tilewright.torch.backend.graph import Graph
from tilewright.torch.backend.indexing import Size, tidy
from tilewright.torch.backend.lowering import arguments_of, spec_of
from tilewright.torch.backend.score_functions import ScoreFunction, masked_score_mod
from tilewright.torch.backend.tensors import Tensor, UnsupportedError, require

aten, higher_order = torch.ops.aten, torch.ops.higher_order


@dataclass
class Attention:
    """`run(target, results, *inputs, *sizes)` fills the operator's first results. An input may be None."""

    name: str
    run: Callable[..., None]
    result_count: int
    inputs: Sequence[Tensor | None]
    sizes: Sequence[Size] = ()


def _forward(target: str, results: tuple[Any, ...], tensors: Sequence[Any], **keywords: Any) -> None:
    has_lse = len(results) == 2
    ops.attention(*tensors, return_lse=has_lse, out=results if has_lse else results[0], target=target, **keywords)


def _backward(target: str, results: tuple[Any, ...], tensors: Sequence[Any], **keywords: Any) -> None:
    *others, result, lse = tensors
    ops.attention_backward(*others, result=result, lse=lse, out=results, target=target, **keywords)


_Results = Literal["result", "result and lse", "gradients"]
"""What a kernel can give of a node. On a GPU the log-sum-exp has a form that only PyTorch's backward pass knows."""


def _result_count(node: Any, q: Tensor, k: Tensor, scale: object, gives: _Results) -> int:
    """How many of a node's results are to be computed, if they can be."""
    require(q.dtype == k.dtype in FLOATS and q.shape[0] == k.shape[0], "it is in float64, or its batch is broadcast")
    require(isinstance(scale, int | float | None), "its scale varies")
    used, most = 1 + max(user.args[1] for user in node.users), 1 + get_args(_Results).index(gives)
    require(used <= most, "no kernel gives all of its results")
    count = most if gives == "gradients" else used
    for result in node.meta["val"][:count]:
        spec_of(result)
    return count


def _read_fused(gives: _Results, node: Any, graph: Graph) -> Attention:
    given = torch.fx.map_arg(arguments_of(node), graph.argument)
    q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask", given.get("attn_bias"))
    count = _result_count(node, q, k, given["scale"], gives)
    require(not given["dropout_p"], "it has dropout")
    require(gives != "result" or not given["is_causal"] or q.shape[2] == k.shape[2], "it is causal, and not square")
    keywords = {"scale": given["scale"], **({"causal": True, "query_offset": 0} if given["is_causal"] else {})}

    def run(target: str, results: tuple[Any, ...], mask: Any, *tensors: Any) -> None:
        (_backward if gives == "gradients" else _forward)(target, results, tensors, mask=mask, **keywords)

    if gives == "gradients":
        inputs = mask, given["grad_out"], q, k, v, given["out"], given["logsumexp"]
        return Attention("attention_backward", run, count, inputs)
    grouped = [_before_repeating_heads(x) for x in node.args[1:3]]
    if all(grouped) and len({tidy(x.meta["val"].shape[1]) for x in grouped}) == 1:
        k, v = map(graph.argument, grouped)
    return Attention("attention", run, count, (mask, q, k, v))


def _before_repeating_heads(node: Any) -> Any:
    """`x`, if the node is `x[:, :, None].expand(...).reshape(...)`, as models write grouped heads; or else None."""
    chain = [node]
    for targets in ((aten.view, aten._unsafe_view), (aten.clone,), (aten.expand,), (aten.unsqueeze,)):
        if getattr(chain[-1].target, "overloadpacket", None) not in targets:
            return None
        chain.append(chain[-1].args[0])
    repeated, _, expanded, single, own = (tuple(map(tidy, x.meta["val"].shape)) for x in chain)
    is_by_head = len(own) == 4 and single == (*own[:2], 1, *own[2:]) and (*expanded[:2], *expanded[3:]) == own
    return chain[-1] if is_by_head and (repeated[0], *repeated[2:]) == (own[0], *own[2:]) else None


def _read_flex(node: Any, graph: Graph) -> Attention:
    """Its log-sum-exp is to base 2, so that either pass may be PyTorch's."""
    is_backward = node.target is higher_order.flex_attention_backward
    *front, block_mask, scale, _, score_captures, mask_captures = node.args
    if is_backward:
        q, k, v, result, lse, gradient, lse_gradient, score_graph, _ = front
        require(gradient is not None and lse_gradient is None, "its log-sum-exp has a gradient")
    else:
        q, k, v, score_graph = front
    tensors = list(map(graph.argument, (gradient, q, k, v, result, lse) if is_backward else (q, k, v)))
    count = _result_count(
        node, graph.argument(q), graph.argument(k), scale, "gradients" if is_backward else "result and lse"
    )
    score, mask = (
        ScoreFunction(attrgetter(x.target)(node.graph.owning_module).graph, torch.fx.map_arg(captures, graph.argument))
        for x, captures in ((score_graph, score_captures), (block_mask[-1], mask_captures))
    )
    blocks, block_shape = torch.fx.map_arg((block_mask[2:6], block_mask[-3:-1]), graph.argument)

    def run(target: str, results: tuple[Any, ...], *values: Any) -> None:
        lists, own, captured = values[:4], list(values[4 : 4 + len(tensors)]), values[4 + len(tensors) : -2]
        queries, keys = own[1:3] if is_backward else own[:2]
        shown = _shown_by_blocks(lists, values[-2:], queries.shape[2], keys.shape[2])
        keywords = {"scale": scale, "mask": shown, "score_mod": masked_score_mod(score, mask, captured)}
        if is_backward:
            _backward(target, results, [*own[:-1], own[-1] * math.log(2)], **keywords)
            return
        _forward(target, results, own, **keywords)
        for logarithm in results[1:]:
            logarithm *= LOG2_E

    inputs, sizes = (*blocks, *tensors, *score.tables, *mask.tables), (*score.sizes, *mask.sizes, *block_shape)
    return Attention("attention_backward" if is_backward else "attention", run, count, inputs, sizes)


def _shown_by_blocks(lists: Sequence[Any], block_shape: Sequence[int], queries: int, keys: int) -> Any:
    """A `BlockMask`'s partial and full blocks as a boolean for each score, or None where no mask was given."""
    if min(block_shape) >= flex_attention._LARGE_SPARSE_BLOCK_SIZE:
        return None
    device, columns = lists[0].device, -(-keys // block_shape[1])
    is_shown = torch.zeros((*lists[0].shape, columns + 1), dtype=torch.bool, device=device)
    for counts, numbers in (lists[:2], lists[2:]):
        if counts is not None:
            is_listed = torch.arange(numbers.shape[-1], device=device) < counts[..., None]
            is_shown.scatter_(-1, torch.where(is_listed, numbers.clamp(0, columns), columns).long(), True)
    down, across = (
        torch.arange(n, device=device) // size for n, size in zip((queries, keys), block_shape, strict=True)
    )
    return is_shown.index_select(-1, across).index_select(-2, down)


_READERS: dict[Any, Callable[[Any, Graph], Attention]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: partial(_read_fused, "result and lse"),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: partial(_read_fused, "gradients"),
    aten._scaled_dot_product_flash_attention.default: partial(_read_fused, "result"),
    aten._scaled_dot_product_efficient_attention.default: partial(_read_fused, "result"),
    aten._scaled_dot_product_cudnn_attention.default: partial(_read_fused, "result"),
    higher_order.flex_attention: _read_flex,
    higher_order.flex_attention_backward: _read_flex,
}


def find_attentions(graph: Graph) -> dict[Any, Attention]:
    found = {}
    for node in [node for node in graph.refusals if node.target in _READERS]:
        try:
            found[node] = _READERS[node.target](node, graph)
        except UnsupportedError as reason:
            graph.refusals[node] = str(reason)
    return found


@torch.compiler.substitute_in_graph(flex_attention._validate_device)  # type: ignore[untyped-decorator]
def _accept_device(query: Any, key: Any, value: Any) -> None:
    """Before any backend is asked, PyTorch would refuse gradients on a CPU, for which it has no kernel of its own."""
