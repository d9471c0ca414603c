"""Lets the blocks of a call that works in place still run at the same time.

    y[256 * b + i] <- x[256 * b + i] * 2      →      x[256 * b + i] <- x[256 * b + i] * 2      where y is x

Overlapping arguments give the result of running the blocks one by one. Any order gives that too, if each block has a
part of the shared tensor to itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.analysis.accesses import Span, accesses
from tilewright.analysis.facts import Facts, walk_with_facts
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Var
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
                axes = list(zip(*(access.spans for access in found if access.buffer is tensor), strict=True))
                moving = (var for var in launch.vars if facts.interval(var)[1] > 0)
                if not all(any(_is_own(spans, var, launch) for spans in axes) for var in moving):
                    return None
    return replace(function, body=body)


def _is_own(spans: tuple[Span | None, ...], block: Var, launch: s.Launch) -> bool:
    """Whether blocks that differ in this index touch different parts of an axis."""
    if None in spans:
        return False
    ends = [end for span in spans if span for end in (span.first, span.last)]
    step, offsets = ends[0].step(block), [end - ends[0] for end in ends]
    if not step or any(offset.terms for offset in offsets):
        return False
    is_alone = (ends[0] - Affine.of(block) * step).expr.variables.isdisjoint(launch.vars)
    constants = [offset.constant for offset in offsets]
    return is_alone and max(constants) - min(constants) < abs(step)
