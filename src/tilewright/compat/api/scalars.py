"""TVM's spellings of scalars, in `tvm.tirx` or `tvm.tir`, and the helpers that `tilelang.quantize` built from them.

A name that the language has with the same meaning is not repeated here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import tilewright.language as T
from tilewright.compat.refusals import Refusal
from tilewright.errors import CompileError
from tilewright.frontend import buffers
from tilewright.frontend.functions import Parameter
from tilewright.frontend.values import Value, as_value, binary
from tilewright.ir import expressions
from tilewright.ir.operators import Op


def _node(name: str, includes: Callable[[object], bool], make: Callable[..., object] | None = None) -> type:
    """A class of TVM's nodes, for annotations and `isinstance`. Calling it calls `make`."""

    build = make or Refusal(f"tvm.tirx.{name}")

    class Node(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return includes(instance)

        def __call__(cls, *args: object, **keywords: object) -> object:
            return build(*args, **keywords)

    return Node(name, (), {})


def _expression(thing: object) -> object:
    return (thing.wide if thing.is_index else thing.expr) if isinstance(thing, Value) else None


def _is_constant(thing: object, *, is_float: bool) -> bool:
    return isinstance(known := _expression(thing), expressions.Const) and known.dtype.is_float == is_float


def const(value: object, dtype: object = None, span: object = None) -> Any:
    return as_value(value) if dtype is None else T.cast(value, dtype)


def convert(expr: object) -> Any:
    return list(map(convert, expr)) if isinstance(expr, list | tuple) else as_value(expr)


def _immediate(dtype: object, value: object, span: object = None) -> Any:
    return const(value, dtype)


def _size(name: str, dtype: object = "int32", span: object = None) -> Any:
    return T.dynamic(name, dtype)


def _load(buffer: Any, indices: Iterable[object], predicate: object = None, span: object = None) -> Any:
    return buffer[tuple(indices)] if predicate is None else buffer.vload(list(indices), predicate=predicate)


def _region(buffer: Any, region: Iterable[Any]) -> Any:
    return buffer[tuple(slice(axis.min, axis.min + axis.extent) for axis in region)]


PrimExpr = _node("PrimExpr", lambda thing: isinstance(thing, Value | Parameter))
IntImm = _node("IntImm", lambda thing: _is_constant(thing, is_float=False), _immediate)
FloatImm = _node("FloatImm", lambda thing: _is_constant(thing, is_float=True), _immediate)
Var = _node("Var", lambda thing: isinstance(thing, Parameter) or isinstance(_expression(thing), expressions.Var), _size)
Buffer = _node("Buffer", lambda thing: isinstance(thing, buffers.WholeBuffer))
BufferLoad = _node("BufferLoad", lambda thing: isinstance(thing, buffers.Element), _load)
BufferRegion = _node("BufferRegion", lambda thing: isinstance(thing, buffers.Slice), _region)


def _operator(op: Op, *, swapped: bool = False) -> Callable[..., Value]:
    def apply(a: object, b: object, span: object = None) -> Value:
        return binary(op, b, a) if swapped else binary(op, a, b)

    return apply


Add, Sub, Mul, Min, Max, Mod = map(_operator, (Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.TRUNCMOD))
FloorDiv, FloorMod, EQ, NE, LT, LE = map(_operator, (Op.FLOORDIV, Op.FLOORMOD, Op.EQ, Op.NE, Op.LT, Op.LE))
GT, GE = _operator(Op.LT, swapped=True), _operator(Op.LE, swapped=True)
add, subtract, multiply, indexdiv, indexmod, power = Add, Sub, Mul, FloorDiv, FloorMod, T.pow


def div(a: object, b: object, span: object = None) -> Value:
    """As in C: integers are rounded towards zero."""
    return binary(Op.DIV if any(as_value(side).expr.dtype.is_float for side in (a, b)) else Op.TRUNCDIV, a, b)


Div = div


def _folding(name: str, combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(*args: object, span: object = None) -> Any:
        if not args:
            raise CompileError(f"`{name}` needs at least one operand")
        return reduce(combine, args)

    return fold


all_of, any_of, greatest, least = map(_folding, ("all", "any", "max", "min"), (T.And, T.Or, Max, Min))


def _unpacker(decode: Callable[[Value, int], Value]) -> Callable[..., Callable[..., Any]]:
    """A factory of `f(nbit, val, pos, dtype)`, which decodes the `nbit` bits of `val` from bit `pos * nbit`."""

    def factory(storage_type: str = "uint", storage_nbit: int = 8) -> Callable[..., Any]:
        def unpack(nbit: int, val: object, pos: Any, dtype: object) -> Any:
            word = T.uint64 if storage_nbit > 32 else T.uint32
            field = (word(val) >> word(pos * nbit)) & ((1 << nbit) - 1)
            return T.cast(decode(T.int64(field) if nbit > 31 else T.int32(field), 1 << (nbit - 1)), dtype)

        return unpack

    return factory


_tir_packed_to_unsigned_convert = _unpacker(lambda field, sign: field)
_tir_packed_to_signed_convert = _unpacker(lambda field, sign: field - sign)
_tir_packed_int_to_int_convert = _unpacker(lambda field, sign: (field ^ sign) - sign)
