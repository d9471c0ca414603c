"""The product of activations and a packed weight.

Many rows share a decoded tile, in a GEMM. A few rows, or on a CPU any that are quantised, multiply the words directly.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._pack import PANEL, Encoding
from tilewright.ops.dispatch import Call, Plan
from tilewright.ops.functions import check_activation
from tilewright.ops.gemm import activate, launch_gemm
from tilewright.ops.operands import Parameter, show
from tilewright.ops.splits import Split, split_k

_LEAST_SCALE = 2.0**-126
_ROUNDER = 1.5 * 2**23  # A sum with this is whole, and has the integer in its lowest bits.


def _run(encoding: Encoding) -> int:
    """How many entries along K are summed before they are scaled, and share a scale among the activations."""
    return math.gcd(encoding.group_size, 32)


class _Weights:
    """Reads a packed weight, in which anything past the end is zero."""

    def __init__(self, encoding: Encoding, Words: Any, Scales: Any, Zeros: Any) -> None:
        self.encoding, self.Words, self.Scales, self.Zeros = encoding, Words, Scales, Zeros

    def word(self, k: Any, column: Any) -> Any:
        return self.Words[column // PANEL, k // self.encoding.per_word, column % PANEL]

    def entry(self, word: Any, k: Any) -> Any:
        """A code, or a dense value."""
        encoding, shifted = self.encoding, word >> self.encoding.shift(k)
        if encoding.group_size:
            return shifted & (1 << encoding.bits) - 1
        return T.reinterpret(T.cast(shifted, f"int{encoding.bits}"), encoding.entry)

    def scale(self, k: Any, column: Any) -> Any:
        size = self.encoding.group_size
        return T.float32(self.Scales[column // PANEL, k // size, column % PANEL]) if size else 1

    def zero(self, k: Any, column: Any) -> Any:
        if self.encoding.zero is not None:
            return self.encoding.zero
        return T.float32(self.Zeros[column // PANEL, k // self.encoding.group_size, column % PANEL])

    def unscaled(self, word: Any, k: Any, zero: Any) -> Any:
        entry = T.float32(self.entry(word, k))
        return entry - zero if self.encoding.group_size else entry

    def value(self, k: Any, column: Any) -> Any:
        if not self.encoding.group_size:
            return self.entry(self.word(k, column), k)
        return self.unscaled(self.word(k, column), k, self.zero(k, column)) * self.scale(k, column)


@T.macro
def _by_gemm(
    dtype: str, A: Any, weights: _Weights, tile: tiles.Tile, acc: Any, row: Any, column: Any, first: Any
) -> None:
    a, b = T.alloc_shared((tile.rows, tile.depth), dtype), T.alloc_shared((tile.depth, tile.columns), dtype)
    T.copy(A[row, first], a)
    for k, j in T.Parallel(tile.depth, tile.columns):
        b[k, j] = weights.value(first + k, column + j)
    T.gemm(a, b, acc)


class _FloatRows:
    """Activations in runs along K. `product` multiplies one run by one column's words."""

    def __init__(self, weights: _Weights, rows: int, runs: int, run: int) -> None:
        self.weights, self.run, self.values = weights, run, T.alloc_shared((rows, runs, run), "float32")

    @T.macro
    def read(self, i: Any, element: Callable[[Any, Any], Any]) -> None:
        for r, k in T.Parallel(*self.values.shape[1:]):
            self.values[i, r, k] = element(r, k)

    def product(self, i: Any, r: Any, words: list[Any], zero: Any) -> Any:
        sums: list[Any] = []  # Four, as each multiply-add waits for the one before it.
        for k in range(self.run):
            x, w = self.values[i, r, k], self.weights.unscaled(words[k // self.weights.encoding.per_word], k, zero)
            sums = [*sums, x * w] if k < 4 else [*sums[1:], T.fma(x, w, sums[0])]
        return reduce(add, sums)


class _ByteRows:
    """The same in int8, with a scale for each run. A run's total takes the zero point out, and carries any NaN."""

    def __init__(self, weights: _Weights, rows: int, runs: int, run: int) -> None:
        self.weights, self.run, self.values = weights, run, T.alloc_shared((rows, runs, run), "int8")
        self.scales, self.totals = T.alloc_shared((rows, runs), "float32"), T.alloc_shared((rows, runs), "float32")

    @T.macro
    def read(self, i: Any, element: Callable[[Any, Any], Any]) -> None:
        runs = self.values.shape[1]
        x, inverse = T.alloc_fragment((runs, self.run), "float32"), T.alloc_fragment(runs, "float32")
        for r, k in T.Parallel(runs, self.run):
            x[r, k] = element(r, k)
        T.reduce_absmax(x, inverse, dim=1)
        for r in T.Parallel(runs):
            self.scales[i, r] = T.max(inverse[r] * (1 / 127), _LEAST_SCALE)
            inverse[r] = 1 / self.scales[i, r]
        for r, k in T.Parallel(runs, self.run):
            moved = T.fma(x[r, k], inverse[r], T.float32(_ROUNDER))
            self.values[i, r, k], x[r, k] = T.int8(T.reinterpret(moved, "int32")), moved - _ROUNDER
        T.reduce_sum(x, self.totals[i, :], dim=1)

    def product(self, i: Any, r: Any, words: list[Any], zero: Any) -> Any:
        per_word = self.weights.encoding.per_word
        terms = (self.weights.entry(words[k // per_word], k) * T.int32(self.values[i, r, k]) for k in range(self.run))
        return self.scaled(i, r, reduce(add, terms), zero)

    def scaled(self, i: Any, r: Any, dot: Any, zero: Any) -> Any:
        return T.fma(T.float32(-zero), self.totals[i, r], T.float32(dot)) * self.scales[i, r]


@T.macro
def _by_integer_gemm(A: Any, weights: _Weights, tile: tiles.Tile, acc: Any, row: Any, column: Any, first: Any) -> None:
    """The tile is one run deep. Its codes are moved to fit a signed byte, and the zero points with them."""
    rows, middle = _ByteRows(weights, 1, tile.rows, tile.depth), 1 << weights.encoding.bits - 1
    codes, dots = T.alloc_shared((tile.columns, tile.depth), "int8"), T.alloc_fragment(acc.shape, "int32")
    rows.read(0, lambda i, k: A[row + i, first + k])
    for j, k in T.Parallel(tile.columns, tile.depth):
        codes[j, k] = weights.entry(weights.word(first + k, column + j), k) - middle
    T.gemm(rows.values[0, :, :], codes, dots, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(*acc.shape):
        at = first, column + j
        acc[i, j] = T.fma(rows.scaled(0, i, dots[i, j], weights.zero(*at) - middle), weights.scale(*at), acc[i, j])


@T.macro
def _by_words(
    kind: type[_FloatRows | _ByteRows],
    strip: int,
    A: Any,
    weights: _Weights,
    tile: tiles.Tile,
    acc: Any,
    row: Any,
    column: Any,
    first: Any,
) -> None:
    """A `strip` of columns goes along K side by side. Its panels lie far apart, so that each begins a long stream."""
    run, per_word = _run(weights.encoding), weights.encoding.per_word
    rows, live = (
        kind(weights, tile.rows, tile.depth // run, run),
        T.min(tile.rows, A.shape[0] - row) if tile.rows > 1 else 1,
    )
    for i in T.serial(live):
        rows.read(i, lambda r, k, i=i: A[row + i, first + r * run + k])
    for number in T.serial(tile.columns // strip):
        for r in T.serial(tile.depth // run):
            for lane in T.Parallel(strip):
                j, k = (lane // PANEL * (tile.columns // strip) + number) * PANEL + lane % PANEL, first + r * run
                words = [weights.word(k + step, column + j) for step in range(0, run, per_word)]
                scale, zero = weights.scale(k, column + j), weights.zero(k, column + j)
                for i in T.serial(live):
                    acc[i, j] = T.fma(rows.product(i, r, words, zero), T.float32(scale), acc[i, j])


def program(
    a: Parameter,
    words: Parameter,
    scales: Parameter | None,
    zeros: Parameter | None,
    bias: Parameter | None,
    c: Parameter,
    encoding: Encoding,
    activation: str | None,
    way: tiles.PackedWay,
    tile: tiles.Tile,
    split: Split | None,
) -> Any:
    multiply: Callable[..., None] = _by_integer_gemm
    if way.strip:
        multiply = partial(_by_words, _ByteRows if way.compute else _FloatRows, way.strip)
    elif way.compute != "int8":
        multiply = partial(_by_gemm, way.compute if way.compute and a.dtype == "float32" else a.dtype)

    @T.prim_func
    def packed_matmul(
        A: a.type,
        Words: words.type,
        Scales: (scales or words).type,
        Zeros: (zeros or words).type,
        Bias: (bias or c).type,
        C: c.type,
    ):
        def step(acc: Any, entry: Any, row: Any, column: Any, number: Any) -> None:
            multiply(A, _Weights(encoding, Words, Scales, Zeros), tile, acc, row, column, number * tile.depth)

        def store(acc: Any, entry: Any, row: Any, column: Any) -> None:
            activate(acc, Bias if bias else None, column, activation)
            T.copy(acc, C[row, column])

        launch_gemm((1, *C.shape), [T.ceildiv(A.shape[1], tile.depth)], tile, split, "float32", step, store)

    return packed_matmul


def plan(call: Call, activation: str | None, shape: tuple[int, int], encoding: Encoding) -> Plan:
    a, *packed, bias = call.inputs("a words scales? zeros? bias?", any_dtype="words scales zeros")
    check_activation(call, activation)
    k, n = shape
    if a.shape[-1:] != (k,):
        raise call.error(f"the inner sizes differ: `a` is {show(a.shape)} and `b` is {show(shape)}")
    if not encoding.group_size and a.dtype not in ("float32", encoding.entry):
        raise call.error(f"`a` is {a.dtype} and `b` is {encoding.entry}", "Give `a` that dtype, or float32.")
    call.require(bias, (n,), "one entry for each column of `b`")
    a, c = (x.as_rows().contiguous_along(-1) for x in (a, *call.outputs(a.dtype, out=(*a.shape[:-1], n))))
    bias = bias and bias.contiguous()
    declared = a.declared_strided(["m"]), *(x and x.declared() for x in (*packed, bias)), c.declared_strided(["m"])

    def choose(rows: int) -> tuple[tiles.PackedWay, tiles.Tile, Split | None]:
        way, tile = tiles.packed_matmul(call.gpu, rows, n, k, encoding.bits, _run(encoding), encoding.compute)
        return way, tile, split_k(call.gpu, tile, (1, rows, n), -(-k // tile.depth))

    kernel = call.kernel_of_family(program, (*declared, encoding, activation), choose, a.shape[0])
    return call.plan(kernel, [a, *packed, bias, c])
