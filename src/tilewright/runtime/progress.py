"""The progress bar of a long wait."""

from __future__ import annotations

import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(title: str, total: int, unit: str, is_wanted: bool | None) -> tqdm[NoReturn]:
    """By default it appears after a second, in a terminal or a notebook."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    is_shown = is_watched if is_wanted is None else is_wanted
    return tqdm(desc=title, total=total, unit=unit, leave=False, delay=0 if is_wanted else 1, disable=not is_shown)
