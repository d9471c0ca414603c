"""The GPU that the CPU stands in for: when it does, and how it describes itself."""

from __future__ import annotations

import math
import os
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from tilewright.compat.gpus import DEFAULT_GPU, GPUS, DeviceProperties, simulated_gpu, vendor_of
from tilewright.config import defaults
from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import uses_torch
from tilewright.runtime.gpu.places import VENDORS
from tilewright.runtime.target import TARGETS, canonical_target

_GPU_SETTING = "TILEWRIGHT_GPU"
"""The choice lives in the environment, where child processes find it."""

installed = threading.Event()
"""Set by `tw.compat.install`."""


def choose(target: str | None, gpu: str | None) -> None:
    """Force a target, and name the GPU to stand in for. None leaves either as it is."""
    forced = defaults.forced_target if target is None else canonical_target(target) or "auto"
    named = _named_gpu() if gpu is None else _checked(gpu, "gpu")
    kind, _, architecture = (effective := canonical_target(forced) or "").partition(":")
    if named and kind == "sim" and simulated_gpu(effective) is not GPUS[named]:
        raise ArgumentError(
            f"the target {effective} simulates {architecture}, which the GPU {named} is not",
            f"Leave out the GPU, and unset {_GPU_SETTING}: a `sim:` target implies its own.",
        )
    if named and forced and kind in VENDORS:
        raise ArgumentError(
            f"the target {effective} runs on a real GPU, so nothing can stand in for the {named}",
            "Leave out the GPU, or the target.",
        )
    defaults.forced_target = forced
    if named:
        os.environ[_GPU_SETTING] = named


def _checked(gpu: object, origin: str) -> str:
    if not isinstance(gpu, str) or gpu.lower() not in GPUS:
        raise ArgumentError(f"{origin}={gpu!r} is not available", f"The GPUs are {', '.join(GPUS)}.")
    return gpu.lower()


def _named_gpu() -> str | None:
    setting = os.environ.get(_GPU_SETTING, "").strip()
    return _checked(setting, _GPU_SETTING) if setting else None


def imitated_gpu() -> DeviceProperties:
    target = canonical_target(defaults.forced_target) or ""
    return simulated_gpu(target) if target.startswith("sim:") else GPUS[_named_gpu() or DEFAULT_GPU]


def visible_gpu(device: object = None) -> Any:
    """PyTorch's properties of the GPU that the program sees, real or not. None if it sees none."""
    if stands_in_for_gpu():
        return imitated_gpu()
    torch = _torch()
    return torch.cuda.get_device_properties(device) if torch and torch.cuda.is_available() else None


def cuda_capability() -> tuple[int, int] | None:
    """None unless the program sees an NVIDIA GPU."""
    gpu = visible_gpu()
    return (gpu.major, gpu.minor) if gpu and vendor_of(gpu) == "cuda" else None


def stands_in(torch: Any) -> bool:
    """Whether the CPU plays the GPU: PyTorch has none, or every kernel is sent to a target on the host."""
    if defaults.forced_target not in (None, "auto"):
        return defaults.forced_target.partition(":")[0] not in VENDORS
    return torch is None or not (torch.version.cuda or torch.version.hip) or not torch.accelerator.is_available()


def stands_in_for_gpu() -> bool:
    return installed.is_set() and stands_in(_torch())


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
    """TileLang spells a target "cuda", "cuda -arch=sm_90", {"kind": "hip", "mcpu": "gfx942"} or as a `Target`."""
    options = target.export() if hasattr(target, "export") else target
    kind = options.get("kind") if isinstance(options, Mapping) else target
    if not (vendor := _vendor_named(kind)):
        return "cpu" if isinstance(kind, str) and kind.partition(" ")[0] in ("c", "llvm") else target
    if stands_in(_torch()):
        announce()
        return None
    return target if target in TARGETS else vendor


def _vendor_named(kind: object) -> str | None:
    found = re.match(r"\s*(?:(cuda|cutedsl)|hip|rocm)\b", kind, re.IGNORECASE) if isinstance(kind, str) else None
    return None if found is None else "cuda" if found[1] else "hip"


@cache
def announce() -> None:
    """Said once, at the first thing that is redirected."""
    print("tilewright: CUDA and HIP devices and targets are redirected to the CPU", file=sys.stderr)
