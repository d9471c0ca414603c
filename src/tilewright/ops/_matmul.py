"""Matrix products, batched, with a bias and an activation."""

import math
from typing import Any

import numpy as np

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import FLOATS, Call, Plan, dispatch
from tilewright.ops.functions import ACTIVATIONS, check_activation
from tilewright.ops.operands import Operand, Parameter, show


def matmul(
    a: Any, b: Any, *, bias: Any = None, activation: str | None = None, out: Any = None, target: str | None = None
) -> Any:
    """`activation(a @ b + bias)`, with NumPy's rules for vectors and batches. `bias` has an entry for each column.

    int8 operands give int32, and take an int32 bias.
    """
    return dispatch("matmul", _plan, (a, b, bias), (activation,), out, target)


def program(
    a: Parameter,
    b: Parameter,
    bias: Parameter | None,
    c: Parameter,
    activation: str | None,
    tile: tiles.Tile,
    is_short: bool,
) -> Any:
    """With `is_short`, one tile spans all the rows."""
    accumulator = "int32" if a.dtype == "int8" else "float32"

    @T.prim_func
    def matmul(A: a.type, B: b.type, Bias: (bias or c).type, C: c.type):
        *batch, m, n = C.shape
        row_blocks = 1 if is_short else T.ceildiv(m, tile.rows)
        with T.Kernel(T.ceildiv(n, tile.columns), row_blocks, math.prod(batch), threads=tile.threads) as (bx, by, bz):
            a_tile = T.alloc_shared((tile.rows, tile.depth), a.dtype)
            b_tile = T.alloc_shared((tile.depth, tile.columns), a.dtype)
            acc = T.alloc_fragment((tile.rows, tile.columns), accumulator)
            at, row, column = T.index_to_coordinates(bz, batch), by * tile.rows, bx * tile.columns

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(A.shape[-1], tile.depth), num_stages=tile.stages):
                T.copy(A[(*a.broadcast(at), row, k * tile.depth)], a_tile)
                T.copy(B[(*b.broadcast(at), k * tile.depth, column)], b_tile)
                T.gemm(a_tile, b_tile, acc)
            if bias or activation:
                for i, j in T.Parallel(tile.rows, tile.columns):
                    acc[i, j] = ACTIVATIONS[activation](acc[i, j] + Bias[column + j] if bias else acc[i, j])
            T.copy(acc, C[(*at, row, column)])

    return matmul


def _plan(call: Call, activation: str | None) -> Plan:
    a, b, bias = call.inputs("a b bias?", (*FLOATS, "int8"), any_dtype="bias")
    check_activation(call, activation)
    shapes = f"`a` is {show(a.shape)} and `b` is {show(b.shape)}"
    if not a.shape or not b.shape:
        raise call.error(shapes, "Each needs at least one axis.")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    m, k, n = math.prod(rows), a.shape[-1], math.prod(columns)
    if b.shape[-1 - len(columns)] != k:
        raise call.error(f"the inner sizes differ: {shapes}")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise call.error(f"the batch axes do not broadcast: {shapes}") from None
    dtype = "int32" if a.dtype == "int8" else a.dtype
    if a.dtype == "int8" and activation not in (None, "relu"):
        raise call.error(f"{activation} has no meaning for an int32 result", 'Use "relu" or None.')
    if bias and bias.dtype != dtype:
        raise call.error(f"`bias` is {bias.dtype}, and the result is {dtype}")
    call.require(bias, (n,), "one entry for each column of `b`")
    (c,) = call.outputs(dtype, out=(*batch, *rows, *columns))

    count = math.prod(batch)
    if math.prod(b.shape[:-2]) == 1 and a.can_view((count * m, k)) and c.can_view((count * m, n)):
        return plan_gemm(call, a.reshaped(count * m, k), b.reshaped(k, n), bias, c.reshaped(count * m, n), activation)
    a, b = (
        x.reshaped(*(1,) * (len(batch) - len(x.shape[:-2])), *x.shape[:-2], *last)
        for x, last in ((a, (m, k)), (b, (k, n)))
    )
    return plan_gemm(call, a, b, bias, c.reshaped(*batch, m, n), activation)


def plan_gemm(call: Call, a: Operand, b: Operand, bias: Operand | None, c: Operand, activation: str | None) -> Plan:
    """For matrices of one rank."""
    a, b, c, bias = (
        a.contiguous_along(-1, -2),
        b.contiguous_along(-1, -2),
        c.contiguous_along(-1),
        bias and bias.contiguous(),
    )
    *batch, m, n = c.shape

    def batch_names(x: Operand) -> list[str | None]:
        return [f"batch{axis}" if x.shape[axis] == size else None for axis, size in enumerate(batch)]

    right = b.declared(batch_names(b))
    tile = tiles.matmul(call.gpu, math.prod(batch), m, n, a.shape[-1], a.element_bytes, right.is_transposed())
    tile = call.tile(tile, "rows columns depth")
    left, result = (x.declared([*batch_names(x), "m"]) for x in (a, c))
    kernel = call.kernel(program, left, right, bias and bias.declared(), result, activation, tile, m <= tile.rows)
    return call.plan(kernel, [a, b, bias, c])
