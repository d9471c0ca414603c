"""Vector comparisons. They give a bit for each lane, which is zero for those that EXEC leaves out."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.sim.amdgcn.alu import alu, define
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.idioms import ends_swap_loop
from tilewright.sim.amdgcn.instructions.bits import equality
from tilewright.sim.amdgcn.instructions.floats import is_signalling
from tilewright.sim.elementwise import Function, Rule
from tilewright.sim.program import Array, Step


def _negation(relation: Function) -> Function:
    return lambda a, b: ~relation(a, b)


def _is_of_class(x: Array, classes: Array) -> Any:
    """The classes are the two kinds of NaN, and then -∞, the negative normal numbers and so on up to +∞."""
    size = np.abs(x)
    rank = (size > 0).astype(np.uint32) + (size >= np.finfo(x.dtype).tiny) + np.isinf(x)
    return classes >> np.where(np.isnan(x), ~is_signalling(x), np.where(np.signbit(x), 5 - rank, 6 + rank)) & 1 != 0


def _define(name: str, operands: str, relation: Function, rule: Rule | None = None) -> None:
    define(f"v_cmp_{name}", f"mask = {operands}", relation, rule)
    define(f"v_cmpx_{name}", f"mask mask@exec = {operands}", lambda a, b: (relation(a, b),) * 2)


_ORDERS: dict[str, Function] = {"lt": np.less, "eq": np.equal, "le": np.less_equal, "gt": np.greater}
_ORDERS |= {"ge": np.greater_equal, "f": lambda a, b: np.zeros(len(a), bool)}
_ON_INTEGERS: dict[str, Function] = _ORDERS | {"ne": np.not_equal, "t": _negation(_ORDERS["f"])}
_ON_FLOATS: dict[str, Function] = _ORDERS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
_ON_FLOATS |= {{"f": "tru", "u": "o"}.get(name, f"n{name}"): _negation(each) for name, each in _ON_FLOATS.items()}

for _n in (16, 32, 64):
    for _name, _relation in _ON_INTEGERS.items():
        for _t in (f"i{_n}", f"u{_n}"):
            _define(f"{_name}_{_t}", f"{_t} {_t}", _relation, equality if _name in ("eq", "ne") else None)
    for _name, _relation in _ON_FLOATS.items():
        _define(f"{_name}_f{_n}", f"f{_n} f{_n}", _relation)
    # Its operand is read as bits, since the mode flushes none.
    _define(f"class_f{_n}", f"u{_n} u32", lambda x, classes: _is_of_class(x.view(f"f{x.itemsize}"), classes))


@instruction("v_cmp_eq_u32", "v_cmp_ne_u32")
def compare_words(d: Decoder) -> Step:
    rule = (lambda values, poison: np.zeros_like(poison[0])) if ends_swap_loop(d.kernel.module, d.pc) else equality
    return alu(d, "mask = u32 u32", _ON_INTEGERS[d.name.split("_")[2]], rule)
