"""`tilewright cache`."""

from __future__ import annotations

from tilewright.runtime.cache import disk


def info() -> None:
    limit = disk.size_limit()
    print(f"Folder   {disk.folder()}")
    print(f"Entries  {_contents()}")
    print(f"Limit    {limit >> 20:,} MiB" if limit else "Limit    0: the cache is off")


def clear() -> None:
    contents = _contents()
    disk.clear()
    print(f"Removed from {disk.folder()}: {contents}")


def _contents() -> str:
    sizes = [status.st_size for _, status in disk.entries()]
    return f"{len(sizes):,}, taking {sum(sizes) / 2**20:,.1f} MiB"
