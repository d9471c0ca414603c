"""Hands a pipeline's copies to Hopper's copy engine (TMA), which one thread starts and which checks bounds itself.

Copies that the engine cannot do stay in their group, for the threads.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written, regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.facts import Facts
from tilewright.ir.traversal import bound_variables, map_blocks, rewrite_statements, walk
from tilewright.passes.outline import steps
from tilewright.targets.gpu.nodes import Sync
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.shared_memory import panel_bytes, tile_shape
from tilewright.targets.gpu.transfers import reads_zero_outside
from tilewright.targets.nvidia.proxy_fences import ProxyFence
from tilewright.targets.nvidia.rings import Ring
from tilewright.targets.nvidia.signals import box_rows, in_tile_order, map_axes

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
