import numpy as np
import pytest
import torch
from helpers import assert_near, exact, noise, on_each_kind_of_target, slow

from tilewright import ops

pytestmark = pytest.mark.sweep("orders")


def check(tokens, dim, hidden, experts, top_k, dtype, is_gated, target=None, router_scale=1):
    x, router = noise((2, tokens, dim), dtype), noise((dim, experts), dtype, 1) * router_scale
    up, gate, down = (
        noise((experts, *shape), dtype, seed) / 4 for seed, shape in enumerate([(dim, hidden)] * 2 + [(hidden, dim)])
    )
    up, gate, down = (w.astype(dtype) for w in (up, gate, down))
    scores, chosen = (
        part[..., :top_k] for part in (exact(x) @ exact(router)).sort(dim=-1, descending=True, stable=True)
    )
    inner = torch.einsum("btd,edh->bteh", exact(x), exact(gate if is_gated else up))
    inner = torch.nn.functional.silu(inner) * (torch.einsum("btd,edh->bteh", exact(x), exact(up)) if is_gated else 1)
    every = torch.einsum("bteh,ehd->bted", inner, exact(down))
    expected = (every.take_along_dim(chosen[..., None], 2) * scores.softmax(-1)[..., None]).sum(2)
    found = ops.moe(x, router, up, down, w_gate=gate if is_gated else None, top_k=top_k, target=target)
    assert_near(found, expected.numpy(), dtype)


def test_on_each_target(target):
    check(20, 32, 48, 4, 2, "float16", True, target)


@pytest.mark.parametrize(("top_k", "is_gated"), [(3, True), (1, False)])
def test_several_tiles_and_ties(top_k, is_gated):
    for router_scale in (1, 0):
        check(150, 140, 200, 5, top_k, "float32", is_gated, router_scale=router_scale)


@pytest.mark.slow
@on_each_kind_of_target(usual="sim:gfx942")
def test_more_experts_than_the_router_scores_at_once(target):
    for router_scale in (1, 1000, 0):
        check(2, 16, 8, 150, 3, "float16", False, target, router_scale)


@pytest.mark.parametrize(("experts", "top_k"), [(300, 300), slow(5000, 8)])
def test_many_choices(experts, top_k):
    check(3, 8, 8, experts, top_k, "float32", False)


def test_a_nan_among_the_scores_shows_in_the_result():
    router = noise((4, 3))
    router[0, 2] = np.nan
    assert np.isnan(ops.moe(noise((2, 4)), router, noise((3, 4, 5)), noise((3, 5, 4)), target="interpret")).all()
