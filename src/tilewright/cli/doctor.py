"""`tilewright doctor`: what this machine has, and the remedy for what it lacks."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import numpy as np

import tilewright.language as T
from tilewright.config import __version__
from tilewright.errors import DeviceError, Error
from tilewright.jit.kernel import JITKernel
from tilewright.runtime.cache import disk
from tilewright.runtime.cpu.threads import cpu_quota, thread_count, usable_cores
from tilewright.runtime.gpu.places import VENDORS, Place, gpu_at
from tilewright.runtime.target import canonical_target

_OPTIONAL = {
    "torch": "for tilewright.torch and PyTorch's tensors",
    "cuda-bindings": "to run on NVIDIA's GPUs",
    "matplotlib": "for charts",
}


class Finding(NamedTuple):
    text: str
    remedy: str = ""


def doctor() -> int:
    """Gives the exit status: 1 if a check fails. A GPU or an optional package that is absent is no failure."""
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "Versions": _versions,
        "Settings": _settings,
        "CPU": _cpu,
        "Threads": _threads,
        "Cache": _cache,
        "Test kernel": _test_kernel,
        "NVIDIA": partial(_gpus, "cuda", _assembler),
        "AMD": partial(_gpus, "hip", _linker),
    }
    status = 0
    for title, check in checks.items():
        print(title)
        try:
            for finding in check():
                _show(finding)
        except Error as error:
            status = 1
            _show(Finding(f"FAILED: {error.problem}", error.remedy))
        except BrokenPipeError:
            raise
        except (ImportError, OSError) as error:
            status = 1
            _show(Finding(f"FAILED: {error}", "Install Tilewright again, in a new virtual environment."))
    return status


def _show(finding: Finding) -> None:
    print(f"  {finding.text}" + (f"\n    {finding.remedy}" if finding.remedy else ""), flush=True)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding(f"tilewright {__version__}, Python {platform.python_version()}, {platform.platform()}")
    for package in ("numpy", "ml_dtypes", "llvmlite", *_OPTIONAL):
        if version := _installed(package):
            yield Finding(f"{package} {version}")
        else:
            yield Finding(f"no {package}", f"`pip install {package}` {_OPTIONAL.get(package, 'is required')}.")
    from tilewright.targets.llvm.backend import llvm

    yield Finding(f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}")


def _settings() -> Iterator[Finding]:
    prefixes = ("TILEWRIGHT_", "OMP_", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    found = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(prefixes)]
    yield from map(Finding, found or ["none"])
    canonical_target(None)


def _cpu() -> Iterator[Finding]:
    from tilewright.targets.cpu.isa import best_instruction_set, host_machine, instruction_sets

    usable = [f"cpu:{name}" for name, isa in instruction_sets().items() if isa.runs_here]
    yield Finding(f"{host_machine().cpu} ({host_machine().triple}), which runs {', '.join(usable) or 'no CPU target'}")
    yield Finding(f"dot-product instructions: {', '.join(sorted(best_instruction_set().extensions)) or 'none'}")


def _threads() -> Iterator[Finding]:
    cores, quota, count = usable_cores(), cpu_quota(), thread_count()
    limits = f"{cores} of {os.cpu_count()} cores in the affinity mask, {f'a quota of {quota}' if quota else 'no quota'}"
    is_crowded = count > min(cores, quota or cores)
    yield Finding(
        f"{count}, with {limits}", "That is more than can run: unset TILEWRIGHT_NUM_THREADS." if is_crowded else ""
    )


def _cache() -> Iterator[Finding]:
    if not disk.size_limit():
        yield Finding("off", "Unset TILEWRIGHT_CACHE_MB to keep compiled kernels between runs.")
    elif obstacle := disk.obstacle():
        remedy = "Set TILEWRIGHT_CACHE_DIR to a folder that only you can write."
        raise Error(f"cannot write to {disk.folder()}: {obstacle}", remedy)
    else:
        yield Finding(f"{disk.folder()}, with {len(disk.entries()):,} entries")


def _test_kernel() -> Iterator[Finding]:
    @T.prim_func
    def square(X: T.Tensor((4096, 64)), Y: T.Tensor((4096, 64))):  # type: ignore[valid-type, no-untyped-def]
        with T.Kernel(4096) as row:
            for i in T.Parallel(64):
                Y[row, i] = X[row, i] * X[row, i]

    x = np.arange(4096 * 64, dtype=np.float32).reshape(4096, 64)
    if not np.array_equal(JITKernel(square, -1, target="cpu")(x), x * x):
        raise Error("it gave a wrong result on the CPU", "Please report this, with all that is printed here.")
    yield Finding("gave the right result on the CPU")


def _gpus(vendor: str, tool: Callable[[], Finding]) -> Iterator[Finding]:
    try:
        count = VENDORS[vendor].count()
    except DeviceError as absence:
        yield Finding(absence.problem, absence.remedy)
    else:
        yield Finding(VENDORS[vendor].driver())
        for gpu in (gpu_at(Place(vendor, number)) for number in range(count)):
            yield Finding(f"{gpu}, with {gpu.properties.multiprocessors} multiprocessors")
            yield Finding(f"  its target is {vendor}:{gpu.architecture.name}")
    yield tool()


def _assembler() -> Finding:
    from tilewright.targets.nvidia.ptxas import find_ptxas

    remedy = "`pip install nvidia-cuda-nvcc` for cubins, and for register counts in explain(). Running needs neither."
    return Finding(f"ptxas: {path}") if (path := find_ptxas()) else Finding("no ptxas", remedy)


def _linker() -> Finding:
    from tilewright.targets.amd.linker import find_comgr, find_lld

    if found := "ROCm's comgr" if find_comgr() else find_lld():
        return Finding(f"linker: {found}")
    return Finding("no linker", "To run on AMD's GPUs, install ROCm and set ROCM_PATH, or install lld.")
