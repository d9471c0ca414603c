"""The `tilewright` command."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from tilewright import __version__, compat
from tilewright.compat.scripts import run_module, run_script
from tilewright.errors import Error
from tilewright.runtime.target import TARGETS


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tilewright", description="A tile-kernel language and compiler.")
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="command")
    _add_run(commands.add_parser("run", help="run a TileLang script unchanged", allow_abbrev=False))
    options = parser.parse_args(argv)
    options.command(options)


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--target TARGET] (script.py | -m module) [args ...]"
    parser.description = "Run a Python program with `tilelang` resolving to Tilewright, and the CPU as its GPU."
    parser.add_argument("--target", help=f"replaces every kernel's target: {', '.join(TARGETS)}")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and then its own arguments")

    def run(options: argparse.Namespace) -> None:
        words = options.program[1:] if options.program[:1] == ["--"] else options.program
        if not words:
            parser.error("name a script to run")
        if not options.is_module and not os.path.isfile(words[0]):
            parser.error(f"there is no file {words[0]!r}")
        try:
            compat.install(options.target)
        except Error as error:
            parser.error(str(error))
        (run_module if options.is_module else run_script)(words[0], words[1:])

    parser.set_defaults(command=run)
