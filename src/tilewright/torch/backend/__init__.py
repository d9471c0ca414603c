"""`torch.compile(model, backend="tilewright")`.

Dynamo and AOTAutograd give functional graphs of ATen's operators. `lowering` defines their results as tensors that have
no memory yet, `schedule` decides when each gets some, `fusion` forms the kernel that stores it, and `programs` builds
that kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tilewright.errors import ArgumentError
from tilewright.runtime.target import resolve_target
from tilewright.torch.backend.decompositions import decompositions
from tilewright.torch.backend.graph import with_aliases
from tilewright.torch.backend.report import GraphReport, reports
from tilewright.torch.backend.schedule import Saved, Schedule

__all__ = ["GraphReport", "compile_graph", "reports"]


def compile_graph(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """The backend. Its `options` are "freeze", to prepare the weights once for inference, and "target"."""
    settings = {"freeze": False, "target": None, **(options or {})}
    if mode is not None or len(settings) > 2 or not isinstance(settings["freeze"], bool):
        given = f"mode={mode!r}" if mode else f"options={options!r}"
        raise ArgumentError(
            f"the tilewright backend cannot take {given}", 'Its options are "freeze": True, and "target".'
        )
    target, saved = resolve_target(settings["target"]), Saved()

    def partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **keywords: Any) -> Any:
        saved.first = num_fwd_outputs
        return min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords)

    def compile_part(kind: str, part: Any, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        if kind == "inference":
            part.graph = fx_graph_cse(part.graph)  # The partitioner does this for the others.
            _update_in_place(part.graph)
        weights = _weights(part) if settings["freeze"] and kind == "inference" else []
        with unset_fake_temporarily():
            schedule = Schedule(part, kind, weights, saved, target)
            run = schedule.compile()
        reports.append(schedule.report)
        return run

    return aot_autograd(
        inference_compiler=partial(compile_part, "inference"),
        fw_compiler=partial(compile_part, "forward"),
        bw_compiler=partial(compile_part, "backward"),
        decompositions=decompositions(),
        partition_fn=partition,
    )(module, example_inputs)


_IN_PLACE = {
    torch.ops.aten.index_copy.default: torch.ops.aten.index_copy_.default,
    torch.ops.aten.index_put.default: torch.ops.aten.index_put_.default,
}


def _update_in_place(graph: Any) -> None:
    """The graph gives an input's new value, which for a few rows of a cache would take two copies of all of it."""
    facts, inputs = torch._guards.TracingContext.get().fw_metadata, graph.find_nodes(op="placeholder")
    results = graph.output_node().args[0]
    returned = with_aliases(results[len(facts.mutated_inp_runtime_indices) :])
    for position, update in zip(facts.mutated_inp_runtime_indices, results, strict=False):
        is_only_use = list(inputs[position].users) == [update] and update not in returned
        if is_only_use and update.target in _IN_PLACE and update.args[0] is inputs[position] not in update.args[1:]:
            update.target = _IN_PLACE[update.target]


def _weights(part: Any) -> list[Any]:
    """The parameters and buffers that the graph does not change."""
    facts, inputs = torch._guards.TracingContext.get().fw_metadata, part.graph.find_nodes(op="placeholder")
    static = (inputs[n] for n in facts.static_input_indices if n not in facts.mutated_inp_runtime_indices)
    return [node for node in static if all(type(size) is int for size in node.meta["val"].shape)]
