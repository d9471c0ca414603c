"""Makes a copy or reduction whose operands may overlap go through a temporary, so that it can work piece by piece.

copy(x[0 :+ 64], x[1 :+ 64])      →      alloc moved[64]; copy(x[0 :+ 64], moved); copy(moved, x[1 :+ 64])
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.accesses import access
from tilewright.ir.dependences import Dependences
from tilewright.ir.expressions import Buffer, static_shape
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Alloc, Block, Copy, Function, Launch, Reduce, Region, Scan, Stmt
from tilewright.ir.traversal import rewrite_blocks, rewrite_launches


def separate_operands(function: Function) -> Function:
    dependences = Dependences.of(function)

    def separate_in(launch: Launch) -> Launch:
        setup = list(launch.setup)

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
                source, target = stmt.source, stmt.target
                if static_shape(source.shape) is not None:
                    moved = Region.whole(Buffer("moved", source.shape, source.buffer.dtype, "shared"))
                else:  # Only what lands inside the target's buffer matters, and its size is known at the launch.
                    moved = replace(target, buffer=Buffer("moved", target.buffer.shape, source.buffer.dtype, "shared"))
                setup.append(Alloc(moved.buffer))
                yield Copy(source, moved, location=stmt.location)
                yield replace(stmt, source=moved)

        body = rewrite_blocks(launch.body, Facts().counting(launch.counters), separate)
        return replace(launch, setup=Block(setup), body=body)

    return rewrite_launches(function, separate_in)


def _is_in_place_scan(stmt: Stmt) -> bool:
    return isinstance(stmt, Scan) and stmt.source == stmt.target
