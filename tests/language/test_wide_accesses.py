"""Loads and stores of 32 to 256 bits."""

import re

import numpy as np
import pytest
from helpers import assert_same, on_each_kind_of_target, slow

import tilewright as tw
import tilewright.language as T

ACCESSES = {
    32: (T.ldg32, T.sts32, T.lds32, T.stg32),
    64: (T.ldg64, T.sts64, T.lds64, T.stg64),
    128: (T.ldg128, T.sts128, T.lds128, T.stg128),
}


def reversal(bits, dtype):
    """Each thread's run goes through a shared tile to another's place. Some are not loaded, and some not stored."""
    (ldg, sts, lds, stg), count = ACCESSES[bits], bits // T.dtype(dtype).bits

    @T.prim_func
    def kernel(X: T.Tensor((4, 8 * count), dtype), Y: T.Tensor((32 * count,), dtype)):
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared((32, count), dtype)
            sts(tile[t, :], ldg(X[t // 8, t % 8 * count], pred=t != 3))
            stg(Y[t * count], lds(T.address_of(tile[31 - t, 0])), pred=t > 0)

    return kernel


def check_reversal(kernel, bits, dtype):
    x, y = np.random.default_rng(0).integers(0, 256, (2, 32, bits // 8), np.uint8)
    x[1] = [0x01, 0x7D, 0x81, 0xFF] * (bits // 32)  # Signalling NaNs, as narrow floats.
    expected = np.where(np.arange(32)[:, None] == 3, 0, x)[::-1].copy()
    expected[0], held = y[0], "uint8" if dtype == "int4" else dtype
    kernel(x.reshape(4, -1).view(held), y.reshape(-1).view(held))
    assert_same(y, expected)


@pytest.mark.parametrize(("bits", "dtype"), [(128, "float16"), slow(64, "float8_e5m2"), slow(32, "int4")])
@on_each_kind_of_target("cpu")
def test_every_bit_arrives(target, bits, dtype):
    check_reversal(tw.compile(reversal(bits, dtype), target=target), bits, dtype)


@pytest.mark.parametrize(("bits", "dtype"), [(128, "float32"), slow(128, "bfloat16"), slow(64, "int8")])
def test_aligned_accesses_are_single_instructions(bits, dtype):
    kernel = tw.compile(reversal(bits, dtype), target="sim:sm_80")
    check_reversal(kernel, bits, dtype)
    accesses = re.findall(r"\b(ld|st)\.(global|shared)\S*?(?:\.v(\d))?\.[buf](\d+)\s", kernel.get_kernel_source())
    expected = [(kind, space, bits) for kind in ("ld", "st") for space in ("global", "shared")]
    assert sorted((kind, space, int(lanes or 1) * int(size)) for kind, space, lanes, size in accesses) == expected


@on_each_kind_of_target("cpu")
def test_a_run_may_cross_rows_and_stand_in_a_parallel_loop(run):
    @T.prim_func
    def kernel(X: T.Tensor((8, 6), "float32"), Y: T.Tensor((48,), "float32"), Z: T.Tensor((6,), "float32")):
        with T.Kernel(1, threads=4):
            for i in T.Parallel(6):
                words = T.ldg256(X[8 * i // 6, 8 * i % 6])
                T.stg256(Y[8 * i : 8 * i + 8], T.reinterpret(words, "float32x8") * 2)
                Z[i] = T.__ldg(X, 7 * i) + T.__ldg(X[i, 1])

    x = np.arange(48, dtype=np.float32).reshape(8, 6)
    y, z = run(kernel, x)
    assert_same(y, 2 * x.ravel())
    assert_same(z, x.ravel()[:42:7] + x[:6, 1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda X: T.lds32(X[0]), "T.lds32 takes a place in a shared tile, and X is not one"),
        (lambda X: T.ldg32(X[0]), "T.ldg32 moves less than one float64"),
        (lambda X: T.stg64(X[0], X[1]), "T.stg64 stores 64 bits, not the run-time float64"),
        (lambda X: T.stg128(X[0], T.ldg256(X[0])), "T.stg128 stores 128 bits, and a uint32x8 has 256"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(X: T.Tensor((8,), "float64")):
            with T.Kernel(1):
                misuse(X)
