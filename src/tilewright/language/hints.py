"""Hints. None changes what a kernel computes, but for fast math, and a layout that says which thread has an element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, as_static_int, describe
from tilewright.ir import build
from tilewright.ir.expressions import Expr
from tilewright.ir.operators import Op
from tilewright.ir.statements import ScheduleBarrier

_MAX_REPLICAS = 1024  # No GPU has more threads in a block.


@dataclass
class Layout:
    """Where a GPU should put each element of a shared tile."""

    shape: Sequence[Any]
    forward_fn: Callable[..., Any]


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
        self.shape, self._thread_of, self._replicas = shape, thread_of, as_static_int(replicate, "`replicate`")
        if not 1 <= self._replicas <= _MAX_REPLICAS:
            raise CompileError(f"T.Fragment's `replicate` is from 1 to {_MAX_REPLICAS}, not {replicate}")

    def holds(self, position: Sequence[Expr], thread: Expr) -> Expr:
        def any_of(replicas: range) -> Expr:
            if (half := len(replicas) // 2) > 0:
                return build.apply(Op.OR, any_of(replicas[:half]), any_of(replicas[half:]))
            owner = self._thread_of(*map(Value.index, position), *([replicas[0]] if self._replicas > 1 else []))
            first = owner[0] if isinstance(owner, tuple | list) and owner else owner
            return build.equal(as_index(first, "a layout's thread"), thread)

        return any_of(range(self._replicas))


def annotate_layout(layout_map: Mapping[WholeBuffer, object]) -> None:
    """A `T.Fragment` says which thread holds each element of its buffer. Other layouts are hints."""
    if not isinstance(layout_map, Mapping):
        raise CompileError(f"T.annotate_layout takes a dict of buffers and layouts, not {describe(layout_map)}")
    for buffer, layout in layout_map.items():
        if not isinstance(buffer, WholeBuffer):
            raise CompileError(f"T.annotate_layout takes buffers as keys, not {describe(buffer)}")
        if isinstance(layout, Fragment):
            tracer().annotations.owners[buffer.buffer] = layout.holds


def annotate_pass_configs(configs: Mapping[str, object]) -> None:
    """`{"tl.enable_fast_math": True}` lets a GPU approximate throughout the function. Other keys are hints."""
    if not isinstance(configs, Mapping):
        raise CompileError(f"T.annotate_pass_configs takes a dict, not {describe(configs)}")
    tracer().fast_math |= bool(configs.get("tl.enable_fast_math"))


def schedule_barrier() -> None:
    """On an AMD GPU, no instruction is moved across this point. It is no barrier between threads."""
    tracer().emit(ScheduleBarrier())


def _hint(*args: object, **keywords: object) -> None:
    """A hint for a GPU's code generator."""


use_swizzle = assume = annotate_l2_hit_ratio = annotate_min_blocks_per_sm = annotate_compile_flags = _hint
no_set_max_nreg = disable_warp_group_reg_alloc = annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = _hint
func_attr = _hint
annotate_restrict_buffers = _hint  # Every call checks for overlap anyway.
