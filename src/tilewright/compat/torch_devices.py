"""Sends each way of naming a CUDA device in PyTorch to the CPU.

Functions are wrapped one by one. A `TorchFunctionMode` would slow every operator, and misses other threads and the
backward pass.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tilewright.compat.device import announce
from tilewright.compat.patching import for_scripts, intercept

_WITHOUT_SCHEMA = {"asarray", "new", "new_tensor"}
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")


def on_host(device: Any) -> Any:
    """ "cpu" for "cuda", "cuda:1", a torch.device of those, or a device's number. Anything else is itself."""
    kind = device.partition(":")[0] if isinstance(device, str) else getattr(device, "type", None)
    if type(device) is int or (isinstance(kind, str) and kind == "cuda"):
        announce()
        return "cpu"
    return device


def redirect_devices(torch: Any) -> None:
    defaults = importlib.import_module("torch.utils._device")
    defaults._device_constructors()  # It remembers the functions that a default device applies to: the originals.
    intercept(defaults.DeviceContext, "__init__", _with_device_second)
    intercept(torch, "set_default_device", lambda original, device: original(on_host(device)))
    for name in _taking_a_device(torch) - {"to", "Generator"}:
        intercept(torch.Tensor if name.startswith("new") else torch, name, _with_device_keyword)
    for name in ("fftfreq", "rfftfreq"):
        intercept(torch.fft, name, _with_device_keyword)
    for owner in (torch.Tensor, torch.nn.Module):
        intercept(owner, "to", _with_device_second)
    intercept(torch, "load", _load)
    intercept(torch.library.CustomOpDef, "register_kernel", _register_kernel)
    _redirect_tensors(torch)
    _redirect_generators(torch)
    _redirect_autocast(torch)


def _taking_a_device(torch: Any) -> set[str]:
    return _WITHOUT_SCHEMA | {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and not schema.name.startswith("aten::_")
        if any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments)
    }


def _with_device_keyword(original: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    if "device" in keywords:
        keywords["device"] = on_host(keywords["device"])
    keywords.pop("pin_memory", None)
    return original(*args, **keywords)


def _with_device_second(original: Callable[..., Any], owner: Any, /, *args: Any, **keywords: Any) -> Any:
    return _with_device_keyword(original, owner, *map(on_host, args[:1]), *args[1:], **keywords)


def _load(original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **keywords: Any) -> Any:
    return original(f, on_host(map_location) or "cpu", *args, **keywords)


def _register_kernel(original: Callable[..., Any], operator: Any, device_types: Any, /, *rest: Any) -> Any:
    """A custom operator's CUDA kernel serves the CPU."""
    if device_types is not None:
        named = [device_types] if isinstance(device_types, str) else device_types
        device_types = list(dict.fromkeys(map(on_host, named)))
    return original(operator, device_types, *rest)


def _redirect_tensors(torch: Any) -> None:
    def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **memory_format: Any) -> Any:
        return tensor.to("cuda", **memory_format)

    def retyped(original: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        return original(*(arg.replace(".cuda.", ".") if isinstance(arg, str) else arg for arg in args), **keywords)

    torch.Tensor.cuda = cuda
    torch.Tensor.is_cuda = property(for_scripts(torch.Tensor.is_cuda.__get__, lambda tensor: tensor.is_cpu))
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    intercept(torch.Tensor, "type", retyped)
    intercept(torch, "set_default_tensor_type", retyped)
    for name in _TENSOR_TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))


def _redirect_generators(torch: Any) -> None:
    original = torch.Generator

    class Redirecting(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return original(on_host(device))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    torch.Generator = Redirecting("Generator", (original,), {"__module__": "torch"})


def _redirect_autocast(torch: Any) -> None:
    def start(
        original: Callable[..., Any], self: Any, device_type: str, dtype: Any = None, *rest: Any, **kw: Any
    ) -> None:
        if device_type == "cuda":  # Its default is float16, where the CPU's is bfloat16.
            device_type, dtype = on_host(device_type), dtype or torch.get_autocast_dtype("cuda")
        if dtype is torch.float32:  # The CPU refuses this one, with a warning.
            dtype, rest, kw = None, (), {"enabled": False}
        original(self, device_type, dtype, *rest, **kw)

    def decorate(original: Callable[..., Any], /, *args: Any, device_type: str, **keywords: Any) -> Any:
        return original(*args, device_type="cpu" if device_type == "cuda" else device_type, **keywords)

    intercept(torch.autocast, "__init__", start)
    for name in ("custom_fwd", "custom_bwd"):
        intercept(torch.amp, name, decorate)
