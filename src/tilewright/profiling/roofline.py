"""A kernel's profile: its times, its rates, and where they stand under the machine's roofline."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any, Self

import numpy as np

from tilewright.errors import ArgumentError, DeviceError


@dataclass(frozen=True)
class Timing:
    """Milliseconds. Eight calls in ten took from `low` to `high`."""

    median: float
    low: float
    high: float
    calls: int

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        median, low, high = np.quantile(times, [0.5, 0.1, 0.9]).tolist()
        return cls(median, low, high, len(times))

    def __str__(self) -> str:
        scale, unit = (1, "ms") if self.median >= 1 else (1e3, "µs")
        median, low, high = (f"{time * scale:.4g}" for time in (self.median, self.low, self.high))
        return f"{median} {unit} ({low}–{high}, {self.calls:,} calls)"


@dataclass(frozen=True)
class Roofline:
    """Measured limits: of arithmetic in the kernel's type, and of a copy about as large as its data."""

    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Profile:
    """`kernel` is the time of the compiled code, and `call` adds checks, allocation and the launch.

    On a simulator or the interpreter no compiled code runs on its hardware, so `kernel`, `roofline` and the rates are
    None. `flops` is None where the data decides it.
    """

    name: str
    hardware: str
    kernel: Timing | None
    call: Timing
    flops: int | None
    bytes: int
    roofline: Roofline | None

    @property
    def flops_per_second(self) -> float | None:
        return self._rate(self.flops)

    @property
    def bytes_per_second(self) -> float | None:
        return self._rate(self.bytes)

    @property
    def share_of_roofline(self) -> float | None:
        """The least time that the limits allow, over the kernel's."""
        return max(self._shares().values(), default=None)

    def _rate(self, amount: int | None) -> float | None:
        return amount / max(self.kernel.median, 1e-6) * 1e3 if self.kernel and amount is not None else None

    def _shares(self) -> dict[str, float]:
        if not self.roofline or self.flops_per_second is None or self.bytes_per_second is None:
            return {}
        return {
            "memory": self.bytes_per_second / self.roofline.bytes_per_second,
            "arithmetic": self.flops_per_second / self.roofline.flops_per_second,
        }

    def to_dict(self) -> dict[str, Any]:
        derived = ("flops_per_second", "bytes_per_second", "share_of_roofline")
        return asdict(self) | {name: getattr(self, name) for name in derived}

    def __str__(self) -> str:
        return "\n".join([f"{self.name}, {self.hardware}", *(f"  {name:<12}{text}" for name, text in self._rows())])

    def _rows(self) -> Iterator[tuple[str, str]]:
        if self.kernel:
            yield from (("kernel", str(self.kernel)), ("whole call", str(self.call)))
        else:
            yield "imitation", f"{self.call} on the CPU, which says nothing of compiled code or of a GPU"
        roof = self.roofline
        for name, amount, unit, limit in (
            ("arithmetic", self.flops, "FLOP", roof and roof.flops_per_second),
            ("memory", self.bytes, "B", roof and roof.bytes_per_second),
        ):
            text = "depends on the data; pass `flops=`" if amount is None else f"{amount:,} {unit}"
            rate = self._rate(amount)
            yield name, text + (f", at {rate / 1e9:.4g} of {limit / 1e9:.4g} G{unit}/s" if rate and limit else "")
        if shares := self._shares():
            yield "roofline", f"{self.share_of_roofline:.0%} of the limit of {max(shares, key=shares.__getitem__)}"

    def draw(self, path: str | os.PathLike[str] | None = None) -> Any:
        """The roofline with this kernel under it, as a matplotlib figure. It is also saved, if a path is given."""
        if not self.kernel or not self.roofline:
            raise DeviceError(f"there is no roofline for {self.hardware}", "Profile on the hardware itself.")
        if self.flops == 0:
            raise ArgumentError(f"{self.name} does no arithmetic, so it has no place under a roofline")
        if not self.flops or not self.bytes:
            raise ArgumentError(f"{self.name} has no count of operations or of bytes", "Pass `flops=` or `bytes=`.")
        try:
            figure = import_module("matplotlib.figure").Figure(figsize=(6.4, 4), layout="constrained")
        except ImportError:
            raise ArgumentError("drawing needs matplotlib", "Install it with `pip install matplotlib`.") from None
        peak, bandwidth = self.roofline.flops_per_second / 1e9, self.roofline.bytes_per_second / 1e9
        intensity, ridge = self.flops / self.bytes, peak / bandwidth
        corners = np.array([min(intensity, ridge) / 8, ridge, max(intensity, ridge) * 8])
        axes = figure.subplots()
        roof = f"measured limits: {peak:.0f} GFLOP/s and {bandwidth:.0f} GB/s"
        axes.loglog(corners, np.minimum(peak, corners * bandwidth), color="black", label=roof)
        labels = f"kernel: {self.share_of_roofline:.0%} of the roofline", "whole call"
        for timing, marker, label in zip((self.kernel, self.call), "ox", labels, strict=True):
            rate, best, worst = (self.flops / max(ms, 1e-6) / 1e6 for ms in (timing.median, timing.low, timing.high))
            axes.errorbar(intensity, rate, [[rate - worst], [best - rate]], fmt=marker, capsize=3, label=label)
        axes.set(xlabel="FLOP for each byte", ylabel="GFLOP/s")
        axes.set_title(f"{self.name}, {self.hardware}", fontsize=10)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        if path is not None:
            try:
                figure.savefig(path)
            except (OSError, ValueError) as error:
                raise ArgumentError(f"cannot write {path}: {error}") from None
        return figure
