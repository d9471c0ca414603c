"""CUDA graphs on the CPU: a list of the operators and kernels that were called, to call again on the same tensors.

Capturing runs each call, since later ones need its results, and at the end undoes what they wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilewright.compat.torch_memory import memories_in
from tilewright.errors import DeviceError


class Graph:
    capturing: ClassVar[Graph | None] = None
    """It is None during a call that is being recorded, whose own calls are part of it."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._calls: list[tuple[Callable[[], object], list[Any]]] = []
        self._overwritten: dict[Any, Any] = {}
        self._recorder = _Recorder()

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        if Graph.capturing:
            raise DeviceError("a CUDA graph is already being captured")
        self.reset()
        Graph.capturing = self
        self._recorder.__enter__()

    def capture_end(self) -> None:
        self._recorder.__exit__(None, None, None)
        Graph.capturing = None
        while self._overwritten:
            memory, contents = self._overwritten.popitem()
            if memory.nbytes() == contents.nbytes():  # `out=` may have resized it.
                memory.copy_(contents)

    def record(self, call: Callable[[], Any], written: Iterable[object]) -> Any:
        Graph.capturing = None
        try:
            for memory in memories_in(written):
                if memory not in self._overwritten:
                    self._overwritten[memory] = memory.clone()
            result = call()
            self._calls.append((call, _tensors_in(result)))
        finally:
            Graph.capturing = self
        return result

    def replay(self) -> None:
        with torch.inference_mode():
            for call, results in self._calls:
                for old, new in zip(results, _tensors_in(call()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def reset(self) -> None:
        self._calls.clear()

    def pool(self) -> tuple[int, int]:
        return 0, 0


def _tensors_in(result: object) -> list[Any]:
    """Aliases, which keep their shape and have no history."""
    return [leaf.data for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        if not Graph.capturing or func.is_view or torch.Tag.inplace_view in func.tags:
            return call()
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        return Graph.capturing.record(
            call, (given.get(parameter.name) for parameter in parameters if parameter.is_write)
        )


@contextmanager
def capture(cuda_graph: Graph, *options: object, **keywords: object) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
