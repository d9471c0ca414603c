"""Finds the statements of a pipelined loop that can run some iterations early, and says why the others cannot.

A producer fills a shared tile from tensors. It can run early where nothing in between changes what it reads, its
indices and conditions included, and where each iteration can have a tile of its own: no value passes through the tile
from one iteration to the next, or out of the loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir import statements as s
from tilewright.ir.accesses import accesses
from tilewright.ir.dependences import Dependences
from tilewright.ir.effects import buffers_read, buffers_written, jumps, may_exit, regions_touched
from tilewright.ir.expressions import Buffer, Var, static_value
from tilewright.ir.facts import Facts
from tilewright.ir.traversal import allocated, blocks, bound_variables, used_variables, walk
from tilewright.ir.uniformity import Uniformity
from tilewright.passes.liveness import Liveness
from tilewright.passes.report import Report
from tilewright.schedule import MAX_STAGES

Obstacle = tuple[str, str]
"""A reason and its remedy."""

_PLAIN = (s.Copy, s.Fill, s.Parallel, s.For, s.If, s.Let, s.Store, s.Alloc, s.Continue)


@dataclass(frozen=True)
class Step:
    """A statement of a loop's body, and the branches that it is in."""

    stmt: s.Stmt
    branches: tuple[s.If, ...]


def steps(block: s.Block, branches: tuple[s.If, ...] = ()) -> Iterator[Step]:
    for stmt in block:
        if isinstance(stmt, s.If):
            for side in blocks(stmt):
                yield from steps(side, (*branches, stmt))
        else:
            yield Step(stmt, branches)


def excerpt(block: s.Block, kept: set[s.Stmt]) -> s.Block:
    """Some steps of a block, under their conditions and with the bindings that they need."""
    needed: set[Var] = set()

    def pick(block: s.Block) -> s.Block:
        picked: list[s.Stmt] = []
        for stmt in reversed(block):
            if isinstance(stmt, s.If):
                stmt = s.If(stmt.condition, pick(stmt.then), pick(stmt.otherwise), location=stmt.location)
                if not any(blocks(stmt)):
                    continue
            elif stmt not in kept and stmt.binds not in needed:
                continue
            picked.append(stmt)
            needed.update(used_variables([stmt]))
        return s.Block(reversed(picked))

    return pick(block)


def is_pipelined(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.For) and Planner.stages(stmt) > 1


def fetches_ahead(stmt: s.Stmt) -> bool:
    """Whether this is a pipelined loop with some copy from a tensor to look ahead for."""
    return isinstance(stmt, s.For) and is_pipelined(stmt) and any(_fetches(step.stmt) for step in steps(stmt.body))


class Planner:
    """Plans the loops of one launch."""

    def __init__(self, function: s.Function, launch: s.Launch, report: Report) -> None:
        self.report, self.manual_barriers = report, function.manual_barriers
        self.dependences, self.uniformity = Dependences.of(function), Uniformity(launch)
        self.liveness = Liveness(launch.body)
        self.attached = {stmt.buffer for stmt in walk(function.body) if isinstance(stmt, s.Attach)}
        self.per_thread = {name for name in self.uniformity.varying if isinstance(name, Var)}
        self.diverged = set(walk(self.uniformity.divergent))

    @staticmethod
    def stages(loop: s.For) -> int:
        trips = static_value(loop.extent)
        return min(loop.num_stages or 0, MAX_STAGES if trips is None else min(trips, MAX_STAGES))

    def producers(self, loop: s.For, facts: Facts) -> dict[s.Stmt, set[Buffer]]:
        """The statements that can run ahead, with the tiles that each fills. The others get a warning."""
        order = list(steps(loop.body))
        fills = {step.stmt: tiles for step in order if (tiles := _tiles_filled(step.stmt))}
        if not (fetching := list(filter(_fetches, fills))):
            self.report.note(loop, "not pipelined", "it fills no tile from a tensor")
            return {}
        whole = self._loop_obstacle(loop)
        stuck: dict[s.Stmt, Obstacle] = {}
        for position, step in enumerate(order):
            if step.stmt in fills:
                earlier = [other.stmt for other in order[:position]]
                others = excerpt(loop.body, {stmt for stmt in earlier if stmt not in fills or stmt in stuck})
                if obstacle := (
                    whole
                    or self._form_obstacle(step.stmt, needs := excerpt(loop.body, {step.stmt}))
                    or self._tile_obstacle(loop, fills[step.stmt], others)
                    or self._source_obstacle(loop, needs, earlier, facts)
                ):
                    stuck[step.stmt] = obstacle
        for stmt in fetching:
            if stmt in stuck:
                names = ", ".join(sorted(tile.name for tile in fills[stmt]))
                self.report.warn(
                    stmt, "not prefetched", f"{names} is filled in its turn: {stuck[stmt][0]}", stuck[stmt][1]
                )
        fetched = {tile for stmt in fetching if stmt not in stuck for tile in fills[stmt]}
        movable = {stmt: tiles for stmt, tiles in fills.items() if stmt not in stuck}
        while any(tiles & fetched and not tiles <= fetched for tiles in movable.values()):
            fetched.update(*(tiles for tiles in movable.values() if tiles & fetched))
        return {stmt: tiles for stmt, tiles in movable.items() if tiles & fetched}

    def _loop_obstacle(self, loop: s.For) -> Obstacle | None:
        if self.manual_barriers:
            return "the kernel places its own barriers", "Leave TL_DISABLE_THREAD_STORAGE_SYNC off."
        if loop in self.diverged or any(isinstance(stmt, s.Exit) for stmt in walk(loop.body)):
            return "the threads may not run the loop together", "Make its bounds and exits the same for all threads."
        if any(map(fetches_ahead, walk(loop.body))):
            return "a loop inside this one is pipelined", "Make this one T.serial, or move the copy into that one."
        return None

    def _form_obstacle(self, stmt: s.Stmt, needs: s.Block) -> Obstacle | None:
        own = set(allocated([stmt]))
        for buffer in buffers_written([stmt]) - own:
            if buffer.space != "shared":
                return f"{buffer.name} is not shared memory", "Copy into a T.alloc_shared tile first."
            if buffer.is_packed:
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

    def _tile_obstacle(self, loop: s.For, tiles: set[Buffer], earlier: s.Block) -> Obstacle | None:
        touched = {region.buffer.memory for stmt in walk(earlier) for region in regions_touched(stmt)}
        for tile in sorted(tiles, key=lambda tile: tile.name):
            if tile.strides:
                return f"{tile.name} has a view", "Copy into a tile of the shape that is used."
            if tile in self.liveness.exposed(loop):
                problem = f"{tile.name} may keep values from before this iteration"
                return problem, "Fill all of it before each use, or allocate it inside the loop."
            if tile in self.liveness.after[loop]:
                return f"{tile.name} is read after the loop", "Use another tile there."
            if tile in touched:
                return f"{tile.name} is in use earlier in the iteration", "Give each copy a tile of its own."
        return None

    def _source_obstacle(self, loop: s.For, needs: s.Block, earlier: list[s.Stmt], facts: Facts) -> Obstacle | None:
        if buffers_read(needs) & self.attached and may_exit(loop.body):
            return (
                "it would read a raw address that the loop may skip",
                "Bound the loop, or put the copy under an `if`.",
            )
        changing = (buffers_written(loop.body) | set(allocated(loop.body))) - set(allocated(needs))
        for buffer in sorted(buffers_read(needs) & changing, key=lambda buffer: buffer.name):
            if buffer.space != "global" or buffer in allocated(loop.body):
                return f"it depends on {buffer.name}, which the loop sets", "Index by the counter, or from a tensor."
        swept, within = bound_variables(loop.body) | self.per_thread, facts.counting(loop.counters)
        reads = accesses(needs, within, swept)
        before = (found for found in accesses(earlier, within, swept) if found.buffer.space == "global")
        cause = next((found for found in before if self.dependences.between([found], reads, within)), None)
        cause = cause or self.dependences.carried(loop, needs, self.stages(loop) - 1, facts, swept)
        if cause is None:
            return None
        if cause.order != "relaxed":
            return f"it must follow the {cause.order} access to {cause.buffer.name}", "Synchronise before the loop."
        remedy = "Write to a tensor that the loop does not read" + ", and use no T.make_tensor" * bool(self.attached)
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
