"""Takes one statement apart for the function that turns its kind of instruction into a step."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import TYPE_CHECKING

from tilewright.sim.amdgcn import slots
from tilewright.sim.amdgcn.architecture import GFX950
from tilewright.sim.amdgcn.syntax import CODE_START, INSTRUCTION_SIZE
from tilewright.sim.program import Fault, Step

if TYPE_CHECKING:
    from tilewright.sim.amdgcn.kernel import Kernel

Handler = Callable[["Decoder"], Step]
HANDLERS: dict[str, Handler] = {}

_LONGEST = 1000  # characters
_TOKEN = re.compile(r"\s*(,?)\s*((?:[^\s,\[(]|\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))+|.)")
_ENCODING = re.compile(r"(.*?)(?:_(e32|e64|sdwa|dpp))?")
_RELOCATION = re.compile(r"(.+)@(gotpc)?rel32@(lo|hi)([+-]\d+)?", re.ASCII)


def instruction(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


class Decoder:
    def __init__(self, kernel: Kernel, pc: int, mode: int) -> None:
        self.kernel, self.pc = kernel, pc
        self.architecture = kernel.architecture
        self.statement = kernel.module.statements[pc]
        self.reads_mode = False
        self._mode = mode
        if len(self.statement.text) > _LONGEST:
            raise Fault("the statement is too long")
        match = _ENCODING.fullmatch(self.statement.opcode)
        assert match
        self.name, self.encoding = match[1], match[2]
        self.modifiers: dict[str, str] = {}
        self._operands: list[str] = []
        for comma, token in _TOKEN.findall(self.statement.rest):
            if not self._operands or (comma and not self.modifiers):
                self._operands.append(token)
            else:
                name, _, value = token.partition(":")
                self.modifiers[name] = value

    def decode(self) -> Step:
        if self.name not in HANDLERS or (self.encoding and self.name[0] != "v"):
            raise Fault(f"unknown instruction {self.statement.opcode}")
        step = HANDLERS[self.name](self)
        for name in self.modifiers:
            raise Fault(f"{self.name} does not take {name!r}, or it is not simulated")
        return step

    def mode(self, first: int, count: int) -> int:
        """A field of the MODE register. If the kernel changes that, the statement is decoded for each value."""
        self.reads_mode = True
        return self._mode >> first & (1 << count) - 1

    def needs_gfx950(self) -> None:
        if self.architecture is not GFX950:
            raise Fault(f"{self.name} needs gfx950, but the code is for {self.architecture.name}")

    def operands(self, *counts: int) -> list[str]:
        if len(self._operands) not in counts:
            raise Fault(f"{self.name} takes {' or '.join(map(str, counts))} operands, not {len(self._operands)}")
        return list(self._operands)

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def option(self, name: str, allowed: Container[int], default: int = 0) -> int:
        return self.integer(self.modifiers.pop(name), allowed) if name in self.modifiers else default

    def bits(self, name: str, default: int = 0) -> list[int]:
        """A modifier such as op_sel:[0,1], padded to four places."""
        text = self.modifiers.pop(name, None)
        if text is not None and not re.fullmatch(r"\[[01](, ?[01]){0,3}\]", text):
            raise Fault(f"{name} must be a list of zeros and ones")
        return [*map(int, re.findall("[01]", text or "")), *[default] * 4][:4]

    def integer(self, text: str, allowed: Container[int] = range(-(2**63), 2**64)) -> int:
        module = self.kernel.module
        if match := _RELOCATION.fullmatch(text):  # the distance to a symbol from this instruction's literal
            address = module.evaluate(match[1])
            literal = CODE_START + INSTRUCTION_SIZE * self.pc + 4
            distance = (module.table.get(match[1], 0) if match[2] else address) + int(match[4] or 0) - literal
            return distance >> 32 * (match[3] == "hi") & 0xFFFFFFFF
        if (value := module.evaluate(text)) not in allowed:
            raise Fault(f"{text} is out of range here")
        return value

    def registers(self, text: str, count: int, files: str = "sva") -> range:
        found = slots.named(text)
        file = found and ("s" if found[0] < slots.VGPRS else "v" if found[0] < slots.AGPRS else "a")
        if not found or not file or len(found) != count or file not in files:
            kind = {"s": "scalar ", "sva": ""}.get(files, "vector ")
            raise Fault(f"{text!r} must be {count} {kind}register{'s' if count > 1 else ''}")
        limit = self.kernel.register_counts[file]
        if found[-1] in slots.FILES[file][limit:] and self.pc in self.kernel.body:
            raise Fault(f"{text} is beyond the {limit} registers of its kind that the kernel descriptor allots")
        return found

    def word(self, text: str, files: str = "sva") -> int:
        """The slot of a 32-bit register or integer."""
        return self.registers(text, 1, files)[0] if slots.named(text) else self.kernel.constant(self.integer(text))

    def label(self, text: str) -> int:
        if (pc := self.kernel.module.labels.get(text)) is None:
            raise Fault(f"there is no label {text}")
        return pc
