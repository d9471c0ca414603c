"""PTX instructions as inline assembly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.ir.dtypes import BOOL, DType
from tilewright.targets.llvm.builder import Code, quoted
from tilewright.targets.llvm.values import POINTER, Val, structure_of


class Assembly:
    """One instruction, whose text is built from what `output`, `update` and `input` return. Outputs come first.

    asm = Assembly(code)
    (total,) = asm.emit(f"add.s32 {asm.output(INT32)}, {asm.input(a)}, 1;")
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self._outputs: list[DType] = []
        self._inputs: list[Val] = []
        self._tied: dict[int, Val] = {}

    def output(self, dtype: DType) -> str:
        assert not self._inputs
        self._outputs.append(dtype)
        return f"${len(self._outputs) - 1}"

    def update(self, value: Val) -> str:
        self._tied[len(self._outputs)] = value
        return self.output(value.dtype)

    def input(self, value: Val) -> str:
        self._inputs.append(value)
        return f"${len(self._outputs) + len(self._inputs) - 1}"

    def guard(self, condition: Val | None) -> str:
        return "" if condition is None else f"@{self.input(condition)} "

    def emit(self, text: str, *, is_pure: bool = False, is_collective: bool = False) -> list[Val]:
        """Emit the instruction. Unless it is pure, it keeps its place among the others."""
        arguments = [*self._inputs, *self._tied.values()]
        constraints = [*(f"={_constraint(dtype)}" for dtype in self._outputs)]
        constraints += [*(_constraint(value.dtype) for value in self._inputs), *map(str, self._tied)]
        outputs = self._outputs
        result = structure_of(outputs) if len(outputs) > 1 else outputs[0] if outputs else None
        callee = f'asm {"" if is_pure else "sideeffect "}{quoted(text.encode())}, "{",".join(constraints)}"'
        notes = " nounwind" + (" readnone" if is_pure else "") + (" convergent" if is_collective else "")
        call = self.code.call(self.code.literal(callee, POINTER), arguments, result, notes=notes)
        return [call] if len(outputs) == 1 else [call.member(n, dtype) for n, dtype in enumerate(outputs)]


def _constraint(dtype: DType) -> str:
    if dtype is BOOL:
        return "b"
    return {16: "h", 32: "f" if dtype.is_float else "r", 64: "d" if dtype.is_float else "l"}[dtype.bits]


def braced(operands: Iterable[str]) -> str:
    return "{" + ", ".join(operands) + "}"


def vector(operands: Sequence[str]) -> str:
    return operands[0] if len(operands) == 1 else braced(operands)


def statement(code: Code, text: str) -> None:
    """An instruction with no operands, which a whole warp runs."""
    Assembly(code).emit(text, is_collective=True)


def computed(name: str, result: DType, *operands: Val) -> Val:
    asm = Assembly(operands[0].code)
    return asm.emit(f"{name} {', '.join([asm.output(result), *map(asm.input, operands)])};", is_pure=True)[0]
