"""Generates a kernel's launcher: a CPython function that tests the guards, picks a variant and runs it.

It returns the outputs, or an integer: a kernel's status (see `abi.py`), DECLINED, or a request for a variant. The fast
variant needs every tensor aligned to its elements, and every written one clear of all others. Arguments that are the
same array get a variant of their own. Any other call gets the conservative variant, which runs its blocks in order.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any

from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, UINT32, UINT64
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.operators import Op
from tilewright.targets.host.abi import (
    DECLINED,
    IS_OBSERVED,
    KNOWN_TYPES,
    LAUNCHER,
    MARK_WRITTEN,
    NEEDS_CONSERVATIVE,
    NEEDS_OVERLAPPING,
    UNPACK,
    VARIANT_STATUS,
    VARIANTS,
    KnownTypes,
    Overlapping,
    Variants,
    dlpack_code,
)
from tilewright.targets.host.entry import NativeEntry
from tilewright.targets.host.records import Record
from tilewright.targets.host.signature import Signature
from tilewright.targets.host.unpack import PyObject
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val


def launcher_module(signature: Signature) -> Any:
    """The function's `self` is called with the first tensor and each output's shape, and returns a list of outputs."""
    return _Launcher(signature).code.module


class _Launcher(NativeEntry):
    def __init__(self, signature: Signature) -> None:
        code = Code(Module(), LAUNCHER, [POINTER, POINTER, INT64], POINTER, exported=True)
        super().__init__(code, signature, signature.guards)
        allocate, args, count = code.args
        self.failure = code.new_label()
        self.status, self.outputs = code.variable(code.const(DECLINED, INT64)), code.variable(code.const(0, POINTER))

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
        self.bind_sizes()
        self.decline(~self.evaluate(build.balanced(Op.AND, [guard.holds for guard in self.guards.checks], build.TRUE)))
        example = none
        for tensor in reversed(self.views):
            example = code.select(given[tensor].ne(none), given[tensor], example)
        self.allocate_outputs(allocate, example)
        self.run_variant(given)
        self.return_outputs()

        code.write("unreachable")
        code.start(self.failure)
        code.call("PyErr_Clear", [])
        code.call("Py_DecRef", [self.outputs.get()])
        code.finish(code.call("PyLong_FromLongLong", [self.status.get()], POINTER))

    def decline(self, condition: Val) -> None:
        self.code.exit_when(condition, self.failure)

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
        view = self.new_view(tensor)
        expectation = [
            code.const(rank, INT64),
            code.const(dtype.bytes.bit_length() - 1, INT64),
            Record(KnownTypes, code.address_of(KNOWN_TYPES))[dtype.name],
            code.const(dlpack_code(dtype), UINT32),
            code.const(tensor in self.signature.written, BOOL),
        ]
        with code.when(self.has(tensor)):
            self.decline(~code.call(UNPACK, [argument, view.address, *expectation], BOOL))

    def is_torch(self, tensor: Buffer) -> Val:
        return self.views[tensor]["is_torch"].ne(0)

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

    def choose_variant(self) -> tuple[Val, Val]:
        """Its entry and its number."""
        code, guards = self.code, self.guards
        variants, is_irregular = Record(Variants, code.address_of(VARIANTS)), self.evaluate(guards.is_irregular)
        entry = code.variable(code.select(is_irregular, variants["conservative"], variants["fast"]))
        number = code.variable(is_irregular.to(INT64))
        if guards.may_overlap is not build.FALSE:
            with self.when_overlapping() as aliasing:
                cursor = code.variable(variants["overlapping"])
                self.status.set(-aliasing + NEEDS_OVERLAPPING)
                with code.forever() as search:
                    self.decline(cursor.get().eq(0))
                    found = Record(Overlapping, cursor.get())
                    entry.set(found["entry"])
                    number.set(found["number"])
                    cursor.set(found["next"])
                    code.exit_when(found["aliasing"].eq(aliasing), search.exit)
        self.status.set(NEEDS_CONSERVATIVE)
        self.decline(entry.get().eq(0))
        self.status.set(DECLINED)
        return entry.get(), number.get()

    def run_variant(self, given: Mapping[Buffer | Var, Val]) -> None:
        code, signature, (entry, number) = self.code, self.signature, self.choose_variant()
        for tensor in (tensor for tensor in self.guards.measures if tensor in signature.written):
            with code.when(self.is_torch(tensor)):
                self.decline(~code.call(MARK_WRITTEN, [given[tensor]], BOOL))
        status = code.call(entry, [self.frame()], INT64)
        with code.when(status.ne(0), likely=False), code.when(code.call("PyErr_Occurred", [], POINTER).ne(0)):
            code.call("Py_DecRef", [self.outputs.get()])  # A signal's handler has raised.
            code.ret(0)
        self.status.set(code.select(status > 0, status + number * VARIANT_STATUS, status))
        self.decline(status.ne(0))

    def return_outputs(self) -> None:
        code, count = self.code, len(self.signature.outputs)
        bounds = [code.const(0, INT64)] if count == 1 else [code.const(0, INT64), code.const(count, INT64)]
        result = code.call(f"PySequence_Get{'Item' if count == 1 else 'Slice'}", [self.outputs.get(), *bounds], POINTER)
        code.call("Py_DecRef", [self.outputs.get()])
        code.ret(result)
