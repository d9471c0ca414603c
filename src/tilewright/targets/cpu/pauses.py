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
from typing import Any

from llvmlite import ir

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
from tilewright.targets.llvm.builder import Code, add_attribute
from tilewright.targets.llvm.values import POINTER, Literal, Val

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


class _Token(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "token"


class Coroutine(Code):
    """A block's function, whose first parameter is its `turns.Block`. It reports there, and returns nothing."""

    def __init__(self, module: Any, name: str, params: Sequence[DType]) -> None:
        super().__init__(module, name, [POINTER, *params], None)
        add_attribute(self.function, "presplitcoroutine")
        self.block, self._none = Record(Block, self.args[0]), Val(self, Literal(_Token(), "none"), POINTER)
        self._suspended = self.function.append_basic_block()
        null = self.const(0, POINTER)
        identity = self._token("coro.id", [self.const(0, INT32), null, null, null])
        with self.when(self.block["frame"].eq(0)):
            size, alignment = (self.intrinsic(f"coro.{what}.i64", [], INT64) for what in ("size", "align"))
            self.block["frame"] = allocate(self, size, alignment)
            with self.when(self.block["frame"].eq(0)):
                self.block["state"], self.block["status"] = State.ENDED, abi.OUT_OF_MEMORY
                super().ret()
        handle = self.intrinsic("coro.begin", [identity, self.block["frame"]], POINTER)
        with self.builder.goto_block(self._suspended):
            self.intrinsic("coro.end", [handle, self.const(False, BOOL), self._none], None)
            self.builder.ret_void()

    def _token(self, name: str, args: Sequence[Val]) -> Val:
        signature, name = ir.FunctionType(_Token(), [arg.ref.type for arg in args]), f"llvm.{name}"
        callee = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Val(self, self.builder.call(callee, [arg.ref for arg in args]), POINTER)

    def pause(self, state: State, status: Val | int) -> None:
        self.block["state"], self.block["status"] = state, status
        outcome = self.intrinsic("coro.suspend", [self._none, self.const(False, BOOL)], INT8)
        resumed = self.function.append_basic_block()
        self.builder.switch(outcome.ref, self._suspended).add_case(self.const(0, INT8).ref, resumed)
        self.builder.position_at_end(resumed)

    def ret(self, value: Val | float | None = None) -> None:
        """The block is never resumed after this."""
        self.pause(State.ENDED, value if isinstance(value, Val) else int(value or 0))
        self.builder.unreachable()
        self.builder.position_at_end(self.function.append_basic_block())
