"""This machine's limits, measured: multiply-adds that touch no memory, and the fastest copy."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

import tilewright.language as T
from tilewright.bench.case import Contest
from tilewright.bench.cases import copies
from tilewright.bench.timing import Rival, in_turns
from tilewright.ir.dtypes import BY_NAME, FLOAT32, INT32, INT64
from tilewright.kernel import JITKernel
from tilewright.runtime.linker import link
from tilewright.runtime.threads import thread_count
from tilewright.targets.cpu.dots import multiplier
from tilewright.targets.cpu.isa import best_instruction_set
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import POINTER, Code, new_module

_CHAINS, _STEPS = 12, 1 << 21


def limit(contest: Contest) -> float:
    """In operations or bytes a second."""
    return operations_per_second(contest.dtype) if contest.flops else bytes_per_second(int(contest.bytes))


@cache
def operations_per_second(dtype: str) -> float:
    """With the instruction that products of this type use, on every thread."""
    isa, total = best_instruction_set(), FLOAT32 if BY_NAME[dtype].is_float else INT32
    unit, code = multiplier(BY_NAME[dtype], total, isa), Code(new_module(), "spin", [POINTER], None, exported=True)
    places = [code.args[0].offset(isa.vector_bytes * chain) for chain in range(_CHAINS)]
    sums = [code.variable(code.load(place, total, isa.lanes)) for place in places]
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
        (times,) = in_turns([Rival("", lambda: list(pool.map(spin, [row.ctypes.data for row in zeros])))], 15, 0)
    return 2 * threads * _STEPS * _CHAINS * isa.lanes * unit.group / min(times)


@cache
def bytes_per_second(size: int) -> float:
    """The best of the libraries' copies and our own, for this much traffic."""
    source, target = np.ones((2, size // 8), np.float32)
    rivals = [*copies(size), Rival("", partial(_copy_kernel(), source, target))]
    return size / min(map(min, in_turns(rivals, 5, 0.02)))


@cache
def _copy_kernel() -> JITKernel:
    n = T.dynamic("n")

    @T.prim_func
    def copy(Source: T.Tensor((n,)), Target: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 8192)) as block:
            T.copy(Source[block * 8192 : (block + 1) * 8192], Target[block * 8192])

    return JITKernel(copy, target="cpu")
