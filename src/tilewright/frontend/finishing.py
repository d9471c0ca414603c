"""From a completed trace to a verified function, in which threads, reducers and waits are spelled out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.frontend.bounds import refuse_outside_tiles
from tilewright.frontend.limits import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_SIZE
from tilewright.frontend.ordering import order_updates
from tilewright.frontend.phases import split_at_grid_barriers
from tilewright.frontend.reducers import rejoin_updates, resolve_reducers
from tilewright.frontend.source import Source
from tilewright.frontend.threads import resolve_threads
from tilewright.frontend.tracer import Tracer
from tilewright.frontend.waits import bound_waits
from tilewright.ir import build
from tilewright.ir.affine import atom_order
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Block, Function, Let, Stmt, Store
from tilewright.ir.traversal import (
    expressions,
    map_parts,
    rewrite_blocks,
    rewrite_launches,
    use_counts,
    used_variables,
)
from tilewright.ir.verifier import verify


def finish(active: Tracer, source: Source, params: Sequence[Buffer | Var]) -> Function:
    body = _rejoin_stores(active.close(active.scopes[0]))
    tensors = [param for param in params if isinstance(param, Buffer)] + active.scratch
    extents = (extent for tensor in tensors for extent in (*tensor.shape, *(tensor.strides or ())))
    sizes = {var for extent in extents for var in extent.variables}.difference(params)
    function = Function(
        source.function.__name__,
        tuple(params),
        tuple(sorted(sizes, key=atom_order)),
        body,
        source.location,
        fast_math=active.fast_math,
        scratch=tuple(active.scratch),
        pointers=tuple(active.pointers),
        unstaged_copies=tuple(dict.fromkeys(copy for copy in active.unstaged_copies if {*copy[:2]} <= {*params})),
    )
    verify(function)
    function = rewrite_launches(function, partial(rejoin_updates, reducers=active.reducers))
    function = rewrite_launches(function, partial(resolve_threads, trace=active))
    refuse_outside_tiles(function)
    function = rewrite_launches(function, partial(order_updates, trace=active))
    function = rewrite_launches(function, partial(resolve_reducers, reducers=active.reducers))
    function = bound_waits(split_at_grid_barriers(function))
    verify(function)
    return function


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
