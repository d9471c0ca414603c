"""The host's side of a GPU call: variants, launches and records."""

import numpy as np
import pytest
from gpus import executed, product, simulate
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T

HOPPER = "sim:sm_90a"


def test_each_call_gets_the_variant_that_its_sizes_and_addresses_allow():
    kernel = tw.compile(product(*T.dynamic("m, n, k"), flips=(False, True)), -1, target=HOPPER)
    for m, k, offset, copies in ((70, 40, 0, 2), (3, 40, 0, 2), (70, 40, 1, 1), (70, 0, 0, 0)):
        a, b = whole(m * k + 1, "float16")[offset:][: m * k].reshape(m, k), whole((16, k), "float16", 1)
        c, statistics = simulate(kernel, a, b)
        assert_same(c, a.astype("f") @ b.T.astype("f"))
        assert executed(statistics, "cp.async.bulk.tensor.*mbarrier") == copies * -(-m // 64) * -(-k // 32)
    assert len(kernel._executable._programs) == 3


def test_no_variant_is_compiled_for_what_was_never_assumed():
    """Rows of whole vectors need nothing of the other sizes, nor does the stride of an axis with one element matter."""
    n, m, step = T.dynamic("n, m, step")

    @T.prim_func
    def kernel(X: T.StridedTensor((1, m, 64), (step, 64, 1)), Bias: T.Tensor((n,)), Out: T.Tensor((2, m, 64))):
        T.annotate_unaligned(Bias)
        with T.Kernel(2, m) as (copy, row):
            for j in T.Parallel(64):
                Out[copy, row, j] = X[0, row, j] + Bias[j]

    compiled = tw.compile(kernel, -1, target=HOPPER)
    for x, bias in ((whole((1, 4, 64)), whole(64)), (whole((3, 64))[None], whole(64)[1:-2])):
        assert_same(compiled(x, bias), np.repeat(x + np.pad(bias, (0, 64 - len(bias))), 2, 0))
    assert len(compiled._executable._programs) == 1


def test_strides_are_hoped_to_end_in_one():
    @T.prim_func
    def kernel(X: T.StridedTensor((8, 64), T.dynamic("down, across")), Out: T.Tensor((8, 64))):
        with T.Kernel(1):
            T.copy(X, Out)

    compiled, x = tw.compile(kernel, -1, target=HOPPER), whole((64, 128))
    for view, is_wide in ((x[::2, :64][:8], True), (x[:8, ::2], False), (np.broadcast_to(x[0, :64], (8, 64)), False)):
        found, statistics = simulate(compiled, view)
        assert_same(found, view)
        assert bool(executed(statistics, "ld.global.*v4")) == is_wide


def test_a_grid_may_be_long_on_any_axis_but_not_past_the_hardwares_limit():
    @T.prim_func
    def kernel(rows: T.int32, columns: T.int32, Out: T.Tensor(1)):
        with T.Kernel(columns, rows) as (bx, by):
            Out[bx + by] = 1

    compiled, out = tw.compile(kernel, target=HOPPER), np.zeros(1, "f")
    compiled(-1, -1, out)
    with pytest.raises(tw.DeviceError, match="at most 2,147,483,647 blocks on a GPU, and this one has 4,294,967,296"):
        compiled(2**16, 2**16, out)
    assert not out.any()


def test_prints_that_do_not_fit_are_dropped_with_a_note(capsys, monkeypatch):
    for module in ("runtime.gpu.host", "targets.gpu.emitter"):
        monkeypatch.setattr(f"tilewright.{module}.RECORD_WORDS", 9)

    @T.prim_func
    def kernel(X: T.Tensor(5, "int8")):
        with T.Kernel(1, threads=5):
            T.print(X[T.get_thread_binding()])

    tw.compile(kernel, target=HOPPER)(np.arange(-1, 4, dtype=np.int8))
    *lines, note = capsys.readouterr().out.splitlines()
    assert lines == ["-1", "0", "1"] and "more was printed" in note


@pytest.mark.parametrize(
    ("reach", "view", "blocks"), [(0, "same", 4), (1, "same", 1), (0, "beside", 4), (0, "shifted", 1)]
)
def test_blocks_take_turns_only_if_an_overlap_may_matter(reach, view, blocks):
    matrix = T.StridedTensor((4, 64), (128, 1))

    @T.prim_func
    def kernel(X: matrix, Y: matrix, Out: matrix):
        with T.Kernel(4, threads=32) as b:
            for i in T.Parallel(64):
                Out[b, i] = X[b - reach, i] + Y[b, i]

    def call(target):
        memory = whole((5, 128))
        x, out = memory[:4, :64], {"same": memory[:4, :64], "beside": memory[:4, 64:], "shifted": memory[1:, :64]}[view]
        return memory, tw.compile(kernel, target=target), (x, x, out)

    (expected, on_cpu, cpu_args), (found, on_gpu, gpu_args) = call("cpu"), call(HOPPER)
    on_cpu(*cpu_args)
    _, statistics = simulate(on_gpu, *gpu_args)
    assert_same(found, expected)
    assert executed(statistics, "ret") == blocks


def test_a_tensor_must_be_aligned_for_its_widest_view():
    @T.prim_func
    def words(X: T.Tensor(256, "uint8"), Y: T.Tensor(64, "int32")):
        with T.Kernel(1):
            T.copy(T.view(X, (64,), "int32"), Y)

    kernel, x = tw.compile(words, -1, target="sim:sm_80"), np.arange(300).astype("uint8")
    assert kernel(x[4:260]).tolist() == x[4:260].view("int32").tolist()
    with pytest.raises(tw.ArgumentError, match="`X`: expected elements aligned to their size, 4,"):
        kernel(x[1:257])
