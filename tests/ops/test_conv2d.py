import pytest
import torch
from helpers import assert_near, exact, noise

from tilewright import ops

pytestmark = pytest.mark.sweep("orders")


def check(image, filter, dtype="float32", target=None, view=lambda x: x, **options):
    x, w, bias = view(noise(image, dtype)), view(noise(filter, dtype, 1)), noise(filter[-1], dtype, 2)
    expected = torch.conv2d(exact(x).permute(0, 3, 1, 2), exact(w).permute(3, 2, 0, 1), exact(bias), **options)
    found = ops.conv2d(x, w, bias=bias, activation="relu", target=target, **options)
    assert_near(found, expected.relu().permute(0, 2, 3, 1).numpy(), dtype)


@pytest.mark.parametrize(
    ("image", "filter", "dtype", "options"),
    [
        ((2, 7, 6, 16), (3, 3, 16, 24), "float16", {"padding": 1}),
        ((1, 9, 8, 10), (2, 3, 5, 10), "float32", {"stride": (2, 1), "padding": (0, 3), "dilation": 2, "groups": 2}),
        ((2, 6, 7, 20), (3, 3, 1, 20), "bfloat16", {"stride": 2, "padding": 1, "groups": 20}),
        ((1, 4, 19, 36), (2, 3, 4, 18), "float32", {"padding": 1, "groups": 9}),
    ],
)
def test_each_form_on_each_target(target, image, filter, dtype, options):
    check(image, filter, dtype, target, **options)


@pytest.mark.parametrize(
    ("image", "filter", "dtype", "options"),
    [
        ((1, 30, 31, 3), (7, 7, 3, 64), "float32", {"stride": 2, "padding": 3}),
        ((3, 5, 5, 389), (3, 3, 389, 300), "float32", {"padding": [1, 1]}),
        ((2, 12, 9, 33), (3, 3, 33, 40), "bfloat16", {"padding": 4, "dilation": 4}),
        ((2, 12, 9, 32), (3, 3, 32, 40), "bfloat16", {"padding": 1}),
        ((2, 5, 6, 7), (1, 1, 7, 9), "float32", {}),
        ((2, 5, 6, 7), (1, 1, 7, 9), "float32", {"stride": 2, "padding": 1}),
        ((1, 8, 8, 4), (3, 3, 1, 8), "float32", {"groups": 4}),
        ((1, 3, 40, 560), (2, 9, 8, 560), "float32", {"groups": 70, "padding": 2, "dilation": (1, 2)}),
        ((1, 5, 21, 300), (3, 3, 3, 300), "float16", {"groups": 100, "stride": 2}),
        ((1, 23, 1, 24), (3, 1, 24, 24), "float32", {}),
        ((0, 5, 5, 4), (3, 3, 4, 4), "float32", {}),
    ],
)
def test_shapes(image, filter, dtype, options):
    check(image, filter, dtype, **options)


def test_pytorchs_own_layouts_as_views():
    check((2, 8, 8, 6), (3, 3, 6, 5), padding=1, view=lambda x: x.transpose(3, 2, 0, 1).copy().transpose(2, 3, 1, 0))
