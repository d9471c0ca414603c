"""What the tests of GPU code share."""

import re
from unittest import mock

from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.gpu import simulated


def product(
    m, n, k, tile=(64, 64, 32), dtypes=("float16",) * 2, total="float32", flips=(False, False), threads=128, stages=3
):
    """With one launch and two tiles, as the quickstart has."""
    rows, columns, depth = tile

    def turned(pair, side):
        return pair[:: -1 if flips[side] else 1]

    @T.prim_func
    def product(
        A: T.Tensor(turned((m, k), 0), dtypes[0]), B: T.Tensor(turned((k, n), 1), dtypes[1]), C: T.Tensor((m, n), total)
    ):
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=threads) as (bx, by):
            a = T.alloc_shared(turned((rows, depth), 0), dtypes[0])
            b = T.alloc_shared(turned((depth, columns), 1), dtypes[1])
            acc = T.alloc_fragment((rows, columns), "int32" if "int" in total else "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=stages):
                T.copy(A[turned((by * rows, step * depth), 0)], a)
                T.copy(B[turned((step * depth, bx * columns), 1)], b)
                T.gemm(a, b, acc, *flips)
            T.copy(acc, C[by * rows, bx * columns])

    return product


def simulate(kernel, *args):
    """A call's result, and the simulator's statistics for its last launch."""
    found = []

    def watched(module):
        launch = module.launch
        return mock.patch.object(module, "launch", lambda *given, **options: found.append(launch(*given, **options)))

    with watched(simulated), watched(simulated.amdgcn_run):
        return kernel(*args), found[-1]


def check(target, sizes, *, schedule=None, **options):
    """Run a product, and give the kernel and its statistics."""
    (m, n, k), dtypes = sizes, options.get("dtypes", ("float16",) * 2)
    kernel = tw.compile(product(m, n, k, **options), -1, target=target, schedule=schedule)
    a, b = (abs(x) if "uint" in t else x for x, t in zip((whole((m, k)), whole((k, n), seed=1)), dtypes, strict=True))
    sides = zip((a, b), dtypes, options.get("flips", (False, False)), strict=True)
    c, statistics = simulate(
        kernel, *((x.T if flip else x).astype(t.replace("tfloat", "float"), order="C") for x, t, flip in sides)
    )
    assert_same(c, (a @ b).astype(c.dtype))
    return kernel, statistics


def executed(statistics, pattern):
    """How often warps ran the instructions whose names match."""
    return sum(count for name, count in statistics.executed_by_opcode.items() if re.match(pattern, name))


def remarks(kernel: tw.JITKernel, kind):
    report = kernel.explain().to_dict()
    return [remark["text"] for remark in (*report["remarks"], *report["warnings"]) if remark["kind"] == kind]


def figures(kernel: tw.JITKernel):
    (launch,) = kernel.explain().to_dict()["launches"]
    return launch
