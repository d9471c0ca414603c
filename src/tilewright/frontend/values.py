"""Run-time scalars: promotion, and Python's operators on them.

An `int32` computed from block indices, loop indices, sizes and literals alone never overflows: it is carried in 64
bits. One that involves data wraps, except that the sums and products in a subscript are redone in 64 bits. So a flat
index above 2³¹ finds its element, and a hash of loaded integers still wraps. A `float32` that is chosen or computed
from Python floats has a 64-bit twin too, which stands in for it beside a `float64`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.analysis.facts import Facts
from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.dtypes import dtype as _dtype
from tilewright.frontend.tracer import is_tracing, tracer
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, BY_NAME, FLOAT16, FLOAT32, FLOAT64, INDEX, INT32, INT64, UINT64, DType
from tilewright.ir.expressions import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_SIZE, Apply, Const, Expr, Var
from tilewright.ir.operators import COMPARISONS, Op

_RING = (Op.ADD, Op.SUB, Op.MUL)
_DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD)
_BITWISE = (Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR)
_ON_LITERALS = (*_RING, Op.DIV, Op.MIN, Op.MAX)
_ON_BOOLEANS = {Op.MUL: Op.AND, Op.MIN: Op.AND, Op.MAX: Op.OR} | {op: op for op in (Op.ADD, Op.SUB, Op.AND, Op.OR)}
_ON_VECTORS = (*_RING, Op.DIV)


def _operator(op: Op, *, reflected: bool = False) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: object) -> Any:
        if not is_scalar(other):
            return NotImplemented
        if op in _ON_VECTORS and (self.is_vector or getattr(other, "is_vector", False)):
            from tilewright.frontend.vectors import on_each_lane

            return on_each_lane(partial(binary, op), *((other, self) if reflected else (self, other)))
        return binary(op, other, self) if reflected else binary(op, self, other)

    return method


class Value:
    """A scalar that is known only when the kernel runs.

    `wide` is a 32-bit value's twin in 64-bit arithmetic, and `is_index` says that an `int32`'s twin is its true value.
    """

    __array_ufunc__ = None
    is_vector = False

    def __init__(self, expr: Expr, wide: Expr | None = None, *, is_index: bool = False) -> None:
        if (_is_unwieldy(expr) or (wide and _is_unwieldy(wide))) and is_tracing():
            expr, wide = tracer().let(expr), wide and tracer().let(wide)
        self.expr, self.wide, self.is_index = expr, wide, is_index
        if expr.loads and is_tracing():
            tracer().watch(self)

    def freeze(self, name: str = "t") -> None:
        """Make this value's loads now."""
        self.expr, *wide = tracer().freeze(self.expr, *filter(None, [self.wide]), name=name)
        self.wide = wide[0] if wide else None
        tracer().forget(self)

    @staticmethod
    def index(wide: Expr, dtype: DType = INT32) -> Value:
        return Value(build.cast(wide, INT32), wide, is_index=True) if dtype is INT32 else Value(wide)

    @property
    def dtype(self) -> dtype:
        return dtype(self.expr.dtype)

    @property
    def name(self) -> str:
        """Only a size, an index or a parameter has one."""
        if not isinstance(known := self.wide if self.is_index else self.expr, Var):
            raise AttributeError(f"`{self}` has no name")
        return known.name

    @property
    def value(self) -> Any:
        """Only a constant has one."""
        if not isinstance(known := self.wide if self.is_index else self.expr, Const):
            raise AttributeError(f"`{self}` is known only at run time, so it has no `.value`")
        return known.value

    def astype(self, dtype: object, span: object = None) -> Any:
        return _dtype(dtype)(self)

    def equal(self, other: object, span: object = None) -> Value:
        return binary(Op.EQ, self, other)

    def same_as(self, other: object) -> bool:
        return isinstance(other, Value) and self.expr is other.expr

    def __repr__(self) -> str:
        return repr(self.wide or self.expr)

    def _constant(self, remedy: str) -> Any:
        known = self.wide if self.is_index else self.expr
        if not isinstance(known, Const):
            raise CompileError(f"`{self}` is known only at run time, and Python needs its value now", remedy)
        return known.value

    def __bool__(self) -> bool:
        match self.expr:
            case Apply(op=Op.EQ | Op.NE as op) if _is_size(self) and not is_tracing():
                return op is Op.NE  # To a factory, a dynamic size equals only itself, so it takes its general path.
        return bool(
            self._constant("Branch with `if`, `and` and `or` in a kernel or @T.macro; elsewhere use T.if_then_else.")
        )

    def __index__(self) -> int:
        return int.__index__(
            self._constant(
                "Use a compile-time integer: a Python list cannot take a run-time index, nor `range` outside `for`."
            )
        )

    def __int__(self) -> int:
        return int(self._constant("Convert it with T.int32(...)."))

    def __float__(self) -> float:
        return float(self._constant("Convert it with T.float32(...), and use T's math functions."))

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOORDIV), _operator(Op.FLOORDIV, reflected=True)
    __mod__, __rmod__ = _operator(Op.FLOORMOD), _operator(Op.FLOORMOD, reflected=True)
    __and__, __rand__ = _operator(Op.AND), _operator(Op.AND, reflected=True)
    __or__, __ror__ = _operator(Op.OR), _operator(Op.OR, reflected=True)
    __xor__, __rxor__ = _operator(Op.XOR), _operator(Op.XOR, reflected=True)
    __lshift__, __rlshift__ = _operator(Op.SHL), _operator(Op.SHL, reflected=True)
    __rshift__, __rrshift__ = _operator(Op.SHR), _operator(Op.SHR, reflected=True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, reflected=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, reflected=True)
    __eq__, __ne__ = _operator(Op.EQ), _operator(Op.NE)

    def __hash__(self) -> int:
        # A set or a dictionary would silently find no match.
        return hash(self._constant("Compare it with `==`.")) if is_tracing() and not _is_size(self) else id(self)

    def __neg__(self) -> Value:
        return self._with_sign(Op.NEG) if self.expr.dtype.is_float else binary(Op.SUB, self.dtype(0), self)

    def _with_sign(self, op: Op) -> Value:
        return Value(build.apply(op, self.expr), self.wide and build.apply(op, self.wide))

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        if as_value(self).expr.dtype.is_float:
            raise CompileError(f"`~` takes an integer or a boolean, not {self.dtype}")
        return Value(build.apply(Op.NOT, self.expr))

    def __abs__(self) -> Value:
        if as_value(self).is_index:
            return binary(Op.MAX, self, -self)
        if self.expr.dtype.is_float:
            return self._with_sign(Op.ABS)
        return Value(self.expr if self.expr.dtype.kind in ("uint", "bool") else build.apply(Op.ABS, self.expr))

    def __pow__(self, exponent: object) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: object) -> Value:
        return power(base, self)


class StaticInt(int):
    """A constant extent or quotient: a Python integer, with the members of a run-time one."""

    dtype, value = dtype("int32"), property(int)

    def astype(self, dtype: object, span: object = None) -> Any:
        return _dtype(dtype)(self)


class PackedVector(Value):
    """A vector in one integer, with its first lane lowest."""

    is_vector = True

    def __init__(self, expr: Expr, kind: dtype) -> None:
        super().__init__(expr)
        self._kind = kind

    @property
    def dtype(self) -> dtype:
        return self._kind

    def __getitem__(self, lane: int) -> object:
        from tilewright.frontend.vectors import lanes_of

        return lanes_of(self, self._kind.lanes)[lane]


class _Count(Value):
    """A sum of booleans. It is an int32, but like them it may be a condition."""


class _NarrowShift(Value):
    """A left shift of an 8- or 16-bit integer. Converted straight to a wider type, it is done in that type.

    It holds its operands, so that the tracer settles their loads and leaves the shift open. A name closes it.
    """

    def __init__(self, operand: Expr, count: Expr) -> None:
        self._operands = Value(operand), Value(count)
        self.wide, self.is_index, self.is_open = None, False, True

    @property
    def expr(self) -> Expr:  # type: ignore[override]
        return self.done_in(self._operands[0].expr.dtype)

    def done_in(self, kind: DType) -> Expr:
        return build.apply(Op.SHL, *(build.cast(operand.expr, kind) for operand in self._operands))

    def freeze(self, name: str = "t") -> None:
        self.is_open = False
        for operand in self._operands:
            operand.freeze(name)


class _UntypedPower(Value):
    """2 to an integer of either sign. A float holds it exactly, but would round a sum that Python makes in integers."""

    def _with_sign(self, op: Op) -> Value:
        signed = super()._with_sign(op)
        return _UntypedPower(signed.expr, signed.wide)


def _require_typed(*operands: object) -> None:
    """An untyped power needs a float beside it."""
    others = [as_value(thing) for thing in operands if not isinstance(thing, _UntypedPower)]
    if len(others) < len(operands) and not any(other.expr.dtype.is_float for other in others):
        raise CompileError(
            "`2 ** n` is an integer or a float by the sign of `n`, which is not known here",
            "Write `1 << n` for an integer, or `2.0 ** n` for a float.",
        )


def _is_unwieldy(expr: Expr) -> bool:
    return expr.depth > MAX_EXPRESSION_DEPTH or expr.tree_size > MAX_EXPRESSION_SIZE


def _is_size(value: Value) -> bool:
    sizes = (value.wide or value.expr).variables
    return bool(sizes) and all(var.serial < 0 for var in sizes)


def is_scalar(thing: object) -> bool:
    return isinstance(thing, Value | Real) or (isinstance(thing, np.generic) and thing.dtype.name in BY_NAME)


def _is_int_literal(thing: object) -> bool:
    return isinstance(thing, Integral) and not isinstance(thing, bool)


def as_value(thing: object) -> Value:
    """A Python integer counts as int32, or wider if it must, and a Python float as float32."""
    match thing:
        case Value(is_vector=True):
            raise CompileError(
                f"a {thing.dtype} is {thing.dtype.lanes} values, and one is needed here",
                "Use T.extract_lane, T.reinterpret, or T.max2 and its kin.",
            )
        case Value():
            return thing
        case bool() | np.bool_():
            return Value(Const(bool(thing), BOOL))
        case Integral():
            for holder in (INT32, INT64, UINT64):
                if holder.limits[0] <= int(thing) <= holder.limits[1]:
                    return convert(thing, holder)
            raise CompileError(f"{thing} does not fit in 64 bits")
        case np.generic() if not isinstance(thing, float) and is_scalar(thing):
            return Value(build.const(float(thing.item()), BY_NAME[thing.dtype.name]))
        case Real():
            return Value(build.const(float(thing), FLOAT32))
    raise CompileError(f"expected a scalar, got {describe(thing)}", getattr(thing, "scalar_remedy", ""))


def as_value_or_vector(thing: object) -> Value:
    """The operand of an operation that only moves bits, and so also takes a packed vector."""
    return thing if isinstance(thing, Value) else as_value(thing)


def of_same_type(model: Value, expr: Expr) -> Value:
    return PackedVector(expr, model.dtype) if model.is_vector else Value(expr)


def describe(thing: object) -> str:
    if isinstance(thing, Value):
        return f"the run-time {thing.dtype} `{thing}`"
    text = repr(thing)
    return text if len(text) <= 60 and "\n" not in text else f"a {type(thing).__name__}"


def convert(thing: object, target: DType) -> Value:
    if isinstance(thing, Real):  # Straight from the literal, so that it is rounded once.
        constant = build.const(int(thing) if isinstance(thing, Integral) else float(thing), target)
        return Value.index(build.cast(constant, INDEX)) if target is INT32 else Value(constant)
    value = as_value(thing)
    if value.expr.dtype is target:
        return value
    if isinstance(value, _NarrowShift) and value.is_open and target.bits > value.expr.dtype.bits:
        return Value(build.cast(value.done_in(target if target.is_integer else INT32), target))
    if value.wide and (value.is_index or value.wide.dtype is target is FLOAT64):
        return Value(build.cast(value.wide, target))
    return Value(build.cast(value.expr, target))


def converted_exactly(thing: object, target: DType) -> Value:
    """`convert`, to a value of just that type: no later conversion can see what this one left out."""
    value = convert(thing, target)
    return value if target is INT32 else Value(value.expr)


def as_index(thing: object, role: str) -> Expr:
    """The 64-bit form of a subscript or an extent."""
    if not is_scalar(thing) or (value := as_value(thing)).expr.dtype.is_float:
        _require_typed(*filter(is_scalar, [thing]))
        raise CompileError(f"{role} must be an integer, not {describe(thing)}")
    return value.wide or convert(value, INDEX).expr


def as_static_int(thing: object, role: str, remedy: str = "") -> int:
    expr = as_index(thing, role)
    if not isinstance(expr, Const):
        raise CompileError(f"{role} must be known while compiling, and `{thing}` is not", remedy)
    return int(expr.value)


def as_integer(thing: object, role: str) -> Any:
    """An integer, whether Python's or a run-time one, as it was given."""
    as_index(thing, role)
    return thing


def as_condition(thing: object) -> Expr:
    """A number counts as true where it is not zero."""
    value = as_value(thing)
    return value.expr if value.expr.dtype is BOOL else binary(Op.NE, value, value.dtype(0)).expr


def as_boolean(thing: object, role: str) -> Expr:
    if not _is_logical(value := as_value(thing)):
        raise CompileError(f"{role} must be boolean, and `{thing}` is {value.dtype}", "Compare it, as in `x != 0`.")
    return as_condition(value)


def _is_logical(thing: object) -> bool:
    return isinstance(thing, _Count | bool) or (isinstance(thing, Value) and thing.expr.dtype is BOOL)


def common_type(a: object, b: object) -> DType:
    first, second = (as_value(thing).expr.dtype for thing in (a, b))
    if first.is_float or second.is_float:
        _require_typed(a, b)
        return max(first, second, key=lambda kind: (kind.is_float, kind.bits, kind is FLOAT16))
    result = max(first, second, key=lambda kind: (kind.is_integer, kind.bits, kind.kind == "uint"))
    for thing in (a, b):
        if result.kind == "uint" and isinstance(thing, Integral) and int(thing) < 0:
            raise CompileError(f"the literal {thing} is negative, and the other operand is {result}", "Cast one side.")
    return result


def _operand_type(op: Op, a: object, b: object) -> DType:
    if op in _BITWISE and _is_int_literal(a) != _is_int_literal(b):
        literal, other = (a, b) if _is_int_literal(a) else (b, a)
        own = as_value(other).expr.dtype
        if own.is_integer:
            assert isinstance(literal, Integral)
            # A mask for an unsigned operand may be negative, as in `x & ~15`.
            lowest = own.limits[0] if op in (Op.SHL, Op.SHR) else -(1 << own.bits - (own.kind == "int"))
            if not lowest <= int(literal) <= own.limits[1]:
                raise CompileError(
                    f"the literal {literal} does not fit the other operand's {own}", "Cast that operand."
                )
            return own
    common = common_type(a, b)
    if common.is_float and op in (*_DIVISIONS, *_BITWISE):
        raise CompileError(f"{op} takes integers, not {common}", "Cast the operands, or use `/` and T.floor.")
    if op in _DIVISIONS and _is_int_literal(b) and b == 0:
        raise CompileError("division by zero")
    if op is Op.DIV and not common.is_float:
        raise CompileError("`/` between two integers is ambiguous", "Use `//`, or cast one side to a float.")
    return INT32 if common is BOOL and op not in (Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE) else common


def _beside(thing: object, other: object) -> object:
    """A Python number is no reason to widen a narrow shift, unless it is an integer that the type cannot hold."""
    if not isinstance(thing, _NarrowShift) or not isinstance(other, int | float):
        return thing
    lowest, highest = thing.expr.dtype.limits
    return Value(thing.expr) if isinstance(other, float) or lowest <= other <= highest else thing


def binary(op: Op, a: object, b: object) -> Value:
    if op not in _ON_BOOLEANS or not (_is_logical(a) and _is_logical(b)):
        return _binary(op, a, b)
    are_booleans = common_type(a, b) is BOOL
    result = _binary(_ON_BOOLEANS[op] if are_booleans else op, a, b)
    return result if result.expr.dtype is BOOL else _Count(result.expr)


def _binary(op: Op, a: object, b: object) -> Value:
    common = _operand_type(op, a, b)
    if op is Op.SHR and isinstance(a, _NarrowShift):  # `(x << 4) >> n` drops the top bits, whatever the type of `n`.
        a = Value(a.expr)
    left, right = convert(_beside(a, b), common), convert(_beside(b, a), common)
    if op in (Op.EQ, Op.NE) and common.is_integer and (left.expr, left.wide) == (right.expr, right.wide):
        return Value(Const(op is Op.EQ, BOOL))
    if op is Op.SHL and common.bits < 32:
        return _NarrowShift(left.expr, right.expr)
    if common is FLOAT32 and op in _ON_LITERALS and _is_from_literals(a) and _is_from_literals(b):
        twin = build.apply(op, convert(a, FLOAT64).expr, convert(b, FLOAT64).expr)
        return Value(build.apply(op, left.expr, right.expr), twin)
    if common is not INT32 or op in _BITWISE:
        return Value(build.apply(op, left.expr, right.expr))
    if op in COMPARISONS and (indices := [side for side in (left, right) if side.is_index]):
        # Beside data, a literal is better left narrow.
        if len(indices) == 2 or indices[0].wide is not _widened_constant(indices[0].expr):
            return Value(build.apply(op, convert(left, INDEX).expr, convert(right, INDEX).expr))
    if left.wide and right.wide and left.is_index and right.is_index:
        return Value.index(build.apply(op, left.wide, right.wide))
    wide = build.apply(op, as_index(left, ""), as_index(right, "")) if op in _RING else None
    return Value(build.apply(op, left.expr, right.expr), wide)


def _is_from_literals(thing: object) -> bool:
    """Whether it is a Python number, or a float32 with a twin."""
    if isinstance(thing, Value):
        return thing.wide is not None and thing.wide.dtype is FLOAT64
    return isinstance(thing, int | float)


def _loses_precision(thing: object) -> bool:
    return _is_from_literals(thing) and convert(thing, FLOAT64).expr is not build.cast(as_value(thing).expr, FLOAT64)


def _widened_constant(expr: Expr) -> Expr | None:
    return build.cast(expr, INDEX) if isinstance(expr, Const) else None


def alternatives(a: object, b: object) -> tuple[list[tuple[Expr, Expr]], Callable[..., Value]]:
    """Two values in their common type, then any twins, and how to make a value of what is chosen from each pair."""
    if isinstance(a, Value) and isinstance(b, Value) and a.is_vector and a.dtype == b.dtype:
        return [(a.expr, b.expr)], partial(of_same_type, a)
    common = common_type(a, b)
    a, b = _beside(a, b), _beside(b, a)
    first, second = convert(a, common), convert(b, common)
    if first.wide and second.wide and first.is_index and second.is_index:
        return [(first.wide, second.wide)], Value.index
    pairs = [(first.expr, second.expr)]
    if common is FLOAT32 and (all(map(_is_from_literals, (a, b))) or any(map(_loses_precision, (a, b)))):
        pairs.append((convert(a, FLOAT64).expr, convert(b, FLOAT64).expr))
    return pairs, Value


def select(condition: Expr, if_true: object, if_false: object) -> Value:
    pairs, as_result = alternatives(if_true, if_false)
    return as_result(*(build.select(condition, *pair) for pair in pairs))


_WHOLE_POWERS = (0, 1, 2, 3, 4)  # Beyond these, the roundings add up to much more than pow's own.


def power(base: object, exponent: object) -> Value:
    value = as_value(base)
    known = exponent.expr.value if isinstance(exponent, Value) and isinstance(exponent.expr, Const) else exponent
    if isinstance(known, float | np.floating) and known in _WHOLE_POWERS:
        value, exponent = convert(base, common_type(base, exponent)), int(known)
    elif isinstance(exponent, Value) and isinstance(known, int) and known >= 0 and not value.expr.dtype.is_float:
        value, exponent = convert(base, common_type(base, exponent)), known
    if isinstance(exponent, Integral) and int(exponent) >= 0:
        result = convert(1, value.expr.dtype)
        for position, bit in enumerate(f"{int(exponent):b}"):
            result = result * result if position else result
            if bit == "1":
                result = result * value if position else value
        return result
    if _is_int_literal(base) and base == 2 and as_value(exponent).expr.dtype.is_integer:
        return _power_of_two(as_value(exponent))
    if not (common := common_type(base, exponent)).is_float:
        raise CompileError("an integer's exponent must be a constant that is not negative", "Cast the base to a float.")
    return binary(Op.POW, base if common is FLOAT64 else value, exponent)


def _power_of_two(exponent: Value) -> Value:
    """An integer or a float, as in Python, by what is known of the exponent's sign."""
    facts = tracer().annotations.facts if is_tracing() else Facts()
    count = convert(exponent, INDEX).expr if exponent.is_index else exponent.expr
    lowest, highest = facts.interval(count)
    if lowest >= 0 or (count.dtype is INDEX and facts.proves_at_most(build.ZERO, count)):
        return binary(Op.SHL, as_value(1), exponent)
    twins = (build.apply(Op.POW, build.const(2, kind), convert(exponent, kind).expr) for kind in (FLOAT32, FLOAT64))
    return (Value if highest <= 0 else _UntypedPower)(*twins)
