"""A rough estimate of a block's time, to decide whether waking other threads is worth it."""

from __future__ import annotations

from tilewright.analysis.accesses import extreme
from tilewright.analysis.cost import instruction_count
from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expressions import Expr
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, Block, Gemm, If, Launch, Parallel, Stmt, TileOp, While
from tilewright.ir.traversal import blocks, bound_variables

_UNKNOWN_TRIPS = 1e6
_ROWS_PER_READ = 6  # Reading a GEMM's right operand takes about as long as multiplying this many rows by it.
_OPERATION_NS, _ATOMIC_NS = 0.15, 2.0


def block_nanoseconds(launch: Launch, lanes: int) -> Expr:
    """A float64 expression that the host can evaluate."""
    inner = frozenset(bound_variables([launch]))

    def number(value: float) -> Expr:
        return build.const(value, FLOAT64)

    def times(extents: tuple[Expr, ...], each: Expr, facts: Facts) -> Expr:
        for extent in extents:
            most = extreme(Affine.of(extent), 1, inner, facts)
            each = build.apply(Op.MUL, each, build.cast(most.expr, FLOAT64) if most else number(_UNKNOWN_TRIPS))
        return each

    def of_block(block: Block, facts: Facts) -> Expr:
        return build.balanced(Op.ADD, [of_statement(stmt, facts) for stmt in block], number(0))

    def of_statement(stmt: Stmt, facts: Facts) -> Expr:
        nested = [of_block(block, facts.counting(stmt.counters)) for block in blocks(stmt)]
        match stmt:
            case Gemm():
                return times(
                    (build.add(stmt.a.shape[0], _ROWS_PER_READ), *stmt.b.shape), number(_OPERATION_NS / lanes), facts
                )
            case TileOp():
                return times(stmt.reads[0].shape, number(4 * _OPERATION_NS / lanes), facts)
            case Atomic() if stmt.buffer.space == "global":  # Vectors hardly speed it up.
                return number(_ATOMIC_NS * lanes)
            case If():
                return build.apply(Op.MAX, *nested)
            case While():
                return number(_UNKNOWN_TRIPS)
            case Parallel():
                return times(stmt.extents, build.apply(Op.DIV, nested[0], number(lanes)), facts)
        if nested:
            return times(tuple(extent for _, extent in stmt.counters), nested[0], facts)
        return number(_OPERATION_NS * instruction_count([stmt]))

    return of_block(launch.body, Facts().counting(launch.counters))
