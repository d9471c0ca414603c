"""A move between the host and the device copies. A move to where a tensor is gives the tensor itself."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

import torch

from tilewright.compat.patching import intercept, intercept_everywhere
from tilewright.compat.torch_memory import (
    CUDA,
    STAND_IN,
    is_marked,
    is_on_device,
    is_pinned,
    mark,
    memory_of,
    names_device,
    pinned,
    place,
    real_device,
)
from tilewright.compat.torch_operators import Function, placing

_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")

_exported: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The device memory that has gone out through DLPack, by the address that it was given under."""


def copy_on_moves() -> None:
    tensor = torch.Tensor
    intercept(tensor, "to", _to)
    intercept(tensor, "cuda", lambda _, self, device=None, non_blocking=False, **layout: self.to(CUDA, **layout))
    intercept(tensor, "cpu", lambda _, self, **layout: self.to("cpu", **layout))
    intercept(tensor, "type_as", lambda _, self, other: self.to(other))
    intercept(tensor, "type", _type)
    intercept(tensor, "new_tensor", _new_tensor)
    intercept(tensor, "numpy", _numpy)
    intercept(tensor, "pin_memory", _pin_memory)
    tensor.is_pinned = is_pinned
    intercept(torch._C._nn, "_parse_to", _parse_to)
    intercept(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name in _TENSOR_TYPES:
        host_type = getattr(torch, f"{name}Tensor")
        members = {"__module__": "torch.cuda", "dtype": host_type.dtype, "is_cuda": True}
        setattr(torch.cuda, f"{name}Tensor", _DeviceTensorType(f"{name}Tensor", (), members))
    _move_storages()
    intercept_everywhere(torch._C, "_to_dlpack", _to_dlpack)
    intercept(torch._C, "_to_dlpack_versioned", _to_dlpack)
    intercept(torch._C, "_from_dlpack", _from_dlpack)


def _arrived(source: Any, result: Any, on_device: bool) -> Any:
    """`result` is `source` converted by PyTorch, which saw no change of device."""
    was_on_device = is_on_device(source)
    if on_device != was_on_device:
        result = result.clone() if memory_of(result) is memory_of(source) else result
        if result.grad_fn is not None:  # The gradient is copied back.
            result.grad_fn.register_hook(lambda grads, _: tuple(_copy(grad, was_on_device) for grad in grads))
    return place(result, on_device)


def _copy(tensor: Any, on_device: bool) -> Any:
    return None if tensor is None else place(tensor.clone(), on_device)


def _destination(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool | None:
    """Whether these arguments of `to` lead to the device. None if they name no place."""
    target = (
        args[0] if args and not isinstance(args[0], torch.dtype) else keywords.get("device", keywords.get("tensor"))
    )
    return None if target is None else is_on_device(target) or names_device(target)


def _with_real_device(original: Function, *args: Any, **keywords: Any) -> Any:
    if "device" in keywords:
        keywords["device"] = real_device(keywords["device"])
    return original(*map(real_device, args[:1]), *args[1:], **keywords)


def _to(original: Function, tensor: Any, /, *args: Any, **keywords: Any) -> Any:
    if (on_device := _destination(args, keywords)) is None:
        return original(tensor, *args, **keywords)
    return _arrived(tensor, _with_real_device(original.__get__(tensor), *args, **keywords), on_device)


def _parse_to(original: Function, /, *args: Any, **keywords: Any) -> Any:
    """`Module.to` reads its arguments with this."""
    device, *rest = _with_real_device(original, *args, **keywords)
    return STAND_IN if _destination(args, keywords) else device, *rest


def _new_tensor(original: Function, tensor: Any, data: Any, *, device: Any = None, **keywords: Any) -> Any:
    device = real_device(tensor.device if device is None else device)
    return place(original(tensor, data, device=device, **keywords), device is STAND_IN)


def _numpy(original: Function, tensor: Any, *, force: bool = False) -> Any:
    return original(tensor.cpu() if force else tensor, force=force)


def _pin_memory(original: Function, tensor: Any, device: object = None) -> Any:
    return tensor if is_pinned(tensor) else pinned(_copy(tensor, False))


def constructors() -> dict[str, Function]:
    """The functions that take data. They follow it only if it is a tensor, and must not share it across a move."""
    make, convert, as_array = placing(torch.tensor), torch.as_tensor, placing(torch.asarray)

    def tensor(data: Any, *, device: Any = None, **keywords: Any) -> Any:
        return make(data, device=_place_of(data) if device is None else device, **keywords)

    def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
        return (data if isinstance(data, torch.Tensor) else convert(data, dtype=dtype)).to(device, dtype)

    def asarray(obj: Any, *, device: Any = None, copy: bool | None = None, **keywords: Any) -> Any:
        if device is not None and names_device(device) != is_on_device(obj):
            if copy is False:
                raise ValueError(f"can't alias memory from another device on '{device}'")
            obj, copy = (obj.to(device), None) if isinstance(obj, torch.Tensor) else (obj, True)
        return as_array(obj, device=_place_of(obj) if device is None else device, copy=copy, **keywords)

    return {"tensor": tensor, "as_tensor": as_tensor, "asarray": asarray}


def _place_of(data: object) -> Any:
    return data.device if isinstance(data, torch.Tensor) else "cpu"


class _DeviceTensorType(type):
    """The type of `torch.cuda.FloatTensor` and its kin."""

    def __call__(cls, *args: Any, device: object = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda()

    def __instancecheck__(cls, instance: object) -> bool:
        return is_on_device(instance) and isinstance(instance, getattr(torch, cls.__name__))


def _host_type(tensor_type: Any) -> tuple[Any, bool]:
    """A tensor type or its name as the host spells it, and whether it was the device's."""
    if isinstance(tensor_type, _DeviceTensorType):
        return f"torch.{tensor_type.__name__}", True
    if isinstance(tensor_type, str) and ".cuda." in tensor_type:
        return tensor_type.replace(".cuda.", "."), True
    return tensor_type, False


def _type(original: Function, tensor: Any, dtype: Any = None, *args: Any, **keywords: Any) -> Any:
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype, *args, **keywords)
    with torch._C.DisableTorchFunction():  # It would call this again, with the host's spelling.
        if dtype is None:
            return original(tensor).replace("torch.", "torch.cuda." if is_on_device(tensor) else "torch.")
        host_type, on_device = _host_type(dtype)
        dtype = original(torch.empty(0), host_type).dtype
    return tensor.to(CUDA if on_device else "cpu", dtype, *args, **keywords)


def _set_default_tensor_type(original: Function, tensor_type: Any) -> None:
    host_type, on_device = _host_type(tensor_type)
    original(host_type)
    torch.set_default_device(CUDA if on_device else None)


def _move_storages() -> None:
    """`deepcopy`, `pickle`, `torch.save` and `multiprocessing` all work on storages."""
    storage, clone = torch.UntypedStorage, torch.UntypedStorage.clone
    storage.clone = lambda self: mark(clone(self), is_marked(self))
    storage.cpu = lambda self: clone(self) if is_marked(self) else self
    storage.cuda = lambda self, device=None, non_blocking=False: self if is_marked(self) else mark(clone(self))
    torch.serialization.register_package(
        0,  # Ahead of the CPU's.
        lambda memory: str(CUDA) if is_marked(memory) else None,
        lambda memory, location: mark(memory) if names_device(location) else None,
    )
    ForkingPickler.register(storage, _share)


def _share(storage: Any) -> tuple[Any, ...]:
    rebuild, args = torch.multiprocessing.reductions.reduce_storage(storage)
    return (_rebuild_on_device, (rebuild, *args)) if is_marked(storage) else (rebuild, args)


def _rebuild_on_device(rebuild: Function, *args: Any) -> Any:
    return mark(rebuild(*args))


def _to_dlpack(original: Function, tensor: Any, *args: Any, **keywords: Any) -> Any:
    if is_on_device(tensor):
        _exported[tensor.data_ptr()] = memory_of(tensor)
    return original(tensor, *args, **keywords)


def _from_dlpack(original: Function, capsule: object) -> Any:
    tensor = original(capsule)
    return place(tensor, tensor.data_ptr() in _exported)
