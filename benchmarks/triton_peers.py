"""Triton kernels for benchmarks/gpu.py to compare with. Each takes contiguous tensors, and allocates its result."""

import torch
import triton
import triton.language as tl


def _configs(names, *rows):
    """A row has a value for each name, then the warps and the stages."""
    return [
        triton.Config(dict(zip(names.split(), sizes, strict=True)), warps, stages) for *sizes, warps, stages in rows
    ]


@triton.autotune(
    _configs("BM BN BK", (128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 32, 4, 2), (64, 64, 64, 4, 4)),
    key=["M", "N", "K"],
)
@triton.jit
def _matmul(A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    band, within = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = tl.minimum(tl.cdiv(M, BM) - 8 * band, 8)
    rows = (8 * band + within % height) * BM + tl.arange(0, BM)
    columns, depth = within // height * BN + tl.arange(0, BN), tl.arange(0, BK)
    a, b = A + rows[:, None] * K + depth, B + depth[:, None] * N + columns
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        left = tl.load(a, (rows[:, None] < M) & (depth < K - k), 0.0)
        total = tl.dot(left, tl.load(b, (depth[:, None] < K - k) & (columns < N), 0.0), total)
        a, b = a + BK, b + BK * N
    tl.store(C + rows[:, None] * N + columns, total.to(C.dtype.element_ty), (rows[:, None] < M) & (columns < N))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))
    _matmul[lambda tile: (triton.cdiv(m, tile["BM"]) * triton.cdiv(n, tile["BN"]),)](a, b, c, m, n, k)
    return c


@triton.jit
def _attend(q, K, V, rows, start, end, total, peak, weight, D: tl.constexpr, BN: tl.constexpr, MASK: tl.constexpr):
    for first in range(start, end, BN):
        keys = first + tl.arange(0, BN)
        at = keys[:, None] * D + tl.arange(0, D)
        scores = tl.dot(q, tl.load(K + at).T) * (1.4426950408889634 / D**0.5)
        if MASK:
            scores = tl.where(rows[:, None] >= keys, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        p, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(p.to(q.dtype), tl.load(V + at), total * decay[:, None])
        peak, weight = higher, weight * decay + tl.sum(p, 1)
    return total, peak, weight


@triton.autotune(_configs("BM BN", (128, 128, 8, 3), (128, 64, 4, 3), (64, 64, 4, 2)), key=["L", "D", "CAUSAL"])
@triton.jit
def _attention(Q, K, V, Out, L, D: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, first = tl.program_id(1) * L * D, tl.program_id(0) * BM
    rows = first + tl.arange(0, BM)
    at = head + rows[:, None] * D + tl.arange(0, D)
    q, K, V = tl.load(Q + at), K + head, V + head
    total, weight = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    total, peak, weight = _attend(q, K, V, rows, 0, first if CAUSAL else L, total, peak, weight, D, BN, False)
    if CAUSAL:
        total, peak, weight = _attend(q, K, V, rows, first, first + BM, total, peak, weight, D, BN, True)
    tl.store(Out + at, (total / weight[:, None]).to(q.dtype))


def attention(q, k, v, causal):
    """For lengths that are multiples of 128."""
    (batch, heads, length, dim), out = q.shape, torch.empty_like(q)
    _attention[lambda tile: (length // tile["BM"], batch * heads)](q, k, v, out, length, dim, causal)
    return out


@triton.jit
def _row(X, Weight, Bias, Y, N, KIND: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0) * N + columns, columns < N
    if KIND == "softmax":
        x = tl.load(X + at, inside, float("-inf")).to(tl.float32)
        y = tl.exp(x - tl.max(x, 0))
        y /= tl.sum(y, 0)
    else:
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        if KIND == "layer_norm":
            x = tl.where(inside, x - tl.sum(x, 0) / N, 0.0)
        y = x * tl.rsqrt(tl.sum(x * x, 0) / N + 1e-5) * tl.load(Weight + columns, inside)
        if KIND == "layer_norm":
            y += tl.load(Bias + columns, inside)
    tl.store(Y + at, y.to(Y.dtype.element_ty), inside)


def by_rows(kind, x, weight=None, bias=None):
    """`kind` is softmax, layer_norm or rms_norm."""
    (rows, columns), y = x.shape, torch.empty_like(x)
    _row[rows,](x, weight, bias, y, columns, kind, triton.next_power_of_2(columns), num_warps=8)
    return y


@triton.jit
def _add(A, B, C, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(C + at, tl.load(A + at, at < size) + tl.load(B + at, at < size), at < size)


def add(a, b):
    c = torch.empty_like(a)
    _add[(a.numel() + 1023) // 1024,](a, b, c, a.numel(), 1024)
    return c
