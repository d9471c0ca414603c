"""`tilelang.env`."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from tilewright import config
from tilewright.compat.refusals import Refusal
from tilewright.language.refusals import is_special
from tilewright.runtime.cache import disk


def is_cache_enabled() -> bool:
    return config.disk_cache.is_enabled


class Environment:
    """A name in capitals gives the environment variable, or "". None of them steers Tilewright."""

    enable_cache, disable_cache = staticmethod(config.enable_cache), staticmethod(config.disable_cache)
    is_cache_enabled = staticmethod(is_cache_enabled)

    def __getattr__(self, name: str) -> Any:
        if is_special(name):
            raise AttributeError(name)
        if not name.isupper():
            return Refusal(f"tilelang.env.{name}")
        folders = {"TILELANG_CACHE_DIR": disk.folder, "TILELANG_TMP_DIR": tempfile.gettempdir}
        return os.environ.get(name) or str(folders.get(name, str)())

    def is_cache_globally_disabled(self) -> bool:
        return disk.size_limit() == 0

    def get_default_target(self) -> str:
        return os.environ.get("TILEWRIGHT_TARGET") or "auto"

    def get_default_execution_backend(self) -> str:
        return "auto"

    def get_default_verbose(self) -> bool:
        return False


env = Environment()
