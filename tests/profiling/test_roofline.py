import json

import numpy as np
import pytest
from helpers import assert_same, whole
from programs import add

import tilewright as tw
import tilewright.language as T
from tilewright.profiling import measure
from tilewright.profiling.roofline import Profile, Roofline, Timing


@pytest.fixture
def no_limits(monkeypatch):
    """Measuring them takes half a second."""
    monkeypatch.setattr(measure.limits, "operations_per_second", lambda dtype: {"float32": 1e11, "int8": 4e11}[dtype])
    monkeypatch.setattr(measure, "_bytes_per_second", lambda size: 1e10)


def product(dtype, total):
    m = T.dynamic("m")

    @T.prim_func
    def main(A: T.Tensor((m, 64), dtype), B: T.Tensor((64, 32), dtype), C: T.Tensor((m, 32), total)):
        with T.Kernel(T.ceildiv(m, 16)) as block:
            a, b = T.alloc_shared((16, 64), dtype), T.alloc_shared((64, 32), dtype)
            acc = T.alloc_fragment((16, 32), total)
            T.copy(A[block * 16, 0], a)
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True)
            T.copy(acc, C[block * 16, 0])

    return tw.compile(main, -1)


def test_a_product_is_counted_timed_and_drawn(tmp_path):
    profile = product("float32", "float32").get_profiler().profile(rep=5, dynamic_symbolic_constraints={"m": 256})
    assert (profile.flops, profile.bytes) == (2 * 256 * 64 * 32, 4 * (256 * 64 + 64 * 32 + 256 * 32))
    assert 0 < profile.kernel.low <= profile.kernel.median <= profile.kernel.high
    assert profile.kernel.median < profile.call.median and profile.kernel.calls == profile.call.calls
    assert profile.roofline.flops_per_second > 0 < profile.roofline.bytes_per_second
    assert json.loads(json.dumps(profile.to_dict()))["share_of_roofline"] == profile.share_of_roofline > 0
    roof = profile.draw(tmp_path / "roofline.svg").axes[0].lines[0].get_ydata()
    assert roof.max() == pytest.approx(profile.roofline.flops_per_second / 1e9)
    assert "<svg" in (tmp_path / "roofline.svg").read_text()
    with pytest.raises(tw.ArgumentError, match="cannot write"):
        profile.draw(tmp_path / "missing" / "roofline.svg")


def test_the_limit_is_that_of_the_products_type(no_limits):
    profile = product("int8", "int32").get_profiler().profile(rep=1, dynamic_symbolic_constraints={"m": 16})
    assert profile.roofline.flops_per_second == 4e11


def test_rates_and_shares_follow_from_the_times():
    timing = Timing.of([2, 1, 3, 2, 2])
    profile = Profile("k", "cpu", timing, Timing.of([4]), 10**8, 10**7, Roofline(2e11, 1e10))
    assert (profile.flops_per_second, profile.bytes_per_second, profile.share_of_roofline) == (5e10, 5e9, 0.5)
    assert str(profile).splitlines()[1:] == [
        "  kernel      2 ms (1.4–2.6, 5 calls)",
        "  whole call  4 ms (4–4, 1 calls)",
        "  arithmetic  100,000,000 FLOP, at 50 of 200 GFLOP/s",
        "  memory      10,000,000 B, at 5 of 10 GB/s",
        "  roofline    50% of the limit of memory",
    ]


def test_profiling_leaves_arguments_and_the_kernel_as_they_were(no_limits):
    @tw.compile
    @T.prim_func
    def bump(X: T.Tensor((1000,)), n: T.int32):
        with T.Kernel(1):
            T.device_assert(X[0] == 0)
            for i in T.serial(n):
                X[i] += 1

    x = np.zeros(1000, np.float32)
    profile = bump.get_profiler().profile([x, 10], rep=2)
    assert (profile.flops, profile.bytes) == (10, 4 * 11 + 4 * 10) and not x.any()
    bump(x, 10)
    assert x.sum() == 10
    with pytest.raises(tw.KernelError, match="assertion failed"):
        bump.get_profiler().profile([x, 10])


def test_work_that_the_data_decides_can_be_stated(no_limits):
    @T.prim_func
    def halve(X: T.Tensor((1,)), Y: T.Tensor((1,))):
        with T.Kernel(1):
            Y[0] = X[0]
            while Y[0] > 1:
                Y[0] *= 0.5

    profiler = tw.compile(halve, -1).get_profiler()
    profile = profiler.profile(rep=1)
    assert profile.flops is profile.share_of_roofline is None and "depends on the data" in str(profile)
    with pytest.raises(tw.ArgumentError, match="flops="):
        profile.draw()
    assert profiler.profile(rep=1, flops=7, bytes=9).to_dict().items() >= {"flops": 7, "bytes": 9}.items()
    with pytest.raises(tw.ArgumentError, match="does no arithmetic"):
        profiler.profile(rep=1, flops=0).draw()
    with pytest.raises(tw.ArgumentError, match="`flops`"):
        profiler.profile(flops=-1)


@pytest.mark.parametrize("name", ["interpret", "sim:sm_80"])
def test_an_imitation_has_no_kernel_time(name):
    kernel = tw.compile(add(64), -1, target=name)
    profile = kernel.get_profiler().profile(warmup=0, rep=1)
    assert profile.kernel is profile.roofline is profile.flops_per_second is profile.share_of_roofline is None
    assert profile.flops == 64 and "says nothing of compiled code or of a GPU" in str(profile)
    with pytest.raises(tw.DeviceError, match="no roofline"):
        profile.draw()
    assert_same(kernel(whole(64), whole(64)), whole(64) * 2)
