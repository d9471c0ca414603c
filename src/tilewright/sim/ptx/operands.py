"""The syntax of operands. Where the text is wrong, these functions raise ValueError."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Real:
    value: float
    bits: int | None = None  # where it was written in hexadecimal


@dataclass(frozen=True)
class Sum:
    name: str
    offset: int


@dataclass(frozen=True)
class Not:
    name: str


@dataclass(frozen=True)
class Group:
    """`{a, b}`, `[a, b]`, `(a, b)` or `a|b`."""

    opening: str
    items: tuple[Operand, ...]


Operand = str | int | Real | Sum | Not | Group

NAME = r"[A-Za-z_$%][\w$]*"
_TOKEN = re.compile(rf"{NAME}(?:\.[a-z]+)?|0[xXfFdD][0-9a-fA-F]+U?|\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\d\w*|\S")
_SIMPLE = re.compile(r" ?(?:[%-]?\w+|\[[%\w]+(?:\+\d+)?\])")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_OPERATORS = [
    {"+": int.__add__, "-": int.__sub__},
    {"*": int.__mul__},
]


def parse_operands(text: str) -> tuple[Operand, ...]:
    parts = text.split(",")
    if all(map(_SIMPLE.fullmatch, parts)):  # as most are, and the same ones recur
        return tuple([_parsed(part)[0] for part in parts])
    return _parsed(text)


@lru_cache(maxsize=8192)
def _parsed(text: str) -> tuple[Operand, ...]:
    tokens = ["", *reversed(_TOKEN.findall(text))]
    return _list(tokens, "")


def _list(tokens: list[str], closing: str) -> tuple[Operand, ...]:
    items: list[Operand] = []
    while tokens[-1] != closing:
        if items and _pop(tokens) != ",":
            raise ValueError("operands must be separated by commas, and brackets closed")
        items.append(_expression(tokens))
        if tokens[-1] == "|":
            tokens.pop()
            items[-1] = Group("|", (items[-1], _expression(tokens)))
    tokens.pop()
    return tuple(items)


def _pop(tokens: list[str]) -> str:
    if not tokens[-1]:
        raise ValueError("the operands end too early")
    return tokens.pop()


def _expression(tokens: list[str], level: int = 0) -> Operand:
    if level == len(_OPERATORS):
        return _primary(tokens)
    left = _expression(tokens, level + 1)
    while tokens[-1] in _OPERATORS[level]:
        symbol = tokens.pop()
        operator, right = _OPERATORS[level][symbol], _expression(tokens, level + 1)
        if isinstance(left, str):
            left = Sum(left, 0)
        if isinstance(left, int) and isinstance(right, int):
            left = operator(left, right)
        elif isinstance(left, Sum) and isinstance(right, int) and level == 0:
            left = Sum(left.name, operator(left.offset, right))
        else:
            raise ValueError(f"the operands of {symbol} must be constants")
    return left


def _primary(tokens: list[str]) -> Operand:
    token = _pop(tokens)
    if token in _CLOSING:
        items = _list(tokens, _CLOSING[token])
        return items[0] if token == "(" and len(items) == 1 and isinstance(items[0], int) else Group(token, items)
    if token == "generic" and tokens[-1] == "(":
        return Group(token, (_primary(tokens),))
    if token in "-!":
        match token, _primary(tokens):
            case "!", str(name):
                return Not(name)
            case "-", int(number):
                return -number
            case "-", Real(value):
                return Real(-value)
    elif token[0].isdigit():
        return _number(token)
    elif token[0].isalpha() or token[0] in "_$%":
        return token
    raise ValueError(f"unexpected {token!r}")


def _number(token: str) -> int | Real:
    if (token[:2].lower(), len(token)) in (("0f", 10), ("0d", 18)):
        return Real(struct.unpack(">" + token[1].lower(), bytes.fromhex(token[2:]))[0], int(token[2:], 16))
    digits = token.removesuffix("U")
    try:
        return int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    except ValueError:
        try:
            return Real(float(token))
        except ValueError:
            raise ValueError(f"{token} is not a number") from None
