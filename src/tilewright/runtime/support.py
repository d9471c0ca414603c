"""The native code that all CPU kernels share. It is compiled once in a process, and stays."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

import numpy as np

from tilewright.ir.dtypes import BY_NAME
from tilewright.runtime.linker import link
from tilewright.runtime.scheduler import POOL, Pool, define_scheduler
from tilewright.runtime.threads import ThreadPool, allocate_forever
from tilewright.runtime.unpack import KNOWN_TYPES, UNPACK, KnownTypes, define_unpack
from tilewright.targets.cpu import abi
from tilewright.targets.cpu.isa import host_machine
from tilewright.targets.llvm.backend import LOCK, Compilation
from tilewright.targets.llvm.builder import new_module

_EXPORTS = (abi.PLAN, abi.RUN, UNPACK)
_DLPACK_MAJOR, _DESCRIBE_TENSOR = 1, 5  # The version of the exchange table that is known, and a function's slot in it.


class Support:
    def __init__(self) -> None:
        self.pool = ThreadPool()
        self._types = KnownTypes.from_address(allocate_forever(ctypes.sizeof(KnownTypes)))
        self._types.ndarray = id(np.ndarray)
        module = new_module()
        define_scheduler(module, has_huge_pages=sys.platform == "linux")
        define_unpack(module)
        state = {POOL: ctypes.addressof(self.pool.state), KNOWN_TYPES: ctypes.addressof(self._types)}
        library = link(Compilation(module, host_machine(), optimize=False).object_code, state, _EXPORTS)
        threads = {abi.THREADS: ctypes.addressof(self.pool.state) + Pool.threads.offset}
        self.symbols = state | threads | {name: library[name] for name in _EXPORTS}
        library.detach()  # Helper threads run this code until the process ends.

    def learn_types(self) -> None:
        """Let launchers read the arrays of whatever has been imported by now."""
        for name, dtype in BY_NAME.items():
            if dtype.is_in_numpy:
                setattr(self._types, name, id(type(dtype.numpy)))
        if not self._types.tensor and hasattr(sys.modules.get("torch"), "Tensor"):
            self._learn_torch()

    def _learn_torch(self) -> None:
        """A version without DLPack's table of functions still works, through the checks in Python."""
        torch = sys.modules["torch"]
        self.pool.adopt_openmp(torch._C.__file__)
        capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        if type(capsule).__name__ != "PyCapsule":
            return
        opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        table = opener(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
        self._types.describe_tensor = (ctypes.c_void_p * 7).from_address(table)[_DESCRIBE_TENSOR]
        if ctypes.c_uint32.from_address(table).value != _DLPACK_MAJOR or not self._types.describe_tensor:
            return
        self._kept = torch.Tensor.is_neg, sys.intern("requires_grad"), torch.is_grad_enabled
        self._types.is_neg, self._types.requires_grad, self._types.is_grad_enabled = map(id, self._kept)
        self._types.tensor = id(torch.Tensor)


_support = cache(Support)


def support() -> Support:
    with LOCK:
        return _support()
