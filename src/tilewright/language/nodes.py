"""TVM's spellings of scalars and statements, in which kernels sometimes write what Python's syntax also says."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.errors import CompileError
from tilewright.frontend import buffers
from tilewright.frontend.functions import Parameter
from tilewright.frontend.names import current_value, snapshot
from tilewright.frontend.tracer import is_tracing, tracer
from tilewright.frontend.values import Value, as_value, binary, describe
from tilewright.ir import expressions
from tilewright.ir.operators import Op
from tilewright.language.declarations import dynamic
from tilewright.language.scalars import cast

_Thing = TypeVar("_Thing")


def node_class(name: str, includes: Callable[[object], bool], make: Callable[..., object]) -> type:
    """A class of TVM's nodes, for annotations and `isinstance`. Calling it calls `make`."""

    class Node(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return includes(instance)

        def __call__(cls, *args: object, **keywords: object) -> object:
            return make(*args, **keywords)

    return Node(name, (), {})


def _expression(thing: object) -> object:
    return (thing.wide if thing.is_index else thing.expr) if isinstance(thing, Value) else None


def _is_constant(thing: object, *, is_float: bool) -> bool:
    return isinstance(known := _expression(thing), expressions.Const) and known.dtype.is_float == is_float


def _abstract(*_: object, **__: object) -> None:
    raise CompileError(
        "`T.PrimExpr` is a class for annotations, and has no values of its own", "Use T.dynamic or T.cast."
    )


def _immediate(dtype: object, value: object, span: object = None) -> Any:
    return cast(value, dtype)


def _size(name: str, dtype: object = "int32", span: object = None) -> Any:
    return dynamic(name, dtype)


def _load(buffer: Any, indices: object, predicate: object = None, span: object = None) -> Any:
    return _whole(buffer).vload(indices, predicate=predicate)


PrimExpr = node_class("PrimExpr", lambda thing: isinstance(thing, Value | Parameter), _abstract)
IntImm = node_class("IntImm", lambda thing: _is_constant(thing, is_float=False), _immediate)
FloatImm = node_class("FloatImm", lambda thing: _is_constant(thing, is_float=True), _immediate)
Var = node_class(
    "Var", lambda thing: isinstance(thing, Parameter) or isinstance(_expression(thing), expressions.Var), _size
)
BufferLoad = node_class("BufferLoad", lambda thing: isinstance(thing, buffers.Element), _load)
SizeVar = Var


def _operator(op: Op, *, swapped: bool = False) -> Callable[..., Value]:
    def apply(a: object, b: object, span: object = None) -> Value:
        """As Python's operator, or for `Mod` as C's."""
        return binary(op, b, a) if swapped else binary(op, a, b)

    return apply


Add, Sub, Mul, Min, Max, Mod = map(_operator, (Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.TRUNCMOD))
FloorDiv, FloorMod, EQ, NE, LT, LE = map(_operator, (Op.FLOORDIV, Op.FLOORMOD, Op.EQ, Op.NE, Op.LT, Op.LE))
GT, GE = _operator(Op.LT, swapped=True), _operator(Op.LE, swapped=True)


def Div(a: object, b: object, span: object = None) -> Value:
    """As in C: integers are rounded towards zero."""
    return binary(Op.DIV if any(as_value(side).expr.dtype.is_float for side in (a, b)) else Op.TRUNCDIV, a, b)


def _whole(buffer: object) -> buffers.WholeBuffer:
    if not isinstance(buffer, buffers.WholeBuffer):
        raise CompileError(f"expected a whole buffer, got {describe(buffer)}")
    return buffer


def buffer_store(buffer: object, value: object, indices: object, predicate: object = None) -> None:
    """`buffer[indices] = value`."""
    _whole(buffer).vstore(indices, value, predicate)


def var(dtype: object, name: str = "") -> Any:
    """`T.dynamic`, with the dtype first."""
    return dynamic(name, dtype)


def boolean(expr: object = None, is_size_var: bool = False) -> Any:
    """Whether a number is not zero."""
    return cast(expr, "bool")


def bind(value: object, type_annotation: object = None, *, var: object = None) -> Any:
    """A snapshot, as an assignment takes."""
    return snapshot(current_value(value))


class _Formula(Value):
    def freeze(self, name: str = "t") -> None:
        tracer().forget(self)


def meta_var(value: Any) -> Any:
    """Not a snapshot: memory that the value reads is read again wherever it is used."""
    if not (isinstance(value, Value) and value.expr.loads and is_tracing()):
        return value
    return _Formula(as_value(value).expr, value.wide, is_index=value.is_index)


def meta_class(cls: _Thing) -> _Thing:
    """The class as it is: any Python object may be used while tracing."""
    return cls


def likely(cond: _Thing, span: object = None) -> _Thing:
    """The condition itself."""
    return cond


def ignore_loop_partition(predicate: _Thing) -> _Thing:
    """The condition itself."""
    return predicate


tvm_thread_invariant = likely


def has_let_value(var: object) -> bool:
    """False: a name holds its value or slice itself, and never a variable that stands for it."""
    return False


def get_let_value(var: object) -> None:
    """None, as `T.has_let_value` is false."""
