"""What a tensor says of where it is, and the other things in PyTorch that take a device's name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from tilewright.compat.patching import for_scripts, intercept, is_library, when_imported
from tilewright.compat.torch_memory import CUDA, STAND_IN, is_on_device, names_device, place, real_device


def redirect_devices() -> None:
    tensor = torch.Tensor
    tensor.device = property(_answer(tensor.device.__get__, to_scripts=CUDA, to_libraries=STAND_IN))
    tensor.is_cuda = property(_answer(tensor.is_cuda.__get__, to_scripts=True, to_libraries=False))
    tensor.is_cpu = property(_answer(tensor.is_cpu.__get__, to_scripts=False, to_libraries=True))
    tensor.get_device = _answer(tensor.get_device, to_scripts=CUDA.index, to_libraries=-1)
    torch.get_device = _answer(torch.get_device, to_scripts=CUDA.index, to_libraries=-1)
    tensor.record_stream = lambda self, stream: None
    intercept(torch, "get_default_device", lambda original: CUDA if (found := original()) is STAND_IN else found)
    _redirect_generators()
    _redirect_autocast()
    when_imported("torch._subclasses.fake_tensor", _redirect_fake_tensors)
    when_imported("torch._dynamo", _redirect_traced_tensors)


def _answer(original: Callable[[Any], Any], to_scripts: object, to_libraries: object) -> Callable[[Any], Any]:
    """Replaces a property or method of tensors. A device tensor gives one of these two answers, by who is asking."""

    def answer(tensor: Any) -> Any:
        if not is_on_device(tensor) or tensor.is_meta:  # A fake tensor's operators compute on meta tensors.
            return original(tensor)
        return to_libraries if is_library(sys._getframe(1)) else to_scripts

    answer.__name__ = original.__name__
    return answer


def _redirect_fake_tensors(module: Any) -> None:
    """A custom operator's fake kernel is handed these, and often checks them as the real kernel does."""
    fake = module.FakeTensor
    fake.device = fake.device.getter(_answer(fake.device.fget, to_scripts=CUDA, to_libraries=STAND_IN))

    def convert(original: Callable[..., Any], converter: object, mode: object, t: Any, *args: Any, **kw: Any) -> Any:
        return place(original(converter, mode, t, *args, **kw), is_on_device(t))

    intercept(module.FakeTensorConverter, "from_real_tensor", convert)


def _redirect_traced_tensors(dynamo: Any) -> None:
    """Dynamo answers for a tensor in the code that it traces, and that code is the script's."""

    def answering(answer: object) -> Callable[..., Any]:
        def attribute(original: Callable[..., Any], variable: Any, translator: Any) -> Any:
            if not is_library(translator) and is_on_device(variable.as_proxy().node.meta.get("example_value")):
                return dynamo.variables.ConstantVariable.create(answer)
            return original(variable, translator)

        return attribute

    for name, answer in {"device": CUDA, "is_cuda": True}.items():
        intercept(dynamo.variables.TensorVariable, f"method_attr_{name}", answering(answer))


def _redirect_generators() -> None:
    original = torch.Generator
    on_device = type(original)("Generator", (original,), {"__module__": "torch", "device": CUDA})

    class Redirecting(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return (on_device if names_device(device) else original)(real_device(device))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    torch.Generator = Redirecting("Generator", (original,), {"__module__": "torch"})


def _redirect_autocast() -> None:
    def start(
        original: Callable[..., Any], self: Any, device_type: str, dtype: Any = None, *rest: Any, **kw: Any
    ) -> None:
        if names_device(device_type):  # Its default is float16, where the CPU's is bfloat16.
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        if dtype is torch.float32:  # The CPU refuses this one, with a warning.
            dtype, rest, kw = None, (), {"enabled": False}
        original(self, device_type, dtype, *rest, **kw)

    def decorate(original: Callable[..., Any], /, *args: Any, device_type: str, **keywords: Any) -> Any:
        return original(*args, device_type="cpu" if device_type == "cuda" else device_type, **keywords)

    is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype

    def serving(device_type: str) -> str:
        return "cpu" if device_type == "cuda" and is_enabled("cpu") else device_type

    torch.is_autocast_enabled = for_scripts(is_enabled, lambda device_type="cuda": is_enabled(serving(device_type)))
    torch.get_autocast_dtype = for_scripts(dtype_of, lambda device_type: dtype_of(serving(device_type)))
    intercept(torch.autocast, "__init__", start)
    for name in ("custom_fwd", "custom_bwd"):
        intercept(torch.amp, name, decorate)
