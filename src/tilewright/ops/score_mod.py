"""Turns attention's `score_mod` into an expression that a kernel can hold.

    lambda score, batch, head, query, key: score + slopes[head] * (key - query) / 8.0
        →   score + table0[head] * (key - query) / number0,   with the arguments slopes and 8.0

Each call traces the function again, so nothing that it reads can go stale. Its arrays and numbers become the kernel's
arguments, and expressions are interned, so a new lambda or a new number still finds the same plan and kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType
from typing import Any, NamedTuple

from tilewright.dynamo import in_graph
from tilewright.errors import ArgumentError, CompileError, Location
from tilewright.frontend.reads import wrapped
from tilewright.frontend.tracer import tracing
from tilewright.frontend.values import Value, as_value, convert, describe, is_scalar
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX, INT32, DType
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Alloc, Block, If, Let, Store
from tilewright.ops.derivatives import derivative
from tilewright.ops.stand_ins import StandIns

_SCORE = Var("score", FLOAT32)
_LIMITS = dict.fromkeys(("batch", "head", "key"), (0, INT32.limits[1] - 1))
_INDICES = [
    tuple(Var(name, kind, _LIMITS.get(name)) for kind in (INT32, INDEX)) for name in ("batch", "head", "query", "key")
]
"""Arithmetic on them has 32 bits, and subscripts have 64."""
_BY_CONSTANTS = (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD, Op.SHL, Op.SHR)
"""These are far faster where the right operand is compiled in."""


class Formula(NamedTuple):
    """An expression of a score and its indices, which also reads `tables` and `numbers`."""

    expr: Expr
    tables: tuple[Buffer, ...]
    numbers: tuple[Var, ...]

    @property
    def slope(self) -> Formula:
        """The derivative by the score."""
        return self._replace(expr=derivative(self.expr, _SCORE))

    @property
    def has_slopes(self) -> bool:
        """Whether it does more than add to the score."""
        return self.slope.expr is not build.const(1, FLOAT32)

    def at(self, parameters: Mapping[str, Any], score: Any, *indices: Any) -> Value:
        """Its value in a kernel, which has the tables and numbers among its `parameters`."""
        values: dict[Expr, Expr] = {_SCORE: score.expr} | {var: parameters[var.name].expr for var in self.numbers}
        for pair, index in zip(_INDICES, indices, strict=True):
            values |= {var: convert(index, var.dtype).expr for var in pair}

        def rule(node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer in self.tables:
                node = parameters[node.buffer.name].load(node.indices)
            return Value(values.get(node, node)).expr  # A value gives a name to what has grown too large.

        return Value(build.rewriter(rule)(self.expr))


@dataclass(frozen=True)
class TracedScoreMod:
    """A `score_mod` as it was at one moment: its formula, and the arguments for that."""

    formula: Formula
    tables: tuple[Any, ...]
    numbers: tuple[Any, ...]


ScoreMod = Callable[..., Any] | TracedScoreMod


@in_graph("score_mod")
def traced(score_mod: object) -> TracedScoreMod:
    if isinstance(score_mod, TracedScoreMod):
        return score_mod
    if not callable(score_mod):
        raise ArgumentError(f"`score_mod`: expected a function, got {describe(score_mod)}")
    code = getattr(wrapped(score_mod) or score_mod, "__code__", traced.__code__)
    return traced_with(StandIns(), score_mod, code)


def traced_with(stand_ins: StandIns, score_mod: object, code: CodeType) -> TracedScoreMod:
    """Errors that have no better place point to `code`."""
    with tracing(Location(code.co_filename, code.co_firstlineno, code.co_name)) as active:
        scope = active.open("launch")
        result = stand_ins.call(score_mod, Value(_SCORE), *(Value(*pair) for pair in _INDICES))
        if not is_scalar(result):
            raise CompileError(f"`score_mod` must return a score, not {describe(result)}")
        if as_value(result).expr.dtype is BOOL:
            raise CompileError(
                "`score_mod` must return a score, not a boolean", "To hide keys, use `mask`, or return -inf."
            )
        returned, known = convert(result, FLOAT32).expr, dict[Expr, Expr]()
        _execute(scope.block, known)
    expr, numbers = _without_numbers(build.substitute(returned, known))
    formula = Formula(expr, tuple(table for table, _ in stand_ins.read.values()), tuple(numbers))
    return TracedScoreMod(formula, tuple(array for _, array in stand_ins.read.values()), tuple(numbers.values()))


def _execute(block: Block, known: dict[Expr, Expr]) -> None:
    """Notes in `known` what the names and variables hold after a macro's statements, as expressions."""
    value = partial(build.substitute, values=known)
    for stmt in block:
        match stmt:
            case Let():
                known[stmt.var] = value(stmt.value)
            case Alloc() if stmt.buffer.space == "var":
                known[Load(stmt.buffer, ())] = build.const(0, stmt.buffer.dtype)
            case Store() if stmt.buffer.space == "var":
                known[Load(stmt.buffer, ())] = value(stmt.value)
            case If():
                condition, then, otherwise = value(stmt.condition), dict(known), dict(known)
                _execute(stmt.then, then)
                _execute(stmt.otherwise, otherwise)
                known |= {name: build.select(condition, then[name], otherwise[name]) for name in known}
            case _:
                remedy = "It may use arithmetic, T's scalar functions, variables and `if`, and read arrays."
                raise CompileError("`score_mod` can only compute a score", remedy, stmt.location)


def _without_numbers(expr: Expr) -> tuple[Expr, dict[Var, Any]]:
    """With a variable in place of each finite constant, and their values."""
    numbers: dict[Var, Any] = {}

    @cache
    def visit(node: Expr) -> Expr:
        if isinstance(node, Const) and node.dtype is not BOOL and math.isfinite(node.value):
            numbers[var := _number(len(numbers), node.dtype)] = node.value
            return var
        if isinstance(node, Apply) and node.op in _BY_CONSTANTS and isinstance(node.args[1], Const):
            return build.apply(node.op, visit(node.args[0]), node.args[1])
        return build.with_operands(node, tuple(map(visit, node.operands)))

    return visit(expr), numbers


@cache
def _number(position: int, dtype: DType) -> Var:
    return Var(f"score_mod_number{position}", dtype)
