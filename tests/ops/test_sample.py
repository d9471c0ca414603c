import numpy as np
import pytest
import torch
from helpers import assert_same, noise, on_each_kind_of_target, whole

import tilewright as tw
from tilewright import ops
from tilewright.ops import dispatch


def candidates(row, temperature, top_k, top_p):
    """The tokens that may be drawn, likeliest first, and their cumulative probabilities, by sorting."""
    order = np.argsort(-row.astype(float), kind="stable")[: top_k or None]
    sums = np.exp((row[order].astype(float) - float(row.max())) / temperature).cumsum()
    sums = sums[: np.searchsorted(sums, top_p * sums[-1]) + 1]
    return order[: len(sums)], sums / sums[-1]


def check(logits, tokens, uniform, temperature=1.0, top_k=0, top_p=1.0):
    """Each token is a candidate whose interval holds its uniform number, to rounding."""
    assert (tokens.shape, tokens.dtype) == (uniform.shape, np.int32)
    settings = np.broadcast_arrays(uniform, temperature, top_k, top_p)
    for row, token, u, *options in zip(logits, tokens, *settings, strict=True):
        order, sums = candidates(row, *options)
        (rank,) = np.flatnonzero(order == token)
        assert (sums[rank - 1] if rank else 0) - 1e-6 <= u <= sums[rank] + 1e-6


@pytest.mark.slow
@on_each_kind_of_target("cpu")
def test_on_each_target(target):
    logits = np.stack([noise(700) * 3, whole(700), noise(700, seed=1), noise(700, seed=2)]).astype("bfloat16")
    logits[2, ::3] = -np.inf
    options = {
        "temperature": np.float32([0.7, 1, 5, 1]),
        "top_k": np.int32([40, 150, 600, 0]),
        "top_p": np.float32([0.9, 1, 1, 0.95]),
    }
    uniform = np.float32([0.83, 0.97, 0.999, 0.9])
    check(logits, ops.sample(logits, uniform=uniform, **options, target=target), uniform, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "dtype"), [(50_257, "float32"), (262_144, "float16")])
def test_a_large_vocabulary(length, dtype):
    uniform = np.float32([0, 0.2, 0.77, 0.9991, 1])
    logits = (noise((5, length)) * 2).astype(dtype)
    for options in [{}, {"top_p": 0.95}, {"top_k": 50, "temperature": 2}, {"top_k": 9000, "top_p": 0.8}]:
        check(logits, ops.sample(logits, uniform=uniform, **options), uniform, **options)
    assert dispatch.compiled.cache_info().currsize == 1


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sim:sm_80"], indirect=True)
def test_several_pieces_on_a_gpu(gpu):
    logits, uniform = whole((1, 17_000)), np.float32([0.9])
    check(logits, ops.sample(logits, uniform=uniform, top_k=4000, target=gpu), uniform, top_k=4000)


def test_ties_infinities_and_nans():
    def drawn(row, **options):
        logits = np.tile(np.float32([*row, *[-np.inf] * (10 - len(row))]), (201, 1))
        return set(ops.sample(logits, uniform=np.linspace(0, 1, 201, dtype="float32"), **options).tolist())

    assert drawn([1] * 10) == set(range(10))
    assert drawn([1] * 10, top_p=0.8) == set(range(8))
    assert drawn([1, 2, 1, 2, 1], top_k=3) == {0, 1, 3}
    assert drawn([1, 2, 1, 2, 1], top_k=3, top_p=0.8) == {1, 3}
    for greedy in [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}]:
        assert drawn([-0.0, 0, -1], **greedy) == {0}
    assert drawn([1, 2, 2], temperature=1e-44) == {1, 2}
    assert drawn([1, 1 + 2e-7, 1], temperature=1e38, top_k=2) == {0, 1}
    assert drawn([-np.inf, 0, -np.inf, 0], top_k=7) == {1, 3}
    assert drawn([-3.4e38, 3.4e38, 3.4e38, -200]) == {1, 2}
    assert drawn([0, np.inf, 3e38, np.inf], top_k=3) == {1, 3}
    assert drawn([]) == drawn([0, np.nan]) == drawn([np.nan], temperature=0) == {-1}


@pytest.mark.slow
def test_seeds_repeat_and_follow_the_distribution():
    odds = torch.tensor([1.0, 4, 2, 3])
    logits = odds.log().expand(40, 100, 4)
    first, again, later = (ops.sample(logits, seed=2**63 + 5, offset=offset) for offset in (0, 0, 1))
    assert first.shape == (40, 100) and torch.equal(first, again)
    for tokens in (first, later):
        torch.testing.assert_close(tokens.flatten().bincount() / 4000, odds / 10, rtol=0, atol=0.03)
    assert 0.25 < (first == later).float().mean() < 0.35
    assert not torch.equal(ops.sample(logits), ops.sample(logits))
    assert ops.sample(logits[0, 0], seed=2**63 + 5) == first[0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"], indirect=True)
def test_a_seed_gives_the_same_tokens_on_each_target(target):
    logits = noise((6, 40))
    assert_same(ops.sample(logits, seed=1, target=target), ops.sample(logits, seed=1, target="interpret"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "`temperature`: expected a number from 0"),
        ({"top_p": float("nan")}, "`top_p`: expected a number from 0 to 1"),
        ({"top_k": 2.0}, "`top_k`: expected an integer"),
        ({"top_k": np.float32([1, 2])}, "`top_k` is float32"),
        ({"uniform": noise(3)}, "`uniform` is 3, and should be 2"),
        ({"uniform": noise(2), "seed": 0}, "`uniform` leaves no use for `seed`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tw.ArgumentError, match=f"sample: {message}"):
        ops.sample(noise((2, 8)), **options)
