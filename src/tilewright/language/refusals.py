"""Names that cannot work here. They import, so that a module's other kernels work, and fail when they are used."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

from tilewright.errors import CompileError


def is_special(name: str) -> bool:
    """A name that Python and its tools probe modules for, expecting it to be missing."""
    return name.startswith(("__", "_ipython_", "_repr_", "_pytest")) or name == "pytestmark"


def refuse_clusters(operation: str, **options: object) -> None:
    for name in (name for name, value in options.items() if value):
        raise CompileError(f"{operation}'s `{name}` is not supported: it needs a cluster of blocks")


class Refusal(ModuleType):
    """Stands for a module, class, function or constant alike. Each attribute of it is another."""

    scalar_remedy = ""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self).update(__path__=[], __all__=[])

    def _error(self) -> CompileError:
        raise NotImplementedError

    def _member(self, name: str) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if is_special(name):
            raise AttributeError(name)
        return self._member(name)

    def __repr__(self) -> str:
        return f"<{self.__name__}, which Tilewright does not have>"

    def _refuse(self, *args: object, **keywords: object) -> NoReturn:
        raise self._error()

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
