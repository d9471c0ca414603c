"""A `@tw.jit` function follows whatever its trace read, and nothing else."""

import argparse
import contextvars
import enum
import functools
import importlib
import os
import sys
import sysconfig
import textwrap
import threading
import weakref
from collections import ChainMap, OrderedDict, defaultdict, deque
from dataclasses import asdict, dataclass
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.frontend import captures
from tilewright.jit.decorator import JITFunction

SCALE = 2


class Plain:
    scale = 2

    def method(self):
        return self.scale

    @property
    def computed(self):
        return self.method()

    @classmethod
    def of_class(cls):
        return cls.scale

    def __call__(self):
        return self.scale

    def __getitem__(self, name):
        return getattr(self, name)


class Derived(Plain):
    def method(self):
        return super().method()


class Slotted:
    __slots__ = ("scale",)


class Forwarding:
    def __init__(self):
        self.table = {}

    def __getattr__(self, name):
        return self.table[name]


@dataclass
class Record:
    scale: int = 2


class Wrapper(NamedTuple):
    inner: object


def global_scale():
    return SCALE


@functools.singledispatch
def dispatched(value):
    return 0


dispatched.register(int, lambda value: SCALE)


def passed(thing):
    return thing.scale


def set_attribute(thing, value):
    thing.scale = value


def set_item(key):
    return lambda thing, value: thing.__setitem__(key, value)


def set_global(thing, value):
    globals()["SCALE"] = value


def set_in_class(thing, value):
    type(thing).scale = value


def reload(function, value):
    function.__code__ = eval(f"lambda: {value}").__code__


class Scaling(torch.nn.Module):
    def forward(self):
        return self.scale


def resize_weight(layer, value):
    layer.weight.data = torch.zeros(value, 1)


class Singleton(type):
    def __call__(cls):
        cls.instance = getattr(cls, "instance", None) or super().__call__()
        return cls.instance


KEPT = Plain()


def layered():
    outer = torch.nn.Module()
    outer.layers = torch.nn.ModuleList([torch.nn.Identity()])
    return outer


FORMS = {
    "dict": (dict, lambda c: c["scale"], set_item("scale")),
    "dict.get": (dict, lambda c: c.get("scale", 2), set_item("scale")),
    "dict, walked": (dict, lambda c: sum(c.values()), set_item("scale")),
    "dict, nested": (lambda: {"a": [{}]}, lambda c: c["a"][0]["b"], lambda c, v: c["a"][0].update(b=v)),
    "defaultdict": (lambda: defaultdict(int), lambda c: c["scale"], set_item("scale")),
    "OrderedDict": (OrderedDict, lambda c: c["scale"], set_item("scale")),
    "ChainMap": (ChainMap, lambda c: c["scale"], set_item("scale")),
    "proxy": (lambda: [d := {}, MappingProxyType(d)], lambda c: c[1]["s"], lambda c, v: c[0].update(s=v)),
    "list": (lambda: [0, 0], lambda c: c[-1], set_item(1)),
    "list, its length": (list, lambda c: len(c), lambda c, v: c.extend([0] * (v - len(c)))),
    "list in a tuple": (lambda: Wrapper([0]), lambda c: max(c.inner), lambda c, v: set_item(0)(c.inner, v)),
    "set": (set, lambda c: max(c), set.add),
    "deque": (deque, lambda c: c[0], deque.appendleft),
    "bytearray": (lambda: bytearray(1), lambda c: c[0], set_item(0)),
    "array": (lambda: np.zeros(3), lambda c: float(c[1]), set_item(1)),
    "array, a row": (lambda: np.zeros((2, 2)), lambda c: float(c[1].sum()), set_item((1, 0))),
    "tensor": (lambda: torch.zeros(()), lambda c: c.item(), lambda c, v: c.data.fill_(v)),
    "tensor, large": (lambda: torch.zeros(1 << 19), lambda c: float(c[0]), lambda c, v: c.numpy().fill(v)),
    "tensor, its size": (lambda: torch.zeros(0), lambda c: c.size(0), lambda c, v: c.resize_(v)),
    "namespace": (SimpleNamespace, lambda c: c.scale, set_attribute),
    "argparse": (argparse.Namespace, lambda c: vars(c)["scale"], set_attribute),
    "dataclass": (Record, lambda c: sum(asdict(c).values()), set_attribute),
    "module": (lambda: ModuleType("settings"), lambda c: c.scale, set_attribute),
    "class": (lambda: type("Settings", (), {}), lambda c: c.scale, set_attribute),
    "class, through an instance": (lambda: type("Own", (Plain,), {})(), lambda c: c.scale, set_in_class),
    "class method": (lambda: type("Own", (Plain,), {})(), lambda c: c.of_class(), set_in_class),
    "slots": (Slotted, lambda c: c.scale, set_attribute),
    "thread-local": (threading.local, lambda c: c.scale, set_attribute),
    "method": (Plain, lambda c: c.method(), set_attribute),
    "method, overridden": (Derived, lambda c: c.method(), set_attribute),
    "method, replaced": (Plain, lambda c: c.method(), lambda c, v: setattr(c, "method", lambda: v)),
    "property": (Plain, lambda c: c.computed, set_attribute),
    "__call__": (Plain, lambda c: c(), set_attribute),
    "__getitem__": (Plain, lambda c: c["scale"], set_attribute),
    "__getattr__": (Forwarding, lambda c: c.scale, lambda c, v: c.table.update(scale=v)),
    "passed on": (Plain, lambda c: passed(c), set_attribute),
    "a computed name": (Plain, lambda c: getattr(c, "elacs"[::-1]), set_attribute),
    "a function's attribute": (lambda: lambda: 0, lambda c: c.scale, set_attribute),
    "a default": (lambda: lambda v=0: v, lambda c: c(), lambda c, v: setattr(c, "__defaults__", (v,))),
    "reloaded code": (lambda: lambda: 0, lambda c: c(), reload),
    "nn.Module": (layered, lambda c: sum(m.scale for m in c.layers), lambda c, v: set_attribute(c.layers[0], v)),
    "nn.Module, called": (Scaling, lambda c: c(), set_attribute),
    "parameters()": (lambda: torch.nn.Linear(1, 1), lambda c: next(c.parameters()).shape[0], resize_weight),
    "a tensor's attribute": (lambda: torch.zeros(1), lambda c: passed(c), set_attribute),
    "a cached result": (lambda: functools.cache(Plain), lambda c: c().scale, lambda c, v: set_attribute(c(), v)),
    "a cached dict": (lambda: functools.lru_cache(dict), lambda c: c()["s"], lambda c, v: c().update(s=v)),
    "a dict's view": (lambda: [d := {}, d.values()], lambda c: sum(c[1]), lambda c, v: c[0].update(s=v)),
    "singleton": (lambda: Singleton("Own", (), {}), lambda c: c().scale, lambda c, v: set_attribute(c(), v)),
    "weakref": (lambda: weakref.ref(KEPT), lambda c: c().scale, lambda c, v: set_attribute(KEPT, v)),
    "helper in a dict": (lambda: {"f": global_scale}, lambda c: c["f"](), set_global),
    "helper in a list": (lambda: [global_scale], lambda c: sum(f() for f in c), set_global),
    "helper in a partial": (lambda: functools.partial(global_scale), lambda c: c(), set_global),
    "helper in a module": (lambda: sys.modules[__name__], lambda c: c.global_scale(), set_global),
    "helper, dispatched": (lambda: dispatched, lambda c: c(1), set_global),
    "helper, decorated": (lambda: torch.no_grad()(global_scale), lambda c: c(), set_global),
    "macro in a namespace": (lambda: SimpleNamespace(m=T.macro(global_scale)), lambda c: c.m(), set_global),
    "globals()": (object, lambda c: globals()["SCALE"], set_global),
    "import_module": (object, lambda c: importlib.import_module(__name__).SCALE, set_global),
    "os.environ": (object, lambda c: int(os.environ["A_SCALE"]), lambda c, v: os.environ.update(A_SCALE=str(v))),
    "os.getenv": (object, lambda c: int(os.getenv("A_SCALE")), lambda c, v: os.environ.update(A_SCALE=str(v))),
    "ContextVar": (lambda: contextvars.ContextVar("scale"), lambda c: c.get(), lambda c, v: c.set(v)),
}  # fmt: skip


@pytest.mark.parametrize("way", ["closure", "argument"])
@pytest.mark.parametrize("form", FORMS)
def test_a_change_inside_what_was_read_is_seen(form, way, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 0)
    monkeypatch.setenv("A_SCALE", "0")
    make, read, change = FORMS[form]
    captured, holder = make(), Plain()
    holder.held, holder.read = captured, read

    @tw.jit(target="interpret")
    def eager():
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = read(captured)
        return Y

    @tw.jit(out_idx=0, target="interpret")
    def factory(given):
        @T.prim_func
        def kernel(Y: T.Tensor(1)):
            with T.Kernel(1):
                Y[0] = given.read(given.held)

        return kernel

    for value in (2, 3, 5):
        change(captured, value)
        for _ in range(2):
            assert (eager() if way == "closure" else factory(holder)())[0] == value


CONFIG = SimpleNamespace(sizes={"n": 2}, table=np.arange(4.0), layer=Plain(), steps=0, log=[])


@tw.jit(target="interpret")
def configured(X):
    X: T.Tensor(CONFIG.sizes["n"])
    Y = T.empty(len(CONFIG.table))
    CONFIG.log.append("traced")
    with T.Kernel(1):
        T.fill(Y, X[0] + float(CONFIG.table[1]) + CONFIG.layer.computed + CONFIG.sizes.get("extra", 0))
    return Y


def test_each_step_of_a_path_is_watched_and_nothing_beside_it(monkeypatch):
    monkeypatch.setitem(globals(), "CONFIG", SimpleNamespace(**vars(CONFIG)))
    assert configured(np.ones(2, "f")).tolist() == [4] * 4
    CONFIG.steps, CONFIG.sizes["other"], CONFIG.table[0], CONFIG.layer.other = 1, 1, 7, 1
    CONFIG.log.clear()
    assert configured(np.ones(2, "f")).tolist() == [4] * 4 and not CONFIG.log
    CONFIG.sizes["n"] = 3
    assert configured(np.ones(3, "f")).tolist() == [4] * 4
    for change, expected in [
        (lambda: CONFIG.sizes.update(extra=10), [14] * 4),
        (lambda: CONFIG.table.fill(2), [15] * 4),
        (lambda: setattr(CONFIG, "table", np.full(2, 2.0)), [15] * 2),
        (lambda: setattr(CONFIG.layer, "scale", 3), [16] * 2),
    ]:
        change()
        assert configured(np.ones(3, "f")).tolist() == expected


class Layer:
    """All are equal."""

    def __init__(self, scale):
        self.scale, self.calls = scale, 0

    def __eq__(self, other):
        return isinstance(other, Layer)

    def __hash__(self):
        return 0

    @tw.jit(target="interpret")
    def forward(self, *others, **named):
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = self.scale + sum(layer.scale for layer in (*others, *named.values()))
        return Y


def test_a_method_follows_its_object_and_equal_objects_are_told_apart(monkeypatch):
    layer = Layer(2)
    for scale in (2, 3, 2.5, 2):
        layer.scale = scale
        assert layer.forward()[0] == Layer(scale).forward()[0] == scale
        assert Layer(10).forward(layer, Layer(1), last=Layer(2 * scale))[0] == 11 + 3 * scale
    monkeypatch.setattr(JITFunction, "_bind", None)
    layer.calls += 1
    assert layer.forward()[0] == Layer(2).forward()[0] == 2
    assert Layer(10).forward(Layer(2), Layer(1), last=Layer(4))[0] == 17


def test_a_weight_of_which_only_the_shape_is_read_may_be_trained(monkeypatch):
    layer = torch.nn.Linear(3, 2)

    @tw.jit(target="interpret")
    def width():
        weight = layer.weight
        Y = T.empty(1)
        with T.Kernel(1):
            for i in T.Parallel(1):
                Y[i] = weight.shape[1] + weight.size(0) if layer.bias is not None else 0
        return Y

    assert width()[0] == 5
    monkeypatch.setattr(JITFunction, "_bind", None)
    torch.nn.init.ones_(layer.weight), torch.nn.init.ones_(layer.bias)
    assert width()[0] == 5


def test_an_object_that_is_told_by_its_identity_stands_for_no_other():
    class Mode(enum.Enum):
        FAST = 1

    fast, slow = object(), object()

    @tw.jit(target="interpret")
    def pick(layer):
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = 1 if layer.scale is fast else 2 if layer.scale is Mode.FAST else 3
        return Y

    assert [pick(Layer(mode))[0] for mode in (slow, fast, Mode.FAST, slow)] == [3, 1, 2, 3]


def test_a_change_that_leaves_the_program_as_it_was_compiles_nothing_and_is_not_kept():
    state = {"step": 0, "scale": 2}

    @tw.jit(target="interpret")
    def fill(X: T.Tensor(1)):
        with T.Kernel(1):
            X[0] = dict(state)["scale"]

    first = fill.compile()
    for state["step"] in range(40):
        assert fill.compile() is first
    assert sum(map(len, fill._specializations.values())) < 40


def test_what_a_trace_itself_changes_does_not_trace_it_again():
    counts, lazily = {"traces": 0}, SimpleNamespace(width=None)

    def make():
        @tw.jit(out_idx=0, target="interpret")
        def factory(n):
            counts["traces"] += 1
            lazily.width = width = lazily.width or 4

            @T.prim_func
            def kernel(Y: T.Tensor((n, width))):
                with T.Kernel(1):
                    T.clear(Y)

            return kernel

        return factory

    first, second = make(), make()
    for _ in range(3):
        assert [factory(n)().shape for factory in (first, second) for n in (1, 2)] == [(1, 4), (2, 4)] * 2
    assert counts["traces"] == 4
    lazily.width = None
    assert second(1)().shape == (1, 4)
    lazily.width = 5
    assert first(1)().shape == (1, 5)


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_module_that_is_imported_in_the_trace_is_watched(tmp_path, monkeypatch, is_installed):
    source = """
        _scale = 2

        def _read():
            return _scale

        def get_scale():
            return _read()
    """
    (tmp_path / "tuned_settings.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    if is_installed:
        monkeypatch.setattr(captures, "_INSTALLED", (str(tmp_path), sysconfig.get_path("stdlib")))

    @tw.jit(target="interpret")
    def scaled():
        from tuned_settings import get_scale

        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = get_scale()
        return Y

    try:
        assert scaled()[0] == 2
        sys.modules["tuned_settings"]._scale = 3
        assert scaled()[0] == 3
    finally:
        del sys.modules["tuned_settings"]


def test_the_modes_of_pytorch_are_watched(monkeypatch):
    @tw.jit(target="interpret")
    def modes():
        Y = T.empty(3)
        with T.Kernel(1):
            Y[0], Y[1], Y[2] = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.backends.cudnn.benchmark
        return Y

    assert modes().tolist() == [1, 0, 0]
    with torch.no_grad():
        assert modes().tolist() == [0, 0, 0]
    with torch.autocast("cpu"):
        assert modes().tolist() == [1, 1, 0]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert modes().tolist() == [1, 0, 1]


def test_a_quoted_annotation_is_watched(monkeypatch):
    @tw.jit(out_idx=0, target="interpret")
    def factory():
        @T.prim_func
        def kernel(Y: "T.Tensor(SCALE)"):
            with T.Kernel(1):
                T.clear(Y)

        return kernel

    for size in (2, 3):
        monkeypatch.setitem(globals(), "SCALE", size)
        assert factory()().shape == (size,)
