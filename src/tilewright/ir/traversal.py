"""Walking and rebuilding statements, generically from their fields."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, fields, replace
from functools import cache, partial, update_wrapper
from itertools import chain
from typing import Any, TypeVar

from tilewright.caching import kept_on_argument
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
T = TypeVar("T")

_BINDING_FIELDS = ("var", "vars", "thread")


def _field_names(kind: type[Stmt], is_wanted: Callable[[Field[Any]], bool]) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if is_wanted(field))


def _is_block(field: Field[Any]) -> bool:
    return bool(re.search(r"\bBlock\b", str(field.type)))


def _is_operand(field: Field[Any]) -> bool:
    return not _is_block(field) and field.name not in ("location", *_BINDING_FIELDS)


_FieldsOf = Callable[..., tuple[str, ...]]
_all_fields: _FieldsOf = cache(partial(_field_names, is_wanted=bool))
_block_fields: _FieldsOf = cache(partial(_field_names, is_wanted=_is_block))
_operand_fields: _FieldsOf = cache(partial(_field_names, is_wanted=_is_operand))


def operands(stmt: Stmt) -> dict[str, Any]:
    """A statement's fields, but for its location, its blocks and the variables that it binds."""
    return {name: getattr(stmt, name) for name in _operand_fields(type(stmt))}


def _copy(stmt: S) -> S:
    """With what it has memoised.

    A rewrite gives a new statement even if nothing changes, so that one which is repeated is never in two places.
    """
    copy = object.__new__(type(stmt))
    vars(copy).update(vars(stmt))
    return copy


def _changed(stmt: S, changes: Mapping[str, Any]) -> S:
    """As `dataclasses.replace`, in a third of the time."""
    old, new = vars(stmt), object.__new__(type(stmt))
    vars(new).update({name: old[name] for name in _all_fields(type(stmt))}, **changes)
    return new


def blocks(stmt: Stmt) -> Iterator[Block]:
    names = _block_fields(type(stmt))
    return iter([block for name in names if (block := getattr(stmt, name)) is not None] if names else ())


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in a block, nested ones included, in source order."""
    return iter(_flattened(block if type(block) is Block else Block(block)))


@kept_on_argument
def _flattened(block: Block) -> list[Stmt]:
    found = []
    for stmt in block:
        found.append(stmt)
        if _block_fields(type(stmt)):
            for inner in blocks(stmt):
                found += _flattened(inner)
    return found


def gathering(find: Callable[[Stmt], Iterable[T]]) -> Callable[[Iterable[Stmt]], set[T]]:
    """Turns a function of one statement into one that unites its results over a block. Each block keeps its own."""

    def gather(block: Iterable[Stmt]) -> set[T]:
        found: set[T] = set()
        for stmt in block:
            found.update(find(stmt))
            if _block_fields(type(stmt)):
                found.update(*map(kept, blocks(stmt)))
        return found

    kept = kept_on_argument(update_wrapper(gather, find))
    return update_wrapper(lambda block: set(kept(block)) if type(block) is Block else gather(block), find)


@kept_on_argument
def expressions(stmt: Stmt) -> Sequence[Expr]:
    """The expressions that a statement itself evaluates."""
    found = _expressions_in([getattr(stmt, name) for name in _operand_fields(type(stmt))])
    return (*stmt.buffer.shape, *(stmt.buffer.strides or ()), *found) if isinstance(stmt, Declaration) else (*found,)


def _expressions_in(parts: Iterable[object]) -> list[Expr]:
    found = []
    for part in parts:
        if isinstance(part, Expr):
            found.append(part)
        elif type(part) is tuple:
            found += _expressions_in(part)
        elif isinstance(part, Region):
            found += part.origin + part.shape
        elif isinstance(part, BlockOrder):
            found.append(part.width)
    return found


def subexpressions(exprs: Iterable[Expr]) -> list[Expr]:
    """Each distinct node in some expressions."""
    found = list(seen := dict.fromkeys(exprs))
    for expr in found:
        fresh = dict.fromkeys(operand for operand in expr.operands if operand not in seen)
        seen |= fresh
        found += fresh
    return found


@kept_on_argument
def loads(stmt: Stmt) -> Sequence[Load]:
    return tuple([load for expr in expressions(stmt) for load in expr.loads])


@kept_on_argument
def variables(stmt: Stmt) -> frozenset[Var]:
    """Those that a statement itself uses."""
    return frozenset().union(*[expr.variables for expr in expressions(stmt)])


used_variables = gathering(variables)


def use_counts(block: Iterable[Stmt]) -> Counter[Var]:
    """How many statements use each variable."""
    return Counter(chain.from_iterable(map(variables, walk(block))))


@gathering
def bound_variables(stmt: Stmt) -> list[Var]:
    thread = stmt.thread if isinstance(stmt, (Launch, Role)) else None
    return [var for var, _ in stmt.counters] + [var for var in (thread, stmt.binds) if var]


def map_blocks(stmt: S, rewrite: Callable[[Block], Iterable[Stmt]]) -> S:
    if not (names := _block_fields(type(stmt))):
        return stmt
    changes = {}
    for name in names:
        if (block := getattr(stmt, name)) is not None:
            changes[name] = new if type(new := rewrite(block)) is Block else Block(new)
    return _changed(stmt, changes)


def _same(part: T) -> T:
    return part


def map_parts(
    stmt: S,
    expr: Callable[[Expr], Expr] = _same,
    buffer: Callable[[Buffer], Buffer] = _same,
    region: Callable[[Region], Region] = _same,
) -> S:
    """Rebuild a statement's own expressions, buffers and regions; nested blocks stay."""
    changes = {}
    for name in _operand_fields(type(stmt)):
        if (new := _mapped(old := getattr(stmt, name), expr, buffer, region)) is not old:
            changes[name] = new
    return _changed(stmt, changes) if changes else _copy(stmt)


def _mapped(
    part: Any, expr: Callable[[Expr], Expr], buffer: Callable[[Buffer], Buffer], region: Callable[[Region], Region]
) -> Any:
    """The same object, if nothing in it changes."""
    if isinstance(part, Expr):
        return expr(part)
    if isinstance(part, Buffer):
        return buffer(part)
    if type(part) is tuple:
        items = tuple([expr(x) if isinstance(x, Expr) else _mapped(x, expr, buffer, region) for x in part])
        return part if all(map(operator.is_, items, part)) else items
    if isinstance(part, Region):
        moved, origin, shape = buffer(part.buffer), tuple(map(expr, part.origin)), tuple(map(expr, part.shape))
        is_same = moved is part.buffer and origin == part.origin and shape == part.shape
        return region(part if is_same else Region(moved, origin, part.axes, shape, part.cache))
    return replace(part, width=expr(part.width)) if isinstance(part, BlockOrder) else part


def rewrite_statements(block: Iterable[Stmt], rule: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replace each statement by what `rule` gives for it, innermost first."""
    descend = partial(rewrite_statements, rule=rule)
    return Block([new for stmt in block for new in rule(map_blocks(stmt, descend))])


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
        bound = {name: part for name in _BINDING_FIELDS if (part := vars(stmt).get(name))}
        changes: dict[str, Any] = {
            name: tuple(map(fresh.get, part)) if isinstance(part, tuple) else fresh[part]
            for name, part in bound.items()
        }
        return [replace(stmt, **changes)]

    buffers = {old: replace(old) for old in allocated(block) if old not in outer}
    return rewrite_statements(substitute(block, fresh, buffers), rebind)


def allocated(block: Iterable[Stmt]) -> list[Buffer]:
    return list(dict.fromkeys([stmt.buffer for stmt in walk(block) if isinstance(stmt, Declaration)]))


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
