"""What a kernel's two native entries share: the CPython launcher, and the C function of an exported kernel.

Each reads its tensors into `View`s. From there on both bind the sizes, test the guards and pick a variant in one way.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.targets.host import abi
from tilewright.targets.host.abi import View
from tilewright.targets.host.guards import DISJOINT, Guards
from tilewright.targets.host.records import Record, write_frame
from tilewright.targets.host.signature import Signature
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.expressions import Evaluator
from tilewright.targets.llvm.values import Val


class NativeEntry:
    def __init__(self, code: Code, signature: Signature, guards: Guards) -> None:
        self.code, self.signature, self.guards = code, signature, guards
        self.views: dict[Buffer, Record] = {}
        self.values: dict[Var, Val] = {}
        self.present: dict[Buffer, Val] = {}
        """Whether each optional tensor was given."""

    def evaluate(self, expr: Expr) -> Val:
        return Evaluator(self.code, self.values)(expr)

    def has(self, tensor: Buffer) -> Val:
        return self.present.get(tensor, self.code.const(True, BOOL))

    def new_view(self, tensor: Buffer) -> Record:
        """That of an optional tensor starts as one that was not given."""
        code, rank = self.code, len(tensor.shape)
        view = self.views[tensor] = Record(View, code.stack(ctypes.sizeof(View) + 8 * rank))
        view["data"] = view["is_torch"] = 0
        if tensor in self.present:
            view["start"] = view["end"] = view["is_irregular"] = 0
            view["shape"] = view.at("strides")
            for axis in range(rank):
                code.store(code.const(0, INT64), view.at("strides").offset(8 * axis))
        return view

    def bind_sizes(self) -> None:
        """After this, any expression of the guards can be evaluated."""
        for tensor, measures in self.guards.measures.items():
            view, axes = self.views[tensor], range(len(tensor.shape))
            starts = (view["shape"], view.at("strides"))
            entries = (self.code.load(start.offset(8 * axis), INT64) for start in starts for axis in axes)
            found = [self.has(tensor), view["is_irregular"].ne(0), view["start"], view["end"], *entries]
            self.values.update(zip(measures.variables, found, strict=True))
        for size, value in self.guards.sizes:
            self.values[size] = self.evaluate(value)

    @contextmanager
    def when_overlapping(self) -> Iterator[Val]:
        """Gives `Guards.aliasing`, where that is not `DISJOINT`."""
        with self.code.when(self.evaluate(self.guards.may_overlap), likely=False):
            aliasing = self.evaluate(self.guards.aliasing)
            with self.code.when(aliasing.ne(DISJOINT)):
                yield aliasing

    def frame(self) -> Val:
        names = abi.entry_names(self.signature.function)
        return write_frame(self.code, [self.values[n] if isinstance(n, Var) else self.views[n]["data"] for n in names])


def measure(
    view: Record,
    data: Val,
    shape: Val,
    stride_of: Callable[[Val, Val], Val],
    rank: Val,
    size_shift: Val,
    is_written: Val,
) -> tuple[Val, Val]:
    """Fill in a view. Gives the bytes that the tensor spans unless it is empty, and whether it is.

    `stride_of(axis, extent)` counts elements, which have `1 << size_shift` bytes.
    """
    code = data.code
    size = code.const(1, INT64) << size_shift
    span, has_no_elements = code.variable(size), code.variable(code.const(False, BOOL))
    with code.count(rank) as axis:
        extent = code.load(shape.offset(axis, INT64), INT64)
        stride = stride_of(axis, extent)
        code.store(stride, view.at("strides").offset(axis, INT64))
        span.set(span.get() + (((extent - 1) * stride) << size_shift))
        has_no_elements.set(has_no_elements.get() | extent.eq(0))
    is_empty, is_irregular = has_no_elements.get(), code.variable((data.to(INT64) & size - 1).ne(0))
    with code.when(is_written):
        is_irregular.set(is_irregular.get() | _may_overlap_itself(rank, shape, view.at("strides")))
    view["data"], view["shape"], view["is_irregular"] = data, shape, (is_irregular.get() & ~is_empty).to(INT64)
    view["start"] = code.select(is_empty, 0, data.to(INT64))
    view["end"] = code.select(is_empty, 0, data.to(INT64) + span.get())
    return span.get(), is_empty


def _may_overlap_itself(rank: Val, shape: Val, strides: Val) -> Val:
    """Elements cannot share memory if each axis steps past all that the finer ones reach."""
    code = rank.code
    found, reach = code.variable(code.const(False, BOOL)), code.variable(code.const(0, INT64))
    with code.count(rank) as axis:
        extent, stride = (code.load(entries.offset(axis, INT64), INT64) for entries in (shape, strides))
        reach.set(code.const(0, INT64))
        with code.count(rank) as other:
            size, step = (code.load(entries.offset(other, INT64), INT64) for entries in (shape, strides))
            reach.set(reach.get() + code.select(other.ne(axis) & (step <= stride), (size - 1) * step, 0))
        found.set(found.get() | ((extent > 1) & (stride <= reach.get())))
    return found.get()
