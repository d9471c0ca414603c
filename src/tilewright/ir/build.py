"""Constructors for expressions. They fold constants in their own type and apply only identities that always hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from tilewright.ir import operators
from tilewright.ir.dtypes import BOOL, FLOAT8_E5M2, FLOAT64, INDEX, DType
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Reinterpret, Select, static_value
from tilewright.ir.operators import APPROXIMATE, Array, Op, convert, evaluate, result_type

Index = Expr | int

_RING = {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul}


def const(value: float, dtype: DType) -> Const:
    """The constant nearest to a Python number; an integer out of range wraps."""
    if dtype.is_integer and isinstance(value, int):
        return Const(dtype.wrap(int(value)), dtype)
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
    return value if isinstance(value, Expr) else const(value, INDEX)


def apply(op: Op, *args: Expr) -> Expr:
    dtype = args[0].dtype
    assert all(arg.dtype is dtype for arg in args), f"{op} of mixed types: {args}"
    constants = [arg.value for arg in args if isinstance(arg, Const)]
    if len(constants) == len(args) and dtype.is_integer and op in _RING:  # The usual case, without NumPy's overhead.
        return const(_RING[op](*constants), dtype)
    if len(constants) == len(args) and op not in APPROXIMATE:
        with np.errstate(all="ignore"):
            return _from_numpy(evaluate(op, dtype, *constants), result_type(op, dtype))
    if len(args) == 2 and not dtype.is_float and (simpler := _integer_identity(op, *args)) is not None:
        return simpler
    return Apply(op, args)


def _integer_identity(op: Op, a: Expr, b: Expr) -> Expr | None:
    if isinstance(a, Const) and op in (Op.ADD, Op.MUL, Op.AND, Op.OR):
        a, b = b, a
    match op, static_value(b):
        case (Op.ADD | Op.SUB | Op.OR, 0) | (Op.MUL | Op.FLOORDIV, 1):
            return a
        case (Op.MUL | Op.AND, 0):
            return b
        case (Op.AND | Op.OR, 1) if a.dtype is BOOL:
            return a if op is Op.AND else b
    return a if a is b and op in (Op.AND, Op.OR, Op.MIN, Op.MAX) else None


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
    return lambda a, b: apply(op, index(a), index(b))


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


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to each node of an expression, operands first, once per distinct node."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = rule(with_operands(expr, tuple(rewrite(operand) for operand in expr.operands)))
        return done[expr]

    return rewrite


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return rewriter(lambda node: values.get(node, node))(expr)
