"""What the tile operations compute, and how taint flows through them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.interpreter.checker import Taint, merged
from tilewright.interpreter.memory import Window, poisoned
from tilewright.interpreter.state import State, Tracked
from tilewright.ir import build
from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array, Op, convert, evaluate, rounds
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Copy, Fill, Gemm, Reduce, Region, Scan, TileOp


@dataclass(frozen=True)
class _Extreme:
    """A ufunc's methods for a maximum or minimum in which `zero` beats the other zero. NumPy's give either."""

    plain: np.ufunc
    zero: float

    def _is_zero(self, values: Array) -> Array:
        return (values == 0) & (np.signbit(values) == np.signbit(self.zero))

    def _signed(self, totals: Array, met_zero: Array) -> Array:
        return np.where((totals == 0) & met_zero, totals.dtype.type(self.zero), totals)

    def reduce(self, values: Array, axis: int, dtype: Array, initial: float) -> Array:
        met_zero = self._is_zero(values).any(axis) | self._is_zero(initial)
        return self._signed(self.plain.reduce(values, axis, dtype, initial=initial), met_zero)

    def accumulate(self, values: Array, axis: int, dtype: Array) -> Array:
        met_zero = np.logical_or.accumulate(self._is_zero(values), axis)
        return self._signed(self.plain.accumulate(values, axis, dtype), met_zero)

    def at(self, array: Array, key: Array, values: Array) -> None:
        key = key if isinstance(key, tuple) else (key,)
        zeros = tuple(index[self._is_zero(array[key]) | self._is_zero(values)] for index in key)
        self.plain.at(array, key, values)
        array[zeros] = self._signed(array[zeros], True)


_PROPAGATING = {Op.MAX: _Extreme(np.maximum, 0.0), Op.MIN: _Extreme(np.minimum, -0.0)}
COMBINERS: dict[str, np.ufunc | _Extreme] = {
    Op.ADD: np.add,
    Op.MAX: _Extreme(np.fmax, 0.0),
    Op.MIN: _Extreme(np.fmin, -0.0),
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}


def run_tile_operation(op: TileOp, state: State) -> None:
    (target,) = op.writes
    dtype = target.buffer.dtype

    def window(region: Region) -> Window:
        found, tile = state.window(region), region.buffer
        if tile.is_tile and not found.is_inside and all(found.shape) and not isinstance(op, Copy | Fill):
            place = f"{format_shape(region.extents)} slice at {state.integers(region.origin)}"
            raise state.checker.fault(f"a {place} is outside the {format_shape(tile.shape)} tile {tile.name}")
        return found

    def read(region: Region) -> Tracked:
        return state.read(region.buffer, window(region))

    match op:
        case Fill():
            values, taint = state.evaluate(op.value)
        case Gemm():
            old = None if state.value(op.clear) else read(op.c)
            values, taint = _gemm(op, read(op.a), read(op.b), old, op.live and state.sizes(op.live))
        case Copy() | Reduce() | Scan():
            values, taint = read(op.source)
            values = convert(values, op.source.buffer.dtype, dtype)
            if isinstance(op, Reduce):
                values, taint = _reduction(op, values, taint, None if op.clear else read(target))
            elif isinstance(op, Scan):
                values, taint = _scan(op, values, taint)
    state.write(target.buffer, window(target), values, taint)


def _along(taint: Taint, axis: int) -> Taint:
    return None if taint is None else taint.max(axis, keepdims=True, initial=0)


def _gemm(gemm: Gemm, a: Tracked, b: Tracked, old: Tracked | None, live: tuple[int, ...] | None) -> Tracked:
    result = gemm.c.buffer.dtype
    left, right = (
        convert(convert(values, region.buffer.dtype, gemm.dtype), gemm.dtype, result.working)
        for (values, _), region in ((a, gemm.a), (b, gemm.b))
    )
    total = left @ right if old is None else old[0] + left @ right
    if live is not None:
        kept, total = total, poisoned(total.shape, result.working)
        total[: live[0], : live[1]] = kept[: live[0], : live[1]]
    return convert(total, result.working, result), merged(_along(a[1], 1), _along(b[1], 0), old and old[1])


def _reduction(reduce: Reduce, values: Array, taint: Taint, old: Tracked | None) -> Tracked:
    result = reduce.target.buffer.dtype
    values = np.abs(values) if reduce.absolute else values
    if old is not None:
        values = np.concatenate([values, old[0][..., None]], axis=-1)
    propagating = _PROPAGATING if reduce.propagate_nan else {}
    start = build.reduction_identity(Op.ADD if reduce.absolute else reduce.op, result.working).value
    total = propagating.get(reduce.op, COMBINERS[reduce.op]).reduce(values, -1, values.dtype, initial=start)
    return _rounded_if_inexact(reduce.op, total, result), merged(
        None if taint is None else taint.max(-1), old and old[1]
    )


def _scan(scan: Scan, values: Array, taint: Taint) -> Tracked:
    result, order = scan.target.buffer.dtype, (..., slice(None, None, -1 if scan.reverse else 1))
    started = evaluate(scan.op, result.working, values, build.reduction_identity(scan.op, result.working).value)
    totals = COMBINERS[scan.op].accumulate(started[order], -1, values.dtype)[order]
    return _rounded_if_inexact(scan.op, totals, result), None if taint is None else np.maximum.accumulate(
        taint[order], -1
    )[order]


def _rounded_if_inexact(op: Op, totals: Array, dtype: DType) -> Array:
    return convert(totals, dtype.working, dtype) if rounds(op, dtype) else totals
