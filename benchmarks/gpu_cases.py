"""The work that benchmarks/gpu.py compares. Every side allocates its result.

As a script, for compute-sanitizer to watch, it checks each ragged case once at the size that its argument names.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright import ops
from tilewright.cli.comparison import TOLERANCES, optional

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

    def results(self):
        return as_tuple(self.ours(*self.inputs))

    def checked_results(self):
        check(found := self.results(), self.reference(*map(widened, self.inputs)))
        return found


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def check(results, references):
    for result, expected in zip(as_tuple(results), as_tuple(references), strict=True):
        tolerance = 0 if result.dtype is torch.int32 else TOLERANCES[str(result.dtype).removeprefix("torch.")]
        allowed = tolerance * expected.abs().max().item()
        if not (error := (widened(result) - expected).abs().max().item()) <= allowed:
            raise ArithmeticError(f"off by {error:.3g}, where {allowed:.3g} is allowed")


def noise(*shapes, dtype=torch.float16):
    size = 127 if dtype is torch.int8 else 1
    return [((torch.rand(shape, device="cuda") * 2 - 1) * size).to(dtype) for shape in shapes]


def triton(name, *args, **options):
    if not optional("triton"):
        return {}
    import triton_peers

    return {"Triton": partial(getattr(triton_peers, name), *args, **options)}


def matmul(m, n, k, dtype=torch.float16):
    peers = {BLAS: torch._int_mm if dtype is torch.int8 else torch.matmul, **triton("matmul")}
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


def attention_backward(batch, heads, length, dim, causal):
    dout, *inputs = noise(*[(batch, heads, length, dim)] * 4)
    result, lse = ops.attention(*inputs, causal=causal, return_lse=True)

    def backward_of(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return partial(torch.autograd.grad, F.scaled_dot_product_attention(*leaves, is_causal=causal), leaves)

    def reference(dout, *inputs):
        sequences = [backward_of(*(x[at : at + 1] for x in inputs))(dout[at : at + 1]) for at in range(batch)]
        return tuple(map(torch.cat, zip(*sequences, strict=True)))

    backward = backward_of(*inputs)
    peers = {"PyTorch": lambda dout, *_: backward(dout, retain_graph=True)}
    peers |= triton("attention_backward", out=result, lse=lse, causal=causal)
    ours = partial(ops.attention_backward, causal=causal, result=result, lse=lse)
    return Contest([dout, *inputs], ours, reference, peers, 10 * batch * heads * length**2 * dim / (1 + causal))


def conv2d(batch, size, channels, filters, taps, stride):
    x, w = noise((batch, size, size, channels), (taps, taps, channels, filters))
    options = {"stride": stride, "padding": taps // 2}
    channels_last = x.permute(0, 3, 1, 2), w.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)

    def reference(x, w):
        return torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), **options).permute(0, 2, 3, 1)

    peers = {DNN: lambda x, w: torch.conv2d(*channels_last, **options).permute(0, 2, 3, 1)}
    peers |= triton("conv2d", stride=stride)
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

    squares = [(n, n, n) for n in (4096, 8192, 2048, 1024)]
    sequences = [(4, 16, *sizes, causal) for sizes in ((4096, 128), (2048, 64)) for causal in (False, True)]
    layers = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1), (14, 1024, 256, 1, 1)]
    layers += [(56, 128, 128, 3, 2), (224, 3, 64, 7, 2)]
    return {
        "matmul": of(matmul, "{}×{}×{}", (32, 32, 32), *squares, (4096, 11008, 4096), (16, 4096, 4096))
        | of(partial(matmul, dtype=torch.bfloat16), "{}×{}×{}, bfloat16", (32, 32, 32), squares[0])
        | of(partial(matmul, dtype=torch.int8), "{}×{}×{}, int8", (32, 32, 32), squares[0]),
        **{
            prepare.__name__: of(prepare, "{}×{} heads, {}×{}, causal={}", (1, 1, 128, 16, True), *sequences)
            for prepare in (attention, attention_backward)
        },
        "conv2d": of(conv2d, "{}×{}²×{} → {}, {}², stride {}", (1, 5, 8, 8, 3, 2), *((64, *each) for each in layers)),
        **{
            operator: of(partial(by_rows, operator), "{}×{}", (4, 64), (8192, 4096), (32768, 1024))
            for operator in ("softmax", "layer_norm", "rms_norm")
        },
        "add": of(add, "{}×{}", (4, 64), (8192, 8192), (4, 64)),
        "transpose": of(transpose, "{}²", (16,), (8192,)),
        "fft": of(fft, "{} × {}", (2, 16), (4096, 1024), (1024, 4096)),
    }


def ragged_cases(size):
    """No extent is a multiple of a tile. `size` is small, large, or shallow, which has many blocks and short loops."""
    (m, n, k), (batch, heads, length), (images, side) = {
        "small": ((33, 48, 48), (1, 1, 33), (1, 5)),
        "shallow": ((4099, 4112, 336), (2, 16, 523), (8, 29)),
        "large": ((4099, 4112, 4176), (2, 16, 2059), (63, 29)),
    }[size]
    return {
        f"matmul, {m}×{n}×{k}": partial(matmul, m, n, k),
        f"attention, {length}×128, causal": partial(attention, batch, heads, length, 128, True),
        f"attention, {length}×64": partial(attention, batch, heads, length, 64, False),
        f"matmul, {m}×{n}×{k}, int8": partial(matmul, m, n, k, torch.int8),
        f"matmul, {m // 3}×{n + 1}×{k - 1}, unaligned": partial(matmul, m // 3, n + 1, k - 1),
        f"attention_backward, {length}×128, causal": partial(attention_backward, batch, heads, length, 128, True),
        f"conv2d, {images}×{side}²×72 → 136": partial(conv2d, images, side, 72, 136, 3, 1),
    }


if __name__ == "__main__":
    for name, prepare in ragged_cases(sys.argv[1]).items():
        print(name, flush=True)
        prepare().checked_results()
