"""What each `tilelang` module offers. Values are places in Tilewright, looked up on first use."""

from __future__ import annotations

TILELANG_VERSION = "0.1.13"
"""The release whose behaviour Tilewright follows. Scripts test it to choose features."""


def _from(module: str, names: str = "", **renamed: str) -> dict[str, str]:
    sources = {name: name for name in names.split()} | renamed
    return {name: f"tilewright{module}:{source}" for name, source in sources.items()}


def _api(module: str, names: str = "", **renamed: str) -> dict[str, str]:
    return _from(f".compat.api.{module}", names, **renamed)


_COMPARISONS = ("ge", "gt", "eq", "le", "lt")

_CACHE = _from("", "enable_cache disable_cache clear_cache") | _api("environment", "is_cache_enabled")
_ENV = _api("environment", "env")
_PATHS = _api(
    "environment",
    **{
        name: f"env.{name}"
        for name in ("CUDA_HOME", "ROCM_HOME", "CUTLASS_INCLUDE_DIR", "TILELANG_TEMPLATE_PATH", "TILELANG_CACHE_DIR")
    },
)
_JIT = _api("functions", "jit JITImpl") | _api("kernels", "compile par_compile JITKernel")
_AUTOTUNE = _api("tuning", "autotune")
_TUNER = (
    _AUTOTUNE
    | _api("tuning", "AutoTuner AutoTuneImpl AutotuneResult get_autotune_inputs")
    | _from(".autotuner", "set_autotune_inputs")
)
_SUPPLY = _from(".profiler", "TensorSupplyType get_tensor_supply")
_BENCH = _from(".profiler", "do_bench") | _api("helpers", "suppress_stdout_stderr")
_PROFILER = _api("profilers", "Profiler")
_MATH = _from("", "cdiv next_power_of_2")
_LAYOUTS = _from(".language", "Layout Fragment")
_PASS_CONFIG = _from("", "PassConfigKey")
_POLICY = _from(".language", "GemmWarpPolicy")
_PARAM = _from(".jit.params", "KernelParam")
_DATA_TYPE = _from(".language", DataType="dtype")
_SIMPLIFY = _api("helpers", "simplify_prim_func apply_simplify")
_UTILITIES = _api("helpers", "build_date deprecated")
_COMPARISON = _api("profilers", "torch_assert_close")
_TENSOR = _SUPPLY | _COMPARISON | _api("dtypes", "map_torch_type is_float8_dtype fp8_remove_negative_zeros_")
_FP8 = _api("dtypes", "determine_fp8_type determine_torch_fp8_type")
_SPARSE = _api("dtypes", "GROUP_CONFIG get_e_factor get_e_replicate_factor")
_BUFFERS = _api(
    "buffers",
    """array_reduce bits_product get_buffer_elems get_prim_func_name is_fragment is_full_region is_global is_local
    is_local_var is_shared prim_expr_equal retrieve_dtype retrieve_offset retrieve_shape retrieve_stride""",
    is_shared_dynamic="is_shared",
)
_TARGET = _api("targets", "Target determine_target auto_detect_target")
_CUDA_TARGETS = _api(
    "targets",
    """check_cuda_availability target_has_async_copy target_has_bulk_copy target_has_ldmatrix target_has_stmatrix
    target_is_ampere target_is_cuda target_is_hopper target_is_sm120 target_is_turing target_is_volta""",
)
_ROCM_TARGETS = _api(
    "targets",
    """check_hip_availability normalize_rocm_arch rocm_warp_size_for_arch target_get_mcpu target_get_rdna_generation
    target_get_warp_size target_is_cdna target_is_gfx950 target_is_hip target_is_rdna""",
)
_DRIVER = _api(
    "driver",
    """cudaDeviceAttrNames get_cuda_device_properties get_device_attribute get_device_name
    get_max_dynamic_shared_size_bytes get_num_sms get_persisting_l2_cache_max_size get_registers_per_block
    get_shared_memory_per_block""",
)
_DEVICE = _api(
    "driver", "device_synchronize get_available_cpu_count get_current_device get_max_dynamic_shared_memory"
) | _api("driver", IS_CUDA="backends.has_cuda", IS_MPS="backends.has_mps", IS_NPU="backends.has_npu")
_ARCHITECTURES = _api(
    "architectures",
    """CDNA CPU CUDA TileDevice auto_infer_current_arch check_sm_version get_arch has_mma_support is_ada_arch
    is_ampere_arch is_cdna_arch is_cpu_arch is_cuda_arch is_hopper_arch is_metal_arch is_rdna_arch
    is_tensorcore_supported_precision is_volta_arch""",
)
_NODES = _api("scalars", "Buffer BufferRegion") | _from(
    ".language", "BufferLoad FloatImm IntImm PrimExpr PrimFunc SizeVar Var"
)
_OPERATORS = _from(".language", "Add Div EQ FloorDiv FloorMod GE GT LE LT Max Min Mod Mul NE Sub")
_SCALARS = (
    _NODES
    | _OPERATORS
    | _api(
        "scalars",
        "add const convert div indexdiv indexmod multiply power subtract",
        all="all_of",
        any="any_of",
        max="greatest",
        min="least",
    )
)
_QUANTIZE = _api(
    "scalars", "_tir_packed_to_unsigned_convert _tir_packed_to_signed_convert _tir_packed_int_to_int_convert"
)

LANGUAGES = tuple(f"tilelang{dialect}.language" for dialect in ("", ".cpu", ".cuda", ".rocm"))
"""Each of these is `tilewright.language` itself."""

_TIR = [f"tvm.{module}{part}" for module in ("tir", "tirx") for part in ("", ".expr", ".op")]

MEMBERS: dict[str, dict[str, str]] = {
    "tilelang": {
        **_JIT,
        **_CACHE,
        **_ENV,
        **_MATH,
        **_LAYOUTS,
        **_PASS_CONFIG,
        **_DATA_TYPE,
        **_AUTOTUNE,
        **_PROFILER,
        **_UTILITIES,
        **_from("", "set_log_level TensorSupplyType"),
        **_from(".config", "logger"),
        **_from(".compat.names", __version__="TILELANG_VERSION"),
    },
    "tilelang.autotuner": _TUNER,
    "tilelang.autotuner.capture": _TUNER,
    "tilelang.autotuner.param": _TUNER,
    "tilelang.autotuner.tuner": _TUNER,
    "tilelang.backend.target": _TARGET,
    "tilelang.cache": _CACHE | _api("kernels", "cached"),
    "tilelang.carver": _api("architectures", "CDNA CUDA TileDevice"),
    "tilelang.carver.arch": _ARCHITECTURES,
    "tilelang.carver.arch.arch_base": _ARCHITECTURES,
    "tilelang.carver.arch.cdna": _ARCHITECTURES,
    "tilelang.carver.arch.cpu": _ARCHITECTURES,
    "tilelang.carver.arch.cuda": _ARCHITECTURES,
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.arch.driver.cuda_driver": _DRIVER,
    "tilelang.contrib.nvcc": _PATHS
    | _api(
        "capabilities",
        """get_cuda_version get_target_arch get_target_arch_and_code get_target_compute_version have_bf16 have_cudagraph
        have_fp16 have_fp8 have_int8 have_mbarrier have_pdl have_tensorcore have_tma is_hopper parse_compute_version""",
        get_nvcc_version="get_cuda_version",
    ),
    "tilelang.contrib.rocm": _api("capabilities", "get_rocm_arch have_matrixcore parse_compute_version"),
    "tilelang.cuda.intrinsics.sparse_layout": _SPARSE,
    "tilelang.cuda.target": _CUDA_TARGETS,
    "tilelang.dtypes": _from(
        ".language", "get_tvm_dtype is_f8f6f4_family is_float4 is_float4_e2m1_unpacked is_float4_e2m1fn"
    ),
    "tilelang.engine": _PARAM,
    "tilelang.engine.param": _PARAM,
    "tilelang.env": _CACHE | _ENV | _PATHS,
    "tilelang.jit": _JIT | _api("kernels", "cached") | _from(".language", "prim_func"),
    "tilelang.jit.kernel": _JIT | _api("targets", is_cuda_target="target_is_cuda", is_hip_target="target_is_hip"),
    "tilelang.language.fp8": _FP8,
    "tilelang.layout": _LAYOUTS,
    "tilelang.layout.fragment": _LAYOUTS,
    "tilelang.layout.layout": _LAYOUTS,
    "tilelang.math": _MATH,
    "tilelang.primitives.gemm.base": _POLICY,
    "tilelang.profiler": _PROFILER | _BENCH | _SUPPLY,
    "tilelang.profiler.bench": _BENCH,
    "tilelang.quantize": _QUANTIZE,
    "tilelang.quantize.quantization": _QUANTIZE,
    "tilelang.rocm.target": _ROCM_TARGETS,
    "tilelang.testing": {
        **_COMPARISON,
        **_from(".testing", "main set_random_seed requires_package requires_cuda_compute_version"),
        **_from(".testing", " ".join(f"requires_cuda_compute_version_{mode}" for mode in _COMPARISONS)),
        **_api(
            "testing",
            """process_func regression requires_ascend requires_cdna requires_cuda requires_cuda_or_cdna
            requires_cutedsl requires_gfx950 requires_gpu requires_llvm requires_metal requires_rocm
            without_kernel_cache""",
        ),
    },
    "tilelang.tileop": _POLICY,
    "tilelang.tileop.base": _POLICY,
    "tilelang.transform": _PASS_CONFIG | _SIMPLIFY,
    "tilelang.transform.pass_config": _PASS_CONFIG,
    "tilelang.transform.simplify": _SIMPLIFY,
    "tilelang.utils": _TENSOR | _TARGET | _FP8 | _BUFFERS | _UTILITIES,
    "tilelang.utils.device": _DEVICE,
    "tilelang.utils.language": _BUFFERS,
    "tilelang.utils.target": _TARGET | _FP8 | _CUDA_TARGETS | _ROCM_TARGETS,
    "tilelang.utils.tensor": _TENSOR,
    "tilelang.utils.version": _UTILITIES,
    "tvm": _DATA_TYPE,
    "tvm.ir": _from(".language", "PrimExpr"),
    "tvm.runtime": _DATA_TYPE | _api("scalars", "const convert"),
    "tvm.target": _api("targets", "Target"),
    **dict.fromkeys(_TIR, _SCALARS),
}

REEXPORTED = {
    **_api("kernels", "JITKernel"),
    **_PARAM,
    **_api("functions", "JITImpl"),
    **_from(".config", "logger"),
    **_from(".language", "dtype"),
    **_ENV,
    **_PROFILER,
    **_PASS_CONFIG,
    **_DATA_TYPE,
    **_TENSOR,
    **_NODES,
    **_BUFFERS,
    **_TARGET,
    **_CUDA_TARGETS,
    **_ROCM_TARGETS,
    **_DEVICE,
    "T": "tilewright.language",
    "cuda_driver": "tilelang.carver.arch.driver.cuda_driver",
    "nvcc": "tilelang.contrib.nvcc",
    "tilelang": "tilelang",
    "tirx": "tilelang.tvm.tirx",
    "tvm": "tilelang.tvm",
}
"""TileLang's modules import these from each other, so a script may find them in any."""

TOP_LEVEL = frozenset(
    {module.split(".")[1] for module in MEMBERS if module.startswith("tilelang.")}
    | {"analysis", "ascend", "cpu", "errors", "instrumentation", "intrinsics", "ir", "language", "libinfo", "lower"}
    | {"metal", "path", "tools", "tvm", "webgpu"}
    | {f"register_{kind}_postproc" for kind in ("c", "cuda", "hip")}
    | {"get_runtime_library_dirs", "get_windows_runtime_dll_dirs", "prepend_dll_search_path", "runtime_library_dirs"}
)
"""Besides its members, `tilelang` has only these. Any name below them resolves, if only to a refusal."""


def _canonical(module: str) -> str:
    return module.removeprefix("tilelang.") if f"{module}.".startswith("tilelang.tvm.") else module


def members_of(module: str) -> dict[str, str]:
    return MEMBERS.get(_canonical(module), {})


def leads_to_members(path: str) -> bool:
    return any(f"{module}.".startswith(f"{_canonical(path)}.") for module in (*MEMBERS, *LANGUAGES))


def mirrors_language(module: str, name: str) -> bool:
    """Whether a module's name means the same as the language's, if the language has it."""
    if _canonical(module) in _TIR:
        return name != "dp4a"  # TVM's takes vectors, and the language's takes buffers.
    return module.startswith((*LANGUAGES, "tilelang.dtypes"))
