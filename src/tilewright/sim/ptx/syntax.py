"""From PTX text to a module of variables and functions. Nothing here knows what an instruction means."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tilewright.errors import CompileError
from tilewright.sim.ptx.operands import NAME, Group, Operand, parse_operands
from tilewright.sim.ptx.types import TYPES, Type


class Statement(NamedTuple):
    line: int
    text: str
    guard: Operand | None
    opcode: str
    operands: tuple[Operand, ...]


class Label(NamedTuple):
    name: str
    targets: tuple[Operand, ...] | None = None  # for a `.branchtargets` table


@dataclass(eq=False)
class Variable:
    line: int
    space: str
    name: str
    type: Type
    vector: int
    length: int | None  # in elements; None for an array of unknown size
    alignment: int
    numbered: int | None  # `%r<5>` declares five registers
    initial: tuple[Operand, ...]

    @property
    def size(self) -> int:
        return (self.length or 0) * self.vector * self.type.size


@dataclass
class Scope:
    items: list[Statement | Label | Variable | Scope] = field(default_factory=list)
    last_line: int = 0


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, list[int]]
    body: Scope | None


@dataclass(eq=False)
class Module:
    target: str = ""
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)

    @property
    def architecture(self) -> int:
        return int(self.target.removeprefix("sm_").rstrip("af"))


_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_ITEM = re.compile(
    r"\s*(?:(?P<ignored>\.(?:loc|file)\b[^\n]*|\.section\s[^{;]*\{[^}]*\}|\.pragma\b[^;]*;|;)"
    r"|(?P<header>\.(?:version|address_size)\s+[\d.]+|\.target\s+\w+(?:\s*,\s*\w+)*)"
    rf"|(?P<function>{_LINKAGE}\.(?:entry|func)\b[^{{;]*[{{;])"
    rf"|(?P<label>{NAME}\s*:(?!:)(?:\s*\.(?:branchtargets|callprototype|calltargets)\b[^;]*;)?)"
    r"|(?P<brace>[{}])|(?P<statement>[^;]+;)|(?P<end>\Z)|(?P<unfinished>.))"
)
_FUNCTION = re.compile(rf"{_LINKAGE}\.(entry|func)\s*(?:\(([^()]*)\))?\s*({NAME})\s*(?:\(([^()]*)\))?([^()]*)[{{;]")
_INSTRUCTION = re.compile(rf"(?:@\s*(!?\s*{NAME})\s+)?([a-z][\w.:]*)(.*)")
_DECLARATION = re.compile(r"((?:\.\w+(?:\s+\d+)?\s*)+)(.*)", re.DOTALL)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<\s*(\d+)\s*>|((?:\[\s*\d*\s*\]\s*)*))\s*")
_SPACES = ("reg", "param", "shared", "local", "global", "const")
_QUALIFIERS = ("visible", "extern", "weak", "common", "ptr", "align", "v2", "v4")
_DEEPEST = 64


@lru_cache(maxsize=64)
def parse(source: str) -> Module:
    text = _COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), source.strip("\0\ufeff"))
    module, line, position = Module(), 1, 0
    scopes: list[Scope] = []
    for match in _ITEM.finditer(text):
        kind = str(match.lastgroup)
        line += text.count("\n", position, match.start(kind))
        position = match.start(kind)
        try:
            _add(module, scopes, kind, " ".join(match[kind].split()), line)
        except (ValueError, RecursionError) as error:
            shown = source.split("\n")[line - 1].strip()[:200]
            raise CompileError(f"cannot parse the PTX: {error}\n  PTX line {line}: {shown}") from None
    return module


def _add(module: Module, scopes: list[Scope], kind: str, text: str, line: int) -> None:
    if kind == "unfinished":
        raise ValueError("this statement has no closing semicolon")
    if kind == "header":
        if text.startswith(".target"):
            if not (target := re.search(r"\bsm_\d{2,3}[af]?\b", text)):
                raise ValueError("unknown target")
            module.target = target[0]
        elif text.startswith(".address_size") and text != ".address_size 64":
            raise ValueError("only 64-bit addresses are simulated")
    elif kind != "ignored" and not module.target:
        raise ValueError("PTX must begin with .version and .target")
    elif scopes:
        _add_to_body(scopes, kind, text, line)
    elif kind == "function":
        function = _function(text, line)
        if function.body is not None:
            scopes.append(function.body)
        if function.body is not None or function.name not in module.functions:
            module.functions[function.name] = function
    elif kind == "statement" and text[0] == ".":
        module.variables |= {variable.name: variable for variable in _variables(text[:-1], line)}
    elif kind not in ("ignored", "end"):
        raise ValueError("this is outside any function")


def _add_to_body(scopes: list[Scope], kind: str, text: str, line: int) -> None:
    items = scopes[-1].items
    if kind in ("end", "function"):
        raise ValueError("a function's closing brace is missing")
    if text == "{":
        if len(scopes) > _DEEPEST:
            raise ValueError("braces are nested too deeply")
        items.append(scope := Scope())
        scopes.append(scope)
    elif text == "}":
        scopes.pop().last_line = line
    elif kind == "label":
        _, table, targets = text.partition(".branchtargets")
        items.append(Label(text.split(":")[0].strip(), parse_operands(targets[:-1]) if table else None))
    elif kind == "statement" and text[0] == ".":
        items += _variables(text[:-1], line)
    elif kind == "statement":
        if not (match := _INSTRUCTION.fullmatch(text[:-1])):
            raise ValueError("this is not an instruction")
        guard = parse_operands(match[1])[0] if match[1] else None
        items.append(Statement(line, text, guard, match[2], parse_operands(match[3])))


def _function(text: str, line: int) -> Function:
    if not (match := _FUNCTION.fullmatch(text)):
        raise ValueError("a function's heading is malformed")
    results, parameters = (
        [variable for part in (group or "").split(",") if part.strip() for variable in _variables(part.strip(), line)]
        for group in (match[2], match[4])
    )
    directives = {
        name: [int(number) for number in re.findall(r"\d+", numbers)]
        for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", match[5])
    }
    body = Scope() if text[-1] == "{" else None
    return Function(match[3], match[1] == "entry", results, parameters, directives, body)


def _variables(text: str, line: int) -> list[Variable]:
    if not (match := _DECLARATION.fullmatch(text)):
        raise ValueError("a declaration is malformed")
    attributes = re.findall(r"\.(\w+)(?:\s+(\d+))?", match[1])
    words = [word for word, _ in attributes]
    if unknown := [word for word in words if word not in (*_SPACES, *_QUALIFIERS, *TYPES)]:
        raise ValueError(f"unknown directive .{unknown[0]}")
    spaces, types = [word for word in words if word in _SPACES], [TYPES[word] for word in words if word in TYPES]
    if not spaces or len(types) != 1:
        raise ValueError("a declaration needs a state space and one type")
    vector = 4 if "v4" in words else 2 if "v2" in words else 1
    own = attributes[: words.index("ptr")] if "ptr" in words else attributes  # the rest describe what is pointed to
    alignment = max([1, vector * types[0].size, *(int(number or 1) for word, number in own if word == "align")])
    names, _, initialiser = match[2].partition("=")
    initial = _flatten(parse_operands(initialiser))
    variables = []
    for name in names.split(","):
        if not (declarator := _DECLARATOR.fullmatch(name)):
            raise ValueError(f"{name.strip()!r} is not a variable's name")
        sizes = re.findall(r"\[\s*(\d*)", declarator[3] or "")
        length = math.prod(map(int, sizes)) if all(sizes) else len(initial) // vector or None
        numbered = int(declarator[2]) if declarator[2] else None
        variables.append(
            Variable(line, spaces[0], declarator[1], types[0], vector, length, alignment, numbered, initial)
        )
    return variables


def _flatten(values: tuple[Operand, ...]) -> tuple[Operand, ...]:
    nested = (
        _flatten(value.items) if isinstance(value, Group) and value.opening == "{" else [value] for value in values
    )
    return tuple(value for part in nested for value in part)
