"""The operators that work along the last axis."""

import numpy as np
import pytest
from helpers import assert_near, exact, noise
from torch.nn import functional

from tilewright import ops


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


@pytest.mark.slow_on("cpu:avx2", "cpu:neon", "sim:sm_90a")
def test_on_each_target(target):
    check_all((2, 19, 100), "float16", target)


@pytest.mark.parametrize(("shape", "dtype"), [((3000, 7), "float32"), ((1024,), "bfloat16"), ((3, 70001), "float32")])
def test_short_and_long_rows(shape, dtype):
    check_all(shape, dtype)


def test_a_large_mean_costs_no_accuracy():
    check_all((40, 3000), mean=1e5)


def test_an_outlier_costs_the_other_elements_no_accuracy():
    x = noise((4, 3000))
    np.fill_diagonal(x, 1e5)
    np.testing.assert_allclose(ops.layer_norm(x, None, None), functional.layer_norm(exact(x), (3000,)), rtol=2e-6)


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
