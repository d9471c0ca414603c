"""TileLang's helpers that have no counterpart in Tilewright's own interface."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.compat.device import cuda_capability
from tilewright.config import defaults
from tilewright.errors import ArgumentError
from tilewright.frontend.dtypes import dtype

_Function = TypeVar("_Function")


@dataclass(frozen=True)
class LayoutHint:
    """What a `make_*_layout` helper returns. Indexing is logical whatever the layout, so the compiler ignores it."""

    helper: str


def layout_helper(name: str) -> Any:
    return lambda *args, **keywords: LayoutHint(name)


def simplify_prim_func(function: _Function) -> _Function:
    """Every kernel is simplified when it is compiled."""
    return function


def map_torch_type(name: object) -> Any:
    return dtype(name).as_torch()


def determine_fp8_type(fp8_format: str = "e4m3") -> dtype:
    """The standard type of that format. Only some AMD GPUs use the `fnuz` ones."""
    names = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
    if fp8_format not in names:
        raise ArgumentError(f"`fp8_format`: expected one of {', '.join(names)}, got {fp8_format!r}")
    return dtype(names[fp8_format])


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()


def determine_target(target: object = "auto", return_object: bool = False) -> object:
    return ("cuda" if cuda_capability() else defaults.target()) if target == "auto" else target
