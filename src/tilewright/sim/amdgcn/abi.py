"""The kernel descriptor, and what the driver and the hardware set up from it before a wave's first instruction."""

from __future__ import annotations

import math
import struct

import numpy as np

from tilewright.errors import CompileError
from tilewright.sim.amdgcn.architecture import WAVE_SIZE
from tilewright.sim.amdgcn.slots import EXEC, MODE, VGPRS, mask_words
from tilewright.sim.amdgcn.syntax import Module
from tilewright.sim.arguments import Parameter
from tilewright.sim.launch import Dimensions
from tilewright.sim.memory import Allocation, aligned_copy, round_up
from tilewright.sim.program import Array, Fault

_DYNAMIC_STACK = 1024  # HIP's default
_MOST_ARGUMENT_BYTES = 1 << 16
_PADDING = 64  # wide scalar loads run past the last argument

# In the order in which they fill the first registers, with the number that each takes.
_USER_SGPRS = {"dispatch_ptr": 2, "queue_ptr": 2, "kernarg_segment_ptr": 2, "dispatch_id": 2, "private_segment_size": 1}
# The first bit of each in the MODE register, and its default.
_MODE_FIELDS = {
    "float_round_mode_32": (0, 0),
    "float_round_mode_16_64": (2, 0),
    "float_denorm_mode_32": (4, 0),
    "float_denorm_mode_16_64": (6, 3),
    "dx10_clamp": (8, 1),
    "ieee_mode": (9, 1),
    "fp16_overflow": (23, 0),
}


class Descriptor:
    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name
        field = self._field
        self.lds_size = field("group_segment_fixed_size", 1 << 20)
        self.scratch_size = field("private_segment_fixed_size", 1 << 18) + _DYNAMIC_STACK * field("uses_dynamic_stack")
        self.mode = sum(field(name, 3, default) << bit for name, (bit, default) in _MODE_FIELDS.items())
        vgprs = round_up(field("next_free_vgpr", 512, 512), 8)
        split = field("accum_offset", 256, 256)
        self.register_counts = {"s": field("next_free_sgpr", 108, 102), "v": split, "a": max(vgprs - split, 0)}
        self.user_sgprs = [name for name in _USER_SGPRS if field(f"user_sgpr_{name}")]
        first = field("user_sgpr_kernarg_preload_offset", 511)
        self.preloaded = range(first, first + field("user_sgpr_kernarg_preload_length", 16))
        needed = sum(_USER_SGPRS[name] for name in self.user_sgprs) + len(self.preloaded)
        self.user_sgpr_count = field("user_sgpr_count", 32, needed)
        if self.user_sgpr_count < needed:
            raise CompileError(f"{name} asks for {needed} user SGPRs, but its descriptor counts {self.user_sgpr_count}")
        self.block_axes = [i for i in range(3) if field(f"system_sgpr_workgroup_id_{'xyz'[i]}", 1, int(i == 0))]
        self.thread_axes = field("system_vgpr_workitem_id", 2) + 1
        self._read_metadata()

    def _field(self, name: str, highest: int = 1, default: int = 0) -> int:
        if not (statement := self._module.descriptors[self._name].get(name)):
            return default
        try:
            if not 0 <= (value := self._module.evaluate(statement.rest)) <= highest:
                raise Fault(f"{name} must be from 0 to {highest}")
        except Fault as fault:
            raise statement.error(fault, CompileError) from None
        return value

    def _read_metadata(self) -> None:
        if not (metadata := self._module.metadata.get(self._name.strip('"'))):
            raise CompileError(f"the assembly has no .amdgpu_metadata for {self._name}, so its arguments are unknown")
        self.parameters: list[Parameter] = []
        self.hidden: list[Parameter] = []
        try:
            for i, entry in enumerate(metadata.arguments):
                kind, offset, size = entry[".value_kind"], int(entry[".offset"]), int(entry[".size"])
                if not 0 <= offset <= offset + size <= _MOST_ARGUMENT_BYTES:
                    raise ValueError
                if kind.startswith("hidden_"):
                    self.hidden.append(Parameter(kind.removeprefix("hidden_"), offset, size))
                else:
                    self.parameters.append(Parameter(entry.get(".name", f"parameter {i}"), offset, size))
            self.most_threads = int(metadata.values.get(".max_flat_workgroup_size", 1024))
            self.required_block = tuple(map(int, metadata.values.get(".reqd_workgroup_size", "").split()))
        except (KeyError, ValueError):
            raise CompileError(f"the .amdgpu_metadata of {self._name} is damaged") from None
        self.parameter_size = max((each.offset + each.size for each in self.parameters), default=0)
        ends = [each.offset + each.size for each in self.hidden]
        self.segment_size = max(self._field("kernarg_size", _MOST_ARGUMENT_BYTES), self.parameter_size, *ends)


class Dispatch:
    """One launch's arguments, dispatch packet and copy of the module's data."""

    def __init__(
        self,
        module: Module,
        descriptor: Descriptor,
        grid: Dimensions,
        block: Dimensions,
        parameters: bytes,
        shared_bytes: int,
    ) -> None:
        self.allocations: list[Allocation] = []
        self._descriptor = descriptor
        self._arrays: list[Array] = []
        self._width = round_up(math.prod(block), WAVE_SIZE)
        data, self.base = self._allocate(module.data, "the module's variables", writable=True)
        for place, expression in module.pointers:
            try:
                address = (self.base + module.evaluate(expression)) % 2**64
            except Fault as fault:
                raise CompileError(fault.problem) from None
            data[place : place + 8] = list(address.to_bytes(8, "little"))

        axes = max((i + 1 for i in range(3) if grid[i] * block[i] > 1), default=1)
        hidden = {"grid_dims": axes, "dynamic_lds_size": shared_bytes}
        for axis, blocks, threads in zip("xyz", grid, block, strict=True):
            hidden |= {f"block_count_{axis}": blocks, f"group_size_{axis}": threads}
        segment = bytearray(
            parameters.ljust(max(descriptor.segment_size, 4 * descriptor.preloaded.stop) + _PADDING, b"\0")
        )
        for name, offset, size in descriptor.hidden:
            segment[offset : offset + size] = (hidden.get(name, 0) % 256**size).to_bytes(size, "little")
        _, arguments = self._allocate(segment, "the kernel's arguments")
        sizes = [blocks * threads for blocks, threads in zip(grid, block, strict=True)]
        memory = descriptor.scratch_size, descriptor.lds_size + shared_bytes
        packet = struct.pack("<2xH3H2x3I2I8xQ16x", axes, *block, *sizes, *memory, arguments)

        given = {"kernarg_segment_ptr": arguments, "private_segment_size": descriptor.scratch_size}
        given["dispatch_ptr"] = self._allocate(packet, "the dispatch packet")[1]
        words = [given.get(name, 0) >> 32 * i for name in descriptor.user_sgprs for i in range(_USER_SGPRS[name])]
        words += [int.from_bytes(segment[4 * i : 4 * i + 4], "little") for i in descriptor.preloaded]
        self._registers = {slot: self._uniform(word) for slot, word in [*enumerate(words), (MODE, descriptor.mode)]}
        thread = np.arange(self._width, dtype=np.uint32)
        ids = [thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])]
        self._registers[VGPRS] = np.bitwise_or.reduce([ids[i] << 10 * i for i in range(descriptor.thread_axes)])
        self._registers[EXEC], self._registers[EXEC + 1] = mask_words(thread < math.prod(block))

    def initial_registers(self, index: Dimensions) -> dict[int, Array]:
        axes = enumerate(self._descriptor.block_axes, self._descriptor.user_sgpr_count)
        return self._registers | {slot: self._uniform(index[axis]) for slot, axis in axes}

    def _uniform(self, value: int) -> Array:
        return np.full(self._width, value % 2**32, np.uint32)

    def _allocate(self, contents: bytes | bytearray, name: str, writable: bool = False) -> tuple[Array, int]:
        self._arrays.append(array := aligned_copy(contents, 256))
        address = array.ctypes.data
        self.allocations.append(Allocation(address, len(contents), writable, name))
        return array, address
