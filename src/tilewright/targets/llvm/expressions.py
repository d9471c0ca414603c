"""IR expressions as LLVM values. The meaning of each operator is in `ir.operators`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from math import copysign, isnan

from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Load, Reinterpret, Select, Var
from tilewright.ir.operators import APPROXIMATE, Op, rounds
from tilewright.targets.llvm import conversions, math
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.math.arithmetic import fma
from tilewright.targets.llvm.values import Val


def _divide(a: Val, b: Val, *, remainder: bool, floor: bool) -> Val:
    """The two divisions that would trap, by zero and of the lowest value by -1, are kept from the hardware."""
    select, is_signed = a.code.select, a.dtype.kind == "int"
    by_zero = b.eq(0)
    divisor = select(by_zero | b.eq(-1) if is_signed else by_zero, 1, b)
    result = a % divisor if remainder else a // divisor
    if floor and is_signed:
        left = a % divisor
        result = select(left.ne(0) & ((left ^ b) < 0), left + b if remainder else result - 1, result)
    if not remainder:
        result = select(by_zero, 0, select(b.eq(-1), -a, result) if is_signed else result)
    return result


def _shift(a: Val, count: Val, *, left: bool) -> Val:
    select, bits = a.code.select, a.dtype.bits
    in_range = (count >= 0) & (count < bits)
    if not left and a.dtype.kind == "int":
        return a >> select(in_range, count, bits - 1)
    return select(in_range, a << count if left else a >> count, 0)


def _extreme(op: Op, a: Val, b: Val) -> Val:
    if a.dtype.is_float:
        return a.code.elementwise(f"{op}imumnum", a, b)
    return a.max(b) if op is Op.MAX else a.min(b)


def _extreme_with_constant(op: Op, a: Val, bound: float) -> Val:
    """One comparison does it, as in a ReLU. The bound wins a tie unless it is the losing zero."""
    if bound == 0 and (copysign(1, bound) < 0) == (op is Op.MAX):
        return a.code.select(a >= bound if op is Op.MAX else a <= bound, a, bound)
    return a.max(bound) if op is Op.MAX else a.min(bound)


def _magnitude(integer: Val) -> Val:
    return integer.max(-integer) if integer.dtype.kind == "int" else integer


def _intrinsic(name: str) -> Callable[[Val], Val]:
    return lambda value: value.code.elementwise(name, value)


_OPERATORS: dict[Op, Callable[..., Val]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOORDIV: partial(_divide, remainder=False, floor=True),
    Op.FLOORMOD: partial(_divide, remainder=True, floor=True),
    Op.TRUNCDIV: partial(_divide, remainder=False, floor=False),
    Op.TRUNCMOD: partial(_divide, remainder=True, floor=False),
    Op.MIN: partial(_extreme, Op.MIN),
    Op.MAX: partial(_extreme, Op.MAX),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: partial(_shift, left=True),
    Op.SHR: partial(_shift, left=False),
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: Val.eq,
    Op.NE: Val.ne,
    Op.NEG: operator.neg,
    Op.NOT: operator.invert,
    Op.ABS: lambda value: value.code.elementwise("fabs", value) if value.dtype.is_float else _magnitude(value),
    Op.FLOOR: _intrinsic("floor"),
    Op.CEIL: _intrinsic("ceil"),
    Op.TRUNC: _intrinsic("trunc"),
    Op.RINT: _intrinsic("roundeven"),
    Op.SQRT: _intrinsic("sqrt"),
    Op.POPCOUNT: _intrinsic("ctpop"),
    Op.CLZ: lambda a: a.code.intrinsic("ctlz", [a, a.code.const(0, BOOL)], a.dtype, a.lanes, overloads=[a]),
    Op.COPYSIGN: lambda a, b: a.code.elementwise("copysign", a, b),
    Op.FMA: fma,
    Op.IEEE_DIV: operator.truediv,
    Op.IEEE_SQRT: _intrinsic("sqrt"),
    **{op: partial(math.approximate, op) for op in APPROXIMATE},
}


def apply(op: Op, dtype: DType, *args: Val) -> Val:
    result = _OPERATORS[op](*args[0].code.unify(*args))
    return conversions.rounded(result, dtype) if rounds(op, dtype) else result


class Evaluator:
    """Emits expressions at one point of a function, each distinct one once. Subclasses say how to load."""

    def __init__(self, code: Code, values: Mapping[Var, Val]) -> None:
        self.code, self.values = code, values
        self._known: dict[Expr, Val] = {}

    def __call__(self, expr: Expr) -> Val:
        if expr not in self._known:
            self._known[expr] = self.emit(expr)
        return self._known[expr]

    def load(self, load: Load) -> Val:
        raise AssertionError("the host reads no memory")

    def emit(self, expr: Expr) -> Val:
        match expr:
            case Var():
                return self.values[expr]
            case Const():
                return self.code.const(expr.value, expr.dtype.working)
            case Load():
                return self.load(expr)
            case Cast():
                return conversions.convert(self(expr.value), expr.value.dtype, expr.dtype)
            case Reinterpret():
                raw = conversions.to_stored(self(expr.value), expr.value.dtype)
                return conversions.from_stored(raw.bits_as(conversions.stored_type(expr.dtype)), expr.dtype)
            case Select():
                return self.code.select(*map(self, expr.operands))
            case Apply(op=Op.FLOORDIV | Op.FLOORMOD, args=(a, Const(value=divisor))) if divisor > 0:
                return floor_by_constant(expr.op, self(a), divisor)
            case Apply(op=Op.MIN | Op.MAX, args=(a, Const() as b) | (Const() as b, a)) if a.dtype.is_float:
                return self(a) if isnan(b.value) else _extreme_with_constant(expr.op, self(a), b.value)
        assert isinstance(expr, Apply)
        return apply(expr.op, expr.args[0].dtype, *map(self, expr.args))


def floor_by_constant(op: Op, a: Val, divisor: int) -> Val:
    if divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1 if op is Op.FLOORDIV else a & divisor - 1
    # For negative a, floor(a / d) is ~(~a / d), and ~a is not negative.
    sign = a >> a.dtype.bits - 1 if a.dtype.kind == "int" else 0
    quotient = ((a ^ sign) // divisor) ^ sign
    return quotient if op is Op.FLOORDIV else a - quotient * divisor
