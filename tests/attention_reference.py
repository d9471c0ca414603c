"""Attention with all of its keywords, written out in float64 with PyTorch."""

import numpy as np
import torch
from helpers import assert_near, exact, noise

from tilewright import ops


def operands(batch, heads, key_heads, queries, keys, dim, value_dim, dtype):
    shapes = (batch, heads, queries, dim), (batch, key_heads, keys, dim), (batch, key_heads, keys, value_dim)
    return [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def scaled(array, factor):
    return (array.astype("float64") * factor).astype(array.dtype)


def _for_each_entry(value):
    return torch.as_tensor(value, dtype=torch.int64).reshape(-1, 1, 1, 1)


def masked_scores(
    q, k, causal=False, scale=None, mask=None, query_offset=0, key_lengths=None, window=None, modify=None
):
    """`modify` is a `score_mod` on whole tensors."""
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    batch, head, query, key = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    query = query + _for_each_entry(query_offset)
    hidden = (key > query) & (causal or window is not None)
    if modify:
        scores = modify(scores, batch, head, query, key)
    if window is not None:
        hidden |= key <= query - window
    if key_lengths is not None:
        hidden |= key >= _for_each_entry(key_lengths)
    if mask is not None and mask.dtype == bool:
        hidden |= torch.tensor(~mask)
    elif mask is not None:
        hidden, scores = hidden | exact(mask).isneginf(), scores + exact(mask)
    return scores.masked_fill(hidden, -torch.inf)


def reference(q, k, v, *options, **keywords):
    scores = masked_scores(q, k, *options, **keywords)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return weights @ v.repeat_interleave(q.shape[1] // k.shape[1], 1)


def poisoned(q, k, v, causal=False, query_offset=None, key_lengths=None, window=None, **_):
    """With NaN in the keys and values that lie beyond what each batch entry has."""
    ends = np.full(len(q), k.shape[2]) if key_lengths is None else key_lengths
    if query_offset is not None and (causal or window):
        ends = np.minimum(ends, np.int64(query_offset) + q.shape[2])
    is_beyond = np.arange(k.shape[2])[:, None] >= ends[:, None, None, None]
    return [q, *(np.where(is_beyond, x.dtype.type("nan"), x) if is_beyond.any() else x for x in (k, v))]


def paged(k, v, page_size):
    """The keys and values in shuffled pages, and their table. The first page is unused, and has NaN."""
    batch, heads, keys, _ = k.shape
    table = 1 + np.random.default_rng(0).permutation(batch * keys // page_size).astype("int32").reshape(batch, -1)
    pools = [np.full((table.size + 1, heads, page_size, x.shape[3]), np.nan, x.dtype) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table] = x.reshape(batch, heads, -1, page_size, x.shape[3]).swapaxes(1, 2)
    return *pools, table


def check_forward(arrays, target=None, score_mod=None, modify=None, page_size=None, **options):
    q, k, v = poisoned(*arrays, **options)
    k, v, table = paged(k, v, page_size) if page_size else (k, v, None)
    result, lse = ops.attention(
        q, k, v, page_table=table, score_mod=score_mod, return_lse=True, target=target, **options
    )
    assert_near(result, reference(*map(exact, arrays), modify=modify, **options).numpy(), q.dtype.name)
    assert_near(lse, masked_scores(*map(exact, arrays[:2]), modify=modify, **options).logsumexp(-1).numpy())
    return result, lse


def check_backward(arrays, target=None, dout_scale=1, ways=("own", "saved"), score_mod=None, modify=None, **options):
    """`ways` says where the statistics come from. Each takes a compile, and "saved" falls back on the other's loop."""
    leaves, dtype = [exact(x).requires_grad_() for x in arrays], arrays[0].dtype.name
    expected = reference(*leaves, modify=modify, **options)
    dout = scaled(noise(expected.shape, dtype, 3), dout_scale)
    expected.backward(exact(dout))
    for way in ways:
        saved = check_forward(arrays, target, score_mod, modify, **options) if way == "saved" else (None, None)
        given = {"result": saved[0], "lse": saved[1], "score_mod": score_mod, "target": target, **options}
        for found, leaf in zip(
            ops.attention_backward(dout, *poisoned(*arrays, **options), **given), leaves, strict=True
        ):
            assert_near(found, leaf.grad.numpy(), dtype)
