"""Generates an exported kernel's C function, which takes `DLTensor`s and explains whatever it refuses.

The function itself runs on any CPU. Once it has seen that this one has the kernel's instructions, it calls the entry,
which tests the guards, provides the scratch and runs a variant.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from operator import and_, mul, or_

from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT64, INT8, INT32, INT64, UINT8
from tilewright.ir.expressions import Buffer, Var
from tilewright.targets.host import abi
from tilewright.targets.host.abi import DLPACK_CPU, DLTensor, ObjectCode, dlpack_code, dlpack_fields
from tilewright.targets.host.entry import NativeEntry, measure
from tilewright.targets.host.export.errors import Failure, fail
from tilewright.targets.host.export.features import has_features
from tilewright.targets.host.export.posix import PREPARE
from tilewright.targets.host.guards import Aliases, Guards, may_be_bytes, tuple_text
from tilewright.targets.host.memory import (
    CACHE_LINE,
    HUGE_PAGE,
    PAGE,
    allocate,
    ask_for_huge_pages,
    clear,
    define_variable,
)
from tilewright.targets.host.records import Record, write_frame
from tilewright.targets.host.signature import Signature
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.machine import Machine
from tilewright.targets.llvm.values import POINTER, Val

FUNCTION, ENTRY = "tilewright_function", "entry"

_DLPACK_CUDA_HOST, _DLPACK_ROCM_HOST = 3, 11
_DLPACK_TWO_FLOAT4 = 17 | 4 << 8 | 2 << 16
_MOST_BYTES = 2.0**56  # No address space is larger, and sums of such sizes cannot overflow.


@dataclass(frozen=True)
class Variant:
    symbol: str
    code: ObjectCode
    aliases: Aliases = ()


def define_function(module: Module, name: str, signature: Signature, variants: Sequence[Variant]) -> None:
    """The variants are the fast one, the conservative one, and any for working in place. Messages start with `name`."""
    types = [param.dtype.working if isinstance(param, Var) else POINTER for param in signature.function.params]
    _Entry(Code(module, ENTRY, types, INT32), name, signature, variants)
    code = Code(module, FUNCTION, types, INT32, exported=True)
    _require_features(code, name, variants[0].code.machine)
    status = code.call(PREPARE, [], INT32)
    with code.when(status.ne(0), likely=False):
        code.ret(status)
    code.finish(code.call(ENTRY, code.args, INT32))


def _require_features(code: Code, name: str, machine: Machine) -> None:
    """Asking is slow in a virtual machine, so it is done until it first succeeds."""
    define_variable(code.module, "cpu_is_fit", 8)
    with code.when(code.load(code.address_of("cpu_is_fit"), INT64, order="monotonic").eq(0), likely=False):
        found = has_features(code, machine)
        with code.when(~reduce(and_, found.values())):
            lacking = (code.select(has, code.string(""), code.string(f" {feature}")) for feature, has in found.items())
            fail(code, Failure.DEVICE_ERROR, f"{name}: this CPU lacks instructions that it was exported for:", *lacking)
        code.store(code.const(1, INT64), code.address_of("cpu_is_fit"), order="monotonic")


class _Entry(NativeEntry):
    def __init__(self, code: Code, name: str, signature: Signature, variants: Sequence[Variant]) -> None:
        super().__init__(code, signature, Guards(signature, takes_outputs=True))
        self.name = name
        for param, argument in zip(signature.function.params, code.args, strict=True):
            if isinstance(param, Var):
                self.values[param] = conversions.convert(argument, argument.dtype, param.dtype)
            else:
                self.read_tensor(param, Record(DLTensor, argument))
        self.bind_sizes()
        self.test_guards()
        scratch = self.allocate_scratch()
        for output in (output for output in signature.outputs if output in signature.zeroed):
            clear(self.views[output]["data"], self.views[output]["end"] - self.views[output]["start"])
        chosen, frame = self.choose_variant(variants), self.frame()
        for number, variant in enumerate(variants):
            with code.when(chosen.eq(number)):
                status = code.call(variant.symbol, [frame], INT64)
                if signature.function.scratch:
                    code.call("free", [scratch])
                with code.when(status.ne(0), likely=False):
                    self.explain_status(status, variant.code)
        code.finish(0)

    def refuse(self, tensor: Buffer, expected: Iterable[str | Val], got: Iterable[str | Val]) -> None:
        fail(self.code, Failure.ARGUMENT_ERROR, f"{self.name}: `{tensor.name}`: expected ", *expected, ", got ", *got)

    def read_tensor(self, tensor: Buffer, given: Record) -> None:
        code, is_given = self.code, given.address.ne(0)
        if tensor in self.signature.optional:
            self.present[tensor] = is_given
        view = self.new_view(tensor)
        with code.when(self.has(tensor)):
            with code.when(~is_given, likely=False):
                self.refuse(tensor, ["a tensor"], ["NULL"])
            self.check_kind(tensor, given)
            strides = self.read_layout(tensor, given)
            rank, size_shift = (code.const(n, INT64) for n in (len(tensor.shape), tensor.dtype.bytes.bit_length() - 1))
            data, is_written = given["data"].offset(given["offset"]), code.const(tensor in self.signature.written, BOOL)

            def stride_of(axis: Val, extent: Val) -> Val:
                return code.load(strides.offset(axis, INT64), INT64)

            _, is_empty = measure(view, data, given["shape"], stride_of, rank, size_shift, is_written)
            with code.when(given["data"].eq(0) & ~is_empty, likely=False):
                self.refuse(tensor, ["the address of its elements"], ["NULL"])

    def check_kind(self, tensor: Buffer, given: Record) -> None:
        """Its device, dtype and rank."""
        code, device, dtype, rank = self.code, given["device"], given["dtype"], given["rank"]
        with code.when(_is_none_of(device, [DLPACK_CPU, _DLPACK_CUDA_HOST, _DLPACK_ROCM_HOST]), likely=False):
            self.refuse(tensor, ["a tensor on the CPU (kDLCPU)"], ["device type ", device.to(INT64)])
        accepted = {tensor.dtype, INT8, UINT8} if may_be_bytes(tensor) else {tensor.dtype}
        codes = sorted([*map(dlpack_code, accepted), *([_DLPACK_TWO_FLOAT4] if UINT8 in accepted else [])])
        with code.when(_is_none_of(dtype, codes), likely=False):
            kind, bits, lanes = (field.to(INT64) for field in (dtype & 0xFF, dtype >> 8 & 0xFF, dtype >> 16))
            wanted = f"dtype {tensor.dtype} {dlpack_fields(tensor.dtype)}"
            self.refuse(tensor, [wanted], ["{", kind, ", ", bits, ", ", lanes, "}"])
        with code.when(rank.ne(len(tensor.shape)), likely=False):
            self.refuse(tensor, [f"rank {len(tensor.shape)}"], ["rank ", rank.to(INT64)])

    def read_layout(self, tensor: Buffer, given: Record) -> Val:
        """Refuse sizes and strides that no array can have. Gives the strides' address: with none, it is row-major."""
        code, rank = self.code, len(tensor.shape)
        if not rank:
            return given["strides"]
        with code.when(given["shape"].eq(0), likely=False):
            self.refuse(tensor, ["a shape"], ["NULL"])
        shape = _words(given["shape"], rank)
        row_major = [*accumulate((extent.max(1) for extent in shape[:0:-1]), mul, initial=code.const(1, INT64))][::-1]
        address = code.select(given["strides"].eq(0), write_frame(code, row_major), given["strides"])
        strides = _words(address, rank)
        is_empty = reduce(or_, (extent.eq(0) for extent in shape))
        is_invalid = _byte_count(code, tensor, [extent.max(1) for extent in shape]) > _MOST_BYTES
        for extent, stride in zip(shape, strides, strict=True):
            is_too_far = _byte_count(code, tensor, [extent - 1, stride]) > _MOST_BYTES
            is_invalid |= (extent < 0) | ((extent > 1) & ~is_empty & ((stride < 0) | is_too_far))
        with code.when(is_invalid, likely=False):
            shown = ["shape ", *tuple_text([[x] for x in shape]), " and strides ", *tuple_text([[x] for x in strides])]
            self.refuse(tensor, ["sizes and strides that are not negative, and that fit in memory"], shown)
        return address

    def test_guards(self) -> None:
        for guard in (guard for guard in self.guards.checks if guard.holds is not build.TRUE):
            with self.code.when(~self.evaluate(guard.holds), likely=False):
                expected, got = (
                    [part if isinstance(part, str) else self.evaluate(part) for part in text]
                    for text in self.guards.complaint(guard)
                )
                self.refuse(guard.tensor, expected, got)

    def allocate_scratch(self) -> Val:
        """One allocation holds every scratch tensor. A large one asks for huge pages, as NumPy's arrays do."""
        code, tensors = self.code, self.signature.function.scratch
        if not tensors:
            return code.const(0, POINTER)
        bounds = [code.const(0, INT64)]
        for tensor in tensors:
            shape = list(map(self.evaluate, tensor.shape))
            is_invalid = reduce(or_, (x < 0 for x in shape), _byte_count(code, tensor, shape) > _MOST_BYTES)
            with code.when(is_invalid, likely=False):
                problem = f"{self.name}: cannot allocate `{tensor.name}` with shape "
                fail(code, Failure.ARGUMENT_ERROR, problem, *tuple_text([[x] for x in shape]))
            size = reduce(mul, shape, code.const(tensor.dtype.bytes, INT64))
            bounds.append(bounds[-1] + (size + (CACHE_LINE - 1) & -CACHE_LINE))
        total = bounds[-1]
        is_large = total >= 2 * HUGE_PAGE
        memory = allocate(code, total.max(1), code.select(is_large, code.const(PAGE, INT64), CACHE_LINE))
        with code.when(memory.eq(0), likely=False):
            fail(code, Failure.OUT_OF_MEMORY, f"{self.name}: cannot allocate ", total, " bytes of scratch tensors")
        with code.when(is_large):
            ask_for_huge_pages(memory, total)
        for tensor, (start, end) in zip(tensors, pairwise(bounds), strict=True):
            self.new_view(tensor)["data"] = memory.offset(start)
            if tensor in self.signature.zeroed:
                clear(memory.offset(start), end - start)
        return memory

    def choose_variant(self, variants: Sequence[Variant]) -> Val:
        """Its number. An overlap that has no variant of its own gets the conservative one."""
        code = self.code
        chosen = code.variable(self.evaluate(self.guards.is_irregular).to(INT64))
        with self.when_overlapping() as aliasing:
            chosen.set(1)
            for number, variant in enumerate(variants[2:], 2):
                with code.when(aliasing.eq(self.guards.aliasing_of(variant.aliases))):
                    chosen.set(number)
        return chosen.get()

    def explain_status(self, status: Val, variant: ObjectCode) -> None:
        code = self.code
        with code.when(status.eq(abi.OUT_OF_MEMORY)):
            fail(code, Failure.OUT_OF_MEMORY, f"{self.name}: there is not enough memory for its tiles")
        message = place = code.string("")
        for number, (text, location) in enumerate(variant.assertions, 1):
            is_this = (status % abi.DEADLOCK).eq(number)
            message = code.select(is_this, code.string(text), message)
            line = f" ({os.path.basename(location.file)}:{location.line})" if location else ""
            place = code.select(is_this, code.string(line), place)
        with code.when(status > abi.DEADLOCK):
            seconds = code.load(code.address_of(abi.PATIENCE), INT64).to(FLOAT64) / 1e6
            problem = f"{self.name}: deadlock: every running block has been waiting for "
            fail(code, Failure.KERNEL_ERROR, problem, seconds, " s", place)
        fail(code, Failure.KERNEL_ERROR, f"{self.name}: assertion failed: ", message, place)


def _is_none_of(value: Val, choices: Sequence[int]) -> Val:
    return reduce(and_, map(value.ne, choices))


def _words(address: Val, count: int) -> list[Val]:
    return [address.code.load(address.offset(8 * position), INT64) for position in range(count)]


def _byte_count(code: Code, tensor: Buffer, factors: Sequence[Val]) -> Val:
    """Of so many elements, as a float, which cannot wrap."""
    return reduce(mul, (factor.to(FLOAT64) for factor in factors), code.const(tensor.dtype.bytes, FLOAT64))
