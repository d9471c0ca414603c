import tracemalloc
from unittest import mock

import numpy as np
import pytest
from attention_reference import check_backward, check_forward, masked_scores, operands, reference, scaled
from helpers import assert_near, exact, noise, on_each_kind_of_target, slow, whole
from simulators import make_strict

from tilewright import ops
from tilewright.ops import dispatch, tiles

pytestmark = pytest.mark.sweep("orders")


@pytest.mark.parametrize(("dtype", "keys", "causal"), [("float32", 75, False), ("float16", 70, True)])
def test_grouped_heads_on_each_target(target, dtype, keys, causal):
    arrays = operands(1, 2, 1, 70, keys, 32, 32, dtype)
    assert_near(
        ops.attention(*arrays, causal=causal, target=target), reference(*map(exact, arrays), causal).numpy(), dtype
    )


@pytest.mark.slow
@pytest.mark.parametrize("queries", [2, 70])
def test_the_log_sum_exp_is_a_second_result(queries):
    q, k, v = operands(1, 2, 1, queries, 75, 16, 16, "float16")
    out, options = (np.empty_like(q), np.empty((queries, 2, 1), "float32").T), {"causal": True, "query_offset": 0}
    result, lse = ops.attention(q, k, v, scale=-0.3, return_lse=True, out=out, **options)
    assert_near(result, reference(*map(exact, (q, k, v)), True, -0.3).numpy(), "float16")
    assert_near(lse, masked_scores(exact(q), exact(k), True, -0.3).logsumexp(-1).numpy())


@pytest.mark.slow
def test_gradients_on_each_target(target):
    check_backward(operands(1, 2, 1, 40, 37, 16, 16, "float16"), target, ways=["saved"], causal=True)


@pytest.mark.slow
def test_gradients_on_hopper_use_only_wgmma_over_several_tiles(monkeypatch):
    kernels = []

    def noted(*given, compiled=dispatch.compiled):
        kernels.append(compiled(*given))
        return kernels[-1]

    make_strict(monkeypatch, "")
    with mock.patch.object(dispatch, "compiled", noted):
        check_backward(operands(1, 2, 1, 203, 150, 64, 32, "float16"), "sim:sm_90a", causal=True)
    sources = [kernel.get_kernel_source() for kernel in kernels]
    assert len(sources) == 3 and all("wgmma.mma" in source and "mma.sync" not in source for source in sources)


CASES = [
    ((2, 4, 2, 300, 450, 64, 40), "float32", {}),
    ((1, 2, 2, 450, 300, 24, 24), "float32", {"causal": True, "scale": -0.3}),
    ((1, 3, 1, 260, 260, 64, 64), "bfloat16", {"causal": True}),
    ((2, 4, 1, 1, 500, 33, 33), "float32", {"scale": 0}),
    ((1, 1, 1, 1100, 1100, 16, 16), "float32", {"causal": True}),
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
    check_backward(operands(*sizes, dtype), **options)


def test_heads_that_are_views_and_scores_that_would_overflow():
    fused = noise((2, 50, 3, 4, 16)) * 30
    q, k, v = (fused[:, :, part].transpose(0, 2, 1, 3) for part in range(3))
    np.testing.assert_allclose(ops.attention(q, k, v), reference(*map(exact, (q, k, v))), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "size", "causal"),
    [
        *((target, "float16", 1e4, True) for target in ("cpu", "sim:sm_80", "sim:sm_90a")),
        *((target, "bfloat16", 1e15, False) for target in ("cpu", "sim:gfx942")),
        *((target, "float32", 1e6, True) for target in ("cpu", "sim:sm_80")),
    ],
    indirect=["target"],
)
def test_scores_so_large_that_one_key_takes_all_the_weight(target, dtype, size, causal):
    """The gradients of the queries and keys are then exactly zero. Keys with equal scores share the weight evenly."""
    q, k, v = operands(1, 2, 1, 70, 70, 16, 16, dtype)
    q, k, dout = scaled(q, size), scaled(k, size), noise(q.shape, dtype, 3)
    check_backward([q, k, v], target, ways=["saved"], causal=causal)
    q, k = (scaled(whole(x.shape, dtype, seed) // 3, 2 ** int(np.log2(size))) for seed, x in enumerate((q, k)))
    leaf = exact(v).requires_grad_()
    reference(exact(q), exact(k), leaf, causal).backward(exact(dout))
    result, lse = ops.attention(q, k, v, causal=causal, return_lse=True, target=target)
    *_, dv = ops.attention_backward(dout, q, k, v, causal=causal, result=result, lse=lse, target=target)
    assert_near(dv, leaf.grad.numpy(), dtype)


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
@pytest.mark.parametrize("parts", [1, 2, 5])
def test_blocks_that_share_a_head_of_keys_sum_its_gradients_apart(parts, monkeypatch):
    monkeypatch.setattr("tilewright.ops._attention_backward.parts_in_waves", lambda *_: parts)
    check_backward(operands(2, 4, 2, 150, 70, 24, 40, "float32"), "cpu", ways=["saved"], scale=-0.2)


@pytest.mark.slow
@on_each_kind_of_target(usual="cpu")
def test_gradients_of_scores_that_float16_could_not_hold(target):
    q, k, v = operands(1, 2, 1, 70, 70, 16, 16, "float16")
    for keys, values, dout, scale in (1e3, 1, 1, 2e-7), (1e-3, 1e-3, 1e-3, 1e5), (1e-3, 1e3, 1e3, None):
        arrays = scaled(q, keys), scaled(k, keys), scaled(v, values)
        check_backward(arrays, target, dout_scale=dout, causal=True, scale=scale)


@pytest.mark.slow
@on_each_kind_of_target(usual="sim:sm_80")
@pytest.mark.parametrize(("dim", "value_dim"), [(45, 70), slow(70, 20), slow(20, 70)])
def test_heads_that_are_wider_than_a_tile(target, monkeypatch, dim, value_dim):
    for name in ("attention", "attention_backward"):
        monkeypatch.setattr(tiles, name, lambda *_: tiles.Tile(16, 16, 32))
    arrays = operands(1, 2, 1, 37, 37, dim, value_dim, "float16")
    check_backward(arrays, target, ways=["saved"], causal=True, scale=-0.1)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"], indirect=True)
def test_decoding_heads_that_are_wider_than_a_tile(target, monkeypatch):
    monkeypatch.setattr(tiles, "decode", lambda *_: tiles.Tile(16, 16, 32))
    check_forward(operands(1, 6, 2, 7, 48, 45, 70, "float16"), target, page_size=8, scale=-0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dim", "value_dim"), [("float32", 513, 300), ("bfloat16", 576, 512)])
def test_wide_heads(gpu, dtype, dim, value_dim):
    check_backward(operands(1, 1, 1, 18, 20, dim, value_dim, dtype), gpu, ways=["saved"])


@pytest.mark.parametrize("queries", [3, slow(30)])
def test_no_keys_give_zeros(queries):
    assert not ops.attention(*operands(1, 1, 1, queries, 0, 8, 8, "float32")).any()


@pytest.mark.slow
def test_no_keys_give_zero_gradients():
    q, k, v = operands(1, 1, 1, 3, 0, 8, 8, "float16")
    assert not ops.attention_backward(q, q, k, v)[0].any()


@pytest.mark.slow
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
