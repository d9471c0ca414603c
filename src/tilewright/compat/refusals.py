"""TileLang's names that cannot work here. They import, so that a module's other kernels work, and fail when used."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from tilewright.errors import CompileError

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


def is_special(name: str) -> bool:
    """A name that Python and its tools probe modules for, expecting it to be missing."""
    return name.startswith(("__", "_ipython_", "_repr_", "_pytest")) or name == "pytestmark"


class Refusal(ModuleType):
    """Stands for a module, class, function or constant alike. Each attribute of it is another."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self).update(__path__=[], __all__=[])

    def __getattr__(self, name: str) -> Any:
        if is_special(name):
            raise AttributeError(name)
        return Refusal(f"{self.__name__}.{name}")

    def __repr__(self) -> str:
        return f"<{self.__name__}, which Tilewright does not have>"

    def _refuse(self, *args: object, **keywords: object) -> NoReturn:
        raise refusal_of(self.__name__)

    __call__ = __enter__ = __exit__ = __instancecheck__ = __subclasscheck__ = _refuse
    __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = _refuse
    __bool__ = __index__ = __float__ = __fspath__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __rmod__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse

    def __or__(self, other: object) -> Any:
        """Annotations may mention it."""
        return Any

    __ror__ = __or__

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """A subclass can be defined, but has no instances."""
        return (type(self.__name__, (), {"__new__": self._refuse}),)


def refusing(names: str) -> Callable[[_Class], _Class]:
    """Gives a class a `Refusal` under each of these names."""

    def decorate(owner: _Class) -> _Class:
        for name in names.split():
            setattr(owner, name, Refusal(f"{owner.__name__}.{name}"))
        return owner

    return decorate
