"""Checks a launch as the driver would, and runs it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import ArgumentError, KernelError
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
from tilewright.sim.ptx.kernel import kernel_of
from tilewright.sim.ptx.state import PtxBlock, PtxLaunch
from tilewright.sim.ptx.syntax import Module, parse
from tilewright.sim.statistics import Statistics

_MOST_SHARED = 227 << 10


def run_ptx(
    source: str,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    entry: str | None = None,
) -> Statistics:
    """Run a PTX kernel on the CPU, checking all that it does.

    `args` are NumPy arrays (pointers), NumPy scalars, None (a null pointer), tensor maps, or bytes for a structure.
    `shared_bytes` is the dynamic shared memory. `entry` names the kernel, where there are several.
    """
    check_text("PTX", source, entry)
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
    grid = dimensions("grid", grid, 0, (2**31 - 1, 65535, 65535))
    block = dimensions("block", block, 1, (MOST_THREADS, MOST_THREADS, 64))
    directives = kernel.function.directives
    check_block(block, math.prod(directives.get("maxntid", [MOST_THREADS])), directives.get("reqntid", ()))
    if math.prod(directives.get("reqnctapercluster", [])) > 1:
        raise KernelError("clusters of several blocks (.reqnctapercluster) are not simulated")
    parameters = leading_parameters(parameters, kernel.storage.sizes["param"])
    shared_bytes = whole_number("shared_bytes", shared_bytes, 0, _MOST_SHARED)
    state = PtxLaunch(kernel, grid, block, parameters, allocations, shared_bytes, checks)
    if len(state.shared) > _MOST_SHARED:
        raise ArgumentError(f"the kernel needs {len(state.shared)} bytes of shared memory; a block has {_MOST_SHARED}")
    return state.run(grid, lambda index: PtxBlock(state, index))
