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
from tilewright.frontend.values import Value, as_value
from tilewright.language.nodes import node_class


def const(value: object, dtype: object = None, span: object = None) -> Any:
    return as_value(value) if dtype is None else T.cast(value, dtype)


def convert(expr: object) -> Any:
    return list(map(convert, expr)) if isinstance(expr, list | tuple) else as_value(expr)


def _region(buffer: Any, region: Iterable[Any]) -> Any:
    return buffer[tuple(slice(axis.min, axis.min + axis.extent) for axis in region)]


Buffer = node_class("Buffer", lambda thing: isinstance(thing, buffers.WholeBuffer), Refusal("tvm.tirx.Buffer"))
BufferRegion = node_class("BufferRegion", lambda thing: isinstance(thing, buffers.Slice), _region)


add, subtract, multiply, div, indexdiv, indexmod, power = T.Add, T.Sub, T.Mul, T.Div, T.FloorDiv, T.FloorMod, T.pow


def _folding(name: str, combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(*args: object, span: object = None) -> Any:
        if not args:
            raise CompileError(f"`{name}` needs at least one operand")
        return reduce(combine, args)

    return fold


all_of, any_of, greatest, least = map(_folding, ("all", "any", "max", "min"), (T.And, T.Or, T.Max, T.Min))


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
