"""Scalar expressions and the buffers that they read.

Expressions are pure and total. They are interned: equal ones are the same object, so `is` compares them and a
dictionary keyed by them memoises a walk. Build them with `tilewright.ir.build`, which folds constants.
"""

from __future__ import annotations

import itertools
import math
import os
from dataclasses import dataclass, field
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from tilewright.caching import cached_property
from tilewright.ir.dtypes import INDEX, DType
from tilewright.ir.operators import Op, result_type

if TYPE_CHECKING:
    from tilewright.ir.layouts import Layout, Swizzle

_serials = itertools.count()
_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()
_interning = RLock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)

MAX_EXPRESSION_DEPTH = 40
MAX_EXPRESSION_SIZE = 2048
"""A deeper or larger expression is given a name, so that any walk may recurse, and need not remember shared nodes."""


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *[_key_part(part) for part in fields if part is not None])
        if (node := _interned.get(key)) is not None:
            return node
        with _interning:
            return _interned.setdefault(key, super().__call__(*fields))


def _key_part(part: object) -> object:
    """A key that held an operand would keep its node alive for ever, through what the operand has memoised."""
    if type(part) is tuple:
        return tuple(map(id, part))
    if isinstance(part, (Expr, Buffer)):
        return id(part)
    return part.hex() if isinstance(part, float) else part  # 0.0 and -0.0 would be one, and NaN would equal nothing.


class Expr:
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)

    @cached_property
    def tree_size(self) -> int:
        """The number of nodes, counting a shared one wherever it occurs."""
        return 1 + sum(operand.tree_size for operand in self.operands)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(operand.variables for operand in self.operands))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """The distinct loads in this expression, innermost first."""
        inner = tuple(dict.fromkeys(load for operand in self.operands for load in operand.loads))
        return (*inner, self) if isinstance(self, Load) else inner

    def __repr__(self) -> str:
        from tilewright.ir.printer import format_expr

        return format_expr(self)


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """A name that is bound once. `limits` is a range that whoever binds it guarantees.

    `serial` orders variables by age, so an inner loop's comes after an outer one's. A size's is -1.
    """

    name: str
    dtype: DType = INDEX
    limits: tuple[int, int] | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset({self})


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr, metaclass=_Interning):
    """A value that `dtype` holds exactly."""

    value: Any
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr, metaclass=_Interning):
    """An operator on operands of one type."""

    op: Op
    args: tuple[Expr, ...]
    dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", result_type(self.op, self.args[0].dtype))

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Expr, metaclass=_Interning):
    """A conversion by value; `operators.convert` says how."""

    value: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, repr=False)
class Reinterpret(Expr, metaclass=_Interning):
    """The same bits as another type of the same width."""

    value: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, repr=False)
class Select(Expr, metaclass=_Interning):
    """Only the chosen side counts as evaluated, though a target may compute both."""

    condition: Expr
    if_true: Expr
    if_false: Expr
    dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.if_true.dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.condition, self.if_true, self.if_false


CacheOperator = Literal["ca", "cg", "cs"]


class CachePolicy(NamedTuple):
    """A hint on an access to a tensor: keep at all levels (ca), bypass the first (cg), or stream (cs)."""

    operator: CacheOperator
    is_automatic: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr, metaclass=_Interning):
    """One element, or the buffer's safe value where any index is outside its axis."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    cache: CachePolicy | None = None
    dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.buffer.dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices


Space = Literal["global", "shared", "fragment", "local", "var", "mbarrier"]

LOWERED = {"is_lowered": True}
"""Marks a field that only passes set, and that is therefore never stored."""


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """Memory: a tensor (global), a block's tile (shared, fragment), or a thread's array (local) or scalar (var).

    `strides` count elements. A tensor without them is row-major; the layout of anything else is the target's choice.
    A view is another shape or type for the memory of its `base`. Both then have row-major strides.
    Mbarriers lie in shared memory too, but are a space of their own, as they order their accesses themselves.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    space: Space
    strides: tuple[Expr, ...] | None = None
    safe_value: Const | None = None
    base: Buffer | None = None
    is_packed: bool = False
    """Whether each byte holds two of the program's values, so that its own sign means nothing."""
    is_unaligned: bool = False
    """Whether a tensor's author asked that nothing be assumed of its address, sizes and strides."""
    layout: Layout | None = field(default=None, metadata=LOWERED)
    """Of a fragment in a GPU's registers."""
    offset: int | None = field(default=None, metadata=LOWERED)
    """In bytes, from the start of a GPU's shared memory."""
    swizzle: Swizzle = field(default="standard", metadata=LOWERED)
    is_pinned: bool = field(default=False, metadata=LOWERED)
    """Whether a shared tile needs its memory throughout the block, as its author's asynchronous work may outlast it."""

    def __repr__(self) -> str:
        return f"<{self.space} {self.name}>"

    @property
    def is_tile(self) -> bool:
        return self.space in ("shared", "fragment", "local")

    @property
    def is_private(self) -> bool:
        """Whether each thread has its own."""
        return self.space in ("local", "var")

    @property
    def memory(self) -> Buffer:
        """The buffer that owns this one's memory."""
        return self.base or self

    @property
    def known_layout(self) -> Layout:
        assert self.layout, f"{self.name} has no layout yet"
        return self.layout

    @cached_property
    def registers(self) -> Buffer:
        """A thread's part of a fragment."""
        return Buffer(self.name, (Const(len(self.known_layout.offsets), INDEX),), self.dtype, "local")

    @property
    def static_size(self) -> int | None:
        """The number of elements, where it is known while compiling."""
        shape = static_shape(self.shape)
        return None if shape is None else math.prod(shape)


def static_value(expr: Expr) -> int | None:
    return expr.value if isinstance(expr, Const) else None


def static_shape(extents: tuple[Expr, ...]) -> tuple[int, ...] | None:
    values = tuple(extent.value for extent in extents if isinstance(extent, Const))
    return values if len(values) == len(extents) else None
