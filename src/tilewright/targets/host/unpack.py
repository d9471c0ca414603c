"""The native code that looks inside an argument: a NumPy array by its C structure, a PyTorch tensor through DLPack.

It accepts only the plain cases. Whatever it declines goes to the checks in Python, which explain it or convert it.
"""

from __future__ import annotations

import ctypes

from tilewright.ir.dtypes import BOOL, INT32, INT64, UINT32
from tilewright.targets.host.abi import (
    ADDRESS,
    DLPACK_CPU,
    IS_OBSERVED,
    KNOWN_TYPES,
    MARK_WRITTEN,
    UNPACK,
    DLTensor,
    KnownTypes,
    View,
    structure,
)
from tilewright.targets.host.entry import measure
from tilewright.targets.host.records import Record
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

PyObject = structure("PyObject", head=ctypes.c_char * (object.__basicsize__ - 8), type=ADDRESS)
_Array = structure(
    "Array", object=PyObject, data=ADDRESS, rank=ctypes.c_int32, shape=ADDRESS, strides=ADDRESS, base=ADDRESS,
    descriptor=ADDRESS, flags=ctypes.c_int32,
)  # fmt: skip
_Descriptor = structure("Descriptor", object=PyObject, scalar=ADDRESS, codes=ctypes.c_char * 2, order=ctypes.c_int8)

_NUMPY_WRITEABLE = 0x400


def define_unpacking(module: Module) -> None:
    _define_unpack(module)
    code = Code(module, IS_OBSERVED, [], BOOL, exported=True)
    code.finish(_is_true(code.call("PyObject_CallNoArgs", [_known(code)["is_observed"]], POINTER)))
    code = Code(module, MARK_WRITTEN, [POINTER], BOOL, exported=True)
    answer = code.call("PyObject_CallOneArg", [_known(code)["increment_version"], *code.args], POINTER)
    code.call("Py_DecRef", [answer])
    code.finish(answer.ne(0))


def _known(code: Code) -> Record:
    return Record(KnownTypes, code.address_of(KNOWN_TYPES))


def _is_true(answer: Val) -> Val:
    """Takes over a reference to a bool. An error counts as true."""
    answer.code.call("Py_DecRef", [answer])
    return answer.ne(answer.code.address_of("_Py_FalseStruct"))


def _define_unpack(module: Module) -> None:
    """`bool unpack(argument, view, rank, log2 of the element size, NumPy's dtype class, DLPack's code, is written)`"""
    code = Code(module, UNPACK, [POINTER, POINTER, INT64, INT64, POINTER, UINT32, BOOL], BOOL, exported=True)
    argument, view_address, rank, size_shift, numpy_dtype, dlpack_dtype, is_written = code.args
    known, view = _known(code), Record(View, view_address)
    kind = Record(PyObject, argument)["type"]

    def decline(condition: Val) -> None:
        with code.when(condition, likely=False):
            code.ret(0)

    def accept(data: Val, shape: Val, strides: Val, stride_shift: Val, room: Val | None = None) -> None:
        """`room` is the bytes from `data` to the end of a PyTorch tensor's storage."""

        def stride_of(axis: Val, extent: Val) -> Val:
            raw = code.load(strides.offset(axis, INT64), INT64)
            stride = raw >> stride_shift
            decline((extent > 1) & (stride << stride_shift).ne(raw))
            return stride

        span, is_empty = measure(view, data, shape, stride_of, rank, size_shift, is_written)
        decline(data.eq(0) & ~is_empty)
        view["is_torch"] = int(room is not None)
        if room is not None:
            decline((span > room) & ~is_empty)
        code.ret(1)

    with code.when(kind.eq(known["ndarray"])):
        array = Record(_Array, argument)
        descriptor = Record(_Descriptor, array["descriptor"])
        decline(Record(PyObject, descriptor.address)["type"].ne(numpy_dtype) | descriptor["order"].eq(ord(">")))
        decline(array["rank"].to(INT64).ne(rank) | (is_written & (array["flags"] & _NUMPY_WRITEABLE).eq(0)))
        accept(array["data"], array["shape"], array["strides"], size_shift)

    decline(known["tensor"].eq(0))
    decline(code.call("PyType_IsSubtype", [kind, known["tensor"]], INT32).eq(0))
    tensor = Record(DLTensor, code.stack(ctypes.sizeof(DLTensor)))
    decline(code.call(known["describe_tensor"], [argument, tensor.address], INT32).ne(0))
    decline(tensor["device"].ne(DLPACK_CPU) | tensor["rank"].to(INT64).ne(rank) | tensor["dtype"].ne(dlpack_dtype))

    def ask(function: str) -> Val:
        answer = code.stack(8)
        decline(code.call(known[function], [argument.offset(known["handle_offset"]), answer], INT32).ne(0))
        return code.load(answer, INT64)

    # DLPack says none of these.
    decline(_is_true(code.call("PyObject_CallOneArg", [known["is_neg"], argument], POINTER)))
    with code.when(_is_true(code.call("PyObject_GetAttr", [argument, known["requires_grad"]], POINTER))):
        decline(_is_true(code.call("PyObject_CallNoArgs", [known["is_grad_enabled"]], POINTER)))
    data, skipped = tensor["data"].offset(tensor["offset"]), ask("storage_offset") << size_shift
    room = code.select(data.to(INT64).eq(skipped), 0, ask("storage_size") - skipped)  # Its storage may have no address.
    accept(data, tensor["shape"], tensor["strides"], code.const(0, INT64), room)
    code.finish(0)
