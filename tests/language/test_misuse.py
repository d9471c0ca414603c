"""Every public function, with each argument in turn replaced by things of every other kind."""

import ast
import random

import pytest

import tilewright as tw
import tilewright.language as T

CALLS = {
    "x": """abs bitwise_not ceil clz cos erf evaluate exp exp10 exp2 floor isfinite isinf isnan log log10 log1p log2
        nearbyint popcount print rsqrt sigmoid sin sqrt tan tanh trunc warp_reduce_bitand warp_reduce_bitor
        warp_reduce_max warp_reduce_min warp_reduce_sum float32 int4 float16x2 bool acos acosh asin asinh atan
        atanh cosh sinh fast_rcp ieee_frsqrt __ffs ballot syncthreads_and syncthreads_count syncthreads_or boolean bind
        meta_var""",
    "x, x": """bitwise_and bitwise_or bitwise_xor ceildiv copysign floordiv floormod fmod max min pow shift_left
        shift_right truncdiv truncmod atan2 hypot ldexp nextafter fmul align_up clamp_symmetric Add Div GT float32x2""",
    "x, x, x": "clamp fma __fns",
    "1.5, 'rz'": "ieee_frcp ieee_fsqrt",
    "1.5, x, x, 'ru'": "ieee_fmaf",
    "x, 'float16', 'rd'": "cast",
    "pair, 1": "extract_lane",
    "v > 0": "While",
    "a, [0, 0]": "BufferLoad",
    "a, 1, [0, 0]": "buffer_store",
    "'shared'": "tvm_storage_sync",
    "32, 4": "get_warp_group_idx",
    "'threadIdx.x', 32": "launch_thread",
    "(4,), 'int32', 'shared'": "alloc_buffer alloc_shared",
    "(2, 2), 'int32', a, (4, 1), 1": "Buffer decl_buffer",
    "own, (4, 8), 'int16', (1, 4)": "view",
    "1.5, x, 'rn'": "ieee_add ieee_fdiv ieee_mul ieee_sub",
    "1.5, 'ties-to-even'": "round",
    "x > 0": "Not If",
    "x > 0, x > 1": "And Or",
    "x > 0, x, x": "if_then_else Select",
    "x > 0, 'message'": "device_assert print",
    "x > 0, 7": "all_sync any_sync ballot_sync",
    "x, 'float32'": "cast reinterpret",
    "'float32', x": "Cast alloc_var",
    "'float32'": "infinity max_value min_value dtype",
    "x, [2, 2]": "index_to_coordinates",
    "pair": "abs2",
    "pair, pair": "add2 max2 min2 mul2 sub2",
    "'n', 'int32'": "dynamic const",
    "(4, 4), 'float32'": "alloc_shared alloc_fragment alloc_local Tensor alloc_global empty",
    "(4, 4), (4, 1), 'float32'": "StridedTensor",
    "(4, 4), 'float32', 'sum'": "alloc_reducer",
    "x, (4, 4), 'float32', (4, 1)": "make_tensor",
    "a, (16,), 'uint32'": "view",
    "a, (16,)": "reshape",
    "{X: 1}": "annotate_safe_value annotate_layout annotate_pass_configs",
    "(4,), lambda i, *_: (i, 0), None, 1": "Fragment",
    "a": "clear any_of all_of print",
    "a, 1": "fill",
    "a, b": "copy transpose async_copy",
    "a, b, c, False, False, 0, False": "gemm",
    "X, a, 0, 0, 1, 1, 1, 0, None": "im2col",
    "a, r, 1, True": "reduce_absmax reduce_bitand reduce_bitor reduce_bitxor reduce_max reduce_min reduce_sum",
    "a, r, 1": "reduce_abssum",
    "a, r, 'sum', 1, True": "reduce",
    "a, b, 0, False": "cumsum cummax",
    "r, 1": "reducer_init",
    "r[0], 1": "reducer_update",
    "r, a[0, :]": "finalize_reducer",
    "a[0, 0], 1, 'relaxed', False": "atomic_add atomic_max atomic_min atomic_or",
    "a, b, 'relaxed', False": "atomic_add",
    "a[0, 0], 'relaxed'": "atomic_load",
    "a[0, 0], 1, 'relaxed'": "atomic_store",
    "a[0, 0], b[0, 0], False": "atomic_addx2 atomic_addx4",
    "a[0, 0], b[0, 0], c[0, 0]": "dp4a",
    "0": "get_block_binding get_block_extent get_thread_binding get_thread_extent",
    "32": "get_lane_idx get_warp_idx",
    "0, 32": "sync_threads",
    "x, 1, 32": "shfl_down shfl_sync shfl_up shfl_xor",
    "7, x, 1, 32, 32": "tvm_warp_shuffle tvm_warp_shuffle_down tvm_warp_shuffle_up",
    "1, x, True, v, T.get_thread_binding()": "tvm_thread_allreduce",
    "max, [0]": "comm_reducer",
    "0, 4, 1": "serial unroll Pipelined",
    "2, 4": "vectorized grid Parallel Kernel",
    "0, 4, 'threadIdx.x'": "thread_binding",
    "[4, 4], 2, x, 2, 0": "Persistent",
    "4, 4, 2, 2, True": "PersistentTileScheduler",
}
STRANGERS = """None 'x' [] (1,'x') {1:2} abs -1 0 2**70 10**9 1.5 float('nan') True T.int4 x x*0.5 v pair X a
    a[0,:] a[x,x] X[0,0,0:x,:] own nibbles"""


def traced(name, arguments):
    """A kernel that makes the call, and uses a loop, a context or a value that it gives."""

    @T.prim_func
    def kernel(X: T.Tensor((1, 4, 4, 4), "int32")):
        with T.Kernel(2, threads=32), T.attr(T.comm_reducer(lambda p, q: p + q, [0]), "reduce_scope", 0):
            a, b, c = T.alloc_shared((4, 4), "int32"), T.alloc_shared((4, 4), "int32"), T.alloc_fragment((4, 4), "int")
            r, own, nibbles = T.alloc_reducer(4, "int32"), T.alloc_local((4, 4), "int32"), T.alloc_shared(4, "int4")
            v, x, pair = T.alloc_var("int32"), X[0, 0, 0, 0], T.float16x2(1)
            result = getattr(T, name)(*eval(f"[{arguments}]", globals() | locals()))
            if hasattr(result, "trace"):
                for _ in result:
                    T.copy(X[0, 0, 0, 0], a[0, 0])
            elif hasattr(result, "__enter__"):
                with result:
                    pass
            elif hasattr(result, "m_idx"):
                X[0, 0, 0, 0] = result.m_idx + result.valid()
            elif isinstance(result, T.Fragment):
                for i in T.Parallel(4, loop_layout=result):
                    own[0, i] = 1
            elif hasattr(result, "astype"):
                T.print(result)

    return kernel


def misuses(arguments):
    parts = [ast.unparse(part) for part in ast.parse(f"[{arguments}]", mode="eval").body.elts]
    for position in range(len(parts)):
        for stranger in STRANGERS.split():
            yield ", ".join([*parts[:position], stranger, *parts[position + 1 :]])


def leak(name, arguments, targets=()):
    """What is wrong with the answer to a call, unless it is a kernel or a refusal in the user's terms."""
    try:
        kernel = traced(name, arguments)
        for target in targets:
            tw.compile(kernel, target=target).get_kernel_source()
    except tw.Error as error:
        if error.__cause__ or "internal error" in error.problem or error.location.file != __file__:
            return f"T.{name}({arguments}): {error.problem}"
    return None


NAMED_CALLS = [(name, arguments) for arguments, names in CALLS.items() for name in names.split()]


@pytest.mark.parametrize("share", [97, pytest.param(2, marks=pytest.mark.slow)])
def test_a_wrong_argument_is_refused_in_the_users_terms(share):
    calls = [(name, wrong) for name, arguments in NAMED_CALLS for wrong in misuses(arguments)]
    assert [found for call in random.Random(0).sample(calls, len(calls) // share) if (found := leak(*call))] == []


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("reduce_max", "a", r"reduce_max\(\) missing 1 required positional argument: 'out'"),
        ("add2", "pair, pair, pair", r"add2\(\) takes 2 positional arguments"),
        ("expp", "x", "did you mean `T.exp`"),
        ("exp", "a.sum()", "a buffer has no `.sum`"),
        ("exp", "a[0]", "a has 2 axes, and the subscript names 1 axis"),
    ],
)
def test_a_beginners_mistake_is_named(name, arguments, message):
    with pytest.raises(tw.CompileError, match=message):
        traced(name, arguments)
