"""Runs programs written for TileLang on a GPU. Importing this changes nothing; `install` does."""

from __future__ import annotations

from tilewright.compat import aliases, device
from tilewright.compat.children import pass_on_to_children
from tilewright.compat.patching import when_imported
from tilewright.compat.torch_redirect import redirect_torch

__all__ = ["install"]


def install(target: str | None = None, gpu: str | None = None) -> None:
    """Make `import tilelang` resolve to Tilewright, and let the CPU stand in for a GPU that PyTorch does not have.

    A `target` replaces every kernel's own. `gpu` is what the CPU says it is: "h100", "a100", "b200" or "mi300x". By
    default that is a `sim:` target's own, or else TILEWRIGHT_GPU, or else "h100". The change lasts for the process and
    the Python processes that it starts. A later call changes only what it names.
    """
    device.choose(target, gpu)
    if not device.installed.is_set():
        aliases.install()
        device.replace_defaults()
        when_imported("torch", redirect_torch)
    pass_on_to_children()
