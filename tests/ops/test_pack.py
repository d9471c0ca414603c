import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from activations import ACTIVATIONS
from helpers import assert_near, assert_same, exact, noise, slow, whole

import tilewright as tw
from tilewright import ops
from tilewright.ops import tiles


@pytest.mark.parametrize(
    ("bits", "group_size", "dtype", "rows"),
    [(4, 8, "float32", 1), (8, 24, "float16", 21), slow(None, 32, "bfloat16", 3), slow(4, None, "float32", 21)],
)
def test_a_product_is_that_of_the_unpacked_weights(target, bits, group_size, dtype, rows):
    a, bias = noise((rows, 75), dtype), noise(37, dtype, 2)
    weight = ops.pack(noise((75, 37), dtype, 1), bits, group_size)
    values = weight.unpack().astype(dtype if rows > 4 else "float32")
    expected = ACTIVATIONS["gelu"](exact(a) @ exact(values) + exact(bias)).numpy()
    assert_near(ops.matmul(a, weight, bias=bias, activation="gelu", target=target), expected, dtype)


@pytest.mark.parametrize(("bits", "rows"), [(4, 3), slow(8, 1), slow(4, 70), slow(8, 20)])
def test_activations_that_int8_holds_lose_nothing(target, bits, rows, monkeypatch):
    monkeypatch.setattr(tiles, "_has_dot_products", lambda dtype: True)
    random = np.random.default_rng(0)
    codes, zeros = random.integers(2**bits, size=(70, 20)), random.integers(2**bits, size=(3, 20))
    a = random.integers(-127, 128, (rows, 70)).astype("f")
    a[:, ::32], codes[:32, 0], a[0, :32] = 127, 2**bits - 1, -127  # Each run's scale is 1, and one sum is the largest.
    weight = ops.pack_quantized(codes, whole((3, 20)), zeros, bits=bits, compute="int8")
    assert_near(ops.matmul(a, weight, target=target), a.astype(float) @ weight.unpack())


def test_quantised_activations_keep_their_range_and_their_nans(monkeypatch):
    monkeypatch.setattr(tiles, "_has_dot_products", lambda dtype: True)
    a, weight = (
        noise((6, 96)) * np.float32([[1], [1e30], [1e-30], [0], [1], [1]]),
        ops.pack(noise((96, 40)), 8, compute="int8"),
    )
    a[4, 50], a[5, 3] = np.nan, np.inf
    found, expected = ops.matmul(a, weight), a[:4].astype(float) @ weight.unpack()
    assert (abs(found[:4] - expected) <= 0.02 * abs(expected).max(1, keepdims=True)).all()
    assert not np.isfinite(found[4:]).any()


def test_bfloat16_compute_rounds_both_sides(monkeypatch):
    monkeypatch.setattr(tiles, "_has_dot_products", lambda dtype: True)
    a, w = noise((9, 40)), noise((40, 20), seed=1)
    expected = exact(a.astype("bfloat16")) @ exact(w.astype("bfloat16"))
    assert_near(ops.matmul(a, ops.pack(w, compute="bfloat16")), expected.numpy())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("magnitude", [1, 1e-30, 1e30, 0])
def test_quantising_errs_by_half_a_step(bits, magnitude):
    w = noise((100, 20)) * np.float32(magnitude)
    w[:32, 0] = np.resize([magnitude, -magnitude], 32)
    peaks = np.concatenate([np.broadcast_to(abs(part).max(0), part.shape) for part in np.split(w, [32, 64, 96])])
    assert (abs(ops.pack(w, bits).unpack() - w) <= peaks / (2**bits - 1) * 1.01).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dense_weights_and_single_columns_come_back_as_they_were(dtype):
    weight = ops.pack(w := noise((13, 35), dtype)[::-1])
    assert_same(weight.unpack(), w.astype("f"))
    assert_same(weight.unpack([34, 0, 34]), w[:, [34, 0, 34]].astype("f"))
    assert weight.unpack([]).shape == (13, 0) and weight.bits is None


@pytest.mark.parametrize(("lowest", "zeros"), [(0, 8), (-8, 0), (0, noise((3, 5))), (-8, whole((3, 5), "int8"))])
def test_codes_scales_and_zero_points_are_kept(lowest, zeros):
    codes, scales = np.arange(40 * 5).reshape(40, 5) % 16 + lowest, noise((3, 5))
    each = [np.broadcast_to(x, (3, 5)).repeat(16, 0)[:40].astype("f") for x in (zeros, scales)]
    weight = ops.pack_quantized(codes, scales, zeros, bits=4, group_size=16)
    assert_same(weight.unpack(), (codes.astype("f") - each[0]) * each[1])


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "BF16", "F16", "Q4_1"])
def test_a_gguf_file_is_read_with_no_loss(name, tmp_path):
    kind, writer = gguf.GGMLQuantizationType[name], gguf.GGUFWriter(tmp_path / "w.gguf", "llama")
    writer.add_tensor("w", gguf.quantize(noise((20, 64)), kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    (tensor,) = gguf.GGUFReader(tmp_path / "w.gguf").tensors
    if name == "Q4_1":
        with pytest.raises(tw.ArgumentError, match="w, of type Q4_1"):
            ops.pack_gguf(tensor)
    else:
        assert_same(ops.pack_gguf(tensor).unpack(), gguf.dequantize(tensor.data, kind).T)


def test_one_weight_serves_both_libraries_and_any_batch():
    weight = pickle.loads(pickle.dumps(ops.pack(torch.from_numpy(noise((64, 24))).bfloat16(), 4)))
    a, values = noise((2, 2, 64)), weight.unpack()
    assert values.dtype is torch.float32 and weight.nbytes == 64 * 32 // 2 + 2 * 32 * 2
    for given in (a, torch.from_numpy(a), a[0, 0], a[:0], a[:, ::-1]):
        found = ops.matmul(given, weight)
        assert type(found) is type(given)
        assert_near(np.asarray(found), np.asarray(given) @ values.double().numpy())


def test_a_pickle_of_the_first_format_opens():
    weight = pickle.loads((Path(__file__).parent / "samples" / "packed-format1.pickle").read_bytes())
    codes, zeros = np.arange(16 * 3).reshape(16, 3) * 7 % 16, np.arange(6).reshape(2, 3).repeat(8, 0)
    assert_same(weight.unpack(), ((codes - zeros) * 0.25).astype("f"))
    assert (weight.bits, weight.group_size, weight.compute) == (4, 8, "int8")


@pytest.mark.parametrize(("k", "n"), [(0, 5), (5, 0)])
def test_empty_weights(k, n):
    for bits in (None, 4):
        assert_same(ops.matmul(np.ones((1, k), "f"), ops.pack(np.ones((k, n), "f"), bits)), np.zeros((1, n), "f"))


W = np.ones((64, 4), np.float32)
CODES = np.ones((64, 4), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.pack(W[0]), "should be a matrix"),
        (lambda: ops.pack([[1.0]]), "expected an array"),
        (lambda: ops.pack(CODES), "`w` is uint8"),
        (lambda: ops.pack(W, 3), "`bits` is 4 or 8"),
        (lambda: ops.pack(W, 4, 12), "multiple of 8"),
        (lambda: ops.pack(W, 4, compute="int4"), "`compute` is None"),
        (lambda: ops.pack(W, compute="int8"), "needs quantised"),
        (lambda: ops.pack(W * np.nan, 8), "NaN"),
        (lambda: ops.pack(W).unpack([4]), "from 0 to 3"),
        (lambda: ops.pack_quantized(CODES * 16, W[:2], bits=4), "4 bits do not hold"),
        (lambda: ops.pack_quantized(CODES, W[:3], bits=4), "`scales` is 3×4, and should be 2×4"),
        (lambda: ops.pack_quantized(W, W[:2], bits=4), "`codes` is float32"),
        (lambda: ops.pack_gguf(W), "expected a GGUF matrix"),
        (lambda: ops.matmul(W, ops.pack(W)), "inner sizes differ"),
        (lambda: ops.matmul(W.T.astype("e"), ops.pack(W)), "`a` is float16 and `b` is float32"),
        (lambda: ops.matmul(ops.pack(W), W), "`a`: expected a NumPy array"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()
