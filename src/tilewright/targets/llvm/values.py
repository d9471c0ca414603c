"""Typed LLVM values, whose operators emit instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType

if TYPE_CHECKING:
    from tilewright.targets.llvm.builder import Code

_SPELLINGS = {None: "void", BOOL: "i1", FLOAT16: "half", BFLOAT16: "bfloat", FLOAT32: "float", FLOAT64: "double"}
"""Only intrinsics take a bfloat: arithmetic is in float32."""


@cache
def llvm_only(spelling: str) -> DType:
    """A type that no dtype of the language describes, such as a pointer or a structure."""
    _SPELLINGS[dtype := DType(spelling, "uint", 64)] = spelling
    return dtype


POINTER = llvm_only("ptr")


@cache
def llvm_type(dtype: DType | None, lanes: int = 1) -> str:
    if lanes > 1:
        return f"<{lanes} x {llvm_type(dtype)}>"
    if dtype is None or dtype in _SPELLINGS:
        return _SPELLINGS[dtype]
    assert not dtype.is_float, f"LLVM holds no {dtype}"
    return f"i{dtype.bits}"


def spelled(value: float, dtype: DType) -> str:
    if dtype is POINTER:
        return "null"
    if not dtype.is_float:
        return str(int(value))
    if dtype is FLOAT32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex().upper()


def _arithmetic(signed: str, unsigned: str = "", floating: str = "", *, reflected: bool = False) -> _Operator:
    names = {"float": floating, "int": signed, "uint": unsigned or signed, "bool": unsigned or signed}

    def method(self: Val, other: Val | float) -> Val:
        a, b = self.code.unify(other, self) if reflected else self.code.unify(self, other)
        return a.code.compute(f"{names[a.dtype.kind]} {a.typed}, {b.ref}", a.dtype, a.lanes)

    return method


def _comparison(signed: str, unsigned: str, floating: str) -> _Operator:
    names = {
        "float": f"fcmp {floating}",
        "int": f"icmp {signed}",
        "uint": f"icmp {unsigned}",
        "bool": f"icmp {unsigned}",
    }

    def method(self: Val, other: Val | float) -> Val:
        a, b = self.code.unify(self, other)
        return a.code.compute(f"{names[a.dtype.kind]} {a.typed}, {b.ref}", BOOL, a.lanes)

    return method


_Operator = Callable[["Val", "Val | float"], "Val"]


class Val:
    """A scalar or a vector. Operators broadcast scalars and Python numbers; `//` and `%` truncate, as LLVM's do."""

    __slots__ = ("code", "dtype", "lanes", "ref", "typed")

    def __init__(self, code: Code, ref: str, dtype: DType, lanes: int = 1) -> None:
        """`ref` is its name, or else the text of a constant."""
        self.code, self.ref, self.dtype, self.lanes = code, ref, dtype, lanes
        self.typed = f"{llvm_type(dtype, lanes)} {ref}"

    __add__, __radd__ = _arithmetic("add", "", "fadd"), _arithmetic("add", "", "fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub", "", "fsub"), _arithmetic("sub", "", "fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul", "", "fmul"), _arithmetic("mul", "", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "", "fdiv"), _arithmetic("", "", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("sdiv", "udiv"), _arithmetic("srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr", "lshr")
    __lt__, __le__ = _comparison("slt", "ult", "olt"), _comparison("sle", "ule", "ole")
    __gt__, __ge__ = _comparison("sgt", "ugt", "ogt"), _comparison("sge", "uge", "oge")
    eq, ne = _comparison("eq", "eq", "oeq"), _comparison("ne", "ne", "une")

    def __neg__(self) -> Val:
        return self.code.compute(f"fneg {self.typed}", self.dtype, self.lanes) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ (1 if self.dtype is BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth in Python: use Code.when or Code.select")

    @property
    def is_constant(self) -> bool:
        return self.ref[0] != "%"

    def _cast(self, name: str, dtype: DType, lanes: int) -> Val:
        if (target := llvm_type(dtype, lanes)) == llvm_type(self.dtype, self.lanes):
            return self if dtype is self.dtype else Val(self.code, self.ref, dtype, lanes)
        return self.code.compute(f"{name} {self.typed} to {target}", dtype, lanes)

    def to(self, dtype: DType) -> Val:
        """LLVM's plain conversion. From a float to an integer, the value must be in range."""
        source = self.dtype
        if POINTER in (source, dtype) and source is not dtype:
            name = "inttoptr" if dtype is POINTER else "ptrtoint"
        elif source.is_float:
            resize = "fpext" if dtype.bits > source.bits else "fptrunc"
            name = {"float": resize, "int": "fptosi"}.get(dtype.kind, "fptoui")
        elif dtype.is_float:
            name = "sitofp" if source.kind == "int" else "uitofp"
        else:
            name = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "int" else "zext"
        return self._cast(name, dtype, self.lanes)

    def regrouped(self, dtype: DType) -> Val:
        """The same bits, in as many lanes of another width as they fill. A boolean is one bit."""
        return self._cast("bitcast", dtype, self.lanes * (1 if self.dtype is BOOL else self.dtype.bits) // dtype.bits)

    def bits_as(self, dtype: DType) -> Val:
        return self._cast("bitcast", dtype, self.lanes)

    def min(self, other: Val | float) -> Val:
        return self.code.select(self < other, self, other)

    def max(self, other: Val | float) -> Val:
        return self.code.select(self > other, self, other)

    def offset(self, count: Val | int, element: DType | None = None) -> Val:
        """This pointer moved by a count of bytes, or of elements. A vector of counts gives a vector of pointers."""
        if isinstance(count, int) and count == 0:
            return self
        steps, lanes = (count.typed, count.lanes) if isinstance(count, Val) else (f"i64 {count}", 1)
        text = f"getelementptr i{element.bits if element else 8}, {self.typed}, {steps}"
        return self.code.compute(text, self.dtype, max(self.lanes, lanes))

    def prefetch(self, *, to_write: bool = False) -> None:
        """Ask for this address's line in the second-level cache. Any address is safe."""
        access, locality, is_data = (self.code.const(number, INT32) for number in (to_write, 2, 1))
        self.code.intrinsic("prefetch", [self, access, locality, is_data], None, overloads=[self])

    def opaque(self) -> Val:
        """The same value, of which LLVM knows nothing. A vector must be x86's."""
        kind, constraints = llvm_type(self.dtype, self.lanes), "=v,0" if self.lanes > 1 else "=r,0"
        call = f'call {kind} asm "", "{constraints}"({self.typed}) nounwind willreturn memory(none)'
        return self.code.compute(call, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        if self.is_constant:
            return Val(self.code, f"splat ({self.typed})", self.dtype, lanes)
        return Val(self.code, "poison", self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, position: Val | int) -> Val:
        if self.lanes == 1:
            return self
        return self.code.compute(f"extractelement {self.typed}, {_lane_number(position)}", self.dtype)

    def with_lane(self, position: Val | int, value: Val) -> Val:
        if self.lanes == 1:
            return value
        text = f"insertelement {self.typed}, {value.typed}, {_lane_number(position)}"
        return self.code.compute(text, self.dtype, self.lanes)

    def member(self, position: int, dtype: DType) -> Val:
        """Of a structure."""
        return self.code.compute(f"extractvalue {self.typed}, {position}", dtype)

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """All lanes combined, by halves."""
        if self.lanes <= 2:
            return self if self.lanes == 1 else combine(self.lane(0), self.lane(1))
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        """The lanes `picks` of this vector followed by `other`."""
        text = f"shufflevector {self.typed}, {(self if other is None else other).typed}, {_mask(tuple(picks))}"
        return self.code.compute(text, self.dtype, len(picks))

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


def structure_of(dtypes: Sequence[DType]) -> DType:
    return llvm_only(f"{{{', '.join(map(llvm_type, dtypes))}}}")


@lru_cache(256)
def _mask(picks: tuple[int, ...]) -> str:
    items = f"<{', '.join(f'i32 {pick}' for pick in picks)}>" if any(picks) else "zeroinitializer"
    return f"{llvm_type(INT32, len(picks))} {items}"


def _lane_number(position: Val | int) -> str:
    return position.typed if isinstance(position, Val) else f"i32 {position}"
