"""Damages random programs. The compiler must still answer with a result, or a `tw.Error` at a line of the program.

cd tests && python -m fuzz.mutations --seeds 0 1000 cpu cuda:sm_80 hip:gfx942
"""

import argparse
import ast
import random
import re
import runpy
import tempfile
import traceback
from pathlib import Path

from fuzz.programs import generate

import tilewright as tw

_WORD = re.compile(r"T\.\w+|\w+|[-+*/%<>]+")
_STRANGERS = """0 -1 1.5 True None 'x' [] () 2**31 2**70 10**6 float('nan') T.float64 T.int4 T.bool T.float16x2
/ // ** << & T.exp T.copy T.Parallel T.serial T.alloc_local T.get_thread_binding()"""
_INTRUDERS = "break;continue;return;T.sync_grid();T.sync_threads();T.thread_return();T.loop_break()"
_KEYWORDS = ["dim=7", "clear=False", "dtype='int8'", "threads=3", "transpose_A=True", "return_prev=True", "unknown=1"]


def _replace_a_word(kernel, pick):
    text = "\n".join(map(ast.unparse, kernel.body))
    words = list(_WORD.finditer(text))
    word, other = pick.choice(words), pick.choice([pick.choice(words)[0], pick.choice(_STRANGERS.split())])
    kernel.body = ast.parse(text[: word.start()] + other + text[word.end() :]).body


def _some_place(kernel, pick):
    """A block, and the position of one of its statements."""
    blocks = (getattr(node, part, None) for node in ast.walk(kernel) for part in ("body", "orelse"))
    return pick.choice([(block, n) for block in blocks if isinstance(block, list) for n in range(len(block))])


def _delete(kernel, pick):
    block, n = _some_place(kernel, pick)
    block[n] = ast.Pass()


def _move(kernel, pick):
    block, n = _some_place(kernel, pick)
    stmt, block[n] = block[n], ast.Pass()
    block, n = _some_place(kernel, pick)
    block.insert(n, stmt)


def _swap(kernel, pick):
    block, n = _some_place(kernel, pick)
    block[n - 1], block[n] = block[n], block[n - 1]


def _reindent(kernel, pick):
    """A compound statement loses its last statement to the block around it, or gains the one that follows it."""
    block, n = _some_place(kernel, pick)
    if hasattr(block[n], "body"):
        block.insert(n + 1, block[n].body[-1])
        block[n].body[-1] = ast.Pass()
    elif n and hasattr(block[n - 1], "body"):
        block[n - 1].body.append(block.pop(n))


def _intrude(kernel, pick):
    block, n = _some_place(kernel, pick)
    block.insert(n, pick.choice(ast.parse(_INTRUDERS).body))


def _miscall(kernel, pick):
    if calls := [node for stmt in kernel.body for node in ast.walk(stmt) if isinstance(node, ast.Call) and node.args]:
        call, extra = pick.choice(calls), ast.parse(f"f({pick.choice(_KEYWORDS)})", mode="eval").body.keywords
        call.args = pick.choice([call.args, call.args[:-1], call.args[::-1], [*call.args, call.args[0]]])
        call.keywords += extra * pick.randrange(2)


_DAMAGES = [_replace_a_word, _replace_a_word, _replace_a_word, _delete, _move, _swap, _reindent, _intrude, _miscall]


def mutated(seed):
    """A script whose kernel has been damaged once or twice, or None if that left no valid Python."""
    pick, module = random.Random(seed), ast.parse(generate(seed).script())
    kernel = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "kernel")
    try:
        for damage in pick.choices(_DAMAGES, k=pick.choice([1, 1, 2])):
            damage(kernel, pick)
        compile(script := ast.unparse(module), "", "exec")
    except SyntaxError:
        return None
    return script


def crash(seed, target):
    """The traceback of an error that is not one of ours, or that does not point at the program; or None."""
    if (script := mutated(seed)) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text(script)
        try:
            found = runpy.run_path(str(path))
            tw.compile(found["kernel"], target=target, schedule=tw.Schedule(**found["schedule"])).explain()
        except tw.Error as error:
            is_placed = error.location and error.location.file == str(path)
            return None if is_placed and not _is_our_slip(error) else traceback.format_exc()
        except Exception:
            return traceback.format_exc()
    return None


def _is_our_slip(error):
    """Python's own errors are fair where the program's line raised them, or the compiler meant to."""
    frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    is_inside = frames and Path(frames[-1].filename).is_relative_to(Path(tw.__file__).parent)
    return "internal error" in error.problem or (is_inside and not frames[-1].line.startswith("raise "))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "STOP"))
    options = parser.parse_args()
    for seed in range(*options.seeds):
        for target in options.targets:
            if found := crash(seed, target):
                print(f"Seed {seed} on {target}:\n{found}", flush=True)
