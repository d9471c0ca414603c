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
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tilewright.errors import ArgumentError
from tilewright.jit.batch import Batch
from tilewright.runtime.target import resolve_target
from tilewright.torch.backend.aliasing import changed_arguments, guard_overlaps
from tilewright.torch.backend.decompositions import decompositions
from tilewright.torch.backend.interpolation import keep_interpolations
from tilewright.torch.backend.kernels import Kernels
from tilewright.torch.backend.report import GraphReport, reports
from tilewright.torch.backend.rewrites import merge_equal_nodes, update_in_place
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
    target, saved, changed = resolve_target(settings["target"]), Saved(), set[int]()

    def partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **keywords: Any) -> Any:
        saved.first = num_fwd_outputs
        merge_equal_nodes(joint.graph)
        with torch._functorch.config.patch(cse=False):
            return min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords)

    def compile_part(kind: str, part: Any, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        if kind != "backward":
            mutated = torch._guards.TracingContext.get().fw_metadata.mutated_inp_runtime_indices
            changed.update(changed_arguments(part.graph, mutated))
        if kind == "inference":
            merge_equal_nodes(part.graph)
            update_in_place(part.graph, mutated)
        weights = _weights(part) if settings["freeze"] and kind == "inference" else []
        with unset_fake_temporarily(), Batch(target) as batch:
            schedule = Schedule(part, kind, weights, saved, Kernels(target, batch))
            run = schedule.compile()
        reports.append(schedule.report)
        return run

    keep_interpolations(module)
    compiled = aot_autograd(
        inference_compiler=partial(compile_part, "inference"),
        fw_compiler=partial(compile_part, "forward"),
        bw_compiler=partial(compile_part, "backward"),
        decompositions=decompositions(),
        partition_fn=partition,
    )(module, example_inputs)
    return guard_overlaps(compiled, module, example_inputs, changed)


def _weights(part: Any) -> list[Any]:
    """The parameters and buffers that the graph does not change."""
    facts, inputs = torch._guards.TracingContext.get().fw_metadata, part.graph.find_nodes(op="placeholder")
    static = (inputs[n] for n in facts.static_input_indices if n not in facts.mutated_inp_runtime_indices)
    return [node for node in static if all(type(size) is int for size in node.meta["val"].shape)]
