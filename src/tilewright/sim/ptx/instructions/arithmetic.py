"""The opcodes that integers and floating-point numbers share."""

from __future__ import annotations

from tilewright.sim.program import Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.floats import float_arithmetic
from tilewright.sim.ptx.instructions.integers import integer_arithmetic
from tilewright.sim.ptx.types import TYPES


@instruction("add", "sub", "mul", "mad", "div", "neg", "abs", "min", "max")
def arithmetic(d: Decoder) -> Step:
    is_float = any(modifier in TYPES and TYPES[modifier].format for modifier in d.modifiers)
    return float_arithmetic(d) if is_float else integer_arithmetic(d)
