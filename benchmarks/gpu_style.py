"""Kernels in a GPU's style, on the CPU, against PyTorch's operator for the same work.

python benchmarks/gpu_style.py [part of a name ...]
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from timing import in_rounds  # isort: skip

import gpu_style_kernels as kernels
import torch

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from int4_gemv import int4_gemv


class Peer(NamedTuple):
    """`ours` are the kernels that race it, by name. `exact` is the right result, where the peer's is too rough."""

    name: str
    call: Callable
    ours: dict
    exact: torch.Tensor | None = None
    tolerance: float = 1e-5


def int4(rows, n=4096, k=4096):
    codes, scales = torch.randint(16, (n, k), dtype=torch.uint8), (torch.rand(n, k // kernels.GROUP) / 10).bfloat16()
    short, theirs = torch.randn(rows, k).bfloat16(), torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    x, w, s = short.float(), codes[:, 0::2] | codes[:, 1::2] << 4, scales.float()
    with_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    name = f"int4, {rows} row{'s' * (rows > 1)}"
    ours = {
        f"{name}: bytes unpacked for `T.gemm`": partial(kernels.int4_gemm, x, w, s, rows, True),
        f"{name}: `T.uint4` unpacked for `T.gemm`": partial(kernels.int4_gemm, x, w, s, rows, False),
    }
    if rows == 1:
        ours[f"{name}: by threads, as in the example"] = partial(
            int4_gemv(n, k, kernels.GROUP), x[0].half(), w, s.half()
        )
    exact = x.double() @ ((codes.double() - 8) * s.repeat_interleave(kernels.GROUP, 1)).T
    call = partial(torch._weight_int4pack_mm_for_cpu, short, theirs, kernels.GROUP, with_zeros)
    return Peer("`_weight_int4pack_mm_for_cpu`", call, ours, exact, 1e-3)


def int8(n=4096, k=4096):
    w, scales, short = torch.randint(-127, 128, (n, k), dtype=torch.int8), torch.rand(n).bfloat16(), torch.randn(1, k)
    short = short.bfloat16()
    x, s = short.float(), scales.float()
    ours = {
        "int8, 1 row: copied to a float tile for `T.gemm`": partial(kernels.int8_gemm, x, w, s, 1),
        "int8, 1 row: summed by a reducer": partial(kernels.int8_reducer_gemv, x, w, s),
    }
    call = partial(torch._weight_int8pack_mm, short, w, scales)
    return Peer("`_weight_int8pack_mm`", call, ours, x.double() @ w.double().T * s)


def dp4a(n=4096, k=4096):
    x, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (1, n))
    call = partial(torch._weight_int8pack_mm, x.bfloat16(), w, torch.ones(n).bfloat16())
    ours = {"int8, 1 row: `T.dp4a` by threads": partial(kernels.dp4a_gemv, x, w)}
    return Peer("`_weight_int8pack_mm`", call, ours, x.double() @ w.double().T, 0)


def row_sums():
    x, styles = torch.randn(512, 4096), ("a shared tree", "shuffles", "four at a time")
    ours = {f"Row sums by threads: {style}": partial(kernels.row_sums, x, style) for style in styles}
    return Peer("`sum`", partial(x.sum, 1), ours)


def from_zeros(shape, dtype, kernel, *arguments):
    kernel(out := torch.zeros(shape, dtype=dtype), *arguments)
    return out


def index_add(places, count, width):
    index, rows = torch.randint(places, (count,)), torch.randn(count, width)
    into = partial(from_zeros, (places, width), torch.float32)
    ours = {f"{count:,} rows of {width} added by atomics to {places:,}": partial(into, kernels.index_add, index, rows)}
    return Peer("`index_add_`", partial(into, torch.Tensor.index_add_, 0, index, rows), ours)


def histogram():
    x = torch.randint(256, (1 << 21,), dtype=torch.int32)
    count = partial(from_zeros, 256, torch.int32, kernels.histogram, x)
    ours = {
        "Histogram on a tensor, 16,384 elements to a block": partial(count, 16384),
        "Histogram on a tensor, 256 elements to a block": partial(count, 256),
        "Histogram on a shared tile": partial(count, 16384, True),
    }
    return Peer("`bincount`", x.bincount, ours, tolerance=0)


def pairs(n=1 << 19):
    a, b, c, product = torch.randn(4, n, 2)

    def ours():
        kernels.complex_multiply(a, b, c)
        return c

    def theirs(numbers=tuple(map(torch.view_as_complex, (a, b, product)))):
        torch.mul(*numbers[:2], out=numbers[2])
        return product

    return Peer("complex `mul`", theirs, {"Interleaved pairs": ours})


def stencil(channels=64, size=112):
    x, w = torch.randn(channels, size, size), torch.randn(channels, 3, 3)
    blocked = x[None].contiguous(memory_format=torch.channels_last)  # The faster of oneDNN's layouts.
    call = partial(torch.conv2d, blocked, w[:, None], stride=2, padding=1, groups=channels)
    return Peer("depthwise `conv2d`", call, {"A 3×3 stencil at stride 2": partial(kernels.strided_stencil, x, w)})


def top_k():
    x = torch.randn(8, 49152)
    ours = {"Top 50 of 8 × 49,152": lambda: kernels.top_k(x, 50)[0]}
    return Peer("`topk`", lambda: x.topk(50).values, ours, tolerance=0)


CASES = {
    "int4-1": partial(int4, 1),
    "int4-16": partial(int4, 16),
    "int8": int8,
    "dp4a": dp4a,
    "row-sums": row_sums,
    "index-add": partial(index_add, 1024, 4096, 576),
    "index-add-sparse": partial(index_add, 16384, 4096, 96),
    "histogram": histogram,
    "pairs": pairs,
    "stencil": stencil,
    "top-k": top_k,
}


def race(peer):
    right = (peer.call() if peer.exact is None else peer.exact).double()
    for name, call in peer.ours.items():
        error = (call().double().reshape(right.shape) - right).abs().max()
        assert error <= peer.tolerance * right.abs().max(), f"{name} is off by {error}"
    theirs, *ours = in_rounds([peer.call, *peer.ours.values()], rounds=9, slice_seconds=0.04, pause=False)
    for name, seconds in zip(peer.ours, ours, strict=True):
        print(f"| {name} | {seconds * 1e6:,.0f} | {peer.name} | {theirs / seconds:.2f} |", flush=True)


def main():
    torch.manual_seed(0)
    print("| Kernel | Time, µs | PyTorch's operator | Speed over the operator's |\n|---|---|---|---|")
    for name, case in CASES.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            race(case())


if __name__ == "__main__":
    main()
