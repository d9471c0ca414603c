"""Registers a kernel with PyTorch's dispatcher, so that autograd, `torch.compile` and `torch.export` know it."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.errors import ArgumentError
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Var
from tilewright.ir.operators import Op
from tilewright.jit.decorator import JITFunction
from tilewright.jit.kernel import JITKernel
from tilewright.runtime.arrays import as_torch
from tilewright.runtime.autograd import without_backward
from tilewright.targets.host.signature import Signature

_ON_SIZES: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.MIN: torch.sym_min,
    Op.MAX: torch.sym_max,
}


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
        return adapter.as_results(_empty_outputs(adapter.signature_for(args), args))

    mutated = [f"arg{position}" for position in adapter.mutated]
    return define(name, adapter.schema(), run, infer, backward, mutated=mutated, keeps_result=True)


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    infer: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    mutated: Sequence[str] = (),
    keeps_result: bool = False,
) -> Any:
    """Without `keeps_result`, `backward` gets None for a single result, which may then be freed or changed in place."""

    def run_unless_forward_mode(*args: Any) -> Any:
        # PyTorch takes a custom operator's forward derivative to be zero, and has no public way to see a tangent here.
        if getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0:
            raise ArgumentError(f"{name}: it has no forward-mode derivative", "Differentiate it with `backward`.")
        return run(*args)

    registered = torch.library.custom_op(name, run_unless_forward_mode, mutates_args=mutated, schema=schema)
    registered.register_fake(infer)
    if backward:
        _register_backward(registered, backward, name, keeps_result)
    elif mutated:
        _register_writes(registered, name, mutated)
    return registered


def _register_writes(registered: Any, name: str, mutated: Sequence[str]) -> None:
    """PyTorch would leave a written argument with the history of its old value."""
    overload = registered._opoverload
    positions = [n for n, argument in enumerate(overload._schema.arguments) if argument.name in mutated]

    def below_autograd(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*args)

    def run(*args: Any) -> Any:
        sources = [arg for arg in args if isinstance(arg, torch.Tensor)]
        return without_backward(name, sources, [args[n] for n in positions], partial(below_autograd, *args))

    for key in ("AutogradCPU", "AutogradCUDA"):
        registered._lib.impl(overload, run, key)  # That library ends if the name is registered again.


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
        results = tuple(result if isinstance(result, torch.Tensor) else as_torch(result) for result in given)
        return results[0] if self.output_count == 1 else results if self.output_count else None

    def schema(self) -> str:
        def kind(position: int, param: Buffer | Var) -> str:
            if isinstance(param, Buffer):
                return f"Tensor(a{position}!)" if position in self.mutated else "Tensor"
            return "float" if param.dtype.is_float else "bool" if param.dtype is BOOL else "SymInt"

        params = ", ".join(f"{kind(position, param)} arg{position}" for position, param in enumerate(self.params))
        results = ", ".join(["Tensor"] * self.output_count)
        return f"({params}) -> " + (results if self.output_count == 1 else f"({results})")


class _Compiled(_Adapter):
    def __init__(self, kernel: JITKernel) -> None:
        self.kernel, signature = kernel, kernel._signature
        if signature.function.pointers:
            raise ArgumentError("custom_op: PyTorch cannot see what a T.ptr points to", "Declare it as a T.Tensor.")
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


def _empty_outputs(signature: Signature, args: Sequence[Any]) -> list[Any]:
    """The sizes may be PyTorch's symbols."""
    values: dict[object, Any] = dict(zip(signature.inputs, args, strict=True))

    def value(expr: Expr) -> Any:
        match expr:
            case Const():
                return expr.value
            case Var():
                return values[expr]
            case Cast():
                return value(expr.value)
            case Apply() if expr.op in _ON_SIZES:
                return _ON_SIZES[expr.op](*map(value, expr.args))
        raise ArgumentError(f"{signature.function.name}: PyTorch cannot infer the size {expr}")

    for solution in signature.solutions:
        tensor, axis = values[solution.entry.tensor], solution.entry.axis
        found = tensor.stride(axis) if solution.entry.is_stride else tensor.shape[axis]
        values[solution.size] = (found - value(solution.rest)) // solution.factor
    device = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
    return [
        torch.empty([*map(value, out.shape)], dtype=getattr(torch, out.dtype.name), device=device)
        for out in signature.outputs
    ]


def save_values(ctx: Any, values: Sequence[Any]) -> None:
    """Keeps tensors and other values for a backward pass."""
    ctx.scalars = [None if isinstance(value, torch.Tensor) else value for value in values]
    ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in values))


def saved_values(ctx: Any) -> list[Any]:
    return [scalar if saved is None else saved for saved, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)]


def _register_backward(registered: Any, backward: Callable[..., Any], name: str, keeps_result: bool) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.is_single, ctx.count = not isinstance(output, tuple), len(inputs)
        save_values(ctx, [*inputs, *([output if keeps_result else None] if ctx.is_single else output)])

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        values = saved_values(ctx)
        args, results = values[: ctx.count], tuple(values[ctx.count :])
        found = backward(*((grads[0], results[0]) if ctx.is_single else (grads, results)), *args)
        found = tuple(found) if isinstance(found, tuple | list) else (found,)
        if len(found) != ctx.count:
            raise ArgumentError(
                f"{name}: `backward` gave {len(found)} gradients for {ctx.count} arguments",
                "Give None for an argument that has none.",
            )
        return found

    registered.register_autograd(differentiate, setup_context=save)
