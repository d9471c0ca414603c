"""Tiles and the like: all that differs between the targets. A size that varies between calls goes into a bucket."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from tilewright.language.scalars import next_power_of_2
from tilewright.runtime.cpu.identity import this_cpu
from tilewright.runtime.cpu.threads import thread_count

_AMD_BYTES = 64 << 10
_LOAD_COST = 32
"""What loading an operand's element is taken to cost, in products. It has not been fitted to a GPU."""
LONGEST_WHOLE_ROW = 1 << 15


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int = 1
    threads: int = 128
    stages: int = 2


class GpuTraits(NamedTuple):
    is_amd: bool
    has_wgmma: bool
    shared_bytes: int
    multiprocessors: int

    def time(self, tile: Tile, batch: int, m: int, n: int) -> int:
        """In no unit: the waves of blocks, times a block's products and the loads of its operands."""
        waves = -(-block_count(tile, batch, m, n) // self.multiprocessors)
        return waves * (tile.rows * tile.columns + _LOAD_COST * (tile.rows + tile.columns))


def machine_width(gpu: GpuTraits | None) -> int:
    """How many blocks it takes to give each multiprocessor or thread one."""
    return gpu.multiprocessors if gpu else thread_count()


def block_count(tile: Tile, batch: int, m: int, n: int) -> int:
    return batch * -(-m // tile.rows) * -(-n // tile.columns)


def bucket(size: int, most: int, least: int = 1) -> int:
    return min(max(next_power_of_2(max(size, 1)), least), most)


def even_split(size: int, most: int, unit: int = 1) -> int:
    """The tile, a multiple of `unit`, that covers a size in as few steps as `most` allows, wasting the least."""
    size = max(size, 1)
    steps = -(-size // most)
    exact = (size // count for count in range(steps, 2 * steps + 1) if size % (count * unit) == 0)
    return size if steps == 1 else next(exact, -(-size // (steps * unit)) * unit)


def _gpu_gemm(gpu: GpuTraits, batch: int, m: int, n: int, k: int, element_bytes: int) -> Tile:
    """The tile whose last wave of blocks ends first. Of equals, the larger."""

    def depth(row_bytes: int) -> int:
        return bucket(k, row_bytes // element_bytes, 32 // element_bytes)

    larger = [
        Tile(128, 256, depth(128 if gpu.shared_bytes > 144 << 10 else 64), 256, 3),
        Tile(128, 128, depth(64), 128, 4),
    ]
    if element_bytes == 4:  # With no matrix instruction, 8×8 results to a thread.
        larger = [Tile(128, 64, depth(64), stages=3)]
    elif gpu.has_wgmma:
        larger[1:] = (
            Tile(rows, columns, depth(128), 2 * rows, 4) for rows, columns in ((128, 192), (128, 128), (64, 128))
        )
    options = [
        *(tile for tile in larger if m > 64 and n > tile.columns // 2),
        Tile(64 if m > 16 else 16, bucket(n, 64, 16), depth(128), stages=4),
    ]
    options = [_gemm_for_amd(tile, element_bytes) for tile in options] if gpu.is_amd else options
    return min(options, key=lambda tile: gpu.time(tile, batch, m, n))


def matmul(
    gpu: GpuTraits | None, batch: int, m: int, n: int, k: int, element_bytes: int, b_is_transposed: bool
) -> Tile:
    if gpu:
        return _gpu_gemm(gpu, batch, m, n, k, element_bytes)
    k += -k % (4 // element_bytes) * (m > 4)  # Instructions for narrow types take a word of the depth at a time.
    if m > 16:
        tile = Tile(128, even_split(n, 128, 64), even_split(k, 1024 // element_bytes, 16))
        parts = max(k // (4 * tile.depth), 1)  # Blocks of rows each pack the other operand, and parts of K share that.
        while tile.rows > 32 and block_count(tile, batch, m, n) * parts < thread_count():
            tile = tile._replace(rows=tile.rows // 2)
        return tile
    # A few rows cannot repay a copy of the other operand, which is read in long runs where it lies.
    if b_is_transposed:
        return Tile(bucket(m, 16), even_split(n, 48, 8), even_split(k, 4096 if m <= 2 else 1024, 64))
    share = max(256, -(-n // thread_count()))
    return Tile(bucket(m, 16), even_split(n, min(share, 2048, 8192 // bucket(m, 16)), 64), even_split(k, 256, 16))


_PANEL_COSTS = {64: 1.0, 48: 1.02, 32: 1.1, 16: 1.8}
"""An estimate of a column's time in an AVX-512 micro-kernel of each width. Narrow ones load more for their work."""


def in_panels(tile: Tile, m: int, n: int, element_bytes: int) -> tuple[Tile, int]:
    """For a CPU's right operand that is stored tile by tile: the tile, and the width of its panels.

    Those of float32 are a micro-kernel's, which reads them in place. Only the rows depend on `m`.
    """
    widths = list(_PANEL_COSTS) if this_cpu().best == "avx512" else [16]
    panel = min(widths, key=lambda width: (n + -n % width) * _PANEL_COSTS[width])
    columns = even_split(n + -n % panel, max(tile.columns, panel), panel)
    return tile._replace(rows=even_split(m, 144), columns=columns), panel if element_bytes == 4 else columns


class PackedWay(NamedTuple):
    """`strip` columns multiply a packed weight's words side by side, or with 0, a GEMM does.

    `compute` is the narrower type, if any, that the activations are given.
    """

    strip: int
    compute: str | None = None


@cache
def _has_dot_products(dtype: str) -> bool:
    return dtype in this_cpu().dot_products


def packed_matmul(
    gpu: GpuTraits | None, m: int, n: int, k: int, bits: int, run: int, compute: str | None
) -> tuple[PackedWay, Tile]:
    """`compute` is what the weight allows, and a `run` of K shares its scales."""
    n, k, as_bytes = n + -n % 32, max(k + -k % 32, 32), "int8" if compute == "int8" else None
    if gpu and m > 4 and as_bytes and run == 32:
        return PackedWay(0, as_bytes), Tile(bucket(m, 64, 16), 128, run, threads=256)
    if gpu and m > 4:  # Bytes allow the lesser loss of bfloat16 too.
        return PackedWay(0, compute and "bfloat16"), Tile(bucket(m, 64, 16), 64, 64)
    if gpu:
        return PackedWay(128, as_bytes), Tile(bucket(m, 4), 128, even_split(k, 256, 32))
    if m > 4 and not (as_bytes and (bits == 4 or _has_dot_products("int8"))):
        is_narrow = compute and _has_dot_products("bfloat16")
        return PackedWay(0, "bfloat16" if is_narrow else None), Tile(256, even_split(n, 64, 16), even_split(k, 256, 32))
    rows = 64 if m > 4 else 4 if m > 1 else 1
    # Each block reads its rows for itself, so only a few blocks share them.
    shares = 2 * thread_count() if m <= 256 else thread_count() // 2 + 1
    columns = even_split(n, min(max(-(-n // shares), 32), 1024), 32)
    return PackedWay(32, as_bytes), Tile(rows, columns, even_split(k, 4096 if m == 1 else 768, 32))


_CONV_DEPTH = 640


def folded_taps(taps: tuple[int, int], run: int) -> tuple[int, int]:
    """How many taps, down and across, make one step of a convolution: several, where each alone is a short GEMM."""
    fitting = (fold for fold in (taps, (1, taps[1])) if fold[0] * fold[1] * run <= _CONV_DEPTH and run)
    return next(fitting, (1, 1))


def conv2d(
    gpu: GpuTraits | None, images: int, pixels: int, filters: int, taps: int, run: int, element_bytes: int
) -> Tile:
    if gpu:
        rows = 128 if pixels >= 512 else 64  # Of one image, since the batch may change from call to call.
        if gpu.has_wgmma and element_bytes == 2:
            return Tile(
                rows,
                -(-even_split(filters, 2 * rows, 64) // 16) * 16,
                bucket(run, 64, 16),
                2 * rows,
                3 if filters > 128 else 4,
            )
        columns = -(-even_split(filters, 256 // element_bytes, 32) // 16) * 16
        tile = Tile(rows, columns, bucket(run, 64 // element_bytes, 16), stages=4)
        return _gemm_for_amd(tile, element_bytes) if gpu.is_amd else tile
    columns = even_split(filters, 256, 64)
    if images * pixels <= 96 and run * filters >= 1 << 15:  # Packing the weights dominates: threads share it evenly.
        threads = thread_count()
        shares = -(-filters // (columns * threads)) * threads
        columns = min(columns, max(-(-filters // (shares * 16)) * 16, 64))
    tile = Tile(96 if pixels > 384 else 48 if pixels > 24 else 24, columns, even_split(run, _CONV_DEPTH, 16))
    steps = taps * -(-run // tile.depth)
    while tile.columns > 64 and 2 * block_count(tile, 1, images * pixels, filters) * steps <= thread_count():
        tile = tile._replace(columns=-(-tile.columns // 128) * 64)
    return tile


def narrow_conv2d(on_gpu: bool, filters: int) -> Tile:
    """Rows are outputs along a row of the image, and the depth is how many of them one iteration sums."""
    return Tile(16, bucket(filters, 64)) if on_gpu else Tile(16, even_split(filters, 256, 16), 4)


def narrow_filter_gradient(on_gpu: bool, weights: int, filters: int) -> tuple[Tile, int]:
    """The tile, whose rows are a filter's weights and whose depth is pixels, and how many rows one iteration sums."""
    run = even_split(weights, 9)
    if on_gpu:
        return Tile(run, bucket(filters, 128), 64, stages=1), run
    return Tile(run * even_split(-(-weights // run), 8), even_split(filters, 256, 16), 64), run


_CPU_HEAD = 8192
_CPU_ATTENTION = Tile(96, 192, _CPU_HEAD)


def attention(gpu: GpuTraits | None, dim: int, element_bytes: int) -> Tile:
    """Rows are queries, columns are keys, and the depth is the most of a head's dim that a tile holds.

    No length or batch size has a say in this tile or in `decode`'s, so that a model compiles just those two.
    """
    if not gpu:
        return _CPU_ATTENTION
    if gpu.has_wgmma and element_bytes == 2 and dim <= 256:
        return Tile(128, 128 if dim <= 128 else 64, 256, 256, stages=3 if dim <= 64 else 2)
    if element_bytes == 2 and dim <= 128:
        # A warp has 16 whole rows, or 32 of a short head, which halves its reads of the keys.
        threads = 128 if dim <= 64 and not gpu.is_amd else 256
        return Tile(128, 64, 128, threads, stages=3 if dim <= 64 else 2)
    return _attention_by_bytes(dim * element_bytes)


def _attention_by_bytes(head_bytes: int) -> Tile:
    """For a GPU, and a head of any width."""
    return Tile(32, 16, 512) if head_bytes > 512 else Tile(64, 64 if head_bytes <= 256 else 32, 256)


def short_attention(tile: Tile) -> Tile | None:
    """A second tile in a CPU's untuned kernel, for the calls that `is_short_attention` names."""
    return Tile(32, 64, _CPU_HEAD) if tile == _CPU_ATTENTION else None


def is_short_attention(queries: Any, keys: Any, causal: bool) -> Any:
    """Whether much of the usual tiles would be empty or, along the diagonal, hidden. A kernel's sizes may be given."""
    return (queries <= 64) | (keys <= (1024 if causal else 256))


def decode(gpu: GpuTraits | None, group: int, dim: int, element_bytes: int) -> Tile:
    """For a few queries. The rows hold them for all the `group` heads that share their keys."""
    if not gpu:
        return Tile(even_split(group, 8), 64, _CPU_HEAD)
    tile = _attention_by_bytes(dim * element_bytes)
    return tile._replace(rows=bucket(group, tile.rows, 16))


def is_decode(gpu: GpuTraits | None, heads: int, queries: int, keys: int) -> bool:
    """Whether the queries are few, or a short chunk whose blocks would leave most of the machine idle for long."""
    is_chunk = queries <= 128 and keys >= 16 * queries and 8 * heads <= machine_width(gpu)
    return queries <= (16 if gpu else 8) or is_chunk


def attention_backward(gpu: GpuTraits | None, dim: int, element_bytes: int) -> Tile:
    """A block keeps the rows, which are queries in one launch and keys in another, and steps through the columns."""
    if gpu and element_bytes == 2 and dim <= 128:  # Without wgmma, the right operands need registers too.
        return Tile(128, 64 if dim <= 64 or (gpu and gpu.has_wgmma) else 32, 128, threads=256)
    return Tile(32, 32, 256) if gpu else Tile(64, 32, _CPU_HEAD)  # Narrow, to pad short sequences less.


def attention_within(
    gpu: GpuTraits, tile: Tile, dims: tuple[int, int], element_bytes: int, *, is_backward: bool
) -> Tile:
    """Halved until one stage fits in shared memory: the rows and columns down to one MMA's, and then the depth."""
    room = gpu.shared_bytes - (0 if gpu.is_amd else 4 << 10)  # For sums across warps.

    def needed(rows: int, columns: int, depth: int) -> int:
        key, value = (-(-even_split(dim, depth, 16) // 16) * 16 for dim in dims)
        if is_backward:
            return (rows + columns) * (key + value) * element_bytes + 32 * columns
        return (rows * key + columns * (key + value)) * element_bytes

    rows, columns, depth = tile[:3]
    while needed(rows, columns, depth) > room:
        if max(rows, columns) <= 16:
            depth //= 2
        elif rows > columns:
            rows //= 2
        else:
            columns //= 2
    tile = tile._replace(rows=rows, columns=columns, depth=depth)
    return tile._replace(threads=bucket(4 * rows, 256, 64), stages=2) if gpu.is_amd else tile  # A wave for 16 rows.


def rows(on_gpu: bool, length: int) -> Tile:
    """For work along rows: several short ones at a time, or a long one in pieces."""
    columns = bucket(length, 4096) if on_gpu else even_split(length, LONGEST_WHOLE_ROW, 16)
    return Tile(max(1, min(2048 // columns, 64)), columns, threads=256 if columns > 2048 else 128)


ROW_PIECE = Tile(1, 4096, threads=256)
"""Of a row that is longer than `LONGEST_WHOLE_ROW`."""


class RowSums(NamedTuple):
    """How at most `blocks` share a sum over rows, each taking `steps` tiles or more; and the tile that sums theirs."""

    blocks: int
    steps: int
    in_registers: bool
    tile: Tile


def row_sums(on_gpu: bool, is_whole_row: bool) -> RowSums:
    """On a GPU the last tile is one sector wide, so that even a short row gives each multiprocessor a block."""
    return RowSums(512, 2, is_whole_row, Tile(64, 8)) if on_gpu else RowSums(64, 16, False, Tile(1, 256))


def softmax(on_gpu: bool, length: int) -> Tile:
    """For a length that is read at each call: powers of two, and the halfway points between the longer ones."""
    power = bucket(length, LONGEST_WHOLE_ROW, 16)
    if length > power:
        return ROW_PIECE
    return rows(on_gpu, power * 3 // 4 if 64 <= length <= power * 3 // 4 else power)


def elementwise(on_gpu: bool, length: int | None) -> Tile:
    """Short rows go several to a tile. Long ones get long tiles, as each has two ends that may be misaligned."""
    size = 8192 if not on_gpu else 4096 if (length or 0) >= 1 << 14 else 1024
    columns = bucket(length or size, size, 16)
    return Tile(size // columns, columns)


def add(on_gpu: bool, length: int) -> Tile:
    """For a length that is read at each call, there are only a few."""
    lengths = (16, 64, 256, 1024, 1 << 14) if on_gpu else (32, 256, 1024, 8192)
    return elementwise(on_gpu, next((most for most in lengths if length <= most), lengths[-1]))


def rope(on_gpu: bool, heads: int, dim: int) -> Tile:
    """Rows are heads, and the depth is a block's tokens."""
    return Tile(even_split(heads, max(2048 // max(dim, 1), 1)), dim, 1 if on_gpu else 8)


def sample(on_gpu: bool, length: int) -> Tile:
    """Short pieces are skipped more often, but on a GPU each costs an exchange between warps."""
    return Tile(1, bucket(length, 8192, 256), threads=256) if on_gpu else Tile(1, bucket(length, 512, 16))


def transpose(on_gpu: bool) -> Tile:
    return Tile(64, 64, threads=256) if on_gpu else Tile(256, 256)


def fft_points(on_gpu: bool) -> tuple[int, int]:
    """How many points a block likes to hold, and the most that it can."""
    return (1024, 2048) if on_gpu else (1024, 1 << 14)


def moe(on_gpu: bool, element_bytes: int) -> Tile:
    return Tile(64, 64, 128 // element_bytes, stages=3) if on_gpu else Tile(96, 128, 128)


def routed_experts(experts: int) -> int:
    """How many experts the router scores at a time."""
    return -(-even_split(experts, 128, 16) // 16) * 16


def _gemm_for_amd(tile: Tile, element_bytes: int) -> Tile:
    """A wave has 64 lanes, and two blocks should share the 64 kB, so that one multiplies while the other waits."""
    rows, columns = min(tile.rows, 128), min(tile.columns, 128)
    stages = 3 if (rows + columns) * tile.depth * element_bytes <= _AMD_BYTES // 4 else 2
    return Tile(rows, columns, tile.depth, 256 if rows * columns >= 64 * 64 else tile.threads, stages)
