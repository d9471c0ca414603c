"""Makes a word from bytes of four others with `v_perm_b32`, where LLVM would shift and mask each of them.

The two inner permutations also bring along each byte's neighbour, so a 4×4 transposition takes 8 instructions in all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.ir import statements as s
from tilewright.ir.dtypes import UINT32
from tilewright.ir.expressions import Buffer, Const, Expr, Load
from tilewright.targets.amd.code import KernelCode
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import element
from tilewright.targets.llvm.values import Val

_Byte = tuple[Buffer, int]


@dataclass(frozen=True, eq=False)
class Pack(s.Stmt):
    target: s.Region
    sources: tuple[_Byte, ...]

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return tuple(element(*source) for source in self.sources)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.target,)


def pack_bytes(body: s.Block, context: Context) -> s.Block:
    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        position = 0
        while position < len(block):
            pack = _as_pack(block[position : position + 4])
            yield pack or block[position]
            position += 4 if pack else 1

    return rewrite_blocks(body, context.facts, rule)


def _byte(array: Buffer, indices: tuple[Expr, ...]) -> _Byte | None:
    """An element that lies in a whole word of a thread's array."""
    match indices:
        case [Const(value=at)] if array.space == "local" and array.dtype.bytes == 1:
            return (array, at) if 0 <= at < (array.static_size or 0) // 4 * 4 else None
    return None


def _as_pack(statements: Sequence[s.Stmt]) -> Pack | None:
    targets, sources = [], []
    for stmt in statements:
        if not isinstance(stmt, s.Store) or not isinstance(stmt.value, Load) or stmt.value.buffer is stmt.buffer:
            return None
        target, source = _byte(stmt.buffer, stmt.indices), _byte(stmt.value.buffer, stmt.value.indices)
        if not (target and source):
            return None
        targets.append(target)
        sources.append(source)
    array, first = targets[0]
    is_word = first % 4 == 0 and targets == [(array, first + n) for n in range(4)]
    is_scattered = len({(source, at // 4) for source, at in sources}) == 4
    return Pack(element(array, first), tuple(sources)) if is_word and is_scattered else None


def emit_pack(pack: Pack, code: KernelCode, evaluator: ThreadEvaluator) -> None:
    def permuted(low: Val, high: Val, picks: list[int]) -> Val:
        return code.amdgcn("perm", [high, low, int.from_bytes(picks, "little")], UINT32)

    words = [evaluator.read_words(element(array, at - at % 4), 4)[0] for array, at in pack.sources]
    halves, odd = [at & 2 for _, at in pack.sources], [at & 1 for _, at in pack.sources]
    low, high = (
        permuted(words[n], words[n + 1], [halves[n], halves[n] + 1, halves[n + 1] + 4, halves[n + 1] + 5])
        for n in (0, 2)
    )
    evaluator.write_words(pack.target, 4, [permuted(low, high, [2 * n + odd[n] for n in range(4)])])
