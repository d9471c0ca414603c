"""Whether a `@tw.jit` function would trace now as it did before: all that it can have read is as it was."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import is_dataclass
from functools import cache, partial
from operator import call, is_, is_not
from types import FunctionType
from typing import Any
from weakref import WeakSet

import numpy as np

from tilewright.frontend.captures import GEOMETRY, Captures, is_constant
from tilewright.frontend.reads import MISSING, Read, closure_of, is_same
from tilewright.frontend.references import references

_self_changing: WeakSet[Guards] = WeakSet()
"""Those whose traces changed something that they read."""


class Guards:
    """Watches what a function reads, and those of its compile-time arguments that a cache's key does not describe."""

    def __init__(self, function: FunctionType, arguments: Mapping[str, object], *, is_eager: bool) -> None:
        self._function, self._is_eager = function, is_eager
        self.names = list(arguments)
        self._own: set[Hashable] = set()
        """The places that its traces change, such as a counter or a value that is computed on first use."""
        self._tensors_read: dict[int, object] = {}
        self._take(arguments)

    def _take(self, arguments: Mapping[str, object]) -> None:
        captures, given = Captures(tensors_read=self._tensors_read), {name: arguments[name] for name in self.names}
        found = references(self._function.__code__, has_declarations=self._is_eager)
        captures.add(self._function, found, given, closure_of(self._function))
        self._expect(list(given.values()), captures.reads())

    def _expect(self, arguments: list[object], reads: list[Read]) -> None:
        """Most reads give the very object that they gave before, which is checked with no Python call for each."""
        readers, values, others = [], [], []
        for read in reads:
            if read.again() is read.value and (read.value is not MISSING or MISSING in read.keys):
                readers.append(partial(read.function, read.owner, *read.keys))
                values.append(read.value)
            else:
                others.append(read)
        self._state = arguments, reads, readers, values, others  # One store, as other threads may be checking.

    @property
    def reads(self) -> list[Read]:
        return self._state[1]

    def hold(self, arguments: Sequence[object]) -> bool:
        """`arguments` are those in `names`. They have the same keys as the first ones, but may be other objects."""
        known, reads, readers, values, others = self._state
        try:
            if not any(map(is_not, map(call, readers), values)) and (not known or all(map(is_, arguments, known))):
                if not others or not any(read.has_changed for read in others):
                    return True
        except Exception:  # Something is no longer there.
            pass
        return _replays(reads, known, arguments)

    @contextmanager
    def tracing(self, arguments: Mapping[str, object]) -> Iterator[None]:
        """What a trace changes does not count against it, nor against the others that change the same thing."""
        torch = sys.modules.get("torch")
        with _noting_tensors(torch)(self._tensors_read) if hasattr(torch, "overrides") else nullcontext():
            yield
        changed = {read.place: read.value for read in self.reads if read.has_changed}
        self._take(arguments)
        held = {id(read.owner) for read in self.reads}
        self._tensors_read = {key: tensor for key, tensor in self._tensors_read.items() if key in held}
        if changed:
            self._own.update(changed)
            _self_changing.add(self)
            for other in list(_self_changing):
                other._overlook(changed)

    def _overlook(self, before: Mapping[Hashable, object]) -> None:
        arguments, reads, *_ = self._state
        for read in reads:
            if read.place in self._own and read.place in before and is_same(read.value, before[read.place]):
                read.value = read.again()
        self._expect(arguments, reads)


@cache
def _noting_tensors(torch: Any) -> Any:
    """A mode that notes, by identity, each tensor that PyTorch is asked more of than its geometry."""

    class Noting(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, read: dict[int, object]) -> None:
            self.read = read

        def __torch_function__(self, function: Any, types: object, args: Any = (), keywords: Any = None) -> Any:
            named = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
            if getattr(named, "__name__", "") not in GEOMETRY:
                leaves = torch.utils._pytree.tree_leaves((args, keywords))
                self.read.update({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)})
            return function(*args, **(keywords or {}))

    return Noting


def _replays(reads: Sequence[Read], old_arguments: Sequence[object], arguments: Sequence[object]) -> bool:
    """Whether each read gives the same, where it is made in the object that has taken the place of its owner."""
    replacements: dict[int, object] = {}

    def is_replacement(old: object, new: object) -> bool:
        return (old is new or _may_stand_for(old, new)) and replacements.setdefault(id(old), new) is new

    return is_same(tuple(old_arguments), tuple(arguments), is_replacement) and all(
        is_same(read.value, read.again(replacements.get(id(read.owner), read.owner)), is_replacement) for read in reads
    )


def _may_stand_for(old: object, new: object) -> bool:
    """An object that compares by identity may have been told from others by it."""
    if isinstance(old, list | dict | set | deque | partial | np.ndarray) or is_dataclass(old):
        return not isinstance(old, type)
    with suppress(Exception):
        return not is_constant(old) and (old == new) is True
    return False
