"""Runs tasks that take turns. Each has a Python thread for its stack, but only one runs at a time, so a run repeats."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextvars import copy_context
from itertools import islice

Pause = Callable[[], None]
"""Ends a task's turn, and returns when it has the next. The task's own tasks may call it too."""

Task = Callable[[Pause], None]


def run_round_robin(tasks: Iterable[Task], at_once: Callable[[], int] = lambda: sys.maxsize) -> None:
    """Tasks start in order, as earlier ones end or `at_once` grows. An exception cancels all, and is raised here."""
    unstarted = map(_Coroutine, tasks)
    live = deque(islice(unstarted, at_once()))
    try:
        while live:
            if live[0].resume():
                live.rotate(-1)
            else:
                live.popleft()
                live.extendleft(islice(unstarted, 1))
            live.extend(islice(unstarted, at_once() - len(live)))
    finally:
        for coroutine in live:
            coroutine.cancel()


class _Coroutine:
    def __init__(self, task: Task) -> None:
        self._thread = threading.Thread(target=copy_context().run, args=(self._run, task), name="tilewright-task")
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._is_live, self._is_cancelled = True, False
        self._error: BaseException | None = None

    def resume(self) -> bool:
        """Give it a turn, and say whether it needs another."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._resumed.release()
        self._paused.acquire()
        if self._error:
            raise self._error
        return self._is_live

    def cancel(self) -> None:
        self._is_cancelled = True
        self._resumed.release()
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self, task: Task) -> None:
        try:
            task(self._pause)
        except BaseException as error:
            self._error = error
        self._is_live = False
        self._paused.release()

    def _pause(self) -> None:
        if not self._is_cancelled:
            self._paused.release()
            self._resumed.acquire()
        if self._is_cancelled:
            raise CancelledError
