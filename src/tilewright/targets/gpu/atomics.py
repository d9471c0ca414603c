"""Atomic accesses. What the hardware lacks is a loop that compares and swaps the word around the element."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.dtypes import BY_NAME, UINT32
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.llvm import conversions, expressions
from tilewright.targets.llvm.builder import Val


def emit_atomic(stmt: Atomic, evaluator: ThreadEvaluator) -> Val:
    """Gives the old value, as stored."""
    code, instructions, dtype = evaluator.code, evaluator.instructions, stmt.buffer.dtype
    address = replace(evaluator.address(stmt.reads[0]), is_constant=False)
    if (old := instructions.atomic(stmt.op, address, evaluator.stored(stmt.value), dtype, stmt.order)) is not None:
        return old
    assert isinstance(stmt.op, Op)
    bits, word, value = BY_NAME[f"uint{dtype.bits}"], BY_NAME[f"uint{max(dtype.bits, 32)}"], evaluator(stmt.value)
    shift = code.const(0, word)
    if bits is not word:
        exact = address.base + address.offset
        address, shift = replace(address, base=exact & -4, offset=0), (exact & 3).to(UINT32) * 8
        if stmt.op in (Op.AND, Op.OR, Op.XOR):
            operand = evaluator.stored(stmt.value).bits_as(bits)
            operand = ~((~operand).to(word) << shift) if stmt.op is Op.AND else operand.to(word) << shift
            if (old := instructions.atomic(stmt.op, address, operand, word, stmt.order)) is not None:
                return (old >> shift).to(bits).bits_as(conversions.stored_type(dtype))
    guess = instructions.atomic("load", address, code.const(0, word), word, "relaxed")
    assert guess is not None
    seen = code.variable(guess)
    with code.forever() as attempts:
        expected = seen.get()
        old_bits = (expected >> shift).to(bits)
        old = old_bits.bits_as(conversions.stored_type(dtype))
        new = expressions.apply(stmt.op, dtype.working, evaluator.widened(old, dtype), value)
        stored = evaluator.stored_result(stmt.op, new, dtype)
        change = (stored.bits_as(bits) ^ old_bits).to(word) << shift
        seen.set(instructions.compare_and_swap(address, expected, expected ^ change, stmt.order))
        code.exit_when(seen.get().eq(expected), attempts.exit)
    return old
