"""The vector ALU's moves, bit operations and integer arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.alu import alu, define
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.instructions import bits
from tilewright.sim.amdgcn.instructions.bits import LOGIC, moving, shift_left, shift_right, shifting, unchanged
from tilewright.sim.elementwise import Function, Rule, bitwise, carried_upwards, moved_by
from tilewright.sim.program import Array, Step

_TWO, _THREE = "u32 = u32 u32", "u32 = u32 u32 u32"
_SHIFT, _SHIFTED = shifting(shift_left)


def _logic(function: Function) -> tuple[Function, Rule]:
    return function, bitwise(function)


def _composed(outer: tuple[Function, Rule], inner: tuple[Function, Rule]) -> tuple[Function, Rule]:
    """outer(inner(a, b), c)."""

    def rule(values: Sequence[Array], poison: Sequence[Array]) -> Any:
        return outer[1]((inner[0](*values[:2]), values[2]), (inner[1](values[:2], poison[:2]), poison[2]))

    return lambda a, b, c: outer[0](inner[0](a, b), c), rule


def _low24(a: Array) -> Any:
    return (a.astype(f"{a.dtype.kind}8") << 40 >> 40).astype(np.int64)


def _permute(high: Array, low: Array, selectors: Array, ones: int = 0xFF) -> Array:
    choices = np.zeros((len(low), 14), np.uint8)
    choices[:, :8] = (high.astype(np.uint64) << 32 | low).view(np.uint8).reshape(-1, 8)
    choices[:, 8:12] = -(choices[:, 1:8:2] >> 7)
    choices[:, 13] = ones
    chosen = np.minimum(np.ascontiguousarray(selectors).view(np.uint8), 13).reshape(-1, 4)
    return choices.take(chosen + np.arange(0, choices.size, 14)[:, None]).view(np.uint32).ravel()


def _multiply_wide(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = a.astype(c.dtype) * b
    total = product + c
    return total, total < c if c.dtype.kind == "u" else np.where((product < 0) == (c < 0), c < 0, total < 0)


def _count_below(first: int) -> Function:
    def count(mask: Array, base: Array) -> Any:
        below = (1 << (np.arange(len(mask)) % 64 - first).clip(0, 32)) - 1
        return np.bitwise_count(mask & below) + base

    return count


def _elements(a: Array, width: int, signed: bool) -> Any:
    fields = a.astype(np.int64) >> np.arange(0, 32, width)[:, None] & (1 << width) - 1
    return fields - (fields >> width - 1 << width) if signed else fields


def _dot(width: int, signed: bool) -> Function:
    return lambda a, b, c: (_elements(a, width, signed) * _elements(b, width, signed)).sum(axis=0) + c


def _sum_of_differences(width: int) -> Function:
    return lambda a, b, c: np.abs(_elements(a, width, False) - _elements(b, width, False)).sum(axis=0) + c


def _median(a: Array, b: Array, c: Array) -> Any:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


_ADD: tuple[Function, Rule] = np.add, carried_upwards
_MULTIPLY24: tuple[Function, Rule] = (
    lambda a, b: _low24(a) * _low24(b),
    lambda values, poison: carried_upwards(values, [_low24(each) for each in poison]),
)

define("v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", "u32 = u32", *moving(unchanged))
define("v_accvgpr_read v_accvgpr_write", "u32 = u32", *moving(unchanged))
define("v_mov_b64", "u64 = u64", *moving(unchanged))
define("v_pk_mov_b32", "2u32 = 2u32 2u32", *moving(lambda a, b: np.array([a[0], b[0]])))
define("v_swap_b32", "u32 u32 = u32@0 u32@1", lambda a, b: (b, a), lambda values, poison: (poison[1], poison[0]))
define("v_cndmask_b32", "u32 = u32 u32 mask", *moving(lambda a, b, mask: np.where(mask, b, a), 2))

for _name in ("and", "or", "xor", "xnor"):
    define(f"v_{_name}_b32", _TWO, *_logic(LOGIC[_name]))
define("v_not_b32", "u32 = u32", *_logic(np.invert))
define("v_or3_b32", _THREE, *_logic(lambda a, b, c: a | b | c))
define("v_and_or_b32", _THREE, *_logic(lambda a, b, c: a & b | c))
define("v_bfi_b32", _THREE, *_logic(lambda mask, a, b: mask & a | ~mask & b))
define("v_lshl_or_b32", _THREE, *_composed(_logic(np.bitwise_or), (_SHIFT, _SHIFTED)))
define("v_lshl_add_u32", _THREE, *_composed(_ADD, (_SHIFT, _SHIFTED)))
define("v_lshl_add_u64", "u64 = u64 u32 u64", *_composed(_ADD, (lambda a, count: a << (count & 7), _SHIFTED)))
define("v_add_lshl_u32", _THREE, *_composed((_SHIFT, _SHIFTED), _ADD))
define("v_xad_u32", _THREE, *_composed(_ADD, _logic(np.bitwise_xor)))
define("v_add3_u32", _THREE, lambda a, b, c: a + b + c, carried_upwards)
define("v_bfm_b32", _TWO, bits.field_mask)
define("v_bfrev_b32", "u32 = u32", *moving(bits.reverse))
define("v_bcnt_u32_b32", _TWO, lambda a, b: np.bitwise_count(a) + b)
define("v_mbcnt_lo_u32_b32", _TWO, _count_below(0))
define("v_mbcnt_hi_u32_b32", _TWO, _count_below(32))
define("v_ffbh_u32", "i32 = u32", bits.leading_zeros)
define("v_ffbh_i32", "i32 = i32", bits.leading_zeros)
define("v_ffbl_b32", "i32 = u32", bits.lowest_one)
define("v_perm_b32", _THREE, _permute, moved_by(lambda a, b, selectors: _permute(a, b, selectors, 0), (2,)))
define("v_alignbit_b32", _THREE, *moving(lambda a, b, n: (a.astype(np.uint64) << 32 | b) >> (n & 31), 2))
define("v_alignbyte_b32", _THREE, *moving(lambda a, b, n: (a.astype(np.uint64) << 32 | b) >> 8 * (n & 3), 2))

for _prefix, _u, _i, _n in [("v", f"u{n}", f"i{n}", n) for n in (16, 32, 64)] + [("v_pk", "2u16", "2i16", 16)]:
    _count = "u32" if _n == 64 else _u
    define(f"{_prefix}_lshlrev_b{_n}", f"{_u} = {_count} {_u}", *shifting(shift_left, reverse=True))
    define(f"{_prefix}_lshrrev_b{_n}", f"{_u} = {_count} {_u}", *shifting(shift_right, reverse=True))
    define(f"{_prefix}_ashrrev_i{_n}", f"{_i} = {_count} {_i}", *shifting(shift_right, reverse=True))

for _type in ("u32", "i32", "u16", "i16", "2u16", "2i16"):
    _prefix, _t = "v_pk" if _type[0] == "2" else "v", _type.removeprefix("2")
    _two, _three = f"{_type} = {_type} {_type}", f"{_type} = {_type} {_type} {_type}"
    define(f"{_prefix}_add_{_t}", _two, np.add, carried_upwards, keeps_half=_type == "i16")
    define(f"{_prefix}_sub_{_t}", _two, np.subtract, carried_upwards, keeps_half=_type == "i16")
    define(f"{_prefix}_min_{_t}", _two, np.minimum)
    define(f"{_prefix}_max_{_t}", _two, np.maximum)
    if _type[0] == "u":
        define(f"v_subrev_{_t}", _two, lambda a, b: b - a, carried_upwards)
    if _t[0] == "u":
        define(f"{_prefix}_mul_lo_{_t}", _two, np.multiply, carried_upwards)
    if _t[1:] == "16":
        define(f"{_prefix}_mad_{_t}", _three, lambda a, b, c: a * b + c, carried_upwards, keeps_half=_prefix == "v")
    if _prefix == "v":
        _keeps = _t[1:] == "16"
        define(f"v_min3_{_t}", _three, lambda *xs: reduce(np.minimum, xs), keeps_half=_keeps)
        define(f"v_max3_{_t}", _three, lambda *xs: reduce(np.maximum, xs), keeps_half=_keeps)
        define(f"v_med3_{_t}", _three, _median, keeps_half=_keeps)

for _k in "ui":
    _t, _h = f"{_k}32", f"{_k}16"
    define(f"v_bfe_{_t}", f"{_t} = {_t} u32 u32", *moving(lambda a, at, width: bits.extract(a, at, width & 31), 1, 2))
    define(f"v_mul_hi_{_t}", f"{_t} = {_t} {_t}", bits.high_product)
    define(f"v_mul_{_t}_{_k}24", f"{_t} = {_t} {_t}", *_MULTIPLY24)
    define(f"v_mul_hi_{_t}_{_k}24", f"{_t} = {_t} {_t}", lambda a, b: _low24(a) * _low24(b) >> 32)
    define(f"v_mad_{_t}_{_k}24", f"{_t} = {_t} {_t} {_t}", *_composed(_ADD, _MULTIPLY24))
    define(f"v_mad_{_k}64_{_t}", f"{_k}64 mask = {_t} {_t} {_k}64", _multiply_wide, carried_upwards)
    define(f"v_mad_{_t}_{_h}", f"{_t} = {_h} {_h} {_t}", lambda a, b, c: a.astype(c.dtype) * b + c)
    define(f"v_mad_legacy_{_h}", f"{_h} = {_h} {_h} {_h}", lambda a, b, c: a * b + c, carried_upwards)
    for _width in (16, 8, 4):
        define(f"v_dot{32 // _width}_{_t}_{_k}{_width}", f"{_t} = u32 u32 {_t}", _dot(_width, _k == "i"))
        if _k == "i":
            define(f"v_dot{32 // _width}c_i32_i{_width}", "i32 = u32 u32 i32@0", _dot(_width, True))

for _width in (8, 16, 32):
    define(f"v_sad_u{_width}", _THREE, _sum_of_differences(_width))
for _carry, _extra in (("", ""), ("c", " mask")):
    _signature, _borrow = f"u32 mask = u32 u32{_extra}", "b" * len(_carry)
    define(f"v_add{_carry}_co_u32", _signature, bits.add_with_carry, carried_upwards)
    define(f"v_sub{_borrow}_co_u32", _signature, bits.subtract_with_borrow, carried_upwards)
    define(
        f"v_sub{_borrow}rev_co_u32", _signature, lambda a, b, *c: bits.subtract_with_borrow(b, a, *c), carried_upwards
    )


@instruction("v_bitop3_b32", "v_bitop3_b16")
def truth_table(d: Decoder) -> Step:
    d.needs_gfx950()
    table, type = d.option("bitop3", range(256)), f"u{d.name[-2:]}"

    def function(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return alu(d, f"{type} = {type} {type} {type}", *_logic(function), keeps_half=type == "u16")


@instruction("v_ashr_pk_i8_i32", "v_ashr_pk_u8_i32")
def shift_and_pack(d: Decoder) -> Step:
    d.needs_gfx950()
    limits = (-128, 127) if "_i8" in d.name else (0, 255)

    def function(a: Array, b: Array, count: Array) -> Any:
        return shift_right(a, count).clip(*limits) & 0xFF | shift_right(b, count).clip(*limits) << 8

    return alu(d, "u16 = i32 i32 u32", function, keeps_half=True)
