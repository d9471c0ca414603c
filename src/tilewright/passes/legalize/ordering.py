"""Makes the iterations of a `T.Parallel` that update one element of a fragment run in order, as its owner runs them.

    for n in parallel(256):                        for high in parallel(32):
        best[n // 8] <- max(best[n // 8], …)   →       for low in serial(8): best[high] <- max(best[high], …)

What the element's indices determine stays parallel, and the rest becomes serial loops inside. Any order is a valid one
for a `T.Parallel`, so this is always legal.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from tilewright.analysis.collisions import Iterations, Write
from tilewright.analysis.instances import conjuncts, contradicted
from tilewright.ir import build
from tilewright.ir.affine import atom_order
from tilewright.ir.effects import regions_touched
from tilewright.ir.elementwise import nest
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Block, If, Launch, Parallel, Stmt, Store
from tilewright.ir.traversal import rewrite_statements, substitute, walk
from tilewright.passes.legalize.annotations import Annotations


def order_updates(launch: Launch, annotations: Annotations) -> Launch:
    def order(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, Parallel):
            iterations = Iterations(stmt, annotations.facts.extents, varying=())
            if fragments := contended_fragments(iterations, iterations.repeated, annotations):
                stmt = _in_order(stmt, [_determined(iterations, fragment) for fragment in fragments])
        return [stmt]

    return replace(launch, body=rewrite_statements(launch.body, order))


def contended_fragments(iterations: Iterations, agents: Sequence[Var], annotations: Annotations) -> list[Buffer]:
    """The fragments whose contents would depend on the order in which the values of `agents` run."""
    read = {load.buffer.memory for load in iterations.read}
    by_fragment: dict[Buffer, list[Write]] = {}
    for write in iterations.writes:
        tile = write.stmt.buffer
        # A 4-bit store is spelled as two atomics, which need no order unless the loop also reads.
        is_store = isinstance(write.stmt, Store) or (tile.is_packed and tile.memory in read)
        if is_store and tile.space == "fragment" and tile not in annotations.reducers:
            by_fragment.setdefault(tile, []).append(write)

    def is_contended(fragment: Buffer, writes: list[Write]) -> bool:
        if (collide := iterations.collide(writes, agents)) is False:
            return False
        determined = _determined(iterations, fragment)
        if fragment.memory not in read:
            # No update can be lost, and a subscript or a condition on data may well pick one iteration.
            plain = [write for write in writes if not _is_picked_by_data(iterations, write, determined)]
            if not (collide and plain and (plain == writes or iterations.collide(plain, agents))):
                return False
        return not _write_alike(iterations, writes, determined)

    return [fragment for fragment, writes in by_fragment.items() if is_contended(fragment, writes)]


def _is_picked_by_data(iterations: Iterations, write: Write, determined: set[Expr]) -> bool:
    """Whether run-time values decide which of the iterations that share an element make a store."""
    unknown = (condition for condition in conjuncts(write.nest.conditions) if not write.nest.knows(condition))
    return not iterations.agree(unknown, determined, write)


def _write_alike(iterations: Iterations, writes: list[Write], determined: set[Expr]) -> bool:
    """Whether all that store to an element store one value, whatever it held: `scale[i] = …` in a loop over i and j."""

    def has_one_value(write: Write) -> bool:
        inputs = iterations.loads_behind(write.stmt.value, *write.nest.conditions)
        reads_itself = any(load.buffer.memory is write.stmt.buffer.memory for load in inputs)
        return not reads_itself and iterations.agree([write.stmt.value], determined, write)

    def are_compatible(a: Write, b: Write) -> bool:
        opposed = contradicted((*a.nest.conditions, *b.nest.conditions))
        is_either_or = any(iterations.agree([condition], determined, a) for condition in opposed)
        is_same = a.stmt.value is b.stmt.value and not a.stmt.value.loads
        return is_either_or or is_same or iterations.are_apart(a, b)

    return all(map(has_one_value, writes)) and all(are_compatible(*pair) for pair in combinations(writes, 2))


def _determined(iterations: Iterations, fragment: Buffer) -> set[Expr]:
    touched = (region for stmt in walk(iterations.loop.body) for region in regions_touched(stmt))
    regions = [region for region in touched if region.buffer.memory is fragment.memory]
    if any(region.buffer is not fragment for region in regions):
        return set()
    return iterations.determined(region.origin for region in regions)


def _in_order(loop: Parallel, determined: list[set[Expr]]) -> Parallel:
    """`determined` has, for each fragment, the terms on which the iterations that share an element agree."""
    parallel: list[tuple[Var, Expr]] = []
    serial: list[tuple[Var, Expr]] = []
    body = loop.body
    terms = sorted(set[Expr]().union(*determined), key=atom_order)
    for var, extent in loop.counters:
        agreed = (term for term in terms if all(var in own or term in own for own in determined))
        match next((term for term in agreed if term is var or _is_digit(term, var)), None):
            case Apply(op=op, args=(_, base)):
                high, low = (Var(var.name), build.ceildiv(extent, base)), (Var(var.name), base)
                parallel.append(high if op is Op.FLOORDIV else low)
                serial.append(low if op is Op.FLOORDIV else high)
                if build.floormod(extent, base) is not build.ZERO:
                    body = Block([If(build.less(var, extent), body, location=loop.location)])
                body = substitute(body, {var: build.add(build.mul(high[0], base), low[0])})
            case term:
                (serial if term is None else parallel).append((var, extent))
    variables, extents = zip(*parallel or [(Var("once"), build.ONE)], strict=True)
    return replace(loop, vars=variables, extents=extents, body=nest(serial, body, loop.location))


def _is_digit(term: Expr, var: Var) -> bool:
    match term:
        case Apply(op=Op.FLOORDIV | Op.FLOORMOD, args=(dividend, Const(value=base))):
            return dividend is var and base > 0
    return False
