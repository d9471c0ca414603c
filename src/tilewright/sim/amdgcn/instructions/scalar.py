"""The scalar ALU."""

from __future__ import annotations

import operator

import numpy as np

from tilewright.sim.amdgcn.alu import alu, define
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.instructions import bits
from tilewright.sim.amdgcn.instructions.bits import LOGIC, moving, shifting, unchanged
from tilewright.sim.elementwise import Function, bitwise, carried_upwards
from tilewright.sim.program import Array, Step

_RELATIONS = {"eq": np.equal, "lg": np.not_equal, "gt": np.greater, "ge": np.greater_equal, "lt": np.less}
_RELATIONS |= {"le": np.less_equal}


def _overflowing(function: Function) -> Function:
    def run(a: Array, b: Array) -> tuple[Array, Array]:
        exact = function(a.astype(np.int64), b)
        return exact, exact != exact.astype(np.int32)

    return run


def _define_exec_logic(name: str, function: Function) -> None:
    rule = bitwise(function)
    define(
        f"s_{name}_saveexec_b64",
        "u64 u64@exec = u64 u64@exec",
        lambda a, mask: (mask, function(a, mask)),
        lambda values, poison: (poison[1], rule(values, poison)),
        sets_scc=True,
    )
    define(
        f"s_{name}_wrexec_b64",
        "u64 u64@exec = u64 u64@exec",
        lambda a, mask: (function(a, mask),) * 2,
        lambda values, poison: (rule(values, poison),) * 2,
        sets_scc=True,
    )


def _define_for_width(n: int) -> None:
    u, i = f"u{n}", f"i{n}"

    def bit(index: Array) -> Array:
        return np.asarray(bits.shift_left(np.ones(len(index), f"u{n // 8}"), index))

    select = moving(lambda a, b, scc: np.where(scc, a, b), 2)
    define(f"s_mov_b{n}", f"{u} = {u}", *moving(unchanged))
    define(f"s_cmov_b{n}", f"{u} = {u} {u}@0 bool@scc", *select)
    define(f"s_cselect_b{n}", f"{u} = {u} {u} bool@scc", *select)
    define(f"s_not_b{n}", f"{u} = {u}", np.invert, bitwise(np.invert), sets_scc=True)
    for name, function in LOGIC.items():
        define(f"s_{name}_b{n}", f"{u} = {u} {u}", function, bitwise(function), sets_scc=True)
    define(f"s_lshl_b{n}", f"{u} = {u} u32", *shifting(bits.shift_left), sets_scc=True)
    define(f"s_lshr_b{n}", f"{u} = {u} u32", *shifting(bits.shift_right), sets_scc=True)
    define(f"s_ashr_i{n}", f"{i} = {i} u32", *shifting(bits.shift_right), sets_scc=True)
    for type in (u, i):
        field = moving(lambda a, control: bits.extract(a, control, control >> 16 & 0x7F), 1)
        define(f"s_bfe_{type}", f"{type} = {type} u32", *field, sets_scc=True)
    define(f"s_bfm_b{n}", f"{u} = u32 u32", lambda width, offset: bits.field_mask(width.astype(f"u{n // 8}"), offset))
    define(f"s_brev_b{n}", f"{u} = {u}", *moving(bits.reverse))
    define(f"s_bcnt1_i32_b{n}", f"u32 = {u}", np.bitwise_count, sets_scc=True)
    define(f"s_bcnt0_i32_b{n}", f"u32 = {u}", lambda a: np.bitwise_count(~a), sets_scc=True)
    define(f"s_ff1_i32_b{n}", f"i32 = {u}", bits.lowest_one)
    define(f"s_ff0_i32_b{n}", f"i32 = {u}", lambda a: bits.lowest_one(~a))
    define(f"s_flbit_i32_b{n}", f"i32 = {u}", bits.leading_zeros)
    define("s_flbit_i32" if n == 32 else "s_flbit_i32_i64", f"i32 = {i}", bits.leading_zeros)
    cleared, tested = moving(lambda index, a: a & ~bit(index), 0), moving(lambda a, index: a & bit(index) != 0, 1)
    define(f"s_bitset0_b{n}", f"{u} = u32 {u}@0", *cleared)
    define(f"s_bitset1_b{n}", f"{u} = u32 {u}@0", lambda index, a: a | bit(index), cleared[1])
    define(f"s_bitcmp1_b{n}", f"bool@scc = {u} u32", *tested)
    define(f"s_bitcmp0_b{n}", f"bool@scc = {u} u32", lambda a, index: a & bit(index) == 0, tested[1])


def _define_comparison(name: str, relation: Function) -> None:
    rule = bits.equality if name in ("eq", "lg") else None
    for type in ("i32", "u32", *(["u64"] if name in ("eq", "lg") else [])):
        define(f"s_cmp_{name}_{type}", f"bool@scc = {type} {type}", relation, rule)
    define(f"s_cmpk_{name}_i32", "bool@scc = i32 i16", relation)
    define(f"s_cmpk_{name}_u32", "bool@scc = u32 u16", relation)


for _width in (32, 64):
    _define_for_width(_width)
for _name, _function in (LOGIC | {"andn1": lambda a, b: ~a & b, "orn1": lambda a, b: ~a | b}).items():
    _define_exec_logic(_name, _function)
for _name, _function in _RELATIONS.items():
    _define_comparison(_name, _function)
for _type in ("i32", "u32"):
    define(f"s_min_{_type}", f"{_type} bool@scc = {_type} {_type}", lambda a, b: (np.minimum(a, b), a < b))
    define(f"s_max_{_type}", f"{_type} bool@scc = {_type} {_type}", lambda a, b: (np.maximum(a, b), a > b))
    define(f"s_mul_hi_{_type}", f"{_type} = {_type} {_type}", bits.high_product)

define("s_add_u32", "u32 bool@scc = u32 u32", bits.add_with_carry, carried_upwards)
define("s_addc_u32", "u32 bool@scc = u32 u32 bool@scc", bits.add_with_carry, carried_upwards)
define("s_sub_u32", "u32 bool@scc = u32 u32", bits.subtract_with_borrow, carried_upwards)
define("s_subb_u32", "u32 bool@scc = u32 u32 bool@scc", bits.subtract_with_borrow, carried_upwards)
define("s_add_i32", "i32 bool@scc = i32 i32", _overflowing(operator.add), carried_upwards)
define("s_sub_i32", "i32 bool@scc = i32 i32", _overflowing(operator.sub), carried_upwards)
define("s_addk_i32", "i32 bool@scc = i32@0 i16", _overflowing(operator.add), carried_upwards)
define("s_mul_i32", "u32 = u32 u32", np.multiply, carried_upwards)
define("s_mulk_i32", "i32 = i32@0 i16", np.multiply, carried_upwards)
define("s_movk_i32 s_sext_i32_i16", "i32 = i16", *moving(unchanged))
define("s_cmovk_i32", "i32 = i16 i32@0 bool@scc", *moving(lambda a, b, scc: np.where(scc, a, b), 2))
define("s_sext_i32_i8", "i32 = i32", *moving(lambda a: a << 24 >> 24))
define("s_abs_i32", "i32 = i32", np.abs, sets_scc=True)
define("s_absdiff_i32", "i32 = i32 i32", lambda a, b: np.abs(a - b), sets_scc=True)
define("s_pack_ll_b32_b16", "u32 = u32 u32", *moving(lambda a, b: a & 0xFFFF | b << 16))
define("s_pack_lh_b32_b16", "u32 = u32 u32", *moving(lambda a, b: a & 0xFFFF | b & 0xFFFF0000))
define("s_pack_hh_b32_b16", "u32 = u32 u32", *moving(lambda a, b: a >> 16 | b & 0xFFFF0000))


@instruction(*(f"s_lshl{count}_add_u32" for count in range(1, 5)))
def shift_and_add(d: Decoder) -> Step:
    count = int(d.name[6])
    return alu(
        d,
        "u32 bool@scc = u32 u32",
        lambda a, b: bits.add_with_carry(a.astype(np.int64) << count, b),
        lambda values, poison: carried_upwards(values, [poison[0] << count, poison[1]]),
    )
