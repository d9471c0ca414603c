"""The statements through which lanes affect each other: atomics, shuffles and reductions over threads."""

from __future__ import annotations

import numpy as np

from tilewright.interpreter.checker import merged
from tilewright.interpreter.state import State, Tracked
from tilewright.interpreter.tiles import COMBINERS
from tilewright.ir import build
from tilewright.ir.operators import Array, Op, convert, evaluate
from tilewright.ir.statements import Atomic, Shuffle, ThreadReduce


def run_atomic(stmt: Atomic, state: State) -> None:
    """The lanes take their turns in order."""
    buffer, dtype, checker = stmt.buffer, stmt.buffer.dtype, state.checker
    if buffer.memory in checker.signals:
        state.pause()
    values, taint = state.evaluate(stmt.value)
    place = state.written_elements(buffer, [state.evaluate(index) for index in stmt.indices], each_lane=True)
    array, memory, values = state.array(buffer), state.memories[buffer.memory], place.pick(values)
    expected = None if stmt.expected is None else place.pick(state.value(stmt.expected, "is compared"))
    old_taint = None if stmt.only_stores or buffer.is_packed else checker.taint_of(buffer, memory, array, place)
    if stmt.writes:
        checker.stored(buffer, memory, array, place, merged(taint, old_taint))
    checker.atomic(stmt, memory, array, place)

    array, key = (array, place.key) if place.key else (array[None], (np.zeros(len(values), int),))
    olds = array[key].astype(values.dtype)
    if isinstance(stmt.op, Op) and stmt.var is None and dtype.working is dtype:
        COMBINERS[stmt.op].at(array, key, values)
    elif stmt.writes:
        pending, flat = np.arange(len(values)), np.asarray(np.ravel_multi_index(key, array.shape))
        while len(pending):  # Each round takes the first remaining lane of every element.
            firsts = np.unique(flat[pending], return_index=True)[1]
            now, pending = pending[firsts], np.delete(pending, firsts)
            elements = tuple(index[now] for index in key)
            olds[now] = array[elements].astype(values.dtype)
            new = evaluate(stmt.op, dtype, olds[now], values[now]) if isinstance(stmt.op, Op) else values[now]
            array[elements] = new if expected is None else np.where(olds[now] == expected[now], new, olds[now])
    if stmt.var:
        state.scalars[stmt.var] = place.spread(olds, state.value(build.safe_value(buffer))), old_taint


def shuffled(stmt: Shuffle, state: State) -> Tracked:
    """A lane that is not taking part offers zero."""
    values, taint = state.evaluate(stmt.value)
    source = np.clip(state.value(stmt.source, "chooses a lane"), 0, state.thread.size - 1)

    def moved(offered: Array) -> Array:
        return np.broadcast_to(np.where(state.active, offered, np.zeros_like(offered)), state.thread.shape)[source]

    return moved(values), None if taint is None else moved(taint)


def reduced(stmt: ThreadReduce, groups: Array, state: State) -> Tracked:
    values, taint = state.evaluate(stmt.value)
    dtype, groups = stmt.var.dtype, np.broadcast_to(groups, state.thread.shape)
    present = np.broadcast_to(state.active, groups.shape)

    def combined(op: Op, offered: Array, start: Array) -> Array:
        totals = np.full(groups.shape, start)
        COMBINERS[op].at(totals, groups[present], np.broadcast_to(offered, groups.shape)[present])
        return totals[groups]

    totals = combined(stmt.op, values, state.value(build.reduction_identity(stmt.op, dtype.working)))
    return convert(totals, dtype.working, dtype), None if taint is None else combined(Op.MAX, taint, np.int64(0))
