"""The GPU that the CPU stands in for: when it does, and how it describes itself."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tilewright.config import compatibility
from tilewright.profiling.array_kinds import wants_torch
from tilewright.runtime.gpu.places import VENDORS, Place, gpu_at

CAPABILITY = (8, 9)
"""Has FP8, but none of the Hopper features that are refused, so that a script picks its portable kernels."""


def get_num_sms(device_id: object = 0) -> int:
    """Enough for a persistent kernel to fill every core, and for scripts that divide it or set a few aside."""
    from tilewright.runtime.cpu.threads import thread_count

    if (vendor := compatibility.default_target()) in VENDORS:
        return gpu_at(Place(vendor, device_id if isinstance(device_id, int) else 0)).properties.multiprocessors
    return max(thread_count(), 16)


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` gives."""

    name: str = "Tilewright CPU"
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    multi_processor_count: int = field(default_factory=get_num_sms)
    total_memory: int = field(default_factory=lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    warp_size: int = 32
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 1536
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 99 << 10
    shared_memory_per_multiprocessor: int = 100 << 10
    L2_cache_size: int = 4 << 20
    gcnArchName: str = ""
    is_integrated: int = 1
    is_multi_gpu_board: int = 0


def stands_in(torch: Any) -> bool:
    """Whether the CPU plays the GPU: PyTorch has none, or every kernel is sent to a target on the host."""
    if compatibility.target not in (None, "auto"):
        return compatibility.target.partition(":")[0] not in VENDORS
    return torch is None or not (torch.version.cuda or torch.version.hip) or not torch.accelerator.is_available()


def _torch() -> Any:
    """A script may name a target before it imports PyTorch."""
    return sys.modules["torch"] if wants_torch() else None


def default_target() -> str:
    """TileLang's kernels are for the GPU, where there is one."""
    if stands_in(torch := _torch()):
        return "cpu"
    if compatibility.target not in (None, "auto"):
        return compatibility.target.partition(":")[0]
    return "hip" if torch.version.hip else "cuda"


def redirects_target() -> bool:
    if is_redirected := stands_in(_torch()):
        announce()
    return is_redirected


def cuda_capability() -> tuple[int, int] | None:
    """That of the NVIDIA GPU which the program sees, real or not."""
    torch = _torch()
    if compatibility.is_installed and stands_in(torch):
        return CAPABILITY
    return torch.cuda.get_device_capability() if torch and torch.version.cuda and torch.cuda.is_available() else None


@cache
def announce() -> None:
    """Said once, at the first thing that is redirected."""
    print("tilewright: CUDA and HIP devices and targets are redirected to the CPU", file=sys.stderr)
