"""The forms of sm_80's and sm_90's matrix and copy instructions that the Triton fixtures do not reach."""

import numpy as np
import pytest
from sim.snippets import faults, kernel, results, run

import tilewright as tw

LANES = np.arange(32)[:, None]
GROUP, PLACE = LANES // 4, LANES % 4


def registers(first, count, prefix="%r"):
    return "{" + ", ".join(f"{prefix}{first + i}" for i in range(count)) + "}"


def transfer(opcode, array, first, count, prefix="%r"):
    """Each thread loads or stores its own row of an array."""
    size = 8 if prefix == "%d" else 4
    lines = [f"mad.wide.u32 %own{array}, %t, {count * size}, %a{array};"]
    for i in range(count):
        operands = [f"{prefix}{first + i}", f"[%own{array}+{i * size}]"]
        lines.append(f"{opcode}.global.b{8 * size} {', '.join(operands[:: 1 if opcode == 'ld' else -1])};")
    return " ".join(lines)


def in_pairs(i):
    return GROUP + 8 * (i >= 2), 2 * PLACE + i % 2


# The manual's formulas for the row and column of a lane's element i, in A and in B.
@pytest.mark.parametrize(
    "form, dtype, result, in_a, in_b",
    [
        ("m16n8k8.row.col.f16.f16.f16.f16", "f2", "f2", in_pairs, lambda i: 2 * PLACE + i),
        ("m16n8k4.row.col.f32.tf32.tf32.f32", "f4", "f4", lambda i: (GROUP + 8 * i, PLACE), lambda i: PLACE + 0 * i),
        ("m8n8k4.row.col.f64.f64.f64.f64", "f8", "f8", lambda i: (GROUP + 0 * i, PLACE), lambda i: PLACE + 0 * i),
        ("m8n8k16.row.col.s32.u8.u8.s32", "u1", "i4", lambda i: (GROUP, 4 * PLACE + i), lambda i: 4 * PLACE + i),
    ],
)
def test_mma(form, dtype, result, in_a, in_b):
    m, n, k = map(int, form.split(".")[0][1:].replace("n", "k").split("k"))
    random, i = np.random.default_rng(0), np.arange(m * n // 32)
    a, b = (random.integers(0, 200 if dtype == "u1" else 9, shape) for shape in ((m, k), (k, n)))
    c, in_c = random.integers(-9, 9, (m, n)), in_pairs(i)
    arrays = [a[in_a(np.arange(m * k // 32))].astype(dtype), b[in_b(np.arange(k * n // 32)), GROUP].astype(dtype)]
    arrays = [np.ascontiguousarray(array) for array in [*arrays, c[in_c].astype(result)]]
    prefix, size = ("%d", 8) if dtype == "f8" else ("%r", 4)
    spans = [(3 * j, array[0].nbytes // size, prefix) for j, array in enumerate(arrays)]
    body = " ".join(transfer("ld", j, *span) for j, span in enumerate(spans))
    body += f"mma.sync.aligned.{form} {', '.join(registers(*spans[j]) for j in (2, 0, 1, 2))};"
    run(body + transfer("st", 2, *spans[2]), *arrays, threads=32)
    np.testing.assert_array_equal(arrays[2], (a @ b + c)[in_c])


def test_poison_spoils_only_its_row_of_a_product():
    body = """mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3},
    {0, %r9}, {0}, {1.0, 1.0, 1.0, 1.0};"""
    assert results(body) == [0x3F800000] * 64
    faults("undefined value", body + "st.global.b32 [%own0], %r2; // here")


def test_transposing_matrices():
    tile = np.arange(64, dtype=np.uint16).reshape(8, 8)
    stored = """mad.lo.u32 %r2, %t, 16, %s; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r2], {%r1};
    ld.shared.b32 %r0, [%mine];"""
    for body in (stored, "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;"):
        assert results(f"ld.global.b32 %r1, [%own1]; {body}", tile, threads=32) == tile.T.ravel().view("u4").tolist()


WAIT = "spin: mbarrier.test_wait.parity.shared.b64 %p1, [%s+8192], 0; @!%p1 bra spin;"
BEGIN = """setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+8192], 1; bar.sync 0;
@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+8192], {};"""
FETCH = "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s+{}], [%a{}], {}, [%s+8192];"


@pytest.mark.parametrize("transposed", [0, 1])
def test_wgmma_without_a_swizzle(transposed):
    a, b = (np.random.default_rng(rows).integers(-4, 5, (rows, 16)).astype(np.float16) for rows in (64, 16))
    # Core matrices of 8×8: 128 bytes apart along K, the leading offset, and 256 bytes apart along M or N.
    order = (0, 2, 3, 1) if transposed else (0, 2, 1, 3)
    cores, out = [x.reshape(-1, 8, 2, 8).transpose(order).copy() for x in (a, b)], np.zeros((128, 8), np.float32)
    body = f"""{BEGIN.format(2560)} {FETCH.format(0, 1, 2048)} {FETCH.format(2048, 2, 512)} {WAIT}
    shr.u32 %r9, %s, 4; cvt.u64.u32 %d1, %r9; or.b64 %d1, %d1, {16 << 32 | 8 << 16}; add.u64 %d2, %d1, 128;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {registers(0, 8)},
        %d1, %d2, 0, -1, 1, {transposed}, {transposed};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {transfer("st", 0, 0, 8)}"""
    run(body, out, *cores, threads=128, shared=8200)
    t, i = np.arange(128)[:, None], np.arange(8)
    rows, columns = t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + t % 4 * 2 + i % 2
    np.testing.assert_array_equal(out, -(a @ b.T)[rows, columns])
    early = "add.f32 %r20, %r0, %r0; wgmma.commit_group.sync.aligned;"
    run(body.replace("wgmma.commit_group.sync.aligned;", early), out, *cores, threads=128, shared=8200)
    with pytest.raises(tw.KernelError, match="missing wait: %r0"):
        run(body.replace("wgmma.commit_group.sync.aligned;", ""), out, *cores, threads=128, shared=8200)
    with pytest.raises(tw.KernelError, match="needs sm_90a, not sm_90"):
        run(body, out, *cores, threads=128, shared=8200, target="sm_90")


def test_an_mbarrier_must_expect_what_is_copied():
    source, read = np.arange(128, dtype=np.uint32), "ld.shared.u32 %r0, [%mine+256];"
    copies = FETCH.format(0, 1, 256) + FETCH.format(256, 1, 256)
    assert results(BEGIN.format(512) + copies + WAIT + read, source, shared=8200) == list(range(64))
    faults("missing wait", BEGIN.format(256) + copies + WAIT + read + "// here", source, shared=8200)
    faults("deadlock", BEGIN.format(528) + copies + WAIT + "// here", source, shared=8200)
    faults("no mbarrier", WAIT + "// here", shared=8200)
    faults("race", BEGIN.format(0).replace("bar.sync 0;", "") + WAIT + "// here", shared=8200)


def test_an_mbarrier_can_count_the_copies_of_threads():
    body = """setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+1024], 64; bar.sync 0;
    cp.async.ca.shared.global [%mine], [%own1], 4; cp.async.mbarrier.arrive.shared.b64 [%s+1024];
    mbarrier.arrive.shared.b64 %d1, [%s+1024]; spin: mbarrier.test_wait.shared.b64 %p1, [%s+1024], %d1; @!%p1 bra spin;
    xor.b32 %r1, %mine, 128; ld.shared.u32 %r0, [%r1];"""
    assert results(body, np.arange(64, dtype=np.uint32), target="sm_80") == [t ^ 32 for t in range(64)]


def test_a_bulk_reduction():
    totals = np.full(64, 30, np.uint32)
    body = """st.shared.u32 [%mine], %t; fence.proxy.async; bar.sync 0; setp.eq.u32 %p0, %t, 0;
    @%p0 cp.reduce.async.bulk.global.shared::cta.bulk_group.max.u32 [%a0], [%s], 256;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    run(body, totals)
    assert totals.tolist() == [max(t, 30) for t in range(64)]


def fetch_box(tensor, corner, words, offsets=None, prefetched="%d1"):
    mode, last = ("tile", "") if offsets is None else ("im2col", f", {{{offsets}}}")
    body = f"""{BEGIN.format(4 * words)} mov.u64 %d1, map; cvta.param.u64 %d1, %d1; prefetch.tensormap [{prefetched}];
    @%p0 cp.async.bulk.tensor.{corner.count(",") + 1}d.shared::cluster.global.{mode}.mbarrier::complete_tx::bytes
        [%s], [%d1, {{{corner}}}], [%s+8192]{last};
    {WAIT} ld.shared.u32 %r0, [%mine]; st.global.u32 [%own0], %r0;"""
    source = kernel(body, 1, shared=8200).replace("array0)", "array0, .param .align 64 .b8 map[128])")
    tw.sim.run_ptx(source, grid=1, block=words, args=[out := np.zeros(words, np.float32), tensor])
    return out


def test_a_box_with_steps_that_hangs_over_the_edges():
    array = np.arange(3 * 5 * 16, dtype=np.float32).reshape(3, 5, 16)[:, :, :10]
    tensor = tw.sim.tensor_map(array, (2, 7, 8), element_strides=(1, 2, 1), fill_with_nan=True)
    expected = np.pad(array, 4, constant_values=np.nan)[6:8, 3:10:2, 8:16]
    np.testing.assert_array_equal(fetch_box(tensor, "4, -1, 2", 64), expected.ravel())
    with pytest.raises(tw.KernelError, match="not 16-byte aligned"):
        fetch_box(tensor, "3, -1, 2", 64)
    with pytest.raises(tw.KernelError, match="invalid tensor map"):
        fetch_box(bytes(128), "4, -1, 2", 64)
    with pytest.raises(tw.KernelError, match=r"must be in .param(.|\n)*prefetch.tensormap"):
        fetch_box(tensor, "4, -1, 2", 64, prefetched="tile")


def numbered_pixels(shape, lower, upper, pixels=16, **options):
    """An im2col map of images whose pixels are numbered from 1, in each of four channels."""
    images = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(*shape, 1).repeat(4, -1)
    return tw.sim.tensor_map(images, (pixels, 4), im2col_corners=(lower, upper), **options)


@pytest.mark.parametrize(
    "corner, start, offsets, expected",
    [
        (0, "0, 3, 1, 0", "0, 0", range(8, 24)),
        (-1, "0, -1, -1, 0", "0, 0", [0, 0, 0, 0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11]),
        (-1, "0, -1, -1, 0", "1, 1", range(1, 17)),
        (-1, "0, 2, 1, 0", "0, 0", [7, 0, 9, 10, 11, 0, 0, 0, 0, 0, 17, 18, 19, 0, 21, 22]),
    ],
)
def test_im2col_loads_what_a_gpu_does(corner, start, offsets, expected):
    """The results are those that Triton's tutorial on im2col asserts on a GPU."""
    tensor = numbered_pixels((2, 4, 4), (corner,) * 2, (corner,) * 2)
    np.testing.assert_array_equal(fetch_box(tensor, start, 64, offsets), np.repeat(expected, 4))


def test_im2col_in_one_and_three_dimensions_and_past_the_last_image():
    line = numbered_pixels((2, 5), (-1,), (0,), 8, element_strides=(1, 2, 1))
    assert fetch_box(line, "0, 1, 0", 32, "1")[::4].tolist() == [3, 5, 6, 8, 10, 0, 0, 0]
    volume = numbered_pixels((1, 2, 2, 3), (0, 0, 1), (0, -1, 0), 8)
    assert fetch_box(volume, "0, 1, 0, 0, 0", 32, "0, 1, 0")[::4].tolist() == [5, 6, 11, 12, 0, 0, 0, 0]


def test_im2col_is_held_to_its_limits():
    tensor = numbered_pixels((2, 4, 4), (-1, -1), (-1, -1), element_strides=(1, 1, 2, 1))
    for start, offsets, error in [
        ("0, -1, 3, 0", "0, 0", "within the bounding box"),
        ("0, 0, 0, 0", "0, 0", "whole number of strides"),
        ("0, -1, 0, 0", "-1, 0", "must be below 256"),
        ("0, -1, 0, 0", None, "both in im2col"),
    ]:
        with pytest.raises(tw.KernelError, match=error):
            fetch_box(tensor, start, 64, offsets)
    for shape, lower, upper, pixels, error in [
        ((2, 4, 4), (-129, 0), (0, 0), 16, "a corner"),
        ((2, 4, 4), (2, 0), (-2, 0), 16, "is empty"),
        ((2, 4, 4), (0,), (0,), 16, "two corners of 2"),
        ((2, 4, 4), (0, 0), (0, 0), 1025, "1,024 im2col pixels"),
        ((2,), (), (), 16, "rank"),
    ]:
        with pytest.raises(tw.ArgumentError, match=error):
            numbered_pixels(shape, lower, upper, pixels)


@pytest.mark.parametrize(
    "pattern, shape, box, swizzle",
    [
        ("strides must be multiples of 16", (4, 6), (4, 4), 0),
        ("rows must be a multiple of 16", (4, 8), (4, 2), 0),
        ("from 1 to 256", (4, 8), (257, 4), 0),
        ("longer than its swizzle", (4, 8), (4, 16), 32),
        ("swizzle must be one of", (4, 8), (4, 4), 3),
        ("of that rank", (4, 8), (4,), 0),
    ],
)
def test_tensor_maps_are_checked_as_the_driver_does(pattern, shape, box, swizzle):
    with pytest.raises(tw.ArgumentError, match=pattern):
        tw.sim.tensor_map(np.zeros(shape, np.float32), box, swizzle=swizzle)
