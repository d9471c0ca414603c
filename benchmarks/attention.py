"""A flash attention written for a GPU, in float16, against PyTorch's CPU attention in float32.

python benchmarks/attention.py
"""

import sys
import time
from pathlib import Path

from timing import in_rounds  # isort: skip

import numpy as np
import torch

import tilewright as tw

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from flash_attention import flash_attention
from quickstart import matmul_relu


def attention_row(heads, length, dim, causal):
    q, k, v = torch.randn(3, 1, length, heads, dim).half()
    widened = [x.transpose(1, 2).float().contiguous() for x in (q, k, v)]

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(*widened, is_causal=causal)

    start = time.perf_counter()
    kernel = flash_attention(1, heads, length, dim, causal)
    kernel.get_binary()
    compiling = time.perf_counter() - start
    torch.testing.assert_close(kernel(q, k, v).transpose(1, 2).float(), theirs(), rtol=2e-3, atol=2e-3)
    ours, peer = in_rounds([lambda: kernel(q, k, v), theirs])
    name = f"{heads} × {length} × {dim}{', causal' * causal}"
    print(f"| {name} | {ours * 1e3:.1f} | {peer * 1e3:.1f} | {peer / ours:.2f} | {compiling:.2f} |", flush=True)


def interpreter_seconds():
    a = np.ones((256, 256), np.float16)
    start = time.perf_counter()
    result = tw.compile(matmul_relu.get_tir(256, 256, 256, 32, 32, 32), -1, target="interpret")(a, a)
    assert (result == 256).all()
    return time.perf_counter() - start


def main():
    print("| Heads × length × size | Tilewright, ms | PyTorch, ms | Speed-up | Compile, s |\n|---|---|---|---|---|")
    for case in ((8, 2048, 64, False), (8, 2048, 64, True), (4, 1500, 128, False)):
        attention_row(*case)
    print(f"\nThe interpreter traces and checks a 256³ matmul in 32×32×32 tiles in {interpreter_seconds():.2f} s.")


if __name__ == "__main__":
    tw.disable_cache()  # Compiles are timed.
    main()
