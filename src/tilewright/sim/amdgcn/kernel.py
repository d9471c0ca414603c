"""Decodes a kernel, and the functions that it may call, once, into a list of closures."""

from __future__ import annotations

import re
from functools import cache, lru_cache

import numpy as np

import tilewright.sim.amdgcn.instructions  # noqa: F401
from tilewright.errors import ArgumentError, KernelError
from tilewright.sim.amdgcn import slots
from tilewright.sim.amdgcn.abi import Descriptor
from tilewright.sim.amdgcn.architecture import ARCHITECTURES
from tilewright.sim.amdgcn.decoder import Decoder
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.amdgcn.syntax import Module
from tilewright.sim.lanes import Lanes, Team
from tilewright.sim.program import Fault, Instruction, Step
from tilewright.sim.registers import Registers


def _stray(block: AmdBlock, waves: Lanes) -> None:
    raise Fault("a wave has run out of its kernel's code", waves.threads[0], "The kernel must end in s_endpgm.")


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        target = re.search(r"gfx\w+", module.target)
        if not target or target[0] not in ARCHITECTURES:
            problem = f"the code is for {target[0]}" if target else "the assembly has no .amdgcn_target"
            raise KernelError(f"{problem}; {' and '.join(ARCHITECTURES)} are simulated")
        if name not in module.labels:
            raise KernelError(f"the kernel {name} has a descriptor but no code")
        self.architecture = ARCHITECTURES[target[0]]
        self.descriptor = Descriptor(module, name)
        self.parameters = self.descriptor.parameters
        self.register_counts = self.descriptor.register_counts
        self.body = self._extent(name)
        self._constants: dict[int, int] = {}
        self._templates: dict[Team, Registers] = {}
        statements = module.statements
        self._changes_mode = any(statement.opcode.startswith("s_setreg") for statement in statements)
        steps: dict[int, Step] = {}
        for extent in (
            self.body,
            *map(self._extent, sorted(module.functions & module.labels.keys() - {*module.descriptors})),
        ):
            steps |= {pc: self._decode(pc) for pc in extent}
        self.instructions = [Instruction(*each[:3], steps.get(pc, _stray)) for pc, each in enumerate(statements)]
        self.instructions.append(Instruction(statements[-1].line + 1 if statements else 1, "(the end)", "", _stray))

    def constant(self, value: int) -> int:
        """A slot that holds the low 32 bits of a number."""
        return self._constants.setdefault(value % 2**32, slots.CONSTANTS + len(self._constants))

    def new_registers(self, team: Team) -> Registers:
        """Constants have their values, and all else is poison."""
        if team not in self._templates:
            values = [np.zeros(team.width, np.uint32)] * slots.CONSTANTS
            values += [np.full(team.width, value, np.uint32) for value in self._constants]
            flags = [team.everyone] * slots.CONSTANTS + [0] * len(self._constants)
            self._templates[team] = Registers(team, slots.NAMES, values, flags)
        template = self._templates[team]
        return Registers(team, slots.NAMES, list(template.values), list(template.flags))

    def _extent(self, function: str) -> range:
        module = self.module
        start = module.labels[function]
        starts = [module.labels.get(name, 0) for name in (*module.functions, *module.descriptors)]
        return range(start, min((pc for pc in starts if pc > start), default=len(module.statements)))

    def _decode(self, pc: int) -> Step:
        try:
            decoder = Decoder(self, pc, self.descriptor.mode)
            step = decoder.decode()
        except Fault as fault:
            raise self.module.statements[pc].error(fault) from None
        if not (self._changes_mode and decoder.reads_mode):
            return step
        step_for = cache(lambda mode: Decoder(self, pc, mode).decode())

        def run(block: AmdBlock, waves: Lanes) -> None:
            modes = block.registers.defined(slots.MODE, waves, "the MODE register")
            for mode, part in block.by_value(modes, waves):
                step_for(mode)(block, part)

        return run


@lru_cache(maxsize=64)
def kernel_of(module: Module, entry: str | None) -> Kernel:
    kernels = module.descriptors
    if not kernels:
        raise ArgumentError("the assembly has no kernel (.amdhsa_kernel)")
    if entry not in kernels and (entry is not None or len(kernels) > 1):
        problem = "has several kernels" if entry is None else f"has no kernel named {entry!r}"
        raise ArgumentError(f"the assembly {problem}", f"Give one of these as `entry`: {', '.join(kernels)}.")
    return Kernel(module, entry or next(iter(kernels)))
