"""Calls by name. CUDA's own functions have a meaning on every target; C source is not compiled."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.values import describe
from tilewright.language.cuda import BUILTINS
from tilewright.language.cuda.declarations import Builtin
from tilewright.language.cuda.floats import OPERATORS

_OPERATOR_PREFIXES = ("tir", "tirx")


def _builtin(name: object) -> Builtin:
    if not isinstance(name, str):
        raise CompileError(f"a foreign call takes a dtype and then the function's name, not {describe(name)}")
    if name not in BUILTINS:
        near = get_close_matches(name, BUILTINS, 1, 0.85)
        raise CompileError(
            f"`{name}` is not one of the CUDA built-ins that are supported, and supplied C source is not compiled",
            f"Did you mean `{near[0]}`?" if near else "Write the function as a @T.macro.",
        )
    return BUILTINS[name]


def _returned(result: object, dtype: object) -> Any:
    return None if result is None or dtype in ("handle", "void", "") else Dtype(dtype)(result)


def call_extern(dtype: object, func_name: str, *args: object, span: object = None) -> Any:
    """Call one of CUDA's built-in functions, and convert its result to `dtype`. A statement's dtype is "handle"."""
    return _returned(_builtin(func_name)(func_name, args), dtype)


call_pure_extern = call_extern


def call_intrin(dtype: object, func_name: str, *args: object, annotations: object = None, span: object = None) -> Any:
    """`call_extern`, which also takes TVM's names for the math functions, such as "tirx.exp"."""
    prefix, _, name = str(func_name).partition(".")
    if prefix not in _OPERATOR_PREFIXES:
        return call_extern(dtype, func_name, *args)
    if name not in OPERATORS:
        raise CompileError(f"T.call_intrin does not have `{func_name}`", "Call the `T.` function that does this.")
    return _returned(OPERATORS[name](func_name, args), dtype)


def import_source(source: str | None = None) -> None:
    """Has no effect. A call of a function that the source defines is refused where it is traced."""
