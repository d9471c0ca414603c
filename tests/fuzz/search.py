"""Compares random programs on some targets with the interpreter, and shrinks a failure to a short script.

cd tests && python -m fuzz.search --seeds 0 5000 cpu:avx2 sim:sm_80
"""

import argparse
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from fuzz.programs import generate

_PLAINEST = {"schedule": {}, "dynamic": "", "threads": 128, "dtype": "float32"}


def fault(program, targets):
    """The first target that goes wrong and how, or None. The interpreter's own refusal is raised."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text(program.script())
        run = runpy.run_path(str(path))["run"]
        expected = run("interpret")
        for target in targets:
            try:
                if not all(map(np.array_equal, run(target), expected)):
                    return target, "a wrong result"
            except Exception as error:
                return target, f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
    return None


def shrink(program, target, problem):
    """Simplify for as long as the same kind of fault remains."""

    def fails_alike(candidate):
        try:
            found = fault(candidate, [target])
        except Exception:  # Taking a loop away may leave its counter undefined.
            return False
        return found is not None and found[1].split(":")[0] == problem.split(":")[0]

    while simpler := next(filter(fails_alike, _simplifications(program)), None):
        program = simpler
    return program


def _simplifications(program):
    yield from (replace(program, steps=steps) for steps in _with_less(program.steps))
    for name in program.layouts:
        yield replace(program, layouts={other: layout for other, layout in program.layouts.items() if other != name})
    plainest = _PLAINEST | {size: min(program.settings[size], program.settings["b" + size]) for size in "mnk"}
    for name, value in plainest.items():
        if program.settings[name] != value:
            yield replace(program, settings=program.settings | {name: value})


def _with_less(steps):
    for position, step in enumerate(steps):
        before, after = steps[:position], steps[position + 1 :]
        yield (*before, *after)
        if step.body:
            yield (*before, *step.body, *after)
            yield from ((*before, replace(step, body=body), *after) for body in _with_less(step.body) if body)


def failure(seed, targets, shrinking=True):
    """A script that shows what is wrong with this seed's program, or None."""
    program = generate(seed)
    if found := fault(program, targets):
        (target, problem), shown = found, shrink(program, *found) if shrinking else program
        check = f"for pair in zip(run({target!r}), run('interpret')):\n    np.testing.assert_array_equal(*pair)\n"
        return f"# Seed {seed} on {target} gives {problem}\n{shown.script()}\n\n{check}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "STOP"))
    parser.add_argument("--folder", type=Path, default=Path(), help="where the failing scripts go")
    parser.add_argument("--whole", action="store_true", help="do not shrink them")
    options, failures = parser.parse_args(), 0
    for seed in range(*options.seeds):
        print(f"seed {seed}", end="\r", file=sys.stderr)
        if script := failure(seed, options.targets, not options.whole):
            (options.folder / f"failure_{seed}.py").write_text(script)
            print(script.splitlines()[0], flush=True)
            failures += 1
    print(f"{failures} of {len(range(*options.seeds))} programs failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
