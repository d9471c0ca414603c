"""Walks a graph in order, and gives a tensor memory when a call or a result needs it."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.torch.backend import algebra
from tilewright.torch.backend.attention import find_attentions
from tilewright.torch.backend.freezing import Constants, frozen_nodes
from tilewright.torch.backend.fusion import Fusion, Reading, StoreFirst
from tilewright.torch.backend.graph import Graph, size_of
from tilewright.torch.backend.indexing import Shape, are_same_strides, dense_strides, hint
from tilewright.torch.backend.interpolation import INTERPOLATIONS
from tilewright.torch.backend.kernels import Kernels
from tilewright.torch.backend.lowering import spec_of
from tilewright.torch.backend.products import Operand, Plan
from tilewright.torch.backend.programs import describe
from tilewright.torch.backend.report import Fallback, GraphReport, Launch
from tilewright.torch.backend.tensors import Memory, Tensor, View
from tilewright.torch.backend.writer import Writer, strided_view, with_strides

aten = torch.ops.aten

_KEEP_CHANNELS_LAST = frozenset(
    {
        aten.convolution,
        aten.convolution_backward,
        aten.max_pool2d_with_indices,
        aten.max_pool2d_with_indices_backward,
        aten.avg_pool2d,
        aten.avg_pool2d_backward,
        aten._adaptive_avg_pool2d,
        aten.reflection_pad2d,
        aten.replication_pad2d,
        *INTERPOLATIONS,
    }
)
"""PyTorch runs these on images in any layout, and its results are channels-last if those are."""

_TALLEST = 64
"""How long a chain of tensors may grow before its end is stored."""


@dataclass
class Saved:
    """What a forward graph keeps for its backward graph, which takes it in whatever layout it has."""

    first: int | None = None
    """The position of the first among the forward graph's results."""
    strides: dict[str, Shape] = field(default_factory=dict)


class Schedule:
    def __init__(self, module: Any, kind: str, weights: Sequence[Any], saved: Saved, kernels: Kernels) -> None:
        self.module, self.saved, self.report = module, saved, GraphReport(kind)
        self.frozen = frozen_nodes(module.graph, weights)
        self.graph, self.writer, self.constants = Graph(module.graph, self.frozen), Writer(), Constants()
        self.attentions, self.kernels = find_attentions(self.graph), kernels
        self._written: dict[Any, Any] = {}
        """For some of PyTorch's nodes, what gives the same value with the same strides."""
        self._heights: dict[Tensor, int] = {}

    def compile(self) -> Callable[[list[Any]], Any]:
        nodes, writer = list(self.module.graph.nodes), self.writer
        has_guards, given = self.report.kind != "backward", self.module.graph.find_nodes(op="placeholder")
        inputs = {node: writer.input(node.name, node.meta.get("val"), has_guards=has_guards) for node in given}
        self._constants_call = writer.call_object(self.constants)
        due = self._find_demands(nodes)
        own: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in self.graph.tensors:
            own[tensor.origin].append(tensor)
        for node in nodes[:-1]:
            if node.op == "placeholder":
                self._take_input(node, inputs[node])
            elif node in self.graph.lowered:
                for tensor in own[node]:
                    self._prepare(tensor)
            elif node in self.frozen:
                if folded := self.graph.values.get(node):
                    folded.memory = Memory(folded.shape, folded.eager_strides, folded.dtype, constant=node)
            elif node in self.attentions:
                self._attend(node)
            elif size_of(node) is None and not self._is_from_attention(node):
                self._fall_back(node)
            for tensor in due[node]:
                self._store(tensor)
        results = [self._result(node, is_saved) for node, is_saved in self._results()]
        self._constants_call.args += tuple(inputs[node] for node in self.constants.weights)
        self.report.constants, self.report.programs = len(self.constants.wanted), self.kernels.compile()
        return writer.finish(results)

    # Who needs what.

    def _results(self) -> Iterator[tuple[Any, bool]]:
        """Each with whether only the backward graph sees it, so that its layout is free."""
        first = self.saved.first if self.report.kind == "forward" else None
        for position, node in enumerate(self.module.graph.output_node().args[0]):
            is_plain = isinstance(self.graph.values.get(node), Tensor) and node not in self.graph.views
            yield node, is_plain and first is not None and position >= first

    def _find_demands(self, nodes: list[Any]) -> dict[Any, list[Tensor]]:
        """Gives the results that each node is the last to read on their way to something else."""
        graph, returned = self.graph, []
        reads: list[tuple[Tensor | None, Any]] = []
        for node in nodes[:-1]:
            if node in self.attentions:
                reads += ((tensor, node) for tensor in self.attentions[node].inputs)
            elif node not in graph.lowered and node not in self.frozen and size_of(node) is None:
                is_exact = not _takes_any_layout(node)
                reads += ((self._demanded(argument, is_exact), node) for argument in node.all_input_nodes)
        for node, is_saved in self._results():
            if isinstance(node, torch.fx.Node) and (tensor := self._demanded(node, not is_saved)):
                returned.append(tensor)
                reads.append((tensor, tensor.origin))
        places, last = {node: place for place, node in enumerate(nodes)}, dict[Tensor, int]()

        def note(tensor: Tensor, place: int) -> None:
            last[tensor] = max(last.get(tensor, 0), place)

        for tensor, node in reads:
            if tensor:
                tensor.demands += 1
                note(tensor, places[node])
        for tensor in reversed(graph.tensors):
            if tensor in last:
                for source in tensor.inputs:
                    source.users.append(tensor)
                    note(source, last[tensor])
                for factor in (tensor.factors.left, tensor.factors.right) if tensor.factors else ():
                    factor.demands += 1
                    note(factor, places[tensor.origin])
        due: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in sorted(returned, key=lambda tensor: -tensor.number):
            due[nodes[last[tensor]]].append(tensor)
        return due

    def _demanded(self, node: Any, is_exact: bool) -> Tensor | None:
        tensor = self.graph.values.get(self.graph.base(node) if is_exact else node)
        if isinstance(tensor, Tensor):
            tensor.needs_eager_strides |= is_exact
            return tensor
        return None

    # Each kind of node.

    def _take_input(self, node: Any, given: Any) -> None:
        tensor = self.graph.values.get(node)
        if self.report.kind == "backward" and tensor:  # No guard has seen it.
            self._hold(node, given, self.saved.strides.get(node.name))
            return
        self._written[node] = given
        if tensor:
            constant = node if node in self.frozen else None
            tensor.memory = Memory(tensor.shape, tensor.eager_strides, tensor.dtype, given, constant)

    def _hold(self, node: Any, given: Any, strides: Shape | None = None) -> None:
        """Takes a value from PyTorch."""
        if (tensor := self.graph.values.get(node)) is None:
            self._written[node] = given
            return
        strides = tensor.eager_strides if strides is None else strides
        checked = self.writer.call(with_strides, given, self.writer.sizes(strides))
        tensor.memory = Memory(tensor.shape, strides, tensor.dtype, checked)

    def _prepare(self, tensor: Tensor) -> None:
        if not tensor.users and not tensor.demands:
            return
        if factors := tensor.factors:
            right = self._view(factors.right)
            gpu = self.kernels.gpu(tensor.device)
            plan = factors.plan(gpu, right.memory.constant is not None and not gpu)
            factors.planned = plan.launch, self._operand(plan.left), self._weights(plan, right)
            factors.left.demands -= 1
            factors.right.demands -= 1
        self._heights[tensor] = 1 + max((self._heights.get(x, 0) for x in tensor.inputs if not x.memory), default=0)
        if self._heights[tensor] > _TALLEST and not tensor.is_view:
            self._store(tensor)

    def _weights(self, plan: Plan, view: View) -> View:
        if view.memory.constant is None:
            return self._operand(plan.right)
        shape = plan.pack.stored_shape if plan.pack else plan.right.shape
        if not plan.pack and (found := self._in_place(plan.right)):
            return found
        if not all(type(size) is int for size in (*shape, *view.shape, *view.strides, view.offset)):
            return self._operand(plan.right)
        arrange = [(plan.pack,)] if plan.pack else [(torch.reshape, shape), (torch.Tensor.contiguous,)]
        node = self._constant(
            view.memory.constant, (with_strides, view.memory.strides), (strided_view, *view[1:]), *arrange
        )
        return View(Memory(shape, dense_strides(shape), view.memory.dtype, node), shape, dense_strides(shape))

    def _attend(self, node: Any) -> None:
        call, device = self.attentions[node], node.meta["val"][0].device
        inputs = [self._view(tensor) if tensor else None for tensor in call.inputs]
        results = []
        taken = {user.args[1]: self.graph.values[user] for user in node.users}
        for position, (shape, dtype) in enumerate(map(spec_of, node.meta["val"][: call.result_count])):
            # A token's heads lie side by side, as the projections around attention want them.
            strides = dense_strides(shape, (0, 2, 1, 3) if len(shape) == 4 else None)
            if position in taken and taken[position].needs_eager_strides and taken[position].eager_strides[-1] == 1:
                strides = taken[position].eager_strides
            results.append(Memory(shape, strides, dtype))
            self.writer.allocate(results[-1], device)
        run = self.kernels.attention(call, device, results, inputs)
        arguments = *(view and self._write(view) for view in inputs), *self.writer.sizes(call.sizes)
        self.writer.call_object(run, tuple(memory.node for memory in results), *arguments)
        self.report.launches.append(Launch(call.name, (_name(node),)))
        for user in node.users:
            self.graph.values[user].memory = results[user.args[1]]
        for tensor in filter(None, call.inputs):
            tensor.demands -= 1

    def _is_from_attention(self, node: Any) -> bool:
        return node.target is operator.getitem and node.args[0] in self.attentions

    def _fall_back(self, node: Any) -> None:
        if node.op == "get_attr":
            self._hold(node, self.writer.attribute(operator.attrgetter(node.target)(self.module)))
            return
        if node.target is operator.getitem:
            source, position = node.args
            self._hold(
                node, self.writer.call(operator.getitem, self._exact(source), position), self._layout(node, source)
            )
            return
        is_exact = not _takes_any_layout(node)
        found = {x: self._exact(x) if is_exact else self._as_it_lies(x) for x in node.all_input_nodes}
        args, keywords = torch.fx.map_arg((node.args, node.kwargs), found.get)
        self._hold(node, self.writer.call(node.target, *args, **keywords), self._layout(node, node))
        for tensor in filter(None, (self._demanded(argument, is_exact) for argument in found)):
            tensor.demands -= 1
        if not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            self.report.fallbacks.append(Fallback(_name(node), self.graph.refusals[node]))

    def _layout(self, node: Any, call: Any) -> Shape | None:
        """The strides of a result of a call of PyTorch, where they are not those of eager mode."""
        result = self.graph.values.get(node)
        if _takes_any_layout(call) and result and len(result.shape) == 4:
            images = (
                self.graph.values.get(argument) for argument in call.args[:2] if isinstance(argument, torch.fx.Node)
            )
            if any(x and len(x.shape) == 4 and x.shape[1] != 1 and self._view(x).strides[1] == 1 for x in images):
                return dense_strides(result.shape, (0, 2, 3, 1))
        return None

    def _result(self, node: Any, is_saved: bool) -> Any:
        if not isinstance(node, torch.fx.Node):
            return node
        if not is_saved:
            return self._exact(node)
        memory = self.graph.values[node].memory
        self.saved.strides[node.name] = memory.strides
        return self._write(View(memory, memory.shape, memory.strides))

    # Tensors in memory.

    def _exact(self, node: Any) -> Any:
        """A node's value with the strides that it has in eager mode, and sharing memory as it does there."""
        if (size := size_of(node)) is not None:
            return self.writer.size(size)
        if node not in self._written:
            tensor = self.graph.values.get(node)
            if node in self.graph.views:
                args, keywords = torch.fx.map_arg((node.args, node.kwargs), self._exact)
                self._written[node] = self.writer.call(node.target, *args, **keywords)
            elif tensor is None:
                self._written[node] = self._constant(node)
            else:
                memory = self._store(tensor)
                if not are_same_strides(tensor.shape, memory.strides, tensor.eager_strides):
                    memory = self._copy(tensor, tensor.eager_strides)
                self._written[node] = self._write(View(memory, memory.shape, memory.strides))
        return self._written[node]

    def _as_it_lies(self, node: Any) -> Any:
        tensor = self.graph.values.get(node)
        return self._write(self._view(tensor)) if tensor else self._exact(node)

    def _constant(self, node: Any, *transforms: tuple[Any, ...]) -> Any:
        return self.writer.call(operator.getitem, self._constants_call, self.constants.add(node, *transforms))

    def _write(self, view: View) -> Any:
        memory = view.memory
        if memory.node is None:
            memory.node = self._constant(memory.constant, (with_strides, memory.strides))
        return self.writer.view(view)

    def _view(self, tensor: Tensor) -> View:
        """With any strides."""
        while True:
            try:
                reading = Reading(tensor)
            except StoreFirst:
                reading = None
            if reading and (view := reading.as_view()):
                for part in reading.reads:
                    part.was_read = True
                return view
            self._store(tensor if tensor.base.memory else tensor.base)

    def _in_place(self, operand: Operand) -> View | None:
        self._view(operand.tensor)
        view = Reading(algebra.reshape(operand.tensor, operand.shape)).as_view()
        return view if view and any(view.strides[dim] == 1 for dim in operand.contiguous) else None

    def _operand(self, operand: Operand) -> View:
        if view := self._in_place(operand):
            return view
        tensor, shape, strides = operand.tensor, operand.shape, list(map(hint, self._view(operand.tensor).strides))
        may_be_by_columns = len(shape) - 2 in operand.contiguous and tensor.shape[-1] == shape[-1]
        # Where the columns lie furthest apart, as a convolution's filters do, a copy is far cheaper if they stay so.
        by_columns = may_be_by_columns and strides[-1] == max(strides)

        def layout(sizes: Shape) -> Shape:
            return dense_strides(sizes, (len(sizes) - 1, *range(len(sizes) - 1)) if by_columns else None)

        return View(self._copy(tensor, layout(tensor.shape)), shape, layout(shape))

    def _copy(self, tensor: Tensor, strides: Shape) -> Memory:
        copy = algebra.laid_out(tensor, strides)
        copy.device, copy.number = tensor.device, len(self.graph.tensors)
        return self._store(copy)

    def _store(self, tensor: Tensor) -> Memory:
        while not tensor.memory:
            try:
                self._launch(Fusion(tensor, self.kernels.gpu(tensor.device)))
            except StoreFirst as obstacle:
                self._store(obstacle.tensor)
        return tensor.memory

    def _launch(self, fusion: Fusion) -> None:
        device, fused = fusion.root.device, dict.fromkeys(x.origin for x in fusion.computed if not x.is_view)
        for tensor in fusion.computed:
            tensor.was_read = True
        for store in fusion.stores:
            store.tensor.memory = store.target.memory
            self.writer.allocate(store.target.memory, device)
        program, views, scalars = describe(fusion)
        self.writer.call_object(
            self.kernels.get(program, device), *map(self._write, views), *self.writer.sizes(scalars)
        )
        names = tuple(_name(node) for node in fused if node in self.graph.lowered and node not in self.graph.views)
        self.report.launches.append(Launch(program.name, names or ("copy",)))


def _takes_any_layout(node: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) in _KEEP_CHANNELS_LAST


def _name(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", node.target).__name__)
