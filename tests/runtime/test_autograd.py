"""PyTorch cannot see into a kernel, but must never be left with a wrong gradient or graph, nor with a crash."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.language as T
from tilewright import ops
from tilewright.torch import custom_op

n = T.dynamic("n")


@T.prim_func
def double(X: T.Tensor(n), Y: T.Tensor(n)):
    with T.Kernel(T.ceildiv(n, 32), threads=32) as b:
        for i in T.Parallel(32):
            Y[b * 32 + i] = X[b * 32 + i] * 2


@T.prim_func
def double_at(X: T.Tensor(n), address: T.ptr):
    with T.Kernel(n, threads=1) as b:
        T.make_tensor(address, (n,), "float32")[b] = X[b] * 2


def through_fft(x):
    return ops.ifft(ops.fft(torch.complex(x, x))).real * 2


@pytest.fixture(scope="module", params=["cpu", "interpret", "sim:sm_80", "ops", "ops, staged", "fft"])
def doubled(request):
    if request.param == "fft":
        return through_fft
    if request.param.startswith("ops"):
        is_staged = request.param != "ops"
        return lambda x: ops.add(x, x, out=torch._neg_view(torch.zeros(len(x))) if is_staged else None)
    return tw.compile(double, -1, target=request.param)


@pytest.fixture(scope="module", params=["cpu", "interpret", "sim:sm_80", "ops", "pointer", "custom_op"])
def double_into(request):
    if request.param == "ops":
        return lambda x, y: ops.add(x, x, out=y)
    if request.param == "custom_op":
        return custom_op("tests::double_into", tw.compile(double))
    return tw.compile(double_at) if request.param == "pointer" else tw.compile(double, target=request.param)


def parameter():
    return torch.ones(4, requires_grad=True)


def test_inference_works_and_differentiating_raises(doubled):
    doubled(torch.ones(4))
    w = parameter()
    y = doubled(w * 3)
    assert y.tolist() == [6] * 4
    with pytest.raises(tw.Error, match="has no backward"):
        (y + w).sum().backward()
    with torch.no_grad():
        assert not doubled(w).requires_grad
    (doubled(w.detach()) * w).sum().backward()
    assert w.grad is not None


def test_forward_mode_is_refused(doubled):
    doubled(x := torch.ones(4))
    with forward_ad.dual_level():
        assert doubled(x).tolist() == [2] * 4
        with pytest.raises(tw.ArgumentError, match="no forward-mode"):
            doubled(forward_ad.make_dual(x, x.clone()))
    with pytest.raises(tw.ArgumentError):
        torch.func.jvp(doubled, (x,), (x,))


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_tracer_refuses_a_kernel_and_records_an_operator(trace):
    kernel, x = tw.compile(double, -1), torch.ones(4)
    for call in (kernel, lambda x: ops.add(x, x)):
        call(x)
        with pytest.raises(tw.ArgumentError, match="would leave this call out"):
            trace(adding(call), x)
    assert trace(adding(custom_op("tests::doubled", kernel)), x)(x * 5).tolist() == [11] * 4


def adding(call):
    return lambda x: call(x) + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mode_that_only_watches_and_dynamo_change_nothing():
    kernel = tw.compile(double, -1)
    with FlopCounterMode(display=False):
        assert kernel(torch.ones(4)).tolist() == [2] * 4
    compiled = torch.compile(lambda x: kernel(x + 1) + 1, backend="aot_eager")
    assert [compiled(torch.full((4,), value))[0] for value in (1.0, 2.0)] == [5, 7]
    result = compiled(parameter())
    with pytest.raises(tw.Error, match="has no backward"):
        result.sum().backward()


def test_overwriting_what_a_backward_needs_is_noticed(double_into):
    for _ in range(2):
        w, x = parameter(), torch.ones(4)
        loss = (w * x).sum()
        double_into(torch.ones(2), x[2:])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        loss = (w * w).sum()
        with torch.no_grad():
            double_into(x, w)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    loss = (w * x).sum()
    double_into(x, torch.ones(4))
    loss.backward()
    assert w.grad.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("part", [slice(None), slice(2)])
def test_a_written_tensor_does_not_keep_or_lack_a_history(double_into, part):
    w = parameter()
    overwritten, filled = w * 1, torch.zeros(4)
    double_into(torch.ones(4)[part], overwritten[part])
    double_into(w[part], filled[part])
    assert overwritten[0] == filled[0] == 2
    with pytest.raises(tw.Error, match="has no backward"):
        (filled + w).sum().backward()
    if overwritten.requires_grad:  # It does unless nothing is known to be left of the old value.
        with pytest.raises(tw.Error, match="has no backward"):
            overwritten.sum().backward()


@pytest.mark.parametrize("call", [tw.compile(double), lambda x, y: ops.add(x, x, out=y)], ids=["kernel", "ops"])
def test_a_workspace_that_is_wholly_overwritten_loses_its_history(call):
    w, workspace = parameter(), torch.zeros(4)
    call(w, workspace)
    call(torch.ones(2), workspace[2:])
    assert workspace.requires_grad
    call(torch.ones(4), workspace)
    (workspace * w).sum().backward()
    assert w.grad.tolist() == [2] * 4


def test_inference_may_write_any_view(double_into):
    w, (first, second) = parameter(), torch.zeros(2, 4)
    with torch.no_grad():
        third = torch.zeros(8)[4:]
    for view in (first, second, third):
        double_into(w, view)
    total = first + second + third
    assert total.tolist() == [6] * 4
    with pytest.raises(tw.Error, match="has no backward"):
        total.sum().backward()


@pytest.mark.slow
def test_a_compiled_operator_that_writes_raises_only_in_its_backward():
    def run(w):
        operator(w, written := torch.zeros(4))
        return written + w

    operator = custom_op("tests::compiled_into", tw.compile(double))
    result = torch.compile(run, backend="aot_eager", fullgraph=True)(parameter())
    assert result.tolist() == [3] * 4
    with pytest.raises(tw.Error, match="has no backward"):
        result.sum().backward()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dynamo_leaves_a_jit_method_alone():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return self.scaled(x + 1) + 1

        @tw.jit
        def scaled(self, X: T.Tensor(4)):
            Y = T.empty(4)
            with T.Kernel(4) as b:
                Y[b] = X[b] * self.scale
            return Y

    compiled = torch.compile(layer := Layer(), backend="eager")
    for layer.scale in (2, 2, 3, 3):
        assert compiled(torch.ones(4))[0] == 2 * layer.scale + 1


def test_a_parameter_may_be_updated_but_not_from_another(double_into):
    w = parameter()
    double_into(torch.ones(4), w)
    (w * w).sum().backward()
    assert w.is_leaf and w.grad.tolist() == [4] * 4
    with pytest.raises(tw.ArgumentError, match="writes a leaf tensor"):
        double_into(parameter(), w)


def test_a_kernel_serves_in_a_function_with_its_own_backward_and_in_inference_mode():
    kernel, into = tw.compile(double, -1), tw.compile(double)

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: kernel(x.contiguous()))

    Double.apply(w := parameter()).sum().backward()
    assert w.grad.tolist() == [2] * 4
    with torch.inference_mode():
        into(w, y := torch.zeros(4))
    assert y.tolist() == [2] * 4


def test_a_refused_call_leaves_the_version_alone():
    with pytest.raises(tw.ArgumentError):
        tw.compile(double)(torch.ones(3), y := torch.ones(4))
    assert y._version == 0


@pytest.mark.parametrize(("size", "part"), [(0, slice(None)), (0, slice(5, 9)), (64, slice(None)), (32, slice(5, 9))])
def test_a_tensor_that_has_lost_its_memory_is_refused(double_into, size, part):
    whole = torch.ones(1000)
    view, good = whole[part], whole[part].clone()
    double_into(good, view)
    whole.untyped_storage().resize_(size)  # No call may have made that impossible.
    for args in ((view, good), (good, view)):
        with pytest.raises(tw.ArgumentError, match=r"no memory|shrunk"):
            double_into(*args)


@pytest.mark.parametrize("call", [ops.softmax, ops.transpose, lambda x: ops.softmax(torch.ones(4, 4), out=x)])
@pytest.mark.parametrize("cut", [lambda x: x[1, 4:8, 4:8], lambda x: x[2:6, 1:9:2, 1]])
def test_an_operator_copies_no_tensor_that_has_lost_its_memory(call, cut):
    call(view := cut(whole := torch.ones(9, 9, 9)))
    whole.untyped_storage().resize_(0)
    with pytest.raises(tw.ArgumentError, match="no memory"):
        call(view)


def test_a_functionalised_slice_is_refused(doubled):
    doubled(torch.ones(3))
    with pytest.raises(tw.ArgumentError):
        torch.func.functionalize(lambda x: doubled(x[1:]))(torch.ones(4))


def test_outputs_can_be_resized(doubled):
    for x in (torch.ones(4), parameter()):
        doubled(x).untyped_storage().resize_(0)
        assert x.untyped_storage().resizable()
