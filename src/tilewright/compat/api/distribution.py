"""What `importlib.metadata` finds of TileLang. Libraries check its version there."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

from tilewright.compat.names import TILELANG_VERSION


class Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: tilelang\nVersion: {TILELANG_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
