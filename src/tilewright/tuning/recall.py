"""Finds a function's best candidate: in the tuning file if it is there and still applies, or else by a search."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from tilewright.config import logger
from tilewright.errors import ArgumentError, DeviceError
from tilewright.ir.expressions import Buffer
from tilewright.ir.printer import format_expr
from tilewright.profiling.hardware import Site, is_imitation
from tilewright.profiling.supply import NoInputs
from tilewright.targets.host.signature import Signature
from tilewright.tuning import file
from tilewright.tuning.candidates import Config, Recipe, digest
from tilewright.tuning.file import Entry, Key, argument_list, plain, spelled, tensor_type
from tilewright.tuning.options import Judge, Options, time_limit
from tilewright.tuning.problem import Problem, Winner
from tilewright.tuning.search import is_right, search
from tilewright.tuning.trials import enclosing_inputs


def best_candidate(
    function: Callable[..., Any],
    arguments: Mapping[str, str],
    configs: Sequence[Config],
    trace: Callable[[Config], Recipe],
    options: Options,
    call_inputs: Callable[[Signature], Sequence[object] | None] = lambda _: None,
    *,
    is_specialized: bool = True,
) -> Winner:
    """`arguments` are those of the call, spelled. Unless `is_specialized`, other programs share the result."""
    trace = _remembering(trace, options.timeout)
    first = next(_traceable(configs, trace), None)
    # Sizes may come from a closure or a global, where only the traced program shows them.
    shapes = _parameter_types(first) if first and is_specialized else {}
    tensors = enclosing_inputs.get() or (first and call_inputs(first.signature())) or ()
    name = getattr(function, "__qualname__", type(function).__qualname__).replace(".<locals>", "")
    described = argument_list((key, text) for key, text in {**arguments, **shapes, **arguments}.items())
    problem = Problem(name, described, Site.of(first.target if first else None, tensors), configs, trace, call_inputs)

    path = options.tuning_file or file.configured_path()
    records = _Records(path, problem, options, is_specialized) if path else None
    if records and (recorded := records.winner()):
        return recorded
    winner = search(problem, options)
    if is_imitation(problem.site.target):
        logger.warning("tilewright: %s was tuned by the speed of %s, which is no GPU's", name, winner.hardware)
    if records:
        records.add(winner)
    return winner


@dataclass(frozen=True)
class _Records:
    """One problem's entries in a tuning file. A fingerprint also tells what its winner was compared with."""

    path: str | os.PathLike[str]
    problem: Problem
    options: Options
    is_specialized: bool

    def _fingerprint(self, config: Config, judge: Judge | None) -> str:
        program = self.problem.trace(config).digest() if self.is_specialized else None
        return digest(self.problem.configs, program, *([judge] if judge else []))

    def add(self, winner: Winner) -> None:
        entry = entry_for(self.problem, winner, self._fingerprint(winner.config, self.options.judge))
        try:
            file.add(self.path, entry)
        except ArgumentError as error:  # The search is worth more than its record.
            logger.warning("tilewright: %s", error)

    def winner(self) -> Winner | None:
        problem, entries = self.problem, file.read(self.path)
        keys = (Key(problem.kernel, problem.arguments, kind) for kind in _kinds(problem.site, self.options))
        for entry in filter(None, map(entries.get, keys)) if entries else ():
            alike = (c for c in problem.configs if spelled(c) == spelled(entry.config))
            matches = [
                (config, judge)
                for config in alike
                if any(_traceable([config], problem.trace))
                for judge in (None, *get_args(Judge))
                if entry.fingerprint in (None, self._fingerprint(config, judge))
            ]
            # Two lambdas are spelled alike, and the one that did not win may have failed its check.
            if len({problem.trace(config).digest() for config, _ in matches}) == 1:
                config, judge = matches[0]
                winner = Winner(config, entry.milliseconds, entry.reference_milliseconds, entry.hardware)
                if self._is_trusted(winner, judge, is_pinned=not entry.fingerprint):
                    return winner
                logger.warning("tilewright: %s has %s for %s, which fails its check", self.path, config, problem.kernel)
        return None

    def _is_trusted(self, winner: Winner, earlier: Judge | None, *, is_pinned: bool) -> bool:
        """No fingerprint can tell one reference from another, so a reference is asked every time."""
        judge = self.options.judge
        if judge is None or (judge == "peers" and (earlier or is_pinned)):
            return True
        try:
            if not is_right(self.problem, self.options, winner.config):
                return False
        except NoInputs:  # A program may be tuned on given inputs, and then deployed without them.
            if judge in ("peers", earlier):
                return True
            raise
        if judge != earlier and not is_pinned:
            self.add(winner)
        return True


def entry_for(problem: Problem, winner: Winner, fingerprint: str | None = None) -> Entry:
    latency, reference = (time and float(f"{time:.4g}") for time in (winner.latency, winner.ref_latency))
    config = plain(winner.config)
    return Entry(problem.kernel, problem.arguments, winner.hardware, config, latency or 0, reference, fingerprint)


def _kinds(site: Site, options: Options) -> Iterator[str]:
    """This machine's hardware, and then the executor's."""
    with suppress(DeviceError):
        yield site.hardware()
    if options.executor:
        yield options.executor.submit(Site(site.target).hardware).result()


def _remembering(trace: Callable[[Config], Recipe], seconds: float | None) -> Callable[[Config], Recipe]:
    """Each candidate is traced once, under the time limit."""
    traced: dict[int, Recipe | Exception] = {}

    def remembered(config: Config) -> Recipe:
        if id(config) not in traced:
            try:
                with time_limit(seconds):
                    (recipe := trace(config)).signature()
                traced[id(config)] = recipe
            except Exception as error:
                traced[id(config)] = error
        if isinstance(found := traced[id(config)], Exception):
            raise found
        return found

    return remembered


def _traceable(configs: Sequence[Config], trace: Callable[[Config], Recipe]) -> Iterator[Recipe]:
    for config in configs:
        with suppress(Exception):
            yield trace(config)


def _parameter_types(recipe: Recipe) -> dict[str, str]:
    return {
        param.name: tensor_type(
            param.dtype.name,
            list(map(format_expr, param.shape)),
            list(map(format_expr, param.strides)) if param.strides else None,
        )
        for param in recipe.func.function.params
        if isinstance(param, Buffer)
    }
