"""Carries an installation into the Python processes that a program starts, such as pytest-xdist's workers."""

from __future__ import annotations

import os

from tilewright.config import defaults

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
"""Python runs the `sitecustomize` in this folder as it starts."""


def pass_on_to_children() -> None:
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", _STARTUP)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    if defaults.forced_target:
        os.environ["TILEWRIGHT_FORCED_TARGET"] = defaults.forced_target
