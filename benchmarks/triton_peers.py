"""Triton kernels for gpu.py and counts.py to compare with. Each takes contiguous tensors, and allocates its result.

Those with a `TMA` parameter load either through pointers or through tensor descriptors.
"""

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)

triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))  # For the descriptors.


def _configs(names, *rows):
    """A row has a value for each name, then the warps and the stages."""
    return [
        triton.Config(dict(zip(names.split(), sizes, strict=True)), warps, stages) for *sizes, warps, stages in rows
    ]


def _with_and_without_tma(names, *rows):
    return _configs(f"TMA {names}", *((tma, *row) for row in rows for tma in (False, True)))


_GEMM_TILES = (128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 32, 4, 2), (64, 64, 64, 4, 4)


@triton.autotune(_with_and_without_tma("BM BN BK", *_GEMM_TILES), key=["M", "N", "K"])
@triton.jit
def _matmul(A, B, C, M, N, K: tl.constexpr, TMA: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    band, within = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = tl.minimum(tl.cdiv(M, BM) - 8 * band, 8)
    row, column = (8 * band + within % height) * BM, within // height * BN
    rows, columns, depth = row + tl.arange(0, BM)[:, None], column + tl.arange(0, BN), tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.int32 if A.dtype.element_ty == tl.int8 else tl.float32)
    if TMA:
        a = tl.make_tensor_descriptor(A, [M, K], [K, 1], [BM, BK])
        b = tl.make_tensor_descriptor(B, [K, N], [N, 1], [BK, BN])
        for k in range(0, K, BK):
            total = tl.dot(a.load([row, k]), b.load([k, column]), total, out_dtype=total.dtype)
    else:
        # Rows and columns past the edge are clamped, so that only a ragged K needs masks.
        a = A + tl.minimum(rows, M - 1) * K + depth
        b = B + depth[:, None] * N + tl.max_contiguous(tl.multiple_of(columns % N, BN), BN)
        for k in range(0, K, BK):
            if K % BK:
                left, right = tl.load(a, depth < K - k, 0), tl.load(b, depth[:, None] < K - k, 0)
            else:
                left, right = tl.load(a), tl.load(b)
            total = tl.dot(left, right, total, out_dtype=total.dtype)
            a, b = a + BK, b + BK * N
    tl.store(C + rows * N + columns, total.to(C.dtype.element_ty), (rows < M) & (columns < N))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n), dtype=torch.int32 if a.dtype is torch.int8 else a.dtype)
    _matmul[lambda tile: (triton.cdiv(m, tile["BM"]) * triton.cdiv(n, tile["BN"]),)](a, b, c, m, n, k)
    return c


@triton.jit
def _head(X, L, D: tl.constexpr, ROWS: tl.constexpr, TMA: tl.constexpr):
    """This block's head, for `_rows`."""
    start = X + tl.program_id(1) * L * D
    return tl.make_tensor_descriptor(start, [L, D], [D, 1], [ROWS, D]) if TMA else start


@triton.jit
def _rows(head, first, D: tl.constexpr, ROWS: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        tile = head.load([first, 0])
    else:
        tile = tl.load(head + first * D + (tl.arange(0, ROWS)[:, None] * D + tl.arange(0, D)))
    return tile


@triton.jit
def _attend(q, K, V, rows, start, end, state, BN: tl.constexpr, TMA: tl.constexpr, MASK: tl.constexpr):
    D: tl.constexpr = q.shape[1]
    (total, peak, weight), scale = state, LOG2_E / D**0.5
    for first in range(start, end, BN):
        scores = tl.dot(q, _rows(K, first, D, BN, TMA).T)
        if MASK:
            scores = tl.where(rows[:, None] >= first + tl.arange(0, BN), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        p, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(p.to(q.dtype), _rows(V, first, D, BN, TMA), total * decay[:, None])
        peak, weight = higher, weight * decay + tl.sum(p, 1)
    return total, peak, weight


@triton.autotune(
    _with_and_without_tma("BM BN", (128, 128, 8, 3), (128, 64, 4, 3), (64, 64, 4, 2)), key=["L", "D", "CAUSAL"]
)
@triton.jit
def _attention(
    Q, K, V, Out, L, D: tl.constexpr, CAUSAL: tl.constexpr, TMA: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    rows = first + tl.arange(0, BM)
    at = (tl.program_id(1) * L + rows[:, None]) * D + tl.arange(0, D)
    q, k, v = tl.load(Q + at), _head(K, L, D, BN, TMA), _head(V, L, D, BN, TMA)
    state = tl.zeros((BM, D), tl.float32), tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    state = _attend(q, k, v, rows, 0, first if CAUSAL else L, state, BN, TMA, False)
    if CAUSAL:
        state = _attend(q, k, v, rows, first, first + BM, state, BN, TMA, True)
    tl.store(Out + at, (state[0] / state[2][:, None]).to(q.dtype))


def attention(q, k, v, causal):
    """For lengths that are multiples of 128."""
    (batch, heads, length, dim), out = q.shape, torch.empty_like(q)
    _attention[lambda tile: (length // tile["BM"], batch * heads)](q, k, v, out, length, dim, causal)
    return out


_GRADIENT_TILES = _with_and_without_tma("BM BN", (128, 64, 8, 3), (128, 32, 4, 3), (64, 64, 4, 2))


@triton.autotune(_GRADIENT_TILES, key=["L", "D", "CAUSAL"])
@triton.jit
def _query_gradients(
    DOut, Q, K, V, Out, Lse, Delta, DQ, L, D: tl.constexpr, CAUSAL: tl.constexpr, TMA: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    first, head = tl.program_id(0) * BM, tl.program_id(1) * L
    rows = first + tl.arange(0, BM)
    at = (head + rows[:, None]) * D + tl.arange(0, D)
    q, dout, lse = tl.load(Q + at), tl.load(DOut + at), tl.load(Lse + head + rows) * LOG2_E
    delta = tl.sum(dout.to(tl.float32) * tl.load(Out + at), 1)
    tl.store(Delta + head + rows, delta)
    keys, values, dq = _head(K, L, D, BN, TMA), _head(V, L, D, BN, TMA), tl.zeros((BM, D), tl.float32)
    for masked in tl.static_range(1 + CAUSAL):
        for key in range(first if masked else 0, first + masked * BM if CAUSAL else L, BN):
            k = _rows(keys, key, D, BN, TMA)
            p = tl.exp2(tl.dot(q, k.T) * (LOG2_E / D**0.5) - lse[:, None])
            if masked:
                p = tl.where(rows[:, None] >= key + tl.arange(0, BN), p, 0.0)
            ds = p * (tl.dot(dout, _rows(values, key, D, BN, TMA).T) - delta[:, None])
            dq = tl.dot(ds.to(q.dtype), k, dq)
    tl.store(DQ + at, (dq / D**0.5).to(q.dtype))


@triton.autotune(_GRADIENT_TILES, key=["L", "D", "CAUSAL"])
@triton.jit
def _key_gradients(
    DOut, Q, K, V, Lse, Delta, DK, DV, L, D: tl.constexpr, CAUSAL: tl.constexpr, TMA: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    first, head = tl.program_id(0) * BM, tl.program_id(1) * L
    rows = first + tl.arange(0, BM)
    at = (head + rows[:, None]) * D + tl.arange(0, D)
    k, v, queries, douts = tl.load(K + at), tl.load(V + at), _head(Q, L, D, BN, TMA), _head(DOut, L, D, BN, TMA)
    dk, dv = tl.zeros((BM, D), tl.float32), tl.zeros((BM, D), tl.float32)
    for masked in tl.static_range(1 + CAUSAL):
        for query in range(first + (1 - masked) * BM if CAUSAL else 0, first + BM if masked else L, BN):
            columns = query + tl.arange(0, BN)
            q, dout = _rows(queries, query, D, BN, TMA), _rows(douts, query, D, BN, TMA)
            p = tl.exp2(tl.dot(k, q.T) * (LOG2_E / D**0.5) - tl.load(Lse + head + columns) * LOG2_E)
            if masked:
                p = tl.where(rows[:, None] <= columns, p, 0.0)
            dv = tl.dot(p.to(k.dtype), dout, dv)
            ds = p * (tl.dot(v, dout.T) - tl.load(Delta + head + columns))
            dk = tl.dot(ds.to(k.dtype), q, dk)
    tl.store(DK + at, (dk / D**0.5).to(k.dtype))
    tl.store(DV + at, dv.to(k.dtype))


def attention_backward(dout, q, k, v, out, lse, causal):
    """For lengths that are multiples of 128."""
    batch, heads, length, dim = q.shape
    dq, dk, dv, delta = map(torch.empty_like, (q, k, v, lse))

    def grid(tile):
        return length // tile["BM"], batch * heads

    _query_gradients[grid](dout, q, k, v, out, lse, delta, dq, length, dim, causal)
    _key_gradients[grid](dout, q, k, v, lse, delta, dk, dv, length, dim, causal)
    return dq, dk, dv


@triton.autotune(_configs("BM BN BK", *_GEMM_TILES), key=["M", "SIZE", "C", "F", "TAPS", "STRIDE"])
@triton.jit
def _conv2d(
    X, W, Y, M, SIZE: tl.constexpr, C: tl.constexpr, F: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    OUT: tl.constexpr = (SIZE - 1) // STRIDE + 1
    PARTS: tl.constexpr = (C + BK - 1) // BK
    pixels, filters = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(0) * BN + tl.arange(0, BN)
    pixel, depth = tl.minimum(pixels, M - 1), tl.arange(0, BK)
    top, left = pixel // OUT % OUT * STRIDE - TAPS // 2, pixel % OUT * STRIDE - TAPS // 2
    x, w = X + ((pixel // (OUT * OUT) * SIZE + top) * SIZE + left) * C + depth, W + depth[:, None] * F + filters
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(TAPS * TAPS * PARTS):
        tap, channel = step // PARTS, step % PARTS * BK
        down, across = tap // TAPS, tap % TAPS
        inside = ((top + down).to(tl.uint32) < SIZE) & ((left + across).to(tl.uint32) < SIZE)
        exists = (depth < C - channel) | (C % BK == 0)
        patches = tl.load(x + ((down * SIZE + across) * C + channel), inside & exists, 0.0)
        weights = tl.load(w + (tap * C + channel) * F, exists[:, None] & ((filters < F) | (F % BN == 0)), 0.0)
        total = tl.dot(patches, weights, total)
    tl.store(Y + pixels * F + filters, total.to(Y.dtype.element_ty), (pixels < M) & (filters < F))


def conv2d(x, w, stride):
    """For square images, padded by half of a square filter of odd size."""
    (batch, size, _, channels), (taps, _, _, filters) = x.shape, w.shape
    y = x.new_empty((batch, *[triton.cdiv(size, stride)] * 2, filters))
    pixels = y.numel() // filters

    def grid(tile):
        return triton.cdiv(filters, tile["BN"]), triton.cdiv(pixels, tile["BM"])

    _conv2d[grid](x, w, y, pixels, size, channels, filters, taps, stride)
    return y


@triton.autotune(_configs("BM BK", (4, 1024, 4, 1), (8, 512, 4, 1), (4, 256, 4, 1)), key=["K"])
@triton.jit
def _gemv(W, X, Y, K: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr):
    rows, depth = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BK)
    total = tl.zeros((BM, BK), tl.float32)
    for k in tl.range(0, K, BK, loop_unroll_factor=4):
        total += tl.load(W + rows[:, None] * K + k + depth).to(tl.float32) * tl.load(X + k + depth).to(tl.float32)
    tl.store(Y + rows, tl.sum(total, 1).to(Y.dtype.element_ty))


def gemv(w, x):
    """For rows that are a multiple of 8, and columns of 1,024."""
    y = w.new_empty(len(w))
    _gemv[lambda tile: (len(w) // tile["BM"],)](w, x, y, len(x))
    return y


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
