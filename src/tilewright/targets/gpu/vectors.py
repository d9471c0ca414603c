"""The iterations that one thread runs side by side, and their loads and stores as moves that are as wide as can be."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.analysis.instances import conjuncts
from tilewright.analysis.simplify import simplifier
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_touched
from tilewright.ir.expressions import Buffer, CachePolicy, Const, Expr, Load, Select, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Region, Stmt
from tilewright.targets.gpu.alignment import VECTOR_BYTES, unwrapped
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import EdgeBranch, Move, Realign, UnzeroedAlloc, element, thread_array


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
    mask: Expr = build.TRUE
    """The lanes of a vector that run. It is a condition on `lane`, which holds for an interval of them."""

    def before(self, block: Sequence[Stmt]) -> Scope:
        """The scope of what runs ahead of some statements."""
        if self.touched_later is None:
            return self
        return replace(self, touched_later=self.touched_later | buffers_touched(block))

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
_WORD_BYTES = 4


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


def realigned_width(point: s.Region, lane: Var, varying: Collection[object], context: Context) -> int:
    """How many lanes two aligned loads can serve, wherever they start. The loads also read their neighbours."""
    tensor, (indices, _) = point.buffer, unwrapped(point.origin, lane, varying)
    is_constant = tensor.space == "global" and not context.dependences.others_may_write(tensor)
    is_contiguous = context.alignment.contiguous_axis(tensor, indices, lane, varying) is not None
    is_narrow = tensor.dtype.bytes <= _WORD_BYTES
    return VECTOR_BYTES // tensor.dtype.bytes if is_constant and is_contiguous and is_narrow else 1


def _branches_first(statements: list[s.Stmt]) -> list[s.Stmt]:
    return sorted(statements, key=lambda stmt: isinstance(stmt, Realign))


class Transfers:
    """Makes the memory accesses of one statement, in some vectors of one length."""

    def __init__(self, vectors: Sequence[Vector], scope: Scope, context: Context) -> None:
        self.vectors, self.scope, self.context = vectors, scope, context
        self.count, self.simplify = len(vectors[0].slots), simplifier(scope.facts)
        for slot in all_slots(vectors):
            slot.known = {}

    def width(self, point: s.Region) -> int:
        """Where its indices do not wrap around."""
        lane, varying = self.scope.lane, self.scope.varying
        indices, _ = unwrapped(point.origin, lane, varying)
        return self.context.alignment.width(point.buffer, indices, lane, self.count, varying)

    def is_same(self, condition: Expr, width: int) -> bool:
        return self.context.alignment.is_same_for(condition, self.scope.lane, width, self.scope.varying)

    def runs(self, width: int) -> Iterator[tuple[list[Slot], Expr]]:
        for vector in self.vectors:
            yield from ((vector.slots[start : start + width], vector.active) for start in range(0, self.count, width))

    def fetch(self, exprs: Iterable[Expr]) -> Iterator[s.Stmt]:
        """Bring all that some expressions load from memory into registers.

        What follows a load comes after the others, unless an address needs its value, so that it holds none of them up.
        """
        later: list[s.Stmt] = []
        for load in dict.fromkeys(load for expr in exprs for load in expr.loads if in_memory(load)):
            if any(map(in_memory, load.loads[:-1])):
                yield from _branches_first(later)
                later = []
            for stmt in self._fetch(load):
                if isinstance(stmt, EdgeBranch | Realign):
                    later.append(stmt)
                else:
                    yield stmt
        yield from _branches_first(later)

    def _fetch(self, load: Load) -> Iterator[s.Stmt]:
        point, scope = s.Region.of(load), self.scope
        is_broadcast = not depends_on(load, {scope.lane, *scope.varying})
        width, check = 1 if is_broadcast else self.width(point), bounds_check(point, scope.facts)
        realigned = realigned_width(point, scope.lane, scope.varying, self.context)
        is_realigned = width * load.dtype.bytes <= _WORD_BYTES and realigned > 1 and self.count % realigned == 0
        width, arrays = realigned if is_realigned else width, dict[object, list[Expr]]()
        check = check if is_broadcast else build.all_of([check, scope.mask])
        for run, active in self.runs(self.count if is_broadcast else width):
            masks = tuple(dict.fromkeys(self.in_slot(scope.mask, slot) for slot in run))
            if (key := (run[0].place(point), active, masks)) not in arrays:
                array = thread_array(load.buffer.name, width, load.dtype)
                arrays[key] = [element(array, n).load() for n in range(width)]
                active = build.all_of([active, build.balanced(Op.OR, masks, build.FALSE)]) if is_broadcast else active
                yield UnzeroedAlloc(array)
                if is_realigned:
                    yield from self._realigned(point, array, run, active, check)
                else:
                    yield from self.moves("load", point, (array, 0), run[:width], active, check)
            for position, slot in enumerate(run):
                slot.known[load] = arrays[key][position % width]

    def _realigned(
        self, point: s.Region, array: Buffer, run: list[Slot], active: Expr, check: Expr
    ) -> Iterator[s.Stmt]:
        """Load the two aligned vectors that a run lies across, and shift its elements out of them."""
        lane, varying, alignment, count = self.scope.lane, self.scope.varying, self.context.alignment, len(run)
        indices, _ = unwrapped(point.origin, lane, varying)
        axis = alignment.contiguous_axis(point.buffer, indices, lane, varying)
        starts = tuple(build.substitute(index, {lane: build.ZERO}) for index in indices)
        shift, first = run[0](alignment.misalignment(point.buffer, starts, count)), tuple(map(run[0], indices))

        def aligned(offset: int) -> s.Region:
            origin = (build.add(build.sub(at, shift), offset) if n == axis else at for n, at in enumerate(first))
            return replace(point, origin=tuple(map(self.simplify, origin)))

        ends = (bounds_check(aligned(offset), self.scope.facts) for offset in (0, 2 * count - 1))
        is_whole, both = (
            build.all_of([self._is_whole(point, run, check), *ends]),
            thread_array("both", 2 * count, array.dtype),
        )
        yield UnzeroedAlloc(both)
        yield from (Move(aligned(n), element(both, n), count, build.all_of([active, is_whole])) for n in (0, count))
        singly = (self.moves("load", point, (both, n), [slot], active, check) for n, slot in enumerate(run))
        yield from self._at_edge(point, run, check, is_whole, itertools.chain.from_iterable(singly))
        yield Realign(element(both, 0), element(array, 0), count, build.select(is_whole, shift, build.ZERO))

    def store(self, point: s.Region, value: Expr, widest_addition: int = 0) -> Iterator[s.Stmt]:
        """With `widest_addition`, add atomically instead, up to so many bytes at a time."""
        width, check = self.width(point), build.all_of([bounds_check(point, self.scope.facts), self.scope.mask])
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
        """One access for the whole run. Where an edge may cut through it, there is a branch with one for each lane."""

        straight, _ = unwrapped(point.origin, self.scope.lane, self.scope.varying)

        def move(position: int, count: int, condition: Expr) -> Move:
            far, near = run[position].place(point), element(held[0], held[1] + position)
            if straight != point.origin:
                indices = map(run[position], straight if count > 1 else point.origin)
                far = replace(far, origin=tuple(map(self.simplify, indices)))
            source, target = (far, near) if kind == "load" else (near, far)
            return Move(source, target, count, build.all_of([active, condition]), adds=kind == "add")

        if len(run) == 1 or (self.is_same(check, len(run)) and not self._wraps(point, check)):
            yield move(0, len(run), self.in_slot(check, run[0]))
        else:
            yield move(0, len(run), is_whole := self._is_whole(point, run, check))
            singly = (move(position, 1, self.in_slot(check, slot)) for position, slot in enumerate(run))
            yield from self._at_edge(point, run, check, is_whole, singly)

    def in_slot(self, condition: Expr, slot: Slot) -> Expr:
        return condition if condition is build.TRUE else self.simplify(slot(condition))

    def _wraps(self, point: s.Region, check: Expr) -> list[Expr]:
        return unwrapped([*point.origin, check], self.scope.lane, self.scope.varying)[1]

    def _is_whole(self, point: s.Region, run: list[Slot], check: Expr) -> Expr:
        """The condition that a run's elements are neighbours, and all pass the check."""
        (straight,), _ = unwrapped([check], self.scope.lane, self.scope.varying)
        tests = [*map(build.negate, self._wraps(point, check)), straight]
        return build.all_of(self.in_slot(test, slot) for test in tests for slot in (run[0], run[-1]))

    def _at_edge(
        self, point: s.Region, run: list[Slot], check: Expr, is_whole: Expr, moves: Iterable[s.Stmt]
    ) -> Iterator[s.Stmt]:
        """Some moves, for a run that is neither whole nor wholly beyond an edge."""

        def at_either_end(test: Expr) -> Expr:
            return build.apply(Op.OR, self.in_slot(test, run[0]), self.in_slot(test, run[-1]))

        is_touched = build.all_of(map(at_either_end, conjuncts([check])))
        has_any = build.balanced(Op.OR, [*map(at_either_end, self._wraps(point, check)), is_touched], build.FALSE)
        if (is_cut := build.all_of([build.negate(is_whole), has_any])) is not build.FALSE:
            yield EdgeBranch(is_cut, s.Block(moves))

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
        if unwrapped([*source.origin, *target.origin], self.scope.lane, self.scope.varying)[1]:
            return None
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
