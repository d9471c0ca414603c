"""Matrix instructions, and the copies that feed them."""

import itertools

import numpy as np
import pytest
from gpus import check, executed, figures, product, remarks, simulate
from helpers import assert_same, noise, slow, whole

import tilewright as tw
import tilewright.language as T

E4, E5 = "float8_e4m3fn", "float8_e5m2"
FLIPS = list(itertools.product([False, True], repeat=2))


@pytest.mark.parametrize(
    ("architecture", "dtypes", "flip", "instruction"),
    [
        ("sm_80", ("bfloat16",) * 2, False, r"mma.*m16n8k16.*bf16"),
        ("sm_80", ("float32",) * 2, False, r"mma.*m16n8k8.*tf32"),
        ("sm_80", ("int8",) * 2, False, r"mma.*m16n8k32.*s8"),
        ("sm_86", ("uint8",) * 2, True, r"mma.*m16n8k32.*u8"),
        ("sm_86", (E4, E5), True, r"mma.*m16n8k16.*f16"),
        ("sm_89", (E4, E5), False, r"mma.*m16n8k32.*e4m3.e5m2"),
        ("sm_120", (E5, E5), True, r"mma.*m16n8k32.*e5m2.e5m2"),
        ("sm_90a", ("bfloat16",) * 2, False, r"wgmma.*m64n64k16.*bf16"),
        ("sm_90a", ("float32",) * 2, True, r"wgmma.*m64n64k8.*tf32"),
        ("sm_90a", ("int8",) * 2, True, r"wgmma.*m64n64k32.*s8"),
        ("sm_90a", (E5, E4), True, r"wgmma.*m64n64k32.*e5m2.e4m3"),
        ("sm_90a", ("int8",) * 2, False, r"wgmma.*m64n64k32.*s8"),
    ],
)
def test_each_type_has_its_instruction(architecture, dtypes, flip, instruction):
    options = {"dtypes": dtypes, "total": "int32" if "int" in dtypes[0] else "float32", "flips": (False, flip)}
    kernel, statistics = check(f"sim:{architecture}", (64, 64, 96), schedule=tw.Schedule(tf32=True), **options)
    assert executed(statistics, instruction) and not executed(statistics, "fma")
    assert figures(kernel)["spilled_bytes"] == 0


@pytest.mark.parametrize(
    ("tile", "threads", "dtypes", "flips", "how"),
    [
        slow((128, 256, 128), 256, (E4, E5), (False, False), "left operand"),
        slow((128, 48, 64), 256, ("int8",) * 2, (False, False), "another tile"),
        slow((16, 64, 64), 128, ("uint8",) * 2, (False, False), "left operand"),
        slow((64, 32, 32), 128, (E5, E5), (False, False), "another tile"),
        slow((128, 64, 64), 256, ("int8",) * 2, (True, False), "another tile"),
        slow((64, 192, 96), 384, ("int8",) * 2, (False, False), "left operand"),
    ],
)
def test_bytes_that_are_stored_k_by_n_reach_wgmma(tile, threads, dtypes, flips, how):
    options = {"dtypes": dtypes, "total": "int32" if "int" in dtypes[0] else "float32", "flips": flips}
    kernel, statistics = check("sim:sm_90a", (144, 208, 272), tile=tile, threads=threads, **options)
    assert [how in text for text in remarks(kernel, "transposed") if "wgmma" in text] == [True]
    assert executed(statistics, "wgmma.mma") and executed(statistics, "ldmatrix.*trans")
    assert figures(kernel)["spilled_bytes"] == 0
    assert how == "another tile" or not statistics.bank_conflicts


def test_tfloat32_tiles_need_no_schedule():
    kernel = tw.compile(product(16, 8, 8, (16, 8, 8), ("tfloat32",) * 2, threads=32), -1, target="sim:sm_80")
    a, b = whole((16, 8)), whole((8, 8), seed=1)
    c, statistics = simulate(kernel, a, b)
    assert_same(c, a @ b)
    assert executed(statistics, "mma.*tf32") == 1


def test_float32_keeps_its_precision_unless_tf32_is_allowed():
    a, b = noise((2, 32, 32))
    program, exact = product(32, 32, 32, (32, 32, 16), ("float32",) * 2), a.astype(float) @ b
    errors = [
        abs(tw.compile(program, -1, target="sim:sm_80", schedule=tw.Schedule(tf32=t))(a, b) - exact).max()
        for t in (False, True)
    ]
    assert errors[0] < 1e-5 < errors[1] < 3e-2


@pytest.mark.parametrize("flips", FLIPS)
def test_either_operand_may_be_transposed_with_no_plain_loads_and_no_conflicts(nvidia, flips):
    _, statistics = check(nvidia, (120, 56, 72), flips=flips, schedule=tw.Schedule(tma_stores=False))
    assert not executed(statistics, r"ld\.(shared|global)") and statistics.bank_conflicts == 0
    assert executed(statistics, "wgmma.mma" if "90a" in nvidia else "ldmatrix")


@pytest.mark.parametrize(
    ("tile", "threads", "flips", "columns"),
    [
        ((128, 256, 16), 256, FLIPS[0], 256),
        ((64, 128, 64), 256, FLIPS[2], 64),
        ((64, 24, 128), 128, FLIPS[1], 24),
        pytest.param((64, 48, 16), 128, FLIPS[0], 48, marks=pytest.mark.slow),
        pytest.param((192, 96, 32), 384, FLIPS[2], 96, marks=pytest.mark.slow),
        pytest.param((512, 16, 16), 256, FLIPS[1], 16, marks=pytest.mark.slow),
        pytest.param((64, 384, 16), 128, FLIPS[3], 192, marks=pytest.mark.slow),
    ],
)
def test_warp_groups_with_every_swizzle(tile, threads, flips, columns):
    kernel, statistics = check("sim:sm_90a", (*tile[:2], 3 * tile[2]), tile=tile, threads=threads, flips=flips)
    assert executed(statistics, rf"wgmma.*m64n{columns}k16") and executed(statistics, "cp.async.bulk.tensor")
    assert kernel.get_kernel_source().count(".param .align 128") == kernel.get_kernel_source().count("[128]")
    assert remarks(kernel, "overlapped") and "wgmma.wait_group.sync.aligned 1;" in kernel.get_kernel_source()


@pytest.mark.parametrize(("depth", "copy"), [(96, "cp.async.bulk.tensor"), (92, "cp.async.ca"), (91, "ld.global")])
def test_copies_fall_back_as_alignment_goes(depth, copy):
    kernel, statistics = check("sim:sm_90a", (64, 64, depth), flips=FLIPS[1], schedule=tw.Schedule(tma_stores=False))
    ways = {way for way in ("cp.async.bulk.tensor", "cp.async.ca", "ld.global") if executed(statistics, way)}
    assert ways == {copy} and executed(statistics, "wgmma.mma")
    assert ("rows do not start on 16 bytes" in remarks(kernel, "copy")[0]) == (depth != 96)


@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_restarts_with_any_trip_count_and_may_break(nvidia, stages):
    @T.prim_func
    def kernel(X: T.Tensor((6, 16, 32)), Scale: T.Tensor((6, 32)), Out: T.Tensor((6, 16, 32))):
        with T.Kernel(1):
            x, scale, total = (
                T.alloc_shared((16, 32), "float32"),
                T.alloc_shared(32, "float32"),
                T.alloc_fragment((16, 32), "float32"),
            )
            for count in range(6):
                T.clear(total)
                for k in T.Pipelined(count, num_stages=stages):
                    T.copy(X[k, :, :], x)
                    T.copy(Scale[k, :], scale)
                    for i, j in T.Parallel(16, 32):
                        total[i, j] += x[15 - i, j] * scale[j]
                    if k == 3:
                        break
                T.copy(total, Out[count, :, :])

    x, scale = whole((6, 16, 32)), whole((6, 32), seed=1)
    found, statistics = simulate(tw.compile(kernel, -1, target=nvidia), x, scale)
    assert_same(found, [(x[:, ::-1] * scale[:, None])[: min(count, 4)].sum(0) for count in range(6)])
    assert executed(statistics, "cp.async.c") and bool(executed(statistics, "cp.async.bulk")) == ("90a" in nvidia)


def test_the_quickstarts_tile_spills_nothing(nvidia):
    kernel = tw.compile(
        product(4096, 4096, 4096, (128, 128, 32), total="float16"), -1, target=nvidia.replace("sim", "cuda")
    )
    found = figures(kernel)
    assert (found["spilled_bytes"], found["resident_blocks"]) == (0, 2)
    assert found["occupancy"] == (16 if "90a" in nvidia else 8) / 64


@pytest.mark.parametrize(("threads", "columns"), [(512, 128), pytest.param(1024, 64, marks=pytest.mark.slow)])
def test_a_large_block_gets_instructions_that_fit_its_threads_registers(threads, columns, monkeypatch):
    monkeypatch.setattr("tilewright.targets.gpu.block_size.uses_threads", lambda _: True)  # It then keeps its size.
    kernel = tw.compile(product(256, 256, 16, (256, 256, 16), threads=threads), -1, target="cuda:sm_90a")
    assert f"m64n{columns}k16" in kernel.get_kernel_source() and kernel.get_binary().startswith(b"\x7fELF")


def test_an_iteration_that_skips_its_tiles_still_keeps_up_with_the_copy_engine():
    @T.prim_func
    def kernel(Wanted: T.Tensor(16, "int32"), X: T.Tensor((16, 32, 32)), Out: T.Tensor((32, 32))):
        with T.Kernel(1):
            x, total = T.alloc_shared((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(16, num_stages=2):
                if Wanted[k] > 0:
                    T.copy(X[k, :, :], x)
                    for i, j in T.Parallel(32, 32):
                        total[i, j] += x[31 - i, j]
                    T.sync_threads()
            T.copy(total, Out)

    x, wanted = whole((16, 32, 32)), np.eye(16, dtype=np.int32)[-1]
    found, statistics = simulate(tw.compile(kernel, -1, target="sim:sm_90a"), wanted, x)
    assert_same(found, x[-1, ::-1])
    # The simulator's warps run in step, so only the count shows that none can fall behind.
    assert executed(statistics, "cp.async.bulk") and executed(statistics, "bar.sync") >= 16 * 4


def test_a_pipeline_does_not_wait_for_a_thread_that_failed_an_assertion():
    @T.prim_func
    def kernel(Counts: T.Tensor(128, "int32"), X: T.Tensor((4, 8, 32)), Out: T.Tensor((4, 8, 32))):
        with T.Kernel(1):
            assert Counts[T.get_thread_binding()] > 0, "a count is empty"
            x = T.alloc_shared((8, 32), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k, :, :], x)
                for i, j in T.Parallel(8, 32):
                    Out[k, i, j] = x[7 - i, j]

    with pytest.raises(tw.KernelError, match="a count is empty"):
        tw.compile(kernel, -1, target="sim:sm_90a")(np.arange(128, dtype=np.int32), whole((4, 8, 32)))


@pytest.mark.slow
def test_more_tensor_maps_than_4_kb_of_parameters_hold():
    @T.prim_func
    def kernel(X: T.Tensor((2, 256, 16)), Out: T.Tensor((2, 36, 8))):
        with T.Kernel(1):
            for n, shape in enumerate(itertools.product(range(8, 152, 8), (8, 16))):
                x = T.alloc_shared(shape, "float32")
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(X[k, 0, 0], x)
                    for i in T.Parallel(8):
                        Out[k, n, i] = x[i, 7 - i]

    compiled, x = tw.compile(kernel, -1, target="sim:sm_90a"), whole((2, 256, 16))
    assert_same(compiled(x), x[:, None, range(8), range(7, -1, -1)].repeat(36, 1))
    assert compiled.get_kernel_source().count("[128]") == 36 and compiled.get_binary().startswith(b"\x7fELF")
