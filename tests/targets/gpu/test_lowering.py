"""What every GPU's lowering does: layouts, shared memory, barriers and wide accesses."""

from pathlib import Path

import numpy as np
import pytest
from gpus import executed, figures, product, remarks, simulate
from helpers import assert_same, noise, run_script, whole
from programs import add, attention

import tilewright as tw
import tilewright.language as T

AMPERE = "sim:sm_80"


def test_a_product_has_one_barrier_a_step_no_bank_conflicts_and_whole_sectors(nvidia):
    schedule = tw.Schedule(warp_specialization=False, tma_stores=False)
    kernel = tw.compile(product(128, 64, 256, total="float16"), -1, target=nvidia, schedule=schedule)
    a, b = whole((128, 256), "float16"), whole((256, 64), "float16", 1)
    c, statistics = simulate(kernel, a, b)
    assert_same(c, (a.astype("f") @ b.astype("f")).astype("float16"))
    assert statistics.bank_conflicts == 0
    assert executed(statistics, "bar.sync") <= 2 * 4 * (8 + 3)
    assert executed(statistics, "st.global") == executed(statistics, r"st.global.*v4") == 128 * 64 * 2 // (32 * 16)
    assert figures(kernel)["shared_bytes"] < 3 * 2 * 64 * 32 * 2 + 32  # The result passes through the dead tiles.


def test_attention_keeps_its_weights_and_statistics_in_registers(gpu):
    kernel = tw.compile(attention(1, 128, 32, 64, dtype="float16"), -1, target=gpu)
    q, k, v = whole((3, 1, 128, 32), "float16") / 4
    found, statistics = simulate(kernel, q, k, v)
    scores = np.exp(q.astype(float) @ k.mT) * np.tri(128)
    np.testing.assert_allclose(found, scores / scores.sum(-1, keepdims=True) @ v, atol=2e-3)
    assert (
        not remarks(kernel, "layout")
        and not remarks(kernel, "reduction")
        and executed(statistics, "shfl.sync.bfly|ds_swizzle")
    )
    assert statistics.bank_conflicts == 0 and figures(kernel)["spilled_bytes"] == 0


def test_uses_that_disagree_meet_in_shared_memory_and_the_cost_is_reported():
    @T.prim_func
    def kernel(X: T.Tensor((32, 32), "float16"), Out: T.Tensor((32, 32))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            shifted = T.alloc_fragment((32, 32), "float32")
            T.copy(X, x)
            T.copy(X, shifted)
            T.gemm(x, x, acc, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                Out[i, j] = acc[i, j] + acc[j, i] + shifted[i, 31 - j]

    compiled, x = tw.compile(kernel, -1, target=AMPERE), whole((32, 32), "float16")
    square = x.astype("f") @ x.astype("f")
    assert_same(compiled(x), square + square.T + x[:, ::-1])
    assert sorted(remarks(compiled, "layout")) == [
        "acc is needed in another layout, so its 4,096 bytes go through shared memory",
        "shifted lives in shared memory, as this does not address it by a loop's own indices",
    ]


@pytest.mark.parametrize(
    ("tile", "dtype", "kind", "text"),
    [
        ((20, 12, 24), "float16", "padded", "20×12×24 is padded to 32×16×32"),
        ((32, 32, 8), "float32", "gemm", "use FMA"),
    ],
)
def test_shapes_and_types_that_suit_no_instruction_are_explained(tile, dtype, kind, text):
    kernel = tw.compile(product(40, 24, 48, tile, (dtype, dtype)), -1, target=AMPERE)
    a, b = whole((40, 48), dtype), whole((48, 24), dtype, 1)
    assert_same(kernel(a, b), a.astype("f") @ b.astype("f"))
    assert text in remarks(kernel, kind)[0]


@pytest.mark.parametrize(
    ("length", "group", "stays"), [(512, 128, True), (96, 48, True), (96, 2, False), (80, 32, False)]
)
def test_a_value_for_each_group_of_a_row_stays_in_registers_if_the_groups_fit(length, group, stays):
    count = tw.cdiv(length, group)

    @T.prim_func
    def kernel(X: T.Tensor((6, length), "float16"), Out: T.Tensor((6, length)), Peaks: T.Tensor((6, count))):
        with T.Kernel(1):
            x, peaks = T.alloc_fragment((6, count * group), "float32"), T.alloc_fragment((6, count), "float32")
            T.copy(X[0, 0], x)
            T.reduce_absmax(T.reshape(x, (6, count, group)), peaks, dim=2)
            for i, j in T.Parallel(6, length):
                Out[i, j] = x[i, j] * peaks[i, j // group]
            T.copy(peaks, Peaks)

    compiled, x = tw.compile(kernel, [1, 2], target=AMPERE), (noise((6, length)) * 9).round().astype("float16")
    (out, peaks), statistics = simulate(compiled, x)
    assert_same(peaks, np.maximum.reduceat(abs(x), range(0, length, group), 1).astype("f"))
    assert_same(out, x * peaks.repeat(group, 1)[:, :length])
    assert (not executed(statistics, r"\w+.shared")) == stays


def test_stages_that_do_not_fit_are_dropped():
    kernel = tw.compile(product(64, 64, 1024, (64, 64, 128), stages=5), -1, target="sim:sm_86")
    a, b = whole((64, 1024), "float16"), whole((1024, 64), "float16", 1)
    assert_same(kernel(a, b), a.astype("f") @ b.astype("f"))
    assert remarks(kernel, "stages") == ["5 stages do not fit in shared memory, so at most 3 are used"]


@pytest.mark.slow
def test_the_search_for_stages_that_fit_starts_from_the_most_that_a_loop_can_have():
    kernel = tw.compile(product(64, 64, 1 << 20, stages=10**6), -1, target="cuda:sm_80")
    assert remarks(kernel, "stages") == ["32 stages do not fit in shared memory, so at most 20 are used"]


def test_the_tiles_of_a_finished_loop_lend_their_memory_to_a_later_copy():
    @T.prim_func
    def kernel(X: T.Tensor((3, 1024)), Out: T.Tensor((3, 1024))):
        with T.Kernel(1):
            first, second = T.alloc_shared(1024, "float32"), T.alloc_shared(1024, "float32")
            for k in range(2):
                T.copy(X[k, :], first)
                for i in T.Parallel(1024):
                    Out[k, i] = first[1023 - i]
            T.copy(X[2, :], second)
            for i in T.Parallel(1024):
                Out[2, i] = second[1023 - i]

    compiled, x = tw.compile(kernel, -1, target=AMPERE), whole((3, 1024))
    assert_same(compiled(x), x[:, ::-1])
    assert figures(compiled)["shared_bytes"] == 4096


def test_only_a_program_that_counts_its_threads_is_held_to_the_hardwares_limit():
    def kernel(counts):
        @T.prim_func
        def kernel(Out: T.Tensor(2048, "int32")):
            with T.Kernel(1, threads=2048):
                for i in T.Parallel(2048):
                    Out[i] = T.get_thread_binding() if counts else i

        return tw.compile(kernel, -1, target=AMPERE)

    assert_same(kernel(False)(), np.arange(2048, dtype=np.int32))
    with pytest.raises(tw.CompileError, match="at most 1024 threads, not 2048"):
        kernel(True)


@pytest.mark.parametrize(("size", "offset", "wide"), [(2048, 0, 4), (2045, 0, 4), (2048, 1, 0)])
def test_accesses_are_16_bytes_wide_wherever_alignment_and_edges_allow(size, offset, wide):
    kernel = tw.compile(add(T.dynamic("n"), "float16", 1024), target=AMPERE)
    a, b, c = (row[offset : offset + size] for row in whole((3, 2056), "float16"))
    _, statistics = simulate(kernel, a, b, c)
    assert_same(c, a + b)
    assert executed(statistics, r"st.global.*v4") == 2 * wide


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_transposition_is_wide_on_both_sides_and_spreads_over_the_banks(dtype):
    @T.prim_func
    def kernel(X: T.Tensor((64, 64), dtype), Out: T.Tensor((64, 64), dtype)):
        with T.Kernel(1):
            square = T.alloc_shared((64, 64), dtype)
            T.copy(X, square)
            for j, i in T.Parallel(64, 64):
                Out[j, i] = square[i, j]

    x = whole((64, 64), dtype)
    found, statistics = simulate(tw.compile(kernel, -1, target=AMPERE), x)
    assert_same(found, x.T)
    assert executed(statistics, r"(ld|st|cp.async).*global") == 2 * x.nbytes // (32 * 16)
    # Sixteen lanes down a column of float32 have only eight chunks to fall in.
    assert statistics.bank_conflicts == (executed(statistics, "ld.shared") if dtype == "float32" else 0)


def test_a_threads_own_short_loops_use_wide_accesses_and_registers():
    @T.prim_func
    def kernel(X: T.Tensor((64, 8)), Out: T.Tensor((64, 8))):
        with T.Kernel(1, threads=64):
            tx, mine, total = T.get_thread_binding(), T.alloc_local(8, "float32"), T.alloc_var("float32")
            for i in T.vectorized(8):
                mine[i] = X[tx, i]
            for i in range(8):
                total += mine[i]
                mine[i] = total
            for i in T.vectorized(8):
                Out[tx, i] = mine[7 - i]
            for i in range(4):  # Each iteration needs the one before.
                Out[tx, i + 1] += Out[tx, i]

    x = whole((64, 8))
    found, statistics = simulate(tw.compile(kernel, -1, target=AMPERE), x)
    expected = x.cumsum(1)[:, ::-1]
    expected[:, :5] = expected[:, :5].cumsum(1)
    assert_same(found, expected)
    assert executed(statistics, r"(ld|st).global.*v4") == 8
    assert not executed(statistics, r"(ld|st).local|bar")


def test_a_threads_own_cells_and_separate_iterations_need_no_barrier():
    @T.prim_func
    def kernel(X: T.Tensor((4, 256)), Out: T.Tensor((4, 256))):
        with T.Kernel(1, threads=64):
            running = T.alloc_shared(256, "float32")
            for i in T.Parallel(256):
                running[i] = X[0, i] * 2
            for row in range(4):
                for i in T.Parallel(256):
                    running[i] += X[row, i]
                    Out[row, i] = running[i]

    x = whole((4, 256))
    found, statistics = simulate(tw.compile(kernel, -1, target=AMPERE), x)
    assert_same(found, x.cumsum(0) + 2 * x[0])
    assert not executed(statistics, "bar")


def test_a_tensor_that_one_loop_writes_and_the_next_reads_needs_its_barrier(gpu, monkeypatch):
    @T.prim_func
    def kernel(X: T.Tensor(256), Out: T.Tensor(256)):
        with T.Kernel(1):
            for i in T.Parallel(256):
                X[i] += 1
            for i in T.Parallel(256):
                Out[i] = X[255 - i]

    x = whole(256)
    assert_same(tw.compile(kernel, -1, target=gpu)(x.copy()), x[::-1] + 1)
    monkeypatch.setattr("tilewright.targets.gpu.barriers._Placer.conflict", lambda *_: False)
    with pytest.raises(tw.KernelError, match="race"):
        tw.compile(kernel, -1, target=gpu)(x)


def test_the_code_does_not_depend_on_what_was_compiled_before(tmp_path):
    script = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        import tilewright as tw
        from programs import attention
        print(tw.compile(attention(1, 128, 16, 64, dtype="float16"), -1, target="cuda:sm_90a").get_kernel_source())
    """
    tw.compile(add(64), target="cuda:sm_90a")
    here = tw.compile(attention(1, 128, 16, 64, dtype="float16"), -1, target="cuda:sm_90a").get_kernel_source()
    assert run_script(tmp_path, script) == here + "\n"


def test_a_failed_assertion_in_a_parallel_loop_ends_the_block_before_its_next_store(gpu):
    @T.prim_func
    def kernel(X: T.Tensor(300, "int32"), Out: T.Tensor(300, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(300):
                while X[i] != 0:
                    assert X[i] > 0, "it would never end"
                    X[i] -= 1
            T.fill(Out, 1)

    compiled, out = tw.compile(kernel, target=gpu), np.zeros(300, np.int32)
    with pytest.raises(tw.KernelError, match="it would never end"):
        compiled(np.arange(300, dtype=np.int32) % 3 - (np.arange(300) == 201), out)
    assert not out.any()
    compiled(np.arange(300, dtype=np.int32) % 3, out)
    assert out.all()


def test_narrow_atomics_reach_the_last_bytes_of_shared_memory():
    @T.prim_func
    def kernel(X: T.Tensor(200, "int32"), Counts: T.Tensor(21, "uint8")):
        with T.Kernel(1):
            counts = T.alloc_shared(21, "uint8")
            T.clear(counts)
            for i in T.Parallel(200):
                T.atomic_add(counts[X[i]], 1)
            T.copy(counts, Counts)

    x = np.arange(200, dtype=np.int32) % 21
    assert tw.compile(kernel, -1, target=AMPERE)(x).tolist() == np.bincount(x, minlength=22)[:21].tolist()


def test_exchanges_wider_than_a_warp(gpu):
    @T.prim_func
    def kernel(X: T.Tensor(192, "float64"), Out: T.Tensor((2, 192), "float64")):
        with T.Kernel(1, threads=(96, 2)):
            tx = T.get_thread_binding(1) * 96 + T.get_thread_binding(0)
            Out[0, tx] = T.shfl_xor(X[tx], 33, width=64)
            with T.attr(T.comm_reducer(lambda a, b: a + b, [T.float64(0)]), "reduce_scope", 0):
                T.tvm_thread_allreduce(1, X[tx], True, Out[1, tx], T.get_thread_binding(0))

    x = whole(192, "float64")
    assert_same(tw.compile(kernel, -1, target=gpu)(x), [x[np.arange(192) ^ 33], x.reshape(2, 96).sum(1).repeat(96)])


def test_blocks_in_strips_cover_a_ragged_grid():
    kernel = tw.compile(product(48, 88, 16, (16, 8, 16), threads=32), -1, target=AMPERE)
    a, b = whole((48, 16), "float16"), whole((16, 88), "float16", 1)
    assert_same(kernel(a, b), a.astype("f") @ b.astype("f"))
    assert "strips 8 wide" in remarks(kernel, "order")[0]


def test_one_statements_stores_in_different_iterations_keep_their_order(gpu):
    def program(place):
        @T.prim_func
        def kernel(Out: T.Tensor(512, "int32")):
            with T.Kernel(1):
                tile, tx = T.alloc_shared(512, "int32"), T.get_thread_binding()
                T.clear(tile)
                for i, j in T.grid(2, 2):
                    tile[place(tx, 2 * i + j)] = tx
                T.copy(tile, Out)

        return kernel

    for place, is_apart in ((lambda tx, n: tx + 40 * n, False), (lambda tx, n: 4 * tx + n, True)):
        found, statistics = simulate(tw.compile(program(place), -1, target=gpu))
        expected, threads = np.zeros(512, np.int32), np.arange(128)
        for n in range(4):
            expected[place(threads, n)] = threads
        assert_same(found, expected)
        assert (executed(statistics, "bar.sync|s_barrier") == 2 * (2 if "gfx" in gpu else 4)) == is_apart


def test_a_sum_over_several_warps_needs_no_lane_in_particular(gpu):
    @T.prim_func
    def kernel(X: T.Tensor(128), Out: T.Tensor(128)):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            Out[tx] = 0
            if tx % 32 > 2:
                with T.attr(T.comm_reducer(lambda a, b: a + b, [T.float32(0)]), "reduce_scope", 0):
                    T.tvm_thread_allreduce(1, X[tx], True, Out[tx], tx)

    x, is_present = whole(128) + 4, np.arange(128) % 32 > 2
    assert_same(tw.compile(kernel, -1, target=gpu)(x), x[is_present].sum() * is_present)


def test_every_thread_sees_a_product_of_one_element(gpu):
    @T.prim_func
    def kernel(X: T.Tensor((1, 32), "float16"), Out: T.Tensor(128)):
        with T.Kernel(1):
            x, acc = T.alloc_shared((1, 32), "float16"), T.alloc_fragment((1, 1), "float32")
            T.copy(X, x)
            T.gemm(x, x, acc, transpose_B=True, clear_accum=True)
            norm = acc[0, 0]
            for i in T.Parallel(128):
                Out[i] = norm + i

    x = whole((1, 32), "float16")
    assert_same(tw.compile(kernel, -1, target=gpu)(x), np.arange(128, dtype="f") + (x * x).sum())


def test_an_element_that_no_atomic_update_reaches_is_left_as_it_is(gpu):
    @T.prim_func
    def kernel(X: T.Tensor((2, 64)), Out: T.Tensor((2, 2))):
        with T.Kernel(1):
            peak, total = T.alloc_shared(2, "float32"), T.alloc_shared(2, "float32")
            T.copy(Out[0, :], peak)
            T.copy(Out[1, :], total)
            for i, j in T.Parallel(2, 64):
                if X[i, j] > 0:
                    T.atomic_max(peak[i], X[i, j])
                    T.atomic_add(total[i], X[i, j])
            T.copy(peak, Out[0, :])
            T.copy(total, Out[1, :])

    x, out = whole((2, 64)) * np.float32([[0], [1]]), np.float32([[np.nan] * 2, [-0.0] * 2])
    tw.compile(kernel, target=gpu)(x, out)
    assert_same(out, np.float32([[np.nan, 3], [0, x[x > 0].sum()]]))
    assert np.signbit(out[1, 0])


def test_threads_that_share_an_iteration_do_not_race_on_a_fragment_in_another_layout(gpu):
    @T.prim_func
    def kernel(X: T.Tensor((2, 1)), W: T.Tensor((1, 1)), Out: T.Tensor((2, 2, 1))):
        with T.Kernel(1, threads=128):
            x, first, second = (T.alloc_fragment((2, 1), "float32") for _ in range(3))
            w = T.alloc_shared((1, 1), "float32")
            T.copy(X, x)
            T.copy(W, w)
            T.gemm(x, w, first, clear_accum=True)
            T.gemm(x, w, second, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
            for i, j in T.Parallel(2, 1):
                x[i, j] += first[i, j]
            for i, j in T.Parallel(2, 1):
                second[i, j] += 1
                x[i, j] += second[i, j]
                first[i, j] += x[i, j]
            T.gemm(x, w, second)
            T.copy(first, Out[0, :, :])
            T.copy(second, Out[1, :, :])

    x, w = whole((2, 1)), whole((1, 1), seed=1)
    assert_same(tw.compile(kernel, -1, target=gpu)(x, w), tw.compile(kernel, -1, target="interpret")(x, w))


@pytest.mark.slow
def test_a_bitonic_sort_loads_only_the_pairs_that_it_compares(gpu):
    @T.prim_func
    def kernel(X: T.Tensor(128), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared(128, "float32")
            T.copy(X, x)
            for stage in T.serial(7):
                for step in T.serial(stage + 1):
                    for i in T.Parallel(128):
                        j, falls = i ^ (1 << (stage - step)), i & (2 << stage) != 0
                        if i < j and (x[i] < x[j] if falls else x[i] > x[j]):
                            x[i], x[j] = x[j], x[i]
            T.copy(x, Y)

    x = whole(128)
    assert_same(tw.compile(kernel, -1, target=gpu)(x), np.sort(x))
