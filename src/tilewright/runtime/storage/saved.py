"""A saved kernel's file, which docs/saved-kernels.md defines. Every later release must open what this one writes."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.errors import ArgumentError, CompileError, DeviceError
from tilewright.ir.encoding import Json, UnknownName, decode, encode
from tilewright.ir.statements import Function
from tilewright.runtime import native
from tilewright.runtime.processor import this_processor
from tilewright.runtime.storage import archive
from tilewright.runtime.storage.files import regular_file, write_atomically
from tilewright.runtime.storage.parts import COMPILED, Code
from tilewright.runtime.storage.validation import check_code, check_program, check_type
from tilewright.schedule import Schedule
from tilewright.settings import logger
from tilewright.version import __version__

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
            "code": {target: encode(dict(parts), COMPILED, tables)[0] for target, parts in self.code.items() if parts},
        }
        return archive.pack(_KIND, VERSION, document)

    @staticmethod
    def from_bytes(data: bytes, name: str) -> SavedKernel:
        """Code for another ABI is left out, unread: the program is enough to make it again."""
        try:
            document = archive.unpack(_KIND, VERSION, data)
            (function, schedule), tables = decode(document["program"])
            check_program(function, schedule)
            for key, kind in _DETAILS.items():
                check_type(document[key], kind, key)
            code = {}
            if document["abi"] == _abi():
                code = {target: decode(parts, COMPILED, tables)[0] for target, parts in document["code"].items()}
                check_code(code, function)
            elif document["code"]:
                logger.warning(
                    "%s has native code for another release of Tilewright or Python, so it will be compiled again. "
                    "Save it again to avoid that.",
                    name,
                )
            return SavedKernel(function, schedule, code=code, **{key: document[key] for key in _DETAILS})
        except archive.Unreadable as fault:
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
        file, data = _as_path(path), self.to_bytes()
        try:
            write_atomically(regular_file(file), data, durable=True)
        except OSError as error:
            raise ArgumentError(f"cannot save to {file}: {error.strerror}") from error

    @staticmethod
    def read(path: str | os.PathLike[str]) -> SavedKernel:
        file = _as_path(path)
        try:
            data = file.read_bytes()
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot load {file}: {getattr(error, 'strerror', None) or error}") from error
        return SavedKernel.from_bytes(data, str(file))

    def usable_code(self, *, required: bool) -> Code:
        """Without what this processor cannot run. Whether a GPU can run its code shows only at a call."""
        lacking = {target: _lacking(parts) for target, parts in self.code.items()}
        if required and lacking and all(lacking.values()):
            target, missing = next(iter(lacking.items()))
            theirs, ours = next(iter(self.code[target].values())).machine.cpu, this_processor().machine.cpu
            raise DeviceError(
                f"{self.function.name} was saved for another processor ({theirs}): "
                f"this one ({ours}) cannot run code for {', '.join(missing)}",
                'Compile it again as it loads, with tw.load(path, target="cpu"). '
                'A kernel that is saved with a target such as "cpu:avx2" runs on every processor that has that.',
            )
        return {target: parts for target, parts in self.code.items() if not lacking[target]}


def _abi() -> Json:
    """A launcher reads Python's objects, whose header is longer in a free-threaded build."""
    return {"version": native.ABI, "object_header": object.__basicsize__}


def _lacking(parts: Mapping[str, object]) -> list[str]:
    machines = {part.machine for part in parts.values() if isinstance(part, native.ObjectCode)}
    return sorted({name for machine in machines for name in this_processor().machine.lacks(machine)})


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path`: expected a file's path, got {path!r}")
    return Path(os.fsdecode(path))


def _plain(value: Any) -> object:
    return value.item() if getattr(value, "shape", None) == () else str(value)
