"""Values as the tuning file spells them. The spelling is part of its format, and is the same in every process."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """As JSON has it. What JSON lacks is named, and is never made again from its name."""
    match value:
        case Enum():
            return value.name
        case None:
            return None
        case bool() | np.bool_():
            return bool(value)
        case Integral():
            return int(value)
        case Real():
            return float(value) if math.isfinite(value) else str(float(value))
        case str():
            return str.__str__(value)
        case Mapping():
            return {str(plain(name)): plain(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case Set():
            return sorted(map(plain, value), key=json.dumps)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def spelled(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False, sort_keys=True)


def tensor_type(dtype: object, shape: Sequence[object], strides: Sequence[object] | None = None) -> str:
    """`float16[8, 4]`, or `float16[8, 4] strides [1, 8]`. Strides count elements; pass None for a contiguous tensor."""
    text = f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
    return text if strides is None else f"{text} strides [{', '.join(map(str, strides))}]"


def argument_list(arguments: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name}={text}" for name, text in arguments)
