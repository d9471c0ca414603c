"""The tuning file: the winners of searches, as JSON that a team can commit. docs/tuning-file.md defines the format."""

from __future__ import annotations

import codecs
import dataclasses
import fcntl
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from functools import lru_cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.cache.files import regular_file, write_atomically


def plain(value: Any) -> Any:
    """As JSON has it. What JSON lacks is named, and is never made again from its name."""
    match value:
        case Enum():
            return value.name
        case None:
            return None
        case bool() | np.bool_():
            return bool(value)
        case Integral():
            return int(value)
        case Real():
            return float(value) if math.isfinite(value) else str(float(value))
        case str():
            return str.__str__(value)
        case Mapping():
            return {str(plain(name)): plain(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case Set():
            return sorted(map(plain, value), key=json.dumps)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def spelled(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False, sort_keys=True)


def tensor_type(dtype: object, shape: Sequence[object], strides: Sequence[object] | None = None) -> str:
    """`float16[8, 4]`, or `float16[8, 4] strides [1, 8]`. Strides count elements; pass None for a contiguous tensor."""
    text = f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
    return text if strides is None else f"{text} strides [{', '.join(map(str, strides))}]"


def argument_list(arguments: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name}={text}" for name, text in arguments)


FORMAT, VERSION = "tilewright-tuning", 1
SETTING = "TILEWRIGHT_TUNING_FILE"
_DEEPEST = 64


class Key(NamedTuple):
    kernel: str
    arguments: str
    hardware: str


@dataclass(frozen=True)
class Entry:
    kernel: str
    arguments: str
    hardware: str
    config: dict[str, Any]
    milliseconds: float
    reference_milliseconds: float | None = None
    fingerprint: str | None = None

    @property
    def key(self) -> Key:
        return Key(self.kernel, self.arguments, self.hardware)


def configured_path() -> str | None:
    return os.environ.get(SETTING, "").strip() or None


def read(path: str | os.PathLike[str]) -> Mapping[Key, Entry]:
    """A file that is missing or empty has no entries."""
    try:
        return _parse(regular_file(path).read_bytes(), os.fspath(path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ArgumentError(f"cannot read the tuning file {path}: {error.strerror}") from None


def add(path: str | os.PathLike[str], *entries: Entry) -> None:
    """Add or replace entries, and keep those that others have saved meanwhile. Readers never see half a file."""
    try:
        file = regular_file(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(file):
            write_atomically(file, _format({**read(path), **{entry.key: entry for entry in entries}}), durable=True)
    except OSError as error:
        raise ArgumentError(f"cannot write the tuning file {path}: {error.strerror}") from None


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """The file is its own lock, so that nothing else appears beside it. A writer may replace it while others wait."""
    while True:
        with file.open("ab") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            try:
                if os.path.samestat(os.fstat(stream.fileno()), file.stat()):
                    yield
                    return
            finally:
                fcntl.flock(stream, fcntl.LOCK_UN)


def _format(entries: Mapping[Key, Entry]) -> bytes:
    """Sorted, with a line for each field, so that differences and merges are small."""

    def lines(entry: Entry) -> str:
        present = {name: value for name, value in vars(entry).items() if value is not None}
        pairs = (
            f'"{name}": {json.dumps(value, ensure_ascii=False, sort_keys=True)}' for name, value in present.items()
        )
        return "\n    {\n      " + ",\n      ".join(pairs) + "\n    }"

    listed = ",".join(lines(entries[key]) for key in sorted(entries))
    text = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "entries": [{listed}\n  ]\n}}\n'
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes JSON's own escape for it.


@lru_cache(maxsize=4)
def _parse(content: bytes, path: str) -> dict[Key, Entry]:
    def damaged(problem: object) -> ArgumentError:
        return ArgumentError(f"the tuning file {path} is damaged: {problem}", "Mend it, or delete it and tune again.")

    if not content.removeprefix(codecs.BOM_UTF8).strip():
        return {}
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(error) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ArgumentError(f'{path} is not a tuning file: it lacks "format": "{FORMAT}"', "Name another file.")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise damaged(f'its "version" is {json.dumps(version)}')
    if version > VERSION:
        raise ArgumentError(
            f"the tuning file {path} has version {version}, and this Tilewright reads up to {VERSION}",
            "Upgrade Tilewright, or name another file.",
        )
    if document.keys() != {"format", "version", "entries"} or not isinstance(document["entries"], list):
        raise damaged('it should have "format", "version" and a list of "entries", and nothing else')
    entries: dict[Key, Entry] = {}
    for number, item in enumerate(document["entries"], 1):
        if problem := next(_problems(item), None):
            raise damaged(f"entry {number} {problem}")
        if (entry := Entry(**item)).key in entries:
            raise damaged(f"entry {number} has the kernel, arguments and hardware of an earlier one")
        entries[entry.key] = entry
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A bad merge runs two entries together. JSON's reader would keep the second, and the next save lose the first."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(
                f'one object has "{name}" twice: {json.dumps(found[name])[:80]} and {json.dumps(value)[:80]}'
            )
        found[name] = value
    return found


def _problems(item: object) -> Iterator[str]:
    if not isinstance(item, dict):
        yield "is not an object"
        return
    known = {field.name: field.default is MISSING for field in fields(Entry)}
    yield from (f'lacks "{name}"' for name, is_required in known.items() if is_required and name not in item)
    for name, value in item.items():
        if name not in known:
            yield f'has the unknown field "{name}"'
        elif name.endswith("milliseconds"):
            if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
                yield f'has "{name}": {json.dumps(value)}, which is not a time'
        elif not isinstance(value, dict if name == "config" else str):
            yield f'has a "{name}" that is not {"an object" if name == "config" else "a string"}'
        elif not _is_shallow(value, _DEEPEST):
            yield f'has a "{name}" that is nested more than {_DEEPEST} deep'


def _is_shallow(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(depth > 0 and _is_shallow(item, depth - 1) for item in items)
