"""The quickstart's program in Triton, compiled with no GPU, for sass.py and amdgcn.py to compare with."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _matmul_relu(a, b, c, S: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    left, right = a + rows[:, None] * S + tl.arange(0, BK), b + tl.arange(0, BK)[:, None] * S + columns
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(S // BK):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + BK, right + BK * S
    tl.store(c + rows[:, None] * S + columns, tl.maximum(total, 0).to(tl.float16))


def tritons_code(target, size, tile, warps, stages):
    """By stage, such as "cubin". It gets the promises that its launcher makes for aligned tensors of under 2 GB."""
    constants = dict(zip(("S", "BM", "BN", "BK"), (size, *tile), strict=True))
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys(constants, "constexpr")
    promises = [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (target[0] == "hip")]
    source = ASTSource(_matmul_relu, signature, constants, {(n,): promises for n in range(3)})
    return triton.compile(source, target=GPUTarget(*target), options={"num_warps": warps, "num_stages": stages}).asm
