"""GEMMs with 2:4 sparsity."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, on_each_kind_of_target, slow, whole

import tilewright as tw
import tilewright.language as T


def compressed(rows, inner, dtype, metadata):
    """A dense matrix, the values that it keeps, and their positions."""
    random, (kept, width) = np.random.default_rng(0), (1, 2) if dtype == "float32" else (2, 4)
    places = np.sort(random.random((rows, inner // width, width)).argsort()[..., :kept])
    values, dense = abs(whole(places.shape)) + 1, np.zeros((rows, inner // width, width))
    np.put_along_axis(dense, places, values, -1)
    codes = np.where(places[..., 0], 0b1110, 0b0100) if kept == 1 else places[..., 0] | places[..., 1] << 2
    packed = np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4, np.uint8).view(metadata)
    return dense.reshape(rows, inner), values.reshape(rows, -1).astype(dtype), packed


def check(run, dtype, metadata, flags, allocate_a=T.alloc_shared, gemm_sp=T.gemm_sp):
    total = "int32" if "int" in dtype else "float32"
    dense, a, e = compressed(32, 64, dtype, metadata)
    b = abs(whole((64, 16), seed=1)).astype(dtype)
    expected = (2 * dense @ b.astype(float)).astype(total)
    a, e, b = (x.T.copy() if flag else x for x, flag in zip((a, e, b), flags, strict=True))

    @T.prim_func
    def kernel(
        A: T.Tensor(a.shape, dtype),
        E: T.Tensor(e.shape, metadata),
        B: T.Tensor(b.shape, dtype),
        C: T.Tensor((32, 16), total),
    ):
        with T.Kernel(1, threads=64):
            left, codes = allocate_a(A.shape, dtype), T.alloc_shared(E.shape, metadata)
            right, acc = T.alloc_shared(B.shape, dtype), T.alloc_fragment((32, 16), total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A, left)
                T.copy(E, codes)
                T.copy(B, right)
                gemm_sp(left, codes, right, acc, *flags, clear_accum=k == 0)
            T.copy(acc, C)

    assert_same(run(kernel, a, e, b), expected)


@pytest.mark.parametrize(
    ("dtype", "metadata"),
    [
        ("float16", "int16"),
        slow("float32", "int8"),
        slow("int8", "int32"),
        slow("float8_e4m3fn", "uint64"),
    ],
)
@on_each_kind_of_target("cpu")
def test_each_type(run, dtype, metadata):
    check(run, dtype, metadata, (False, False, False))


@pytest.mark.slow
@on_each_kind_of_target("cpu")
def test_a_transposed_fragment(run):
    check(run, "bfloat16", "uint8", (True, True, True), T.alloc_fragment)


@pytest.mark.parametrize("target", ["interpret"], indirect=True)
def test_each_transposition(run):
    spellings = itertools.cycle([T.gemm_sp, T.wgmma_gemm_sp, T.tcgen05_gemm_sp])
    for flags in itertools.product((False, True), repeat=3):
        check(run, "float32", "int16", flags, gemm_sp=next(spellings))


@pytest.mark.parametrize(
    ("shapes", "dtypes", "message"),
    [
        ([(16, 32), (16, 2)], ["float16", "int16"], r"inner sizes differ: a \(16×32\) and b \(32×16\)"),
        ([(16, 16), (16, 4)], ["float16", "int16"], r"the metadata e \(16×4\) does not describe a \(16×16\)"),
        ([(16, 16), (16, 2)], ["float16", "float16"], "metadata is made of integers, not float16"),
        ([(16, 16), (16, 2)], ["float64", "int16"], "holds numbers of 8, 16 or 32 bits, not float64"),
    ],
)
def test_misuse_is_refused(shapes, dtypes, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                a, e = T.alloc_shared(shapes[0], dtypes[0]), T.alloc_shared(shapes[1], dtypes[1])
                b = T.alloc_shared((32, 16), dtypes[0])
                T.gemm_sp(a, e, b, T.alloc_fragment((16, 16), "float32"))
