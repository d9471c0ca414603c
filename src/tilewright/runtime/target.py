"""From a target's name to an executable."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.config import compatibility
from tilewright.errors import CompileError
from tilewright.runtime.cache.artifacts import Parts
from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.libraries import place_of
from tilewright.runtime.gpu.places import VENDORS, current_gpu, gpu_at

if TYPE_CHECKING:
    from tilewright.runtime.gpu.device import Device
    from tilewright.targets.gpu.context import Architecture

_NVIDIA = [f"sm_{generation}" for generation in (80, 86, 87, 89, 90, "90a", 100, 103, 110, 120, 121)]
_AMD = ["gfx942", "gfx950"]
_ON_THE_HOST = ("cpu", "cpu:avx512", "cpu:avx2", "cpu:neon", "interpret")
_GPUS = {"cuda": _NVIDIA, "hip": _AMD, "sim": [*_NVIDIA, *_AMD]}
TARGETS = (*_ON_THE_HOST, *VENDORS, *(f"{kind}:{name}" for kind, names in _GPUS.items() for name in names))


def resolve_target(target: object) -> str | None:
    """A target's canonical name; None where the tensors at the call decide."""
    if compatibility.target is not None:
        target = compatibility.target
    elif compatibility.is_installed and (vendor := _vendor_named(target)):
        target = None if compatibility.redirects_gpu_target() else target if target in TARGETS else vendor
    return canonical_target(target)


def _vendor_named(target: object) -> str | None:
    """As TileLang spells one: "cuda", "cuda -arch=sm_90" or {"kind": "hip", "mcpu": "gfx942"}."""
    kind = target.get("kind") if isinstance(target, Mapping) else target
    found = re.match(r"\s*(?:(cuda|cutedsl)|hip|rocm)\b", kind, re.IGNORECASE) if isinstance(kind, str) else None
    return None if found is None else "cuda" if found[1] else "hip"


def canonical_target(target: object) -> str | None:
    origin = "target"
    if target is None or target == "auto":
        origin, target = "TILEWRIGHT_TARGET", os.environ.get("TILEWRIGHT_TARGET", "").strip() or "auto"
    if target == "auto":
        return None
    if target in ("c", "llvm"):
        return "cpu"
    if not isinstance(target, str) or target not in TARGETS:
        gpus = (f"{kind}: or sim: followed by one of {', '.join(_GPUS[kind])}" for kind in ("cuda", "hip"))
        names = f"auto, {', '.join([*_ON_THE_HOST, *VENDORS])}; {'; and '.join(gpus)}"
        raise CompileError(f"{origin}={target!r} is not available", f"The targets are {names}.")
    return target


def concrete_target(target: str | None, tensors: Sequence[object]) -> str:
    """What to compile for a call with these tensors: the first that is on a GPU settles what `target` leaves open."""
    if target is None and not tensors:
        target = compatibility.default_target()
    if target is not None and target not in VENDORS:
        return target
    places = (place for place in map(place_of, tensors) if place and target in (None, place.vendor))
    gpu = gpu_at(place) if (place := next(places, None)) else current_gpu(target) if target else None
    return f"{gpu.vendor}:{gpu.architecture.name}" if gpu else "cpu"


def build_executable(parts: Parts, target: str) -> Executable:
    if target == "interpret":
        return Executable(parts.signature)
    kind, _, name = target.partition(":")
    if kind != "cpu":
        return _build_for_gpu(parts, kind, name)
    from tilewright.runtime.cpu.executable import CpuExecutable

    return CpuExecutable(parts, target)


def _build_for_gpu(parts: Parts, kind: str, name: str) -> Executable:
    from tilewright.runtime.gpu.executable import GpuExecutable

    if kind != "sim":
        from tilewright.runtime.gpu.replay import DriverExecutable

        return DriverExecutable(parts, kind, architecture_named(name))

    def find_device(args: Sequence[object]) -> Device:
        from tilewright.runtime.gpu.simulated import SimulatedAmd, SimulatedNvidia

        return SimulatedAmd() if name in _AMD else SimulatedNvidia()

    return GpuExecutable(parts, f"{kind}:{name}", architecture_named(name), find_device)


def architecture_named(name: str) -> Architecture:
    vendor = importlib.import_module(f"tilewright.targets.{'amd' if name in _AMD else 'nvidia'}.architectures")
    found: Architecture = vendor.ARCHITECTURES[name]
    return found
