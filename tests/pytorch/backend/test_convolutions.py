"""Convolutions and their adjoints, forward and backward, with every kind of window."""

import math
import random

import pytest
import torch
from helpers import slow
from torch import nn

from tilewright.torch import conv2d
from tilewright.torch.backend import reports


def random_layer(seed):
    pick = random.Random(seed).choice
    rank, groups, is_transposed = pick([1, 2, 2]), pick([1, 1, 2]), pick([False, True])
    stride, taps, padding = ([pick(options) for _ in range(rank)] for options in ([1, 2, 3], [1, 2, 3, 4], [0, 1, 3]))
    options = {"stride": stride, "padding": padding, "groups": groups, "bias": pick([False, True])}
    options["dilation"] = [pick([1, 2]) if step == 1 else 1 for step in stride]
    if is_transposed:
        options["output_padding"] = [pick(range(step)) for step in stride]
    channels, filters = (groups * pick([3, 8, 9] if groups > 1 else [1, 3, 20]) for _ in range(2))
    layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(channels, filters, taps, **options)
    return layer, (pick([1, 2]), channels, *(pick([7, 8, 10]) for _ in range(rank)))


def agree(layer, shapes, target, **options):
    compiled = torch.compile(layer, backend="tilewright", fullgraph=True, options={"target": target}, **options)
    for shape in shapes:
        x = torch.randn(shape, requires_grad=True)
        inputs, gradient = [x, *layer.parameters()], torch.randn_like(layer(x))
        found, expected = ((y := run(x), *torch.autograd.grad(y, inputs, gradient)) for run in (compiled, layer))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return [fallback.operator for report in reports for fallback in report.fallbacks]


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 24))])
def test_a_random_layer_is_all_kernels(seed):
    layer, shape = random_layer(seed)
    assert not agree(layer, [shape], "cpu" if seed % 3 == 2 else "interpret")


def random_narrow_layer(seed):
    pick = random.Random(seed).choice
    rank, groups, is_transposed = pick([1, 2, 2]), pick([2, 19, 32]), pick([False, True])
    channels, filters = (groups * count for count in pick([(1, 1), (1, 1), (1, 2), (4, 4), (8, 2), (3, 5)]))
    choices = [1, 1, 2, 3], [1, 2, 3, 5, 11], [0, 1, 4], [1, 1, 2]
    stride, taps, padding, dilation = ([pick(options) for _ in range(rank)] for options in choices)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "bias": pick([False, True])}
    if is_transposed:
        options["output_padding"] = [pick(range(step)) for step in stride]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    size = [
        gap * (count - 1) + pick([9, 10] if rank > 1 else [9, 150]) for count, gap in zip(taps, dilation, strict=True)
    ]
    return nn.Sequential(kind(channels, filters, taps, groups=groups, **options), nn.Tanh()), (2, channels, *size)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 24))])
def test_a_random_layer_with_narrow_groups_is_all_kernels(seed):
    layer, shape = random_narrow_layer(seed)
    assert not agree(layer, [shape], "cpu" if seed % 2 else "interpret")


@pytest.mark.slow
def test_depthwise_gradients_for_sizes_that_change():
    layer, shapes = nn.Conv2d(20, 20, 5, 2, 2, groups=20), [(2, 20, 30, 70), (3, 20, 5, 6), (2, 20, 7, 131)]
    assert not agree(layer, shapes, "cpu", dynamic=True)
    assert [report.kind for report in reports] == ["forward", "backward"]


@pytest.mark.parametrize(("kind", "dynamic"), [(nn.Conv2d, False), slow(nn.ConvTranspose2d, True)])
def test_the_gradient_of_a_pointwise_filter_is_a_plain_product(kind, dynamic):
    assert not agree(kind(4, 5, 1), [(2, 4, 7, 9), (3, 4, 6, 8)][: 1 + dynamic], "interpret", dynamic=dynamic)
    assert [launch.kind for launch in reports[-1].launches].count("matmul") == 2


@pytest.mark.slow
def test_the_gradients_of_our_own_operator_are_kernels():
    x, w = torch.randn(2, 6, 5, 4, requires_grad=True), torch.randn(3, 3, 4, 8, requires_grad=True)
    compiled = torch.compile(conv2d, backend="tilewright", fullgraph=True)
    found, expected = (torch.autograd.grad(run(x, w, padding=1).sin().sum(), (x, w)) for run in (compiled, conv2d))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (reports[-1].kind, reports[-1].fallbacks) == ("backward", [])


@pytest.mark.slow
@pytest.mark.parametrize(("filters", "groups", "height"), [(20, 1, 7), (20, 2, 7), (8, 8, 7), (8, 2, 40)])
def test_gradients_on_a_gpu(filters, groups, height, gpu):
    assert not agree(nn.Conv2d(8, filters, 3, stride=(2, 1), padding=1, groups=groups), [(2, 8, height, 6)], gpu)


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
def test_sizes_that_change(stride):
    agree(nn.Conv2d(4, 5, 3, stride, padding="valid"), [(2, 4, 7, 9), (3, 4, 10, 8)], "cpu", dynamic=True)
    assert [report.kind for report in reports] == ["forward", "backward"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 4, 3, stride=2, dilation=2),
        nn.ConvTranspose2d(4, 4, 3, dilation=2, output_padding=1),
    ],
    ids=["strided and dilated", "a long output padding"],
)
def test_what_no_kernel_suits_is_left_to_pytorch(layer):
    assert agree(layer, [(2, 4, 7, 7)], "interpret")


def test_an_infinity_reaches_only_the_outputs_under_its_taps():
    layer, x = nn.ConvTranspose1d(1, 1, 3, stride=2), torch.tensor([[[1, math.inf, 2]]])
    with torch.no_grad():
        found = torch.compile(layer, backend="tilewright", options={"target": "interpret"})(x)
    assert found.isfinite().flatten().tolist() == [True, True, False, False, False, True, True]


@pytest.mark.parametrize("filters", [40, slow(3), slow(24), slow(160)])
@torch.no_grad()
def test_frozen_filters_that_fill_no_wide_panel(filters):
    model, x = nn.Sequential(nn.Conv2d(5, filters, 3), nn.Conv2d(filters, filters, 1)), torch.randn(2, 5, 9, 8)
    compiled = torch.compile(model, backend="tilewright", fullgraph=True, options={"freeze": True})
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
