"""Hands a pipeline's copies to Hopper's copy engine, which one thread starts and which checks the bounds itself.

    async: copy(x[r :+ 128, :], a[stage])      →      async: if thread == 0: expect(ring[head], bytes); tensor_copy(...)
    wait(pending=1)                                   await(ring[tail], phase)

Each group, even an empty one, completes one phase of the next barrier in a ring that has one for each stage. Copies
that the engine cannot do stay in the group, for the threads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, INDEX, UINT64
from tilewright.ir.effects import buffers_written, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape
from tilewright.ir.facts import Facts
from tilewright.ir.traversal import bound_variables, map_blocks, renewed, rewrite_statements, walk
from tilewright.passes.lookahead import excerpt, steps
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import Landing, Product, Spread, Sync, Uncounted
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.program import TensorMap
from tilewright.targets.gpu.shared_memory import overlap, panel_bytes, tile_shape
from tilewright.targets.llvm.builder import Val
from tilewright.targets.nvidia.assembly import Assembly, braced
from tilewright.targets.nvidia.memory import operand
from tilewright.targets.nvidia.wgmma import WARP, reads_in_place

_LARGEST_BOX = 256
_HIGHEST_RANK = 5


@dataclass(frozen=True, eq=False)
class Signal(s.Stmt):
    """Something done to a barrier in shared memory, which no dependence concerns."""

    barrier: s.Region


@dataclass(frozen=True, eq=False)
class Initialize(Signal):
    pass


@dataclass(frozen=True, eq=False)
class Expect(Signal):
    """So many more bytes are on their way. The phase ends once they have landed and one thread `arrives`."""

    size: int
    arrives: bool


@dataclass(frozen=True, eq=False)
class Await(Signal):
    phase: Expr


@dataclass(frozen=True, eq=False)
class TensorCopy(Signal):
    source: s.Region
    target: s.Region
    map: TensorMap

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class ProxyFence(s.Stmt):
    """Shows this thread's writes to shared memory to the copy engine and the matrix units."""


@dataclass(frozen=True, eq=False)
class Elect(s.Stmt):
    """True in one lane of the warp."""

    var: Var

    @property
    def binds(self) -> Var:
        return self.var


def select_tensor_copies(body: s.Block, plan: Plan) -> s.Block:
    divergent = plan.uniformity(body).divergent
    if (
        plan.in_order
        or plan.program_threads < plan.threads
        or any(isinstance(x, s.Exit | s.Assert) for x in walk(divergent))
    ):
        return body
    setup: list[s.Stmt] = []
    inner = bound_variables(body) | plan.facts.extents.keys()

    def visit(block: s.Block) -> s.Block:
        statements = [stmt if stmt in divergent else map_blocks(stmt, visit) for stmt in block]
        for loop in [
            stmt for stmt in statements if isinstance(stmt, s.For) and any(type(x) is s.Wait for x in stmt.body)
        ]:
            # A block must not end while the engine is still writing to its memory.
            if not loop.num_stages or any(isinstance(stmt, s.Assert) for stmt in walk(loop.body)):
                continue
            at = statements.index(loop)
            first = max(n for n in range(at) if any(isinstance(x, s.Async) for x in walk([statements[n]])))
            groups = [x for x in (*walk([statements[first]]), *loop.body) if isinstance(x, s.Async)]
            if tiles := _suitable_tiles(groups, inner, plan):
                ring = _Ring(loop.num_stages, tiles, groups, plan)
                setup.extend(ring.setup())
                statements[at + 1 : at + 2] = ring.drain(statements[at + 1])
                statements[at] = replace(loop, body=s.Block(new for x in loop.body for new in ring.rewritten(x)))
                statements[first : first + 1] = rewrite_statements([statements[first]], ring.rewritten)
        return s.Block(statements)

    body = visit(body)
    return s.Block([*setup, ProxyFence(), Sync(), *body]) if setup else body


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
    if tensor.dtype is not tile.dtype or build.safe_value(tensor) is not build.const(0, tile.dtype):
        return "TMA cannot convert, or pad with anything but zero"
    if source.cache and not source.cache.is_automatic:
        return "it has a cache operator"
    is_matrix = len(target.axes) == 2 and target.extents[-2:] == tile.shape[-2:] and plan.is_inside(target)
    if not is_matrix or not panel_bytes(tile) or tile_shape(tile)[-2] % _box_rows(tile):
        return "it is not a whole matrix with rows of a multiple of 32 bytes, 8 at a time"
    first, *others = _map_axes(_in_tile_order(copy)[0])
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


def _in_tile_order(copy: s.Copy) -> tuple[s.Region, s.Region]:
    order = sorted(range(2), key=copy.target.axes.__getitem__)
    return copy.source.permuted(order), copy.target.permuted(order)


def _map_axes(source: s.Region) -> list[int]:
    """A tensor's axes in its descriptor's order: the contiguous one, and then the others from the last."""
    return sorted(range(len(source.origin)), key=lambda axis: (axis != source.axes[1], -axis))


def _box_rows(tile: Buffer) -> int:
    return min(tile_shape(tile)[-2], _LARGEST_BOX)


class _Ring:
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
        assert isinstance(wait, s.Wait)
        return [*[wait] * self.is_mixed, s.For(Var("left"), build.index(self.stages - 1), s.Block(self.awaited()))]

    def rewritten(self, stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Wait):
            yield from (*self.awaited(), *[stmt] * self.is_mixed)
        elif isinstance(stmt, s.Async):
            fills = {
                step.stmt for step in steps(stmt.body) if any(b.space == "shared" for b in buffers_written([step.stmt]))
            }
            ours = {fill for fill in fills if buffers_written([fill]) & self.tiles}
            stepping, barrier, _ = self.advance(self.head)
            start = s.If(build.equal(self.plan.thread, 0), self.armed(renewed(excerpt(stmt.body, ours)), barrier))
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
        return s.Block(
            [Expect(barrier, sum(map(_bytes, work)), True), *copies] if is_flat else [*copies, Expect(barrier, 0, True)]
        )

    def tensor_copy(self, copy: s.Copy, barrier: s.Region) -> TensorCopy:
        tile, tensor, size = copy.target.buffer, copy.source.buffer, copy.source.buffer.dtype.bytes
        source, target = _in_tile_order(copy)
        axes, steps = _map_axes(source), self.plan.alignment.strides(tensor)
        sizes = dict(zip(source.axes, (_box_rows(tile), panel_bytes(tile) // size), strict=True))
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
    return body


def fence_proxies(body: s.Block, plan: Plan) -> s.Block:
    """After a thread's write to memory that the copy engine or a matrix unit uses, and so before the next barrier."""
    watched = [stmt.target.buffer for stmt in walk(body) if isinstance(stmt, TensorCopy)]
    operands = {side.buffer for stmt in walk(body) if isinstance(stmt, Product) for side in reads_in_place(stmt, plan)}

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if not isinstance(stmt, Spread | s.Store | s.Atomic | s.Scan | Landing):
                yield stmt if isinstance(stmt, s.Async) else map_blocks(stmt, visit)
                continue
            tiles = [tile for tile in buffers_written([stmt]) if tile.space == "shared"]
            is_seen = any(tile in operands or any(overlap(tile, other, plan) for other in watched) for tile in tiles)
            yield from (stmt, *[ProxyFence()] * is_seen)

    return s.Block(visit(body)) if watched or operands else body


def elect_starters(body: s.Block, plan: Plan) -> s.Block:
    """The assembler knows that an elected lane is alone, and would otherwise wrap each copy in a loop over lanes."""

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        is_start = isinstance(stmt, s.If) and stmt.condition is build.equal(plan.thread, 0)
        if is_start and any(isinstance(inner, TensorCopy) for inner in walk([stmt])):
            chosen = Var("chosen", BOOL)
            alone = replace(stmt, condition=chosen)  # type: ignore[call-arg]
            stmt = s.If(build.equal(build.cast(WARP, INDEX), 0), s.Block([Elect(chosen), alone]))
        yield stmt

    return rewrite_statements(body, rule)


def emit_election(stmt: Elect, evaluator: ThreadEvaluator) -> None:
    asm = Assembly(evaluator.code)
    (evaluator.values[stmt.var],) = asm.emit(f"elect.sync _|{asm.output(BOOL)}, 0xffffffff;", is_collective=True)


def emit_signal(stmt: Signal, maps: dict[TensorMap, Val], evaluator: ThreadEvaluator) -> None:
    asm = Assembly(evaluator.code)
    if isinstance(stmt, TensorCopy):
        return _emit_copy(stmt, maps[stmt.map], evaluator)
    barrier = operand(asm, evaluator.address(stmt.barrier))
    match stmt:
        case Initialize():
            asm.emit(f"mbarrier.init.shared.b64 {barrier}, 1;")
        case Expect(arrives=False):
            asm.emit(f"mbarrier.expect_tx.relaxed.cta.shared.b64 {barrier}, {stmt.size};")
        case Expect(size=0):
            asm.emit(f"mbarrier.arrive.shared.b64 _, {barrier};")
        case Expect():
            asm.emit(f"mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, {stmt.size};")
        case Await():
            attempt = f"mbarrier.try_wait.parity.shared.b64 done, {barrier}, {asm.input(evaluator.short(stmt.phase))};"
            asm.emit(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", is_collective=True)
    return None


def _emit_copy(copy: TensorCopy, descriptor: Val, evaluator: ThreadEvaluator) -> None:
    tile, (rows, columns) = copy.target.buffer, tile_shape(copy.target.buffer)[-2:]
    name = f"cp.async.bulk.tensor.{len(copy.map.box)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    for row in range(0, rows, _box_rows(tile)):
        for column in range(0, columns, copy.map.box[0]):
            asm, position = Assembly(evaluator.code), (build.index(row), build.index(column))
            target = operand(asm, evaluator.corner_address(s.Region(tile, copy.target.indices(position))))
            indices = [copy.source.indices(position)[axis] for axis in _map_axes(copy.source)]
            coordinates = (n if evaluator.fits(n) else build.clamp(n, -(2**31), 2**31 - 16) for n in indices)
            source = f"[{asm.input(descriptor)}, {braced(asm.input(evaluator.short(n)) for n in coordinates)}]"
            asm.emit(f"{name} {target}, {source}, {operand(asm, evaluator.address(copy.barrier))};")
