"""Times a search over fifty configurations of a 1024³ matmul, each checked, with an empty cache and no warm worker.

python benchmarks/autotuning.py
"""

import itertools
import os
import tempfile
import time

import timing  # isort: skip

import numpy as np

import tilewright as tw
import tilewright.language as T

SIZES = itertools.product((32, 64, 96, 128, 256), (64, 128, 192, 256, 512), (32, 512))
CONFIGS = [{"rows": rows, "columns": columns, "depth": depth} for rows, columns, depth in SIZES]


@tw.autotune(configs=CONFIGS, ref_prog=np.matmul, rtol=1e-4, atol=1e-3, max_mismatched_ratio=0)
@tw.jit(out_idx=-1)
def matmul(n, rows=128, columns=128, depth=32):
    @T.prim_func
    def main(A: T.Tensor((n, n)), B: T.Tensor((n, n)), C: T.Tensor((n, n))):
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(n, rows)) as (bx, by):
            a, b = T.alloc_shared((rows, depth), T.float32), T.alloc_shared((depth, columns), T.float32)
            acc = T.alloc_fragment((rows, columns), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(n, depth), num_stages=2):
                T.copy(A[by * rows, k * depth], a)
                T.copy(B[k * depth, bx * columns], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[by * rows, bx * columns])

    return main


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TILEWRIGHT_CACHE_DIR=folder, TILEWRIGHT_TUNING_FILE=f"{folder}/tuning.json")
        os.environ.pop("TILEWRIGHT_TUNING_SECONDS", None)
        a, b = np.random.default_rng(0).random((2, 1024, 1024), np.float32)
        start = time.perf_counter()
        (best := matmul(1024))(a, b)
        seconds = time.perf_counter() - start
        print(f"{len(CONFIGS)} configurations in {seconds:.1f} s (goal: at most 20 s on two cores)")
        plain = matmul(1024, rows=128)
        tuned, untuned = timing.in_rounds([lambda: best(a, b), lambda: plain(a, b)], slice_seconds=0.05, pause=False)
        print(f"{best.config} takes {tuned * 1e3:.2f} ms, and 128×128×32 takes {untuned * 1e3:.2f} ms")
