"""Lets the blocks of a call that works in place still run at the same time.

    y[256 * b + i] <- x[256 * b + i] * 2      →      x[256 * b + i] <- x[256 * b + i] * 2      where y is x

Overlapping arguments give the result of running the blocks one by one. Any order gives that too, if each block has a
part of the shared array to itself. An argument that is the same array in another shape becomes a view.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilewright.analysis.dependences import may_be_alike
from tilewright.analysis.facts import Facts, launches_with_facts
from tilewright.analysis.partition import blocks_are_apart
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import rewrite_launches, substitute, walk
from tilewright.passes.portable import fast_variant


def specialize(function: s.Function, *, overlapping: bool, aliases: Iterable[tuple[Buffer, Buffer]] = ()) -> s.Function:
    """The program for a call whose arguments overlap in this way. Its blocks run in order unless that cannot matter."""
    if not overlapping:
        return fast_variant(function)
    merged, arrays = _merged(function, dict(aliases))
    if function.independent_blocks:
        return fast_variant(merged) if arrays else function
    launches = zip(*(launches_with_facts(form.body, Facts()) for form in (function, merged)), strict=True)
    unproved = {launch for (launch, _), (new, facts) in launches if not (arrays and _are_apart(new, arrays, facts))}
    if arrays and not unproved:
        return fast_variant(merged)
    return rewrite_launches(function, lambda launch: _serial(launch) if launch in unproved else launch)


def is_serial(body: s.Block) -> bool:
    return any(isinstance(stmt, s.Launch) and stmt.progress == "serial" for stmt in walk(body))


def _serial(launch: s.Launch) -> s.Launch:
    """Blocks that wait for each other set their own order, and could not run one at a time."""
    is_alone = all(extent is build.ONE for extent in launch.extents)
    return launch if launch.has_waits or is_alone else replace(launch, progress="serial")


def _are_apart(launch: s.Launch, arrays: set[Buffer], facts: Facts) -> bool:
    return all(blocks_are_apart(launch, array, facts) for array in arrays & buffers_written([launch]))


def _merged(function: s.Function, aliases: Mapping[Buffer, Buffer]) -> tuple[s.Function, set[Buffer]]:
    """The function with one name for each array, and those names. There are none if safe values prevent it."""
    touched = {region.buffer for stmt in walk(function.body) for region in regions_touched(stmt)}
    read, renamed, arrays = buffers_read(function.body), dict[Buffer, Buffer](), set[Buffer]()
    for written in dict.fromkeys(aliases.values()):
        names = [written, *(name for name, same in aliases.items() if same is written)]
        alike = [name for name in names if may_be_alike(name, written)]
        readers = [name for name in alike if name in read]
        if len(set(map(build.safe_value, readers))) > 1:
            return function, set()
        arrays.add(kept := readers[0] if readers and readers[0].safe_value is not written.safe_value else written)
        renamed |= {view: replace(view, base=kept) for view in touched if view.memory in names}
        renamed |= dict.fromkeys(alike, kept)
    return replace(function, body=substitute(function.body, {}, renamed)), arrays
