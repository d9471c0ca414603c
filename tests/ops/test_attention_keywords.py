"""Masks, caches and decoding. Compiles are dear, so each test combines keywords and tries many values on one kernel."""

import numpy as np
import pytest
import torch
from attention_reference import check_backward, check_forward, operands, paged, reference
from helpers import assert_near, assert_same, exact, noise, on_each_kind_of_target

import tilewright as tw
import tilewright.language as T
from tilewright import ops
from tilewright.ops import dispatch, tiles
from tilewright.runtime.gpu import executable

LEAST, MOST = -(2**31), 2**31 - 1
SLOPES = np.float32([0.1, 0.2, 0.05, 0.3])
CAPPED_ALIBI = {
    "score_mod": lambda score, batch, head, query, key: 3 * T.tanh(score / 3) + SLOPES[head] * (key - query) / 4,
    "modify": lambda score, batch, head, query, key: 3 * (score / 3).tanh() + exact(SLOPES)[head] * (key - query) / 4,
}


def int32(*values):
    return np.array(values, "int32")


def patchy_mask(queries, keys):
    """Some tiles are hidden, some are clear and the rest are mixed. One query sees nothing."""
    mask = np.random.default_rng(0).random((2, 1, queries, keys)) < 0.5
    mask[0, ..., : keys * 2 // 3], mask[1, ..., : keys * 2 // 3], mask[1, :, -1] = False, True, False
    return mask


def additive(mask, heads=4):
    return np.where(mask, noise((heads, *mask.shape[2:])), -np.inf).astype("float32")


@pytest.fixture
def many_threads(monkeypatch):
    monkeypatch.setattr(tiles, "thread_count", lambda: 64)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each kernel's call, by name."""
    found = []

    def noted(*build, compiled=dispatch.compiled):
        kernel = compiled(*build)
        names = [param.name for param in kernel.params]
        return lambda *args: (found.append(dict(zip(names, args, strict=True))), kernel(*args))

    noted.cache_clear = dispatch.compiled.cache_clear
    monkeypatch.setattr(dispatch, "compiled", noted)
    return found


@on_each_kind_of_target(usual="cpu")
def test_decoding_from_a_cache(target, many_threads):
    """Whatever the offsets and lengths are, even out of range."""
    for queries, offsets, lengths, window in (
        (1, int32(299, 70), int32(300, 300), MOST + 5),
        (3, int32(200, -2), int32(150, MOST), 100),
        (7, int32(MOST, 30), int32(305, 33), MOST),
        (2, int32(LEAST, 100), int32(50, LEAST), 1),
    ):
        arrays = operands(2, 6, 2, queries, 300, 32, 16, "float16")
        check_forward(arrays, target, query_offset=offsets, key_lengths=lengths, window=window)


@pytest.mark.slow
@on_each_kind_of_target(usual="cpu")
def test_offsets_lengths_and_pages_may_have_64_bits(target):
    (q, k, v), far = operands(2, 2, 1, 3, 40, 16, 16, "float16"), np.iinfo("int64")
    for offsets, lengths in (
        ([30, 2**32 + 1], [2**32 + 1, 20]),
        ([far.max, far.min], [far.max, 40]),
        ([9, 9], [far.min, 7]),
    ):
        wide = {"query_offset": np.int64(offsets), "key_lengths": np.int64(lengths), "page_table": np.int64([[1], [0]])}
        narrow = {name: value.clip(LEAST, MOST).astype("int32") for name, value in wide.items()}
        found, expected = (ops.attention(q, k, v, causal=True, **given, target=target) for given in (wide, narrow))
        assert np.array_equal(found, expected) and found.any()


@pytest.mark.slow
@on_each_kind_of_target(usual="cpu")
def test_decoding_from_pages_with_a_mask_and_a_score_mod(target):
    arrays, mask = operands(2, 4, 2, 3, 288, 32, 16, "bfloat16"), additive(patchy_mask(3, 288))
    check_forward(arrays, target, mask=mask, key_lengths=int32(277, 5), page_size=24, **CAPPED_ALIBI)


@pytest.mark.slow
@on_each_kind_of_target(usual="cpu")
def test_both_passes_with_every_keyword_but_pages(target):
    """With a soft cap, float16 makes its own statistics and bfloat16 takes the saved ones."""
    queries, keys = (150, 1100) if target == "cpu" else (70, 200)
    dtype = "bfloat16" if target == "sim:sm_90a" else "float16"
    arrays, mask = operands(2, 4, 2, queries, keys, 16, 16, dtype), patchy_mask(queries, keys)
    for offsets, lengths, window in (
        (int32(keys - queries, -20), int32(keys - 9, 45), 100),
        (int32(LEAST, MOST - keys), int32(MOST, -1), 7),
    ):
        options = {"mask": mask, "query_offset": offsets, "key_lengths": lengths, "window": window}
        check_backward(arrays, target, ways=["saved"], **options, **CAPPED_ALIBI)


@pytest.mark.slow
def test_saved_statistics_with_padding_as_transformers_gives_it():
    """It hides with the least finite number, and a query that sees only that weighs all keys alike."""
    arrays, mask = operands(2, 4, 2, 140, 270, 16, 16, "float32"), additive(patchy_mask(140, 270))
    options = {"causal": True, "query_offset": 130, **CAPPED_ALIBI}
    check_backward(arrays, ways=["saved"], mask=mask, **options)
    mask[0, :, :, :200] = np.finfo("float32").min
    check_backward(arrays, ways=["saved"], mask=mask, **options)


@pytest.mark.slow
def test_a_prompt_in_chunks_against_pages():
    q, k, v = operands(2, 4, 2, 300, 300, 16, 16, "float32")
    *pools, table = paged(k, v, 20)
    chunks = [
        ops.attention(q[:, :, start:stop], *pools, page_table=table, causal=True, query_offset=start)
        for start, stop in ((0, 130), (130, 160), (160, 300))
    ]
    assert_near(np.concatenate(chunks, 2), reference(*map(exact, (q, k, v)), True).numpy())


@pytest.mark.slow
def test_pages_and_a_mask_that_span_more_than_32_bits():
    """Only the parts of them that are touched get memory."""
    q, k, _ = operands(1, 2, 1, 2, 32, 8, 8, "float16")
    pool, mask = np.zeros((2**24 + 2, 1, 16, 8), "float16"), np.zeros((2, 2**31 + 32), bool)[:, -32:]
    pool[-2:], mask[...] = k.reshape(2, 1, 16, 8), patchy_mask(2, 32)[0, 0]
    found = ops.attention(q, pool, pool, mask=mask, page_table=int32([2**24, 2**24 + 1]), key_lengths=int32(30))
    assert_near(found, reference(*map(exact, (q, k, k)), mask=mask, key_lengths=30).numpy(), "float16")


@pytest.mark.slow
def test_keywords_with_nothing_to_attend_to():
    for batch, queries, keys in (0, 2, 5), (2, 0, 5), (2, 2, 0):
        arrays, lengths = operands(batch, 2, 1, queries, keys, 8, 8, "float32"), np.full(batch, 3, "int32")
        options = {"mask": np.ones((batch, 1, queries, keys), bool), "window": 2, "query_offset": lengths}
        assert_same(ops.attention(*arrays, **options, target="interpret"), np.zeros_like(arrays[0]))
        gradients = ops.attention_backward(arrays[0], *arrays, **options, target="interpret")
        for gradient, array in zip(gradients, arrays, strict=True):
            assert_same(gradient, np.zeros_like(array))


def test_a_page_that_no_table_names_has_no_effect():
    q, k, v = operands(1, 1, 1, 32, 32, 8, 8, "float32")
    pools = [np.concatenate([np.full((1, 1, 16, 8), np.nan, "f"), x.reshape(2, 1, 16, 8)]) for x in (k, v)]
    found = ops.attention(q, *pools, page_table=int32([1, 2]), causal=True, target="interpret")
    assert_near(found, reference(*map(exact, (q, k, v)), True).numpy())


def test_a_page_that_does_not_exist_reads_as_zeros():
    q, k, v = operands(1, 2, 1, 1, 40, 8, 8, "float32")
    *pools, table = paged(k, v, 8)
    table[0, 1:4], k[:, :, 8:32], v[:, :, 8:32] = (-1, MOST, LEAST), 0, 0
    found = ops.attention(q, *pools, page_table=table, target="interpret")
    assert_near(found, reference(*map(exact, (q, k, v))).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("queries", [2, 20])
def test_masks_of_every_shape_and_stride(queries):
    arrays, full = operands(2, 4, 2, queries, 70, 8, 8, "float32"), noise((2, 4, queries, 70)) > -0.5
    masks = [full[tuple(slice(None if keeps else 1) for keeps in kept)] for kept in np.ndindex(2, 2, 2, 2)]
    masks += [
        full[0],
        full[0, 0],
        full[0, 0, 0],
        full[0, 0, 0, :1].reshape(()),
        full[..., ::-1],
        np.asfortranarray(full),
    ]
    for mask in (*masks, np.broadcast_to(full[:, :1, :, :1], full.shape)):
        check_forward(arrays, "interpret", mask=mask)


@pytest.mark.slow
def test_hidden_tiles_are_never_read():
    """Their NaN would survive a weight of zero."""
    q, k, v = operands(1, 1, 1, 130, 1536, 8, 8, "float32")
    options = {"mask": np.arange(1536) // 384 != 2, "query_offset": 1400, "window": 900}
    dout, spoiled = noise(q.shape, seed=3), v.copy()
    spoiled[:, :, :384] = spoiled[:, :, 768:1152] = np.nan
    for rows in (130, 1):
        assert_same(*(ops.attention(q[:, :, :rows], k, values, **options) for values in (spoiled, v)))
    for pair in zip(*(ops.attention_backward(dout, q, k, values, **options) for values in (spoiled, v)), strict=True):
        assert_same(*pair)
        assert np.isfinite(pair[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "wanted"), [("cpu", 64), ("sim:sm_90a", 132)], indirect=["target"])
def test_decoding_fills_the_machine_and_repeats(target, wanted, many_threads, launches):
    arrays = operands(1, 8, 4, 1, 2500, 16, 16, "float16")
    found = ops.attention(*arrays, target=target)
    assert_near(found, reference(*map(exact, arrays)).numpy(), "float16")
    assert 4 * launches[0]["splits"] >= wanted
    assert_same(ops.attention(*arrays, target=target), found)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"], indirect=True)
def test_one_token_and_512_compile_all_that_serving_needs(target, monkeypatch):
    variants, compile_program = [], executable.compile_program
    monkeypatch.setattr(executable, "compile_program", lambda *args: variants.append(args) or compile_program(*args))

    def serve(batch, tokens, earlier):
        keys = earlier + tokens
        q = noise((batch, tokens, 2, 16), "float16").swapaxes(1, 2)
        k, v = noise((2, batch, 1, 512, 16), "float16", 1)[:, :, :, :keys]
        mask = np.arange(keys) >= np.arange(batch).reshape(-1, 1, 1, 1).repeat(tokens, 2)
        options = {"mask": mask, "causal": True, "query_offset": earlier, "key_lengths": np.full(batch, keys, "int32")}
        check_forward([q, k, v], target, **options)
        return dispatch.compiled.cache_info().currsize, len(variants)

    serve(1, 1, 0)
    compiled = serve(1, 512, 0)
    assert compiled[0] == 2
    for sizes in (1, 1, 511), (3, 1, 36), (2, 2, 0), (1, 9, 300), (5, 17, 2), (1, 49, 0), (2, 131, 130), (1, 20, 491):
        assert serve(*sizes) == compiled, sizes


def test_a_new_offset_needs_no_new_plan():
    arrays = [torch.tensor(x) for x in operands(1, 2, 1, 1, 30, 8, 8, "float32")]
    for offset in (3, np.int64(29), 0):
        found = ops.attention(*arrays, causal=True, query_offset=offset, target="interpret")
        assert_near(found.numpy(), reference(*(x.double() for x in arrays), True, query_offset=offset).numpy())
    assert len(dispatch._plans) == 1


Q, K, V = operands(2, 2, 1, 3, 8, 4, 4, "float32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True}, r"(?s)`causal` needs `query_offset`.*query_offset=5 .*query_offset=0"),
        ({"window": 2, "key_lengths": int32(8, 8)}, "`window` needs `query_offset`"),
        ({"window": 0}, "`window`: expected None or an integer of at least 1, got 0"),
        ({"query_offset": 1.5}, "`query_offset`: expected an integer .* got 1.5"),
        ({"query_offset": 2**31}, "`query_offset`: expected an integer from -2147483648 to 2147483647"),
        ({"query_offset": np.zeros(2, "int16")}, "`query_offset` is int16"),
        ({"key_lengths": int32(8)}, "`key_lengths` is 1, and should be 2"),
        ({"mask": np.ones((3, 7), bool)}, "`mask` is 3×7, which does not broadcast to the scores' 2×2×3×8"),
        ({"mask": np.ones((1, 1, 1, 1, 8), bool)}, "does not broadcast"),
        ({"mask": np.ones(8, "int64")}, "`mask` is int64"),
        ({"mask": torch.ones(8)}, "`mask` is a PyTorch tensor"),
        ({"page_table": int32(0, 1)}, "`page_table` is 2, "),
        ({"page_table": np.zeros((2, 1), "float32")}, "`page_table` is float32"),
        ({"score_mod": 3}, "`score_mod`: expected a function"),
    ],
)
def test_bad_keywords_are_explained(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        ops.attention(Q, K, V, **options, target="interpret")


def test_the_backward_pass_needs_the_offset_too():
    with pytest.raises(tw.ArgumentError, match="attention_backward: `causal` needs `query_offset`"):
        ops.attention_backward(Q, Q, K, V, causal=True)
