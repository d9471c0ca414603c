"""Forms the kernel that stores one tensor, from all that it depends on and that has no memory yet.

A kernel has one space of axes. It may reduce along its columns, several times over, or else finish one GEMM or
convolution. Whatever does not fit that, or would be computed again and again, must be stored first. The kernel also
stores the tensors on its way that something else wants.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from tilewright.ops.tiles import GpuTraits
from tilewright.torch.backend import loops
from tilewright.torch.backend.functions import COSTLY, is_float
from tilewright.torch.backend.indexing import (
    ZERO,
    Axis,
    Index,
    Indices,
    Quotient,
    Shape,
    dense_strides,
    each_position,
    exact_quotient,
    hint,
    offset_of,
    product,
    reshaped,
)
from tilewright.torch.backend.tensors import (
    Apply,
    Load,
    Memory,
    Position,
    Product,
    Reduce,
    Step,
    Tensor,
    View,
)

_LOAD_COST, _COSTLY_COST = 2, 8
"""In operations such as a sum."""
_CHEAP_FOR_ANOTHER_KERNEL, _CHEAP_TO_REPEAT = 4, 8
_MOST_READS = 32
"""Of one tensor at different places. Each level of a stencil multiplies them."""


class StoreFirst(Exception):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Store(NamedTuple):
    tensor: Tensor
    target: Load
    step: int


class Reading:
    """The steps that compute each element of a tensor."""

    def __init__(self, root: Tensor) -> None:
        self.root, self.steps, self.costs = root, list[Step](), list[float]()
        self.rows = [Axis(dim, size) for dim, size in enumerate(root.shape) if size != 1]
        self.columns: list[Axis] = []
        """The axes that it reduces, if any."""
        self.reads: dict[Tensor, dict[Indices, int]] = defaultdict(dict)
        """The tensors that it computes."""
        self.misfits: list[Tensor] = []
        """The reductions that are not along its columns."""
        self._numbers: dict[Step, int] = {}
        self._open: list[Tensor] = []
        self.result = self.read(root, each_position(root.shape))

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.costs.append(self._cost(step))
            self.steps.append(step)
        return self._numbers[step]

    def _cost(self, step: Step) -> float:
        if not isinstance(step, Apply):
            return math.inf if isinstance(step, Reduce | Product) else _LOAD_COST * isinstance(step, Load)
        before = sum(self.costs[operand] for operand in set(step.operands))
        return before + (_COSTLY_COST if step.function in COSTLY else bool(before) or is_float(step.dtype))

    def read(self, tensor: Tensor, at: Indices) -> int:
        if tensor.memory:
            return self.add(Load(tensor.memory, offset_of(at, tensor.memory.strides)))
        assert tensor.element
        if at not in (known := self.reads[tensor]):
            if len(known) == _MOST_READS and not tensor.base.memory:
                raise StoreFirst(tensor.base)
            self._open.append(tensor)
            known[at] = tensor.element(self, at)
            self._open.pop()
        return known[at]

    def reduce(self, kind: str, source: Tensor, at: Indices, dims: Sequence[int]) -> int:
        tensor, sizes = self._open[-1], tuple(source.shape[dim] for dim in dims)
        used = set[Axis]().union(*(index.axes for index in at))
        if not self.columns:
            unused, first = [axis for axis in self.rows if axis not in used], len(self.root.shape)
            self.columns = unused or [Axis(first + n, size) for n, size in enumerate(sizes) if size != 1]
            self.rows = [axis for axis in self.rows if axis in used]
        extents = tuple(axis.extent for axis in self.columns)
        is_repeated = hint(tensor.count) < hint(product(axis.extent for axis in self.rows))
        if used != set(self.rows) or product(extents) != product(sizes) or is_repeated:
            self.misfits.append(tensor)
            return self.add(Reduce(kind, (), source.dtype))  # The reading goes on only to find what follows it.
        along = dict(zip(dims, reshaped(list(map(Index.along, self.columns)), extents, sizes), strict=True))
        operand = self.read(source, tuple(along.get(dim, index) for dim, index in enumerate(at)))
        return self.add(Reduce(kind, (operand,), source.dtype))

    def as_view(self) -> View | None:
        """The root, if strides can pick it out of some memory."""
        load = self.steps[self.result]
        if not isinstance(load, Load) or not load.offset.is_linear or any(hint(n) < 0 for _, n in load.offset.terms):
            return None
        shape = self.root.shape
        strides = (load.offset.factor(Axis(dim, size)) for dim, size in enumerate(shape))
        usual = dense_strides(shape)
        found = tuple(usual[dim] if shape[dim] == 1 else stride for dim, stride in enumerate(strides))
        return View(load.memory, shape, found, load.offset.constant)


class Fusion(Reading):
    """All that one kernel computes and stores."""

    def __init__(self, root: Tensor, gpu: GpuTraits | None) -> None:
        super().__init__(root)
        self.computed = sorted(self.reads, key=lambda tensor: tensor.number)
        self.product = next((tensor for tensor in self.computed if tensor.factors), None)
        self._refuse_misfits()
        if not self.product and not gpu:
            self._split_axes()
        self.stores = self._choose_stores()
        self._merge_axes()
        self._refuse_divided_columns()
        self.loops = None if self.product else loops.choose(gpu, self.rows, self.columns, self._offsets())

    # What must be stored first.

    def _refuse_misfits(self) -> None:
        if self.misfits:
            raise StoreFirst(self._with_epilogue(self.misfits[0]))
        if self.product and not self._can_finish_product():
            raise StoreFirst(self._with_epilogue(self.product))
        rows, columns = (hint(product(axis.extent for axis in axes)) for axes in (self.rows, self.columns))
        for tensor in reversed(self.computed):
            for at, step in self.reads[tensor].items():
                is_per_row = set(self.columns).isdisjoint(axis for index in at for axis in index.axes)
                times = len(self.reads[tensor]) * rows * (1 if is_per_row else columns)
                if times > hint(tensor.count) and not tensor.is_view and self.costs[step] > _CHEAP_TO_REPEAT:
                    raise StoreFirst(tensor)

    def _can_finish_product(self) -> bool:
        """Whether its elements and the kernel's correspond one to one."""
        assert self.product
        reads = self.reads[self.product]
        if self.columns or len(reads) > 1 or sum(bool(tensor.factors) for tensor in self.computed) > 1:
            return False
        ((at, _),) = reads.items()
        coordinates = [index for index in self.coordinates if index.axes]
        is_whole = _is_inside(at, self.product.shape) and self.product.count == self.root.count
        is_dense = all(index.covers(product(axis.extent for axis in index.axes)) for index in coordinates)
        axes = [axis for index in coordinates for axis in index.axes]
        return is_whole and is_dense and len(axes) == len(self.rows) == len(set(axes))

    @property
    def coordinates(self) -> Indices:
        return next(step.at for step in self.steps if isinstance(step, Product))

    def _refuse_divided_columns(self) -> None:
        if self.product and len(self.coordinates[-1].axes) > 1 and self.root is not self.product:
            raise StoreFirst(self._with_epilogue(self.product))  # Each lane would divide its column.

    def _with_epilogue(self, start: Tensor) -> Tensor:
        """The last tensor of as many elements through which everything passes from `start` to the root.

        It stops short of whatever needs another product or reduction too.
        """
        found, reached = start, {start}
        for tensor in self.computed:
            if reached.isdisjoint(tensor.inputs):
                continue
            others = (step for x in tensor.inputs if x not in reached for step in self.reads.get(x, {}).values())
            if tensor is self.root or tensor.count != start.count or math.inf in (self.costs[step] for step in others):
                break
            reached.add(tensor)
            leaving = {x for x in reached for user in x.users if user in self.reads and user not in reached}
            if leaving <= {tensor} and not tensor.is_view:
                found = tensor
        return found

    # What it stores.

    def _choose_stores(self) -> list[Store]:
        stores = {self.root: self._store(self.root)}

        def is_wanted(tensor: Tensor) -> bool:
            """Whether some later kernel or call needs its elements."""
            return not tensor.memory and tensor not in stores and has_later_use(tensor)

        @cache  # Its users have been decided by the time that it is asked.
        def has_later_use(tensor: Tensor) -> bool:
            is_new = not tensor.was_read and tensor not in self.reads
            return is_new or tensor.demands > 0 or any(map(is_wanted, tensor.users))

        for tensor in reversed(self.computed):
            if not tensor.is_view and len(self.reads[tensor]) == 1 and is_wanted(tensor):
                store = self._store(tensor)
                if self._is_worth_storing(store) and self._covers(store):
                    stores[tensor] = store
        return list(stores.values())

    def _is_worth_storing(self, store: Store) -> bool:
        if store.tensor.is_demanded and (store.tensor.needs_eager_strides or self.costs[store.step] > _LOAD_COST):
            return True
        return self.costs[store.step] > _CHEAP_FOR_ANOTHER_KERNEL

    def _covers(self, store: Store) -> bool:
        (at,), offset = self.reads[store.tensor], store.target.offset
        is_written_once = offset.axes in ({*self.rows}, {*self.rows, *self.columns})
        return is_written_once and offset.covers(store.tensor.count) and _is_inside(at, store.tensor.shape)

    def _store(self, tensor: Tensor) -> Store:
        ((at, step),) = self.reads[tensor].items()
        memory = Memory(tensor.shape, self._strides(tensor, at), tensor.dtype)
        return Store(tensor, Load(memory, offset_of(at, memory.strides)), step)

    def _strides(self, tensor: Tensor, at: Indices) -> Shape:
        if tensor.eager_strides and tensor.needs_eager_strides:
            return tensor.eager_strides
        strides = self._inherited_strides(tensor, at)
        offsets = (offset_of(view.in_base(each_position(view.shape)), strides) for view in tensor.reshapes)
        if tensor.eager_strides and not self.product and not all(offset.is_linear for offset in offsets):
            return tensor.eager_strides
        return strides

    def _inherited_strides(self, tensor: Tensor, at: Indices) -> Shape:
        """Those of what it is made from, so that an image stays channels-last."""
        axes = set[Axis]().union(*(index.axes for index in at))
        if self.product:
            order = [axis for index in self.coordinates for axis in index.outermost_first]
        else:
            models = (offset for offset in self._loaded() if offset.is_linear and axes <= offset.axes)
            order = next(models, ZERO).outermost_first
        if not axes <= set(order):
            return dense_strides(tensor.shape)
        places = [min(map(order.index, index.axes), default=-1) for index in at]
        strides = dense_strides(tensor.shape, sorted(range(len(at)), key=places.__getitem__))
        return strides if offset_of(at, strides).is_linear else dense_strides(tensor.shape)

    # Its axes.

    def _loaded(self) -> Iterator[Index]:
        return (step.offset for step in self.steps if isinstance(step, Load))

    def _offsets(self) -> list[Index]:
        return [*(store.target.offset for store in self.stores), *self._loaded()]

    def _split_axes(self) -> None:
        """Makes two rows of one that a reshape divides, so that a CPU's vectors need not be gathered.

        Only a load that uses every axis counts: a split shortens the runs of all the others.
        """
        whole = (offset for offset in self._loaded() if offset.axes == {*self.rows, *self.columns})
        atoms = (atom for offset in whole for part in offset.parts() for atom, _ in part.terms)
        quotients = [atom for atom in atoms if isinstance(atom, Quotient)]
        for axis, quotient in itertools.product(self.rows, quotients):
            if quotient.dividend == Index.along(axis) and (count := exact_quotient(axis.extent, quotient.divisor)):
                unused = 1 + max(other.number for other in (*self.rows, *self.columns))
                outer, inner = Axis(axis.number, count), Axis(unused, quotient.divisor)
                self._substitute(new := {axis: Index.along(outer) * inner.extent + Index.along(inner)})
                self.reads = {
                    tensor: {tuple(index.substituted(new) for index in at): step for at, step in known.items()}
                    for tensor, known in self.reads.items()
                }
                return self._split_axes()
        return None

    def _merge_axes(self) -> None:
        """Makes one axis of two, wherever every index runs through them as through one."""
        others = [*(step.index for step in self.steps if isinstance(step, Position))]
        indices = [*self._offsets(), *others, *(self.coordinates if self.product else ())]
        parts = [part for index in indices for part in index.parts()]
        for axes in (self.rows, self.columns):
            for outer, inner in itertools.permutations(axes, 2):
                if all(part.factor(outer) == product((part.factor(inner), inner.extent)) for part in parts):
                    merged = Axis(inner.number, product((outer.extent, inner.extent)))
                    self._substitute(new := {outer: ZERO, inner: Index.along(merged)})
                    self.stores = [store._replace(target=_substituted(store.target, new)) for store in self.stores]
                    return self._merge_axes()
        return None

    def _substitute(self, new: Mapping[Axis, Index]) -> None:
        self.rows, self.columns = (
            [part for axis in axes for part in Index.along(axis).substituted(new).outermost_first]
            for axes in (self.rows, self.columns)
        )
        self.steps = [_substituted(step, new) for step in self.steps]


def _substituted(step: Step, new: Mapping[Axis, Index]) -> Any:
    match step:
        case Load():
            return replace(step, offset=step.offset.substituted(new))
        case Position():
            return Position(step.index.substituted(new))
        case Product():
            return Product(tuple(index.substituted(new) for index in step.at))
    return step


def _is_inside(at: Indices, shape: Shape) -> bool:
    """Only padding reads outside a tensor. What has been divided is not judged, as the whole offset will be."""
    return all(not index.is_linear or index.is_within(size) for index, size in zip(at, shape, strict=True))
