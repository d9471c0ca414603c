"""Exports a dense layer, then builds and runs main.c, which calls it with no Python. It needs a C compiler."""

import subprocess
import tempfile
from pathlib import Path

import tilewright as tw
import tilewright.language as T

BATCH, INPUTS, OUTPUTS = T.dynamic("batch"), 256, 512


@T.prim_func
def dense(
    x: T.Tensor((BATCH, INPUTS), T.float32),
    weights: T.Tensor((INPUTS, OUTPUTS), T.float32),
    bias: T.Tensor((OUTPUTS,), T.float32),
    slope: T.float32,
    y: T.Tensor((BATCH, OUTPUTS), T.float32),
):
    """y = leaky_relu(x @ weights + bias)"""
    with T.Kernel(T.ceildiv(OUTPUTS, 128), T.ceildiv(BATCH, 64)) as (bx, by):
        x_tile, weight_tile = T.alloc_shared((64, 32), T.float32), T.alloc_shared((32, 128), T.float32)
        acc = T.alloc_fragment((64, 128), T.float32)
        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(INPUTS, 32), num_stages=2):
            T.copy(x[by * 64, k * 32], x_tile)
            T.copy(weights[k * 32, bx * 128], weight_tile)
            T.gemm(x_tile, weight_tile, acc)
        for i, j in T.Parallel(64, 128):
            value = acc[i, j] + bias[bx * 128 + j]
            y[by * 64 + i, bx * 128 + j] = T.if_then_else(value > 0, value, slope * value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tw.compile(dense, out_idx=-1).export(f"{folder}/dense", target="cpu")
        main = Path(__file__).resolve().with_name("main.c")
        subprocess.run(["cc", "-I.", main, "dense.o", "-lpthread", "-o", "main"], cwd=folder, check=True)
        print(subprocess.check_output([f"{folder}/main"], text=True), end="")
