"""Tilewright: a tile-kernel language and compiler. Kernels are written with `tilewright.language`."""

from tilewright.decorator import jit
from tilewright.errors import ArgumentError, CompileError, DeviceError, Error, KernelError
from tilewright.kernel import JITKernel, compile
from tilewright.language import cdiv
from tilewright.tuning.supply import TensorSupplyType

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceError",
    "Error",
    "JITKernel",
    "KernelError",
    "TensorSupplyType",
    "cdiv",
    "compile",
    "jit",
]
