"""The disk cache: JSON documents by key, in a folder that only its user can read or write.

It needs no locks. Entries are written whole and then renamed, and two processes that write one entry write the same
thing. A key's first digit picks one of sixteen shards, each with its share of the size limit, so that making room
never lists the whole cache. Nothing that goes wrong here is an error: the worst outcome is a compile.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilewright.config import disk_cache, is_watching_passes, logger
from tilewright.errors import Error
from tilewright.forks import delaying_forks
from tilewright.ir.encoding import Json
from tilewright.runtime.cache import files, fingerprint
from tilewright.runtime.cache.files import write_atomically

DEFAULT_MEGABYTES = 512
_KIND, _VERSION = "cache", 1
_SHARDS = "0123456789abcdef"
_KEY = "[0-9a-f]{64}"
_OURS = re.compile(rf"{_KEY}(\.[0-9a-f]+\.tmp)?")

_warned: set[Path] = set()


def folder() -> Path:
    """A folder of our own, as TILEWRIGHT_CACHE_DIR may name one that has other things in it."""
    given = os.environ.get("TILEWRIGHT_CACHE_DIR", "").strip()
    return Path(os.path.expanduser(given) if given else _default_folder(), "kernels").absolute()


@cache
def _default_folder() -> str:
    with delaying_forks():
        import platformdirs

    return platformdirs.user_cache_dir("tilewright", appauthor=False)


def size_limit() -> int:
    setting = os.environ.get("TILEWRIGHT_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise Error(f"TILEWRIGHT_CACHE_MB must be a whole number, not {setting!r}", "With 0, the cache is off.")
    return int(setting) << 20


def key_for(*parts: Json) -> str | None:
    """None where the cache is not in use."""
    if not disk_cache.is_enabled or not size_limit() or is_watching_passes() or not fingerprint.compiler():
        return None
    return hashlib.sha256(json.dumps([fingerprint.compiler(), *parts]).encode()).hexdigest()


def read(key: str) -> Json | None:
    root = folder()
    path = root / key[0] / key
    try:
        _require_private(root)
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():  # The folder may have been swapped since its check.
                return None
            entry = files.unpack(_KIND, _VERSION, file.read())
    except OSError:
        return None
    except files.Unreadable as problem:
        logger.info("The cache entry %s %s, and will be rebuilt.", path, problem)
        return None
    with suppress(OSError):
        os.utime(path)  # The entries that were used longest ago are the first to go.
    return entry["value"] if entry["key"] == key else None


def write(key: str, value: Json) -> None:
    if fingerprint.was_edited():
        return
    root, data = folder(), files.pack(_KIND, _VERSION, {"key": key, "value": value})
    if (room := size_limit() // len(_SHARDS) - len(data)) < 0:
        return
    try:
        shard = _prepared(root, key[0])
        files.remove_abandoned(shard, _KEY)
        _shrink(shard, room)
        write_atomically(shard / key, data, mode=0o600)
    except OSError as error:
        if root not in _warned:
            _warned.add(root)
            logger.warning(
                "Tilewright cannot write to its cache in %s (%s), so new kernels will be compiled again at each run. "
                "Set TILEWRIGHT_CACHE_DIR to another folder, or TILEWRIGHT_CACHE_MB=0 to do without.",
                root,
                error.strerror or error,
            )


def obstacle() -> str | None:
    """Why entries cannot be written, found by trying."""
    try:
        probe = _prepared(folder(), "0") / ("0" * 64)
        write_atomically(probe, b"probe", mode=0o600)
        probe.unlink(missing_ok=True)
    except OSError as error:
        return error.strerror or str(error)
    return None


def entries() -> list[tuple[Path, os.stat_result]]:
    return [entry for shard in _SHARDS for entry in _entries(folder() / shard)]


def clear() -> None:
    for path, _ in entries():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"cannot remove {path}: {error.strerror}") from None


def _prepared(root: Path, shard: str) -> Path:
    root.mkdir(0o700, parents=True, exist_ok=True)
    _require_private(root)
    (root / shard).mkdir(0o700, exist_ok=True)
    return root / shard


def _require_private(root: Path) -> None:
    """Whoever can write an entry can run code as its reader."""
    status = root.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it")


def _entries(shard: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Temporary files count too."""
    with suppress(OSError):
        for name in filter(_OURS.fullmatch, os.listdir(shard)):
            with suppress(FileNotFoundError):
                yield shard / name, os.lstat(f"{shard}/{name}")


def _shrink(shard: Path, room: int) -> None:
    for path, status in sorted(_entries(shard), key=lambda entry: -entry[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
