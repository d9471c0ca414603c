"""From a completed trace to a verified function."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.outline import without
from tilewright.errors import Location
from tilewright.frontend.tracer import Tracer
from tilewright.ir import build
from tilewright.ir.affine import atom_order
from tilewright.ir.effects import buffers_touched
from tilewright.ir.expressions import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_SIZE, Buffer, Expr, Var
from tilewright.ir.statements import Block, Function, Let, Stmt, Store
from tilewright.ir.traversal import expressions, map_parts, use_counts, used_variables
from tilewright.ir.verifier import verify
from tilewright.passes.legalize import legalize


def finish(active: Tracer, name: str, location: Location, params: Sequence[Buffer | Var]) -> Function:
    body = _rejoin_stores(active.close(active.scopes[0]))
    if active.view_checks:  # A tensor that is viewed but never touched may be given as None.
        touched = buffers_touched(body)
        body = without(body, {check for check, memory in active.view_checks.items() if memory not in touched})
    function = Function(
        name,
        tuple(params),
        sizes_bound_by([*params, *active.scratch]),
        body,
        location,
        manual_barriers=active.manual_barriers,
        fast_math=active.fast_math,
        independent_blocks=active.independent_blocks,
        scratch=tuple(active.scratch),
        pointers=tuple(active.pointers),
        unstaged_copies=tuple(dict.fromkeys(copy for copy in active.unstaged_copies if {*copy[:2]} <= {*params})),
    )
    verify(function)
    function = legalize(function, active.annotations)
    verify(function)
    return function


def sizes_bound_by(params: Sequence[Buffer | Var]) -> tuple[Var, ...]:
    """The variables in the tensors' shapes and strides that are not themselves parameters."""
    tensors = (param for param in params if isinstance(param, Buffer))
    extents = (extent for tensor in tensors for extent in (*tensor.shape, *(tensor.strides or ())))
    return tuple(sorted({var for extent in extents for var in extent.variables}.difference(params), key=atom_order))


def _rejoin_stores(body: Block) -> Block:
    """Undo `Tracer.settle` where it split `b[i] = a[i] + 1` in two and nothing else used the value."""
    uses = use_counts(body)

    def rejoin(block: Block, _: Facts) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            while isinstance(stmt, Store) and result and isinstance(let := result[-1], Let):
                is_only_use = uses[let.var] == 1 and let.var in used_variables([stmt])
                if let.location != stmt.location or not is_only_use:
                    break
                joined = map_parts(stmt, partial(build.substitute, values={let.var: let.value}))
                if any(_is_too_large(expr) for expr in expressions(joined)):
                    break
                stmt = joined
                result.pop()
            result.append(stmt)
        return result

    return rewrite_blocks(body, Facts(), rejoin)


def _is_too_large(expr: Expr) -> bool:
    return expr.depth > 2 * MAX_EXPRESSION_DEPTH or expr.tree_size > 2 * MAX_EXPRESSION_SIZE
