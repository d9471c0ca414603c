"""Turns accesses to tensors into buffer instructions, which leave the vector ALU nothing to do in a loop.

    if k < n and row < m:            base   = x + 64 * k;  size   = k < n ? 2 GB : 0           in scalar registers
        move(x[row, 32 * k], a)  →   offset = row < m ? stride * row : 2 GB                    hoisted

Beyond its size a buffer reads as zero and drops writes, so a condition needs no branch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.instances import conjuncts
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BY_NAME, INT16, INT64, UINT32
from tilewright.ir.expressions import Buffer, CachePolicy, Expr
from tilewright.targets.amd.code import BUFFER, KernelCode, parts_of
from tilewright.targets.gpu.alignment import SHORT_REACH, bytes_along
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import Move
from tilewright.targets.gpu.vectors import reads_zero_outside
from tilewright.targets.llvm.builder import mangled
from tilewright.targets.llvm.values import Val

_WORD_FORMAT = 0x27000
"""The last word of a descriptor. Untyped accesses ignore the format, but one with none is unbound."""
_IMMEDIATES = 4096
_SC0, _NT, _SC1 = 1, 2, 16


@dataclass(frozen=True)
class BufferAccess:
    """The byte at `base + offset` of a tensor, if both conditions hold. The first of each pair is the same for all."""

    tensor: Buffer
    base: Affine
    offset: Affine
    for_all: Expr
    for_each: Expr
    only_grows: bool
    """No part of the offset is negative."""
    cache: CachePolicy | None


@dataclass(frozen=True, eq=False)
class BufferMove(s.Stmt):
    access: BufferAccess
    held: s.Region
    count: int
    is_load: bool

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (s.Region.whole(self.access.tensor) if self.is_load else self.held,)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.held if self.is_load else s.Region.whole(self.access.tensor),)


def use_buffers(body: s.Block, context: Context) -> s.Block:
    varying = context.uniformity.varying

    def converted(move: Move, facts: Facts) -> s.Stmt:
        is_load = move.source.buffer.space == "global"
        point, held = (move.source, move.target) if is_load else (move.target, move.source)
        tensor = point.buffer
        if tensor.space != "global" or move.adds or tensor in varying:
            return move
        if is_load:
            is_scalar = not any(depends_on(part, varying) for part in (*point.origin, move.condition))
            if is_scalar or not (move.condition is build.TRUE or reads_zero_outside(tensor)):
                return move
        access = buffer_access(point, move.condition, varying, facts, context)
        return BufferMove(access, held, move.count, is_load) if access else move

    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        return (converted(stmt, facts) if isinstance(stmt, Move) else stmt for stmt in block)

    return rewrite_blocks(body, context.facts, rule)


def buffer_access(
    point: s.Region, condition: Expr, varying: Collection[object], facts: Facts, context: Context
) -> BufferAccess | None:
    """None where a thread's offset may not fit in 31 bits."""
    tensor, base, offset = point.buffer, Affine({}), Affine({})
    only_grows = starts_inside = True
    for index, stride in zip(point.origin, context.alignment.strides(tensor), strict=True):
        form = Affine.of(index)
        own = Affine({atom: n for atom, n in form.terms.items() if depends_on(atom, varying)}, max(form.constant, 0))
        only_grows &= all(n > 0 and facts.interval(atom)[0] >= 0 for atom, n in own.terms.items())
        starts_inside &= facts.form_interval(form - own)[0] >= 0
        base, offset = base + bytes_along(form - own, stride, tensor), offset + bytes_along(own, stride, tensor)
    lowest, highest = facts.form_interval(offset)
    is_short = context.alignment.is_short(tensor)
    if not (only_grows and ((is_short and starts_inside) or (lowest >= 0 and highest < SHORT_REACH - _IMMEDIATES))):
        if not is_short:
            return None
        base, offset, only_grows = Affine({}), base + offset, False
    tests = list(conjuncts([condition]))
    for_all, for_each = (build.all_of(t for t in tests if depends_on(t, varying) is side) for side in (False, True))
    return BufferAccess(tensor, base, offset, for_all, for_each, only_grows, point.cache)


def cache_bits(policy: CachePolicy | None, is_load: bool) -> int:
    """To bypass L1, a load takes the device's scope. That passes L2 by as well, so it is done only when asked for."""
    if policy is None:
        return 0
    if policy.operator == "cs":
        return _NT
    return 0 if policy.is_automatic or not is_load else {"ca": _SC0, "cg": _SC1}[policy.operator]


def operands(access: BufferAccess, code: KernelCode, evaluator: ThreadEvaluator) -> tuple[Val, Val]:
    """The descriptor, and the thread's offset."""
    address = evaluator.in_tensor(access.tensor, access.base)
    size = code.select(evaluator(access.for_all), code.const(SHORT_REACH, INT64), 0)
    start = code.global_pointer(address)
    descriptor = code.amdgcn("make.buffer.rsrc.p8.p1", [start, code.const(0, INT16), size, _WORD_FORMAT], BUFFER)
    immediate = access.offset.constant % _IMMEDIATES if access.only_grows else 0
    offset = evaluator.short((access.offset - immediate).expr)
    if not access.only_grows:
        # This keeps LLVM from splitting off a constant, and leaving a negative register, which the hardware refuses.
        offset &= SHORT_REACH - 1
    return descriptor, code.select(evaluator(access.for_each), offset, -SHORT_REACH) + immediate


def emit_buffer_move(move: BufferMove, code: KernelCode, evaluator: ThreadEvaluator) -> None:
    place = *operands(move.access, code, evaluator), 0, cache_bits(move.access.cache, move.is_load)
    if move.is_load:
        size = move.count * move.held.buffer.dtype.bytes
        like = code.const(0, UINT32, size // 4) if size >= 4 else code.const(0, BY_NAME[f"uint{8 * size}"])
        words = code.amdgcn(f"raw.ptr.buffer.load.{mangled(like)}", place, like.dtype, like.lanes)
        evaluator.write_words(move.held, move.count, parts_of(words))
    else:
        words = code.joined(evaluator.read_words(move.held, move.count))
        code.amdgcn(f"raw.ptr.buffer.store.{mangled(words)}", [words, *place])
