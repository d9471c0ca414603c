"""Places the tensors that PyTorch's own operators do not make."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.compat.patching import intercept, intercept_everywhere, when_imported
from tilewright.compat.torch_graphs import Graph
from tilewright.compat.torch_memory import is_marked, is_on_device, memories_in, place
from tilewright.compat.torch_operators import Function
from tilewright.jit.kernel import JITKernel
from tilewright.runtime import arrays

# Runs a custom operator's CUDA kernel for device tensors, so that a test compares it with the CPU's kernel.


_Key = torch.DispatchKey


def choose_kernels() -> None:
    intercept(torch.library.Library, "impl", _register)


def _register(original: Function, library: Any, op_name: Any, fn: Function, dispatch_key: str = "", **kw: Any) -> None:
    original(library, op_name, fn, dispatch_key, **kw)
    if (dispatch_key or library.dispatch_key) == "CUDA":
        name = op_name if isinstance(op_name, str) else op_name.name()
        name = name if "::" in name else f"{library.ns}::{name}"
        # Every call passes this key just before its back end's. An operator with no tensors already uses it.
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect"):
            original(library, op_name, partial(_choose, name), "BackendSelect", with_keyset=True)


def _choose(name: str, keys: Any, /, *args: Any, **keywords: Any) -> Any:
    """The CUDA kernel serves host tensors too, if nothing else does."""
    keys = keys.remove(_Key.BackendSelect)
    if keys.highestPriorityTypeId() == _Key.CPU:
        is_on_device = any(map(is_marked, memories_in((*args, *keywords.values()))))
        if is_on_device or not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU"):
            keys = torch.DispatchKeySet(_Key.CUDA)
    return torch._library.utils.lookup_op(name).redispatch(keys, *args, **keywords)


# Puts a gradient where its tensor is. Autograd computes in C++, so this happens wherever Python is handed one.


def place_gradients() -> None:
    grad = torch.Tensor.grad
    torch.Tensor.grad = property(
        lambda tensor: _placed(grad.__get__(tensor), is_on_device(tensor)), grad.__set__, grad.__delete__
    )
    intercept(torch.Tensor, "register_hook", _register_hook)
    intercept(torch.autograd, "_engine_run_backward", _run_backward)
    functions = torch.autograd.function
    functions._SingleLevelFunction.apply = classmethod(_forward)
    intercept(functions.BackwardCFunction, "apply", _backward)
    intercept(functions.BackwardCFunction, "apply_boxed", _boxed_backward)


def _placed(grad: Any, on_device: bool) -> Any:
    return place(grad) if on_device else grad


def _place_each(grads: Sequence[Any], on_device: Iterable[bool]) -> None:
    for grad, is_there in zip(grads, on_device, strict=False):
        _placed(grad, is_there)


def _register_hook(original: Function, tensor: Any, hook: Function) -> Any:
    return original(tensor, (lambda grad: hook(place(grad))) if is_on_device(tensor) else hook)


def _run_backward(original: Function, /, *args: Any, **keywords: Any) -> Any:
    """It returns gradients only to `torch.autograd.grad`, whose inputs are its fifth argument."""
    if grads := original(*args, **keywords):
        _place_each(grads, map(is_on_device, args[4] if len(args) > 4 else keywords["inputs"]))
    return grads


def _forward(function: Any, /, *args: Any, **keywords: Any) -> Any:
    result = super(torch.autograd.function._SingleLevelFunction, function).apply(*args, **keywords)
    outputs = result if isinstance(result, tuple) else (result,)
    for output in outputs:
        if isinstance(output, torch.Tensor) and isinstance(context := output.grad_fn, function._backward_cls):
            context._outputs_on_device = list(map(is_on_device, outputs))
    return result


def _backward(original: Function, context: Any, *grads: Any) -> Any:
    _place_each(grads, getattr(context, "_outputs_on_device", ()))
    return original(context, *grads)


def _boxed_backward(original: Function, context: Any, grads: list[Any]) -> Any:
    """A `Function` with `boxed_grads_call` is given one list."""
    _place_each(grads, getattr(context, "_outputs_on_device", ()))
    return original(context, grads)


# Places the tensors that Tilewright itself makes for a script.


def place_outputs() -> None:
    intercept(JITKernel, "__call__", _beside_arguments)
    when_imported("tilewright.ops.dispatch", lambda module: intercept_everywhere(module, "dispatch", _beside_arguments))
    # Generated inputs start as NumPy arrays.
    intercept_everywhere(arrays, "as_torch", lambda original, array: place(original(array)))


def _beside_arguments(original: Function, /, *args: Any, **keywords: Any) -> Any:
    """Outputs are on the device, unless every tensor argument is on the host."""
    graph = Graph.capturing
    result = graph.record(partial(original, *args, **keywords), args) if graph else original(*args, **keywords)
    if type(result) is list and not result:  # A kernel with no outputs needs no look at its arguments.
        return result
    operands = memories_in(args)
    return place(result, not operands or any(map(is_marked, operands)), operands)
