"""Hands a pipeline's copies to Hopper's Tensor Memory Accelerator (TMA), which one thread starts and which checks
bounds itself.

    producer: copy(x[r :+ 128, :], a)      →      producer: tma_load(x[r :+ 128, :], a, map)

Copies that TMA cannot do stay in the producer, for the threads.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.analysis.outline import steps
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.traversal import bound_variables, replaced, walk
from tilewright.passes.software_pipeline import rewrite_each_pipeline, staged_tiles
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.program import TensorMap
from tilewright.targets.gpu.shared_memory import panel_bytes, tile_shape
from tilewright.targets.gpu.vectors import reads_zero_outside
from tilewright.targets.llvm.values import Val
from tilewright.targets.nvidia.assembly import Assembly, braced
from tilewright.targets.nvidia.memory import operand

_LARGEST_BOX = 256
_HIGHEST_RANK = 5


@dataclass(frozen=True, eq=False)
class MBarrierOp(s.Stmt):
    mbarrier: s.Region

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (self.mbarrier,)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.mbarrier,)


@dataclass(frozen=True, eq=False)
class MBarrierInit(MBarrierOp):
    """Sets an mbarrier up to expect one arrival in each phase."""


@dataclass(frozen=True, eq=False)
class MBarrierExpect(MBarrierOp):
    """So many more bytes are on their way. The phase ends once they have landed and one thread `arrives`."""

    size: int
    arrives: bool


@dataclass(frozen=True, eq=False)
class MBarrierWait(MBarrierOp):
    """Waits until the phase of this parity has ended."""

    parity: Expr


@dataclass(frozen=True, eq=False)
class TmaLoad(s.Stmt):
    """A copy of a whole matrix into a shared tile. Its pipeline gives it an mbarrier when that is lowered."""

    source: s.Region
    target: s.Region
    map: TensorMap
    mbarrier: s.Region | None = None

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.target, self.mbarrier) if self.mbarrier else (self.target,)

    @property
    def size(self) -> int:
        return math.prod(tile_shape(self.target.buffer)[-2:]) * self.target.buffer.dtype.bytes


@dataclass(frozen=True, eq=False)
class TmaIssue(s.Group):
    """One thread runs the body, which starts TMA loads. With `fences`, it runs a proxy fence first."""

    fences: bool = True

    is_asynchronous = True


@dataclass(frozen=True, eq=False)
class ProxyFence(s.Stmt):
    """Orders the accesses of threads before those of TMA and wgmma. `proxy_fences.py` has the rules."""


def in_tile_order(copy: s.Copy) -> tuple[s.Region, s.Region]:
    order = sorted(range(2), key=copy.target.axes.__getitem__)
    return copy.source.permuted(order), copy.target.permuted(order)


def map_axes(source: s.Region) -> list[int]:
    """A tensor's axes in its descriptor's order: the contiguous one, and then the others from the last."""
    return sorted(range(len(source.origin)), key=lambda axis: (axis != source.axes[1], -axis))


def box_rows(tile: Buffer) -> int:
    return min(tile_shape(tile)[-2], _LARGEST_BOX)


def select_tma_loads(body: s.Block, context: Context) -> s.Block:
    uniformity = context.uniformity
    assertions = (stmt for stmt in walk(body) if isinstance(stmt, s.Assert))
    by_thread = [*uniformity.divergent, *filter(uniformity.varies, assertions)]
    may_lack_thread_0 = any(isinstance(stmt, s.Exit | s.Assert) for stmt in walk(by_thread))
    if context.launch.progress == "serial" or context.launch.spare_threads or may_lack_thread_0:
        return body
    inner = bound_variables(body) | context.facts.extents.keys()

    def rule(pipeline: s.Pipeline, _: Facts) -> Sequence[s.Stmt]:
        # A failed assertion would end the block while TMA is still writing to its memory.
        if any(isinstance(stmt, s.Assert) for stmt in walk(pipeline.body)):
            return [pipeline]
        return [replaced(pipeline, dict(_conversions(pipeline, inner, context)))]

    return rewrite_each_pipeline(body, context.facts, rule)


def _conversions(pipeline: s.Pipeline, inner: set[Var], context: Context) -> Iterator[tuple[s.Stmt, TmaLoad]]:
    """Each copy that TMA can do and that alone fills its tile, with the load that replaces it."""
    touches = Counter(region.buffer.memory for stmt in walk(pipeline.producer) for region in regions_touched(stmt))
    undecided = set(staged_tiles(pipeline))
    for stmt in (step.stmt for step in steps(pipeline.producer)):
        obstacle = _obstacle(stmt, inner, context) if isinstance(stmt, s.Copy) else "it is not a plain copy"
        for tile in buffers_written([stmt]) & undecided:
            undecided.remove(tile)
            if reason := obstacle or (touches[tile] > 1 and "several statements fill it"):
                context.report.note(stmt, "copy", f"{tile.name} is filled by the threads, not by TMA: {reason}")
            elif isinstance(stmt, s.Copy):
                context.report.note(stmt, "copy", f"{tile.name} is filled by TMA")
                yield stmt, _tma_load(stmt, context)


def _obstacle(copy: s.Copy, inner: set[Var], context: Context) -> str | None:
    source, target, alignment = copy.source, copy.target, context.alignment
    tensor, tile = source.buffer, target.buffer
    if tensor.space != "global" or not context.function.disjoint or context.dependences.others_may_write(tensor):
        return f"{tensor.name} may be written"
    if tensor.dtype is not tile.dtype or not reads_zero_outside(tensor):
        return "TMA cannot convert, or pad with anything but zero"
    if source.cache and not source.cache.is_automatic:
        return "it has a cache operator"
    is_matrix = len(target.axes) == 2 and target.extents[-2:] == tile.shape[-2:] and context.is_inside(target)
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


def _tma_load(copy: s.Copy, context: Context) -> TmaLoad:
    tile, tensor, size = copy.target.buffer, copy.source.buffer, copy.source.buffer.dtype.bytes
    source, target = in_tile_order(copy)
    axes, steps = map_axes(source), context.alignment.strides(tensor)
    sizes = dict(zip(source.axes, (box_rows(tile), panel_bytes(tile) // size), strict=True))
    shape, box = tuple(tensor.shape[axis] for axis in axes), tuple(sizes.get(axis, 1) for axis in axes)
    strides = tuple(build.mul(steps[axis], size) for axis in axes[1:])
    tensor_map = TensorMap(tensor.memory, size, shape, strides, box, panel_bytes(tile))
    return TmaLoad(source, target, tensor_map, location=copy.location)


def emit_mbarrier_op(stmt: MBarrierOp, evaluator: ThreadEvaluator) -> None:
    asm = Assembly(evaluator.code)
    barrier = operand(asm, evaluator.address(stmt.mbarrier))
    match stmt:
        case MBarrierInit():
            asm.emit(f"mbarrier.init.shared.b64 {barrier}, 1;")
        case MBarrierExpect(arrives=False):
            asm.emit(f"mbarrier.expect_tx.relaxed.cta.shared.b64 {barrier}, {stmt.size};")
        case MBarrierExpect(size=0):
            asm.emit(f"mbarrier.arrive.shared.b64 _, {barrier};")
        case MBarrierExpect():
            asm.emit(f"mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, {stmt.size};")
        case MBarrierWait():
            attempt = f"mbarrier.try_wait.parity.shared.b64 done, {barrier}, {asm.input(evaluator.short(stmt.parity))};"
            asm.emit(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", is_collective=True)


def emit_tma_load(copy: TmaLoad, descriptor: Val, evaluator: ThreadEvaluator) -> None:
    assert copy.mbarrier
    tile, (rows, columns) = copy.target.buffer, tile_shape(copy.target.buffer)[-2:]
    name = f"cp.async.bulk.tensor.{len(copy.map.box)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    for row in range(0, rows, box_rows(tile)):
        for column in range(0, columns, copy.map.box[0]):
            asm, position = Assembly(evaluator.code), (build.index(row), build.index(column))
            target = operand(asm, evaluator.corner_address(s.Region(tile, copy.target.indices(position))))
            indices = [copy.source.indices(position)[axis] for axis in map_axes(copy.source)]
            coordinates = (n if evaluator.fits(n) else build.clamp(n, -(2**31), 2**31 - 16) for n in indices)
            source = f"[{asm.input(descriptor)}, {braced(asm.input(evaluator.short(n)) for n in coordinates)}]"
            asm.emit(f"{name} {target}, {source}, {operand(asm, evaluator.address(copy.mbarrier))};")
