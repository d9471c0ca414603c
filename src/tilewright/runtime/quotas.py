"""A container's share of the processors, as Linux's control groups limit it, in either of their versions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """In whole processors, rounded up. Each group above the process's own limits it too."""
    shares = []
    for group in _groups(process):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is written "max" in version 2, and -1 in version 1.
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                if quota > 0 and period > 0:
                    shares.append(math.ceil(quota / period))
    return min(shares, default=None)


def _groups(process: Path) -> Iterator[Path]:
    try:
        memberships, mounts = (
            (process / name).read_text(errors="surrogateescape").splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in mounts:
        place, _, system = (part.split(" ") for part in mount.partition(" - "))
        if system[0] in paths and (system[0] == "cgroup2" or "cpu" in system[-1].split(",")):
            # A container may be shown only its own part of the tree.
            root, mounted_at, own = place[3], Path(place[4]), paths[system[0]]
            inner = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
            yield from (mounted_at / level for level in (inner, *inner.parents))
