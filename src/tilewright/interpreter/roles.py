"""Runs a block's roles, which take turns. Each goes on until it arrives at a barrier, or must wait."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.analysis.roles import describe_warps
from tilewright.errors import KernelError
from tilewright.interpreter.barriers import Barriers
from tilewright.interpreter.checker import UninitialisedError
from tilewright.interpreter.scheduler import Pause, run_round_robin
from tilewright.interpreter.strands import Strand
from tilewright.ir.concurrency import Role, Roles
from tilewright.ir.statements import Stmt

if TYPE_CHECKING:
    from tilewright.interpreter.machine import Machine


class _Wait(NamedTuple):
    stmt: Stmt
    is_over: Callable[[], bool]
    describe: Callable[[], str]


class RoleScheduler:
    def __init__(self) -> None:
        self.barriers = Barriers(self.block)
        self._pauses: dict[Strand, Pause] = {}
        self._waits: dict[Strand, _Wait] = {}
        self._live = 0
        self._suspected: KernelError | None = None

    def run(self, roles: Roles, machine: Machine) -> None:
        def take_turns(role: Role, pause: Pause) -> None:
            def pause_block() -> None:
                pause()
                machine.pause()

            assert role.thread and machine.launched
            own = machine.beside(pause_block)
            own.launched = replace(machine.launched, thread=role.thread, body=role.body)
            own.thread = np.arange(own.launched.threads)
            own.checker.strand = Strand(machine.strand.order, f"the role of {describe_warps(role.warps)}", start)
            own.scalars[role.thread], own.warps, self._pauses[own.strand] = (own.thread, None), role.warps, pause
            own.watch_threads()
            try:
                own.block(role.body)
            except UninitialisedError as error:  # The others may yet show the race that is its cause.
                self._suspected = self._suspected or error
            self._live -= 1

        start, self._live = machine.strand.release(), len(roles.roles)
        run_round_robin(partial(take_turns, role) for role in roles)
        if self._suspected:
            raise self._suspected

    def pause(self, machine: Machine) -> None:
        if pause := self._pauses.get(machine.strand):
            pause()

    def block(self, machine: Machine, is_over: Callable[[], bool], describe: Callable[[], str]) -> None:
        self._waits[machine.strand] = _Wait(machine.checker.statement, is_over, describe)
        while not is_over():
            if not self._count_runnable():
                raise self._suspected or self._deadlock(machine)
            self.pause(machine)
        del self._waits[machine.strand]

    def _count_runnable(self) -> int:
        return self._live - sum(not wait.is_over() for wait in self._waits.values())

    @property
    def others_can_run(self) -> bool:
        """Whether a role besides the one that is running has neither ended nor is blocked."""
        return self._count_runnable() > 1

    def _deadlock(self, machine: Machine) -> KernelError:
        (first, wait), *others = ((strand, self._waits[strand]) for strand in self._pauses if strand in self._waits)
        lines = [f"Meanwhile {strand.name} {other.describe()}:\n{other.stmt.location}" for strand, other in others]
        lines += [f"Meanwhile {strand.name} has ended." for strand in self._pauses if strand not in self._waits]
        return machine.checker.fault(f"deadlock: {first.name} {wait.describe()}", "\n".join(lines), wait.stmt)
