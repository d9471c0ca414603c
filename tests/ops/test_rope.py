import numpy as np
import pytest
import torch
from helpers import assert_near, assert_same, noise, slow

import tilewright as tw
from tilewright import ops
from tilewright.ops import dispatch


def rotated(x, positions, pairs, theta=10000.0, inv_freq=None, interleaved=False, attention_factor=1.0):
    """Each pair as a complex number."""
    inv_freq = theta ** -(np.arange(pairs) / pairs) if inv_freq is None else inv_freq.astype(float)
    angles = np.broadcast_to(positions, (x.shape[0], x.shape[2]))[:, None, :, None] * inv_freq
    left, right = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]) if interleaved else np.s_[:pairs, pairs : 2 * pairs]
    )
    y = x.astype(float)
    z = (y[..., left] + 1j * y[..., right]) * np.exp(1j * angles) * attention_factor
    y[..., left], y[..., right] = z.real, z.imag
    return y


@pytest.mark.parametrize(
    ("dtype", "rotary_dim", "interleaved"),
    [("float32", 20, False), slow("bfloat16", 24, True)],
)
def test_on_each_target(target, dtype, rotary_dim, interleaved):
    x = noise((2, 9, 3, 24), dtype).swapaxes(1, 2)
    found = ops.rope(x, offset=1_000_000, theta=5e5, rotary_dim=rotary_dim, interleaved=interleaved, target=target)
    expected = rotated(x, 1_000_000 + np.arange(9), rotary_dim // 2, 5e5, interleaved=interleaved)
    assert_near(found, expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dtype"), [((2, 5), "int64"), ((1, 5), "int32"), ((5,), "int32")])
def test_positions_offsets_and_frequencies_from_arrays(shape, dtype):
    x, inv_freq = noise((2, 3, 5, 16)), np.float32([1, 0.3, 1e-3])
    positions, offset = np.random.default_rng(0).integers(-9, 1 << 17, shape).astype(dtype), np.int32([7, 300])
    options = {"inv_freq": inv_freq, "interleaved": True, "attention_factor": 1.25}
    assert_near(ops.rope(x, positions, offset=offset, **options), rotated(x, positions + offset[:, None], 3, **options))


@pytest.mark.slow
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"], indirect=True)
def test_more_heads_than_a_tile_has(target, interleaved):
    x = noise((1, 37, 2, 270))
    found = ops.rope(x, offset=3, rotary_dim=262, interleaved=interleaved, target=target)
    assert_near(found, rotated(x, 3 + np.arange(2), 131, interleaved=interleaved))


@pytest.mark.slow
@pytest.mark.parametrize(("rotary_dim", "interleaved"), [(16, False), (12, True)])
def test_decoding_in_place_and_into_a_cache_takes_one_kernel_and_no_copy(monkeypatch, rotary_dim, interleaved):
    monkeypatch.setattr(dispatch, "_naming", lambda *_: pytest.fail("it was copied"))
    projections = torch.from_numpy(noise((1, 12, 6, 16))).transpose(1, 2)
    expected = rotated(projections.numpy(), np.arange(12), rotary_dim // 2, interleaved=interleaved)
    values, cache = projections[:, 4:].clone(), torch.zeros(1, 2, 14, 16)
    for start, end in [(0, 9), (9, 10), (10, 11), (11, 12)]:
        q, k = projections[:, :2, start:end], projections[:, 2:4, start:end]
        ops.rope(q, offset=start, rotary_dim=rotary_dim, interleaved=interleaved, out=q)
        ops.rope(k, offset=start, rotary_dim=rotary_dim, interleaved=interleaved, out=cache[:, :, start:end])
    assert_near(projections[:, :2].numpy(), expected[:, :2])
    assert_near(cache[:, :, :12].numpy(), expected[:, 2:4])
    assert torch.equal(projections[:, 4:], values) and not cache[:, :, 12:].any()
    assert dispatch.compiled.cache_info().currsize == 1


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)])
def test_empty(shape):
    assert_same(ops.rope(noise(shape)), noise(shape))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_dim": 5}, "5 of a head's 8 elements"),
        ({"rotary_dim": 10}, "10 of a head's 8 elements"),
        ({"rotary_dim": 4, "inv_freq": noise(4)}, "`inv_freq` is 4, and should be 2"),
        ({"positions": np.zeros(3)}, "`positions` is float64"),
        ({"positions": np.int32([0, 1])}, "`positions` is 2, and should be 2×3"),
        ({"offset": np.int32([0])}, "`offset` is 1, and should be 2"),
        ({"offset": 1.5}, "`offset`: expected an integer"),
        ({"theta": 0}, "`theta`: expected a number"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tw.ArgumentError, match=f"rope: {message}"):
        ops.rope(noise((2, 1, 3, 8)), **options)
