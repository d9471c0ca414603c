"""Runs blocks round-robin. If each ran to its end, the first would empty a work queue, and no two would ever meet."""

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


def run_round_robin(run_block: Callable[[int, Pause], None], numbers: Iterable[int]) -> None:
    """Blocks start in order. Each has a thread for its stack, but only one runs at a time, so a run is repeatable."""
    waiting, changed, queue = deque(numbers), threading.Condition(), deque(range(_RESIDENT_BLOCKS))

    def await_turn(slot: int) -> None:
        with changed:
            changed.wait_for(lambda: not queue or queue[0] == slot)
            if not queue:
                raise CancelledError

    def move(step: Callable[[], object]) -> None:
        with changed:
            if queue:
                step()
            changed.notify_all()

    def pause(slot: int) -> None:
        move(partial(queue.rotate, -1))
        await_turn(slot)

    def work(slot: int) -> None:
        try:
            await_turn(slot)
            while waiting and queue:
                run_block(waiting.popleft(), partial(pause, slot))
            move(queue.popleft)
        except CancelledError:
            pass
        except BaseException:
            move(queue.clear)
            raise

    with ThreadPoolExecutor(_RESIDENT_BLOCKS, "tilewright-block") as pool:
        try:
            for slot in [pool.submit(copy_context().run, work, slot) for slot in range(_RESIDENT_BLOCKS)]:
                slot.result()
        finally:
            move(queue.clear)
