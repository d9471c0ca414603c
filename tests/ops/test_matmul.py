import numpy as np
import pytest
from activations import ACTIVATIONS
from helpers import assert_near, assert_same, exact, noise, on_each_kind_of_target, slow, whole

from tilewright import ops

pytestmark = pytest.mark.sweep("orders")


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [("float32", 3), ("float16", 37), ("bfloat16", 3), slow("float32", 37), slow("float16", 3), slow("bfloat16", 37)],
)
def test_a_ragged_product_with_a_bias_and_an_activation(target, dtype, rows):
    a, b, bias = noise((rows, 75), dtype), noise((75, 70), dtype, 1), noise(70, dtype, 2)
    expected = ACTIVATIONS["gelu"](exact(a) @ exact(b) + exact(bias)).numpy()
    assert_near(ops.matmul(a, b, bias=bias, activation="gelu", target=target), expected, dtype)


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize(("dtype", "rows", "flip"), [("bfloat16", 1, True), slow("float16", 37, False)])
def test_float32_keeps_its_precision_beside_narrow_weights(target, dtype, rows, flip):
    a, b, bias = noise((rows, 75)), noise((75, 70), dtype, 1), noise(70, seed=2)
    found = ops.matmul(a, b.T.copy().T if flip else b, bias=bias, target=target)
    assert_near(found, (exact(a) @ exact(b) + exact(bias)).numpy())


@pytest.mark.parametrize(
    ("m", "n", "k", "flip"), [(2, 40, 64, True), (33, 50, 101, False), (33, 50, 101, True), slow(2, 40, 64, False)]
)
def test_int8_is_exact_at_its_extremes(target, m, n, k, flip):
    a, b = (
        np.random.default_rng(s).choice([-128, 127, -1, 5], shape).astype("int8")
        for s, shape in enumerate([(m, k), (k, n)])
    )
    bias = whole(n, "int32")
    found = ops.matmul(a, b.T.copy().T if flip else b, bias=bias, activation="relu", target=target)
    assert_same(found, np.maximum(a.astype("int32") @ b.astype("int32") + bias, 0))


# The usual third of these has every pair of a dtype, a shape and a layout.
PATHS = [
    (slow if (i + j + k) % 3 else pytest.param)(dtype, *sizes, flips)
    for i, dtype in enumerate(["float32", "bfloat16", "float16", "int8"])
    for j, sizes in enumerate([(1, 1100, 520), (7, 197, 4200), (16, 256, 130), (150, 320, 1030)])
    for k, flips in enumerate(["nn", "nt", "tn"])
]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "m", "n", "k", "flips"), PATHS)
def test_every_path_at_sizes_of_several_tiles(dtype, m, n, k, flips):
    a, b = whole((m, k), dtype), whole((k, n), dtype, 1)
    expected = (a.astype("float32") @ b.astype("float32")).astype("int32" if dtype == "int8" else dtype)
    assert_same(
        ops.matmul(*(x.T.copy().T if flip == "t" else x for x, flip in zip((a, b), flips, strict=True))), expected
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 5, 7), (3, 7, 4)),
        ((3, 5, 7), (7, 4)),
        ((5, 7), (2, 7, 4)),
        ((7,), (2, 7, 4)),
        ((2, 5, 7), (7,)),
        ((7,), (7,)),
        ((5, 0), (0, 4)),
        ((0, 7), (7, 4)),
        ((0, 5, 7), (1, 7, 4)),
    ],
)
def test_batches_and_vectors_follow_numpy(left, right):
    a, b = whole(left), whole(right, seed=1)
    assert_same(ops.matmul(a, b), a @ b)


def test_a_batch_on_each_target(target):
    a, b = whole((2, 1, 20, 24), "float16"), whole((3, 24, 18), "float16", 1)
    assert_same(ops.matmul(a, b, target=target), a @ b)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_a_nan_in_its_row(activation):
    a, b = noise((20, 9)), noise((9, 11), seed=1)
    a[3, 4] = np.nan
    assert_near(ops.matmul(a, b, activation=activation), ACTIVATIONS[activation](exact(a) @ exact(b)).numpy())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("m", "n", "k"), [(2, 43, 70), (8, 43, 70), (70, 1, 43)])
def test_thin_products_with_each_instruction_set(native, dtype, m, n, k):
    a, b = whole((m, k), dtype), whole((n, k), dtype, 1).T
    expected = (a.astype("float32") @ b.astype("float32")).astype("int32" if dtype == "int8" else dtype)
    assert_same(ops.matmul(a, b, target=native), expected)
