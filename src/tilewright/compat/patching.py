"""Ways to replace an attribute of another library."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from tilewright.compat.device import announce

_LIBRARIES = ("torch", "triton")
"""These are told the truth. Believing in a GPU, they would call a driver that is not there."""


def intercept(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Route calls to `replacement`, which gets the original function first. Older releases lack some names."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def intercepted(*args: Any, **keywords: Any) -> Any:
        return replacement(original, *args, **keywords)

    setattr(owner, name, intercepted)


def for_scripts(original: Callable[..., Any], pretence: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `pretence` to the user's code, and `original` to PyTorch's own."""

    @functools.wraps(original, updated=())
    def choose(*args: Any, **keywords: Any) -> Any:
        if str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
            return original(*args, **keywords)
        announce()
        return pretence(*args, **keywords)

    return choose
