"""Finds the statements of a pipelined loop that can run some iterations early, and says why the others cannot.

A producer fills a shared tile from tensors. It can run early where nothing in between changes what it reads, its
indices and conditions included, and where each iteration can have a tile of its own: no value passes through the tile
from one iteration to the next, or out of the loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from tilewright.analysis.accesses import accesses
from tilewright.analysis.dependences import Dependences, synchronizes
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.liveness import Liveness
from tilewright.analysis.outline import Outline, steps
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written, has_exit, jumps, may_leave, regions_touched
from tilewright.ir.expressions import Buffer, Var, static_value
from tilewright.ir.report import Report
from tilewright.ir.schedule import MAX_STAGES
from tilewright.ir.traversal import allocated, bound_variables, rewrite_launches, used_variables, walk

Obstacle = tuple[str, str]
"""A reason and its remedy."""

_PLAIN = (s.Copy, s.Fill, s.Parallel, s.For, s.If, s.Let, s.Store, s.Declaration, s.Continue)
_MAX_HAZARDS = 24  # A copy is not compared with more statements, so that a long loop takes linear time.


def stage_count(loop: s.For) -> int:
    trips = static_value(loop.extent)
    return min(loop.num_stages or 0, MAX_STAGES if trips is None else min(trips, MAX_STAGES))


def is_pipelined(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.For) and stage_count(stmt) > 1


def fetches_ahead(stmt: s.Stmt) -> bool:
    """Whether this is a pipelined loop with some copy from a tensor to look ahead for."""
    return isinstance(stmt, s.For) and is_pipelined(stmt) and any(_fetches(step.stmt) for step in steps(stmt.body))


Producers = dict[s.Stmt, set[Buffer]]
"""The statements of a loop that can run ahead, with the tiles that each fills."""


def rewrite_pipelines(
    function: s.Function, report: Report, pipelined: Callable[[s.For, Producers], s.Stmt]
) -> s.Function:
    """Replace each loop that has producers by what `pipelined` gives for it."""
    dependences = Dependences.of(function)
    attached = {stmt.buffer for stmt in walk(function.body) if isinstance(stmt, s.Attach)}

    def rewrite(launch: s.Launch) -> s.Launch:
        planner = cache(lambda: Planner(launch, report, dependences, attached, function.manual_barriers))

        def visit(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
            for stmt in block:
                if isinstance(stmt, s.For) and is_pipelined(stmt) and (producers := planner().producers(stmt, facts)):
                    yield pipelined(stmt, producers)
                else:
                    yield map_blocks_with_facts(stmt, facts, visit)

        return replace(launch, body=s.Block(visit(launch.body, Facts().counting(launch.counters))))

    return rewrite_launches(function, rewrite)


class _Effects:
    """What a loop's body does, worked out once for all of its producers."""

    def __init__(self, loop: s.For, per_thread: set[Var], dependences: Dependences) -> None:
        self.allocated = set(allocated(loop.body))
        self.changing = buffers_written(loop.body) | self.allocated
        self.swept = frozenset(bound_variables(loop.body) | per_thread)
        self.may_leave = may_leave(loop.body)
        self._dependences, self._order = dependences, [step.stmt for step in steps(loop.body)]
        self._fences = [position for position, stmt in enumerate(self._order) if synchronizes([stmt])]
        self._writers: defaultdict[Buffer | None, list[int]] = defaultdict(list)
        for position, stmt in enumerate(self._order):
            for buffer in buffers_written([stmt]):
                self._writers[dependences.alias_class(buffer)].append(position)

    def hazards(self, read: set[Buffer]) -> dict[int, s.Stmt]:
        """By position, the steps that may write some tensors, or let another block's writes to them be seen."""
        classes = {self._dependences.alias_class(buffer) for buffer in read if buffer.space == "global"}
        positions = {*self._fences, *(position for key in classes for position in self._writers[key])}
        return {position: self._order[position] for position in sorted(positions)}


class Planner:
    """Plans the loops of one launch. `attached` are the tensors at raw addresses."""

    def __init__(
        self, launch: s.Launch, report: Report, dependences: Dependences, attached: set[Buffer], manual_barriers: bool
    ) -> None:
        self.report, self.dependences = report, dependences
        self.attached, self.manual_barriers = attached, manual_barriers
        shared = {tile for tile in allocated(launch.body) if tile.space == "shared"}
        self.uniformity, self.liveness = Uniformity.of(launch), Liveness(launch.body, shared)
        self.per_thread = {name for name in self.uniformity.varying if isinstance(name, Var)}
        self.diverged = set(walk(self.uniformity.divergent))

    def producers(self, loop: s.For, facts: Facts) -> Producers:
        """The copies that cannot run ahead get a warning."""
        outline = Outline(loop.body)
        fills = {step.stmt: tiles for step in outline.steps if (tiles := _tiles_filled(step.stmt))}
        fetching = list(filter(_fetches, fills))
        if not any(tile.space == "shared" for stmt in fetching for tile in fills[stmt]):
            self.report.note(loop, "not pipelined", "it fills no shared tile from a tensor")
            return {}
        whole, effects = self._loop_obstacle(loop), _Effects(loop, self.per_thread, self.dependences)
        stuck: dict[s.Stmt, Obstacle] = {}
        in_use: set[Buffer] = set()
        for position, step in enumerate(outline.steps):
            if step.stmt in fills and (
                obstacle := whole
                or self._form_obstacle(step.stmt, needs := outline.excerpt([step.stmt]))
                or self._tile_obstacle(loop, fills[step.stmt], in_use)
                or self._source_obstacle(loop, effects, needs, position, facts)
            ):
                stuck[step.stmt] = obstacle
            if step.stmt not in fills or step.stmt in stuck:
                staying = (*(branch for branch, _ in step.branches), *walk([step.stmt]))
                in_use.update(region.buffer.memory for stmt in staying for region in regions_touched(stmt))
        for stmt in fetching:
            if stmt in stuck:
                names = ", ".join(sorted(tile.name for tile in fills[stmt]))
                self.report.warn(
                    stmt, "not prefetched", f"{names} is filled in its own iteration: {stuck[stmt][0]}", stuck[stmt][1]
                )
        fetched = {tile for stmt in fetching if stmt not in stuck for tile in fills[stmt]}
        movable = {stmt: tiles for stmt, tiles in fills.items() if stmt not in stuck}
        while any(tiles & fetched and not tiles <= fetched for tiles in movable.values()):
            fetched.update(*(tiles for tiles in movable.values() if tiles & fetched))
        return {stmt: tiles for stmt, tiles in movable.items() if tiles & fetched}

    def _loop_obstacle(self, loop: s.For) -> Obstacle | None:
        if self.manual_barriers:
            return "the kernel places its own barriers", "Leave TL_DISABLE_THREAD_STORAGE_SYNC off."
        if loop in self.diverged or has_exit(loop.body):
            return "the threads may not run the loop together", "Make its bounds and exits the same for all threads."
        if any(map(fetches_ahead, walk(loop.body))):
            return "a loop inside this one is pipelined", "Make this one T.serial, or move the copy into that one."
        return None

    def _form_obstacle(self, stmt: s.Stmt, needs: s.Block) -> Obstacle | None:
        own = set(allocated([stmt]))
        for buffer in buffers_written([stmt]) - own:
            if buffer.space != "shared":
                return f"{buffer.name} is not shared memory", "Copy into a T.alloc_shared tile first."
            if buffer.is_packed and not isinstance(stmt, s.Copy):
                return f"{buffer.name} is written half a byte at a time", "Copy into a tile of 8 bits or more."
        if not all(isinstance(inner, _PLAIN) for inner in walk([stmt])) or any(jumps([stmt])):
            return "it does more than move data", "Do the rest in a statement of its own."
        if not all(isinstance(inner, _PLAIN) for inner in walk(needs)):
            return "its place comes from an atomic or an exchange", "Work the place out before the loop."
        if used_variables(needs) & self.per_thread or buffers_read(needs) & self.uniformity.varying:
            return "it differs from thread to thread", "Write it with T.copy or T.Parallel."
        if isinstance(stmt, s.Store):
            return "it moves a single element", "Write it with T.copy or T.Parallel."
        return None

    def _tile_obstacle(self, loop: s.For, tiles: set[Buffer], in_use: set[Buffer]) -> Obstacle | None:
        for tile in sorted(tiles, key=lambda tile: tile.name):
            if tile.strides:
                return f"{tile.name} has a view", "Copy into a tile of the shape that is used."
            if tile in self.liveness.exposed(loop):
                problem = f"{tile.name} may keep values from before this iteration"
                return problem, "Fill all of it before each use, or allocate it inside the loop."
            if tile in self.liveness.after[loop]:
                return f"{tile.name} is read after the loop", "Use another tile there."
            if tile in in_use:
                return f"{tile.name} is in use earlier in the iteration", "Give each copy a tile of its own."
        return None

    def _source_obstacle(
        self, loop: s.For, effects: _Effects, needs: s.Block, position: int, facts: Facts
    ) -> Obstacle | None:
        read = buffers_read(needs)
        if read & self.attached and effects.may_leave:
            return (
                "it would read a raw address that the loop may skip",
                "Bound the loop, or put the copy under an `if`.",
            )
        for buffer in sorted((read & effects.changing).difference(allocated(needs)), key=lambda buffer: buffer.name):
            if buffer.space != "global" or buffer in effects.allocated:
                return f"it depends on {buffer.name}, which the loop sets", "Index by the counter, or from a tensor."
        if not (hazards := effects.hazards(read)):
            return None
        if len(hazards) > _MAX_HAZARDS:
            return f"over {_MAX_HAZARDS} statements of the loop may change what it reads", "Write to another tensor."
        swept, within = effects.swept, facts.counting(loop.counters)
        reads, earlier = accesses(needs, within, swept), [stmt for at, stmt in hazards.items() if at < position]
        before = (found for found in accesses(earlier, within, swept) if found.buffer.space == "global")
        cause = next((found for found in before if self.dependences.between([found], reads, within)), None)
        hazardous = replace(loop, body=s.Block(hazards.values()))
        cause = cause or self.dependences.carried(hazardous, needs, stage_count(loop) - 1, facts, swept)
        if cause is None:
            return None
        if cause.order != "relaxed":
            return f"it must follow the {cause.order} access to {cause.buffer.name}", "Synchronise before the loop."
        remedy = "Write to a tensor that the loop does not read" + (
            ", and use no T.make_tensor" if self.attached else ""
        )
        return f"the loop may write, in {cause.buffer.name}, what it reads", f"{remedy}."


def _fetches(stmt: s.Stmt) -> bool:
    return bool(_tiles_filled(stmt)) and any(buffer.space == "global" for buffer in buffers_read([stmt]))


def _tiles_filled(stmt: s.Stmt) -> set[Buffer]:
    """What a copy, a fill or a gathering loop writes, if that is only tiles and it computes on no other."""
    if not isinstance(stmt, s.Copy | s.Fill | s.Parallel | s.For | s.Store):
        return set()
    written = buffers_written([stmt]) - set(allocated([stmt]))
    if isinstance(stmt, s.Copy):
        return written if stmt.source.buffer.space == "global" and stmt.target.buffer.is_tile else set()
    is_update = any(not tile.is_packed for tile in written & buffers_read([stmt]))
    is_gather = all(tile.space == "shared" for tile in written) and not is_update
    return written if is_gather else set()
