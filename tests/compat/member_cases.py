"""What the members of TileLang's objects do. test_command.py runs this file under `tilewright run -m pytest`."""

import os
import pickle

import pytest
import tilelang
import tilelang.language as T
import tilelang.testing
import torch
from tilelang.autotuner import AutoTuner, get_autotune_inputs, set_autotune_inputs
from tilelang.cuda.intrinsics.sparse_layout import get_e_factor, get_e_replicate_factor
from tilelang.profiler.bench import suppress_stdout_stderr
from tilelang.utils.tensor import fp8_remove_negative_zeros_

import tilewright as tw

X = torch.arange(8.0, device="cuda")


def scaling(factor, block=4):
    @T.prim_func
    def main(X: T.Tensor(8), Y: T.Tensor(8)):
        with T.Kernel(8 // block, threads=32) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * factor

    return main


def test_a_jit_function_describes_itself():
    flags = ["-O3", "-include", "absent.h", f"-I{tilelang.env.CUTLASS_INCLUDE_DIR}"]
    function = tilelang.jit(out_idx=[1], compile_flags=flags, execution_backend="cython")(scaling)
    assert list(function.signature.parameters) == ["factor", "block"] and function.func.orig_func is scaling
    assert (function.out_idx, function.mode, function.compile_flags) == ([1], "lazy", flags)
    assert function.func(2).is_same(scaling(2)) and function.func_source.startswith("def scaling")
    assert function.parse_cache_key(2) == function.parse_cache_key(2, block=4) != function.parse_cache_key(3)
    kernel = function(2)
    assert isinstance(function, tilelang.JITImpl) and isinstance(kernel, tilelang.JITKernel)
    assert (kernel.compile_flags, kernel.execution_backend) == (flags, "cython") and torch.equal(kernel(X), X * 2)
    function.out_idx = None
    function(2)(X, y := torch.empty_like(X))
    assert torch.equal(y, X * 2)


def test_a_program_may_carry_its_options():
    def carrying():
        return scaling(2).with_attrs({"tilelang_out_idx": [-1], "tilelang_pass_configs": {"tl.enable_fast_math": True}})

    for kernel in (tilelang.compile(carrying()), tilelang.jit(carrying)()):
        assert torch.equal(kernel(X), X * 2) and kernel.prim_func.function.fast_math


def test_many_kernels_compile_at_once():
    function = tilelang.jit(out_idx=-1)(scaling)
    kernels = function.par_compile([(2,), {"factor": 3}]) + tilelang.par_compile([scaling(4)], -1)
    assert [kernel(X)[1].item() for kernel in kernels] == [2, 3, 4]
    assert function.par_compile([("two",)], ignore_error=True) == [None]
    with pytest.raises(tw.Error):
        function.par_compile([("two",)])


@pytest.mark.parametrize("target", ["llvm", {"kind": "c"}, "cuda -arch=sm_80", {"kind": "hip", "mcpu": "gfx950"}])
def test_a_kernel_takes_a_target_in_any_spelling_and_gives_it_back(target):
    named = tilelang.tvm.target.Target(target)
    for spelling in (target, named):
        kernel = tilelang.JITKernel(scaling(2), [1], "auto", spelling)
        assert kernel.target == named and torch.equal(kernel(X), X * 2)


def test_a_kernel_runs_through_its_adapter_and_a_profiler_of_it():
    kernel = tilelang.compile(scaling(2), -1)
    stream = torch.cuda.current_stream().cuda_stream
    for call in (kernel, kernel.adapter, kernel.adapter.func, kernel.torch_function):
        assert torch.equal(result := call(X, stream=stream, skip_tensor_validation=True), X * 2) and result.is_cuda
    assert torch.equal(pickle.loads(pickle.dumps(kernel))(X), X * 2)
    profiler = tilelang.Profiler(kernel.params, kernel.out_idx, tilelang.TensorSupplyType.One)
    with pytest.raises(tw.ArgumentError, match="has no kernel"):
        profiler.run_once()
    assert profiler.with_default_adapter(kernel.adapter).run_once().tolist() == [2] * 8
    assert profiler.supply(kernel.params[0]).tolist() == [1] * 8
    assert profiler.do_bench(warmup=0, rep=0, backend="wall", device="cuda", early_stop_baseline=1) > 0


def test_a_kernel_writes_its_sources(tmp_path, capsys):
    kernel = tilelang.compile(scaling(2), -1)
    kernel.export_sources(tmp_path / "new" / "kernel.s", tmp_path / "host.txt")
    kernel.export_ptx(tmp_path / "kernel.ptx")
    kernel.show_source("both")
    written = [(tmp_path / name).read_text() for name in ("new/kernel.s", "host.txt")]
    assert written == [kernel.kernel_source, kernel.host_source] and capsys.readouterr().out == "\n".join(
        [*written, ""]
    )
    assert ".target sm_90a" in (tmp_path / "kernel.ptx").read_text()


def test_a_kernel_for_a_gpu_knows_its_registers():
    assert tilelang.compile(scaling(2), -1).n_regs is None
    kernel = tilelang.compile(scaling(2), -1, target="sim:gfx942")
    assert kernel.n_regs > 0 and kernel.n_spills == 0 and kernel.n_max_threads >= 32


def test_a_search_describes_itself_and_saves_its_result(tmp_path):
    configs = [{"block": 2}, {"block": 4}]
    tuned = tilelang.autotune(configs=configs, warmup=0, rep=1)(function := tilelang.jit(scaling, out_idx=-1))
    assert (tuned.jit_impl, tuned.configs, tuned.rep, tuned.get_tunner().profile_args.rep) == (function, configs, 1, 1)
    with set_autotune_inputs(X):
        assert get_autotune_inputs()[0] is X
        tuner = AutoTuner(lambda block: scaling(2, block), configs).set_compile_args([1]).set_profile_args(0, 1)
    result = tuner.run(use_pipeline=True, enable_grouped_compile=True, early_stop=True)
    assert result.kernel.get_tuner_result()["config"] == result.config in configs
    result.save_to_disk(tmp_path / "best")
    loaded = type(result).load_from_disk(tmp_path / "best", tuner.compile_args)
    assert loaded.config == result.config and torch.equal(loaded.kernel.torch_function(X), X * 2)
    with pytest.raises(tw.ArgumentError, match="`on_trial` is not supported"):
        tuner.run(on_trial=print)


def test_output_is_suppressed_and_comes_back(capfd):
    with suppress_stdout_stderr():
        print("by Python")
        os.write(2, b"by native code")
    os.write(2, b"after")
    assert tuple(capfd.readouterr()) == ("", "after")


def regression_halving():
    tilelang.testing.process_func(lambda n: n / 2, "halving", n=3)


def test_small_helpers(capsys):
    tilelang.testing.regression()
    assert capsys.readouterr().out == "halving: 1.5 ms\n"
    tilelang.enable_cache()
    with tilelang.testing.without_kernel_cache():
        assert not tilelang.env.is_cache_enabled()
    assert tilelang.is_cache_enabled() and tilelang.build_date("0.1.6+cu128.d20251010") == 20251010
    with pytest.warns(DeprecationWarning, match="use new"):
        assert tilelang.deprecated("old", "new")(abs)(-1) == 1
    factors = [get_e_factor(a, meta) for a, meta in [("float16", "int16"), ("int8", "int32"), ("float32", "int16")]]
    assert factors == [16, 32, 8] and [get_e_replicate_factor(a) for a in ("int8", "float16")] == [1, 2]
    fp8_remove_negative_zeros_(x := torch.tensor([-0.0, -1]).to(torch.float8_e4m3fn))
    assert x.view(torch.uint8).tolist() == [0, 0xB8]
