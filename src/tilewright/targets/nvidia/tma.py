"""Hands copies to Hopper's Tensor Memory Accelerator (TMA), which one thread starts and which checks
bounds itself.

    producer: copy(x[r :+ 128, :], a)      →      producer: tma_copy(x[r :+ 128, :], a, map)

These are a pipeline's loads, and the bulk copies that an author asks for. What TMA cannot do is left to the threads.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.outline import steps
from tilewright.analysis.roles import ThreadSet, walk_with_threads
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import BulkLoad, MBarrierArrive, MBarrierExpect
from tilewright.ir.effects import buffers_written, has_exit, regions_touched
from tilewright.ir.expressions import Buffer, Expr, static_shape
from tilewright.ir.operators import Op
from tilewright.ir.traversal import bound_variables, map_blocks, replaced, rewrite_statements, walk
from tilewright.passes.portable import on_the_spot
from tilewright.passes.software_pipeline import rewrite_each_pipeline, staged_tiles
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import Commit
from tilewright.targets.gpu.program import TensorMap
from tilewright.targets.gpu.shared_memory import SWIZZLE_ROWS, panel_bytes, tile_bytes
from tilewright.targets.gpu.vectors import reads_zero_outside
from tilewright.targets.llvm.values import Val
from tilewright.targets.nvidia.assembly import Assembly, braced
from tilewright.targets.nvidia.memory import operand

_LARGEST_BOX = 256
_HIGHEST_RANK = 5
_ALIGNMENT = 128


@dataclass(frozen=True, eq=False)
class TmaCopy(s.Transfer):
    """A copy of rows, or of one, between a tensor and a shared tile. The last axis of both regions is contiguous.

    A load lands on an mbarrier, which its pipeline gives it when that is lowered.
    """

    map: TensorMap
    mbarrier: s.Region | None = None

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.target, self.mbarrier) if self.mbarrier else (self.target,)

    @property
    def size(self) -> Expr:
        return build.product([*self.target.shape, self.target.buffer.dtype.bytes])


@dataclass(frozen=True, eq=False)
class TmaIssue(s.Group):
    """One thread runs the body, which starts TMA copies. With `fences`, it runs a proxy fence first.

    Unless it `elects` that thread, only one gets here.
    """

    fences: bool = True
    elects: bool = True

    is_asynchronous = True


@dataclass(frozen=True, eq=False)
class ProxyFence(s.Stmt):
    """Orders the accesses of threads before those of TMA and wgmma. `proxy_fences.py` has the rules."""


def _sides(copy: s.Copy | TmaCopy) -> tuple[s.Region, s.Region]:
    """The tensor's and the tile's, with their axes in the tile's order."""
    far, near = (copy.target, copy.source) if copy.target.buffer.space == "global" else (copy.source, copy.target)
    order = sorted(range(len(near.axes)), key=near.axes.__getitem__)
    return far.permuted(order), near.permuted(order)


def _map_axes(far: s.Region) -> list[int]:
    """A tensor's axes in its descriptor's order: the contiguous one, and then the others from the last."""
    return sorted(range(len(far.origin)), key=lambda axis: (axis != far.axes[-1], -axis))


def _box(near: s.Region, context: Context) -> tuple[int, ...] | None:
    """The shape that one instruction moves, if a region of a tile is made of such. Each must start on 128 bytes."""
    tile, shape, rank, divisor = near.buffer, static_shape(near.shape), len(near.origin), context.alignment.divisor
    size, panel = tile.dtype.bytes, panel_bytes(tile)
    if not shape or len(shape) > 2 or near.axes != tuple(range(rank - len(shape), rank)) or not context.is_inside(near):
        return None

    def largest_part(length: int, unit: int) -> int:
        parts = (n for n in range(unit, _LARGEST_BOX + 1, unit) if length % n == 0)
        return length if length <= _LARGEST_BOX else max(parts, default=0)

    if panel:
        units = (SWIZZLE_ROWS, panel // size)
        pairs = zip(shape, near.origin[-2:], units, strict=False)
        if len(shape) < 2 or any(length % unit or divisor(start) % unit for length, start, unit in pairs):
            return None
        return largest_part(shape[0], SWIZZLE_ROWS), panel // size
    starts = zip(near.origin, build.row_major_strides(tile.shape), strict=True)
    if any(divisor(build.mul(start, stride)) * size % _ALIGNMENT for start, stride in starts):
        return None
    box = (largest_part(shape[0], _ALIGNMENT // size),) if len(shape) == 1 else shape
    is_packed = len(shape) == 1 or near.shape[-1] is tile.shape[-1]
    is_aligned = tile_bytes(tile.memory) >= _ALIGNMENT and box[-1] * size % 16 == 0
    return box if is_packed and is_aligned and 0 < min(box) <= max(box) <= _LARGEST_BOX else None


def select_tma_loads(body: s.Block, context: Context) -> s.Block:
    uniformity = context.uniformity
    assertions = (stmt for stmt in walk(body) if isinstance(stmt, s.Assert))
    by_thread = [*uniformity.divergent, *filter(uniformity.varies, assertions)]
    may_lack_thread_0 = any(isinstance(stmt, s.Exit | s.Assert) for stmt in walk(by_thread))
    if context.launch.progress == "serial" or context.launch.spare_threads or may_lack_thread_0:
        return body

    def rule(pipeline: s.Pipeline, _: Facts) -> Sequence[s.Stmt]:
        # A failed assertion would end the block while TMA is still writing to its memory.
        if any(isinstance(stmt, s.Assert) for stmt in walk(pipeline.body)):
            return [pipeline]
        return [replaced(pipeline, dict(_conversions(pipeline, context)))]

    return rewrite_each_pipeline(body, context.facts, rule)


def _conversions(pipeline: s.Pipeline, context: Context) -> Iterator[tuple[s.Stmt, TmaCopy]]:
    """Each copy that TMA can do and that alone fills its tile, with the load that replaces it."""
    touches = Counter(region.buffer.memory for stmt in walk(pipeline.producer) for region in regions_touched(stmt))
    undecided = set(staged_tiles(pipeline))
    for stmt in (step.stmt for step in steps(pipeline.producer)):
        obstacle = tma_obstacle(stmt, context, is_staged=True)
        for tile in buffers_written([stmt]) & undecided:
            undecided.remove(tile)
            if reason := obstacle or (touches[tile] > 1 and "several statements fill it"):
                context.report.note(stmt, "copy", f"{tile.name} is filled by the threads, not by TMA: {reason}")
            elif isinstance(stmt, s.Copy):
                context.report.note(stmt, "copy", f"{tile.name} is filled by TMA")
                yield stmt, as_tma_copy(stmt, context)


def armed(block: s.Block, mbarrier: s.Region) -> s.Block:
    """Every path through the result arrives once, having announced the bytes that it loads."""
    work = [stmt for stmt in block if not isinstance(stmt, s.Let)]
    if len(work) == 1 and isinstance(work[0], s.If):
        return s.Block(map_blocks(stmt, lambda side: armed(side, mbarrier)) for stmt in block)
    loads = [stmt for stmt in work if isinstance(stmt, TmaCopy)]
    is_flat = loads == work

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, TmaCopy):
            if not is_flat:
                yield MBarrierExpect(mbarrier, stmt.size)
            stmt = replace(stmt, mbarrier=mbarrier)
        yield stmt

    block = rewrite_statements(block, rule)
    if is_flat:
        return s.Block(
            [MBarrierArrive(mbarrier, build.balanced(Op.ADD, [load.size for load in loads], build.ZERO)), *block]
        )
    return s.Block([*block, MBarrierArrive(mbarrier)])


def select_bulk_copies(body: s.Block, context: Context) -> s.Block:
    """The author's, in one entry into a role. The threads do on the spot what TMA cannot."""
    if context.has_only_counters:
        return on_the_spot(body, lambda stmt: isinstance(stmt, s.Async | s.Wait) and stmt.queue == "gemms")
    uniformity = context.uniformity
    diverged, lacks_threads = (
        set(walk(uniformity.divergent)),
        context.launch.spare_threads or has_exit(uniformity.divergent),
    )
    everyone = ThreadSet.of(context.launch)
    reached = dict(walk_with_threads(body, everyone)) if diverged else {}

    def lowered(group: BulkLoad | s.Async) -> Iterator[s.Stmt]:
        work, is_alone = next(iter(group.body), None), group in reached and len(reached[group]) <= 1
        if work is None:
            yield Commit("stores")
            return
        obstacle = tma_obstacle(work, context, is_staged=False)
        if context.launch.progress == "serial" or (not is_alone and (group in diverged or lacks_threads)):
            obstacle = "no thread is sure to get here"
        if obstacle or not isinstance(work, s.Copy):
            context.report.warn(
                group,
                "copy",
                f"the threads make this copy, not TMA: {obstacle}",
                "Copy whole rows that start on 16 bytes, of a tensor that this launch does not otherwise write.",
            )
            yield from group.body if isinstance(group, BulkLoad) else [*group.body, Commit("stores")]
            return
        copy = as_tma_copy(work, context)
        issue: list[s.Stmt] = [copy, Commit("stores")]
        if isinstance(group, BulkLoad):
            issue = [MBarrierExpect(group.mbarrier, copy.size), replace(copy, mbarrier=group.mbarrier)]
        context.report.note(group, "copy", f"{_sides(copy)[1].buffer.name} is copied by TMA")
        yield TmaIssue(s.Block(issue), elects=not is_alone, location=group.location)

    groups = (x for x in walk(body) if isinstance(x, BulkLoad) or (isinstance(x, s.Async) and x.queue == "stores"))
    replacements: dict[s.Stmt, list[s.Stmt]] = {group: list(lowered(group)) for group in groups}

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        return (new for stmt in block for new in replacements.get(stmt) or [map_blocks(stmt, visit)])

    return s.Block(visit(body)) if replacements else body


def tma_obstacle(copy: s.Stmt, context: Context, *, is_staged: bool) -> str | None:
    """A tile that `is_staged` will be given an axis for its stages."""
    if not isinstance(copy, s.Copy):
        return "it is not a plain copy"
    (far, near), alignment = _sides(copy), context.alignment
    tensor, tile, is_store = far.buffer, near.buffer, far.buffer is copy.target.buffer
    if tensor.space != "global" or not context.function.disjoint:
        return f"{tensor.name} may be written"
    if not _is_only_stored(tensor, context) if is_store else context.dependences.others_may_write(tensor):
        return f"{tensor.name} may be {'read' if is_store else 'written'}"
    if tensor.dtype is not tile.dtype or not (is_store or reads_zero_outside(tensor)):
        return "TMA cannot convert, or pad with anything but zero"
    if far.cache and not far.cache.is_automatic:
        return "it has a cache operator"
    is_matrix = len(near.axes) == 2 and near.extents[-2:] == tile.shape[-2:] and panel_bytes(tile)
    if not _box(near, context) or (is_staged and not is_matrix):
        return "it is not a whole matrix with rows of a multiple of 32 bytes, 8 at a time"
    first, *others = _map_axes(far)
    strides = alignment.strides(tensor)
    if strides[first] is not build.ONE:
        return "it is transposed on the way"
    starts = (far.origin[first], *(strides[axis] for axis in others))
    if not alignment.is_aligned(tensor) or any(alignment.divisor(n) * tile.dtype.bytes % 16 for n in starts):
        return "its rows do not start on 16 bytes"
    if is_store and alignment.divisor(tensor.shape[first]) * tile.dtype.bytes % 16:
        return "its rows do not end on 16 bytes"
    if is_store and any(context.all_loops.interval(start)[0] < 0 for start in far.origin):
        return "it may start before its tensor"
    inner = bound_variables([context.whole_launch or context.launch]) | context.facts.extents.keys()
    is_known = all(n is not build.ZERO and not n.variables & inner for n in (*tensor.shape, *strides))
    if not is_known or len(strides) > _HIGHEST_RANK or any(Facts().interval(n)[1] >= 2**31 for n in tensor.shape):
        return "its tensor's size is out of TMA's range"
    return None


def _is_only_stored(tensor: Buffer, context: Context) -> bool:
    """Whether nothing in the launch can tell when a store lands: one statement touches it, and no atomic follows."""
    statements = [x for x in walk(context.block_body) if not isinstance(x, s.Wait)]
    users = {x.location for x in statements if any(r.buffer.memory is tensor.memory for r in regions_touched(x))}
    return len(users) == 1 and not any(isinstance(x, s.Atomic) and x.buffer.space == "global" for x in statements)


def as_tma_copy(copy: s.Copy, context: Context) -> TmaCopy:
    far, near = _sides(copy)
    tensor, size, axes = far.buffer, far.buffer.dtype.bytes, _map_axes(far)
    sizes, steps = dict(zip(far.axes, _box(near, context) or (), strict=True)), context.alignment.strides(tensor)
    shape, box = tuple(tensor.shape[axis] for axis in axes), tuple(sizes.get(axis, 1) for axis in axes)
    strides = tuple(build.mul(steps[axis], size) for axis in axes[1:])
    tensor_map = TensorMap(tensor.memory, size, shape, strides, box, panel_bytes(near.buffer))
    source, target = (near, far) if far.buffer is copy.target.buffer else (far, near)
    return TmaCopy(source, target, tensor_map, location=copy.location)


def emit_tma_copy(copy: TmaCopy, descriptor: Val, evaluator: ThreadEvaluator) -> None:
    far, near = _sides(copy)
    axes, name = _map_axes(far), f"cp.async.bulk.tensor.{len(copy.map.box)}d"
    steps = (
        range(0, size, copy.map.box[axes.index(axis)])
        for axis, size in zip(far.axes, static_shape(far.shape) or (), strict=True)
    )
    for corner in itertools.product(*steps):
        asm, position = Assembly(evaluator.code), tuple(map(build.index, corner))
        tile = operand(asm, evaluator.corner_address(s.Region(near.buffer, near.indices(position))))
        indices = [far.indices(position)[axis] for axis in axes]
        coordinates = (n if evaluator.fits(n) else build.clamp(n, -(2**31), 2**31 - 16) for n in indices)
        tensor = f"[{asm.input(descriptor)}, {braced(asm.input(evaluator.short(n)) for n in coordinates)}]"
        if copy.mbarrier:
            mbarrier = operand(asm, evaluator.address(copy.mbarrier))
            asm.emit(f"{name}.shared::cluster.global.mbarrier::complete_tx::bytes {tile}, {tensor}, {mbarrier};")
        else:
            asm.emit(f"{name}.global.shared::cta.bulk_group {tensor}, {tile};")
