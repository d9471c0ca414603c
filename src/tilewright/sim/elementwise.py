"""Instructions in which each thread computes registers from its own registers, and how poison passes through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewright.sim.block import Block
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Step
from tilewright.sim.registers import Poison, smear

Function = Callable[..., Any]

# Gives the result's poison from the operands' values and poison. With no rule, any poison spoils the whole result.
Rule = Callable[[Sequence[Array], Sequence[Array]], Any]


def elementwise(function: Function, target: int, sources: Sequence[int], rule: Rule | None = None) -> Step:
    """`function` maps the bits of the sources to the bits of the target."""

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        values, flags = registers.values, registers.flags
        flagged, operands = 0, []
        for slot in sources:
            flagged |= flags[slot]
            operands.append(values[slot])
        result = function(*operands)
        poison = None
        if flagged & lanes.flags and (origin := registers.poisoned(sources, lanes)):
            bits = [registers.poison_bits(slot) for slot in sources]
            poison = Poison(rule(operands, bits) if rule else smear(_any(bits), result.dtype), origin)
        registers.write(target, result, lanes, poison)

    return run


def elementwise_many(
    function: Function, targets: Sequence[int], sources: Sequence[int], rule: Rule | None = None
) -> Step:
    """As `elementwise`, for a function and a rule that give an array for each of several targets."""

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        operands = [registers.values[slot] for slot in sources]
        results = function(*operands)
        poisons: list[Poison | None] = [None] * len(targets)
        if origin := registers.poisoned(sources, lanes):
            bits = [registers.poison_bits(slot) for slot in sources]
            spoiled = rule(operands, bits) if rule else [smear(_any(bits), result.dtype) for result in results]
            poisons = [Poison(part, origin) for part in spoiled]
        for target, result, poison in zip(targets, results, poisons, strict=True):
            registers.write(target, result, lanes, poison)

    return run


def moved_by(function: Function, controls: Sequence[int] = ()) -> Rule:
    """The rule for a function that only moves bits about, as the operands at the positions `controls` direct."""

    def rule(values: Sequence[Array], poison: Sequence[Array]) -> Any:
        moved = function(*(values[i] if i in controls else bits for i, bits in enumerate(poison)))
        return moved | smear(_any([poison[i] for i in controls]), moved.dtype) if controls else moved

    return rule


def bitwise(function: Function) -> Rule:
    """The rule for a bitwise function: a bit is defined if no choice of the undefined ones would change it."""

    def rule(values: Sequence[Array], poison: Sequence[Array]) -> Any:
        choices: list[list[Array]] = [[]]
        for value, bits in zip(values, poison, strict=True):
            choices = [[*chosen, option] for chosen in choices for option in (value & ~bits, value | bits)]
        actual = function(*values)
        return reduce(np.bitwise_or, [function(*chosen) ^ actual for chosen in choices])

    return rule


def carried_upwards(values: Sequence[Array], poison: Sequence[Array]) -> Any:
    """For sums and the low halves of products."""
    bits = reduce(np.bitwise_or, poison)
    return bits | np.negative(bits)


def by_element(dtype: Any) -> Rule:
    """For registers that pack several independent elements."""

    def rule(values: Sequence[Array], poison: Sequence[Array]) -> Any:
        return smear(_any([bits.view(dtype) for bits in poison]), np.dtype(dtype)).view(poison[0].dtype)

    return rule


def _any(poison: Sequence[Array]) -> Array:
    return np.asarray(reduce(np.logical_or, [bits != 0 for bits in poison]))
