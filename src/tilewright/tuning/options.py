"""What a search is asked to do, and how long it and each candidate may take."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NoReturn

from tilewright.config import defaults
from tilewright.errors import ArgumentError
from tilewright.profiling.comparison import Tolerance
from tilewright.profiling.supply import TensorSupplyType, check_supply_type
from tilewright.profiling.timing import check_amounts
from tilewright.tuning.candidates import combinations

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


def search_seconds() -> float:
    """After this long, a search that has a working candidate starts no other."""
    setting = os.environ.get("TILEWRIGHT_TUNING_SECONDS", "").strip()
    if not setting:
        return defaults.longest_search_seconds()
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting)
    raise ArgumentError(f"TILEWRIGHT_TUNING_SECONDS must be a number of seconds or inf, not {setting!r}")


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimeoutError if the block overruns. Python code on the main thread is interrupted; other code finishes."""

    def expire(*_: object) -> NoReturn:
        raise TimeoutError(f"it took more than {seconds} s")

    start = time.monotonic()
    alarm_is_free = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    if seconds and alarm_is_free and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, expire)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
    else:
        yield
    if seconds and time.monotonic() - start > seconds:
        expire()
