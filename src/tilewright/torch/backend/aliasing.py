"""Keeps a graph that changes its inputs from calls whose inputs overlap in another way.

AOTAutograd removes the changes on the strength of the first call's overlaps, and Dynamo has no guard on those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors


def guard_overlaps(compiled: Callable[..., Any], module: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For such calls, Dynamo's own graph runs in eager mode."""
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [n for n, x in enumerate(example_inputs) if type(x) in (torch.Tensor, torch.nn.Parameter) and _is_flat(x)]
    if not (changed := {n for n in tensors if fakes[n] is not None and fakes[n]._version}):
        return compiled

    def overlaps(inputs: Sequence[Any]) -> set[tuple[int, int, int]]:
        """For each input that takes part in one: its position, the first in its storage, and its offset there."""
        addresses = [inputs[n].untyped_storage().data_ptr() for n in tensors]
        if len(set(addresses)) == len(addresses):
            return set()
        groups = defaultdict[int, list[int]](list)
        for n, address in zip(tensors, addresses, strict=True):
            groups[address].append(n)
        return {
            (group[member], group[0], inputs[group[member]].storage_offset())
            for group in groups.values()
            if len(group) > 1 and not changed.isdisjoint(group)
            for member in compute_overlapping_tensors([inputs[n] for n in group], symbolic=False)
        }

    expected = overlaps(example_inputs)
    return lambda *inputs: (compiled if overlaps(inputs) == expected else module)(*inputs)


def _is_flat(tensor: Any) -> bool:
    """Whether strides place its elements in one storage."""
    return bool(torch._C._has_storage(tensor)) and not tensor.is_nested
