"""Finds spin-waits: loops whose end may hang on what another thread or block writes.

A missed wait would hang, and a false one costs only a little time. So a loop that probes a hash table counts too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tilewright.analysis.accesses import accesses
from tilewright.analysis.facts import Facts
from tilewright.analysis.ownership import owns_boxes
from tilewright.ir import statements as s
from tilewright.ir.effects import has_exit, jumps, regions_read
from tilewright.ir.expressions import Buffer, Const
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, bound_variables, expressions, loads, walk

Loop = s.For | s.While
Poll = tuple[s.Stmt, s.Region]


@dataclass(frozen=True)
class SpinWait:
    """`polls` are the reads that decide when the loop ends, of memory that others may change.

    If nobody changes it, then after `settles` iterations each is like the last, and the loop cannot end. That is None
    for a loop that may get on by itself, as a search does.
    """

    polls: tuple[Poll, ...]
    settles: int | None

    @property
    def buffers(self) -> set[Buffer]:
        return {region.buffer.memory for _, region in self.polls}


def spin_wait(loop: Loop, others: Iterable[s.Stmt]) -> SpinWait | None:
    """`others` are the statements, nested ones listed too, that other threads or blocks may run meanwhile."""
    if isinstance(loop, s.For) and s.Break not in map(type, jumps(loop.body)) and not has_exit(loop.body):
        return None
    inputs = _deciding_statements(loop)
    reads = [(stmt, region) for stmt in inputs for region in regions_read(stmt) if not region.buffer.is_private]
    writers = defaultdict(list)
    for stmt in others:
        for region in stmt.writes:
            writers[region.buffer.memory].append(stmt)
    inner = bound_variables([loop])

    def is_poll(stmt: s.Stmt, region: s.Region) -> bool:
        rivals = writers[region.buffer.memory]
        if isinstance(stmt, s.Atomic) and region in stmt.reads:
            # Drawing from a counter that only ever grows, as a work queue's does, needs nobody's help.
            return stmt.var is not None and not all(map(_counts_up, [stmt, *rivals]))
        stays = not any(index.loads or index.variables & inner for index in region.origin)
        return isinstance(loop, s.While) and any(stays or isinstance(rival, s.Atomic) for rival in rivals)

    settles = len(inputs) if isinstance(loop, s.While) and _settles(inputs) else None
    polls = [read for read in reads if is_poll(*read)] or (reads if settles else [])
    return SpinWait(tuple(polls), settles) if polls else None


def waits_between_blocks(launch: s.Launch) -> dict[s.Stmt, SpinWait]:
    """The loops that may wait on a tensor. One that settles also changes nothing that another of them polls."""
    loops = [stmt for stmt in walk(launch.body) if isinstance(stmt, Loop)]
    others = list(walk(launch.body))
    if not (candidates := [loop for loop in loops if spin_wait(loop, others)]):
        return {}
    owned = set(_owned_tensors(launch))
    others = [stmt for stmt in others if any(region.buffer.memory not in owned for region in stmt.writes)]
    waits = {loop: wait for loop in candidates if (wait := spin_wait(loop, others))}
    polls = {loop: tuple(poll for poll in waits[loop].polls if poll[1].buffer.space == "global") for loop in waits}
    polled = {region.buffer.memory for found in polls.values() for _, region in found}

    def signals(loop: Loop) -> bool:
        polling = {stmt for stmt, _ in polls[loop] if isinstance(stmt, s.Atomic)}
        return any(r.buffer.memory in polled for stmt in walk(loop.body) if stmt not in polling for r in stmt.writes)

    return {
        loop: SpinWait(polls[loop], None if signals(loop) else waits[loop].settles) for loop in waits if polls[loop]
    }


def _owned_tensors(launch: s.Launch) -> Iterator[Buffer]:
    """The tensors in which each block has a part to itself."""
    facts = Facts().counting(launch.counters)
    found = defaultdict(list)
    for access in accesses(launch.body, facts, [launch.thread]):
        found[access.buffer.memory].append(access)
    for tensor, boxes in found.items():
        if tensor.space == "global" and all(box.buffer is tensor for box in boxes):
            if owns_boxes(boxes, launch.vars, facts):
                yield tensor


def _counts_up(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Atomic) and stmt.op is Op.ADD and isinstance(stmt.value, Const) and stmt.value.value > 0


def _deciding_statements(loop: Loop) -> dict[s.Stmt, list[s.Stmt]]:
    """The loop's test and jumps, and all in its body that these depend on, each with those that it depends on."""
    feeders: defaultdict[object, list[s.Stmt]] = defaultdict(list)  # Of each variable, buffer and nested statement.
    for stmt in walk(loop.body):
        nested = (inner for block in blocks(stmt) for inner in block)
        counters = (var for var, _ in stmt.counters)
        for fed in (stmt.binds, *counters, *(region.buffer.memory for region in stmt.writes), *nested):
            feeders[fed].append(stmt)
        if isinstance(stmt, Loop | s.Parallel):
            feeders[stmt] += jumps(stmt.body)
    pending: list[s.Stmt] = [loop, *jumps(loop.body), *(stmt for stmt in walk(loop.body) if isinstance(stmt, s.Exit))]
    inputs: dict[s.Stmt, list[s.Stmt]] = {}
    for stmt in pending:
        if stmt not in inputs:
            variables = (var for expr in expressions(stmt) for var in expr.variables)
            used = (stmt, *variables, *(region.buffer.memory for region in regions_read(stmt)))
            inputs[stmt] = [feeder for name in used for feeder in feeders[name]]
            pending += inputs[stmt]
    return inputs


def _settles(inputs: dict[s.Stmt, list[s.Stmt]]) -> bool:
    """Whether nothing is computed from what it was itself in an earlier iteration."""

    def carried(stmt: s.Stmt, feeders: Sequence[s.Stmt]) -> Iterator[s.Stmt]:
        return (feeder for feeder in feeders if feeder is not stmt or not _is_idempotent(stmt))

    try:
        TopologicalSorter({stmt: carried(stmt, feeders) for stmt, feeders in inputs.items()}).prepare()
    except CycleError:
        return False
    return True


def _is_idempotent(stmt: s.Stmt) -> bool:
    """Whether it is an atomic that changes nothing when it is repeated."""
    if not isinstance(stmt, s.Atomic) or any(load.buffer.memory is stmt.buffer.memory for load in loads(stmt)):
        return False
    return stmt.op not in (Op.ADD, Op.XOR) or (isinstance(stmt.value, Const) and stmt.value.value == 0)
