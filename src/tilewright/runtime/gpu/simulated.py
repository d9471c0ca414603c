"""The simulator as a device. Its memory is the host's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array
from tilewright.ir.statements import Attach
from tilewright.ir.traversal import walk
from tilewright.runtime.arrays import host_view, new_host_array
from tilewright.runtime.executable import latest_launch
from tilewright.runtime.gpu.device import Argument, BoundTensorMap, Device
from tilewright.sim.amdgcn import kernel as amdgcn_kernel
from tilewright.sim.amdgcn import run as amdgcn_run
from tilewright.sim.amdgcn import syntax as amdgcn_syntax
from tilewright.sim.arguments import Structure, pack_arguments
from tilewright.sim.launch import Checks
from tilewright.sim.memory import Allocation
from tilewright.sim.ptx.kernel import kernel_of
from tilewright.sim.ptx.run import launch
from tilewright.sim.ptx.syntax import parse
from tilewright.sim.ptx.tensor_maps import encode
from tilewright.targets.gpu.context import Architecture
from tilewright.targets.gpu.program import Kernel, Program

_ANYWHERE = Allocation(1 << 16, (1 << 47) - (1 << 16), True, "the host's memory")
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


class SimulatedDevice(Device):
    wanted = "NumPy array or PyTorch tensor on the CPU"

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        latest_launch.where = "the simulator"

    def view(self, tensor: object) -> Array:
        return host_view(tensor)

    def new(self, example: object, shape: tuple[int, ...], dtype: DType, is_zeroed: bool = False) -> Any:
        return new_host_array(example, shape, dtype, is_zeroed)

    def read(self, tensor: Array) -> Array:
        return tensor

    def resident_blocks(self, program: Program, kernel: Kernel) -> int:
        return self._architecture.multiprocessors * self._architecture.blocks_per_multiprocessor(kernel)

    def _simulate(
        self,
        run: Callable[..., object],
        program: Program,
        kernel: Kernel,
        blocks: int,
        parameters: bytes,
        allocations: Sequence[Allocation],
    ) -> None:
        if any(isinstance(stmt, Attach) for stmt in walk(program.host)):  # Nothing can check a raw address.
            allocations = [_ANYWHERE]
        shape = {"grid": blocks, "block": kernel.threads, "shared_bytes": kernel.shared_bytes}
        checks = Checks(resident_blocks=self.resident_blocks(program, kernel))
        run(parameters, allocations, entry=kernel.name, checks=checks, **shape)


class SimulatedNvidia(SimulatedDevice):
    def launch(self, program: Program, kernel: Kernel, blocks: int, arguments: Sequence[Argument]) -> None:
        module = parse(program.assembly)
        values = [_encoded(value) if isinstance(value, BoundTensorMap) else value for value in arguments]
        packed = pack_arguments(kernel_of(module, kernel.name).parameters, values)
        self._simulate(partial(launch, module), program, kernel, blocks, *packed)


class SimulatedAmd(SimulatedDevice):
    def launch(self, program: Program, kernel: Kernel, blocks: int, arguments: Sequence[Argument]) -> None:
        module = amdgcn_syntax.parse(program.assembly)
        packed = pack_arguments(amdgcn_kernel.kernel_of(module, kernel.name).parameters, arguments)
        self._simulate(partial(amdgcn_run.launch, module), program, kernel, blocks, *packed)


def _encoded(bound: BoundTensorMap) -> Structure:
    recipe, address = bound.recipe, bound.tensor.ctypes.data
    kind, steps = _UNSIGNED_TYPES[recipe.element_bytes], [1] * len(recipe.box)
    data = encode(kind, address, bound.shape, bound.strides, recipe.box, steps, swizzle=_SWIZZLES[recipe.swizzle])
    return Structure(data, (bound.tensor,))
