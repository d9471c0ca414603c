import numpy as np
import pytest
from activations import ACTIVATIONS
from helpers import assert_near, assert_same, exact, noise, on_each_kind_of_target

from tilewright import ops

pytestmark = pytest.mark.sweep("gfx950")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_each_target(target, dtype):
    a, b = noise((2, 37, 70), dtype), noise(70, dtype, 1)
    assert_same(ops.add(a, b, target=target), a + b)
    assert_same(ops.transpose(a, target=target), a.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("left", "right"),
    [((300, 301), (300, 301)), ((4, 1, 5), (3, 1)), ((), (9,)), ((), ()), ((0, 3), (3,)), ((2, 3, 4, 5), (2, 1, 1, 5))],
)
def test_add_broadcasts(left, right):
    a, b = noise(left), noise(right, seed=1)
    assert_same(ops.add(a, b), a + b)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[::-1, ::-1], lambda x: x.repeat(2, 1)[:, ::2]])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_strided_operands(view, dtype):
    a, b = view(noise((530, 530), dtype)), noise((530, 530), dtype, 1)
    assert_same(ops.add(a, b), a + b)
    assert_same(ops.transpose(a), a.T)


@on_each_kind_of_target("cpu")
def test_a_gated_activation_of_one_projection(target):
    x = (noise((2, 7, 2 * 75)) * 3).astype("bfloat16")
    expected = ACTIVATIONS["silu"](exact(x[..., :75])) * exact(x[..., 75:])
    assert_near(ops.gated_activation(x, target=target), expected.numpy(), "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gated_activation_of_two_slices_in_place(activation):
    x = noise((5, 70)) * 4
    x[0, :5] = [np.nan, 1e20, -1e20, 0, -30]
    gate, up, rest = x[:, :33], x[:, 33:66], x[:, 33:].copy()
    expected = (ACTIVATIONS[activation](exact(gate)) * exact(up)).numpy()
    ops.gated_activation(gate, up, activation=activation, out=gate)
    np.testing.assert_allclose(gate, expected, rtol=2e-6, atol=2e-6)
    assert_same(x[:, 33:], rest)
