"""Constructors for expressions. They fold constants in their own type and apply only identities that always hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from tilewright.ir import operators
from tilewright.ir.dtypes import BOOL, FLOAT8_E5M2, FLOAT64, INDEX, DType
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Reinterpret, Select
from tilewright.ir.operators import APPROXIMATE, COMPARISONS, Array, Op, convert, evaluate, result_type

Index = Expr | int

_ON_INTEGERS: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: lambda a, b: b and a // b,
    Op.FLOORMOD: lambda a, b: b and a % b,
    Op.MIN: min,
    Op.MAX: max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}
"""The usual folds, without NumPy's overhead."""
_COMMUTING = frozenset({Op.ADD, Op.MUL, Op.AND, Op.OR})
_IDEMPOTENT = frozenset({Op.AND, Op.OR, Op.MIN, Op.MAX})


def const(value: float, dtype: DType) -> Const:
    """The constant nearest to a Python number; an integer out of range wraps."""
    if dtype.is_integer and isinstance(value, int):
        return Const(dtype.wrap(int(value)), dtype)
    if dtype is FLOAT64 and type(value) is float and value == value:
        return Const(value, dtype)
    if value in (-math.inf, math.inf) and dtype.has_infinity:  # Converting would saturate an 8-bit one.
        return Const(float(value), dtype)
    if isinstance(value, int) and dtype is not FLOAT64 and (excess := value.bit_length() - 53) > 0:
        value = (value >> excess | (value % (1 << excess) > 0)) << excess  # Rounded to odd, to round only once below.
    with np.errstate(all="ignore"):
        return _from_numpy(convert(np.float64(value), FLOAT64, dtype), dtype)


def _from_numpy(value: Array, dtype: DType) -> Const:
    """All NaNs are one node, so they must be one value: otherwise the first one made would lend the rest its sign."""
    return Const(math.nan if value != value else float(value) if dtype.is_float else value.item(), dtype)


TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO, ONE = Const(0, INDEX), Const(1, INDEX)


def index(value: Index) -> Expr:
    return value if isinstance(value, Expr) else _index(value)


@lru_cache(1024, typed=True)
def _index(value: int) -> Const:
    return const(value, INDEX)


def apply(op: Op, *args: Expr) -> Expr:
    a, b, dtype = args[0], args[-1], args[0].dtype
    assert b.dtype is dtype is args[len(args) // 2].dtype, f"{op} of mixed types: {args}"
    if type(a) is Const and type(b) is Const:
        if dtype.is_integer and op in _ON_INTEGERS:
            value = _ON_INTEGERS[op](a.value, b.value)
            return (TRUE if value else FALSE) if op in COMPARISONS else Const(dtype.wrap(value), dtype)
        if dtype is BOOL and op in _IDEMPOTENT:
            return TRUE if _ON_INTEGERS[op](a.value, b.value) else FALSE
        constants = [arg.value for arg in args if isinstance(arg, Const)]
        if len(constants) == len(args) and op not in APPROXIMATE:
            with np.errstate(all="ignore"):
                return _from_numpy(evaluate(op, dtype, *constants), result_type(op, dtype))
    if len(args) == 2 and not dtype.is_float and (simpler := _integer_identity(op, a, b)) is not None:
        return simpler
    return Apply(op, args)


def _integer_identity(op: Op, a: Expr, b: Expr) -> Expr | None:
    if type(a) is Const and op in _COMMUTING:
        a, b = b, a
    if type(b) is Const and 0 <= b.value <= 1:
        match b.value, op:
            case (0, Op.ADD | Op.SUB | Op.OR) | (1, Op.MUL | Op.FLOORDIV):
                return a
            case (0, Op.MUL | Op.AND):
                return b
            case (1, Op.AND | Op.OR) if a.dtype is BOOL:
                return a if op is Op.AND else b
    return a if a is b and op in _IDEMPOTENT else None


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and value.dtype.is_integer and dtype.is_integer:
        return const(value.value, dtype)
    if isinstance(value, Const):
        with np.errstate(all="ignore"):
            return _from_numpy(convert(value.value, value.dtype, dtype), dtype)
    if isinstance(value, Cast) and value.dtype.holds(value.value.dtype):
        source = value.value.dtype
        # Through a float, an integer would saturate where it otherwise wraps, and so would an 8-bit infinity.
        if source.is_float == value.dtype.is_float and not (source is dtype is FLOAT8_E5M2):
            return cast(value.value, dtype)
    return Cast(value, dtype)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Const) and value.dtype.is_float and dtype.is_integer and not math.isnan(value.value):
        return _from_numpy(operators.reinterpret(value.value, value.dtype, dtype), dtype)
    return value if value.dtype is dtype else Reinterpret(value, dtype)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if isinstance(condition, Const):
        return if_true if condition.value else if_false
    return if_true if if_true is if_false else Select(condition, if_true, if_false)


def _on_indices(op: Op) -> Callable[[Index, Index], Expr]:
    return lambda a, b: apply(op, a if isinstance(a, Expr) else _index(a), b if isinstance(b, Expr) else _index(b))


add, sub, mul = _on_indices(Op.ADD), _on_indices(Op.SUB), _on_indices(Op.MUL)
floordiv, floormod = _on_indices(Op.FLOORDIV), _on_indices(Op.FLOORMOD)
minimum, maximum = _on_indices(Op.MIN), _on_indices(Op.MAX)
less, at_most, equal = _on_indices(Op.LT), _on_indices(Op.LE), _on_indices(Op.EQ)


def ceildiv(a: Index, positive: Index) -> Expr:
    return floordiv(add(a, sub(positive, 1)), positive)


def clamp(value: Index, lowest: Index, highest: Index) -> Expr:
    return minimum(maximum(value, lowest), highest)


def product(factors: Iterable[Index]) -> Expr:
    return reduce(mul, factors, index(1))


def negate(condition: Expr) -> Expr:
    return apply(Op.NOT, condition)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        if condition is not TRUE:
            result = apply(Op.AND, result, condition)
    return result


def balanced(op: Op, terms: Sequence[Expr], neutral: Expr) -> Expr:
    """Combine any number of terms into a shallow expression."""
    if len(terms) < 2:
        return terms[0] if terms else neutral
    half = len(terms) // 2
    return apply(op, balanced(op, terms[:half], neutral), balanced(op, terms[half:], neutral))


def safe_value(buffer: Buffer) -> Const:
    return buffer.safe_value or const(0, buffer.dtype)


def reduction_identity(op: Op, dtype: DType) -> Const:
    if op not in (Op.MIN, Op.MAX):
        return const(-1 if op is Op.AND else 0, dtype)
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return const(lowest if op is Op.MAX else highest, dtype)


def neutral(op: Op, dtype: DType) -> Const:
    """What leaves any element as it is, even a NaN or a negative zero."""
    return const(-0.0 if op is Op.ADD else math.nan, dtype) if dtype.is_float else reduction_identity(op, dtype)


def reduction_result(op: Op, total: Expr, dtype: DType) -> Expr:
    """An accumulator as a `dtype`. A maximum or minimum is exact, so an 8-bit infinity stays one."""
    result = cast(total, dtype)
    if op in (Op.MIN, Op.MAX) and dtype is FLOAT8_E5M2:
        for end in (-math.inf, math.inf):
            result = select(apply(Op.EQ, total, const(end, total.dtype)), const(end, dtype), result)
    return result


def row_major_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def unraveled(number: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The indices of a shape's `number`-th element, row-major. Only the first can be out of range."""
    quotients = (floordiv(number, stride) for stride in row_major_strides(shape))
    return tuple(floormod(at, shape[axis]) if axis else at for axis, at in enumerate(quotients))


def tensor_strides(tensor: Buffer) -> tuple[Expr, ...]:
    return tensor.strides or row_major_strides(tensor.shape)


def with_operands(expr: Expr, operands: tuple[Expr, ...]) -> Expr:
    if operands == expr.operands:
        return expr
    match expr:
        case Apply():
            return apply(expr.op, *operands)
        case Cast():
            return cast(operands[0], expr.dtype)
        case Reinterpret():
            return reinterpret(operands[0], expr.dtype)
        case Load():
            return Load(expr.buffer, operands, expr.cache)
    return select(*operands)


def rewriter(rule: Callable[[Expr], Expr], done: dict[Expr, Expr] | None = None) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to each node of an expression, operands first, once per distinct node.

    Rewriters with the same rule may share what they have `done`.
    """
    return _Rewriter(rule, {} if done is None else done).rewrite


@dataclass(slots=True)
class _Rewriter:
    """A recursive closure would be a reference cycle, and keep all that it has seen until a garbage collection."""

    rule: Callable[[Expr], Expr]
    done: dict[Expr, Expr]

    def rewrite(self, expr: Expr) -> Expr:
        if (new := self.done.get(expr)) is None:
            new = with_operands(expr, tuple([self.rewrite(x) for x in expr.operands])) if expr.operands else expr
            new = self.done[expr] = self.rule(new)
        return new


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return rewriter(lambda node: values.get(node, node))(expr)
