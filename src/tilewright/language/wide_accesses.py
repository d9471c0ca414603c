"""A thread's loads and stores of 32 to 256 bits at once, whatever the buffer's dtype.

Each is a short serial loop between the buffer and a local array, which a GPU merges where it knows the alignment.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.loops import each_element, only_if
from tilewright.frontend.names import snapshot
from tilewright.frontend.packed import from_code, to_code, unsigned
from tilewright.frontend.pointers import Pointer, as_pointer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_condition, as_index, as_value, describe
from tilewright.frontend.vectors import lanes_of, reinterpreted, vector, vector_type
from tilewright.frontend.views import view
from tilewright.ir import build
from tilewright.ir.expressions import Expr, Space
from tilewright.language.memory import alloc_local

_MEMORIES = {"global": "a tensor", "shared": "a shared tile"}


def _pointer_in(name: str, space: Space, place: object) -> Pointer:
    pointer = as_pointer(name, place)
    if pointer.whole.storage.space != space:
        raise CompileError(f"{name} takes a place in {_MEMORIES[space]}, and {pointer.whole.name} is not one")
    return pointer


class _Run:
    """The elements that hold so many bits from a position, and a local array of as many unsigned integers."""

    def __init__(self, name: str, space: Space, place: object, bits: int) -> None:
        self._start = _as_integers(_pointer_in(name, space, place))
        self._stored = self._start.whole.dtype
        if bits < self._stored.bits:
            raise CompileError(f"{name} moves less than one {self._stored}", "Take a T.view of a narrower dtype.")
        self.unit, self.count = Dtype(unsigned(self._stored.bits)), bits // self._stored.bits
        self.held = alloc_local(self.count, self.unit)

    @contextmanager
    def _each(self, pred: object) -> Iterator[tuple[Element, Element]]:
        guard = nullcontext() if pred is None else only_if(*tracer().freeze(as_condition(pred)))
        with guard, each_element(self.held.box.shape, serial=True) as (number,):
            yield self._start.element(number, aligned_run=self.count).place(), Element(self.held, (number,)).place()

    def load(self, pred: object) -> None:
        with self._each(pred) as (far, near):
            near.store(to_code(far, self._stored))

    def store(self, pred: object) -> None:
        with self._each(pred) as (far, near):
            far.store(from_code(near, self._stored))


def _as_integers(pointer: Pointer) -> Pointer:
    """The same place in whole bytes or more. A narrow float would lose a NaN's bits on its way through a register."""
    whole, indices = pointer.whole.resolved(pointer.indices)
    if whole.dtype.width == 4:
        return Pointer(WholeBuffer(whole.storage), (*indices[:-1], build.floordiv(indices[-1], 2)))
    if (stored := whole.storage.dtype).working is not stored:
        with suppress(CompileError):  # A strided tensor has no view.
            return Pointer(view(whole, dtype=unsigned(stored.bits)), indices)
    return Pointer(WholeBuffer(whole.storage), indices)


def _load(name: str, space: Space, bits: int, src: object, pred: object) -> Any:
    run = _Run(name, space, src, bits)
    for number in range(run.count if pred is not None else 0):
        run.held[number] = 0
    run.load(pred)
    units = [snapshot(run.held[number]) for number in range(run.count)]
    loaded = vector(units, run.unit) if run.count > 1 else units[0]
    return reinterpreted(loaded, Dtype("uint32").with_lanes(bits // 32))


def _store(name: str, space: Space, bits: int, dst: object, value: object, pred: object) -> None:
    if (kind := vector_type(value)) is None:
        if as_value(value).expr.dtype.is_float or bits > 64:
            remedy = "Give what a load of that width gives, a vector, or the result of T.reinterpret."
            raise CompileError(f"{name} stores {bits} bits, not {describe(value)}", remedy)
        value = Dtype(unsigned(bits))(value)
    elif kind.width != bits:
        raise CompileError(f"{name} stores {bits} bits, and {describe(value)} has {kind.width}")
    run = _Run(name, space, dst, bits)
    for number, unit in enumerate(lanes_of(reinterpreted(value, run.unit.with_lanes(run.count)), run.count)):
        run.held[number] = unit
    run.store(pred)


def _ldg(bits: int) -> Callable[..., Any]:
    def function(src: object, pred: object = None) -> Any:
        """The bits at an aligned place in a tensor, as a uint32 or a vector of them. They are zero unless `pred`."""
        return _load(f"T.ldg{bits}", "global", bits, src, pred)

    return function


def _stg(bits: int) -> Callable[..., None]:
    def function(dst: object, value: object, pred: object = None) -> None:
        """Write the bits of an integer or a vector at an aligned place in a tensor, where `pred` holds."""
        _store(f"T.stg{bits}", "global", bits, dst, value, pred)

    return function


def _lds(bits: int) -> Callable[[object], Any]:
    def function(src: object) -> Any:
        """The bits at an aligned place in a shared tile, as a uint32 or a vector of them."""
        return _load(f"T.lds{bits}", "shared", bits, src, None)

    return function


def _sts(bits: int) -> Callable[[object, object], None]:
    def function(dst: object, value: object) -> None:
        """Write the bits of an integer or a vector at an aligned place in a shared tile."""
        _store(f"T.sts{bits}", "shared", bits, dst, value, None)

    return function


ldg32, ldg64, ldg128, ldg256 = map(_ldg, (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = map(_stg, (32, 64, 128, 256))
lds32, lds64, lds128 = map(_lds, (32, 64, 128))
sts32, sts64, sts128 = map(_sts, (32, 64, 128))


def __ldg(load_or_buf: object, index: object = None) -> Value:
    """A plain load: of `x[i]`, or of a tensor at a flat `index`."""
    offset: Expr = build.ZERO if index is None else as_index(index, "T.__ldg's `index`")
    loaded: Value = snapshot(_pointer_in("T.__ldg", "global", load_or_buf).element(offset))
    return loaded
