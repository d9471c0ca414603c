"""Small helpers of TileLang's that belong to no larger subject."""

from __future__ import annotations

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TypeVar

from tilewright.compat.names import TILELANG_VERSION

_Program = TypeVar("_Program")


def simplify_prim_func(func: _Program) -> _Program:
    """Every kernel is simplified when it is compiled."""
    return func


def apply_simplify(stmt: _Program, inline_let: bool = False) -> _Program:
    return stmt


def build_date(version_str: str | None = None) -> int | None:
    """The date in a nightly build's version, such as 0.1.6+cu128.d20251010."""
    found = re.search(r"\.d(\d{8})", version_str or TILELANG_VERSION)
    return int(found[1]) if found else None


def deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Callable[..., Any]:
    """A decorator that warns at each call."""
    removal = f", and will be removed in {phaseout_version}" if phaseout_version else ""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def warning(*args: Any, **keywords: Any) -> Any:
            warnings.warn(f"{method_name} is deprecated{removal}; use {new_method_name}", DeprecationWarning, 2)
            return function(*args, **keywords)

        return warning

    return decorate


@contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Discards what is printed inside, by Python or by native code."""
    with open(os.devnull, "w") as sink, ExitStack() as stack:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            stack.callback(os.close, kept := os.dup(descriptor))
            stack.callback(os.dup2, kept, descriptor)
            os.dup2(sink.fileno(), descriptor)
        with redirect_stdout(sink), redirect_stderr(sink):
            yield
