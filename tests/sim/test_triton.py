"""Triton's output is known to work on GPUs, so it must work here, and must stop working when it is damaged."""

import re

import pytest
from sim.triton_checks import FIXTURES, check

import tilewright as tw


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.ptx")))
def test_it_computes_the_right_result(name):
    assert check((FIXTURES / f"{name}.ptx").read_text()).executed > 0


@pytest.mark.parametrize(
    "name, statement, replacement, error",
    [
        ("matmul_fp16_sm80", r"bar.sync 0;", "", "race"),
        ("matmul_fp16_sm80", r"cp.async.wait_group \d;", "", "missing wait"),
        ("matmul_fp16_sm80", r"cp.async.wait_group 2;", "cp.async.wait_group 3;", "missing wait"),
        ("matmul_fp16_sm80", r"cp.async.commit_group;", "", "missing wait"),
        ("attention_sm90", r"fence.proxy.async.*;", "", "missing proxy fence"),
        ("attention_sm90", r"wgmma.fence.*;", "", "missing wgmma.fence"),
        ("attention_sm90", r"wgmma.wait_group.*;", "", "missing wait: %r"),
        ("matmul_bf16_sm90", r"wgmma.wait_group.sync.aligned 1;", "", "missing wait: it writes"),
        ("matmul_tma_sm90", r"@!complete bra.*;", "", "missing wait: it reads"),
        ("matmul_tma_sm90", r".*mbarrier.arrive.expect_tx.*;", "", "deadlock"),
        ("matmul_tma_sm90", r"fence.proxy.async.*;", "", "missing proxy fence"),
        ("matmul_tma_sm90", r"cp.async.bulk.wait_group.*;", "", "missing wait: the block ends"),
        ("convolution_sm90", r"@!complete bra.*;", "", "missing wait: it reads"),
        ("sum_tiles_sm90", r"fence.proxy.async.*;", "", "missing proxy fence: it writes .* read at"),
        ("matmul_specialised_sm90", r".*mbarrier.arrive.shared.*;", "", "deadlock"),
        ("matmul_specialised_sm90", r"bar.sync [23], 128;", "", "race"),
    ],
)
def test_it_faults_without_its_synchronisation(name, statement, replacement, error):
    source = (FIXTURES / f"{name}.ptx").read_text()
    with pytest.raises(tw.KernelError, match=rf"^{error}(.|\n)*PTX line \d+"):
        check(re.sub(statement, replacement, source))


@pytest.mark.parametrize("steps, pads, taps", [((1, 1), (0, 0), (1, 1)), ((3, 2), (0, 3), (2, 3))])
def test_im2col_loads_make_a_convolution_of_any_shape(steps, pads, taps):
    check((FIXTURES / "convolution_sm90.ptx").read_text(), steps=steps, pads=pads, taps=taps)


def test_every_barrier_of_a_reduction_matters():
    source = (FIXTURES / "softmax_sm80.ptx").read_text()
    barriers = list(re.finditer("bar.sync 0;", source))
    assert len(barriers) == 3
    for barrier in barriers:
        with pytest.raises(tw.KernelError, match="race"):
            check(source[: barrier.start()] + source[barrier.end() :])


@pytest.mark.parametrize(
    "name, pattern, replacement",
    [
        ("matmul_fp16_sm80", r"xor.b32", "or.b32"),  # the swizzle of the copies
        ("matmul_tma_sm90", r'"swizzle": 3', '"swizzle": 0'),  # that of a tensor map
        ("matmul_split_sm90", r"(swizzle_mode.*), 0x1;", r"\1, 0x0;"),
        ("matmul_bf16_sm90", r"\b46116\d{14}\b", lambda match: str(int(match[0]) + (1 << 62))),  # of a descriptor
    ],
)
def test_it_goes_wrong_with_another_swizzle(name, pattern, replacement):
    source = re.sub(pattern, replacement, (FIXTURES / f"{name}.ptx").read_text(), count=1)
    with pytest.raises((AssertionError, tw.KernelError), match=r"not equal|race"):
        check(source)


def test_a_swizzled_product_has_no_bank_conflicts():
    statistics = check((FIXTURES / "matmul_fp16_sm80.ptx").read_text(), m=64, n=64, k=64)
    assert statistics.executed_by_opcode["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] == 64**3 // (16 * 8 * 16)
    assert (statistics.bank_conflicts, statistics.global_sectors) == (0, 3 * 64 * 64 * 2 // 32)
