"""Names of TileLang's compiler internals. They import, so that a module's other kernels work, and fail when used."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

from tilewright.errors import CompileError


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
        raise CompileError(
            f"`{self.__name__}` is one of TileLang's compiler internals or vendor intrinsics, which Tilewright lacks",
            "Write the kernel with the portable `T.` operations, and build it with `jit` or `compile`.",
        )

    __call__ = __getitem__ = __iter__ = __bool__ = __index__ = __enter__ = __exit__ = __instancecheck__ = _refuse

    def __or__(self, other: object) -> Any:
        """Annotations may mention it."""
        return Any

    __ror__ = __or__

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """A subclass can be defined, but has no instances."""
        return (type(self.__name__, (), {"__new__": self._refuse}),)


def is_special(name: str) -> bool:
    """A name that Python and its tools probe modules for, expecting it to be missing."""
    return name.startswith(("__", "_ipython_", "_repr_", "_pytest")) or name == "pytestmark"
