"""A look at some Python state that can be taken again, to see whether the state has changed."""

from __future__ import annotations

import ctypes
import gc
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from numbers import Number
from operator import is_
from types import CellType, FunctionType, GeneratorType, MappingProxyType
from typing import Any

import numpy as np

MISSING = object()
NO_NAMES: Mapping[str, Any] = MappingProxyType({})
CONTENTS = "cell_contents"
ATOMS = (type(None), Number, str, bytes, range, np.generic, np.dtype)
"""Values that never change, and that a kernel cannot tell from equal ones."""


@dataclass(eq=False)
class Read:
    """`function(owner, *keys)` gave `value`. `label` says how the code spells it."""

    function: Callable[..., Any]
    owner: Any
    keys: tuple[Any, ...] = ()
    label: str = ""
    value: Any = MISSING

    @property
    def place(self) -> Hashable:
        return self.function, id(self.owner), self.keys

    def again(self, owner: object = MISSING) -> Any:
        """What it gives now, or would give in another object."""
        try:
            return self.function(self.owner if owner is MISSING else owner, *self.keys)
        except Exception:  # It is not there, however its owner says so.
            return MISSING

    @property
    def has_changed(self) -> bool:
        return not is_same(self.value, self.again())


def is_same(old: Any, new: Any, is_replacement: Callable[[Any, Any], bool] = is_) -> bool:
    """Whether a kernel cannot tell two values apart, as it can 1 and 1.0, or 0.0 and -0.0."""
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        if len(old) != len(new):
            return False
        if is_replacement is is_ and all(map(is_, old, new)):
            return True
        return all(is_same(a, b, is_replacement) for a, b in zip(old, new, strict=True))
    if isinstance(old, int | str | bytes | np.dtype):
        return bool(old == new)
    is_atom = isinstance(old, ATOMS) and not isinstance(old, np.void)
    return (old is new or repr(old) == repr(new)) if is_atom else is_replacement(old, new)


def namespace_of(value: object) -> Mapping[str, Any]:
    """An object's own attributes, found without running any `__getattr__`. A class counts as having none."""
    try:
        return NO_NAMES if isinstance(value, type) else type(value).__getattribute__(value, "__dict__")
    except AttributeError:
        return NO_NAMES


def wrapped(value: object) -> object:
    return namespace_of(value).get("__wrapped__")


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def held_by(cell: CellType) -> object:
    return Read(getattr, cell, (CONTENTS,)).again()


def cached_results(function: Any) -> list[object]:
    """What a `functools.lru_cache` holds, among some of its other parts. Only the garbage collector can tell."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return [result for part in parts if type(part) is dict for result in part.values()]
    # A bounded one shows its results directly, beside a table of links that is no result.
    tables = [part for part in parts if type(part) is dict and "lru_list" in str(set(map(type, part.values())))]
    return [part for part in parts if part is not tables[0]] if tables else []


# The functions that reads are made with, besides `getattr` and its kin.


def contents(collection: Any) -> tuple[object, ...]:
    """A mapping's keys come before its values."""
    if isinstance(collection, dict) and not isinstance(collection, OrderedDict):
        return *dict.keys(collection), *dict.values(collection)
    return (*collection, *collection.values()) if isinstance(collection, Mapping) else tuple(collection)


def answer(function: Callable[..., object], *arguments: object) -> str:
    return str(function(*arguments))


def own_attribute(owner: object, name: str) -> object:
    return vars(owner).get(name, MISSING)


def attribute_count(owner: object) -> int:
    return len(vars(owner))


def array_elements(array: Any) -> object:
    if not isinstance(array, np.ndarray):
        return bytes(array)
    return array.shape, array.dtype, tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def tensor_geometry(tensor: Any) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, str(tensor.device), tensor.requires_grad


def tensor_version(tensor: Any) -> object:
    with sys.modules["torch"]._C.DisableTorchFunction():  # This is no read of the trace's own.
        return tensor_geometry(tensor), tensor.data_ptr(), tensor.is_inference() or tensor._version


def tensor_elements(tensor: Any) -> object:
    """Reading them would wait for a GPU, so there PyTorch's count of the writes stands for them."""
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    if tensor.get_device() >= 0 or not storage.data_ptr() or not tensor.numel():
        return tensor_version(tensor)
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = max(min((last + 1) * tensor.itemsize, storage.nbytes() - start), 0)
    return tensor_geometry(tensor), ctypes.string_at(storage.data_ptr() + start, size)


def iterator_position(iterator: object) -> object:
    """Iterators have no common way to show how far they are, but each keeps that in its own memory or in what it holds.

    Some fill one tuple again and again, so tuples are copied.
    """
    size = iterator.__sizeof__() if isinstance(iterator, GeneratorType) else type(iterator).__basicsize__
    held = ((*part,) if type(part) is tuple else part for part in gc.get_referents(iterator))
    return ctypes.string_at(id(iterator) + object.__basicsize__, size - object.__basicsize__), *held


def random_state(generator: Any) -> bytes:
    torch = sys.modules.get("torch")
    return pickle.dumps(generator.get_state().tolist() if torch and type(generator) is torch.Generator else generator)
