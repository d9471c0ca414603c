"""Small work fills the machine, and no token count or batch size compiles again."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_near, assert_same, exact, noise, on_each_kind_of_target, slow, whole
from torch.nn import functional

from tilewright import ops
from tilewright.interpreter import machine
from tilewright.ops import _softmax, dispatch, tiles
from tilewright.ops.splits import Split
from tilewright.runtime.gpu.simulated import SimulatedDevice


@pytest.fixture(autouse=True)
def threads(request, monkeypatch):
    """Plans are made for a CPU with so many."""
    monkeypatch.setattr(tiles, "thread_count", lambda: getattr(request, "param", 64))


@pytest.fixture
def blocks(monkeypatch):
    """Those of each launch on a simulated GPU, or on the interpreter, which gets a CPU's plans. None is run."""
    found = []
    for device in SimulatedDevice.__subclasses__():
        monkeypatch.setattr(device, "launch", lambda _, __, ___, count, ____: found.append(count))
    monkeypatch.setattr(machine, "run_launch", lambda launch, on: found.append(math.prod(on.sizes(launch.extents))))
    return found


def empty(*shape, dtype="float16"):
    return np.empty(shape, dtype)


SMALL = {
    "one row": lambda **on: ops.matmul(empty(1, 8192), empty(8192, 1024), **on),
    "one row, transposed": lambda **on: ops.matmul(empty(1, 8192), empty(1024, 8192).T, **on),
    "long K": lambda **on: ops.matmul(empty(128, 65536), empty(65536, 128), **on),
    "gradient": lambda **on: ops.matmul(empty(30_000, 192).T, empty(30_000, 64), **on),
    "convolution": lambda **on: ops.conv2d(empty(1, 14, 14, 256), empty(3, 3, 256, 256), padding=1, **on),
    "softmax": lambda **on: ops.softmax(empty(1 << 20), **on),
    "norm": lambda **on: ops.layer_norm(empty(3, 1 << 20), None, None, **on),
}


@pytest.mark.parametrize(
    ("name", "target", "width"),
    [
        *((name, "interpret", 64) for name in SMALL),
        *(slow(name, "sim:sm_90a", 132) for name in ("one row", "long K", "convolution", "softmax")),
    ],
)
def test_small_work_fills_the_machine(blocks, name, target, width):
    SMALL[name](target=target)
    assert blocks[0] >= 0.7 * width


@pytest.mark.parametrize("threads", [2], indirect=True)
@pytest.mark.parametrize("name", ["one row", "one row, transposed", "convolution", "norm"])
def test_work_that_fills_the_machine_takes_one_launch(blocks, name):
    SMALL[name](target="interpret")
    assert len(blocks) == 1 and blocks[0] >= 2


@pytest.fixture
def is_split(monkeypatch):
    """Checks that every kernel of a test splits its work."""
    splits, compiled = [], dispatch.compiled

    def watch(program, parameters, *rest):
        splits.append(any(isinstance(parameter, Split) for parameter in parameters))
        return compiled(program, parameters, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "compiled", watch)
        yield
    assert splits and all(splits)


@on_each_kind_of_target("cpu")
@pytest.mark.usefixtures("is_split")
def test_a_product_split_along_k(target):
    check_product("float16", (2, 20, 2100), (2, 2100, 50), target)


@pytest.mark.slow
@pytest.mark.usefixtures("is_split")
def test_a_split_product_of_int8():
    check_product("int8", (3, 5000), (5000, 70), None)


def check_product(dtype, left, right, target):
    wide = "int32" if dtype == "int8" else dtype
    a, b, bias = whole(left, dtype), whole(right, dtype, 1), whole(right[-1], wide, 2)
    expected = np.maximum(a.astype("float32") @ b.astype("float32") + bias, 0).astype(wide)
    assert_same(ops.matmul(a, b, bias=bias, activation="relu", target=target), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("is_split")
def test_a_split_sum_repeats_bit_for_bit():
    x, dy = noise((20_001, 40)), noise((20_001, 70), seed=1)
    assert_near(first := ops.matmul(x.T, dy), (exact(x).T @ exact(dy)).numpy())
    for _ in range(20):
        assert_same(ops.matmul(x.T, dy), first)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:sm_90a"], indirect=True)
@pytest.mark.usefixtures("is_split")
def test_a_split_convolution(target):
    x, w, bias = whole((1, 4, 5, 560), "float16"), whole((3, 3, 280, 80), "float16", 1), whole(80, "float16", 2)
    layouts = exact(x).permute(0, 3, 1, 2), exact(w).permute(3, 2, 0, 1), exact(bias)
    expected = functional.conv2d(*layouts, padding=1, groups=2).permute(0, 2, 3, 1).numpy().astype("float16")
    assert_same(ops.conv2d(x, w, bias=bias, padding=1, groups=2, target=target), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:gfx942"], indirect=True)
@pytest.mark.usefixtures("is_split")
def test_a_split_softmax_in_place(target, monkeypatch):
    x = noise((4 if target == "cpu" else 1, 35_001)) * 5
    x[0, :20_000], x[1:2], x[2:3, -1], x[3:, 9000] = -np.inf, -np.inf, np.nan, np.inf
    expected = exact(x).softmax(-1).numpy()
    monkeypatch.setattr(dispatch, "_naming", lambda *_: pytest.fail("it was copied"))
    assert_near(ops.softmax(x, out=x, target=target), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("is_split")
@pytest.mark.parametrize("eps", [0, 1e-5])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_split_norm_of_any_magnitude(name, eps):
    usual, info = np.random.default_rng(0).uniform(-1, 1, 50_001), ml_dtypes.finfo("float32")
    steps = np.arange(50_001) // 8192
    rows = [usual * size for size in (1, 1e19, float(info.max), 1e-20, 1e-30)]
    rows += [usual + 1e5, usual * 1e30 + 1e35, usual * 1e6**steps, steps, np.where(steps == 3, np.nan, usual)]
    x, weight = np.float32(rows), noise(50_001)
    found = ops.layer_norm(x, weight, None, eps) if name == "layer_norm" else ops.rms_norm(x, weight, eps)
    for row, expected in zip(
        found, getattr(functional, name)(exact(x), (50_001,), exact(weight), eps=eps), strict=True
    ):
        assert_near(row, expected.numpy())


@pytest.mark.slow
@pytest.mark.usefixtures("is_split")
@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"], indirect=True)
def test_a_split_norm_in_place(target, monkeypatch):
    x = noise(33_000) + 3
    expected = functional.layer_norm(exact(x), x.shape).numpy()
    monkeypatch.setattr(dispatch, "_naming", lambda *_: pytest.fail("it was copied"))
    assert_near(ops.layer_norm(x, None, None, out=x, target=target), expected)


def labels(*shape):
    return np.zeros(shape, "int64")


def column_major(*shape):
    return np.empty(shape, "float16", order="F")


def heads(batch, tokens):
    return empty(batch, tokens, 3, 32).swapaxes(1, 2)


def cached(batch, tokens):
    return empty(batch, 3, 1600, 32)[:, :, :tokens]


WEIGHTS = empty(320, 1536).T
PACKED = ops.pack(np.ones((64, 80), "float16"), bits=8)
CALLS = {
    "linear": lambda b, t, **on: ops.matmul(empty(b, t, 1536), WEIGHTS, **on),
    "linear of a slice": lambda b, t, **on: ops.matmul(empty(b, t, 200)[..., :64], empty(64, 80), **on),
    "linear of the last token": lambda b, t, **on: ops.matmul(empty(b, t, 64)[:, -1], empty(64, 80), **on),
    "linear of the first tokens": lambda b, t, **on: ops.matmul(empty(b, 1600, 64)[:, :t], empty(64, 80), **on),
    "linear into a cache": lambda b, t, **on: ops.matmul(
        empty(b, t, 64), empty(64, 80), out=empty(b, 1600, 80)[:, :t], **on
    ),
    "linear of columns": lambda b, t, **on: ops.matmul(column_major(b * t, 64), empty(64, 80), **on),
    "linear of channels": lambda b, t, **on: ops.matmul(empty(b, 64, t).swapaxes(1, 2), empty(64, 80), **on),
    "linear with a batch of one": lambda b, t, **on: ops.matmul(empty(b, t, 64), empty(1, 64, 80), **on),
    "weights first": lambda b, t, **on: ops.matmul(empty(80, 64), empty(b * t, 64).T, **on),
    "weights first, by rows": lambda b, t, **on: ops.matmul(empty(80, 64), empty(64, b * t), **on),
    "weights first, batched": lambda b, t, **on: ops.matmul(empty(80, 64), empty(b, t, 64).swapaxes(1, 2), **on),
    "weights of each head": lambda b, t, **on: ops.matmul(heads(b, t), empty(3, 32, 48), **on),
    "similarities": lambda b, t, **on: ops.matmul(empty(b * t, 32), empty(b * t, 32).T, **on),
    "scores": lambda b, t, **on: ops.matmul(heads(b, t), cached(b, t + 9).swapaxes(2, 3), **on),
    "weighted values": lambda b, t, **on: ops.matmul(empty(b, 3, t, t + 9), cached(b, t + 9), **on),
    "values' gradient": lambda b, t, **on: ops.matmul(empty(b, 3, t, t).swapaxes(2, 3), heads(b, t), **on),
    "keys' gradient": lambda b, t, **on: ops.matmul(heads(b, t).swapaxes(2, 3), empty(b, 3, t, t), **on),
    "linear and its gradient": lambda b, t, **on: (
        ops.matmul(empty(b * t, 64), empty(80, 64).T, **on),
        ops.matmul(empty(b * t, 64).T, empty(b * t, 80), **on),
    ),
    "packed, the last token": lambda b, t, **on: ops.matmul(empty(b, t, 64)[:, -1], PACKED, **on),
    "batched": lambda b, t, **on: ops.matmul(empty(b, t, 64), empty(b, 64, 48), **on),
    "gradient": lambda b, t, **on: ops.matmul(empty(b * t, 96).T, empty(b * t, 64), **on),
    "conv2d": lambda b, t, **on: ops.conv2d(empty(b * t, 2, 2, 256), empty(3, 3, 256, 256), padding=1, **on),
    "add": lambda b, t, **on: ops.add(empty(b, t, 64), empty(b, t, 64), **on),
    "add a bias": lambda b, t, **on: ops.add(empty(b, t, 64), empty(64), **on),
    "add a slice": lambda b, t, **on: ops.add(empty(b, t, 64), empty(b, t, 200)[..., :64], **on),
    "add positions": lambda b, t, **on: ops.add(empty(b, t, 64), empty(1, t, 64), **on),
    "add to each token": lambda b, t, **on: ops.add(empty(b, 1, 64), empty(b, t, 64), **on),
    "add a mask": lambda b, t, **on: ops.add(empty(b, 3, t, t), empty(b, 1, t, t), **on),
    "add to each row": lambda b, t, **on: ops.add(empty(b, 3, t, t), empty(b, 3, t, 1), **on),
    "add columns": lambda b, t, **on: ops.add(column_major(b, t, 64), empty(b, t, 64), **on),
    "add the last token": lambda b, t, **on: ops.add(empty(b, t, 640)[:, -1], empty(b, 640), **on),
    "gated_activation": lambda b, t, **on: ops.gated_activation(empty(b, t, 96), **on),
    "rope": lambda b, t, **on: ops.rope(empty(b, t, 3, 32).swapaxes(1, 2), labels(b, t), offset=labels(b), **on),
    "sample": lambda b, t, **on: ops.sample(empty(b * t, 100), top_k=labels(b * t), **on),
    "softmax": lambda b, t, **on: ops.softmax(empty(b, t, 40_000), **on),
    "softmax of scores": lambda b, t, **on: ops.softmax(empty(b, 3, t, t), **on),
    "softmax_backward of scores": lambda b, t, **on: dispatch.dispatch(
        "softmax_backward", _softmax._plan_backward, (empty(b, 3, t, t),) * 2, (), None, on["target"]
    ),
    "rms_norm of the last token": lambda b, t, **on: ops.rms_norm(empty(b, t, 64)[:, -1], None, **on),
    "rms_norm of columns": lambda b, t, **on: ops.rms_norm(column_major(b * t, 64), None, **on),
    "cross_entropy of the last token": lambda b, t, **on: ops.cross_entropy(
        empty(b, t, 40_000)[:, -1], labels(b, t)[:, -1], **on
    ),
    "cross_entropy_backward": lambda b, t, **on: ops.cross_entropy_backward(
        None, empty(b, t + 1, 100)[:, :-1], labels(b, t + 1)[:, 1:], **on
    ),
    "attention": lambda b, t, **on: ops.attention(
        heads(b, t), *[cached(b, t + 9)] * 2, mask=empty(b, 1, t, t + 9), query_offset=labels(b), causal=True, **on
    ),
    "attention_backward": lambda b, t, **on: ops.attention_backward(empty(b, 3, t, 32), *[heads(b, t)] * 3, **on),
    "transpose a cache": lambda b, t, **on: ops.transpose(cached(b, t), **on),
    "rms_norm": lambda b, t, **on: ops.rms_norm(empty(b, t, 64), empty(64), **on),
    "layer_norm_backward": lambda b, t, **on: ops.layer_norm_backward(*[empty(b, t, 64)] * 2, None, **on),
    "cross_entropy": lambda b, t, **on: ops.cross_entropy(empty(b, t, 100), labels(b, t), **on),
    "transpose": lambda b, t, **on: ops.transpose(empty(b, t, 64), **on),
    "fft": lambda b, t, **on: ops.fft(empty(b, t, 64, dtype="complex64"), **on),
    "moe": lambda b, t, **on: ops.moe(empty(b, t, 32), empty(32, 2), empty(2, 32, 16), empty(2, 16, 32), **on),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "interpret") if name in ("linear", "gradient") else slow(name, "interpret") for name in CALLS),
        # A GPU also has variants for alignment.
        *(slow(name, "sim:sm_90a") for name in ("linear", "gradient", "rope")),
    ],
)
@pytest.mark.parametrize("warm_up", [(512, 1), slow((1, 512))], ids=["prefill first", "decode first"])
def test_after_one_token_and_512_nothing_compiles(blocks, monkeypatch, name, target, warm_up):
    for tokens in warm_up:
        CALLS[name](1, tokens, target=target)
    kernels = dispatch.compiled.cache_info().misses
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    for batch in (1, 2, 7, 40):
        for tokens in (1, 2, 3, 5, 8, 13, 16, 17, 32, 33, 64, 80, 100, 129, 257, 700, 1500)[: 200 // batch]:
            CALLS[name](batch, tokens, target=target)
    assert dispatch.compiled.cache_info().misses == kernels


def numbers(*shape):
    return whole(shape, "float16", seed=len(shape) + shape[-2])


PRODUCTS = {
    "weights first": lambda b, t: (numbers(20, 24), numbers(b * t, 24).T),
    "columns": lambda b, t: (numbers(24, b * t).T, numbers(24, 40)),
    "one output's gradient": lambda b, t: (numbers(b * t, 1).T, numbers(b * t, 40)),
    "scores": lambda b, t: (numbers(b, t, 2, 24).swapaxes(1, 2), numbers(1, 2, t + 3, 24).swapaxes(2, 3)),
    "keys' gradient": lambda b, t: (numbers(b, t, 24).swapaxes(1, 2), numbers(b, t, t)),
    "weighted values": lambda b, t: (numbers(1, 2, t, t), numbers(b, 1, 150, 24)[:, :, :t]),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [*(slow(name, "cpu") for name in PRODUCTS), slow("weights first", "sim:sm_90a"), slow("scores", "sim:sm_80")],
)
def test_a_product_whose_inner_sizes_are_seen_to_vary(monkeypatch, name, target):
    monkeypatch.setattr(dispatch.Call, "compiles_siblings", False)
    for batch, tokens in ((1, 1), (2, 20), (1, 140)):
        a, b = PRODUCTS[name](batch, tokens)
        bias = whole(b.shape[-1], "float16")
        expected = a.astype("float32") @ b.astype("float32") + bias
        assert_same(ops.matmul(a, b, bias=bias, target=target), expected.astype("float16"))


@on_each_kind_of_target("cpu")
def test_one_kernel_adds_however_the_leading_axes_broadcast(monkeypatch, target):
    monkeypatch.setattr(dispatch.Call, "compiles_siblings", False)
    for left, right in itertools.product([(2, 3), (1, 3), (2, 1), (1, 1)], repeat=2):
        a, b = numbers(*left, 24), numbers(*right, 32)[..., :24]
        assert_same(ops.add(a, b, target=target), a + b)
    assert dispatch.compiled.cache_info().misses == 1


@pytest.mark.slow
def test_with_no_target_named_the_other_kernels_are_ready_to_run(monkeypatch):
    x, w = torch.from_numpy(whole((512, 600))), torch.from_numpy(whole((600, 70), seed=1))
    ops.matmul(x, w)
    assert dispatch.compiled.cache_info().misses == 1
    ops.matmul(x[:1], w)
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    for tokens in (2, 3, 7, 16, 17, 40, 100, 300):
        assert torch.equal(ops.matmul(x[:tokens], w), x[:tokens] @ w)
