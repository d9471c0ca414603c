"""Branches, loops and calls that give values. They use no `Variable`, since back ends differ on where a stack is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.targets.llvm.builder import Code, Val


def unless(is_rare: Val, usual: Sequence[Val], general: Callable[[], Sequence[Val]]) -> list[Val]:
    """`usual`, or if any lane is rare then what `general` emits, which must be right for every lane."""
    code = is_rare.code
    any_is_rare, before = is_rare.any(), code.builder.block
    with code.when(any_is_rare, likely=False):
        others, after = general(), code.builder.block
    return [_merged((first, before), (second, after)) for first, second in zip(usual, others, strict=True)]


def iterate(initial: Sequence[Val], step: Callable[..., tuple[Sequence[Val], Val]]) -> Sequence[Val]:
    """Apply `step` at least once. It gives the next state, and whether to go on."""
    code = initial[0].code
    before, body, after = code.builder.block, code.function.append_basic_block(), code.function.append_basic_block()
    code.builder.branch(body)
    code.builder.position_at_end(body)
    state = [_merged((value, before)) for value in initial]
    following, goes_on = step(*state)
    for current, value in zip(state, following, strict=True):
        current.ref.add_incoming(value.ref, code.builder.block)
    code.builder.cbranch(goes_on.ref, body, after)
    code.builder.position_at_end(after)
    return following


def call_shared(name: str, function: Callable[..., Val], *args: Val) -> Val:
    """`function(*args)`, emitted once for a module and a type. LLVM inlines it if there is only one call."""
    code, dtype, lanes = args[0].code, args[0].dtype, args[0].lanes
    symbol = f"{name}_{dtype}x{lanes}"
    if symbol not in code.module.globals:
        callee = Code(code.module, symbol, [(arg.dtype, arg.lanes) for arg in args], (dtype, lanes))
        callee.builder.ret(function(*callee.args).ref)
    return code.call(symbol, args, dtype, lanes)


def _merged(*arrivals: tuple[Val, Any]) -> Val:
    first = arrivals[0][0]
    phi = first.code.builder.phi(first.ref.type)
    for value, block in arrivals:
        phi.add_incoming(value.ref, block)
    return first.like(phi)
