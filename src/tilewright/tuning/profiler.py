"""Times a kernel, or any function, on generated inputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Expr, static_shape
from tilewright.ir.operators import Array
from tilewright.runtime.signature import Signature, expected_strides
from tilewright.tuning.supply import TensorSupplyType, generate

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {"min": min, "max": max, "mean": np.mean, "median": np.median}


class Profiler:
    def __init__(self, kernel: Callable[..., Any], signature: Signature, supply_type: TensorSupplyType) -> None:
        if not isinstance(supply_type, TensorSupplyType):
            raise ArgumentError(f"`tensor_supply_type`: expected a tw.TensorSupplyType, got {supply_type!r}")
        self._kernel, self._signature, self._supply_type = kernel, signature, supply_type

    def __call__(self, *args: object) -> Any:
        """Call the kernel, on generated inputs if none are given."""
        return self._kernel(*(args or self._inputs({})))

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[object] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:
        """Milliseconds for a whole call of `func`, by default the kernel, by the wall clock and with warm caches.

        `warmup` and `rep` are budgets in milliseconds, which `n_warmup` and `n_repeat` replace with counts. Several
        `quantiles` give a list. `dynamic_symbolic_constraints` gives the T.dynamic sizes for generated inputs.
        """
        if return_mode not in _SUMMARIES:
            raise ArgumentError(f"`return_mode`: expected one of {', '.join(_SUMMARIES)}, got {return_mode!r}")
        if not all(0 <= quantile <= 1 for quantile in quantiles or ()):
            raise ArgumentError(f"`quantiles`: expected numbers from 0 to 1, got {quantiles!r}")
        inputs = self._inputs(dynamic_symbolic_constraints or {}) if input_tensors is None else input_tensors
        function = self._kernel if func is None else func
        function(*inputs)  # This one may compile.
        _time_calls(function, inputs, warmup, n_warmup)
        times = _time_calls(function, inputs, rep, n_repeat)
        if quantiles:
            found = np.quantile(times, quantiles).tolist()
            return found if len(found) > 1 else found[0]
        return float(_SUMMARIES[return_mode](times))

    def _inputs(self, sizes: Mapping[str, int]) -> list[Array]:
        function, random = self._signature.function, np.random.default_rng(0)
        values: dict[Expr, Expr] = {
            size: build.index(sizes[size.name]) for size in function.sizes if size.name in sizes
        }

        def known(extents: tuple[Expr, ...]) -> tuple[int, ...] | None:
            return static_shape(tuple(build.substitute(extent, values) for extent in extents))

        inputs = []
        for param in self._signature.inputs:
            shape, strides = (
                (known(param.shape), known(expected_strides(param))) if isinstance(param, Buffer) else (None, None)
            )
            if shape is None or strides is None:
                raise ArgumentError(
                    f"{function.name}: cannot generate `{param.name}`, which is a scalar or has a dynamic size",
                    "Pass `input_tensors`, or give the sizes in `dynamic_symbolic_constraints`.",
                )
            span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            memory = generate(self._supply_type, (span,), param.dtype, random)
            inputs.append(np.ndarray(shape, memory.dtype, memory, strides=[step * memory.itemsize for step in strides]))
        return inputs


def _time_calls(function: Callable[..., Any], inputs: Sequence[object], budget_ms: float, count: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + budget_ms / 1e3
    while not times or (len(times) < count if count else time.perf_counter() < deadline):
        start = time.perf_counter()
        function(*inputs)
        times.append((time.perf_counter() - start) * 1e3)
    return times
