"""An exported kernel that C calls, beside the same kernel called from Python. It needs a C compiler.

python benchmarks/export.py
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import in_rounds  # isort: skip

import numpy as np
from overheads import EXAMPLES, add

import tilewright as tw
import tilewright.language as T
from tilewright.ir.dtypes import BY_NAME
from tilewright.targets.host.abi import DLPACK_CPU, DLTensor, dlpack_code

DRIVER = """
#include "kernel.h"
int repeat(int count, DLTensor *tensors) {
    int status = 0;
    while (count--) status |= kernel(&tensors[0], &tensors[1], &tensors[2]);
    return status;
}
"""

n = T.dynamic("n")
Vector = T.Tensor(n, T.float32)


@T.prim_func
def multiply(A: Vector, B: Vector, C: Vector):
    with T.Kernel(T.ceildiv(n, 4096)) as b:
        for i in T.Parallel(4096):
            C[b * 4096 + i] = A[b * 4096 + i] * B[b * 4096 + i]


@T.prim_func
def through_scratch(A: Vector, B: Vector, C: Vector):
    Sums = T.alloc_global((n,), T.float32)
    with T.Kernel(T.ceildiv(n, 4096)) as b:
        for i in T.Parallel(4096):
            Sums[b * 4096 + i] = A[b * 4096 + i] + B[b * 4096 + i]
    with T.Kernel(T.ceildiv(n, 4096)) as b:
        T.copy(Sums[b * 4096 : b * 4096 + 4096], C[b * 4096 : b * 4096 + 4096])


def row(label, program, shape, expected, *, dtype=np.float32, in_place=False, batch=1):
    kernel, (a, b, c) = tw.compile(program, target="cpu"), np.ones((3, *shape), dtype)
    arrays = (a, b, a if in_place else c)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        kernel.export(f"{folder}/kernel")
        seconds, size = time.perf_counter() - start, Path(folder, "kernel.o").stat().st_size
        words = ["cc", "-O2", "-shared", "-fPIC", "-I.", "kernel.o", "-xc", "-", "-lpthread", "-o", "driver.so"]
        subprocess.run(words, input=DRIVER, text=True, cwd=folder, check=True)
        repeat = ctypes.CDLL(f"{folder}/driver.so").repeat
    shapes = (ctypes.c_int64 * len(shape))(*shape)
    dtype_code = dlpack_code(BY_NAME[a.dtype.name])
    fields = DLPACK_CPU, 0, len(shape), dtype_code, ctypes.addressof(shapes)
    tensors = (DLTensor * 3)(*(DLTensor(array.ctypes.data, *fields) for array in arrays))
    assert repeat(1, tensors) == 0 and (arrays[-1] == expected).all()

    def from_python():
        for _ in range(batch):
            kernel(*arrays)

    from_python()
    python, exported = (x / batch * 1e6 for x in in_rounds([from_python, lambda: repeat(batch, tensors)], pause=False))
    times = f"{python:,.{2 * (python < 10)}f} µs | {exported:,.{2 * (exported < 10)}f} µs | {exported / python:.2f}"
    print(f"| {label} | {times} | {seconds:.1f} s, {size >> 10} KiB |", flush=True)


def main():
    sys.path.insert(0, str(EXAMPLES))
    from quickstart import matmul_relu

    print("| Kernel | From Python | From C | Ratio | The export |\n|---|---|---|---|---|")
    row("A sum of two vectors of 64", add, (64,), 2, batch=1000)
    row("A product of two vectors of 2¹⁸, in place", multiply, (1 << 18,), 1, in_place=True, batch=10)
    row("Two launches, with 64 MiB of scratch", through_scratch, (1 << 24,), 2)
    for size in (256, 1024):
        program = matmul_relu.get_tir(size, size, size)
        row(f"The quickstart's matmul, {size}³ in float16", program, (size, size), size, dtype=np.float16)


if __name__ == "__main__":
    main()
