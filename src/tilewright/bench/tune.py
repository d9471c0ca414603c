"""`tilewright tune`: tunes the operators' calls that a program makes, or those of the benchmark."""

from __future__ import annotations

import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tilewright.bench.options import add_case_options
from tilewright.errors import ArgumentError
from tilewright.tuning import tuning_file

if TYPE_CHECKING:
    from tilewright.ops.dispatch import Call

_DEFAULT_FILE = "tilewright-tuning.json"


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Search the operators' tiles and schedules on this machine, and save them in a tuning file."
    parser.usage = "%(prog)s [options] (operator ... | script.py [args ...])"
    parser.add_argument("--file", help=f"default: {tuning_file.SETTING}, or else {_DEFAULT_FILE}")
    parser.add_argument("--again", action="store_true", help="also tune the calls that the file already has")
    add_case_options(parser)
    parser.add_argument("words", nargs="*", metavar="operator", help="tune the shapes of `tilewright bench`; or `ops`")
    parser.add_argument("rest", nargs=REMAINDER, metavar="script.py", help="run it, and tune the calls that it makes")
    parser.set_defaults(command=lambda options: _tune(parser, options))


def _tune(parser: ArgumentParser, options: Namespace) -> None:
    from tilewright.bench.cases import chosen_cases
    from tilewright.compat.scripts import run_script

    is_script = bool(options.words) and options.words[0].endswith(".py")
    while options.rest and not is_script:  # Options may follow the operators.
        words, options = options.words, parser.parse_args(options.rest, options)
        options.words = words + options.words
    if not options.words:
        parser.error("name a script, some operators, or `ops` for all of them")
    path = os.path.abspath(options.file or tuning_file.configured_path() or _DEFAULT_FILE)
    is_configured = path == os.path.abspath(tuning_file.configured_path() or "")
    try:
        if is_script and not os.path.isfile(options.words[0]):
            raise ArgumentError(f"there is no file {options.words[0]!r}")
        cases = [] if is_script else chosen_cases(options.words, options.match, options.conv_shapes, options.conv_batch)
        tuning_file.add(path)  # A file that is damaged or cannot be written should not cost a search.
        with _tuning_calls(path, options.again) as seen:
            if is_script:
                run_script(options.words[0], [*options.words[1:], *options.rest])
            for case in cases:
                case.prepare().ours()
    except KeyboardInterrupt:
        print(f"tilewright tune: interrupted. What was finished is in {path}; run it again to go on.", file=sys.stderr)
        sys.exit(130)
    if not seen:
        print("The program called no operator of tilewright.ops.")
    print(f"The results are in {path}." if is_configured else f"To use the results, set {tuning_file.SETTING}={path}")


@contextmanager
def _tuning_calls(path: str, again: bool) -> Iterator[set[tuning_file.Key]]:
    """Inside, each new call is tuned before it runs, and @tw.autotune saves to the same file."""
    from tilewright.autotuner import operators
    from tilewright.autotuner.options import Options
    from tilewright.ops.dispatch import call_watchers

    seen: set[tuning_file.Key] = set()

    def tune(call: Call) -> None:
        if (key := operators.key_of(call)) is None or key in seen:
            return
        seen.add(key)
        if not again and key in tuning_file.read(path):
            print(f"{call.name}({key.arguments}): already tuned", flush=True)
            return
        tuning_file.add(path, entry := operators.tune(call, Options(warmup=10, rep=50)))
        change = f", from {entry.reference_milliseconds} ms, with {entry.config}" if entry.config else " as it is"
        print(f"{call.name}({key.arguments}): {entry.milliseconds} ms{change}", flush=True)

    before, os.environ[tuning_file.SETTING] = os.environ.get(tuning_file.SETTING), path
    call_watchers.append(tune)
    try:
        yield seen
    finally:
        call_watchers.remove(tune)
        del os.environ[tuning_file.SETTING]
        os.environ.update({} if before is None else {tuning_file.SETTING: before})
