"""What a statement means that only its neighbours can tell.

An atomic load or store of the LDS is an ordinary instruction, so the loops that use them are recognised by their shape.
"""

from __future__ import annotations

import re
from functools import lru_cache

from tilewright.sim.amdgcn.syntax import Module, Statement

_SWAP_LOOP, _POLLING_LOOP, _SLEEPING_LOOP = 64, 24, 512  # the most instructions


def starts_swap_loop(module: Module, pc: int, swap: str) -> bool:
    """Compilers build other atomics from a loop of compare-and-swap, and take its first guess from an ordinary load.
    That load may race, and may take in the bytes around a narrow element, as the swap itself does."""
    for statement in module.statements[pc + 1 : pc + _SWAP_LOOP]:
        if swap in statement.opcode or statement.opcode == "s_barrier":
            return swap in statement.opcode
    return False


def ends_swap_loop(module: Module, pc: int) -> bool:
    """The comparison that tells whether a swap in the LDS worked is sound even if part of the word is undefined."""
    for statement in reversed(module.statements[max(pc - _SWAP_LOOP, 0) : pc]):
        if statement.opcode.startswith(("ds_cmpst", "v_cmp", "s_cbranch")):
            return statement.opcode.startswith("ds_cmpst")
    return False


@lru_cache(maxsize=64)
def polling_reads(module: Module) -> frozenset[int]:
    """The LDS reads that a loop repeats with no other access to memory, if it sleeps or is short, at one address."""
    found = set()
    for end, branch in enumerate(module.statements):
        if "branch" in branch.opcode and 0 < end - (start := module.labels.get(branch.rest, end)) < _SLEEPING_LOOP:
            loop = module.statements[start:end]
            accesses = [i for i, each in enumerate(loop) if not re.match("v_|s_(?!barrier)", each.opcode)]
            if len(accesses) == 1 and (read := re.match(r"ds_read_\w+ [^,]+, *(v\d+)", loop[accesses[0]].text)):
                moves = any(_may_change(each, read[1]) for each in loop if each.opcode.startswith("v_"))
                if any(each.opcode == "s_sleep" for each in loop) or (len(loop) < _POLLING_LOOP and not moves):
                    found.add(start + accesses[0])
    return frozenset(found)


def _may_change(statement: Statement, register: str) -> bool:
    target, _, operands = statement.rest.partition(",")
    is_constant = statement.opcode.startswith("v_mov_b32") and operands.strip()[:1].isdigit()
    return target.startswith("v[") or (target == register and not is_constant)


@lru_cache(maxsize=64)
def indexed_operands(module: Module) -> dict[int, str]:
    """For the statements between s_set_gpr_idx_on and _off, the text that names the operands to which M0 is added."""
    found, operands = {}, ""
    for pc, statement in enumerate(module.statements):
        if statement.opcode in ("s_set_gpr_idx_on", "s_set_gpr_idx_off"):
            operands = statement.rest
        elif operands:
            found[pc] = operands
    return found
