"""Tensor maps: the 128 bytes that tell a tensor copy about an array and the box to move.

Their format on a GPU is not public, so this one is the simulator's own. As in CUDA, dimension 0 is the innermost.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.sim.arguments import Structure, whole_number
from tilewright.sim.program import Array, Fault
from tilewright.sim.ptx.types import TYPES, Type

SIZE = 128
RANKS = range(1, 6)
IM2COL_BITS = {3: 16, 4: 8, 5: 5}
"""By rank: the width of each of an im2col map's corners, which are signed, and of a copy's offsets, which are not."""

# What `tensormap.replace` calls each field, with its offset, its element's format and its length.
FIELDS = {
    "global_address": (0, "Q", 1),
    "global_stride": (8, "Q", 4),
    "global_dim": (40, "I", 5),
    "box_dim": (60, "I", 5),
    "element_stride": (80, "I", 5),
    "rank": (100, "I", 1),
    "elemtype": (104, "I", 1),
    "interleave_layout": (108, "I", 1),
    "swizzle_mode": (112, "I", 1),
    "fill_mode": (116, "I", 1),
}
_IS_IM2COL = 120
_CORNERS = 68  # An im2col box has two sizes, and its corners take the place of the other three.
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32")
_DRIVER_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32", "tf32", "tf32")
_NUMPY_ELEMENTS = {
    "int32": "s32",
    "int64": "s64",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
    "bfloat16": "bf16",
}
_SWIZZLES = (0, 32, 64, 128)


def swizzled(addresses: Array, span: int, first_row: int = 0) -> Array:
    """Permute the 16-byte chunks within each `span` bytes by the number of their 128-byte row."""
    return addresses ^ ((addresses >> 7) - first_row & span // 16 - 1) << 4 if span else addresses


@dataclass(frozen=True)
class TensorMap:
    type: Type
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the innermost dimension
    box: tuple[int, ...]  # for im2col: the channels of a pixel, and the pixels
    steps: tuple[int, ...]
    swizzle: int  # its span in bytes
    fills_with_nan: bool
    is_im2col: bool
    corners: tuple[tuple[int, int], ...]  # for im2col: the bounding box's, from the first and last pixel of W, H and D

    @classmethod
    def unpack(cls, data: bytes) -> TensorMap:
        """Raises ValueError with what is wrong."""
        fields = [struct.unpack_from(f"<{count}{code}", data, offset) for offset, code, count in FIELDS.values()]
        (address,), strides, sizes, box, steps, (rank,), (element,), (interleave,), (swizzle,), (fill,) = fields
        rank += 1
        if rank not in RANKS or element >= len(_ELEMENTS) or swizzle >= len(_SWIZZLES) or fill > 1:
            raise ValueError("its rank, element type, swizzle or fill mode is unknown")
        if interleave:
            raise ValueError("interleaved layouts are not simulated")
        is_im2col = bool(data[_IS_IM2COL])
        corners = tuple(struct.unpack_from("<2h", data, _CORNERS + 4 * n) for n in range((rank - 2) * is_im2col))
        shapes = sizes[:rank], strides[: rank - 1], box[: 2 if is_im2col else rank], steps[:rank]
        tensor = cls(TYPES[_ELEMENTS[element]], address, *shapes, _SWIZZLES[swizzle], bool(fill), is_im2col, corners)
        tensor._check()
        return tensor

    def _check(self) -> None:
        row, most = self.box[0] * self.type.size, (256, 1024) if self.is_im2col else (256,) * len(self.box)
        rules = {
            "its address must be a multiple of 16, and not null": self.address % 16 == 0 and 0 < self.address < 2**63,
            f"its sizes must be positive, not {self.sizes}": all(self.sizes),
            f"its strides must be multiples of 16 bytes, below 2⁴⁰, not {self.strides}": all(
                stride % 16 == 0 and stride < 2**40 for stride in self.strides
            ),
            f"its box's sizes must be from 1 to 256, or 1,024 im2col pixels, not {self.box}": all(
                1 <= size <= limit for size, limit in zip(self.box, most, strict=True)
            ),
            f"the bounding box with corners {self.corners} is empty": all(self._filter_bases()),
            f"its element strides must be from 1 to 8, not {self.steps}": all(1 <= step <= 8 for step in self.steps),
            f"its box's rows must be a multiple of 16 bytes, not {row}": row % 16 == 0,
            f"its box's rows of {row} bytes are longer than its swizzle": row <= (self.swizzle or row),
            "only floating-point elements can be filled with NaN": self.type.format or not self.fills_with_nan,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    def locate(self, start: Sequence[int], offsets: Sequence[int]) -> tuple[Array, Array]:
        """The address of each element of a box, in the order of shared memory, and whether it is inside the tensor."""
        addresses, inside = np.array(self.address), np.array(True)
        coordinates = self._column(start, offsets) if self.is_im2col else self._tile(start)
        for indices, size, stride in zip(coordinates, self.sizes, (self.type.size, *self.strides), strict=True):
            addresses, inside = addresses + indices * stride, inside & (indices >= 0) & (indices < size)
        return addresses.ravel(), inside.ravel()

    def _tile(self, start: Sequence[int]) -> Sequence[Array]:
        axes = zip(start, self.box, (1, *self.steps[1:]), strict=True)
        return np.ix_(*[np.arange(first, first + extent, step) for first, extent, step in axes][::-1])[::-1]

    def _column(self, start: Sequence[int], offsets: Sequence[int]) -> Sequence[Array]:
        """The filter's base walks the bounding box, W fastest, and on into the next image. Each pixel is at the offsets
        from it.
        """
        (channel, *base, image), bases = start, self._filter_bases()
        if any(at not in along for at, along in zip(base, bases, strict=True)):
            raise Fault(
                f"out-of-range access: the filter's base {tuple(base)} must be within the bounding box, "
                "a whole number of strides from its lower corner"
            )
        if max(offsets) >> (bits := IM2COL_BITS[len(start)]):
            raise Fault(f"out-of-range access: the im2col offsets {tuple(offsets)} must be below {1 << bits}")
        if self.steps[-1] != 1:
            raise Fault("an im2col map with a stride between images is not simulated")
        counts = [len(along) for along in bases]
        first = np.ravel_multi_index(
            [along.index(at) for at, along in zip(base, bases, strict=True)], counts, order="F"
        )
        images, pixels = np.divmod(first + np.arange(self.box[1])[:, None], math.prod(counts))
        places = zip(bases, np.unravel_index(pixels, counts, order="F"), offsets, strict=True)
        spatial = [along.start + along.step * number + offset for along, number, offset in places]
        return channel + np.arange(self.box[0]), *spatial, image + images

    def _filter_bases(self) -> list[range]:
        axes = zip(self.corners, self.sizes[1:], self.steps[1:], strict=False)
        return [range(lower, size + upper, max(step, 1)) for (lower, upper), size, step in axes]


def encode(
    data_type: int,
    address: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int = 0,
    swizzle: int = 0,
    l2_promotion: int = 0,
    fill: int = 0,
    corners: Sequence[Sequence[int]] | None = None,
) -> bytes:
    """`cuTensorMapEncodeTiled`, with the values of its enumerations. The rank is the number of sizes.

    With the lower and the upper `corners` it is `cuTensorMapEncodeIm2col`, and `box` is the channels and the pixels.
    """
    rank = whole_number("a tensor map's rank", len(sizes), RANKS[0] if corners is None else min(IM2COL_BITS), RANKS[-1])
    if (len(strides) + 1, len(element_strides)) != (rank, rank) or (corners is None and len(box) != rank):
        raise ArgumentError(f"a tensor map of rank {rank} needs {rank - 1} strides, and a box and steps of that rank")
    element = _ELEMENTS.index(_DRIVER_ELEMENTS[whole_number("the data type", data_type, 0, len(_DRIVER_ELEMENTS) - 1)])
    whole_number("the L2 promotion", l2_promotion, 0, 3)
    values = [address], strides, sizes, box, element_strides, [rank - 1], [element], [interleave], [swizzle], [fill]
    data = bytearray(SIZE)
    for (name, (offset, code, _)), field in zip(FIELDS.items(), values, strict=True):
        numbers = [whole_number(f"a tensor map's {name}", each, 0, 256 ** struct.calcsize(code) - 1) for each in field]
        struct.pack_into(f"<{len(numbers)}{code}", data, offset, *numbers)
    if corners is not None:
        if len(box) != 2 or [len(corner) for corner in corners] != [rank - 2] * 2:
            raise ArgumentError(f"an im2col map of rank {rank} needs a box of two sizes, and two corners of {rank - 2}")
        limit = 1 << IM2COL_BITS[rank] - 1
        numbers = [whole_number("a corner", n, -limit, limit - 1) for pair in zip(*corners, strict=True) for n in pair]
        struct.pack_into(f"<{len(numbers)}h", data, _CORNERS, *numbers)
        data[_IS_IM2COL] = 1
    try:
        TensorMap.unpack(bytes(data))
    except ValueError as error:
        raise ArgumentError(f"invalid tensor map: {error}") from None
    return bytes(data)


def tensor_map(
    array: Array,
    box: Sequence[int],
    *,
    swizzle: int = 0,
    element_strides: Sequence[int] | None = None,
    fill_with_nan: bool = False,
    im2col_corners: Sequence[Sequence[int]] | None = None,
) -> Structure:
    """An argument for a kernel's `CUtensorMap` parameter. `box` and `element_strides` follow the array's axes.

    `swizzle` is 0, 32, 64 or 128 bytes. Elements outside the array read as zero, or as NaN. An im2col map's box is
    (pixels, channels), and it has a lower and an upper corner along the axes between the first and the last.
    """
    if not isinstance(array, np.ndarray) or array.itemsize not in (1, 2, 4, 8) or not array.ndim:
        raise ArgumentError("a tensor map describes a NumPy array with elements of 1, 2, 4 or 8 bytes")
    if array.strides[-1] != array.itemsize:
        raise ArgumentError("the last axis of a tensor map's array must be contiguous")
    if swizzle not in _SWIZZLES:
        raise ArgumentError(f"swizzle must be one of {_SWIZZLES}, not {swizzle!r}")
    data_type = _DRIVER_ELEMENTS.index(_NUMPY_ELEMENTS.get(array.dtype.name, f"u{8 * array.itemsize}"))
    steps = [1] * array.ndim if element_strides is None else element_strides
    shapes = (np.atleast_1d(each).tolist()[::-1] for each in (array.shape, array.strides[:-1], box, steps))
    sizes, strides, box, steps = shapes
    mode = _SWIZZLES.index(swizzle)
    corners = None if im2col_corners is None else [np.atleast_1d(each).tolist()[::-1] for each in im2col_corners]
    data = encode(data_type, array.ctypes.data, sizes, strides, box, steps, 0, mode, 0, fill_with_nan, corners)
    return Structure(data, (array,))
