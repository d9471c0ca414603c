"""Wrote the samples of format 1. Never write over one: they stand for the files that users have."""

import os
import pickle
import runpy
from pathlib import Path

import tilewright as tw
import tilewright.language as T

rows = T.dynamic("rows")


@T.prim_func
def sample(
    A: T.Tensor((rows, 32), "float16"),
    B: T.Tensor((32, 32), "float16"),
    shift: T.float32,
    Total: T.Tensor(1, "int32"),
    Sums: T.Tensor((rows, 32), "float32"),
    Tops: T.Tensor(rows, "float32"),
):
    with T.Kernel(T.ceildiv(rows, 16), threads=64) as block:
        assert shift >= 0, "the shift is negative"
        a, b = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 32), "float16")
        c, top = T.alloc_fragment((16, 32), "float32"), T.alloc_fragment(16, "float32")
        T.clear(c)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[block * 16, k * 16], a)
            T.copy(B[k * 16, 0], b)
            T.gemm(a, b, c)
        for i, j in T.Parallel(16, 32):
            c[i, j] = T.if_then_else(c[i, j] > 0, c[i, j] + shift, 0)
        T.reduce_max(c, top, dim=1)
        T.cumsum(c, dim=1)
        T.copy(c, Sums[block * 16, 0])
        for i in T.Parallel(16):
            if block * 16 + i < rows:
                Tops[block * 16 + i] = top[i]
                T.atomic_add(Total[0], T.int32(top[i]))


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    func = runpy.run_path("make.py")["sample"]  # So that its locations name no folder.
    for target in ("cpu:avx2", "sim:sm_80"):
        kernel = tw.compile(func, [-2, -1], target=target, schedule=tw.Schedule(num_stages=3))
        kernel.config = {"block": 16}
        kernel.save(f"format1-{target.partition(':')[2]}.twk")
    kernel = tw.compile(func, [-2, -1], target="interpret")
    kernel.config = {
        "schedule": tw.Schedule(num_stages=3),
        "pass_configs": {tw.PassConfigKey.TL_ENABLE_FAST_MATH: True},
    }
    Path("format1.pickle").write_bytes(pickle.dumps(kernel))
