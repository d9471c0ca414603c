"""The work that benchmarks/gpu.py compares. Every side allocates its result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright import ops
from tilewright.cli.comparison import optional

BLAS, DNN, FFT = ("hipBLAS", "MIOpen", "hipFFT") if torch.version.hip else ("cuBLAS", "cuDNN", "cuFFT")


@dataclass
class Contest:
    """Each function takes `inputs`. The reference is given them in float64."""

    inputs: list
    ours: Callable
    reference: Callable
    peers: dict[str, Callable]
    flops: float = 0
    bytes: float = 0


def noise(*shapes, dtype=torch.float16):
    return [(torch.rand(shape, device="cuda") * 2 - 1).to(dtype) for shape in shapes]


def triton(name, *args, **options):
    if not optional("triton"):
        return {}
    import triton_peers

    return {"Triton": partial(getattr(triton_peers, name), *args, **options)}


def matmul(m, n, k, dtype=torch.float16):
    peers = {BLAS: torch.matmul, **triton("matmul")}
    return Contest(noise((m, k), (k, n), dtype=dtype), ops.matmul, torch.matmul, peers, 2 * m * n * k)


def attention(batch, heads, length, dim, causal):
    def through(backend, *inputs):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, is_causal=causal)

    def reference(*inputs):
        """One sequence at a time, as its scores fill the memory."""
        return torch.cat([through(SDPBackend.MATH, *(x[at : at + 1] for x in inputs)) for at in range(batch)])

    peers = {"PyTorch": partial(F.scaled_dot_product_attention, is_causal=causal), **triton("attention", causal=causal)}
    if not torch.version.hip:
        peers[DNN] = partial(through, SDPBackend.CUDNN_ATTENTION)
    flops = 4 * batch * heads * length**2 * dim / (1 + causal)
    inputs = noise(*[(batch, heads, length, dim)] * 3)
    return Contest(inputs, partial(ops.attention, causal=causal), reference, peers, flops)


def conv2d(batch, size, channels, filters, taps, stride):
    x, w = noise((batch, size, size, channels), (taps, taps, channels, filters))
    options = {"stride": stride, "padding": taps // 2}
    channels_last = x.permute(0, 3, 1, 2), w.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)

    def reference(x, w):
        return torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), **options).permute(0, 2, 3, 1)

    peers = {DNN: lambda x, w: torch.conv2d(*channels_last, **options).permute(0, 2, 3, 1)}
    flops = 2 * batch * (-(-size // stride)) ** 2 * w.numel()
    return Contest([x, w], partial(ops.conv2d, **options), reference, peers, flops)


def by_rows(operator, rows, columns):
    count, native = {
        "softmax": (0, lambda x: torch.softmax(x, -1)),
        "rms_norm": (1, lambda x, weight: F.rms_norm(x, (columns,), weight, 1e-5)),
        "layer_norm": (2, lambda x, weight, bias: F.layer_norm(x, (columns,), weight, bias)),
    }[operator]
    inputs, peers = noise((rows, columns), *[(columns,)] * count), {"PyTorch": native, **triton("by_rows", operator)}
    return Contest(inputs, getattr(ops, operator), native, peers, bytes=4 * rows * columns)


def add(*shape):
    a, b = noise(shape, shape)
    return Contest([a, b], ops.add, torch.add, {"PyTorch": torch.add, **triton("add")}, bytes=3 * a.nbytes)


def transpose(size):
    peers = {"PyTorch": lambda x: x.T.contiguous()}
    return Contest(noise((size, size)), ops.transpose, torch.t, peers, bytes=4 * size**2)


def fft(rows, length):
    x = torch.view_as_complex(*noise((rows, length, 2), dtype=torch.float32))
    return Contest([x], ops.fft, torch.fft.fft, {FFT: torch.fft.fft}, bytes=2 * x.nbytes)


def cases(is_small):
    """By operator: each case's name, and what prepares it."""

    def of(prepare, name, small, *full):
        return {name.format(*sizes): partial(prepare, *sizes) for sizes in ([small] if is_small else full)}

    squares = [(n, n, n) for n in (1024, 2048, 4096, 8192)]
    sequences = [(4, 16, *sizes, causal) for sizes in ((2048, 64), (4096, 128)) for causal in (False, True)]
    layers = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1), (14, 1024, 256, 1, 1)]
    layers += [(56, 128, 128, 3, 2), (224, 3, 64, 7, 2)]
    return {
        "matmul": of(matmul, "{}×{}×{}", (32, 32, 32), *squares, (4096, 11008, 4096), (16, 4096, 4096))
        | of(partial(matmul, dtype=torch.bfloat16), "{}×{}×{}, bfloat16", (32, 32, 32), (4096, 4096, 4096)),
        "attention": of(attention, "{}×{} heads, {}×{}, causal={}", (1, 1, 128, 16, True), *sequences),
        "conv2d": of(conv2d, "{}×{}²×{} → {}, {}², stride {}", (1, 5, 8, 8, 3, 2), *((64, *each) for each in layers)),
        **{
            operator: of(partial(by_rows, operator), "{}×{}", (4, 64), (8192, 4096), (32768, 1024))
            for operator in ("softmax", "layer_norm", "rms_norm")
        },
        "add": of(add, "{}×{}", (4, 64), (8192, 8192), (4, 64)),
        "transpose": of(transpose, "{}²", (16,), (8192,)),
        "fft": of(fft, "{} × {}", (2, 16), (4096, 1024), (1024, 4096)),
    }
