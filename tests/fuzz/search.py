"""Compares random programs on some targets with the interpreter, and shrinks a failure to a short script.

cd tests && python -m fuzz.search --seeds 0 5000 cpu:avx2 sim:sm_80
"""

import argparse
import gc
import multiprocessing
import runpy
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

from fuzz.programs import generate
from fuzz.tensors import differences

import tilewright as tw

SAME, INVALID = "the same result", "an invalid program"
_PLAINEST = {
    "schedule": {},
    "dynamic": "",
    "threads": 128,
    "dtype": "float32",
    "grid": "plain",
    "twice": False,
    "safe": 0,
    "poisoned": False,
    "aliased": False,
    "shared_bytes": None,
}
_MOST_SECONDS = 120


def outcomes(program, targets):
    """What each target gives: SAME or a fault. If the interpreter refuses the program, all give INVALID."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text(program.script())
        try:
            run = runpy.run_path(str(path))["run"]
            expected = run("interpret")
        except tw.Error as error:
            return dict.fromkeys(targets, f"{INVALID}: {error.problem}")
        return {target: _outcome(run, target, expected) for target in targets}


def _outcome(run, target, expected):
    try:
        wrong = differences(run(target), expected)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return f"a wrong result: in {', '.join(wrong)}" if wrong else SAME


class Isolated:
    """`outcomes` in another process, so that a stray access or a hang is an outcome too."""

    def __init__(self):
        self._pool = None

    def __call__(self, program, targets):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(_outcomes_in_time, program, targets).result()
        except BrokenProcessPool:
            self._pool = None
        if len(targets) == 1:
            return {targets[0]: "a crash or a hang"}
        return {target: self(program, [target])[target] for target in targets}


def _outcomes_in_time(program, targets):
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)  # Its signal ends the process, even inside native code.
    return outcomes(program, targets)


def _kind(outcome):
    return outcome.partition(":")[0]


def shrink(program, target, fault, judge=outcomes):
    """Simplify for as long as the same kind of fault remains."""
    position, has_shrunk = 0, False
    while True:
        candidates = list(_simplifications(program))
        if position >= len(candidates):
            if not has_shrunk:
                return program
            position, has_shrunk = 0, False
        elif _kind(judge(candidates[position], [target])[target]) == _kind(fault):
            program, has_shrunk = candidates[position], True
        else:
            position += 1


def _simplifications(program):
    yield from (replace(program, steps=steps) for steps in _with_less(program.steps))
    if program.layouts:
        yield replace(program, layouts={})
    plainest = _PLAINEST | {size: min(program.settings[size], program.settings["b" + size]) for size in "mnk"}
    for name, value in plainest.items():
        if program.settings[name] != value:
            yield replace(program, settings=program.settings | {name: value})


def _with_less(steps):
    for position, step in enumerate(steps):
        before, after = steps[:position], steps[position + 1 :]
        yield (*before, *after)
        if step.body:
            if not any(line.strip() in ("break", "continue") for line in step.lines()):
                yield (*before, *step.body, *after)
            yield from ((*before, replace(step, body=body), *after) for body in _with_less(step.body) if body)


def failing_script(program, target, fault):
    check = f"from fuzz.tensors import differences\nassert not differences(run({target!r}), run('interpret'))\n"
    return f"# On {target} this gives {fault}\n{program.script()}\n\n{check}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", help='each a target, or "exported" for a call from C')
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "STOP"))
    parser.add_argument("--folder", type=Path, default=Path(), help="where the failing scripts go")
    parser.add_argument("--whole", action="store_true", help="do not shrink them")
    tw.disable_cache()
    gc.set_threshold(100_000)  # Collecting is otherwise a good part of the time.
    options, judge, tally = parser.parse_args(), Isolated(), Counter()
    for seed in range(*options.seeds):
        print(f"seed {seed}", end="\r", file=sys.stderr)
        program = generate(seed)
        found = judge(program, options.targets)
        tally.update((target, _kind(outcome)) for target, outcome in found.items())
        for fault, target in {fault: target for target, fault in found.items() if fault != SAME}.items():
            print(f"Seed {seed} on {target} gives {fault}", flush=True)
            shown = program if options.whole or _kind(fault) == INVALID else shrink(program, target, fault, judge)
            (options.folder / f"failure_{seed}.py").write_text(failing_script(shown, target, fault))
    for (target, kind), count in sorted(tally.items()):
        print(f"{target}: {count} gave {kind}")
    sys.exit(any(kind != SAME for _, kind in tally))


if __name__ == "__main__":
    main()
