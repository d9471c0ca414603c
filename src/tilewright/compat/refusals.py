"""TileLang's names that cannot work here. They import, so that a module's other kernels work, and fail when used."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from tilewright.errors import CompileError
from tilewright.language import refusals

_Class = TypeVar("_Class", bound=type)

_PORTABLE = "Write the kernel with the portable `T.` operations, and build it with `jit` or `compile`."
_REASONS = {
    "*ascend* *metal* *webgpu* *cutedsl* *_cores *rdna*": (
        "it is for hardware or a back end that Tilewright has no target for",
        "Tilewright compiles for CPUs, NVIDIA's GPUs and AMD's Instinct GPUs.",
    ),
    "*.contrib.* *postproc* *sass": (
        "it works on CUDA or HIP source, or runs a vendor's tools, and Tilewright generates assembly itself",
        "`kernel.get_kernel_source()` gives the assembly, and `kernel.get_binary()` the machine code.",
    ),
    "*.export_library *.from_database *cache* *_disk": (
        "it reads or writes TileLang's own files",
        "Kernels are cached by themselves, and `kernel.save` and `tilewright.load` keep one in a file.",
    ),
    "*intrinsics* *emitter*": ("it spells out one vendor's matrix instructions", "Use T.gemm, which chooses them."),
    "*.carver.* *.tools.*": (
        "it analyses TVM's IR, which Tilewright does not use",
        "`autotune` searches tile sizes, and `kernel.explain()` says what a kernel costs.",
    ),
    "*autotune*": ("it is a part of TileLang's own search", "Use `autotune`, or `AutoTuner.run`."),
    "*layout*": ("it computes with layouts, which Tilewright chooses itself", "Leave the layout out."),
    "*": ("it belongs to TVM or to TileLang's compiler, and Tilewright has a compiler of its own", _PORTABLE),
}
"""By patterns of the name in lower case. The first that matches holds."""


def refusal_of(name: str) -> CompileError:
    reason, remedy = next(
        found
        for patterns, found in _REASONS.items()
        if any(fnmatchcase(name.lower(), pattern) for pattern in patterns.split())
    )
    return CompileError(f"`{name}` is not supported: {reason}", remedy)


class Refusal(refusals.Refusal):
    def _member(self, name: str) -> Any:
        return Refusal(f"{self.__name__}.{name}")

    def _error(self) -> CompileError:
        return refusal_of(self.__name__)


def refusing(names: str) -> Callable[[_Class], _Class]:
    """Gives a class a `Refusal` under each of these names."""

    def decorate(owner: _Class) -> _Class:
        for name in names.split():
            setattr(owner, name, Refusal(f"{owner.__name__}.{name}"))
        return owner

    return decorate
