"""What an operator knows of a tensor while it plans a call, and how its kernel declares that tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import tilewright.language as T

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    """A kernel parameter's type. A name stands for a size that is read at each call."""

    shape: tuple[int | str, ...]
    dtype: str
    strides: tuple[int | str, ...] | None = None
    index_type: str = "int32"
    broadcast_axes: tuple[int, ...] = ()
    """The dynamic axes that have the size of a larger tensor's in some calls, and 1 in others."""

    @property
    def type(self) -> Any:
        def sizes(entries: tuple[int | str, ...]) -> list[Any]:
            return [T.dynamic(entry, self.index_type) if isinstance(entry, str) else entry for entry in entries]

        return T.Tensor(sizes(self.shape), self.dtype, strides=self.strides and sizes(self.strides))

    def broadcast(self, indices: Sequence[Any]) -> list[Any]:
        """The leading indices of the element that stands at these in a larger tensor."""

        def own(axis: int, index: Any) -> Any:
            if axis in self.broadcast_axes:
                return T.min(index, T.dynamic(str(self.shape[axis]), self.index_type) - 1)
            return 0 if self.shape[axis] == 1 else index

        return [own(axis, index) for axis, index in enumerate(indices)]

    def broadcasting(self, owner: str, axes: Iterable[int]) -> Parameter:
        """With sizes of its own on these axes. A batch of one does not show whether a larger batch would share it."""
        axes = tuple(axes)
        shape = tuple(f"{owner}_size{axis}" if axis in axes else size for axis, size in enumerate(self.shape))
        return replace(self, shape=shape, broadcast_axes=axes)

    def is_transposed(self) -> bool:
        return self.strides is not None and self.strides[-1] != 1 and self.shape[-1] != 1


@dataclass(frozen=True)
class Operand:
    """A view of an argument or a result. `is_staged` says that the kernel needs a contiguous stand-in for it."""

    name: str
    shape: Shape
    strides: Shape
    dtype: str
    is_staged: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return int(T.dtype(self.dtype).bits) // 8

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return not self.size or all(size == 1 or stride == wanted for size, stride, wanted in pairs)

    @property
    def is_column_major(self) -> bool:
        """Whether the elements of its matrices lie next to each other down the columns, and not along the rows."""
        (rows, columns), (down, along) = (1, 1, *self.shape)[-2:], (0, 0, *self.strides)[-2:]
        return rows > 1 and down == 1 and (columns == 1 or along != 1)

    def contiguous(self) -> Operand:
        return self if self.is_contiguous else self.staged()

    def staged(self) -> Operand:
        return replace(self, strides=row_major(self.shape), is_staged=True)

    def contiguous_along(self, *axes: int) -> Operand:
        """With unit stride along one of these axes."""
        return self if any(self.strides[axis] == 1 or self.shape[axis] == 1 for axis in axes) else self.contiguous()

    def can_view(self, shape: Shape) -> bool:
        return self._strides_as(shape) is not None

    def reshaped(self, *shape: int) -> Operand:
        strides = self._strides_as(shape)
        return self.staged().reshaped(*shape) if strides is None else replace(self, shape=shape, strides=strides)

    def with_rank(self, rank: int) -> Operand:
        """With more leading axes of size 1."""
        return self.reshaped(*(1,) * (rank - len(self.shape)), *self.shape)

    def as_rows(self) -> Operand:
        """A matrix with the last axis as its rows' elements."""
        return self.reshaped(math.prod(self.shape[:-1]), self.shape[-1])

    def as_vector(self) -> Operand:
        """All of its elements, contiguous."""
        return self.reshaped(self.size).contiguous()

    def _strides_as(self, shape: Shape) -> Shape | None:
        if self.is_contiguous:
            return row_major(shape)
        runs: list[list[int]] = []  # Innermost first: the size and stride of each group of axes that could be one.
        for size, stride in reversed([pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] > 1]):
            if runs and stride == math.prod(runs[-1]):
                runs[-1][0] *= size
            else:
                runs.append([size, stride])
        strides = []
        for size in reversed(shape):
            if size > 1 and runs[0][0] % size:
                return None
            strides.append(runs[0][1] if size > 1 else 0)
            if size > 1:
                runs[:1] = [[runs[0][0] // size, runs[0][1] * size]] if runs[0][0] > size else []
        return tuple(reversed(strides))

    def declared(self, names: Sequence[str | None] = ()) -> Parameter:
        """The leading axes that have names are dynamic. So are the strides other than 1, unless it is contiguous."""
        labels = [*names, *[None] * len(self.shape)]
        shape = tuple(label or size for label, size in zip(labels, self.shape, strict=False))
        if self.is_contiguous:
            return Parameter(shape, self.dtype)
        # A dynamic axis that happens to have one element must not be mistaken for the contiguous one.
        steps = zip(self.shape, self.strides, strict=True)
        units = [axis for axis, (size, stride) in enumerate(steps) if stride == 1 and size > 1]
        strides = (1 if axis in units else f"{self.name}_stride{axis}" for axis in range(len(shape)))
        return Parameter(shape, self.dtype, tuple(strides))

    def declared_strided(self, names: Sequence[str | None], packed_axes: int = 1) -> Parameter:
        """Like `declared`, but one type for an array and its slices, which some sizes happen to make contiguous.

        The strides of the last `packed_axes` axes are constant where they are row-major, and all others are dynamic.
        """
        packed, rank = row_major(self.shape), len(self.shape)

        def stride(axis: int) -> int | str:
            is_packed = self.strides[axis] == packed[axis] or self.shape[axis:] == (1,)
            return packed[axis] if axis >= rank - packed_axes and is_packed else f"{self.name}_stride{axis}"

        return replace(self.declared(names), strides=tuple(map(stride, range(rank))) or None)

    def declared_along(self, axis: int, names: Sequence[str | None]) -> Parameter:
        """Like `declared_strided`, where the one constant stride is that of a contiguous axis other than the last."""
        strides = list(self.declared_strided(names, packed_axes=0).strides or ())
        strides[axis] = 1
        return replace(self.declared(names), strides=tuple(strides))


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shapes(first: Shape, second: Shape) -> Shape | None:
    """None if they do not broadcast. Unlike NumPy's, it leaves PyTorch's symbolic sizes symbolic."""
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))[::-1]
    if not all(m == 1 or n == 1 or m == n for m, n in pairs):
        return None
    return tuple(n if m == 1 else m for m, n in pairs)


def show(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "a scalar"
