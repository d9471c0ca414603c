"""Turns the loads and stores of a vector of iterations into moves, as wide as their alignment and bounds allow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplifier
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Buffer, CachePolicy, Const, Expr, Load, Select
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Move, UnzeroedAlloc, element, thread_array
from tilewright.targets.gpu.slots import Scope, Slot, Vector, all_slots, both

_Kind = Literal["load", "store", "add"]


def in_memory(point: s.Region | Load) -> bool:
    return point.buffer.space in ("global", "shared")


def bounds_check(point: s.Region, facts: Facts) -> Expr:
    """The part of being in range that is not proved."""
    checks: list[Expr] = []
    for index, size in zip(point.origin, point.buffer.shape, strict=True):
        checks += [] if facts.proves_at_most(build.ZERO, index) else [build.at_most(0, index)]
        checks += [] if facts.proves_at_most(index, size, 1) else [build.less(index, size)]
    return build.all_of(checks)


def reads_zero_outside(tensor: Buffer) -> bool:
    """As the hardware's own bounds checks do."""
    return build.safe_value(tensor) is build.const(0, tensor.dtype)


def _run_of(values: list[Expr]) -> tuple[Buffer, int] | None:
    """The array and the first element, if these are an aligned run of its elements. They can then move as words."""
    match values[0]:
        case Load(buffer=Buffer(space="local", shape=(Const(value=size),)) as array, indices=(Const(value=first),)):
            is_run = values == [element(array, first + n).load() for n in range(len(values))]
            return (array, first) if is_run and first % len(values) == 0 and 0 <= first <= size - len(values) else None
    return None


def _gathered(value: Expr) -> tuple[Load, Expr] | None:
    """For a value that is a tensor's element or else zero: the element, and when it is wanted."""
    wanted: Expr = build.TRUE
    zero = build.const(0, value.dtype)
    while isinstance(value, Select) and value.if_false is zero:
        wanted, value = both(wanted, value.condition), value.if_true
    if not isinstance(value, Load) or value.buffer.space != "global" or not reads_zero_outside(value.buffer):
        return None
    return value, wanted


class Transfers:
    """For one statement, in some vectors of one length."""

    def __init__(self, vectors: Sequence[Vector], scope: Scope, context: Context) -> None:
        self.vectors, self.scope, self.context = vectors, scope, context
        self.count, self.simplify = len(vectors[0].slots), simplifier(scope.facts)
        for slot in all_slots(vectors):
            slot.known = {}

    def width(self, point: s.Region) -> int:
        return self.context.alignment.width(point.buffer, point.origin, self.scope.lane, self.count, self.scope.varying)

    def is_same(self, condition: Expr, width: int) -> bool:
        return self.context.alignment.is_same_for(condition, self.scope.lane, width, self.scope.varying)

    def runs(self, width: int) -> Iterator[tuple[list[Slot], Expr]]:
        for vector in self.vectors:
            yield from ((vector.slots[start : start + width], vector.active) for start in range(0, self.count, width))

    def fetch(self, exprs: Iterable[Expr]) -> Iterator[s.Stmt]:
        """Bring all that some expressions load from memory into registers."""
        for load in dict.fromkeys(load for expr in exprs for load in expr.loads if in_memory(load)):
            point = s.Region.of(load)
            is_broadcast = not depends_on(load, {self.scope.lane, *self.scope.varying})
            width, check = 1 if is_broadcast else self.width(point), bounds_check(point, self.scope.facts)
            arrays: dict[object, list[Expr]] = {}
            for run, active in self.runs(self.count if is_broadcast else width):
                if (key := (run[0].place(point), active)) not in arrays:
                    array = thread_array(load.buffer.name, width, load.dtype)
                    arrays[key] = [element(array, n).load() for n in range(width)]
                    yield UnzeroedAlloc(array)
                    yield from self.moves("load", point, (array, 0), run[:width], active, check)
                for position, slot in enumerate(run):
                    slot.known[load] = arrays[key][position % width]

    def store(self, point: s.Region, value: Expr, widest_addition: int = 0) -> Iterator[s.Stmt]:
        """Or add atomically, up to so many bytes at a time."""
        width, check = self.width(point), bounds_check(point, self.scope.facts)
        width = min(width, widest_addition // value.dtype.bytes or width)
        moves: list[s.Stmt] = []
        for run, active in self.runs(width):
            values = [slot(value) for slot in run]
            if (held := _run_of(values)) is None:
                held = thread_array("outgoing", width, value.dtype), 0
                yield UnzeroedAlloc(held[0])
                yield from (element(held[0], n).store((), each, None) for n, each in enumerate(values))
            kind: _Kind = "add" if widest_addition else "store"
            moves += self.moves(kind, point, held, run, both(active, self.scope.has_effects), check)
        yield from moves

    def moves(
        self, kind: _Kind, point: s.Region, held: tuple[Buffer, int], run: list[Slot], active: Expr, check: Expr
    ) -> Iterator[s.Stmt]:
        def move(position: int, count: int, condition: Expr) -> Move:
            far, near = run[position].place(point), element(held[0], held[1] + position)
            source, target = (far, near) if kind == "load" else (near, far)
            return Move(source, target, count, both(active, condition), adds=kind == "add")

        def passes(slot: Slot) -> Expr:
            return check if check is build.TRUE else self.simplify(slot(check))

        if self.is_same(check, len(run)):
            yield move(0, len(run), passes(run[0]))
        else:  # An edge may cut through it.
            singly = s.Block(move(position, 1, passes(slot)) for position, slot in enumerate(run))
            yield s.If(both(passes(run[0]), passes(run[-1])), s.Block([move(0, len(run), build.TRUE)]), singly)

    def preload(self, store: s.Store) -> Iterator[s.Stmt]:
        """Into a fragment, with no arithmetic on what is loaded if its conditions can be the load's own."""
        value, transfers = store.value, self
        if (gather := _gathered(value)) and self.is_same(gather[1], self.count):
            value, wanted = gather
            yield from self.fetch([wanted])
            vectors = [vector.where(self.simplify(vector.slots[0](wanted))) for vector in self.vectors]
            transfers = Transfers(vectors, self.scope, self.context)
        yield from transfers.fetch([value])
        for vector in self.vectors:
            places, values = [slot.place(store.writes[0]) for slot in vector.slots], [x(value) for x in vector.slots]
            source, target = _run_of(values), _run_of([place.load() for place in places])
            if source and target:
                yield Move(element(*source), element(*target), self.count)
            else:
                yield from (place.store((), each, None) for place, each in zip(places, values, strict=True))

    def copy_asynchronously(self, store: s.Store) -> list[s.Stmt] | None:
        if not (gather := _gathered(store.value)):
            return None
        value, wanted = gather
        source, (target,) = s.Region.of(value), store.writes
        readable = both(wanted, bounds_check(source, self.scope.facts))
        writable, width = bounds_check(target, self.scope.facts), min(self.width(source), self.width(target))
        while width > 1 and not (self.is_same(readable, width) and self.is_same(writable, width)):
            width //= 2
        if width * value.dtype.bytes not in self.context.architecture.async_copy_bytes:
            return None
        if source.cache == CachePolicy("cg") and width * value.dtype.bytes < VECTOR_BYTES:
            text = f"only a copy of {VECTOR_BYTES} bytes can bypass L1, and these are of {width * value.dtype.bytes}"
            self.context.report.warn(store, "cache", text, "Start each row on 16 bytes, and give each thread as many.")
        result = list(self.fetch([wanted, *source.origin, *target.origin]))
        for (slot, *_), active in self.runs(width):
            runs = both(active, self.scope.has_effects, self.simplify(slot(writable)))
            result.append(Move(slot.place(source), slot.place(target), width, self.simplify(slot(readable)), runs))
        return result
