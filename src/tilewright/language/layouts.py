"""Layouts. Indexing is logical whatever they say, so only which thread holds a fragment's element can be observed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, as_static_int, describe
from tilewright.ir import build
from tilewright.ir.expressions import Expr
from tilewright.ir.operators import Op

_MAX_REPLICAS = 1024  # No GPU has more threads in a block.


def _several(result: object) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


@dataclass(eq=False)
class Layout:
    """Where a GPU should put each element of a shared tile."""

    shape: Sequence[Any]
    forward_fn: Callable[..., Any]

    def get_input_shape(self) -> tuple[Any, ...]:
        return tuple(self.shape)

    def map_forward_index(self, indices: Sequence[object]) -> tuple[Any, ...]:
        return _several(self.forward_fn(*indices))


def make_mma_swizzle_layout(shared_buf: WholeBuffer, is_smooth: bool = False) -> Layout:
    """A hint: the compiler chooses each shared tile's swizzle itself."""
    return Layout(getattr(shared_buf, "shape", ()), lambda *indices: indices)


class Fragment:
    """Which thread holds each element: `forward_thread_fn`, or the first result of `forward_fn`, of its indices.

    With `replicate` above 1 the function also takes the replica's number.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        thread_of = forward_thread_fn if forward_fn is None else forward_fn
        if not callable(thread_of):
            raise CompileError("T.Fragment needs a function as `forward_fn` or `forward_thread_fn`")
        self.shape, self._thread_of, self.replicate_size = shape, thread_of, as_static_int(replicate, "`replicate`")
        if not 1 <= self.replicate_size <= _MAX_REPLICAS:
            raise CompileError(f"T.Fragment's `replicate` is from 1 to {_MAX_REPLICAS}, not {replicate}")

    def _thread(self, indices: Sequence[object], replica: object = 0) -> Any:
        results = _several(self._thread_of(*indices, *([replica] if self.replicate_size > 1 else [])))
        return results[0] if results else None

    def holds(self, position: Sequence[Expr], thread: Expr) -> Expr:
        owners = (self._thread([*map(Value.index, position)], replica) for replica in range(self.replicate_size))
        matches = [build.equal(as_index(owner, "a layout's thread"), thread) for owner in owners]
        return build.balanced(Op.OR, matches, build.FALSE)

    def get_input_shape(self) -> tuple[Any, ...]:
        return tuple(self.shape)

    def map_forward_thread(self, indices: Sequence[object]) -> tuple[Any]:
        return (self._thread(indices),)

    def get_thread_size(self) -> int:
        elements = product(*map(range, self.shape), range(self.replicate_size))
        return 1 + max(int(self._thread(indices, replica)) for *indices, replica in elements)

    def replicate(self, replicate: int) -> Fragment:
        """The same layout again in each of so many groups of threads."""
        threads, own = self.get_thread_size(), self.replicate_size

        def thread_of(*indices: Any) -> Any:
            return indices[-1] // own * threads + self._thread(indices[:-1], indices[-1] % own)

        return self if replicate == 1 else Fragment(self.shape, thread_of, replicate=own * replicate)

    def repeat(self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:
        """This layout tiled along each axis: over the same threads or, with `repeat_on_thread`, over further ones."""
        threads = self.get_thread_size() if repeat_on_thread else 0
        faster = [repeats[axis + 1 :] if lower_dim_first else repeats[:axis] for axis in range(len(repeats))]

        def thread_of(*indices: Any) -> Any:
            axes = list(zip(indices, self.shape, faster, strict=False))
            tile = sum(index // size * math.prod(others) for index, size, others in axes)
            return tile * threads + self._thread([index % size for index, size, _ in axes], *indices[len(axes) :])

        shape = [size * count for size, count in zip(self.shape, repeats, strict=True)]
        return Fragment(shape, thread_of, replicate=self.replicate_size)


def PartialFragment(
    shape: Sequence[Any],
    forward_fn: Callable[..., Any] | None = None,
    forward_thread_fn: Callable[..., Any] | None = None,
    replicate: int = 1,
    forward_index_fn: Callable[..., Any] | None = None,
    combine: object = None,
) -> Layout:
    """A hint at where a reducer's partial results should lie. They cannot be observed."""
    return Layout(shape, lambda *indices: indices)


def annotate_layout(layout_map: Mapping[WholeBuffer, object]) -> None:
    """A `T.Fragment` says which thread holds each element of its buffer. Other layouts are hints."""
    if not isinstance(layout_map, Mapping):
        raise CompileError(f"T.annotate_layout takes a dict of buffers and layouts, not {describe(layout_map)}")
    for buffer, layout in layout_map.items():
        if not isinstance(buffer, WholeBuffer):
            raise CompileError(f"T.annotate_layout takes buffers as keys, not {describe(buffer)}")
        if isinstance(layout, Fragment):
            tracer().annotations.owners[buffer.storage] = layout.holds
