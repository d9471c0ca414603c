"""Runs a program in this process as the `python` command would."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType


def run_script(path: str, args: Sequence[str]) -> None:
    """Unlike `runpy`, this leaves the script as `__main__` for the exit handlers and threads that outlive it."""
    file = os.path.abspath(path)
    loader, main = SourceFileLoader("__main__", file), ModuleType("__main__")
    vars(main).update(__file__=file, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = main, [path, *args]
    _search_first(os.path.dirname(os.path.realpath(file)))
    _run(lambda: exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main)))


def run_module(name: str, args: Sequence[str]) -> None:
    sys.argv = [name, *args]
    _search_first(os.getcwd())
    _run(lambda: runpy.run_module(name, run_name="__main__", alter_sys=True))


def _search_first(folder: str) -> None:
    """Python has put the folder of the `tilewright` command where the program's belongs."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run(program: Callable[[], object]) -> None:
    try:
        program()
    except Exception as error:
        # The traceback starts in the program, as it does under `python`.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
