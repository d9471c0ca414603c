"""Conversions with a rounding mode, such as `__float2half_rz`, and those that keep or rearrange bits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import permutations
from typing import Any

from tilewright.frontend.dtypes import dtype
from tilewright.frontend.names import snapshot
from tilewright.frontend.values import Value, select
from tilewright.frontend.vectors import reinterpreted, vector
from tilewright.language import math
from tilewright.language.cuda.declarations import Builtin
from tilewright.language.rounding import TO_WHOLE, converted
from tilewright.language.vectors import extract_lane

_TYPES = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
    "char": "int8", "short": "int16", "int": "int32", "ll": "int64",
    "uchar": "uint8", "ushort": "uint16", "uint": "uint32", "ull": "uint64",
}  # fmt: skip
"""As they are spelled in the functions' names."""


def _rounded(kind: dtype, mode: str, value: Value) -> Any:
    result = converted(snapshot(value), kind, mode)
    return select(math.isnan(value).expr, kind(1 << 63), result) if kind in ("int64", "uint64") else result


def _rounding() -> Iterator[tuple[str, Builtin]]:
    for source, target in permutations(_TYPES, 2):
        old, new = dtype(_TYPES[source]), dtype(_TYPES[target])
        if old.storage.is_float and new.storage.is_float:
            yield f"__{source}2{target}", Builtin(old, new)
        if old.storage.is_float or new.storage.is_float:
            yield from (
                (f"__{source}2{target}_{mode}", Builtin(old, partial(_rounded, new, mode))) for mode in TO_WHOLE
            )


def _bit_casts() -> Iterator[tuple[str, Builtin]]:
    spellings = _TYPES | {"longlong": "int64"}
    pairs = "float int, float uint, double longlong, half short, half ushort, bfloat16 short, bfloat16 ushort"
    for pair in pairs.split(","):
        for source, target in permutations(pair.split()):
            cast = partial(reinterpreted, kind=dtype(spellings[target]))
            yield f"__{source}_as_{target}", Builtin(spellings[source], cast)


def _on_pairs(half: str) -> dict[str, Builtin]:
    lane = dtype(_TYPES[half])
    pair, floats = lane.with_lanes(2), dtype("float32x2")
    return {
        f"__floats2{half}2_rn": Builtin("float32 float32", pair),
        f"__float2{half}2_rn": Builtin("float32", pair),
        f"__float22{half}2_rn": Builtin(floats, pair),
        f"__halves2{half}2": Builtin(f"{lane} {lane}", pair),
        f"__{half}2{half}2": Builtin(lane, pair),
        f"__{half}22float2": Builtin(pair, floats),
        f"__low2{half}": Builtin(pair, lambda x: extract_lane(x, 0)),
        f"__high2{half}": Builtin(pair, lambda x: extract_lane(x, 1)),
    }


_FLOAT32, _FLOAT64, _INT32, _WORDS = map(dtype, ("float32", "float64", "int32", "int32x2"))

BUILTINS = {
    **dict(_rounding()),
    **dict(_bit_casts()),
    **_on_pairs("half"),
    **_on_pairs("bfloat16"),
    "__low2float": Builtin("any", lambda x: _FLOAT32(extract_lane(x, 0))),
    "__high2float": Builtin("any", lambda x: _FLOAT32(extract_lane(x, 1))),
    "__double2loint": Builtin("float64", lambda x: extract_lane(reinterpreted(x, _WORDS), 0)),
    "__double2hiint": Builtin("float64", lambda x: extract_lane(reinterpreted(x, _WORDS), 1)),
    "__hiloint2double": Builtin("int32 int32", lambda high, low: reinterpreted(vector([low, high], _INT32), _FLOAT64)),
}
