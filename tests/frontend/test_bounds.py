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
        (lambda X, tile, own, k, t: T.copy(X, tile[0]), "the slice 0:16 is outside"),
        (lambda X, tile, own, k, t: T.clear(tile[4:12]), "the slice 4:12 is outside"),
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
