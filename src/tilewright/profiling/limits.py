"""This machine's limits, measured: multiply-adds that touch no memory, and the fastest copy."""

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

import tilewright.language as T
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.dtypes import BY_NAME, FLOAT32, INT32, INT64
from tilewright.ir.schedule import Schedule
from tilewright.profiling.timing import Rival, Stopwatch, in_rounds
from tilewright.runtime.arrays import to_gpu
from tilewright.runtime.cache.artifacts import Artifacts
from tilewright.runtime.cpu.linker import link
from tilewright.runtime.cpu.threads import thread_count
from tilewright.runtime.gpu.driver import Gpu
from tilewright.runtime.target import build_executable
from tilewright.targets.cpu.dots import multiplier
from tilewright.targets.cpu.isa import best_instruction_set
from tilewright.targets.host.signature import Signature
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER

_CHAINS, _STEPS = 12, 1 << 21
_GPU_GEMM, _GPU_STEPS, _GPU_BLOCKS_EACH = (128, 128, 32), 2048, 4
_GPU_COPY_BYTES = 1 << 29


@cache
def operations_per_second(dtype: str) -> float:
    """With the instruction that GEMMs of this type use, on every thread."""
    isa, accumulator_type = best_instruction_set(), FLOAT32 if BY_NAME[dtype].is_float else INT32
    if dtype == "float64":  # Half as many lanes.
        return operations_per_second("float32") / 2
    unit, code = (
        multiplier(BY_NAME[dtype], accumulator_type, isa),
        Code(Module(), "spin", [POINTER], None, exported=True),
    )
    places = [code.args[0].offset(isa.vector_bytes * chain) for chain in range(_CHAINS)]
    sums = [code.variable(code.load(place, accumulator_type, isa.lanes)) for place in places]
    operand = code.load(code.args[0], unit.word, isa.lanes)
    with code.count(code.const(_STEPS, INT64)):
        for running in sums:
            running.set(unit.step(operand, operand, running.get()))
    for place, running in zip(places, sums, strict=True):
        code.store(running.get(), place)
    code.finish()
    library = link(Compilation(code.module, isa.machine).object_code, {}, ["spin"])
    spin, threads = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"]), thread_count()
    zeros = np.zeros((threads, _CHAINS * isa.vector_bytes), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        (times,) = in_rounds([Rival("", lambda: list(pool.map(spin, [row.ctypes.data for row in zeros])))], 15, 0)
    return 2 * threads * _STEPS * _CHAINS * isa.lanes * unit.group / min(times)


def bytes_per_second(size: int, rivals: Sequence[Rival] = ()) -> float:
    """The best of our own copy and the rivals', for this much traffic."""
    source, target = np.ones((2, size // 8), np.float32)
    ours = Rival("", partial(_runner(_copy, "cpu"), source, target))
    return size / min(map(min, in_rounds([*rivals, ours], 5, 0.02)))


@cache
def gpu_operations_per_second(gpu: Gpu, dtype: str) -> float:
    """What `T.gemm` reaches on operands that stay in shared memory, which may be less than the GPU's own peak."""
    blocks, accumulator_type = (
        math.ceil(_GPU_BLOCKS_EACH * gpu.properties.multiprocessors),
        "int32" if "int" in dtype else f"float{64 if '64' in dtype else 32}",
    )
    rows, columns, depth = _GPU_GEMM

    def gemms() -> PrimFunc:
        @T.prim_func
        def gemms(Accumulators: T.Tensor((blocks, rows, columns), accumulator_type)):
            with T.Kernel(blocks, threads=256) as block:
                a, b = T.alloc_shared((rows, depth), dtype), T.alloc_shared((depth, columns), dtype)
                sums = T.alloc_fragment((rows, columns), accumulator_type)
                for tile in (a, b, sums):
                    T.clear(tile)
                for _ in T.serial(_GPU_STEPS):
                    T.gemm(a, b, sums)
                T.copy(sums, Accumulators[block, :, :])

        return gemms

    seconds = _best_on(gpu, gemms, np.zeros((blocks, rows, columns), accumulator_type))
    return 2 * blocks * rows * columns * depth * _GPU_STEPS / seconds


@cache
def gpu_bytes_per_second(gpu: Gpu) -> float:
    """The speed of a copy that is too large for any GPU's cache."""
    source = np.ones(_GPU_COPY_BYTES // 4, np.float32)
    return 2 * source.nbytes / _best_on(gpu, _copy, source, source)


def _best_on(gpu: Gpu, program: Callable[[], PrimFunc], *arrays: Any) -> float:
    run = _runner(program, f"{gpu.vendor}:{gpu.architecture.name}")
    return min(Stopwatch(partial(run, *(to_gpu(array, gpu) for array in arrays))).times(count=5)) / 1e3


@cache
def _runner(program: Callable[[], PrimFunc], target: str) -> Callable[..., None]:
    executable = build_executable(Artifacts(Signature(program().function, None), Schedule()), target)
    return lambda *args: executable.run(args)


def _copy() -> PrimFunc:
    n = T.dynamic("n")

    @T.prim_func
    def copy(Source: T.Tensor((n,)), Target: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 8192)) as block:
            T.copy(Source[block * 8192 : (block + 1) * 8192], Target[block * 8192])

    return copy
