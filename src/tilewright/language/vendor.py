"""TileLang's vendor-specific names. They resolve, so that a module which mentions them imports, but are refused."""

from __future__ import annotations

import sys
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype, is_dtype

_FEATURES = {
    "Hopper's asynchronous hardware": """
        alloc_barrier barrier_* mbarrier_* named_barrier_arrive tma_* create_tma_descriptor create_list_of_mbarrier
        get_mbarrier fence_proxy_async wgmma_* wait_wgmma warpgroup_* cp_async_barrier_noinc shuffle_elect ws""",
    "Blackwell's tensor memory and clusters": """
        alloc_tmem tcgen05_* ClusterKernel alloc_cluster_barrier block_rank_in_cluster cluster_* copy_cluster clc_*
        WS* ws_op annotate_ws_schedule""",
    "foreign code": "CUDASourceCodeKernel",
    "one vendor's instructions": "ptx_* ds_read_* tvm_mfma* tvm_rdna* *IntrinEmitter",
}


class _Refused:
    def __init__(self, name: str, feature: str) -> None:
        self._name, self._feature = name, feature

    def __call__(self, *args: object, **keywords: object) -> NoReturn:
        raise CompileError(
            f"T.{self._name} is not supported: it needs {self._feature}",
            "Write this part with the portable operations, such as T.copy, T.gemm and T.Pipelined.",
        )

    __getitem__ = __call__

    def __repr__(self) -> str:
        return f"T.{self._name}, which needs {self._feature},"


def lookup(name: str) -> Any:
    if is_dtype(name):  # There are too many vector types to list.
        return dtype(name)
    for feature, patterns in _FEATURES.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return _Refused(name, feature)
    raise AttributeError(f"the language has no `T.{name}`{'' if name.startswith('__') else _suggestion(name)}")


def _suggestion(name: str) -> str:
    from difflib import get_close_matches

    near = get_close_matches(name, sys.modules["tilewright.language"].__all__, 1, 0.8)
    return f"; did you mean `T.{near[0]}`?" if near else ""
