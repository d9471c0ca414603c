"""Changes to AOTAutograd's graphs that no schedule could make."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

aten = torch.ops.aten

_VARYING = torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
_UNDECLARED_VIEWS = aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default
_IN_PLACE = {aten.index_copy.default: aten.index_copy_.default, aten.index_put.default: aten.index_put_.default}


def with_aliases(values: Iterable[Any]) -> set[Any]:
    """The nodes among these values, and those whose memory they may share."""
    found, waiting = set(), [node for node in values if isinstance(node, torch.fx.Node)]
    while waiting:
        found.add(node := waiting.pop())
        if node.target in (operator.getitem, *_UNDECLARED_VIEWS) or getattr(node.target, "is_view", False):
            waiting.append(node.args[0])
    return found


def is_pure(node: Any) -> bool:
    """Whether it gives the same tensors whenever it is given the same."""
    target, value = node.target, node.meta.get("val")
    if target is operator.getitem:
        return isinstance(value, torch.Tensor)
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    are_tensors = all(isinstance(x, torch.Tensor) for x in (value if isinstance(value, tuple | list) else [value]))
    return are_tensors and set(target.tags).isdisjoint(_VARYING) and not target._schema.is_mutable


def merge_equal_nodes(graph: Any) -> None:
    """PyTorch's own pass also merges some random draws, 0 with -0, and results that must not share memory."""
    returned, first = with_aliases(graph.output_node().all_input_nodes), dict[Any, Any]()
    for node in list(graph.nodes):
        if is_pure(node) and node not in returned:
            if (earlier := first.setdefault((node.target, repr((node.args, node.kwargs))), node)) is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def update_in_place(graph: Any, changed: Sequence[int]) -> None:
    """Writes a few rows of a cache where it lies, which saves two copies of all of it.

    The graph's first results are the new values of the `changed` inputs.
    """
    inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    returned = with_aliases(results[len(changed) :])
    for position, update in zip(changed, results, strict=False):
        if update.target in _IN_PLACE and update not in returned:
            old, *others = update.args
            if old is inputs[position] and list(old.users) == [update] and old not in others:
                update.target = _IN_PLACE[update.target]
