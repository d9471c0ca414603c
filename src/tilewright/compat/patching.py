"""Ways to replace an attribute of another library, once the program has imported it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from tilewright.compat.device import announce

_LIBRARIES = ("torch", "triton", "tilewright")
"""These are told the truth. Believing in a GPU, they would call a driver that is not there."""
_FOLDING = ("torch._dynamo.variables.torch", "call_function")
"""Where Dynamo makes a script's call for it, to take the result as a constant."""


def intercept(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Route calls to `replacement`, which gets the original function first. Older releases lack some names."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def intercepted(*args: Any, **keywords: Any) -> Any:
        return replacement(original, *args, **keywords)

    setattr(owner, name, intercepted)


def intercept_everywhere(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """As `intercept`, for a function that other modules may have imported."""
    if (original := getattr(module, name, None)) is not None:
        intercept(module, name, replacement)
        rebind([(original, getattr(module, name))])


def rebind(replacements: Iterable[tuple[object, object]]) -> None:
    """Replace the first of each pair with the second, under every name that a loaded module has for it."""
    by_identity = {id(original): replacement for original, replacement in replacements}
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            names.update(
                {name: by_identity[id(value)] for name, value in list(names.items()) if id(value) in by_identity}
            )


def is_library(frame: FrameType) -> bool:
    """Dynamo's interpreter of a frame will do too."""
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _LIBRARIES and (module, frame.f_code.co_name) != _FOLDING


def for_scripts(original: Callable[..., Any], pretence: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `pretence` to the user's code, and `original` to PyTorch's own."""

    @functools.wraps(original, updated=())
    def choose(*args: Any, **keywords: Any) -> Any:
        if is_library(sys._getframe(1)):
            return original(*args, **keywords)
        announce()
        return pretence(*args, **keywords)

    return choose


def pretend_constants(module: ModuleType, **pretences: Callable[[], object]) -> None:
    """As `for_scripts`, for a module's constants. One that the program assigns holds what it was given."""
    truths = {name: getattr(module, name) for name in pretences}

    def constant(name: str) -> property:
        def read(_: object) -> object:
            value = vars(module)[name]
            return value if value is not truths[name] or is_library(sys._getframe(1)) else pretences[name]()

        def write(_: object, value: object) -> None:
            vars(module)[name] = value

        return property(read, write)

    module.__class__ = type(type(module).__name__, (type(module),), {name: constant(name) for name in pretences})


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # An earlier one may be watching this module too.
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Reporting(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        self._action(module)


class _Reporting:
    """A module's own loader, which also says when it has finished."""

    def __init__(self, loader: Any, report: Callable[[ModuleType], None]) -> None:
        self._loader, self._report = loader, report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._report(module)
