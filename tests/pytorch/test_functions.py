import copy
from itertools import chain

import pytest
import torch
from attention_reference import reference
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import tilewright as tw
import tilewright.torch as twt


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def sdpa(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def convolution(shapes, activation=None, **options):
    def theirs(x, w, bias):
        y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), bias, **options).permute(0, 2, 3, 1)
        return functional.silu(y) if activation else y

    return shapes, lambda x, w, bias: twt.conv2d(x, w, bias=bias, activation=activation, **options), theirs


LABELS = torch.tensor([3, -100, 0, 7])
CASES = {
    "linear": (
        [(2, 5, 8), (8, 6), (6,)],
        lambda a, b, c: twt.matmul(a, b, bias=c, activation="gelu"),
        lambda a, b, c: functional.gelu(a @ b + c),
    ),
    "fused": (
        [(5, 8), (8, 6)],
        lambda a, b: torch.ops.tilewright.matmul(a, b, None, "silu"),
        lambda a, b: functional.silu(a @ b),
    ),
    "broadcast": ([(2, 1, 5, 8), (3, 8, 6)], twt.matmul, torch.matmul),
    "vector": ([(8,), (2, 8, 6)], twt.matmul, torch.matmul),
    "dot": ([(8,), (8,)], twt.matmul, torch.matmul),
    "layer_norm": ([(2, 5, 8), (8,), (8,)], twt.layer_norm, lambda x, w, b: functional.layer_norm(x, (8,), w, b)),
    "rms_norm": ([(2, 5, 8), (8,)], twt.rms_norm, lambda x, w: functional.rms_norm(x, (8,), w, 1e-5)),
    "softmax": ([(2, 5, 8)], twt.softmax, lambda x: x.softmax(-1)),
    "cross_entropy": ([(4, 8)], lambda x: twt.cross_entropy(x, LABELS), lambda x: functional.cross_entropy(x, LABELS)),
    "narrow weights": ([(5, 8), (8, 6)], lambda a, b: twt.matmul(a, b.half()), lambda a, b: a @ b.half().float()),
    "conv2d": convolution([(2, 6, 5, 4), (3, 2, 2, 6), (6,)], "silu", padding=(1, 0), dilation=(2, 1), groups=2),
    "strided conv2d": convolution([(2, 6, 5, 4), (3, 3, 4, 2), (2,)], stride=2, padding=1),
    "pointwise conv2d": convolution([(2, 3, 3, 4), (1, 1, 4, 2), (2,)]),
    "attention": ([(2, 2, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8)], lambda *qkv: twt.attention(*qkv, causal=True), sdpa),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(name):
    shapes, *functions = CASES[name]
    inputs, found = leaves(*shapes), []
    for function in functions:
        result = function(*inputs)
        found.append([result, *torch.autograd.grad(result.sin().sum(), inputs)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case", "options"),
    [
        ("matmul", "linear", ["relu"]),
        ("conv2d", "conv2d", [(1, 1), (1, 0), (2, 1), 2, "silu"]),
        ("conv2d", "strided conv2d", [(2, 2), (1, 1), (1, 1), 1, None]),
        ("layer_norm", "layer_norm", [1e-5]),
        ("rms_norm", "rms_norm", [1e-5]),
        ("softmax", "softmax", []),
        ("cross_entropy", "cross_entropy", [LABELS, -100, "none"]),
        ("attention", "attention", [True, None]),
        ("attention_with_lse", "attention", [True, None]),
    ],
)
def test_opcheck(name, case, options):
    outcome = torch.library.opcheck(getattr(torch.ops.tilewright, name).default, (*leaves(*CASES[case][0]), *options))
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_the_result_of_attention_may_be_changed_in_place():
    shapes, *functions = CASES["attention"]
    inputs = leaves(*shapes)
    found = torch.autograd.grad(functions[0](*inputs).mul_(3).square().sum(), inputs)
    torch.testing.assert_close(
        found, torch.autograd.grad((functions[1](*inputs) * 3).square().sum(), inputs), rtol=1e-4, atol=1e-4
    )


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "interpret")


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(
    ("names", "is_compiled"),
    [
        (["dot", "softmax"], False),
        pytest.param(["pointwise conv2d", "layer_norm", "cross_entropy", "attention"], False, marks=pytest.mark.slow),
        pytest.param(["dot", "rms_norm"], True, marks=pytest.mark.slow),
    ],
)
def test_autocast_gives_pytorchs_dtypes_and_values(interpreted, names, is_compiled):
    def step(side, inputs):
        results = []
        with torch.autocast("cpu"):
            for name, (first, *others) in inputs.items():
                results += [CASES[name][side](x, *others) for x in (first, first.bfloat16())]
        return results

    inputs = {name: leaves(*CASES[name][0]) for name in names}
    ours = torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step
    found, expected = (
        [*results, *torch.autograd.grad(sum(y.float().sin().sum() for y in results), [*chain(*inputs.values())])]
        for results in (ours(1, inputs), step(2, inputs))
    )
    for result, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=wanted.abs().max().item() / 32)


def test_autocast_lowers_the_result_for_a_packed_weight_and_leaves_integers(interpreted):
    a, w, codes = torch.randn(2, 8), torch.randn(8, 4), torch.ones(2, 2, dtype=torch.int8)
    with torch.autocast("cpu"):
        for packed in (tw.ops.pack(w), tw.ops.pack(w.half()), tw.ops.pack(w, 8)):
            torch.testing.assert_close(twt.matmul(a, packed, bias=w[0]), a @ w + w[0].bfloat16(), rtol=0, atol=0.1)
        assert torch.equal(twt.matmul(codes, codes), torch.full((2, 2), 2, dtype=torch.int32))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_whatever_watches_pytorch_sees_the_operator(interpreted):
    x = torch.randn(2, 8)
    assert "tilewright.softmax" in make_fx(twt.softmax)(x).code
    assert twt.softmax(x.to("meta")).is_meta
    torch.testing.assert_close(torch.vmap(twt.softmax)(x), x.softmax(-1))
    (gradient,) = torch.autograd.grad(twt.softmax(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("offset", [3, torch.tensor([3, 3], dtype=torch.int32)])
def test_attention_passes_its_keywords_to_both_passes(interpreted, offset):
    inputs, mask = leaves((2, 2, 4, 8), (2, 1, 7, 8), (2, 1, 7, 8)), torch.arange(7) != 2
    options = {
        "mask": mask,
        "query_offset": offset,
        "key_lengths": torch.tensor([7, 5], dtype=torch.int32),
        "window": 4,
    }
    gain, slopes = 2.0, torch.tensor([0.5, 0.25])

    def modify(score, batch, head, query, key):
        return gain * score + slopes[head] * (key - query)

    is_number = isinstance(offset, int)  # The one is compiled whole, and the other has a function.
    attend = torch.compile(twt.attention, fullgraph=True, backend="aot_eager") if is_number else twt.attention
    found = attend(*inputs, score_mod=None if is_number else modify, **options)
    expected = reference(*inputs, modify=None if is_number else modify, **options | {"mask": mask.numpy()})
    gain = 5.0  # Too late to count.
    torch.testing.assert_close(
        *([result, *torch.autograd.grad(result.sin().sum(), inputs)] for result in (found, expected))
    )


@pytest.mark.slow
def test_gradients_that_attention_lacks_are_refused(interpreted):
    q, bias = leaves((1, 1, 2, 8), (2,))
    for given, options in (
        (q.detach(), {"mask": bias}),
        (q.detach(), {"score_mod": lambda score, batch, head, query, key: score + bias[key]}),
        (q, {"page_table": torch.zeros((1, 1), dtype=torch.int32)}),
    ):
        result = twt.attention(given, given, given, **options)
        with pytest.raises(tw.ArgumentError, match=r"attention: .* no (gradient for|backward pass)"):
            result.sum().backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_is_refused_and_not_taken_for_zero():
    x = torch.ones(2, 8)
    with pytest.raises(tw.ArgumentError, match="no forward-mode derivative"), forward_ad.dual_level():
        twt.softmax(forward_ad.make_dual(x, x))
    assert (twt.softmax(x) == 1 / 8).all()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.last_norm = nn.Embedding(16, 16), nn.LayerNorm(16), nn.RMSNorm(16, 1e-5)
        self.qkv, self.up, self.down = nn.Linear(16, 48), nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, tokens, ours):
        def linear(x, layer, activation=None):
            if ours:
                return twt.matmul(x, layer.weight.T, bias=layer.bias, activation=activation)
            return functional.gelu(layer(x)) if activation else layer(x)

        x = self.words(tokens)
        normal = twt.layer_norm(x, self.norm.weight, self.norm.bias) if ours else self.norm(x)
        q, k, v = linear(normal, self.qkv).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + (twt.attention(q, k, v, causal=True) if ours else sdpa(q, k, v)).transpose(1, 2).flatten(2)
        normal = twt.rms_norm(x, self.last_norm.weight) if ours else self.last_norm(x)
        logits = x + linear(linear(normal, self.up, "gelu"), self.down)
        chances = twt.softmax(logits) if ours else logits.softmax(-1)
        return functional.nll_loss(chances[:, :-1].log().mT, tokens[:, 1:])


@pytest.mark.slow
def test_a_compiled_transformer_trains_to_pytorchs_loss():
    torch.manual_seed(0)
    first, tokens, losses = Transformer(), torch.randint(16, (4, 12)), {True: [], False: []}
    for ours, history in losses.items():
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        step = torch.compile(model, fullgraph=True, backend="aot_eager") if ours else model
        for _ in range(40):
            optimizer.zero_grad()
            (loss := step(tokens, ours)).backward()
            optimizer.step()
            history.append(loss.item())
    assert losses[True] == pytest.approx(losses[False], rel=1e-3) and losses[True][-1] < losses[True][0] / 2
