"""Kernels and arrays for the tests of the drivers."""

import torch
from helpers import whole

import tilewright.language as T

n = T.dynamic("n")


@T.prim_func
def axpy(X: T.Tensor((n,), T.float32), a: T.float32, Y: T.Tensor((n,), T.float32), Z: T.Tensor((n,), T.float32)):
    with T.Kernel(T.ceildiv(n, 128), threads=64) as b:
        for i in T.Parallel(128):
            Z[b * 128 + i] = a * X[b * 128 + i] + Y[b * 128 + i]


@T.prim_func
def checked(X: T.Tensor((4,), T.float32), Y: T.Tensor((4,), T.float32)):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(4):
            assert X[i] < 100, "too large"
            Y[i] = X[i]
        T.print(X[1], msg="second")


def tensor(shape, dtype="float32", seed=0, device="cuda"):
    return torch.from_numpy(whole(shape, dtype, seed)).to(device)


def assert_equal(found, expected):
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=0)
