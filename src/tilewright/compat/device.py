"""The GPU that the CPU stands in for: when it does, and how it describes itself."""

from __future__ import annotations

import math
import os
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tilewright.config import defaults
from tilewright.runtime.arrays import uses_torch
from tilewright.runtime.gpu.places import VENDORS, Place, gpu_at
from tilewright.runtime.target import TARGETS

CAPABILITY = (8, 9)
"""Has FP8, but none of the Hopper features that are refused, so that a script picks its portable kernels."""


installed = threading.Event()
"""Set by `tw.compat.install`."""


def get_num_sms(device_id: object = 0) -> int:
    """Enough for a persistent kernel to fill every core, and for scripts that divide it or set a few aside."""
    from tilewright.runtime.cpu.threads import thread_count

    if (vendor := defaults.target()) in VENDORS:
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
    if defaults.forced_target not in (None, "auto"):
        return defaults.forced_target.partition(":")[0] not in VENDORS
    return torch is None or not (torch.version.cuda or torch.version.hip) or not torch.accelerator.is_available()


def _torch() -> Any:
    """A script may name a target before it imports PyTorch."""
    return sys.modules["torch"] if uses_torch() else None


def _default_target() -> str:
    """TileLang's kernels are for the GPU, where there is one."""
    if stands_in(torch := _torch()):
        return "cpu"
    if defaults.forced_target not in (None, "auto"):
        return defaults.forced_target.partition(":")[0]
    return "hip" if torch.version.hip else "cuda"


def replace_defaults() -> None:
    """A script for TileLang expects PyTorch's tensors, and its repeat counts and search spaces are sized for a GPU."""
    installed.set()
    defaults.translate_target, defaults.target, defaults.wants_torch = _translated, _default_target, _imports_torch
    defaults.times_gpus = lambda: _default_target() != "cpu"
    defaults.longest_timing_ms = 1000
    defaults.longest_search_seconds = lambda: 10 if _default_target() == "cpu" else math.inf


def _imports_torch() -> bool:
    with suppress(ImportError):
        import torch  # noqa: F401
    return sys.modules.get("torch") is not None


def _translated(target: object) -> object:
    if not (vendor := _vendor_named(target)):
        return target
    if stands_in(_torch()):
        announce()
        return None
    return target if target in TARGETS else vendor


def _vendor_named(target: object) -> str | None:
    """As TileLang spells one: "cuda", "cuda -arch=sm_90" or {"kind": "hip", "mcpu": "gfx942"}."""
    kind = target.get("kind") if isinstance(target, Mapping) else target
    found = re.match(r"\s*(?:(cuda|cutedsl)|hip|rocm)\b", kind, re.IGNORECASE) if isinstance(kind, str) else None
    return None if found is None else "cuda" if found[1] else "hip"


def cuda_capability() -> tuple[int, int] | None:
    """The capability of the NVIDIA GPU which the program sees, real or not."""
    torch = _torch()
    if installed.is_set() and stands_in(torch):
        return CAPABILITY
    return torch.cuda.get_device_capability() if torch and torch.version.cuda and torch.cuda.is_available() else None


@cache
def announce() -> None:
    """Said once, at the first thing that is redirected."""
    print("tilewright: CUDA and HIP devices and targets are redirected to the CPU", file=sys.stderr)
