"""Keeps PyTorch's record of a computation true across a kernel, which it cannot see into.

A tensor that is written has its version bumped, as by an in-place operator. One that depends on a tensor that requires
a gradient gets a node in the graph whose backward raises. Whatever would record the call and leave it out is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NoReturn

from tilewright.dynamo import outside_dynamo
from tilewright.errors import ArgumentError, Error
from tilewright.runtime.arrays import is_torch, observer_test

Replaced = Callable[[], Iterable[Any]]
"""Gives the written arguments of which nothing is left. Finding them takes a proof, so it is done only if need be."""

USE_AN_OPERATOR = "Make it an operator with tilewright.torch.custom_op, or use those in tilewright.torch."


class _NoBackward(Error, RuntimeError):
    """Also what autograd itself raises for a function that it cannot differentiate."""


def is_plain_call(tensors: Iterable[Any]) -> bool:
    """Whether autograd has nothing to record of a call with these PyTorch tensors, some of which may be None."""
    needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return not (observer_test()() or (needs_gradient and sys.modules["torch"].is_grad_enabled()))


@outside_dynamo
def recorded(
    name: str, read: Iterable[object], written: Iterable[object], replaced: Replaced, run: Callable[[], Any]
) -> Any:
    """Make a call that reads and writes some arguments, of any kind, and returns a new tensor or several."""
    sources, targets = ([arg for arg in args if is_torch(arg)] for args in (read, written))
    if not sources and not targets:
        return run()
    if observer_test()():
        _refuse_observers(name, [*sources, *targets])
    return without_backward(name, sources, targets, run, replaced)


def without_backward(
    name: str, sources: list[Any], targets: list[Any], run: Callable[[], Any], replaced: Replaced = tuple
) -> Any:
    torch = sys.modules["torch"]
    needing = [tensor for tensor in (*sources, *targets) if tensor.requires_grad] if torch.is_grad_enabled() else []
    if not needing:
        return _writing(targets, run)
    # The history of a view is that of its base.
    bases = [tensor if _is_parameter(tensor) else _base(tensor) for tensor in targets]
    views = [tensor for tensor in (*sources, *targets) if _is_among(tensor._base, bases)]
    needing = [_base(tensor) if _is_among(tensor, views) else tensor for tensor in needing]
    if any(_is_parameter(base) and any(tensor is not base for tensor in needing) for base in bases):
        problem = "it writes a leaf tensor that requires a gradient, from another that requires one"
        raise ArgumentError(f"{name}: {problem}", "Call it under torch.no_grad(), as for PyTorch's in-place operators.")
    with torch.no_grad():
        result = _writing(targets, run)
    results = [new for new in (result if isinstance(result, list | tuple) else [result]) if is_torch(new)]
    results = [new for new in results if not _is_among(new, targets)]
    if not any(source.requires_grad for source in sources):
        constants = [t.detach_() for t in replaced() if _is_among(t, bases) and not _is_parameter(t)]
        bases, results = [base for base in bases if not _is_among(base, constants)], []
    # PyTorch would refuse all use of a view from `chunk` or `no_grad`, for fear of a wrong gradient.
    for view in (*views, *(new for new in results if new._base is not None)):
        torch._C._autograd._set_creation_meta(view, torch._C._autograd.CreationMeta.DEFAULT)
    for tensor in (*bases, *results):
        if (tensor.is_floating_point() or tensor.is_complex()) and not (_is_parameter(tensor) or tensor.is_inference()):
            _node().apply(tensor, name, *needing)
    return result


def _is_among(tensor: object, tensors: list[Any]) -> bool:
    return any(tensor is other for other in tensors)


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


def _refuse_gradient(name: str) -> NoReturn:
    remedy = f"{USE_AN_OPERATOR} If no gradient should flow through it, detach its arguments."
    raise _NoBackward(f"{name} has no backward, and a gradient was asked for through it", remedy)


@cache
def _node() -> Any:
    def forward(context: Any, tensor: Any, name: str, *sources: Any) -> Any:
        context.kernel, context.types = name, [(given.shape, given.dtype) for given in (tensor, *sources)]
        context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        if not _is_making_a_graph():
            _refuse_gradient(context.kernel)
        first, *others = (refusal_operator()(gradient, shape, dtype, context.kernel) for shape, dtype in context.types)
        return first, None, *others

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("KernelWithNo", (sys.modules["torch"].autograd.Function,), members)  # PyTorch appends "Backward".


@cache
def refusal_operator() -> Any:
    """An operator that raises. `torch.compile` traces a backward ahead of time, even one that will never run.

    It also makes up zeros for the gradient of a result that was not differentiated, so those pass. That loses nothing:
    a backward is linear in its gradient, and AOTAutograd refuses a second derivative.
    """

    def run(gradient: Any, shape: list[int], dtype: Any, name: str) -> Any:
        if gradient.any():
            _refuse_gradient(name)
        return gradient.new_zeros(shape, dtype=dtype)

    schema = "(Tensor gradient, SymInt[] shape, ScalarType dtype, str name) -> Tensor"
    operator = sys.modules["torch"].library.custom_op("tilewright::no_backward", run, mutates_args=(), schema=schema)
    operator.register_fake(lambda gradient, shape, dtype, name: gradient.new_empty(shape, dtype=dtype))
    return operator


def _is_making_a_graph() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxies and proxies.get_proxy_mode())


def _refuse_observers(name: str, tensors: list[Any]) -> None:
    torch = sys.modules["torch"]
    if torch.jit.is_tracing() or _is_making_a_graph():
        raise ArgumentError(f"{name}: PyTorch is tracing, and would leave this call out of its graph", USE_AN_OPERATOR)
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise ArgumentError(f"{name}: an argument has a tangent, and there is no forward-mode derivative", "Detach it.")
