"""Keeps PyTorch's record of a computation true across a kernel, which it cannot see into.

A tensor that is written has its version bumped, as by an in-place operator. One that depends on a tensor that requires
a gradient gets a node in the graph whose backward raises. Whatever would record the call and leave it out is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NoReturn

from tilewright.errors import ArgumentError, Error
from tilewright.runtime.arrays import is_torch

_USE_AN_OPERATOR = "Make it an operator with tilewright.torch.custom_op, or use those in tilewright.torch."


class _NoBackward(Error, RuntimeError):
    """Also what autograd itself raises for a function that it cannot differentiate."""


@cache
def observer_test() -> Callable[[], bool]:
    """Gives a quick test, which is true whenever something other than reverse-mode autograd may be watching."""
    torch = sys.modules["torch"]
    forward_mode, dispatch = vars(torch.autograd.forward_ad), vars(sys.modules["torch.utils._python_dispatch"])
    modes, is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    return lambda: (
        forward_mode["_current_level"] >= 0 or dispatch["_is_in_torch_dispatch_mode"] or modes() > 0 or is_tracing()
    )


def is_plain_call(tensors: Iterable[Any]) -> bool:
    """Whether autograd has nothing to record of a call with these PyTorch tensors, some of which may be None."""
    needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return not (observer_test()() or (needs_gradient and sys.modules["torch"].is_grad_enabled()))


def recorded(name: str, read: Iterable[object], written: Iterable[object], run: Callable[[], Any]) -> Any:
    """Make a call that reads and writes some arguments, of any kind, and returns a new tensor or several."""
    sources, targets = ([arg for arg in args if is_torch(arg)] for args in (read, written))
    if not sources and not targets:
        return run()
    if (compiler := sys.modules["torch"].compiler).is_dynamo_compiling():  # It must break its graph around all of this.
        return compiler.disable(recorded)(name, sources, targets, run)
    if observer_test()():
        _refuse_observers(name, [*sources, *targets])
    return without_backward(name, sources, targets, run)


def without_backward(name: str, sources: list[Any], targets: list[Any], run: Callable[[], Any]) -> Any:
    torch = sys.modules["torch"]
    needing = [tensor for tensor in (*sources, *targets) if tensor.requires_grad] if torch.is_grad_enabled() else []
    if not needing:
        return _writing(targets, run)
    # The history of a view is that of its base. Asking a view for its own fails once the base has been written.
    bases = [tensor if _is_parameter(tensor) else _base(tensor) for tensor in targets]
    needing = [_base(tensor) if any(_base(tensor) is base for base in bases) else tensor for tensor in needing]
    if any(_is_parameter(base) and any(tensor is not base for tensor in needing) for base in bases):
        problem = "it writes a leaf tensor that requires a gradient, from another that requires one"
        raise ArgumentError(f"{name}: {problem}", "Call it under torch.no_grad(), as for PyTorch's in-place operators.")
    with torch.no_grad():
        result = _writing(targets, run)
    results = result if isinstance(result, list | tuple) else [result]
    for tensor in (*bases, *(new for new in results if not any(new is target for target in targets))):
        if is_torch(tensor) and (tensor.is_floating_point() or tensor.is_complex()) and not _is_parameter(tensor):
            _node().apply(tensor, name, *needing)
    return result


def _writing(targets: list[Any], run: Callable[[], Any]) -> Any:
    try:
        return run()
    except ArgumentError:  # Nothing has been written.
        targets = []
        raise
    finally:
        if targets:
            sys.modules["torch"].autograd.graph.increment_version(targets)


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _is_parameter(tensor: Any) -> bool:
    """A leaf has no history to spoil: its gradient is for whatever value it has."""
    return bool(tensor.requires_grad and (tensor._base is None or not tensor._base.requires_grad) and tensor.is_leaf)


@cache
def _node() -> Any:
    def forward(context: Any, tensor: Any, name: str, *sources: Any) -> Any:
        context.kernel = name
        context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, gradient: Any) -> NoReturn:
        remedy = f"{_USE_AN_OPERATOR} If no gradient should flow through it, detach its arguments."
        raise _NoBackward(f"{context.kernel} has no backward, and a gradient was asked for through it", remedy)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("KernelWithNo", (sys.modules["torch"].autograd.Function,), members)  # PyTorch appends "Backward".


def _refuse_observers(name: str, tensors: list[Any]) -> None:
    torch = sys.modules["torch"]
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()):
        raise ArgumentError(f"{name}: PyTorch is tracing, and would leave this call out of its graph", _USE_AN_OPERATOR)
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise ArgumentError(f"{name}: an argument has a tangent, and there is no forward-mode derivative", "Detach it.")
