"""The checks that tests add to the simulated targets."""

from dataclasses import replace
from functools import partial

from tilewright.runtime.cache.saved import check_launches
from tilewright.sim.amdgcn.run import launch as launch_amdgcn
from tilewright.sim.launch import Checks
from tilewright.sim.ptx.run import launch
from tilewright.targets.gpu.compiler import compile_program


def make_strict(monkeypatch, order=""):
    """`order` replaces every kernel's instruction order."""
    monkeypatch.setattr("tilewright.runtime.gpu.executable.compile_program", partial(_compile_and_assemble, order))
    monkeypatch.setattr("tilewright.runtime.gpu.simulated.launch", partial(_launch_watching_tensors, launch))
    monkeypatch.setattr("tilewright.sim.amdgcn.run.launch", partial(_launch_watching_tensors, launch_amdgcn))


def _compile_and_assemble(order, function, architecture, schedule, *options):
    """Whatever the simulator runs must pass a saved kernel's checks, and NVIDIA's assembler."""
    schedule = replace(schedule, instruction_order=order) if order else schedule
    program = compile_program(function, architecture, schedule, *options)
    check_launches(program, function)
    if program.kernels and architecture.name.startswith("sm_"):
        assert architecture.assemble(program).startswith(b"\x7fELF")
    return program


def _launch_watching_tensors(launch, module, parameters, allocations, checks=Checks(), **options):
    """The simulator runs warps in step, so only this check can show that a barrier for a tensor is missing."""
    checks = checks._replace(global_races=all(allocation.size < 1 << 24 for allocation in allocations))
    return launch(module, parameters, allocations, checks=checks, **options)
