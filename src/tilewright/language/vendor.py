"""The names that the language does not list: vector dtypes, and TileLang's names that are refused."""

from __future__ import annotations

import re
import sys
from fnmatch import fnmatchcase
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype, is_dtype
from tilewright.language.refusals import Refusal

_FEATURES = {
    "a TMA descriptor of the program's own": "tma_load* tma_gather4* tma_scatter4 create_tma_descriptor",
    "a cluster of blocks": """
        ClusterKernel alloc_cluster_barrier block_rank_in_cluster cluster_* copy_cluster clc_* get_cluster_*""",
    "a compiler of CUDA source": "CUDASourceCodeKernel",
    "one vendor's instructions": """
        ptx_* ds_read_* tvm_mfma* tvm_rdna* *IntrinEmitter* *_descriptor *DescriptorParams alloc_*_desc
        create_barriers create_list_of_mbarrier get_mbarrier
        increase_descriptor_offset get_ldmatrix_offset get_mma_micro_size get_swizzle_layout
        make_blockscaled_gemm_layout mma_fill mma_store* tvm_*mma_sync tvm_*_matrix_sync tvm_fill_fragment
        validate_gemm_ab_dtypes vscale get_active_lane_mask""",
    "a number format that Tilewright does not have": "float6_* float8_e3m4* float8_e4m3b11fnuz*",
    "TVM's IR builder and runtime, and Tilewright has its own": """
        BaseTileScheduler Call CallEffectKind CommReducer IterVar JITFunc Let ProducerLoad Ptr Range Reduce
        StringImm TVMBackend* WarpSpecializeFrame allocate anylist_* arg axis block_name_suffix_context buffer_var
        call_*packed* call_kernel call_llvm_* *_profile_intrinsic env_thread func_name func_ret
        handle_add_byte_offset index_map init isnullptr iter_var let llvm_lookup_intrinsic_id lookup_param
        q_multiply_shift* reads ret sblock sblock_attr target tvm_call_* tvm_check_return tvm_stack_* tvm_struct_*
        tvm_throw_last_error tvm_tuple undef void where writes""",
}

_MODULES = """
    annotations atomic builtin common copy_op customize dtypes eager experimental fill_op frame gemm_op kernel logical
    loop math_intrinsics meta overrides proxy reduce_op scan_op symbolics tile_schedule tir utils warp_specialize"""
"""The parts of TileLang's own language package."""


class _Unsupported(Refusal):
    def __init__(self, name: str, feature: str) -> None:
        super().__init__(f"T.{name}")
        vars(self)["_feature"] = feature

    def _error(self) -> CompileError:
        return CompileError(
            f"`{self.__name__}` is not supported: it needs {self._feature}",
            "Write this part with the portable operations, such as T.copy, T.gemm and T.Pipelined.",
        )

    def __repr__(self) -> str:
        return f"{self.__name__}, which needs {self._feature},"


class _Module(_Unsupported):
    """It offers whatever the language does."""

    def _member(self, name: str) -> Any:
        refusal = _Module(f"{self.__name__.removeprefix('T.')}.{name}", self._feature)
        return getattr(sys.modules["tilewright.language"], name, refusal)


def lookup(name: str) -> Any:
    if mangled := re.fullmatch(r"_[^\W_]\w*?(__\w+)", name):  # Inside a class, Python renames `T.__exp`.
        return getattr(sys.modules["tilewright.language"], mangled[1])
    if is_dtype(name):  # There are too many vector types to list.
        return dtype(name)
    for feature, patterns in _FEATURES.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return _Unsupported(name, feature)
    if name in _MODULES.split():
        return _Module(name, "TileLang's compiler, and Tilewright has its own")
    raise AttributeError(f"the language has no `T.{name}`{'' if name.startswith('__') else _suggestion(name)}")


def _suggestion(name: str) -> str:
    from difflib import get_close_matches

    near = get_close_matches(name, sys.modules["tilewright.language"].__all__, 1, 0.8)
    return f"; did you mean `T.{near[0]}`?" if near else ""
