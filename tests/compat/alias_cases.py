"""The `tilelang` modules. test_command.py runs this file under `tilewright run -m pytest`."""

import importlib
import importlib.metadata
import inspect
import os
import sys
from pkgutil import resolve_name
from typing import Optional

import numpy as np
import pytest
import tilelang

import tilewright as tw
import tilewright.language as T
from tilewright.compat.names import MEMBERS


@pytest.mark.parametrize("path", MEMBERS)
def test_every_member_is_tilewrights_own(path):
    module = importlib.import_module(path)
    for name, place in MEMBERS[path].items():
        assert getattr(module, name) == resolve_name(place) and place.startswith("tilewright")


def test_each_spelling_of_an_import():
    import tilelang.jit
    import tilelang.language
    import tilelang.language.copy
    from tilelang import language
    from tilelang.carver.arch import driver
    from tilelang.jit import JITKernel
    from tilelang.language.allocate import alloc_shared
    from tilelang.tileop.base import GemmWarpPolicy

    assert tilelang.language is language is T and inspect.isfunction(T.copy)
    assert tilelang.jit.__wrapped__ is tw.jit and issubclass(JITKernel, tw.JITKernel)
    assert (alloc_shared, GemmWarpPolicy) == (T.alloc_shared, T.GemmWarpPolicy)
    assert driver.get_num_sms() == tilelang.carver.arch.driver.get_num_sms() >= 1
    assert tilelang.math.next_power_of_2(5) == 8 and tilelang.cdiv(7, 2) == 4
    assert tilelang.transform.PassConfigKey is tw.PassConfigKey
    assert tilelang.disable_cache() is None and tilelang.__version__.startswith("0.1.")
    names = {}
    exec("from tilelang.autotuner import *\nfrom tilelang.intrinsics import *", names)
    assert names["autotune"].__wrapped__ is tw.autotune and "set_autotune_inputs" in names


def test_a_dialect_is_the_language():
    import tilelang.rocm.language as rocm
    from tilelang.cuda import language as cuda
    from tilelang.cuda.language.copy_op import copy

    assert cuda is rocm is tilelang.cpu.language is T and copy is T.copy


def test_it_seems_to_be_installed():
    assert importlib.metadata.version("tilelang") == tilelang.__version__ and os.path.isfile(tilelang.__file__)


def doubling(slip):
    """The first of the kernel's 1000 results is off by `slip`."""

    def make(block=8):
        @T.prim_func
        def main(X: T.Tensor(1000), Y: T.Tensor(1000)):
            with T.Kernel(1000 // block) as b:
                for i in T.Parallel(block):
                    Y[b * block + i] = X[b * block + i] * 2 + T.if_then_else(b + i == 0, slip, 0)

        return main

    return make


def double(x):
    return x * 2


TUNING = {"configs": [{"block": 8}], "warmup": 0, "rep": 0}
CHECKS = {
    "compile": lambda lib, make: lib.compile(make(), -1).get_profiler().assert_allclose(double),
    "jit": lambda lib, make: lib.jit(out_idx=-1)(make)().get_profiler().assert_allclose(double),
    "tuned": lambda lib, make: (
        lib.autotune(**TUNING)(lib.jit(make, out_idx=-1))().get_profiler().assert_allclose(double)
    ),
    "autotune": lambda lib, make: lib.autotune(**TUNING, ref_prog=double)(lib.jit(make, out_idx=-1))(),
    "AutoTuner": lambda lib, make: lib.autotuner.AutoTuner(make, [{}]).set_compile_args(-1).run(0, 0, ref_prog=double),
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_only_the_alias_tolerates_a_share_of_mismatches_and_never_a_nan(check):
    check(tilelang, doubling(1))
    for library, slip in ((tw, 1), (tilelang, float("nan"))):
        with pytest.raises(tw.Error, match="in 1 of 1000 elements"):
            check(library, doubling(slip))


def test_torch_assert_close_has_tilelangs_default():
    a, b = np.zeros(1000), np.arange(1000) // 999 * 1.0
    tilelang.testing.torch_assert_close(a, b)
    with pytest.raises(AssertionError):
        tw.testing.assert_close(a, b)


def test_what_tilelang_lacks_is_missing():
    assert not hasattr(tilelang, "no_such_thing")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tilelang.no_such_thing")


def test_layout_helpers_give_hints():
    from tilelang.intrinsics import make_mma_swizzle_layout
    from tilelang.layout import make_swizzled_layout

    @T.prim_func
    def main(X: T.Tensor((4, 8)), Y: T.Tensor((4, 8))):
        with T.Kernel(1):
            a, b = T.alloc_shared((4, 8), "float32"), T.alloc_fragment((4, 8), "float32")
            T.annotate_layout({a: make_swizzled_layout(a, k_major=False), b: make_mma_swizzle_layout(b)})
            T.copy(X, a)
            T.copy(a, b)
            T.copy(b, Y)

    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    assert (tilelang.compile(main, -1)(x) == x).all()


def test_the_platforms_fp8_types():
    from tilelang.language.fp8 import determine_fp8_type

    assert (determine_fp8_type(), T.fp8.determine_fp8_type("e5m2")) == (T.float8_e4m3fn, T.float8_e5m2)
    with pytest.raises(tw.ArgumentError, match="fp8_format"):
        determine_fp8_type("e3m4")


@pytest.mark.parametrize(
    "path",
    [
        "tilelang:lower",
        "tilelang.engine.callback:register_cuda_postproc_callback",
        "tilelang.transform:LayoutInference",
        "tilelang.contrib.nvcc:compile_cuda",
        "tilelang.carver.template:MatmulTemplate",
        "tilelang.cuda.intrinsics.macro:TensorCoreIntrinEmitter",
        "tilelang.quantize:_unpack",
        "tilelang.tools:plot_layout",
        "tilelang.tvm.tir:SeqStmt",
        "tvm.tir:For",
    ],
)
def test_internals_import_and_are_refused_by_name(path):
    module, _, name = path.partition(":")
    feature = getattr(importlib.import_module(module), name)
    with pytest.raises(tw.CompileError, match=f"`{module}.{name}`"):
        feature(1, option=2)


def test_internals_may_annotate_and_be_subclassed_but_not_decide():
    from tvm import DataType, tir

    class Visitor(tir.PyStmtExprVisitor):
        def visit(self, a: tir.Stmt | int, b: Optional[tir.For]): ...  # noqa: UP045

    assert DataType("float16").bits == 16
    uses = (bool, len, int, os.fspath, lambda x: x[0], lambda x: 2 * x, lambda x: x > 1, lambda x: isinstance(1, x))
    for use in (lambda _: Visitor(), *uses):
        with pytest.raises(tw.CompileError, match=r"tvm\.tir\."):
            use(tir.For)


def test_tools_that_scan_modules_are_not_refused():
    importlib.import_module("tilelang.contrib")
    assert all(module for name, module in sys.modules.items() if name.startswith(("tilelang", "tvm")))
    assert inspect.getmodule(inspect.currentframe()) is sys.modules.get(__name__)
