"""What each `tilelang` module offers. Values are places in Tilewright, looked up on first use."""

from __future__ import annotations

TILELANG_VERSION = "0.1.13"
"""The release whose behaviour Tilewright follows. Scripts test it to choose features."""


def _from(module: str, *names: str, **renamed: str) -> dict[str, str]:
    return {
        name: f"tilewright{module}:{source}"
        for name, source in (dict(zip(names, names, strict=True)) | renamed).items()
    }


_CACHE = _from("", "enable_cache", "disable_cache", "clear_cache")
_JIT = (
    _from(".compat.tolerances", "jit", "compile")
    | _from("", "JITKernel")
    | _from(".jit.decorator", JITImpl="JITFunction")
)
_AUTOTUNE = _from(".compat.tuning", "autotune")
_TUNER = _AUTOTUNE | _from(".compat.tuning", "AutoTuner") | _from(".autotuner", "AutotuneResult", "set_autotune_inputs")
_PROFILER = _from(".profiler", "Profiler", "TensorSupplyType", "do_bench")
_MATH = _from("", "cdiv", "next_power_of_2")
_LAYOUTS = _from(".language", "Layout", "Fragment")
_PASS_CONFIG = _from("", "PassConfigKey")
_POLICY = _from(".language", "GemmWarpPolicy")
_PARAM = _from(".jit.kernel", "KernelParam")
_DATA_TYPE = _from(".language", DataType="dtype")
_TARGET = _from(".compat.helpers", "determine_target")
_FP8 = _from(".compat.helpers", "determine_fp8_type", "determine_torch_fp8_type")
_SIMPLIFY = _from(".compat.helpers", "simplify_prim_func")
_DRIVER = _from(".compat.device", "get_num_sms")
_COMPARISON = _from(".compat.tolerances", "torch_assert_close")
_TENSOR = (
    _from(".profiler", "TensorSupplyType", "get_tensor_supply")
    | _from(".compat.helpers", "map_torch_type")
    | _COMPARISON
)
_TESTING = _COMPARISON | _from(
    ".testing",
    "main",
    "set_random_seed",
    "requires_package",
    "requires_rocm",
    "requires_cuda",
    "requires_cuda_compute_version",
    *(f"requires_cuda_compute_version_{mode}" for mode in ("ge", "gt", "eq", "le", "lt")),
    requires_gpu="requires_cuda",
    requires_cuda_or_cdna="requires_cuda",
    requires_cdna="requires_rocm",
    requires_gfx950="requires_rocm",
)

MEMBERS: dict[str, dict[str, str]] = {
    "tilelang": {
        **_JIT,
        **_CACHE,
        **_MATH,
        **_LAYOUTS,
        **_PASS_CONFIG,
        **_DATA_TYPE,
        **_AUTOTUNE,
        **_from("", "set_log_level"),
        **_from(".profiler", "Profiler", "TensorSupplyType"),
        **_from(".compat.names", __version__="TILELANG_VERSION"),
    },
    "tilelang.autotuner": _TUNER,
    "tilelang.autotuner.capture": _TUNER,
    "tilelang.autotuner.param": _TUNER,
    "tilelang.autotuner.tuner": _TUNER,
    "tilelang.cache": _CACHE,
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.arch.driver.cuda_driver": _DRIVER,
    "tilelang.engine": _PARAM,
    "tilelang.engine.param": _PARAM,
    "tilelang.env": _CACHE,
    "tilelang.jit": _JIT,
    "tilelang.jit.kernel": _JIT,
    "tilelang.language.fp8": _FP8,
    "tilelang.layout": _LAYOUTS,
    "tilelang.layout.fragment": _LAYOUTS,
    "tilelang.layout.layout": _LAYOUTS,
    "tilelang.math": _MATH,
    "tilelang.primitives.gemm.base": _POLICY,
    "tilelang.profiler": _PROFILER,
    "tilelang.profiler.bench": _PROFILER,
    "tilelang.testing": _TESTING,
    "tilelang.tileop": _POLICY,
    "tilelang.tileop.base": _POLICY,
    "tilelang.transform": _PASS_CONFIG | _SIMPLIFY,
    "tilelang.transform.pass_config": _PASS_CONFIG,
    "tilelang.transform.simplify": _SIMPLIFY,
    "tilelang.tvm": _DATA_TYPE,
    "tilelang.utils": _TENSOR | _TARGET | _FP8,
    "tilelang.utils.target": _TARGET | _FP8,
    "tilelang.utils.tensor": _TENSOR,
    "tvm": _DATA_TYPE,
}

PACKAGES = frozenset(
    {module.split(".")[1] for module in MEMBERS if "." in module}
    | {"analysis", "backend", "contrib", "cpu", "cuda", "dtypes", "intrinsics", "ir", "language", "libinfo", "lower"}
    | {"metal", "quantize", "rocm", "tools"}
)
"""Directly under `tilelang` only these exist. Any name below them resolves, if only to a refusal."""
