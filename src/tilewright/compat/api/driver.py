"""What `carver.arch.driver` and `utils.device` say of the GPU that the script sees."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from tilewright.compat.device import stands_in_for_gpu, visible_gpu
from tilewright.compat.gpus import max_shared_bytes
from tilewright.config import defaults
from tilewright.errors import ArgumentError, DeviceError
from tilewright.runtime.gpu.places import VENDORS, Place, gpu_at

_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}
_REGISTERS_PER_BLOCK = 65536


class cudaDeviceAttrNames(IntEnum):
    """The numbers are those of the CUDA runtime's `cudaDeviceAttr`."""

    cudaDevAttrMaxThreadsPerBlock = 1
    cudaDevAttrMaxSharedMemoryPerBlock = 8
    cudaDevAttrWarpSize = 10
    cudaDevAttrMaxRegistersPerBlock = 12
    cudaDevAttrMultiProcessorCount = 16
    cudaDevAttrL2CacheSize = 38
    cudaDevAttrMaxThreadsPerMultiProcessor = 39
    cudaDevAttrComputeCapabilityMajor = 75
    cudaDevAttrComputeCapabilityMinor = 76
    cudaDevAttrMaxSharedMemoryPerMultiprocessor = 81
    cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
    cudaDevAttrMaxPersistingL2CacheSize = 108


def get_cuda_device_properties(device_id: object = 0) -> Any:
    if (gpu := visible_gpu(device_id)) is None:
        raise DeviceError("PyTorch has no GPU to describe", "Leave out the target, and the CPU stands in for one.")
    return gpu


def get_device_attribute(attr: int, device_id: object = 0) -> int:
    gpu, names = get_cuda_device_properties(device_id), cudaDeviceAttrNames
    figures: dict[int, int] = {
        names.cudaDevAttrMaxThreadsPerBlock: 1024,
        names.cudaDevAttrMaxSharedMemoryPerBlock: gpu.shared_memory_per_block,
        names.cudaDevAttrWarpSize: gpu.warp_size,
        names.cudaDevAttrMaxRegistersPerBlock: _REGISTERS_PER_BLOCK,
        names.cudaDevAttrMultiProcessorCount: gpu.multi_processor_count,
        names.cudaDevAttrL2CacheSize: gpu.L2_cache_size,
        names.cudaDevAttrMaxThreadsPerMultiProcessor: gpu.max_threads_per_multi_processor,
        names.cudaDevAttrComputeCapabilityMajor: gpu.major,
        names.cudaDevAttrComputeCapabilityMinor: gpu.minor,
        names.cudaDevAttrMaxSharedMemoryPerMultiprocessor: gpu.shared_memory_per_multiprocessor,
        names.cudaDevAttrMaxSharedMemoryPerBlockOptin: max_shared_bytes(gpu),
        names.cudaDevAttrMaxPersistingL2CacheSize: 0,  # Tilewright sets none of the cache aside.
    }
    if attr not in figures:
        known = ", ".join(f"{name.name} ({name.value})" for name in names)
        raise ArgumentError(f"`attr`: the device attribute {attr!r} is not known", f"These are: {known}.")
    return figures[attr]


def _in_units(size: int, format: str) -> int:
    if format not in _UNITS:
        raise ArgumentError(f"`format`: expected one of {', '.join(_UNITS)}, got {format!r}")
    return size // _UNITS[format]


def get_device_name(device_id: object = 0) -> str:
    return str(get_cuda_device_properties(device_id).name)


def get_num_sms(device_id: object = 0) -> int:
    """A real GPU's driver is asked, as a kernel can run on it without PyTorch."""
    if (vendor := defaults.target()) in VENDORS:
        return gpu_at(Place(vendor, device_id if isinstance(device_id, int) else 0)).properties.multiprocessors
    return int(get_cuda_device_properties(device_id).multi_processor_count)


def get_shared_memory_per_block(device_id: object = 0, format: str = "bytes") -> int:
    return _in_units(get_cuda_device_properties(device_id).shared_memory_per_block, format)


def get_max_dynamic_shared_size_bytes(device_id: object = 0, format: str = "bytes") -> int:
    """A multiprocessor's, as in TileLang. `get_max_dynamic_shared_memory` gives what a block can have."""
    return _in_units(get_cuda_device_properties(device_id).shared_memory_per_multiprocessor, format)


def get_max_dynamic_shared_memory(device: object = None) -> int:
    return max_shared_bytes(get_cuda_device_properties(device))


def get_persisting_l2_cache_max_size(device_id: object = 0) -> int:
    return get_device_attribute(cudaDeviceAttrNames.cudaDevAttrMaxPersistingL2CacheSize, device_id)


def get_registers_per_block(device_id: object = 0) -> int:
    return get_device_attribute(cudaDeviceAttrNames.cudaDevAttrMaxRegistersPerBlock, device_id)


def get_current_device() -> int | None:
    """PyTorch's index of it."""
    if stands_in_for_gpu():
        return 0
    import torch

    return int(torch.cuda.current_device()) if torch.cuda.is_available() else None


def device_synchronize(device: object = None) -> None:
    if not stands_in_for_gpu():
        import torch

        torch.cuda.synchronize(device)


def get_available_cpu_count() -> int:
    from tilewright.runtime.cpu.threads import thread_count

    return thread_count()


class _Backends:
    has_mps = has_npu = False

    @property
    def has_cuda(self) -> bool:
        """PyTorch calls AMD's GPUs so too."""
        return visible_gpu() is not None


backends = _Backends()
