"""MFMA, and the pipelines that feed it."""

import itertools

import numpy as np
import pytest
from gpus import check, executed, figures, product, remarks, simulate
from helpers import assert_same, noise, whole

import tilewright as tw
import tilewright.language as T

E4, E5, E4Z, E5Z = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"
BOTH = pytest.mark.parametrize("amd", ["sim:gfx942", "sim:gfx950"])
UNSTEERED = tw.Schedule(instruction_order="llvm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtypes", "depth", "flip", "instruction"),
    [
        ("gfx942", ("bfloat16",) * 2, 32, False, "f32_16x16x16_bf16"),
        ("gfx942", ("float32",) * 2, 16, False, "f32_16x16x4_f32"),
        ("gfx942", ("tfloat32",) * 2, 16, True, "f32_16x16x8_xf32"),
        ("gfx942", ("int8",) * 2, 64, False, "i32_16x16x32_i8"),
        ("gfx942", (E4Z, E5Z), 64, True, "f32_16x16x32_bf8_fp8"),
        ("gfx942", (E4, E5), 32, False, "f32_16x16x16_f16"),
        ("gfx950", ("bfloat16",) * 2, 64, False, "f32_16x16x32_bf16"),
        ("gfx950", ("float16",) * 2, 16, True, "f32_16x16x16_f16"),
        ("gfx950", ("tfloat32",) * 2, 16, True, "f32_16x16x4_f32"),
        ("gfx950", ("int8",) * 2, 64, False, "i32_16x16x64_i8"),
        ("gfx950", (E5, E4), 64, False, "f32_16x16x32_fp8_bf8"),
        ("gfx950", (E4, E5), 128, False, "f32_16x16x128_f8f6f4"),
        ("gfx950", (E4Z, E4Z), 32, True, "f32_16x16x32_f16"),
    ],
)
def test_each_type_has_its_instruction(architecture, dtypes, depth, flip, instruction):
    total = "int32" if "int" in dtypes[0] else "float32"
    options = {"tile": (64, 64, depth), "dtypes": dtypes, "total": total, "flips": (False, flip)}
    kernel, statistics = check(f"sim:{architecture}", (64, 64, 3 * depth), schedule=UNSTEERED, **options)
    assert executed(statistics, f"v_mfma_{instruction}") == executed(statistics, "v_mfma") > 0
    assert remarks(kernel, "gemm")[0].startswith(f"v_mfma_{instruction} on")


def test_float32_keeps_its_precision_unless_tf32_is_allowed():
    (a, b), program = noise((2, 32, 32)), product(32, 32, 32, (32, 32, 16), ("float32",) * 2)
    kernels = (tw.compile(program, -1, target="sim:gfx942", schedule=tw.Schedule(tf32=tf32)) for tf32 in (False, True))
    exact, rounded = (abs(kernel(a, b) - a.astype(float) @ b).max() for kernel in kernels)
    assert exact < 1e-5 < rounded < 5e-2


@BOTH
@pytest.mark.parametrize("flips", [*itertools.product([False, True], repeat=2)])
def test_either_operand_may_be_transposed_with_wide_accesses_and_no_conflicts(amd, flips):
    options = {"tile": (128, 128, 32), "threads": 256, "flips": flips, "schedule": UNSTEERED}
    _, statistics = check(amd, (120, 104, 136), **options)
    assert statistics.bank_conflicts == 0
    assert executed(statistics, "buffer_load_dwordx4") == executed(statistics, "(buffer|global)_load")
    assert executed(statistics, "ds_read_(b128|b64_tr)") == executed(statistics, "ds_read")
    assert bool(executed(statistics, "ds_write")) == (amd == "sim:gfx942")


def test_bytes_are_transposed_with_two_permutations_a_word():
    options = {"tile": (64, 128, 64), "dtypes": ("int8",) * 2, "total": "int32", "stages": 2, "schedule": UNSTEERED}
    kernel, statistics = check("sim:gfx942", (64, 128, 256), **options)
    assert figures(kernel)["main_loop"]["valu"] <= 2 * (64 * 128 // 4 // 128) + 2
    assert statistics.bank_conflicts == 0


@pytest.mark.parametrize(("stages", "copies", "barriers"), [(1, 1, 2), (2, 1, 2), (3, 2, 1), (6, 2, 1)])
def test_one_stage_is_in_registers(stages, copies, barriers):
    kernel, statistics = check("sim:gfx942", (64, 64, 16 * 32), stages=stages, schedule=UNSTEERED)
    assert figures(kernel)["shared_bytes"] == copies * 2 * 64 * 32 * 2
    assert executed(statistics, "s_barrier") // 2 in range(16 * barriers, 16 * barriers + 3)


@pytest.mark.slow
def test_more_loads_in_flight_than_the_counter_holds():
    kernel, _ = check("sim:gfx942", (64, 64, 131), tile=(64, 64, 64), flips=(False, True), threads=64, stages=2)
    assert figures(kernel)["main_loop"]["vmem_read"] > 64


def test_direct_loads_stay_in_flight_across_barriers():
    kernel, statistics = check("sim:gfx950", (64, 64, 6 * 32), stages=4, threads=256)
    lines = kernel.get_kernel_source().splitlines()
    waits = [lines[line - 1] for line, count in statistics.executed_by_line.items() if count == 6 * 4]
    assert [line.split()[1] for line in waits if "vmcnt" in line] == ["vmcnt(4)"]


@pytest.mark.parametrize(("depth", "way"), [(96, "go straight there"), (92, "in registers")])
def test_rows_that_do_not_start_on_16_bytes_go_through_registers(depth, way):
    kernel, _ = check("sim:gfx950", (64, 64, depth), schedule=UNSTEERED)
    assert way in remarks(kernel, "stages")[0]


@pytest.mark.parametrize(("amd", "stages"), [("gfx942", 2), ("gfx950", 3)])
def test_stages_that_exceed_the_lds_are_given_up_and_reported(amd, stages):
    program = product(128, 256, 512, (128, 256, 64), threads=512, stages=4)
    kernel = tw.compile(program, -1, target=f"hip:{amd}", schedule=UNSTEERED)
    assert f"4 stages do not fit in shared memory, so at most {stages} are used" in remarks(kernel, "stages")
    assert figures(kernel)["shared_bytes"] == 48 * 1024 * (1 if amd == "gfx942" else 3)


@pytest.mark.slow
def test_an_accumulator_too_large_for_the_vgprs_takes_agprs(monkeypatch):
    monkeypatch.setattr("tilewright.targets.gpu.block_size.uses_threads", lambda _: True)  # It then keeps its size.
    kernel, _ = check("sim:gfx942", (256, 256, 64), tile=(256, 256, 16), threads=256, stages=2)
    assert figures(kernel)["agprs"] > 0 == figures(kernel)["spilled_bytes"]


@BOTH
@pytest.mark.parametrize("stages", [2, 3])
def test_a_pipeline_restarts_with_any_trip_count_and_may_skip_or_break(amd, stages):
    @T.prim_func
    def kernel(X: T.Tensor((6, 16, 32)), Out: T.Tensor((6, 16, 32))):
        with T.Kernel(1):
            x, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            for count in range(6):
                T.clear(total)
                for k in T.Pipelined(count, num_stages=stages):
                    T.copy(X[k, :, :], x)
                    if x[0, 0] == 1:
                        continue
                    for i, j in T.Parallel(16, 32):
                        total[i, j] += x[15 - i, j]
                    if k == 3:
                        break
                T.copy(total, Out[count, :, :])

    x = whole((6, 16, 32))
    x[:, 0, 0] = np.arange(6)
    compiled, counted = tw.compile(kernel, -1, target=amd), np.tri(6, k=-1, dtype="f") * [1, 0, 1, 1, 0, 0]
    assert_same(compiled(x), np.einsum("ck,kij->cij", counted, x[:, ::-1]).astype("f"))
    assert remarks(compiled, "pipelined")


@pytest.mark.parametrize("stages", [2, 3])
def test_tiles_that_are_filled_in_parts_or_under_conditions(stages):
    @T.prim_func
    def kernel(X: T.Tensor((5, 2, 128)), Keep: T.Tensor(5, "int32"), Out: T.Tensor(256)):
        with T.Kernel(1):
            halves, backed = T.alloc_shared(256, "float32"), T.alloc_shared(128, "float32")
            total = T.alloc_fragment(256, "float32")
            T.clear(total)
            for k in T.Pipelined(5, num_stages=stages):
                T.copy(X[k, 1, :], halves[:128])
                T.copy(X[k, 0, :], halves[128:])
                T.fill(backed, 7)
                if Keep[k] != 0:
                    T.copy(X[k, 0, :], backed)
                for i in T.Parallel(256):
                    total[i] += halves[255 - i] * backed[i // 2]
            T.copy(total, Out)

    x, keep = whole((5, 2, 128)), np.array([1, 0, 0, 1, 0], np.int32)
    compiled = tw.compile(kernel, -1, target="sim:gfx942")
    expected = x[:, ::-1].reshape(5, 256)[:, ::-1] * np.where(keep[:, None], x[:, 0], 7).repeat(2, 1)
    assert_same(compiled(x, keep), expected.sum(0))
    assert "backed, halves" in remarks(compiled, "pipelined")[0]


@BOTH
def test_a_tile_that_is_read_both_ways_still_has_wide_reads(amd):
    @T.prim_func
    def kernel(X: T.Tensor((64, 64), "float16"), Out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            x, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            T.gemm(x, x, acc, clear_accum=True)
            T.copy(acc, Out)

    x = whole((64, 64), "float16")
    found, statistics = simulate(tw.compile(kernel, -1, target=amd), x)
    assert_same(found, x.astype("f") @ x.astype("f"))
    assert not executed(statistics, "ds_read_u16")
