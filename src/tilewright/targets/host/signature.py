"""What a kernel takes and returns, and where its sizes come from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tilewright.analysis.coverage import shows_old_contents
from tilewright.caching import cached_property
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.report import Report
from tilewright.ir.statements import Attach, Function, Launch, Stmt
from tilewright.ir.traversal import used_variables, walk
from tilewright.targets.host.guards import Aliases, Guards, values_counted


@dataclass(frozen=True)
class Entry:
    """One entry of a tensor's shape or strides."""

    tensor: Buffer
    axis: int
    is_stride: bool
    expected: Expr


@dataclass(frozen=True)
class Solution:
    """`size` is (the entry's value × scale - rest) / factor. The scale is 2 where the entry counts pairs of values."""

    size: Var
    entry: Entry
    factor: int
    rest: Expr
    scale: int


def entries(tensor: Buffer) -> Iterator[Entry]:
    for is_stride, extents in ((False, tensor.shape), (True, tensor.strides or ())):
        yield from (Entry(tensor, axis, is_stride, extent) for axis, extent in enumerate(extents))


class Signature:
    def __init__(self, function: Function, out_idx: object) -> None:
        self.function = function
        self.out_idx = _output_positions(function, out_idx)
        self.outputs = [tensor for position in self.out_idx if isinstance(tensor := function.params[position], Buffer)]
        self.allocated = [*self.outputs, *function.scratch]
        self.inputs = [param for param in function.params if param not in self.outputs]
        self.read, self.written = buffers_read(function.body), buffers_written(function.body)
        self.touched = self.read | self.written
        tensors = [param for param in self.inputs if isinstance(param, Buffer)]
        self.solutions = self._solve(sorted(tensors, key=lambda tensor: tensor not in self.touched))

        needed = used_variables(function.body)
        needed.update(*(entry.expected.variables for t in (*self.touched, *self.allocated) for entry in entries(t)))
        for solution in reversed(self.solutions):
            if solution.size in needed:
                needed |= solution.rest.variables
        suppliers = {solution.entry.tensor for solution in self.solutions if solution.size in needed}
        self.optional = set(tensors) - self.touched - suppliers
        """The tensors that may be given as None."""

        attached = (stmt for stmt in walk(function.body) if isinstance(stmt, Attach) and stmt.buffer in self.written)
        written = self.written | {
            var for stmt in attached for var in stmt.address.variables if var in function.pointers
        }
        self.written_positions = [position for position, param in enumerate(self.inputs) if param in written]
        """The arguments that are written in place: tensors, and the pointers that tensors are made of."""

    @cached_property
    def guards(self) -> Guards:
        return Guards(self)

    def numbered(self, aliases: Aliases) -> list[tuple[int, int]]:
        """By the parameters' positions, as a variant's name has them."""
        return [(self.function.params.index(tensor), self.function.params.index(same)) for tensor, same in aliases]

    def admit(self, aliasing: int) -> None:
        """May raise to refuse arguments that overlap in this way. A kernel accepts any, but an operator does not."""

    @cached_property
    def zeroed(self) -> set[Buffer]:
        """The outputs and scratch that start at zero, as what was in their memory could otherwise show."""
        return {
            tensor for tensor in self.allocated if shows_old_contents(self.function, tensor, tensor in self.outputs)
        }

    @cached_property
    def replaced(self) -> set[Buffer]:
        """The arguments that are wholly overwritten."""
        written = self.written.intersection(self.inputs)
        return {tensor for tensor in written if not shows_old_contents(self.function, tensor, is_returned=True)}

    def report_zeroing(self, report: Report) -> None:
        launches = [stmt for stmt in walk(self.function.body) if isinstance(stmt, Launch)]
        for tensor in (tensor for tensor in self.allocated if tensor in self.zeroed):
            writer = next((stmt for stmt in walk(launches) if tensor in {r.buffer.memory for r in stmt.writes}), None)
            reason = "not every element is proved to be written before it is used"
            report.note(writer or Stmt(), "zeroed", f"each call makes a pass to zero `{tensor.name}`, as {reason}")

    def _solve(self, tensors: list[Buffer]) -> list[Solution]:
        candidates = sorted((entry for tensor in tensors for entry in entries(tensor)), key=lambda e: e.is_stride)
        unknown, solutions = list(self.function.sizes), []
        while unknown:
            found = next(filter(None, (_solution(entry, unknown) for entry in candidates)), None)
            if found is None:
                raise CompileError(
                    f"the size `{unknown[0].name}` cannot be found from the arguments of {self.function.name}",
                    "Use it in an input's shape, by itself or in a linear form such as `n + 1`.",
                    self.function.location,
                )
            solutions.append(found)
            unknown.remove(found.size)
        return solutions


def _solution(entry: Entry, unknown: list[Var]) -> Solution | None:
    mentioned = entry.expected.variables.intersection(unknown)
    if len(mentioned) != 1:
        return None
    values = values_counted(entry.tensor, entry.expected)
    (size,), form = mentioned, Affine.of(values or entry.expected)
    factor = form.step(size)
    return Solution(size, entry, factor, (form - Affine.of(size) * factor).expr, 2 if values else 1) if factor else None


def _output_positions(function: Function, out_idx: object) -> list[int]:
    given: Any = [] if out_idx is None else out_idx if isinstance(out_idx, Sequence) else [out_idx]
    count, positions = len(function.params), []
    for position in given:
        problem = ""
        if not isinstance(position, Integral) or not -count <= int(position) < count:
            problem = f"{position!r} is not a position among its {count} parameters"
        elif not isinstance(param := function.params[int(position)], Buffer):
            problem = f"`{param.name}` is a scalar"
        elif int(position) % count in positions:
            problem = f"`{param.name}` is named twice"
        elif build.tensor_strides(param) != build.row_major_strides(param.shape):
            problem = f"`{param.name}` is strided, so the caller must allocate it"
        if problem:
            raise CompileError(f"out_idx={out_idx!r} does not fit {function.name}: {problem}", "", function.location)
        positions.append(position % count)
    return positions
