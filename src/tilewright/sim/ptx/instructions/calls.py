"""Calls: to the module's own functions, which are inlined, and to the driver's printf and assert."""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access, round_up
from tilewright.sim.program import Fault, Step
from tilewright.sim.ptx.decoder import Address, Decoder, instruction
from tilewright.sim.ptx.names import Target
from tilewright.sim.ptx.operands import Group, Operand
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.storage import WINDOWS
from tilewright.sim.ptx.syntax import Variable

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z)?([a-zA-Z%])")
_INTEGER_SIZES = {"hh": 1, "h": 2, None: 4}


class _Reader:
    """One thread's view of memory, by generic addresses."""

    def __init__(self, block: PtxBlock, thread: int) -> None:
        self.block, self.thread = block, thread

    def bytes(self, address: int, size: int) -> bytes:
        access = Access(
            self.block.instruction, np.array([self.thread]), np.array([address], np.uint64).view("i8"), size
        )
        ((space, _, part),) = self.block.resolve(None, access)
        data, poison = self.block.memory(space).load(part)
        if poison:
            raise Fault(f"an argument is undefined: it comes from {poison.origin}", self.thread)
        return data.tobytes()

    def integer(self, address: int, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.bytes(address, size), "little", signed=signed)

    def string(self, address: int) -> str:
        text = bytearray()
        while (byte := self.bytes(address + len(text), 1)) != b"\0":
            text += byte
        return text.decode(errors="replace")


def _print(read: _Reader, template: int, cursor: int) -> int:
    count = 0

    def substitute(match: re.Match[str]) -> str:
        nonlocal cursor, count
        flags, length, letter = match.groups()
        if letter == "%":
            return "%"
        size = 8 if letter in "fFeEgGaAsp" else _INTEGER_SIZES.get(length, 8)
        place = round_up(cursor, max(size, 4))
        cursor, count = place + max(size, 4), count + 1
        if letter in "fFeEgGaA":
            (number,) = struct.unpack("d", read.bytes(place, 8))
            return str(number.hex() if letter in "aA" else f"%{flags}{letter}" % number)
        value = read.integer(place, size, signed=letter in "di")
        if letter in "sp":
            return f"%{flags}s" % (read.string(value) if letter == "s" else hex(value))
        return f"%{flags}{letter}" % (value & 0xFF if letter == "c" else value) if letter in "diouxXc" else match[0]

    sys.stdout.write(_CONVERSION.sub(substitute, read.string(template)))
    return count


def _fail_assertion(read: _Reader, message: int, file: int, line: int, function: int, character_size: int) -> int:
    place = f"{read.string(file)}:{line}, in {read.string(function)}"
    raise Fault(f"assertion failed: {read.string(message)} ({place})", read.thread)


_BUILT_IN: dict[str, tuple[Callable[..., int], int]] = {"vprintf": (_print, 2), "__assertfail": (_fail_assertion, 5)}


@instruction("call")
def call(d: Decoder) -> Step:
    d.flag("uni")
    operands = list(d.statement.operands)
    results = _variables(d, operands.pop(0)) if operands and isinstance(operands[0], Group) else []
    name = operands.pop(0) if operands else None
    arguments = _variables(d, operands.pop(0)) if operands else []
    function = d.storage.module.functions.get(name) if isinstance(name, str) else None
    if function is None or operands:
        raise Fault("only direct calls of declared functions are simulated")
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        raise Fault(f"the call does not match the declaration of {function.name}")
    guard, end = d.guard(), Target()
    if function.body is None:
        built_in = _built_in(d, function.name, results, arguments)
        return lambda block, lanes: built_in(block, guard(block, lanes) if guard else lanes)
    d.kernel.inline(function, [*results, *arguments], end)

    def run(block: PtxBlock, lanes: Lanes) -> bool:
        entering = guard(block, lanes).bits if guard else lanes.bits
        block.resume(block.pc + 1, entering)
        block.resume(end.pc, lanes.bits & ~entering)
        return True

    return run


def _variables(d: Decoder, operand: Operand) -> list[Variable]:
    variables = [d.variable(item) for item in operand.items] if isinstance(operand, Group) else [None]
    if not all(variable and variable.space == "local" for variable in variables):
        raise Fault("a call's arguments and results must be .param variables")
    return [variable for variable in variables if variable]


def _built_in(d: Decoder, name: str, results: list[Variable], arguments: list[Variable]) -> Step:
    function, arity = _BUILT_IN.get(name, (None, None))
    if function is None or len(arguments) != arity or any(each.size not in (4, 8) for each in arguments + results):
        raise Fault(f"{name} is an external function that is not simulated")
    places = [(WINDOWS["local"] + d.storage.offset(each), each.size) for each in arguments]
    outputs: list[Address] = [d.address(Group("[", (each.name,)), "local") for each in results]

    def run(block: PtxBlock, lanes: Lanes) -> None:
        readers = [_Reader(block, thread) for thread in lanes.threads.tolist()]
        returned = [function(read, *(read.integer(*place) for place in places)) for read in readers]
        for output in outputs if readers else ():
            access = Access(block.instruction, lanes.threads, output.of(block, lanes), 4)
            block.local.store(access, np.array(returned, np.uint32)[:, None].view(np.uint8), None)

    return run
