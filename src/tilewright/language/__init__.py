"""The kernel language: `import tilewright.language as T`."""

# fmt: off
# isort: off
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.functions import PrimFunc, macro, prim_func
from tilewright.frontend.parameters import Ref
from tilewright.frontend.views import reshape, view
from tilewright.language.atomics import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_load, atomic_max, atomic_min, atomic_store, dp4a,
)
from tilewright.language.debugging import device_assert, print
from tilewright.language.declarations import (
    Buffer, FragmentBuffer, LocalBuffer, SharedBuffer, StridedTensor, Tensor, alloc_global, const, dynamic, empty,
    make_tensor, ptr,
)
from tilewright.language.hints import (
    Fragment, Layout, annotate_compile_flags, annotate_consumer_reg_alloc, annotate_l2_hit_ratio, annotate_layout,
    annotate_min_blocks_per_sm, annotate_pass_configs, annotate_producer_reg_dealloc, annotate_restrict_buffers, assume,
    disable_warp_group_reg_alloc, func_attr, no_set_max_nreg, schedule_barrier, use_swizzle,
)
from tilewright.language.loops import (
    Else, If, Kernel, Parallel, Pipelined, Then, get_block_binding, get_block_bindings, get_block_extent,
    get_block_extents, grid, loop_break, serial, unroll, vectorized,
)
from tilewright.language.math import (
    abs, acos, acosh, asin, asinh, atan, atan2, atanh, ceil, copysign, cos, cosh, erf, exp, exp10, exp2, fast_rcp,
    floor, fma, fmod, hypot, isfinite, isinf, isnan, ldexp, log, log10, log1p, log2, nearbyint, nextafter, pow, round,
    rsqrt, sigmoid, sin, sinh, sqrt, tan, tanh, trunc,
)
from tilewright.language.memory import alloc_fragment, alloc_local, alloc_shared, alloc_var, annotate_safe_value
from tilewright.language.vectors import (
    Broadcast, Ramp, Shuffle, abs2, add2, broadcast, extract_lane, fma2, max2, min2, mul2, ramp, sub2, vectorcombine,
    vectorhigh, vectorlow,
)
from tilewright.language.persistent import Persistent, PersistentTileScheduler
from tilewright.language.reductions import (
    all_of, alloc_reducer, any_of, cummax, cumsum, finalize_reducer, reduce, reduce_absmax, reduce_abssum,
    reduce_bitand, reduce_bitor, reduce_bitxor, reduce_max, reduce_min, reduce_sum, reducer_init, reducer_update,
)
from tilewright.language.rounding import (
    fmul, ieee_add, ieee_fdiv, ieee_fmaf, ieee_frcp, ieee_frsqrt, ieee_fsqrt, ieee_mul, ieee_sub,
)
from tilewright.language.scalars import (
    And, Cast, Not, Or, Select, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, cast, ceildiv, clamp, clz, floordiv,
    floormod, if_then_else, index_to_coordinates, infinity, max, max_value, min, min_value, popcount, reinterpret,
    shift_left, shift_right, truncdiv, truncmod,
)
from tilewright.language.threads import (
    all_sync, any_sync, attr, ballot_sync, comm_reducer, evaluate, get_lane_idx, get_thread_binding,
    get_thread_bindings, get_thread_extent, get_thread_extents, get_warp_idx, launch_thread, pdl_sync, pdl_trigger,
    shfl_down, shfl_sync, shfl_up, shfl_xor, sync_grid, sync_warp, thread_binding, thread_return, tvm_thread_allreduce,
    tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up, warp_reduce_bitand, warp_reduce_bitor,
    warp_reduce_max, warp_reduce_min, warp_reduce_sum,
)
from tilewright.language.tiles import GemmWarpPolicy, clear, copy, fill, gemm, im2col, transpose
from tilewright.language import (
    asynchronous, foreign, pointers, random, roles, scaled_gemms, sparse_gemms, wide_accesses,
)
from tilewright.language.asynchronous import *  # noqa: F403
from tilewright.language.foreign import *  # noqa: F403
from tilewright.language.pointers import *  # noqa: F403
from tilewright.language.random import *  # noqa: F403
from tilewright.language.roles import *  # noqa: F403
from tilewright.language.scaled_gemms import *  # noqa: F403
from tilewright.language.sparse_gemms import *  # noqa: F403
from tilewright.language.wide_accesses import *  # noqa: F403
from tilewright.language.vendor import lookup as __getattr__  # noqa: F401

for _name, _member in list(globals().items()):  # Python's messages name a function, and so does `help`.
    if "<locals>" in getattr(_member, "__qualname__", ""):
        _member.__name__ = _member.__qualname__ = _name

bool = dtype("bool")
int4, int8, int16, int32, int64 = map(dtype, ("int4", "int8", "int16", "int32", "int64"))
uint4, uint8, uint16, uint32, uint64 = map(dtype, ("uint4", "uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, tfloat32, float32, float64 = map(dtype, ("float16", "bfloat16", "tfloat32", "float32", "float64"))
float8_e4m3fn, float8_e4m3fnuz, float8_e4m3 = map(dtype, ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3"))
float8_e5m2, float8_e5m2fnuz, float4_e2m1fn = map(dtype, ("float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"))
float8_e8m0fnu, float4_e2m1_unpacked = map(dtype, ("float8_e8m0fnu", "float4_e2m1_unpacked"))
float16x2, bfloat16x2, float32x2 = map(dtype, ("float16x2", "bfloat16x2", "float32x2"))
half, float, double, short, int, long, uint = float16, float32, float64, int16, int32, int64, uint32
handle = int64
fabs = abs

Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, vectorized
alloc_buffer, c2d_im2col, cdiv, gemm_v1, gemm_v2, symbolic = alloc_global, im2col, ceildiv, gemm, gemm, dynamic
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan

__all__ = [  # noqa: RUF022
    "And", "Broadcast", "Buffer", "Cast", "Else", "Fragment", "FragmentBuffer", "GemmWarpPolicy", "If", "Kernel",
    "Layout", "LocalBuffer", "Not", "Or", "Parallel", "Persistent", "PersistentTileScheduler", "Pipelined", "PrimFunc",
    "Ramp", "Ref", "Select", "Serial", "SharedBuffer", "Shuffle", "StridedTensor", "Tensor", "Then", "Unroll",
    "Vectorized", "__cos", "__exp", "__exp10", "__log", "__log10", "__log2", "__sin", "__tan", "abs", "abs2", "acos",
    "acosh", "add2", "all_of", "all_sync", "alloc_buffer", "alloc_fragment", "alloc_global", "alloc_local",
    "alloc_reducer", "alloc_shared", "alloc_var", "annotate_compile_flags", "annotate_consumer_reg_alloc",
    "annotate_l2_hit_ratio", "annotate_layout", "annotate_min_blocks_per_sm", "annotate_pass_configs",
    "annotate_producer_reg_dealloc", "annotate_restrict_buffers", "annotate_safe_value", "any_of", "any_sync", "asin",
    "asinh", "assume", "atan", "atan2", "atanh", "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_load",
    "atomic_max", "atomic_min", "atomic_store", "attr", "ballot_sync", "bfloat16", "bfloat16x2", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "bool", "broadcast", "c2d_im2col", "cast", "cdiv", "ceil", "ceildiv",
    "clamp", "clear", "clz", "comm_reducer", "const", "copy", "copysign", "cos", "cosh", "cummax", "cumsum",
    "device_assert", "disable_warp_group_reg_alloc", "double", "dp4a", "dtype", "dynamic", "empty", "erf", "evaluate",
    "exp", "exp10", "exp2", "extract_lane", "fabs", "fast_rcp", "fill", "finalize_reducer", "float", "float16",
    "float16x2", "float32", "float32x2", "float4_e2m1_unpacked", "float4_e2m1fn", "float64", "float8_e4m3",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "floor", "floordiv",
    "floormod", "fma", "fma2", "fmod", "fmul", "func_attr", "gemm", "gemm_v1", "gemm_v2", "get_block_binding",
    "get_block_bindings", "get_block_extent", "get_block_extents", "get_lane_idx", "get_thread_binding",
    "get_thread_bindings", "get_thread_extent", "get_thread_extents", "get_warp_idx", "grid", "half", "handle", "hypot",
    "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub",
    "if_then_else", "im2col", "index_to_coordinates", "infinity", "int", "int16", "int32", "int4", "int64", "int8",
    "isfinite", "isinf", "isnan", "launch_thread", "ldexp", "log", "log10", "log1p", "log2", "long", "loop_break",
    "macro", "make_tensor", "max", "max2", "max_value", "min", "min2", "min_value", "mul2", "nearbyint", "nextafter",
    "no_set_max_nreg", "parallel", "pdl_sync", "pdl_trigger", "popcount", "pow", "prim_func", "print", "ptr", "ramp",
    "reduce", "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max",
    "reduce_min", "reduce_sum", "reducer_init", "reducer_update", "reinterpret", "reshape", "round", "rsqrt",
    "schedule_barrier", "serial", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "shift_left", "shift_right", "short",
    "sigmoid", "sin", "sinh", "sqrt", "sub2", "symbolic", "sync_grid", "sync_warp", "tan", "tanh", "tfloat32",
    "thread_binding", "thread_return", "transpose", "trunc", "truncdiv", "truncmod", "tvm_thread_allreduce",
    "tvm_warp_shuffle", "tvm_warp_shuffle_down", "tvm_warp_shuffle_up", "uint", "uint16", "uint32", "uint4", "uint64",
    "uint8", "unroll", "use_swizzle", "vectorcombine", "vectorhigh", "vectorized", "vectorlow", "view",
    "warp_reduce_bitand", "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum",
]
__all__ += ["Broadcast", "Ramp", "Shuffle", "broadcast", "ramp", "vectorcombine", "vectorhigh", "vectorlow"]
__all__ += asynchronous.__all__
__all__ += foreign.__all__
__all__ += pointers.__all__
__all__ += random.__all__
__all__ += roles.__all__
__all__ += scaled_gemms.__all__
__all__ += sparse_gemms.__all__
__all__ += wide_accesses.__all__
