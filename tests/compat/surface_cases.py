"""Holds the alias to TileLang's public names, as tools/list_tilelang.py lists them. test_command.py runs this file."""

import importlib
import inspect
import re
from functools import partial

import pytest
import tilelang
from listings import calls, listed

import tilewright as tw
import tilewright.language as T
from tilewright.compat.refusals import Refusal


def fault(name, find, parameters):
    """What is wrong with a name, if it neither takes those parameters nor is refused."""
    short = re.split("[.:]", name)[-1]
    try:
        found = find()
        if isinstance(found, Refusal) and (parameters is not None or not found.__all__):
            found()
        for args, keywords in calls(parameters) if parameters is not None else ():
            try:
                inspect.signature(found).bind(*args, **keywords)
            except TypeError:
                found(*args, **keywords)
                return f"{name}({parameters}) has other parameters"
    except tw.CompileError as error:
        return None if f"{short}`" in error.problem and error.remedy else f"{name} is refused vaguely: {error}"
    except Exception as error:
        return f"{name}: {error!r}"
    return None


def member(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def test_each_name_of_a_module_takes_its_parameters_or_is_refused():
    faults = [fault(name, partial(member, name), parameters) for name, parameters in listed("modules")]
    assert not any(faults), "\n".join(filter(None, faults))


def test_a_name_that_works_in_one_module_works_in_each_that_has_it():
    refused = {}
    for name, parameters in listed("modules"):
        if parameters is not None:
            refused.setdefault((name.rpartition(".")[2], parameters), set()).add(isinstance(member(name), Refusal))
    assert not [name for name, verdicts in refused.items() if len(verdicts) > 1]


def factory(n=8):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            T.copy(X, Y)

    return main


def test_each_member_of_an_object_takes_its_parameters_or_is_refused():
    function = tilelang.jit(out_idx=[1], target="interpret")(factory)
    kernel = function()
    objects = {
        "AutoTuneImpl": tilelang.autotune(configs=[{"n": 8}])(function),
        "AutoTuner": tilelang.autotuner.AutoTuner(factory, [{"n": 8}]),
        "AutotuneResult": tilelang.autotuner.param.AutotuneResult(kernel=kernel),
        "Buffer": next(iter(kernel.prim_func.buffer_map.values())),
        "Environment": tilelang.env,
        "JITImpl": function,
        "JITKernel": kernel,
        "KernelParam": kernel.params[0],
        "PrimFunc": kernel.prim_func,
        "Profiler": kernel.get_profiler(),
    }

    def attribute(name):
        kind, _, member = name.partition(":")
        return getattr(objects[kind], member)

    faults = [fault(name, partial(attribute, name), parameters) for name, parameters in listed("objects")]
    assert not any(faults), "\n".join(filter(None, faults))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("tilelang.jit", tilelang.jit),
        ("tilelang.autotune", tilelang.autotune),
        ("AutoTuner:set_profile_args", tilelang.autotuner.AutoTuner(factory, [{}]).set_profile_args),
    ],
)
def test_functions_that_take_any_keyword_know_each_of_these(name, call):
    values = {"warmup": 1, "rep": 1, "early_stop_factor": 2, "supply_type": tw.TensorSupplyType.One, "configs": [{}]}
    (parameters,) = {p for listing in ("modules", "objects") for found, p in listed(listing) if found == name}
    assert call(**{keyword: values.get(keyword) for keyword in re.findall(r"\w+", parameters)})


def test_the_check_finds_each_kind_of_fault():
    assert "AttributeError" in fault("tilelang.absent", lambda: tilelang.absent, None)
    assert "TypeError" in fault("f", lambda: lambda a, b: None, "a, c")
    assert "TypeError" in fault("f", lambda: lambda a, b: None, "a, b=")
    assert "vaguely" in fault("f", lambda: Refusal("g"), "")
    assert fault("f", lambda: lambda a, b=0, *, c: None, "a, b=, *, c") is None
