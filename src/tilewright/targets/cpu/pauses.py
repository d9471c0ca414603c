"""Lets a block that waits give its thread to another.

                                iterations <- 0
    while atomic_load(…):       while atomic_load(…):
        …                   →       iterations <- iterations + 1
                                    if iterations % 16 == 0: pause
                                    …

The block is an LLVM coroutine, whose frame holds its variables during a pause. `targets/host/turns.py` resumes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilewright.analysis.roles import has_roles
from tilewright.analysis.waits import waits_between_blocks
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Yield
from tilewright.ir.dtypes import BOOL, INDEX, INT8, INT32, INT64, DType
from tilewright.ir.expressions import Buffer, Expr, Load
from tilewright.ir.traversal import map_blocks
from tilewright.targets.host import abi
from tilewright.targets.host.memory import allocate
from tilewright.targets.host.records import Record
from tilewright.targets.host.turns import Block, State
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val, llvm_only

_SPINS, _PROBES = 16, 256
"""The iterations between pauses, in a loop that only waits and in one that may be searching."""


@dataclass(frozen=True, eq=False)
class Pause(s.Stmt):
    """Other blocks may run here."""

    state: State


def insert_pauses(launch: s.Launch) -> s.Launch:
    if not (waits := waits_between_blocks(launch) if launch.has_waits else {}):
        return launch
    # While one role waits, another may be getting on. That one sets a flag, which the next pause clears.
    flag = (
        s.Region(Buffer("has_moved", (build.ONE,), BOOL, "shared"), (build.ZERO,)) if has_roles(launch.body) else None
    )
    moved = [flag.store((), build.TRUE, None)] if flag else []

    def visit(block: s.Block, only_waits: bool) -> Iterator[s.Stmt]:
        for stmt in block:
            settles = stmt in waits and waits[stmt].settles is not None
            new = map_blocks(stmt, partial(visit, only_waits=only_waits or settles))
            if stmt in waits and isinstance(new, s.For | s.While):
                count = Load(Buffer("iterations", (), INDEX, "var"), ())
                yield from (s.Alloc(count.buffer), s.Store(count.buffer, (), build.ZERO))
                step = s.Store(count.buffer, (), build.add(count, 1))
                new = replace(new, body=s.Block([step, _pausing(stmt, count, settles, flag), *new.body]))
            yield new
            if stmt in waits or (isinstance(stmt, Yield) and not stmt.is_blocked and not only_waits):
                yield from moved

    opening = [s.Alloc(flag.buffer), *moved] if flag else []
    return replace(launch, body=s.Block([*opening, *visit(launch.body, False)]))


def _pausing(loop: s.Stmt, count: Expr, settles: bool, has_moved: s.Region | None) -> s.Stmt:
    def pause(state: State) -> s.Block:
        return s.Block([Pause(state, location=loop.location)])

    if not settles:
        return s.If(build.equal(build.floormod(count, _PROBES), 0), pause(State.SEARCHING))
    again = pause(State.STALLED)
    if has_moved:
        searching = s.Block([has_moved.store((), build.FALSE, None), *pause(State.SEARCHING)])
        again = s.Block([s.If(has_moved.load(), searching, again)])
    either = s.If(build.equal(count, _SPINS), pause(State.ARRIVED), again)
    return s.If(build.equal(build.floormod(count, _SPINS), 0), s.Block([either]))


_TOKEN = llvm_only("token")


class Coroutine(Code):
    """A block's function, whose first parameter is its `turns.Block`. It reports there, and returns nothing."""

    def __init__(self, module: Module, name: str, params: Sequence[DType]) -> None:
        super().__init__(module, name, [POINTER, *params], None)
        self.add_attributes("presplitcoroutine")
        self.record, self._none = Record(Block, self.args[0]), self.literal("none", _TOKEN)
        self._suspended = self.new_label()
        null = self.const(0, POINTER)
        identity = self.intrinsic("coro.id", [self.const(0, INT32), null, null, null], _TOKEN)
        with self.when(self.record["frame"].eq(0)):
            size, alignment = (self.intrinsic(f"coro.{what}.i64", [], INT64) for what in ("size", "align"))
            self.record["frame"] = allocate(self, size, alignment)
            with self.when(self.record["frame"].eq(0)):
                self.record["state"], self.record["status"] = State.ENDED, abi.OUT_OF_MEMORY
                super().ret()
        handle = self.intrinsic("coro.begin", [identity, self.record["frame"]], POINTER)
        self.goto(body := self.new_label())
        self.start(self._suspended)
        self.intrinsic("coro.end", [handle, self.const(False, BOOL), self._none], None)
        self.write("ret void")
        self.start(body)

    def pause(self, state: State, status: Val | int) -> None:
        self.record["state"], self.record["status"] = state, status
        outcome = self.intrinsic("coro.suspend", [self._none, self.const(False, BOOL)], INT8)
        resumed = self.new_label()
        self.switch(outcome, self._suspended).append(resumed)
        self.start(resumed)

    def ret(self, value: Val | float | None = None) -> None:
        """The block is never resumed after this."""
        self.pause(State.ENDED, value if isinstance(value, Val) else int(value or 0))
        self.write("unreachable")
        self.start(self.new_label())
