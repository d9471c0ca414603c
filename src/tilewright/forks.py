"""Lets a forked child compile, whatever its parent's other threads were doing.

A child would wait for ever for a lock that a thread it does not have was holding. So a fork waits until no other thread
is calling llvmlite, interning an expression, or importing a part of the compiler, which is loaded on first use.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, RLock, get_ident

LLVM_LOCK = RLock()
"""Around every call of llvmlite, importing it included. Its target machines are shared, and are not thread-safe."""
INTERNING_LOCK = RLock()
"""Around changes to the table of expressions. Collecting garbage takes it, in any thread and at any point."""

_changed = Condition()
_importers: list[int] = []


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Wraps an import inside a function. Threads that are importing do not wait for each other."""
    with _changed:
        _importers.append(get_ident())
    try:
        yield
    finally:
        with _changed:
            _importers.remove(get_ident())
            _changed.notify_all()


def _others_are_done() -> bool:
    return set(_importers) <= {get_ident()}


def _hold_others_back() -> None:
    """An import may need either lock, so neither is held while waiting for one."""
    while True:
        with _changed:
            _changed.wait_for(_others_are_done)
        LLVM_LOCK.acquire()
        _changed.acquire()
        INTERNING_LOCK.acquire()
        if _others_are_done():
            return
        _let_others_go()


def _let_others_go() -> None:
    INTERNING_LOCK.release()
    _changed.release()
    LLVM_LOCK.release()


os.register_at_fork(before=_hold_others_back, after_in_parent=_let_others_go, after_in_child=_let_others_go)
