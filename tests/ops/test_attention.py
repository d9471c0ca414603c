import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_near, exact, noise, on_each_kind_of_target, slow, whole
from simulators import make_strict

from tilewright import ops
from tilewright.ops import dispatch, tiles

pytestmark = pytest.mark.sweep("orders")


def operands(batch, heads, key_heads, queries, keys, dim, value_dim, dtype):
    shapes = (batch, heads, queries, dim), (batch, key_heads, keys, dim), (batch, key_heads, keys, value_dim)
    return [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def scaled(array, factor):
    return (array.astype("float64") * factor).astype(array.dtype)


def masked_scores(q, k, causal=False, scale=None):
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & causal, -torch.inf)


def reference(q, k, v, causal=False, scale=None):
    return masked_scores(q, k, causal, scale).softmax(-1) @ v.repeat_interleave(q.shape[1] // k.shape[1], 1)


def check_backward(arrays, dtype, target=None, dout_scale=1, saved_only=False, **options):
    leaves = [exact(x).requires_grad_() for x in arrays]
    result = reference(*leaves, **options)
    dout = scaled(noise(result.shape, dtype, 3), dout_scale)
    result.backward(exact(dout))
    saved = dict(zip(("result", "lse"), ops.attention(*arrays, return_lse=True, target=target, **options), strict=True))
    for given in [saved] if saved_only else [{}, saved]:
        gradients = ops.attention_backward(dout, *arrays, target=target, **options, **given)
        for found, leaf in zip(gradients, leaves, strict=True):
            assert_near(found, leaf.grad.numpy(), dtype)


@pytest.mark.parametrize(
    ("dtype", "causal"),
    [
        ("float32", False),
        ("float16", True),
    ],
)
def test_grouped_heads_on_each_target(target, dtype, causal):
    arrays = operands(1, 2, 1, 70, 75, 32, 32, dtype)
    assert_near(
        ops.attention(*arrays, causal=causal, target=target), reference(*map(exact, arrays), causal).numpy(), dtype
    )


@on_each_kind_of_target(usual="cpu")
def test_the_log_sum_exp_is_a_second_result(target):
    q, k, v = operands(1, 2, 1, 70, 75, 16, 16, "float16")
    out = np.empty_like(q), np.empty((70, 2, 1), "float32").T
    result, lse = ops.attention(q, k, v, causal=True, scale=-0.3, return_lse=True, out=out, target=target)
    assert_near(result, reference(*map(exact, (q, k, v)), True, -0.3).numpy(), "float16")
    assert_near(lse, masked_scores(exact(q), exact(k), True, -0.3).logsumexp(-1).numpy())


@pytest.mark.slow
def test_gradients_on_each_target(target):
    check_backward(operands(1, 2, 1, 40, 37, 16, 16, "float16"), "float16", target, causal=True)


@pytest.mark.slow
def test_gradients_on_hopper_use_only_wgmma_over_several_tiles(monkeypatch):
    kernels = []

    def noted(*given, compiled=dispatch.compiled):
        kernels.append(compiled(*given))
        return kernels[-1]

    make_strict(monkeypatch, "")
    with mock.patch.object(dispatch, "compiled", noted):
        check_backward(operands(1, 2, 1, 203, 150, 64, 32, "float16"), "float16", "sim:sm_90a", causal=True)
    sources = [kernel.get_kernel_source() for kernel in kernels]
    assert len(sources) == 3 and all("wgmma.mma" in source and "mma.sync" not in source for source in sources)


CASES = [
    ((2, 4, 2, 300, 450, 64, 40), "float32", {}),
    ((1, 2, 2, 450, 300, 24, 24), "float32", {"causal": True, "scale": -0.3}),
    ((1, 3, 1, 260, 260, 64, 64), "bfloat16", {"causal": True}),
    ((2, 4, 1, 1, 500, 33, 33), "float32", {"scale": 0}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "dtype", "options"), CASES)
def test_sequences_of_several_tiles(sizes, dtype, options):
    arrays = operands(*sizes, dtype)
    assert_near(ops.attention(*arrays, **options), reference(*map(exact, arrays), **options).numpy(), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [((2, 4, 2, 300, 260, 24, 16), "float32", {"causal": True, "scale": -0.3}), slow(*CASES[0]), slow(*CASES[2])],
)
def test_gradients_over_several_tiles(sizes, dtype, options):
    check_backward(operands(*sizes, dtype), dtype, **options)


def test_heads_that_are_views_and_scores_that_would_overflow():
    fused = noise((2, 50, 3, 4, 16)) * 30
    q, k, v = (fused[:, :, part].transpose(0, 2, 1, 3) for part in range(3))
    np.testing.assert_allclose(ops.attention(q, k, v), reference(*map(exact, (q, k, v))), atol=0.02)


def check_both(arrays, dtype, target, dout_scale=1, **options):
    expected = reference(*map(exact, arrays), **options).numpy()
    assert_near(ops.attention(*arrays, target=target, **options), expected, dtype)
    # Each way takes long to compile for a GPU, and the one with saved statistics falls back on the other's loop.
    check_backward(arrays, dtype, target, dout_scale, saved_only=target.startswith("sim:"), **options)


@pytest.mark.slow
@on_each_kind_of_target(usual="sim:sm_80")
@pytest.mark.parametrize(
    ("dtype", "size", "causal"), [("float16", 1e4, True), slow("bfloat16", 1e15, False), slow("float32", 1e6, True)]
)
def test_scores_so_large_that_one_key_takes_all_the_weight(target, dtype, size, causal):
    """The gradients of the queries and keys are then exactly zero. Keys with equal scores share the weight evenly."""
    q, k, v = operands(1, 2, 1, 40, 70, 16, 16, dtype)
    q, k, dout = scaled(q, size), scaled(k, size), noise(q.shape, dtype, 3)
    check_both([q, k, v], dtype, target, causal=causal)
    q, k = (scaled(whole(x.shape, dtype, seed) // 3, 2 ** int(np.log2(size))) for seed, x in enumerate((q, k)))
    leaf = exact(v).requires_grad_()
    reference(exact(q), exact(k), leaf, causal).backward(exact(dout))
    assert_near(ops.attention_backward(dout, q, k, v, causal=causal, target=target)[2], leaf.grad.numpy(), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_saved_statistics_are_used_exactly_where_they_are_good_enough(dtype):
    """Of three heads, one is ordinary, one has a very sharp softmax, and one has values far from zero."""
    q, k, v = operands(1, 3, 3, 140, 140, 16, 16, dtype)
    q[0, 1], k[0, 1] = 6, np.eye(140, 1) * 0.6 + k[0, 1] / 50
    v[0, 2] += 30
    dout, leaves = noise(q.shape, dtype, 3), [exact(x).requires_grad_() for x in (q, k, v)]
    reference(*leaves).backward(exact(dout))
    result, lse = ops.attention(q, k, v, return_lse=True)
    own = ops.attention_backward(dout, q, k, v)

    def heads_that_fell_back(**saved):
        found = ops.attention_backward(dout, q, k, v, **saved)
        for gradient, leaf in zip(found, leaves, strict=True):
            assert_near(gradient[0, 0], leaf.grad[0, 0].numpy(), dtype)
        return [
            all(np.array_equal(a[0, head], b[0, head]) for a, b in zip(found, own, strict=True)) for head in range(3)
        ]

    assert heads_that_fell_back(result=result, lse=lse) == [False, True, True]
    for wrong in (result[..., ::-1], np.zeros_like(result), np.full_like(result, np.nan)):
        assert all(heads_that_fell_back(result=wrong, lse=lse))
    for wrong in (lse + 0.1, lse - 200, lse * np.inf):
        assert all(heads_that_fell_back(result=result, lse=wrong))


@pytest.mark.slow
@on_each_kind_of_target(usual="cpu")
def test_gradients_of_scores_that_float16_could_not_hold(target):
    q, k, v = operands(1, 2, 1, 40, 70, 16, 16, "float16")
    for keys, values, dout, scale in (1e3, 1, 1, 2e-7), (1e-3, 1e-3, 1e-3, 1e5), (1e-3, 1e3, 1e3, None):
        arrays = scaled(q, keys), scaled(k, keys), scaled(v, values)
        check_backward(arrays, "float16", target, dout_scale=dout, causal=True, scale=scale)


@pytest.mark.slow
@on_each_kind_of_target(usual="sim:sm_80")
@pytest.mark.parametrize(("dim", "value_dim"), [(45, 70), slow(70, 20), slow(20, 70)])
def test_heads_that_are_wider_than_a_tile(target, monkeypatch, dim, value_dim):
    for name in ("attention", "attention_backward"):
        monkeypatch.setattr(tiles, name, lambda *_: tiles.Tile(16, 16, 32))
    check_both(operands(1, 2, 1, 20, 37, dim, value_dim, "float16"), "float16", target, causal=True, scale=-0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dim", "value_dim"), [("float32", 513, 300), ("bfloat16", 576, 512)])
def test_wide_heads(gpu, dtype, dim, value_dim):
    check_both(operands(1, 1, 1, 18, 20, dim, value_dim, dtype), dtype, gpu)


def test_no_keys_give_zeros():
    assert not ops.attention(*operands(1, 1, 1, 3, 0, 8, 8, "float32")).any()


@pytest.mark.slow
def test_no_keys_give_zero_gradients():
    q, k, v = operands(1, 1, 1, 3, 0, 8, 8, "float16")
    assert not ops.attention_backward(q, q, k, v)[0].any()


def test_no_matrix_of_scores_is_allocated():
    arrays = operands(1, 1, 1, 2048, 2048, 8, 8, "float32")
    ops.attention(*arrays)
    tracemalloc.start()
    ops.attention(*arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * arrays[0].nbytes


@pytest.mark.slow
def test_wide_float32_heads_fit_the_smallest_shared_memory():
    arrays = operands(1, 1, 1, 70, 40, 256, 256, "float32")
    assert_near(ops.attention(*arrays, target="sim:sm_86"), reference(*map(exact, arrays)).numpy())
