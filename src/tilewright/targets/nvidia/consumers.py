"""The loop of a specialised pipeline's consumers, which keeps a `wgmma` running wherever it can.

    with nothing but GEMMs          with work between two GEMMs, as in attention      otherwise

    acquire(k)                      start s = q @ keys[k]                             acquire(k)
    start gemm(k)                   start out += p @ values[k - 1]                    consumer(k)
    wait for gemm(k - 1)            wait for s;  softmax(s)                           release(k)
    release(k - 1)                  wait for out;  rescale(out);  p = s

In the second, the last GEMM moves into the next iteration. It passes only statements that touch none of its tiles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_touched, buffers_written
from tilewright.ir.expressions import Expr
from tilewright.ir.report import Report
from tilewright.ir.traversal import allocated, bound_variables, substitute, used_variables, walk
from tilewright.passes.software_pipeline import consumer_of, in_iteration, is_bookkeeping, steady_state
from tilewright.targets.nvidia.rings import Channel, Ring, Slot, acquiring, releasing


def consumer_loop(pipeline: s.Pipeline, ring: Ring, report: Report, *, has_spare_registers: bool) -> list[s.Stmt]:
    body = consumer_of(pipeline)
    gemms, work = [x for x in body if isinstance(x, s.Gemm)], [x for x in body if not is_bookkeeping(x)]
    if ring.stages > 1 and gemms and gemms == work and all(map(_only_accumulates, gemms)):
        report.note(gemms[0], "overlapped", "runs on while the next iteration waits for its tiles")
        return list(_lagging(pipeline, ring, gemms))
    if has_spare_registers and (rotation := _Rotation.of(pipeline, ring)):
        report.note(rotation.last, "overlapped", "runs beside the next iteration's work on its first GEMM's result")
        return rotation.statements()
    stepping, _, slot = ring.tail.advance()
    guarded = releasing(acquiring(ring.in_slot(body, slot), ring.channels, slot), ring.channels, slot)
    return [steady_state(pipeline, [*stepping, *guarded])]


def _only_accumulates(gemm: s.Gemm) -> bool:
    return gemm.a.buffer.space == gemm.b.buffer.space == "shared" and gemm.c.buffer.space == "fragment"


def _started(stmt: s.Stmt) -> s.Stmt:
    return s.Async(s.Block([stmt]), "gemms", location=stmt.location) if isinstance(stmt, s.Gemm) else stmt


def _wait(pending: int, done: Iterable[s.Stmt]) -> s.Wait:
    """It ends the reads of the GEMMs that are `done`."""
    tiles = dict.fromkeys(x.buffer for stmt in done for x in stmt.reads if x.buffer.space == "shared")
    return s.Wait(pending, tuple(map(s.Region.whole, tiles)), queue="gemms")


def _lagging(pipeline: s.Pipeline, ring: Ring, gemms: list[s.Gemm]) -> Iterator[s.Stmt]:
    def releases(condition: Expr, slot: Slot) -> s.Stmt:
        return s.If(condition, s.Block(channel.release(slot) for channel in ring.channels))

    stepping, previous, slot = ring.tail.advance()
    started = acquiring(map(_started, ring.in_slot(consumer_of(pipeline), slot)), ring.channels, slot)
    wait, (reading, last) = _wait(len(gemms), ring.in_slot(gemms, slot)), ring.tail.read()
    yield steady_state(pipeline, [*stepping, *started, wait, releases(build.less(0, pipeline.var), previous)])
    yield from (replace(wait, pending=0), *reading, releases(build.less(0, pipeline.extent), last))


@dataclass(frozen=True)
class _Rotation:
    """A body, in order: `opening`, the `first` GEMM, what may run `beside` the `last` one, and what must come `after`
    that has ended. `carried` declares the last one's operands.
    """

    pipeline: s.Pipeline
    ring: Ring
    carried: list[s.Stmt]
    opening: list[s.Stmt]
    first: s.Gemm
    beside: list[s.Stmt]
    after: list[s.Stmt]
    last: s.Gemm

    @staticmethod
    def of(pipeline: s.Pipeline, ring: Ring) -> _Rotation | None:
        *rest, last = consumer_of(pipeline) or [s.Stmt()]
        first = next((stmt for stmt in reversed(rest) if isinstance(stmt, s.Gemm)), None)
        if not first or not isinstance(last, s.Gemm) or used_variables([last]) & bound_variables(rest):
            return None
        carried: list[s.Stmt] = [x for x in rest if isinstance(x, s.Alloc) and x.buffer in buffers_touched([last])]
        rest = [stmt for stmt in rest if stmt not in carried]
        opening, beside, after = rest[: rest.index(first)], list[s.Stmt](), list[s.Stmt]()
        for stmt in rest[rest.index(first) + 1 :]:
            (after if _must_follow(stmt, [last, *after]) else beside).append(stmt)
        # A slot must be left to fill. A tile that both ends of an iteration use is held for two.
        is_held = any(x.is_used_by(last) and any(map(x.is_used_by, rest)) for x in ring.channels)
        is_blocked = any(_must_follow(stmt, [last]) for stmt in (*opening, first))
        has_work = any(isinstance(stmt, s.Parallel | s.TileOp) for stmt in beside)
        if is_blocked or not has_work or ring.stages < 2 + is_held:
            return None
        return _Rotation(pipeline, ring, carried, opening, first, beside, after, last)

    def statements(self) -> list[s.Stmt]:
        pipeline, ring, trips = self.pipeline, self.ring, build.sub(self.pipeline.extent, 1)
        stepping, _, slot = ring.tail.advance()
        front = ring.in_slot([*self.opening, self.first, *self.beside, *self.after], slot)
        prologue = in_iteration(pipeline, build.ZERO, s.Block([*stepping, *self._guarded(front, slot)]))
        reading, slot = ring.tail.read()
        epilogue = [*reading, *self._last_gemm(trips, slot), *self._last_done(slot)]
        loop = replace(steady_state(pipeline, self._iteration()), extent=trips)
        return [s.If(build.less(0, pipeline.extent), s.Block([*self.carried, *prologue, loop, *epilogue]))]

    def _iteration(self) -> list[s.Stmt]:
        stepping, previous, slot = self.ring.tail.advance()

        def ahead(block: Iterable[s.Stmt]) -> s.Block:
            return self.ring.in_slot(substitute(block, {self.pipeline.var: build.add(self.pipeline.var, 1)}), slot)

        *opening, first = ahead([*self.opening, self.first])
        start, own = _started(first), [_wait(1, [first]), *ahead(self.beside)]
        body = self._guarded([*opening, start, *own, mark := s.Stmt(), *ahead(self.after)], slot)
        inserted = {start: [start, *self._last_gemm(self.pipeline.var, previous)], mark: self._last_done(previous)}
        return [*stepping, *(new for stmt in body for new in inserted.get(stmt, [stmt]))]

    def _guarded(self, front: Sequence[s.Stmt], slot: Slot) -> list[s.Stmt]:
        """All but the last GEMM, with the waits and releases that fall there."""
        awaited = (channel for channel in self.ring.channels if not self._is_only_for_last(channel))
        done = (channel for channel in self.ring.channels if not channel.is_used_by(self.last))
        return releasing(acquiring(front, awaited, slot), done, slot)

    def _is_only_for_last(self, channel: Channel) -> bool:
        others = *self.opening, self.first, *self.beside, *self.after
        return channel.is_used_by(self.last) and not any(map(channel.is_used_by, others))

    def _last_gemm(self, iteration: Expr, slot: Slot) -> list[s.Stmt]:
        (gemm,) = self.ring.in_slot(substitute([self.last], {self.pipeline.var: iteration}), slot)
        return acquiring([_started(gemm)], filter(self._is_only_for_last, self.ring.channels), slot)

    def _last_done(self, slot: Slot) -> list[s.Stmt]:
        releases = (channel.release(slot) for channel in self.ring.channels if channel.is_used_by(self.last))
        return [_wait(0, self.ring.in_slot([self.last], slot)), *releases]


def _must_follow(stmt: s.Stmt, earlier: Sequence[s.Stmt]) -> bool:
    is_ordered = any(isinstance(x, s.Barrier | s.Print | s.Atomic) for x in walk([stmt]))
    own = buffers_touched([stmt])
    shares = own & buffers_written(earlier) or buffers_written([stmt]) & buffers_touched(earlier)
    needs = used_variables([stmt]) & bound_variables(earlier) or own & set(allocated(earlier))
    return bool(is_ordered or shares or needs)
