"""Accesses that are certain to fall outside a tile."""

import numpy as np
import pytest
from helpers import assert_same, noise, refused

import tilewright as tw
import tilewright.language as T


def test_the_error_gives_a_counter_example():
    with refused(r"index 8 is outside axis 1 of the 4×8 tile tile, when k = 2, j = 2"):

        @T.prim_func
        def kernel(X: T.Tensor((T.dynamic("n"), 8))):
            with T.Kernel(X.shape[0]) as b:
                tile = T.alloc_shared((4, 8), "float32")
                for k in T.serial(3):
                    for j in T.Parallel(3):
                        value = tile[0, k * 3 + j]  # here
                        X[b, j] = value


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (lambda X, tile, own, k, t: T.copy(X[0], tile[k * 3]), "index 9 .* when k = 3"),
        (lambda X, tile, own, k, t: T.copy(tile[k - 1], X[0]), "index -1 .* when k = 0"),
        (lambda X, tile, own, k, t: T.copy(X[t], own[t]), "index 2 .* own, when thread = 2"),
        (lambda X, tile, own, k, t: T.atomic_add(tile[t ^ 1], 1), "index 9 .* when thread = 8"),
        (lambda X, tile, own, k, t: T.copy(tile[k * 2 : k * 2 + 4], X[0]), "the slice 6:10 .* when k = 3"),
        (lambda X, tile, own, k, t: T.copy(tile[0], X), "the slice 0:16 is outside"),
        (lambda X, tile, own, k, t: T.clear(tile[k * 4 : k * 4 + 4]), "the slice 8:12 is outside"),
        (lambda X, tile, own, k, t: T.copy(tile[0:12:2], X[0]), "index 8 is outside"),
        (lambda X, tile, own, k, t: T.cumsum(tile[k : k + 6]), "the slice 3:9 .* when k = 3"),
        (lambda X, tile, own, k, t: T.fill(X, T.if_then_else(k > 1, tile[k * 4], 0)), "index 8 .* when k = 2"),
    ],
)
def test_certain_faults_are_refused(access, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(X: T.Tensor((16,)), blocks: T.int32):
            with T.Kernel(blocks, threads=32):
                tile, own = T.alloc_shared(8, "float32"), T.alloc_local(2, "float32")
                for k in T.serial(4):
                    access(X, tile, own, k, T.get_thread_binding())


def test_a_long_loop_is_checked_at_its_ends():
    with refused("index 8 .* when k = 99999999"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                tile = T.alloc_shared(8, "float32")
                for k in T.serial(10**8):
                    tile[k // (10**8 - 1) * 8] = 0  # here


def test_guarded_and_possible_faults_compile():
    @T.prim_func
    def kernel(X: T.Tensor((8,)), n: T.int32, Out: T.Tensor((10, 8))):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_shared(8, "float32"), T.get_thread_binding()
            T.copy(X, tile)
            for i in T.Parallel(16):
                if i % 2 == 0:
                    Out[0, i // 2] = tile[i // 2 + i % 2 * 8]
                if i < n:
                    Out[1, i] = tile[i]
                Out[2, i] = tile[i]
                margin = tile[i]
                if (i < 8) & (tile[i] == tile[i]):
                    Out[3, i] = margin
                if i >= 8:
                    continue
                Out[4, i] = tile[i + 8] if i > 8 else tile[i]
            for k in T.serial(16):
                Out[5, k % 8] = tile[k]
                if k == n - 1:
                    break
            for k in T.serial(n):
                Out[6, k] = tile[k]
            for k in T.serial(16):
                for j in T.serial(k, 8):
                    Out[7, k % 8] = tile[k + j - j]
            for i in T.Parallel(8):
                Out[8, i] = tile[t]
            if t >= 8:
                T.thread_return()
            Out[9, t % 8] = tile[t]

    assert_same(tw.compile(kernel, -1, target="interpret")(x := noise(8), 8), np.tile(x, (10, 1)))


def test_margins_that_are_dropped_later_compile():
    @T.prim_func
    def kernel(X: T.Tensor((6,)), Out: T.Tensor((T.dynamic("rows"), 6))):
        with T.Kernel(1, threads=32):
            tile, padded = T.alloc_shared(6, "float32"), T.alloc_fragment(8, "float32")
            for c in T.serial(2):
                T.copy(X[c * 4 : c * 4 + 4], tile[c * 4 : c * 4 + 4])
            for c in T.serial(2):
                T.copy(tile[c * 4 : c * 4 + 4], Out[0, c * 4 : c * 4 + 4])
            for i, j in T.Parallel(2, 8):
                Out[1 + i, j] = tile[j]
            for j in T.Parallel(8):
                padded[j] = tile[j] * 1
            T.copy(padded[:6], Out[3, :])
            for j in T.Parallel(8):
                padded[j] = T.if_then_else(j < 6, padded[j], -T.infinity("float32"))
            most = T.alloc_fragment(1, "float32")
            T.reduce_max(padded, most)
            for j in T.Parallel(6):
                Out[4, j] = T.min(tile[j], most[0])
            for j in T.Parallel(8):
                padded[j] = tile[j - 1]
                if (j == 0) | (j == 7):
                    padded[j] = 0
            T.copy(padded[1:7], Out[5, :])
            for j in T.Parallel(7):
                before = T.alloc_var("float32")
                before = tile[j - 1]
                if j > 0:
                    Out[6, j - 1] = before
            ahead = T.alloc_var("float32", tile[0])
            for k in T.serial(6):
                Out[7, k] = ahead
                ahead = tile[k + 1]
            ahead = tile[T.get_block_binding(0) - 1]
            for k in T.serial(7):
                if k > 0:
                    Out[8, k - 1] = ahead
                ahead = tile[k]
            for k in T.serial(2):
                T.copy(tile[k * 6 - 6 : k * 6], padded[:6])
            T.copy(padded[:6], Out[9, :])

    tw.compile(kernel, target="interpret")(x := noise(6), out := np.zeros((10, 6), np.float32))
    assert_same(out, np.tile(x, (10, 1)))


@T.macro
def by_a_fragment(tile, Out):
    padded = T.alloc_fragment(8, "float32")
    for j in T.Parallel(8):
        padded[j] = tile[j] * 2
    T.copy(padded, Out[0, :])


@T.macro
def by_a_reduction(tile, Out):
    padded, most = T.alloc_fragment(8, "float32"), T.alloc_fragment(1, "float32")
    T.copy(tile[0], padded)
    for j in T.Parallel(8):
        padded[j] = T.if_then_else(j < 7, padded[j], 0)
    T.reduce_max(padded, most)
    Out[0, 0] = most[0]


@T.macro
def by_a_sum(tile, Out):
    total = T.alloc_var("float32", 0)
    for j in T.serial(8):
        total += tile[j]
    Out[0, 0] = total


@T.macro
def by_a_gemm(tile, Out):
    a, c = T.alloc_shared((8, 8), "float32"), T.alloc_fragment((8, 8), "float32")
    for i, j in T.Parallel(8, 8):
        a[i, j] = tile[j]
    T.gemm(a, a, c, clear_accum=True)
    T.copy(c, Out)


@pytest.mark.parametrize("passes_on", [by_a_fragment, by_a_reduction, by_a_sum, by_a_gemm])
def test_a_margin_that_reaches_a_tensor_is_refused(passes_on):
    with pytest.raises(tw.CompileError, match="outside axis 0 of the 6 tile"):

        @T.prim_func
        def kernel(Out: T.Tensor((8, 8))):
            with T.Kernel(1):
                passes_on(T.alloc_shared(6, "float32"), Out)


def guarded_read(guard):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,)), Lengths: T.Tensor((64,), "int32"), m: T.int32, Out: T.Tensor((64,))):
        with T.Kernel(T.ceildiv(n, 64)) as b:
            tile = T.alloc_fragment(32, "float32")
            T.clear(tile)
            if m < 0:
                T.thread_return()
            for _ in T.serial(Lengths[b]):
                for i in T.Parallel(64):
                    length = Lengths[i]
                    if guard(b=b, i=i, n=n, m=m, Lengths=Lengths, length=length):
                        Out[i] = tile[i]

    return kernel


@pytest.mark.parametrize(
    "guard",
    [
        lambda b, m, **_: b < m,
        lambda b, i, Lengths, **_: (Lengths[b] > 0) & (i % 2 == 0),
        lambda b, i, n, **_: b * 64 + i < n,
        lambda b, i, n, **_: ~(b * 64 + i >= n),
    ],
)
def test_a_guard_that_does_not_bound_the_index_is_no_excuse(guard):
    with pytest.raises(tw.CompileError, match=r"index 32 is outside .* when i = 32"):
        guarded_read(guard)


@pytest.mark.parametrize(
    "guard",
    [
        lambda i, n, **_: i < n,
        lambda b, i, m, **_: (b < m) & (i < 32),
        lambda b, i, m, **_: b * 64 + i < m,
        lambda b, i, Lengths, **_: i < Lengths[b],
        lambda length, **_: length > 0,
    ],
)
def test_a_guard_that_may_bound_the_index_compiles(guard):
    lengths, out = (np.arange(64) < 32).astype(np.int32), np.ones(64, np.float32)
    tw.compile(guarded_read(guard), target="interpret")(noise(32), lengths, 32, out)
    assert out[0] == 0
    assert out[32:].all()
