"""Lets a forked child compile, even if another of its parent's threads was compiling at that moment."""

from __future__ import annotations

import sys
from functools import cached_property
from threading import RLock


def renew_property_locks() -> None:
    """Before Python 3.12, a `cached_property` has one lock for all instances, and the thread that held it is gone."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tilewright.") and module]
    for owner in {thing for module in modules for thing in vars(module).values() if isinstance(thing, type)}:
        for member in vars(owner).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = RLock()
