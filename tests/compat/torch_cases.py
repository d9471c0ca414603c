"""PyTorch with the CPU as its GPU. test_command.py runs this file under `tilewright run -m pytest`."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
import tilewright.language as T
from tilewright.compat.device import stands_in_for_gpu

pytestmark = pytest.mark.skipif(not stands_in_for_gpu(), reason="PyTorch has a GPU")


@pytest.mark.parametrize("device", ["cuda", "cuda:1", torch.device("cuda"), torch.device("cuda", 0), 0])
def test_each_way_to_name_the_device(device):
    x = torch.ones(2)
    made = [
        torch.ones(2, device=device, pin_memory=True),
        torch.tensor([1.0, 1.0], device=device),
        torch.as_tensor(np.ones(2), device=device),
        torch.full_like(x, 1, device=device),
        torch.randint(1, 2, (2,), device=device, generator=torch.Generator(device=device)),
        x.new_ones(2, device=device),
        x.new_tensor([1, 1], device=device),
        x.to(device),
        x.to(device, torch.float16, non_blocking=True),
        x.to(dtype=torch.int8, device=device),
        x.pin_memory().cuda(device),
        torch.nn.LayerNorm(2, device=device).to(device).cuda().weight,
        ThreadPoolExecutor().submit(lambda: torch.ones(2, device=device)).result(),
    ]
    assert [(tensor.tolist(), tensor.device.type, tensor.is_cuda) for tensor in made] == [([1, 1], "cuda", True)] * 13


def test_default_devices_and_other_devices():
    with torch.device("cuda"):
        assert torch.eye(1).item() == 1
    with torch.device("meta"):
        assert torch.eye(1).is_meta and not torch.eye(1).is_cuda
    torch.set_default_device("cuda")
    assert torch.arange(2).tolist() == [0, 1]
    torch.set_default_device(None)
    assert torch.ones(1).type("torch.cuda.HalfTensor").dtype == torch.cuda.HalfTensor([1]).dtype == torch.float16
    torch.save(torch.ones(1), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cuda").item() == 1


def test_seeds_and_generators():
    generator = torch.Generator("cuda").manual_seed(5)
    torch.cuda.manual_seed_all(5)
    assert torch.equal(torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=generator))
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    with torch.random.fork_rng():
        assert torch.manual_seed(1).initial_seed() == 1


@pytest.mark.parametrize("devices", [None, [0], range(1), ["cuda"], [torch.device("cuda", 0)]])
def test_a_forked_generator_is_restored(devices):
    torch.manual_seed(7)
    expected = torch.rand(4, device="cuda")
    torch.manual_seed(7)
    with torch.random.fork_rng(devices=devices):
        torch.rand(100, device="cuda")
    states = torch.cuda.get_rng_state_all()
    assert torch.equal(torch.rand(4, device="cuda"), expected)
    torch.cuda.set_rng_state_all(states)
    assert torch.equal(torch.rand(4, device="cuda", generator=torch.cuda.default_generators[0]), expected)


def test_the_accelerator_is_the_device():
    assert torch.accelerator.is_available() and torch.backends.cuda.is_built()
    assert torch.ones(1, device=torch.accelerator.current_accelerator()).is_cuda
    assert torch.get_device_module() is torch.cuda and torch.cuda.memory.mem_get_info() == torch.cuda.mem_get_info()


def test_a_test_may_patch_what_the_device_says(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "11.8")
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
        assert (torch.version.cuda, torch.cuda.get_device_capability()) == ("11.8", (7, 5))
    assert (torch.version.cuda, torch.cuda.get_device_capability()) == ("13.0", (9, 0))


def test_events_streams_and_queries():
    start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(), torch.cuda.Stream()
    with pytest.raises(tw.DeviceError, match="recorded"):
        start.elapsed_time(end)
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("sleep"):
        start.record()
        time.sleep(0.01)
        torch.cuda.current_stream().record_event(end)
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) >= 10 and isinstance(stream, torch.cuda.Stream | None)
    properties = torch.cuda.get_device_properties(torch.ones(1).device)
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and torch.cuda.max_memory_allocated() == 0


def test_a_graph_replays_operators_and_kernels_and_capturing_changes_nothing():
    @tw.jit
    def count(Total):
        Total: T.Tensor(4, "float32")
        Doubled = T.empty(4, "float32")
        with T.Kernel(1):
            for i in T.Parallel(4):
                Total[i] += 1
                Doubled[i] = 2 * Total[i]
        return Doubled

    x, total, graph = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    count(x.clone()), count(x.clone())
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        total[:2].add_(x[:2])
        y = (count(total) + 1).unsqueeze_(1)
    assert not total.any() and y.is_cuda and not torch.cuda.is_current_stream_capturing()
    x.fill_(10)
    graph.replay()
    graph.replay()
    assert total.tolist() == [22, 22, 2, 2] and y.tolist() == [[45], [45], [5], [5]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_autocast():
    x = torch.ones(2, 2)
    for context, dtype in [
        (torch.autocast("cuda"), torch.float16),
        (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (torch.cuda.amp.autocast(), torch.float16),
        (torch.autocast("cuda", enabled=False), torch.float32),
    ]:
        with context:
            assert (x @ x).dtype == dtype
            assert torch.is_autocast_enabled("cuda") == (dtype is not torch.float32)
            assert dtype in (torch.get_autocast_dtype("cuda"), torch.float32)


def test_training_with_a_backward_that_names_the_device():
    class Triple(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(context, x):
            return x * 3

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(context, grad):
            return grad * torch.full((), 3, device="cuda")

    weight = torch.zeros(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.5)
    Triple.apply(weight).sum().backward()
    optimizer.step()
    assert (weight.grad.item(), weight.item()) == (3, pytest.approx(-0.5))


def test_a_custom_operator_for_cuda():
    @torch.library.custom_op("cases::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert double(torch.ones(1, device="cuda")).item() == 2


def test_a_profile_of_the_gpu_records_the_cpu():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(1, device="cuda").exp()
    assert "aten::exp" in [event.key for event in profile.key_averages()]


def test_compiled_references_run():
    def reference(x):
        return x + torch.ones(1, device="cuda")

    for decorate in (torch.compile, torch.compile(mode="max-autotune"), torch.jit.script):
        assert decorate(reference)(torch.ones(1)).item() == 2
    assert torch.compile(lambda x: x + torch.ones(1), backend="eager")(torch.ones(1)).item() == 2


def attend(q, k):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q[None], k[None], k[None], is_causal=True)


PRODUCTS = {
    "matmul": lambda a, b: a[0] @ b[0].T,
    "batched": lambda a, b: a @ b.mT,
    "vector": lambda a, b: a[0] @ b[0, 0],
    "einsum": lambda a, b: torch.einsum("hik,hjk->hij", a, b),
    "linear": lambda a, b: F.linear(a, b[0], b[1, :, 0].contiguous()),
    "conv": lambda a, b: F.conv2d(a[None], b[None, :, :3, :3], padding=1),
    "attention": attend,
    "pooling": lambda a, b: F.avg_pool3d(a[None], 2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_narrow_products_are_float32_products_rounded(name, dtype):
    narrow = [torch.randn(2, 48, 64).to(dtype).requires_grad_() for _ in range(2)]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    actual, expected = PRODUCTS[name](*narrow), PRODUCTS[name](*wide)
    torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=0)
    actual.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(narrow[0].grad, wide[0].grad.to(dtype), rtol=0.05, atol=0.05)


def test_products_with_an_output_or_its_dtype():
    a, out = torch.randn(9, 9).half(), torch.empty(9, 9, dtype=torch.float16)
    exact = torch.from_numpy(a.numpy().astype(np.float64) @ a.numpy().astype(np.float64))
    assert torch.matmul(a, a, out=out) is out
    torch.testing.assert_close(out, exact.half())
    torch.testing.assert_close(torch.mm(a, a, out_dtype=torch.float32), exact.float())
    torch.testing.assert_close(torch.mm(a.float(), a.float(), out=torch.empty(0)), exact.float())
    with pytest.raises(RuntimeError, match="dtype"):
        a @ a.float()


def test_integers_can_be_counted():
    counts = torch.histc(torch.tensor([0, 2, 2, 3], device="cuda"), bins=4, min=0, max=3)
    assert counts.dtype == torch.int64 and counts.tolist() == [1, 0, 2, 1]
