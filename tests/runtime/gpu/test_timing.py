"""The profiler and the autotuner on a GPU."""

from dataclasses import astuple

import pytest
import torch
from gpus import product
from hardware import GPU
from on_gpu import assert_equal, axpy, tensor
from stand_in.model import LAUNCH_MS

import tilewright as tw
import tilewright.language as T
from tilewright.profiler import do_bench
from tilewright.profiling import limits
from tilewright.runtime import sandbox
from tilewright.tuning import search


@pytest.mark.gpu
def test_a_profiler_makes_its_inputs_on_the_gpu():
    profiler = tw.compile(product(64, 64, 32), -1, target=GPU.vendor).get_profiler()
    profiler.assert_allclose(lambda a, b: a.float() @ b.float() if a.is_cuda else None, max_mismatched_ratio=0)
    profiler.assert_consistent(1)
    assert profiler.run_once().is_cuda
    assert 0 < profiler.do_bench(n_warmup=1, n_repeat=1) < 10


@pytest.mark.gpu
def test_events_time_the_launch_alone_after_a_flush(machine):
    kernel, x, out, side = tw.compile(axpy), tensor(8), tensor(8), torch.cuda.Stream()

    def on_a_side_stream():
        with torch.cuda.stream(side):
            kernel(x, 1, x, out)

    assert do_bench(on_a_side_stream, _n_warmup=1, _n_repeat=2, cache_size=1) == LAUNCH_MS
    assert machine.done == ["axpy_kernel"] + [f"clear {1 << 20}", "axpy_kernel"] * 6
    assert not any(type(each).__name__ == "Event" for each in machine.handles.values())


@pytest.mark.gpu
def test_other_functions_are_timed_where_they_work(machine):
    x = tensor(8)
    assert do_bench(lambda: x + 1, 0, 0, cache_size=1) == 0  # The stand-in's PyTorch takes no time on the GPU.
    assert do_bench(lambda: None, 0, 0, cache_size=1, device="cuda:1") == 0
    assert do_bench(lambda: None, 0, 0) > 0
    with pytest.raises(tw.DeviceError, match=r"there is no GPU \w+:7: the driver finds 2"):
        do_bench(lambda: None, device=7)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(tw.DeviceError, match="while a graph is being"):
        do_bench(lambda: x)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_profile_has_the_events_time_and_the_gpus_limits(machine, monkeypatch):
    small = {"_GPU_GEMM": (16, 16, 16), "_GPU_STEPS": 2, "_GPU_BLOCKS_EACH": 1e-3, "_GPU_COPY_BYTES": 4096}
    for name, value in small.items():
        monkeypatch.setattr(limits, name, value)
    profile = tw.compile(product(64, 64, 32), -1, target=GPU.vendor).get_profiler().profile(warmup=0, rep=0)
    assert profile.kernel.median == LAUNCH_MS and profile.flops == 2 * 64 * 64 * 32 and "Stand-in" in profile.hardware
    assert astuple(profile.roofline) == pytest.approx((4 * 16**3 / LAUNCH_MS * 1e3, 8192 / LAUNCH_MS * 1e3))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_search_runs_on_the_gpu_of_the_call(monkeypatch):
    monkeypatch.setattr(sandbox, "_PROGRAM", f"import hardware; {sandbox._PROGRAM}")  # Workers need the stand-in too.
    monkeypatch.setattr(search, "_MAX_WORKERS", 1)

    @tw.autotune(configs=[{"launches": 8}, {"launches": 1}], warmup=0, rep=0, ref_prog=lambda x: -x)
    @tw.jit
    def negate(X: T.Tensor((8,), T.float32), launches=0):
        Y = T.empty((8,), T.float32)
        for part in range(launches):
            with T.Kernel(1):
                for i in T.Parallel(8 // launches):
                    Y[part + i] = -X[part + i]
        return Y

    x = tensor(8)
    assert_equal(negate(x), -x)
    assert negate.compile(x).config == {"launches": 1}
    assert negate.compile(x.cpu()).latency != negate.compile(x).latency


@pytest.mark.parametrize(("target", "what"), [("sim:sm_80", "the simulator"), ("interpret", "the interpreter")])
def test_an_imitation_is_never_timed_as_a_gpu(target, what):
    kernel, x = tw.compile(axpy, -1, target=target), tensor(8, device="cpu")
    with pytest.warns(UserWarning, match=f"this time is that of {what} on the CPU"):
        assert do_bench(lambda: kernel(x, 1, x), 0, 0) > 0
