"""What the backend did with each graph."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple


class Launch(NamedTuple):
    """A call of a kernel, and the operators that are fused in it."""

    kind: str
    operators: tuple[str, ...]


class Fallback(NamedTuple):
    operator: str
    reason: str


@dataclass
class GraphReport:
    """`kind` is "inference", "forward" or "backward". `programs` counts the distinct kernels that were generated."""

    kind: str
    launches: list[Launch] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    programs: int = 0
    constants: int = 0

    def __str__(self) -> str:
        counts = (
            f"{len(self.launches)} launches, {self.programs} generated kernels, {len(self.fallbacks)} left to PyTorch"
        )
        lines = [f"{self.kind} graph: {counts}" + f", {self.constants} frozen values" * bool(self.constants)]
        lines += (f"  {n} × {kind}: {', '.join(fused)}" for (kind, fused), n in Counter(self.launches).items())
        lines += (f"  {n} × {name} in PyTorch: {reason}" for (name, reason), n in Counter(self.fallbacks).items())
        return "\n".join(lines)


reports = deque[GraphReport](maxlen=256)
"""Those of the latest graphs, oldest first."""
