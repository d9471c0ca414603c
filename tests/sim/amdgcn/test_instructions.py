"""Instructions and checks that compilers' output reaches rarely or never."""

import ml_dtypes
import numpy as np
import pytest
from sim.amdgcn.kernels import faults, results, run

LANES = range(64)
WORDS = np.arange(100, 1124, dtype=np.uint32)
RESOURCE = "s_mov_b64 s[8:9], s[6:7] |> s_mov_b32 s10, {} |> s_mov_b32 s11, 0x27000 |> "


@pytest.mark.parametrize(
    "control, source",
    [
        ("quad_perm:[3,0,1,1]", lambda i: i // 4 * 4 + (3, 0, 1, 1)[i % 4]),
        ("row_shr:3", lambda i: i - 3 if i % 16 >= 3 else 99),
        ("row_shl:1 bound_ctrl:1", lambda i: i + 1 if i % 16 < 15 else 0),
        ("row_ror:2 row_mask:0x5 bank_mask:0x1", lambda i: i // 16 * 16 + (i - 2) % 16 if i % 32 < 4 else 99),
        ("row_half_mirror", lambda i: i // 8 * 8 + 7 - i % 8),
        ("row_bcast:15 row_mask:0xa", lambda i: i // 16 * 16 - 1 if i // 16 % 2 else 99),
        ("row_bcast:31 row_mask:0xc", lambda i: 31 if i >= 32 else 99),
        ("wave_shr:1", lambda i: i - 1 if i else 99),
    ],
)
def test_dpp(control, source):
    assert results(f"v_mov_b32 v2, 99 |> v_mov_b32_dpp v2, v0 {control}") == [source(i) for i in LANES]


@pytest.mark.parametrize(
    "pattern, source",
    [
        ("swizzle(SWAP,16)", lambda i: i ^ 16),
        ("swizzle(BROADCAST,8,3)", lambda i: i // 8 * 8 + 3),
        ('swizzle(BITMASK_PERM,"01pip")', lambda i: (i & 0b100111 | 0b1000) ^ 2),
        ("0x80b1", lambda i: i ^ 1),
    ],
)
def test_swizzles(pattern, source):
    assert results(f"ds_swizzle_b32 v2, v0 offset:{pattern} |> s_waitcnt lgkmcnt(0)") == [source(i) for i in LANES]


@pytest.mark.parametrize(
    "instruction, expected",
    [
        (
            "v_add_u32_sdwa v2, sext(v3), v3 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_3 src1_sel:BYTE_0",
            0x11118211,
        ),
        ("v_mov_b32_sdwa v2, v3 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:BYTE_3", 0xFFFF8000),
        ("v_add_u16 v2, v3, v3", 0x7804),
        ("v_mad_u16 v2, v3, 2, 1 op_sel:[1,0,0,1]", 0x00031111),
        ("v_add_u32 v2, v3, v3 clamp", 0xFFFFFFFF),
        ("v_mul_f32 v2, -|-2.0|, -0.5 mul:4", 0x40800000),
        ("v_add_f32 v2, 1.0, 0.5 clamp", 0x3F800000),
        ("v_pk_add_f16 v2, 1.0, 2.0 op_sel_hi:[0,0] neg_hi:[0,1]", 0xBC004200),
        ("v_perm_b32 v2, v3, v2, s8", 0xFF00FF3C),
        ("v_dot4_i32_i8 v2, v3, v2, 1", (17 * (-128 + 1 + 60 + 2) + 1) % 2**32),
        ("v_cvt_f16_f32 v2, 0x3f801001", 0x3C01),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 2, 2), 3 |> v_cvt_f16_f32 v2, 0x3f801001", 0x3C00),
        ("v_add_f32 v2, 1, 1", 2),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0 |> v_add_f32 v2, 1, 1", 0),
        ("v_cvt_pk_fp8_f32 v2, 1.0, -2.0 op_sel:[0,0,1]", 0xC8401111),
        ("v_trig_preop_f64 v[4:5], 1.0, 0 |> v_mov_b32 v2, v4", 0x6DC9C882),
    ],
)
def test_modifiers_and_modes(instruction, expected):
    setup = "v_mov_b32 v2, 0x11111111 |> v_mov_b32 v3, 0x80013c02 |> s_mov_b32 s8, 0x0d0c0b05 |> "
    assert results(setup + instruction) == [expected] * 64


def test_a_buffers_range_is_checked_word_by_word_without_the_scalar_offset():
    load = "v_lshlrev_b32 v4, 3, v0 |> buffer_load_dwordx2 v[2:3], v4, s[8:11], 8 offen offset:4 |> s_waitcnt vmcnt(0)"
    assert results(RESOURCE.format(24) + load + "|> v_add_u32 v2, v2, v3", WORDS)[:4] == [207, 211, 107, 0]
    array = np.zeros(64, np.uint32)
    results(RESOURCE.format(12) + "buffer_store_dword v0, v1, s[8:11], 0 offen |> v_mov_b32 v2, 0", array)
    assert array.tolist() == [0, 1, 2] + [0] * 61


def test_a_load_to_the_lds_lands_at_its_wait():
    copy = RESOURCE.format(8) + "s_mov_b32 m0, 16 |> buffer_load_dword v1, s[8:11], 0 offen lds |> "
    read = "ds_read_b32 v2, v1 offset:16 ; here |> s_waitcnt lgkmcnt(0)"
    assert results(copy + "s_waitcnt vmcnt(0) |>" + read, WORDS) == [100, 101] + [0] * 62
    faults("missing wait", copy + read, WORDS)


def test_vector_memory_operations_end_in_order():
    body = "global_load_dword v3, v1, s[6:7] |> global_store_dword v1, v0, s[4:5] |> s_waitcnt vmcnt({})"
    assert results(body.format(1) + "|> v_mov_b32 v2, v3", WORDS) == WORDS[:64].tolist()
    faults("missing wait: v3", body.format(2) + "|> v_mov_b32 v2, v3 ; here", WORDS)


def test_a_load_may_replace_an_earlier_one_whatever_another_wave_loads():
    body = """global_load_dword v2, v1, s[6:7] |> v_cmp_gt_u32 vcc, 64, v0 |> s_cbranch_vccnz again
    s_waitcnt vmcnt(0) |> ds_read_b32 v2, v1 |> {}
    again: |> global_load_dword v2, v1, s[6:7] ; here
    s_waitcnt vmcnt(0)"""
    words = np.arange(128, dtype=np.uint32)
    assert results(body.format("s_waitcnt lgkmcnt(0)"), words, threads=128) == words.tolist()
    faults("missing wait: v2", body.format("s_nop 0"), words, threads=128)


def test_poison_may_be_computed_with_and_discarded():
    body = """v_add_f32 v3, v9, v9 |> v_cmp_gt_u32 vcc, 64, v0 |> v_cndmask_b32 v3, v3, v0, vcc
    v_lshl_or_b32 v3, v9, 16, v3 |> v_add_u16 v2, 1, v3"""
    assert results(body) == [i + 1 for i in LANES]


@pytest.mark.parametrize(
    "error, body",
    [
        (
            "missing wait: s8",
            "s_load_dword s8, s[6:7], 0 |> ds_write_b32 v1, v0 |> s_waitcnt lgkmcnt(1) |> v_mov_b32 v2, s8 ; here",
        ),
        ("missing wait: v2", "global_load_dword v2, v1, s[6:7] |> v_mov_b32 v2, 0 ; here"),
        ("missing wait: v2", "global_load_dword v2, v1, s[6:7] |> ds_read_b32 v2, v1 ; here"),
        ("race", "ds_write_b32 v1, v0 |> s_waitcnt lgkmcnt(0) |> v_xor_b32 v3, 256, v1 |> ds_read_b32 v2, v3 ; here"),
        (
            "missing wait before a barrier",
            "ds_write_b32 v1, v0 |> s_barrier |> v_xor_b32 v3, 256, v1 |> ds_read_b32 v2, v3 ; here",
        ),
        (
            "missing wait before a barrier",
            "ds_read_b32 v2, v1 |> s_barrier |> v_xor_b32 v3, 256, v1 |> ds_write_b32 v3, v0 ; here",
        ),
        ("out-of-range", "global_load_dword v2, v1, s[6:7] offset:-4 ; here"),
        ("out-of-range", "ds_read_b32 v2, v1 offset:32512 ; here"),
        ("out-of-range", "scratch_store_dword off, v0, off offset:16 ; here"),
        ("out-of-range", "s_load_dword s8, s[6:7], 4096 ; here"),
        ("misaligned", "global_atomic_add v1, v0, s[6:7] offset:2 ; here"),
        (
            "uninitialised shared",
            "ds_read_b32 v3, v1 |> s_waitcnt lgkmcnt(0) |> global_store_dword v1, v3, s[4:5] ; here",
        ),
        ("address is undefined: it comes from v9", "ds_read_b32 v2, v9 ; here"),
        ("branch condition is undefined", "v_cmp_eq_u32 vcc, v9, v0 |> s_cbranch_vccz snippet ; here"),
        ("EXEC mask is undefined", "s_mov_b64 exec, s[20:21] |> v_mov_b32 v2, 0 ; here"),
        ("beyond the 64 registers", "v_mov_b32 v64, 0 ; here"),
        ("multiple of 2", "v_mov_b64 v[3:4], 0 ; here"),
        ("unknown instruction", "v_frobnicate_b32 v2, v0 ; here"),
        ("does not take 'glc'", "global_load_dword v2, v1, s[6:7] glc ; here"),
        ("needs gfx950", "ds_read_b64_tr_b16 v[2:3], v1 ; here"),
        ("holds no instruction", "s_setpc_b64 s[4:5] ; here"),
    ],
)
def test_faults(error, body):
    faults(error, body, WORDS, threads=128)


@pytest.mark.parametrize(
    "target, read, stride, conflicts",
    [
        ("gfx942", "ds_read_b32 v4", 4, 0),
        ("gfx942", "ds_read_b32 v4", 0, 0),
        ("gfx942", "ds_read_b32 v4", 128, 2 * 31),
        ("gfx950", "ds_read_b32 v4", 128, 31),
        ("gfx942", "ds_read_b64 v[4:5]", 16, 4),
        ("gfx942", "ds_read_b128 v[4:7]", 16, 0),
        ("gfx942", "ds_read_b128 v[4:7]", 128, 8 * 7),
        ("gfx950", "ds_read_b128 v[4:7]", 256, 4 * 15),
    ],
)
def test_bank_conflicts(target, read, stride, conflicts):
    _, statistics = run(f"v_mul_u32_u24 v2, {stride}, v0 |> {read}, v2", target=target)
    assert statistics.bank_conflicts == conflicts


def multiplied(instruction, a, b, words, extra="", target="gfx942"):
    """`a` and `b` have a row of elements for each lane, and so has the result."""
    data = np.zeros((64, 64), np.uint32)
    a, b = (np.ascontiguousarray(each).view(np.uint32) for each in (a, b))
    data[:, : a.shape[1]], data[:, 8 : 8 + b.shape[1]] = a, b
    lines = ["v_lshlrev_b32 v2, 8, v0"]
    lines += [f"global_load_dwordx4 v[{8 + i}:{11 + i}], v2, s[6:7] offset:{4 * i}" for i in range(0, 16, 4)]
    lines += ["s_waitcnt vmcnt(0)"]
    lines += [f"{instruction} a[0:{words - 1}], v[8:{7 + a.shape[1]}], v[16:{15 + b.shape[1]}], 1.0{extra}"]
    lines += [f"global_store_dword v2, a{i}, s[6:7] offset:{4 * i}" for i in range(words)]
    run("\n".join(lines), data, target=target)
    return data[:, :words].view(np.float32)


@pytest.mark.parametrize(
    "extra, source", [("", lambda block: block), (" cbsz:2 abid:1", lambda block: block // 4 * 4 + 1)]
)
def test_sixteen_small_products(extra, source):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 4, 4)).astype(np.float16)
    result = multiplied("v_mfma_f32_4x4x4_16b_f16", a.reshape(64, 4), b.reshape(64, 4), 4, extra)
    np.testing.assert_array_equal(result.reshape(16, 4, 4), b @ a[source(np.arange(16))].swapaxes(1, 2) + 1)


def test_a_scaled_product_of_float8_and_float4():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 128)).astype(np.float32)
    left = a.astype(ml_dtypes.float8_e4m3fn).reshape(16, 2, 4, 16).transpose(2, 0, 1, 3).reshape(64, 32)
    right = b.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(16, 4, 32).swapaxes(0, 1).reshape(64, 32)
    name, extra = "v_mfma_scale_f32_16x16x128_f8f6f4", ", 0x80, 0x8100 op_sel:[0,1,0] op_sel_hi:[0,0,0] blgp:4"
    result = multiplied(name, left, right[:, ::2] | right[:, 1::2] << 4, 4, extra, "gfx950")
    np.testing.assert_array_equal(result.reshape(4, 16, 4).swapaxes(1, 2).reshape(16, 16), 8 * a @ b.T + 1)


def test_a_far_branch():
    body = """v_mov_b32 v2, 1 |> s_getpc_b64 s[8:9] |> .Lfrom: s_add_u32 s8, s8, (.Lto-.Lfrom)&4294967295
    s_addc_u32 s9, s9, (.Lto-.Lfrom)>>32 |> s_setpc_b64 s[8:9] |> v_mov_b32 v2, 2 |> .Lto:"""
    assert results(body) == [1] * 64
