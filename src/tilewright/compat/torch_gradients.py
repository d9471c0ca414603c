"""Puts a gradient where its tensor is. Autograd computes in C++, so this happens wherever Python is handed one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright.compat.patching import intercept
from tilewright.compat.torch_memory import is_on_device, place
from tilewright.compat.torch_operators import Function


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
