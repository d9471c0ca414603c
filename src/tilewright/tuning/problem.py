"""What there is to search, and what a search finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.frontend.functions import PrimFunc
from tilewright.jit.kernel import JITKernel
from tilewright.profiling.hardware import Site
from tilewright.targets.host.signature import Signature
from tilewright.tuning.candidates import Config, Recipe


@dataclass(frozen=True)
class Problem:
    """`trace` makes a candidate's program, and `call_inputs` gives the caller's own arguments for it, if any."""

    kernel: str
    arguments: str
    site: Site
    configs: Sequence[Config]
    trace: Callable[[Config], Recipe]
    call_inputs: Callable[[Signature], Sequence[object] | None] = lambda _: None
    has_incumbent: bool = False
    """The first candidate's results and time are the reference. It is in the final, and wins unless clearly beaten."""


class Winner(NamedTuple):
    config: Config
    latency: float
    ref_latency: float | None
    hardware: str

    def label(self, kernel: JITKernel) -> JITKernel:
        kernel.config, kernel.latency, kernel.ref_latency = self.config, self.latency, self.ref_latency
        return kernel


@dataclass(frozen=True)
class AutotuneResult:
    """The winner of a search. Latencies are in milliseconds on `hardware`; `ref_latency` needs a reference."""

    kernel: JITKernel
    config: Config
    latency: float
    ref_latency: float | None
    hardware: str

    @property
    def func(self) -> PrimFunc:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()
