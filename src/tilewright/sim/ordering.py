"""Which memory accesses of a block happen before which: vector clocks.

The simulator runs warps in step, so a missing barrier would rarely change a result. Races are found from the
synchronisation that the program performed, whatever order it ran in. Each access is made by an *agent* at a *time*. An
agent is a thread, or a piece of asynchronous hardware. A thread *sees* the access if a chain of synchronisation leads
from it to the thread.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tilewright.caching import cached_property
from tilewright.sim.lanes import BlockGeometry, Lanes
from tilewright.sim.program import Array
from tilewright.sim.reductions import every

_ASYNC_AGENTS = 96
_SEPARATE_FLAGS = 8


class Ordering:
    def __init__(self, geometry: BlockGeometry) -> None:
        self.geometry = geometry
        self.now = 0
        self.floor = 0  # everyone sees everything up to this time; most kernels need no more than this
        self._warp_floor = np.zeros(geometry.warp_count, np.int32)  # likewise, within each warp
        self._acquired = False  # whether `_seen` has anything above the floor
        self._warp_of_agent = np.concatenate([geometry.warp_of, np.full(_ASYNC_AGENTS, -1)])
        self._async_agents: dict[Hashable, int] = {}
        self._flags: dict[int | None, Array] = {}

    @cached_property
    def _seen(self) -> Array:
        """For each thread, the time up to which it sees each agent."""
        return np.zeros((self.geometry.width, len(self._warp_of_agent)), np.int32)

    def tick(self) -> int:
        self.now += 1
        return self.now

    def async_agent(self, name: Hashable) -> int:
        """The agent that stands for some asynchronous hardware."""
        return self._async_agents.setdefault(name, self.geometry.width + len(self._async_agents) % _ASYNC_AGENTS)

    def sees(self, threads: Array, agents: Any, times: Any) -> Array:
        """The arguments broadcast against each other."""
        seen: Array = (threads == agents) & (times <= self.now) | (times <= self.floor)
        if self._acquired and not every(seen):
            seen = seen | (self._seen[threads, agents] >= times)
        if not every(seen):
            warps = self.geometry.warp_of[threads]
            seen = seen | (warps == self._warp_of_agent[agents]) & (times <= self._warp_floor[warps])
        return seen

    def blank(self) -> Array:
        """A clock that has seen nothing."""
        return np.zeros(len(self._warp_of_agent), np.int32)

    def clocks(self, threads: Array) -> Array:
        """For each of these threads, a clock of all that it has done or seen."""
        warps = self.geometry.warp_of[threads, None]
        clocks: Array = np.maximum(np.where(warps == self._warp_of_agent, self._warp_floor[warps], 0), self.floor)
        if self._acquired:
            np.maximum(clocks, self._seen[threads], out=clocks)
        clocks[np.arange(len(threads)), threads] = self.now
        return clocks

    def release(self, threads: Array) -> Array:
        """A clock of all that these threads have done or seen."""
        clock: Array = self._seen[threads].max(axis=0) if self._acquired else self.blank()
        warp_floor = np.zeros_like(self._warp_floor)
        warps = self.geometry.warp_of[threads]
        warp_floor[warps] = self._warp_floor[warps]
        np.maximum(clock[: self.geometry.width], warp_floor[self.geometry.warp_of], out=clock[: self.geometry.width])
        clock[threads] = self.now
        return np.maximum(clock, self.floor)

    def acquire(self, threads: Array, clock: Array) -> None:
        self._seen[threads] = np.maximum(self._seen[threads], clock)
        self._acquired = True

    def observe(self, threads: Array, async_agent: int) -> None:
        """These threads have waited for all that an asynchronous agent has finished."""
        self._seen[threads, async_agent] = self.now
        self._acquired = True

    def join_block(self) -> None:
        self.floor = self.now
        self._acquired = False

    def join(self, threads: Array) -> None:
        self.acquire(threads, self.release(threads))

    def join_warps(self, lanes: Lanes) -> None:
        """The lanes of each of these warps see all that any of them has done or seen."""
        self.converge(lanes)
        if self._acquired:
            by_warp = self._seen.reshape(self.geometry.warp_count, self.geometry.warp_size, -1)
            by_warp[lanes.warps] = by_warp[lanes.warps].max(axis=1, keepdims=True)

    def converge(self, lanes: Lanes) -> None:
        """These warps execute an instruction as one, so the lanes of each see one another's accesses."""
        self._warp_floor[lanes.warps] = self.now

    def signal(self, threads: Array, addresses: Array, acquires: bool, releases: bool) -> None:
        """Synchronise through flags in memory. The flags of an access with many addresses count as one."""
        distinct = np.unique(addresses)
        groups: list[tuple[int | None, Array]] = [(None, threads)]
        if len(distinct) <= _SEPARATE_FLAGS:
            groups = [(int(address), threads[addresses == address]) for address in distinct]
        for flag, group in groups:
            if acquires:
                for key in {None, *(distinct.tolist() if flag is None else [flag])} & self._flags.keys():
                    self.acquire(group, self._flags[key])
            if releases:
                self._flags[flag] = np.maximum(self.release(group), self._flags.get(flag, 0))
