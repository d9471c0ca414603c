"""What a search is asked to do."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from tilewright.autotuner.candidates import combinations
from tilewright.errors import ArgumentError
from tilewright.tuning.comparison import Tolerance
from tilewright.tuning.supply import TensorSupplyType, check_supply_type
from tilewright.tuning.timing import check_amounts

Judge = Literal["reference", "peers"]


@dataclass(frozen=True)
class Options:
    """How each candidate is checked and timed. `warmup` and `rep` are in milliseconds, and `timeout` in seconds."""

    warmup: float = 25
    rep: float = 100
    timeout: float | None = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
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
        amounts = ("warmup", "rep", "early_stop_factor")
        check_amounts(timeout=self.timeout or 0, **{name: getattr(self, name) for name in amounts})
        check_amounts(**{name: amount for name, amount in vars(self.tolerance).items() if amount is not None})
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

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol, self.max_mismatched_ratio)

    @property
    def judge(self) -> Judge | None:
        """What a candidate's results are compared with."""
        return None if self.skip_check else "peers" if self.ref_prog is None else "reference"

    def updated(self, changes: Mapping[str, Any]) -> Options:
        names = [option.name for option in fields(self)]
        for name in changes.keys() - names:
            raise ArgumentError(f"`{name}` is not an option of the autotuner", f"They are {', '.join(names)}.")
        return replace(self, **changes)
