"""An array in a GPU's memory, for a call that has no library's allocator to use."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.gpu import capsules
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.views import device_view, span


class Memory:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.address = gpu.allocate(size) if size else 0
        if size:
            weakref.finalize(self, _free, gpu, self.address).atexit = False


def _free(gpu: Gpu, address: int) -> None:
    with suppress(Error):  # A GPU that has faulted frees nothing, and the next call reports that.
        gpu.free(address)


class DeviceArray:
    """All work on it is ordered with the default stream. Other libraries take it through DLPack, without a copy."""

    def __init__(self, gpu: Gpu, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> None:
        memory = Memory(gpu, span(device_view(0, shape, strides, dtype))[1])
        self.gpu, self.shape, self.dtype = gpu, tuple(shape), dtype
        self.view = device_view(memory.address, shape, strides, dtype, owner=memory)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.gpu}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return capsules.DEVICE_TYPES[self.gpu.vendor], self.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"{self} can be shared, but not copied")
        if stream not in (None, -1, DEFAULT_STREAM):
            self.gpu.order(DEFAULT_STREAM, stream)
        return capsules.capsule_of_view(self.view, self.__dlpack_device__(), max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.gpu.vendor != "cuda":
            raise AttributeError("__cuda_array_interface__")
        view = self.view
        address = view.ctypes.data if view.size else 0
        return {**view.__array_interface__, "data": (address, False), "stream": 1}
