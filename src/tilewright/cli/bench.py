"""`tilewright bench`: compares the operators with the fastest library on this machine, and writes the results."""

from __future__ import annotations

import json
import os
import platform
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from tqdm import tqdm

from tilewright.cli.cases import chosen_cases, limit
from tilewright.cli.comparison import Result, optional, run
from tilewright.errors import ArgumentError
from tilewright.runtime.cpu.threads import thread_count
from tilewright.targets.cpu.isa import best_instruction_set, host_machine

_SLOWING_OPENBLAS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def bench(options: Namespace) -> None:
    chosen = chosen_cases(options.operators, options.match, options.conv_shapes, options.conv_batch)
    if options.chart and not optional("matplotlib"):
        raise ArgumentError("--chart needs matplotlib", "Install it with `pip install matplotlib`.")
    if options.chart and Path(options.chart).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ArgumentError(f"--chart: expected a .svg, .png or .pdf file, got {options.chart}")
    for path in filter(None, (options.json, options.chart)):
        if not os.access(Path(path).parent, os.W_OK) or Path(path).is_dir():
            raise ArgumentError(f"cannot write {path}")

    machine = f"{thread_count()} threads of {host_machine().cpu} ({best_instruction_set().name}), {platform.system()}"
    versions = {
        name: module.__version__ for name in ("tilewright", "numpy", "torch", "scipy") if (module := optional(name))
    }
    print(f"{machine}; {', '.join(map(' '.join, versions.items()))}\n\n{HEADER}", flush=True)
    results = []
    try:
        for case in tqdm(chosen, unit="case", leave=False, disable=None):
            results.append(run(case, limit, options.rounds, 0.04))
            tqdm.write(row(results[-1]))
    finally:  # What was measured before an interruption is kept.
        print("", *summary(results), sep="\n")
        if options.json:
            document = {"machine": machine, "versions": versions, "results": list(map(asdict, results))}
            Path(options.json).write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        if options.chart and results:
            draw(results, machine, options.chart)


def restart_if_openblas_is_held_back() -> None:
    """OpenBLAS reads these settings as NumPy is imported, which has already happened."""
    if [name for name in _SLOWING_OPENBLAS if os.environ.pop(name, None) is not None]:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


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
                else (f" against {result.peer}" if result.operator == "fft" else "")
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
