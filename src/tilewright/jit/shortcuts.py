"""The quick way from a `@tw.jit` function's arguments to a kernel that an earlier call found.

Binding arguments to a signature takes many times as long as a small kernel. But calls that are spelled alike, with as
many positional arguments and the same keywords, bind alike. So a shortcut knows each argument by its position among the
call's values, and needs only two look-ups: by the compile-time values, and then by the tensors' `T.const` sizes.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tilewright.caching import BoundedCache
from tilewright.config import target_setting
from tilewright.frontend.captures import is_constant
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.eager import SizeSource
from tilewright.frontend.guards import Guards
from tilewright.frontend.reads import contents
from tilewright.jit.kernel import JITKernel
from tilewright.runtime.arrays import is_torch

Values = tuple[Any, ...]
Action = Callable[[Values], Any]
"""Does the rest of the call."""

_Place = tuple[int, int, bool]
"""A tensor's position among the values, an axis, and whether the size is its stride."""

MAX_KERNELS = 1024
"""For one function. Those that it forgets come back from the disk cache."""

_PLAIN = frozenset({int, bool, type(None)})


def cache_key(value: Any) -> Any:
    """Tells apart what Python calls equal but a kernel does not: 1, 1.0 and True, or 0.0 and -0.0.

    Other objects are keyed as they compare. What a trace may read inside them is for its guards to check.
    """
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is str or kind is dtype:
        return value
    match value:
        case float():
            return kind, struct.pack("d", value)
        case list() | tuple() | set() | frozenset():  # Equal sets may give their items in different orders.
            return kind, *map(cache_key, value)
        case dict():
            return kind, *map(cache_key, value.items())
        case slice():
            return kind, *map(cache_key, (value.start, value.stop, value.step))
        case np.generic():
            return value.dtype, value.tobytes()
        case Number():
            return kind, value, repr(value)
        case partial():
            return kind, *map(cache_key, (value.func, value.args, value.keywords))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, *(cache_key(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    if is_torch(value):
        raise TypeError("it is a tensor")
    hash(value)
    return kind, value


def is_all_in_key(value: object) -> bool:
    """Whether values with the same key are the same to a kernel, whatever happens to them."""
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(is_all_in_key, contents(value)))
    return is_constant(value)


class _Route(NamedTuple):
    guards: Guards
    guarded: Callable[[Values], Values]
    places: list[_Place]
    actions: BoundedCache[Hashable, Action]


class Shortcut:
    """Serves the calls that are spelled in one way. A call's values are its positional arguments, then its keywords'
    and then `defaults`.
    """

    def __init__(
        self, parameters: Mapping[str, Parameter], run_time: Collection[str], count: int, keywords: Collection[str]
    ) -> None:
        # What goes to `*args` or `**keywords` has no name, and is known at compile time.
        positional = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        by_keyword = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        given = [*(positional + [""] * count)[:count], *(name if name in by_keyword else "" for name in keywords)]
        defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if name not in given and parameter.default is not parameter.empty
            if name in run_time or type(parameter.default) not in (*_PLAIN, float, str, dtype)  # It may be mutable.
        }
        self._parameters, self._count, self._keywords = parameters, count, list(keywords)
        self._names, self.defaults = [*given, *defaults], tuple(defaults.values())
        self._compile_time = _picker([position for position, name in enumerate(self._names) if name not in run_time])
        self._routes = BoundedCache[Hashable, _Route](MAX_KERNELS)

    def find(self, values: Values) -> Action | None:
        try:
            guards, guarded, places, actions = self._routes[self._key(values)]
            return actions[_sizes(places, values)] if guards.hold(guarded(values)) else None
        except (LookupError, AttributeError, TypeError, RuntimeError):  # The long way explains what is wrong.
            return None

    def remember(
        self, values: Values, guards: Guards, sources: Collection[Sequence[SizeSource]], action: Action
    ) -> None:
        """Each size is read from the first of its sources that is given. The kernel checks the others."""
        places = []
        for candidates in sources:
            found = ((self._names.index(source.parameter), source.axis, source.is_stride) for source in candidates)
            places.append(next(place for place in found if values[place[0]] is not None))
        try:
            sizes = _sizes(places, values)
        except (AttributeError, TypeError):  # A DLPack array need not show its shape or strides.
            return
        route = self._routes.get(key := self._key(values))
        if route is None or route.guards is not guards or route.places != places:
            route = self._routes.put(
                key, _Route(guards, self._arguments(guards.names), places, BoundedCache(MAX_KERNELS))
            )
        route.actions.put(sizes, action)

    def _arguments(self, names: Sequence[str]) -> Callable[[Values], Values]:
        """Picks the arguments of some parameters from a call's values."""
        if all(name in self._names for name in names):
            return _picker([self._names.index(name) for name in names])
        return lambda values: tuple(self._argument(name, values) for name in names)

    def _argument(self, name: str, values: Values) -> object:
        if name in self._names:
            return values[self._names.index(name)]
        unnamed = [position for position, known in enumerate(self._names) if not known]
        if self._parameters[name].kind is Parameter.VAR_POSITIONAL:
            return tuple(values[position] for position in unnamed if position < self._count)
        return {self._keywords[at - self._count]: values[at] for at in unnamed if at >= self._count}

    def runner(self, kernel: JITKernel, *, has_result: bool) -> Action:
        inputs = _picker([self._names.index(param.name) for param in kernel._signature.inputs])
        call = kernel.__call__

        def run(values: Values) -> Any:
            result = call(*inputs(values))
            return result if has_result else None

        return run

    def _key(self, values: Values) -> Hashable:
        return target_setting(), *map(cache_key, self._compile_time(values))


def _sizes(places: list[_Place], values: Values) -> Hashable:
    sizes = []
    for position, axis, is_stride in places:
        tensor = values[position]
        if not is_stride:
            sizes.append(tensor.shape[axis])
        else:
            sizes.append(tensor.stride(axis) if is_torch(tensor) else tensor.strides[axis] // tensor.itemsize)
    return tuple(sizes)


def _picker(positions: Sequence[int]) -> Callable[[Values], Values]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
