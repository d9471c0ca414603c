"""Keeps a search from disturbing its own timings: on each machine, many may compile, or one may time.

The lock is on files, so it holds between the threads and processes of any executor. Those who wait to time go first.
Otherwise each would wait for a compile of its own, and compiles would no longer overlap. Each search has its own lock,
so one that is suspended or stuck cannot hold up another.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


class MachineLock:
    def __init__(self, search: str) -> None:
        stem = os.path.join(tempfile.gettempdir(), f"tilewright-{search}")
        self._queue, self._machine = f"{stem}-queue.lock", f"{stem}-machine.lock"
        weakref.finalize(self, _remove, self._queue, self._machine)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with ExitStack() as stack:
            with _held(self._queue, fcntl.LOCK_EX):
                stack.enter_context(_held(self._machine, fcntl.LOCK_SH))
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with _held(self._queue, fcntl.LOCK_SH), _held(self._machine, fcntl.LOCK_EX):
            yield


@contextmanager
def _held(path: str, mode: int) -> Iterator[None]:
    """Where files cannot be locked, timings are only noisier."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child may hold the file open.
        yield


def _remove(*paths: str) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
