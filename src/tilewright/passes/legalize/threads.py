"""Settles, once a launch is traced, which of its work is the block's and which each thread's.

Afterwards no `Parallel` or tile operation uses anything that differs by thread, and every local array does differ.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from tilewright.analysis.accesses import may_overlap
from tilewright.analysis.collisions import Iterations
from tilewright.analysis.roles import ThreadSet, Warps, has_roles, walk_with_threads
from tilewright.analysis.uniformity import Uniformity, depends_on, uses_threads
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Synchronization
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import buffers_written, has_exit, regions_read, regions_touched
from tilewright.ir.elementwise import as_loop, in_safe_order, loop_over, nest, serialized
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape, static_value
from tilewright.ir.statements import Alloc, Block, For, If, Parallel, Stmt, Store, While
from tilewright.ir.traversal import allocated, blocks, loads, map_blocks, rewrite_statements, substitute, walk
from tilewright.passes.legalize.annotations import Annotations, ThreadLayout
from tilewright.passes.legalize.ordering import contended_fragments
from tilewright.passes.legalize.reducers import must_run_in_order

_EXCHANGES = s.Shuffle | s.ThreadReduce | s.Barrier | s.Exit | s.Wait | Synchronization


def resolve_threads(launch: s.Launch, annotations: Annotations) -> s.Launch:
    launch = replace(launch, body=_serialize_private_loops(launch.body, annotations))
    if replicated := replicated_fragments(launch, annotations):
        launch = replace(launch, body=substitute(launch.body, {}, {b: replace(b, space="local") for b in replicated}))
    try:
        launch = replace(launch, body=privatize_variables(launch.body))
    except CompileError:  # A thread's part of the iterations means something only to code that knows of threads.
        if not uses_threads(launch) and not _keeps_iterations_apart(launch):
            raise
    has_arrays = any(buffer.space == "local" for buffer in allocated(launch.body))
    loops = (stmt for stmt in walk(launch.body) if isinstance(stmt, s.Parallel))
    if not (uses_threads(launch) or has_arrays or any(outer_variables(x) or _communicates(x) for x in loops)):
        return launch
    while True:
        resolver = _Resolver(launch, annotations, None)
        launch = replace(launch, body=s.Block(resolver.block(launch.body, None)))
        if not resolver.changed:
            break
    # Roles may each have their own contents in one array, until `separate_roles` gives each its own.
    return launch if has_roles(launch.body) else replace(launch, body=share_arrays(launch.body, resolver.uniformity))


def _serialize_private_loops(block: s.Block, annotations: Annotations) -> s.Block:
    """Each thread runs the whole of a `Parallel` that writes only local arrays, unless a layout spreads it."""

    def resolved(stmt: s.Stmt) -> Iterable[s.Stmt]:
        if not isinstance(stmt, s.Parallel):
            return [map_blocks(stmt, partial(_serialize_private_loops, annotations=annotations))]
        written = {buffer.space for buffer in buffers_written([stmt]).difference(allocated([stmt]))}
        touched = {region.buffer.space for inner in walk([stmt]) for region in regions_touched(inner)}
        is_private = written == {"local"} and "fragment" not in touched and stmt.vars[0] not in annotations.loop_owners
        return serialized(s.Block([stmt])) if is_private else [stmt]

    return s.Block(new for stmt in block for new in resolved(stmt))


def share_arrays(body: s.Block, uniformity: Uniformity) -> s.Block:
    """Make a fragment of each local array that holds the same in all threads."""
    shared = (b for b in allocated(body) if b.space == "local" and b not in uniformity.varying)
    return substitute(body, {}, {b: replace(b, space="fragment") for b in shared})


class _Resolver:
    """For the statements of one role, or with no `warps`, of the block."""

    def __init__(self, launch: s.Launch, annotations: Annotations, warps: Warps | None) -> None:
        self.launch, self.annotations, self.uniformity = launch, annotations, Uniformity.of(launch, warps)
        self.threads, self._for_role = ThreadSet.of(launch, warps), cache(partial(_Resolver, launch, annotations))
        self.changed = self._some_returned = False
        self._returning = {stmt for stmt in self.uniformity.divergent if has_exit([stmt])}

    def block(self, block: s.Block, divergent: s.Stmt | None) -> Iterator[s.Stmt]:
        for stmt in block:
            if self._returning and (stmt in self._returning or isinstance(stmt, s.For | s.While)):
                self._some_returned |= not self._returning.isdisjoint(walk([stmt]))
            is_for_some = bool(divergent) or self._some_returned
            if isinstance(stmt, s.Parallel) and (self._needs_its_thread(stmt) or (is_for_some and self._counts(stmt))):
                self.changed = True
                yield from self._by_threads(stmt, divergent)
            elif isinstance(stmt, s.TileOp) and self.uniformity.varies(stmt):
                if not isinstance(stmt, s.Copy | s.Fill):
                    raise CompileError("the threads disagree about this tile operation's operands", "", stmt.location)
                self.changed = True
                yield from self._in_each_thread(stmt)
            elif isinstance(stmt, s.Attach) and self.uniformity.varies(stmt):
                raise CompileError("T.make_tensor needs an address that all threads share", "", stmt.location)
            elif isinstance(stmt, s.Parallel) or not any(blocks(stmt)):
                yield stmt
            elif isinstance(stmt, Role):
                inner = self._for_role(stmt.warps)
                yield replace(stmt, body=s.Block(inner.block(stmt.body, None)))
                self.changed |= inner.changed
            else:
                enclosing = stmt if stmt in self.uniformity.divergent else divergent
                yield map_blocks(stmt, partial(self.block, divergent=enclosing))

    def _counts(self, loop: s.Parallel) -> bool:
        """Whether it is an atomic update of a region from a scalar or a local array, which can count the threads."""
        if loop.vars[0] not in self.annotations.copying_loops:
            return False
        is_update = any(isinstance(stmt, s.Atomic) and not stmt.buffer.is_packed for stmt in loop.body)
        sources = (load.buffer for stmt in loop.body for load in loads(stmt))
        return is_update and all(source.is_private for source in sources)

    def _by_threads(self, loop: s.Parallel, divergent: s.Stmt | None) -> Iterable[s.Stmt]:
        if loop.vars[0] in self.annotations.copying_loops:
            return nest(loop.counters, loop.body, loop.location)
        if divergent and len(dict(walk_with_threads([divergent], self.threads))[loop]) <= 1:
            return serialized(s.Block([loop]))
        if divergent:
            raise CompileError(
                "this T.Parallel uses thread-local values, under a condition on the thread",
                "Write it as a serial loop over the thread's own elements.",
                loop.location,
            )
        if must_run_in_order(loop, self.annotations.reducers):
            raise CompileError(
                "this T.Parallel uses thread-local values, so it can only combine a value into a reducer",
                "Write `r[i] += x`, `r[i] = T.max(r[i], x)` or T.reducer_update.",
                loop.location,
            )
        return s.Barrier("block"), *self._dealt_out(loop), s.Barrier("block")

    def _threads_contend(self, loop: s.Parallel, owner: ThreadLayout) -> bool:
        """Whether iterations that different threads run update one element of a fragment."""
        extents, varying = self.annotations.facts.extents, self.uniformity.varying
        alone = Iterations(loop, extents, varying)
        if not contended_fragments(alone, alone.repeated, self.annotations):
            return False
        thread, threads = self.launch.thread, build.index(len(self.threads))
        owned = s.Block([s.If(owner(loop.vars, thread), loop.body)])
        by_thread = s.Parallel((*loop.vars, thread), (*loop.extents, threads), owned)
        return bool(contended_fragments(Iterations(by_thread, extents, varying), [thread], self.annotations))

    def _in_each_thread(self, op: s.Copy | s.Fill) -> list[s.Stmt]:
        if isinstance(op, s.Fill) or not may_overlap(op.source, op.target, self.annotations.facts):
            return [as_loop(op, serial=True)]
        if static_shape(op.source.shape) is None:
            position = in_safe_order(op.source, op.target, {}, {}, op.location)

            def body(counts: Sequence[Var]) -> list[s.Stmt]:
                return [op.target.store(position(counts), op.source.load(position(counts)), op.location)]

            return [loop_over(op.target.shape, body, op, serial=True)]
        staged = s.Region.whole(Buffer("staged", op.source.shape, op.source.buffer.dtype, "local"))
        halves = (replace(op, target=staged), replace(op, source=staged))
        return [s.Alloc(staged.buffer), *(as_loop(half, serial=True) for half in halves)]

    def _needs_its_thread(self, loop: s.Parallel) -> bool:
        return needs_its_thread(loop, self.uniformity) or bool(outer_variables(loop))

    def _dealt_out(self, loop: s.Parallel) -> s.Block:
        """The n-th iteration, row-major, goes to thread n modulo the thread count, unless a layout says otherwise.

        The threads run their iterations side by side, or one at a time if they update the same elements of a fragment.
        """
        thread, location, body = self.threads.rank, loop.location, serialized(loop.body)
        total = build.select(
            build.all_of(build.less(0, size) for size in loop.extents), build.product(loop.extents), build.ZERO
        )
        owner = self._layout(loop)
        if self._threads_contend(loop, holds := owner or partial(self._default_layout, loop)):
            if any(isinstance(stmt, _EXCHANGES) for stmt in walk(body)):
                raise CompileError(
                    "the threads of this T.Parallel run together, so several cannot update one element of a fragment",
                    "Use an atomic or a T.alloc_reducer.",
                    location,
                )
            positions = _positions(loop, number := Var("number"))
            own = s.If(holds(list(positions.values()), thread), substitute(body, positions), location=location)
            return nest([(number, total)], [own], location)
        if owner:
            # Each thread looks for its next iteration, so that all of them run the body in step.
            cursor, number = Load(Buffer("cursor", (), INDEX, "var"), ()), Var("number")
            advance, has_more = s.Store(cursor.buffer, (), build.add(cursor, 1)), build.less(cursor, total)
            is_foreign = build.negate(owner(list(_positions(loop, cursor).values()), thread))
            search = s.While(build.all_of([has_more, is_foreign]), s.Block([advance]))
            trip_body = s.Block([s.Let(number, cursor), advance, search, *substitute(body, _positions(loop, number))])
            start = [s.Alloc(cursor.buffer), s.Store(cursor.buffer, (), build.ZERO)]
            return s.Block([*start, search, s.While(has_more, trip_body, location=location)])
        if (count := static_value(total)) and count < len(self.threads):
            body = rewrite_statements(body, lambda stmt: [_among(count, stmt)])
        trip = Var("trip")
        flat = build.add(build.mul(trip, len(self.threads)), thread)
        guarded = s.If(build.less(flat, total), substitute(body, _positions(loop, flat)), location=location)
        return nest([(trip, build.ceildiv(total, len(self.threads)))], [guarded], location)

    def _default_layout(self, loop: s.Parallel, position: Sequence[Expr], thread: Expr) -> Expr:
        """The layout of a loop that has none."""
        number = reduce(build.add, map(build.mul, position, build.row_major_strides(loop.extents)))
        return build.equal(build.floormod(number, len(self.threads)), thread)

    def _layout(self, loop: s.Parallel) -> ThreadLayout | None:
        """The loop's own layout, or that of an annotated fragment that it addresses directly."""
        addressed: list[Buffer] = [
            region.buffer
            for stmt in walk(loop.body)
            for region in (*stmt.writes, *regions_read(stmt))
            if region.origin == loop.vars and region.buffer in self.annotations.owners
        ]
        return self.annotations.loop_owners.get(loop.vars[0]) or (
            self.annotations.owners[addressed[0]] if addressed else None
        )


def needs_its_thread(loop: s.Parallel, uniformity: Uniformity) -> bool:
    """Whether it matters which thread runs each iteration."""
    has_arrays = any(buffer.space == "local" for buffer in (*buffers_written([loop]), *allocated([loop])))
    return has_arrays or any(uniformity.varies(stmt) or isinstance(stmt, _EXCHANGES) for stmt in walk([loop]))


def _communicates(loop: s.Parallel) -> bool:
    """Whether its iterations may hand each other values across a barrier."""
    if not any(isinstance(stmt, s.Barrier) for stmt in walk(loop.body)):
        return False
    written = {(r.buffer.memory, r.origin) for stmt in walk(loop.body) for r in stmt.writes}
    touched = (region for inner in walk(loop.body) for region in regions_touched(inner))
    return any(r.buffer.memory is buffer and r.origin != origin for r in touched for buffer, origin in written)


def _among(count: int, stmt: s.Stmt) -> s.Stmt:
    """A block's barrier, for only this many of its threads."""
    is_bare = isinstance(stmt, s.Barrier) and stmt.among == "block" and stmt.count is None
    return s.Barrier("block", count, location=stmt.location) if is_bare else stmt


def _positions(loop: s.Parallel, number: Expr) -> dict[Expr, Expr]:
    """The indices of a loop's `number`-th iteration, row-major."""
    return dict(zip(loop.vars, build.unraveled(number, loop.extents), strict=True))


# Finds the fragments that nothing spreads over the threads, and in one element of which each stores its own value.
#
# A GPU gives every thread a whole copy of such a fragment, and programs use that.


def replicated_fragments(launch: s.Launch, annotations: Annotations) -> list[Buffer]:
    if not (fragments := [tile for tile in allocated(launch.body) if tile.space == "fragment"]):
        return []
    drawn = {stmt.binds for stmt in walk(launch.body) if isinstance(stmt, s.Atomic)}
    varying_in = cache(lambda warps: Uniformity.of(launch, warps).varying | drawn)
    spread, scratch = {*annotations.reducers, *annotations.owners}, set()
    loops = (Iterations(stmt, {}) for stmt in walk(launch.body) if isinstance(stmt, s.Parallel))
    updates = {stmt for loop in loops for stmt, *_ in loop.writes if stmt.buffer in fragments and loop.is_update(stmt)}

    def visit(block: s.Block, lanes: frozenset[Var], in_branch: bool, warps: Warps | None) -> None:
        varying = varying_in(warps)

        def differs(expr: Expr) -> bool:
            return depends_on(expr, varying) or depends_on(expr, lanes)

        for stmt in block:
            if isinstance(stmt, s.Let) and differs(stmt.value):
                varying.add(stmt.var)
            for region in regions_touched(stmt):
                is_collective = isinstance(stmt, s.Gemm | s.Reduce | s.Scan | s.Atomic) or region.buffer.base
                if is_collective or any(differs(index) for index in region.origin):
                    spread.add(region.buffer.memory)
            if isinstance(stmt, s.Store) and not in_branch and differs(stmt.value) and stmt not in updates:
                scratch.add(stmt.buffer)
            if isinstance(stmt, s.Copy) and any(differs(start) for start in stmt.source.origin):
                scratch.add(stmt.target.buffer)
            for inner in blocks(stmt):
                more = (
                    stmt.vars if isinstance(stmt, s.Parallel) and stmt.vars[0] not in annotations.copying_loops else ()
                )
                role = stmt.warps if isinstance(stmt, Role) else warps
                visit(inner, lanes.union(more), in_branch or (isinstance(stmt, s.If) and bool(lanes)), role)

    visit(launch.body, frozenset(), False, None)
    return [tile for tile in fragments if tile in scratch and tile not in spread]


def privatize_variables(body: Block) -> Block:
    """Give each iteration its own copy of an outer `T.alloc_var` that a `T.Parallel` uses as a temporary."""
    _check_partial_values(body, frozenset())

    def privatize(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, Parallel) and (outer := outer_variables(stmt)):
            copies = {variable: replace(variable) for variable in outer}
            declarations = [
                made
                for copy in copies.values()
                for made in (Alloc(copy), Store(copy, (), build.const(0, copy.dtype), location=stmt.location))
            ]
            stmt = replace(stmt, body=Block([*declarations, *substitute(stmt.body, {}, copies)]))
        return [stmt]

    return rewrite_statements(body, privatize)


def _keeps_iterations_apart(launch: s.Launch) -> bool:
    """Whether the variables that `Parallel` loops update are read only by loops of one shape, with a thread for each
    iteration. Each iteration then has a value of its own, whichever thread runs it.
    """
    loops = [stmt for stmt in walk(launch.body) if isinstance(stmt, Parallel)]
    updated, inside = {v for loop in loops for v in outer_variables(loop)}, set(walk(loops))
    uses = {stmt for stmt in walk(launch.body) if any(r.buffer in updated for r in regions_touched(stmt))}
    if any(load.buffer in updated for stmt in uses - inside for load in loads(stmt)):
        return False
    shape, *others = {static_shape(loop.extents) for loop in loops if not uses.isdisjoint(walk([loop]))} or {None}
    return not others and shape is not None and math.prod(shape) <= launch.threads


def outer_variables(loop: Parallel) -> list[Buffer]:
    inner = set(allocated(loop.body))
    stored = dict.fromkeys(stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Store))
    return [buffer for buffer in stored if buffer.space == "var" and buffer not in inner]


def _check_partial_values(block: Block, partial: frozenset[Buffer]) -> frozenset[Buffer]:
    """Follow which variables hold whatever one thread's share of some iterations left in them."""
    for stmt in block:
        if isinstance(stmt, For | While | Parallel):
            # A store in the body may not have run yet, and what the body leaves comes round again.
            loops = (inner for inner in walk([stmt]) if isinstance(inner, Parallel))
            partial = partial.union(*map(outer_variables, loops)) & (partial | buffers_written([stmt]))
        for load in loads(stmt):
            if load.buffer in partial:
                raise CompileError(
                    f"`{load.buffer.name}` is updated inside T.Parallel, so here it would hold one thread's part",
                    "To combine iterations, fill a tile and use T.reduce_sum or T.reduce_max, or loop with T.serial.",
                    stmt.location,
                )
        outcomes = [_check_partial_values(inner, partial) for inner in blocks(stmt)]
        if isinstance(stmt, If):
            partial = outcomes[0] | outcomes[1]
        elif isinstance(stmt, Store):
            partial -= {stmt.buffer}
    return partial
