"""`tw.Schedule` checks its values, and reaches the compiler by every way of making a kernel."""

import numpy as np
import pytest
from programs import matmul

import tilewright as tw
from tilewright.autotuner import AutoTuner


@pytest.mark.parametrize(
    ("name", "values", "valid"),
    [
        ("num_stages", [-1, 33, 2.0, True, "3"], "None or an integer from 0 to 32"),
        ("coalesce", [1, None, "yes"], "True, False"),
        ("tf32", [0], "True, False"),
        ("load_cache", ["CA", None, np.zeros(2)], "'auto', 'ca', 'cg', 'cs'"),
        ("store_cache", ["wb"], "'auto', 'ca', 'cg', 'cs'"),
        ("instruction_order", ["fast", [], [("valu", 0)], [("alu", 1)], ["mfma"]], "(?s)'grouped'.*kinds are 'valu'"),
    ],
)
def test_an_invalid_value_gets_the_valid_ones(name, values, valid):
    for value in values:
        with pytest.raises(tw.CompileError, match=valid) as caught:
            tw.Schedule(**{name: value})
        assert f"`{name}`" in str(caught.value)


def test_equal_schedules_are_one_key():
    first = tw.Schedule(np.int64(2), instruction_order=[["valu", 8]])
    assert len({first, tw.Schedule(2, instruction_order=(("valu", 8),)), tw.Schedule()}) == 2


def product():
    return matmul(32, 32, 128)


@pytest.mark.parametrize(
    "make",
    [
        lambda schedule: tw.compile(product(), schedule=schedule),
        lambda schedule: tw.jit(schedule=schedule)(product()),
        lambda schedule: tw.jit(schedule=schedule)(product)(),
        lambda schedule: AutoTuner(product, [{}]).set_compile_args(schedule=schedule).run(0, 1).kernel,
        lambda schedule: tw.autotune(configs=[{}], warmup=0, rep=1)(tw.jit(schedule=schedule)(product))(),
    ],
    ids=["compile", "jit", "factory", "tuner", "autotune"],
)
def test_a_schedule_reaches_the_compiler(make):
    assert "num_stages=5" in make(tw.Schedule(num_stages=5)).get_kernel_source(stage="tile")
    with pytest.raises(tw.CompileError, match=r"expected a tw\.Schedule"):
        make({"num_stages": 5})
