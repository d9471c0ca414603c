"""`interpolate` runs as PyTorch's one operator, in both passes, and not as gathers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import slow
from torch import nn

from tilewright.torch.backend import reports


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, options={"target": "interpret"}, **options)


def fallbacks(function, *inputs, **options):
    run = compiled(function, **options)
    for x in inputs:
        gradient = torch.randn_like(function(x.requires_grad_()))
        found, expected = ((y := side(x), *torch.autograd.grad(y, x, gradient)) for side in (run, function))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert found[0].stride() == expected[0].stride()
    return [fallback.operator for report in reports for fallback in report.fallbacks]


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (2, {"scale_factor": 2}),
        slow(1, {"size": 11}),
        slow(3, {"scale_factor": (1.5, 2, 0.7), "mode": "nearest-exact"}),
        slow(1, {"scale_factor": 1.7, "mode": "linear"}),
        slow(2, {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
        slow(2, {"size": (4, 9), "mode": "bicubic", "align_corners": True}),
        slow(3, {"size": 4, "mode": "trilinear"}),
    ],
)
def test_each_mode(rank, options):
    x = torch.randn(2, 3, *[5, 6, 7][:rank]).movedim(1, -1).contiguous().movedim(-1, 1)
    assert fallbacks(partial(F.interpolate, **options), x) == ["interpolate", "interpolate_backward"]


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.Upsample(scale_factor=1.5), lambda x: F.interpolate(x, [2 * x.shape[3], 5])])
def test_sizes_that_change(layer):
    inputs = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 7, 9)
    assert fallbacks(layer, *inputs, dynamic=True) == ["interpolate", "interpolate_backward"]


@pytest.mark.slow
@torch.no_grad()
def test_images_stay_channels_last_around_it():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 4, 3, 3)
    torch.testing.assert_close(compiled(model)(x), model(x))
    assert [launch.kind for launch in reports[-1].launches] == ["pointwise", "matmul", "matmul"]


def in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: F.interpolate(x, size=4), lambda x: F.interpolate(-x, size=4), (x,))


def tangent(x):
    with torch.autograd.forward_ad.dual_level():
        y = F.interpolate(torch.autograd.forward_ad.make_dual(x, x.cos()), scale_factor=2)
        return torch.autograd.forward_ad.unpack_dual(y).tangent


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        torch.func.grad(lambda x: F.interpolate(x, scale_factor=2).sin().sum()),
        torch.vmap(partial(F.interpolate, size=7)),
        tangent,
        in_a_branch,
        partial(F.interpolate, size=3, mode="area"),
        partial(F.interpolate, size=3, mode="bilinear", antialias=True),
    ],
)
def test_transforms_and_other_filters(function):
    x = torch.randn(2, 3, 5, 6)
    torch.testing.assert_close(compiled(lambda x: function(x))(x), function(x))
