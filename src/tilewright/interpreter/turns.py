"""Runs blocks in turns. If each ran to its end, the first would empty a work queue, and no two would ever meet."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

_RESIDENT_BLOCKS = 8

Pause = Callable[[], None]
"""Lets each other resident block have a turn."""


def take_turns(run_block: Callable[[int, Pause], None], numbers: Iterable[int]) -> None:
    """Blocks start in order. Each has a thread for its stack, but only one runs at a time, so a run is repeatable."""
    waiting, changed, line = deque(numbers), threading.Condition(), deque(range(_RESIDENT_BLOCKS))

    def await_turn(seat: int) -> None:
        with changed:
            changed.wait_for(lambda: not line or line[0] == seat)
            if not line:
                raise CancelledError

    def move(step: Callable[[], object]) -> None:
        with changed:
            if line:
                step()
            changed.notify_all()

    def pause(seat: int) -> None:
        move(partial(line.rotate, -1))
        await_turn(seat)

    def work(seat: int) -> None:
        try:
            await_turn(seat)
            while waiting and line:
                run_block(waiting.popleft(), partial(pause, seat))
            move(line.popleft)
        except CancelledError:
            pass
        except BaseException:
            move(line.clear)
            raise

    with ThreadPoolExecutor(_RESIDENT_BLOCKS, "tilewright-block") as pool:
        try:
            for seat in [pool.submit(copy_context().run, work, seat) for seat in range(_RESIDENT_BLOCKS)]:
                seat.result()
        finally:
            move(line.clear)
