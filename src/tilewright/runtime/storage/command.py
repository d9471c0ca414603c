"""`tilewright cache`."""

from __future__ import annotations

from tilewright.runtime.storage import cache


def info() -> None:
    limit = cache.size_limit()
    print(f"Folder   {cache.folder()}")
    print(f"Entries  {_contents()}")
    print(f"Limit    {limit >> 20:,} MiB" if limit else "Limit    0: the cache is off")


def clear() -> None:
    contents = _contents()
    cache.clear()
    print(f"Removed from {cache.folder()}: {contents}")


def _contents() -> str:
    sizes = [status.st_size for _, status in cache.entries()]
    return f"{len(sizes):,}, taking {sum(sizes) / 2**20:,.1f} MiB"
