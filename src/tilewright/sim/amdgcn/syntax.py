"""From assembly text to a module: its statements, symbols, data and kernel descriptors."""

from __future__ import annotations

import ast
import codecs
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import takewhile
from typing import Any, NamedTuple

from tilewright.errors import CompileError, Error, KernelError
from tilewright.sim.memory import round_up
from tilewright.sim.program import Fault

# Addresses count from the module's data. The code follows far behind it, and every instruction takes eight bytes.
CODE_START = 1 << 32
INSTRUCTION_SIZE = 8

SYMBOL = r"[A-Za-z_.$][\w.$]*|\"[^\"]+\""
_MOST_DATA = 1 << 28
_LABEL = re.compile(rf"({SYMBOL}):\s*")
_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|(?:;|//).*|/\*.*?\*/')
_WIDTHS = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


class Statement(NamedTuple):
    line: int
    text: str
    opcode: str
    rest: str

    def error(self, fault: Fault, kind: type[Error] = KernelError) -> Error:
        return kind(f"{fault.problem}\n  AMDGCN line {self.line}: {self.text}", fault.remedy)


class Module:
    def __init__(self, source: str) -> None:
        self.target = ""
        self.statements: list[Statement] = []
        self.labels: dict[str, int] = {}  # in the code, by the index of the next statement
        self.functions: set[str] = set()
        self.descriptors: dict[str, dict[str, Statement]] = {}
        self.metadata: dict[str, Metadata] = {}
        self.data = bytearray()
        self.pointers: list[tuple[int, str]] = []  # places in the data that hold an address
        self._variables: dict[str, int] = {}
        self._definitions: dict[str, str] = {}
        self._values: dict[str, int] = {}
        self._section = ".text"
        self._descriptor: dict[str, Statement] = {}
        lines = enumerate(source.removeprefix("\ufeff").split("\n"), 1)
        for number, line in lines:
            self._add_line(number, line, lines)
        self.table = {name: self._add_pointer(name) for name in dict.fromkeys(_through_table(self.statements))}

    def evaluate(self, text: str) -> int:
        return evaluate(text, self._value_of)

    def _value_of(self, name: str) -> int:
        if name in self.labels:
            return CODE_START + INSTRUCTION_SIZE * self.labels[name]
        if name in self._variables:
            return self._variables[name]
        if name not in self._definitions:
            raise Fault(f"{name} is not defined")
        if name not in self._values:
            self._values[name] = self.evaluate(self._definitions[name])
        return self._values[name]

    def _add_line(self, number: int, line: str, following: Iterator[tuple[int, str]]) -> None:
        text = (_COMMENT.sub(r"\1", line) if ";" in line or "/" in line else line).strip()
        statement = Statement(number, text, "", "")
        try:
            while ":" in text and (label := _LABEL.match(text)):
                self._add_label(label[1])
                text = text[label.end() :]
            if not text:
                return
            opcode, *rest = text.split(None, 1)
            statement = Statement(number, " ".join([opcode, *rest]), opcode, "".join(rest))
            if opcode == ".amdgpu_metadata":
                lines = (line for _, line in following)
                self.metadata |= read_metadata(takewhile(lambda line: ".end_amdgpu_metadata" not in line, lines))
            elif opcode[0] == ".":
                self._add_directive(statement)
            elif self._section.startswith(".text"):
                self.statements.append(statement)
            else:
                raise Fault(f"an instruction in the section {self._section}")
        except Fault as fault:
            raise statement.error(fault, CompileError) from None

    def _add_label(self, name: str) -> None:
        if name in self.labels or name in self._variables:
            raise Fault(f"{name} is defined twice")
        if self._section.startswith(".text"):
            self.labels[name] = len(self.statements)
        else:
            self._variables[name] = len(self.data)

    def _add_directive(self, statement: Statement) -> None:
        name, rest = statement.opcode, statement.rest
        first, _, second = (part.strip() for part in rest.partition(","))
        if name in (".text", ".data", ".bss", ".rodata", ".section"):
            self._section = first.strip('"') if name == ".section" else name
        elif name == ".amdgcn_target":
            self.target = rest
        elif name == ".amdhsa_kernel":
            self._descriptor = self.descriptors[rest] = {}
        elif name.startswith(".amdhsa_"):
            self._descriptor[name.removeprefix(".amdhsa_")] = statement
        elif name == ".set":
            self._definitions[first] = second
        elif name == ".type" and second == "@function":
            self.functions.add(first)
        elif name == ".comm":
            self._reserve(-len(self.data) % 256)
            self._variables[first] = len(self.data)
            self._reserve(self.evaluate(second.split(",")[0]))
        elif self._section.startswith((".data", ".bss", ".rodata")):
            self._add_data(name, rest, first, second)
        elif name in _WIDTHS and self._section.startswith(".text"):
            raise Fault("instructions that are given as numbers are not simulated")

    def _add_data(self, name: str, rest: str, first: str, second: str) -> None:
        if name == ".p2align":
            self._reserve(-len(self.data) % (1 << self.evaluate(first) % 16))
        elif name in (".zero", ".space"):
            self._reserve(self.evaluate(first), self.evaluate(second or "0"))
        elif name in (".ascii", ".asciz"):
            try:
                self.data += codecs.decode(rest[1:-1], "unicode_escape").encode("latin-1") + bytes(name == ".asciz")
            except UnicodeError:
                raise Fault("a damaged string") from None
        elif name == ".quad" and re.match(SYMBOL, rest):
            self.pointers.append((len(self.data), rest))
            self._reserve(8)
        elif width := _WIDTHS.get(name):
            for value in rest.split(","):
                self.data += (self.evaluate(value.strip()) % 256**width).to_bytes(width, "little")

    def _reserve(self, size: int, byte: int = 0) -> None:
        if not 0 <= size <= _MOST_DATA - len(self.data):
            raise Fault(f"a module's data cannot take more than {_MOST_DATA} bytes")
        self.data += bytes([byte % 256]) * size

    def _add_pointer(self, name: str) -> int:
        place = round_up(len(self.data), 8)
        self.data += bytes(place + 8 - len(self.data))
        self.pointers.append((place, name))
        return place


def _through_table(statements: list[Statement]) -> Iterator[str]:
    """The symbols whose addresses the code loads from the global offset table."""
    for statement in statements:
        if "@gotpcrel32" in statement.rest:
            yield statement.rest.split("@")[0].split(",")[-1].strip()


parse = lru_cache(maxsize=64)(Module)


# The assembler's integer expressions, in which LLVM states register counts and far branches.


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


# Reads each kernel's arguments and limits from `.amdgpu_metadata`, which LLVM prints as YAML in block style.


_LINE = re.compile(r"( *(- +)?)(?:([\w.]+):)? *(.*)")


@dataclass
class Metadata:
    values: dict[str, str] = field(default_factory=dict)  # the items of a list are joined by spaces
    arguments: list[dict[str, str]] = field(default_factory=list)


def read_metadata(lines: Iterable[str]) -> dict[str, Metadata]:
    kernels: list[Metadata] = []
    section = key = ""
    depth = 0  # the column of a kernel's keys
    for line in lines:
        match = _LINE.match(line.expandtabs().rstrip())
        assert match
        column, is_item, name, value = len(match[1]), match[2], match[3], match[4].strip("'\"")
        if name and name.startswith("amdhsa."):
            section = name
        elif section != "amdhsa.kernels" or not (name or is_item):
            continue
        elif name and (not kernels or column <= depth):
            if is_item or not kernels:
                kernels.append(Metadata())
            depth, key = column, name
            kernels[-1].values[key] = re.sub(r"[\[\],]", " ", value).strip()
        elif name and key == ".args":
            if is_item or not kernels[-1].arguments:
                kernels[-1].arguments.append({})
            kernels[-1].arguments[-1][name] = value
        elif kernels:
            kernels[-1].values[key] += f" {value}"
    return {kernel.values.get(".name", ""): kernel for kernel in kernels}
