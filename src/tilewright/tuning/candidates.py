"""From a search's `configs` to what must be compiled for each."""

from __future__ import annotations

import hashlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from tilewright.errors import ArgumentError
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.schedule import Schedule, changed_schedule
from tilewright.jit.decorator import JITFunction
from tilewright.jit.kernel import JITKernel
from tilewright.jit.pass_configs import apply_pass_configs, as_pass_configs
from tilewright.runtime.target import resolve_target
from tilewright.targets.host.signature import Signature
from tilewright.tuning.file import spelled

Config = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """A traced candidate. Only this travels to a worker, so the function that made it need not be importable."""

    func: PrimFunc
    out_idx: object
    target: str | None
    schedule: Schedule

    @classmethod
    def of(cls, kernel: JITKernel) -> Self:
        out_idx = None if kernel.prim_func.outputs else kernel.out_idx
        return cls(kernel.prim_func, out_idx, kernel._target, kernel._schedule)

    @classmethod
    def traced(cls, function: JITFunction, /, *args: object, **keywords: object) -> Self:
        func = apply_pass_configs(function.get_tir(*args, **keywords), function._pass_configs)
        return cls(func, function._out_idx, resolve_target(function._target), function._schedule)

    def build(self) -> JITKernel:
        return JITKernel(self.func, self.out_idx, target=self.target, schedule=self.schedule)

    def signature(self) -> Signature:
        return Signature(self.func.function, self.func.outputs or self.out_idx)

    def digest(self) -> str:
        function = self.func.function
        options = {name: value for name, value in vars(self.schedule).items() if value != getattr(Schedule(), name)}
        return digest(self.func.script(), function.fast_math, function.manual_barriers, options)


def digest(*parts: object) -> str:
    return hashlib.sha256(spelled(parts).encode(errors="backslashreplace")).hexdigest()[:16]


class Space:
    """A function's candidates. "pass_configs" is for the compiler, and so is "schedule" unless it is a parameter."""

    def __init__(self, function: Callable[..., Any], configs: object, schedules: Mapping[str, Any] | None) -> None:
        listed = list(configs) if isinstance(configs, Iterable) else []
        if not listed or not all(isinstance(config, Mapping) for config in listed):
            raise ArgumentError(f"`configs`: expected a list of one or more dicts, got {configs!r}")
        parameters = inspect.signature(function).parameters
        self._for_compiler = {"pass_configs", *({"schedule"} - parameters.keys())}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in {name for config in listed for name in config} - {*parameters, *self._for_compiler}:
                raise ArgumentError(
                    f"`configs`: `{name}` is not a parameter of the tuned function", f"It has {', '.join(parameters)}."
                )
        if schedules and "schedule" in parameters:
            raise ArgumentError("`schedules` cannot be used with a parameter named `schedule`", "Rename the parameter.")
        for config in listed:
            self.schedule(config, Schedule())
        self.configs: list[Config] = [_scheduled(c, changes) for c in listed for changes in combinations(schedules)]

    def parameters(self, config: Config) -> Config:
        return {name: value for name, value in config.items() if name not in self._for_compiler}

    def pass_configs(self, config: Config) -> Mapping[object, object]:
        return as_pass_configs(config.get("pass_configs"))

    def schedule(self, config: Config, base: Schedule) -> Schedule:
        return changed_schedule(base, config.get("schedule") if "schedule" in self._for_compiler else None)


def combinations(schedules: object) -> list[Config]:
    """Every way to take one value for each option."""
    given = {} if schedules is None else schedules
    if not isinstance(given, Mapping) or not all(isinstance(v, list | tuple | range) and v for v in given.values()):
        raise ArgumentError(
            f"`schedules`: expected a dict of lists, got {schedules!r}",
            f'Write {{"num_stages": [2, 3]}}. The options are {", ".join(field.name for field in fields(Schedule))}.',
        )
    found = [dict(zip(given, values, strict=True)) for values in itertools.product(*given.values())]
    for changes in found:
        changed_schedule(Schedule(), changes)
    return found


def _scheduled(config: Mapping[str, Any], changes: Config) -> Config:
    if not changes:
        return dict(config)
    own = config.get("schedule") or {}
    return {**config, "schedule": replace(own, **changes) if isinstance(own, Schedule) else {**own, **changes}}
