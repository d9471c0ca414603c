"""Failed assertions and prints, as records for the host. `program.RECORDS` has their form."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tilewright.errors import Location
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INT64, UINT32, UINT64
from tilewright.ir.operators import Op
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import Fault, element
from tilewright.targets.gpu.program import RECORD_WORDS, RECORDS
from tilewright.targets.llvm import conversions


@dataclass
class Messages:
    """What the numbers in the records stand for."""

    assertions: list[tuple[str, Location | None]] = field(default_factory=list)
    prints: list[s.Print] = field(default_factory=list)

    def emit_fault(self, fault: Fault, evaluator: ThreadEvaluator) -> None:
        self.assertions.append((fault.message, fault.location))
        nothing, number = (evaluator.code.const(value, UINT64) for value in (0, len(self.assertions)))
        evaluator.instructions.compare_and_swap(evaluator.address(element(RECORDS, 0)), nothing, number, "relaxed")

    def emit_print(self, stmt: s.Print, evaluator: ThreadEvaluator) -> None:
        self.prints.append(stmt)
        code, instructions = evaluator.code, evaluator.instructions
        values = [code.const(len(self.prints), INT64), *(conversions.widest(evaluator(v)) for v in stmt.values)]
        counter = evaluator.address(element(RECORDS, 1))
        used = instructions.atomic(Op.ADD, counter, code.const(len(values), INT64), INT64, "relaxed")
        assert used is not None
        for position, value in enumerate(values, 1):
            place = replace(counter, base=counter.base + used * 8, offset=counter.offset + 8 * position)
            words = value.regrouped(UINT32)
            instructions.store(place, [words.lane(0), words.lane(1)], used <= RECORD_WORDS - 2 - len(values))
