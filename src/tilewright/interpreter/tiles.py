"""What the arithmetic tile operations compute, from operands that have been read."""

from __future__ import annotations

import numpy as np

from tilewright.interpreter.memory import poisoned
from tilewright.ir import build
from tilewright.ir.operators import Array, Op, convert
from tilewright.ir.statements import Gemm, Reduce


def product(gemm: Gemm, a: Array, b: Array, old: Array | None, live: tuple[int, ...] | None) -> Array:
    result = gemm.c.buffer.dtype
    a, b = (
        convert(convert(values, region.buffer.dtype, gemm.dtype), gemm.dtype, result.working)
        for values, region in ((a, gemm.a), (b, gemm.b))
    )
    total = a @ b if old is None else convert(old, result, result.working) + a @ b
    if live is not None:
        kept, total = total, poisoned(total.shape, result.working)
        total[: live[0], : live[1]] = kept[: live[0], : live[1]]
    return convert(total, result.working, result)


def reduction(reduce: Reduce, source: Array, old: Array | None) -> Array:
    result = reduce.target.buffer.dtype
    values = convert(source, reduce.source.buffer.dtype, result)
    if old is not None:
        values = np.concatenate([values, old[..., None]], axis=-1)
    extremes = {Op.MAX: np.maximum, Op.MIN: np.minimum} if reduce.propagate_nan else {Op.MAX: np.fmax, Op.MIN: np.fmin}
    combine = extremes.get(reduce.op, np.add)
    start, working = build.reduction_identity(reduce.op, result).value, result.working.numpy
    return convert(combine.reduce(values, -1, working, initial=start), result.working, result)
