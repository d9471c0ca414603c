"""What a `score_mod` may read, that it never goes stale, and its derivative."""

import enum
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from attention_reference import check_backward, check_forward, operands, reference
from helpers import assert_near, exact, noise, refused

import tilewright as tw
import tilewright.language as T
from tilewright import ops
from tilewright.ir.operators import Op
from tilewright.ops import derivatives, dispatch
from tilewright.ops.score_mod import traced

ARRAYS = operands(2, 4, 2, 3, 20, 8, 8, "float32")
SLOPES = np.float32([0.1, 0.2, 0.05, 0.3])


def check(score_mod, modify, **options):
    check_forward(ARRAYS, "interpret", score_mod, modify, **options)


def alibi(score, batch, head, query, key, slopes=SLOPES):
    return score + slopes[head] * (key - query)


def test_new_lambdas_numbers_and_arrays_are_seen_with_no_new_plan():
    def call(cap, slopes, shift):
        check(
            lambda s, b, h, i, j: cap * T.tanh(s / cap) + slopes[h] * abs(j - i + shift),
            lambda s, b, h, i, j: cap * torch.tanh(s / cap) + exact(slopes)[h] * abs(j - i + shift),
            query_offset=11,
        )

    slopes = SLOPES.copy()
    call(2.0, slopes, 3)
    slopes *= 3
    call(2.0, slopes, 3)
    call(0.7, SLOPES, -4)
    assert len(dispatch._plans) == 1


class Sign(enum.Enum):
    PLUS = 1


class Layer:
    def __init__(self):
        self.tables, self.sign = {"slopes": [SLOPES]}, Sign.PLUS

    def __call__(self, score, batch, head, query, key):
        assert isinstance(self, Layer) and self.sign is Sign.PLUS
        return alibi(score, batch, head, query, key, self.tables.get("slopes")[0])


@pytest.mark.slow
def test_arrays_are_found_wherever_the_function_keeps_them():
    held = SimpleNamespace(slopes=SLOPES)
    for score_mod in (
        alibi,
        Layer(),
        Layer().__call__,
        partial(alibi, slopes=SLOPES.copy()),
        lambda s, b, h, i, j: s + SLOPES[h] * (j - i),
        lambda *arguments: alibi(*arguments, held.slopes),
    ):
        check(score_mod, partial(alibi, slopes=exact(SLOPES)))
    assert dispatch.compiled.cache_info().currsize == 1


@pytest.mark.slow
def test_a_modules_tensors_of_any_rank_and_type():
    class Bias(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.tensor(noise((5, 4), "float64")).T)
            self.documents, self.gain = torch.arange(40).reshape(2, 20) // 7, torch.tensor(1.5)

        def forward(self, score, batch, head, query, key):
            is_apart = self.documents[1][key] != self.documents[batch, query]
            return score * self.gain + self.table[head, key // 4] + self.table[-1, 0] * is_apart

    found = ops.attention(*map(torch.tensor, ARRAYS), score_mod=Bias(), target="interpret")
    assert_near(found.numpy(), reference(*map(exact, ARRAYS), modify=Bias()).numpy())


def test_a_macro_may_branch_and_hide_keys():
    @T.macro
    def score_mod(score, batch, head, query, key):
        result = T.alloc_var("float32", score)
        if key % 3 == 0 and SLOPES[head] > 0.15:
            result = max(score, 0.25) * 2
        elif batch == 1:
            result += 1 if key < 9 else SLOPES[head]
        return result if query != 1 else -T.infinity("float32")

    def modify(score, batch, head, query, key):
        others = score + (batch == 1) * torch.where(key < 9, 1, exact(SLOPES)[head])
        result = torch.where((key % 3 == 0) & (exact(SLOPES)[head] > 0.15), score.clamp(min=0.25) * 2, others)
        return result.masked_fill(query == 1, -torch.inf)

    check(score_mod, modify)


@pytest.mark.slow
def test_gradients_where_the_function_is_steep_or_not_finite_on_hidden_scores():
    """Its slope would take float16 gradients out of range, and a key after the query gives NaN."""
    check_backward(
        operands(1, 2, 1, 40, 40, 16, 16, "float16"),
        ways=["own"],
        causal=True,
        scale=1e-3,
        score_mod=lambda s, b, h, i, j: 300 * s * T.rsqrt(i - j + 1) + T.log(40 - i),
        modify=lambda s, b, h, i, j: 300 * s / abs(i - j + 1).clamp(min=1).sqrt() + (40.0 - i).log(),
    )


def test_what_is_no_score_is_refused_at_the_users_line():
    attend = partial(ops.attention, *ARRAYS, target="interpret")
    with refused("T.if_then_else"):
        attend(score_mod=lambda s, b, h, i, j: s if j < i else 0)  # here
    with refused("can only index an array"):
        attend(score_mod=lambda s, b, h, i, j: s + SLOPES.sum())  # here
    with refused("2 indices to an array of rank 1"):
        attend(score_mod=lambda s, b, h, i, j: s + SLOPES[b, h])  # here
    settings = type("Settings", (), {"slopes": SLOPES})
    with refused("reaches through a class"):
        attend(score_mod=lambda s, b, h, i, j: s + settings.slopes[h])  # here
    with refused("must return a score, not None"):
        attend(score_mod=lambda s, b, h, i, j: None)  # here
    with refused("can only compute a score"):
        attend(score_mod=lambda s, b, h, i, j: T.device_assert(s > 0) or s)  # here
    with pytest.raises(tw.CompileError, match="has no derivative"):
        ops.attention_backward(
            ARRAYS[0], *ARRAYS, score_mod=lambda s, *_: T.reinterpret(T.reinterpret(s, "int32") & -16, "float32")
        )


UNARY = (
    "exp exp2 log log2 log10 log1p sqrt rsqrt erf sin cos tan asin acos atan sinh cosh tanh asinh atanh sigmoid floor"
)
FUNCTIONS = [
    *((getattr(T, name), getattr(torch, name)) for name in UNARY.split()),
    *(
        tuple(lambda x, f=getattr(library, name): f(x * x, 0.4 - x) for library in (T, torch))
        for name in ("pow", "fmod", "copysign", "atan2", "hypot", "max", "min")
    ),
    (lambda x: T.acosh(x + 1), lambda x: (x + 1).acosh()),
    (lambda x: T.fma(x, -x, abs(x - 0.5)), lambda x: abs(x - 0.5) - x * x),
    (lambda x: T.float64(x) / (1 + x) * T.int32(x * 9), lambda x: x / (1 + x) * (x * 9).int()),
    (lambda x: T.sigmoid(x * -500), lambda x: (x * -500).sigmoid()),
]


@pytest.mark.slow
def test_each_functions_derivative_is_pytorchs():
    mods, x = [traced(lambda score, *_, f=f: f(score)) for f, _ in FUNCTIONS], np.float32([0.15, 0.35, 0.6, 0.85])

    @T.prim_func
    def slopes(X: T.Tensor(x.shape), Slopes: T.Tensor((len(mods), len(x)))):
        with T.Kernel(len(x)) as i:
            for row, mod in enumerate(mods):
                pairs = zip(mod.formula.numbers, mod.numbers, strict=True)
                numbers = {var.name: T.cast(number, var.dtype.name) for var, number in pairs}
                Slopes[row, i] = mod.formula.slope.at(numbers, X[i], 0, 0, 0, 0)

    expected = [torch.func.vmap(torch.func.grad(f))(exact(x)).numpy() for _, f in FUNCTIONS]
    np.testing.assert_allclose(tw.compile(slopes, -1, target="interpret")(x), expected, rtol=2e-5, atol=1e-7)
    on_integers = "floordiv floormod truncdiv truncmod and or xor shl shr not popcount clz lt le eq ne"
    assert set(Op) - set(derivatives._PARTIALS) == set(on_integers.split())
