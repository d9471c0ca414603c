"""Typed LLVM values, whose operators emit instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

if TYPE_CHECKING:
    from tilewright.targets.llvm.builder import Code

POINTER = DType("ptr", "uint", 64)


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has none. Only intrinsics take it: arithmetic is in float32."""

    def _to_string(self) -> str:
        return "bfloat"


@cache
def llvm_type(dtype: DType | None, lanes: int = 1) -> Any:
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    special = {None: ir.VoidType, POINTER: ir.PointerType, FLOAT16: ir.HalfType, FLOAT32: ir.FloatType}
    if dtype is None or dtype in special:
        return special[dtype]()
    if dtype is BFLOAT16:
        return _BFloatType()
    assert dtype is FLOAT64 or not dtype.is_float, f"LLVM holds no {dtype}"
    return ir.DoubleType() if dtype is FLOAT64 else ir.IntType(1 if dtype is BOOL else dtype.bits)


def spelled(value: float, dtype: DType) -> str:
    if dtype is POINTER:
        return "null"
    if not dtype.is_float:
        return str(int(value))
    if dtype is FLOAT32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex().upper()


def _arithmetic(signed: str, unsigned: str = "", floating: str = "", *, reflected: bool = False) -> _Operator:
    def method(self: Val, other: Val | float) -> Val:
        a, b = self.code.unify(*((other, self) if reflected else (self, other)))
        name = {"float": floating, "int": signed}.get(a.dtype.kind, unsigned or signed)
        return a.like(getattr(self.code.builder, name)(a.ref, b.ref))

    return method


def _comparison(symbol: str) -> _Operator:
    def method(self: Val, other: Val | float) -> Val:
        a, b = self.code.unify(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"float": floating, "int": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return a.like(getattr(self.code.builder, name)(symbol, a.ref, b.ref), BOOL)

    return method


_Operator = Callable[["Val", "Val | float"], "Val"]


@dataclass(frozen=True, eq=False, slots=True)
class Val:
    """A scalar or a vector. Operators broadcast scalars and Python numbers; `//` and `%` truncate, as LLVM's do."""

    code: Code
    ref: Any
    dtype: DType
    lanes: int = 1

    __add__, __radd__ = _arithmetic("add", "", "fadd"), _arithmetic("add", "", "fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub", "", "fsub"), _arithmetic("sub", "", "fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul", "", "fmul"), _arithmetic("mul", "", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "", "fdiv"), _arithmetic("", "", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("sdiv", "udiv"), _arithmetic("srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    eq, ne = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Val:
        return self.like(self.code.builder.fneg(self.ref)) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ (1 if self.dtype is BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth in Python: use Code.when or Code.select")

    def like(self, ref: Any, dtype: DType | None = None) -> Val:
        return Val(self.code, ref, dtype or self.dtype, self.lanes)

    def to(self, dtype: DType) -> Val:
        """LLVM's plain conversion. From a float to an integer, the value must be in range."""
        source = self.dtype
        if POINTER in (source, dtype) and source is not dtype:
            name = "inttoptr" if dtype is POINTER else "ptrtoint"
        elif llvm_type(source) == llvm_type(dtype):
            return self.like(self.ref, dtype)
        elif source.is_float:
            resize = "fpext" if dtype.bits > source.bits else "fptrunc"
            name = {"float": resize, "int": "fptosi"}.get(dtype.kind, "fptoui")
        elif dtype.is_float:
            name = "sitofp" if source.kind == "int" else "uitofp"
        else:
            name = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "int" else "zext"
        target = llvm_type(dtype, self.lanes)
        return self.like(self.code.append(ir.CastInstr(self.code.builder.block, name, self.ref, target)), dtype)

    def regrouped(self, dtype: DType) -> Val:
        """The same bits, in as many lanes of another width as they fill."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return Val(self.code, self.code.builder.bitcast(self.ref, llvm_type(dtype, lanes)), dtype, lanes)

    def bits_as(self, dtype: DType) -> Val:
        return self.like(self.code.builder.bitcast(self.ref, llvm_type(dtype, self.lanes)), dtype)

    def min(self, other: Val | float) -> Val:
        return self.code.select(self < other, self, other)

    def max(self, other: Val | float) -> Val:
        return self.code.select(self > other, self, other)

    def offset(self, count: Val | int, element: DType | None = None) -> Val:
        """This pointer moved by a count of bytes, or of elements. A vector of counts gives a vector of pointers."""
        if isinstance(count, int) and count == 0:
            return self
        steps = count if isinstance(count, Val) else self.code.const(count, INT64)
        unit = ir.IntType(element.bits if element else 8)
        moved = self.code.builder.gep(self.ref, [steps.ref], source_etype=unit)
        moved.type = llvm_type(POINTER, steps.lanes)
        return Val(self.code, moved, POINTER, steps.lanes)

    def prefetch(self, *, to_write: bool = False) -> None:
        """Ask for this address's line in the second-level cache. Any address is safe."""
        access, locality, is_data = (self.code.const(number, INT32) for number in (to_write, 2, 1))
        self.code.intrinsic("prefetch", [self, access, locality, is_data], None, overloads=[self])

    def opaque(self) -> Val:
        """The same value, of which LLVM knows nothing. A vector must be x86's."""
        kind = ir.FunctionType(self.ref.type, [self.ref.type])
        return self.like(self.code.builder.asm(kind, "", "=v,0" if self.lanes > 1 else "=r,0", [self.ref], False))

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        if isinstance(self.ref, Literal):
            return self.code.literal(f"splat ({self.ref.type} {self.ref.get_reference()})", self.dtype, lanes)
        return self.code.literal("poison", self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, position: Val | int) -> Val:
        if self.lanes == 1:
            return self
        return Val(self.code, self.code.builder.extract_element(self.ref, _lane_number(position)), self.dtype)

    def with_lane(self, position: Val | int, value: Val) -> Val:
        if self.lanes == 1:
            return value
        return self.like(self.code.builder.insert_element(self.ref, value.ref, _lane_number(position)))

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """All lanes combined, by halves."""
        if self.lanes <= 2:
            return self if self.lanes == 1 else combine(self.lane(0), self.lane(1))
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        """The lanes `picks` of this vector followed by `other`."""
        mask = ir.Constant(llvm_type(INT32, len(picks)), list(picks))
        shuffled = self.code.builder.shuffle_vector(self.ref, (self if other is None else other).ref, mask)
        return Val(self.code, shuffled, self.dtype, len(picks))

    def any(self) -> Val:
        return self if self.lanes == 1 else self.code.intrinsic("vector.reduce.or", [self], BOOL, 1, overloads=[self])

    def all(self) -> Val:
        return self if self.lanes == 1 else self.code.intrinsic("vector.reduce.and", [self], BOOL, 1, overloads=[self])


def concatenated(parts: Sequence[Val]) -> Val:
    """Vectors of one length, end to end. Repeats pad their number to a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return parts[0]


@dataclass(eq=False)
class Literal(ir.Value):  # type: ignore[misc]
    """A constant as text. llvmlite's own make an object for every lane, and have no form for `splat` or `poison`."""

    type: Any
    text: str

    def get_reference(self) -> str:
        return self.text


def _lane_number(position: Val | int) -> Any:
    return position.ref if isinstance(position, Val) else llvm_type(INT32)(position)
