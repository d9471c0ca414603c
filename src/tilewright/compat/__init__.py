"""Runs programs written for TileLang on a GPU. Importing this changes nothing; `install` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.compat import aliases, device
from tilewright.compat.patching import intercept, when_imported
from tilewright.compat.torch_redirect import redirect_torch
from tilewright.config import defaults
from tilewright.runtime.target import canonical_target

__all__ = ["install"]


def install(target: str | None = None) -> None:
    """Make `import tilelang` resolve to Tilewright, and let the CPU stand in for a GPU that PyTorch does not have.

    A `target` replaces every kernel's own. The change lasts for the process, and a second call only sets the target.
    """
    defaults.forced_target = None if target is None else canonical_target(target) or "auto"
    if device.installed.is_set():
        return
    aliases.install()
    device.replace_defaults()
    when_imported("torch", redirect_torch)
    when_imported("multiprocessing.spawn", lambda spawn: intercept(spawn, "get_preparation_data", _prepare_child))


def _prepare_child(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A spawned process unpickles this, and so installs, before it imports the script again."""
    return original(name) | {"tilewright": _Installation()}


class _Installation:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, (defaults.forced_target,)
