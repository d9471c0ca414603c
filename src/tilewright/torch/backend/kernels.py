"""The kernels of one graph, which other cores start to compile while it is being scheduled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import sympy
import torch

from tilewright.caching import BoundedCache
from tilewright.errors import ArgumentError
from tilewright.jit.batch import Batch
from tilewright.jit.kernel import JITKernel, deferring
from tilewright.ops.dispatch import gpu_traits, kernels_for
from tilewright.ops.tiles import GpuTraits
from tilewright.runtime.target import concrete_target, is_gpu
from tilewright.torch.backend.attention import Attention
from tilewright.torch.backend.indexing import Size, hint, tidy
from tilewright.torch.backend.programs import Program
from tilewright.torch.backend.tensors import Memory, View

_QUERY_COUNTS = 4, 512
"""Attention has a kernel for a few queries, and one for many."""

_kernels = BoundedCache[tuple[Program, str], JITKernel](1024)


class Kernels:
    def __init__(self, target: str | None, batch: Batch) -> None:
        self._asked, self._batch = target, batch
        self._sites: dict[Any, tuple[str, GpuTraits | None]] = {}
        self._generated: dict[tuple[Program, str], JITKernel] = {}

    def _site(self, device: Any) -> tuple[str, GpuTraits | None]:
        if device not in self._sites:
            examples = [torch.empty(1, device=device)]
            target = concrete_target(self._asked, examples)
            self._sites[device] = target, gpu_traits(target, examples) if is_gpu(target) else None
        return self._sites[device]

    def gpu(self, device: Any) -> GpuTraits | None:
        return self._site(device)[1]

    def get(self, program: Program, device: Any) -> JITKernel:
        key = program, self._site(device)[0]
        if key not in self._generated:
            if (kernel := _kernels.get(key)) is None:
                with deferring():
                    _kernels.put(key, kernel := JITKernel(program.traced(), target=key[1]))
            self._generated[key] = kernel
            self._batch.add(kernel)
        return self._generated[key]

    def attention(
        self, call: Attention, device: Any, results: Sequence[Memory], inputs: Sequence[View | None]
    ) -> Callable[..., None]:
        """Its `run` for this device, which is shown tensors like those of later calls, to learn what it compiles."""
        target, queries = self._site(device)[0], results[0].shape[2]
        counts = (hint(queries), *_QUERY_COUNTS) if isinstance(queries, sympy.Symbol) else [None]

        def number(size: Size, count: int | None) -> int:
            return max(hint(tidy(size.subs(queries, count)) if count and type(size) is not int else size), 0)

        def like(tensor: Memory | View, dtype: str, count: int | None) -> Any:
            shape, strides = ([number(size, count) for size in sizes] for sizes in (tensor.shape, tensor.strides))
            return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)

        for count in counts:
            outs = tuple(like(memory, memory.dtype, count) for memory in results)
            arguments = *(view and like(view, view.memory.dtype, count) for view in inputs), *map(hint, call.sizes)
            # Sizes that are tied to the count by a guard alone may not suit another.
            with suppress(ArgumentError, IndexError, RuntimeError) if count != counts[0] else nullcontext():
                for kernel in kernels_for(partial(call.run, target, outs, *arguments)):
                    self._batch.add(kernel)
        return partial(call.run, target)

    def compile(self) -> int:
        """Gives the number of generated kernels."""
        self._batch.finish()
        return len(self._generated)
