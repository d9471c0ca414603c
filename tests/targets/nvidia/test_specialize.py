"""Warp specialisation, persistent blocks and TMA stores, which the compiler adds to a portable kernel on Hopper."""

import numpy as np
import pytest
from gpus import check, executed, figures, product, remarks, simulate
from helpers import assert_same, slow, whole
from simulators import make_strict

import tilewright as tw
import tilewright.language as T
from tilewright.targets.nvidia import consumers, rings, tma_stores

HOPPER = "sim:sm_90a"
STORE = r"cp.async.bulk.tensor.*global.shared"


@pytest.fixture(autouse=True)
def strict(monkeypatch):

    make_strict(monkeypatch)


def test_a_gemm_has_a_producer_and_persistent_blocks_with_no_barrier_in_its_loop():
    (kernel, short), (_, long) = (check(HOPPER, (136, 104, k), total="float16") for k in (40, 232))
    assert figures(kernel)["threads"] == 256 and remarks(kernel, "specialised") and remarks(kernel, "persistent")
    assert executed(short, "setmaxnreg") == 2 * 8  # Two blocks run the six.
    assert executed(short, STORE) == 6 and not executed(short, "st.global")
    for name in ("bar", "fence"):
        assert executed(short, name) == executed(long, name)


@pytest.mark.parametrize(
    ("option", "kind", "instruction"),
    [("warp_specialization", "not specialised", "setmaxnreg"), slow("tma_stores", "copy", STORE)],
)
def test_the_schedule_turns_each_off(option, kind, instruction):
    kernel, statistics = check(HOPPER, (72, 64, 96), schedule=tw.Schedule(**{option: False}))
    assert not executed(statistics, instruction) and any("schedule turns" in text for text in remarks(kernel, kind))


@pytest.mark.slow
def test_the_schedule_turns_persistence_off():
    kernel, statistics = check(HOPPER, (136, 64, 96), schedule=tw.Schedule(persistent=False))
    assert executed(statistics, "setmaxnreg") == 3 * 8 and "schedule turns" in remarks(kernel, "not persistent")[0]


@pytest.mark.parametrize(("stages", "is_persistent"), [(3, True), slow(4, False)])
def test_a_result_shares_the_rings_memory_where_it_has_none_of_its_own(stages, is_persistent):
    program = product(4096, 4096, 4096, (128, 256, 64), total="float16", threads=256, stages=stages)
    kernel = tw.compile(program, -1, target="cuda:sm_90a")
    assert not kernel.explain().to_dict()["warnings"] and "C is written by TMA" in remarks(kernel, "copy")
    assert bool(remarks(kernel, "persistent")) == is_persistent


@pytest.mark.parametrize(
    ("tile", "threads", "stages"), [((128, 128, 32), 256, 3), slow((64, 256, 32), 128, 2), slow((64, 256, 64), 128, 4)]
)
def test_a_wgmma_fits_the_registers_that_a_thread_starts_with(tile, threads, stages):
    kernel, _ = check(HOPPER, (*tile[:2], stages * tile[2]), tile=tile, threads=threads, stages=stages)
    assert remarks(kernel, "specialised") and f"m64n{tile[1]}" in kernel.get_kernel_source()


@pytest.mark.slow
def test_a_gemm_after_the_loop_has_registers_too():
    @T.prim_func
    def kernel(A: T.Tensor((128, 64), "float16"), B: T.Tensor((64, 256), "float16"), C: T.Tensor((128, 256))):
        with T.Kernel(1, threads=256):
            a, b, last = (T.alloc_shared(shape, "float16") for shape in ((128, 32), (32, 32), (32, 256)))
            acc, out = (T.alloc_fragment((128, columns), "float32") for columns in (32, 256))
            hidden = T.alloc_fragment((128, 32), "float16")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, hidden)
            T.copy(B[0, 0], last)
            T.gemm(hidden, last, out, clear_accum=True)
            T.copy(out, C)

    a, b, compiled = whole((128, 64), "float16"), whole((64, 256), "float16", 1), tw.compile(kernel, -1, target=HOPPER)
    assert_same(compiled(a, b), a.astype("f") @ b[:, :32].astype("f") @ b[:32].astype("f"))
    assert remarks(compiled, "specialised") and not figures(compiled)["spilled_bytes"]


@pytest.mark.slow
def test_the_consumers_unroll_by_their_own_registers():
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), Terms: T.Tensor((16, 64)), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            bias = T.alloc_fragment(64, "float32")
            T.clear(acc)
            T.clear(bias)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, acc, transpose_B=True)
            for n in T.serial(16):
                for i in T.Parallel(64):
                    bias[i] += Terms[n, i]
            for i, j in T.Parallel(64, 64):
                C[i, j] = acc[i, j] + bias[i]

    a, terms, compiled = whole((64, 64), "float16"), whole((16, 64), "float32"), tw.compile(kernel, -1, target=HOPPER)
    assert_same(compiled(a, terms), a.astype("f") @ a.astype("f").T + terms.sum(0)[:, None])
    assert remarks(compiled, "specialised") and "in flight" in remarks(compiled, "unrolled")[0]


def attention(keys, stages=2, shares_tile=False):
    """Its arithmetic is exact. Each block of queries has more keys than the one before, and the first has none."""

    @T.prim_func
    def kernel(
        Q: T.Tensor((192, 32), "float16"),
        K: T.Tensor((keys, 32), "float16"),
        V: T.Tensor((keys, 32), "float16"),
        Out: T.Tensor((192, 32)),
    ):
        with T.Kernel(3) as bx:
            q, k, v = (T.alloc_shared((rows, 32), "float16") for rows in (64, 32, 32))
            scores, out, peak = (T.alloc_fragment(shape, "float32") for shape in ((64, 32), (64, 32), 64))
            weights = T.alloc_fragment((64, 32), "float16")
            T.copy(Q[bx * 64, 0], q)
            T.clear(out)
            for n in T.Pipelined(2 * bx, num_stages=stages):
                T.copy(K[n * 32, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.reduce_max(scores, peak, dim=1)
                for i, j in T.Parallel(64, 32):
                    out[i, j] = peak[i] - out[i, j]
                for i, j in T.Parallel(64, 32):
                    scores[i, j] = T.max(scores[i, j] - peak[i], -9)
                T.copy(scores, weights)
                if not shares_tile:
                    T.copy(V[n * 32, 0], v)
                T.gemm(weights, k if shares_tile else v, out)
            T.copy(out, Out[bx * 64, 0])

    q, k, v = (whole((rows, 32), "float16", seed) for seed, rows in enumerate((192, keys, keys)))
    expected = np.zeros((3, 64, 32), np.float32)
    for bx, n in [(1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (2, 3)]:
        own_keys, values = (x[n * 32 : n * 32 + 32].astype("f") for x in (k, k if shares_tile else v))
        scores = q[bx * 64 : bx * 64 + 64].astype("f") @ own_keys.T
        peak = scores.max(1, keepdims=True)
        expected[bx] = peak - expected[bx] + np.maximum(scores - peak, -9) @ values
    compiled = tw.compile(kernel, -1, target=HOPPER)
    found, statistics = simulate(compiled, q, k, v)
    assert_same(found, expected.reshape(192, 32))
    return compiled, statistics


def test_attention_overlaps_its_softmax_with_a_gemm():
    kernel, statistics = attention(128)
    assert remarks(kernel, "overlapped") and "q is filled by TMA" in remarks(kernel, "copy")
    assert "longest" in remarks(kernel, "order")[0] and "longer than others" in remarks(kernel, "not persistent")[0]
    assert "wgmma.wait_group.sync.aligned 1;" in kernel.get_kernel_source() and not executed(statistics, "cp.async.c")


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 3])
def test_a_tile_that_both_gemms_read_is_held_longer_only_with_a_slot_to_spare(stages):
    assert bool(remarks(attention(128, stages, shares_tile=True)[0], "overlapped")) == (stages == 3)


@pytest.mark.slow
def test_a_loop_of_one_stage_has_a_producer():
    kernel, _ = attention(128, stages=1)
    assert remarks(kernel, "specialised") and not remarks(kernel, "overlapped")


def gathering(place, height=64):
    @T.prim_func
    def kernel(
        A: T.Tensor((80, 128), "float16"),
        B: T.Tensor((128, 32), "float16"),
        Rows: T.Tensor((3, height // 8, 8), "int32"),
        C: T.Tensor((3 * height, 32)),
    ):
        with T.Kernel(3, threads=2 * height) as bx:
            a, b = T.alloc_shared((height, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc, rows = T.alloc_fragment((height, 32), "float32"), T.alloc_shared((height // 8, 8), "int32")
            if place == "loaded tile":
                T.copy(Rows[bx, :, :], rows)
            else:
                for i, j in T.Parallel(height // 8, 8):
                    rows[i, j] = Rows[bx, i, j] % 80
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                for i, j in T.Parallel(height, 32):
                    a[i, j] = A[Rows[bx, i // 8, i % 8] if place == "tensor" else rows[i // 8, i % 8], k * 32 + j]
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[bx * height, 0])

    a, b = whole((80, 128), "float16"), whole((128, 32), "float16", 1)
    rows, compiled = np.arange(3 * height, dtype=np.int32) * 7 % 80, tw.compile(kernel, -1, target=HOPPER)
    found, statistics = simulate(compiled, a, b, rows.reshape(3, -1, 8))
    assert_same(found, a[rows].astype("f") @ b.astype("f"))
    return compiled, statistics


@pytest.mark.parametrize("height", [64, slow(128)])
def test_the_producers_threads_gather(height):
    kernel, statistics = gathering("tensor", height)
    assert executed(statistics, "setmaxnreg") and not kernel.explain().to_dict()["warnings"]
    assert remarks(kernel, "specialised") and executed(statistics, "cp.async.mbarrier.arrive")


@pytest.mark.slow
@pytest.mark.parametrize(("place", "reason"), [("computed tile", "threads' own work"), ("loaded tile", "on rows")])
def test_a_gather_by_a_tile_is_not_specialised(place, reason):
    assert reason in remarks(gathering(place)[0], "not specialised")[0]


@pytest.mark.parametrize("specializes", [True, slow(False)])
def test_a_loop_stores_many_results_from_one_tile(specializes):
    """Its pipelines have different lengths, so each starts in another slot, and two results go to each place."""

    @T.prim_func
    def kernel(A: T.Tensor((64, 128), "float16"), B: T.Tensor((128, 32), "float16"), C: T.Tensor((2, 64, 32))):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc, staged = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((64, 32), "float32")
            for n in T.serial(5):
                T.clear(acc)
                for k in T.Pipelined(n, num_stages=3):
                    T.copy(A[0, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm(a, b, acc)
                T.copy(acc, staged)
                T.copy(staged, C[n % 2, :, :])

    a, b = whole((64, 128), "float16"), whole((128, 32), "float16", 1)
    compiled = tw.compile(kernel, -1, target=HOPPER, schedule=tw.Schedule(warp_specialization=specializes))
    found, statistics = simulate(compiled, a, b)
    assert_same(found, [a[:, :k].astype("f") @ b[:k].astype("f") for k in (128, 96)])
    assert executed(statistics, STORE) == 5


def test_a_gemm_clears_by_a_predicate():
    @T.prim_func
    def kernel(
        A: T.Tensor((64, 160), "float16"), B: T.Tensor((160, 32), "float16"), at: T.int32, C: T.Tensor((64, 32))
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.fill(acc, np.nan)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc, clear_accum=k == at)
            T.copy(acc, C)

    a, b, compiled = whole((64, 160), "float16"), whole((160, 32), "float16", 1), tw.compile(kernel, -1, target=HOPPER)
    found, statistics = simulate(compiled, a, b, 2)
    assert_same(found, a[:, 64:].astype("f") @ b[64:].astype("f"))
    assert executed(statistics, "wgmma.wait_group") == 4 * (5 + 1)


def _early_release(block, channels, slot):
    return [*(channel.release(slot) for channel in channels), *block]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [
        (consumers, "acquiring", lambda block, *_: list(block)),
        (consumers, "releasing", _early_release),
        (rings.Cursor, "declarations", lambda self: [*map(rings.s.Alloc, self._cells)]),
    ],
)
def test_the_simulator_finds_a_fault_in_the_protocol(monkeypatch, owner, name, wrong):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.raises(tw.KernelError):
        attention(128)


@pytest.mark.slow
def test_the_simulator_finds_a_result_that_is_overwritten_while_tma_reads_it(monkeypatch):
    def without_waits(body, tiles):
        return rings.s.Block([*map(rings.s.Alloc, tiles), *body])

    monkeypatch.setattr(tma_stores, "_with_waits", without_waits)
    with pytest.raises(tw.KernelError, match="missing wait"):
        check(HOPPER, (136, 104, 40))
