"""Matrix products, batched, with a bias and an activation."""

import math
from typing import Any

import numpy as np

import tilewright.language as T
from tilewright.ops import _packed_matmul, tiles
from tilewright.ops._pack import PackedWeight
from tilewright.ops.dispatch import FLOATS, Call, Plan, dispatch
from tilewright.ops.functions import check_activation
from tilewright.ops.gemm import activate, launch_gemm
from tilewright.ops.operands import Operand, Parameter, show

_LONG_K = 1024
"""What a tile is chosen for, where K is read at each call."""


def matmul(
    a: Any, b: Any, *, bias: Any = None, activation: str | None = None, out: Any = None, target: str | None = None
) -> Any:
    """`activation(a @ b + bias)`, with NumPy's rules for vectors and batches. `bias` has an entry for each column.

    A float32 `a` may have a `b` of float16 or bfloat16, and gives float32. int8 operands give int32. `bias` has the
    result's dtype. `b` may come from `pack`.
    """
    if type(b) is PackedWeight:
        options = activation, b.shape, b._encoding
        return dispatch("matmul", _packed_matmul.plan, (a, *b.arrays_for(a), bias), options, out, target)
    return dispatch("matmul", _plan, (a, b, bias), (activation,), out, target)


def program(
    a: Parameter,
    b: Parameter,
    bias: Parameter | None,
    c: Parameter,
    activation: str | None,
    tile: tiles.Tile,
    split: tiles.Split | None,
    is_short: bool,
) -> Any:
    @T.prim_func
    def matmul(A: a.type, B: b.type, Bias: (bias or c).type, C: c.type):
        *batch, m, n = C.shape

        @T.macro
        def multiply(acc: Any, entry: Any, row: Any, column: Any, step: Any) -> None:
            a_tile = T.alloc_shared((tile.rows, tile.depth), a.dtype)
            b_tile = T.alloc_shared((tile.depth, tile.columns), b.dtype)
            at = T.index_to_coordinates(entry, batch)
            T.copy(A[(*a.broadcast(at), row, step * tile.depth)], a_tile)
            T.copy(B[(*b.broadcast(at), step * tile.depth, column)], b_tile)
            right = b_tile
            if b.dtype != a.dtype:  # Widened apart from its load, which a GPU can then make asynchronous.
                right = T.alloc_shared(b_tile.shape, a.dtype)
                T.copy(b_tile, right)
            T.gemm(a_tile, right, acc)

        def store(acc: Any, entry: Any, row: Any, column: Any) -> None:
            activate(acc, Bias if bias else None, column, activation)
            T.copy(acc, C[(*T.index_to_coordinates(entry, batch), row, column)])

        accumulator, steps = "int32" if a.dtype == "int8" else "float32", [T.ceildiv(A.shape[-1], tile.depth)]
        launch_gemm((math.prod(batch), m, n), steps, tile, split, accumulator, multiply, store, is_short=is_short)

    return matmul


def _plan(call: Call, activation: str | None) -> Plan:
    a, b, bias = call.inputs("a b bias?", (*FLOATS, "int8"), any_dtype="b bias")
    if b.dtype != a.dtype and (a.dtype != "float32" or b.dtype not in FLOATS):
        remedy = "Give them one dtype. Only a float32 `a` takes another: float16 or bfloat16."
        raise call.error(f"`a` is {a.dtype} and `b` is {b.dtype}", remedy)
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
    # With one entry, a batched `b` still takes the batched kernel, which the next batch size will want.
    is_shared = len(b.shape) <= 2 or math.prod(b.shape[:-2]) == 1 < count
    if is_shared and a.can_view((count * m, k)) and c.can_view((count * m, n)):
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

    # A weight's gradient, `x.T @ dy`, has the tokens along K.
    k = a.shape[-1]
    has_tokens_along_k = k == 1 or a.declared().is_transposed()
    k_name, nominal_k = ("k", _LONG_K) if has_tokens_along_k else (None, k)
    left, right = a.declared([*batch_names(a), "m", k_name]), b.declared([*batch_names(b), k_name])
    declared = left, right, bias and bias.declared(), c.declared([*batch_names(c), "m"])

    def choose(tokens: int, entries: int = 1) -> tuple[tiles.Tile, tiles.Split | None, bool]:
        rows, length = (m, tokens) if has_tokens_along_k else (tokens, k)
        tile = tiles.matmul(call.gpu, entries, rows, n, nominal_k, a.element_bytes, right.is_transposed())
        tile = call.tile(tile, "rows columns depth")
        split = tiles.split_k(call.gpu, tile, (entries, rows, n), -(-length // tile.depth))
        return tile, split, rows <= tile.rows

    counts = [k if has_tokens_along_k else m, *([math.prod(batch)] if batch else [])]
    kernel = call.kernel_of_family(program, (*declared, activation), choose, *counts, fixed=has_tokens_along_k and m)
    return call.plan(kernel, [a, b, bias, c])
