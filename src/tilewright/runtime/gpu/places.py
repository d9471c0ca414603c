"""From a GPU's name to the GPU. No vendor's library is loaded until one of its GPUs is asked for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tilewright.errors import DeviceError
from tilewright.runtime.gpu.cuda import CudaGpu
from tilewright.runtime.gpu.driver import Gpu
from tilewright.runtime.gpu.hip import HipGpu

VENDORS: dict[str, type[Gpu]] = {"cuda": CudaGpu, "hip": HipGpu}


class Place(NamedTuple):
    vendor: str
    number: int

    def __str__(self) -> str:
        return f"{self.vendor}:{self.number}"


@cache
def gpu_at(place: Place) -> Gpu:
    kind = VENDORS[place.vendor]
    if place.number not in range(count := kind.count()):
        raise DeviceError(f"there is no GPU {place}: the driver finds {count}")
    return kind(place.number)


def current_gpu(vendor: str) -> Gpu:
    return gpu_at(Place(vendor, VENDORS[vendor].current_index()))
