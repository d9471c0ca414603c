"""Attaches a cache policy that the kernel's author asked for to the statements that one call records."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.frontend.buffers import Element, Slice, WholeBuffer
from tilewright.frontend.tracer import tracer
from tilewright.ir.expressions import CacheOperator, CachePolicy
from tilewright.ir.schedule import CACHE_CHOICES, one_of
from tilewright.ir.statements import Region
from tilewright.ir.traversal import rewrite_statements
from tilewright.passes.cache_policy import with_policies

_EVICTION: dict[str, CacheOperator | None] = {"evict_normal": None, "evict_first": "cs", "evict_last": "ca"}


@contextmanager
def caching(name: str, cache: object, eviction_policy: object, *operands: object) -> Iterator[None]:
    """The policy goes on the accesses to `operands`, and not on the loads that index them."""
    evicting = None
    if eviction_policy is not None:
        evicting = _EVICTION[one_of(f"{name}: `eviction_policy`", eviction_policy, tuple(_EVICTION))]
    chosen = "auto" if cache is None else one_of(f"{name}: `cache`", cache, CACHE_CHOICES)
    operator = evicting if chosen == "auto" else chosen
    if operator is None:
        yield
        return
    statements = tracer().scopes[-1].statements
    start, policy = len(statements), CachePolicy(operator)
    yield
    hinted = {side.whole.storage for side in operands if isinstance(side, WholeBuffer | Slice | Element)}

    def choose(region: Region, writes: bool) -> CachePolicy | None:
        return policy if region.buffer in hinted else region.cache

    statements[start:] = rewrite_statements(statements[start:], lambda stmt: [with_policies(stmt, choose)])
