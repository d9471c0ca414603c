"""Host and device tensors. test_command.py runs this file under `tilewright run -m pytest`."""

import copy
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import tilelang
import torch
import torch.nn.functional as F
from tilelang.utils.tensor import get_tensor_supply
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import tilewright as tw
import tilewright.language as T
from tilewright.compat.device import stands_in_for_gpu

pytestmark = pytest.mark.skipif(not stands_in_for_gpu(), reason="PyTorch has a GPU")
on_each_side = pytest.mark.parametrize("side", ["cpu", "cuda"])
OTHER = {"cpu": "cuda", "cuda": "cpu"}


def side_of(tensor):
    answers = tensor.device, tensor.is_cuda, tensor.is_cpu, tensor.get_device(), torch.get_device(tensor)
    sides = {(torch.device("cuda", 0), True, False, 0, 0): "cuda", (torch.device("cpu"), False, True, -1, -1): "cpu"}
    return sides[answers]


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


MOVES = {
    "method": lambda x, side: getattr(x, side)(),
    "to": lambda x, side: x.to(side),
    "keywords": lambda x, side: x.to(dtype=x.dtype, device=torch.device(side), non_blocking=True),
    "a tensor's device": lambda x, side: x.to(torch.ones(1, device=side).device),
    "to a tensor": lambda x, side: x.to(torch.ones(1, device=side)),
    "type_as": lambda x, side: x.type_as(torch.ones(1, device=side)),
    "type": lambda x, side: x.type({"cpu": torch.FloatTensor, "cuda": torch.cuda.FloatTensor}[side]),
    "a type's name": lambda x, side: x.type(torch.ones(1, device=side).type()),
    "as_tensor": lambda x, side: torch.as_tensor(x, device=side),
    "asarray": lambda x, side: torch.asarray(x, device=side),
}


@on_each_side
@pytest.mark.parametrize("default", ["cpu", "cuda", None])
@pytest.mark.parametrize("name", MOVES)
def test_a_move_copies_only_when_it_changes_sides(name, default, side):
    x = torch.ones(3, device=side)
    torch.set_default_device(default)
    try:
        assert MOVES[name](x, side) is x
        moved = MOVES[name](x, OTHER[side])
    finally:
        torch.set_default_device(None)
    moved += 1
    assert (x.tolist(), side_of(x), moved.tolist(), side_of(moved)) == ([1] * 3, side, [2] * 3, OTHER[side])
    assert type(moved) is torch.Tensor


def test_numpys_memory_is_the_hosts():
    array = np.ones(2, np.float32)
    uploads = [make(array, device="cuda") for make in (torch.as_tensor, torch.asarray, torch.tensor)]
    uploads += [torch.from_numpy(array).cuda(), torch.cuda.FloatTensor(array)]
    download, shared = uploads[0].numpy(force=True), torch.as_tensor(array)
    array += 1
    download += 1
    assert [(x.tolist(), side_of(x)) for x in uploads] == [([1, 1], "cuda")] * 5
    assert (shared.tolist(), side_of(shared)) == ([2, 2], "cpu")
    with pytest.raises(ValueError, match="alias"):
        torch.asarray(array, device="cuda", copy=False)


def test_pinning_copies_once():
    x = torch.ones(2)
    pinned = x.pin_memory()
    assert pinned.data_ptr() != x.data_ptr() and pinned.pin_memory() is pinned and side_of(pinned) == "cpu"
    assert pinned[1:].is_pinned() and torch.empty(1, pin_memory=True).is_pinned()
    assert not x.is_pinned() and not pinned.cuda().is_pinned()


RESULTS = {
    "arithmetic": lambda x: [x + 1, 1 - x, -x, abs(x), x**2, 2**x, x // 2, 1 / x, x % 2, x @ x, ~(x > 0) | (x == 1)],
    "a host scalar": lambda x: [torch.tensor(2.0) * x, torch.where(x > 0, torch.tensor(1.0), x)],
    "conversions": lambda x: [x.half(), x.to(torch.int8), x.type(torch.int8), x.T.contiguous(), x.T.reshape(-1)],
    "views": lambda x: [x[0], x.T, x.data, x.detach(), x.view(torch.int32), *x, torch.nn.Parameter(x)],
    "indexing": lambda x: [x[[0]], x[x > 0], x[torch.tensor([1]), 1:], x[True]],
    "lists": lambda x: [torch.cat([x, x]), torch.stack(tensors=(x, x)), *x.max(0), *torch._foreach_add([x], 1)],
    "other modules": lambda x: [F.linear(x, x), F.gelu(x), F.dropout(x), torch.linalg.norm(x), torch.fft.fft(x)],
    "in Python": lambda x: [torch.einsum("ij,jk", x, x), x.norm(), x.unique(), F.layer_norm(x, (2,)), F.pad(x, (1, 1))],
    "other names": lambda x: [torch.mm(x, x), torch.spmm(x, x), torch.block_diag(x, x)],
    "torch.ops": lambda x: [torch.ops.aten.exp(x), torch.ops.aten.ones.default([1], device=x.device)],
    "like": lambda x: [torch.rand_like(x), x.new_ones(1), x.new(1), x.new_tensor([1]), torch.asarray(x, copy=True)],
    "generators": lambda x: [torch.rand(1, device=torch.Generator(x.device).device)],
    "copies": lambda x: [copy.deepcopy(x), copy.copy(x), pickle.loads(pickle.dumps(x)), torch.load(saved(x))],
    "sharing": lambda x: [pickle.loads(ForkingPickler.dumps(x))],
    "DLPack": lambda x: [torch.from_dlpack(x), torch.from_dlpack(to_dlpack(x[1]))],
    "sparse": lambda x: [x.to_sparse(), x.to_sparse().to_dense()],
    "transforms": lambda x: [torch.vmap(torch.exp)(x), torch.func.grad(torch.sum)(x), *torch.func.jvp(abs, (x,), (x,))],
    "a thread": lambda x: [ThreadPoolExecutor().submit(torch.exp, x).result()],
}


@on_each_side
@pytest.mark.parametrize("name", RESULTS)
def test_what_is_computed_stays_on_its_side(name, side):
    results = RESULTS[name](torch.ones(2, 2, device=side))
    assert list(map(side_of, results)) == [side] * len(results)


def test_a_device_operand_leaves_host_tensors_on_the_host():
    host, device = torch.zeros(2), torch.ones(2, device="cuda")
    results = [host.copy_(device), host.view_as(device), torch.broadcast_tensors(host, device)[0], host]
    results += [torch.ones_like(device, device="cpu"), torch.tensor([*device]), host.new_tensor([*device])]
    assert list(map(side_of, results)) == ["cpu"] * 7
    assert device.to("meta").is_meta and not device.to("meta").is_cuda


def test_a_default_device():
    with torch.device("cuda"):
        made = [torch.ones(1), torch.zeros(size=(1,)), torch.tensor([]), torch.nn.Linear(1, 1).weight]
        assert torch.get_default_device() == made[0].device
        assert side_of(torch.ones(1, device="cpu") * 2) == side_of(torch.from_numpy(np.ones(1))) == "cpu"
    assert list(map(side_of, made)) == ["cuda"] * 4 and side_of(torch.ones(1)) == "cpu"


@on_each_side
def test_loading_elsewhere(side):
    x, other = torch.ones(2, device=side), OTHER[side]
    for where in (other, torch.device(other), {str(x.device): other}, lambda storage, _: getattr(storage, other)()):
        assert side_of(torch.load(saved(x), map_location=where)) == other


def test_a_module_moves_with_its_gradients_and_state():
    model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.BatchNorm1d(2)).cuda()
    model(torch.rand(3, 2, device="cuda")).sum().backward()
    weight, optimizer = model[0].weight, torch.optim.Adam(model.parameters())
    optimizer.step()
    assert side_of(optimizer.state[weight]["exp_avg"]) == side_of(copy.deepcopy(model)[0].weight) == "cuda"
    for move, side in [
        (model.cpu, "cpu"),
        (lambda: model.to(0), "cuda"),
        (lambda: model.to(torch.ones(1)), "cpu"),
        (lambda: model.to(torch.ones(1).cuda()), "cuda"),
    ]:
        before = weight.detach()
        move()
        assert {side_of(x) for x in (weight, weight.grad, *model.buffers())} == {side}
        after = weight.detach()
        assert before.data_ptr() != after.data_ptr() == move()[0].weight.data_ptr()


@on_each_side
def test_a_gradient_is_copied_back(side):
    x, seed = torch.ones(2, device=side, requires_grad=True), torch.full((2,), 3.0, device=OTHER[side])
    (grad,) = torch.autograd.grad(x.to(seed.device), x, seed)
    x.to(seed.device).backward(seed)
    seed.zero_()
    assert [(g.tolist(), side_of(g)) for g in (grad, x.grad)] == [([3, 3], side)] * 2
    assert side_of(seed) == OTHER[side]


@on_each_side
def test_the_backward_pass_sees_the_side_of_the_forward_pass(side):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x, x + 1

        @staticmethod
        def backward(context, grad, unused):
            seen.extend([grad, unused, *context.saved_tensors])
            return 2 * grad * context.saved_tensors[0]

    x = torch.ones(2, device=side, requires_grad=True)
    y = checkpoint(torch.exp, x, use_reentrant=False)
    y.register_hook(seen.append)
    (Square.apply(y)[0] * 2).to(OTHER[side]).sum().backward()
    assert list(map(side_of, [*seen, x.grad])) == [side] * 5
    assert x.grad.tolist() == pytest.approx([4 * np.e**2] * 2)


def test_a_custom_operator_runs_the_kernel_for_its_tensors_side():
    @torch.library.custom_op("device_cases::with_default", mutates_args=())
    def with_default(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with_default.register_kernel("cuda", lambda x: x * 3)
    library = torch.library.Library("device_cases", "FRAGMENT")
    library.define("with_both(Tensor x) -> Tensor")
    library.impl("with_both", lambda x: x * 3, "CUDA")
    library.impl("with_both", lambda x: x * 2, "CPU")
    for operator in (with_default, torch.ops.device_cases.with_both):
        results = [operator(torch.ones(1, device=side)) for side in ("cpu", "cuda")]
        assert [(x.item(), side_of(x)) for x in results] == [(2, "cpu"), (3, "cuda")]


def test_a_wrapped_function_passes_for_the_built_in_one():
    class Recording(torch.Tensor):
        activation = torch.relu

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    x = torch.ones(1).as_subclass(Recording)
    assert x.activation(x) is torch.relu and torch.cat([x]) is torch.cat and F.gelu(input=x) == F.gelu
    assert pickle.loads(pickle.dumps([torch.relu, F.gelu])) == copy.deepcopy([torch.relu, F.gelu])
    traced = torch.fx.symbolic_trace(lambda x: F.gelu(torch.relu(x)))
    assert [node.target for node in traced.graph.nodes][1:3] == [torch.relu, F.gelu]
    assert side_of(traced(torch.ones(1, device="cuda"))) == "cuda"


def test_graphs_are_captured_whole():
    def layer(x):
        return torch.cat([F.gelu(x), x.exp() + torch.ones(2, device=x.device)])

    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert side_of(compiled(x := torch.ones(2, device="cuda"))) == "cuda" and torch.equal(compiled(x), layer(x))
    with FakeTensorMode():
        assert layer(torch.ones(2, device="cuda")).shape == (4,)


@on_each_side
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_traced_code_and_fake_kernels_see_the_side(side, backend):
    seen = []

    @torch.library.custom_op(f"cases::{backend}_{side}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @double.register_fake
    def _(x):
        seen.append((x.device.type, x.is_cuda))
        return torch.empty_like(x)

    def layer(x):
        gpu = torch.cuda.is_available() * torch.cuda.get_device_capability()[0]
        with torch.cuda.device(0):
            return double(x) + 10 * x.is_cuda + 100 * (x.device.type == "cuda") + 1000 * gpu

    torch._dynamo.reset()
    result = torch.compile(layer, backend=backend, fullgraph=True)(torch.ones(1, device=side))
    assert result.item() == {"cpu": 9002, "cuda": 9112}[side] and side_of(result) == side
    assert set(seen) == {(side, side == "cuda")}


def test_device_memory_is_freed_with_its_tensor():
    x = torch.ones(1, device="cuda") * 2
    memory = weakref.ref(x.untyped_storage())
    assert memory() is not None
    del x
    assert memory() is None


@tilelang.jit(out_idx=-1, target="cuda")
def doubling():
    @T.prim_func
    def main(X: T.Tensor((4,)), Y: T.Tensor((4,))):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = X[i] * 2

    return main


def test_outputs_are_beside_the_arguments():
    for side in ("cuda", "cpu", "cuda"):
        x, out = torch.ones(4, device=side), torch.empty(4, device=OTHER[side])
        results = [doubling()(x), tw.ops.add(x, x)]
        assert [(y.tolist(), side_of(y)) for y in results] == [([2] * 4, side)] * 2
        assert side_of(tw.ops.add(x, x, out=out)) == OTHER[side]
    assert type(doubling()(np.ones(4, np.float32))) is np.ndarray


def test_what_is_made_from_no_tensor_is_on_the_device():
    @T.prim_func
    def ones(Y: T.Tensor((4,))):
        with T.Kernel(1):
            T.fill(Y, 1)

    made = [tilelang.compile(ones, 0)(), get_tensor_supply()(doubling().params[0])]
    doubling().get_profiler().assert_allclose(lambda x: made.append(x) or x * 2)
    assert list(map(side_of, made)) == ["cuda"] * 3


@pytest.mark.parametrize("factor", [2, 0])
def test_only_the_right_kernel_passes_a_test_in_place(factor):
    @T.prim_func
    def scale(X: T.Tensor((4,))):
        with T.Kernel(1):
            for i in T.Parallel(4):
                X[i] *= factor

    host = torch.arange(4.0)
    tilelang.compile(scale, target="cuda")(device := host.cuda())
    assert torch.equal(device.cpu(), host * 2) == (factor == 2)
