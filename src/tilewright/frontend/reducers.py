"""Makes the updates of a reducer safe for many iterations or threads at once.

`r[i] = r[i] + x` becomes an atomic update. A loop that updates a reducer in any other way runs serially.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tilewright.ir import build
from tilewright.ir.effects import buffers_read
from tilewright.ir.elementwise import nest
from tilewright.ir.expressions import Apply, Buffer, Cast, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, Block, Launch, Parallel, Stmt, Store
from tilewright.ir.traversal import map_blocks, rewrite_statements, walk
from tilewright.ir.uniformity import Uniformity


def resolve_reducers(launch: Launch, reducers: Mapping[Buffer, Op]) -> Launch:
    if not reducers:
        return launch
    uniformity = Uniformity(launch)

    def as_atomic(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Store) and (op := reducers.get(stmt.buffer)):
            old = Load(stmt.buffer, stmt.indices)
            if _only_combines(stmt.value, op, old):
                contribution = build.substitute(stmt.value, {old: build.reduction_identity(op, old.dtype)})
                stmt = Atomic(op, stmt.buffer, stmt.indices, contribution, location=stmt.location)
        yield stmt

    def resolve(block: Block, by_thread: bool) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Parallel):
                loop = replace(stmt, body=rewrite_statements(stmt.body, as_atomic))
                stored = {inner.buffer for inner in walk(loop.body) if isinstance(inner, Store)}
                if any(buffer in reducers for buffer in stored & buffers_read(loop.body)):
                    serial = rewrite_statements([stmt], _serially)
                    loop = Parallel((Var("once"),), (build.ONE,), serial, location=stmt.location)
                yield loop
            elif isinstance(stmt, Store) and (by_thread or uniformity.depends_on_thread(stmt)):
                yield from as_atomic(stmt)
            else:
                diverges = by_thread or stmt in uniformity.divergent
                yield map_blocks(stmt, partial(resolve, by_thread=diverges))

    return replace(launch, body=Block(resolve(launch.body, False)))


def _serially(stmt: Stmt) -> Block:
    return nest(stmt.counters, stmt.body, stmt.location) if isinstance(stmt, Parallel) else Block([stmt])


def _only_combines(expr: Expr, op: Op, old: Load) -> bool:
    """Whether `old` occurs once, and nothing but `op` is done to it."""
    if isinstance(expr, Cast):
        return _only_combines(expr.value, op, old)
    if not isinstance(expr, Apply):
        return expr is old
    holders = [position for position, arg in enumerate(expr.args) if old in arg.loads]
    allowed = expr.op is op or (op is Op.ADD and expr.op is Op.SUB and holders == [0])
    return allowed and len(holders) == 1 and _only_combines(expr.args[holders[0]], op, old)
