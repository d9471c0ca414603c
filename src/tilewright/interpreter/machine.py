"""Runs statements. A `Parallel` runs all of its iterations at once, as the lanes of NumPy arrays.

Outside a `Parallel` there is one lane, and every value is a scalar. `active` masks the lanes that control flow has
reached; a loop's `Break` and `Continue` switch lanes off until the loop or the iteration ends.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np

from tilewright.errors import KernelError
from tilewright.interpreter import memory, tiles
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Reinterpret, Select, Var
from tilewright.ir.operators import Array, convert, evaluate, reinterpret
from tilewright.ir.printer import format_shape

_LANES_AT_ONCE = 1 << 20


def run(function: s.Function, arguments: Mapping[Buffer | Var, Array]) -> None:
    """Run a function on arrays for its tensors, and numbers for its scalars and sizes."""
    with np.errstate(all="ignore"):
        _Machine(arguments).block(function.body)


class _Machine:
    def __init__(self, arguments: Mapping[Buffer | Var, Array]) -> None:
        self.values: dict[Buffer | Var, Array] = {
            name: name.dtype.working.numpy.type(value) if isinstance(name, Var) else value
            for name, value in arguments.items()
        }
        self.active: Array = np.True_
        self.broken: Array = np.False_
        self.in_parallel = False
        self.block_index: tuple[int, ...] = ()
        self.current: s.Stmt | None = None

    def fail(self, problem: str, remedy: str = "") -> KernelError:
        place = f" in block {self.block_index}" if self.block_index else ""
        return KernelError(problem + place, remedy, self.current.location if self.current else None)

    def evaluate(self, expr: Expr, lanes: Array = None, known: dict[Expr, Array] | None = None) -> Array:
        """An expression's value in `lanes`, by default the active ones."""
        known = {} if known is None else known
        if expr not in known:
            known[expr] = self._compute(expr, self.active if lanes is None else lanes, known)
        return known[expr]

    def _compute(self, expr: Expr, lanes: Array, known: dict[Expr, Array]) -> Array:
        if isinstance(expr, Select):
            condition = self.evaluate(expr.condition, lanes, known)
            return np.where(
                condition,
                self.evaluate(expr.if_true, lanes & condition, known),
                self.evaluate(expr.if_false, lanes & ~condition, known),
            )
        operands = [self.evaluate(operand, lanes, known) for operand in expr.operands]
        match expr:
            case Const():
                return expr.dtype.working.numpy.type(expr.value)
            case Var():
                return self.values[expr]
            case Apply():
                return evaluate(expr.op, expr.args[0].dtype, *operands)
            case Cast():
                return convert(operands[0], expr.value.dtype, expr.dtype)
            case Reinterpret():
                return reinterpret(operands[0], expr.value.dtype, expr.dtype)
        assert isinstance(expr, Load)
        if expr.buffer.space == "var":
            return self.values[expr.buffer]
        inside = self._inside(expr.buffer, operands, lanes)
        return memory.gather(self.values[expr.buffer], operands, inside, self.evaluate(build.safe_value(expr.buffer)))

    def _inside(self, buffer: Buffer, indices: list[Array], lanes: Array) -> Array:
        inside = memory.within(self.values[buffer], indices)
        if buffer.is_tile and (lanes & ~inside).any():
            outside, *positions = np.broadcast_arrays(lanes & ~inside, *indices)
            first = tuple(int(position[outside][0]) for position in positions)
            raise self.fail(f"index {first} is outside the {format_shape(buffer.shape)} tile {buffer.name}")
        return inside

    def integers(self, exprs: tuple[Expr, ...]) -> tuple[int, ...]:
        return tuple(expr.value if isinstance(expr, Const) else int(self.evaluate(expr)) for expr in exprs)

    def sizes(self, exprs: tuple[Expr, ...]) -> tuple[int, ...]:
        return tuple(max(size, 0) for size in self.integers(exprs))

    def window(self, region: s.Region) -> memory.Window:
        return memory.Window(
            self.values[region.buffer], self.integers(region.origin), region.axes, self.sizes(region.shape)
        )

    def read(self, region: s.Region) -> Array:
        return self.window(region).read(self.evaluate(build.safe_value(region.buffer)))

    def block(self, block: s.Block) -> None:
        for stmt in block:
            if not self.active.any():
                return
            self.current = stmt
            self.statement(stmt)

    def statement(self, stmt: s.Stmt) -> None:
        match stmt:
            case s.Let():
                self.values[stmt.var] = self.evaluate(stmt.value)
            case s.Alloc():
                self.values[stmt.buffer] = memory.poisoned(self.sizes(stmt.buffer.shape), stmt.buffer.dtype)
            case s.Store(buffer=Buffer(space="var")):
                self.values[stmt.buffer] = np.where(self.active, self.evaluate(stmt.value), self.values[stmt.buffer])
            case s.Store():
                value, indices = self.evaluate(stmt.value), [self.evaluate(index) for index in stmt.indices]
                wanted = self.active & self._inside(stmt.buffer, indices, self.active)
                memory.scatter(self.values[stmt.buffer], indices, wanted, value)
            case s.If():
                entered, condition = self.active, self.evaluate(stmt.condition)
                self.active = entered & condition
                self.block(stmt.then)
                survivors, self.active = self.active, entered & ~condition
                self.block(stmt.otherwise)
                self.active = self.active | survivors
            case s.For():
                self.loop(stmt.body, stmt.var, self.evaluate(stmt.extent))
            case s.While():
                self.loop(stmt.body, stmt.condition)
            case s.Break():
                self.broken, self.active = self.broken | self.active, np.False_
            case s.Continue():
                self.active = np.False_
            case s.Assert() if (self.active & ~self.evaluate(stmt.condition)).any():
                raise self.fail(f"assertion failed: {stmt.message}")
            case s.Parallel():
                self.parallel(stmt)
            case s.Launch():
                self.launch(stmt)
            case s.TileOp():
                self.tile_operation(stmt)

    def loop(self, body: s.Block, control: Expr, extent: Array = None) -> None:
        """Run `body` while `control` holds or, given an extent, while it counts up to that."""
        entered, outer_broken, running = self.active, self.broken, self.active
        for iteration in itertools.count():
            if isinstance(control, Var) and extent is not None:
                self.values[control] = np.int64(iteration)
            running = running & (self.evaluate(control, running) if extent is None else iteration < extent)
            if not running.any():
                break
            self.active, self.broken = running, np.False_
            self.block(body)
            running = running & ~self.broken
        self.active, self.broken = entered, outer_broken

    def parallel(self, loop: s.Parallel) -> None:
        if self.in_parallel:  # The lanes are taken, and a serial loop is one valid order.
            body = loop.body
            for var, extent in reversed(loop.counters):
                body = s.Block([s.For(var, extent, body, location=loop.location)])
            return self.block(body)
        extents, entered = self.sizes(loop.extents), self.active
        count, self.in_parallel = math.prod(extents), True
        for start in range(0, count, _LANES_AT_ONCE):
            lanes = np.arange(start, min(start + _LANES_AT_ONCE, count))
            self.values.update(zip(loop.vars, np.unravel_index(lanes, extents), strict=True))
            self.block(loop.body)
            self.active = entered
        self.in_parallel = False
        return None

    def launch(self, launch: s.Launch) -> None:
        self.values[launch.workers] = np.int64(1)
        self.block(launch.setup)
        for position in np.ndindex(*self.sizes(launch.extents)[::-1]):
            self.block_index = position[::-1]
            self.values.update(zip(launch.vars, map(np.int64, self.block_index), strict=True))
            self.block(launch.body)
        self.block_index = ()

    def tile_operation(self, op: s.TileOp) -> None:
        (target,) = op.writes
        match op:
            case s.Copy():
                result = convert(self.read(op.source), op.source.buffer.dtype, target.buffer.dtype)
            case s.Fill():
                result = self.evaluate(op.value)
            case s.Gemm():
                old = None if self.evaluate(op.clear) else self.read(op.c)
                result = tiles.product(op, self.read(op.a), self.read(op.b), old, op.live and self.sizes(op.live))
            case s.Reduce():
                result = tiles.reduction(op, self.read(op.source), None if op.clear else self.read(op.target))
        self.window(target).write(result)
