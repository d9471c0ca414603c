"""The values and memory of a running kernel, and how expressions and accesses act on them.

A value is a scalar, or an array with one lane for each `Parallel` iteration or each thread. `active` masks the lanes
that control flow has reached. A float narrower than 32 bits is a float32 everywhere but in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tilewright.interpreter.checker import Checker, Taint, merged
from tilewright.interpreter.memory import (
    Elements,
    Memory,
    Place,
    Window,
    overlapping_cells,
    own_cells,
    poisoned,
    within,
)
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Reinterpret, Select, Var
from tilewright.ir.operators import Array, Op, convert, evaluate, reinterpret
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Function, Region
from tilewright.ir.traversal import walk

Tracked = tuple[Array, Taint]


class State:
    def __init__(self, function: Function, arguments: Mapping[Buffer | Var, Array]) -> None:
        self.checker = Checker(function.scratch)
        self.active: Array = np.True_
        self.thread: Array = np.int64(0)
        self.scalars: dict[Buffer | Var, Tracked] = {}
        self.memories: dict[Buffer, Memory] = {}
        touched = {region.buffer for stmt in walk(function.body) for region in regions_touched(stmt)}
        self._units: dict[Buffer, int] = {}
        """The bytes of the narrowest type that each memory is seen as."""
        for view in (*touched, *(view.memory for view in touched)):
            self._units[view.memory] = min(view.dtype.bytes, self._units.get(view.memory, view.dtype.bytes))
        self.pause: Callable[[], None] = lambda: None
        """Comes before each atomic on a tensor that is read atomically, and each iteration of a wait."""
        for name, value in arguments.items():
            if isinstance(name, Var):
                self.scalars[name] = name.dtype.working.numpy.type(value), None
            elif value is not None:
                self.attach(name, value)
        used = {tensor: memory.array for tensor, memory in self.memories.items() if tensor in self._units}
        for group in overlapping_cells(used, self._units):
            self.memories |= {tensor: replace(self.memories[tensor], shared_cells=group[tensor]) for tensor in group}
            self.checker.overlapping.append(set(group))

    # Memory

    def attach(self, buffer: Buffer, array: Array) -> Memory:
        cells = own_cells(array, self._units.get(buffer, array.itemsize))
        self.memories[buffer] = Memory(array, cells, cells)
        return self.memories[buffer]

    def leave_unwritten(self, tensor: Buffer, *, poisons: bool) -> None:
        if (memory := self.memories[tensor]).is_checked:
            if poisons:
                memory.array[...] = poisoned((), tensor.dtype)
            self.checker.allocated(memory)

    def allocate(self, buffer: Buffer) -> None:
        if buffer.space == "var":
            self.scalars[buffer] = buffer.dtype.working.numpy.type(0), None
        else:
            threads = (self.thread.size,) if buffer.space == "local" else ()
            self.checker.allocated(self.attach(buffer, poisoned(threads + self.sizes(buffer.shape), buffer.dtype)))

    def array(self, buffer: Buffer) -> Array:
        array = self.memories[buffer.memory].array
        if buffer.base is None:
            return array
        shape = self.sizes(buffer.shape)
        return (
            array.reshape(-1)
            .view(np.uint8)[: math.prod(shape) * buffer.dtype.bytes]
            .view(buffer.dtype.numpy)
            .reshape(shape)
        )

    def elements(self, buffer: Buffer, indices: list[Tracked], lanes: Array, *, each_lane: bool) -> Elements:
        """With `each_lane`, an element that all lanes share is listed once for each of them."""
        positions = ([self.thread] if buffer.space == "local" else []) + [position for position, _ in indices]
        self.checker.require_sound(merged(*(taint for _, taint in indices)), lanes, f"indexes {buffer.name}")
        if each_lane and self.checker.lanes is not None:
            lanes = np.broadcast_to(lanes, self.checker.lanes.shape)
        elif not any(np.ndim(position) for position in positions):
            lanes = lanes.any()
        return Elements.at(self.array(buffer), positions, lanes)

    def outside(self, buffer: Buffer, indices: list[Tracked], lanes: Array) -> tuple[Array, str] | None:
        """The lanes whose index is outside a tile, if any, and what to say of the first."""
        if not buffer.is_tile:
            return None
        positions = [position for position, _ in indices]
        if not (missed := lanes & ~within(self.sizes(buffer.shape), positions)).any():
            return None
        missed, *positions = np.broadcast_arrays(missed, *positions)
        first = tuple(int(position[missed][0]) for position in positions)
        return missed, f"index {first} is outside the {format_shape(buffer.shape)} tile {buffer.name}"

    def written_elements(self, buffer: Buffer, indices: list[Tracked], *, each_lane: bool) -> Elements:
        if outside := self.outside(buffer, indices, self.active):
            raise self.checker.fault(outside[1])
        return self.elements(buffer, indices, self.active, each_lane=each_lane)

    def window(self, region: Region) -> Window:
        return Window.at(self.array(region.buffer), self.integers(region.origin), region.axes, self.sizes(region.shape))

    def read(self, buffer: Buffer, place: Place) -> Tracked:
        array, memory = self.array(buffer), self.memories[buffer.memory]
        # A 4-bit value is stored by atomics on its byte, and may be read while the byte's other half is written.
        is_half = buffer.is_packed and isinstance(place, Elements)
        self.checker.access("atomically reads" if is_half else "reads", buffer, memory, array, place)
        working = buffer.dtype.working.numpy
        values = place.spread(
            array[place.key].astype(working), working.type(buffer.safe_value.value if buffer.safe_value else 0)
        )
        return values, self.checker.taint_of(buffer, memory, array, place)

    def write(self, buffer: Buffer, place: Place, values: Array, taint: Taint) -> None:
        array, memory, checker = self.array(buffer), self.memories[buffer.memory], self.checker
        if isinstance(place, Elements) and not place.wanted.any():
            return
        new, bits = place.pick(values).astype(array.dtype), f"u{array.itemsize}"
        checker.stored(buffer, memory, array, place, taint)
        if buffer.space == "global" or checker.watches_lanes(buffer) or checker.strand:
            changes = np.asarray(array[place.key]).view(bits) != new.view(bits)
            checker.access("writes", buffer, memory, array, place, changes)
        array[place.key] = new if place.key else new[-1]
        if isinstance(place, Elements) and memory.is_checked and place.key:
            checker.check_one_value(buffer, array.shape, place, (array[place.key] != new) & (new == new))

    # Expressions

    def value(self, expr: Expr, use: str = "decides a branch or a loop") -> Array:
        """A value that must be sound."""
        value, taint = self.evaluate(expr)
        self.checker.require_sound(taint, self.active, use)
        self.checker.branch(expr, value, self.active)
        return value

    def integers(self, exprs: tuple[Expr, ...]) -> tuple[int, ...]:
        return tuple(e.value if isinstance(e, Const) else int(self.value(e, "places or sizes a tile")) for e in exprs)

    def sizes(self, exprs: tuple[Expr, ...]) -> tuple[int, ...]:
        return tuple(max(size, 0) for size in self.integers(exprs))

    def evaluate(self, expr: Expr, lanes: Array = None, known: dict[Expr, Tracked] | None = None) -> Tracked:
        """An expression's value in `lanes`, by default the active ones."""
        known = {} if known is None else known
        if expr not in known:
            known[expr] = self._compute(expr, self.active if lanes is None else lanes, known)
        return known[expr]

    def _compute(self, expr: Expr, lanes: Array, known: dict[Expr, Tracked]) -> Tracked:
        if isinstance(expr, Select):
            return self._select(expr, lanes, known)
        operands = [self.evaluate(operand, lanes, known) for operand in expr.operands]
        values, taint = [value for value, _ in operands], merged(*(taint for _, taint in operands))
        match expr:
            case Const():
                return expr.dtype.working.numpy.type(expr.value), None
            case Var():
                return self.scalars[expr]
            case Apply(op=Op.AND | Op.OR) if taint is not None and expr.dtype is BOOL:
                for value, doubt in operands:  # A sound operand may decide the result alone.
                    taint = np.where((value == (expr.op is Op.OR)) & (doubt is None or doubt == 0), 0, taint)
                return evaluate(expr.op, BOOL, *values), taint
            case Apply():
                return evaluate(expr.op, expr.args[0].dtype, *values), taint
            case Cast():
                return convert(values[0], expr.value.dtype, expr.dtype), taint
            case Reinterpret():
                return reinterpret(values[0], expr.value.dtype, expr.dtype), taint
        assert isinstance(expr, Load)
        if expr.buffer.space == "var":
            return self.scalars[expr.buffer]
        if self.checker.watches_lanes(expr.buffer) and not any(np.ndim(value) for value in values):
            self.read(expr.buffer, self.elements(expr.buffer, operands, lanes, each_lane=True))
        value, taint = self.read(expr.buffer, self.elements(expr.buffer, operands, lanes, each_lane=False))
        outside = self.outside(expr.buffer, operands, lanes)
        return value, taint if outside is None else merged(taint, self.checker.tainted(*outside))

    def _select(self, expr: Select, lanes: Array, known: dict[Expr, Tracked]) -> Tracked:
        condition, taint = self.evaluate(expr.condition, lanes, known)
        self.checker.branch(expr.condition, condition, lanes)
        # A load gives nothing for the lanes that do not take its side, so only what loads nothing can be shared.
        (first, first_taint), (second, second_taint) = (
            self.evaluate(side, lanes & taken, dict(known) if side.loads else known)
            for side, taken in ((expr.if_true, condition), (expr.if_false, ~condition))
        )
        if first_taint is not None or second_taint is not None:
            taint = merged(
                taint, np.where(condition, *(0 if side is None else side for side in (first_taint, second_taint)))
            )
        return np.where(condition, first, second), taint
