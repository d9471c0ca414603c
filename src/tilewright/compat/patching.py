"""Ways to replace an attribute of another library."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from tilewright.compat.device import announce

_LIBRARIES = ("torch", "triton", "tilewright")
"""These are told the truth. Believing in a GPU, they would call a driver that is not there."""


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
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def for_scripts(original: Callable[..., Any], pretence: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `pretence` to the user's code, and `original` to PyTorch's own."""

    @functools.wraps(original, updated=())
    def choose(*args: Any, **keywords: Any) -> Any:
        if is_library(sys._getframe(1)):
            return original(*args, **keywords)
        announce()
        return pretence(*args, **keywords)

    return choose
