"""Registers a kernel with PyTorch's dispatcher, so that autograd, `torch.compile` and `torch.export` know it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.errors import ArgumentError
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expressions import Buffer, Var
from tilewright.jit.decorator import JITFunction
from tilewright.jit.kernel import JITKernel
from tilewright.runtime.arrays import as_torch
from tilewright.targets.host.signature import Signature
from tilewright.torch.operators import Operator, as_returned, keep_results, schema_of
from tilewright.torch.shapes import empty_outputs, refuse_pointers


def custom_op(name: str, kernel: object, *, backward: Callable[..., Any] | None = None) -> Any:
    """Make a compiled kernel, or an eager `@tw.jit` function, the operator `name`, such as "mine::scale".

    The operator takes the kernel's arguments and returns its outputs, whose shapes are inferred. An eager function's
    compile-time parameters keep their defaults. `backward(grad, result, *args)` gives a gradient, or None, for each
    argument; with several outputs, `grad` and `result` are tuples.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(f'custom_op: `name` is a namespace and a name, such as "mine::scale", not {name!r}')
    adapter = _Compiled(kernel) if isinstance(kernel, JITKernel) else _Eager(kernel)
    if backward is not None and not callable(backward):
        raise ArgumentError(f"custom_op: `backward` is a function or None, not {backward!r}")
    if backward and (adapter.mutated or not adapter.output_count):
        raise ArgumentError(
            f"{name}: PyTorch differentiates only an operator that writes no argument",
            "Return the results instead: use `out_idx` or T.empty.",
        )

    def run(*args: Any) -> Any:
        # PyTorch is free to choose the strides of what it passes, and a gradient is often a broadcast view.
        pairs = zip(adapter.params, args, strict=True)
        return adapter.as_results(
            adapter.call([arg.contiguous() if adapter.wants_contiguous(param) else arg for param, arg in pairs])
        )

    def infer(*args: Any) -> Any:
        return as_returned(empty_outputs(adapter.signature_for(args), args))

    mutated = [f"arg{position}" for position in adapter.mutated]
    return Operator(name, adapter.schema(), run, infer, backward, mutated=mutated, keep=keep_results).registered


class _Adapter:
    params: Sequence[Buffer | Var]
    mutated: Sequence[int] = ()
    output_count: int

    def signature_for(self, args: Sequence[Any]) -> Signature:
        raise NotImplementedError

    def call(self, args: Sequence[Any]) -> Any:
        raise NotImplementedError

    def wants_contiguous(self, param: Buffer | Var) -> bool:
        return isinstance(param, Buffer) and not param.strides and self.params.index(param) not in self.mutated

    def as_results(self, found: Any) -> Any:
        """A kernel that takes no tensor gives NumPy's arrays."""
        given = found if isinstance(found, list | tuple) else (found,)
        return as_returned([result if isinstance(result, torch.Tensor) else as_torch(result) for result in given])

    def schema(self) -> str:
        def kind(param: Buffer | Var) -> str:
            if isinstance(param, Buffer):
                return "Tensor"
            return "float" if param.dtype.is_float else "bool" if param.dtype is BOOL else "SymInt"

        return schema_of(list(map(kind, self.params)), self.mutated, self.output_count)


class _Compiled(_Adapter):
    def __init__(self, kernel: JITKernel) -> None:
        self.kernel, signature = kernel, kernel._signature
        refuse_pointers("custom_op", signature)
        self.params, self.output_count = signature.inputs, len(signature.outputs)
        self.mutated = [position for position, param in enumerate(self.params) if param in signature.written]

    def signature_for(self, args: Sequence[Any]) -> Signature:
        return self.kernel._signature

    def call(self, args: Sequence[Any]) -> Any:
        return self.kernel(*args)


class _Eager(_Adapter):
    def __init__(self, function: object) -> None:
        if not isinstance(function, JITFunction) or not function._eager.is_kernel:
            raise ArgumentError(
                f"custom_op: expected a kernel or an eager @tw.jit function, got {function!r}",
                "Call a factory first, to get its kernel.",
            )
        self.function, eager = function, function._eager
        fixed = {
            name: param.default
            for name, param in eager.source.signature.parameters.items()
            if name not in eager.run_time_parameters
        }
        for name in (name for name, default in fixed.items() if default is inspect.Parameter.empty):
            raise ArgumentError(f"custom_op: `{name}` is fixed while compiling, and has no default", "Give it one.")
        declared, self.output_count = eager.declarations(fixed)[0], eager.result_count
        self.names = [name for name in eager.run_time_parameters if name in declared]
        self.params = [declared[name] for name in self.names]
        if len(self.names) < len(eager.run_time_parameters) or not self.output_count:
            raise ArgumentError(
                "custom_op: an eager function must declare its parameters' types, and return its results",
                "Register `function.compile(...)` instead.",
            )

    def signature_for(self, args: Sequence[Any]) -> Signature:
        traced = self.function.get_tir(**dict(zip(self.names, args, strict=True)))
        return self._checked(Signature(traced.function, traced.outputs))

    def call(self, args: Sequence[Any]) -> Any:
        kernel = self.function.compile(**dict(zip(self.names, args, strict=True)))
        self._checked(kernel._signature)
        return kernel(*args)

    @staticmethod
    def _checked(signature: Signature) -> Signature:
        for param in signature.written.intersection(signature.inputs):
            raise ArgumentError(
                f"{signature.function.name}: it writes `{param.name}`, which PyTorch was not told",
                "Register `function.compile(...)` instead.",
            )
        return signature
