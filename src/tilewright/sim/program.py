"""What an instruction set's decoder hands to the scheduler, and how its instructions report a fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

# Takes the block and the `Lanes` that execute it. It returns True when it has told the block where those threads go
# next, and nothing when they go on to the following instruction.
Step = Callable[[Any, Any], bool | None]


@dataclass(frozen=True, slots=True)
class Instruction:
    line: int
    text: str
    opcode: str
    run: Step
    guard: Callable[[Any, Any], Any] | None = None  # narrows the lanes that reach it to those that execute it

    def __str__(self) -> str:
        return f"line {self.line}: {self.text}"


class Fault(Exception):
    """Something that the running instruction may not do. The scheduler adds the line and the block."""

    def __init__(self, problem: str, thread: Any = None, remedy: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.thread = None if thread is None else int(thread)
        self.remedy = remedy
