"""What all operators share: kinds of array, `out=`, compiling rarely, and errors."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same, noise, slow, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import tilewright as tw
from tilewright import ops
from tilewright.ops import dispatch

A, B = whole((20, 20)), whole((20, 20), seed=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_give_tensors(dtype):
    a, b = torch.tensor(A, dtype=dtype), torch.tensor(B, dtype=dtype)
    assert torch.equal(ops.matmul(a.T, b), a.T @ b)
    assert ops.matmul(a, b, out=a) is a
    assert torch.equal(a, torch.from_numpy(A @ B).to(dtype))


@pytest.mark.parametrize("view", [lambda x: x[:20, :20], lambda x: x[:20, :20].T, lambda x: x[::-2, ::2]])
def test_a_strided_out_is_filled_and_nothing_beside_it(view):
    found, expected = np.zeros((2, 40, 40), "float32")
    out, view(expected)[...] = view(found), A @ B
    assert ops.matmul(A, B, out=out) is out
    assert_same(found, expected)


def test_an_out_that_overlaps_an_input_gets_the_result_of_the_old_values():
    ops.transpose(A, out=np.empty_like(A))  # The plan is made for an `out` that is apart.
    x = A.copy()
    ops.transpose(x, out=x)
    assert_same(x, A.T)


def test_results_that_share_memory_are_written_in_order():
    *_, dweight, dbias = ops.layer_norm_backward(A, B, None, target="interpret")
    both = np.zeros(30, "float32")
    ops.layer_norm_backward(A, B, None, out=(np.empty_like(A), both[:20], both[10:]), target="interpret")
    assert_same(both, np.concatenate([dweight[:10], dbias]))


def test_a_read_only_result_is_refused_before_another_is_written():
    dy, dweight, dbias = A.copy(), np.zeros(20, "float32"), FROZEN[0]
    with pytest.raises(tw.ArgumentError, match="layer_norm_backward: `dbias` is read-only"):
        ops.layer_norm_backward(dy, B, None, out=(dy, dweight, dbias), target="interpret")
    assert_same(dy, A)


def test_autograd_learns_that_out_was_overwritten():
    weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * saved).sum()
    ops.add(torch.ones(4), torch.ones(4), out=saved, target="interpret")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_masked_array_is_refused_even_where_a_plan_would_fit_it():
    masked, call = np.ma.masked_less(A, 0), partial(ops.add, target="interpret")
    call(A, A), call(A, A, out=B.copy())
    with pytest.raises(tw.ArgumentError, match="`b` is a masked array"):
        call(A, masked)
    with pytest.raises(tw.ArgumentError, match="`out` is a masked array"):
        call(A, A, out=masked)


def test_one_row_may_have_a_negative_stride():
    row = A[::-1][:1]
    assert_same(ops.matmul(row, B, target="interpret"), row @ B)
    assert_same(ops.add(row, B[0], target="interpret"), row + B[0])


def test_new_sizes_rarely_compile():
    for rows in range(130, 170):
        ops.matmul(whole((rows, 20)), B)
        ops.layer_norm(whole((rows, 20)), None, None)
        ops.softmax(whole((3, rows)))
        ops.attention(*[whole((rows % 3 + 1, 2, rows, 8))] * 3)
    assert dispatch.compiled.cache_info().currsize == 4


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(3)), st.lists(st.sampled_from([1, 2]), min_size=3, max_size=3), st.data())
def test_a_reshape_is_a_view_exactly_where_numpys_is(order, steps, data):
    x = np.zeros((4, 2, 6), "float32")[tuple(slice(None, None, step) for step in steps)].transpose(order)
    shape = data.draw(st.sampled_from([(-1,), (x.shape[0], -1), (-1, x.shape[2]), (1, 2, -1), (-1, 1, 2)]))
    expected = x.reshape(shape)
    found = dispatch.Call("", None, (x,), (), None, None)._describe("x", x).reshaped(*expected.shape)
    assert found.is_staged != np.shares_memory(x, expected)
    assert all(n == 1 or 4 * a == b for n, a, b in zip(found.shape, found.strides, expected.strides, strict=True))


IMAGE, FILTER, HEADS = noise((1, 4, 4, 6)), noise((3, 3, 6, 4)), noise((1, 3, 4, 8))
FROZEN = np.broadcast_to(np.zeros((20, 20), "float32"), (20, 20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.matmul(A, B[:7]), "matmul: the inner sizes differ: `a` is 20×20 and `b` is 7×20"),
        (lambda: ops.matmul(A.astype("float16"), B), "`a` is float16 and `b` is float32"),
        (lambda: ops.matmul(A, B.astype("int8")), "`a` is float32 and `b` is int8"),
        (lambda: ops.add(A, B.astype("float16")), "`a` is float32 and `b` is float16"),
        (lambda: ops.matmul(A.astype(float), B.astype(float)), "`a` is float64"),
        (lambda: ops.matmul(A, torch.from_numpy(B)), "`b` is a PyTorch tensor on cpu, but .* a NumPy array"),
        (lambda: ops.matmul(A.tolist(), B), "`a`: expected a NumPy array .* got list"),
        (lambda: ops.matmul(A, None), "`b`: expected"),
        (lambda: ops.matmul(torch.eye(2).to_sparse(), torch.eye(2)), "dense"),
        (lambda: ops.matmul(A, B, bias=A[0, :3]), "`bias` is 3, and should be 20"),
        (lambda: ops.matmul(A, B, activation="tanh"), "one of None, 'relu', 'gelu', 'gelu_tanh', 'silu'"),
        (lambda: ops.matmul(A, B, activation=A), "`activation` is one of"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, causal=A), "`causal`: expected True or False"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, scale=1e-50), "`scale`: .* within float32's range"),
        (lambda: ops.matmul(A, B, bias=A[0].astype("float16")), "`bias` is float16, and the result is float32"),
        (lambda: ops.matmul(A, B, out=A[:3]), "`out` is 3×20, and should be 20×20"),
        (lambda: ops.matmul(A, B, out=A.astype("float16")), "`out` is float16"),
        (lambda: ops.matmul(A, B, out=FROZEN), "matmul: .*read-only"),
        (lambda: ops.matmul(A, B, out=np.broadcast_to(A[0], A.shape)), "broadcast view"),
        (lambda: ops.matmul(noise((2, 3, 3)), noise((3, 3, 3))), "batch axes do not broadcast"),
        (lambda: ops.conv2d(IMAGE, FILTER, groups=2), "conv2d: the channels differ"),
        (lambda: ops.conv2d(IMAGE, FILTER, stride=(1, 0)), "`stride`: expected an integer of at least 1"),
        (lambda: ops.conv2d(IMAGE, FILTER, dilation=2), "larger than the padded image"),
        (lambda: ops.attention(HEADS, HEADS[:, :2], HEADS[:, :2]), "3 heads of `q` are not a multiple"),
        (lambda: ops.attention(HEADS[0], HEADS[0], HEADS[0]), r"\(batch, head, sequence, dim\)"),
        (lambda: ops.attention_backward(*[HEADS] * 4, result=HEADS), "`result` and `lse` go together"),
        (lambda: ops.attention_backward(*[HEADS] * 4, result=HEADS, lse=HEADS), "`lse` is .* one entry for each query"),
        (lambda: ops.layer_norm(A, A[0, :3], None), "`weight` is 3, and should be 20"),
        (lambda: ops.rms_norm(A, A[0], -1), "`eps`"),
        (lambda: ops.layer_norm_backward(A, A, A[0], out=A), r"a tuple \(dx, dweight, dbias\)"),
        (lambda: ops.fft(A), "complex64"),
        (lambda: ops.transpose(A[0]), "two axes"),
        (lambda: ops.add(A, A[0, :3]), "do not broadcast"),
        (lambda: ops.moe(A, A[:, :2], noise((2, 20, 3)), noise((2, 3, 20)), top_k=3), "`top_k`"),
    ],
)
def test_mismatches_are_explained_in_the_operators_terms(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()


NEGATED = {
    "matmul": (ops.matmul, [(4, 8), (8, 4)]),
    "conv2d": (ops.conv2d, [(1, 4, 4, 2), (1, 1, 2, 2)]),
    "attention": (ops.attention, [(1, 1, 4, 8)] * 3),
    "layer_norm": (ops.layer_norm, [(2, 8), (8,), (8,)]),
    "rms_norm": (ops.rms_norm, [(2, 8), (8,)]),
    "softmax": (ops.softmax, [(2, 8)]),
    "add": (ops.add, [(2, 8), ()]),
    "transpose": (ops.transpose, [(2, 8)]),
    "fft": (ops.fft, [(2, 8)]),
    "moe": (ops.moe, [(2, 8), (8, 2), (2, 8, 8), (2, 8, 8)]),
    "attention_backward": (ops.attention_backward, [(1, 1, 4, 8)] * 4),
    "layer_norm_backward": (ops.layer_norm_backward, [(2, 8), (2, 8), (8,)]),
}


@pytest.mark.parametrize("name", [name if name in ("add", "softmax", "fft") else slow(name) for name in NEGATED])
def test_a_lazily_negated_view_counts_as_the_values_that_it_shows(name):
    operator, shapes = NEGATED[name]
    given = [torch.randn(shape, dtype=torch.complex64 if name == "fft" else torch.float32) for shape in shapes]
    expected = operator(*given)
    torch.testing.assert_close(operator(*(torch._neg_view(-tensor) for tensor in given)), expected, rtol=0, atol=0)
    out = tree_map(lambda result: torch._neg_view(torch.zeros_like(result)), expected)
    operator(*given, out=out)
    torch.testing.assert_close(tree_map(torch.resolve_neg, out), expected, rtol=0, atol=0)


IN_PLACE = {
    "add": lambda x, w, **out: ops.add(x, w, **out),
    "add to itself": lambda x, w, **out: ops.add(x, x, **out),
    "softmax": lambda x, w, **out: ops.softmax(x, **out),
    "rms_norm": lambda x, w, **out: ops.rms_norm(x, w, **out),
    "layer_norm": lambda x, w, **out: ops.layer_norm(x, w, w, **out),
}


@pytest.mark.parametrize("target", ["cpu", slow("sim:sm_80")])
@pytest.mark.parametrize("shape", [(37, 100), (2, 20_000)])
@pytest.mark.parametrize("name", IN_PLACE)
def test_an_operator_that_reads_each_element_first_works_in_place_with_no_copy(name, shape, target, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=shape).astype("f"), rng.normal(size=shape[1]).astype("f")
    expected = IN_PLACE[name](x, w, target=target)
    monkeypatch.setattr(dispatch, "_naming", lambda *_: pytest.fail("it was copied"))
    assert IN_PLACE[name](x, w, out=x, target=target) is x
    np.testing.assert_array_equal(x, expected)
