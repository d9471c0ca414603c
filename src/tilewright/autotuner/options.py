"""What a search is asked to do."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from typing import Any

from tilewright.autotuner.candidates import combinations
from tilewright.errors import ArgumentError
from tilewright.tuning.supply import TensorSupplyType, check_supply_type
from tilewright.tuning.timing import check_amounts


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
    """A hint too."""
    schedules: Mapping[str, Sequence[Any]] | None = None
    executor: Executor | None = None
    tuning_file: str | os.PathLike[str] | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_supply_type("supply_type", self.supply_type)
        amounts = ("warmup", "rep", "rtol", "atol", "max_mismatched_ratio", "early_stop_factor")
        check_amounts(timeout=self.timeout or 0, **{name: getattr(self, name) for name in amounts})
        for name in ("ref_prog", "supply_prog", "manual_check_prog"):
            if (program := getattr(self, name)) is not None and not callable(program):
                raise ArgumentError(f"`{name}`: expected a function, got a {type(program).__name__}")
        if not isinstance(self.executor, Executor | None):
            raise ArgumentError(
                f"`executor`: expected a concurrent.futures.Executor, got a {type(self.executor).__name__}",
                "A Dask client gives one with `client.get_executor()`.",
            )
        if not isinstance(self.tuning_file, str | os.PathLike | None):
            raise ArgumentError(f"`tuning_file`: expected a path, got {self.tuning_file!r}")
        combinations(self.schedules)

    def updated(self, changes: Mapping[str, Any]) -> Options:
        names = [option.name for option in fields(self)]
        for name in changes.keys() - names:
            raise ArgumentError(f"`{name}` is not an option of the autotuner", f"They are {', '.join(names)}.")
        return replace(self, **changes)
