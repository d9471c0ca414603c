"""What the runtime and its generated code agree on. Loading compiled code needs only this, and none of the compiler.

Saved kernels hold such code, with the `ABI` number of their day. Raise that whenever old code would no longer work
with this file, or with what the runtime makes of a `targets/gpu/program.py`.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace

from tilewright.errors import Location
from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Function, Print
from tilewright.targets.llvm.machine import Machine

ABI = 3

WORD, ADDRESS = ctypes.c_int64, ctypes.c_void_p

LAUNCHER, UNPACK = "tilewright_launcher", "tilewright_unpack"
IS_OBSERVED, MARK_WRITTEN = "tilewright_is_observed", "tilewright_mark_written"
POOL, KNOWN_TYPES, VARIANTS = "tilewright_pool", "tilewright_types", "tilewright_variants"

NEEDS_CONSERVATIVE = -3
NEEDS_OVERLAPPING = -8
"""The launcher returns this minus `Guards.aliasing` when it has no variant for that overlap yet."""
VARIANT_STATUS = 1 << 32
"""A failed assertion's status is its number, plus this times its variant's: 0 if fast, 1 if conservative, and so on."""


def structure(name: str, /, **fields: type) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Pool = structure(
    "Pool", threads=WORD, busy=WORD, helpers=ADDRESS, arena=WORD, openmp=ADDRESS, openmp_threads=ADDRESS, is_fixed=WORD,
    main_thread=WORD,
)  # fmt: skip
"""The OpenMP fields are `GOMP_parallel` and `omp_get_max_threads`, or null. The user chose a fixed thread count.

Python runs its signal handlers on the main thread.
"""

MAX_THREADS = 4096

Helper = structure("Helper", state=WORD, job=ADDRESS, alarm=ADDRESS, padding=ctypes.c_char * 104)
Variants = structure("Variants", fast=ADDRESS, conservative=ADDRESS, overlapping=ADDRESS)
Overlapping = structure("Overlapping", aliasing=WORD, entry=ADDRESS, number=WORD, next=ADDRESS)
"""A list of the variants for arguments that overlap, each for one value of `Guards.aliasing`."""

KnownTypes = structure(
    "KnownTypes", ndarray=ADDRESS, tensor=ADDRESS, describe_tensor=ADDRESS, handle_offset=WORD, storage_size=ADDRESS,
    storage_offset=ADDRESS, is_neg=ADDRESS, requires_grad=ADDRESS, is_grad_enabled=ADDRESS, is_observed=ADDRESS,
    increment_version=ADDRESS, **dict.fromkeys(BY_NAME, ADDRESS),
)  # fmt: skip
"""NumPy's array type, PyTorch's tensor type with what is asked of a tensor, and the class of each NumPy dtype.

Those of a library that has not been imported yet are null. PyTorch's C functions take the address that is
`handle_offset` bytes into a tensor object.
"""

View = structure(
    "View", data=ADDRESS, shape=ADDRESS, start=WORD, end=WORD, is_irregular=WORD, is_torch=WORD, strides=WORD
)
"""What `UNPACK` finds. `strides` has an entry for each axis, in elements. The bytes lie from `start` up to `end`."""


@dataclass(frozen=True)
class ObjectCode:
    """An object file. That of a kernel's variant comes with its LLVM IR, and with what its statuses and prints mean."""

    machine: Machine
    binary: bytes
    llvm: str = ""
    assertions: tuple[tuple[str, Location | None], ...] = ()
    prints: tuple[Print, ...] = ()
    is_serial: bool = False
    """Whether overlapping arguments make some launch run its blocks one at a time."""


def for_printing(stmt: Print) -> Print:
    """The runtime needs only the types of its values."""
    return replace(stmt, values=tuple(build.const(0, value.dtype) for value in stmt.values))


@dataclass(frozen=True)
class Cpu:
    """This one. `best` is None where it has none of the instruction sets, and has `dot_products` of some dtypes."""

    machine: Machine
    instruction_sets: tuple[str, ...]
    best: str | None
    dot_products: tuple[str, ...] = ()


# What a compiled kernel and the runtime agree on.
#
# A kernel's object exports one function, and imports four, besides `i64 threads`, the most that a launch may use, and
# `printer`, the Python function that prints:
#
#     i64 entry(ptr frame)
#     i64 print(ptr printer, i64 statement, ptr frame)        the values, widened to 64 bits
#     i64 poll(ptr scratch)                                   whether to stop; outside a launch, `scratch` is null
#     i64 plan(i64 blocks, double block_ns)                   the number of workers to use
#     i64 run(ptr task, ptr frame, i64 blocks, double block_ns, i64 workers, i64 scratch_bytes)
#
# `run` calls `i64 task(ptr frame, ptr scratch, i64 first, i64 stop, i64 is_fresh)` for ranges of blocks, with
# `is_fresh` set on a worker's first call, and an empty range in its last. A frame has one 8-byte slot for each name: a
# tensor's address, or a scalar in its working type. Every result is a status: zero, a failed assertion's number,
# `OUT_OF_MEMORY`, or `RAISED` where a Python exception is set.


ENTRY, PRINT, PLAN, RUN = "tilewright_entry", "tilewright_print", "tilewright_plan", "tilewright_run"
POLL, PRINTER, THREADS = "tilewright_poll", "tilewright_printer", "tilewright_threads"
OUT_OF_MEMORY, RAISED = -1, -4

LOCKS, LOCK_COUNT, LOCK_BYTES = "tilewright_locks", 1024, 64
"""The spin locks under which floats are updated atomically. Each is a word that is zero while it is free."""

PATIENCE = "tilewright_patience"
"""The microseconds for which every block of a launch may wait, before that counts as a deadlock."""
DEADLOCK_SECONDS = 5
"""The patience, unless the user sets another."""
DEADLOCK = 1 << 31
"""A deadlock's status is this, plus the number of an assertion that has the wait's location."""

Name = Buffer | Var


def entry_names(function: Function) -> list[Name]:
    return [*function.params, *function.scratch, *function.sizes]


DECLINED = -2
"""What `launch` gives, having done nothing, for a call that it has no quick way to run."""


# DLPack's description of a tensor.

DLPACK_CPU = 1
_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat16": 4, "bool": 6}
_KINDS |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("offset", ctypes.c_int64),
    )


def dlpack_code(dtype: DType) -> int:
    """DLPack's kind, width and lane count (one), as they lie in memory."""
    kind = _KINDS.get(dtype.name) or _KINDS[dtype.kind]
    return kind | dtype.bits << 8 | 1 << 16


def dlpack_fields(dtype: DType) -> str:
    """The same, as a C initializer."""
    return f"{{{dlpack_code(dtype) & 0xFF}, {dtype.bits}, 1}}"
