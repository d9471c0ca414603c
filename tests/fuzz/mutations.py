"""Damages random programs, a word at a time. The compiler must still answer with a result or a `tw.Error`.

cd tests && python -m fuzz.mutations --seeds 0 1000 cpu
"""

import argparse
import random
import re
import runpy
import tempfile
import traceback
from pathlib import Path

from fuzz.programs import generate

import tilewright as tw

_WORD = re.compile(r"T\.\w+|\w+|[-+*/%<>]+")
_STRANGERS = """0 -1 1.5 True None 'x' [] () 2**31 2**70 10**6 float('nan') bm A Table T.float64 T.int4 T.bool
/ // ** << & T.exp T.copy T.Parallel T.serial T.alloc_local T.get_thread_binding()"""


def mutated(seed):
    """A script whose kernel has had a word or two replaced."""
    pick, script = random.Random(seed), generate(seed).script()
    for _ in range(pick.choice([1, 1, 2])):
        words = list(_WORD.finditer(script, script.index("\n", script.index("def kernel")), script.index("def run")))
        word, other = pick.choice(words), pick.choice([pick.choice(words)[0], pick.choice(_STRANGERS.split())])
        script = script[: word.start()] + other + script[word.end() :]
    return script


def crash(seed, target):
    """The traceback of an error that is not one of ours, or None."""
    script = mutated(seed)
    try:
        compile(script, "", "exec")
    except SyntaxError:
        return None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text(script)
        try:
            found = runpy.run_path(str(path))
            tw.compile(found["kernel"], target=target, schedule=tw.Schedule(**found["schedule"])).explain()
        except tw.Error as error:
            return str(error) if "internal error" in str(error) else None
        except Exception:
            return traceback.format_exc()
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "STOP"))
    options = parser.parse_args()
    for seed in range(*options.seeds):
        for target in options.targets:
            if found := crash(seed, target):
                print(f"Seed {seed} on {target}:\n{found}", flush=True)
