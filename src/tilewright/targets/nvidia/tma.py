"""Hands a pipeline's copies to Hopper's copy engine (TMA), which one thread starts and which checks bounds itself.

Copies that the engine cannot do stay in their group, for the threads.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.outline import excerpt, steps
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX, UINT64
from tilewright.ir.effects import buffers_written, jumps, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape
from tilewright.ir.traversal import bound_variables, map_blocks, renewed, rewrite_statements, walk
from tilewright.targets.gpu.nodes import Sync, Uncounted
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.program import TensorMap
from tilewright.targets.gpu.shared_memory import panel_bytes, tile_shape
from tilewright.targets.gpu.transfers import reads_zero_outside
from tilewright.targets.nvidia.mbarriers import Await, Expect, Initialize, TensorCopy, box_rows, in_tile_order, map_axes
from tilewright.targets.nvidia.proxy_fences import ProxyFence

_HIGHEST_RANK = 5


def select_tensor_copies(body: s.Block, plan: Plan) -> s.Block:
    uniformity = plan.uniformity(body)
    divergent = uniformity.divergent
    by_thread = [*divergent, *filter(uniformity.depends_on_thread, (x for x in walk(body) if isinstance(x, s.Assert)))]
    may_lack_thread_0 = any(isinstance(stmt, s.Exit | s.Assert) for stmt in walk(by_thread))
    if plan.in_order or plan.program_threads < plan.threads or may_lack_thread_0:
        return body
    setup: list[s.Stmt] = []
    inner = bound_variables(body) | plan.facts.extents.keys()

    def visit(block: s.Block) -> s.Block:
        statements = [stmt if stmt in divergent else map_blocks(stmt, visit) for stmt in block]
        for loop in [stmt for stmt in statements if isinstance(stmt, s.For) and _is_pipeline(stmt)]:
            at = statements.index(loop)
            prologue = next(n for n in reversed(range(at)) if _groups([statements[n]]))
            groups = _groups([statements[prologue], loop])
            if tiles := _suitable_tiles(groups, inner, plan):
                ring = Ring(loop.num_stages or 0, tiles, groups, plan)
                setup.extend(ring.setup())
                statements[at + 1 : at + 2] = ring.drain(statements[at + 1])
                statements[at] = replace(loop, body=s.Block(new for stmt in loop.body for new in ring.rewritten(stmt)))
                statements[prologue : prologue + 1] = rewrite_statements([statements[prologue]], ring.rewritten)
        return s.Block(statements)

    body = visit(body)
    return s.Block([*setup, ProxyFence(), Sync(), *body]) if setup else body


def _is_pipeline(loop: s.For) -> bool:
    """And one that cannot end the block while the engine is still writing to its memory."""
    is_staged = bool(loop.num_stages) and any(isinstance(stmt, s.Wait) for stmt in loop.body)
    return is_staged and not any(isinstance(stmt, s.Assert) for stmt in walk(loop.body))


def _groups(block: list[s.Stmt]) -> list[s.Async]:
    return [stmt for stmt in walk(block) if isinstance(stmt, s.Async)]


def _suitable_tiles(groups: list[s.Async], inner: set[Var], plan: Plan) -> set[Buffer]:
    """Those that each group fills with at most one copy, which the engine can do."""
    tiles = {tile for tile in buffers_written(groups) if tile.space == "shared"}
    for group in groups:
        touches = Counter(region.buffer.memory for stmt in walk(group.body) for region in regions_touched(stmt))
        for step in steps(group.body):
            obstacle = _obstacle(step.stmt, inner, plan) if isinstance(step.stmt, s.Copy) else "it is not a plain copy"
            for tile in buffers_written([step.stmt]) & tiles:
                if reason := obstacle or (touches[tile] > 1 and "several statements fill it"):
                    plan.report.note(step.stmt, "copy", f"{tile.name} is filled by the threads, not by TMA: {reason}")
                    tiles.remove(tile)
    return tiles


def _obstacle(copy: s.Copy, inner: set[Var], plan: Plan) -> str | None:
    source, target, alignment = copy.source, copy.target, plan.alignment
    tensor, tile = source.buffer, target.buffer
    if tensor.space != "global" or not plan.function.disjoint or plan.dependences.others_may_write(tensor):
        return f"{tensor.name} may be written"
    if tensor.dtype is not tile.dtype or not reads_zero_outside(tensor):
        return "TMA cannot convert, or pad with anything but zero"
    if source.cache and not source.cache.is_automatic:
        return "it has a cache operator"
    is_matrix = len(target.axes) == 2 and target.extents[-2:] == tile.shape[-2:] and plan.is_inside(target)
    if not is_matrix or not panel_bytes(tile) or tile_shape(tile)[-2] % box_rows(tile):
        return "it is not a whole matrix with rows of a multiple of 32 bytes, 8 at a time"
    first, *others = map_axes(in_tile_order(copy)[0])
    strides = alignment.strides(tensor)
    if strides[first] is not build.ONE:
        return "it is transposed on the way"
    starts = (source.origin[first], *(strides[axis] for axis in others))
    if not alignment.is_aligned(tensor) or any(alignment.divisor(n) * tile.dtype.bytes % 16 for n in starts):
        return "its rows do not start on 16 bytes"
    is_known = all(n is not build.ZERO and not n.variables & inner for n in (*tensor.shape, *strides))
    if not is_known or len(strides) > _HIGHEST_RANK or any(Facts().interval(n)[1] >= 2**31 for n in tensor.shape):
        return "its tensor's size is out of TMA's range"
    return None


# A pipeline's ring of barriers, one for each stage. Each group of copies, even an empty one, ends a phase of the next.
#
# async: copy(x[r :+ 128, :], a[stage])      →      async: if thread == 0: fence; expect(ring[head], bytes); tma(...)
# wait(pending=1)                                   await(ring[tail], phase)


class Ring:
    def __init__(self, stages: int, tiles: set[Buffer], groups: list[s.Async], plan: Plan) -> None:
        self.stages, self.tiles, self.plan = stages, tiles, plan
        self.barriers = Buffer("ring", (build.index(stages),), UINT64, "shared")
        self.head, self.tail, self.phase = (
            Load(Buffer(name, (), INDEX, "var"), ()) for name in ("head", "tail", "phase")
        )
        self.is_mixed = any(tile.space == "shared" and tile not in tiles for tile in buffers_written(groups))

    def setup(self) -> Iterator[s.Stmt]:
        for counter in (self.head, self.tail, self.phase):
            yield from (s.Alloc(counter.buffer), s.Store(counter.buffer, (), build.ZERO))
        each = (Initialize(s.Region(self.barriers, (build.index(n),))) for n in range(self.stages))
        yield s.If(build.equal(self.plan.thread, 0), s.Block(each))

    def advance(self, counter: Load) -> tuple[list[s.Stmt], s.Region, Expr]:
        """Statements that step a counter; the barrier that it was at; and whether it wraps."""
        now = Var(counter.buffer.name, limits=(0, self.stages - 1))
        wraps = build.equal(now, self.stages - 1)
        step = s.Store(counter.buffer, (), build.select(wraps, build.ZERO, build.add(now, 1)))
        return [s.Let(now, counter), step], s.Region(self.barriers, (now,)), wraps

    def awaited(self) -> list[s.Stmt]:
        (stepping, barrier, wraps), phase = self.advance(self.tail), Var("phase", limits=(0, 1))
        flip = s.Store(self.phase.buffer, (), build.select(wraps, build.sub(1, phase), phase))
        return [*stepping, s.Let(phase, self.phase), flip, Await(barrier, phase)]

    def drain(self, wait: s.Stmt) -> list[s.Stmt]:
        """No barrier may start another phase until every thread has seen its last."""
        assert isinstance(wait, s.Wait)
        rest = s.For(Var("left"), build.index(self.stages - 1), s.Block(self.awaited()))
        return [*[wait] * self.is_mixed, rest, Sync()]

    def rewritten(self, stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Wait):
            yield from (*self.awaited(), *[stmt] * self.is_mixed)
        elif isinstance(stmt, s.Async):
            ours = {step.stmt for step in steps(stmt.body) if buffers_written([step.stmt]) & self.tiles}
            stepping, barrier, _ = self.advance(self.head)
            copies = self.armed(renewed(excerpt(stmt.body, ours)), barrier)
            start = s.If(build.equal(self.plan.thread, 0), s.Block([ProxyFence(), *copies]))
            body = s.Block([*stepping, start, *(_without(stmt.body, ours) if self.is_mixed else ())])
            yield (s.Async if self.is_mixed else Uncounted)(body, location=stmt.location)
        else:
            yield stmt

    def armed(self, block: s.Block, barrier: s.Region) -> s.Block:
        """Every path through the result arrives once, having announced what it copies."""
        work = [stmt for stmt in block if not isinstance(stmt, s.Let)]
        if len(work) == 1 and isinstance(work[0], s.If):
            return s.Block([*block[:-1], map_blocks(block[-1], lambda side: self.armed(side, barrier))])
        is_flat = all(isinstance(stmt, s.Copy) for stmt in work)

        def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
            if isinstance(stmt, s.Copy):
                yield from [Expect(barrier, _bytes(stmt), False)] * (not is_flat)
                stmt = self.tensor_copy(stmt, barrier)
            yield stmt

        copies = rewrite_statements(block, rule)
        if is_flat:
            return s.Block([Expect(barrier, sum(map(_bytes, work)), True), *copies])
        return s.Block([*copies, Expect(barrier, 0, True)])

    def tensor_copy(self, copy: s.Copy, barrier: s.Region) -> TensorCopy:
        tile, tensor, size = copy.target.buffer, copy.source.buffer, copy.source.buffer.dtype.bytes
        source, target = in_tile_order(copy)
        axes, steps = map_axes(source), self.plan.alignment.strides(tensor)
        sizes = dict(zip(source.axes, (box_rows(tile), panel_bytes(tile) // size), strict=True))
        shape, box = tuple(tensor.shape[axis] for axis in axes), tuple(sizes.get(axis, 1) for axis in axes)
        strides = tuple(build.mul(steps[axis], size) for axis in axes[1:])
        recipe = TensorMap(tensor.memory, size, shape, strides, box, panel_bytes(tile))
        self.plan.parameters += [recipe] * (recipe not in self.plan.parameters)
        self.plan.report.note(copy, "copy", f"{tile.name} is filled by TMA")
        return TensorCopy(barrier, source, target, recipe, location=copy.location)


def _bytes(copy: s.Stmt) -> int:
    (target,) = copy.writes
    rows, columns = static_shape(target.shape) or (0, 0)
    return rows * columns * target.buffer.dtype.bytes


def _without(block: s.Block, dropped: set[s.Stmt]) -> s.Block:
    return s.Block(map_blocks(stmt, lambda inner: _without(inner, dropped)) for stmt in block if stmt not in dropped)


def place_rings(body: s.Block, plan: Plan) -> s.Block:
    for ring in dict.fromkeys(stmt.barrier.buffer for stmt in walk(body) if isinstance(stmt, Initialize)):
        plan.offsets[ring] = -(-plan.shared_bytes // 8) * 8
        plan.shared_bytes = plan.offsets[ring] + 8 * (ring.static_size or 0)
    return rewrite_statements(body, _in_step)


def _in_step(loop: s.Stmt) -> Iterator[s.Stmt]:
    """A thread that falls a whole turn of the ring behind the one that starts the copies would wait for ever.

    The barrier that frees a stage usually prevents that, but not in an iteration that skips its use of the tiles.
    """
    if isinstance(loop, s.For) and loop.num_stages and any(isinstance(stmt, Await) for stmt in loop.body):
        certain = itertools.takewhile(lambda stmt: not any(jumps([stmt])), loop.body)
        if not any(isinstance(stmt, Sync) for stmt in certain):
            at = next(n for n, stmt in enumerate(loop.body) if isinstance(stmt, s.Async))
            loop = replace(loop, body=s.Block([*loop.body[:at], Sync(), *loop.body[at:]]))
    yield loop
