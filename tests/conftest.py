"""The `target` and `run` fixtures, whose tests run on the interpreter, with every instruction set, and on simulated
GPUs.

The usual tests take this CPU's best instruction set and one GPU, and `pytest -m slow` takes the others.
"""

from functools import partial

import numpy as np
import pytest
from emulation import emulate
from guard_pages import against_a_guard_page, call_guarded
from hardware import GPU, launch_on_copies
from helpers import slow
from simulators import make_strict

import tilewright as tw
from tilewright.config import disk_cache
from tilewright.runtime.arrays import new_host_array
from tilewright.runtime.cpu import executable
from tilewright.runtime.gpu.simulated import SimulatedDevice
from tilewright.targets.cpu.isa import best_instruction_set, instruction_sets

_BEST = best_instruction_set().name
NATIVE = [f"cpu:{name}" if name == _BEST else slow(f"cpu:{name}") for name in instruction_sets()]
GUARDED_BEFORE = [slow(f"cpu:{name} before") for name, isa in instruction_sets().items() if isa.runs_here]
NVIDIA = ["sim:sm_80", "sim:sm_90a"]
SIMULATED = [*NVIDIA, "sim:gfx942"]
HARDWARE = [pytest.param("hardware", marks=pytest.mark.gpu)] if GPU else []
SWEPT = [
    pytest.param(name, marks=[pytest.mark.slow, pytest.mark.in_sweep(sweep)])
    for sweep, names in {
        "gfx950": ["sim:gfx950"],
        "orders": [
            f"sim:{gpu} {order}" for gpu in ("gfx942", "gfx950") for order in ("grouped", "interleaved", "llvm")
        ],
    }.items()
    for name in names
]


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """For the processes that tests start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for setting in ("TILEWRIGHT_CACHE_MB", "TILEWRIGHT_FORBID_COMPILE"):
            patch.delenv(setting, raising=False)
        patch.setattr(disk_cache, "is_enabled", False)  # Tests patch the compiler, which a cache's key cannot see.
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Turns the cache on, in an empty folder."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "is_enabled", True)
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def impatient(target, monkeypatch):
    """The CPU reports a deadlock sooner."""
    if target.startswith("cpu"):
        load = executable.support

        def load_and_hurry(code):
            monkeypatch.setattr((support := load(code)).pool.patience, "value", 20_000)
            return support

        monkeypatch.setattr(executable, "support", load_and_hurry)


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_VERIFY_IR", "1")
    monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)


def _guard_tensors(monkeypatch, at_end):
    """Native code gets its NumPy arguments and outputs beside an inaccessible page."""
    make_launcher = executable.CpuExecutable._native_launcher

    def new(*description):
        output = new_host_array(*description)
        return against_a_guard_page(output, at_end) if type(output) is np.ndarray and output.size else output

    monkeypatch.setattr(executable, "allocate_outputs", partial(executable.allocate_outputs, new=new))
    monkeypatch.setattr(
        executable.CpuExecutable, "_native_launcher", lambda self: partial(call_guarded, make_launcher(self), at_end)
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if GPU is None and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))
    items[:] = [item for item in items if _arguments(item, "in_sweep") <= _arguments(item, "sweep")]


def _arguments(item, marker):
    return {argument for mark in item.iter_markers(marker) for argument in mark.args}


def _enable(name, monkeypatch):
    """An instruction set that this processor lacks is compiled for, and then run with LLVM emulating its vectors.

    A word may follow the target: the side of a CPU tensor that is guarded, or AMD's instruction order.
    """
    if name == "hardware":
        for device in SimulatedDevice.__subclasses__():
            monkeypatch.setattr(device, "launch", launch_on_copies)
        return f"sim:{GPU.architecture.name}"
    name, _, option = name.partition(" ")
    if name.startswith("cpu:"):
        _guard_tensors(monkeypatch, at_end=option != "before")
    if name.startswith("sim:"):
        make_strict(monkeypatch, option)
    emulate(monkeypatch, name, compiles_for_it=True)
    return name


@pytest.fixture(
    params=["interpret", *NATIVE, SIMULATED[0], *map(slow, SIMULATED[1:]), *GUARDED_BEFORE, *SWEPT, *HARDWARE]
)
def target(request, monkeypatch):
    return _enable(request.param, monkeypatch)


@pytest.fixture(params=SIMULATED)
def gpu(request, monkeypatch):
    return _enable(request.param, monkeypatch)


@pytest.fixture(params=NVIDIA)
def nvidia(request, monkeypatch):
    return _enable(request.param, monkeypatch)


@pytest.fixture(params=NATIVE)
def native(request, monkeypatch):
    return _enable(request.param, monkeypatch)


@pytest.fixture
def run(target):
    """Compile a prim_func and call it. The parameters that get no argument are its outputs."""

    def compile_and_call(func, *args):
        outputs = list(range(len(args), len(func.function.params)))
        return tw.compile(func, outputs, target=target)(*args)

    return compile_and_call
