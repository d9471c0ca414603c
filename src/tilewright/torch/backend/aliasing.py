"""Keeps a graph that changes its inputs from calls whose inputs overlap in another way.

AOTAutograd removes the changes on the strength of the first call's overlaps, and Dynamo guards few of those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors


def changed_arguments(graph: Any, changed: Sequence[int]) -> set[int]:
    """The positions in Dynamo's graph of these inputs of AOTAutograd's. One stands for all that it has merged."""
    inputs = graph.find_nodes(op="placeholder")
    origins = (getattr(origin := inputs[n].meta["desc"], "base_of", origin) for n in changed)
    return {origin.idx for origin in origins if hasattr(origin, "idx")}


def guard_overlaps(
    compiled: Callable[..., Any], module: Any, example_inputs: Sequence[Any], changed: Set[int]
) -> Callable[..., Any]:
    """For such calls, Dynamo's own graph runs in eager mode."""
    if not changed:
        return compiled
    tensors = [n for n, x in enumerate(example_inputs) if type(x) in (torch.Tensor, torch.nn.Parameter) and _is_flat(x)]

    def merged(inputs: Sequence[Any]) -> list[object]:
        """What AOTAutograd would fix of the inputs that it merges: all in a storage that changes, if any overlap."""
        addresses = [inputs[n].untyped_storage().data_ptr() for n in tensors]
        if len(set(addresses)) == len(addresses):
            return []
        groups = defaultdict[int, list[int]](list)
        for n, address in zip(tensors, addresses, strict=True):
            groups[address].append(n)
        return [
            [(n, _place(inputs[n])) for n in group]
            for group in groups.values()
            if not changed.isdisjoint(group) and compute_overlapping_tensors([inputs[n] for n in group], symbolic=False)
        ]

    expected = merged(example_inputs)
    return lambda *inputs: (compiled if merged(inputs) == expected else module)(*inputs)


def _is_flat(tensor: Any) -> bool:
    """Whether strides place its elements in one storage."""
    return bool(torch._C._has_storage(tensor)) and not tensor.is_nested


def _place(tensor: Any) -> object:
    """The graph takes its base, or else its whole storage."""
    base = tensor if tensor._base is None else tensor._base
    return tensor.storage_offset(), base.storage_offset(), base.shape, base.stride(), tensor.untyped_storage().nbytes()
