"""Runs the blocks of a launch: one after another, or taking turns where they can affect each other."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tilewright.analysis.uniformity import uses_threads
from tilewright.interpreter.residents import Residents
from tilewright.interpreter.roles import RoleScheduler
from tilewright.interpreter.scheduler import Pause, run_round_robin
from tilewright.ir import statements as s

if TYPE_CHECKING:
    from tilewright.interpreter.machine import Machine


def run_launch(launch: s.Launch, machine: Machine) -> None:
    checker, grid, machine.launched = machine.checker, machine.sizes(launch.extents), launch
    machine.block(launch.setup)
    machine.thread = np.arange(launch.threads) if uses_threads(launch) else np.int64(0)
    machine.scalars[launch.thread] = machine.thread, None

    def position(number: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(number, grid, order="F")))

    def take_turns(number: int, pause: Pause) -> None:
        block = machine.beside(pause)
        with residents.holding(position(number)):
            block.block(launch.setup)
            _run_block(launch, block, number, position(number))

    count, uses = math.prod(grid), machine.atomic_uses(launch)
    written = {buffer for buffer in machine.written(launch.body) if buffer.space == "global" and count > 1}
    waits = machine.waits(launch) if launch.has_waits else {}
    residents = machine.residents = Residents(count, waits, are_all_resident=launch.progress == "coresident")
    ignores_overlap = launch.has_waits or machine.independent_blocks
    checker.start_launch(lambda number: f"block {position(number)}", written, uses, across_arguments=ignores_overlap)
    # These are defined to run one block at a time.
    overlaps = not ignores_overlap and any(group & written for group in checker.overlapping)
    is_in_order = launch.progress == "serial" or launch.setup or overlaps
    # If each block ran to its end, the first would empty a work queue, and no two would ever meet.
    if launch.has_waits or (uses.has_queue and count > 1 and not is_in_order):
        run_round_robin((partial(take_turns, number) for number in range(count)), lambda: residents.limit)
    else:
        for number in range(count):
            _run_block(launch, machine, number, position(number))
    machine.thread, checker.block, checker.lanes, checker.strand = np.int64(0), None, None, None
    machine.block(launch.teardown or s.Block())


def _run_block(launch: s.Launch, machine: Machine, number: int, position: tuple[int, ...]) -> None:
    machine.checker.start_block(number, position)
    machine.checker.start_strands(machine.written(launch.body) if machine.is_explicit(launch.body) else None)
    machine.scheduler = RoleScheduler()
    machine.scalars.update({var: (np.int64(at), None) for var, at in zip(launch.vars, position, strict=True)})
    if machine.thread.ndim:
        machine.watch_threads()
    machine.block(launch.body)
    machine.active, machine.ended = np.True_, np.False_
