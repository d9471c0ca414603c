"""Block-scaled GEMMs, and the type of their scales."""

import numpy as np
import pytest
from helpers import assert_same, elementwise, on_each_kind_of_target, slow, whole

import tilewright as tw
import tilewright.language as T

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def operand(shape, dtype, seed):
    """Its values, and the array that a kernel takes."""
    if not dtype.startswith("float4"):
        return whole(shape, float, seed), whole(shape, dtype, seed)
    codes = np.random.default_rng(seed).integers(0, 16, shape, np.uint8)
    return E2M1[codes], codes[:, ::2] | codes[:, 1::2] << 4


@pytest.mark.parametrize("layout", [None, slow("blockscaled_chunk_kmajor")])
@on_each_kind_of_target("cpu")
def test_nvfp4(run, layout):
    m, n, k = 64, 32, 256
    (a, a_bytes), (b, b_bytes) = (operand((rows, k), "float4_e2m1fn", rows) for rows in (m, n))
    sa, sb = (np.random.default_rng(rows).choice([0.5, 1, 1.5, 3], (rows, k // 16)) for rows in (m, n))

    def words(scales):
        plain = scales.astype("float8_e4m3fn").view(np.uint32)
        # A chunk is one word of K, with rows that are 32 apart side by side.
        return plain.reshape(-1, 32, k // 64).transpose(2, 1, 0).reshape(plain.shape).copy() if layout else plain

    @T.prim_func
    def kernel(
        A: T.Tensor((m, k), "float4_e2m1fn"),
        B: T.Tensor((n, k), "float4_e2m1fn"),
        SA: T.Tensor((m, k // 64), "uint32"),
        SB: T.Tensor((n, k // 64), "uint32"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=64):
            left, right = T.alloc_shared((m, 128), A.dtype), T.alloc_shared((n, 128), B.dtype)
            left_scales, right_scales = T.alloc_shared(SA.shape, "uint32"), T.alloc_shared(SB.shape, "uint32")
            acc = T.alloc_fragment((m, n), "float32")
            T.copy(SA, left_scales)
            T.copy(SB, right_scales)
            for step in range(2):
                T.copy(A[0, step * 128], left)
                T.copy(B[0, step * 128], right)
                T.gemm_blockscaled(
                    left,
                    right,
                    acc,
                    left_scales[step * m // 2 : step * m // 2 + m // 2, :] if layout else left_scales,
                    right_scales[step * n // 2 : step * n // 2 + n // 2, :] if layout else right_scales,
                    transpose_B=True,
                    clear_accum=step == 0,
                    k_start=step * 128,
                    sf_a_granularity_k=16,
                    sf_b_granularity_k=16,
                    sf_layout=layout,
                )
            T.copy(acc, C)

    expected = (a * sa.repeat(16, 1)) @ (b * sb.repeat(16, 1)).T
    assert_same(run(kernel, a_bytes, b_bytes, words(sa), words(sb)), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("b_type", "granularities"), [("float8_e5m2", (32, 32)), slow("float4_e2m1_unpacked", (128, 32))]
)
@on_each_kind_of_target("cpu")
def test_scales_reach_tensor_memory_by_rows(run, b_type, granularities):
    """A's scales are near the largest and B's near the least, so neither operand could be scaled by itself."""
    m, n, k, (a_run, b_run) = 16, 136, 128, granularities
    (a, a_bytes), (b, b_bytes) = operand((m, k), "float8_e4m3fn", 0), operand((k, n), b_type, 1)
    random = np.random.default_rng(2)
    sa, sb = random.integers(252, 255, (128, 4), np.uint8), random.integers(0, 3, (256, 4), np.uint8)
    sa[3, 0] = 255

    @T.prim_func
    def kernel(
        A: T.Tensor((m, k), "float8_e4m3fn"),
        B: T.Tensor((k, n), b_type),
        S: T.Tensor((384,), "uint32"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=64):
            left, right = T.alloc_shared((m, 64), A.dtype), T.alloc_shared((64, n), b_type)
            words, scales = T.alloc_shared((2, 384), "uint32"), T.alloc_tmem((128, 12), "uint32")
            acc = T.alloc_tmem((m, n), "float32")
            T.copy(S, words[1, :])
            T.tcgen05_sf_warp_transpose(words[1, :])
            T.tcgen05_cp_warpx4(words[1, :128], scales)
            T.tcgen05_cp_warpx4(words[1, 128:], scales, 4)
            for step in range(2):
                T.copy(A[0, step * 64], left)
                T.copy(B[step * 64, 0], right)
                T.tcgen05_gemm_blockscaled(
                    left,
                    right,
                    acc,
                    scales[:, :4],
                    scales[:, 4:],
                    clear_accum=step == 0,
                    k_start=step * 64,
                    sf_a_granularity_k=a_run,
                    sf_b_granularity_k=b_run,
                )
            T.copy(acc, C)

    left, right = (np.where(s == 255, np.nan, 2.0 ** (s - 127.0)) for s in (sa[:m], sb[:n]))
    expected = (a * left[:, np.arange(k) // a_run]) @ (b * right[:, np.arange(k) // b_run].T)
    words = np.concatenate([sa, sb]).view(np.uint32).ravel()
    assert_same(run(kernel, a_bytes, b_bytes, words), expected.astype(np.float32))


@pytest.mark.parametrize("target", ["interpret", *map(slow, ["cpu", "sim:sm_90a", "sim:gfx942"])], indirect=True)
def test_warps_load_transpose_and_multiply_in_roles(target):
    m, n, k, steps = 32, 16, 64, 4
    (a, a_bytes), (b, b_bytes) = operand((m, k * steps), "float8_e4m3fn", 0), operand((n, k * steps), "float4", 1)
    scales = np.random.default_rng(2).integers(125, 130, (steps // 2, 256, 4), np.uint8)

    @T.prim_func
    def kernel(
        A: T.Tensor((m, k * steps), "float8_e4m3fn"),
        B: T.Tensor((n, k * steps), "float4_e2m1fn"),
        S: T.Tensor((steps // 2, 256), "uint32"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=128):
            t, words = T.get_thread_binding(), T.alloc_shared((2, 256), "uint32")
            left, right = T.alloc_shared((2, m, k), A.dtype), T.alloc_shared((2, n, k), T.float4_e2m1_unpacked)
            sfa, sfb = T.alloc_tmem((128, 4), "uint32"), T.alloc_tmem((128, 4), "uint32")
            acc, result = T.alloc_tmem((m, n), "float32"), T.alloc_fragment((m, n), "float32")
            loaded, ready = T.alloc_barrier([32, 32]), T.alloc_barrier([32, 32])
            free, done = T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            if t < 32:
                for step in range(steps):
                    T.barrier_wait(free[step % 2], (step // 2 + 1) % 2)
                    T.tma_copy(A[0, step * k], left[step % 2, :, :], barrier=loaded[step % 2])
                    T.tma_copy(B[0, step * k], right[step % 2, :, :], barrier=loaded[step % 2])
                    if step % 2 == 0:
                        T.tma_copy(S[step // 2, :], words[0, :], barrier=loaded[0])
                    T.barrier_arrive(loaded[step % 2])
            elif t < 64:
                for step in range(steps):
                    T.barrier_wait(loaded[step % 2], step // 2 % 2)
                    T.barrier_wait(ready[step % 2], step // 2 % 2)
                    if step % 2 == 0:
                        T.tcgen05_cp_warpx4(words[0, :128], sfa)
                        T.tcgen05_cp_warpx4(words[0, 128:], sfb)
                    T.tcgen05_gemm_blockscaled(
                        left[step % 2, :, :],
                        right[step % 2, :, :],
                        acc,
                        sfa,
                        sfb,
                        transpose_B=True,
                        clear_accum=step == 0,
                        mbar=free[step % 2],
                        k_start=step * k,
                        sf_a_granularity_k=32,
                        sf_b_granularity_k=32,
                    )
                T.tcgen05_mma_arrive(done)
            elif t < 96:
                for step in range(steps):
                    T.barrier_wait(loaded[step % 2], step // 2 % 2)
                    if step % 2 == 0:
                        T.tcgen05_sf_warp_transpose(words[0, :])
                    T.barrier_arrive(ready[step % 2])
            T.barrier_wait(done, 0)
            T.copy(acc, result)
            T.copy(result, C)

    factors = (2.0 ** (scales - 127.0)).transpose(1, 0, 2).reshape(256, -1).repeat(32, 1)
    expected = (a * factors[:m]) @ (b * factors[128 : 128 + n]).T
    options = {tw.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    compiled = tw.compile(kernel, -1, target=target, pass_configs=options)
    assert_same(compiled(a_bytes, b_bytes, scales.view(np.uint32)[..., 0]), expected.astype(np.float32))


def scaled(function, *, k=64, scales=(32, 1), word="uint32", k_start=0, **keywords):
    a, b = T.alloc_shared((32, k), "float4_e2m1fn"), T.alloc_shared((64, 32), "float4_e2m1fn")
    c, words = T.alloc_fragment((32, 32), "float32"), T.alloc_shared(scales, word)
    for tile in (a, b, c, words):
        T.clear(tile)
    function(a, b, c, words, words, k_start=k_start, sf_a_granularity_k=16, sf_b_granularity_k=16, **keywords)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: scaled(T.mma_gemm_blockscaled, k=32), r"\(32×32\) times \w+ \(64×32\) does not give"),
        (lambda: scaled(T.mma_gemm_blockscaled, k_start=64), "too small for the scales, which take 32×2 words"),
        (lambda: scaled(T.mma_gemm_blockscaled, word="uint8"), "Pack four scales into each uint32"),
        (lambda: scaled(T.mma_gemm_blockscaled, sf_layout="k"), '`sf_layout` is "rowmajor" or'),
        (lambda: scaled(T.tcgen05_mma_blockscaled, use_2cta=True), "`use_2cta` is not supported"),
        (lambda: T.tcgen05_sf_warp_transpose(T.alloc_shared(64, "uint32")), "takes a multiple of 128 words"),
        (lambda: T.gemm(*[T.alloc_shared((16, 16), "float8_e8m0fnu")] * 3), "products of float8_e8m0fnu cannot"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                misuse()


def test_a_start_that_splits_a_scale_is_reported():
    @T.prim_func
    def kernel(start: T.int32):
        with T.Kernel(1):
            scaled(T.mma_gemm_blockscaled, scales=(32, 2), k_start=start)

    compiled = tw.compile(kernel, target="interpret")
    compiled(16)
    with pytest.raises(tw.KernelError, match="`k_start` must be a multiple of 16"):
        compiled(8)


def test_every_e8m0_widens(run):
    codes = np.arange(256, dtype=np.uint8)
    expected = np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0)).astype(np.float32)
    assert_same(run(*elementwise(T.float32, codes.view("float8_e8m0fnu"))), expected)


def test_a_magnitude_rounds_up_to_e8m0_and_saturates(run):
    powers = (2.0 ** np.arange(-127, 128)).astype(np.float32)
    others = np.array([0, 1e-45, -3, np.inf, np.nan], np.float32)
    values = np.concatenate([powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), others])
    expected = [*range(255), *range(255), *range(1, 255), 254, 0, 0, 129, 254, 255]
    assert run(*elementwise(T.float8_e8m0fnu, values)).view(np.uint8).tolist() == expected


def test_pytorch_passes_and_receives_e8m0():
    torch = pytest.importorskip("torch")
    scales = torch.arange(100, 108, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    kernel = tw.compile(elementwise(lambda x: x * 2, np.zeros(8, "float8_e8m0fnu"))[0], -1, target="cpu")
    for _ in range(2):  # The second call is the launcher's own.
        doubled = kernel(scales, scales)
        assert doubled.dtype == torch.float8_e8m0fnu and doubled.view(torch.uint8).tolist() == list(range(101, 109))
