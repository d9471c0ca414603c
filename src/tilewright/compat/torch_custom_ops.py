"""Runs a custom operator's CUDA kernel for device tensors, so that a test compares it with the CPU's kernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tilewright.compat.patching import intercept
from tilewright.compat.torch_memory import is_marked, memories_in
from tilewright.compat.torch_operators import Function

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
