"""What a search is asked to do."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.tuning.supply import TensorSupplyType, check_supply_type
from tilewright.tuning.timing import check_amounts

Config = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """How each candidate is checked and timed. `warmup` and `rep` are in milliseconds, and `timeout` in seconds."""

    warmup: float = 25
    rep: float = 100
    timeout: float | None = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    early_stop: bool = False
    early_stop_factor: float = 2.0
    cache_input_tensors: bool = False
    """A hint: candidates with the same parameter types always share their inputs."""
    backend: str = "event"

    def __post_init__(self) -> None:
        check_supply_type("supply_type", self.supply_type)
        check_amounts(warmup=self.warmup, rep=self.rep, timeout=self.timeout or 0, rtol=self.rtol, atol=self.atol)
        for name in ("ref_prog", "supply_prog", "manual_check_prog"):
            if (program := getattr(self, name)) is not None and not callable(program):
                raise ArgumentError(f"`{name}`: expected a function, got a {type(program).__name__}")

    def updated(self, changes: Mapping[str, Any]) -> Options:
        names = [option.name for option in fields(self)]
        for name in changes.keys() - names:
            raise ArgumentError(f"`{name}` is not an option of the autotuner", f"They are {', '.join(names)}.")
        return replace(self, **changes)


def checked_configs(configs: object, function: Callable[..., Any]) -> list[Config]:
    """The candidates as a list of dicts, whose keys are parameters of `function` or "pass_configs"."""
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError(f"`configs`: expected a list of one or more dicts, got {configs!r}")
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in {name for config in listed for name in config} - {*parameters, "pass_configs"}:
            raise ArgumentError(
                f"`configs`: `{name}` is not a parameter of the tuned function", f"It has {', '.join(parameters)}."
            )
    return list(map(dict, listed))


def parameters_of(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "pass_configs"}
