"""The frames that `abi` describes."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.expressions import Var
from tilewright.targets.cpu.abi import Name
from tilewright.targets.llvm.builder import POINTER, Code, Val


def write_frame(code: Code, values: Sequence[Val]) -> Val:
    frame = code.stack(8 * len(values))
    for slot, value in enumerate(values):
        code.store(value, frame.offset(8 * slot))
    return frame


def read_frame(frame: Val, names: Sequence[Name]) -> list[Val]:
    types = (name.dtype.working if isinstance(name, Var) else POINTER for name in names)
    return [frame.code.load(frame.offset(8 * slot), dtype) for slot, dtype in enumerate(types)]
