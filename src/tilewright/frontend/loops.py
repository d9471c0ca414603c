"""Run-time loops and launches, as the objects that a `for` or `with` statement is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.analysis.collisions import Iterations
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.errors import CompileError
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, as_value
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.elementwise import nest
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Block, For, If, Launch, Parallel, Store
from tilewright.passes.legalize.annotations import ThreadLayout


def _index_type(*bounds: object) -> DType:
    return INT64 if any(as_value(bound).expr.dtype.bits == 64 for bound in bounds) else INT32


def _counters(extents: Sequence[object], role: str) -> tuple[tuple[Var, ...], tuple[Expr, ...], list[Value]]:
    """For each extent: a new variable, the extent as an index, and the variable as the user sees it."""
    sizes = tracer().freeze(*(as_index(extent, role) for extent in extents))
    variables = tuple(tracer().unnamed(Var("i")) for _ in extents)
    tracer().annotations.facts.extents.update(zip(variables, sizes, strict=True))
    values = [Value.index(var, _index_type(extent)) for var, extent in zip(variables, extents, strict=True)]
    return variables, sizes, values


class Loop:
    """What `T.serial` and its kin return."""

    runs_once = False

    def trace(self) -> Iterator[Any]:
        """Yield the loop's indices once, and record the statements that the body makes meanwhile."""
        raise NotImplementedError

    def __enter__(self) -> Any:
        self._body = self.trace()
        return next(self._body)

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            next(self._body, None)

    def __iter__(self) -> Iterator[Any]:
        raise CompileError(
            "a run-time loop must be the whole iterable of a `for` statement in a kernel or macro",
            "Decorate the helper with @T.macro, or open the loop with `with`. In a comprehension, use `range`.",
        )


@dataclass
class SerialLoop(Loop):
    start: object
    stop: object
    step: object = 1
    num_stages: int | None = None
    unroll_factor: int | None = None

    def trace(self) -> Iterator[Value]:
        active, bounds = tracer(), (self.start, self.stop, self.step)
        start, stop, step = active.freeze(*(as_index(bound, "a loop's bound") for bound in bounds))
        span = (Affine.of(stop) - Affine.of(start)).expr
        if step is build.ZERO:
            raise CompileError("a loop's step cannot be zero")
        if isinstance(step, Const) and step.value > 0:
            extent = build.ceildiv(span, step)
        else:
            extent = build.apply(Op.NEG, build.floordiv(build.apply(Op.NEG, span), step))
        var = active.unnamed(Var("i"))
        location, scope = active.here(), active.open("loop", counter=var)
        active.annotations.facts.extents[var] = extent
        yield Value.index(build.add(start, build.mul(var, step)), _index_type(*bounds))
        active.emit(For(var, extent, active.close(scope), self.num_stages, self.unroll_factor, location=location))


@dataclass
class LoopNest(Loop):
    extents: Sequence[object]

    def trace(self) -> Iterator[Any]:
        active = tracer()
        variables, extents, values = _counters(self.extents, "a loop's extent")
        location, scope = active.here(), active.open("loop", counter=variables[0])
        scope.axes = len(values)
        yield values if len(values) > 1 else _OnlyIndex(values[0])
        active.emit(nest(list(zip(variables, extents, strict=True)), active.close(scope), location)[0])


@dataclass
class ParallelLoop(Loop):
    extents: Sequence[object]
    owner: ThreadLayout | None = None

    def trace(self) -> Iterator[Any]:
        active = tracer()
        loops = [scope.kind for scope in active.scopes if scope.kind in ("loop", "parallel")]
        if not active.inside("launch"):
            raise CompileError("T.Parallel is used outside T.Kernel", "Move it inside `with T.Kernel(...)`.")
        if "parallel" in loops and loops[-1] != "parallel":
            raise CompileError("T.Parallel may nest only directly in another T.Parallel", "Make this loop T.serial.")
        variables, extents, values = _counters(self.extents, "T.Parallel's extent")
        location, scope = active.here(), active.open("parallel")
        yield values if len(values) > 1 else _OnlyIndex(values[0])
        body = active.close(scope)
        if len(body) == 1 and isinstance(inner := body[0], Parallel):
            if not any(extent.variables.intersection(variables) for extent in inner.extents):
                variables, extents, body = variables + inner.vars, extents + inner.extents, inner.body
        loop = Parallel(variables, extents, body, location=location)
        if self.owner:
            active.annotations.loop_owners[variables[0]] = self.owner
        refuse_accumulation(loop, active.annotations.reducers)
        active.emit(loop)


class _OnlyIndex(Value):
    """The index of a one-dimensional grid, which binds as `b` and as `(b,)`."""

    def __init__(self, value: Value) -> None:
        super().__init__(value.expr, value.wide, is_index=value.is_index)

    def __iter__(self) -> Iterator[Value]:
        yield self


class Grid:
    """What `T.Kernel` returns, and while it is open, the launch's indices."""

    def __init__(self, blocks: Sequence[object], threads: tuple[int, ...]) -> None:
        self.blocks, self.threads = blocks, threads
        self.thread = Var("thread", limits=(0, math.prod(threads) - 1))
        self.tile_bytes = 0

    def thread_index(self, axis: int) -> Value:
        extents = (*self.threads, 1, 1)[:3]
        index = build.floordiv(self.thread, math.prod(extents[:axis]))
        return Value.index(simplify(build.floormod(index, extents[axis]), Facts()))

    def __enter__(self) -> Any:
        active = tracer()
        if active.inside("launch"):
            raise CompileError("T.Kernel cannot be inside another T.Kernel", "Launch one after the other.")
        self._vars, self._extents, self.indices = _counters(self.blocks, "a grid's extent")
        if any(isinstance(extent, Const) and extent.value < 0 for extent in self._extents):
            raise CompileError(f"a grid's extent cannot be negative: got {tuple(self.blocks)}")
        self._location, self._scope, active.grid = active.here(), active.open("launch"), self
        return self.indices if len(self.indices) > 1 else _OnlyIndex(self.indices[0])

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            body, tracer().grid = tracer().close(self._scope), None
            tracer().emit(Launch(self._vars, self._extents, self.thread, Block(), body, location=self._location))


def current_grid() -> Grid:
    if (grid := tracer().grid) is None:
        raise CompileError("there are no blocks or threads outside T.Kernel", "Move this inside `with T.Kernel(...)`.")
    return grid


@dataclass
class GeneratedLoop(Loop):
    """A loop made of others: `trace` is a generator that opens them, yields once, and closes them."""

    trace: Callable[[], Iterator[Any]]
    runs_once: bool = False


@contextmanager
def only_if(condition: Expr) -> Iterator[None]:
    location, scope = tracer().here(), tracer().open("branch", condition=condition)
    yield
    tracer().emit(If(condition, tracer().close(scope), location=location))


@contextmanager
def each_element(shape: Sequence[Expr], *, serial: bool, copies: bool = False) -> Iterator[tuple[Expr, ...]]:
    """The statements recorded inside run for every position in a shape."""
    loop = (LoopNest if serial else ParallelLoop)([Value(extent) for extent in shape] or [1])
    for indices in loop.trace():
        position = tuple(as_index(index, "") for index in indices)
        if copies:
            tracer().annotations.copying_loops |= position[0].variables
        yield position[: len(shape)]


def refuse_accumulation(loop: Parallel, reducers: Container[Buffer]) -> None:
    """Refuse `Total[i] += x[i, j]`: an update that several iterations are certain to make, outside a fragment."""
    iterations = Iterations(loop, tracer().annotations.facts.extents)
    for write in iterations.writes:
        store, nest = write.stmt, write.nest
        if not isinstance(store, Store) or store.buffer in reducers or store.buffer.space == "fragment":
            continue
        if write.may_be_skipped or not iterations.is_update(store):
            continue
        extents = (extent for var, extent in nest.extents.items() if var not in loop.vars)
        addressing = iterations.sources(*store.indices, *nest.conditions, *extents)
        if racing := [var for var in iterations.repeated if var not in addressing]:
            problem, serial = f"every iteration over `{racing[0].name}` updates", f"Loop over `{racing[0].name}`"
        elif iterations.collide([write], iterations.repeated, surely=True):
            problem, serial = "several iterations update", "Loop over them"
        else:
            continue
        raise CompileError(
            f"{problem} the same element of {store.buffer.name}, and the iterations of T.Parallel are unordered",
            f"{serial} with T.serial, accumulate in a T.alloc_fragment, or use an atomic or T.reduce_sum.",
            store.location,
        )
