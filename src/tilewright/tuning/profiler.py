"""Checks and times a kernel, or any function, on generated inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Expr, Var, static_shape
from tilewright.runtime.arrays import as_torch
from tilewright.runtime.drivers.gpu import Gpu
from tilewright.runtime.drivers.transfers import to_gpu
from tilewright.runtime.signature import Signature
from tilewright.tuning.array_kinds import copy_of, wants_torch
from tilewright.tuning.comparison import as_outputs, assert_close, assert_outputs_close
from tilewright.tuning.supply import TensorSupplyType, check_supply_type, generate
from tilewright.tuning.timing import do_bench


class Profiler:
    """From `kernel.get_profiler()`. Each method generates the kernel's inputs unless it is given `input_tensors`."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        signature: Signature,
        supply_type: TensorSupplyType,
        home: Callable[[], Gpu | None],
    ) -> None:
        check_supply_type("tensor_supply_type", supply_type)
        self.func, self._signature, self._supply_type, self._home = kernel, signature, supply_type, home

    def __call__(self, *args: object) -> Any:
        """Call the kernel, on generated inputs if none are given."""
        return self.func(*(args or self._get_inputs()))

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """The result of `func`, by default the kernel."""
        return (func or self.func)(*self._get_inputs(consumer=func))

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[object] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compare the kernel's outputs with the reference's. By default, 1% of their elements may be wrong."""
        assert_outputs_close(*self._run_both(reference_program, input_tensors), rtol, atol, max_mismatched_ratio)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[object] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None,
    ) -> None:
        """Call `manual_check_prog` with a list of the kernel's outputs and a list of the reference's."""
        if not callable(manual_check_prog):
            raise ArgumentError(f"`manual_check_prog`: expected a function of two lists, got {manual_check_prog!r}")
        manual_check_prog(*self._run_both(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that `repeat` more runs on the same inputs give what the first gave, but for rounding."""
        inputs = self._get_inputs()
        first = self._results(inputs)
        for run in range(repeat):
            for a, b in zip(self._results(inputs), first, strict=True):
                assert_close(a, b, 1e-5, 1e-8, 0, base_name=f"run {run + 2}", ref_name="the first run")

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
        """Milliseconds for a call of `func`, by default the kernel, timed as by `tilewright.profiler.do_bench`.

        `warmup` and `rep` are budgets in milliseconds, which `n_warmup` and `n_repeat` replace with counts. Several
        `quantiles` give a list. `dynamic_symbolic_constraints` gives the T.dynamic sizes for generated inputs.
        """
        if func is not None and not callable(func):
            raise ArgumentError(f"`func`: expected a function to time, got a {type(func).__name__}")
        if input_tensors is None:
            input_tensors = self._get_inputs(False, dynamic_symbolic_constraints, consumer=func)
        call = partial(self.func if func is None else func, *input_tensors)
        return do_bench(call, warmup, rep, n_warmup, n_repeat, quantiles, backend=backend, return_mode=return_mode)

    def _run_both(self, reference: Callable[..., Any], given: Sequence[object] | None) -> tuple[list[Any], list[Any]]:
        if not callable(reference):
            raise ArgumentError(f"`reference_program`: expected a function, got a {type(reference).__name__}")
        inputs = self._get_inputs(consumer=reference) if given is None else given
        expected = as_outputs(reference(*inputs))
        return as_outputs(self.func(*inputs)), expected

    def _results(self, inputs: Sequence[object]) -> list[Any]:
        """The outputs and the tensors written in place, from a run that leaves `inputs` alone."""
        written = written_positions(self._signature)
        args = copying(inputs, written)
        return as_outputs(self.func(*args)) + [args[position] for position in written]

    def _get_inputs(
        self,
        with_output: bool = False,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        *,
        consumer: object = None,
    ) -> list[Any]:
        """Generated arguments for `consumer`. TileLang scripts call this too, by this name."""
        function = self._signature.function
        sizes = {str(name): size for name, size in (dynamic_symbolic_constraints or {}).items()}
        values: dict[Expr, Expr] = {var: build.index(sizes[var.name]) for var in function.sizes if var.name in sizes}
        arrays = [self._generate(p, values) for p in (function.params if with_output else self._signature.inputs)]
        if gpu := self._home():
            return [to_gpu(array, gpu) for array in arrays]
        return list(map(as_torch, arrays)) if wants_torch(consumer) else arrays

    def _generate(self, param: Buffer | Var, sizes: dict[Expr, Expr]) -> Any:
        def known(extents: tuple[Expr, ...]) -> tuple[int, ...] | None:
            return static_shape(tuple(build.substitute(extent, sizes) for extent in extents))

        shape, strides = (
            (known(param.shape), known(build.tensor_strides(param))) if isinstance(param, Buffer) else (None, None)
        )
        if shape is None or strides is None:
            raise ArgumentError(
                f"{self._signature.function.name}: cannot generate `{param.name}`, "
                "which is a scalar or has a dynamic size",
                "Pass `input_tensors`, or give the sizes in `dynamic_symbolic_constraints`. "
                "When tuning, use `set_autotune_inputs` or `supply_prog`.",
            )
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        memory = generate(self._supply_type, (span,), param.dtype)
        return np.ndarray(shape, memory.dtype, memory, strides=[step * memory.itemsize for step in strides])


def written_positions(signature: Signature) -> list[int]:
    """Which arguments of a call the kernel writes in place."""
    return [position for position, param in enumerate(signature.inputs) if param in signature.written]


def copying(args: Sequence[object], positions: Sequence[int]) -> list[Any]:
    return [copy_of(arg) if position in positions else arg for position, arg in enumerate(args)]
