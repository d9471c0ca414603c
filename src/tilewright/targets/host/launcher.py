"""Generates a kernel's launcher: a CPython function that checks the arguments, picks a variant and runs it.

It returns the outputs, or an integer: a kernel's status (see `targets.cpu.abi`), DECLINED or NEEDS_CONSERVATIVE. The
fast variant needs every tensor aligned to its elements, and every written one clear of all others. The conservative
variant assumes neither, and runs its blocks one at a time, in order.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from functools import reduce
from itertools import combinations
from operator import or_
from typing import Any

from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, UINT32, UINT64
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.targets.host import abi
from tilewright.targets.host.abi import (
    CONSERVATIVE_STATUS,
    DECLINED,
    IS_OBSERVED,
    KNOWN_TYPES,
    LAUNCHER,
    MARK_WRITTEN,
    NEEDS_CONSERVATIVE,
    UNPACK,
    VARIANTS,
    KnownTypes,
    Variants,
    View,
)
from tilewright.targets.host.dlpack import dlpack_code
from tilewright.targets.host.records import Record, write_frame
from tilewright.targets.host.signature import Entry, Signature
from tilewright.targets.host.unpack import PyObject
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code, new_module
from tilewright.targets.llvm.expressions import Evaluator
from tilewright.targets.llvm.values import POINTER, Val


def launcher_module(signature: Signature) -> Any:
    """The function's `self` is called with the first tensor and each output's shape, and returns a list of outputs."""
    return _Launcher(signature).code.module


class _Launcher:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.code = code = Code(new_module(), LAUNCHER, [POINTER, POINTER, INT64], POINTER, exported=True)
        allocate, args, count = code.args
        self.failure = code.function.append_basic_block()
        self.status, self.outputs = code.variable(code.const(DECLINED, INT64)), code.variable(code.const(0, POINTER))
        self.views: dict[Buffer, Record] = {}
        self.values: dict[Var, Val] = {}

        self.decline(count.ne(len(signature.inputs)))
        given = {param: code.load(args.offset(8 * n), POINTER) for n, param in enumerate(signature.inputs)}
        none = code.address_of("_Py_NoneStruct")
        self.present = {tensor: given[tensor].ne(none) for tensor in given if tensor in signature.optional}
        for param, argument in given.items():
            if isinstance(param, Var):
                self.values[param] = self.scalar(param, argument)
            else:
                self.tensor(param, argument)
        with code.when(reduce(or_, map(self.is_torch, self.views), code.const(False, BOOL))):
            self.decline(code.call(IS_OBSERVED, [], BOOL))
        self.solve_sizes()
        for tensor in self.views:
            self.check_geometry(tensor)
        for source, target, keeps_index in signature.function.unstaged_copies:
            if source in self.views and target in self.views:
                self.check_apart(source, target, keeps_index)
        example = none
        for tensor in reversed(self.views):
            example = code.select(given[tensor].ne(none), given[tensor], example)
        self.allocate_outputs(allocate, example)
        self.run_variant(given)
        self.return_outputs()

        code.builder.unreachable()
        code.builder.position_at_end(self.failure)
        code.call("PyErr_Clear", [])
        code.call("Py_DecRef", [self.outputs.get()])
        code.finish(code.call("PyLong_FromLongLong", [self.status.get()], POINTER))

    def decline(self, condition: Val) -> None:
        self.code.exit_when(condition, self.failure)

    def evaluate(self, expr: Expr) -> Val:
        return Evaluator(self.code, self.values)(expr)

    def scalar(self, param: Var, argument: Val) -> Val:
        code, dtype, kind = self.code, param.dtype, Record(PyObject, argument)["type"]
        is_integer = kind.eq(code.address_of("PyLong_Type")) | kind.eq(code.address_of("PyBool_Type"))
        self.decline(~(is_integer | kind.eq(code.address_of("PyFloat_Type")) if dtype.is_float else is_integer))
        reader, read_as = ("PyFloat_AsDouble", FLOAT64) if dtype.is_float else ("PyLong_AsLongLong", INT64)
        if dtype is UINT64:
            reader, read_as = "PyLong_AsUnsignedLongLong", UINT64
        value = code.call(reader, [argument], read_as)
        self.decline(code.call("PyErr_Occurred", [], POINTER).ne(0))
        if not dtype.is_float:
            self.decline((value < dtype.limits[0]) | (value > dtype.limits[1]))
        return conversions.convert(value, read_as, dtype)

    def tensor(self, tensor: Buffer, argument: Val) -> None:
        code, dtype, rank = self.code, tensor.dtype, len(tensor.shape)
        view = self.views[tensor] = Record(View, code.stack(ctypes.sizeof(View) + 8 * rank))
        expectation = [
            code.const(rank, INT64),
            code.const(dtype.bytes.bit_length() - 1, INT64),
            Record(KnownTypes, code.address_of(KNOWN_TYPES))[dtype.name],
            code.const(dlpack_code(dtype), UINT32),
            code.const(tensor in self.signature.written, BOOL),
        ]
        view["data"] = view["is_torch"] = 0
        with code.when(self.has(tensor)):
            self.decline(~code.call(UNPACK, [argument, view.address, *expectation], BOOL))

    def has(self, tensor: Buffer) -> Val:
        return self.present.get(tensor, self.code.const(True, BOOL))

    def is_torch(self, tensor: Buffer) -> Val:
        return self.views[tensor]["is_torch"].ne(0)

    def knows(self, expr: Expr) -> Val:
        """Whether the tensors that supply an extent's sizes were all given."""
        known = self.code.const(True, BOOL)
        for solution in self.signature.solutions:
            if solution.size in expr.variables and self.present:
                known = known & self.has(solution.entry.tensor) & self.knows(solution.rest)
        return known

    def actual(self, entry: Entry) -> Val:
        view = self.views[entry.tensor]
        return self.code.load((view.at("strides") if entry.is_stride else view["shape"]).offset(8 * entry.axis), INT64)

    def solve_sizes(self) -> None:
        for solution in self.signature.solutions:
            assert solution.size.limits
            (lowest, highest), size = solution.size.limits, self.code.variable(self.code.const(0, INT64))
            with self.code.when(self.knows(solution.size)):
                # An inexact quotient is caught when the entry is compared with what it should be.
                size.set((self.actual(solution.entry) - self.evaluate(solution.rest)) // solution.factor)
                self.decline((size.get() < lowest) | (size.get() > highest))
            self.values[solution.size] = size.get()

    def check_geometry(self, tensor: Buffer) -> None:
        with self.code.when(self.has(tensor)):
            has_elements = self.views[tensor]["end"].ne(0)
            for axis, (extent, stride) in enumerate(zip(tensor.shape, build.tensor_strides(tensor), strict=True)):
                size, step = (
                    self.actual(Entry(tensor, axis, False, extent)),
                    self.actual(Entry(tensor, axis, True, stride)),
                )
                self.decline(self.knows(extent) & size.ne(self.evaluate(extent)))
                self.decline(self.knows(stride) & has_elements & (size > 1) & step.ne(self.evaluate(stride)))

    def overlap(self, first: Buffer, second: Buffer) -> Val:
        a, b = self.views[first], self.views[second]
        return (a["start"] < b["end"]) & (b["start"] < a["end"])

    def check_apart(self, source: Buffer, target: Buffer, keeps_index: bool) -> None:
        is_in_place = self.code.const(keeps_index, BOOL) & self.views[source]["start"].eq(self.views[target]["start"])
        for axis in range(len(source.shape)) if keeps_index else ():
            read, written = (self.actual(Entry(tensor, axis, True, build.ZERO)) for tensor in (source, target))
            is_in_place = is_in_place & read.eq(written)
        self.decline(self.overlap(source, target) & ~is_in_place)

    def allocate_outputs(self, allocate: Val, example: Val) -> None:
        code, outputs = self.code, self.signature.allocated
        if not outputs:
            return self.outputs.set(code.call("PyList_New", [code.const(0, INT64)], POINTER))
        layout = code.string("O" + "".join(f"({'L' * len(tensor.shape)})" for tensor in outputs))
        sizes = [self.evaluate(extent) for tensor in outputs for extent in tensor.shape]
        self.outputs.set(code.call("PyObject_CallFunction", [allocate, layout, example, *sizes], POINTER, fixed=2))
        with code.when(self.outputs.get().eq(0), likely=False):
            code.ret(0)
        for position, tensor in enumerate(outputs):
            self.tensor(tensor, code.call("PyList_GetItem", [self.outputs.get(), code.const(position, INT64)], POINTER))
        return None

    def run_variant(self, given: Mapping[Buffer | Var, Val]) -> None:
        code, signature = self.code, self.signature
        views = {tensor: view for tensor, view in self.views.items() if tensor in signature.touched}
        is_hard = code.const(False, BOOL)
        for view in views.values():
            is_hard = is_hard | view["is_irregular"].ne(0)
        for pair in combinations([tensor for tensor in views if tensor in signature.inputs], 2):
            if signature.written.intersection(pair):
                is_hard = is_hard | self.overlap(*pair)

        variants = Record(Variants, code.address_of(VARIANTS))
        entry = code.select(is_hard, variants["conservative"], variants["fast"])
        self.status.set(NEEDS_CONSERVATIVE)
        self.decline(entry.eq(0))
        self.status.set(DECLINED)
        for tensor in (tensor for tensor in views if tensor in given and tensor in signature.written):
            with code.when(self.is_torch(tensor)):
                self.decline(~code.call(MARK_WRITTEN, [given[tensor]], BOOL))
        names = abi.entry_names(signature.function)
        frame = write_frame(code, [self.values[n] if isinstance(n, Var) else self.views[n]["data"] for n in names])
        status = code.call(entry, [frame], INT64)
        with code.when(status.ne(0), likely=False), code.when(code.call("PyErr_Occurred", [], POINTER).ne(0)):
            code.call("Py_DecRef", [self.outputs.get()])  # A signal's handler has raised.
            code.ret(0)
        self.status.set(code.select(is_hard & (status > 0), status + CONSERVATIVE_STATUS, status))
        self.decline(status.ne(0))

    def return_outputs(self) -> None:
        code, count = self.code, len(self.signature.outputs)
        bounds = [code.const(0, INT64)] if count == 1 else [code.const(0, INT64), code.const(count, INT64)]
        result = code.call(f"PySequence_Get{'Item' if count == 1 else 'Slice'}", [self.outputs.get(), *bounds], POINTER)
        code.call("Py_DecRef", [self.outputs.get()])
        code.ret(result)
