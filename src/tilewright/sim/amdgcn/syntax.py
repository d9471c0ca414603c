"""From assembly text to a module: its statements, symbols, data and kernel descriptors."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from tilewright.errors import CompileError, Error, KernelError
from tilewright.sim.amdgcn.expressions import SYMBOL, evaluate
from tilewright.sim.amdgcn.metadata import Metadata, read_metadata
from tilewright.sim.memory import round_up
from tilewright.sim.program import Fault

# Addresses count from the module's data. The code follows far behind it, and every instruction takes eight bytes.
CODE_START = 1 << 32
INSTRUCTION_SIZE = 8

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
