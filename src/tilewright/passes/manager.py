"""Runs every target's passes. The environment can have the IR verified, printed and timed after each."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from threading import get_ident
from typing import Any

from tilewright.analysis.facts import sharing_facts
from tilewright.config import is_set, timed
from tilewright.errors import CompileError
from tilewright.ir.printer import format_function
from tilewright.ir.statements import Function, Launch
from tilewright.ir.traversal import rewrite_launches
from tilewright.ir.verifier import verify

Pass = Callable[[Function], Function]


_pausing: set[int] = set()
"""The threads that have paused the garbage collector."""


@contextmanager
def one_compile() -> Iterator[None]:
    """Its passes share their facts, and the garbage collector waits.

    A compile makes many objects that last until its end, which the collector would go through again and again.
    """
    pauses = gc.isenabled()
    try:
        if pauses:
            _pausing.add(get_ident())
            gc.disable()
        with sharing_facts():
            yield
    finally:
        if pauses:
            gc.enable()
            _pausing.discard(get_ident())


def _resume_collection() -> None:
    """A forked child has none of the threads that would."""
    if _pausing:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collection)


def run_passes(function: Function, passes: Iterable[Pass]) -> Function:
    """Each pass is taken from `passes` only when the one before it has run."""
    verifies, dumps = is_set("TILEWRIGHT_VERIFY_IR"), is_set("TILEWRIGHT_DUMP_IR")
    shown = None
    for rewrite in passes:
        name = _function_of(rewrite).__name__
        with timed(f"{function.name}: {name}"):
            function = rewrite(function)
        if dumps:
            text = format_function(function)
            print(f"# after {name}: no change" if text == shown else f"# after {name}\n{text}", file=sys.stderr)
            shown = text
        if verifies:
            _verify_after(name, function)
    return function


def on_launches(rewrite: Callable[..., Launch], *arguments: object) -> Pass:
    """A pass from `rewrite(launch, *arguments)`."""
    return named_after(rewrite, lambda function: rewrite_launches(function, lambda launch: rewrite(launch, *arguments)))


def named_after(rewrite: Callable[..., object], run: Pass) -> Pass:
    """A pass that dumps and timings call by the name of the function that does its work."""
    return update_wrapper(run, _function_of(rewrite))


def _function_of(rewrite: Callable[..., Any]) -> Any:
    """A pass may have its options bound by `partial`."""
    return getattr(rewrite, "func", rewrite)


def _verify_after(name: str, function: Function) -> None:
    try:
        verify(function)
    except CompileError as error:
        problem = f"internal error after the pass `{name}`: {error.problem.removeprefix('internal error: ')}"
        raise CompileError(problem, "Please report this kernel.", error.location) from None
