"""From a target's name to an executable."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.config import defaults
from tilewright.errors import CompileError
from tilewright.forks import delaying_forks
from tilewright.runtime.arrays import place_of
from tilewright.runtime.cache.artifacts import Artifacts
from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.places import VENDORS, current_gpu, gpu_at

if TYPE_CHECKING:
    from tilewright.runtime.gpu.device import Device
    from tilewright.runtime.gpu.driver import Gpu
    from tilewright.targets.gpu.context import Architecture

_NVIDIA = [f"sm_{generation}" for generation in (80, 86, 87, 89, 90, "90a", 100, 103, 110, 120, 121)]
_AMD = ["gfx942", "gfx950"]
_ON_THE_HOST = ("cpu", "cpu:avx512", "cpu:avx2", "cpu:neon", "interpret")
_GPUS = {"cuda": _NVIDIA, "hip": _AMD, "sim": [*_NVIDIA, *_AMD]}
TARGETS = (*_ON_THE_HOST, *VENDORS, *(f"{kind}:{name}" for kind, names in _GPUS.items() for name in names))


def resolve_target(target: object) -> str | None:
    """A target's canonical name; None where the tensors at the call decide."""
    return canonical_target(defaults.forced_target or defaults.translate_target(target))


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
        target = defaults.target()
    if target is not None and target not in VENDORS:
        return target
    gpu = gpu_of(tensors, target) or (current_gpu(target) if target else None)
    return f"{gpu.vendor}:{gpu.architecture.name}" if gpu else "cpu"


def gpu_of(tensors: Sequence[object], vendor: str | None = None) -> Gpu | None:
    """That of the first tensor which is on one."""
    places = (place for place in map(place_of, tensors) if place and vendor in (None, place.vendor))
    return gpu_at(place) if (place := next(places, None)) else None


def is_gpu(target: str) -> bool:
    """A simulated one counts."""
    return target.startswith(("cuda", "hip", "sim"))


def is_amd(target: str) -> bool:
    """Whether a concrete target is one of AMD's."""
    return target.partition(":")[2] in _AMD


def build_executable(artifacts: Artifacts, target: str) -> Executable:
    if target == "interpret":
        return Executable(artifacts.signature)
    kind, _, name = target.partition(":")
    if kind != "cpu":
        return _build_for_gpu(artifacts, kind, name)
    with delaying_forks():
        from tilewright.runtime.cpu.executable import CpuExecutable

    return CpuExecutable(artifacts, target)


def _build_for_gpu(artifacts: Artifacts, kind: str, name: str) -> Executable:
    with delaying_forks():
        from tilewright.runtime.gpu.executable import GpuExecutable

    if kind != "sim":
        with delaying_forks():
            from tilewright.runtime.gpu.replay import DriverExecutable

        return DriverExecutable(artifacts, kind, architecture_named(name))

    def find_device(args: Sequence[object]) -> Device:
        with delaying_forks():
            from tilewright.runtime.gpu.simulated import SimulatedAmd, SimulatedNvidia

        return (SimulatedAmd if name in _AMD else SimulatedNvidia)(architecture_named(name))

    return GpuExecutable(artifacts, f"{kind}:{name}", architecture_named(name), find_device)


def architecture_named(name: str) -> Architecture:
    with delaying_forks():
        vendor = importlib.import_module(f"tilewright.targets.{'amd' if name in _AMD else 'nvidia'}.architectures")
    found: Architecture = vendor.ARCHITECTURES[name]
    return found
