"""The operators that work along the last axis."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_near, assert_same, exact, noise, on_each_kind_of_target, slow
from torch.nn import functional

from tilewright import ops

pytestmark = pytest.mark.sweep("gfx950")


def check_all(shape, dtype="float32", target=None, mean=0):
    x, dy = (noise(shape, seed=seed) + mean * (seed == 0) for seed in (0, 1))
    x, dy, weight, bias = x.astype(dtype), dy.astype(dtype), noise(shape[-1], dtype, 2), noise(shape[-1], dtype, 3)
    leaves = [exact(array).requires_grad_() for array in (x, weight, bias)]
    expected = functional.layer_norm(leaves[0], shape[-1:], *leaves[1:], 1e-3)
    expected.backward(exact(dy))
    assert_near(ops.layer_norm(x, weight, bias, 1e-3, target=target), expected.detach().numpy(), dtype)
    for found, leaf in zip(ops.layer_norm_backward(dy, x, weight, 1e-3, target=target), leaves, strict=True):
        assert_near(found, leaf.grad.numpy(), dtype)
    assert_near(
        ops.rms_norm(x, weight, target=target),
        functional.rms_norm(exact(x), shape[-1:], exact(weight), 1e-5).numpy(),
        dtype,
    )
    assert_near(ops.softmax(x, target=target), exact(x).softmax(-1).numpy(), dtype)


def test_on_each_target(target):
    check_all((2, 19, 100), "float16", target)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dtype"), [((3000, 7), "float32"), ((1024,), "bfloat16"), ((3, 70001), "float32")])
def test_short_and_long_rows(shape, dtype):
    check_all(shape, dtype)


@pytest.mark.slow
def test_a_gpu_sums_over_more_blocks_than_its_last_tile_has_rows():
    x, dy = noise((2, 131, 1032))
    _, dweight, dbias = ops.layer_norm_backward(dy, x, None, target="sim:sm_80")
    assert_near(dweight, (exact(dy) * functional.layer_norm(exact(x), x.shape[1:])).sum(0).numpy())
    assert_near(dbias, exact(dy).sum(0).numpy())


def test_a_large_mean_costs_no_accuracy():
    check_all((40, 3000), mean=1e5)


def test_an_outlier_costs_the_other_elements_no_accuracy():
    x = noise((4, 3000))
    np.fill_diagonal(x, 1e5)
    np.testing.assert_allclose(ops.layer_norm(x, None, None), functional.layer_norm(exact(x), (3000,)), rtol=2e-6)


def assert_rows_near(found, expected, dtype):
    for row, wanted in zip(found, expected.detach().numpy(), strict=True):
        assert_near(row, wanted, dtype)


@on_each_kind_of_target(usual="cpu")
@pytest.mark.parametrize(("dtype", "length"), [("float32", 100), slow("bfloat16", 7), slow("float32", 5000)])
def test_rows_whose_sums_leave_the_range_of_float32(target, dtype, length):
    """Among usual rows, which keep every bit. The last row's gradient overflows its sum instead."""
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    sizes = np.array([1, 1e19, 1e30, float(info.max), 1, 1e-20, 1e-30, float(info.smallest_normal) / 4, 1e3])[:, None]
    usual, weight = rng.uniform(-1, 1, (len(sizes), length)), rng.uniform(0.5, 1, length).astype(dtype)
    x, dy = (usual * sizes).astype(dtype), rng.uniform(0.5, 1, usual.shape) * np.maximum(sizes, 1e-20) ** 0.5
    dy[-1] = rng.uniform(0.5, 1, length) * (float(info.max) / length * 2.5)
    dy, leaves = dy.astype(dtype), [exact(array).requires_grad_() for array in (x, weight, weight)]
    for eps in (0, 1e-5, 1e-60):
        expected = functional.layer_norm(leaves[0], (length,), *leaves[1:], eps)
        assert_rows_near(found := ops.layer_norm(x, weight, weight, eps, target=target), expected, dtype)
        assert_same(found[0], ops.layer_norm(usual.astype(dtype), weight, weight, eps, target=target)[0])
        if eps != 1e-5:  # Which would leave the smallest row's results among the denormals.
            expected_rms = functional.rms_norm(exact(x), (length,), exact(weight), eps)
            assert_rows_near(ops.rms_norm(x, weight, eps, target=target), expected_rms, dtype)
        for count in (5, len(x)):
            dx, *sums = ops.layer_norm_backward(dy[:count], x[:count], weight, eps, target=target)
            wanted = torch.autograd.grad(expected[:count], leaves, exact(dy[:count]), retain_graph=True)
            assert_rows_near(dx, wanted[0][:count], dtype)
            assert_rows_near(sums, torch.stack(wanted[1:]), dtype)


@on_each_kind_of_target(usual="sim:sm_80")
@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16"), slow("float32")])
def test_softmax_of_the_largest_and_smallest_numbers(target, dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = np.array([float(info.max), 1e4, 50, float(info.smallest_normal)])[:, None]
    x = (np.random.default_rng(0).uniform(-1, 1, (4, 50)) * sizes).astype(dtype)
    x = np.vstack([x, np.full((1, 50), info.min), np.full((1, 50), info.max)])
    assert_rows_near(ops.softmax(x, target=target), exact(x).softmax(-1), dtype)


def test_the_parameters_are_optional_and_constant_rows_are_finite():
    x = np.vstack([noise((2, 9)), np.full((1, 9), 7, "float32")])
    assert_near(ops.layer_norm(x, None, None), functional.layer_norm(exact(x), (9,)).numpy())


def test_no_rows_give_zero_gradients():
    x = noise((0, 8))
    dx, dweight, dbias = ops.layer_norm_backward(x, x, noise(8))
    assert dx.shape == (0, 8) and dweight.tolist() == dbias.tolist() == [0] * 8


@pytest.mark.parametrize("length", [5, 40000])
def test_softmax_of_infinities_and_nan_is_pytorchs(length):
    x = noise((4, length))
    x[0, :-2], x[1], x[2, 1], x[3, 1] = -np.inf, -np.inf, np.nan, np.inf
    assert_near(ops.softmax(x), exact(x).softmax(-1).numpy())
