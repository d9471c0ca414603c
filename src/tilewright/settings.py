"""Switches that hold for the whole process."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.errors import ArgumentError

logger = logging.getLogger("tilewright")


@dataclass
class Compatibility:
    """What `tw.compat.install` asks of the layers below it."""

    is_installed: bool = False
    """The program was written for TileLang on a GPU: it expects PyTorch tensors, and times things at a GPU's scale."""
    target: str | None = None
    """Replaces every kernel's own."""
    redirects_gpu_target: Callable[[], bool] = lambda: False
    """Asked each time that a kernel names a GPU as its target."""


compatibility = Compatibility()


def set_log_level(level: int | str) -> None:
    """Set the level of the `tilewright` logger. At "INFO" the autotuner reports each candidate."""
    try:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise ArgumentError(f'`level`: expected a number or a name such as "INFO", got {level!r}') from None
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
