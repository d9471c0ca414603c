"""The kernels of one graph, which are compiled together once it has been scheduled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.caching import BoundedCache
from tilewright.jit.batch import compile_all
from tilewright.jit.kernel import JITKernel, deferring
from tilewright.ops.dispatch import gpu_traits, kernels_for
from tilewright.ops.tiles import GpuTraits
from tilewright.runtime.target import concrete_target, resolve_target
from tilewright.torch.backend.indexing import Size, hint
from tilewright.torch.backend.programs import Program
from tilewright.torch.backend.tensors import Memory, View

_kernels = BoundedCache[tuple[Program, str], JITKernel](1024)


class Kernels:
    def __init__(self, target: str | None) -> None:
        self._asked = resolve_target(target)
        self._sites: dict[Any, tuple[str, GpuTraits | None]] = {}
        self._generated: dict[tuple[Program, str], JITKernel] = {}
        self._of_operators: dict[str, list[JITKernel]] = defaultdict(list)

    def _site(self, device: Any) -> tuple[str, GpuTraits | None]:
        if device not in self._sites:
            examples = [torch.empty(1, device=device)]
            target = concrete_target(self._asked, examples)
            is_gpu = target.startswith(("cuda", "hip", "sim"))
            self._sites[device] = target, gpu_traits(target, examples) if is_gpu else None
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
        return self._generated[key]

    def operator(
        self,
        run: Callable[..., None],
        device: Any,
        results: Sequence[Memory],
        inputs: Sequence[View | None],
        sizes: Sequence[Size],
    ) -> Callable[..., None]:
        """`run` for this device. It is shown tensors like those of the first call, to learn what it will compile."""

        def like(shape: Sequence[Any], strides: Sequence[Any], dtype: str) -> Any:
            sizes = list(map(hint, shape)), list(map(hint, strides))
            return torch.empty_strided(*sizes, dtype=getattr(torch, dtype), device=device)

        target = self._site(device)[0]
        outs = tuple(like(x.shape, x.strides, x.dtype) for x in results)
        examples = (x and like(x.shape, x.strides, x.memory.dtype) for x in inputs)
        self._of_operators[target] += kernels_for(partial(run, target, outs, *examples, *map(hint, sizes)))
        return partial(run, target)

    def compile(self) -> int:
        """Gives the number of generated kernels."""
        compile_all([*(kernel for some in self._of_operators.values() for kernel in some), *self._generated.values()])
        return len(self._generated)
