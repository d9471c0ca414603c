"""What statements read and write, and how control leaves them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tilewright.caching import kept_on_argument
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Assert, Break, Continue, Exit, For, Launch, Parallel, Print, Region, Stmt, While
from tilewright.ir.traversal import blocks, gathering, loads, walk


@kept_on_argument
def regions_read(stmt: Stmt) -> Sequence[Region]:
    """What a statement itself reads, loads included and nested blocks not."""
    return (*stmt.reads, *map(Region.of, loads(stmt)))


@kept_on_argument
def regions_touched(stmt: Stmt) -> Sequence[Region]:
    return (*regions_read(stmt), *stmt.writes)


@gathering
def buffers_read(stmt: Stmt) -> list[Buffer]:
    """The owners of the memory that is read: a view counts as its base."""
    return [region.buffer.memory for region in regions_read(stmt)]


@gathering
def buffers_written(stmt: Stmt) -> list[Buffer]:
    return [region.buffer.memory for region in stmt.writes]


@gathering
def buffers_touched(stmt: Stmt) -> list[Buffer]:
    return [region.buffer.memory for region in regions_touched(stmt)]


def jumps(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """The `Break` and `Continue` statements that leave this block."""
    for stmt in block:
        if isinstance(stmt, Break | Continue):
            yield stmt
        elif not isinstance(stmt, For | While | Parallel | Launch):
            for inner in blocks(stmt):
                yield from jumps(inner)


def jump_kinds(loop: For | While) -> set[type]:
    """Which of `Break` and `Continue` a loop has."""
    return {type(jump) for jump in jumps(loop.body)}


def may_leave(block: Iterable[Stmt]) -> bool:
    """Whether control can leave a block before its end, or its progress be seen from outside."""
    statements = list(block)
    return any(jumps(statements)) or any(isinstance(stmt, Assert | Exit | Print) for stmt in walk(statements))


def has_exit(block: Iterable[Stmt]) -> bool:
    """Whether a thread may end in a block, as by `T.thread_return`."""
    return any(isinstance(stmt, Exit) for stmt in walk(block))
