"""How long a candidate, and a whole search, may take."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from tilewright.errors import ArgumentError
from tilewright.settings import compatibility

_GPU_SCRIPT_SECONDS = 10
"""A search space chosen for a GPU can take hours on a CPU."""


def search_seconds() -> float:
    """After this long, a search that has a working candidate starts no other."""
    setting = os.environ.get("TILEWRIGHT_TUNING_SECONDS", "").strip()
    if not setting:
        return _GPU_SCRIPT_SECONDS if compatibility.is_on_cpu else math.inf
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting)
    raise ArgumentError(f"TILEWRIGHT_TUNING_SECONDS must be a number of seconds or inf, not {setting!r}")


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimeoutError if the block overruns. Python code on the main thread is interrupted; other code finishes."""

    def expire(*_: object) -> NoReturn:
        raise TimeoutError(f"it took more than {seconds} s")

    start = time.monotonic()
    alarm_is_free = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    if seconds and alarm_is_free and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, expire)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
    else:
        yield
    if seconds and time.monotonic() - start > seconds:
        expire()
