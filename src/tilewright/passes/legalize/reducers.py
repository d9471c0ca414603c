"""Makes the updates of a reducer safe for many iterations or threads at once.

`r[i] = r[i] + x` becomes an atomic update. A loop that updates a reducer in any other way runs serially.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir.concurrency import Role
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.elementwise import once, serialized
from tilewright.ir.expressions import Apply, Buffer, Cast, Expr, Load
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, Block, Launch, Let, Parallel, Stmt, Store
from tilewright.ir.traversal import map_blocks, map_parts, rewrite_statements, use_counts, walk


def rejoin_updates(launch: Launch, reducers: Mapping[Buffer, Op]) -> Launch:
    """Make one statement of `old = r[i]` and a later `r[i] = old + x`, as `r[i] += T.shfl_xor(...)` is traced."""
    if not reducers:
        return launch
    uses = use_counts(launch.body)

    def rejoin(block: Block, _: Facts) -> list[Stmt]:
        reads: dict[Load, Let] = {}
        result: dict[Stmt, None] = {}
        for stmt in block:
            if isinstance(stmt, Store) and (let := reads.get(Load(stmt.buffer, stmt.indices))):
                if uses[let.var] == 1 and let.var in stmt.value.variables:
                    stmt = map_parts(stmt, partial(build.substitute, values={let.var: let.value}))
                    del result[let]
            if isinstance(stmt, Let) and isinstance(stmt.value, Load) and stmt.value.buffer in reducers:
                reads[stmt.value] = stmt
            elif reads and (written := buffers_written([stmt])):
                reads = {load: let for load, let in reads.items() if load.buffer not in written}
            result[stmt] = None
        return list(result)

    return replace(launch, body=rewrite_blocks(launch.body, Facts(), rejoin))


def resolve_reducers(launch: Launch, reducers: Mapping[Buffer, Op]) -> Launch:
    if not reducers:
        return launch

    def resolve(block: Block, by_thread: bool, uniformity: Uniformity) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Parallel) and must_run_in_order(stmt, reducers):
                yield once(serialized([stmt]), stmt.location)
            elif isinstance(stmt, Parallel) or (isinstance(stmt, Store) and (by_thread or uniformity.varies(stmt))):
                yield from _with_atomics([stmt], reducers)
            elif isinstance(stmt, Role):
                yield replace(stmt, body=Block(resolve(stmt.body, False, Uniformity.of(launch, stmt.warps))))
            else:
                diverges = by_thread or stmt in uniformity.divergent
                yield map_blocks(stmt, partial(resolve, by_thread=diverges, uniformity=uniformity))

    return replace(launch, body=Block(resolve(launch.body, False, Uniformity.of(launch))))


def must_run_in_order(loop: Parallel, reducers: Mapping[Buffer, Op]) -> bool:
    """Whether a loop reads a reducer, and also stores to it in a way that no atomic does."""
    body = _with_atomics(loop.body, reducers)
    stored = {stmt.buffer for stmt in walk(body) if isinstance(stmt, Store) and stmt.buffer in reducers}
    return not stored.isdisjoint(buffers_read(body))


def _with_atomics(block: Iterable[Stmt], reducers: Mapping[Buffer, Op]) -> Block:
    def as_atomic(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Store) and (op := reducers.get(stmt.buffer)):
            old = Load(stmt.buffer, stmt.indices)
            if _only_combines(stmt.value, op, old):
                contribution = build.substitute(stmt.value, {old: build.neutral(op, old.dtype)})
                stmt = Atomic(op, stmt.buffer, stmt.indices, contribution, location=stmt.location)
        return [stmt]

    return rewrite_statements(block, as_atomic)


def _only_combines(expr: Expr, op: Op, old: Load) -> bool:
    """Whether `old` occurs once, and nothing but `op` is done to it."""
    if isinstance(expr, Cast):
        return _only_combines(expr.value, op, old)
    if not isinstance(expr, Apply):
        return expr is old
    holders = [position for position, arg in enumerate(expr.args) if old in arg.loads]
    allowed = expr.op is op or (op is Op.ADD and expr.op is Op.SUB and holders == [0])
    return allowed and len(holders) == 1 and _only_combines(expr.args[holders[0]], op, old)
