"""`tilewright tune`: tunes the operators' calls that a program makes, or those of the benchmark.

A call's tile is searched one size at a time, and then its schedule.
"""

from __future__ import annotations

import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilewright.cli.options import add_case_options
from tilewright.errors import ArgumentError
from tilewright.ir.schedule import Schedule
from tilewright.ops.dispatch import Call
from tilewright.ops.tiles import Tile
from tilewright.profiling.comparison import as_outputs
from tilewright.tuning import file
from tilewright.tuning.candidates import Config, Recipe
from tilewright.tuning.file import Entry, Key
from tilewright.tuning.options import Options
from tilewright.tuning.problem import Problem, Winner
from tilewright.tuning.recall import entry_for
from tilewright.tuning.search import search


class Rehearsal(Call):
    """The same call with another `config`. Running its plan notes the kernels' arguments, and runs no kernel."""

    compiles_siblings = False

    def __init__(self, call: Call, config: Config) -> None:
        super().__init__(call.name, call.planner, call.tensors, call.options, None, call.target, call.scalars)
        self.config = config
        self.own_tile, self.free = Tile(0, 0), list[str]()
        self.builds: list[tuple[Any, ...]] = []
        self.launches: list[tuple[Any, ...]] = []
        self._plan = call.planner(self, *call.options)

    def tile(self, own: Tile, free: str) -> Tile:
        self.own_tile, self.free = own, free.split()
        return super().tile(own, free)

    def _compiled(self, program: Callable[..., Any], parameters: tuple[Hashable, ...], schedule: Schedule) -> Any:
        self.builds.append((program, parameters, self.target, schedule))
        return lambda *args: self.launches.append(args)

    def recipe(self) -> Recipe:
        ((program, parameters, target, schedule),) = self.builds
        return Recipe(program(*parameters), None, target, schedule)

    def kernel_arguments(self) -> tuple[Any, ...]:
        for result in as_outputs(self._plan(self.tensors, None, *self.scalars)):
            result[...] = 0  # Fresh memory may hold the right answer from an earlier call.
        return self.launches[-1]


def key_of(call: Call) -> Key | None:
    """None for a call that has no one kernel to tune."""
    own = Rehearsal(call, {})
    return Key(f"ops.{call.name}", own.arguments, own.site.hardware()) if len(own.builds) == 1 else None


def tune_call(call: Call, options: Options, stages: Sequence[str] = ("tile", "tile", "schedule")) -> Entry:
    """Each stage tries the neighbours of the best so far. The operator's own choice stays unless clearly beaten."""
    own = Rehearsal(call, {})
    arguments = own.kernel_arguments()
    options = replace(options, early_stop=True)
    problem = Problem(
        f"ops.{call.name}",
        own.arguments,
        own.site,
        [],
        lambda config: Rehearsal(call, config).recipe(),
        lambda _: arguments,
        has_incumbent=True,
    )
    tried: list[Config] = [{}]
    winner: Winner | None = None
    for stage in stages:
        best = winner.config if winner else {}
        changes = _other_tiles(own, best) if stage == "tile" else _other_schedules(own)
        fresh = [config for change in changes if (config := _changed(own, best, change)) not in tried]
        if fresh or not winner:
            tried += fresh
            winner = search(replace(problem, configs=[{}, *([best] if best else []), *fresh]), options)
    assert winner
    return entry_for(problem, winner)


def _changed(own: Rehearsal, config: Config, change: Config) -> Config:
    return {name: value for name, value in (config | change).items() if value != getattr(own.own_tile, name, None)}


def _other_tiles(own: Rehearsal, config: Config) -> Iterator[Config]:
    for name in [*own.free, *(["threads"] if own.on_gpu and bool(own.free) else [])]:
        size = config.get(name, getattr(own.own_tile, name))
        unit = 16 if size >= 32 else 1
        yield from ({name: other} for other in (-(-size // (2 * unit)) * unit, size * 2) if other != size)


def _other_schedules(own: Rehearsal) -> Iterator[Config]:
    options: dict[str, Sequence[object]] = {"coalesce": [False], "store_cache": ["ca", "cs"], "num_stages": [0]}
    if own.on_gpu:
        options |= {"num_stages": [1, 2, 3, 4], "load_cache": ["ca", "cg"]}
    if own.gpu and own.gpu.has_wgmma:
        options |= {name: [False] for name in ("warp_specialization", "persistent", "tma_stores")}
    if own.gpu and own.gpu.is_amd:
        options["instruction_order"] = ["grouped", "interleaved", "llvm"]
    return ({"schedule": {name: value}} for name, values in options.items() for value in values)


_DEFAULT_FILE = "tilewright-tuning.json"


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Search the operators' tiles and schedules on this machine, and save them in a tuning file."
    parser.usage = "%(prog)s [options] (operator ... | script.py [args ...])"
    parser.add_argument("--file", help=f"default: {file.SETTING}, or else {_DEFAULT_FILE}")
    parser.add_argument("--again", action="store_true", help="also tune the calls that the file already has")
    add_case_options(parser)
    parser.add_argument("words", nargs="*", metavar="operator", help="tune the shapes of `tilewright bench`; or `ops`")
    parser.add_argument("rest", nargs=REMAINDER, metavar="script.py", help="run it, and tune the calls that it makes")
    parser.set_defaults(command=lambda options: _tune(parser, options))


def _tune(parser: ArgumentParser, options: Namespace) -> None:
    from tilewright.cli.cases import chosen_cases
    from tilewright.compat.scripts import run_script

    is_script = bool(options.words) and options.words[0].endswith(".py")
    while options.rest and not is_script:  # Options may follow the operators.
        words, options = options.words, parser.parse_args(options.rest, options)
        options.words = words + options.words
    if not options.words:
        parser.error("name a script, some operators, or `ops` for all of them")
    path = os.path.abspath(options.file or file.configured_path() or _DEFAULT_FILE)
    is_configured = path == os.path.abspath(file.configured_path() or "")
    try:
        if is_script and not os.path.isfile(options.words[0]):
            raise ArgumentError(f"there is no file {options.words[0]!r}")
        cases = [] if is_script else chosen_cases(options.words, options.match, options.conv_shapes, options.conv_batch)
        file.add(path)  # A file that is damaged or cannot be written should not cost a search.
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
    print(f"The results are in {path}." if is_configured else f"To use the results, set {file.SETTING}={path}")


@contextmanager
def _tuning_calls(path: str, again: bool) -> Iterator[set[file.Key]]:
    """Inside, each new call is tuned before it runs, and @tw.autotune saves to the same file."""
    from tilewright.ops.dispatch import call_watchers
    from tilewright.tuning.options import Options

    seen: set[file.Key] = set()

    def tune(call: Call) -> None:
        if (key := key_of(call)) is None or key in seen:
            return
        seen.add(key)
        if not again and key in file.read(path):
            print(f"{call.name}({key.arguments}): already tuned", flush=True)
            return
        file.add(path, entry := tune_call(call, Options(warmup=10, rep=50)))
        change = f", from {entry.reference_milliseconds} ms, with {entry.config}" if entry.config else " as it is"
        print(f"{call.name}({key.arguments}): {entry.milliseconds} ms{change}", flush=True)

    before, os.environ[file.SETTING] = os.environ.get(file.SETTING), path
    call_watchers.append(tune)
    try:
        yield seen
    finally:
        call_watchers.remove(tune)
        del os.environ[file.SETTING]
        os.environ.update({} if before is None else {file.SETTING: before})
