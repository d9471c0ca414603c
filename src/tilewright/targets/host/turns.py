"""The native code that runs a launch whose blocks wait for each other, on however few threads.

Each block is a coroutine with tiles of its own. Those that have paused are in one queue, and any worker may resume one.
Blocks start in order: when no other is paused, or a turn was in vain. So few are live in a look-back scan, and all
at a barrier. Their limit doubles whenever all of them wait, and if they still do when none can start, it is a deadlock.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from tilewright.ir.dtypes import BOOL, FLOAT64, INT32, INT64
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ADDRESS, WORD, structure
from tilewright.targets.host.memory import allocate
from tilewright.targets.host.records import Record
from tilewright.targets.host.scheduler import microseconds
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val


class State(IntEnum):
    """How a block's turn ended."""

    ENDED = 0
    ARRIVED = 1
    """At a wait, after some work."""
    SEARCHING = 2
    """In a loop that may be a wait, or may end by itself."""
    STALLED = 3
    """At the same wait as before, which only another can end."""


Block = structure(
    "Block", state=WORD, status=WORD, frame=ADDRESS, next=ADDRESS, older=ADDRESS, stuck_in=WORD,
    padding=ctypes.c_char * 80, tiles=WORD,
)  # fmt: skip
"""A live block, or the memory that one has left for the next. While it is paused, `status` is that of a deadlock."""

_Turns = structure(
    "Turns", start=ADDRESS, frame=ADDRESS, block_bytes=WORD, blocks=WORD, most=WORD, lock=WORD, started=WORD, live=WORD,
    running=WORD, limit=WORD, first=ADDRESS, last=ADDRESS, spare=ADDRESS, newest=ADDRESS, epoch=WORD, stuck=WORD,
    stalled_since=WORD,
)  # fmt: skip
"""Any sure progress starts a new `epoch`. `stuck` counts the blocks that have had a whole turn in vain within it."""

_WORKER = "take_turns"
_FIRST_LIMIT = 512  # More than any GPU has multiprocessors.
_MOST_LIVE, _MOST_BYTES = 1 << 14, 1 << 31  # More than any GPU holds.
_SEARCHES_BEFORE_YIELD = 256
_US_BEFORE_SLEEP, _US_OF_SLEEP = 2_000, 100
_NS_THAT_RELEASE_THE_GIL = 1e6


def run_in_turns(start: Val, frame: Val, blocks: Val, workers: Val, tile_bytes: Val, *, are_resident: bool) -> Val:
    """Gives the launch's status. `start(block, frame, scratch, number)` is a coroutine's first turn."""
    code = start.code
    if _WORKER not in code.module.globals:
        _define_worker(code.module)
    turns = Record(_Turns, code.stack(ctypes.sizeof(_Turns)))
    for field, *_ in _Turns._fields_:
        turns[field] = 0
    turns["start"], turns["frame"], turns["blocks"] = start, frame, blocks
    turns["block_bytes"] = tile_bytes + Block.tiles.offset
    affordable = (code.const(_MOST_BYTES, INT64) // turns["block_bytes"]).min(_MOST_LIVE)
    turns["limit"] = blocks if are_resident else (2 * workers).max(_FIRST_LIMIT)
    turns["most"] = turns["limit"].max(affordable)
    job = [code.address_of(_WORKER), turns.address, workers.min(blocks), code.const(_NS_THAT_RELEASE_THE_GIL, FLOAT64)]
    status = code.call(abi.RUN, [*job, workers, code.const(0, INT64)], INT64)
    with code.forever() as freeing:
        block = Record(Block, turns["newest"])
        code.exit_when(block.address.eq(0), freeing.exit)
        turns["newest"] = block["older"]
        code.call("free", [block["frame"]])
        code.call("free", [block.address])
    return status


def _define_worker(module: Module) -> None:
    """A task of the usual scheduler's, which returns when the other workers have all the blocks that are left."""
    code = Code(module, _WORKER, [POINTER, POINTER, INT64, INT64, INT64], INT64)
    turns, scratch = Record(_Turns, code.args[0]), code.args[1]
    misses, was_in_vain = code.variable(code.const(0, INT64)), code.variable(code.const(False, BOOL))
    with code.forever() as life:
        with _locked(turns):
            number, epoch = turns["started"], turns["epoch"]
            starts = _may_start(turns) & (turns["first"].eq(0) | was_in_vain.get())
            block = Record(Block, _take_block(turns, starts))
        with code.when(block.address.eq(0)):
            code.ret(code.select(starts, code.const(abi.OUT_OF_MEMORY, INT64), 0))
        with code.either(starts) as (new, old):
            with new:
                code.call(turns["start"], [block.address, turns["frame"], scratch, number])
            with old:
                code.intrinsic("coro.resume", [block["frame"]], None)
        state, status = block["state"], block["status"]
        with code.when(state.eq(State.ENDED) & status.ne(0)):
            code.ret(status)
        was_in_vain.set(state >= State.SEARCHING)
        with _locked(turns):
            _put_block(turns, block, epoch)
            stalled_us, live, is_quiet = _review(turns), turns["live"], turns["running"].eq(0)
        with code.when(is_quiet & (stalled_us > code.load(code.address_of(abi.PATIENCE), INT64))):
            code.ret(status)
        misses.set(code.select(was_in_vain.get(), misses.get() + 1, 0))
        rounds = code.select(state.eq(State.STALLED), code.const(1, INT64), _SEARCHES_BEFORE_YIELD)
        with code.when(misses.get() > rounds * live):
            misses.set(0)
            _rest(code, stalled_us)
        stop = code.call(abi.POLL, [scratch], INT64)
        code.exit_when(stop.ne(0), life.exit)
    code.finish(stop)


@contextmanager
def _locked(turns: Record) -> Iterator[None]:
    code = turns.address.code
    with code.forever() as attempts:
        with code.when(turns.acquire("lock").eq(0)):
            code.exit_when(turns.exchange("lock", 1).eq(0), attempts.exit)
        code.call("sched_yield", [], INT32)
    yield
    code.store(code.const(0, INT64), turns.at("lock"), order="release")


def _may_start(turns: Record) -> Val:
    return (turns["started"] < turns["blocks"]) & (turns["live"] < turns["limit"])


def _take_block(turns: Record, is_new: Val) -> Val:
    """Memory for a new block, or the one that has been paused longest. Null if there is none."""
    code = is_new.code
    with code.when(is_new), code.when(turns["spare"].eq(0)):
        fresh = Record(Block, allocate(code, turns["block_bytes"], code.const(Block.tiles.offset, INT64)))
        with code.when(fresh.address.ne(0)):
            fresh["frame"], fresh["next"], fresh["stuck_in"], fresh["older"] = 0, 0, -1, turns["newest"]
            turns["newest"] = turns["spare"] = fresh.address
    head = code.select(is_new, turns.at("spare"), turns.at("first"))
    block = Record(Block, code.load(head, POINTER))
    with code.when(block.address.ne(0)):
        code.store(block["next"], head)
        turns["running"] += 1
        turns["started"] += is_new.to(INT64)
        turns["live"] += is_new.to(INT64)
    return block.address


def _put_block(turns: Record, block: Record, epoch: Val) -> None:
    """After a turn that began in `epoch`."""
    code, state = epoch.code, block["state"]
    turns["running"] -= 1
    with code.either(state.eq(State.ENDED)) as (ended, paused):
        with ended:
            block["next"], turns["spare"] = turns["spare"], block.address
            turns["live"] -= 1
        with paused:
            tail = code.select(turns["first"].eq(0), turns.at("first"), Record(Block, turns["last"]).at("next"))
            code.store(block.address, tail)
            block["next"], turns["last"] = 0, block.address
    with code.when(state.ne(State.STALLED)):
        turns["stalled_since"] = 0
    with code.when(state < State.SEARCHING):
        turns["epoch"], turns["stuck"] = turns["epoch"] + 1, 0
    with code.when(turns["epoch"].eq(epoch) & block["stuck_in"].ne(epoch)):
        block["stuck_in"], turns["stuck"] = epoch, turns["stuck"] + 1


def _review(turns: Record) -> Val:
    """If all live blocks wait, make room for more. Gives for how long they all have, with no more to come."""
    code = turns.address.code
    stalled_us = code.variable(code.const(0, INT64))
    with code.when(turns["stuck"].eq(turns["live"]) & turns["live"].ne(0) & ~_may_start(turns)):
        turns["limit"] = (2 * turns["live"]).min(turns["most"]).max(turns["limit"])
        with code.when(~_may_start(turns)):
            now = microseconds(code)
            turns["stalled_since"] = code.select(turns["stalled_since"].eq(0), now, turns["stalled_since"])
            stalled_us.set(now - turns["stalled_since"])
    return stalled_us.get()


def _rest(code: Code, stalled_us: Val) -> None:
    """Whoever is waited for may need this CPU."""
    with code.either(stalled_us > _US_BEFORE_SLEEP) as (long, brief):
        with long:
            code.call("usleep", [code.const(_US_OF_SLEEP, INT32)], INT32)
        with brief:
            code.call("sched_yield", [], INT32)
