"""Runs the part of a GPU program that is outside its launches, for one call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import DeviceError, KernelError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.evaluation import computed_number
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Select, Var
from tilewright.ir.operators import Array
from tilewright.ir.printer import format_line
from tilewright.runtime.gpu.device import Argument, BoundTensorMap, Device
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.program import (
    MAX_BLOCKS,
    RECORD_WORDS,
    RECORDS,
    Parameter,
    Program,
    TensorMap,
    passed_as,
    scratch_bytes,
)


class Host:
    """`values` has a view for each tensor, and a number for each other name. New tensors are like `example`."""

    def __init__(self, program: Program, device: Device, values: dict[Buffer | Var, Any], example: object) -> None:
        self.program, self.device, self.values, self.example = program, device, values, example
        self._owners: dict[Buffer, object] = {}

    def run(self) -> None:
        for counter in self.program.counters:
            self.allocate(counter, counter.shape, is_zeroed=True)
        self.block(self.program.host)

    def allocate(self, tensor: Buffer, shape: Sequence[Expr], *, is_zeroed: bool = False) -> None:
        self._owners[tensor] = self.device.new(self.example, tuple(map(self.value, shape)), tensor.dtype, is_zeroed)
        self.values[tensor] = self.device.view(self._owners[tensor])

    def value(self, expr: Expr) -> Any:
        match expr:
            case Const():
                return expr.value
            case Var():
                return self.values[expr]
            case Load():
                return self.values[expr.buffer]
            case Select():
                return self.value(expr.if_true if self.value(expr.condition) else expr.if_false)
        return computed_number(expr, *map(self.value, expr.operands))

    def block(self, block: s.Block) -> s.Stmt | None:
        """Gives the jump that ended it, if one did."""
        for stmt in block:
            match stmt:
                case s.Launch():
                    self.launch(stmt)
                case s.Let():
                    self.values[stmt.var] = self.value(stmt.value)
                case s.Attach():
                    self.values[stmt.buffer] = np.int64(self.value(stmt.address))
                case s.Store():
                    self.values[stmt.buffer] = self.value(stmt.value)
                case s.Assert() if not self.value(stmt.condition):
                    raise KernelError(f"assertion failed: {stmt.message}", location=stmt.location)
                case s.Print():
                    print(format_line(stmt, map(self.value, stmt.values)))
                case s.If() if jump := self.block(stmt.then if self.value(stmt.condition) else stmt.otherwise):
                    return jump
                case s.For() | s.While():
                    self.loop(stmt)
                case s.Break() | s.Continue():
                    return stmt
        return None

    def loop(self, loop: s.For | s.While) -> None:
        for count in range(self.value(loop.extent)) if isinstance(loop, s.For) else itertools.count():
            if isinstance(loop, s.For):
                self.values[loop.var] = count
            elif not self.value(loop.condition):
                break
            if isinstance(self.block(loop.body), s.Break):
                break

    def launch(self, launch: s.Launch) -> None:
        kernel, device = self.program.kernels[launch], self.device
        blocks = math.prod(max(0, self.value(extent)) for extent in launch.extents)
        if blocks > MAX_BLOCKS:
            problem = f"a grid has at most {MAX_BLOCKS:,} blocks on a GPU, and this one has {blocks:,}"
            raise DeviceError(problem, "Give each block more to do.", launch.location)
        if not blocks:
            return
        if kernel.progress == "coresident" and blocks > (room := device.resident_blocks(self.program, kernel)):
            raise DeviceError(
                f"this launch has {blocks:,} blocks, and the GPU can hold {room:,} of them at once",
                "All must be resident at a T.sync_grid that is under a condition, or across which a block keeps "
                "anything but tensors. Launch one block for each multiprocessor, and let each loop over its share.",
                launch.location,
            )
        has_records = RECORDS in kernel.parameters
        if has_records:
            device.expect_reading()
            self.allocate(RECORDS, RECORDS.shape, is_zeroed=True)
        blocks = 1 if kernel.progress == "serial" else blocks
        if s.MAX_WORKERS in kernel.parameters:
            blocks = self.values[s.MAX_WORKERS] = min(blocks, device.resident_blocks(self.program, kernel))
        for tensor in kernel.workspace:
            self.allocate(tensor, (build.index(blocks), build.floordiv(scratch_bytes(tensor), tensor.dtype.bytes)))
        device.launch(self.program, kernel, blocks, [*map(self.argument, kernel.parameters)])
        if has_records:
            self.report(device.read(self.values[RECORDS]))

    def argument(self, parameter: Parameter) -> Argument:
        if isinstance(parameter, TensorMap):
            shape, strides = (tuple(map(self.value, extents)) for extents in (parameter.shape, parameter.strides))
            strides = tuple(stride or VECTOR_BYTES for stride in strides)  # Only an axis of one element has a zero.
            return BoundTensorMap(parameter, self.values[parameter.tensor], shape, strides)
        value = self.values[parameter]
        return value if isinstance(parameter, Buffer) else passed_as(parameter.dtype).numpy.type(value)

    def report(self, records: Array) -> None:
        position, end = 2, 2 + int(records[1])
        # The claim that crosses the end is dropped, so it is all zeros.
        while position < min(end, RECORD_WORDS) and records[position]:
            stmt = self.program.prints[records[position] - 1]
            kinds = ({"float": "f8", "int": "i8"}.get(value.dtype.kind, "u8") for value in stmt.values)
            print(format_line(stmt, [records[position + 1 + n].view(kind) for n, kind in enumerate(kinds)]))
            position += 1 + len(stmt.values)
        if position < end:
            print(f"(more was printed than the {8 * RECORD_WORDS:,} bytes that one launch can hold)")
        if records[0]:
            message, location = self.program.assertions[records[0] - 1]
            raise KernelError(f"assertion failed: {message}", location=location)
