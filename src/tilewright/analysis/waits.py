"""Finds spin-waits: loops whose end may hang on what another thread or block writes.

A missed wait would hang, and a false one costs only a little time. So a loop that probes a hash table counts too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tilewright.analysis.accesses import accesses
from tilewright.analysis.facts import Facts
from tilewright.analysis.ownership import owns_boxes
from tilewright.analysis.roles import is_concurrent
from tilewright.ir import statements as s
from tilewright.ir.effects import has_exit, jumps, regions_read
from tilewright.ir.expressions import Buffer, Const
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, bound_variables, expressions, loads, walk

Loop = s.For | s.While
Poll = tuple[s.Stmt, s.Region]
Writers = Mapping[Buffer, Sequence[s.Stmt]]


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


def spin_waits(body: s.Block) -> dict[Loop, SpinWait]:
    """The loops of a launch's body that may wait for another thread, of their own block or of another."""
    writers = _by_written_buffer(walk(body))
    return {stmt: wait for stmt in walk(body) if isinstance(stmt, Loop) and (wait := _spin_wait(stmt, writers))}


def _by_written_buffer(statements: Iterable[s.Stmt]) -> Writers:
    writers = defaultdict(list)
    for stmt in statements:
        for region in stmt.writes:
            writers[region.buffer.memory].append(stmt)
    return writers


def _spin_wait(loop: Loop, writers: Writers) -> SpinWait | None:
    if isinstance(loop, s.For) and s.Break not in map(type, jumps(loop.body)) and not has_exit(loop.body):
        return None
    graph, inner = _dependences(loop), bound_variables([loop])
    deciders = [node for node in graph if isinstance(node, s.Stmt)]
    reads = [(stmt, region) for stmt in deciders for region in regions_read(stmt) if not region.buffer.is_private]

    def is_poll(stmt: s.Stmt, region: s.Region) -> bool:
        rivals = writers.get(region.buffer.memory, ())
        if isinstance(stmt, s.Atomic) and region in stmt.reads:
            # Drawing from a counter that only ever grows, as a work queue's does, needs nobody's help.
            return stmt.var is not None and not (_counts_up(stmt) and all(map(_counts_up, rivals)))
        stays = not any(index.loads or index.variables & inner for index in region.origin)
        return isinstance(loop, s.While) and any(stays or isinstance(rival, s.Atomic) for rival in rivals)

    settles = len(deciders) if isinstance(loop, s.While) and not _has_cycle(graph) else None
    polls = [read for read in reads if is_poll(*read)] or (reads if settles else [])
    return SpinWait(tuple(polls), settles) if polls else None


def waits_between_blocks(launch: s.Launch) -> dict[s.Stmt, SpinWait]:
    """The loops that may wait on a tensor. One that settles also changes nothing that others may be waiting for."""
    if not (candidates := spin_waits(launch.body)):
        return {}
    owned, writers = set(_owned_tensors(launch)), _by_written_buffer(walk(launch.body))
    writers = {buffer: statements for buffer, statements in writers.items() if buffer not in owned}
    waits = {loop: wait for loop in candidates if (wait := _spin_wait(loop, writers))}
    polls = {loop: tuple(poll for poll in waits[loop].polls if poll[1].buffer.space == "global") for loop in waits}
    polled = {region.buffer.memory for found in polls.values() for _, region in found}

    def signals(loop: Loop) -> bool:
        polling = {stmt for stmt, _ in polls[loop] if isinstance(stmt, s.Atomic)}
        writes = (region for stmt in walk(loop.body) if stmt not in polling for region in stmt.writes)
        return is_concurrent(loop.body) or any(region.buffer.memory in polled for region in writes)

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


@dataclass(frozen=True)
class _Changes:
    """A buffer as an idempotent update sees it: its own writes make no difference."""

    buffer: Buffer


def _dependences(loop: Loop) -> dict[object, list[object]]:
    """The loop's test and jumps, and the statements, variables and buffers in it that these depend on, with theirs."""
    sources: defaultdict[object, list[object]] = defaultdict(list)
    for stmt in walk(loop.body):
        nested = (each for block in blocks(stmt) for each in block)
        written = [region.buffer.memory for region in stmt.writes]
        changed = () if _is_idempotent(stmt) else map(_Changes, written)
        for fed in (stmt.binds, *(var for var, _ in stmt.counters), *written, *changed, *nested):
            sources[fed].append(stmt)
        if isinstance(stmt, Loop | s.Parallel):
            sources[stmt] += jumps(stmt.body)
    pending: list[object] = [loop, *jumps(loop.body), *(stmt for stmt in walk(loop.body) if isinstance(stmt, s.Exit))]
    graph: dict[object, list[object]] = {}
    for node in pending:
        if node not in graph:
            graph[node] = sources[node]
            if isinstance(node, s.Stmt):
                graph[node] += (var for expr in expressions(node) for var in expr.variables)
                graph[node] += (load.buffer.memory for load in loads(node))
                read = [region.buffer.memory for region in node.reads]
                graph[node] += map(_Changes, read) if _is_idempotent(node) else read
            pending += graph[node]
    return graph


def _has_cycle(graph: dict[object, list[object]]) -> bool:
    """Whether anything is computed from what it was itself in an earlier iteration."""
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _is_idempotent(stmt: s.Stmt) -> bool:
    """Whether it is an atomic update that changes nothing when it is repeated."""
    if not isinstance(stmt, s.Atomic) or not stmt.writes:
        return False
    return stmt.op not in (Op.ADD, Op.XOR) or (isinstance(stmt.value, Const) and stmt.value.value == 0)
