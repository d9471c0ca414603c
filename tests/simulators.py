"""The checks that tests add to the simulated targets."""

import re
from dataclasses import replace
from functools import partial

from tilewright.ir.statements import MAX_WORKERS
from tilewright.runtime.cache.saved import check_launches
from tilewright.runtime.gpu import executable
from tilewright.runtime.gpu.simulated import SimulatedDevice
from tilewright.sim.amdgcn.run import launch as launch_amdgcn
from tilewright.sim.launch import Checks
from tilewright.sim.ptx.run import launch
from tilewright.targets.gpu import block_size, gemms, reductions, scratch
from tilewright.targets.gpu.compiler import compile_program
from tilewright.targets.nvidia import ptxas


def make_strict(monkeypatch, order=""):
    """`order` replaces every kernel's instruction order."""
    monkeypatch.setattr("tilewright.runtime.gpu.executable.compile_program", partial(_compile_and_assemble, order))
    monkeypatch.setattr("tilewright.runtime.gpu.simulated.launch", partial(_launch_watching_tensors, launch))
    monkeypatch.setattr("tilewright.sim.amdgcn.run.launch", partial(_launch_watching_tensors, launch_amdgcn))
    monkeypatch.setattr(SimulatedDevice, "resident_blocks", _few_persistent_blocks)


def _few_persistent_blocks(device, program, kernel, resident_blocks=SimulatedDevice.resident_blocks):
    """So that each runs several of a small grid's."""
    return 2 if MAX_WORKERS in kernel.parameters else resident_blocks(device, program, kernel)


def shrink_gpus(monkeypatch, shared_bytes):
    """With so little shared memory, and few registers, small programs need all the ways of fitting large ones."""

    def compile_for_less(function, architecture, *options):
        return compile_whole(function, replace(architecture, max_shared_bytes=shared_bytes), *options)

    compile_whole = executable.compile_program
    monkeypatch.setattr(executable, "compile_program", compile_for_less)
    monkeypatch.setattr(block_size, "_OTHER_REGISTERS", 244)
    monkeypatch.setattr(scratch, "_PORTION_BYTES", 4 * shared_bytes)
    monkeypatch.setattr(gemms, "MOST_ELEMENTS", 16)
    monkeypatch.setattr(reductions, "MOST_ELEMENTS", 1 / 2)
    monkeypatch.setattr(reductions, "_PART_RESULTS", 7)


def _compile_and_assemble(order, function, architecture, schedule, *options):
    """Whatever the simulator runs must pass a saved kernel's checks, and NVIDIA's assembler."""
    schedule = replace(schedule, instruction_order=order) if order else schedule
    program = compile_program(function, architecture, schedule, *options)
    check_launches(program, function)
    if program.kernels and architecture.name.startswith("sm_"):
        assembled = ptxas.assemble(program.assembly, program.assembly.partition(".target ")[2].split()[0])
        assert assembled.cubin.startswith(b"\x7fELF")
        # With fewer than its roles add up to, a block would hang in `setmaxnreg`.
        for name, registers in re.findall(r"\.entry (\w+)[^{]*\.maxnreg (\d+)", program.assembly):
            assert assembled.usage(name)[0] == int(registers)
    return program


def _launch_watching_tensors(launch, module, parameters, allocations, checks=Checks(), **options):
    """The simulator runs warps in step, so only this check can show that a barrier for a tensor is missing."""
    checks = checks._replace(global_races=all(allocation.size < 1 << 24 for allocation in allocations))
    return launch(module, parameters, allocations, checks=checks, **options)
