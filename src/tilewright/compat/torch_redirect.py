"""Everything that is changed in PyTorch when the CPU stands in for its GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from tilewright.compat.device import stands_in
from tilewright.compat.patching import for_scripts, intercept, when_imported
from tilewright.compat.torch_cuda import imitate_cuda
from tilewright.compat.torch_matmuls import widen_matmuls
from tilewright.profiling.timing import do_bench


def redirect_torch(torch: Any) -> None:
    if not stands_in(torch):
        return
    _tell_devices_apart(torch)
    imitate_cuda(torch)
    widen_matmuls(torch)
    for owner in (torch, torch.Tensor):
        intercept(owner, "histc", _count_integers_too)
    intercept(torch, "compile", _compile_eagerly)
    torch.jit.script = for_scripts(torch.jit.script, lambda obj, *args, **keywords: obj)
    # A script may allow only attention back ends that the CPU lacks.
    when_imported("torch.nn.attention", lambda module: intercept(module, "sdpa_kernel", _any_back_end))
    intercept(torch.backends.cuda, "sdp_kernel", _any_back_end)
    intercept(torch.profiler.profile, "__init__", _profile_host)
    when_imported("triton.testing", lambda module: intercept(module, "do_bench", _bench_on_host))


def _tell_devices_apart(torch: Any) -> None:
    # These modules import PyTorch, which a script may never need.
    from tilewright.compat import torch_devices, torch_moves, torch_placement
    from tilewright.compat.torch_operators import wrap_operators

    wrap_operators(torch_moves.constructors())
    torch_moves.copy_on_moves()
    torch_devices.redirect_devices()
    torch_placement.place_gradients()
    torch_placement.choose_kernels()
    torch_placement.place_outputs()
    # A lazy module's parameters take only the methods on this list, which must be the wrapped ones.
    allowed = torch.nn.parameter.UninitializedTensorMixin._allowed_methods
    allowed += [getattr(torch.Tensor, method.__name__, method) for method in allowed]


def _compile_eagerly(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Inductor needs a C++ compiler and many seconds, for a reference that is just as right without it."""
    if options.get("backend", "inductor") != "inductor":
        return original(model, **options)
    return (lambda function: function) if model is None else model


def _count_integers_too(original: Callable[..., Any], input: Any, *args: Any, **keywords: Any) -> Any:
    """PyTorch has `histc` of integers only for CUDA, and MoE references count their experts with it."""
    if input.is_floating_point():
        return original(input, *args, **keywords)
    return original(input.double(), *args, **keywords).to(input.dtype)


def _profile_host(original: Callable[..., None], self: object, **options: Any) -> None:
    original(self, **options | {"activities": None})  # That is, all that this machine has.


def _any_back_end(*args: object, **keywords: object) -> Any:
    return nullcontext()


def _bench_on_host(
    original: object,
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Any = None,
    return_mode: str = "mean",
) -> Any:
    def afresh() -> None:
        for tensor in grad_to_none or ():
            tensor.grad = None
        fn()

    return do_bench(afresh, warmup, rep, quantiles=quantiles, return_mode=return_mode)
