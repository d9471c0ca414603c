"""Results as a table and as a chart."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from importlib import import_module

from tilewright.bench.case import Result

HEADER = "| Operator | Case | Time | Rate | Of the limit | Peer | Ratio (spread) |\n" + "|---" * 7 + "|"


def row(result: Result) -> str:
    time = f"{result.seconds * 1e3:.2f} ms" if result.seconds >= 1e-3 else f"{result.seconds * 1e6:.0f} µs"
    cells = [result.operator, result.name, time, f"{result.rate:.0f} {result.unit}", f"{result.share_of_limit:.0%}"]
    if result.ratio is None:
        return f"| {' | '.join(cells)} | none installed | |"
    cells += [str(result.peer), f"{result.ratio:.2f} ({result.lowest:.2f}–{result.highest:.2f})"]
    return f"| {' | '.join(cells)} |"


def _ratios(results: Sequence[Result]) -> dict[str, list[float]]:
    """By operator, with the peer named where it is not the same work."""
    groups: dict[str, list[float]] = {}
    for result in results:
        if result.ratio is not None:
            versus = (
                " against a copy"
                if "copy" in str(result.peer)
                else f" against {result.peer}" * (result.operator == "fft")
            )
            groups.setdefault(result.operator + versus, []).append(result.ratio)
    return groups


def summary(results: Sequence[Result]) -> Iterator[str]:
    for name, ratios in _ratios(results).items():
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            yield f"{name}: {mean:.2f} in geometric mean, from {min(ratios):.2f} to {max(ratios):.2f}"


def draw(results: Sequence[Result], title: str, path: str) -> None:
    groups = _ratios(results)
    figure = import_module("matplotlib.figure").Figure(figsize=(8, 1.3 + 0.34 * len(groups)), layout="constrained")
    axes = figure.subplots()
    means = [statistics.geometric_mean(ratios) for ratios in groups.values()]
    axes.barh([f"{name}: {mean:.2f}×" for name, mean in zip(groups, means, strict=True)], means, color="#9ecae1")
    for position, ratios in enumerate(groups.values()):
        axes.plot(ratios, [position] * len(ratios), ".", color="#08519c")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_title(title, fontsize=10)
    axes.set_xlabel("Speed over the fastest peer's (bars: geometric mean; dots: cases)")
    figure.savefig(path)
