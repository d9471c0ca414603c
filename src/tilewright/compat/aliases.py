"""Makes `tilelang`, and every module path below it, importable."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from tilewright import language
from tilewright.compat import api
from tilewright.compat.api.layouts import layout_helper
from tilewright.compat.names import LANGUAGES, REEXPORTED, TOP_LEVEL, leads_to_members, members_of, mirrors_language
from tilewright.compat.refusals import Refusal
from tilewright.errors import Error
from tilewright.frontend.files import keep_importer
from tilewright.language.refusals import is_special


def install() -> None:
    if "tilelang" in sys.modules:
        raise Error("`tilelang` is already imported", "Call tw.compat.install() before anything imports it.")
    sys.modules[language.__name__].__class__ = _Language
    sys.meta_path.insert(0, _Finder())
    sys.meta_path.append(_Finder("tvm"))  # Last, so that a real TVM is left alone.


class _Alias(Refusal):
    """A module that offers its `MEMBERS`, and refuses the rest."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self)["__all__"] = [member for member in members_of(name) if not is_special(member)]

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if path in LANGUAGES:
            keep_importer(sys._getframe(1))
            return importlib.import_module(path)
        if place := members_of(self.__name__).get(name):
            return resolve_name(place)
        if is_special(name) or not _exists(path):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if leads_to_members(path):
            return importlib.import_module(path)
        if mirrors_language(self.__name__, name) and hasattr(language, name):
            return getattr(language, name)
        if place := REEXPORTED.get(name):
            return resolve_name(place)
        if re.fullmatch(r"make_\w*layout\w*", name) or (self.__name__ == "tilelang.layout" and name[:5] == "make_"):
            return layout_helper(name)
        return _Alias(path)

    def __setattr__(self, name: str, value: object) -> None:
        """Importing `tilelang.jit`, the module, must not hide `tilelang.jit`, the function.

        Nor is the language kept, so that each import of it comes to `__getattr__`.
        """
        if value is not language and not (isinstance(value, _Alias) and name in members_of(self.__name__)):
            super().__setattr__(name, value)

    def __bool__(self) -> bool:  # type: ignore[override]
        """Tools test each of `sys.modules` for truth."""
        return sys.modules.get(self.__name__) is self or self._refuse()

    def __dir__(self) -> list[str]:
        return list(self.__all__)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r} from Tilewright>" if members_of(self.__name__) else super().__repr__()


class _Language(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing `tilelang.language.copy`, the module, must not hide `T.copy`."""
        if not (isinstance(value, _Alias) and hasattr(self, name)):
            super().__setattr__(name, value)


def _exists(path: str) -> bool:
    root, *below = path.split(".")
    return root != "tilelang" or not below or below[0] in TOP_LEVEL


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
        if module.__name__ == "tilelang":  # Scripts look beside it for headers.
            module.__file__ = api.__file__
        if module.__name__ in LANGUAGES:
            sys.modules[module.__name__] = language
            importlib.import_module("tilelang.language.fp8")  # Scripts also reach it as `T.fp8`.

    def find_distributions(self, context: Any) -> list[Any]:
        """For `importlib.metadata.version("tilelang")`. A list of what is installed does not have it."""
        if not (context.name or "").lower() == self._root == "tilelang":
            return []
        from tilewright.compat.api.distribution import Distribution

        return [Distribution()]
