"""Buffers as the user holds them, and what subscripting them gives: elements and slices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tilewright.analysis.simplify import simplify
from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.dtypes import dtype as _dtype
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import StaticInt, Value, as_index, as_static_int, binary, describe, is_scalar
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expressions import Buffer, Const, Expr, Load, static_value
from tilewright.ir.operators import Op
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Region, Store

if TYPE_CHECKING:
    from tilewright.frontend.pointers import Pointer

_MAX_VECTOR_MOVE = 256
_SCOPES = {
    "global": "global",
    "shared": "shared.dyn",
    "fragment": "local.fragment",
    "local": "local",
    "var": "local.var",
}


class Element(Value):
    """`buffer[i, j]`: a value, and also a place, for `T.copy`, atomics and `T.Ref`."""

    def __init__(self, whole: WholeBuffer, indices: tuple[Expr, ...]) -> None:
        super().__init__(whole.load(indices))
        self.whole, self.storage, self.origin = whole, whole.storage, indices
        self.is_vector = whole.dtype.is_vector

    @property
    def dtype(self) -> dtype:
        return self.whole.dtype if self.whole.dtype.width > 4 else super().dtype

    @property
    def buffer(self) -> WholeBuffer:
        return self.whole

    @property
    def indices(self) -> tuple[int | Value, ...]:
        return tuple(map(_index_value, self.origin))

    def freeze(self, name: str = "t") -> None:
        self.origin = tracer().freeze(*self.origin)
        if self.expr.loads:
            self.expr = self.whole.load(self.origin)
        super().freeze(name)

    def __getitem__(self, subscript: object) -> Element:
        """Older programs write `v[0]` for a variable."""
        if self.storage.space != "var" or subscript != 0:
            raise CompileError(
                f"`{self}` is a scalar, and cannot be subscripted", "Give every index at once: `x[i, j]`."
            )
        return Element(self.whole, ())

    __iter__ = None

    def place(self) -> Element:
        """This element, now known not to be wanted for its value."""
        tracer().forget(self)
        return self

    def store(self, value: object) -> None:
        self.whole.store(self.place().origin, value)


class Loaded(Value):
    """An element's value under a name. The name also serves where only a place makes sense, as for a copy's origin."""

    def __init__(self, element: Element) -> None:
        super().__init__(element.expr)
        self.element = element


def as_place(thing: Any) -> Any:
    return thing.element if isinstance(thing, Loaded) else thing


def _in_place(op: Op) -> Callable[[Variable, object], Variable]:
    def update(self: Variable, other: object) -> Variable:
        self.store(binary(op, self, other))
        return self

    return update


class Variable(Element):
    """An element that assignment to its name stores to: a `T.alloc_var`, or a macro's `T.Ref` parameter."""

    is_named = False

    def __init__(self, whole: WholeBuffer, indices: tuple[Expr, ...]) -> None:
        super().__init__(whole, indices)
        self.place()

    def current(self) -> Element:
        return Element(self.whole, self.origin)

    def __setitem__(self, subscript: object, value: object) -> None:
        self[subscript].store(value)

    # For plain helpers, whose assignments are not rewritten.
    __iadd__, __isub__, __imul__ = _in_place(Op.ADD), _in_place(Op.SUB), _in_place(Op.MUL)


class _Array:
    """What whole buffers and slices share: a region, and no arithmetic."""

    __array_ufunc__ = None
    scalar_remedy = "There is no array arithmetic: work on elements, inside `for i, j in T.Parallel(...)`."

    whole: WholeBuffer
    box: Region

    @property
    def name(self) -> str:
        return self.box.buffer.name

    @property
    def dtype(self) -> dtype:
        return self.whole.element_dtype

    @property
    def shape(self) -> tuple[int | Value, ...]:
        return tuple(map(size_value, self.box.extents))

    def elements(self) -> list[Element]:
        """Each element of a box that has one axis, of constant length."""
        positions = map(build.index, range(static_value(self.box.shape[0]) or 0))
        return [Element(self.whole, indices_in(self, self.box, [position])) for position in positions]

    def same_as(self, other: object) -> bool:
        return self is other

    is_, id_ = same_as, property(id)

    def script(self, **printing: object) -> str:
        return repr(self)

    def show(self, style: object = None, black_format: object = None, **printing: object) -> None:
        print(self.script())

    def _refuse_arithmetic(self, *_: object) -> NoReturn:
        raise CompileError(f"{self!r} is not a scalar", self.scalar_remedy)

    if not TYPE_CHECKING:  # The type checker would take every misspelt attribute for this one.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a buffer has no `.{name}`; it has `.shape` and `.dtype`, and T's functions take it")

    def __eq__(self, other: object) -> bool:
        return self._refuse_arithmetic() if is_scalar(other) else self is other

    __hash__ = object.__hash__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_arithmetic
    __neg__ = __abs__ = __lt__ = __gt__ = __le__ = __ge__ = __matmul__ = __iter__ = _refuse_arithmetic


class Range(NamedTuple):
    """A slice's first index and length along one axis of its buffer."""

    min: int | Value
    extent: int | Value


class Slice(_Array):
    """`buffer[i, a:b]` or `buffer[i, a:b:step]`: an operand for tile operations.

    `steps` has those that are not 1, by the buffer's axis. `box` then gives the first element and the counts.
    """

    def __init__(self, whole: WholeBuffer, box: Region, steps: Mapping[int, int]) -> None:
        self.whole, self.box, self.steps = whole, box, steps

    @property
    def buffer(self) -> WholeBuffer:
        return self.whole

    @property
    def region(self) -> tuple[Range, ...]:
        """A range for each axis of the buffer. One that a scalar index picks has extent 1."""
        if self.steps:
            raise CompileError(f"{self!r} has a step, which `.region` cannot describe", "Use its `.shape`.")
        return tuple(map(Range, map(_index_value, self.box.origin), map(_index_value, self.box.extents)))

    def __repr__(self) -> str:
        return f"a {_sized(self.box.shape)} slice of {self.name}"

    __bool__ = _Array._refuse_arithmetic

    @property
    def vector_length(self) -> int | None:
        """The number of elements, if they lie along one axis and are few enough to be moved one by one."""
        length = static_value(self.box.shape[0]) if len(self.box.shape) == 1 else None
        return length if length is not None and length <= _MAX_VECTOR_MOVE else None

    def assign(self, source: object) -> None:
        from tilewright.frontend.vectors import lanes_of, vector_type

        length, values = self.vector_length, source
        if isinstance(source, _Array):
            if length is None or source.box.shape != self.box.shape:
                remedy = f"Use equal slices of one axis, of a constant length up to {_MAX_VECTOR_MOVE}; or T.copy."
                raise CompileError(f"cannot assign {source!r} to {self!r}", remedy)
            values = source.elements()
        elif kind := vector_type(source):
            values = lanes_of(source, kind.lanes)
        if not isinstance(values, list | tuple) or len(values) != length:
            remedy = "Use T.fill for a scalar, or T.copy. A vector or a list needs a slice of its own length."
            raise CompileError(f"cannot assign {describe(source)} to {self!r}", remedy)
        for position, value in enumerate(values):
            self.whole.store(indices_in(self, self.box, [build.index(position)]), value)


class WholeBuffer(_Array):
    """A tensor parameter or a tile. `storage` is its buffer in the IR: kernels tell a slice by its `.buffer`."""

    READ, WRITE = 1, 2
    axis_separators, buffer_type, data_alignment, offset_factor, span = (), 1, 1, 1, None
    """As TVM describes a plain buffer of which nothing is assumed."""
    is_indirect = False
    """Whether its elements are those of another buffer, which `resolved` finds. No tile operation may name it."""
    offset: Expr = build.ZERO

    def __init__(self, buffer: Buffer, element_dtype: dtype | None = None) -> None:
        self.storage, self.whole, self.box = buffer, self, Region.whole(buffer)
        self.element_dtype = element_dtype or dtype(buffer.dtype)
        self.given_strides = buffer.strides

    @property
    def strides(self) -> tuple[int | Value, ...]:
        return tuple(map(size_value, self.given_strides or build.row_major_strides(self.box.shape)))

    @property
    def data(self) -> WholeBuffer:
        """For `T.Tensor(shape, dtype, x.data)`, an older spelling of a view."""
        return self

    def access_ptr(
        self,
        access_mask: str | int,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: object = 0,
        extent: object = None,
    ) -> Pointer:
        """A pointer to the element at a flat, row-major `offset`."""
        from tilewright.frontend.pointers import as_pointer, check_access_type

        check_access_type("access_ptr", access_mask)
        return as_pointer("access_ptr", self).advanced(as_index(offset, "a pointer's `offset`"))

    @property
    def elem_offset(self) -> int | Value:
        return _index_value(self.offset)

    def scope(self) -> str:
        return _SCOPES[self.storage.space]

    def offset_of(self, indices: Sequence[object]) -> tuple[Any]:
        """An element's distance from the start of the memory, in a tuple."""
        steps: Sequence[Any] = self.strides
        return (sum((index * step for index, step in zip(indices, steps, strict=True)), self.elem_offset),)

    def get_flattened_buffer(self) -> WholeBuffer:
        from tilewright.frontend.views import view

        return view(self, Value(build.product(self.box.shape)))

    def vload(self, begin: object, dtype: object = None, predicate: object = None) -> Any:
        """The element at an index, or with a vector `dtype`, the run of them that starts there."""
        kind = self.dtype if dtype is None else _dtype(dtype)
        loaded = self[self._run(begin, kind.lanes // self.dtype.lanes, predicate)]
        return loaded if kind == self.dtype else kind(loaded)

    def vstore(self, begin: object, value: Any, predicate: object = None) -> None:
        lanes = value.dtype.lanes if isinstance(getattr(value, "dtype", None), dtype) else 1
        count = value.vector_length or 0 if isinstance(value, Slice) else lanes // self.dtype.lanes
        self[self._run(begin, count, predicate)] = value

    def _run(self, begin: Any, count: int, predicate: object) -> tuple[object, ...]:
        if predicate is not None:
            raise CompileError("a load or store cannot take a `predicate`", "Put it under an `if`.")
        indices = tuple(begin) if isinstance(begin, Sequence) else (begin,)
        return (*indices[:-1], slice(indices[-1], indices[-1] + count)) if indices and count > 1 else indices

    def resolved(self, indices: tuple[Expr, ...]) -> tuple[WholeBuffer, tuple[Expr, ...]]:
        """The buffer that holds an element in the IR, and its indices there."""
        return self, indices

    def load(self, indices: tuple[Expr, ...]) -> Expr:
        return Load(self.storage, indices)

    def store(self, indices: tuple[Expr, ...], value: object) -> None:
        active = tracer()
        indices = active.freeze(*indices)
        active.settle()
        active.emit(Store(self.storage, indices, self.element_dtype(value).expr))

    def __repr__(self) -> str:
        return f"the {_sized(self.box.shape)} {'tile' if self.storage.is_tile else 'tensor'} {self.name}"

    def __getitem__(self, subscript: object) -> Element | Slice:
        given = subscript if isinstance(subscript, tuple | list) else (subscript,)
        parts: list[Any] = [getattr(part, "as_slice", part) for part in given]  # A `T.Ramp` has one.
        if len(parts) != len(self.storage.shape):
            raise CompileError(
                f"{self.name} has {_axes(len(self.storage.shape))}, and the subscript names {_axes(len(parts))}",
                "Give one index or slice per axis, and no `...`.",
            )
        axes = tuple(axis for axis, part in enumerate(parts) if isinstance(part, slice))
        if not axes:
            return Element(self, tuple(self._element_index(part, axis) for axis, part in enumerate(parts)))
        starts = [part.start if isinstance(part, slice) else part for part in parts]
        steps = {axis: step for axis in axes if (step := _step(parts[axis])) != 1}
        firsts = (-1 if steps.get(axis, 1) < 0 else 0 for axis in range(len(parts)))
        starts = [first if start is None else start for start, first in zip(starts, firsts, strict=True)]
        origin = [self._position(start, axis) for axis, start in enumerate(starts)]
        shape = [self._extent(parts[axis].stop, origin[axis], steps.get(axis, 1), axis) for axis in axes]
        frozen = tracer().freeze(*origin, *shape)
        return Slice(self, Region(self.storage, frozen[: len(origin)], axes, frozen[len(origin) :]), steps)

    def __setitem__(self, subscript: object, value: object) -> None:
        tracer().settle()
        place = self[subscript]
        if isinstance(place, Element):
            place.store(value)
        else:
            place.assign(value)

    def _position(self, part: object, axis: int) -> Expr:
        position = as_index(part, f"an index into {self.name}")
        from_end = isinstance(part, Integral) and int(part) < 0
        return build.add(self.box.shape[axis], position) if from_end else position

    def _element_index(self, part: object, axis: int) -> Expr:
        position, size = self._position(part, axis), self.box.shape[axis]
        if self.storage.is_tile and isinstance(position, Const) and isinstance(size, Const):
            if not 0 <= position.value < size.value:
                raise CompileError(f"index {part} is outside axis {axis} of {self!r}")
        return position

    def _extent(self, stop: object, start: Expr, step: int, axis: int) -> Expr:
        edge = self.box.shape[axis] if step > 0 else build.index(-1)
        end = edge if stop is None else self._position(stop, axis)
        span = ((Affine.of(end) - Affine.of(start)) * (1 if step > 0 else -1)).expr
        # As `k * 32 // 2 : (k + 1) * 32 // 2` does, the ends may differ by a constant once they are simplified.
        span = simpler if isinstance(simpler := simplify(span, tracer().annotations.facts), Const) else span
        if isinstance(span, Const) and span.value < 0:
            raise CompileError(f"this slice of {self.name} ends before it starts")
        return build.ceildiv(span, abs(step))


def _step(part: slice) -> int:
    remedy = "Index the elements inside T.Parallel."
    if (step := 1 if part.step is None else as_static_int(part.step, "a slice's step", remedy)) == 0:
        raise CompileError("a slice's step cannot be zero")
    return step


def steps_of(operand: object) -> Mapping[int, int]:
    return operand.steps if isinstance(operand, Slice) else {}


def indices_in(operand: object, box: Region, position: Sequence[Expr]) -> tuple[Expr, ...]:
    """The buffer's indices for an element of `box`, which is an operand's region, or that with its axes rearranged."""
    steps = steps_of(operand)
    return box.indices([build.mul(at, steps.get(axis, 1)) for at, axis in zip(position, box.axes, strict=True)])


def _axes(count: int) -> str:
    return "1 axis" if count == 1 else f"{count} axes"


def _sized(shape: tuple[Expr, ...]) -> str:
    return format_shape(shape) + "-element" * (len(shape) == 1)


def _index_value(index: Expr) -> int | Value:
    return size_value(index) if isinstance(index, Const) else Value.index(index)


def size_value(size: Expr) -> int | Value:
    """A buffer's extent as the user sees it."""
    if isinstance(size, Const):
        return StaticInt(size.value)
    narrow = all(var.limits and var.limits[1] <= INT32.limits[1] for var in size.variables)
    return Value.index(size, INT32 if narrow else INT64)
