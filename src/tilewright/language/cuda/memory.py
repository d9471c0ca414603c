"""CUDA's atomics, and its loads and stores with a cache hint."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.frontend.buffers import Element
from tilewright.frontend.names import snapshot
from tilewright.ir.operators import Op
from tilewright.language.atomics import atomic_load, atomic_update, compare_and_swap, exchange, fence
from tilewright.language.cuda.declarations import Builtin


def _atomic(op: Op) -> Callable[[Element, object], Any]:
    return lambda place, value: atomic_update(op, place, value, None, return_prev=True)


_ATOMICS = {
    "Add": _atomic(Op.ADD),
    "Sub": lambda place, value: _atomic(Op.ADD)(place, -place.dtype(value)),
    "Max": _atomic(Op.MAX),
    "Min": _atomic(Op.MIN),
    "And": _atomic(Op.AND),
    "Or": _atomic(Op.OR),
    "Xor": _atomic(Op.XOR),
    "Exch": exchange,
}

BUILTINS = {
    **{
        f"atomic{name}{scope}": Builtin("pointer any", function)
        for name, function in _ATOMICS.items()
        for scope in ("", "_block")
    },
    **dict.fromkeys(("atomicCAS", "atomicCAS_block"), Builtin("pointer any any", compare_and_swap)),
    **dict.fromkeys(("__threadfence", "__threadfence_block"), Builtin("", fence)),
    **dict.fromkeys(("__ldg", "__ldca", "__ldcs", "__ldlu"), Builtin("pointer", snapshot)),
    # These bypass L1, and kernels use them to see what other blocks write.
    **dict.fromkeys(("__ldcg", "__ldcv"), Builtin("pointer", partial(atomic_load, memory_order="relaxed"))),
    **dict.fromkeys(("__stwb", "__stcg", "__stcs", "__stwt"), Builtin("pointer any", Element.store)),
}
