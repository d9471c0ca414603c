"""Reads one of AOTAutograd's graphs: which nodes become tensors, and which are left to PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Container
from contextlib import suppress
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilewright.torch.backend import algebra, lowering
from tilewright.torch.backend.indexing import Size, are_same_strides, dense_strides, hint, tidy
from tilewright.torch.backend.lowering import Spec, spec_of
from tilewright.torch.backend.tensors import Tensor, UnsupportedError


def size_of(node: Any) -> Size | None:
    """The value of a node that is an integer which the inputs' sizes determine."""
    value = node.meta.get("val")
    return tidy(value) if isinstance(value, torch.SymInt) and not free_unbacked_symbols(value) else None


class Graph:
    def __init__(self, graph: Any, frozen: Container[Any]) -> None:
        self.values: dict[Any, Any] = {}
        """The tensor of each node that has one, or a list of them."""
        self.tensors: list[Tensor] = []
        """Each after its inputs."""
        self.lowered: set[Any] = set()
        self.views: set[Any] = set()
        """The lowered nodes that share their argument's memory."""
        self.refusals: dict[Any, str] = {}
        for node in graph.nodes:
            if node.op == "call_function" and size_of(node) is None:
                try:
                    self._lower(node, is_frozen=node in frozen)
                except UnsupportedError as reason:
                    self.refusals[node] = str(reason)
            if node not in self.lowered and node.op != "output":
                with suppress(UnsupportedError):
                    self.values[node] = self._adopt(node, Tensor(*spec_of(node.meta.get("val"))), node.meta["val"])

    def base(self, node: Any) -> Any:
        """The node whose memory a lowered view shares."""
        return self.base(node.args[0]) if node in self.views else node

    def _lower(self, node: Any, *, is_frozen: bool) -> None:
        if node.target is operator.getitem:
            return self._pick(node, *node.args)
        rule, value = lowering.rule_for(node), node.meta["val"]
        is_view, is_list = rule in lowering.VIEWS, isinstance(value, tuple | list)
        if is_frozen and not is_view:
            return None
        fakes = list(value) if is_list else [value]
        specs = [None if fake is None else spec_of(fake) for fake in fakes]
        arguments = torch.fx.map_arg(lowering.arguments_of(node), self.argument)
        values = *fakes, *(x.meta["val"] for x in node.all_input_nodes)
        if not fakes or len({x.device for x in values if isinstance(x, torch.Tensor)}) > 1:
            raise UnsupportedError("its tensors are on different devices")
        if not is_view and not all(_is_dense(fake, spec) for fake, spec in zip(fakes, specs, strict=True) if spec):
            raise UnsupportedError("its result has gaps or repeats in memory")
        found = rule(specs if is_list else specs[0], *arguments.values())
        results = found if is_list else [found]
        if is_list and any(results[user.args[1]] is None for user in node.users):
            raise UnsupportedError("no kernel gives all of its results")
        # A result needs a tensor of its own, which may be given memory.
        results = [x and (algebra.copy(x) if not is_view and (x.is_view or x.origin) else x) for x in results]
        for result, fake in zip(results, fakes, strict=True):
            if result:
                self._adopt(node, result, fake)
        self.values[node] = results if is_list else results[0]
        self.lowered.add(node)
        if is_view:
            self.views.add(node)
        return None

    def _pick(self, node: Any, source: Any, position: int) -> None:
        if source in self.lowered:
            self.values[node] = self.values[source][position]
            self.lowered.add(node)
            if source in self.views:
                self.views.add(node)

    def argument(self, node: Any) -> Any:
        """A size or a tensor."""
        if (size := size_of(node)) is not None:
            return size
        if node not in self.values:
            spec_of(node.meta.get("val"))  # It says why.
        return self.values[node]

    def _adopt(self, node: Any, result: Tensor, fake: Any) -> Tensor:
        result.eager_strides = tuple(map(tidy, fake.stride()))
        self._number(result, node, fake.device)
        return result

    def _number(self, tensor: Tensor, node: Any, device: Any) -> None:
        """Takes in a tensor, after any of its inputs that are new."""
        if tensor.origin is None:
            for source in (*tensor.inputs, *((tensor.factors.left, tensor.factors.right) if tensor.factors else ())):
                self._number(source, node, device)
            tensor.origin, tensor.device, tensor.number = node, device, len(self.tensors)
            self.tensors.append(tensor)


def _is_dense(fake: Any, spec: Spec) -> bool:
    shape, strides = tuple(map(hint, spec.shape)), tuple(hint(tidy(stride)) for stride in fake.stride())
    wanted = dense_strides(shape, sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    return are_same_strides(shape, strides, wanted) and tidy(fake.storage_offset()) == 0
