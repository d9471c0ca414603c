"""Math functions of arrays that fit the cache, on one thread, against NumPy's and PyTorch's.

python benchmarks/functions.py [--target cpu:avx2] [--dtype float64] [--quick] [function ...]
"""

import argparse
import time

from timing import in_rounds  # isort: skip

import numpy as np
import torch

import tilewright as tw
import tilewright.language as T

SIZE = 1 << 16
ANY_SIGN = ("exp", "exp2", "tanh", "erf", "sigmoid", "sin", "cos", "tan")
POSITIVE = ("log", "log2", "log10", "log1p", "rsqrt")
BINARY = ("pow", "fmod")


def elementwise(function, arity, dtype):
    array = T.Tensor((SIZE,), dtype)

    @T.prim_func
    def kernel(X: array, Y: array, Z: array):
        with T.Kernel(1):
            for i in T.Parallel(SIZE):
                Z[i] = function(*[X[i], Y[i]][:arity])

    return kernel


def row(name, options):
    x, y, z = 3 * torch.randn(3, SIZE, dtype=getattr(torch, options.dtype))
    tensors = [x if name in ANY_SIGN else x.abs_(), y][: 1 + (name in BINARY)]
    arrays, out = [tensor.numpy() for tensor in tensors], z.numpy()

    start = time.perf_counter()
    kernel = tw.compile(elementwise(getattr(T, name), len(tensors), options.dtype), target=options.target)
    kernel(x, y, z)
    compiling = time.perf_counter() - start
    torch.testing.assert_close(z, getattr(torch, name)(*tensors), atol=0, rtol=8 * torch.finfo(z.dtype).eps)

    rivals = [lambda: kernel(x, y, z), lambda: getattr(torch, name)(*tensors, out=z)]
    if hasattr(np, name):
        rivals.append(lambda: getattr(np, name)(*arrays, out=out))
    times = in_rounds(rivals, rounds=1 if options.quick else 7, slice_seconds=0.05)
    cells = [f"{seconds / SIZE * 1e9:.3f}" for seconds in times] + [""] * (3 - len(times))
    print(f"| `{name}` | {' | '.join(cells)} | {min(times[1:]) / times[0]:.1f} | {compiling:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=ANY_SIGN + POSITIVE + BINARY)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--quick", action="store_true", help="one turn each, not seven")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Function | Tilewright, ns an element | PyTorch | NumPy | Speed-up over the faster | Compile, s |")
    print("|---|---|---|---|---|---|")
    for name in options.functions:
        row(name, options)


if __name__ == "__main__":
    tw.disable_cache()  # Compiles are timed.
    main()
