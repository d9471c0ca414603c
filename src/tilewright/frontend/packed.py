"""4-bit types, which are stored two to a byte. The IR sees only the bytes.

A 4-bit element reads as an int8 or, for float4, a float16. The even one of a byte's two is in its low bits.
"""

from __future__ import annotations

import math

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.limits import MAX_SIZE
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, binary, convert, converted_exactly, select
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL, BY_NAME, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, DType
from tilewright.ir.expressions import Buffer, Expr, Load, Space, static_value
from tilewright.ir.operators import Op
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Atomic, Region

_FLOAT4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # Between 0, 0.5, 1, 1.5, 2, 3, 4 and 6.


def new_buffer(
    name: str, shape: tuple[Expr, ...], kind: dtype, space: Space, strides: tuple[Expr, ...] | None = None
) -> WholeBuffer:
    if math.prod(static_value(extent) or 1 for extent in shape) > MAX_SIZE and build.ZERO not in shape:
        raise CompileError(f"a buffer holds fewer than 2⁴⁷ elements, not {format_shape(shape)}")
    if kind.width > 4:
        return WholeBuffer(Buffer(name, shape, kind.storage, space, strides), kind)
    if not shape or (static_value(shape[-1]) or 0) % 2:
        raise CompileError(f"a {kind} buffer's last axis is even, as two share a byte; {format_shape(shape)}'s is not")
    if strides and (
        static_value(strides[-1]) not in (1, None) or any((static_value(n) or 0) % 2 for n in strides[:-1])
    ):
        raise CompileError(f"a {kind} tensor's last stride is 1 and its others are even, unlike {strides}")
    byte_strides = strides and (*map(in_bytes, strides[:-1]), strides[-1])
    buffer = Buffer(name, (*shape[:-1], in_bytes(shape[-1])), UINT8, space, byte_strides, is_packed=True)
    return _Nibbles(buffer, kind, shape, strides)


def in_bytes(count: Expr) -> Expr:
    """A call checks that a count of 4-bit values is even, unless its form shows that."""
    half, odd = Affine.of(count).split(2)
    return build.floordiv(count, 2) if odd.terms or odd.constant else half.expr


class _Nibbles(WholeBuffer):
    def __init__(self, buffer: Buffer, kind: dtype, shape: tuple[Expr, ...], strides: tuple[Expr, ...] | None) -> None:
        super().__init__(buffer, kind)
        self.box, self.given_strides = Region(buffer, self.box.origin, self.box.axes, shape), strides

    @staticmethod
    def _locate(indices: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], Value]:
        """An element's byte, and its shift in that byte."""
        shift = build.mul(build.floormod(indices[-1], 2), 4)
        return (*indices[:-1], build.floordiv(indices[-1], 2)), convert(Value(shift), UINT8)

    def load(self, indices: tuple[Expr, ...]) -> Expr:
        byte, shift = self._locate(indices)
        word = convert(
            Value(Load(self.storage, byte)), INT32
        )  # No machine shifts a vector's bytes by different counts.
        return _decoded(word >> convert(shift, INT32) & 15, self.dtype).expr

    def store(self, indices: tuple[Expr, ...], value: object) -> None:
        byte, shift = self._locate(tracer().freeze(*indices))
        (code,) = tracer().freeze((_encoded(value, self.dtype) << shift).expr)
        # Another iteration, or another block, may be writing the byte's other half.
        tracer().emit(Atomic(Op.AND, self.storage, byte, (~(convert(15, UINT8) << shift)).expr))
        tracer().emit(Atomic(Op.OR, self.storage, byte, code))


def _decoded(code: Value, kind: dtype) -> Value:
    if kind == "float4_e2m1fn":  # Its bits, put at the bottom of a float16's exponent, mean 2⁻¹⁴ of its value.
        bits = convert(code, UINT16)
        return binary(Op.MUL, Value(build.reinterpret(((bits & 8) << 12 | (bits & 7) << 9).expr, FLOAT16)), 2**14)
    return convert(convert(code, INT32) << 28 >> 28 if kind == "int4" else code, INT8)


def _encoded(value: object, kind: dtype) -> Value:
    if kind != "float4_e2m1fn":
        return convert(convert(value, INT32) & 15, UINT8)
    number = convert(value, FLOAT32)
    code = select((Value(build.reinterpret(number.expr, INT32)) < 0).expr, 8, 0)
    for position, midpoint in enumerate(_FLOAT4_MIDPOINTS):  # A tie goes to the even code.
        code = code + (abs(number) >= midpoint if position % 2 else abs(number) > midpoint)
    return convert(code, UINT8)


def cast(value: object, kind: dtype) -> Value:
    """A conversion of a scalar that the program asks for."""
    return _decoded(_encoded(value, kind), kind) if kind.bits == 4 else converted_exactly(value, kind.storage)


def to_code(value: object, kind: dtype) -> Value:
    """The bits of a scalar in a type, as an unsigned integer."""
    if kind.bits == 4:
        return _encoded(value, kind)
    number = cast(value, kind)
    return convert(number, UINT8) if kind == "bool" else Value(build.reinterpret(number.expr, unsigned(kind.bits)))


def from_code(code: Value, kind: dtype) -> Value:
    """The scalar whose bits are the lowest of an unsigned integer."""
    code = convert(code, unsigned(kind.bits))
    if kind.bits == 4:
        return _decoded(code & 15, kind)
    return convert(code, BOOL) if kind == "bool" else Value(build.reinterpret(code.expr, kind.storage))


def unsigned(bits: int) -> DType:
    return BY_NAME[f"uint{max(bits, 8)}"]


def stored_throughout(value: object, kind: dtype) -> Expr:
    """What each unit of a buffer's memory holds where all of its elements are `value`."""
    unit: Value = _encoded(value, kind) * convert(0x11, UINT8) if kind.width == 4 else kind(value)
    return unit.expr
