"""Runs programs written for TileLang on a GPU. Importing this changes nothing; `install` does."""

from __future__ import annotations

from tilewright.compat import aliases, device
from tilewright.compat.import_hooks import when_imported
from tilewright.compat.torch_redirect import redirect_torch
from tilewright.runtime.target import canonical_target
from tilewright.settings import compatibility

__all__ = ["install"]


def install(target: str | None = None) -> None:
    """Make `import tilelang` resolve to Tilewright, and let the CPU stand in for a GPU that PyTorch does not have.

    A `target` replaces every kernel's own. The change lasts for the process, and a second call only sets the target.
    """
    forced = None if target is None else canonical_target(target) or "auto"
    if not compatibility.is_installed:
        aliases.install()
    compatibility.target = forced
    if not compatibility.is_installed:
        compatibility.is_installed, compatibility.redirects_gpu_target = True, device.redirects_target
        when_imported("torch", redirect_torch)
