"""From a target's name to an executable."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from tilewright.errors import CompileError
from tilewright.runtime.executable import Executable
from tilewright.runtime.signature import Signature
from tilewright.schedule import Schedule
from tilewright.settings import compatibility

TARGETS = ("cpu", "cpu:avx512", "cpu:avx2", "cpu:neon", "interpret")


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
        raise CompileError(f"{origin}={target!r} is not available", f"The targets are auto, {', '.join(TARGETS)}.")
    return target


def build_executable(signature: Signature, target: str, schedule: Schedule) -> Executable:
    if target == "interpret":
        return Executable(signature)
    # Loading LLVM takes longer than the rest of the import, so it waits for the first compile.
    from tilewright.runtime.cpu import CpuExecutable
    from tilewright.targets.cpu.isa import best_instruction_set, instruction_sets

    _, _, name = target.partition(":")
    return CpuExecutable(signature, instruction_sets()[name] if name else best_instruction_set(), schedule)
