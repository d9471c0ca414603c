"""Where a kernel runs, and the name of the hardware there. Times are comparable only under one name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from tilewright.config import defaults
from tilewright.runtime.arrays import first_place
from tilewright.runtime.cpu.identity import this_cpu
from tilewright.runtime.cpu.threads import thread_count
from tilewright.runtime.gpu.driver import Gpu
from tilewright.runtime.gpu.places import VENDORS, Place, current_gpu, gpu_at


def is_imitation(target: str) -> bool:
    """Whether a time is that of NumPy acting the kernel out, and says nothing of the kernel's speed."""
    return target.startswith(("sim", "interpret"))


class Site(NamedTuple):
    """A target, and the number of a GPU unless the current one is meant. It may describe another machine."""

    target: str
    number: int | None = None

    @classmethod
    def of(cls, target: str | None, tensors: Sequence[object]) -> Self:
        place = first_place(tensors)
        if place and (target or place.vendor).startswith(place.vendor):
            return cls(target or place.vendor, place.number)
        return cls(target or (None if tensors else defaults.target()) or "cpu")

    def gpu(self) -> Gpu | None:
        if (vendor := self.target.partition(":")[0]) not in VENDORS:
            return None
        return current_gpu(vendor) if self.number is None else gpu_at(Place(vendor, self.number))

    def hardware(self) -> str:
        if gpu := self.gpu():
            target = self.target if ":" in self.target else f"{gpu.vendor}:{gpu.architecture.name}"
            return f"{target} on {gpu.properties.name}, {gpu.properties.multiprocessors} multiprocessors"
        if is_imitation(self.target):
            return f"{self.target} on {_cpu()}"
        target, threads = f"cpu:{this_cpu().best}" if self.target == "cpu" else self.target, thread_count()
        return f"{target} on {_cpu()}, {threads} thread{'s' if threads > 1 else ''}"


@cache
def _cpu() -> str:
    """A virtual machine may hide the model, so the microarchitecture is named too."""
    try:
        model = re.search(r"^model name\s*:(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        model = None
    family = this_cpu().machine.cpu
    return f"{' '.join(model[1].split())} ({family})" if model else family
