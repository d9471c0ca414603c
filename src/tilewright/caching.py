"""In-memory caches: one with a bound, one in the object that it is about, and a property that is safe across a fork."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(dict[Key, Value]):
    """A dict that forgets its oldest entry to make room. A look-up does no bookkeeping, as it is on a call's path."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def put(self, key: Key, value: Value) -> Value:
        self[key] = value
        self._trim()
        return value

    def setdefault(self, key: Key, value: Value) -> Value:
        """Threads that race all get the same value."""
        kept = super().setdefault(key, value)
        self._trim()
        return kept

    def _trim(self) -> None:
        while len(self) > self.limit:
            with suppress(KeyError, RuntimeError):  # Another thread got there first.
                del self[next(iter(self))]


def kept_on_argument(compute: Callable[[Key], Value]) -> Callable[[Key], Value]:
    """Memoises a function of one immutable object in that object, so that the result lasts as long as it does."""
    name = f"{compute.__module__}.{compute.__name__}"

    @wraps(compute)
    def kept(argument: Key) -> Value:
        known: dict[str, Value] = argument.__dict__
        if name not in known:
            known[name] = compute(argument)
        return known[name]

    return kept


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Python 3.11's takes a lock for all instances, which a forked child may inherit held."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self.compute, self.name, self.__doc__ = compute, compute.__name__, compute.__doc__

        def __get__(self, instance: object, owner: object = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.name, self.compute(instance))
