"""Keeps in global memory what a block has no room for.

    alloc shared tile[256, 256]      →      alloc global tile[256, 256]

A tensor that a launch allocates is scratch: the host provides a copy for each block that it starts, and a long grid
starts in portions so that there are never many.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.roles import has_roles
from tilewright.caching import kept_on_argument
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_touched
from tilewright.ir.expressions import Buffer, static_value
from tilewright.ir.traversal import allocated, relocator, rewrite_statements, substitute, walk
from tilewright.targets.gpu.context import Architecture, Context
from tilewright.targets.gpu.program import MAX_BLOCKS, Kernel, scratch_bytes
from tilewright.targets.gpu.shared_memory import tile_bytes

_LARGEST_TEMPORARY = 32 << 10
_LARGEST_IN_REGISTERS = 64
_PORTION_BYTES = 256 << 20
_MOST_MULTIPROCESSORS = 512


def place_temporaries(launch: s.Launch) -> s.Launch:
    """Those of overlapping copies. One of run-time size may be as large as a tensor, so the blocks take turns with it,
    unless they wait for each other.
    """
    tiles = allocated(launch.setup)
    large = [tile for tile in tiles if tile.static_size is None or tile_bytes(tile) > _LARGEST_TEMPORARY]
    body = _in_scratch(s.Block([*launch.setup, *launch.body]), large)
    takes_turns = not launch.has_waits and any(tile.static_size is None for tile in large)
    return replace(launch, setup=s.Block(), body=body, progress="serial" if takes_turns else launch.progress)


def spill_tiles(body: s.Block, context: Context) -> s.Block:
    """Move the shared tiles that were given no offset. Their barriers are in place, and order global memory too."""
    if context.fit.room_for_tiles is None:
        return body
    used = buffers_touched(body)
    tiles = [tile for tile in allocated(body) if tile.space == "shared" and tile.offset is None and tile in used]
    for tile in tiles:
        text = f"{tile.name} does not fit in shared memory, so its {tile_bytes(tile):,} bytes are in global memory"
        limit = context.architecture.max_shared_bytes
        context.report.warn(context.launch, "scratch", text, f"Use tiles of at most {limit:,} bytes in all.")
    return _in_scratch(body, tiles)


def _in_scratch(body: s.Block, tiles: list[Buffer]) -> s.Block:
    return substitute(body, {}, {tile: replace(tile, space="global") for tile in tiles}) if tiles else body


def spill_arrays(body: s.Block, context: Context) -> s.Block:
    """Move the largest of a thread's arrays until local memory holds the rest. Each becomes a row for every thread."""
    arrays = [tile for tile in allocated(body) if tile.space == "local"]
    excess = _local_bytes(arrays) - context.architecture.max_array_bytes
    if excess <= 0 or has_roles(body):
        return body
    of_iterations = allocated(stmt for stmt in walk(body) if isinstance(stmt, s.Parallel))
    stacks: dict[Buffer, Buffer] = {}
    for array in sorted((array for array in arrays if array not in of_iterations), key=tile_bytes, reverse=True):
        if excess > 0:
            excess -= tile_bytes(array)
            stacks[array] = replace(array, shape=(build.index(context.threads), *array.shape), space="global")
            text = f"{array.name} does not fit in local memory, so its {tile_bytes(array):,} bytes are in global memory"
            context.report.warn(context.launch, "scratch", text, "Use a smaller array.")
    relocate = relocator(lambda box: box.under(stacks[box.buffer], context.thread) if box.buffer in stacks else box)
    return substitute(rewrite_statements(body, lambda stmt: [relocate(stmt)]), {}, stacks)


def check_arrays(launch: s.Launch, architecture: Architecture) -> None:
    arrays = [tile for tile in allocated(launch.body) if tile.space == "local"]
    if (needed := _local_bytes(arrays)) > (limit := architecture.max_array_bytes):
        raise CompileError(
            f"a thread's arrays take {needed:,} bytes, and on {architecture.name} they can take {limit:,}",
            f"Make {max(arrays, key=tile_bytes).name} smaller, or keep it in a tensor.",
            launch.location,
        )


def _local_bytes(arrays: list[Buffer]) -> int:
    """The small ones are taken to be in registers."""
    return sum(size for size in map(tile_bytes, arrays) if size > _LARGEST_IN_REGISTERS)


def needs_scratch(body: s.Block, architecture: Architecture) -> bool:
    """For its temporaries or its arrays."""
    arrays = [tile for tile in allocated(body) if tile.space == "local"]
    return bool(scratch_tensors(body)) or _local_bytes(arrays) > architecture.max_array_bytes


@kept_on_argument
def scratch_tensors(body: s.Block) -> tuple[Buffer, ...]:
    allocations = (stmt.buffer for stmt in walk(body) if isinstance(stmt, s.Alloc))
    return tuple(dict.fromkeys(buffer for buffer in allocations if buffer.space == "global"))


def blocks_at_once(kernel: Kernel, context: Context) -> int:
    """The most that one launch should have. Blocks that wait for each other must all start if the GPU can hold them."""
    architecture, is_persistent = context.architecture, context.launch.extents == (s.MAX_WORKERS,)
    if is_persistent or kernel.progress in ("serial", "coresident"):
        return MAX_BLOCKS
    most = architecture.most_blocks(kernel.threads)
    if size := sum(static_value(scratch_bytes(tensor)) or 0 for tensor in kernel.workspace):
        waiting = _MOST_MULTIPROCESSORS * architecture.blocks_per_multiprocessor(kernel)
        return min(most, max(_PORTION_BYTES // size, waiting if kernel.progress == "ordered" else 1))
    return most
