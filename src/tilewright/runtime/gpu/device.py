"""What launching a GPU program needs of a device. A driver, or the simulator, implements it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array
from tilewright.targets.gpu.program import Kernel, Program, TensorMap


@dataclass(frozen=True)
class BoundTensorMap:
    """A recipe with this call's numbers."""

    recipe: TensorMap
    tensor: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Argument = Array | BoundTensorMap
"""A tensor's view, a NumPy scalar of the parameter's own size (a raw address is an int64), or a tensor map."""


class Device(ABC):
    @abstractmethod
    def view(self, tensor: object) -> Array:
        """A NumPy array with a tensor's address, dtype, shape and strides. Only the device reads through it.

        Raises `arrays.Unusable` for anything that is not a tensor on this device.
        """

    @property
    @abstractmethod
    def wanted(self) -> str:
        """What `view` takes, for an error's message."""

    @abstractmethod
    def new(self, example: object, shape: tuple[int, ...], dtype: DType, is_zeroed: bool = False) -> Any:
        """A tensor of the same kind as `example`, which may be None. Zeroing is ordered with the launches."""

    @abstractmethod
    def launch(self, program: Program, kernel: Kernel, blocks: int, arguments: Sequence[Argument]) -> None:
        """Start a kernel, after all earlier ones. A program is loaded when it is first seen."""

    @abstractmethod
    def resident_blocks(self, program: Program, kernel: Kernel) -> int:
        """How many of a kernel's blocks it holds at once."""

    def expect_reading(self) -> None:  # noqa: B027
        """Refuse, before a launch, if `read` will not be possible after it."""

    @abstractmethod
    def read(self, tensor: Array) -> Array:
        """Wait for the launches, and give a contiguous tensor's contents."""
