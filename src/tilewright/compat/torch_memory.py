"""Tells device tensors from host tensors, though both are ordinary tensors in the CPU's memory.

The difference is a mark on the storage. So views and in-place operators keep it with no help, it holds in every
thread, and a kernel's launcher reads a device tensor as it does any other.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from tilewright.compat.device import announce

CUDA = torch.device("cuda", 0)
"""What a script is told."""
STAND_IN = torch.device("cpu")
"""What libraries are told. It equals the CPU, but its identity shows when it comes back as `device=x.device`."""

_Tensor, _untyped_storage = torch.Tensor, torch.Tensor.untyped_storage
_ON_DEVICE, _PINNED = "_tilewright_on_device", "_tilewright_pinned"


def names_device(device: Any) -> bool:
    """True of "cuda", "cuda:1", a torch.device of those, and a device's number."""
    kind = device.partition(":")[0] if isinstance(device, str) else getattr(device, "type", None)
    if type(device) is int or (isinstance(kind, str) and kind == "cuda"):
        announce()
        return True
    return device is STAND_IN


def real_device(device: Any) -> Any:
    return STAND_IN if names_device(device) else device


def memory_of(tensor: Any) -> Any:
    """What carries a tensor's mark: its storage, which PyTorch keeps one Python object for, or else the tensor."""
    if has_torch_function_unary(tensor):
        with torch._C.DisableTorchFunction():
            return memory_of(tensor)
    try:
        return _untyped_storage(tensor)
    except RuntimeError:  # It is sparse, or a wrapper of torch.func's.
        functorch = torch._C._functorch
        return memory_of(functorch.get_unwrapped(tensor)) if functorch.is_functorch_wrapped_tensor(tensor) else tensor


def memories_in(values: Iterable[object]) -> list[Any]:
    """The memories of the tensors among `values`, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, _Tensor):
            found.append(memory_of(value))
        elif isinstance(value, (list, tuple)):
            found += memories_in(value)
    return found


def is_marked(memory: object) -> bool:
    return getattr(memory, _ON_DEVICE, False)


def mark(memory: Any, on_device: bool = True) -> Any:
    setattr(memory, _ON_DEVICE, on_device)
    return memory


def is_on_device(value: object) -> bool:
    return isinstance(value, _Tensor) and is_marked(memory_of(value))


def place(result: Any, on_device: bool = True, operands: Iterable[object] = ()) -> Any:
    """Say where the tensors in `result` are. One that shares the memory of an operand stays where that is."""
    for memory in memories_in((result,)):
        for operand in operands:
            if operand is memory:
                break
        else:
            mark(memory, on_device)
    return result


def is_pinned(tensor: Any, device: object = None) -> bool:
    return getattr(memory_of(tensor), _PINNED, False)


def pinned(tensor: Any) -> Any:
    setattr(memory_of(tensor), _PINNED, True)
    return tensor
