"""Tilewright: a tile-kernel language and compiler. Kernels are written with `tilewright.language`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright import profiler
from tilewright.decorator import jit
from tilewright.errors import ArgumentError, CompileError, DeviceError, Error, KernelError
from tilewright.kernel import JITKernel, compile
from tilewright.language import cdiv
from tilewright.pass_configs import PassConfigKey
from tilewright.schedule import Schedule
from tilewright.settings import set_log_level
from tilewright.sizes import next_power_of_2
from tilewright.tuning.supply import TensorSupplyType

if TYPE_CHECKING:
    from tilewright import autotuner, compat, ops, sim, testing
    from tilewright.autotuner import autotune

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceError",
    "Error",
    "JITKernel",
    "KernelError",
    "PassConfigKey",
    "Schedule",
    "TensorSupplyType",
    "autotune",
    "autotuner",
    "cdiv",
    "compat",
    "compile",
    "jit",
    "next_power_of_2",
    "ops",
    "profiler",
    "set_log_level",
    "sim",
    "testing",
]


def __getattr__(name: str) -> Any:
    """Most programs need none of these, so they load on first use."""
    if name in ("autotuner", "compat", "ops", "sim", "testing", "torch"):
        return import_module(f"tilewright.{name}")
    if name == "autotune":
        return import_module("tilewright.autotuner").autotune
    raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
