"""Triton's output is known to work on GPUs, so it must work here, and must stop working when it is damaged."""

import re

import pytest
from sim.triton_checks import FIXTURES, check

import tilewright as tw


def fixture(name):
    return (FIXTURES / f"{name}.s").read_text()


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.s")))
def test_it_computes_the_right_result(name):
    assert check(fixture(name)).executed > 0


@pytest.mark.parametrize(
    "name, statement, replacement, error",
    [
        ("matmul_fp16_gfx942", r"s_barrier", "", "race"),
        ("matmul_fp16_gfx942", r"vmcnt\(\d+\)", "vmcnt(9)", "missing wait: v"),
        ("matmul_fp16_gfx942", r"s_waitcnt lgkmcnt\(0\)\n(?=s_barrier)", "", "missing wait before a barrier"),
        ("matmul_fp16_gfx942", r"lgkmcnt\(1\)", "lgkmcnt(2)", "missing wait: v"),
        ("matmul_fp16_gfx942", r"lgkmcnt\(0\)", "lgkmcnt(1)", "missing wait: s"),
        ("matmul_bf16_gfx950", r"s_barrier", "", "race"),
        ("matmul_bf16_gfx950", r"vmcnt\(2\)", "vmcnt(3)", "missing wait: it reads shared memory"),
        ("scans_gfx942", r"(ds_add_u32.*\n.*\n)s_waitcnt.*", r"\1", "missing wait before a barrier"),
        ("attention_gfx950", r"s_barrier", "", "race"),
    ],
)
def test_it_faults_without_its_synchronisation(name, statement, replacement, error):
    with pytest.raises(tw.KernelError, match=rf"^{error}(.|\n)*AMDGCN line \d+"):
        check(re.sub(statement, replacement, fixture(name)))


def test_every_barrier_of_a_reduction_matters():
    source = fixture("softmax_gfx942")
    barriers = list(re.finditer("s_barrier", source))
    assert len(barriers) == 3
    for barrier in barriers:
        with pytest.raises(tw.KernelError, match="race"):
            check(source[: barrier.start()] + source[barrier.end() :])


def test_the_two_architectures_read_float8_differently():
    with pytest.raises(AssertionError, match="not equal"):
        check(fixture("matmul_fp8_gfx942").replace("gfx942", "gfx950"))


def test_a_swizzled_product_has_no_bank_conflicts():
    statistics = check(fixture("matmul_bf16_gfx950"), m=64, n=64, k=64)
    assert statistics.executed_by_opcode["v_mfma_f32_32x32x16_bf16"] == 64**3 // (32 * 32 * 16)
    assert statistics.bank_conflicts == 0
