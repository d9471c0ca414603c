"""Attention's keywords that hide keys or change scores, from a call's arguments to a kernel's parameters."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from tilewright.ops.dispatch import FLOATS, Call
from tilewright.ops.operands import Operand, Parameter, show
from tilewright.ops.scalars import Scalar
from tilewright.ops.score_mod import Formula, traced

_TENSORS = ("mask", "query_offset", "key_lengths", "page_table")
_ABSENT = Parameter((0,), "int32")
_INT32_LIMIT = 1 << 31
_OFFSET = Scalar("attention", "query_offset", int, -_INT32_LIMIT, _INT32_LIMIT - 1)


def split_keywords(
    mask: Any, query_offset: Any, key_lengths: Any, window: Any, page_table: Any, score_mod: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
    """Into the tensors, options and scalars of a call. The options are those that `plan_masking` ends with."""
    offsets, offset = (None, None) if query_offset is None else _OFFSET.array_or_number(query_offset)
    is_number = offsets is None and offset is not None
    tensors, scalars = (mask, offsets, key_lengths, page_table), (offset,) if is_number else ()
    if score_mod is None:
        return tensors, (window, is_number, None), scalars
    mod = traced(score_mod)
    return (*tensors, *mod.tables), (window, is_number, mod.formula), (*scalars, *mod.numbers)


def inputs_with_keywords(call: Call, names: str, formula: Formula | None, any_dtype: str = "") -> list[Any]:
    """`call.inputs`, for these names and then the tensors that `split_keywords` gives."""
    keywords = _tensor_names(formula)
    return call.inputs(
        " ".join([names, *(f"{name}?" for name in keywords)]), any_dtype=" ".join([any_dtype, *keywords])
    )


def _tensor_names(formula: Formula | None) -> list[str]:
    return [*_TENSORS, *(table.name for table in (formula.tables if formula else ()))]


class Masking(NamedTuple):
    """What a kernel is compiled for. `tensors` and `scalars` are its parameters for the keywords, by name."""

    causal: bool
    tensors: tuple[tuple[str, Parameter | None], ...]
    scalars: tuple[tuple[str, str], ...]
    formula: Formula | None

    @property
    def tensor_types(self) -> dict[str, Any]:
        return {name: (parameter or _ABSENT).type for name, parameter in self.tensors}

    @property
    def scalar_types(self) -> dict[str, Any]:
        return dict(self.scalars)


def plan_masking(
    call: Call,
    q: Operand,
    k: Operand,
    given: list[Any],
    causal: object,
    window: object,
    has_number_offset: bool,
    formula: Formula | None,
) -> tuple[Masking, list[Operand | None], tuple[int, ...]]:
    """Also gives the views of the `given` tensors, and the kernel's constants."""
    (mask, offsets, lengths, page_table, *tables), (batch, heads, queries, _) = given, q.shape
    keys = key_count(k, page_table)
    call.require_flag("causal", causal)
    if window is not None and (not isinstance(window, Integral) or isinstance(window, bool) or int(window) < 1):
        raise call.error(f"`window`: expected None or an integer of at least 1, got {window!r}")
    is_causal = bool(causal) or window is not None
    if is_causal and 0 < queries < keys and not (offsets or has_number_offset):
        raise call.error(
            f"`{'causal' if causal else 'window'}` needs `query_offset` where there are fewer queries than keys",
            f"Pass query_offset={keys - queries} if the {queries} queries are the last of the {keys} positions, as "
            "with a cache, or query_offset=0 if they are the first, as in PyTorch.",
        )
    for operand in (offsets, lengths, page_table):
        call.require_dtype(operand, *_OFFSET.dtypes)
    for operand in (offsets, lengths):
        call.require(operand, (batch,), "one entry for each batch entry")
    if mask:
        call.require_dtype(mask, "bool", *FLOATS)
        shape, scores = mask.with_rank(4).shape, (batch, heads, queries, keys)
        if len(shape) > 4 or any(size not in (1, wanted) for size, wanted in zip(shape, scores, strict=True)):
            raise call.error(f"`mask` is {show(mask.shape)}, which does not broadcast to the scores' {show(scores)}")
        mask = mask.with_rank(4)

    declared = [
        mask and _declared(mask, dynamic_axes=4 if mask.shape[3] == keys else 3),
        *(operand and _declared(operand, dynamic_axes=1, packed_axes=0) for operand in (offsets, lengths)),
        page_table and page_table.declared_strided(["table_rows", "table_pages"]),
        *(_declared(table, dynamic_axes=len(table.shape)) for table in tables),
    ]
    windows = () if window is None else (min(int(window), _INT32_LIMIT - 1),)
    scalars = (
        *(("window", "int32") for _ in windows),
        *([("offset", "int32")] if has_number_offset else []),
        *((var.name, var.dtype.name) for var in (formula.numbers if formula else ())),
    )
    masking = Masking(is_causal, tuple(zip(_tensor_names(formula), declared, strict=True)), scalars, formula)
    return masking, [mask, offsets, lengths, page_table, *tables], windows


def _declared(operand: Operand, dynamic_axes: int, packed_axes: int = 1) -> Parameter:
    """With sizes of its own, which may have 64 bits, as a long sequence's mask needs."""
    names = [f"{operand.name}_size{axis}" for axis in range(dynamic_axes)]
    return replace(operand.declared_strided(names, packed_axes), index_type="int64")


def key_count(k: Any, page_table: Any) -> Any:
    """Of operands, or of a kernel's tensors."""
    return k.shape[2] if page_table is None else k.shape[2] * page_table.shape[1]
