"""Makes `tilelang`, and every module path below it, importable."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NoReturn

from tilewright import language
from tilewright.compat.helpers import layout_helper
from tilewright.compat.names import MEMBERS, PACKAGES
from tilewright.errors import CompileError, Error
from tilewright.frontend.files import keep_importer

_LANGUAGE = "tilelang.language"


def install() -> None:
    if "tilelang" in sys.modules:
        raise Error("`tilelang` is already imported", "Call tw.compat.install() before anything imports it.")
    sys.modules[language.__name__].__class__ = _Language
    sys.meta_path.insert(0, _Finder())
    sys.meta_path.append(_Finder("tvm"))  # Last, so that a real TVM is left alone.


# Names of TileLang's compiler internals. They import, so that a module's other kernels work, and fail when used.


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


class _Alias(Refusal):
    """A module that offers its `MEMBERS`, and refuses the rest."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self)["__all__"] = [member for member in MEMBERS.get(name, ()) if not is_special(member)]

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if path == _LANGUAGE:
            keep_importer(sys._getframe(1))
            return importlib.import_module(path)
        if place := MEMBERS.get(self.__name__, {}).get(name):
            return resolve_name(place)
        if is_special(name) or not _exists(path):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if re.fullmatch(r"make_\w*layout\w*", name) or (self.__name__ == "tilelang.layout" and name[:5] == "make_"):
            return layout_helper(name)
        if self.__name__.startswith((f"{_LANGUAGE}.", "tilelang.dtypes")) and hasattr(language, name):
            return getattr(language, name)
        leads_to_members = any(f"{module}.".startswith(f"{path}.") for module in MEMBERS)
        return importlib.import_module(path) if leads_to_members else _Alias(path)

    def __setattr__(self, name: str, value: object) -> None:
        """Importing `tilelang.jit`, the module, must not hide `tilelang.jit`, the function.

        Nor is the language kept, so that each import of it comes to `__getattr__`.
        """
        if value is not language and not (isinstance(value, _Alias) and name in MEMBERS.get(self.__name__, ())):
            super().__setattr__(name, value)

    def __bool__(self) -> bool:  # type: ignore[override]
        """Tools test each of `sys.modules` for truth."""
        return sys.modules.get(self.__name__) is self or self._refuse()

    def __dir__(self) -> list[str]:
        return list(self.__all__)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r} from Tilewright>" if self.__name__ in MEMBERS else super().__repr__()


class _Language(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing `tilelang.language.copy`, the module, must not hide `T.copy`."""
        if not (isinstance(value, _Alias) and hasattr(self, name)):
            super().__setattr__(name, value)


def _exists(path: str) -> bool:
    root, *below = path.split(".")
    return root != "tilelang" or not below or below[0] in PACKAGES


class _Finder:
    def __init__(self, root: str = "tilelang") -> None:
        self._root = root

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self._root or not _exists(name):
            return None
        if name != self._root and not isinstance(sys.modules.get(self._root), _Alias):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _LANGUAGE:
            sys.modules[_LANGUAGE] = language
            importlib.import_module(f"{_LANGUAGE}.fp8")  # Scripts also reach it as `T.fp8`.
