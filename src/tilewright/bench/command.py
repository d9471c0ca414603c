"""Runs the comparison and writes its results."""

from __future__ import annotations

import json
import os
import platform
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from tilewright.bench import output
from tilewright.bench.case import optional, run
from tilewright.bench.cases import chosen_cases, limit
from tilewright.errors import ArgumentError
from tilewright.runtime.threads import thread_count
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
    print(f"{machine}; {', '.join(map(' '.join, versions.items()))}\n\n{output.HEADER}", flush=True)
    results = []
    try:
        for case in tqdm(chosen, unit="case", leave=False, disable=None):
            results.append(run(case, limit, options.rounds, 0.04))
            tqdm.write(output.row(results[-1]))
    finally:  # What was measured before an interruption is kept.
        print("", *output.summary(results), sep="\n")
        if options.json:
            document = {"machine": machine, "versions": versions, "results": list(map(asdict, results))}
            Path(options.json).write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        if options.chart and results:
            output.draw(results, machine, options.chart)


def restart_if_openblas_is_held_back() -> None:
    """OpenBLAS reads these settings as NumPy is imported, which has already happened."""
    if [name for name in _SLOWING_OPENBLAS if os.environ.pop(name, None) is not None]:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
