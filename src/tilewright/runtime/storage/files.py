"""Replacing a file whole."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, mode: int | None = None, durable: bool = False) -> None:
    """A reader sees the old file or the new one, and a failure leaves the old. With `durable`, so does a crash.

    With no `mode`, the old file's permissions are kept.
    """
    temporary = path.with_name(f"{path.name[:64]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666), "wb") as file:
            if mode is None and path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def regular_file(path: str | os.PathLike[str]) -> Path:
    """Where links lead. Reading a device or a pipe may never end, and a rename would replace it."""
    try:
        file = Path(os.path.realpath(path))
    except ValueError as error:
        raise OSError(None, str(error)) from None
    if file.exists() and not file.is_file():
        raise OSError(None, "it is not a regular file")
    return file
