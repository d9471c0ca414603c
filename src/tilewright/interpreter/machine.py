"""Runs statements. A `Parallel` runs all of its iterations at once, and thread-level code all of its threads, as lanes.

`Break`, `Continue` and `Exit` switch lanes off until the loop, the iteration or the block ends.
"""

from __future__ import annotations

import copy
import ctypes
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import numpy as np

from tilewright.analysis.roles import Warps, is_explicit
from tilewright.analysis.waits import waits_between_blocks
from tilewright.interpreter import exchanges
from tilewright.interpreter.launches import run_launch
from tilewright.interpreter.residents import Residents, Spin
from tilewright.interpreter.roles import RoleScheduler
from tilewright.interpreter.scheduler import Pause
from tilewright.interpreter.state import State
from tilewright.interpreter.strands import Strand
from tilewright.interpreter.tickets import atomic_uses
from tilewright.interpreter.tiles import run_tile_operation
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import BulkLoad, Roles, Synchronization
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.elementwise import nest
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.operators import Array
from tilewright.ir.printer import format_line
from tilewright.ir.traversal import used_variables
from tilewright.passes.order_roles import order_roles
from tilewright.passes.separate_roles import separate_roles

_LANES_AT_ONCE = 1 << 20
_MOST_WHILE_ITERATIONS = 100_000


def run(
    function: s.Function,
    arguments: Mapping[Buffer | Var, Array],
    fresh: Iterable[Buffer] = (),
    zeroed: Container[Buffer] = (),
) -> None:
    """Run a function on arrays for its tensors, and numbers for its scalars and sizes.

    The `fresh` tensors count as unwritten, and are filled with poison unless they are `zeroed`.
    """
    with np.errstate(all="ignore"):
        function = separate_roles(order_roles(function))
        machine = Machine(function, arguments)
        for tensor in fresh:
            machine.leave_unwritten(tensor, poisons=tensor not in zeroed)
        machine.block(function.body)


class Machine(State):
    def __init__(self, function: s.Function, arguments: Mapping[Buffer | Var, Array]) -> None:
        super().__init__(function, {**arguments, s.MAX_WORKERS: 1})
        self.manual_barriers, self.independent_blocks = function.manual_barriers, function.independent_blocks
        self.broken: Array = np.False_
        self.ended: Array = np.False_
        self.in_parallel = False
        self.scheduler, self.is_explicit = RoleScheduler(), cache(is_explicit)
        self.warps: Warps | None = None
        """Of the role that this machine runs."""
        self.launched: s.Launch | None = None
        self.used = used_variables(function.body)
        self.written = cache(buffers_written)
        self.atomic_uses = cache(atomic_uses)
        self.waits, self.residents = cache(waits_between_blocks), Residents(0, {})
        self.mentioned = cache(lambda stmt: used_variables([stmt]) | buffers_read([stmt]))

    @property
    def strand(self) -> Strand:
        assert self.checker.strand
        return self.checker.strand

    def beside(self, pause: Pause) -> Machine:
        """A machine for a block or a role that takes turns with others."""
        other = copy.copy(self)
        other.scalars, other.memories = dict(self.scalars), dict(self.memories)
        other.checker, other.pause = self.checker.with_own_lanes(), pause
        return other

    def block(self, block: s.Block) -> None:
        for stmt in block:
            if not self.active.any():
                return
            self.checker.statement = stmt
            self.statement(stmt)
            if self.thread.ndim and not self.in_parallel and not self.manual_barriers:
                self.checker.barrier(tiles_only=True)

    def statement(self, stmt: s.Stmt) -> None:
        match stmt:
            case s.Let() if stmt.value.loads and stmt.var not in self.used:
                pass  # No target makes this load. Tracing leaves one for `x[i]` in `T.atomic_add(x[i], T.shfl_xor(…))`.
            case s.Let():
                self.scalars[stmt.var] = self.evaluate(stmt.value)
            case s.Attach():
                with self.together(stmt):
                    self.attach(stmt.buffer, self.at_address(stmt))
            case s.Alloc():
                self.allocate(stmt.buffer)
            case s.Store():
                self.store(stmt)
            case s.Atomic() if self.warps:
                with self.scheduler.barriers.signalling(stmt, self.strand):
                    exchanges.run_atomic(stmt, self)
                if stmt.var and not self.in_parallel:  # It may be polling what another role writes.
                    self.scheduler.pause(self)
            case s.Atomic():
                exchanges.run_atomic(stmt, self)
            case s.If():
                entered, condition = self.active, self.value(stmt.condition)
                self.active = entered & condition
                self.block(stmt.then)
                survivors, self.active = self.active, entered & ~condition
                self.block(stmt.otherwise)
                self.active = _simplest(self.active | survivors)
            case s.For():
                self.loop(stmt, stmt.var, self.value(stmt.extent))
            case s.While():
                self.loop(stmt, stmt.condition)
            case s.Break():
                self.broken, self.active = self.broken | self.active, np.False_
            case s.Continue():
                self.active = np.False_
            case s.Exit():
                self.ended, self.active = self.ended | self.active, np.False_
            case s.Assert() if (self.active & ~self.value(stmt.condition)).any():
                raise self.checker.fault(f"assertion failed: {stmt.message}")
            case s.Print():
                self.print(stmt)
            case s.Barrier():
                self.barrier(stmt)
            case s.Shuffle():
                self.scalars[stmt.var] = exchanges.shuffled(stmt, self)
            case s.ThreadReduce():
                assert self.launched
                self.scalars[stmt.var] = exchanges.reduced(stmt, self.value(stmt.group(self.launched.thread)), self)
            case s.Parallel() if self.in_parallel:  # The lanes are taken, and a serial loop is one valid order.
                self.block(nest(stmt.counters, stmt.body, stmt.location))
            case s.Parallel():
                with self.together(stmt):
                    self.parallel(stmt)
            case s.TileOp():
                with self.together(stmt):
                    run_tile_operation(stmt, self)
                if isinstance(stmt, s.Gemm) and (strand := self.checker.strand) and not strand.is_starting:
                    strand.wait("gemms", 0)
            case s.Async():
                if stmt.queue == "gemms" and not (self.active | self.ended).all():
                    raise self.checker.fault("only part of its role reaches this GEMM, which takes whole warpgroups")
                with self.strand.queuing(stmt):
                    self.block(stmt.body)
            case BulkLoad():
                with self.scheduler.barriers.loading(stmt, self):
                    self.block(stmt.body)
            case s.Group():
                self.block(stmt.body)
            case s.Wait():
                self.strand.wait(stmt.queue, stmt.pending)
            case Roles():
                self.scheduler.run(stmt, self)
            case Synchronization():
                self.scheduler.barriers.run(stmt, self)
                if stmt.arrives:
                    self.scheduler.pause(self)
            case s.Launch():
                run_launch(stmt, self)

    def store(self, stmt: s.Store) -> None:
        buffer, (value, taint) = stmt.buffer, self.evaluate(stmt.value)
        if buffer.space != "var":
            indices = [self.evaluate(index) for index in stmt.indices]
            # On a GPU, each thread that updates a fragment alike has a copy of its own.
            is_for_all = buffer.space == "fragment" or (self.active | self.ended).all()
            by_lane = self.in_parallel or not is_for_all or any(np.ndim(x) for x, _ in [(value, None), *indices])
            return self.write(buffer, self.written_elements(buffer, indices, each_lane=by_lane), value, taint)
        old, old_taint = self.scalars[buffer]
        if taint is not None or old_taint is not None:
            taint = np.where(self.active, *(0 if side is None else side for side in (taint, old_taint)))
        self.scalars[buffer] = np.where(self.active, value, old), taint
        return None

    def at_address(self, stmt: s.Attach) -> Array:
        buffer, address = stmt.buffer, int(self.value(stmt.address, "is used as an address"))
        shape, size = self.sizes(buffer.shape), buffer.dtype.bytes
        strides = [step * size for step in self.integers(build.tensor_strides(buffer))]
        span = size + sum(max(extent - 1, 0) * step for extent, step in zip(shape, strides, strict=True))
        return np.ndarray(
            shape, buffer.dtype.numpy, memoryview((ctypes.c_char * span).from_address(address or 1)), strides=strides
        )

    def print(self, stmt: s.Print) -> None:
        values = [self.evaluate(value)[0] for value in stmt.values]
        lanes = np.broadcast_to(self.active, self.checker.lanes.shape) if self.in_parallel else self.active
        lanes, *values = np.broadcast_arrays(np.atleast_1d(lanes), *values)
        for lane in np.flatnonzero(lanes):
            print(format_line(stmt, (value[lane] for value in values)))

    def barrier(self, barrier: s.Barrier) -> None:
        if barrier.among == "block" and self.active.ndim:
            present, missing = int(self.active.sum()), ~self.active & ~self.ended
            if missing.any() if barrier.count is None else present % barrier.count:
                absent = self.describe_thread(int(np.argmax(missing)))
                raise self.checker.fault(
                    f"{absent} does not reach a barrier that {present} others do",
                    f"It is required that {barrier.requirement}.",
                )
        lanes = np.flatnonzero(np.broadcast_to(self.active, self.thread.shape))
        if barrier.among == "warp" and self.thread.ndim:
            self.checker.partial_barrier(np.split(lanes, np.flatnonzero(np.diff(lanes // s.WARP)) + 1))
        elif barrier.count is not None and self.thread.ndim:
            self.checker.partial_barrier([lanes])
        else:
            self.checker.barrier()

    def loop(self, loop: s.For | s.While, control: Expr, extent: Array = None) -> None:
        """Run the body while `control` holds or, given an extent, while it counts up to that."""
        entered, outer_broken = self.active, self.broken
        spin = Spin(loop, wait) if (wait := self.residents.waits.get(loop)) else None
        for iteration in itertools.count():
            self.checker.statement = loop
            if isinstance(control, Var) and extent is not None:
                self.scalars[control] = np.int64(iteration), None
            running = self.active = self.active & (self.value(control) if extent is None else iteration < extent)
            if not running.any():
                break
            if self.warps and extent is None and not self.in_parallel:  # It may be waiting for another role.
                self.scheduler.pause(self)
            if spin and iteration:
                self.residents.repeat(spin, iteration, self, is_alone=not self.scheduler.others_can_run)
            if extent is None and (spin.searched if spin else iteration) == _MOST_WHILE_ITERATIONS:
                raise self.checker.fault(
                    f"this `while` has made {_MOST_WHILE_ITERATIONS:,} iterations, and may never end",
                    "If it would end, interpret a smaller problem.",
                )
            self.broken = np.False_
            self.block(loop.body)
            self.active = running & ~self.broken & ~self.ended
        self.active, self.broken = entered & ~self.ended, outer_broken

    @contextmanager
    def together(self, stmt: s.Stmt) -> Iterator[None]:
        """Leave the threads for a statement that they do as one. They agree on all that it uses."""
        if not self.thread.ndim:
            yield
            return
        saved = {name: self.scalars[name] for name in self.mentioned(stmt) if name in self.scalars}
        active, ended, first = self.active, self.ended, np.argmax(self.active)
        for name, (value, taint) in saved.items():
            if np.shape(value) == self.thread.shape:
                self.scalars[name] = value[first], None if taint is None else np.broadcast_to(taint, value.shape)[first]
        self.active, self.ended, self.checker.lanes = np.True_, np.False_, None
        yield
        self.scalars |= saved
        self.active, self.ended = active, ended
        self.watch_threads()

    def describe_thread(self, lane: int) -> str:
        return f"thread {self.warps[lane // s.WARP] * s.WARP + lane % s.WARP if self.warps else lane}"

    def watch_threads(self) -> None:
        assert self.launched
        self.checker.start_lanes(self.thread.size, self.describe_thread, self.written(self.launched.body))
        self.checker.lanes = self.thread

    def parallel(self, loop: s.Parallel) -> None:
        extents = self.sizes(loop.extents)
        count, self.in_parallel = math.prod(extents), True

        def describe(lane: int) -> str:
            return f"iteration ({', '.join(map(str, np.unravel_index(lane, extents)))})"

        self.checker.start_lanes(count, describe, self.written(loop.body))
        for start in range(0, count, _LANES_AT_ONCE):
            self.checker.lanes = np.arange(start, min(start + _LANES_AT_ONCE, count))
            positions = np.unravel_index(self.checker.lanes, extents)
            self.scalars.update({var: (position, None) for var, position in zip(loop.vars, positions, strict=True)})
            self.block(loop.body)
            self.active = np.True_
        self.in_parallel, self.checker.lanes = False, None


def _simplest(lanes: Array) -> Array:
    return np.True_ if lanes.all() else lanes
