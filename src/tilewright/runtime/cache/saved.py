"""A saved kernel's file, which docs/saved-kernels.md defines. Every later release must open what this one writes."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from tilewright.config import __version__, logger
from tilewright.errors import ArgumentError, CompileError, DeviceError, Location
from tilewright.ir import expressions as e
from tilewright.ir import layouts
from tilewright.ir.dtypes import BOOL, INDEX, DType
from tilewright.ir.encoding import Json, UnknownName, decode, encode, stored_fields
from tilewright.ir.operators import Op, evaluate
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import MAX_WORKERS, Block, Function, Launch, Region, Stmt
from tilewright.ir.traversal import allocated, bound_variables, walk
from tilewright.ir.verifier import verify
from tilewright.runtime.cache import files
from tilewright.runtime.cache.artifacts import COMPILED, Code
from tilewright.runtime.cache.files import as_path, regular_file, write_atomically
from tilewright.runtime.cpu.identity import this_cpu
from tilewright.targets.gpu.program import RECORDS, Program, TensorMap
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ObjectCode
from tilewright.targets.host.signature import entries

_KIND, VERSION = "kernel", 1
_DETAILS = {"out_idx": list[int], "is_eager": bool, "target": str | None, "tuning": dict[str, Json]}


@dataclass(frozen=True)
class SavedKernel:
    function: Function
    schedule: Schedule
    out_idx: list[int]
    is_eager: bool
    """Whether the outputs are `T.empty` tensors."""
    target: str | None
    tuning: dict[str, Json] = field(default_factory=dict)
    code: Code = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        program, tables = encode((self.function, self.schedule))
        document = {
            "written_by": __version__,
            "program": program,
            "out_idx": list(map(int, self.out_idx)),
            "is_eager": self.is_eager,
            "target": self.target,
            "tuning": json.loads(json.dumps(self.tuning, default=_plain, skipkeys=True)),
            "abi": _abi(),
            "code": {
                target: encode(dict(artifacts), COMPILED, tables)[0]
                for target, artifacts in self.code.items()
                if artifacts
            },
        }
        return files.pack(_KIND, VERSION, document)

    @staticmethod
    def from_bytes(data: bytes, name: str, *, with_code: bool = True) -> SavedKernel:
        """Code for another ABI is left out, unread: the program is enough to make it again."""
        try:
            document = files.unpack(_KIND, VERSION, data)
            (function, schedule), tables = decode(document["program"])
            check_program(function, schedule)
            for key, kind in _DETAILS.items():
                check_type(document[key], kind, key)
            code = {}
            if with_code and document["abi"] == _abi():
                code = {
                    target: decode(artifacts, COMPILED, tables)[0] for target, artifacts in document["code"].items()
                }
                check_code(code, function)
            elif with_code and document["code"]:
                logger.warning(
                    "%s has native code for another release of Tilewright or Python, so it will be compiled again. "
                    "Save it again to avoid that.",
                    name,
                )
            return SavedKernel(function, schedule, code=code, **{key: document[key] for key in _DETAILS})
        except files.Unreadable as fault:
            raise ArgumentError(f"{name} {fault}") from None
        except UnknownName as unknown:
            problem = (
                f"{name} was saved by Tilewright {document.get('written_by')}, and this release has no `{unknown}`"
            )
            raise ArgumentError(problem, "Upgrade Tilewright.") from None
        except (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            RecursionError,
            struct.error,
            CompileError,
        ) as error:
            raise ArgumentError(f"{name} does not follow the format of a saved kernel: {error!r}") from error

    def write(self, path: str | os.PathLike[str]) -> None:
        file, data = as_path(path), self.to_bytes()
        try:
            write_atomically(regular_file(file), data, durable=True)
        except OSError as error:
            raise ArgumentError(f"cannot save to {file}: {error.strerror}") from error

    @staticmethod
    def read(path: str | os.PathLike[str], *, with_code: bool = True) -> SavedKernel:
        file = as_path(path)
        try:
            data = file.read_bytes()
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot load {file}: {getattr(error, 'strerror', None) or error}") from error
        return SavedKernel.from_bytes(data, str(file), with_code=with_code)

    def usable_code(self, *, required: bool) -> Code:
        """Without what this CPU cannot run. Whether a GPU can run its code shows only at a call."""
        lacking = {target: _lacking(artifacts) for target, artifacts in self.code.items()}
        if required and lacking and all(lacking.values()):
            target, missing = next(iter(lacking.items()))
            theirs, ours = next(iter(self.code[target].values())).machine.cpu, this_cpu().machine.cpu
            raise DeviceError(
                f"{self.function.name} was saved for another CPU ({theirs}): "
                f"this one ({ours}) cannot run code for {', '.join(missing)}",
                'Compile it again as it loads, with tw.load(path, target="cpu"). '
                'A kernel that is saved with a target such as "cpu:avx2" runs on every CPU that has that.',
            )
        return {target: artifacts for target, artifacts in self.code.items() if not lacking[target]}


def _abi() -> Json:
    """A launcher reads Python's objects, whose header is longer in a free-threaded build."""
    return {"version": abi.ABI, "object_header": object.__basicsize__}


def _lacking(artifacts: Mapping[str, object]) -> list[str]:
    machines = {artifact.machine for artifact in artifacts.values() if isinstance(artifact, abi.ObjectCode)}
    return sorted({name for machine in machines for name in this_cpu().machine.lacks(machine)})


def _plain(value: Any) -> object:
    return value.item() if getattr(value, "shape", None) == () else str(value)


# Checks what was decoded from a saved kernel, and raises ValueError for what is wrong.
#
# A checksum finds the damage that befalls a file. This finds the mistakes of a program that wrote or edited one.
# Machine code cannot be checked, and is trusted.


_RECORDS = {*COMPILED.kinds.values(), Location}


def check_program(function: Any, schedule: Any) -> None:
    check_type((function, schedule), tuple[Function, Schedule], "program")
    verify(function)


def check_code(code: Code, function: Function) -> None:
    for target, artifacts in code.items():
        check_type(artifacts, dict[str, ObjectCode] if target.startswith("cpu") else dict[str, Program], target)
        for artifact in artifacts.values():
            if isinstance(artifact, Program):
                check_launches(artifact, function)


def check_launches(program: Program, function: Function) -> None:
    """Each launch has a kernel, and the host has a value for all that the kernel takes."""
    known = {*function.params, *function.scratch, *function.sizes, MAX_WORKERS, RECORDS, *program.counters}
    known.update(bound_variables(program.host), allocated(program.host))
    for launch in (stmt for stmt in walk(program.host) if isinstance(stmt, Launch)):
        kernel = program.kernels[launch]
        taken = {taken.tensor if isinstance(taken, TensorMap) else taken for taken in kernel.parameters}
        if unknown := taken.difference(known, kernel.workspace):
            raise ValueError(f"`{kernel.name}` takes `{min(name.name for name in unknown)}`, which has no value")


def check_type(value: Any, expected: Any, name: str) -> None:
    """Check a value, and all that is in it."""
    pending, seen = [(value, expected, name)], set()
    for value, expected, name in pending:
        if (items := _items(value, expected)) is None:
            raise ValueError(f"`{name}` cannot be this {type(value).__name__}")
        pending += [(item, kind, name) for item, kind in items]
        record: type = type(value)
        if record in _RECORDS and id(value) not in seen:
            seen.add(id(value))
            pending += [(getattr(value, field), kind, field) for field, kind in _field_types(record)]
            if not _is_coherent(value):
                raise ValueError(f"the parts of `{name}` do not fit each other")


def _items(value: Any, expected: Any) -> Sequence[tuple[Any, Any]] | None:
    """What a value holds, with the types that those must have. None unless it is itself as expected."""
    if expected is Any:
        return ()
    if expected is Block:
        return [(item, Stmt) for item in value] if type(value) is Block else None
    if expected is bool:  # A kernel may say `clear=1`.
        return () if value in (0, 1) else None
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is None:
        return () if isinstance(value, expected) else None
    if origin is Literal:
        return () if value in arguments else None
    if origin in (Union, UnionType):
        return next((items for kind in arguments if (items := _items(value, kind)) is not None), None)
    if origin is dict:
        return (
            [pair for item in value.items() for pair in zip(item, arguments, strict=True)]
            if type(value) is dict
            else None
        )
    if type(value) not in (tuple, list):
        return None
    if origin is tuple and arguments[-1] is not ...:
        return list(zip(value, arguments, strict=True)) if len(value) == len(arguments) else None
    return [(item, arguments[0]) for item in value]


@cache
def _field_types(kind: type) -> list[tuple[str, Any]]:
    hints = get_type_hints(kind, localns=vars(layouts))  # `Buffer` cannot import its layout's types.
    return [(field, hints[field]) for field in stored_fields(kind)]


def _is_coherent(node: object) -> bool:
    """What the IR's builders ensure, and so its verifier leaves out."""
    match node:
        case e.Const() if node.dtype.is_float:
            return isinstance(node.value, float)
        case e.Const():
            return isinstance(node.value, int) and node.dtype.limits[0] <= node.value <= node.dtype.limits[1]
        case e.Var():
            return node.limits is None or node.limits[0] <= node.limits[1]
        case e.Apply():
            return len({arg.dtype for arg in node.args}) == 1 and _takes(node.op, node.args[0].dtype, len(node.args))
        case e.Select():
            return node.condition.dtype is BOOL and node.if_true.dtype is node.if_false.dtype
        case e.Reinterpret():
            return node.value.dtype.bits == node.dtype.bits
        case e.Buffer():
            ranks = {len(node.shape), len(node.strides or node.shape)}
            is_fixed = not node.is_tile or e.static_shape(node.memory.shape) is not None
            return is_fixed and len(ranks) == 1 and all(x.dtype is INDEX for x in (*node.shape, *(node.strides or ())))
        case Region():
            return len(node.axes) == len(node.shape) and set(node.axes) <= set(range(len(node.origin)))
        case Launch():
            return node.thread.limits is not None
        case Function():
            known = {*node.sizes, *node.params, MAX_WORKERS}
            is_sized = all(entry.expected.variables <= known for tensor in node.tensors for entry in entries(tensor))
            return is_sized and all(t.space == "global" for t in node.tensors) and all(n.limits for n in node.sizes)
    return True


@cache
def _takes(op: Op, dtype: DType, count: int) -> bool:
    """An operand is read-only, or NumPy would take one too many for the place of its result."""
    try:
        with np.errstate(all="ignore"):
            evaluate(op, dtype.working, *[np.broadcast_to(dtype.working.numpy.type(1), 1)] * count)
    except (TypeError, ValueError):
        return False
    return True
