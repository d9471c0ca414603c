"""The work that is compared. Both sides write into an existing array where the peer can; otherwise both allocate."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.cli.comparison import Case, Contest, noise, optional, tensors
from tilewright.cli.conv_shapes import read_conv_shapes
from tilewright.errors import ArgumentError
from tilewright.profiling.limits import bytes_per_second, operations_per_second
from tilewright.profiling.timing import Rival
from tilewright.runtime.cpu.identity import this_cpu


def wide(array: Any) -> Any:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def gelu(x: Any) -> Any:
    return x * (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(np.float64)) / 2


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    hidden = np.triu(np.full((q.shape[2], k.shape[2]), -np.inf), 1) if causal else 0
    heads = (softmax(q[at] @ k[at].T / math.sqrt(q.shape[3]) + hidden) @ v[at] for at in np.ndindex(q.shape[:2]))
    return np.stack(list(heads)).reshape(q.shape)


def normalized(x: Any, centred: bool = True) -> tuple[Any, Any]:
    """Each row, and the factor that scaled it."""
    x = x - x.mean(-1, keepdims=True) * centred
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    return x * scale, scale


def layer_norm_backward(dy: Any, x: Any, weight: Any) -> tuple[Any, Any, Any]:
    (rows, scale), gradient = normalized(x), dy * weight
    dx = (gradient - gradient.mean(-1, keepdims=True) - rows * (gradient * rows).mean(-1, keepdims=True)) * scale
    return dx, (dy * rows).sum(0), dy.sum(0)


def conv2d(
    x: Any, w: Any, stride: tuple[int, int], padding: tuple[int, int], dilation: tuple[int, int], groups: int
) -> Any:
    padded = np.pad(x, [(0, 0), *((pad, pad) for pad in padding), (0, 0)])
    reach = [(taps - 1) * step + 1 for taps, step in zip(w.shape, dilation, strict=False)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups, 3), strict=True)
    return np.concatenate([np.tensordot(part, filters, ((4, 5, 3), (0, 1, 2))) for part, filters in pairs], -1)


OPERATORS = (
    "matmul",
    "attention",
    "conv2d",
    "add",
    "layer_norm",
    "rms_norm",
    "softmax",
    "transpose",
    "layer_norm_backward",
    "fft",
)


def _pytorch(make: Callable[[Any], Callable[[], object]]) -> list[Rival]:
    return [Rival("PyTorch", make(torch))] if (torch := optional("torch")) else []


def _matmul(batch: tuple[int, ...], m: int, n: int, k: int, dtype: str = "float32", flip: bool = False) -> Contest:
    a, b = noise(*batch, m, k, dtype=dtype), noise(n, k, dtype=dtype).T if flip else noise(*batch, k, n, dtype=dtype)
    out = np.zeros((*batch, m, n), "int32" if dtype == "int8" else dtype)
    if dtype == "float32" or dtype in this_cpu().dot_products:
        peers = [Rival("NumPy", partial(np.matmul, a, b, out=out), lingers=True)] if dtype == "float32" else []
        name = "_int_mm" if dtype == "int8" else "matmul"
        peers += _pytorch(lambda torch: partial(getattr(torch, name), *tensors(a, b), out=tensors(out)[0]))
    else:  # Without instructions for this type, PyTorch takes up to a minute for one product.
        left, right, result = (array.astype("float32") for array in (a, b, out))
        peers = [Rival("NumPy in float32", partial(np.matmul, left, right, out=result), lingers=True)]
    return Contest(partial(ops.matmul, a, b, out=out), lambda: wide(a) @ wide(b), peers, 2 * out.size * k, dtype=dtype)


def _linear_gelu(m: int, n: int, k: int) -> Contest:
    a, b, bias, out = noise(m, k), noise(k, n) / math.sqrt(k), noise(n), noise(m, n)

    def steps(torch: Any, is_numpys: bool) -> Callable[[], object]:
        ta, tb, tbias, tout = tensors(a, b, bias, out)

        def run() -> None:
            np.add(np.matmul(a, b, out=out), bias, out=out) if is_numpys else torch.addmm(tbias, ta, tb, out=tout)
            torch.ops.aten.gelu_(tout)

        return run

    peers = _pytorch(partial(steps, is_numpys=False))
    peers += [Rival("NumPy and PyTorch", steps(optional("torch"), True), lingers=True) for _ in peers]
    ours = partial(ops.matmul, a, b, bias=bias, activation="gelu", out=out)
    return Contest(ours, lambda: gelu(wide(a) @ wide(b) + bias), peers, 2 * m * n * k)


def _attention(heads: int, length: int, dim: int, causal: bool) -> Contest:
    q, k, v = noise(3, 1, heads, length, dim) * 2
    peers = _pytorch(
        lambda torch: partial(torch.nn.functional.scaled_dot_product_attention, *tensors(q, k, v), is_causal=causal)
    )
    flops = 4 * heads * length * length * dim / (1 + causal)
    return Contest(
        partial(ops.attention, q, k, v, causal=causal),
        lambda: attention(wide(q), wide(k), wide(v), causal),
        peers,
        flops,
    )


def _conv2d(batch: int, shape: tuple[int, ...]) -> Contest:
    height, width, channels, filters, *rest, groups = shape
    taps, stride, padding, dilation = zip(rest[::2], rest[1::2], strict=True)
    x, w = noise(batch, height, width, channels), noise(*taps, channels // groups, filters)
    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    def channels_last(torch: Any) -> Callable[[], object]:
        image, weights = tensors(x, np.ascontiguousarray(w.transpose(3, 0, 1, 2)))
        return partial(torch.conv2d, image.permute(0, 3, 1, 2), weights.permute(0, 3, 1, 2), **options)

    ours = partial(ops.conv2d, x, w, **options)
    flops = 2 * ours().size * math.prod(w.shape[:3])
    return Contest(ours, lambda: conv2d(wide(x), wide(w), **options), _pytorch(channels_last), flops)


def _resnet50() -> Iterator[tuple[int, ...]]:
    """Its distinct convolutions."""

    def layer(size: int, channels: int, filters: int, taps: int = 1, stride: int = 1) -> tuple[int, ...]:
        return size, size, channels, filters, taps, taps, stride, stride, taps // 2, taps // 2, 1, 1, 1

    yield from (layer(224, 3, 64, 7, 2), layer(56, 64, 64))
    for size, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        if width > 64:
            yield layer(2 * size, 2 * width, width)
            yield from (layer(2 * size, width, width, 3, 2), layer(2 * size, 2 * width, 4 * width, 1, 2))
        yield from (layer(size, width, width, 3), layer(size, width, 4 * width), layer(size, 4 * width, width))


def copies(size: int) -> list[Rival]:
    """Plain copies that move `size` bytes in all, half in and half out."""
    source, target = np.ones((2, size // 8), np.float32)
    return [Rival("NumPy's copy", partial(np.copyto, target, source))] + [
        Rival("PyTorch's copy", rival.call)
        for rival in _pytorch(lambda _: partial(tensors(target)[0].copy_, *tensors(source)))
    ]


def limit(contest: Contest) -> float:
    """In operations or bytes a second."""
    return operations_per_second(contest.dtype) if contest.flops else _fastest_copy(int(contest.bytes))


@cache
def _fastest_copy(size: int) -> float:
    return bytes_per_second(size, copies(size))


def _memory_bound(operator: str, size: int) -> Contest:
    x, other, out = noise(3, size, size)
    weight, bias = noise(2, size)
    arguments, reference = {
        "add": ((other,), lambda: wide(x) + other),
        "layer_norm": ((weight, bias), lambda: normalized(wide(x))[0] * weight + bias),
        "rms_norm": ((weight,), lambda: normalized(wide(x), centred=False)[0] * weight),
        "softmax": ((), lambda: softmax(wide(x))),
        "transpose": ((), lambda: wide(x).T),
    }[operator]
    moved = x.nbytes * (3 if operator == "add" else 2)
    return Contest(partial(getattr(ops, operator), x, *arguments, out=out), reference, copies(moved), bytes=moved)


def _layer_norm_backward(size: int) -> Contest:
    (dy, x), weight = noise(2, size, size), noise(size)

    def native(torch: Any) -> Callable[[], object]:
        tdy, tx, tweight = tensors(dy, x, weight)
        _, *statistics = torch.native_layer_norm(tx, [size], tweight, tweight, 1e-5)
        return partial(
            torch.ops.aten.native_layer_norm_backward, tdy, tx, [size], *statistics, tweight, tweight, [True] * 3
        )

    # With tensors, both sides get their results from one allocator.
    ours = partial(ops.layer_norm_backward, *(tensors(dy, x, weight) if optional("torch") else (dy, x, weight)))
    return Contest(ours, lambda: layer_norm_backward(*map(wide, (dy, x, weight))), _pytorch(native), bytes=3 * x.nbytes)


def _fft(rows: int, n: int, peer: str) -> Contest:
    x = noise(rows, 2 * n).view(np.complex64)
    peers = _pytorch(lambda torch: partial(torch.fft.fft, torch.from_numpy(x))) * (peer == "PyTorch")
    if peer == "SciPy" and (scipy_fft := optional("scipy.fft")):
        peers.append(Rival(peer, partial(scipy_fft.fft, x, workers=os.cpu_count())))
    elif peer == "SciPy":
        peers.append(Rival("NumPy", partial(np.fft.fft, x)))
    return Contest(partial(ops.fft, x), lambda: np.fft.fft(wide(x)), peers, bytes=2 * x.nbytes)


def chosen_cases(operators: list[str], match: str, conv_shapes: str | None, conv_batch: int) -> list[Case]:
    for name in set(operators) - {*OPERATORS, "ops"}:
        raise ArgumentError(f"there is no benchmark for {name!r}", f"The operators are {', '.join(OPERATORS)}.")
    wanted, shapes = set(operators) - {"ops"} or OPERATORS, read_conv_shapes(conv_shapes) if conv_shapes else []
    chosen = [case for case in cases(shapes, conv_batch) if case.operator in wanted and match in case.name]
    if not chosen:
        raise ArgumentError(f"no case's name contains {match!r}")
    return chosen


def cases(conv_shapes: list[tuple[int, ...]], conv_batch: int) -> Iterator[Case]:
    for n in (256, 512, 1024, 2048, 4096):
        yield Case("matmul", f"{n}³", partial(_matmul, (), n, n, n))
    yield Case("matmul", "8 × (1024×512×2048)", partial(_matmul, (8,), 1024, 512, 2048))
    for flip in (False, True):
        for m, n in ((1, 4096), (4, 4096), (16, 4096), (1, 1024), (8, 1024)):
            yield Case(
                "matmul", f"{m}×{n}×{n}{', b transposed' if flip else ''}", partial(_matmul, (), m, n, n, flip=flip)
            )
    for dtype in ("bfloat16", "int8"):
        for n in (1024, 2048):
            yield Case("matmul", f"{n}³, {dtype}", partial(_matmul, (), n, n, n, dtype))
    for sizes in ((1024, 1024, 1024), (1024, 3072, 768)):
        yield Case("matmul", "{}×{}×{}, bias and GELU".format(*sizes), partial(_linear_gelu, *sizes))
    for heads, length, dim in ((8, 1024, 64), (4, 2048, 128), (2, 4096, 64), (2, 4096, 128)):
        for causal in (False, True):
            name = f"{heads} heads, {length}×{dim}{', causal' if causal else ''}"
            yield Case("attention", name, partial(_attention, heads, length, dim, causal))
    for shape in conv_shapes or _resnet50():
        name = "{}×{}×{}×{} → {}, {}×{}".format(conv_batch, *shape)
        options = zip(("stride", "dilation", "groups"), (max(shape[6:8]), max(shape[10:12]), shape[12]), strict=True)
        yield Case(
            "conv2d",
            name + "".join(f", {what} {n}" for what, n in options if n > 1),
            partial(_conv2d, conv_batch, shape),
        )
    for operator in ("add", "layer_norm", "rms_norm", "softmax", "transpose"):
        yield Case(operator, "4096²", partial(_memory_bound, operator, 4096))
    yield Case("layer_norm_backward", "4096²", partial(_layer_norm_backward, 4096))
    for rows, n in ((256, 4096), (1024, 1024)):
        for peer in ("SciPy", "PyTorch"):
            if peer == "SciPy" or optional("torch"):
                yield Case("fft", f"{rows} × {n}", partial(_fft, rows, n, peer))
