"""Checks a launch as the driver would, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.sim.amdgcn.kernel import kernel_of
from tilewright.sim.amdgcn.state import AmdBlock, AmdLaunch
from tilewright.sim.amdgcn.syntax import Module, parse
from tilewright.sim.arguments import (
    MOST_THREADS,
    check_block,
    check_text,
    dimensions,
    leading_parameters,
    pack_arguments,
    whole_number,
)
from tilewright.sim.launch import Checks
from tilewright.sim.memory import Allocation
from tilewright.sim.statistics import Statistics


def run_amdgcn(
    source: str,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    entry: str | None = None,
) -> Statistics:
    """Run a kernel in gfx942 or gfx950 assembly on the CPU, checking all that it does.

    `grid` counts workgroups. `args` are NumPy arrays (pointers), NumPy scalars, None (a null pointer), or bytes for a
    structure; hidden arguments are filled in. `shared_bytes` is the dynamic LDS. `entry` names the kernel, where there
    are several.
    """
    check_text("AMDGCN", source, entry)
    module = parse(source)
    parameters, allocations = pack_arguments(kernel_of(module, entry).parameters, args)
    return launch(module, parameters, allocations, grid=grid, block=block, shared_bytes=shared_bytes, entry=entry)


def launch(
    module: Module,
    parameters: bytes,
    allocations: Sequence[Allocation],
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    shared_bytes: int = 0,
    entry: str | None = None,
    checks: Checks = Checks(),  # noqa: B008 (immutable)
) -> Statistics:
    """The driver's view. `parameters` are laid out as `kernel_of(module, entry).parameters` says, and pointers in them
    are host addresses within the allocations, which must stay alive."""
    kernel = kernel_of(module, entry)
    descriptor, room = kernel.descriptor, kernel.architecture.lds_size
    block = dimensions("block", block, 1, (MOST_THREADS,) * 3)
    most_x, most_y, most_z = ((2**32 - 1) // threads for threads in block)  # a dispatch counts threads, in 32 bits
    grid = dimensions("grid", grid, 0, (most_x, most_y, most_z))
    check_block(block, descriptor.most_threads, descriptor.required_block)
    parameters = leading_parameters(parameters, descriptor.parameter_size)
    shared_bytes = whole_number("shared_bytes", shared_bytes, 0, 2**31)
    if (needed := descriptor.lds_size + shared_bytes) > room:
        raise ArgumentError(f"the kernel needs {needed} bytes of LDS; on {kernel.architecture.name} a block has {room}")
    state = AmdLaunch(kernel, grid, block, parameters, allocations, shared_bytes, checks)
    return state.run(grid, lambda index: AmdBlock(state, index))
