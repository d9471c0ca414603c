"""Writes the graph that runs: allocations, views, and calls of kernels and of PyTorch. FX makes Python of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from tilewright.runtime.arrays import with_huge_pages
from tilewright.torch.backend.indexing import Shape, Size, are_same_strides, tidy
from tilewright.torch.backend.tensors import Memory, View


def with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """Kernels rely on the strides that PyTorch predicts, and a few of its operators give others.

    They also need the values in memory, where autograd may pass zeros that have none, or a lazy negation.
    """
    if tensor is None:
        return None
    is_as_predicted = tensor.stride() == strides or are_same_strides(tensor.shape, tensor.stride(), strides)
    if is_as_predicted and not tensor._is_zerotensor() and not tensor.is_neg():
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    # Where the prediction has elements that share memory, they are equal.
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once] = tensor[once]
    return copy


def strided_view(tensor: Any, shape: Shape, strides: Shape, offset: int) -> Any:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


class Writer:
    def __init__(self) -> None:
        self.graph, self._root = torch.fx.Graph(), torch.nn.Module()
        self._sources: dict[Size, Callable[[], Any]] = {}
        self._sizes: dict[Size, Any] = {}
        self._views: dict[View, Any] = {}
        self._attributes: dict[int, Any] = {}

    def input(self, name: str, example: Any, *, has_guards: bool) -> Any:
        """Without guards, its strides may not be the example's."""
        node = self.graph.placeholder(name)
        if isinstance(example, torch.SymInt):
            self._sources[tidy(example)] = lambda: node
        elif isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
            for method in ("size", "stride") if has_guards else ("size",):
                for dim, size in enumerate(map(tidy, getattr(example, method)())):
                    if method == "size" or isinstance(size, sympy.Symbol):
                        self._sources.setdefault(size, partial(self.graph.call_method, method, (node, dim)))
        return node

    def attribute(self, value: object) -> Any:
        if id(value) not in self._attributes:
            setattr(self._root, name := f"held{len(self._attributes)}", value)
            self._attributes[id(value)] = self.graph.create_node("get_attr", name)
        return self._attributes[id(value)]

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        return self.graph.call_function(function, args, keywords)

    def call_object(self, callee: object, *args: Any) -> Any:
        return self.call(operator.call, self.attribute(callee), *args)

    def size(self, size: Size) -> Any:
        if type(size) is int:
            return size
        if size not in self._sizes:
            if size in self._sources:
                self._sizes[size] = self._sources[size]()
            else:
                assert not size.is_Symbol, f"no input gives {size}"
                symbols = sorted(size.free_symbols, key=str)
                text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(size)}"
                self._sizes[size] = self.call_object(eval(text, {"math": math, "torch": torch}), *self.sizes(symbols))
        return self._sizes[size]

    def sizes(self, sizes: Iterable[Size]) -> tuple[Any, ...]:
        return tuple(map(self.size, sizes))

    def allocate(self, memory: Memory, device: Any) -> None:
        shape, strides = self.sizes(memory.shape), self.sizes(memory.strides)
        empty = self.call(torch.empty_strided, shape, strides, dtype=getattr(torch, memory.dtype), device=device)
        memory.node = self.call(with_huge_pages, empty)

    def view(self, view: View) -> Any:
        memory, shape, strides, offset = view
        if shape == memory.shape and offset == 0 and are_same_strides(shape, strides, memory.strides):
            return memory.node
        if view not in self._views:
            args = memory.node, self.sizes(shape), self.sizes(strides)
            found = (
                self.call(strided_view, *args, self.size(offset)) if offset != 0 else self.call(torch.as_strided, *args)
            )
            self._views[view] = found
        return self._views[view]

    def finish(self, results: Any) -> Callable[[list[Any]], Any]:
        """The function empties its list of arguments, so that each can be freed after its last use."""
        self.graph.output(results)
        self.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        forward = torch.fx.GraphModule(self._root, self.graph).forward

        def run(arguments: list[Any]) -> Any:
            return forward(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run
