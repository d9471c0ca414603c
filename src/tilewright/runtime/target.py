"""From a target's name to an executable."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.errors import CompileError, DeviceError
from tilewright.runtime.executable import Executable
from tilewright.runtime.signature import Signature
from tilewright.schedule import Schedule
from tilewright.settings import compatibility

if TYPE_CHECKING:
    from tilewright.runtime.device import Device
    from tilewright.targets.gpu.plan import Architecture

_NVIDIA = [f"sm_{generation}" for generation in (80, 86, 87, 89, 90, "90a", 100, 103, 110, 120, 121)]
_AMD = ["gfx942", "gfx950"]
_ON_THE_HOST = ("cpu", "cpu:avx512", "cpu:avx2", "cpu:neon", "interpret")
_GPUS = {"cuda": _NVIDIA, "hip": _AMD, "sim": [*_NVIDIA, *_AMD]}
TARGETS = (*_ON_THE_HOST, *(f"{kind}:{name}" for kind, names in _GPUS.items() for name in names))


def resolve_target(target: object) -> str | None:
    """A target's canonical name; None where the tensors at the call decide."""
    if compatibility.target is not None:
        target = compatibility.target
    elif _names_a_gpu(target) and compatibility.redirects_gpu_target():
        target = None
    return canonical_target(target)


def _names_a_gpu(target: object) -> bool:
    """As TileLang spells one: "cuda", "cuda -arch=sm_90" or {"kind": "hip", "mcpu": "gfx942"}."""
    kind = target.get("kind") if isinstance(target, Mapping) else target
    return isinstance(kind, str) and bool(re.match(r"\s*(cuda|cutedsl|hip|rocm)\b", kind, re.IGNORECASE))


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
        names = f"auto, {', '.join(_ON_THE_HOST)}; {'; and '.join(gpus)}"
        raise CompileError(f"{origin}={target!r} is not available", f"The targets are {names}.")
    return target


def build_executable(signature: Signature, target: str, schedule: Schedule) -> Executable:
    if target == "interpret":
        return Executable(signature)
    # Loading LLVM takes longer than the rest of the import, so it waits for the first compile.
    kind, _, name = target.partition(":")
    if kind != "cpu":
        return _build_for_gpu(signature, kind, name, schedule)
    from tilewright.runtime.cpu import CpuExecutable
    from tilewright.targets.cpu.isa import best_instruction_set, instruction_sets

    return CpuExecutable(signature, instruction_sets()[name] if name else best_instruction_set(), schedule)


def _build_for_gpu(signature: Signature, kind: str, name: str, schedule: Schedule) -> Executable:
    from tilewright.runtime.gpu import GpuExecutable

    def find_device(args: Sequence[object]) -> Device:
        if kind != "sim":
            raise DeviceError(f"there is no driver to run {kind}:{name} code", f'Use target="sim:{name}".')
        from tilewright.runtime.simulated import SimulatedAmd, SimulatedNvidia

        return SimulatedAmd() if name in _AMD else SimulatedNvidia()

    return GpuExecutable(signature, f"{kind}:{name}", _architecture(name), schedule, find_device)


def _architecture(name: str) -> Architecture:
    vendor = importlib.import_module(f"tilewright.targets.{'amd' if name in _AMD else 'nvidia'}.architectures")
    found: Architecture = vendor.ARCHITECTURES[name]
    return found
