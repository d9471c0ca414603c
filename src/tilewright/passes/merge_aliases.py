"""Lets the blocks of a call that works in place still run at the same time.

    y[256 * b + i] <- x[256 * b + i] * 2      →      x[256 * b + i] <- x[256 * b + i] * 2      where y is x

Overlapping arguments give the result of running the blocks one by one. Any order gives that too, if each block has a
part of the shared tensor to itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.analysis.accesses import accesses
from tilewright.analysis.facts import Facts, walk_with_facts
from tilewright.analysis.ownership import owns_boxes
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import substitute, walk


def merge_aliases(function: s.Function, aliases: Mapping[Buffer, Buffer]) -> s.Function | None:
    """With one name for each pair of arguments that are the same array; None if the blocks would have to take turns."""
    touched = {region.buffer for stmt in walk(function.body) for region in regions_touched(stmt)}
    if any(buffer.base in (*aliases, *aliases.values()) for buffer in touched):
        return None
    if any(old.safe_value is not new.safe_value for old, new in aliases.items()):
        return None
    body = substitute(function.body, {}, aliases)
    for launch, facts in walk_with_facts(body, Facts()):
        if isinstance(launch, s.Launch):
            facts = facts.counting(launch.counters)
            found = accesses(launch.body, facts, [launch.thread])
            for tensor in {access.buffer for access in found if access.writes}.intersection(aliases.values()):
                if not owns_boxes([access for access in found if access.buffer is tensor], launch.vars, facts):
                    return None
    return replace(function, body=body)
