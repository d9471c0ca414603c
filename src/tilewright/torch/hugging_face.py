"""Our attention as one of the implementations that the models of transformers choose among."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

import tilewright.language as T
from tilewright.errors import ArgumentError
from tilewright.torch.functions import attention
from tilewright.torch.operators import wants_gradient

_NAME = "tilewright"
_SINKS = ("s_aux", "sinks")
_NEEDS_OWN_KERNEL = ("indices", "block_indices", "cache")
"""Keywords for sparse or paged attention. A model that gives one leaves it out of the mask."""


def register_with_transformers() -> str:
    """Makes `attn_implementation="tilewright"` a choice for every model, and gives that name."""
    import transformers

    torch.compiler.assume_constant_result(_is_written_for_sdpa)  # It imports Dynamo, so it is no decorator.
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, _make_mask)
    return _NAME


def _make_mask(*, q_length: int, kv_length: int, config: Any = None, **keywords: Any) -> Any:
    """A boolean mask or None, as for PyTorch's fused attention. A model that cannot take those gets eager's floats."""
    from transformers import masking_utils

    if not _is_written_for_sdpa(type(config)):
        keywords["allow_is_bidirectional_skip"] = False
        return masking_utils.eager_mask(q_length=q_length, kv_length=kv_length, config=config, **keywords)
    if q_length != 1 and q_length != kv_length:  # With no mask, `_attend` takes the queries for the last positions.
        keywords["allow_is_causal_skip"] = False
    return masking_utils.sdpa_mask(q_length=q_length, kv_length=kv_length, config=config, **keywords)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> Any:
    """Gives the result as (batch, sequence, head, dim), and the weights if they are wanted."""
    for name in _NEEDS_OWN_KERNEL:
        if keywords.get(name) is not None:
            raise _refusal(module, f"`{name}`")
    is_written_for_sdpa = _is_written_for_sdpa(type(getattr(module, "config", None)))
    if is_causal is None:
        is_causal = getattr(module, "is_causal", is_written_for_sdpa)
    causal = bool(is_causal) and attention_mask is None and bool(query.shape[2] > 1)
    bias, cap = keywords.get("position_bias"), keywords.get("softcap")

    if lacking := _lacking(query, attention_mask, bias, dropout, keywords):
        if causal:
            queries, keys = query.shape[2], key.shape[2]
            attention_mask = query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
        return _hand_back(lacking, module, query, key, value, attention_mask, dropout, scaling, keywords)

    mask = attention_mask
    if bias is not None:
        mask = bias if mask is None else bias + _additive(mask, bias.dtype)
    batch = torch.broadcast_shapes(query.shape[:1], key.shape[:1])  # Learned queries may serve a whole batch.
    q, k, v = (x if x.shape[:1] == batch else x.expand(*batch, -1, -1, -1) for x in (query, key, value))
    offset = k.shape[2] - q.shape[2] if causal else None
    score_mod = None if cap is None else partial(_capped, cap)
    result = attention(q, k, v, causal=causal, scale=scaling, mask=mask, query_offset=offset, score_mod=score_mod)
    return result.transpose(1, 2).contiguous(), None


def _capped(cap: float, score: Any, *_: Any) -> Any:
    return cap * T.tanh(score / cap)


def _lacking(query: Any, mask: Any, bias: Any, dropout: float, keywords: dict[str, Any]) -> str:
    """What the call needs that our attention does not have, if anything."""
    if keywords.get("output_attentions"):
        return "`output_attentions`"
    if any(keywords.get(name) is not None for name in _SINKS):
        return "attention sinks"
    if wants_gradient(mask, bias):
        return "a gradient for its mask or bias"
    if query.dtype is torch.float64:
        return "float64"
    return "dropout" if dropout else ""


def _hand_back(
    lacking: str, module: Any, q: Any, k: Any, v: Any, mask: Any, dropout: float, scaling: Any, keywords: dict[str, Any]
) -> Any:
    """To the eager attention in the model's own file, which is what defines the model."""
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    eager = next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)
    if eager is None:
        raise _refusal(module, lacking)
    mask = None if mask is None else _additive(mask, q.dtype)
    return eager(module, q, k, v, mask, dropout=dropout, scaling=scaling, **keywords)


def _additive(mask: Any, dtype: Any) -> Any:
    if mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def _refusal(module: Any, lacking: str) -> ArgumentError:
    problem = f"{type(module).__name__} needs {lacking}, which Tilewright's attention does not have"
    return ArgumentError(problem, 'Use attn_implementation="eager".')


def _is_written_for_sdpa(config_type: type) -> bool:
    """Whether its models take boolean masks, and say themselves whether they are causal where there is none."""
    return _all_support_sdpa(config_type)  # Dynamo would look through a cache on this function.


@cache
def _all_support_sdpa(config_type: type) -> bool:
    """An older model has attention of its own, and adds whatever mask it is given to the scores."""
    from transformers import PreTrainedModel

    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_type]
    return bool(models) and all(model._supports_sdpa and model._can_set_attn_implementation() for model in models)


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
