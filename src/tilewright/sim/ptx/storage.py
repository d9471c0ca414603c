"""Where a kernel's values live: a slot of the register file for every operand, and an address for every variable."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.sim.memory import round_up
from tilewright.sim.program import Fault
from tilewright.sim.ptx.operands import Group, Operand, Real, Sum
from tilewright.sim.ptx.syntax import Module, Variable
from tilewright.sim.ptx.types import Type

if TYPE_CHECKING:
    from tilewright.sim.ptx.state import PtxBlock

# A generic address is a global one, or an address in another space plus the start of that space's window.
WINDOW_BITS = 59
WINDOWS = {space: i << WINDOW_BITS for i, space in enumerate(("global", "shared", "local", "const", "param"))}

SHARED_START = 1024  # the hardware reserves what comes before
_CAPACITY = {"global": 1 << 30, "shared": 228 << 10, "local": 512 << 10, "const": 64 << 10, "param": 32 << 10}


def literal_bits(value: int | Real, type: Type) -> int:
    if isinstance(value, int) and type.name not in ("f32", "f64"):
        return int(value != 0) if type.bits == 1 else value % (1 << min(type.bits, 64))
    if (
        isinstance(value, Real)
        and value.bits is not None
        and not (type.format and (value.bits >> 32 or type.size == 8))
    ):
        return value.bits % (1 << type.bits)
    if type.size not in (4, 8):
        raise Fault(f"a floating-point constant cannot be a .{type.name}")
    with np.errstate(over="ignore"):
        return int(np.array(value.value if isinstance(value, Real) else value % 2**64, f"f{type.size}").view(type.raw))


class Storage:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.names: list[str] = []
        self.dtypes: list[np.dtype] = []
        self.constants: dict[int, int] = {}
        self.inputs: dict[int, Callable[[PtxBlock], Any]] = {}  # slots that are filled as a block starts
        self.sizes = dict.fromkeys(WINDOWS, 0) | {"shared": SHARED_START}
        self.images = {"global": bytearray(), "const": bytearray()}
        self.pointers: list[tuple[str, int]] = []  # places in those images that hold an offset in the global one
        self._dynamic_alignment = 16
        self._slots: dict[Hashable, int] = {}
        self._offsets: dict[Variable, int] = {}

    def slot(self, key: Hashable, name: str, dtype: np.dtype) -> int:
        if (slot := self._slots.get(key)) is None:
            slot = self._slots[key] = len(self.names)
            self.names.append(name)
            self.dtypes.append(dtype)
        return slot

    def constant(self, bits: int, dtype: np.dtype) -> int:
        slot = self.slot((bits, dtype), str(bits), dtype)
        self.constants[slot] = bits
        return slot

    def input(self, key: Hashable, dtype: np.dtype, value: Callable[[PtxBlock], Any]) -> int:
        slot = self.slot((key, dtype), str(key), dtype)
        self.inputs[slot] = value
        return slot

    @property
    def dynamic_shared_start(self) -> int:
        return round_up(self.sizes["shared"], self._dynamic_alignment)

    def address(self, variable: Variable, displacement: int, dtype: np.dtype) -> int:
        """A slot with an address in the variable's own space."""
        if variable.space == "shared" and variable.length is None:
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            return self.input((variable, displacement), dtype, lambda _: self.dynamic_shared_start + displacement)
        offset = self.offset(variable) + displacement
        if variable.space == "global":
            return self.input((variable, displacement), dtype, lambda block: block.launch.variables + offset)
        return self.constant(offset % (1 << 8 * dtype.itemsize), dtype)

    def offset(self, variable: Variable) -> int:
        """A variable is given room at its first use."""
        if variable not in self._offsets:
            space = variable.space
            start = self._offsets[variable] = round_up(self.sizes[space], variable.alignment)
            self.sizes[space] = start + variable.size
            if self.sizes[space] > _CAPACITY[space]:
                raise Fault(f"{variable.name} does not fit in the {_CAPACITY[space]} bytes of .{space} memory")
            if space in self.images:
                self._initialise(variable, start)
        return self._offsets[variable]

    def _initialise(self, variable: Variable, start: int) -> None:
        image, size = self.images[variable.space], variable.type.size
        image += bytes(start + variable.size - len(image))
        if len(variable.initial) * size > variable.size:
            raise Fault(f"{variable.name} has more initial values than elements")
        for i, value in enumerate(variable.initial):
            place = start + i * size
            if isinstance(value, int | Real):
                bits = literal_bits(value, variable.type)
            else:
                space, bits = self._pointer(value, size)
                if space == "global":
                    self.pointers.append((variable.space, place))
            image[place : place + size] = bits.to_bytes(size, "little")

    def _pointer(self, value: Operand, size: int) -> tuple[str, int]:
        match value:
            case Group("generic", (Group("(", (inner,)),)):
                space, offset = self._pointer(inner, size)
                return space, WINDOWS[space] + offset
            case str(name):
                return self._pointer(Sum(name, 0), size)
            case Sum(name, offset) if size == 8 and (variable := self.module.variables.get(name)):
                if variable.space in self.images:
                    return variable.space, (self.offset(variable) + offset) % 2**64
        raise Fault("an initial value must be a constant or the 64-bit address of a .global or .const variable")
