"""A random program's tensors: their types, their places in memory and their values."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from emulation import emulate
from exported import Exported
from guard_pages import against_a_guard_page
from simulators import make_strict, shrink_gpus

import tilewright as tw
import tilewright.language as T

_WILD_INDICES = [-(2**31), -1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 1000, 2**31 - 1]
_ODD_FLOATS = [np.nan, np.inf, -np.inf, -0.0, 0.5, -2.5, 255.5, 65520, 2.0**31, -(2.0**63), 1e-7, 1e-40]


def _call_from_c(kernel, arrays):
    with tempfile.TemporaryDirectory() as folder:
        Exported.of(kernel, Path(folder))(*arrays)


class Tensors:
    """`dynamic` names the sizes that are read at the call. A layout is "columns", "padded" or "offset".

    With `poisoned`, a few floats are infinite or NaN. With `aliased`, C, D and Flat are one array.
    """

    def __init__(self, sizes, dynamic, layouts, seed, poisoned, aliased):
        self._sizes, self._seed, self._poisoned, self._aliased = sizes, seed, poisoned, aliased
        self._layouts = layouts | {"D": layouts.get("C")} if aliased else layouts
        self.extents = {name: T.dynamic(name) if name in dynamic else size for name, size in sizes.items()}
        self._declared = {}

    def declare(self, name, shape, dtype):
        self._declared[name] = [_extent(size, self._sizes) for size in shape], np.dtype(dtype)
        shape = [_extent(size, self.extents) for size in shape]
        strides = {"columns": (1, shape[0]), "padded": (shape[-1] + 3, 1)}.get(self._layouts.get(name))
        return T.Tensor(shape, dtype, strides=strides if len(shape) == 2 else None)

    def after(self, kernel, target, schedule, shared_bytes):
        """All of each tensor's memory, padding included, once the kernel has run. A GPU may get few `shared_bytes`."""
        tensors = {name: self._allocate(name, *declared) for name, declared in self._declared.items()}
        if self._aliased and "D" in tensors:
            tensors["D"] = tensors["C"]
        if self._aliased and "Flat" in tensors:
            tensors["Flat"] = tensors["C"][0], tensors["C"][1].reshape(-1)
        with pytest.MonkeyPatch.context() as patch:
            make_strict(patch)
            emulate(patch, target)
            if shared_bytes:
                shrink_gpus(patch, shared_bytes)
            views, is_exported = [view for _, view in tensors.values()], target == "exported"
            compiled = tw.compile(kernel, target=None if is_exported else target, schedule=tw.Schedule(**schedule))
            _call_from_c(compiled, views) if is_exported else compiled(*views)
        return {name: memory for name, (memory, _) in tensors.items()}

    def _allocate(self, name, shape, dtype):
        layout, random = self._layouts.get(name), np.random.default_rng([self._seed, *name.encode()])
        stored = (
            shape
            if len(shape) != 2
            else {"columns": shape[::-1], "padded": (shape[0], shape[1] + 3)}.get(layout, shape)
        )
        with np.errstate(all="ignore"):
            values = self._values(name, random, np.prod(stored) + (layout == "offset"), dtype).astype(dtype)
        memory = against_a_guard_page(values, at_end=layout != "offset" and random.random() < 0.7)
        view = memory[int(layout == "offset") :].reshape(stored)
        return memory, view.T if layout == "columns" and len(shape) == 2 else view[..., : shape[-1]]

    def _values(self, name, random, count, dtype):
        small, is_float = random.integers(-4, 5, count), "float" in dtype.name
        if name == "Flags":
            return np.zeros(count)
        if name == "Table":
            return random.choice(_WILD_INDICES, count)
        if name in ("U", "V", "Codes", "Bytes"):
            return np.where(random.random(count) < 0.3, small.astype(dtype), _any_values(random, count, dtype))
        if is_float and self._poisoned:
            return np.where(random.random(count) < 1.5 / count, random.choice(_ODD_FLOATS[:3], count), small)
        return small


def _extent(size, sizes):
    return sizes["m"] * sizes["n"] if size == "mn" else sizes.get(size, size)


def _any_values(random, count, dtype):
    if dtype.kind == "b":
        return random.random(count) < 0.5
    if "float" in dtype.name:
        odd = [*_ODD_FLOATS, ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).smallest_subnormal]
        usual = random.standard_normal(count) * 10.0 ** random.integers(-2, 4, count)
        return np.where(random.random(count) < 0.3, random.choice(np.array(odd, float), count), usual).astype(dtype)
    limits = np.iinfo(dtype)
    odd = random.choice(np.array([limits.min, limits.max, limits.bits, limits.bits - 1], dtype), count)
    return np.where(random.random(count) < 0.3, odd, random.integers(limits.min, limits.max, count, dtype))


def differences(found, expected):
    """The names of the tensors that differ. NaN equals NaN."""
    with np.errstate(all="ignore"):
        same = {
            name: (a == expected[name]) | ((a != a) & (expected[name] != expected[name])) for name, a in found.items()
        }
    return [name for name in found if not same[name].all()]
