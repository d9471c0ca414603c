"""Tries the candidates one after another, and keeps the fastest that works."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.autotuner.options import Config, Options
from tilewright.autotuner.time_limits import search_seconds, time_limit
from tilewright.autotuner.trials import Trial
from tilewright.errors import CompileError
from tilewright.frontend.functions import PrimFunc
from tilewright.kernel import JITKernel
from tilewright.settings import logger


@dataclass(frozen=True)
class AutotuneResult:
    """The winner of a search. Latencies are in milliseconds; `ref_latency` is None without a reference."""

    kernel: JITKernel
    config: Config
    latency: float
    ref_latency: float | None

    @property
    def func(self) -> PrimFunc:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()

    def label(self, kernel: JITKernel) -> JITKernel:
        kernel.config, kernel.latency, kernel.ref_latency = self.config, self.latency, self.ref_latency
        return kernel


def search(
    build: Callable[[Config], JITKernel],
    configs: Sequence[Config],
    options: Options,
    call_inputs: Callable[[JITKernel], Sequence[object] | None] = lambda _: None,
) -> AutotuneResult:
    """`build` makes a candidate's kernel, and `call_inputs` gives the caller's own arguments for it, if any."""
    deadline = time.monotonic() + search_seconds()
    best: AutotuneResult | None = None
    trial: Trial | None = None
    failures: list[tuple[Config, Exception]] = []

    @contextmanager
    def skipping_failure(config: Config) -> Iterator[None]:
        try:
            with time_limit(options.timeout):
                yield
        except Exception as error:
            logger.info("skipped %s: %s", config, error)
            failures.append((config, error))

    for tried, config in enumerate(configs):
        if best and time.monotonic() > deadline:
            message = "tilewright: tuning stopped after %d of %d candidates; TILEWRIGHT_TUNING_SECONDS allows more"
            logger.warning(message, tried, len(configs))
            break
        failed_before = len(failures)
        with skipping_failure(config):
            kernel = build(config)
        if len(failures) > failed_before:
            continue
        # A fault in the inputs or the reference is no candidate's, and ends the search.
        if trial is None or not trial.suits(kernel):
            trial = Trial(kernel, options, call_inputs(kernel))
        with skipping_failure(config):
            latency = trial.measure(kernel, best.latency if best else math.inf)
        if len(failures) == failed_before:
            logger.info("%s: %.4g ms", config, latency)
            if best is None or latency < best.latency:
                best = AutotuneResult(kernel, config, latency, trial.ref_latency)

    if best is None:
        config, error = failures[0]
        raise CompileError(
            f"all {len(configs)} candidates failed. The first, {config}, with {type(error).__name__}: {error}",
            'Call tw.set_log_level("INFO") to see why each failed.',
        ) from error
    best.label(best.kernel)
    return best
