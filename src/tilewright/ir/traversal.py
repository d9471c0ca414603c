"""Walking and rebuilding statements, generically from their fields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.ir import build
from tilewright.ir.concurrency import Role
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.statements import (
    Attach,
    Block,
    BlockOrder,
    Declaration,
    Function,
    Launch,
    Region,
    Stmt,
    Store,
    Update,
)

S = TypeVar("S", bound=Stmt)

_BINDING_FIELDS = ("var", "vars", "thread")


def blocks(stmt: Stmt) -> Iterator[Block]:
    return (part for part in vars(stmt).values() if isinstance(part, Block))


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in a block, nested ones included, in source order."""
    for stmt in block:
        yield stmt
        for inner in blocks(stmt):
            yield from walk(inner)


def expressions(stmt: Stmt) -> Iterator[Expr]:
    """The expressions that a statement itself evaluates."""

    def search(part: object) -> Iterator[Expr]:
        if isinstance(part, Expr):
            yield part
        elif isinstance(part, Region | BlockOrder):
            yield from search(tuple(vars(part).values()))
        elif isinstance(part, Buffer) and isinstance(stmt, Declaration):
            yield from (*part.shape, *(part.strides or ()))
        elif type(part) is tuple:
            for item in part:
                yield from search(item)

    return search(tuple(part for name, part in vars(stmt).items() if name not in _BINDING_FIELDS))


def subexpressions(exprs: Iterable[Expr]) -> list[Expr]:
    """Each distinct node in some expressions."""
    found = list(seen := dict.fromkeys(exprs))
    for expr in found:
        fresh = dict.fromkeys(operand for operand in expr.operands if operand not in seen)
        seen |= fresh
        found += fresh
    return found


def loads(stmt: Stmt) -> Iterator[Load]:
    return (load for expr in expressions(stmt) for load in expr.loads)


def used_variables(block: Iterable[Stmt]) -> set[Var]:
    return {var for stmt in walk(block) for expr in expressions(stmt) for var in expr.variables}


def use_counts(block: Iterable[Stmt]) -> Counter[Var]:
    """How many statements use each variable."""
    return Counter(var for stmt in walk(block) for var in {var for expr in expressions(stmt) for var in expr.variables})


def bound_variables(block: Iterable[Stmt]) -> set[Var]:
    statements = list(walk(block))
    counters = {var for stmt in statements for var, _ in stmt.counters}
    counters |= {stmt.thread for stmt in statements if isinstance(stmt, Launch | Role) and stmt.thread}
    return counters | {stmt.binds for stmt in statements if stmt.binds}


def map_blocks(stmt: S, rewrite: Callable[[Block], Iterable[Stmt]]) -> S:
    changes: dict[str, Any] = {
        name: Block(rewrite(part)) for name, part in vars(stmt).items() if isinstance(part, Block)
    }
    return replace(stmt, **changes) if changes else stmt


def map_parts(
    stmt: S,
    expr: Callable[[Expr], Expr] = lambda expr: expr,
    buffer: Callable[[Buffer], Buffer] = lambda buffer: buffer,
    region: Callable[[Region], Region] = lambda region: region,
) -> S:
    """Rebuild a statement's own expressions, buffers and regions; nested blocks stay."""

    def visit(part: Any) -> Any:
        if isinstance(part, Expr):
            return expr(part)
        if isinstance(part, Buffer):
            return buffer(part)
        if isinstance(part, Region):
            return region(Region(buffer(part.buffer), visit(part.origin), part.axes, visit(part.shape), part.cache))
        if isinstance(part, BlockOrder):
            return replace(part, width=expr(part.width))
        return tuple(visit(item) for item in part) if type(part) is tuple else part

    return replace(stmt, **{name: visit(part) for name, part in vars(stmt).items() if name not in _BINDING_FIELDS})


def rewrite_statements(block: Iterable[Stmt], rule: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replace each statement by what `rule` gives for it, innermost first."""
    return Block(new for stmt in block for new in rule(map_blocks(stmt, lambda inner: rewrite_statements(inner, rule))))


def rewrite_launches(function: Function, rule: Callable[[Launch], Launch]) -> Function:
    def visit(block: Block) -> Iterator[Stmt]:
        return (rule(stmt) if isinstance(stmt, Launch) else map_blocks(stmt, visit) for stmt in block)

    return replace(function, body=Block(visit(function.body)))


def substitute(
    block: Iterable[Stmt], values: Mapping[Expr, Expr], buffers: Mapping[Buffer, Buffer] | None = None
) -> Block:
    """Replace variables and buffers throughout a block.

    A view follows its base, and a tensor attached in the block is replaced if its shape changes.
    """
    renamed = dict(buffers or {})

    def buffer(old: Buffer) -> Buffer:
        if old.base and old.base in renamed and old not in renamed:
            renamed[old] = replace(old, base=renamed[old.base], space=renamed[old.base].space)
        return renamed.get(old, old)

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Load) and (new := buffer(expr.buffer)) is not expr.buffer:
            return Load(new, expr.indices, expr.cache)
        return values.get(expr, expr)

    def visit(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Attach):
            old = renamed.get(stmt.buffer, stmt.buffer)
            shape, strides = tuple(map(rewrite, old.shape)), old.strides and tuple(map(rewrite, old.strides))
            if (shape, strides) != (old.shape, old.strides):
                renamed[stmt.buffer] = replace(old, shape=shape, strides=strides)
        return [map_parts(stmt, rewrite, buffer)]

    rewrite = build.rewriter(rule)
    return rewrite_statements(block, visit)


def renewed(block: Block, outer: Container[Buffer] = ()) -> Block:
    """A copy of a block that binds new variables and buffers, so that it can stand beside the original.

    The `outer` buffers stay, though the block may declare them again to clear them.
    """
    old = sorted(bound_variables(block), key=lambda var: var.serial)
    fresh: dict[Expr, Expr] = {var: Var(var.name, var.dtype, var.limits) for var in old}

    def rebind(stmt: Stmt) -> list[Stmt]:
        bound = {name: part for name, part in vars(stmt).items() if name in _BINDING_FIELDS and part}
        changes: dict[str, Any] = {
            name: tuple(map(fresh.get, part)) if isinstance(part, tuple) else fresh[part]
            for name, part in bound.items()
        }
        return [replace(stmt, **changes)]

    buffers = {old: replace(old) for old in allocated(block) if old not in outer}
    return rewrite_statements(substitute(block, fresh, buffers), rebind)


def allocated(block: Iterable[Stmt]) -> list[Buffer]:
    return list(dict.fromkeys(stmt.buffer for stmt in walk(block) if isinstance(stmt, Declaration)))


def annotated(block: Iterable[Stmt], attribute: str, values: Mapping[Buffer, Any]) -> Block:
    """Give some buffers a layout, an offset or a swizzle."""
    changed = {buffer: replace(buffer, **{attribute: value}) for buffer, value in values.items()}
    return substitute(block, {}, changed) if changed else Block(block)


def replaced(stmt: Stmt, replacements: Mapping[Stmt, Stmt]) -> Stmt:
    """A statement with some of those in it exchanged for others."""
    return replacements.get(stmt) or map_blocks(stmt, lambda block: (replaced(inner, replacements) for inner in block))


def relocator(move: Callable[[Region], Region]) -> Callable[[Stmt], Stmt]:
    """A function that applies `move` to each region and element that a statement itself touches."""
    load = build.rewriter(lambda expr: move(Region.of(expr)).load() if isinstance(expr, Load) else expr)

    def relocate(stmt: Stmt) -> Stmt:
        stmt = map_parts(stmt, load, region=move)
        if not isinstance(stmt, Store | Update):
            return stmt
        element = move(Region(stmt.buffer, stmt.indices))
        return replace(stmt, buffer=element.buffer, indices=element.origin)

    return relocate
