"""The warp-specialised examples on the CPU, against the plain kernels that compute the same with the same tiles.

python benchmarks/specialized.py
"""

import sys
from functools import partial
from pathlib import Path

from timing import in_rounds  # isort: skip

import ml_dtypes
import numpy as np

import tilewright as tw

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from flash_attention import flash_attention
from ping_pong_attention import ping_pong_attention
from quickstart import matmul_relu
from warp_specialized_gemm import warp_specialized_matmul

RANDOM = np.random.default_rng(0)


def compare(name, specialized, plain, flops):
    ours, theirs = in_rounds([specialized, plain], pause=False)
    rates = f"{flops / ours / 1e9:.0f} GFLOP/s specialised, {flops / theirs / 1e9:.0f} plain"
    print(f"{name}: {rates}, {theirs / ours:.2f}×")


def gemm(n, tile, dtype):
    a, b = RANDOM.uniform(0, 1, (2, n, n)).astype(dtype)  # Positive, so that the plain kernel's ReLU changes nothing.
    programs = warp_specialized_matmul(n, n, n, *tile, dtype=dtype), matmul_relu.get_tir(n, n, n, *tile, dtype)
    outputs, expected = np.empty((2, n, n), dtype), a.astype(np.float32) @ b.astype(np.float32)
    calls = [partial(tw.compile(program), a, b, output) for program, output in zip(programs, outputs, strict=True)]
    compare(f"{n}³ {np.dtype(dtype)} GEMM, {'×'.join(map(str, tile))} tiles", *calls, 2 * n**3)
    for output in outputs:
        np.testing.assert_allclose(output.astype(np.float32), expected, rtol=2**-7)


def attention(heads, length, dim):
    inputs = RANDOM.standard_normal((3, 1, length, heads, dim)).astype(np.float16)
    kernels = ping_pong_attention(1, heads, length, dim), flash_attention(1, heads, length, dim, False)
    calls = [partial(kernel, *inputs) for kernel in kernels]
    compare(f"Attention, {heads} × {length} × {dim}", *calls, 4 * heads * length**2 * dim)
    np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-3)


if __name__ == "__main__":
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32):
        for n, tile in ((1024, (128, 128, 32)), (2048, (128, 128, 64)), (4096, (128, 256, 64))):
            gemm(n, tile, dtype)
    attention(8, 2048, 64)
