"""Lets a forked child compile, even if another of its parent's threads was compiling at that moment."""

from __future__ import annotations

import sys
from functools import cached_property
from threading import RLock, get_ident

_IMPORTED_LATE = ("tilewright", "llvmlite", "platformdirs")


def renew_property_locks() -> None:
    """Before Python 3.12, a `cached_property` has one lock for all instances, and the thread that held it is gone."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tilewright.") and module]
    for owner in {thing for module in modules for thing in vars(module).values() if isinstance(thing, type)}:
        for member in vars(owner).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = RLock()


def forget_unfinished_imports() -> None:
    """The compiler is imported on first use. If another thread was doing that, the child must start it again."""
    locks = getattr(sys.modules["importlib._bootstrap"], "_module_locks", {})
    owners = {name: getattr(lock(), "owner", None) for name, lock in list(locks.items())}
    gone = {owner for name, owner in owners.items() if name.partition(".")[0] in _IMPORTED_LATE} - {get_ident()}
    for name in (name for name, owner in owners.items() if owner in gone):
        locks.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
