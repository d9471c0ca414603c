"""The iterations that one thread runs side by side, and what each makes of a loop's expressions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.statements import Region, Stmt
from tilewright.targets.gpu.nodes import element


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
        return Vector(self.slots, both(self.active, condition))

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
        """For what runs ahead of some statements."""
        if self.touched_later is None:
            return self
        return replace(self, touched_later=self.touched_later | buffers_read(block) | buffers_written(block))

    def along(self, block: Sequence[Stmt]) -> list[Scope]:
        """For each statement of a block."""
        scopes = [self]
        for stmt in block[:0:-1]:
            scopes.append(scopes[-1].before([stmt]))
        return scopes[::-1]

    def knowing(self, facts: Facts) -> Scope:
        return replace(self, facts=facts)


def both(*conditions: Expr) -> Expr:
    return build.all_of(conditions)


def all_slots(vectors: Iterable[Vector]) -> list[Slot]:
    return [slot for vector in vectors for slot in vector.slots]
