"""Decodes a kernel, and the functions that it may call, once, into a list of closures."""

from __future__ import annotations

import re
from functools import cache, lru_cache

import numpy as np

import tilewright.sim.amdgcn.instructions  # noqa: F401
from tilewright.errors import KernelError
from tilewright.sim.amdgcn import slots
from tilewright.sim.amdgcn.abi import Descriptor
from tilewright.sim.amdgcn.architecture import ARCHITECTURES
from tilewright.sim.amdgcn.decoder import Decoder
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.amdgcn.syntax import Module
from tilewright.sim.arguments import chosen_kernel
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Fault, Instruction, Step
from tilewright.sim.registers import RegisterFile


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
        dtypes = [np.dtype(np.uint32)] * (slots.CONSTANTS + len(self._constants))
        self.registers = RegisterFile(slots.NAMES, dtypes, {slot: value for value, slot in self._constants.items()})

    def constant(self, value: int) -> int:
        """A slot that holds the low 32 bits of a number."""
        return self._constants.setdefault(value % 2**32, slots.CONSTANTS + len(self._constants))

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
    return Kernel(module, chosen_kernel("assembly", ".amdhsa_kernel", module.descriptors, entry))
