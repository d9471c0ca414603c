"""Rewrites thread-level code as block-level code, by cutting a loop over the threads wherever they must meet.

    x = a[thread]                       for thread in parallel(128): x = a[thread]; xs[thread] <- x; s[thread] <- x
    s[thread] <- x               →      for thread in parallel(128): x = xs[thread]; b[thread] <- s[127 - thread] + x
    barrier(block)
    b[thread] <- s[127 - thread] + x

What is the same for all threads stays as it is, and runs once. The rest is gathered into thread loops, cut at barriers,
exchanges and possible dependences between threads; what lives across a cut gets an axis for the thread. A divergent
branch or loop with a cut inside runs under the predicates of `passes/predication.py`. A stretch in which only the
lanes of a warp meet is done for one warp after another, so that its exchanges are permutes of registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from tilewright.analysis.accesses import extreme
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.outline import without
from tilewright.analysis.ownership import owns
from tilewright.analysis.roles import has_roles
from tilewright.analysis.simplify import simplify
from tilewright.analysis.uniformity import Uniformity, depends_on, uses_threads
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import Role, Yield
from tilewright.ir.dtypes import INDEX, INT32, DType
from tilewright.ir.effects import has_exit, jumps, regions_read, regions_touched
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Load, Var, static_shape
from tilewright.ir.operators import Op
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    relocator,
    renewed,
    rewrite_launches,
    rewrite_statements,
    substitute,
    use_counts,
    used_variables,
    walk,
)
from tilewright.passes.predication import RUNNING, Among, Mode, Predicator
from tilewright.targets.cpu.layout import ThreadTile, WarpTile

_COLLECTIVE = s.Barrier | s.Shuffle | s.ThreadReduce | s.TileOp | s.Parallel | s.Exit | Yield
_SPARSE = 8


def lower_threads(function: s.Function) -> s.Function:
    dependences = Dependences.of(function)

    def lower_role(launch: s.Launch, role: s.Stmt) -> list[s.Stmt]:
        if isinstance(role, Role) and role.thread:
            role = replace(role, body=_Lowering(replace(launch, thread=role.thread, body=role.body), dependences).body)
        return [role]

    def lower(launch: s.Launch) -> s.Launch:
        if has_roles(launch.body):
            return replace(launch, body=rewrite_statements(launch.body, partial(lower_role, launch)))
        if uses_threads(launch):
            return replace(launch, body=_Lowering(_with_common_trips(launch), dependences).body)
        barriers = {stmt for stmt in walk(launch.body) if isinstance(stmt, s.Barrier)}
        return replace(launch, body=without(launch.body, barriers))

    return rewrite_launches(function, lower)


def _with_common_trips(launch: s.Launch) -> s.Launch:
    """Of a loop such as `T.serial(thread, n, 128)`, the trips that every thread makes become a loop of the block's."""

    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for loop in block:
            common = _common_trips(loop, launch.thread, facts) if isinstance(loop, s.For) else None
            if common is None or not isinstance(loop, s.For):
                yield loop
                continue
            rest = renewed(substitute(loop.body, {loop.var: build.add(common, more := Var(loop.var.name))}))
            yield replace(loop, extent=common)
            yield replace(loop, var=more, extent=build.sub(build.maximum(loop.extent, 0), common), body=rest)

    return replace(launch, body=rewrite_blocks(launch.body, Facts().counting(launch.counters), rule))


def _common_trips(loop: s.For, thread: Var, facts: Facts) -> Expr | None:
    if thread not in loop.extent.variables or not facts.is_exact(loop.extent):
        return None
    if any(isinstance(stmt, s.For | s.While | s.Break | s.Print | _COLLECTIVE) for stmt in walk(loop.body)):
        return None
    fewest = extreme(Affine.of(loop.extent), -1, frozenset([thread]), facts)
    return simplify(build.maximum(fewest.expr, 0), facts) if fewest and facts.form_interval(fewest)[1] > 1 else None


class _Lowering(Predicator):
    def __init__(self, launch: s.Launch, dependences: Dependences) -> None:
        self.thread, self.extent, self.dependences = launch.thread, build.index(launch.threads), dependences
        self.block_threads = launch.threads
        self.tiles: list[Buffer] = []
        self.spilled: dict[Var, Buffer] = {}
        self.offers: dict[s.Stmt, Buffer] = {}
        self.uses = use_counts(launch.body)
        arrays = [buffer for buffer in allocated(launch.body) if buffer.space == "local"]
        indexed = {
            r.buffer.memory
            for x in walk(launch.body)
            for r in regions_touched(x)
            if static_shape(r.origin) is None or r.in_range() is not build.TRUE
        }
        self.per_thread = {x: self.tile(x.name, x.dtype, x.static_size or 1) for x in arrays if x in indexed}
        # An array whose indices are all constants has a tile for each element, which can later become a variable.
        self.elements: dict[Buffer, dict[Expr, Buffer]] = {array: {} for array in arrays if array not in indexed}
        # Every local array counts as varying, since dead code may have been all that made it differ.
        uniformity = Uniformity(launch.body, [launch.thread, *arrays])
        super().__init__(
            uniformity, launch.threads, self.own(self.tile("waiting", INT32)), has_exit(uniformity.divergent)
        )
        lowered = list(self.block(launch.body, Mode(Facts().counting(launch.counters), self.masks_exits)))
        everyone_runs = s.Fill(s.Region.whole(self.waiting.buffer), build.const(RUNNING, INT32))
        self.body = s.Block([*map(s.Alloc, self.tiles), everyone_runs, *lowered])

    def tile(self, name: str, dtype: DType, each: int = 1) -> Buffer:
        """A new tile with so many elements for each thread, in which the threads' elements are neighbours."""
        self.tiles.append(ThreadTile(name, (build.index(each), build.index(self.block_threads)), dtype, "fragment"))
        return self.tiles[-1]

    def block(self, block: s.Block, mode: Mode) -> Iterator[s.Stmt]:
        has_whole_warps = not mode.is_masked and self.extent is build.index(
            self.block_threads + -self.block_threads % s.WARP
        )
        pending: list[s.Stmt] = []
        for is_within, group in groupby(block, lambda stmt: has_whole_warps and self.stays_within_warps(stmt)):
            stretch = list(group)
            if is_within and any(isinstance(stmt, s.Shuffle | s.ThreadReduce) for stmt in stretch):
                yield from self.thread_loops(pending, mode)
                yield from self.by_warps(stretch, mode)
                pending = []
            else:
                pending += stretch
        yield from self.thread_loops(pending, mode)

    def stays_within_warps(self, stmt: s.Stmt) -> bool:
        match stmt:
            case s.Shuffle():
                return stmt.width == s.WARP
            case s.ThreadReduce():
                return s.WARP % (stmt.width * stmt.stride) == 0
            case s.Store() if not stmt.buffer.is_private:
                return False
        return isinstance(stmt, s.Let | s.Store) and self.uniformity.varies(stmt)

    def by_warps(self, stretch: list[s.Stmt], mode: Mode) -> Iterator[s.Stmt]:
        warp, shape, uses = Var("warp"), (build.ONE, build.index(s.WARP)), use_counts(stretch)
        loops = list(self.thread_loops(stretch, mode))
        brief = [self.spilled[var] for x in stretch if (var := x.binds) and self.uses[var] == uses[var]]
        brief += [self.offers[stmt] for stmt in stretch if stmt in self.offers]
        short = {tile: WarpTile(tile.name, shape, tile.dtype, tile.space) for tile in brief}

        def shortened(region: s.Region) -> s.Region:
            if (tile := short.get(region.buffer)) is None:
                return region
            if region.shape:
                return s.Region.whole(tile)
            return s.Region(tile, (build.ZERO, build.floormod(region.origin[1], s.WARP)))

        body = rewrite_statements(loops, lambda stmt: [relocator(shortened)(stmt)])
        body = self.among(body, s.WARP, build.add(build.mul(warp, s.WARP), self.thread))
        yield s.For(warp, build.index(self.block_threads // s.WARP), s.Block([*map(s.Alloc, short.values()), *body]))

    def among(self, loops: Iterable[s.Stmt], count: int, number: Expr) -> s.Block:
        """Thread loops over only so many threads, whose `number` in the block follows from their place in the loop."""
        return s.Block(
            replace(loop, extents=(build.index(count),)) if isinstance(loop, s.Parallel) else loop
            for loop in substitute(loops, {self.thread: number})
        )

    def thread_loops(self, block: Iterable[s.Stmt], mode: Mode) -> Iterator[s.Stmt]:
        group: list[s.Stmt] = []
        traffic = self.traffic()
        for stmt in block:
            if isinstance(stmt, s.Alloc):
                if stmt.buffer.space == "var" and stmt.buffer in self.uniformity.varying:
                    self.per_thread[stmt.buffer] = self.tile(stmt.buffer.name, stmt.buffer.dtype)
                if stmt.buffer not in self.per_thread and stmt.buffer not in self.elements:
                    yield stmt
                continue
            count = None if mode.is_masked else self.first_threads(stmt)
            leaders = None if mode.is_masked else self.spaced_threads(stmt)
            joins = count is None and leaders is None and self.fits_thread_loop(stmt)
            if group and (not joins or traffic.meets(stmt)):
                yield from self.in_each_thread(group, if_running=mode.is_masked)
                group, traffic = [], self.traffic()
            if joins:
                group.append(stmt)
                traffic.add(stmt)
            elif count is not None and isinstance(stmt, s.If):
                yield from self.in_first_threads(stmt, count, mode)
            elif leaders and isinstance(stmt, s.If):
                yield from self.among(self.in_each_thread([stmt], if_running=False), *leaders)
            else:
                yield from self.together(stmt, mode)
        if group:
            yield from self.in_each_thread(group, if_running=mode.is_masked)

    def first_threads(self, branch: s.Stmt) -> Expr | None:
        """How many take a branch, if they are the first ones, and a shorter loop over them beats a mask."""
        if not isinstance(branch, s.If) or branch.otherwise or not self.is_each_threads_own(branch):
            return None
        match branch.condition:
            case Apply(op=Op.EQ, args=(self.thread, build.ZERO)):
                limit: Expr = build.ONE
            case Apply(op=Op.LT, args=(self.thread, limit)) if not depends_on(limit, self.uniformity.varying):
                pass
            case _:
                return None
        is_few = 2 * Facts().interval(limit)[1] <= self.block_threads
        return limit if is_few or not self.fits_thread_loop(branch) else None

    def spaced_threads(self, branch: s.Stmt) -> tuple[int, Expr] | None:
        """The count and the numbers of the threads that take a branch, if they are far apart, as warps' leaders are."""
        match branch:
            case s.If(
                condition=Apply(
                    op=Op.EQ, args=(Apply(op=Op.FLOORMOD, args=(self.thread, Const() as step)), Const() as first)
                )
            ):
                count = len(range(first.value, self.block_threads, step.value)) if 0 <= first.value < step.value else 0
                is_whole = self.extent is build.index(self.block_threads) and not branch.otherwise
                if count and step.value >= _SPARSE and is_whole and self.fits_thread_loop(branch):
                    return count, build.add(build.mul(self.thread, step), first)
        return None

    def in_first_threads(self, branch: s.If, limit: Expr, mode: Mode) -> Iterator[s.Stmt]:
        whole, count = self.extent, simplify(build.minimum(limit, self.extent), Facts())
        if count.loads:
            yield s.Let(name := Var("threads", limits=(INDEX.limits[0], self.block_threads)), count)
            count = name
        self.extent = count
        yield s.If(build.less(0, count), s.Block(self.block(branch.then, mode)), location=branch.location)
        self.extent = whole

    def is_each_threads_own(self, stmt: s.Stmt) -> bool:
        return not any(isinstance(inner, _COLLECTIVE) for inner in walk([stmt])) and not any(jumps([stmt]))

    def fits_thread_loop(self, stmt: s.Stmt) -> bool:
        if not self.is_each_threads_own(stmt):
            return False
        if not isinstance(stmt, s.If | s.For | s.While):
            return isinstance(stmt, s.Atomic) or self.uniformity.varies(stmt)
        return stmt in self.uniformity.divergent and not self.traffic().add(stmt).meets(stmt)

    def traffic(self) -> _Traffic:
        return _Traffic(self.thread, self.uniformity, self.dependences)

    def in_each_thread(self, statements: list[s.Stmt], *, if_running: bool) -> list[s.Stmt]:
        reloaded = sorted(
            (var for var in used_variables(statements) if var in self.spilled), key=lambda var: var.serial
        )
        body: list[s.Stmt] = [s.Let(var, self.own(self.spilled[var])) for var in reloaded]
        for stmt in statements:
            body.append(stmt)
            if var := stmt.binds:
                self.spilled[var] = self.tile(var.name, var.dtype)
                body.append(s.Store(self.spilled[var], (build.ZERO, self.thread), var))
        block = rewrite_statements(body, self.privatized)
        if if_running:
            block = s.Block([s.If(self.has_code(), block)])
        return [s.Parallel((self.thread,), (self.extent,), block, location=statements[0].location)]

    def own(self, tile: Buffer) -> Load:
        return Load(tile, (build.ZERO, self.thread))

    def privatized(self, stmt: s.Stmt) -> Iterator[s.Stmt]:
        def moved(element: s.Region) -> s.Region:
            if (array := element.buffer) not in self.per_thread and array not in self.elements:
                return element
            flat: Expr = build.ZERO
            for index, size in zip(element.origin, element.buffer.shape, strict=True):
                flat = build.add(build.mul(flat, size), index)
            if array in self.per_thread:
                return s.Region(self.per_thread[array], (flat, self.thread))
            if flat not in self.elements[array]:
                self.elements[array][flat] = self.tile(array.name, array.dtype)
            return s.Region.of(self.own(self.elements[array][flat]))

        if not (isinstance(stmt, s.Alloc) and (stmt.buffer in self.per_thread or stmt.buffer in self.elements)):
            yield relocator(moved)(stmt)

    def count(self, code: int, among: Among) -> tuple[list[s.Stmt], Var]:
        tally, result = Load(self.tile("count", INT32), (build.ZERO, build.ZERO)), Var("running", INDEX)
        add = s.Atomic(Op.ADD, tally.buffer, tally.indices, build.cast(self.has_code(code), INT32))
        clear = s.Store(tally.buffer, tally.indices, build.const(0, INT32))
        return [clear, *self.in_each_thread([add], if_running=False), s.Let(result, build.cast(tally, INDEX))], result

    def collective(self, stmt: s.Stmt, mode: Mode) -> Iterator[s.Stmt]:
        match stmt:
            case s.Barrier():
                pass  # The cut between two thread loops is the barrier.
            case s.Shuffle() | s.ThreadReduce():
                yield from self.exchange(stmt, mode.is_masked)
            case _ if mode.is_masked and not isinstance(stmt, s.Let | s.Attach):
                yield from self.if_any_running(stmt)
            case _:
                yield stmt

    def exchange(self, stmt: s.Shuffle | s.ThreadReduce, is_masked: bool) -> Iterator[s.Stmt]:
        scratch = self.offers[stmt] = self.tile("exchanged", stmt.var.dtype)
        if isinstance(stmt, s.Shuffle):
            op, place = Op.ADD, stmt.source
            offer: s.Stmt = s.Store(scratch, (build.ZERO, self.thread), stmt.value)
        else:
            op, place = stmt.op, stmt.group(self.thread)
            offer = s.Atomic(op, scratch, (build.ZERO, place), stmt.value)
        if is_masked or isinstance(stmt, s.ThreadReduce):
            yield s.Fill(s.Region.whole(scratch), build.reduction_identity(op, scratch.dtype))
        yield from self.in_each_thread([offer], if_running=is_masked)
        yield from self.in_each_thread([s.Let(stmt.var, Load(scratch, (build.ZERO, place)))], if_running=is_masked)


class _Traffic:
    """What some statements do to memory that other threads can reach.

    Each access has a party, and two of one party never carry a value between threads: both are to an element that is
    each thread's own, or they are the writes of one store or of one atomic update whose result is not used.
    """

    def __init__(self, thread: Var, uniformity: Uniformity, dependences: Dependences) -> None:
        self._thread, self._uniformity, self._dependences = thread, uniformity, dependences
        self._bound: set[Var] = set()
        self._parties: defaultdict[tuple[Buffer | None, bool], set[object]] = defaultdict(set)
        """By the memory, and whether it is written."""

    def add(self, stmt: s.Stmt) -> _Traffic:
        for memory, writes, party in self._accesses(stmt):
            self._parties[memory, writes].add(party)
        return self

    def meets(self, stmt: s.Stmt) -> bool:
        """Whether one thread's access in a statement may conflict with another's in those before it."""
        return any(
            self._parties[memory, wrote] - {party}
            for memory, writes, party in self._accesses(stmt)
            for wrote in {True, not writes}
        )

    def _accesses(self, outer: s.Stmt) -> Iterator[tuple[Buffer | None, bool, object]]:
        self._bound |= bound_variables([outer])
        for stmt in walk([outer]):
            is_update = isinstance(stmt, s.Atomic) and not stmt.var
            for writes, regions in ((False, regions_read(stmt)), (True, stmt.writes)):
                for element in (element for element in regions if not element.buffer.is_private):
                    commutes = element in stmt.writes and (is_update or (writes and isinstance(stmt, s.Store)))
                    party = element if self._is_own(element) else stmt if commutes else object()
                    yield self._dependences.alias_class(element.buffer), writes, party

    def _is_own(self, element: s.Region) -> bool:
        return owns(element.origin, [self._thread], Facts(), {*self._bound, *self._uniformity.varying})
