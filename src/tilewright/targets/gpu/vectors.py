"""The iterations that one thread runs side by side, and their loads and stores as moves that are as wide as can be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplifier
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.expressions import Buffer, CachePolicy, Const, Expr, Load, Select, Var
from tilewright.ir.statements import Region, Stmt
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Move, UnzeroedAlloc, element, thread_array, when


@dataclass
class Slot:
    """One iteration. `offsets` give its loop variables relative to the thread's first, which names its registers."""

    values: dict[Expr, Expr] = field(default_factory=dict)
    offsets: dict[Expr, int] = field(default_factory=dict)
    buffers: dict[Buffer, Buffer] = field(default_factory=dict)
    known: dict[Expr, Expr] = field(default_factory=dict)
    """For the current statement. Its loads from memory are put here first."""

    def child(self, values: Mapping[Expr, Expr], offsets: Mapping[Expr, int] = {}) -> Slot:
        return Slot({**self.values, **values}, {**self.offsets, **offsets}, dict(self.buffers))

    def __call__(self, expr: Expr) -> Expr:
        found = self.known.get(expr) or self.values.get(expr)
        if found is None:
            if isinstance(expr, Load):
                assert expr.buffer.space not in ("global", "shared"), f"{expr} was not fetched"
                found = self.place(Region.of(expr)).load()
            else:
                found = build.with_operands(expr, tuple(map(self, expr.operands)))
            self.known[expr] = found
        return found

    def buffer(self, buffer: Buffer) -> Buffer:
        return buffer.registers if buffer.space == "fragment" else self.buffers.get(buffer, buffer)

    def place(self, point: Region) -> Region:
        buffer = point.buffer
        if buffer.space != "fragment":
            return Region(self.buffer(buffer), tuple(map(self, point.origin)), cache=point.cache)
        forms = map(Affine.of, point.origin)
        offset = tuple(form.constant + sum(n * self.offsets[var] for var, n in form.terms.items()) for form in forms)
        return element(buffer.registers, buffer.known_layout.offsets[offset])


@dataclass(frozen=True)
class Vector:
    """Iterations that differ only in the scope's lane, and run only where `active` holds."""

    slots: list[Slot]
    active: Expr = build.TRUE

    def where(self, condition: Expr) -> Vector:
        return Vector(self.slots, build.all_of([self.active, condition]))

    def apart(self) -> list[Vector]:
        return [Vector([slot], self.active) for slot in self.slots]


@dataclass(frozen=True)
class Scope:
    """`varying` are the names, besides `lane`, whose values may differ within a vector."""

    facts: Facts
    lane: Var = field(default_factory=lambda: Var("lane"))
    varying: set[Var | Buffer] = field(default_factory=set)
    is_copy: bool = False
    """The statements are repeated, so what they bind needs new names."""
    has_effects: Expr = build.TRUE
    """False in a replica."""
    touched_later: frozenset[Buffer] | None = None
    """Within a group of asynchronous copies, the tiles that the rest of the group touches."""
    preloaded: frozenset[Buffer] = frozenset()
    """Within a `Preload`, the fragments whose old values nobody wants."""

    def before(self, block: Sequence[Stmt]) -> Scope:
        """The scope of what runs ahead of some statements."""
        if self.touched_later is None:
            return self
        return replace(self, touched_later=self.touched_later | buffers_read(block) | buffers_written(block))

    def along(self, block: Sequence[Stmt]) -> list[Scope]:
        """The scope of each statement of a block."""
        scopes = [self]
        for stmt in block[:0:-1]:
            scopes.append(scopes[-1].before([stmt]))
        return scopes[::-1]

    def knowing(self, facts: Facts) -> Scope:
        return replace(self, facts=facts)


def all_slots(vectors: Iterable[Vector]) -> list[Slot]:
    return [slot for vector in vectors for slot in vector.slots]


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
    """Whether its safe value is zero, which is what the hardware's own bounds checks give."""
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
        wanted, value = build.all_of([wanted, value.condition]), value.if_true
    if not isinstance(value, Load) or value.buffer.space != "global" or not reads_zero_outside(value.buffer):
        return None
    return value, wanted


class Transfers:
    """Makes the memory accesses of one statement, in some vectors of one length."""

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
        """Bring all that some expressions load from memory into registers.

        The branches for edges come last, unless an address needs their values, so that they hold up no other load.
        """
        edges: list[s.Stmt] = []
        for load in dict.fromkeys(load for expr in exprs for load in expr.loads if in_memory(load)):
            if any(map(in_memory, load.loads[:-1])):
                yield from edges
                edges = []
            point = s.Region.of(load)
            is_broadcast = not depends_on(load, {self.scope.lane, *self.scope.varying})
            width, check = 1 if is_broadcast else self.width(point), bounds_check(point, self.scope.facts)
            arrays: dict[object, list[Expr]] = {}
            for run, active in self.runs(self.count if is_broadcast else width):
                if (key := (run[0].place(point), active)) not in arrays:
                    array = thread_array(load.buffer.name, width, load.dtype)
                    arrays[key] = [element(array, n).load() for n in range(width)]
                    yield UnzeroedAlloc(array)
                    move, *edge = self.moves("load", point, (array, 0), run[:width], active, check)
                    edges += edge
                    yield move
                for position, slot in enumerate(run):
                    slot.known[load] = arrays[key][position % width]
        yield from edges

    def store(self, point: s.Region, value: Expr, widest_addition: int = 0) -> Iterator[s.Stmt]:
        """With `widest_addition`, add atomically instead, up to so many bytes at a time."""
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
            moves += self.moves(kind, point, held, run, build.all_of([active, self.scope.has_effects]), check)
        yield from moves

    def moves(
        self, kind: _Kind, point: s.Region, held: tuple[Buffer, int], run: list[Slot], active: Expr, check: Expr
    ) -> Iterator[s.Stmt]:
        def move(position: int, count: int, condition: Expr) -> Move:
            far, near = run[position].place(point), element(held[0], held[1] + position)
            source, target = (far, near) if kind == "load" else (near, far)
            return Move(source, target, count, build.all_of([active, condition]), adds=kind == "add")

        def passes(slot: Slot) -> Expr:
            return check if check is build.TRUE else self.simplify(slot(check))

        if self.is_same(check, len(run)):
            yield move(0, len(run), passes(run[0]))
        else:  # An edge may cut through it.
            is_whole = build.all_of([passes(run[0]), passes(run[-1])])
            yield move(0, len(run), is_whole)
            yield from when(build.negate(is_whole), (move(n, 1, passes(slot)) for n, slot in enumerate(run)))

    def preload(self, store: s.Store) -> Iterator[s.Stmt]:
        """Load into a fragment, with no arithmetic on what is loaded if its conditions can be the load's own."""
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
        readable = build.all_of([wanted, bounds_check(source, self.scope.facts)])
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
            runs = build.all_of([active, self.scope.has_effects, self.simplify(slot(writable))])
            result.append(Move(slot.place(source), slot.place(target), width, self.simplify(slot(readable)), runs))
        return result
