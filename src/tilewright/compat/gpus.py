"""The GPUs that the CPU can stand in for, described with the fields of `torch.cuda.get_device_properties`."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tilewright.runtime.target import architecture_named, is_amd

_KIB, _MIB = 1 << 10, 1 << 20
_RESERVED_SHARED = _KIB
"""What CUDA keeps of a multiprocessor's shared memory for each block."""


@dataclass(frozen=True)
class DeviceProperties:
    """Sizes are in bytes, clock rates in kHz, and the bus's width in bits."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    gcnArchName: str = ""
    warp_size: int = 32
    shared_memory_per_block: int = 48 * _KIB
    regs_per_multiprocessor: int = 65536
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0

    @property
    def uuid(self) -> uuid.UUID:
        return uuid.uuid5(uuid.NAMESPACE_OID, self.name)


GPUS = {
    "h100": DeviceProperties(
        "NVIDIA H100 80GB HBM3", 9, 0, 132, 81079 * _MIB, 50 * _MIB, 227 * _KIB, 228 * _KIB, 1980_000, 2619_000, 5120
    ),
    "a100": DeviceProperties(
        "NVIDIA A100-SXM4-80GB", 8, 0, 108, 81920 * _MIB, 40 * _MIB, 163 * _KIB, 164 * _KIB, 1410_000, 1593_000, 5120
    ),
    "b200": DeviceProperties(
        "NVIDIA B200", 10, 0, 148, 182631 * _MIB, 126 * _MIB, 227 * _KIB, 228 * _KIB, 1965_000, 3996_000, 7680
    ),
    # ROCm reports the L2 cache of one of the eight dies.
    "mi300x": DeviceProperties(
        "AMD Instinct MI300X", 9, 4, 304, 196592 * _MIB, 4 * _MIB, 64 * _KIB, 64 * _KIB, 2100_000, 1300_000, 8192,
        gcnArchName="gfx942:sramecc+:xnack-", warp_size=64, shared_memory_per_block=64 * _KIB,
    ),
}  # fmt: skip
DEFAULT_GPU = "h100"
TOOLKITS = {"cuda": "13.0", "hip": "7.0.0"}
"""The releases that PyTorch is said to be built with."""


def vendor_of(properties: Any) -> str:
    """These three functions take PyTorch's own properties too."""
    return "hip" if getattr(properties, "gcnArchName", "").startswith("gfx") else "cuda"


def architecture_of(properties: Any) -> str:
    """Such as sm_90 or gfx942."""
    if vendor_of(properties) == "hip":
        return str(properties.gcnArchName.partition(":")[0])
    return f"sm_{properties.major}{properties.minor}"


def max_shared_bytes(properties: Any) -> int:
    """The most that a block can have. PyTorch's builds for ROCm have no field for opting in."""
    return int(getattr(properties, "shared_memory_per_block_optin", properties.shared_memory_per_block))


@cache
def simulated_gpu(target: str) -> DeviceProperties:
    """One of `GPUS`, or for another architecture its own capability and limits, with the rest of a relative's."""
    name = target.removeprefix("sim:").removesuffix("a")
    if found := next((gpu for gpu in GPUS.values() if architecture_of(gpu) == name), None):
        return found
    architecture: Any = architecture_named(name)
    shared = architecture.max_shared_bytes
    if is_amd(target):
        features = GPUS["mi300x"].gcnArchName.partition(":")[2]
        relative = replace(
            GPUS["mi300x"],
            minor=int(name[-2]),
            gcnArchName=f"{name}:{features}",
            shared_memory_per_block=shared,
            shared_memory_per_multiprocessor=shared,
        )
    else:
        major, minor = divmod(architecture.generation, 10)
        relative = replace(
            GPUS["a100" if major == 8 else "b200"],
            major=major,
            minor=minor,
            shared_memory_per_multiprocessor=shared + _RESERVED_SHARED,
            max_threads_per_multi_processor=architecture.resident_warps * architecture.lanes,
        )
    return replace(
        relative,
        name=f"Simulated {name}",
        multi_processor_count=architecture.multiprocessors,
        shared_memory_per_block_optin=shared,
    )
