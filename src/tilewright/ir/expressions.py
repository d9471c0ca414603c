"""Scalar expressions and the buffers that they read.

Expressions are pure and total. They are interned: equal ones are the same object, so `is` compares them and a
dictionary keyed by them memoises a walk. Build them with `tilewright.ir.build`, which folds constants.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, fields
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar
from weakref import ref

from tilewright.caching import cached_property
from tilewright.forks import INTERNING_LOCK
from tilewright.ir.dtypes import INDEX, DType
from tilewright.ir.operators import Op, result_type

if TYPE_CHECKING:
    from tilewright.ir.layouts import Layout, Swizzle

Node = TypeVar("Node", bound="Expr")

_NO_VARIABLES: frozenset[Var] = frozenset()
_serials = itertools.count()

MAX_EXPRESSION_DEPTH = 40
MAX_EXPRESSION_SIZE = 2048
"""A deeper or larger expression is given a name, so that any walk may recurse, and need not remember shared nodes."""


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: tuple[object, ...]


_interned: dict[tuple[object, ...], _Entry] = {}
"""A key has the ids of a node's operands. Holding them would keep the node alive, through what they have memoised."""


def _known(kind: type[Node], key: tuple[object, ...]) -> Node | None:
    """`kind` only gives the result its type."""
    return entry() if (entry := _interned.get(key)) else None


def _intern(kind: type[Node], key: tuple[object, ...], **parts: object) -> Node:
    node = object.__new__(kind)
    vars(node).update(parts)
    with INTERNING_LOCK:
        if rival := _known(kind, key):
            return rival
        entry = _Entry(node, _forget)
        entry.key, _interned[key] = key, entry
    return node


def _forget(entry: _Entry, table: dict[tuple[object, ...], _Entry] = _interned, lock: RLock = INTERNING_LOCK) -> None:
    """The defaults outlast this module's globals, as Python exits."""
    with lock:
        if table.get(entry.key) is entry:
            del table[entry.key]


class Expr:
    dtype: DType
    operands: tuple[Expr, ...] = ()

    @cached_property
    def depth(self) -> int:
        return 1 + max([operand.depth for operand in self.operands], default=0)

    @cached_property
    def tree_size(self) -> int:
        """The number of nodes, counting a shared one wherever it occurs."""
        return 1 + sum([operand.tree_size for operand in self.operands])

    @cached_property
    def variables(self) -> frozenset[Var]:
        found: frozenset[Var] = _NO_VARIABLES
        for operand in self.operands:
            if not operand.variables <= found:
                found = found | operand.variables if found else operand.variables
        return found

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """The distinct loads in this expression, innermost first."""
        inner: tuple[Load, ...] = ()
        for operand in self.operands:
            if operand.loads:
                inner = tuple(dict.fromkeys(inner + operand.loads)) if inner else operand.loads
        return (*inner, self) if isinstance(self, Load) else inner

    def __reduce__(self) -> Any:
        """A copy is interned too."""
        return type(self), tuple(getattr(self, part.name) for part in fields(self) if part.init)  # type: ignore[arg-type]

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

    __reduce__ = object.__reduce__

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset({self})


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Const(Expr):
    """A value that `dtype` holds exactly."""

    value: Any
    dtype: DType

    def __new__(cls, value: Any, dtype: DType) -> Self:
        # As floats, 0.0 and -0.0 would be one key, and NaN would equal nothing.
        key = cls, value.hex() if isinstance(value, float) else value, dtype
        return _known(cls, key) or _intern(cls, key, value=value, dtype=dtype)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Apply(Expr):
    """An operator on operands of one type."""

    op: Op
    args: tuple[Expr, ...]
    dtype: DType = field(init=False)

    def __new__(cls, op: Op, args: tuple[Expr, ...]) -> Self:
        key = op, *map(id, args)
        return _known(cls, key) or _intern(
            cls, key, op=op, args=args, dtype=result_type(op, args[0].dtype), operands=args
        )


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Cast(Expr):
    """A conversion by value; `operators.convert` says how."""

    value: Expr
    dtype: DType

    def __new__(cls, value: Expr, dtype: DType) -> Self:
        key = cls, id(value), dtype
        return _known(cls, key) or _intern(cls, key, value=value, dtype=dtype, operands=(value,))


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Reinterpret(Expr):
    """The same bits as another type of the same width."""

    value: Expr
    dtype: DType

    def __new__(cls, value: Expr, dtype: DType) -> Self:
        key = cls, id(value), dtype
        return _known(cls, key) or _intern(cls, key, value=value, dtype=dtype, operands=(value,))


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Select(Expr):
    """Only the chosen side counts as evaluated, though a target may compute both."""

    condition: Expr
    if_true: Expr
    if_false: Expr
    dtype: DType = field(init=False)

    def __new__(cls, condition: Expr, if_true: Expr, if_false: Expr) -> Self:
        key, operands = (cls, id(condition), id(if_true), id(if_false)), (condition, if_true, if_false)
        return _known(cls, key) or _intern(
            cls, key, condition=condition, if_true=if_true, if_false=if_false, dtype=if_true.dtype, operands=operands
        )


CacheOperator = Literal["ca", "cg", "cs"]


class CachePolicy(NamedTuple):
    """A hint on an access to a tensor: keep at all levels (ca), bypass the first (cg), or stream (cs)."""

    operator: CacheOperator
    is_automatic: bool = False


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Load(Expr):
    """One element, or the buffer's safe value where any index is outside its axis."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    cache: CachePolicy | None = None
    dtype: DType = field(init=False)

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...], cache: CachePolicy | None = None) -> Self:
        key = cls, id(buffer), cache, *map(id, indices)
        return _known(cls, key) or _intern(
            cls, key, buffer=buffer, indices=indices, cache=cache, dtype=buffer.dtype, operands=indices
        )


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

    @cached_property
    def static_size(self) -> int | None:
        """The number of elements, where it is known while compiling."""
        shape = static_shape(self.shape)
        return None if shape is None else math.prod(shape)


def static_value(expr: Expr) -> int | None:
    return expr.value if isinstance(expr, Const) else None


def static_shape(extents: tuple[Expr, ...]) -> tuple[int, ...] | None:
    values = tuple(extent.value for extent in extents if isinstance(extent, Const))
    return values if len(values) == len(extents) else None
