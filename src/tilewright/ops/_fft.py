"""Fourier transforms of complex64 rows.

A row of n = n1·n2 points is a matrix. Its columns are transformed, side by side; then it is multiplied by twiddles and
transposed, and its columns are transformed again. Each of those transforms is a few stages of small DFTs with twiddles
between them, in Stockham's order, so nothing is permuted at the end. Columns that are too long for a block are factored
in turn, with a launch for each factor. A length with a prime factor above 7 becomes a convolution with a chirp
(Bluestein's algorithm), which two longer transforms compute.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import tilewright.language as T
from tilewright.language.scalars import next_power_of_2
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.operands import Operand, Parameter
from tilewright.ops.small_dft import Complex, dft, radices


def fft(x: Any, *, out: Any = None, target: str | None = None) -> Any:
    """The discrete Fourier transform over the last axis, as `numpy.fft.fft` defines it."""
    return dispatch("fft", _plan, (x,), (False,), out, target)


def ifft(x: Any, *, out: Any = None, target: str | None = None) -> Any:
    """The inverse of `fft`."""
    return dispatch("ifft", _plan, (x,), (True,), out, target)


class _Planes(NamedTuple):
    """A complex tile: (row, point, column)."""

    real: Any
    imag: Any

    @staticmethod
    def allocate(*shape: int) -> "_Planes":
        return _Planes(T.alloc_shared(shape, "float32"), T.alloc_shared(shape, "float32"))

    def read(self, *at: Any) -> Complex:
        return Complex(self.real[at], self.imag[at])

    @T.macro
    def write(self, row: Any, point: Any, column: Any, value: Complex) -> None:
        self.real[row, point, column], self.imag[row, point, column] = value


@T.macro
def _transform_columns(
    shape: tuple[int, int, int], read: Callable[..., Complex], write: Callable[..., None], Roots: Any
) -> None:
    """`Roots[:, k]` is exp(-2πi·k/n) for a multiple n of the columns' length."""
    (rows, length, columns), done = shape, 1
    sizes, spare = radices(length) or [], [_Planes.allocate(*shape) for _ in range(2)]
    for stage, radix in enumerate(sizes):
        left, target = length // (done * radix), spare[stage % 2]
        for row, p, q, column in T.Parallel(rows, left, done, columns):
            points = dft([read(row, (p + left * j) * done + q, column) for j in range(radix)])
            for k, point in enumerate(points):
                root = p * k * done * (Roots.shape[1] // length)
                turned = point.times(Complex(Roots[0, root], Roots[1, root])) if k and left > 1 else point
                (target.write if left > 1 else write)(row, (p * radix + k) * done + q, column, turned)
        read, done = target.read, done * radix


def _point(Matrices: Any, row: Any, *at: Any) -> Complex:
    return Complex(*(Matrices[(row, part, *at)] for part in (0, 1)))


@T.macro
def _middle_pass(Source: Any, length: int, most: int, Roots: Any) -> Any:
    """Takes a factor `length` out of the columns of matrices (row, part, point, column), as one Stockham stage."""
    rows, _, points, done = Source.shape
    left, width = points // length, _columns(done, length, most)
    Target = T.alloc_global((rows, 2, left, length * done), "float32")
    with T.Kernel(done // width, left, rows) as (bx, p, row):

        @T.macro
        def write(_: Any, k: Any, j: Any, value: Complex) -> None:
            for part, number in enumerate(value.times(Complex(Roots[0, p * k * done], Roots[1, p * k * done]))):
                Target[row, part, p, k * done + bx * width + j] = number

        _transform_columns(
            (1, length, width), lambda _, i, j: _point(Source, row, p + left * i, bx * width + j), write, Roots
        )
    return Target


def program(
    x: Parameter,
    y: Parameter,
    factors: tuple[int, ...],
    inverse: bool,
    chirped: tuple[bool, bool],
    points: tuple[int, int],
) -> Any:
    """Rows of `X` are padded with zeros, and those of `Y` cut short. `chirped` multiplies by `Before` and `After`."""
    (n1, *between, last), n, (preferred, most) = factors, math.prod(factors), points
    n2 = n // n1

    @T.prim_func
    def fft(
        X: x.type,
        Y: y.type,
        Roots: T.Tensor((2, n)),
        Twiddles: T.Tensor((2, n1, n2)),
        Before: T.Tensor((2, n)),
        After: T.Tensor((2, n)),
    ):
        def load(row: Any, at: Any) -> Complex:
            value = Complex.unpacked(X[row, at])
            value = value.times(Complex(Before[0, at], Before[1, at])) if chirped[0] else value
            return value.swapped() if inverse else value

        @T.macro
        def store(row: Any, at: Any, value: Complex) -> None:
            value = Complex(value.imag * (1 / n), value.real * (1 / n)) if inverse else value
            Y[row, at] = (value.times(Complex(After[0, at], After[1, at])) if chirped[1] else value).packed()

        @T.macro
        def first_half(first: Any, rows: int, start: Any, width: int) -> _Planes:
            """Some columns of some rows' matrices: transformed, twiddled and transposed."""
            before, after = _Planes.allocate(rows, n1, width), _Planes.allocate(rows, width, n1)

            def write(row: Any, k: Any, j: Any, value: Complex) -> None:
                before.write(row, k, j, value.times(Complex(Twiddles[0, k, start + j], Twiddles[1, k, start + j])))

            _transform_columns((rows, n1, width), lambda row, i, j: load(first + row, i * n2 + start + j), write, Roots)
            for source, target in zip(before, after, strict=True):
                T.transpose(source, target)
            return after

        def second_half(first: Any, rows: int, start: Any, width: int, read: Callable[..., Complex]) -> None:
            def write(row: Any, k: Any, j: Any, value: Complex) -> None:
                store(first + row, k * (n // last) + start + j, value)

            _transform_columns((rows, last, width), read, write, Roots)

        if n <= most:
            rows = max(1, preferred // n)
            with T.Kernel(T.ceildiv(X.shape[0], rows)) as block:
                second_half(block * rows, rows, 0, n1, first_half(block * rows, rows, 0, n2).read)
        else:
            Middle = T.alloc_global((X.shape[0], 2, n2, n1), "float32")
            across, down = _columns(n2, n1, most), _columns(n // last, last, most)
            with T.Kernel(n2 // across, X.shape[0]) as (bx, row):
                for part, plane in enumerate(first_half(row, 1, bx * across, across)):
                    T.copy(plane, Middle[row, part, bx * across, 0])
            for length in between:
                Middle = _middle_pass(Middle, length, most, Roots)
            with T.Kernel(n // last // down, X.shape[0]) as (bx, row):
                second_half(row, 1, bx * down, down, lambda _, i, j: _point(Middle, row, i, bx * down + j))

    return fft


def _divisor(n: int, most: int) -> int:
    return max(size for size in range(1, max(most, 1) + 1) if n % size == 0)


def _columns(count: int, length: int, most: int) -> int:
    """How many of `count` columns, each of `length` points, a block takes."""
    return _divisor(count, min(most // length, 32))


def _factors(n: int, most: int) -> tuple[int, ...]:
    """As few factors as will do, two at least, of about one size and none above `most`."""
    count = 2
    while max(factors := _split(n, count)) > most:
        count += 1
    return factors


def _split(n: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return (n,)
    first = _divisor(n, int(n ** (1 / count) + 1e-6))  # The root of a perfect power may be rounded down.
    return first, *_split(n // first, count - 1)


def _planes(values: Any) -> Any:
    return np.stack([values.real, values.imag]).astype(np.float32)


@lru_cache(maxsize=64)
def _tables(n1: int, n2: int) -> tuple[Any, Any]:
    roots = np.exp(np.arange(n1 * n2) * (-2j * np.pi / (n1 * n2)))
    return _planes(roots), _planes(roots[np.outer(np.arange(n1), np.arange(n2))])


def _transform(
    call: Call, x: Operand, y: Operand, n: int, inverse: bool, before: Any = None, after: Any = None
) -> Callable[[Any, Any], Any]:
    points = tiles.fft_points(call.on_gpu)
    n1, *_ = factors = _factors(n, points[1])
    declared = x.declared_strided(["rows"]), y.declared_strided(["rows"])
    chirped = before is not None, after is not None
    kernel = call.kernel(program, *declared, factors, inverse, chirped, points)
    tables = [
        table if table is None else call.library.beside(call.tensors[0], table)
        for table in (*_tables(n1, n // n1), before, after)
    ]
    assert kernel
    return lambda source, result: kernel(source, result, *tables)


def _by_convolution(call: Call, x: Operand, y: Operand, inverse: bool) -> Callable[[Any, Any], Any]:
    rows, n = x.shape
    padded = next_power_of_2(2 * n - 1)
    distance = np.minimum(np.arange(padded), np.arange(padded, 0, -1))
    chirp = np.where(distance < n, np.exp((distance**2 % (2 * n)) * ((1j if inverse else -1j) * np.pi / n)), 0)
    spectrum = fft(chirp.conj().astype(np.complex64), target="cpu")
    middle = Operand("middle", (rows, padded), (padded, 1), x.dtype)
    forward = _transform(call, x, middle, padded, False, _planes(chirp), _planes(spectrum))
    backward = _transform(call, middle, y, padded, True, None, _planes(chirp / n if inverse else chirp))
    allocate = call.library.allocator(call.tensors[0], middle.shape, middle.dtype)

    def run(source: Any, result: Any) -> None:
        forward(source, product := allocate())
        backward(product, result)

    return run


def _plan(call: Call, inverse: bool) -> Plan:
    (x,) = call.inputs("x", ("complex64",))
    if not x.shape or not x.shape[-1]:
        raise call.error("`x` has no points along its last axis")
    results = call.outputs(x.dtype, out=x.shape)
    x, y = (replace(matrix.as_rows().contiguous_along(-1), dtype="int64") for matrix in (x, *results))
    if not x.size:
        return call.plan(None, [x, y])
    n = x.shape[1]
    return call.plan(_transform(call, x, y, n, inverse) if radices(n) else _by_convolution(call, x, y, inverse), [x, y])
