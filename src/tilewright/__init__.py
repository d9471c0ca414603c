"""Tilewright: a tile-kernel language and compiler. Kernels are written with `tilewright.language`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright import profiler
from tilewright.config import __version__ as __version__
from tilewright.config import clear_cache, disable_cache, enable_cache, set_log_level
from tilewright.errors import ArgumentError, CompileError, DeviceError, Error, KernelError
from tilewright.forks import delaying_forks
from tilewright.frontend.files import keep_importer as _keep_importer
from tilewright.frontend.functions import build
from tilewright.ir.schedule import Schedule
from tilewright.jit.batch import compile_all
from tilewright.jit.decorator import jit
from tilewright.jit.kernel import JITKernel, compile, load
from tilewright.jit.pass_configs import PassConfigKey
from tilewright.language.scalars import cdiv, next_power_of_2
from tilewright.profiling.supply import TensorSupplyType

if TYPE_CHECKING:
    from tilewright import autotuner, compat, ops, sim, testing
    from tilewright import language as language
    from tilewright.autotuner import autotune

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
    "build",
    "cdiv",
    "clear_cache",
    "compat",
    "compile",
    "compile_all",
    "disable_cache",
    "enable_cache",
    "jit",
    "load",
    "next_power_of_2",
    "ops",
    "profiler",
    "set_log_level",
    "sim",
    "testing",
]

# A pickled kernel names these modules, itself or through the `config` that a search gave it.
for _stored, _module in {
    "kernel": "jit.kernel",
    "pass_configs": "jit.pass_configs",
    "schedule": "ir.schedule",
}.items():
    sys.modules[f"tilewright.{_stored}"] = sys.modules[f"tilewright.{_module}"]

del globals()["language"]  # So that each import of it comes to `__getattr__`.


def __getattr__(name: str) -> Any:
    if name == "language":
        _keep_importer(sys._getframe(1))
        return sys.modules["tilewright.language"]
    # Most programs need none of these, so they load on first use.
    if name in ("autotuner", "compat", "ops", "sim", "testing", "torch"):
        with delaying_forks():
            return import_module(f"tilewright.{name}")
    if name == "autotune":
        return __getattr__("autotuner").autotune
    raise AttributeError(f"module 'tilewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "language"})
