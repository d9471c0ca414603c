"""What a user pays besides the kernel's own time: importing, compiling, calling and scratch memory.

python benchmarks/overheads.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import in_rounds  # isort: skip

import numpy as np

import tilewright as tw
import tilewright.language as T

EXAMPLES = Path(__file__).parent.parent / "examples"

START_UP = """
import sys, time
start = time.perf_counter()
import tilewright
imported = time.perf_counter()
from quickstart import matmul_relu, np
a = np.ones((1024, 1024), np.float16)
ready = time.perf_counter()
kernel = {}
traced = time.perf_counter()
kernel.get_binary()
loaded = time.perf_counter()
c = kernel(a, a)
called = time.perf_counter()
assert (c == 1024).all() and "torch" not in sys.modules
print(imported - start, traced - ready, loaded - ready, called - ready)
"""

SCRATCH = """
from pathlib import Path
from quickstart import matmul_relu, np, tw
def resident():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
m, n, k = {sizes}
kernel = tw.compile(matmul_relu.get_tir(m, n, k), target="cpu")
a, b, c = np.ones((m, k), np.float16), np.ones((k, n), np.float16), np.ones((m, n), np.float16)
Path("/proc/self/clear_refs").write_text("5")
before = resident()
kernel(a, b, c)
print(resident() - before)
assert (c == k).all()
"""

BATCH = """
import time
from quickstart import matmul_relu, tw
tw.disable_cache()
def timed(compile_them, first):
    start = time.perf_counter()
    compile_them(matmul_relu.get_tir(size, 64, 64) for size in range(first, first + 30))
    print(time.perf_counter() - start)
timed(lambda programs: [tw.compile(program, target="cpu") for program in programs], 129)
for first in (159, 189):
    timed(tw.compile_all, first)
"""


def in_a_new_process(script, **settings):
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=EXAMPLES, env=os.environ | settings)
    return [float(word) for word in printed.split()]


def start_up(kernel, folders):
    times = (in_a_new_process(START_UP.format(kernel), TILEWRIGHT_CACHE_DIR=folder) for folder in folders)
    return map(statistics.median, zip(*times, strict=True))


def start_up_rows(folder, count=9):
    factory, folders = "matmul_relu(1024, 1024, 1024)", [f"{folder}/{number}" for number in range(count)]
    importing, _, _, compiling = start_up(factory, folders)
    print(f"| `import tilewright`, NumPy included | {importing:.2f} s | 0.3 s |")
    print(f"| The quickstart's first call: tracing, loading LLVM, compiling, running | {compiling:.2f} s | 0.5 s |")
    _, tracing, loading, _ = start_up(factory, folders)
    measured = f"{loading * 1e3:.0f} ms, of which {tracing * 1e3:.0f} is tracing"
    print(f"| The same kernel made ready from the disk cache, in a new process | {measured} | 30 ms |")
    saved = f"{folder}/quickstart.twk"
    in_a_new_process(f"from quickstart import *; {factory}.save({saved!r})", TILEWRIGHT_CACHE_DIR=folders[0])
    _, _, loading, _ = start_up(f"tilewright.load({saved!r})", folders)
    print(f"| The same from `tw.load` | {loading * 1e3:.0f} ms | |")


@T.prim_func
def add(A: T.Tensor(64), B: T.Tensor(64), C: T.Tensor(64)):
    with T.Kernel(1):
        for i in T.Parallel(64):
            C[i] = A[i] + B[i]


@tw.jit
def eager_add(A, B, C, block=64, dtype=T.float32):
    N = T.const("N")
    A: T.Tensor(N, dtype)
    B: T.Tensor(N, dtype)
    C: T.Tensor(N, dtype)
    with T.Kernel(T.ceildiv(N, block)) as b:
        for i in T.Parallel(block):
            C[b * block + i] = A[b * block + i] + B[b * block + i]


def call_rows(library):
    kernel, a, b, c = (
        tw.compile(add),
        library.ones(64, dtype=library.float32),
        *library.ones((2, 64), dtype=library.float32),
    )
    kernel(a, b, c)
    assert (c == 2).all()
    ours, theirs = in_rounds([lambda: kernel(a, b, c), lambda: library.add(a, b, out=c)], slice_seconds=0.1, batch=1000)
    measured = f"{ours * 1e6:.2f} µs, {ours / theirs:.2f}× `{library.__name__}.add(out=)`"
    print(f"| A checked call, three {library.__name__} arrays of 64 | {measured} | 1.5× |")
    calls = [lambda: kernel(a, b, c), lambda: eager_add(a, b, c), lambda: eager_add(a, b, c, block=32, dtype="float32")]
    own, *eager = in_rounds(calls, slice_seconds=0.1, batch=1000)
    measured = "; ".join(f"{(time - own) * 1e6:.2f} µs more" for time in eager)
    print(f"| The same through an eager `@tw.jit` function; with two keywords | {measured} | 5 µs more |")


def operator_rows(torch):
    import tilewright.torch as twt

    x, w, heads, image, filters = (
        torch.ones(shape, requires_grad=True) for shape in [(8, 8), 8, (1, 1, 8, 8), (1, 4, 4, 8), (1, 1, 8, 8)]
    )
    labels = torch.zeros(8, dtype=torch.int64)
    cases = {"matmul": (x, x), "conv2d": (image, filters), "layer_norm": (x, w, w), "rms_norm": (x, w)}
    cases |= {"softmax": (x,), "cross_entropy": (x, labels), "attention": (heads,) * 3}
    for name, args in cases.items():
        plain = [arg.detach() for arg in args]
        calls = [partial(getattr(module, name), *given) for given in (plain, args) for module in (tw.ops, twt)]
        assert all(torch.equal(call(), calls[0]()) for call in calls)
        own, ours, own_recorded, recorded = in_rounds(calls, slice_seconds=0.05, batch=100, pause=False)
        measured = (
            f"{(ours - own) * 1e6:+.1f} µs on {own * 1e6:.1f}; "
            f"{(recorded - own_recorded) * 1e6:+.1f} µs on {own_recorded * 1e6:.1f}"
        )
        print(
            f"| `tilewright.torch.{name}` over `ops`; with arguments that require gradients | {measured} | 5 µs more |"
        )


def after_pytorch_row(torch):
    """The operator touches little memory, so that the figure shows a contest for the cores and not for their caches."""
    sys.path.insert(0, str(EXAMPLES))
    from quickstart import matmul_relu

    kernel = tw.compile(matmul_relu.get_tir(384, 384, 384, dtype=T.float32))
    (a, c), x = torch.ones(2, 384, 384), torch.ones(1 << 16)

    def seconds(before):
        before()
        start = time.perf_counter()
        kernel(a, a, c)
        return time.perf_counter() - start

    preludes = (lambda: kernel(a, a, c), lambda: torch.add(x, 0, out=x))
    turns = [[statistics.median(seconds(before) for _ in range(100)) for before in preludes] for _ in range(9)]
    assert (c == 384).all()
    alone, after = map(statistics.median, zip(*turns, strict=True))
    measured = f"{after * 1e6:.0f} µs against {alone * 1e6:.0f}: {after / alone - 1:+.0%}"
    print(f"| A threaded 384³ product straight after a threaded PyTorch operator | {measured} | +10% |")


def main():
    print("| Cost | Measured | Goal, at most |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        start_up_rows(folder)
    alone, cold, warm = in_a_new_process(BATCH)
    measured = f"{alone:.1f} s; {cold:.1f} s, or {warm:.1f} s once its worker has started"
    print(f"| Thirty small matmuls compiled one by one; by `tw.compile_all` | {measured} | |")
    for m, n, k in [(1024, 1024, 1024), (4096, 4096, 4096), (256, 256, 32768)] * (sys.platform == "linux"):
        (grown,) = in_a_new_process(SCRATCH.format(sizes=(m, n, k)))
        goal = f"{4 * (m * k + k * n) / 2**20:.0f} MiB + a few a thread"
        print(f"| Scratch memory, {m}×{n}×{k} in float16 | {grown / 2**20:.0f} MiB | {goal} |")
    call_rows(np)
    try:
        import torch
    except ImportError:
        return
    call_rows(torch)
    operator_rows(torch)
    after_pytorch_row(torch)


if __name__ == "__main__":
    main()
