"""The native code that all CPU kernels share. It is loaded once in a process, and stays."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from threading import RLock

import numpy as np

from tilewright.ir.dtypes import BY_NAME
from tilewright.runtime.arrays import observer_test
from tilewright.runtime.cpu.linker import link
from tilewright.runtime.cpu.threads import ThreadPool, allocate_forever
from tilewright.targets.host import abi
from tilewright.targets.host.abi import (
    IS_OBSERVED,
    KNOWN_TYPES,
    MARK_WRITTEN,
    POOL,
    UNPACK,
    KnownTypes,
    ObjectCode,
    Pool,
)

_EXPORTS = (abi.PLAN, abi.RUN, abi.POLL, abi.PRINT, UNPACK, IS_OBSERVED, MARK_WRITTEN)
_DLPACK_MAJOR, _DESCRIBE_TENSOR = 1, 5  # The version of the exchange table that is known, and a function's slot in it.


class Support:
    def __init__(self, code: ObjectCode) -> None:
        self.code, self.pool = code, ThreadPool()
        self._types = KnownTypes.from_address(allocate_forever(ctypes.sizeof(KnownTypes)))
        state = {POOL: ctypes.addressof(self.pool.state), KNOWN_TYPES: ctypes.addressof(self._types)}
        library = link(code.binary, state, _EXPORTS)
        threads = {abi.THREADS: ctypes.addressof(self.pool.state) + Pool.threads.offset}
        self.symbols = state | threads | {name: library[name] for name in _EXPORTS}
        self.symbols[abi.PATIENCE] = ctypes.addressof(self.pool.patience)
        self.symbols[abi.LOCKS] = allocate_forever(abi.LOCK_COUNT * abi.LOCK_BYTES)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # Helper threads run this code until the process ends.
        self._lock = RLock()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """With the array types forgotten, the child's first call is declined, and so comes to `refresh`."""
        self._lock = RLock()
        self._types.ndarray = self._types.tensor = None
        ctypes.memset(self.symbols[abi.LOCKS], 0, abi.LOCK_COUNT * abi.LOCK_BYTES)  # Their holders are gone.
        self.pool.after_fork()

    def refresh(self) -> None:
        """Let launchers read the arrays of whatever has been imported by now."""
        with self._lock:
            self.pool.refresh()
        self._types.ndarray = id(np.ndarray)
        for name, dtype in BY_NAME.items():
            if dtype.is_in_numpy:
                setattr(self._types, name, id(type(dtype.numpy)))
        if not self._types.tensor and hasattr(sys.modules.get("torch"), "Tensor"):
            self._learn_torch()

    def _learn_torch(self) -> None:
        """A version that lacks these C functions still works, through the checks in Python."""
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
        example = torch.Tensor()
        words = list((ctypes.c_size_t * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(example)))
        library = ctypes.CDLL(torch._C.__file__)
        functions = {
            name: getattr(library, f"aoti_torch_get_{name}", None) for name in ("storage_size", "storage_offset")
        }
        if example._cdata not in words or not all(functions.values()):
            return
        self._types.handle_offset = 8 * words.index(example._cdata)  # An `at::Tensor` is a pointer to its contents.
        for name, function in functions.items():
            setattr(self._types, name, ctypes.cast(function or 0, ctypes.c_void_p).value)
        self._kept = {
            "is_neg": torch.Tensor.is_neg,
            "requires_grad": sys.intern("requires_grad"),
            "is_grad_enabled": torch.is_grad_enabled,
            "is_observed": observer_test(),
            "increment_version": torch.autograd.graph.increment_version,
        }
        for name, member in self._kept.items():
            setattr(self._types, name, id(member))
        self._types.tensor = id(torch.Tensor)


_loaded: dict[None, Support] = {}


def support(code: Callable[[], ObjectCode]) -> Support:
    """The first kernel brings the code. Where two threads race to be first, one's copy is never used."""
    return _loaded.get(None) or _loaded.setdefault(None, Support(code()))
