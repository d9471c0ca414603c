"""TVM's `Target`, and TileLang's questions about one. A script chooses its kernels by these."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self

from tilewright.compat.device import visible_gpu
from tilewright.compat.gpus import architecture_of, vendor_of
from tilewright.errors import ArgumentError

_KINDS = {"cuda": "cuda", "cutedsl": "cuda", "hip": "hip", "rocm": "hip", "c": "c", "llvm": "llvm"}
_ARCHITECTURE_OPTIONS = {"cuda": "arch", "hip": "mcpu"}

_entered: ContextVar[tuple[Target, ...]] = ContextVar("entered", default=())


class _Kind(str):
    __slots__ = ()

    @property
    def name(self) -> str:
        return str(self)


class Target:
    """A kind of hardware, and its options. A GPU's architecture is by default that of the one which the script sees."""

    def __init__(self, target: object, host: object = None) -> None:
        options = _options(target)
        if (kind := options.pop("kind", None)) not in _KINDS:
            raise ArgumentError(f"the target {target!r} is not available", f"The kinds are {', '.join(_KINDS)}.")
        self.kind = _Kind(_KINDS[kind])
        self.host = None if host is None else Target(host)
        self.keys = (self.kind.name, "gpu") if self.kind in _ARCHITECTURE_OPTIONS else ("cpu",)
        if self.kind in _ARCHITECTURE_OPTIONS:
            if (gpu := visible_gpu()) and vendor_of(gpu) == self.kind:
                options.setdefault(_ARCHITECTURE_OPTIONS[self.kind], _full_architecture(gpu))
            lanes = rocm_warp_size_for_arch(options.get("mcpu")) or 32
            options = {"max_num_threads": 1024, "thread_warp_size": lanes} | options
        self.attrs = options

    def __getattr__(self, name: str) -> Any:
        """Older releases give an option as an attribute."""
        if name not in vars(self).get("attrs", ()):
            raise AttributeError(f"this target has no option {name!r}")
        return self.attrs[name]

    def export(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self.attrs}

    def __repr__(self) -> str:
        return json.dumps(self.export())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self.export() == other.export()

    def __hash__(self) -> int:
        return hash(self.kind)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """That of the innermost `with` block."""
        if not _entered.get() and not allow_none:
            raise ArgumentError("there is no current target", "Enter one with `with Target(...):`.")
        return _entered.get()[-1] if _entered.get() else None


def _options(target: object) -> dict[str, Any]:
    if isinstance(target, Target):
        return target.export()
    if isinstance(target, Mapping):
        return dict(target)
    if target is None or target == "auto":
        return _options(Target.current() or determine_target())
    if (text := str(target).strip()).startswith("{"):
        return dict(json.loads(text))
    kind, *flags = text.split() or [text]
    return {"kind": kind} | {name: value for name, _, value in (flag.lstrip("-").partition("=") for flag in flags)}


def _full_architecture(gpu: Any) -> str:
    """From Hopper on, TileLang compiles for the instructions that only this generation has."""
    return architecture_of(gpu) + "a" * (vendor_of(gpu) == "cuda" and gpu.major >= 9)


def determine_target(target: object = "auto", return_object: bool = False) -> Any:
    if target is None or target == "auto":
        target = vendor_of(gpu) if (gpu := visible_gpu()) else "c"
    return Target(target) if return_object else target


def auto_detect_target() -> Target:
    return Target(determine_target())


def check_cuda_availability() -> bool:
    return bool(determine_target() == "cuda")


def check_hip_availability() -> bool:
    return bool(determine_target() == "hip")


def generation_of(target: object) -> int:
    """Such as 90 for sm_90a. It is 0 unless the target is an NVIDIA GPU of a known architecture."""
    digits = str(Target(target).attrs.get("arch", "")).removeprefix("sm_").rstrip("af")
    return int(digits) if target_is_cuda(target) and digits.isdecimal() else 0


def target_is_cuda(target: object) -> bool:
    return Target(target).kind == "cuda"


def target_is_volta(target: object) -> bool:
    return 70 <= generation_of(target) < 75


def target_is_turing(target: object) -> bool:
    return 75 <= generation_of(target) < 80


def target_is_ampere(target: object) -> bool:
    """Ada counts too."""
    return generation_of(target) // 10 == 8


def target_is_hopper(target: object) -> bool:
    return generation_of(target) // 10 == 9


def target_is_sm120(target: object) -> bool:
    return generation_of(target) // 10 == 12


def target_has_ldmatrix(target: object) -> bool:
    return generation_of(target) >= 75


def target_has_stmatrix(target: object, is_m16n8: bool = False) -> bool:
    return generation_of(target) >= (100 if is_m16n8 else 90)


def target_has_bulk_copy(target: object) -> bool:
    return generation_of(target) >= 90


def target_has_async_copy(target: object) -> bool:
    return generation_of(target) >= 80 or (target_get_mcpu(target) or "").startswith(("gfx94", "gfx95"))


def target_is_hip(target: object) -> bool:
    return Target(target).kind == "hip"


def normalize_rocm_arch(arch: object) -> str | None:
    """Without the features, as in gfx942:sramecc+:xnack-."""
    name = str(arch).strip().partition(":")[0]
    return name if name.startswith("gfx") else None


def rocm_warp_size_for_arch(arch: object) -> int | None:
    name = normalize_rocm_arch(arch)
    return None if name is None else 64 if name.startswith("gfx9") else 32


def target_get_mcpu(target: object) -> str | None:
    return normalize_rocm_arch(Target(target).attrs.get("mcpu"))


def target_get_warp_size(target: object) -> int:
    return int(Target(target).attrs.get("thread_warp_size", 32))


def target_is_cdna(target: object) -> bool:
    return (target_get_mcpu(target) or "").startswith("gfx9")


def target_is_gfx950(target: object) -> bool:
    return target_get_mcpu(target) == "gfx950"


def target_get_rdna_generation(target: object) -> int:
    name = target_get_mcpu(target) or ""
    return int(name[3:5]) if name.startswith("gfx1") else 0


def target_is_rdna(target: object) -> bool:
    return target_get_rdna_generation(target) > 0
