"""Installs `tilewright.compat` in a child process. The child may be any Python, even one with no Tilewright."""

import contextlib
import importlib
import os
import sys


def _start() -> None:
    sys.path.remove(os.path.dirname(__file__))
    this = sys.modules.pop(__name__)
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module(__name__)  # The one that this file hides.
    finally:
        sys.modules.setdefault(__name__, this)
    try:
        from tilewright import compat
    except ImportError:
        return
    compat.install(os.environ.get("TILEWRIGHT_FORCED_TARGET"))


_start()
