"""Tier 2: narrow types, the remaining math, atomics, reducers, scans, views and loops."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same, elementwise, formulas_of, noise, refused, whole

import tilewright as tw
import tilewright.language as T

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_decodes_every_code_and_saturates(run, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    assert_same(run(*elementwise(T.float32, codes)), values)
    assert_same(run(*elementwise(lambda x: x, codes)), codes)
    ladder = np.sort(values[np.isfinite(values)])
    ties = (ladder[1:] + ladder[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [1e9, -np.inf, 1e-30]], dtype="f")
    found, expected = run(*elementwise(T.dtype(dtype), x)), x.clip(ladder[0], ladder[-1]).astype(dtype)
    assert_same(found, expected)
    assert (found.view(np.uint8) == expected.view(np.uint8))[~np.isnan(x)].all()


def test_float8_products_may_mix_formats_and_take_pytorch_tensors(run):
    @T.prim_func
    def kernel(
        A: T.Tensor((9, 20), T.float8_e4m3), B: T.Tensor((7, 20), T.float8_e5m2), C: T.Tensor((9, 7), T.tfloat32)
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((9, 20), A.dtype), T.alloc_shared((7, 20), B.dtype)
            acc = T.alloc_fragment((9, 7), "float32")
            T.copy(A, a)
            T.async_copy(B, b)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.gemm_v1(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C)

    a, b = torch.tensor(whole((9, 20))), torch.tensor(whole((7, 20)))
    assert torch.equal(run(kernel, a.to(torch.float8_e4m3fn), b.to(torch.float8_e5m2)), a @ b.T)
    assert torch.equal(
        run(kernel, a.to(torch.float8_e4m3fn).view(torch.float8_e4m3fnuz), b.to(torch.float8_e5m2)), a @ b.T
    )


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_four_bit_values_go_two_to_a_byte(run, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((6, 22)), Packed: T.Tensor((6, 22), dtype), Back: T.Tensor((6, 22)), Gram: T.Tensor((6, 6))):
        with T.Kernel(22) as b:
            for i in T.Parallel(6):
                Packed[i, b] = X[i, b]
        with T.Kernel(1):
            tile, acc = T.alloc_shared((6, 22), dtype), T.alloc_fragment((6, 6), "float32")
            T.copy(Packed, tile)
            T.copy(tile, Back)
            T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, Gram)

    x = (np.arange(132, dtype="f").reshape(6, 22) % 61 - 30) / 4
    x = x if dtype == "float4_e2m1fn" else np.trunc(abs(x) * 2 if dtype == "uint4" else x)
    expected = x.astype(getattr(ml_dtypes, dtype))
    codes, values = expected.view(np.uint8) & 15, expected.astype("f")
    packed, back, gram = run(kernel, x)
    assert_same(packed, codes[:, 0::2] | codes[:, 1::2] << 4)
    assert_same(back, values)
    assert_same(gram, values @ values.T)


def test_two_lane_math(run):
    @T.prim_func
    def kernel(X: T.Tensor(24, "bfloat16"), Words: T.Tensor(12, "uint32"), Out: T.Tensor(24, "bfloat16")):
        with T.Kernel(1):
            pairs, out = T.view(X, (12,), T.bfloat16x2), T.view(Out, (12,), "bfloat16x2")
            for i in T.Parallel(12):
                other = T.reinterpret(Words[i], "bfloat16x2")
                out[i] = T.add2(T.max2(T.abs2(pairs[i]), other), T.bfloat16x2(1))

    x, y = noise((2, 24), "bfloat16")
    assert_same(run(kernel, x, y.view(np.uint32)), np.maximum(abs(x), y) + np.ones_like(x))


def test_the_remaining_float_functions(run):
    def away(x):
        return np.sign(x) * np.floor(abs(x) + 0.5)

    meanings = {
        lambda a, b: T.log1p(a) + T.log10(b): lambda a, b: np.log1p(a) + np.log10(b),
        lambda a, b: T.sin(a) + T.cos(b) + T.tan(a): lambda a, b: np.sin(a) + np.cos(b) + np.tan(a),
        lambda a, b: T.exp10(a) + T.__exp(b) + T.__log(b): lambda a, b: 10**a + np.exp(b) + np.log(b),
        T.fmod: np.fmod,
        T.copysign: np.copysign,
        lambda a, b: T.round(a) + 10 * T.round(b, "ties-away-from-zero"): lambda a, b: np.rint(a) + 10 * away(b),
        lambda a, b: T.isnan(a) + 2 * T.isinf(a) + 4 * T.isfinite(b): lambda a, b: (
            np.isnan(a) + 2 * np.isinf(a) + 4 * np.isfinite(b)
        ),
        lambda a, b: T.clamp(a, 1, 0.5): lambda a, b: np.full_like(a, 0.5),
        lambda a, b: T.ieee_fdiv(T.ieee_add(a, b), T.ieee_mul(T.ieee_sub(a, 3), 2)): lambda a, b: (a + b) / (a - 3) / 2,
        lambda a, b: T.Select(T.Or(T.And(a > 0, b > 0), T.Not(b > -1)), a, b): lambda a, b: np.where(
            (a > 0) & (b > 0) | ~(b > -1), a, b
        ),
    }
    a, b = (x.ravel() for x in np.meshgrid(*[np.array([-2.5, -0.5, 0.25, 0.5, 1.5, 2.5, np.inf, np.nan], "f")] * 2))
    with np.errstate(all="ignore"):
        expected = [meaning(a.astype(float), b.astype(float)) for meaning in meanings.values()]
    np.testing.assert_allclose(formulas_of(run, list(meanings), a, b, "float32"), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64"])
def test_the_remaining_integer_functions(run, dtype):
    bits = np.iinfo(dtype).bits
    meanings = {
        lambda a, b: T.popcount(a): lambda a: (a % 2**bits).bit_count(),
        lambda a, b: T.clz(a): lambda a: bits - (a % 2**bits).bit_length(),
        lambda a, b: T.bitwise_xor(T.bitwise_or(T.bitwise_and(T.bitwise_not(a), 12), 1), 5): lambda a: (
            (~a & 12 | 1) ^ 5
        ),
        lambda a, b: T.shift_right(T.shift_left(a & 7, 4), 1): lambda a: (a & 7) << 3,
        lambda a, b: T.index_to_coordinates(T.int32(a & 63), [4, 2, 8])[1]: lambda a: (a & 63) // 8 % 2,
    }
    a = np.array([0, 1, 6, 77, 127, -1, -128]).astype(dtype)
    assert formulas_of(run, list(meanings), a, a, "int32").tolist() == [
        list(map(f, a.tolist())) for f in meanings.values()
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "uint8"])
def test_atomics_from_many_blocks(target, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((40, 21), dtype), Bins: T.Tensor((40, 21), "int32"), Out: T.Tensor((5, 21), dtype)):
        with T.Kernel(40) as b:
            tile = T.alloc_fragment(21, dtype)
            T.copy(X[b, :], tile)
            T.atomic_add(Out[0, 0], tile, use_tma=True)
            T.atomic_max(Out[1, :], X[b, :], memory_order="acq_rel")
            T.atomic_add(Out[2, 3:9], 2)
            for i in T.Parallel(21):
                T.atomic_add(Out[3, Bins[b, i]], X[b, i] % 2 if "int" in dtype else 1)
                if X[b, i] > 1:
                    T.atomic_min(Out[4, 0], X[b, i])

    x, bins = abs(whole((40, 21))).astype(dtype), whole((40, 21), "int32", seed=1) * 3
    out, expected = np.zeros((5, 21), dtype), np.zeros((5, 21))
    out[4] = expected[4] = 9
    expected[0], expected[1], expected[2, 3:9], expected[4, 0] = x.astype(float).sum(0), x.max(0), 80, 2
    np.add.at(expected[3], bins[bins >= 0], x[bins >= 0] % 2 if "int" in dtype else 1)
    tw.compile(kernel, target=target)(x, bins, out)
    assert_same(out, expected.astype(dtype))


def test_contended_atomics_lose_nothing_and_hand_out_each_ticket_once():
    @T.prim_func
    def kernel(Total: T.Tensor(1), Next: T.Tensor(1, "int32"), Tickets: T.Tensor((4000, 64), "int32")):
        with T.Kernel(4000, threads=64) as b:
            T.atomic_add(Total[0], 1)
            Tickets[b, T.get_thread_binding()] = T.atomic_add(Next[0], 1, return_prev=True)

    total = np.zeros(1, "f")
    tickets = tw.compile(kernel, -1)(total, np.zeros(1, np.int32))
    assert total[0] == 256_000 and (np.sort(tickets, None) == np.arange(256_000)).all()


def test_several_elements_at_a_time(run):
    @T.prim_func
    def kernel(X: T.Tensor(8), A: T.Tensor(8, "int8"), Out: T.Tensor(9)):
        with T.Kernel(1, threads=3):
            dot = T.alloc_local(1, "int32")
            T.clear(Out)
            T.atomic_addx2(Out[0], X[2])
            T.atomic_addx4(Out[4], X[3])
            dot[0] = 1000
            T.dp4a(A[0], A[4], dot[0])
            Out[8] = dot[0]

    a = np.array([100, -100, 3, 4, 100, 7, -2, 1], np.int8)
    assert run(kernel, np.arange(8, dtype="f"), a).tolist() == [6, 9, 0, 0, 9, 12, 15, 18, 10298]


@pytest.mark.parametrize("space", [T.alloc_shared, T.alloc_local])
def test_the_remaining_reductions(run, space):
    operations = [T.reduce_absmax, T.reduce_abssum, T.reduce_bitand, T.reduce_bitor, T.reduce_bitxor]

    @T.prim_func
    def kernel(X: T.Tensor((2, 3, 19), "int32"), Out: T.Tensor((6, 3), "int32")):
        with T.Kernel(1):
            tile, result = space((2, 3, 19), "int32"), space(3, "int32")
            T.copy(X, tile)
            for row, operation in enumerate(operations):
                operation(tile[1, :, :], result, dim=2)
                T.copy(result, Out[row, :])
            T.reduce(tile[0, :, :], result, "sum", -1, False)
            T.copy(result, Out[5, :])

    x = whole((2, 3, 19), "int32") * 4 + 1
    bitwise = [op.reduce(x[1], 1) for op in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)]
    assert (
        run(kernel, x).tolist()
        == np.array([abs(x[1]).max(1), abs(x[1]).sum(1), *bitwise, bitwise[2] + x[0].sum(1)]).tolist()
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_scans(run, reverse):
    @T.prim_func
    def kernel(X: T.Tensor((11, 19)), Out: T.Tensor((2, 11, 19))):
        with T.Kernel(1):
            tile, peaks = T.alloc_shared((11, 19), "float32"), T.alloc_fragment((11, 19), "float16")
            T.copy(X, tile)
            T.cummax(tile, peaks, dim=-1, reverse=reverse)
            T.cumsum(tile, reverse=reverse)
            T.copy(tile, Out[0, :, :])
            T.copy(peaks, Out[1, :, :])

    x, step = whole((11, 19)), -1 if reverse else 1
    assert_same(
        run(kernel, x), np.stack([x[::step].cumsum(0)[::step], np.maximum.accumulate(x[:, ::step], 1)[:, ::step]])
    )


def test_reducers_count_each_element_once(run):
    @T.prim_func
    def kernel(X: T.Tensor((5, 37), "float16"), Out: T.Tensor((3, 37))):
        with T.Kernel(1, threads=256):
            rows = T.alloc_reducer(5, "float32", replication="all")
            peak, columns = T.alloc_reducer(1, "float32", op="max"), T.alloc_reducer(37, "float32")
            result = T.alloc_fragment(37, "float32")
            T.clear(Out)
            T.clear(rows)
            T.fill(peak, -T.infinity("float32"))
            T.reducer_init(columns, 100)
            for i, j in T.Parallel(5, 37):
                rows[i] += X[i, j] * 2
                peak[0] = T.max(X[i, j], peak[0])
                T.reducer_update(columns[j], X[i, j])
            T.finalize_reducer(rows)
            T.finalize_reducer(peak)
            T.finalize_reducer(columns, result)
            T.copy(rows, Out[0, 0])
            T.copy(peak, Out[1, 0])
            T.copy(result, Out[2, :])

    x, expected = whole((5, 37), "float16"), np.zeros((3, 37), "f")
    expected[0, :5], expected[1, 0], expected[2] = 2 * x.sum(1), x.max(), x.sum(0) + 100
    assert_same(run(kernel, x), expected)


def test_views_alias_their_buffer(run):
    @T.prim_func
    def kernel(
        X: T.Tensor((4, 256)), Out: T.Tensor((256, 4)), Bits: T.Tensor(2048, "uint16"), Flags: T.Tensor(2, "bool")
    ):
        with T.Kernel(1):
            tile, flipped = T.alloc_shared((4, 256), "float32"), T.alloc_shared((256, 4), "float32")
            T.copy(T.reshape(X, (4, 256)), tile)
            cube, halves = T.reshape(tile, (4, 16, 16)), T.view(tile, (2048,), "uint16")
            for i, j in T.Parallel(4, 16):
                cube[i, j, 3] = 0
            T.transpose(tile, flipped)
            T.copy(flipped, Out)
            T.copy(halves, Bits)
            Flags[0], Flags[1] = T.any_of(tile[0, 3:5]), T.all_of(tile)

    x = noise((4, 256))
    out, bits, flags = run(kernel, x.copy())
    x[:, 3::16] = 0
    assert_same(out, x.T)
    assert_same(bits, x.ravel().view(np.uint16))
    assert flags.tolist() == [True, False]


@pytest.mark.parametrize("channels", [8, 3])
def test_im2col_makes_a_convolution(run, channels):
    x, w = whole((2, 9, 8, channels)), whole((3, 3, channels, 5), seed=1)
    reference = torch.conv2d(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(w).permute(3, 2, 0, 1), None, 2, 1, 2)
    expected = reference.permute(0, 2, 3, 1).numpy()

    @T.prim_func
    def kernel(X: T.Tensor(x.shape), W: T.Tensor(w.shape), Out: T.Tensor(expected.shape)):
        with T.Kernel(T.ceildiv(expected.size // 5, 16)) as b:
            patch, weights = T.alloc_shared((16, 4), "float32"), T.alloc_shared((4, 5), "float32")
            acc = T.alloc_fragment((16, 5), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(9 * channels, 4)):
                T.c2d_im2col(X, patch, b, k, 3, 2, 2, 1)
                T.copy(T.reshape(W, (9 * channels, 5))[k * 4, 0], weights)
                T.gemm(patch, weights, acc)
            T.copy(acc, T.reshape(Out, (expected.size // 5, 5))[b * 16, 0])

    assert_same(run(kernel, x, w), expected)


def test_persistent_loops_visit_each_point_once(target):
    @T.prim_func
    def kernel(Visits: T.Tensor((3, 5, 11), "int32")):
        with T.Kernel(4) as worker:
            for i, j in T.Persistent([5, 11], 4, worker, group_size=4):
                Visits[0, i, j] += 1 + worker
            for row, major in ((1, True), (2, False)):
                tiles = T.PersistentTileScheduler(5, 11, swizzle_size=3, column_major=major)
                tiles.init(worker)
                while tiles.valid():
                    Visits[row, tiles.m_idx, tiles.n_idx] += 1 + tiles.current_iter * 4 + worker
                    tiles.next_tile()

    visits, (i, j) = np.zeros((3, 5, 11), np.int32), np.indices((5, 11))
    tw.compile(kernel, target=target)(visits)
    assert (visits[0] == 1 + (j // 4 * 20 + i * 4 + j % 4) % 4).all()
    assert sorted(visits[1].ravel()) == sorted(visits[2].ravel()) == list(range(1, 56))
    assert visits[1, 1, :3].tolist() == visits[2, :3, 1].tolist() == [4, 5, 6]


def test_scratch_hints_and_if_blocks(run):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n), Out: T.Tensor(n)):
        middle = T.alloc_global((n,), "float32")
        T.annotate_pass_configs({"anything": 1})
        with T.Kernel(n) as b:
            tile = T.alloc_shared(4, "float32")
            T.annotate_layout({tile: T.Layout((4,), lambda i: 3 - i)})
            T.use_swizzle(10, order="col")
            T.assume(n > 0)
            T.annotate_restrict_buffers(X, Out)
            T.no_set_max_nreg()
            T.pdl_sync()
            with T.If(X[b] > 0):
                with T.Then():
                    middle[b] = X[b]
                with T.Else():
                    middle[b] = 7
            T.sync_threads()
        with T.Kernel(n) as b:
            Out[b] = middle[n - 1 - b]

    x = noise(9)
    assert_same(run(kernel, x), np.where(x > 0, x, 7)[::-1])


def test_printing_and_device_assert(run, capfd):
    with refused("too large", tw.KernelError):

        @T.prim_func
        def kernel(X: T.Tensor(2, "float16")):
            with T.Kernel(1, threads=2):
                T.print(X[0] > 0, msg="{positive}")
                T.print(X)
                T.print(T.get_thread_binding() - 1)
                T.device_assert(X[1] < 2, "too large")  # here

        run(kernel, np.array([0.5, 3], np.float16))
    assert capfd.readouterr().out.splitlines() == ["{positive}: True", "X[0] = 0.5", "X[1] = 3.0", "-1", "0"]


def test_raw_pointers(run):
    @T.prim_func
    def kernel(first: T.ptr, table: T.Tensor(2, T.ptr), rows: T.int32, Out: T.Tensor((2, 3, 4))):
        A = T.make_tensor(first, (rows, 4))
        with T.Kernel(2) as b:
            B = T.make_tensor(table[b], (4, 3), "float32", strides=(1, 4))
            for i, j in T.Parallel(3, 4):
                Out[b, i, j] = A[i, j] + B[j, i]

    a, others = noise((2, 4)), noise((2, 3, 4), seed=1)
    table = np.array([other.ctypes.data for other in others[::-1]])
    assert_same(run(kernel, a, table, 2), others[::-1] + np.pad(a, ((0, 1), (0, 0))))


@pytest.mark.parametrize(
    "name", ["alloc_barrier", "tma_copy", "tcgen05_gemm", "call_extern", "ptx_mma", "gemm_sp", "rng_rand"]
)
def test_vendor_specific_names_resolve_and_are_refused(name):
    function = getattr(T, name)
    with refused(f"T.{name} is not supported: it needs"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                function(1)  # here


def test_a_reducer_may_be_updated_in_any_way_and_by_threads(run):
    @T.prim_func
    def kernel(X: T.Tensor(40), Out: T.Tensor(4)):
        with T.Kernel(1, threads=40):
            chained, by_thread = T.alloc_reducer(1, "float32"), T.alloc_reducer(1, "float32")
            peak = T.alloc_reducer(1, "float32", "max")
            for reducer in (chained, by_thread, peak, Out):
                T.clear(reducer)
            for i in T.Parallel(40):
                chained[0] = 1 + chained[0] - X[i] + 2
            for i in T.Parallel(40):
                if X[i] > peak[0]:
                    peak[0] = X[i]
            by_thread[0] += X[T.get_thread_binding()]
            for i in T.Parallel(1):
                T.atomic_add(Out[3 + i], 1)
            T.atomic_add(Out[3:4], 1)
            Out[0], Out[1], Out[2] = chained[0], by_thread[0], peak[0]

    x = whole(40)
    assert run(kernel, x).tolist() == [120 - x.sum(), x.sum(), x.max(), 2]


def test_odd_spellings(run):
    @T.prim_func
    def kernel(X: T.Tensor((2, 4, 8)), count: "int32", Out: T.Tensor((2, 16))):  # noqa: F821
        with T.Kernel(2) as b:
            flat, tile = T.Tensor((64,), "float32", X.data), T.alloc_shared((2, 16), "float32")
            T.copy(flat[b * 32 // 2 : (b + 1) * 32 // 2], tile[0, :])
            T.cumsum(tile[0, :], dim=0)
            for i in T.Parallel(16):
                before = tile[0, i - 1]
                Out[b, i] = before + count if (i > 0) & (before == before) else 0

    x = whole((2, 4, 8))
    assert_same(run(kernel, x, 5), np.pad(x[0].reshape(2, 16).cumsum(1)[:, :-1] + 5, ((0, 0), (1, 0))))


def test_a_named_element_is_a_value_and_no_longer_an_origin(run):
    @T.prim_func
    def kernel(X: T.Tensor(4), Out: T.Tensor((2, 4))):
        with T.Kernel(1):
            first = X[0]
            T.clear(Out)
            T.atomic_add(Out[0, :], first)
            T.atomic_add(Out[1, :], X[0])

    assert run(kernel, np.arange(1, 5, dtype="f")).tolist() == [[1, 1, 1, 1], [1, 2, 3, 4]]
