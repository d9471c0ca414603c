import numpy as np
import pytest
from kernels import add

import tilewright as tw
import tilewright.language as T


def supplied(kind, dtype):
    seen = []
    profiler = tw.compile(add(T.dynamic("n"), dtype), -1).get_profiler(tensor_supply_type=kind)
    profiler.do_bench(lambda a, b: seen.append(a), n_warmup=2, n_repeat=3, dynamic_symbolic_constraints={"n": 5000})
    assert len(seen) == 6 and seen[0].dtype == dtype and seen[0].shape == (5000,)
    return seen[0].astype(float)


def test_each_supply_type():
    kinds = tw.TensorSupplyType
    assert set(supplied(kinds.Auto, "int32")) == {-2, -1, 0, 1, 2}
    assert set(supplied(kinds.Integer, "uint8")) == {0, 1, 2}
    assert set(supplied(kinds.Normal, "int8")) == set(supplied(kinds.One, "float16")) == {1}
    assert set(supplied(kinds.Zero, "bfloat16")) == {0}
    for kind, mean, deviation in ((kinds.Auto, 0, 3**-0.5), (kinds.Normal, -1, 1), (kinds.Randn, 0, 1)):
        values = supplied(kind, "float32")
        np.testing.assert_allclose([values.mean(), values.std()], [mean, deviation], atol=0.05)


def test_times_are_summarised_in_milliseconds(monkeypatch):
    profiler, now = tw.compile(add(8), -1).get_profiler(), [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def bench(**options):
        durations = iter([9, 9, 0.001, 0.002, 0.006])
        return profiler.do_bench(lambda *_: now.__setitem__(0, now[0] + next(durations)), rep=8, **options)

    assert bench() == pytest.approx(3)
    assert bench(return_mode="min") == pytest.approx(1)
    assert bench(quantiles=[0.5]) == pytest.approx(2)
    assert bench(quantiles=[0, 1]) == pytest.approx([1, 6])


def test_what_cannot_be_generated_is_named():
    with pytest.raises(tw.ArgumentError, match="cannot generate `A`"):
        tw.compile(add(T.dynamic("n"))).get_profiler().do_bench()
    assert tw.compile(add(8), -1).get_profiler(tw.TensorSupplyType.One)().tolist() == [2] * 8
