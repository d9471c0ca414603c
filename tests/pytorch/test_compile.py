"""Kernels, `@tw.jit` functions and `ops` inside `torch.compile`. The reference is the same call in eager mode, which
other tests hold to NumPy, or else PyTorch.
"""

import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch.utils._pytree import tree_map_only

import tilewright as tw
import tilewright.language as T
import tilewright.torch as twt
from tilewright import ops

slow = pytest.mark.slow
n = T.dynamic("n")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """The graphs are the same for any target, and this one compiles nothing."""
    monkeypatch.setenv("TILEWRIGHT_TARGET", "interpret")
    torch._dynamo.reset()
    torch.manual_seed(0)


class Compiled:
    """Each call is checked against the function itself, in its results and in what it leaves in its arguments."""

    def __init__(self, function, backend="aot_eager", **options):
        def counting(graph, inputs):
            compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)  # It may make Dynamo start again.
            self.graphs += 1
            return compiled

        self.function, self.graphs = function, 0
        self.compiled = torch.compile(function, backend=counting, **{"fullgraph": True} | options)

    def __call__(self, *args):
        copies = tree_map_only(torch.Tensor, torch.clone, args)
        found, expected = self.compiled(*args), self.function(*copies)
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        for arg, copy in zip(args, copies, strict=True):
            assert not isinstance(arg, torch.Tensor) or torch.equal(arg, copy)
        return found


def random(*shape):
    return torch.randn(shape)


def scaling(factor):
    @T.prim_func
    def scaled(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i] * factor

    return scaled


@T.prim_func
def mixed(
    X: T.Tensor((2 * n,)), gain: T.float32, shift: T.int32, Total: T.Tensor(1), A: T.Tensor(n), B: T.Tensor(n + 1)
):
    with T.Kernel(1):
        Total[0] += X[0]
        for i in T.Parallel(n):
            A[i], B[i + 1] = X[2 * i] * gain, X[2 * i + 1] + shift


@T.prim_func
def running(X: T.Tensor(n), Y: T.Tensor(n)):
    with T.Kernel(1, threads=1):
        for i in T.serial(n):
            Y[i] = X[i] + 1


@tw.jit
def doubled(X, block=4, then=None):
    rows, columns = T.const("rows, columns")
    X: T.Tensor((rows, columns), T.float32)
    Y = T.empty((columns, rows + 1), T.float32)
    with T.Kernel(T.ceildiv(rows, block)) as b:
        for i, j in T.Parallel(block, columns):
            value = X[b * block + i, j] * 2
            Y[j, b * block + i] = then(value) if then else value
    return Y


# Kernels.


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_kernel_that_writes_and_returns_serves_any_size_and_scalar(backend):
    kernel = tw.compile(mixed, [4, 5])
    run = Compiled(lambda x, gain, shift, totals: kernel(x + 1, gain, shift, totals[1:2]), backend, dynamic=True)
    for size in (4, 6, 10):
        x, totals = random(size), torch.ones(3)
        first, second = run(x, size / 3, size + 3, totals)
        assert torch.equal(first, (x + 1)[::2] * (size / 3)) and totals.tolist() == [1, (x[0] + 1 + 1).item(), 1]
    assert run.graphs == 1


@slow
def test_a_kernel_sees_its_own_writes_through_an_argument_that_overlaps():
    kernel = tw.compile(running)

    run, x = torch.compile(lambda a, b: kernel(a, b), fullgraph=True, backend="aot_eager"), torch.zeros(5)
    run(torch.zeros(4), torch.zeros(4))
    run(x[:-1], x[1:])
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_another_kernel_is_another_graph_unless_it_does_the_same():
    run, x = Compiled(lambda kernel, x: kernel(x), "eager"), random(3)
    for factor in (2, 3, 2):
        assert torch.equal(run(tw.compile(scaling(factor), -1), x), x * factor)
    assert run.graphs == 2


@slow
def test_a_kernel_or_an_operator_may_be_compiled_itself():
    x = random(4)
    for function, expected in ((tw.compile(scaling(2), -1), x * 2), (ops.softmax, x.softmax(0))):
        torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), expected)


@slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_gradient_through_a_plain_call_raises_and_no_other_does(backend):
    returning, writing = tw.compile(scaling(2), -1), tw.compile(scaling(2))

    def function(w):
        writing(w, written := torch.zeros(3))
        return returning(w), written, ops.softmax(w), w * 5

    compiled, w = torch.compile(function, fullgraph=True, backend=backend), random(3).requires_grad_()
    for position, name in enumerate(["scaled", "scaled", "softmax"]):
        with pytest.raises(tw.Error, match=f"{name} has no backward"):
            compiled(w)[position].sum().backward()
    compiled(w)[3].sum().backward()
    assert w.grad.tolist() == [5] * 3


@slow
@pytest.mark.parametrize("kind", ["kernel", "operator", "custom"])
def test_a_gradient_through_a_written_input_of_the_graph_raises(kind):
    kernel = tw.compile(scaling(2))
    writers = {"kernel": kernel, "operator": lambda x, y: ops.add(x, x, out=y)}
    write = writers.get(kind) or twt.custom_op("test::write_doubled", kernel)

    def function(x, y):
        write(x, y[:3])

    compiled, w = torch.compile(function, fullgraph=True, backend="aot_eager"), random(3).requires_grad_()
    for x, y in ((w, torch.zeros(3)), (w, torch.zeros(5)), (random(3), w * 3), (w, w * 3)):
        compiled(x, y)
        assert torch.equal(y[:3], x * 2)
        with pytest.raises(tw.Error, match="has no backward"):
            (y.sum() + w.sum()).backward()


@slow
@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_parameter_that_a_graph_writes_stays_a_leaf(has_gradients, is_custom):
    kernel, x, w = tw.compile(scaling(2)), random(3), random(3).requires_grad_()
    kernel = twt.custom_op("test::write_parameter", kernel) if is_custom else kernel

    def function(x, w):
        with torch.set_grad_enabled(has_gradients):
            kernel(x, w)
        return w * w

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    compiled(x, w).sum().backward()
    assert w.is_leaf and torch.equal(w, 2 * x) and torch.equal(w.grad, 4 * x)
    if has_gradients:
        compiled(x, product := w * 3)
        with pytest.raises(tw.Error, match="has no backward"):
            product.sum().backward()


@slow
def test_an_autograd_function_may_call_kernels_in_both_passes():
    kernel = tw.compile(scaling(3), -1)

    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return kernel(x)

        @staticmethod
        def backward(ctx, grad):
            return kernel(grad.contiguous())

    x = random(4).requires_grad_()
    torch.compile(lambda x: Tripled.apply(x).square().sum(), fullgraph=True, backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, 18 * x)


# `@tw.jit` functions.


def test_an_eager_function_has_one_graph_for_all_sizes():
    run = Compiled(lambda x: doubled(x + 1, block=2) + 1, dynamic=True)
    for shape in ((3, 4), (5, 2), (2, 7)):
        x = random(*shape)
        assert torch.equal(run(x)[:, :-1], (x.T + 1) * 2 + 1)
    assert run.graphs == 1


@slow
def test_shapes_that_need_a_sizes_value_have_a_graph_for_each():
    @tw.jit
    def padded(X):
        size = T.const("size")
        X: T.Tensor(size)
        Y = T.empty(1 << size.bit_length())
        with T.Kernel(size) as b:
            Y[b] = X[b]
        return Y

    run = Compiled(lambda x: padded(x), dynamic=True)
    assert [len(run(random(size))) for size in (3, 5, 3)] == [4, 8, 4] and run.graphs == 2


@slow
def test_a_size_that_changes_what_is_written_is_refused():
    @tw.jit
    def either(X, Y):
        size = T.const("size")
        X: T.Tensor(size)
        Y: T.Tensor(size)
        with T.Kernel(1):
            T.fill(X if size < 4 else Y, 1)

    run = Compiled(lambda x, y: either(x, y), dynamic=True)
    assert run(random(3), random(3)) is None
    with pytest.raises(tw.ArgumentError, match="writes other arguments"):
        run(random(5), random(5))


@dataclasses.dataclass(frozen=True)
class Shift:
    by: float

    def __call__(self, value):
        return value + self.by


@slow
def test_compile_time_arguments_of_each_kind():
    def adding(amount):
        return lambda value: value + amount

    def function(x, then, amount):
        made = [Shift(amount), lambda value: value - amount, functools.partial(T.max, 0.5)]
        return [doubled(x, then=each) for each in (then, *made)]

    run, x = Compiled(function, "eager"), random(2, 3)
    for then, amount in ((adding(1), 1), (adding(2), 1), (Shift(3), 2)):
        run(x, then, amount)


@slow
def test_strides_optional_tensors_and_dtypes():
    @tw.jit
    def into(X, Bias, Y, gain: T.float32, dtype=T.float32, has_bias=False):
        rows, columns, step = T.const("rows, columns, step")
        X: T.StridedTensor((rows, columns), (1, step), dtype)
        Bias: T.Tensor(columns, dtype)
        Y: T.Tensor((rows, columns), dtype)
        with T.Kernel(1):
            for i, j in T.Parallel(rows, columns):
                Y[i, j] += X[i, j] * gain + (Bias[j] if has_bias else 0)

    def function(x, y, gain):
        into(x.T, None, y, gain, dtype=x.dtype)
        into(x.T, x.sum(1), Y=y, gain=2.0, dtype=T.float32, has_bias=True)

    run = Compiled(function)
    for rows, columns in ((3, 4), (5, 6), (7, 2)):
        run(random(rows, columns), random(columns, rows), rows / 2)
    assert run.graphs == 2


@slow
def test_factories_and_compile_inside_the_function():
    @tw.jit(out_idx=-1)
    def factory(size, factor=2, **more):
        return scaling(factor * size + sum(more.values()))

    def function(x):
        return factory(len(x), extra=1)(x[0]), doubled.compile(rows=2, columns=3)(x[:2]), doubled.compile(x)(x)

    run = Compiled(function)
    for rows in (2, 4):
        assert torch.equal(run(x := random(rows, 3))[0], x[0] * (2 * rows + 1))


@slow
def test_an_autotuned_function_searches_as_the_graph_is_traced(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    tuned = tw.autotune(configs=[{"block": 1}, {"block": 2}], warmup=1, rep=1)(doubled)
    x = random(3, 4)
    assert torch.equal(Compiled(lambda x: tuned(x + 1), "eager", dynamic=True)(x)[:, :-1], (x.T + 1) * 2)


class Layer(torch.nn.Module):
    scale = 2

    def forward(self, x, scale=None):
        if scale:
            self.scale = scale
        return self.scaled(x + 1) + self.scaled.compile(x)(x)

    @tw.jit
    def scaled(self, X: T.Tensor(4)):
        Y = T.empty(4)
        with T.Kernel(4) as b:
            Y[b] = X[b] * self.scale
        return Y


def test_what_a_trace_reads_is_guarded():
    @tw.jit
    def shifted(X: T.Tensor(4)):
        with T.Kernel(4) as b:
            X[b] += shift

    layer = Layer()
    run = Compiled(lambda x: (shifted(x), layer(x))[1], "eager")
    for layer.scale, shift in ((2, 0), (2, 0), (3, 0), (3, 1)):
        assert run(torch.ones(4))[0] == (3 + 2 * shift) * layer.scale
    assert run.graphs == 3


@slow
def test_state_that_the_compiled_function_changes_is_never_stale():
    layer = Layer()
    with pytest.raises(Unsupported, match=r"scaled reads `self\.scale`, which the compiled function has changed"):
        torch.compile(layer, fullgraph=True, backend="eager")(torch.ones(4), 5)
    compiled = torch.compile(layer, backend="eager")
    assert [compiled(torch.ones(4), scale)[0] for scale in (5, 7)] == [15, 21]


# `ops`.


def heads(b):
    return random(1, 1, b + 3, 8)


def labels(b):
    return torch.arange(b) % 3


OPERATORS = {
    "add": (lambda x, y: ops.add(x, y), lambda b: [random(b, 1, 8), random(b + 4, 8)]),
    "attention": (
        lambda q, mask: ops.attention(
            q[:, :, 2:], q, q, query_offset=q.shape[2] - 3, window=3, mask=mask, return_lse=True
        ),
        lambda b: [heads(b), random(b + 3) > -1],
    ),
    "attention_backward": (lambda q: ops.attention_backward(q, q, q, q, causal=True, scale=0.5), lambda b: [heads(b)]),
    "conv2d": (
        lambda x, w: ops.conv2d(x, w, stride=[2, 1], padding=1, activation="relu"),
        lambda b: [random(1, b + 4, 9, 4), random(3, 3, 4, 8)],
    ),
    "cross_entropy": (lambda x, y: ops.cross_entropy(x, y, ignore_index=1), lambda b: [random(b, 8), labels(b)]),
    "cross_entropy_backward": (
        lambda x, y: ops.cross_entropy_backward(None, x, y, reduction="none", out=x),
        lambda b: [random(b, 8), labels(b)],
    ),
    "fft": (ops.fft, lambda b: [random(b, 8).cfloat()]),
    "gated_activation": (lambda x: ops.gated_activation(x, activation="gelu"), lambda b: [random(b, 8)]),
    "ifft": (ops.ifft, lambda b: [random(b, 8).cfloat()]),
    "layer_norm": (lambda x, w: ops.layer_norm(x, w, None, eps=0.1), lambda b: [random(b, 8), random(8)]),
    "layer_norm_backward": (
        lambda x, sums: ops.layer_norm_backward(x * x, x, None, out=(x, sums[0], sums[1])),
        lambda b: [random(b, 8), random(2, 8)],
    ),
    "matmul": (
        lambda x, w: ops.matmul(x, w.mT, bias=w[0, :, 0], activation="silu"),
        lambda b: [random(b, b + 4, 8), random(b, 11, 8)],
    ),
    "moe": (
        lambda x, router, w: ops.moe(x, router, w, w, w_gate=w, top_k=1),
        lambda b: [random(b, 8), random(8, 2), random(2, 8, 8)],
    ),
    "rms_norm": (lambda x: ops.rms_norm(x, None), lambda b: [random(b, 8)]),
    "rope": (
        lambda x, cache: ops.rope(x, offset=x.shape[2], theta=100.0, out=cache[:, :, 1 : 1 + x.shape[2]]) + 1,
        lambda b: [heads(b), random(1, 1, 20, 8)],
    ),
    "sample": (lambda x: ops.sample(x, top_k=3, top_p=0.9, seed=2**63, offset=len(x)), lambda b: [random(b)]),
    "softmax": (lambda x: ops.softmax(x.T, target="interpret"), lambda b: [random(b, 8)]),
    "transpose": (ops.transpose, lambda b: [random(b, 8)]),
}


def test_each_operator_has_a_case():
    assert set(OPERATORS) == {name for name in ops.__all__ if not name.lower().startswith("pack")}


@pytest.mark.parametrize("name", [name if name == "rope" else pytest.param(name, marks=slow) for name in OPERATORS])
def test_an_operator_has_one_graph_for_all_sizes(name):
    function, arguments = OPERATORS[name]
    run = Compiled(function, dynamic=True)
    for batch in (6, 7):
        run(*arguments(batch))
    assert run.graphs == 1


@slow
def test_each_draw_takes_a_new_seed():
    draw = torch.compile(lambda x: [ops.sample(x), ops.sample(x)], fullgraph=True, backend="aot_eager")
    assert len({tuple(tokens.tolist()) for _ in range(2) for tokens in draw(torch.zeros(2, 1024))}) == 4


@slow
def test_packed_weights_of_one_kind_share_a_graph():
    run = Compiled(lambda x, weight: ops.matmul(x, weight, activation="relu") + twt.matmul(x, weight))
    for weight in [ops.pack(random(32, 8), 4), ops.pack(random(32, 8).numpy(), 4), ops.pack(random(32, 8).bfloat16())]:
        run(random(2, 32), weight)
    assert run.graphs == 2


CAP = 30.0


@T.macro
def hide_far(score, distance):
    result = T.alloc_var("float32", score)
    if distance > CAP / 10:
        result = -T.infinity("float32")
    return result


class Alibi(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes, self.settings = torch.nn.Buffer(random(1)), {"gains": [1.5, 2.5]}

    def forward(self, score, batch, head, query, key, *, sign=-1):
        return hide_far(score * self.settings["gains"][1] + sign * self.slopes[head] * (query - key), query - key)


@slow
def test_a_score_mod_may_capture_what_the_graph_computes():
    def function(q, bias, gain):
        table, length = bias * 2, q.shape[2]
        return ops.attention(q, q, q, score_mod=lambda s, b, h, i, j: CAP * T.tanh(s * gain / CAP) + table[j] / length)

    run = Compiled(function, dynamic=True)
    for batch in (3, 4):
        run(heads(batch), random(batch + 3), batch / 2)
    assert run.graphs == 1


@slow
def test_what_a_score_mod_reads_is_guarded(monkeypatch):
    def closure(bias, length):
        return lambda s, b, h, i, j, extra=0.5: s * extra + bias[j % bias.shape[0]] * (2 if length > 3 else 1)

    run, q, module = Compiled(lambda q, mod: ops.attention(q, q, q, score_mod=mod), "eager"), heads(2), Alibi()
    run(q, closure(random(5), 3))
    run(q, closure(random(5), 3))
    assert run.graphs == 1
    run(q, closure(random(3), 4))
    run(q, module)
    module.slopes, module.settings["gains"][1] = random(1), 0.5
    run(q, module)
    monkeypatch.setitem(globals(), "CAP", 10.0)
    run(q, functools.partial(module.forward, sign=1))
    run(q, module)


@slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_attention_with_a_score_mod_trains(backend):
    def function(q, bias):
        return twt.attention(q, q * 2, q, causal=True, score_mod=lambda s, b, h, i, j: T.tanh(s) + bias[j]).sin().sum()

    q, bias = heads(2).requires_grad_(), random(5)
    losses = [call(q, bias) for call in (function, torch.compile(function, fullgraph=True, backend=backend))]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, q)] for loss in losses))


# What cannot join a graph.


@slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.matmul(x, x), "matmul: the inner sizes differ"),
        (lambda x: ops.add(x, x, out=x[0]), "`out` is 3, and should be 2×3"),
        (lambda x: doubled(x[0]), "`X`: expected rank 2"),
        (lambda x: doubled.compile(x)(x, x), "expected 1 arguments"),
        (lambda x: ops.attention(x, x, x, score_mod=3), "`score_mod`: expected a function"),
    ],
)
def test_bad_arguments_are_explained(function, message):
    with pytest.raises(Unsupported, match=message):
        torch.compile(function, fullgraph=True, backend="eager")(random(2, 3))
    with pytest.raises(tw.ArgumentError, match=message):
        torch.compile(function, backend="eager")(random(2, 3))


@slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.matmul(x, ops.pack(x.T)), "Do that outside the compiled function"),
        (lambda x: tw.compile(scaling(2), -1)(x[0]), "Make it outside, or in a @tw.jit factory"),
        (lambda x: x + torch.from_numpy(ops.softmax(np.ones(3, np.float32))), "cannot pass a NumPy value"),
    ],
)
def test_other_calls_break_the_graph(function, message):
    with pytest.raises(Unsupported, match=message):
        torch.compile(function, fullgraph=True, backend="eager")(random(2, 3))
    Compiled(function, "eager", fullgraph=False)(random(2, 3))


@slow
def test_a_factorys_own_error_reaches_the_caller():
    @tw.jit
    def factory(size):
        raise ValueError(f"{size} is too few")

    with pytest.raises(ValueError, match="4 is too few"):
        torch.compile(lambda x: factory(len(x))(x), backend="eager")(random(4))


@slow
def test_strict_export_is_refused():
    with pytest.raises(Unsupported, match="an exported program could not make this call"):
        torch.export.export(Layer(), (torch.ones(4),), strict=True)


PROGRAM = """
import sys
{first}
import tilewright as tw, tilewright.language as T
assert "torch" not in sys.modules or {first!r}
import torch

@tw.jit
def repeated(X: T.Tensor(4), count):
    Y = T.empty(4 * count)
    with T.Kernel(4 * count) as b:
        Y[b] = X[b % 4]
    return Y

def backend(graph, inputs):
    print(*(node.target for node in graph.graph.nodes if node.op == "call_function"))
    return graph

x, run = torch.arange(4.0), torch.compile(repeated, fullgraph=True, dynamic=False, backend=backend)
assert all(torch.equal(run(x, count), x.repeat(count)) for count in {counts})
"""


@slow
def test_an_operators_name_means_one_kernel_in_every_process_and_either_order_of_imports(tmp_path):
    """PyTorch's disk caches know no more of it than that."""

    def names(counts, first):
        (script := tmp_path / "program.py").write_text(PROGRAM.format(counts=counts, first=first))
        return subprocess.check_output([sys.executable, script], text=True).split()

    two, three = names([2, 3], "")
    assert two != three and names([3, 2], "import torch._dynamo") == [three, two]
