"""The blocks that are resident at once in a launch, and whether they all wait."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.analysis.waits import SpinWait
from tilewright.errors import KernelError
from tilewright.interpreter.state import State
from tilewright.ir import statements as s

_FIRST_LIMIT, _MOST_RESIDENT = 8, 4224  # The second is the most that an H100 holds.
_SPINS, _PROBES = 2, 32
"""The iterations in vain after which a block counts as waiting: in a loop that only waits, and in a search."""
_MOST_LISTED = 4

Position = tuple[int, ...]


@dataclass
class Spin:
    """One run of a loop that may wait. It has made `in_vain` iterations within `epoch`."""

    loop: s.Stmt
    wait: SpinWait
    epoch: int = -1
    in_vain: int = 0
    alone: int = 0
    """The latest iterations, in which no other role of its block could run."""
    searched: int = 0
    """The latest iterations, in which no block has done anything but wait or search."""


class Residents:
    """A new epoch starts when a block ends, or is found at a wait after other work. Until then, nothing that a waiting
    block polls has changed. `limit` doubles whenever all wait.
    """

    def __init__(self, blocks: int, waits: Mapping[s.Stmt, SpinWait], *, are_all_resident: bool = False) -> None:
        self.waits, self._unstarted, self._epoch = waits, blocks, 0
        self._most = max(blocks, 1) if are_all_resident else _MOST_RESIDENT
        self._live: list[Position] = []
        self.limit = self._raised(_FIRST_LIMIT) if waits else _FIRST_LIMIT
        self._waiting: set[Position | None] = set()
        self._stuck: dict[Position | None, Spin] = {}

    @contextmanager
    def holding(self, position: Position) -> Iterator[None]:
        self._unstarted -= 1
        self._live.append(position)
        yield
        self._live.remove(position)
        self._start_epoch()

    def repeat(self, spin: Spin, iteration: int, state: State, *, is_alone: bool) -> None:
        """Comes before each iteration but the first."""
        block, settles = state.checker.block, spin.wait.settles
        spin.alone = spin.alone + 1 if is_alone else 0
        if settles in (iteration, spin.alone):
            self._start_epoch()
        spin.in_vain, spin.epoch = spin.in_vain + 1 if spin.epoch == self._epoch else 0, self._epoch
        if spin.in_vain >= (_SPINS if settles else _PROBES):
            self._waiting.add(block)
        spin.searched = spin.searched + 1 if len(self._waiting) == len(self._live) else 0
        if settles and min(spin.alone, spin.in_vain) > settles:
            self._stuck[block] = spin
        if len(self._waiting) == len(self._live) == self.limit:
            self.limit = self._raised(self.limit)
        if len(self._stuck) == len(self._live) and (not self._unstarted or len(self._live) == self._most):
            raise self._deadlock()
        state.pause()

    def _raised(self, more: int) -> int:
        """The last block starts by itself, which shows up a wait that ends one arrival too soon."""
        return min(len(self._live) + max(min(more, self._unstarted - 1), 1), self._most)

    def _start_epoch(self) -> None:
        self._epoch += 1
        self._waiting.clear()
        self._stuck.clear()

    def _deadlock(self) -> KernelError:
        groups: dict[s.Stmt, list[Position | None]] = {}
        for block in self._live:
            groups.setdefault(self._stuck[block].loop, []).append(block)

        def describe(loop: s.Stmt, blocks: list[Position | None]) -> str:
            listed = ", ".join(map(str, blocks[:_MOST_LISTED]))
            more = f" and {len(blocks) - _MOST_LISTED:,} more" if len(blocks) > _MOST_LISTED else ""
            names = " or ".join(sorted(buffer.name for buffer in self.waits[loop].buffers))
            return f"block {listed} waits on {names}" if len(blocks) == 1 else f"blocks {listed}{more} wait on {names}"

        (loop, blocks), *others = groups.items()
        remedy = [f"Meanwhile {describe(*other)} at:\n{other[0].location}" for other in others]
        if self._unstarted:
            remedy.append(
                f"The other {self._unstarted:,} blocks cannot start, as no GPU holds so many. "
                "In a grid this large, a block may wait only for earlier ones."
            )
        else:
            remedy.append("Every other block has ended or is waiting too. Each wait needs a write that ends it.")
        return KernelError(f"deadlock: {describe(loop, blocks)}", "\n".join(remedy), loop.location)
