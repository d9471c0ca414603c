"""GEMMs whose operands have a scale for each block of K. They are spelled out as `T.gemm` and `T.Parallel`.

Four one-byte scales share a 32-bit word, the first in its lowest byte.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.analysis.simplify import simplify
from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.loops import each_element, only_if
from tilewright.frontend.matrices import Matrix, element_at
from tilewright.frontend.operands import Operand, tile_region
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_condition, as_index, as_static_int, convert, describe
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT8_E4M3FN, FLOAT8_E8M0FNU, FLOAT32, UINT8, UINT32, DType
from tilewright.ir.expressions import Expr, static_shape, static_value
from tilewright.ir.statements import WARP, Assert
from tilewright.language.mbarriers import arrive_once
from tilewright.language.memory import alloc_fragment, alloc_shared
from tilewright.language.refusals import refuse_clusters
from tilewright.language.tiles import GemmWarpPolicy, clear, copy, gemm

_SCALES_PER_WORD = 4
_CHUNK = 128
"""The words that tensor memory takes at a time: four for each of a warp's lanes."""


@dataclass(frozen=True)
class _Scales:
    """`word(row, k)` holds the scale of a row of A, or a column of B, at position `k` of the tile."""

    word: Callable[[Value, Value], Element]
    granularity: int
    dtype: DType

    def decoded(self, rows: int, k_start: Value, k: Value) -> WholeBuffer:
        """A float32 tile with each row's scale at position `k`."""
        tile = alloc_shared(rows, "float32")
        shift = convert((k_start + k) // self.granularity % _SCALES_PER_WORD * 8, UINT32)
        with each_element(tile.box.shape, serial=False) as position:
            byte = convert(convert(self.word(Value.index(position[0]), k), UINT32) >> shift, UINT8)
            unsigned = byte & 0x7F if self.dtype is FLOAT8_E4M3FN else byte
            tile.store(position, Value(build.reinterpret(unsigned.expr, self.dtype)))
        return tile


def _add_scaled_product(
    name: str, a: Matrix, b: Matrix, c: Matrix, scales: tuple[_Scales, _Scales], k_start: Value, clear_accum: object
) -> None:
    """`a` is M×K and `b` N×K. Each run of K with one pair of scales is multiplied unscaled, which is exact."""
    (rows, inner), (columns, _) = a.shape, b.shape
    if b.shape[1] != inner or c.shape != (rows, columns):
        raise CompileError(
            f"{name}: {a} times {b.transposed} does not give {c}", "Check the sizes, and the `transpose_` flags."
        )
    for operand in (a, b, c):
        if not operand.dtype.startswith(("float", "bfloat")):
            raise CompileError(f"{name} takes floats, and {operand.name} is {operand.dtype}")
    step = _step(name, math.gcd(inner, *(side.granularity for side in scales)), k_start)
    if (clears := as_condition(clear_accum)) is not build.FALSE:
        with only_if(*tracer().freeze(clears)):
            clear(c.slice)
    with each_element([build.index(inner // step)], serial=True) as (number,):
        k, unscaled = build.mul(number, step), alloc_fragment(c.shape, "float32")
        left, right = _unpacked(a.columns(k, step), b.dtype), _unpacked(b.columns(k, step), a.dtype)
        a_scales, b_scales = (
            side.decoded(count, k_start, Value.index(k)) for side, count in zip(scales, c.shape, strict=True)
        )
        gemm(left.slice, right.transposed.slice, unscaled, clear_accum=True)
        with each_element(unscaled.box.shape, serial=False) as (m, n):
            scale = Element(a_scales, (m,)) * Element(b_scales, (n,))
            c[m, n].store(convert(c[m, n], FLOAT32) + Element(unscaled, (m, n)) * scale)


def _step(name: str, longest: int, k_start: Value) -> int:
    """A length that cuts K into runs of one scale each."""
    start = as_index(k_start, "`k_start`")
    if (known := static_value(start)) is not None:
        return math.gcd(longest, known)
    is_aligned = simplify(build.equal(build.floormod(start, longest), 0), tracer().annotations.facts)
    if is_aligned is not build.TRUE:
        tracer().emit(Assert(is_aligned, f"{name}: a run-time `k_start` must be a multiple of {longest}"))
    return longest


def _unpacked(operand: Matrix, other: Dtype) -> Matrix:
    """4-bit values in a type that `T.gemm` multiplies with the other operand's."""
    if operand.dtype.bits > 4:
        return operand
    wide = alloc_shared(operand.shape, other if other.bits > 4 else "float16")
    copy(operand.slice, wide)
    return Matrix.of("", wide)


def _granularity(name: str, given: object) -> int:
    if (granularity := as_static_int(given, f"{name}'s granularity")) < 1:
        raise CompileError(f"{name}: a scale covers at least one element, not {granularity}")
    return granularity


def _require_words(name: str, tile: Operand) -> None:
    if tile.whole.dtype not in ("uint32", "int32"):
        raise CompileError(f"{name}: {describe(tile)} is {tile.whole.dtype}", "Pack four scales into each uint32.")


def _require_size(name: str, words: Matrix, rows: int, columns: int) -> None:
    if words.shape[0] < rows or words.shape[1] < columns:
        raise CompileError(f"{name}: {words} is too small for the scales, which take {rows}×{columns} words")


def _word_count(name: str, tile: Operand) -> int:
    shape = static_shape(tile_region(name, tile).shape) or ()
    _require_words(name, tile)
    return math.prod(shape)


def _shared_scales(name: str, tile: Operand, of: Matrix, granularity: int, k_start: Value, layout: object) -> _Scales:
    count, (rows, inner), span = _word_count(name, tile), of.shape, granularity * _SCALES_PER_WORD
    if layout in (None, "rowmajor"):
        words, first = Matrix.of(name, tile), static_value(as_index(k_start, "`k_start`")) or 0
        _require_size(name, words, rows, -(-(first + inner) // span))
        return _Scales(lambda row, k: words[row, (k_start + k) // span], granularity, FLOAT8_E4M3FN)
    if layout != "blockscaled_chunk_kmajor":
        raise CompileError(f'{name}: `sf_layout` is "rowmajor" or "blockscaled_chunk_kmajor", not {describe(layout)}')
    if rows % WARP or count < rows * -(-inner // span):
        raise CompileError(
            f"{name}: this layout takes a multiple of {WARP} rows, with a word for every {span} of K in each; "
            f"got {describe(tile)} for {of}"
        )

    def word(row: Value, k: Value) -> Element:
        return element_at(tile, k // span * rows + row % WARP * (rows // WARP) + row // WARP)

    return _Scales(word, granularity, FLOAT8_E4M3FN)


def _tmem_scales(name: str, tile: Operand, of: Matrix, granularity: int) -> _Scales:
    """As `tcgen05_cp_warpx4` leaves them."""
    words = Matrix.of(name, tile)
    _require_words(name, tile)
    _require_size(name, words, WARP, -(-of.shape[0] // WARP))
    return _Scales(lambda row, _: words[row % WARP, row // WARP], granularity, FLOAT8_E8M0FNU)


def _frozen(k_start: object) -> Value:
    (start,) = tracer().freeze(as_index(k_start, "`k_start`"))
    return Value.index(start)


def mma_gemm_blockscaled(
    A: Operand,
    B: Operand,
    C: Operand,
    SFA: Operand,
    SFB: Operand,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    *,
    k_start: object,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    sf_layout: str | None = None,
) -> None:
    """`T.gemm` with an unsigned float8_e4m3fn scale for each block of K in a row of `A` and in a column of `B`.

    `SFA[row]` has a row's scales in order, and the tile's K starts at `k_start` among them. With
    `sf_layout="blockscaled_chunk_kmajor"` the scales are the tile's own: word by word along K, with rows that are 32
    apart side by side.
    """
    name, start = "T.mma_gemm_blockscaled", _frozen(k_start)
    a, b = Matrix.of(name, A, transpose_A), Matrix.of(name, B, not transpose_B)
    if sf_layout == "blockscaled_chunk_kmajor":
        start = _frozen(0)
    scales = (
        _shared_scales(name, SFA, a, _granularity(name, sf_a_granularity_k), start, sf_layout),
        _shared_scales(name, SFB, b, _granularity(name, sf_b_granularity_k), start, sf_layout),
    )
    _add_scaled_product(name, a, b, Matrix.of(name, C), scales, start, clear_accum)


def tcgen05_gemm_blockscaled(
    A: Operand,
    B: Operand,
    C: Operand,
    SFA_tmem: Operand,
    SFB_tmem: Operand,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: object = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: object,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """`T.tcgen05_gemm` with float8_e8m0fnu scales: one word for each row of `A` and each column of `B`.

    Position `k` of the tile takes byte `(k_start + k) // granularity % 4` of the word.
    """
    name = "T.tcgen05_gemm_blockscaled"
    refuse_clusters(name, use_2cta=use_2cta)
    a, b = Matrix.of(name, A, transpose_A), Matrix.of(name, B, not transpose_B)
    scales = (
        _tmem_scales(name, SFA_tmem, a, _granularity(name, sf_a_granularity_k)),
        _tmem_scales(name, SFB_tmem, b, _granularity(name, sf_b_granularity_k)),
    )
    _add_scaled_product(name, a, b, Matrix.of(name, C), scales, _frozen(k_start), clear_accum)
    if mbar is not None:
        arrive_once("role", mbar)


tcgen05_mma_blockscaled = tcgen05_gemm_blockscaled


def gemm_blockscaled(
    A: Operand,
    B: Operand,
    C: Operand,
    SFA: Operand,
    SFB: Operand,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    *,
    k_start: object,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    mbar: Any = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
    annotations: object = None,
) -> None:
    """`mma_gemm_blockscaled` into a fragment, and `tcgen05_gemm_blockscaled` into tensor memory."""
    name, operands = "T.gemm_blockscaled", (A, B, C, SFA, SFB, transpose_A, transpose_B)
    refuse_clusters(name, use_2cta=use_2cta)
    common: dict[str, Any] = {
        "clear_accum": clear_accum,
        "k_start": k_start,
        "sf_a_granularity_k": sf_a_granularity_k,
        "sf_b_granularity_k": sf_b_granularity_k,
    }
    if tile_region(name, C).buffer.space != "fragment":
        return tcgen05_gemm_blockscaled(*operands, mbar=mbar, **common)
    if mbar is not None:
        raise CompileError(f"{name} takes `mbar` only when it accumulates in tensor memory")
    return mma_gemm_blockscaled(*operands, sf_layout=sf_layout, **common)


def _chunks(name: str, tile: Operand) -> tuple[Expr, ...]:
    """The words of a tile, as chunks by lanes by four."""
    if (count := _word_count(name, tile)) % _CHUNK:
        raise CompileError(f"{name} takes a multiple of {_CHUNK} words, not {describe(tile)}")
    return tuple(map(build.index, (count // _CHUNK, WARP, _CHUNK // WARP)))


def tcgen05_sf_warp_transpose(smem_src: Operand) -> None:
    """In each 128 words of a shared tile, move word `32 * i + lane` to `4 * lane + i`."""
    shape = _chunks("T.tcgen05_sf_warp_transpose", smem_src)
    held = alloc_fragment(tuple(map(Value, shape)), smem_src.whole.dtype)
    with each_element(shape, serial=False) as position:
        chunk, lane, i = map(Value.index, position)
        held.store(position, element_at(smem_src, chunk * _CHUNK + i * WARP + lane))
    with each_element(shape, serial=False) as position:
        chunk, lane, i = map(Value.index, position)
        element_at(smem_src, chunk * _CHUNK + lane * 4 + i).store(Element(held, position))


def tcgen05_cp_warpx4(
    smem_src: Operand, tmem_dst: Operand, tmem_col_offset: Any = 0, *, use_2cta: bool = False
) -> None:
    """Copy each 128 words of a shared tile to the next four columns of tensor memory: 32 rows, repeated downwards."""
    name = "T.tcgen05_cp_warpx4"
    refuse_clusters(name, use_2cta=use_2cta)
    chunks, target = static_value(_chunks(name, smem_src)[0]) or 0, Matrix.of(name, tmem_dst)
    _require_words(name, tmem_dst)
    (offset,) = tracer().freeze(as_index(tmem_col_offset, "`tmem_col_offset`"))
    _require_size(name, target, WARP, (static_value(offset) or 0) + 4 * chunks)
    with each_element([*map(build.index, (target.shape[0], chunks, 4))], serial=False) as position:
        row, chunk, i = map(Value.index, position)
        word = element_at(smem_src, chunk * _CHUNK + row % WARP * 4 + i)
        target[row, Value.index(offset) + chunk * 4 + i].store(word)
