"""Tunes one call of an operator: its tile, one size at a time, and then its schedule."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tilewright.autotuner.candidates import Config, Recipe
from tilewright.autotuner.options import Options
from tilewright.autotuner.problem import Problem, Winner
from tilewright.autotuner.recall import entry_for
from tilewright.autotuner.search import search
from tilewright.ops.dispatch import Call
from tilewright.ops.tiles import Tile
from tilewright.schedule import Schedule
from tilewright.tuning.comparison import as_outputs
from tilewright.tuning.tuning_file import Entry, Key


class Rehearsal(Call):
    """The same call with another `config`. Running its plan notes the kernels' arguments, and runs no kernel."""

    def __init__(self, call: Call, config: Config) -> None:
        super().__init__(call.name, call.planner, call.tensors, call.options, None, call.target)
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
        for result in as_outputs(self._plan(self.tensors, None)):
            result[...] = 0  # Fresh memory may hold the right answer from an earlier call.
        return self.launches[-1]


def key_of(call: Call) -> Key | None:
    """None for a call that has no one kernel to tune."""
    own = Rehearsal(call, {})
    return Key(f"ops.{call.name}", own.arguments, own.site.hardware()) if len(own.builds) == 1 else None


def tune(call: Call, options: Options, stages: Sequence[str] = ("tile", "tile", "schedule")) -> Entry:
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
            winner = search(replace(problem, configs=[{}, *[best] * bool(best), *fresh]), options)
    assert winner
    return entry_for(problem, winner)


def _changed(own: Rehearsal, config: Config, change: Config) -> Config:
    return {name: value for name, value in (config | change).items() if value != getattr(own.own_tile, name, None)}


def _other_tiles(own: Rehearsal, config: Config) -> Iterator[Config]:
    for name in [*own.free, *["threads"] * (own.on_gpu and bool(own.free))]:
        size = config.get(name, getattr(own.own_tile, name))
        unit = 16 if size >= 32 else 1
        yield from ({name: other} for other in (-(-size // (2 * unit)) * unit, size * 2) if other != size)


def _other_schedules(own: Rehearsal) -> Iterator[Config]:
    options: dict[str, Sequence[object]] = {"coalesce": [False], "store_cache": ["ca", "cs"], "num_stages": [0]}
    if own.on_gpu:
        options |= {"num_stages": [1, 2, 3, 4], "load_cache": ["ca", "cg"]}
    if own.site.target.startswith(("hip", "sim:gfx")):
        options["instruction_order"] = ["grouped", "interleaved", "llvm"]
    return ({"schedule": {name: value}} for name, values in options.items() for value in values)
