"""Takes one statement apart. Each instruction's function asks it for modifiers and operands, and returns a `Step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.sim.elementwise import elementwise
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.names import SPECIAL_REGISTERS, Names
from tilewright.sim.ptx.operands import Group, Not, Operand, Real, Sum
from tilewright.sim.ptx.storage import WINDOWS, literal_bits
from tilewright.sim.ptx.syntax import Statement, Variable
from tilewright.sim.ptx.types import B64, PRED, TYPES, Type

if TYPE_CHECKING:
    from tilewright.sim.ptx.kernel import Kernel
    from tilewright.sim.ptx.state import PtxBlock

INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {}

_SPACE_NAMES = {space: space for space in WINDOWS} | {
    "shared::cta": "shared",
    "shared::cluster": "shared",  # a cluster is one block
    "param::entry": "param",
    "param::func": "param",
}


def instruction(*names: str) -> Callable[[Callable[[Decoder], Step]], Callable[[Decoder], Step]]:
    """Registers the decoder of the opcodes that begin with these names. The longest name wins."""

    def register(decode: Callable[[Decoder], Step]) -> Callable[[Decoder], Step]:
        INSTRUCTIONS.update(dict.fromkeys(names, decode))
        return decode

    return register


class Address(NamedTuple):
    space: str | None  # None for a generic address
    slot: int
    offset: int

    def of(self, block: PtxBlock, lanes: Lanes) -> Array:
        base = lanes.pick(block.registers.defined(self.slot, lanes, "the address"))
        if base.itemsize == 8:
            return base.view(np.int64) + self.offset if self.offset else base.view(np.int64)
        return (base + np.uint32(self.offset % 2**32)).astype(np.int64)


class Decoder:
    def __init__(self, kernel: Kernel, names: Names, statement: Statement) -> None:
        self.kernel = kernel
        self.storage = kernel.storage
        self.names = names
        self.statement = statement
        self._before: list[Step] = []
        self._read: list[int] = []
        self._written: list[int] = []
        parts = statement.opcode.split(".")
        length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in INSTRUCTIONS), 0)
        self.name, self.modifiers = ".".join(parts[:length]), parts[length:]

    def decode(self) -> Step:
        if not self.name:
            raise Fault(f"unknown instruction {self.statement.opcode}")
        step = INSTRUCTIONS[self.name](self)
        if self.modifiers:
            raise self.unknown(f"the modifier .{self.modifiers[0]} does not belong here, or is not simulated")
        self.kernel.replicas.trace(self.name, self._read, self._written)
        if not self._before:
            return step
        before = self._before

        def run(block: PtxBlock, lanes: Lanes) -> bool | None:
            for prepare in before:
                prepare(block, lanes)
            return step(block, lanes)

        return run

    def guard(self) -> Callable[[PtxBlock, Lanes], Lanes] | None:
        if (predicate := self.statement.guard) is None:
            return None
        negated = isinstance(predicate, Not)
        slot = self.source(predicate.name if isinstance(predicate, Not) else predicate, PRED)

        def narrow(block: PtxBlock, lanes: Lanes) -> Lanes:
            holds = block.geometry.bits(block.registers.defined(slot, lanes, "the guard predicate"))
            return block.geometry.lanes(lanes.bits & (~holds if negated else holds))

        return narrow

    def unknown(self, why: str) -> Fault:
        return Fault(f"unknown instruction {self.statement.opcode}: {why}")

    def needs(self, architecture: int, specific: bool = False) -> None:
        module = self.storage.module
        if module.architecture < architecture or (specific and module.target != f"sm_{architecture}a"):
            raise Fault(
                f"{self.statement.opcode} needs sm_{architecture}{'a' if specific else ''}, not {module.target}"
            )

    def option(self, *choices: str) -> str | None:
        """Take the first modifier that is one of these."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def choice(self, *choices: str) -> str:
        if (chosen := self.option(*choices)) is None:
            raise self.unknown("it needs " + " or ".join(f".{choice}" for choice in choices))
        return chosen

    def type(self, *names: str) -> Type:
        return TYPES[self.choice(*names)]

    def space(self) -> str | None:
        return _SPACE_NAMES.get(self.option(*_SPACE_NAMES) or "")

    def operands(self, count: int, optional: int = 0) -> list[Any]:
        """The operands, with None for optional ones that are absent."""
        given = self.statement.operands
        if not count <= len(given) <= count + optional:
            expected = f"{count} to {count + optional}" if optional else count
            raise Fault(f"{self.statement.opcode} takes {expected} operands, not {len(given)}")
        return [*given, *[None] * (count + optional - len(given))]

    def plain(self, result: Type, *sources: Type) -> tuple[int, list[int]]:
        """The slots of an instruction whose operands are one destination and these sources."""
        first, *rest = self.operands(1 + len(sources))
        return self.target(first, result), [self.source(*pair) for pair in zip(rest, sources, strict=True)]

    def source(self, operand: Operand, type: Type, wider: bool = False) -> int:
        """`wider` allows a register with more bits than the type, as ld, st and cvt do."""
        if (slot := self.names.slots.get((operand, type.bits))) is not None:
            self._read.append(slot)
            return slot
        if isinstance(operand, int | Real):
            return self.storage.constant(literal_bits(operand, type), type.raw)
        if isinstance(operand, Not) and type is PRED:
            negated = self.scratch(PRED, f"!{operand.name}")
            self._before.append(elementwise(np.logical_not, negated, [self.source(operand.name, PRED)]))
            return negated
        if isinstance(operand, str) and operand in SPECIAL_REGISTERS:
            return self.storage.input(operand, type.raw, SPECIAL_REGISTERS[operand])
        if (variable := self.variable(operand)) and type.bits >= 32:
            return self.storage.address(variable, operand.offset if isinstance(operand, Sum) else 0, type.raw)
        self._read.append(self._register(operand, type, wider))
        return self._read[-1]

    def target(self, operand: Operand | None, type: Type, wider: bool = False) -> int:
        if operand in ("_", None):
            return self.scratch(type, "_")
        self._written.append(self._register(operand, type, wider))
        return self._written[-1]

    def scratch(self, type: Type, name: str) -> int:
        return self.storage.slot((name, type.bits), name, type.raw)

    def pair(self, operand: Operand) -> tuple[Operand, Operand | None]:
        """`d|p`, or `d` alone."""
        if isinstance(operand, Group) and operand.opening == "|":
            return operand.items[0], operand.items[1]
        return operand, None

    def vector(self, operand: Operand, count: int | None = None) -> list[Operand]:
        """The parts of `{a, b}`, of a vector register or of one of 128 bits. Anything else is a vector of one."""
        parts: list[Operand] = []
        for item in operand.items if isinstance(operand, Group) and operand.opening == "{" else [operand]:
            register = self.names.find(item) if isinstance(item, str) else None
            width = register.vector * (register.type.size // 8 or 1) if isinstance(register, Variable) else 1
            parts += [f"{item}.{axis}" for axis in "xyzw"[:width]] if width > 1 and not self.variable(item) else [item]
        if count is not None and len(parts) != count:
            raise Fault(f"{self.statement.opcode} takes a vector of {count} registers where it has {len(parts)}")
        return parts

    def sources(self, operand: Operand, type: Type, count: int | None = None) -> list[int]:
        return [self.source(part, type) for part in self.vector(operand, count)]

    def targets(self, operand: Operand, type: Type, count: int | None = None) -> list[int]:
        return [self.target(part, type) for part in self.vector(operand, count)]

    def integer(self, operand: Operand, allowed: range | tuple[int, ...]) -> int:
        if not isinstance(operand, int) or operand not in allowed:
            choices = f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"among {allowed}"
            raise Fault(f"an operand must be a constant {choices}")
        return operand

    def variable(self, operand: Operand) -> Variable | None:
        """The variable in memory that an operand names."""
        name = operand.name if isinstance(operand, Sum) else operand
        symbol = self.names.find(name) if isinstance(name, str) else None
        return symbol if isinstance(symbol, Variable) and symbol.space != "reg" else None

    def address(self, operand: Operand, space: str | None) -> Address:
        if not isinstance(operand, Group) or operand.opening != "[" or len(operand.items) != 1:
            raise Fault("an operand must be an address in square brackets")
        (base,) = operand.items
        base, offset = (base.name, base.offset) if isinstance(base, Sum) else (base, 0)
        if not -(2**31) <= offset < 2**32:
            raise Fault("an address's offset must fit in 32 bits")
        if variable := self.variable(base):
            if space not in (None, variable.space) and (space, variable.space) != ("param", "local"):
                raise Fault(f"{variable.name} is in .{variable.space} memory, not .{space}")
            return Address(variable.space, self.source(base, B64), offset)
        slot = self.source(base, B64) if isinstance(base, int) else self._register(base, TYPES["b32"], wider=True)
        return Address("local" if space == "param" and self.kernel.in_call else space, slot, offset)

    def _register(self, operand: Operand | None, type: Type, wider: bool) -> int:
        name, _, part = operand.partition(".") if isinstance(operand, str) else ("", "", "")
        register = self.names.find(name)
        if not isinstance(register, Variable) or register.space != "reg":
            raise Fault(f"{operand} is not a declared register" if name else "an operand must be a register")
        bits = min(register.type.bits, 64)
        if bool(part) != (register.vector > 1 or register.type.bits > 64) or not (
            bits == min(type.bits, 64) or (wider and bits > type.bits)
        ):
            raise Fault(f"{operand} is a .{register.type.name} register, which cannot hold a .{type.name} operand")
        slot = self.names.slots[operand, register.type.bits] = self.storage.slot(
            (register, operand), str(operand), register.type.raw
        )
        return slot
