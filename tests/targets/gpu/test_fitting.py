"""Kernels whose tiles are too large for the GPU that they are compiled for."""

from functools import partial
from unittest import mock

import large_kernels
import numpy as np
import pytest
from gpus import check, figures, product, remarks
from helpers import assert_same, slow, whole
from simulators import shrink_gpus
from specialized import relay

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.gpu.simulated import SimulatedDevice

N = T.dynamic("n")


def run_large(make, gpu):
    program, inputs, expected = make()
    kernel = tw.compile(program, list(range(-len(expected), 0)), target=f"sim:{gpu}")
    found = kernel(*inputs)
    for result, wanted in zip(found if len(expected) > 1 else [found], expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=2e-3 * abs(wanted).max())
    return kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "gpu", "split", "spilled"),
    [
        (partial(large_kernels.gemm, epilogue="float32"), "gfx942", 1, []),
        (partial(large_kernels.attention, 256), "sm_86", 2, []),
        (large_kernels.latent_decode, "gfx942", 2, []),
        (partial(large_kernels.attention_backward, steps=1), "sm_86", 0, []),
        (large_kernels.linear_attention, "sm_86", 3, []),
        (large_kernels.ring, "sm_80", 0, ["b"]),
    ],
)
def test_a_kernel_for_a_larger_gpu_gives_up_no_more_than_it_must(make, gpu, split, spilled):
    kernel = run_large(make, gpu)
    assert len(remarks(kernel, "split")) == split
    assert [text.split()[0] for text in remarks(kernel, "scratch")] == spilled


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (96, {}),
        slow(88, {"flips": (True, True)}),
        slow(192, {"dtypes": ("int8", "int8"), "total": "int32"}),
        slow(44, {"dtypes": ("float32", "float32")}),
    ],
)
def test_a_split_gemm_keeps_its_pipeline_if_its_parts_are_equal(monkeypatch, k, options):
    shrink_gpus(monkeypatch, 8192)
    kernel, _ = check("sim:sm_80", (40, 30, 2 * k - 4), tile=(32, 32, k), **options)
    assert remarks(kernel, "split") and not remarks(kernel, "scratch")
    assert remarks(kernel, "pipelined") == ["2 stages of A_part, B_part, filled 1 ahead"] or k % 32


def test_a_split_gemm_computes_its_operands_a_part_at_a_time(monkeypatch):
    @T.prim_func
    def kernel(
        Rows: T.Tensor(16, "int32"),
        A: T.Tensor((9, 80), "float16"),
        B: T.Tensor((16, 40), "uint8"),
        C: T.Tensor((16, 16)),
    ):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((16, 80), "float16"), T.alloc_shared((16, 80), "float16")
            acc = T.alloc_fragment((16, 16), "float32")
            for i, k in T.Parallel(16, 80):
                if Rows[i] > 0:
                    a[i, k] = A[Rows[i], k]
                else:
                    a[i, k] = 1
            for k, j in T.Parallel(80, 16):
                b[j, k] = B[j, k // 2] >> k % 2 * 4 & 15
            T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C)

    shrink_gpus(monkeypatch, 2048)
    compiled, rows, a, b = (
        tw.compile(kernel, -1, target="sim:sm_80"),
        whole(16, "int32"),
        whole((9, 80), "e"),
        whole((16, 40), "B"),
    )
    left, right = np.where(rows[:, None] > 0, a[rows], 1).astype("f"), np.stack([b & 15, b >> 4], -1).reshape(16, 80)
    assert_same(compiled(rows, a, b), left @ right.T)
    assert remarks(compiled, "split") and not remarks(compiled, "scratch")


@pytest.mark.slow
def test_a_split_gemm_rounds_a_narrow_sum_once(monkeypatch):
    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "float16"), B: T.Tensor((64, 16), "float16"), C: T.Tensor((16, 16), "float16")):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((16, 64), "float16"), T.alloc_shared((64, 16), "float16")
            acc = T.alloc_fragment((16, 16), "float16")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(acc, 2048)
            T.gemm(a, b, acc)
            T.copy(acc, C)

    shrink_gpus(monkeypatch, 2048)
    compiled = tw.compile(kernel, -1, target="sim:sm_80")
    assert_same(compiled(np.full((16, 64), 1 / 16, "e"), np.ones((64, 16), "e")), np.full((16, 16), 2052, "e"))
    assert remarks(compiled, "split")


@pytest.mark.parametrize(
    ("make", "gpu"),
    [
        (partial(large_kernels.gemm, (256, 128, 16), 128), "sm_80"),
        slow(partial(large_kernels.gemm, (256, 192, 32), 512), "sm_90a"),
        slow(partial(large_kernels.attention, threads=128), "sm_90a"),
    ],
)
def test_a_block_gets_the_threads_that_can_hold_its_fragments(make, gpu):
    kernel = run_large(make, gpu)
    assert remarks(kernel, "threads")[0].endswith("so 256 threads do") and figures(kernel)["spilled_bytes"] == 0


def test_a_block_that_counts_its_threads_keeps_them(monkeypatch):
    @T.prim_func
    def kernel(X: T.Tensor(1024, "int32"), Count: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment(1024, "int32")
            T.copy(X, held)
            T.atomic_add(Count[0], 1)
            T.copy(held, X)

    shrink_gpus(monkeypatch, 4096)
    assert_same(tw.compile(kernel, -1, target="sim:sm_80")(whole(1024, "int32")), np.int32([32]))


@T.prim_func
def mix(X: T.Tensor((N, 24, 24), "int32"), Out: T.Tensor((N, 24, 24), "int32")):
    with T.Kernel(N, threads=96) as block:
        tile, t = T.alloc_shared((24, 24), "int32"), T.get_thread_binding()
        flat = T.reshape(tile, (576,))
        T.copy(X[block, :, :], tile)
        flat[t] += flat[575 - t]
        T.atomic_add(flat[t // 2], 1)
        for i, j in T.Parallel(24, 24):
            Out[block, i, j] = tile[j, i]


def test_tiles_in_scratch_keep_their_barriers_and_a_long_grid_takes_little_memory(gpu, monkeypatch, caplog):
    shrink_gpus(monkeypatch, 2048)
    kernel, x = tw.compile(mix, -1, target=gpu), whole((8, 24, 24), "int32")
    expected = x.reshape(8, 576).copy()
    expected[:, :96] += expected[:, :-97:-1]
    expected[:, :48] += 2
    with mock.patch.object(SimulatedDevice, "new", autospec=True, side_effect=SimulatedDevice.new) as new:
        assert_same(kernel(x), expected.reshape(x.shape).transpose(0, 2, 1))
    assert [call.args[2] for call in new.mock_calls[1:]] == [(3, 576), (3, 576), (2, 576)]
    assert remarks(kernel, "scratch") == ["tile does not fit in shared memory, so its 2,304 bytes are in global memory"]
    assert caplog.text.count("mix keeps tile in global memory") == 1


@pytest.mark.slow
def test_a_loop_reads_what_it_has_just_written_to_scratch(monkeypatch):
    @T.prim_func
    def kernel(X: T.Tensor((65, 32))):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_shared((65, 32), "float32"), T.get_thread_binding()
            T.copy(X, tile)
            for k in T.serial(64):
                tile[k + 1, t] += tile[k, t]
            T.copy(tile, X)

    shrink_gpus(monkeypatch, 1024)
    x = whole((65, 32))
    expected = x.cumsum(0)
    tw.compile(kernel, target="sim:sm_80")(x)
    assert_same(x, expected)


@pytest.mark.slow
def test_roles_hand_each_other_tiles_in_scratch(gpu, monkeypatch):
    shrink_gpus(monkeypatch, 1024)
    kernel, x = tw.compile(relay(), -1, target=gpu), whole((5, 128))
    assert_same(kernel(x), 2 * x[:, ::-1])
    assert remarks(kernel, "scratch")


@pytest.mark.slow
def test_blocks_with_scratch_can_wait_for_later_ones(gpu, monkeypatch):
    @T.prim_func
    def kernel(X: T.Tensor((6, 512)), Count: T.Tensor(1, "int32"), Out: T.Tensor((6, 512))):
        with T.Kernel(6, threads=64) as block:
            tile = T.alloc_shared(512, "float32")
            for i in T.Parallel(512):
                tile[i] = X[block, i] + 1
            if T.get_thread_binding() == 0:
                T.atomic_add(Count[0], 1)
                while T.atomic_load(Count[0], memory_order="acquire") < 6:
                    pass
            for i in T.Parallel(512):
                Out[block, i] = tile[511 - i]

    shrink_gpus(monkeypatch, 1024)
    x = whole((6, 512))
    assert_same(tw.compile(kernel, -1, target=gpu)(x, np.zeros(1, "int32")), x[:, ::-1] + 1)


@pytest.mark.slow
def test_only_the_launch_that_does_not_fit_gives_anything_up(monkeypatch):
    @T.prim_func
    def kernel(X: T.Tensor((4, 512)), Out: T.Tensor((4, 512))):
        with T.Kernel(1):
            large = T.alloc_shared((4, 512), "float32")
            T.copy(X, large)
            for i, j in T.Parallel(4, 512):
                X[i, j] = large[3 - i, j]
        with T.Kernel(1):
            small = T.alloc_shared(512, "float32")
            for row in T.Pipelined(4, num_stages=2):
                T.copy(X[row, :], small)
                for j in T.Parallel(512):
                    Out[row, j] = small[511 - j]

    shrink_gpus(monkeypatch, 4096)
    compiled, x = tw.compile(kernel, -1, target="sim:sm_80"), whole((4, 512))
    assert_same(compiled(x.copy()), x[::-1, ::-1])
    assert remarks(compiled, "scratch") and remarks(compiled, "pipelined")


@pytest.mark.slow
def test_an_accumulator_far_beyond_the_registers_is_made_a_part_at_a_time(monkeypatch):
    assert remarks(tw.compile(product(1024, 1024, 16, (1024, 1024, 16)), target="cuda:sm_80"), "scratch")
    shrink_gpus(monkeypatch, 8192)
    check("sim:sm_80", (100, 72, 16), tile=(100, 72, 16))


@pytest.mark.slow
def test_a_large_gemm_reads_its_operand_before_it_overwrites_it(monkeypatch):
    @T.prim_func
    def kernel(X: T.Tensor((16, 64)), W: T.Tensor((64, 64))):
        with T.Kernel(1):
            x, w = T.alloc_shared((16, 64), "float32"), T.alloc_shared((64, 64), "float32")
            T.copy(X, x)
            T.copy(W, w)
            T.gemm(x, w, x)
            T.copy(x, X)

    monkeypatch.setattr("tilewright.targets.gpu.gemms._MOST_ACCUMULATORS", 4)
    x, w = whole((16, 64)), whole((64, 64), seed=1)
    expected = x + x @ w
    tw.compile(kernel, target="sim:sm_80", schedule=tw.Schedule(tf32=True))(x, w)
    assert_same(x, expected)


@pytest.mark.slow
def test_a_reduction_can_have_more_results_than_registers_hold():
    @T.prim_func
    def kernel(X: T.Tensor((33_000, 2)), Out: T.Tensor(33_000)):
        with T.Kernel(1, threads=32):
            x, sums = T.alloc_shared((33_000, 2), "float32"), T.alloc_shared(33_000, "float32")
            T.copy(X, x)
            T.reduce_sum(x, sums, dim=1)
            T.copy(sums, Out)

    x = whole((33_000, 2))
    assert_same(tw.compile(kernel, -1, target="sim:sm_80")(x), x.sum(1))


@pytest.mark.parametrize("gpu", ["sim:sm_80", slow("sim:gfx942")], indirect=True)
def test_an_array_that_local_memory_cannot_hold_goes_to_scratch(gpu):
    @T.prim_func
    def kernel(X: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            table, tx = T.alloc_local(1 << 17, "int32"), T.get_thread_binding()
            table[X[tx]], table[X[tx] + 1] = tx, 1
            X[tx] = table[X[tx]] + table[X[tx] + 1]

    compiled, x = tw.compile(kernel, target=gpu), np.arange(32, dtype="int32") // 2 * 8000
    compiled(x)
    assert_same(x, np.arange(1, 33, dtype="int32"))
    assert remarks(compiled, "scratch")
