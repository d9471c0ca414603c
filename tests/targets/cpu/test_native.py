"""What only native code can get wrong."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
from guard_pages import against_a_guard_page
from helpers import assert_same, run_script, whole
from programs import add, attention, matmul

import tilewright as tw
import tilewright.language as T
from tilewright.targets.cpu.isa import instruction_sets


@T.prim_func
def wild(A: T.Tensor(37, "float16"), where: T.Tensor(37, "int32"), Out: T.Tensor(37, "float16")):
    with T.Kernel(1):
        tile = T.alloc_shared(37, "float16")
        T.copy(A[-5 + where[0]], tile)
        for i in T.Parallel(37):
            tile[where[i] * 4096] = 0
        for i in T.Parallel(37):
            Out[i] = tile[i] + A[where[i] - 2] + tile[where[i] * 4096 - 1]


@pytest.mark.parametrize(
    ("func", "shapes", "dtype"),
    [
        (add(77, "float16"), [77] * 3, "float16"),
        (matmul(35, 37, 39), [(35, 39), (39, 37), (35, 37)], "float32"),
        (matmul(35, 37, 39, flip_a=True, flip_b=True), [(39, 35), (37, 39), (35, 37)], "float32"),
        (attention(1, 21, 10), [(1, 21, 10)] * 4, "float32"),
    ],
)
def test_no_access_leaves_its_tensor(native, func, shapes, dtype):
    arrays = [whole(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    kernel, expected = tw.compile(func, target=native), tw.compile(func, -1, target="interpret")(*arrays[:-1])
    for at_end in (False, True):
        guarded = [against_a_guard_page(array, at_end) for array in arrays]
        kernel(*guarded)
        np.testing.assert_allclose(guarded[-1], expected, atol=1e-4)


def test_wild_indices_are_guarded_in_tiles_too(native):
    where = np.array(
        [0, *np.random.default_rng(0).integers(40, 2**31, 18), *range(-(2**31), 0, 2**27), -1, 39], np.int32
    )
    for at_end in (False, True):
        arrays = [against_a_guard_page(x, at_end) for x in (np.ones(37, "e"), where, np.zeros(37, "e"))]
        tw.compile(wild, target=native)(*arrays)
        assert arrays[-1].tolist() == [0] * 5 + [1] * 32


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "int8"), ("float32", "bfloat16"), ("int64", "int32")])
def test_a_narrowing_store_of_one_last_lane_writes_one_element(native, wide, narrow):
    @T.prim_func
    def kernel(A: T.Tensor((2, 17), wide), Out: T.StridedTensor((2, 17), (24, 1), narrow)):
        with T.Kernel(1):
            T.copy(A, Out)

    memory = np.ones((2, 24), narrow)
    tw.compile(kernel, target=native)(np.zeros((2, 17), wide), memory[:, :17])
    assert memory.tolist() == [[0] * 17 + [1] * 7] * 2


@pytest.mark.parametrize("shape", [(2**31 + 200,), (3, 2**30)])
def test_offsets_above_two_to_the_31(target, shape):
    last = np.prod(shape) - 128

    @T.prim_func
    def kernel(A: T.Tensor(shape, "int8"), half: T.Tensor(1, "int32")):
        with T.Kernel(2) as b:
            for i in T.Parallel(64):
                flat = (b + 1) * 64 + i + (int(last) - 64) // 2 * 2
                if len(shape) == 1:
                    A[half[0] * 2 + b * 64 + i] += 1
                    A[flat] += i
                else:
                    A[flat // shape[1], flat % shape[1]] = i + 1

    a = np.zeros(shape, np.int8)  # Pages that are never touched cost nothing.
    tw.compile(kernel, target=target)(a, np.array([last // 2], np.int32))
    assert a.reshape(-1)[-129:].tolist() == [0, *range(1, 65), *range(1, 65)]


def test_tiles_may_be_larger_than_any_stack(native):
    a, b = whole((1500, 40)), whole((40, 1500))
    assert_same(tw.compile(matmul(1500, 1500, 40, (2048, 2048, 64)), -1, target=native)(a, b), a @ b)


@pytest.mark.parametrize(
    ("name", "multiply_add", "stack"),
    [
        ("avx512", r"vfmadd\w+\s.*%zmm", "%rsp"),
        ("avx2", r"vfmadd\w+\s.*%ymm", "%rsp"),
        ("neon", r"fmla\s.*\.s\[", r"\[sp"),
    ],
)
def test_each_micro_kernel_keeps_its_sums_in_full_width_registers(name, multiply_add, stack):
    kernel = tw.compile(matmul(256, 256, 256, (128, 128, 32), "float16"), -1, target=f"cpu:{name}")
    routines = re.findall(r"^_?product_.*?ret", kernel.get_kernel_source(), re.MULTILINE | re.DOTALL)
    assert routines
    for routine in routines:
        steps = list(re.finditer(multiply_add, routine))
        assert len(steps) >= 40 and not re.search(stack, routine[steps[0].start() : steps[-1].end()])
    a = whole((256, 256), "float16")
    if instruction_sets()[name].runs_here:
        assert_same(kernel(a, a), a.astype("f") @ a.astype("f"))
    else:
        with pytest.raises(tw.DeviceError, match=f"cannot run {name}"):
            kernel(a, a)


def test_each_stage_can_be_read():
    kernel = tw.compile(matmul(64, 64, 64))
    assert "acc, float32)" in kernel.get_kernel_source(stage="tile")
    assert "@llvm.fma" in kernel.get_kernel_source(stage="llvm")
    assert copy.deepcopy(kernel) is kernel
    assert b"tilewright_entry" in kernel.get_binary()
    assert re.search(r"line \d+: for step in .*\n.*\n +merged: 4 steps", str(kernel.explain()))
    with pytest.raises(tw.ArgumentError, match="asm, llvm, tile"):
        kernel.get_kernel_source(stage="c")


@pytest.mark.slow
def test_code_does_not_depend_on_what_was_compiled_before(tmp_path):
    script = """
        import hashlib, sys
        sys.path.insert(0, {tests!r})
        import tilewright as tw, tilewright.language as T
        from programs import attention, matmul

        makers = [lambda: attention(2, 45, T.dynamic("k") * 0 + 24), lambda: matmul(*T.dynamic("m n k"))][::{step}]
        print(sorted(hashlib.sha256(tw.compile(make()).get_binary()).hexdigest() for make in makers))
    """
    first, second = (run_script(tmp_path, script.format(tests=str(Path(__file__).parents[2]), step=s)) for s in (1, -1))
    assert first == second


def test_lanes_that_cancel_or_address_nothing(run):
    @T.prim_func
    def kernel(Empty: T.Tensor((5, 0)), Where: T.Tensor(20, "int32"), limit: T.int64, Out: T.Tensor(20)):
        with T.Kernel(1):
            for i in T.Parallel(20):
                p = Where[i]
                Out[i] = Empty[i, limit] + (T.int64(Where[p]) + i < T.int64(Where[p]) + limit)

    assert run(kernel, np.zeros((5, 0), "f"), np.arange(20, dtype=np.int32), 3).tolist() == [1] * 3 + [0] * 17


@pytest.mark.parametrize(("rows", "is_direct"), [(32, True), (2, False)])
def test_blocks_that_write_the_same_results_share_no_partial_sum(rows, is_direct):
    @T.prim_func
    def kernel(A: T.Tensor((rows, 256)), B: T.Tensor((256, 72)), C: T.Tensor((rows, 72))):
        with T.Kernel(2) as bx:
            a, b = T.alloc_shared((rows, 256), "float32"), T.alloc_shared((256, 64), "float32")
            acc, column = T.alloc_fragment((rows, 64), "float32"), T.min(bx * 64, 8)
            T.copy(A, a)
            T.copy(B[0, column], b)
            T.gemm(a, b, acc, clear_accum=True)
            T.copy(acc, C[0, column])

    a, b, compiled = whole((rows, 256)), whole((256, 72), seed=1), tw.compile(kernel, -1, target="cpu")
    assert_same(compiled(a, b), a @ b)
    assert any(remark.kind == "in place" and "C" in remark.text for remark in compiled.explain().remarks) == is_direct


@pytest.mark.parametrize("rows", [1, 50])
def test_a_right_operand_that_is_a_panel_already_is_not_copied(native, rows):
    width = 64 if native == "cpu:avx512" else 16

    @T.prim_func
    def kernel(A: T.Tensor((rows, 70)), B: T.Tensor((3, 70, width)), C: T.Tensor((rows, 3 * width))):
        with T.Kernel(3) as bx:
            a, b = T.alloc_shared((rows, 70), "float32"), T.alloc_shared((70, width), "float32")
            acc = T.alloc_fragment((rows, width), "float32")
            T.copy(A, a)
            T.copy(B[bx, 0, 0], b)
            T.gemm(a, b, acc, clear_accum=True)
            T.copy(acc, C[0, bx * width])

    a, b, compiled = whole((rows, 70)), whole((3, 70, width), seed=1), tw.compile(kernel, -1, target=native)
    assert_same(compiled(a, b), np.hstack(a @ b))
    assert "where it lies" in str(compiled.explain()) and "B is copied" not in str(compiled.explain())
