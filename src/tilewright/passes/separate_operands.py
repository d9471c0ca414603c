"""Makes a copy or reduction whose operands may overlap go through a temporary, so that it can work piece by piece.

copy(x[0 :+ 64], x[1 :+ 64])      →      alloc moved[64]; copy(x[0 :+ 64], moved); copy(moved, x[1 :+ 64])
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.accesses import access
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Var, static_shape
from tilewright.ir.statements import Alloc, Block, Copy, Function, Launch, Reduce, Region, Scan, Stmt
from tilewright.ir.traversal import bound_variables, rewrite_launches

_MAX_BOUNDED = 1 << 14  # Elements.


def separate_operands(function: Function) -> Function:
    dependences = Dependences.of(function)

    def separate_in(launch: Launch) -> Launch:
        setup, inner = list(launch.setup), bound_variables([launch])

        def separate(block: Block, facts: Facts) -> Iterator[Stmt]:
            for stmt in block:
                if (
                    not isinstance(stmt, Copy | Reduce | Scan)
                    or _is_in_place_scan(stmt)
                    or not dependences.conflict(
                        access(stmt.source, facts), access(stmt.target, facts, writes=True), facts
                    )
                ):
                    yield stmt
                    continue
                moved = _temporary(stmt, inner, facts)
                setup.append(Alloc(moved.buffer))
                yield Copy(stmt.source, moved, location=stmt.location)
                yield replace(stmt, source=moved)

        body = rewrite_blocks(launch.body, Facts().counting(launch.counters), separate)
        return replace(launch, setup=Block(setup), body=body)

    return rewrite_launches(function, separate_in)


def _temporary(stmt: Copy | Reduce | Scan, inner: set[Var], facts: Facts) -> Region:
    """Room for a statement's source, in a buffer whose shape has none of the launch's `inner` variables."""
    source, target, dtype = stmt.source, stmt.target, stmt.source.buffer.dtype
    most = [max(1, facts.interval(extent)[1]) for extent in source.shape]
    if static_shape(source.shape) is not None or math.prod(most) <= (target.buffer.static_size or _MAX_BOUNDED):
        return replace(
            Region.whole(Buffer("moved", tuple(map(build.index, most)), dtype, "shared")), shape=source.shape
        )
    # Only what lands inside the target's buffer matters, and all that lies outside the source's is alike.
    for side in (target, source):
        if all(inner.isdisjoint(size.variables) for size in side.buffer.shape):
            tile = Buffer("moved", side.buffer.shape, dtype, "shared", safe_value=source.buffer.safe_value)
            return replace(side, buffer=tile)
    raise CompileError(
        f"{source.buffer.name} and {target.buffer.name} may overlap, and nothing bounds the size of this copy",
        "Copy pieces of a constant size, or use a T.Parallel loop if they never overlap.",
        stmt.location,
    )


def _is_in_place_scan(stmt: Stmt) -> bool:
    return isinstance(stmt, Scan) and stmt.source == stmt.target
