import pytest
from helpers import assert_same, noise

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
