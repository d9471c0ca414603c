"""Warp specialisation: a warpgroup is added to run the pipelines' producers, and the block's own threads consume.

                                        roles:
    for k in pipeline(n):                   producer:   for k in range(n): wait(empty); tma_copy(x[k], a, full)
        producer: copy(x[k], a)     →       consumers:  for k in range(n): wait(full); gemm(a, b, acc); arrive(empty)
        gemm(a, b, acc)                                 copy(acc, y)
    copy(acc, y)

The producer runs the program's slice for its copies. That is legal where the slice needs nothing but scalars and
tensors that no one writes. In a persistent block it goes on to the next block's loads while the consumers store.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.outline import steps, without
from tilewright.analysis.roles import Warps, is_explicit
from tilewright.analysis.slices import backward_slice
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Roles, SetMaxRegisters
from tilewright.ir.effects import buffers_read, buffers_touched, buffers_written, has_exit, may_leave
from tilewright.ir.expressions import Buffer, Var, static_value
from tilewright.ir.report import Report
from tilewright.ir.traversal import (
    bound_variables,
    expressions,
    map_blocks,
    renewed,
    rewrite_statements,
    used_variables,
    walk,
)
from tilewright.passes.software_pipeline import consumer_of, form_pipelines, staged_tiles, steady_state
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.gemms import choose_tiling
from tilewright.targets.gpu.grid import persist
from tilewright.targets.gpu.scratch import needs_scratch
from tilewright.targets.gpu.shared_memory import placed_bytes
from tilewright.targets.gpu.tilings import Tiling
from tilewright.targets.nvidia.consumers import consumer_loop
from tilewright.targets.nvidia.registers import Budget, budget, fragment_registers
from tilewright.targets.nvidia.rings import Ring, releasing
from tilewright.targets.nvidia.tma import TmaCopy, as_tma_copy, select_tma_loads, tma_obstacle
from tilewright.targets.nvidia.warps import WARPGROUP_THREADS
from tilewright.targets.nvidia.wgmma import is_narrowed, uses_warpgroups

_MOST_CONSUMERS = 3 * WARPGROUP_THREADS
_CONTROL = s.Let | s.Alloc | s.If | s.For | s.While | s.Break | s.Continue | s.Exit


def specialize_warps(context: Context) -> s.Launch | None:
    trial = replace(context, report=Report("", ""))
    body = _with_lone_producers(select_tma_loads(_with_single_stages(context), trial), trial)
    if not (pipelines := [stmt for stmt in walk(body) if isinstance(stmt, s.Pipeline)]):
        return None
    if not (obstacle := _obstacle(body, pipelines, context)):
        if specialized := _Specializer(replace(context.launch, body=body), context).launch_that_fits():
            context.report.remarks |= trial.report.remarks
            return specialized
        obstacle = "its tiles could no longer share their memory"
    context.report.note(pipelines[0], "not specialised", f"all warps both copy and compute: {obstacle}")
    return None


def _with_single_stages(context: Context) -> s.Block:
    """A loop of one stage is a pipeline too, as a producer can refill one of its tiles while another is in use."""
    launch = context.launch
    singles = {stmt.var for stmt in walk(launch.body) if isinstance(stmt, s.For) and stmt.num_stages == 1}
    if not singles or any(isinstance(stmt, s.Pipeline) for stmt in walk(launch.body)) or is_explicit(launch.body):
        return launch.body

    def staged(block: Iterable[s.Stmt], count: int) -> s.Block:
        def rule(stmt: s.Stmt) -> list[s.Stmt]:
            return [replace(stmt, num_stages=count) if isinstance(stmt, s.For) and stmt.var in singles else stmt]

        return rewrite_statements(block, rule)

    (formed,) = staged(form_pipelines(replace(context.function, body=staged([launch], 2)), Report("", "")).body, 1)
    assert isinstance(formed, s.Launch)
    return formed.body


def _with_lone_producers(body: s.Block, context: Context) -> s.Block:
    """Makes a producer of each outermost copy that is all that writes its tile, as that of attention's queries is."""
    writers = Counter(region.buffer.memory for stmt in walk(body) for region in stmt.writes)
    used: set[Buffer] = set()
    result = []
    for stmt in body:
        if isinstance(stmt, s.Copy) and (tile := stmt.target.buffer).space == "shared" and stmt.target.is_whole:
            if writers[tile] == 1 and tile not in used and not tma_obstacle(stmt, context, is_staged=True):
                context.report.note(stmt, "copy", f"{tile.name} is filled by TMA")
                stmt = s.Producer(s.Block([as_tma_copy(stmt, context)]), location=stmt.location)
        used |= buffers_touched([stmt])
        result.append(stmt)
    return s.Block(result)


def _producers(body: s.Block) -> list[s.Producer]:
    return [stmt for stmt in walk(body) if isinstance(stmt, s.Producer)]


def _wgmma_tilings(block: Iterable[s.Stmt], context: Context) -> list[Tiling]:
    tilings = (choose_tiling(stmt, False, False, context) for stmt in walk(block) if isinstance(stmt, s.Gemm))
    return list(filter(uses_warpgroups, tilings))


def _obstacle(body: s.Block, pipelines: list[s.Pipeline], context: Context) -> str | None:
    if not context.schedule.warp_specialization:
        return "the schedule turns warp specialisation off"
    if not _wgmma_tilings(pipelines, context):
        return "it has no wgmma"
    if context.launch.progress != "independent":
        return "its blocks are not independent"
    if context.threads > _MOST_CONSUMERS or context.launch.spare_threads:
        return "its threads are not one, two or three warpgroups"
    if needs_scratch(body, context.architecture):
        return "it keeps some of its data in global scratch"
    if any(isinstance(stmt, s.Assert) for stmt in walk(body)) or any(may_leave(loop.body) for loop in pipelines):
        return "it has an assertion, or an iteration that prints or may end early"
    producers = _producers(body)
    inside, needed = set(walk(producers)), backward_slice(body, producers)
    for stmt in (stmt for stmt in walk(needed) if stmt not in inside):
        is_scalar = isinstance(stmt, _CONTROL) or (isinstance(stmt, s.Store) and stmt.buffer.space == "var")
        if not is_scalar or context.thread in used_variables([stmt]):
            return "its copies depend on the threads' own work"
    if loaded := sorted(x.name for x in buffers_read(needed) & buffers_written(producers) if x.space == "shared"):
        return f"its copies depend on {loaded[0]}, which is a tile"
    if written := sorted(x.name for x in buffers_read(needed) if context.dependences.others_may_write(x)):
        return f"its copies depend on {written[0]}, which may be written"
    return None


class _Specializer:
    def __init__(self, launch: s.Launch, context: Context) -> None:
        self.launch, self.context = launch, context
        self.pipelines = [stmt for stmt in walk(launch.body) if isinstance(stmt, s.Pipeline)]
        self.rings: dict[s.Stmt, Ring] = {
            part: Ring(part.body, s.Block(), [*buffers_written([part])], 1)
            for part in launch.body
            if isinstance(part, s.Producer)
        }
        for loop in self.pipelines:
            self.rings[_producers(loop.body)[0]] = Ring(
                loop.producer, consumer_of(loop), staged_tiles(loop), loop.stages
            )
        copies = (step.stmt for part in _producers(launch.body) for step in steps(part.body))
        self.has_copiers = any(not isinstance(stmt, TmaCopy | s.Let) for stmt in copies)
        work = (stmt for stmt in walk(launch.body) if isinstance(stmt, s.Pipeline | s.Gemm))
        self.needs = max(fragment_registers([stmt], context.threads) for stmt in work)

    def launch_that_fits(self) -> s.Launch | None:
        context, architecture = self.context, self.context.architecture
        quiet = Report("", "")
        plain = placed_bytes(self._launch(False, 1, quiet).body, context)
        if plain > architecture.max_shared_bytes:
            return None
        resident = self._resident_blocks(plain)
        if not (obstacle := self._persistence_obstacle()):
            size = placed_bytes(self._launch(True, 1, quiet).body, context) + _staged_result_bytes(self.launch.body)
            if context.fit.saves_shared_memory or self._resident_blocks(size) < resident:
                obstacle = "its results leave through the shared memory of its tiles"
        if obstacle:
            context.report.note(self.launch, "not persistent", f"the GPU starts each block: {obstacle}")
        else:
            text = "as many blocks as the GPU holds share out the grid, and load ahead while they store their results"
            context.report.note(self.launch, "persistent", text)
        return self._launch(not obstacle, resident, context.report)

    def _resident_blocks(self, shared_bytes: int) -> int:
        """Two let one multiply while the other starts or ends. More would leave the consumers few registers."""
        shared, tilings = self._budget(2), _wgmma_tilings(self.launch.body, self.context)
        has_registers = shared.consumer >= self.needs and not any(is_narrowed(x, shared.start) for x in tilings)
        return min(self.context.architecture.blocks_by_memory(shared_bytes), 2 if has_registers else 1)

    def _budget(self, resident_blocks: int) -> Budget:
        return budget(self.context.threads // WARPGROUP_THREADS, resident_blocks, self.needs, self.has_copiers)

    def _persistence_obstacle(self) -> str | None:
        launch, needed = self.launch, backward_slice(self.launch.body, self.rings)
        loops = (stmt for stmt in walk(without(needed, self.rings)) if isinstance(stmt, s.For | s.While | s.If))
        changing = bound_variables([launch])
        if not self.context.schedule.persistent:
            return "the schedule turns persistence off"
        if static_value(build.product(launch.extents)) == 1:
            return "there is only one"
        if has_exit(launch.body) or any(x.loads or x.variables & changing for y in loops for x in expressions(y)):
            return "some may take longer than others, and it balances them"
        return None

    def _launch(self, is_persistent: bool, resident_blocks: int, report: Report) -> s.Launch:
        launch, rings, registers = self.launch, self.rings.values(), self._budget(resident_blocks)
        bodies = [self._producer(), self._consumers(registers, report)]
        if is_persistent:
            launch, bodies = persist(launch, bodies)
        producer = s.Block([*(x for ring in rings for x in ring.head.declarations()), *renewed(bodies[0])])
        consumers = [*(x for ring in rings for x in ring.tail.declarations()), *bodies[1]]
        count, copiers = launch.threads // s.WARP, WARPGROUP_THREADS * self.has_copiers
        if copiers:
            producer = s.Block([*producer, s.Wait(0)])
        else:  # One warp is enough to start TMA.
            producer = s.Block([Roles(s.Block([_role((count,), producer)]))])
        added = _role(tuple(range(count, count + 4)), [SetMaxRegisters(registers.producer, False), *producer])
        consumers.insert(0, SetMaxRegisters(registers.consumer, True))
        own = Role(tuple(range(count)), s.Block(consumers), launch.thread)
        for loop in self.pipelines:
            text = (
                f"a producer warpgroup with {registers.producer} registers feeds {count // 4} with {registers.consumer}"
            )
            report.note(loop, "specialised", text)
        declarations = (stmt for ring in rings for stmt in ring.declarations(copiers, launch.threads))
        body = s.Block([*declarations, Roles(s.Block([replace(added, is_producer=True), own]))])
        return replace(launch, thread=Var("thread", limits=(0, launch.threads + WARPGROUP_THREADS - 1)), body=body)

    def _producer(self) -> s.Block:
        def visit(block: s.Block) -> Iterator[s.Stmt]:
            for stmt in block:
                if stmt in self.rings:
                    yield from self.rings[stmt].fill(has_copiers=self.has_copiers)
                elif isinstance(stmt, s.Pipeline):
                    yield steady_state(stmt, visit(stmt.body))
                else:
                    yield map_blocks(stmt, visit)

        return s.Block(visit(backward_slice(self.launch.body, self.rings)))

    def _consumers(self, registers: Budget, report: Report) -> s.Block:
        def visit(block: s.Block) -> Iterator[s.Stmt]:
            for stmt in block:
                if isinstance(stmt, s.Pipeline):
                    ring, has_spare = self.rings[_producers(stmt.body)[0]], registers.consumer >= self.needs
                    yield from consumer_loop(stmt, ring, report, has_spare_registers=has_spare)
                else:
                    yield stmt if stmt in self.rings else map_blocks(stmt, visit)

        done: list[s.Stmt] = []
        for stmt in reversed(list(visit(self.launch.body))):
            if ring := self.rings.get(stmt):
                (stepping, _, slot), (channel,) = ring.tail.advance(), ring.channels
                done = [*stepping, channel.acquire(slot), *releasing(ring.in_slot(done, slot), [channel], slot)]
            else:
                done.insert(0, stmt)
        return s.Block(done)


def _role(warps: Warps, body: Iterable[s.Stmt]) -> Role:
    return Role(warps, s.Block(body), Var("thread", limits=(0, len(warps) * s.WARP - 1)))


def _staged_result_bytes(body: s.Block) -> int:
    """The largest fragment that will leave through shared memory, as those of narrow elements do."""
    sizes = (
        (fragment.static_size or 0) * tensor.dtype.bytes
        for stmt in walk(body)
        if isinstance(stmt, s.Copy | s.Parallel)
        for tensor in buffers_written([stmt])
        for fragment in buffers_read([stmt])
        if (fragment.space, tensor.space) == ("fragment", "global") and tensor.dtype.bytes < 4
    )
    return max(sizes, default=0)
