"""Layer norm, its gradients, and RMS norm, over the last axis.

Where a row's sums leave float32's range, they are taken again with the row times a power of two, which is exact.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.operands import Operand, Parameter
from tilewright.ops.splits import Split, split_rows

_LONG_ROW = 256
_LARGEST_SCALE = 2.0**50  # Up to here, squares that underflow are too small to count.
_SHRINK, _ENLARGE = 2.0**-90, 2.0**96  # Each brings the squares of any row that needs it well inside the range.
_LARGEST_MEAN = 2.0**90  # Up to here, a difference from the mean cannot overflow.
_GAIN = 2.0**40  # What a gradient is multiplied or divided by, where it must be.


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, out: Any = None, target: str | None = None) -> Any:
    """`(x - mean) / √(variance + eps) * weight + bias`. `weight` and `bias` may be None."""
    return dispatch("layer_norm", _plan, (x, weight, bias), (eps, True), out, target)


def rms_norm(x: Any, weight: Any, eps: float = 1e-5, *, out: Any = None, target: str | None = None) -> Any:
    """`x / √(mean(x²) + eps) * weight`. `weight` may be None."""
    return dispatch("rms_norm", _plan, (x, weight, None), (eps, False), out, target)


def layer_norm_backward(
    dy: Any, x: Any, weight: Any, eps: float = 1e-5, *, out: Any = None, target: str | None = None
) -> Any:
    """`(dx, dweight, dbias)` for `layer_norm(x, weight, bias, eps)`, given the gradient of its result."""
    return dispatch("layer_norm_backward", _plan_backward, (dy, x, weight), (eps, True), out, target)


def rms_norm_backward(dy: Any, x: Any, weight: Any, eps: float) -> Any:
    """As `layer_norm_backward`. The last result is what a bias would get."""
    return dispatch("rms_norm_backward", _plan_backward, (dy, x, weight), (eps, False), None, None)


def _factor(is_in_range: Any, scale: Any, origin: Any) -> Any:
    """A row with a tiny variance and a large origin is constant. It has nothing to gain, and might overflow."""
    is_tiny = (scale > _LARGEST_SCALE) & (abs(origin) < 1)
    return T.if_then_else(is_in_range, T.if_then_else(is_tiny, _ENLARGE, 1.0), _SHRINK)


class _Rows:
    """A tile of rows, and their statistics. A row that fits the tile is read once; a longer one, on each pass.

    The statistics are those of the row times its `factor`, which is 1 unless they would be out of range. A block that
    shares a row has `part`: its first piece, and how many it takes.
    """

    def __init__(self, X: Any, first: Any, tile: tiles.Tile, part: tuple[Any, Any] | None = None) -> None:
        self.X, self.first, self.length, self.fits = X, first, X.shape[1], X.shape[1] <= tile.columns
        self.start: Any = part[0] if part else 0
        self.pieces = part[1] if part else T.ceildiv(self.length, tile.columns)
        self.count = T.min(self.pieces * tile.columns, self.length - self.start * tile.columns)
        self.x = T.alloc_fragment((tile.rows, tile.columns), "float32")
        self.factor, self.origin, self.mean, self.scale = (T.alloc_fragment(tile.rows, "float32") for _ in range(4))

    def column(self, piece: Any, j: Any) -> Any:
        return (self.start + piece) * self.x.shape[1] + j

    @T.macro
    def read(self, piece: Any, *, has_factor: bool) -> None:
        """Elements count from their row's origin. That subtraction is exact where a large mean would swamp the rest."""
        for i, j in T.Parallel(*self.x.shape):
            column = self.column(piece, j)
            element = self.X[self.first + i, column] * self.factor[i] if has_factor else self.X[self.first + i, column]
            self.x[i, j] = T.if_then_else(column < self.length, element - self.origin[i], 0)

    def load(self, piece: Any, *, has_factor: bool = True) -> None:
        if not self.fits:
            self.read(piece, has_factor=has_factor)

    @T.macro
    def average(self, term: Any, result: Any, *, has_factor: bool = True) -> None:
        """Each row's mean of `term(i, j, column)`."""
        terms = T.alloc_fragment(self.x.shape, "float32")
        T.clear(result)
        for piece in T.serial(self.pieces):
            self.load(piece, has_factor=has_factor)
            for i, j in T.Parallel(*self.x.shape):
                column = self.column(piece, j)
                terms[i, j] = T.if_then_else(column < self.length, term(i, j, column), 0)
            T.reduce_sum(terms, result, dim=1, clear=False)
        for i in T.Parallel(self.x.shape[0]):
            result[i] /= self.count

    @T.macro
    def all(self, test: Callable[[Any], Any]) -> Any:
        """Whether `test(i)` holds for each row that is in the tensor."""
        failures, count = T.alloc_fragment(self.x.shape[0], "int32"), T.alloc_fragment(1, "int32")
        for i in T.Parallel(self.x.shape[0]):
            failures[i] = T.if_then_else(test(i) | (self.first + i >= self.X.shape[0]), 0, 1)
        T.reduce_sum(failures, count, dim=0)
        return count[0] == 0

    @T.macro
    def measure(self, eps: Any, centred: bool) -> None:
        for i in T.Parallel(self.x.shape[0]):
            self.origin[i], self.factor[i] = self.typical(i) if centred else 0, 1
        if self.fits:
            self.read(0, has_factor=False)
        self.take_moments(eps, centred, has_factor=False)
        if not self.all(lambda i: (self.scale[i] > 0) & (self.scale[i] <= _LARGEST_SCALE)):
            for i in T.Parallel(self.x.shape[0]):
                self.factor[i] = _factor(self.scale[i] > 0, self.scale[i], self.origin[i])
                self.origin[i] *= self.factor[i]
            if self.fits and centred:  # Subtracting the origin may have overflowed.
                self.read(0, has_factor=True)
            elif self.fits:
                for i, j in T.Parallel(*self.x.shape):
                    self.x[i, j] *= self.factor[i]
            self.take_moments(eps, centred, has_factor=True)

    @T.macro
    def take_moments(self, eps: Any, centred: bool, *, has_factor: bool) -> None:
        if centred:
            self.average(lambda i, j, _: self.x[i, j], self.mean, has_factor=has_factor)
        else:
            T.clear(self.mean)
        self.average(lambda i, j, _: (self.x[i, j] - self.mean[i]) ** 2, self.scale, has_factor=has_factor)
        for i in T.Parallel(self.x.shape[0]):
            scaled_eps = eps * T.float64(self.factor[i]) ** 2 if has_factor else eps
            self.scale[i] = T.rsqrt(self.scale[i] + T.float32(scaled_eps))

    @T.macro
    def record(self, Moments: Any, part: Any) -> None:
        """The count, mean and variance of one row's part, measured with no `eps`. Any of them fits a float64."""
        factor = T.float64(self.factor[0])
        Moments[self.first, part, 0] = self.count
        Moments[self.first, part, 1] = (T.float64(self.origin[0]) + self.mean[0]) / factor
        Moments[self.first, part, 2] = 1 / (self.scale[0] * factor) ** 2

    @T.macro
    def combine(self, Moments: Any, most: int, eps: Any) -> None:
        """Measures one row from what its parts recorded, which are at most `most`."""
        terms = T.alloc_fragment(most, "float64")
        mean, variance = T.alloc_fragment(1, "float64"), T.alloc_fragment(1, "float64")
        for part in T.Parallel(most):
            terms[part] = Moments[self.first, part, 0] * (Moments[self.first, part, 1] - Moments[self.first, 0, 1])
        T.reduce_sum(terms, mean, dim=0)
        centre = Moments[self.first, 0, 1] + mean[0] / self.length
        for part in T.Parallel(most):
            spread = Moments[self.first, part, 2] + (Moments[self.first, part, 1] - centre) ** 2
            terms[part] = Moments[self.first, part, 0] * spread
        T.reduce_sum(terms, variance, dim=0)
        scale = T.rsqrt(variance[0] / self.length + eps)
        factor = _factor(scale * _LARGEST_SCALE >= 1, scale, centre)
        for i in T.Parallel(1):
            origin = T.float32(centre * factor)
            self.factor[i], self.origin[i], self.mean[i] = factor, origin, centre * factor - origin
            self.scale[i] = scale / factor

    def typical(self, i: Any) -> Any:
        """Counting from an outlier costs the others more digits the longer the row, so a long one takes a median."""
        if self.length < _LONG_ROW:
            return self.X[self.first + i, 0]
        a, b, c = (T.float32(self.X[self.first + i, j]) for j in range(3))
        return T.max(T.min(a, b), T.min(T.max(a, b), c))

    def normalized(self, i: Any, j: Any) -> Any:
        return (self.x[i, j] - self.mean[i]) * self.scale[i]


class _Sums:
    """A block's two sums for each row of its tile and each column: in fragments, or else in its part of `Partial`."""

    def __init__(self, Partial: Any, block: Any, tile: tiles.Tile, in_registers: bool) -> None:
        self.Partial, self.block = Partial, block
        self.fragments = [T.alloc_fragment(tile[:2], "float32") for _ in range(2 if in_registers else 0)]
        self.clear()

    @T.macro
    def clear(self) -> None:
        for sums in self.fragments:
            T.clear(sums)
        if not self.fragments:
            for k, i, j in T.Parallel(*self.Partial.shape[1:]):
                self.Partial[self.block, k, i, j] = 0

    @T.macro
    def add(self, k: int, i: Any, column: Any, term: Any) -> None:
        if self.fragments:
            self.fragments[k][i, column] += term
        else:
            self.Partial[self.block, k, i, column] += term

    @T.macro
    def store(self) -> None:
        for k, sums in enumerate(self.fragments):
            totals = T.alloc_fragment(sums.shape[1], "float32")
            T.reduce_sum(sums, totals, dim=0)
            T.copy(totals, self.Partial[self.block, k, 0, 0])


def program(
    x: Parameter,
    weight: Parameter | None,
    bias: Parameter | None,
    y: Parameter,
    centred: bool,
    tile: tiles.Tile,
    split: Split | None,
) -> Any:
    """Where blocks share a row, an earlier launch measures its parts."""

    @T.prim_func
    def norm(X: x.type, Weight: (weight or x).type, Bias: (bias or x).type, Y: y.type, eps: T.float64):
        @T.macro
        def store(rows: _Rows) -> None:
            for piece in T.serial(rows.pieces):
                rows.load(piece)
                for i, j in T.Parallel(tile.rows, tile.columns):
                    column = rows.column(piece, j)
                    scaled = rows.normalized(i, j) * Weight[column] if weight else rows.normalized(i, j)
                    Y[rows.first + i, column] = scaled + Bias[column] if bias else scaled

        if split is None:
            with T.Kernel(T.ceildiv(X.shape[0], tile.rows), threads=tile.threads) as block:
                rows = _Rows(X, block * tile.rows, tile)
                rows.measure(eps, centred)
                store(rows)
            return

        count, pieces = X.shape[0], T.ceildiv(X.shape[1], tile.columns)
        each = split.steps_each(count, pieces)
        parts = T.ceildiv(pieces, each)
        Moments = T.alloc_global((count, parts, 3), "float64")
        T.annotate_unaligned(Moments)
        with T.Kernel(parts, count, threads=tile.threads) as (part, row):
            rows = _Rows(X, row, tile, (part * each, each))
            rows.measure(0, centred)
            rows.record(Moments, part)
        with T.Kernel(pieces, count, threads=tile.threads) as (piece, row):
            rows = _Rows(X, row, tile, (piece, 1))
            rows.combine(Moments, split.width, eps)
            store(rows)

    return norm


def backward_program(
    dy: Parameter,
    x: Parameter,
    weight: Parameter | None,
    dx: Parameter,
    sums: Parameter,
    centred: bool,
    tile: tiles.Tile,
    split: tiles.RowSums,
) -> Any:
    """Blocks share the rows. Each sums its own for the parameters, and a last launch sums those in a fixed order."""

    @T.prim_func
    def layer_norm_backward(
        DY: dy.type,
        X: x.type,
        Weight: (weight or x).type,
        DX: dx.type,
        DWeight: sums.type,
        DBias: sums.type,
        eps: T.float64,
    ):
        count, length = X.shape
        blocks = T.min(T.ceildiv(count, split.steps * tile.rows), split.blocks)
        steps = T.ceildiv(count, T.max(blocks, 1) * tile.rows)
        Partial = T.alloc_global((blocks, 2, 1 if split.in_registers else tile.rows, length), "float32")

        @T.macro
        def differentiate(rows: _Rows, own: _Sums) -> None:
            """A row's gradient is multiplied by `gain`: small if its sums overflow, and large if `slope` would."""
            drift, stretch, gain, slope = (T.alloc_fragment(tile.rows, "float32") for _ in range(4))

            def gradient(i: Any, column: Any, *, has_gain: bool = True) -> Any:
                given = DY[rows.first + i, column] * gain[i] if has_gain else T.float32(DY[rows.first + i, column])
                return given * T.float32(Weight[column]) if weight else given

            def take_means(term: Callable[[Any, Any], Any]) -> None:
                rows.average(lambda i, j, column: term(i, column) if centred else 0.0, drift)
                rows.average(lambda i, j, column: term(i, column) * rows.normalized(i, j), stretch)

            def is_moderate(i: Any) -> Any:
                return abs(drift[i]) + abs(stretch[i]) < _LARGEST_MEAN

            rows.measure(eps, centred)
            take_means(partial(gradient, has_gain=False))
            for i in T.Parallel(tile.rows):
                gain[i], slope[i] = 1, rows.scale[i]
            if not rows.all(lambda i: is_moderate(i) & (rows.factor[i] == 1)):
                for i in T.Parallel(tile.rows):
                    gain[i] = T.if_then_else(is_moderate(i), T.if_then_else(rows.factor[i] > 1, _GAIN, 1.0), 1 / _GAIN)
                    slope[i] *= rows.factor[i] / gain[i]
                take_means(gradient)
            for piece in T.serial(rows.pieces):
                rows.load(piece)
                for i, j in T.Parallel(tile.rows, tile.columns):
                    row, column, normalized = rows.first + i, rows.column(piece, j), rows.normalized(i, j)
                    if row < count:
                        own.add(0, i, column, DY[row, column] * normalized)
                        own.add(1, i, column, DY[row, column])
                        DX[row, column] = (gradient(i, column) - drift[i] - normalized * stretch[i]) * slope[i]

        with T.Kernel(blocks, threads=tile.threads) as block:
            own = _Sums(Partial, block, tile, split.in_registers)
            for step in T.serial(steps):
                differentiate(_Rows(X, (block * steps + step) * tile.rows, tile), own)
            own.store()

        groups, width = split.tile[:2]
        with T.Kernel(T.ceildiv(length, width), threads=split.tile.threads) as block:
            for k, result in enumerate((DWeight, DBias)):
                terms, totals = T.alloc_fragment((groups, width), "float32"), T.alloc_fragment(width, "float32")
                for group, j in T.Parallel(groups, width):
                    total = T.alloc_var("float32")
                    for part, i in T.grid(T.ceildiv(blocks, groups), Partial.shape[2]):
                        total += Partial[part * groups + group, k, i, block * width + j]
                    terms[group, j] = total
                T.reduce_sum(terms, totals, dim=0)
                T.copy(totals, result[block * width])

    return layer_norm_backward


def _checked(call: Call, x: Operand, parameters: list[Operand | None], eps: object) -> list[Operand | None]:
    if not x.shape:
        raise call.error("`x` is a scalar, and has no last axis")
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise call.error(f"`eps`: expected a number of at least 0, got {eps!r}")
    for parameter in parameters:
        call.require(parameter, x.shape[-1:], "the length of the last axis of `x`")
    return [parameter and parameter.contiguous() for parameter in parameters]


def _plan(call: Call, eps: float, centred: bool) -> Plan:
    x, *parameters = call.inputs("x weight? bias?")
    weight, bias = _checked(call, x, parameters, eps)
    x, y = (matrix.as_rows().contiguous_along(-1) for matrix in (x, *call.outputs(x.dtype, out=x.shape)))
    declared = (
        x.declared_strided(["rows"]),
        *(vector and vector.declared() for vector in (weight, bias)),
        y.declared_strided(["rows"]),
    )
    own = call.tile(tiles.rows(call.on_gpu, x.shape[1]), "rows")
    choose = partial(split_rows, call.gpu, own, x.shape[1])
    kernel = call.kernel_of_family(program, (*declared, centred), choose, x.shape[0])
    return call.plan(kernel, [x, weight, bias, y], float(eps))


def _plan_backward(call: Call, eps: float, centred: bool) -> Plan:
    dy, x, weight = call.inputs("dy x weight?")
    (weight,) = _checked(call, x, [weight], eps)
    call.require(dy, x.shape, "the shape of `x`")
    dx, *sums = call.outputs(x.dtype, dx=x.shape, dweight=x.shape[-1:], dbias=x.shape[-1:])
    dy, x, dx = (matrix.as_rows().contiguous_along(-1) for matrix in (dy, x, dx))
    sums = [vector.contiguous() for vector in sums]
    *sources, result = (matrix.declared_strided(["rows"]) for matrix in (dy, x, dx))
    declared = *sources, weight and weight.declared(), result
    tile = call.tile(tiles.rows(call.on_gpu, x.shape[1]), "rows")
    split = tiles.row_sums(call.on_gpu, x.shape[1] <= tile.columns)
    kernel = call.kernel(backward_program, *declared, sums[0].declared(), centred, tile, split)
    return call.plan(kernel, [dy, x, weight, dx, *sums], float(eps))
