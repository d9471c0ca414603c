"""Weights that are laid out once for `matmul`: dense, or quantised in groups along K.

A panel is 16 columns, and lies in one piece. Each of its words has a column's entries for consecutive values of K, the
first in the lowest bits. Words of 4-bit codes alternate between two runs of four, so that a mask gives a word of bytes.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.dynamo import in_graph
from tilewright.errors import ArgumentError
from tilewright.ir.operators import Array
from tilewright.ops.dispatch import FLOATS
from tilewright.ops.operands import show
from tilewright.runtime.arrays import NamedLibrary, as_torch, host_view, is_torch, library_of, place_of, to_host
from tilewright.runtime.views import Unusable

PANEL = 16
_FORMAT = 1
_GROUP_UNIT = 8  # A word of 4-bit codes.
_SLAB = 1 << 20  # How many elements are worked on at a time, which bounds the temporaries.
_GGUF_BITS, _GGUF_GROUP = {"Q4_0": 4, "Q8_0": 8}, 32


class Encoding(NamedTuple):
    """`entry` is a float's name, or the bits of an unsigned code. `zero` is None where each group has its own."""

    entry: str | int
    group_size: int = 0
    zero: float | None = 0
    compute: str | None = None

    @property
    def bits(self) -> int:
        return self.entry if isinstance(self.entry, int) else 8 * np.dtype(self.entry).itemsize

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def shift(self, k: Any) -> Any:
        """Where the entry for `k` starts in its word."""
        return k % 4 * 8 + k // 4 % 2 * 4 if self.bits == 4 else k % self.per_word * self.bits


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A (K, N) matrix for `ops.matmul`. It never changes, and works with activations of any library and device."""

    shape: tuple[int, int]
    _encoding: Encoding
    _arrays: tuple[Array, Array | None, Array | None]
    """The words, scales and zero points, each as (panels, along K, PANEL)."""
    _gives_tensors: bool
    _copies: dict[object, tuple[Any, ...]] = field(default_factory=dict, init=False)

    @property
    def bits(self) -> int | None:
        return self._encoding.bits if self._encoding.group_size else None

    @property
    def group_size(self) -> int | None:
        return self._encoding.group_size or None

    @property
    def compute(self) -> str | None:
        return self._encoding.compute

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays if array is not None)

    @in_graph("packing")
    def unpack(self, columns: Sequence[int] | Any = None) -> Any:
        """The float32 values that it stands for, on the host: all of them, or some columns, as for an embedding."""
        (k, n), encoding = self.shape, self._encoding
        picked = np.arange(n) if columns is None else np.asarray(columns)
        if picked.ndim != 1 or (
            picked.size and (picked.dtype.kind not in "iu" or not 0 <= picked.min() <= picked.max() < n)
        ):
            raise ArgumentError(f"unpack: `columns`: expected a list of integers from 0 to {n - 1}")
        panel, lane = np.divmod(picked.astype(np.intp), PANEL)
        words, scales, zeros = (x if x is None else x[panel, :, lane] for x in self._arrays)
        assert words is not None
        if scales is None:
            values = words.view(str(encoding.entry))[:, :k].astype(np.float32)
        else:
            along = np.arange(k, dtype=np.int32)
            codes = words[:, along // encoding.per_word] >> encoding.shift(along) & (1 << encoding.bits) - 1
            groups = along // encoding.group_size
            values = codes.astype(np.float32) - (encoding.zero if zeros is None else zeros[:, groups])
            values *= scales[:, groups].astype(np.float32)
        return as_torch(values.T) if self._gives_tensors else values.T

    @in_graph("packed_arrays")
    def arrays_for(self, activations: Any) -> tuple[Any, ...]:
        """Of their library, and where they are. On the host that takes no copy."""
        if type(activations) is np.ndarray or not isinstance(library := library_of(activations), NamedLibrary):
            return self._arrays
        if (place := (library, library.place(activations))) not in self._copies:
            self._copies[place] = tuple(x if x is None else library.adopted(activations, x) for x in self._arrays)
        return self._copies[place]

    def __repr__(self) -> str:
        kind = f"{self.bits} bits in groups of {self.group_size}" if self.bits else self._encoding.entry
        return f"<PackedWeight: {show(self.shape)}, {kind}{f', compute={self.compute!r}' if self.compute else ''}>"

    def __deepcopy__(self, memo: object) -> PackedWeight:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = [x if x is None else (x.dtype.name, x.shape, x.tobytes()) for x in self._arrays]
        return _unpickled, (_FORMAT, self.shape, tuple(self._encoding), arrays, self._gives_tensors)


def _unpickled(version: int, *parts: Any) -> PackedWeight:
    if version != _FORMAT:
        raise ArgumentError(f"this packed weight has format {version}, from a later release", "Upgrade Tilewright.")
    shape, encoding, stored, gives_tensors = parts
    words, scales, zeros = (x and _in_own_pages(np.frombuffer(x[2], x[0]).reshape(x[1])) for x in stored)
    return PackedWeight(shape, Encoding(*encoding), (words, scales, zeros), gives_tensors)


@in_graph("packing")
def pack(w: Any, bits: int | None = None, group_size: int | None = 32, compute: str | None = None) -> PackedWeight:
    """Lays out a (K, N) matrix for `matmul`, in its own dtype or quantised to 8 or 4 `bits`.

    Each `group_size` entries of a column share a scale, or all of them with None. `compute` lets `matmul` quantise the
    activations to "int8" too, or round both sides to "bfloat16", where that is faster.
    """
    columns = _read("pack", "w", w).T
    if columns.dtype.name not in FLOATS:
        raise ArgumentError(f"pack: `w` is {columns.dtype.name}", f"It takes {', '.join(FLOATS)}.")
    n, k = columns.shape
    if bits is None:
        if _checked_compute("pack", compute) == "int8":
            raise ArgumentError('pack: compute="int8" needs quantised weights', "Give `bits` too.")
        encoding = Encoding(columns.dtype.name, compute=compute)
        return PackedWeight((k, n), encoding, (_as_words(columns, encoding), None, None), is_torch(w))
    encoding = _encoding("pack", bits, group_size, compute, k)
    codes, scales = np.empty((n, k), np.uint8), np.empty((n, -(-k // encoding.group_size)), ml_dtypes.bfloat16)
    for start in range(0, n, step := max(_SLAB // max(k, 1), 1)):
        codes[start : start + step], scales[start : start + step] = _quantized(columns[start : start + step], encoding)
    return _packed(codes, scales, None, encoding._replace(zero=1 << encoding.bits - 1), is_torch(w))


@in_graph("packing")
def pack_quantized(
    codes: Any,
    scales: Any,
    zero_points: Any = 0,
    *,
    bits: int,
    group_size: int | None = 32,
    compute: str | None = None,
) -> PackedWeight:
    """Lays out `(codes - zero_points) * scales` with no loss.

    `codes` is (K, N), of signed or unsigned integers that fit in `bits`. `scales` has a row for each group, and
    `zero_points` is a number or has the shape of `scales`.
    """
    name = "pack_quantized"
    columns, factors = _read(name, "codes", codes).T, _read(name, "scales", scales).T
    n, k = columns.shape
    encoding = _encoding(name, bits, group_size, compute, k)
    if columns.dtype.kind not in "iu":
        raise ArgumentError(f"{name}: `codes` is {columns.dtype.name}", "It takes integers.")
    lowest, highest, half = int(columns.min(initial=0)), int(columns.max(initial=0)), 1 << encoding.bits - 1
    offset = half if lowest < 0 else 0
    if lowest + offset < 0 or highest + offset >= 2 * half:
        raise ArgumentError(f"{name}: `codes` runs from {lowest} to {highest}, which {bits} bits do not hold")
    if factors.dtype.name not in FLOATS:
        raise ArgumentError(f"{name}: `scales` is {factors.dtype.name}", f"It takes {', '.join(FLOATS)}.")
    is_number = isinstance(zero_points, int | float | np.number)
    zeros = np.full(factors.shape, zero_points) if is_number else _read(name, "zero_points", zero_points).T
    for label, found in (("scales", factors), ("zero_points", zeros)):
        if found.shape != (wanted := (n, -(-k // encoding.group_size))):
            problem = f"{name}: `{label}` is {show(found.shape[::-1])}, and should be {show(wanted[::-1])}"
            raise ArgumentError(f"{problem}: a row for each group of {encoding.group_size}")
    moved = zeros.astype(np.float64) + offset
    if (moved.astype(np.float32) != moved).any():
        raise ArgumentError(
            f"{name}: some of `zero_points`{f', plus {offset},' * (offset > 0)} are no float32",
            "Give unsigned codes, and float32 zero points.",
        )
    unsigned = columns.astype(np.uint8) + np.uint8(offset)
    if (distinct := np.unique(moved)).size <= 1:
        return _packed(unsigned, factors, None, encoding._replace(zero=float(distinct.sum())), is_torch(codes))
    narrow = moved.astype(np.float16)
    stored = narrow if (narrow == moved).all() else moved.astype(np.float32)
    return _packed(unsigned, factors, stored, encoding._replace(zero=None), is_torch(codes))


@in_graph("packing")
def pack_gguf(tensor: Any, *, compute: str | None = None) -> PackedWeight:
    """Lays out a matrix of `gguf.GGUFReader(path).tensors` with no loss. Its rows in the file become columns."""
    kind, data = getattr(getattr(tensor, "tensor_type", None), "name", None), getattr(tensor, "data", None)
    if kind not in (*_GGUF_BITS, "F32", "F16", "BF16") or not isinstance(data, np.ndarray) or data.ndim != 2:
        found = (
            f"{tensor.name}, of type {kind} and {data.ndim} axes"
            if kind and data is not None
            else f"a {type(tensor).__name__}"
        )
        remedy = "For another type, pass the transpose of `gguf.dequantize`'s result to `ops.pack`."
        raise ArgumentError(
            f"pack_gguf: expected a GGUF matrix of type Q4_0, Q8_0, F32, F16 or BF16, got {found}", remedy
        )
    if kind not in _GGUF_BITS:
        return pack((data.view(ml_dtypes.bfloat16) if kind == "BF16" else data).T, compute=compute)
    bits = _GGUF_BITS[kind]
    blocks = data.reshape(len(data), -1, 2 + _GGUF_GROUP * bits // 8)  # A float16 scale, and then the codes.
    scales, stored = blocks[..., :2].copy().view(np.float16)[..., 0], blocks[..., 2:]
    codes = np.concatenate([stored & 15, stored >> 4], axis=-1) if bits == 4 else stored ^ 128
    encoding = _encoding("pack_gguf", bits, _GGUF_GROUP, compute, codes[0].size)._replace(zero=1 << bits - 1)
    return _packed(codes.reshape(len(data), -1), scales, None, encoding, False)


def _read(operator: str, name: str, matrix: Any) -> Array:
    try:
        found = to_host(matrix) if place_of(matrix) else host_view(matrix)
    except Unusable as what:
        raise ArgumentError(f"{operator}: `{name}`: expected an array, got {what}") from None
    if found.ndim != 2:
        raise ArgumentError(f"{operator}: `{name}` is {show(found.shape)}, and should be a matrix")
    return found


def _encoding(operator: str, bits: object, group_size: object, compute: object, k: int) -> Encoding:
    if not isinstance(bits, Integral) or bits not in (4, 8):
        raise ArgumentError(f"{operator}: `bits` is 4 or 8, not {bits!r}")
    compute = _checked_compute(operator, compute)
    if group_size is None or (isinstance(group_size, Integral) and int(group_size) >= max(k, 1)):
        return Encoding(int(bits), max(-(-k // 32), 1) * 32, compute=compute)
    if not isinstance(group_size, Integral) or int(group_size) < 1 or group_size % _GROUP_UNIT:
        problem = f"{operator}: `group_size` is a positive multiple of {_GROUP_UNIT}, or None, not {group_size!r}"
        raise ArgumentError(problem)
    return Encoding(int(bits), int(group_size), compute=compute)


def _checked_compute(operator: str, compute: object) -> str | None:
    if not isinstance(compute, str | None) or compute not in (None, "int8", "bfloat16"):
        raise ArgumentError(f'{operator}: `compute` is None, "int8" or "bfloat16", not {compute!r}')
    return compute


def _quantized(columns: Array, encoding: Encoding) -> tuple[Array, Array]:
    """A scale's sign gives the largest magnitude the lowest code. It is rounded up, so that nothing is clipped."""
    (n, k), size, half = columns.shape, encoding.group_size, 1 << encoding.bits - 1
    groups = _padded(columns.astype(np.float32), size).reshape(n, -1, size)
    if not np.isfinite(groups).all():
        raise ArgumentError("pack: `w` has an infinity or a NaN, which no code stands for", "Leave `bits` out.")
    above, below = groups.max(-1, initial=0), -groups.min(-1, initial=0)
    least = np.maximum(np.maximum(above, below) / half, np.minimum(above, below) / (half - 0.5))
    scales = ((abs(least).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32) * np.where(
        above > below, -1, 1
    ).astype(np.float32)
    steps = np.rint(groups / np.where(scales == 0, 1, scales)[..., None])
    return (steps.clip(-half, half - 1) + half).astype(np.uint8).reshape(n, -1)[:, :k], scales


def _packed(codes: Array, scales: Array, zeros: Array | None, encoding: Encoding, gives_tensors: bool) -> PackedWeight:
    """Each array has a row for each column."""
    arrays = (
        _as_words(_padded(codes, encoding.group_size), encoding),
        _in_panels(scales),
        zeros if zeros is None else _in_panels(zeros),
    )
    return PackedWeight(codes.shape[::-1], encoding, arrays, gives_tensors)


def _as_words(columns: Array, encoding: Encoding) -> Array:
    entries = np.ascontiguousarray(_padded(columns, _GROUP_UNIT))
    if encoding.bits == 4:
        runs = entries.reshape(len(entries), entries.shape[1] // 8, 2, 4)
        entries = (runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(entries), entries.shape[1] // 2)
    return _in_panels(entries.view(np.int32))


def _padded(rows: Array, unit: int) -> Array:
    return np.pad(rows, ((0, 0), (0, missing))) if (missing := -rows.shape[1] % unit) else rows


def _in_panels(columns: Array) -> Array:
    whole = _padded(columns.T, PANEL).T
    return _in_own_pages(whole.reshape(len(whole) // PANEL, PANEL, whole.shape[1]).swapaxes(1, 2))


def _in_own_pages(array: Array) -> Array:
    """A row-major copy. No vector straddles two cache lines, and it pins none of the heap that packing has used."""
    memory = mmap.mmap(-1, array.nbytes or 1, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # The kernel may have been built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    copy = np.ndarray(array.shape, array.dtype, memory)
    copy[...] = array
    return copy
