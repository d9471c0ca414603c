"""Matrix products, batched, with a bias and an activation."""

import math
from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import _packed_matmul, tiles
from tilewright.ops._pack import PackedWeight
from tilewright.ops.dispatch import FLOATS, Call, Plan, dispatch
from tilewright.ops.families import Choose, Parameters, all_counts
from tilewright.ops.functions import check_activation
from tilewright.ops.gemm import activate, launch_gemm
from tilewright.ops.operands import Operand, Parameter, broadcast_shapes, show
from tilewright.ops.splits import Split, split_k

_NOMINAL = {"k": 1024, "n": 128}
"""What a tile is chosen for, where K or N is read at each call."""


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
    split: Split | None,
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
    if (batch := broadcast_shapes(a.shape[:-2], b.shape[:-2])) is None:
        raise call.error(f"the batch axes do not broadcast: {shapes}")
    dtype = "int32" if a.dtype == "int8" else a.dtype
    if a.dtype == "int8" and activation not in (None, "relu"):
        raise call.error(f"{activation} has no meaning for an int32 result", 'Use "relu" or None.')
    if bias and bias.dtype != dtype:
        raise call.error(f"`bias` is {bias.dtype}, and the result is {dtype}")
    call.require(bias, (n,), "one entry for each column of `b`")
    (c,) = call.outputs(dtype, out=(*batch, *rows, *columns))

    a, b, c = a.with_rank(len(batch) + 2), b.reshaped(*b.shape[:-2], k, n), c.reshaped(*batch, m, n)
    if math.prod(b.shape[:-2]) == 1:  # The entries share `b`, and are rows of one GEMM.
        leading, rows_in_all = (1,) * len(batch) if b.shape[:-2] else (), math.prod(batch) * m
        a, c = a.reshaped(*leading, rows_in_all, k), c.reshaped(*leading, rows_in_all, n)
    return plan_gemm(call, a, b.with_rank(len(c.shape)), bias, c, activation)


def plan_gemm(call: Call, a: Operand, b: Operand, bias: Operand | None, c: Operand, activation: str | None) -> Plan:
    """For matrices of one rank."""
    a, b, c, bias = (
        a.contiguous_along(-1, -2),
        b.contiguous_along(-1, -2),
        c.contiguous_along(-1),
        bias and bias.contiguous(),
    )
    tokens, layouts = _token_axes(call, a, b, c)
    for operands in layouts:
        common, choose, counts, fixed = _family(call, *operands, bias, activation, tokens)
        call.compile_family(program, common, starmap(choose, all_counts(len(counts))), fixed)
    common, choose, counts, fixed = _family(call, a, b, c, bias, activation, tokens)
    return call.plan(call.kernel_of_family(program, common, choose, *counts, fixed=fixed), [a, b, bias, c])


def _token_axes(call: Call, a: Operand, b: Operand, c: Operand) -> tuple[str, list[tuple[Operand, Operand, Operand]]]:
    """Those of "m", "k" and "n" that are seen to count tokens, and the operands of each layout in which they were.

    One call cannot tell `x @ w.T` from `w @ x.T`. A weight has no batch axes, and is rarely one column wide.
    """
    *batch, m, n = c.shape
    for tokens, size, *fixed in _guesses(m, a.shape[-1], n, bool(batch), a.is_column_major, b.is_column_major):
        history = call.history("matmul", a.dtype, b.dtype, len(batch), tokens, *fixed)
        history.layouts[a.is_column_major, b.is_column_major] = a, b, c
        if history.varies(size, is_a_count=size == 1 or bool(batch)):
            return tokens, list(history.layouts.values())
    return "", []


def _guesses(
    m: int, k: int, n: int, is_batched: bool, a_is_column_major: bool, b_is_column_major: bool
) -> Iterator[tuple[Any, ...]]:
    """The axes that may count tokens, likeliest first: each with that count, and the sizes that would be fixed."""
    is_linear = not (is_batched or a_is_column_major)
    if is_linear:
        yield "m", m, k, n
    is_keys_gradient = a_is_column_major and k == n  # That of `k.T` in `q @ k.T`.
    if is_keys_gradient:
        yield "kn", k, m
    if not is_keys_gradient or m == k:
        scores, values = ("mn", n, k), ("mk", k, n)  # As in `q @ k.T` and `p @ v`.
        likeliest_first = (scores, values) if b_is_column_major else (values, scores)
        yield from (guess for guess in likeliest_first if is_batched or m == guess[1])
    if not is_batched:
        yield "k", k, m, n
        if m > 1:
            yield "n", n, m, k
    if not is_linear:
        yield "m", m, k, n


class _Family(NamedTuple):
    """The arguments of `Call.kernel_of_family`."""

    common: Parameters
    choose: Choose
    counts: list[int]
    fixed: int | None


def _family(
    call: Call, a: Operand, b: Operand, c: Operand, bias: Operand | None, activation: str | None, tokens: str
) -> _Family:
    (*batch, m, n), k = c.shape, a.shape[-1]
    if not tokens:  # A weight's gradient, `x.T @ dy`, has them along K.
        tokens = "k" if k == 1 or (a.is_column_major and k > 1) else "m"
    k_name, n_name = (axis if axis in tokens else None for axis in "kn")
    tile_k, tile_n = (_NOMINAL[axis] if axis in tokens else size for axis, size in (("k", k), ("n", n)))
    leading = [f"batch{axis}" for axis in range(len(batch))]

    def declared(x: Operand, *names: str | None) -> Parameter:
        """Only a weight's strides are compiled in. One column of tokens is taken to lie as `x.T` does."""
        if x is b and not batch and not any(names):
            return x.declared()
        is_transposed = x is not c and x.is_column_major and (x.shape[-1] > 1 or names[-1] is not None)
        found = x.declared_along(-2, [*leading, *names]) if is_transposed else x.declared_strided([*leading, *names])
        return found if x is c else found.broadcasting(x.name, range(len(batch)))

    right = declared(b, k_name, n_name)
    common = declared(a, "m", k_name), right, bias and bias.declared([n_name]), declared(c, "m", n_name), activation

    # A family has at most two counts, so where N varies, its blocks count as entries of the batch.
    counts = {"entries": math.prod(batch) * (-(-n // tile_n) if n_name else 1)} if batch or n_name else {}
    counts |= {"m": m} if "m" in tokens else {"k": k} if k_name else {}

    def choose(*values: int) -> tuple[tiles.Tile, Split | None, bool]:
        sizes = {"entries": 1, "m": m, "k": tile_k} | dict(zip(counts, values, strict=True))
        entries, rows, length = sizes.values()
        tile = tiles.matmul(call.gpu, entries, rows, tile_n, tile_k, a.element_bytes, right.is_transposed())
        tile = call.tile(tile, "rows columns depth")
        split = split_k(call.gpu, tile, (entries, rows, tile_n), -(-length // tile.depth))
        return tile, split, rows <= tile.rows

    return _Family(common, choose, list(counts.values()), None if "m" in tokens else m)
