"""Loops in which a fixed number of blocks share out a larger set of tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.loops import GeneratedLoop, Loop, SerialLoop, current_grid, only_if
from tilewright.frontend.names import snapshot
from tilewright.frontend.values import as_integer
from tilewright.language import scalars
from tilewright.language.loops import stage_count
from tilewright.language.memory import alloc_var


def Persistent(
    domain: Sequence[Any],
    wave_size: Any,
    index: Any,
    group_size: Any = 8,
    num_stages: int = 0,
    annotations: object = None,
) -> Loop:
    """Worker `index` of `wave_size` gets every `wave_size`-th point of `domain`, in groups along the last axis."""
    if not isinstance(domain, Sequence) or not domain:
        raise CompileError("T.Persistent takes a list of extents")
    *leading, last = domain
    stages = stage_count(num_stages) or None
    group = scalars.max(scalars.min(group_size, last), 1)
    padded = [scalars.ceildiv(last, group), *leading, group]

    def trace() -> Iterator[Any]:
        for ticket in SerialLoop(index, math.prod(padded), wave_size, stages).trace():
            which, *coordinates, within = scalars.index_to_coordinates(ticket, padded)
            coordinates.append(which * group + within)
            with only_if((coordinates[-1] < last).expr):
                yield coordinates if leading else coordinates[0]

    return GeneratedLoop(trace)


class PersistentTileScheduler:
    """`T.Persistent` over two axes as an object: `init(worker)`, then `while valid(): ...; next_tile()`.

    Tiles go down the first axis (the second, unless `column_major`) in strips `swizzle_size` wide. Without
    `num_workers`, every block of the grid is a worker.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        if cluster_size != 1:
            raise CompileError("T.PersistentTileScheduler's `cluster_size` is vendor-specific, and not supported")
        for count in (num_m_tiles, num_n_tiles, swizzle_size, 1 if num_workers is None else num_workers):
            as_integer(count, "each of T.PersistentTileScheduler's counts")
        self._extents = (num_m_tiles, num_n_tiles) if column_major else (num_n_tiles, num_m_tiles)
        self._workers = math.prod(current_grid().blocks) if num_workers is None else num_workers  # type: ignore[arg-type]
        self._strip, self._column_major = swizzle_size, column_major
        self._ticket, self._turn, self._m, self._n = (alloc_var("int32") for _ in range(4))

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The position of the tile with this number."""
        down, across = self._extents
        start, within = tile_id // (down * self._strip) * self._strip, tile_id % (down * self._strip)
        width = scalars.max(scalars.min(across - start, self._strip), 1)
        return (within // width, start + within % width)[:: 1 if self._column_major else -1]

    def update_current_idx(self, linear_idx: Any) -> None:
        for variable, value in zip((self._m, self._n), self.coord(snapshot(linear_idx)), strict=True):
            variable.store(value)

    def init(self, worker_id: Any) -> None:
        self._ticket.store(worker_id)
        self._turn.store(0)
        self.update_current_idx(self.linear_idx)

    def valid(self) -> Any:
        return self._ticket < math.prod(self._extents)

    def next_tile(self) -> None:
        self._ticket += self._workers
        self._turn += 1
        self.update_current_idx(self.linear_idx)

    @property
    def m_idx(self) -> Any:
        return self._m.current()

    @property
    def n_idx(self) -> Any:
        return self._n.current()

    @property
    def linear_idx(self) -> Any:
        return self._ticket.current()

    @property
    def current_iter(self) -> Any:
        return self._turn.current()
