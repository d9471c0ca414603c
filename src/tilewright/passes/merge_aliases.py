"""Lets the blocks of a call that works in place still run at the same time.

    y[256 * b + i] <- x[256 * b + i] * 2      →      x[256 * b + i] <- x[256 * b + i] * 2      where y is x

Overlapping arguments give the result of running the blocks one by one. Any order gives that too, if each block has a
part of the shared tensor to itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilewright.analysis.accesses import accesses
from tilewright.analysis.facts import Facts, launches_with_facts
from tilewright.analysis.ownership import owns_boxes
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import rewrite_launches, substitute, walk
from tilewright.passes.portable import fast_variant


def specialize(function: s.Function, *, overlapping: bool, aliases: Iterable[tuple[Buffer, Buffer]] = ()) -> s.Function:
    """The program for a call whose arguments overlap in this way. Its blocks run in order unless that cannot matter."""
    merged = merge_aliases(function, dict(aliases)) if aliases else None
    if overlapping and not merged:
        return rewrite_launches(function, _serial)
    return fast_variant(merged or function)


def _serial(launch: s.Launch) -> s.Launch:
    """Blocks that wait for each other set their own order, and could not run one at a time."""
    return launch if launch.has_waits else replace(launch, progress="serial")


def merge_aliases(function: s.Function, aliases: Mapping[Buffer, Buffer]) -> s.Function | None:
    """With one name for each pair of arguments that are the same array; None if the order of blocks would matter."""
    touched = {region.buffer for stmt in walk(function.body) for region in regions_touched(stmt)}
    if any(buffer.base in (*aliases, *aliases.values()) for buffer in touched):
        return None
    read, renamed = buffers_read(function.body), dict[Buffer, Buffer]()
    for written in dict.fromkeys(aliases.values()):
        names = [written, *(name for name, same in aliases.items() if same is written)]
        readers = [name for name in names if name in read]
        if len(set(map(build.safe_value, readers))) > 1:
            return None
        kept = readers[0] if readers and readers[0].safe_value is not written.safe_value else written
        renamed |= dict.fromkeys(names, kept)
    body = substitute(function.body, {}, renamed)
    for launch, facts in launches_with_facts(body, Facts()):
        facts = facts.counting(launch.counters)
        found = accesses(launch.body, facts, [launch.thread])
        for tensor in {access.buffer for access in found if access.writes}.intersection(renamed):
            if not owns_boxes([access for access in found if access.buffer is tensor], launch.vars, facts):
                return None
    return replace(function, body=body)
