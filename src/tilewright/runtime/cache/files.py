"""The form of a saved kernel or a cache entry: a line `tilewright <kind> <version> <SHA-256>`, then gzipped JSON."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.errors import ArgumentError
from tilewright.ir.encoding import Json

_HEADER = re.compile(rb"tilewright ([a-z]+) ([0-9]{1,9}) ([0-9a-f]{64})\n")
_GZIP = 16 + zlib.MAX_WBITS
_ABANDONED_SECONDS = 600


class Unreadable(Exception):
    """The message says what is wrong with the bytes, to follow their name."""


def pack(kind: str, version: int, document: Json) -> bytes:
    body = zlib.compress(json.dumps(document, separators=(",", ":")).encode(), wbits=_GZIP)
    return f"tilewright {kind} {version} {hashlib.sha256(body).hexdigest()}\n".encode() + body


def unpack(kind: str, newest: int, data: bytes) -> Json:
    header = _HEADER.match(data)
    if not header and f"tilewright {kind} ".encode() in data[:64].replace(b"\0", b""):
        raise Unreadable("is damaged in its first line, as by an editor or a transfer that took it for text")
    if not header or header[1].decode() != kind:
        raise Unreadable(f"is not a Tilewright {kind} file")
    if int(header[2]) > newest:
        raise Unreadable(f"is in version {int(header[2])} of the format, and this release reads up to {newest}")
    body = data[header.end() :]
    if hashlib.sha256(body).hexdigest() != header[3].decode():
        raise Unreadable("is damaged or cut short: its checksum does not match")
    try:
        return json.loads(zlib.decompress(body, _GZIP))
    except (zlib.error, ValueError, RecursionError) as error:
        raise Unreadable(f"is damaged: {error}") from None


# Replacing a file whole.


def write_atomically(path: Path, data: bytes, *, mode: int | None = None, durable: bool = False) -> None:
    """A reader sees the old file or the new one, and a failure leaves the old. With `durable`, so does a crash.

    With no `mode`, the old file's permissions are kept.
    """
    with staged(path, data, mode=mode, durable=durable):
        pass


@contextmanager
def staged(path: Path, data: bytes, *, mode: int | None = None, durable: bool = False) -> Iterator[None]:
    """Writes beside the file now, and replaces it if the block ends well. Nest these for files that go together."""
    temporary = path.with_name(f"{path.name[:64]}.{os.urandom(6).hex()}.tmp")
    remove_abandoned(path.parent, re.escape(path.name[:64]))
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666), "wb") as file:
            if mode is None and path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path`: expected a file's path, got {path!r}")
    return Path(os.fsdecode(path))


def remove_abandoned(folder: Path, names: str) -> None:
    """The temporary files that killed writers left, of the files whose `names` match a pattern."""
    is_temporary = re.compile(rf"{names}\.[0-9a-f]{{12}}\.tmp").fullmatch
    with suppress(OSError):
        for name in filter(is_temporary, os.listdir(folder)):
            with suppress(FileNotFoundError):  # Another writer was first.
                if time.time() - (folder / name).lstat().st_mtime > _ABANDONED_SECONDS:
                    (folder / name).unlink()


def regular_file(path: str | os.PathLike[str]) -> Path:
    """Where links lead. Reading a device or a pipe may never end, and a rename would replace it."""
    try:
        file = Path(os.path.realpath(path))
    except ValueError as error:
        raise OSError(None, str(error)) from None
    if file.exists() and not file.is_file():
        raise OSError(None, "it is not a regular file")
    return file
