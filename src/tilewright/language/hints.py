"""Hints. None changes what a kernel computes, but for fast math, and a layout that says which thread has an element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, describe
from tilewright.ir import build
from tilewright.ir.expressions import Expr
from tilewright.ir.operators import Op
from tilewright.ir.statements import ScheduleBarrier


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
        thread_of: Any = (lambda *indices: forward_fn(*indices)[0]) if forward_fn else forward_thread_fn
        if thread_of is None:
            raise CompileError("T.Fragment needs `forward_fn` or `forward_thread_fn`")
        self.shape, self._thread_of, self._replicas = shape, thread_of, replicate

    def holds(self, position: Sequence[Expr], thread: Expr) -> Expr:
        condition: Expr = build.FALSE
        for replica in range(self._replicas):
            owner = self._thread_of(*map(Value.index, position), *[replica] * (self._replicas > 1))
            condition = build.apply(Op.OR, condition, build.equal(as_index(owner, "a layout's thread"), thread))
        return condition


def annotate_layout(layout_map: Mapping[WholeBuffer, object]) -> None:
    for buffer, layout in layout_map.items():
        if not isinstance(buffer, WholeBuffer):
            raise CompileError(f"T.annotate_layout takes buffers as keys, not {describe(buffer)}")
        if isinstance(layout, Fragment):
            tracer().owners[buffer.buffer] = layout.holds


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
set_max_nreg = inc_max_nreg = dec_max_nreg = no_set_max_nreg = disable_warp_group_reg_alloc = _hint
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = func_attr = _hint
annotate_restrict_buffers = _hint  # Every call checks for overlap anyway.
