"""Runs a pass role by role.

A pass sees one entry into a role as if it were a whole launch of that role's threads, with the roles inside it hidden.
A role's fragments last from one entry to the next, so the passes that lay them out see all of its entries together.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import TYPE_CHECKING

from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import walk_with_roles
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Roles
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Var
from tilewright.ir.traversal import (
    blocks,
    bound_variables,
    map_blocks,
    replaced,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.targets.gpu.nodes import HiddenRoles

if TYPE_CHECKING:
    from tilewright.targets.gpu.context import Context, LaunchPass


def in_each_entry(rewrite: LaunchPass) -> LaunchPass:
    def run(body: s.Block, context: Context) -> s.Block:
        if not (entries := dict(_outermost(body, context.facts))):
            return rewrite(body, context)
        done: dict[s.Stmt, s.Stmt] = {
            role: replace(role, body=run(role.body, context.in_role(role, role.body, facts)))
            for role, facts in entries.items()
        }
        return _with_roles_hidden(rewrite, s.Block(replaced(stmt, done) for stmt in body), context)

    return update_wrapper(run, getattr(rewrite, "func", rewrite))


def _outermost(block: s.Block, facts: Facts) -> Iterator[tuple[Role, Facts]]:
    for stmt in block:
        if isinstance(stmt, Role):
            yield stmt, facts
        else:
            for inner in blocks(stmt):
                yield from _outermost(inner, facts.inside(stmt, inner))


@dataclass(frozen=True, eq=False)
class Entry(s.Group):
    """One of the entries into a role. They may run in any order, and any number of times."""


def in_each_role(rewrite: LaunchPass) -> LaunchPass:
    def in_role(body: s.Block, thread: Var | None, context: Context) -> s.Block:
        entries = [stmt for stmt in walk(body) if isinstance(stmt, Role) and stmt.thread is thread]
        own = [
            stmt for role in entries for stmt, warps in walk_with_roles(role.body, role.warps) if warps == role.warps
        ]
        fragments = {r.buffer.memory for stmt in own for r in regions_touched(stmt) if r.buffer.space == "fragment"}
        declarations = [stmt for stmt in body if isinstance(stmt, s.Alloc) and stmt.buffer in fragments]
        view = s.Block([*declarations, *(Entry(role.body) for role in entries)])
        view = _with_roles_hidden(rewrite, view, context.in_role(entries[0], view, context.all_loops))
        bodies = [stmt.body for stmt in view if isinstance(stmt, Entry)]
        done: dict[s.Stmt, s.Stmt] = {role: replace(role, body=new) for role, new in zip(entries, bodies, strict=True)}
        rest = (replaced(stmt, done) for stmt in body if stmt not in declarations)
        return s.Block([*(stmt for stmt in view if not isinstance(stmt, Entry)), *rest])

    def run(body: s.Block, context: Context) -> s.Block:
        if not (threads := dict.fromkeys(stmt.thread for stmt in walk(body) if isinstance(stmt, Role))):
            return rewrite(body, context)
        for thread in threads:
            body = in_role(body, thread, context)
        return body

    return update_wrapper(run, rewrite)


def _with_roles_hidden(rewrite: LaunchPass, body: s.Block, context: Context) -> s.Block:
    hidden: list[tuple[Roles, tuple[Var, ...]]] = []

    def hide(stmt: s.Stmt) -> s.Stmt:
        if not isinstance(stmt, Roles):
            return map_blocks(stmt, lambda inner: map(hide, inner))
        hidden.append((stmt, tuple(used_variables([stmt]) - bound_variables([stmt]))))
        return HiddenRoles(len(hidden) - 1, hidden[-1][1], location=stmt.location)

    def restore(stmt: s.Stmt) -> Iterable[s.Stmt]:
        if not isinstance(stmt, HiddenRoles):
            return [stmt]
        roles, inputs = hidden[stmt.number]
        return [roles] if stmt.inputs == inputs else substitute([roles], dict(zip(inputs, stmt.inputs, strict=True)))

    visible = s.Block(map(hide, body))
    return rewrite_statements(rewrite(visible, context.with_body(visible)), restore)
