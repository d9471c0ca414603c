"""Helpers for test files: a comparison, seeds, and pytest marks that skip what the machine cannot run."""

from __future__ import annotations

import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NoReturn

import numpy as np

from tilewright.compat.device import cuda_capability, visible_gpu
from tilewright.compat.gpus import vendor_of
from tilewright.errors import ArgumentError, Error
from tilewright.profiling.comparison import assert_close
from tilewright.profiling.supply import seed_supply
from tilewright.runtime.arrays import uses_torch

__all__ = [
    "assert_close",
    "main",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_package",
    "requires_rocm",
    "set_random_seed",
]

_COMPARISONS = ("ge", "gt", "eq", "le", "lt")


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy, PyTorch if it is in use, and the profiler's generated inputs."""
    random.seed(seed)
    np.random.seed(seed)
    seed_supply(seed)
    if uses_torch():
        sys.modules["torch"].manual_seed(seed)


def main() -> NoReturn:
    """Run pytest on the calling file with the command line's arguments, and exit with its status."""
    if not find_spec("pytest"):
        raise Error("testing.main() needs pytest", "Install it with `pip install pytest`.")
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def _skipped_unless(is_met: bool, what: str, test: Callable[..., Any] | None = None) -> Any:
    """`test` with a skip mark if one is due. With no `test`, a decorator that does that."""
    if test is None:
        return partial(_skipped_unless, is_met, what)
    if is_met or not find_spec("pytest"):
        return test
    import pytest

    return pytest.mark.skip(reason=f"requires {what}")(test)


def requires_cuda(test: Callable[..., Any] | None = None) -> Any:
    """Skip a test unless there is an NVIDIA GPU, or the CPU stands in for one."""
    return _skipped_unless(cuda_capability() is not None, "CUDA", test)


def requires_rocm(test: Callable[..., Any] | None = None) -> Any:
    """Skip a test unless there is an AMD GPU, or the CPU stands in for one."""
    return _skipped_unless(vendor_of(visible_gpu()) == "hip", "ROCm", test)


def requires_package(*names: str) -> Any:
    """Skip a test unless these packages are installed."""
    return _skipped_unless(all(find_spec(name.partition(".")[0]) for name in names), ", ".join(names))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    """Skip a test unless the compute capability compares so with the one given."""
    if mode not in _COMPARISONS:
        raise ArgumentError(f"`mode`: expected one of {', '.join(_COMPARISONS)}, got {mode!r}")
    present = cuda_capability()
    is_met = present is not None and getattr(operator, mode)(present, (major_version, minor_version))
    return _skipped_unless(is_met, f"CUDA compute capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")
