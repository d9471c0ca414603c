"""Calls with PyTorch's tensors."""

import gc
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gpus import product
from hardware import GPU
from on_gpu import assert_equal, axpy, checked, n, tensor
from waiting import look_back_scan, swap_rows

import tilewright as tw
import tilewright.language as T
from tilewright.cli.doctor import doctor
from tilewright.runtime.gpu.places import Place, gpu_at
from tilewright.runtime.gpu.replay import DriverExecutable

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kernel():
    return tw.compile(axpy, -1)


@pytest.fixture
def checks(monkeypatch):
    """Has an entry for each call that was not replayed."""
    found, recover = [], DriverExecutable.recover
    monkeypatch.setattr(DriverExecutable, "recover", lambda *args: found.append(1) or recover(*args))
    return found


def test_one_kernel_follows_its_tensors():
    kernel, x, y = tw.compile(axpy, -1), tensor(200), tensor(200, seed=1)
    for _ in range(2):
        assert_equal(kernel(x, 2, y), 2 * x + y)
        assert kernel.explain().to_dict()["target"] == f"{GPU.vendor}:{GPU.architecture.name}"
        on_host = kernel(x.cpu(), 3, y.cpu())
        assert on_host.is_cpu and on_host.equal((3 * x + y).cpu())
        assert kernel.explain().to_dict()["target"].startswith("cpu")
    assert_equal(pickle.loads(pickle.dumps(kernel))(x, 2, y), 2 * x + y)


def test_each_gpu_gets_its_own_code(kernel):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for index in (0, 1, 0, 1):
        x = tensor(200, device=f"cuda:{index}")
        result = kernel(x, 2, x)
        assert result.device == x.device
        assert_equal(result, 3 * x)
        assert gpu_at(Place(GPU.vendor, index)).architecture.name in kernel.get_kernel_source()
    with pytest.raises(tw.ArgumentError, match=r"`Y`: expected a float32 tensor on \w+:1, got a tensor on \w+:0"):
        kernel(x, 2, tensor(200))


def test_a_call_never_falls_back(kernel):
    x = tensor(200)
    with pytest.raises(tw.ArgumentError, match=r"`X`: expected a float32 tensor on \w+:0, got a tensor on cpu"):
        kernel(x.cpu(), 2, x)
    with pytest.raises(tw.ArgumentError, match="got a NumPy array, which is on the CPU"):
        tw.compile(axpy, -1, target=GPU.vendor)(np.ones(4, np.float32), 2, np.ones(4, np.float32))
    for target in ("cpu", "interpret"):
        with pytest.raises(tw.ArgumentError, match="got a tensor on the device cuda:0"):
            tw.compile(axpy, -1, target=target)(x, 2, x)


def test_a_replayed_call_still_refuses_bad_arguments(kernel):
    x = tensor(200)
    kernel(x, 2.0, x)
    for args, message in [
        ((x, 2.0), "expected 3 arguments"),
        ((x, "2", x), "`a`: expected a scalar"),
        ((x, 2.0, None), "`Y`.*got None"),
        ((x, 2.0, x[:100]), "`Y`: expected shape"),
        ((x, 2.0, x.double()), "`Y`: expected dtype float32"),
        ((x, 2.0, tensor(400)[::2]), "`Y`: expected strides"),
        ((x, 2.0, x._neg_view()), "lazily negated"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            kernel(*args)
    with pytest.raises(tw.Error, match="axpy has no backward"):
        kernel(x.clone().requires_grad_(), 2.0, x).sum().backward()


def test_like_calls_are_replayed_at_new_addresses_with_new_scalars(kernel, checks):
    for seed, a in enumerate([1.0, -2.0, 0.5, math.inf]):
        x, y = tensor(131, seed=seed).abs() + 1, tensor(131, seed=9)
        assert_equal(kernel(x, a, y), a * x + y)
    assert len(checks) == 1
    assert_equal(kernel(x, 1e39, y), math.inf * x)


def test_a_replay_asks_the_driver_for_little(kernel, machine):
    x = tensor(64)
    kernel(x, 1, x)
    with GPU.current():
        machine.calls.clear()
        kernel(x, 1, x)
        assert len(machine.calls) == 2 and "LaunchKernel" in machine.calls[1]


def test_alignment_and_overlap_choose_the_variant_of_each_call():
    kernel = tw.compile(axpy)
    for source, target in [(0, 512), (1, 512), (0, 515), (0, 512), (256, 128), (0, 0), (0, 512)]:
        memory, y = tensor(1024), tensor(256, seed=1)
        expected = memory.cpu()
        expected[target : target + 256] = 2 * expected[source : source + 256] + y.cpu()
        assert kernel(memory[source : source + 256], 2, y, memory[target : target + 256]) == []
        assert_equal(memory, expected)


def test_one_overlap_is_not_replayed_for_another():
    @T.prim_func
    def increment(X: T.Tensor((256,), T.float32), Y: T.Tensor((256,), T.float32)):
        with T.Kernel(2) as b:
            for i in T.Parallel(128):
                Y[b * 128 + i] = X[b * 128 + i] + 1

    kernel = tw.compile(increment)
    for shift in (0, 128, 0):
        expected = (memory := tensor(384)).cpu()
        for start in (0, 128):
            expected[shift + start :][:128] = expected[start:][:128] + 1
        kernel(memory[:256], memory[shift : shift + 256])
        assert_equal(memory, expected)


def test_empty_tensors_launch_nothing(kernel):
    for _ in range(2):
        assert kernel(tensor(0), 1, tensor(0)).shape == (0,)


def test_scalars_of_every_size_reach_the_kernel():
    @T.prim_func
    def gather(
        a: T.int8, b: T.float64, c: T.bool, d: T.uint16, e: T.int64, f: T.float16, g: T.uint32,
        Unused: T.Tensor((3,), T.int32), Out: T.Tensor((7,), T.float64),
    ):  # fmt: skip
        with T.Kernel(1):
            for position, value in enumerate([a, b, c, d, e, f, g]):
                Out[position] = T.cast(value, T.float64)

    kernel, out = tw.compile(gather), tensor(7, "float64")
    for values in [(-128, 0.1, True, 65535, -(2**40), 0.0, 2**32 - 1), (5, 1e300, False, 7, 2**52, -0.0, 1)]:
        for unused in (None, tensor(3, "int32"), None):
            kernel(*values, unused, out)
            assert out.cpu().numpy().tobytes() == np.array(values, np.float64).tobytes()
    with pytest.raises(tw.ArgumentError, match="`a`: expected a value that fits int8, got 128"):
        kernel(128, *values[1:], None, out)


def test_scalars_that_steer_the_host_are_not_replayed_stale():
    @T.prim_func
    def count(X: T.Tensor((8,), T.int32), blocks: T.int32, rounds: T.int32):
        assert rounds < 5, "too many rounds"
        for step in T.serial(rounds):
            with T.Kernel(blocks) as b:
                X[b] += step + 1

    kernel = tw.compile(count)
    for blocks, rounds in [(2, 1), (3, 1), (3, 3), (3, 3), (2, 0)]:
        kernel(x := torch.zeros(8, dtype=torch.int32, device="cuda"), blocks, rounds)
        assert x.tolist() == [rounds * (rounds + 1) // 2] * blocks + [0] * (8 - blocks)
    with pytest.raises(tw.KernelError, match="too many rounds"):
        kernel(x, 2, 5)


def test_scratch_tensors_join_two_launches_and_outputs_come_as_a_list():
    @T.prim_func
    def reverse(X: T.Tensor((64,), T.float32), Y: T.Tensor((64,), T.float32), Z: T.Tensor((64,), T.float32)):
        middle = T.alloc_global((64,), T.float32)
        with T.Kernel(64) as b:
            middle[63 - b] = X[b]
        with T.Kernel(1):
            for i in T.Parallel(64):
                Y[i] = middle[i]
                Z[i] = -middle[i]

    kernel = tw.compile(reverse, [1, 2])
    for seed in range(2):
        y, z = kernel(x := tensor(64, seed=seed))
        assert_equal(y, x.flip(0))
        assert_equal(z, -x.flip(0))


def test_a_tensor_may_stand_for_a_pointer():
    @T.prim_func
    def double(address: T.ptr):
        X = T.make_tensor(address, (32,), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(32):
                X[i] *= 2

    kernel = tw.compile(double)
    for x in (tensor(32), tensor(32)):
        kernel(x)
        assert_equal(x, 2 * tensor(32))
    tw.compile(double, target=GPU.vendor)(x.data_ptr())
    assert_equal(x, 4 * tensor(32))


def test_a_product_with_much_shared_memory_and_tensor_maps(checks):
    kernel = tw.compile(product(128, 128, 192, (128, 128, 64), stages=3), -1)
    for seed in range(2):
        a, b = tensor((128, 192), "float16", seed), tensor((192, 128), "float16", seed + 5)
        assert_equal(kernel(a, b), a.cpu().float() @ b.cpu().float())
    assert len(checks) == 1
    assert GPU.vendor == "hip" or kernel.explain().to_dict()["launches"][0]["shared_bytes"] > 48 << 10
    assert ("cp.async.bulk.tensor" in kernel.get_kernel_source()) == (GPU.architecture.name == "sm_90a")


def test_assertions_and_prints_reach_the_host(capsys):
    kernel, x = tw.compile(checked, -1), torch.tensor([1.0, 2.5, 3, 4]).cuda()
    for _ in range(2):
        assert_equal(kernel(x), x)
        assert "2.5" in capsys.readouterr().out
        with pytest.raises(tw.KernelError, match="too large"):
            kernel(x * 30)
        capsys.readouterr()


def test_work_goes_to_the_current_stream(kernel, machine):
    x, side = tensor(77), torch.cuda.Stream()
    for _ in range(2):
        with torch.cuda.stream(side):
            result = kernel(x, 2, x)
        assert len(machine.handles[side.cuda_stream].pending) == 1 and not machine.defaults[0].pending
        side.synchronize()
        assert_equal(result, 3 * x)


def test_threads_share_a_kernel(kernel):
    x = tensor(32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: kernel(x, a, x), range(24)))
    for a, result in enumerate(results):
        assert_equal(result, (a + 1) * x)


def test_a_graph_captures_a_first_call_and_outlives_the_kernel():
    @T.prim_func
    def successor(X: T.Tensor((n,), T.float32), Y: T.Tensor((n,), T.float32)):
        with T.Kernel(n) as b:
            Y[b] = X[b] + 1

    kernel, x, graph = tw.compile(successor, -1), tensor(5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(kernel(x))
    del kernel
    gc.collect()
    for seed in (1, 2):
        x.copy_(tensor(5, seed=seed))
        graph.replay()
        assert_equal(result, x + 2)


def test_what_cannot_be_captured_is_refused_and_leaves_the_capture_sound(kernel):
    x, graph = tensor(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(tw.DeviceError, match=r"asserts or prints.*cannot be captured"):
            tw.compile(checked, -1)(x)
        result = kernel(x, 1, x)
    graph.replay()
    assert_equal(result, 2 * x)


def test_an_eager_function_reads_sizes_and_strides_from_gpu_tensors():
    @tw.jit
    def compact(X):
        rows, columns, step = T.const("rows, columns, step")
        X: T.StridedTensor[[rows, columns], [step, 1], T.float32]
        Y = T.empty((rows, columns), T.float32)
        with T.Kernel(1):
            T.copy(X, Y)
        return Y

    x = tensor((4, 12))[:, :8]
    assert_equal(compact(x), x.contiguous())


def test_operators_take_gpu_tensors():
    a, b = tensor((24, 16), "float16"), tensor((40, 16), "float16", 1)
    assert_equal(tw.ops.matmul(a, b.T), (a.cpu().float() @ b.cpu().float().T).half())
    assert tw.ops.add(a, a, out=a) is a
    assert_equal(a, 2 * tensor((24, 16), "float16"))
    signal = torch.view_as_complex(tensor((2, 16, 2)))
    torch.testing.assert_close(tw.ops.fft(signal).cpu(), torch.fft.fft(signal.cpu()))


def test_the_doctor_finds_the_gpu(capsys):
    assert doctor() == 0
    printed = capsys.readouterr().out
    assert GPU.driver() in printed and str(GPU) in printed and f"{GPU.vendor}:{GPU.architecture.name}" in printed


def test_a_saved_kernel_runs_with_no_compile(tmp_path, monkeypatch):
    tw.compile(axpy, -1, target=GPU.vendor).save(path := tmp_path / "axpy.twk")
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    kernel = tw.load(path)
    for size in (64, 61):
        x, y = tensor(size), tensor(size, seed=1)
        assert_equal(kernel(x, 2, y), 2 * x + y)


def test_a_replay_zeroes_its_outputs_even_in_a_graph(checks):
    @T.prim_func
    def accumulate(X: T.Tensor(n), Y: T.Tensor(n)):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as b:
            for i in T.Parallel(64):
                T.atomic_add(Y[b * 64 + i], X[b * 64 + i])

    kernel, x = tw.compile(accumulate, -1), tensor(200)
    for _ in range(3):
        assert_equal(kernel(x), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(x)
    for _ in range(2):
        graph.replay()
        assert_equal(result, x)
    assert len(checks) <= 2


def test_blocks_that_wait_are_replayed_and_captured(checks):
    kernel, x = tw.compile(look_back_scan(3), -1), tensor(3 * 48, "int32")
    status, expected = torch.zeros_like(x[:3]), x.cpu().cumsum(0).int()
    for _ in range(2):
        assert_equal(kernel(x, status.zero_()), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(x, status)
    for _ in range(2):
        status.zero_()
        graph.replay()
        assert_equal(result, expected)
    assert len(checks) == 1


def test_blocks_that_keep_a_tile_across_a_grid_barrier_must_all_be_resident(checks):
    kernel, x = tw.compile(swap_rows()), tensor((3, 1 << 14), "int8")
    expected = x.cpu().flip(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(3):
            kernel(x)
    graph.replay()
    assert_equal(x, expected)
    assert len(checks) == 1
    with pytest.raises(tw.DeviceError, match=r"has 5,000 blocks, and the GPU can hold [\d,]+ of them at once"):
        kernel(torch.empty((5000, 1 << 14), dtype=x.dtype, device=x.device))


@pytest.mark.slow
def test_only_a_grid_barrier_takes_a_cooperative_launch_and_no_wait_stops_the_host(machine):
    x = tensor(2 * 48, "int32")
    scan, swap = tw.compile(look_back_scan(2), -1), tw.compile(swap_rows())
    status, rows = torch.zeros_like(x[:2]), tensor((2, 1 << 14), "int8")
    machine.calls.clear()
    scan(x, status)
    swap(rows)
    assert machine.calls.count("launch_cooperatively") == 1 and "synchronize" not in machine.calls


def test_a_replay_tells_autograd_and_refuses_freed_memory(checks):
    kernel, x, whole = tw.compile(axpy), tensor(64), tensor(128)
    for _ in range(3):
        version = whole._version
        kernel(x, 2, x, view := whole[64:])
        assert whole._version > version
    assert len(checks) == 1
    torch.cuda.synchronize()
    whole.untyped_storage().resize_(0)
    with pytest.raises(tw.ArgumentError, match="no memory"):
        kernel(x, 2, x, view)
