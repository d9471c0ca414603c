"""A process that runs functions for this one, and may crash or hang in its place.

It is a fresh interpreter: not forked, so it inherits no locks, and not `multiprocessing`'s, so it never imports the
caller's script and can be started from a daemon, as a Dask worker is. Idle ones are kept for the next use.
"""

from __future__ import annotations

import atexit
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tilewright.config import disk_cache
from tilewright.errors import DeviceError

_PROGRAM = "from {} import serve; serve({}, {})"
_IDLE_SECONDS = 30
_SETTINGS = ("TILEWRIGHT_", "CUDA_", "HIP_", "ROCR_")


class Failed(Exception):
    """The function raised. The message names the exception."""


class Died(Failed):
    """The process crashed, or ran out of time."""


class Sandbox:
    def __init__(self) -> None:
        self.surroundings = _surroundings()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM.format(__name__, theirs.fileno(), os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env=os.environ | _settings() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )

    def call(self, function: Callable[..., Any], *args: object, seconds: float | None, stop: threading.Event) -> Any:
        """`function(memory, *args)`, where `memory` is a dict that stays in the process."""
        try:
            self._connection.send((function, args, seconds))
            while not self._connection.poll(0.1):
                if stop.is_set():
                    raise CancelledError
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise Died(self._cause_of_death(seconds)) from None
        if error:
            raise Failed(error)
        return result

    def _cause_of_death(self, seconds: float | None) -> str:
        status = self._process.wait()
        if status == -signal.SIGALRM:
            return f"it took more than {seconds} s"
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return ": ".join([f"its process crashed ({how})", *last_words])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._errors.close()


_idle: list[Sandbox] = []
os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def borrowed(stop: threading.Event) -> Iterator[Sandbox]:
    """A sandbox that is ready. It is kept only if the block ends well: a GPU's fault spoils the whole process."""
    sandbox = _ready(stop)
    try:
        yield sandbox
        sandbox.call(dict.clear, seconds=None, stop=stop)
    except BaseException:
        sandbox.close()
        raise
    _idle.append(sandbox)


def _ready(stop: threading.Event) -> Sandbox:
    while True:
        try:
            sandbox, is_new = _idle.pop(), False
        except IndexError:
            sandbox, is_new = Sandbox(), True
        try:
            if is_new or sandbox.surroundings == _surroundings():
                sandbox.call(dict.setdefault, "borrowed", seconds=None, stop=stop)  # With a memory, it is not idle.
                return sandbox
            sandbox.close()
        except BaseException as error:
            sandbox.close()
            if not isinstance(error, Died):
                raise
            if is_new:
                raise DeviceError(f"cannot start {sys.executable} as a worker: {error}") from None


@atexit.register
def close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


def _surroundings() -> Hashable:
    """What a process inherits that changes how it compiles or runs a kernel."""
    cores = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return cores, frozenset(_settings().items())


def _settings() -> dict[str, str]:
    found = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    found = {name: value for name, value in found.items() if not name.startswith("TILEWRIGHT_TUNING_")}  # The caller's.
    return found if disk_cache.is_enabled else found | {"TILEWRIGHT_CACHE_MB": "0"}


def serve(descriptor: int, parent: int) -> None:
    """The sandbox's own side. Time limits are alarms with no handler, which end even native code."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection, memory = Connection(descriptor), dict[str, Any]()
    while connection.poll(None if memory else _IDLE_SECONDS):
        function, args, seconds = connection.recv()
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        try:
            answer = function(memory, *args), ""
        except Exception as error:
            answer = None, f"{type(error).__name__}: {error}"
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(answer)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
