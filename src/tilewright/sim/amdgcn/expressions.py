"""The assembler's integer expressions, in which LLVM states register counts and far branches."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

from tilewright.sim.memory import round_up
from tilewright.sim.program import Fault

SYMBOL = r"[A-Za-z_.$][\w.$]*|\"[^\"]+\""
_NAME = re.compile(rf"(?<![\w.$])(?:{SYMBOL})")

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: a * b % 2**64,
    ast.Div: operator.floordiv,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: lambda a, b: a >> b % 64,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Gt: operator.gt,
}
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "max": lambda *values: max(values),
    "or": lambda *values: reduce(operator.or_, values),
    "alignto": round_up,
    "totalnumvgprs": lambda *counts: round_up(counts[1], 4 if counts[0] else 1) + counts[0],  # AGPRs, VGPRs
    "extrasgprs": lambda *uses: 6,
}


def evaluate(text: str, lookup: Callable[[str], int]) -> int:
    names: list[str] = []

    def rename(match: re.Match[str]) -> str:
        names.append(match[0])
        return f"_{len(names) - 1}"

    def value(node: ast.AST) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return lookup(names[int(name[1:])])
            case ast.UnaryOp(op, operand):
                return int(_OPERATORS[type(op)](value(operand)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return int(_OPERATORS[type(op)](value(left), value(right)))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[names[int(name[1:])]](*map(value, arguments))
        raise ValueError

    try:
        if re.fullmatch(r"-?(0x[0-9a-fA-F]{1,16}|0|[1-9]\d{0,19})", text):
            return int(text, 0)
        if not re.fullmatch(r"[\w\s()+\-*/&|^~<>,]+", code := _NAME.sub(rename, text), re.ASCII):
            raise ValueError
        if re.search(r"\b(?!0x[0-9a-fA-F]+\b)\d+[a-zA-Z_]", code):
            raise ValueError
        return value(ast.parse(code.strip(), mode="eval").body)
    except (SyntaxError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise Fault(f"{text!r} is not an integer") from None
