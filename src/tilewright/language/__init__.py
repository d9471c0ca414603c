"""The kernel language: `import tilewright.language as T`."""

# fmt: off
# isort: off
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.functions import PrimFunc, macro, prim_func
from tilewright.frontend.parameters import Ref
from tilewright.frontend.views import reshape, view
from tilewright.language.atomics import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_load, atomic_max, atomic_min, atomic_or, atomic_store, dp4a,
)
from tilewright.language.debugging import assertion as Assert
from tilewright.language.debugging import device_assert, print
from tilewright.language.declarations import (
    Buffer, FragmentBuffer, LocalBuffer, SharedBuffer, StridedTensor, Tensor, alloc_buffer, alloc_global, buffer, const,
    decl_buffer, dynamic, empty, handle, make_tensor, make_tensor_from_addr, match_buffer, ptr,
)
from tilewright.language.dtype_queries import (
    AnyDType, get_tvm_dtype, is_f8f6f4_family, is_float4, is_float4_e2m1_unpacked, is_float4_e2m1fn,
)
from tilewright.language.hints import (
    WSID, WSInstr, WSOpRef, WSPipeline, WSRole, WSSchedule, WSScope, WSSync, WSSyncKind, annotate_compile_flags,
    annotate_consumer_reg_alloc, annotate_host_mapped_buffers, annotate_independent_blocks, annotate_l2_hit_ratio,
    annotate_min_blocks_per_sm, annotate_pass_configs, annotate_producer_reg_dealloc, annotate_restrict_buffers,
    annotate_ws_pipeline_depth, annotate_ws_schedule, assume, disable_warp_group_reg_alloc, func_attr, no_set_max_nreg,
    prefetch_l1, prefetch_l2, prefetchu_l1, schedule_barrier, use_swizzle, ws_op,
)
from tilewright.language.launch_frame import KernelLaunchFrame
from tilewright.language.layouts import Fragment, Layout, PartialFragment, annotate_layout, make_mma_swizzle_layout
from tilewright.language.loops import (
    Else, If, Kernel, Parallel, Pipelined, Then, While, continue_loop, get_block_binding, get_block_bindings,
    get_block_extent, get_block_extents, grid, loop_break, serial, unroll, vectorized,
)
from tilewright.language.math import (
    abs, acos, acosh, asin, asinh, atan, atan2, atanh, ceil, copysign, cos, cosh, erf, exp, exp10, exp2, fast_rcp,
    floor, fma, fmod, hypot, isfinite, isinf, isnan, ldexp, log, log10, log1p, log2, nearbyint, nextafter, pow, round,
    rsqrt, sigmoid, sin, sinh, sqrt, tan, tanh, trunc,
)
from tilewright.language.memory import (
    alloc_fragment, alloc_local, alloc_shared, alloc_var, annotate_safe_value, annotate_unaligned,
)
from tilewright.language.vectors import (
    Broadcast, Ramp, Shuffle, abs2, add2, broadcast, extract_lane, fma2, max2, min2, mul2, ramp, sub2, vectorcombine,
    vectorhigh, vectorlow,
)
from tilewright.language.nodes import (
    Add, BufferLoad, Div, EQ, FloatImm, FloorDiv, FloorMod, GE, GT, IntImm, LE, LT, Max, Min, Mod, Mul, NE, PrimExpr,
    SizeVar, Sub, Var, bind, boolean, buffer_store, get_let_value, has_let_value, ignore_loop_partition, likely,
    meta_class, meta_var, tvm_thread_invariant, var,
)
from tilewright.language.persistent import Persistent, PersistentTileScheduler
from tilewright.language.reductions import (
    all_of, alloc_reducer, any_of, finalize_reducer, reduce, reduce_absmax, reduce_abssum,
    reduce_bitand, reduce_bitor, reduce_bitxor, reduce_max, reduce_min, reduce_sum, reducer_init, reducer_update,
)
from tilewright.language.rounding import (
    fmul, ieee_add, ieee_fdiv, ieee_fmaf, ieee_frcp, ieee_frsqrt, ieee_fsqrt, ieee_mul, ieee_sub,
)
from tilewright.language.scalars import (
    And, Cast, Not, Or, Select, align_up, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, cast, ceildiv, clamp,
    clamp_symmetric, clz, floordiv, floormod, if_then_else, index_to_coordinates, infinity, max, max_value, min,
    min_value, popcount, reinterpret, shift_left, shift_right, truncdiv, truncmod,
)
from tilewright.language.scalars import first_set as __ffs
from tilewright.language.scalars import nth_set as __fns
from tilewright.language.threads import (
    activemask, all_sync, any_sync, attr, ballot, ballot_sync, comm_reducer, evaluate, get_lane_idx, get_thread_binding,
    get_thread_bindings, get_thread_extent, get_thread_extents, get_warp_group_idx, get_warp_idx, launch_thread,
    pdl_sync, pdl_trigger, shfl_down, shfl_sync, shfl_up, shfl_xor, sync_grid, sync_warp, syncthreads_and,
    syncthreads_count, syncthreads_or, thread_binding, thread_return, tvm_storage_sync, tvm_thread_allreduce,
    tvm_warp_activemask, tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up, warp_reduce_bitand,
    warp_reduce_bitor, warp_reduce_max, warp_reduce_min, warp_reduce_sum,
)
from tilewright.language.tiles import GemmWarpPolicy, clear, copy, fill, gemm, im2col, transpose
from tilewright.language.asynchronous import (
    alloc_tmem, async_copy, deallocate_tmem, fence_proxy_async, ptx_commit_group, ptx_cp_async, ptx_wait_group,
    tcgen05_after_thread_sync, tcgen05_before_thread_sync, tcgen05_gemm, tcgen05_mma, tcgen05_mma_arrive, tma_copy,
    tma_store_arrive, tma_store_wait, wait_wgmma, warpgroup_arrive, warpgroup_commit_batch, warpgroup_fence_operand,
    warpgroup_wait, wgmma_gemm, wgmma_mma,
)
from tilewright.language.cuda.warps import match_all_sync, match_any_sync
from tilewright.language.foreign import call_extern, call_intrin, call_pure_extern, import_source
from tilewright.language.mbarriers import (
    alloc_barrier, barrier_arrive, barrier_wait, cp_async_barrier_noinc, mbarrier_arrive, mbarrier_arrive_expect_tx,
    mbarrier_expect_tx, mbarrier_wait_parity,
)
from tilewright.language.pointers import access_ptr, address_of, tvm_access_ptr, type_annotation
from tilewright.language.random import rng_init, rng_rand, rng_rand_float
from tilewright.language.roles import (
    WarpSpecialize, dec_max_nreg, inc_max_nreg, named_barrier_arrive, set_max_nreg, shuffle_elect, sync_threads, ws,
)
from tilewright.language.scaled_gemms import (
    gemm_blockscaled, mma_gemm_blockscaled, tcgen05_cp_warpx4, tcgen05_gemm_blockscaled, tcgen05_mma_blockscaled,
    tcgen05_sf_warp_transpose,
)
from tilewright.language.scans import associative_scan, cummax, cumsum
from tilewright.language.sorting import reduce_argmax, reduce_argmin, sort, topk
from tilewright.language.sparse_gemms import gemm_sp, tcgen05_gemm_sp, wgmma_gemm_sp
from tilewright.language.wide_accesses import (
    __ldg, ldg128, ldg256, ldg32, ldg64, lds128, lds32, lds64, stg128, stg256, stg32, stg64, sts128, sts32, sts64,
)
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

Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, vectorized
c2d_im2col, cdiv, fabs, gemm_v1, gemm_v2, inline, symbolic = im2col, ceildiv, abs, gemm, gemm, macro, dynamic
break_loop, get_warp_idx_sync, sync_global = loop_break, get_warp_idx, sync_grid
buffer_decl = sblock_alloc_buffer = decl_buffer
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan

__all__ = [  # noqa: RUF022
    "Add", "And", "AnyDType", "Assert", "Broadcast", "Buffer", "BufferLoad", "Cast", "Div", "EQ", "Else", "FloatImm",
    "FloorDiv", "FloorMod", "Fragment", "FragmentBuffer", "GE", "GT", "GemmWarpPolicy", "If", "IntImm", "Kernel",
    "KernelLaunchFrame", "LE", "LT", "Layout", "LocalBuffer", "Max", "Min", "Mod", "Mul", "NE", "Not", "Or", "Parallel",
    "PartialFragment", "Persistent", "PersistentTileScheduler", "Pipelined", "PrimExpr", "PrimFunc", "Ramp", "Ref",
    "Select", "Serial", "SharedBuffer", "Shuffle", "SizeVar", "StridedTensor", "Sub", "Tensor", "Then", "Unroll", "Var",
    "Vectorized", "WSID", "WSInstr", "WSOpRef", "WSPipeline", "WSRole", "WSSchedule", "WSScope", "WSSync", "WSSyncKind",
    "WarpSpecialize", "While", "__cos", "__exp", "__exp10", "__ffs", "__fns", "__ldg", "__log", "__log10", "__log2",
    "__sin", "__tan", "abs", "abs2", "access_ptr", "acos", "acosh", "activemask", "add2", "address_of", "align_up",
    "all_of", "all_sync", "alloc_barrier", "alloc_buffer", "alloc_fragment", "alloc_global", "alloc_local",
    "alloc_reducer", "alloc_shared", "alloc_tmem", "alloc_var", "annotate_compile_flags", "annotate_consumer_reg_alloc",
    "annotate_host_mapped_buffers", "annotate_independent_blocks", "annotate_l2_hit_ratio", "annotate_layout",
    "annotate_min_blocks_per_sm", "annotate_pass_configs", "annotate_producer_reg_dealloc", "annotate_restrict_buffers",
    "annotate_safe_value", "annotate_unaligned", "annotate_ws_pipeline_depth", "annotate_ws_schedule",
    "any_of", "any_sync", "asin", "asinh",
    "associative_scan", "assume", "async_copy", "atan", "atan2", "atanh", "atomic_add", "atomic_addx2", "atomic_addx4",
    "atomic_load", "atomic_max", "atomic_min", "atomic_or", "atomic_store", "attr", "ballot", "ballot_sync",
    "barrier_arrive", "barrier_wait", "bfloat16", "bfloat16x2", "bind", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "bool", "boolean", "break_loop", "broadcast", "buffer", "buffer_decl", "buffer_store", "c2d_im2col",
    "call_extern", "call_intrin", "call_pure_extern", "cast", "cdiv", "ceil", "ceildiv", "clamp", "clamp_symmetric",
    "clear", "clz", "comm_reducer", "const", "continue_loop", "copy", "copysign", "cos", "cosh",
    "cp_async_barrier_noinc", "cummax", "cumsum", "deallocate_tmem", "dec_max_nreg", "decl_buffer", "device_assert",
    "disable_warp_group_reg_alloc", "double", "dp4a", "dtype", "dynamic", "empty", "erf", "evaluate", "exp", "exp10",
    "exp2", "extract_lane", "fabs", "fast_rcp", "fence_proxy_async", "fill", "finalize_reducer", "float", "float16",
    "float16x2", "float32", "float32x2", "float4_e2m1_unpacked", "float4_e2m1fn", "float64", "float8_e4m3",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "floor", "floordiv",
    "floormod", "fma", "fma2", "fmod", "fmul", "func_attr", "gemm", "gemm_blockscaled", "gemm_sp", "gemm_v1", "gemm_v2",
    "get_block_binding", "get_block_bindings", "get_block_extent", "get_block_extents", "get_lane_idx", "get_let_value",
    "get_thread_binding", "get_thread_bindings", "get_thread_extent", "get_thread_extents", "get_tvm_dtype",
    "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync", "grid", "half", "handle", "has_let_value", "hypot",
    "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub",
    "if_then_else", "ignore_loop_partition", "im2col", "import_source", "inc_max_nreg", "index_to_coordinates",
    "infinity", "inline", "int", "int16", "int32", "int4", "int64", "int8", "is_f8f6f4_family", "is_float4",
    "is_float4_e2m1_unpacked", "is_float4_e2m1fn", "isfinite", "isinf", "isnan", "launch_thread", "ldexp", "ldg128",
    "ldg256", "ldg32", "ldg64", "lds128", "lds32", "lds64", "likely", "log", "log10", "log1p", "log2", "long",
    "loop_break", "macro", "make_mma_swizzle_layout", "make_tensor", "make_tensor_from_addr", "match_all_sync",
    "match_any_sync", "match_buffer", "max", "max2", "max_value", "mbarrier_arrive", "mbarrier_arrive_expect_tx",
    "mbarrier_expect_tx", "mbarrier_wait_parity", "meta_class", "meta_var", "min", "min2", "min_value",
    "mma_gemm_blockscaled", "mul2", "named_barrier_arrive", "nearbyint", "nextafter", "no_set_max_nreg", "parallel",
    "pdl_sync", "pdl_trigger", "popcount", "pow", "prefetch_l1", "prefetch_l2", "prefetchu_l1", "prim_func", "print",
    "ptr", "ptx_commit_group", "ptx_cp_async", "ptx_wait_group", "ramp", "reduce", "reduce_absmax", "reduce_abssum",
    "reduce_argmax", "reduce_argmin", "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min",
    "reduce_sum", "reducer_init", "reducer_update", "reinterpret", "reshape", "rng_init", "rng_rand", "rng_rand_float",
    "round", "rsqrt", "sblock_alloc_buffer", "schedule_barrier", "serial", "set_max_nreg", "shfl_down", "shfl_sync",
    "shfl_up", "shfl_xor", "shift_left", "shift_right", "short", "shuffle_elect", "sigmoid", "sin", "sinh", "sort",
    "sqrt", "stg128", "stg256", "stg32", "stg64", "sts128", "sts32", "sts64", "sub2", "symbolic", "sync_global",
    "sync_grid", "sync_threads", "sync_warp", "syncthreads_and", "syncthreads_count", "syncthreads_or", "tan", "tanh",
    "tcgen05_after_thread_sync", "tcgen05_before_thread_sync", "tcgen05_cp_warpx4", "tcgen05_gemm",
    "tcgen05_gemm_blockscaled", "tcgen05_gemm_sp", "tcgen05_mma", "tcgen05_mma_arrive", "tcgen05_mma_blockscaled",
    "tcgen05_sf_warp_transpose", "tfloat32", "thread_binding", "thread_return", "tma_copy", "tma_store_arrive",
    "tma_store_wait", "topk", "transpose", "trunc", "truncdiv", "truncmod", "tvm_access_ptr", "tvm_storage_sync",
    "tvm_thread_allreduce", "tvm_thread_invariant", "tvm_warp_activemask", "tvm_warp_shuffle", "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up", "type_annotation", "uint", "uint16", "uint32", "uint4", "uint64", "uint8", "unroll",
    "use_swizzle", "var", "vectorcombine", "vectorhigh", "vectorized", "vectorlow", "view", "wait_wgmma",
    "warp_reduce_bitand", "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum",
    "warpgroup_arrive", "warpgroup_commit_batch", "warpgroup_fence_operand", "warpgroup_wait", "wgmma_gemm",
    "wgmma_gemm_sp", "wgmma_mma", "ws", "ws_op",
]
