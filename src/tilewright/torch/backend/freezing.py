"""Computes once whatever depends on a model's weights alone: scales of batch norms, casts, and packed operands.

The weights are inputs of the graph, which Dynamo shares among the models of one class. So the results are kept for
each set of weights, for as long as those live and do not change.
"""

from __future__ import annotations

import hashlib
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.torch.backend.rewrites import is_pure, with_aliases

_shared = weakref.WeakValueDictionary[bytes, Any]()
"""A model has a graph for each kind of call, and all of them use one packed copy of a weight."""
_frozen = WeakIdKeyDictionary()
"""A number for each weight. Its `id` and its address may pass to a later one."""
_buffers, _serials = WeakIdKeyDictionary(), count()
"""For each small buffer, a copy of it and a number for that value."""
_SMALL = 1 << 16


def frozen_nodes(graph: Any, weights: Sequence[Any]) -> set[Any]:
    """The weights and what follows from them. A result of the graph is the caller's to change, so it is made anew."""
    returned, frozen = with_aliases(graph.output_node().all_input_nodes), set(weights)
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if inputs and frozen.issuperset(inputs) and node not in returned and is_pure(node):
            frozen.add(node)
    return frozen


def _revision(weight: Any) -> object:
    """It changes with the weight's value. A buffer is looked at, since PyTorch does not count batch norm's updates."""
    if isinstance(weight, torch.nn.Parameter) or weight.numel() > _SMALL:
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version
    if (seen := _buffers.get(weight)) is None or not torch.equal(seen[0], weight):
        seen = _buffers[weight] = weight.detach().clone(), next(_serials)
    return seen[1]


def _count_fused_step(optimizer: Any, *_: object) -> None:
    """A fused optimiser does not count its changes either."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([weight for weight in group["params"] if weight in _frozen])


register_optimizer_step_post_hook(_count_fused_step)


@dataclass(eq=False)
class _Recipe:
    """A call, apart from the graph. With no function, it is the weight whose position is `args`."""

    function: Callable[..., Any] | None
    args: Any
    keywords: dict[str, Any] = field(default_factory=dict)

    def evaluate(self, weights: Sequence[Any], call: Callable[..., Any]) -> Any:
        @cache
        def value(recipe: _Recipe) -> Any:
            if recipe.function is None:
                return weights[recipe.args]
            args, keywords = torch.fx.node.map_aggregate(
                (recipe.args, recipe.keywords), lambda item: value(item) if isinstance(item, _Recipe) else item
            )
            return call(recipe.function, *args, **keywords)

        try:
            return value(self)
        finally:
            value.cache_clear()  # It refers to itself, and would hold the temporaries until a collection.


def _digest(*parts: object, **keywords: object) -> bytes:
    return hashlib.sha256(repr((parts, keywords)).encode()).digest()


class _Prepared(NamedTuple):
    state: list[object]
    values: list[Any]
    watchers: list[weakref.ref[Any]]


class Constants:
    """A function from the weights to the values that the graph takes in their place."""

    def __init__(self) -> None:
        self.weights: list[Any] = []
        """The graph's inputs that it takes."""
        self.wanted: list[_Recipe] = []
        self._recipes: dict[Any, _Recipe] = {}
        self._prepared: dict[tuple[int, ...], _Prepared] = {}

    def add(self, node: Any, *transforms: tuple[Any, ...]) -> int:
        """The position of a node's value among the results, after each `(function, *arguments)` is applied to it."""
        recipe = self._recipe(node)
        for function, *arguments in transforms:
            recipe = _Recipe(function, (recipe, *arguments))
        self.wanted.append(recipe)
        return len(self.wanted) - 1

    def _recipe(self, node: Any) -> _Recipe:
        if node not in self._recipes:
            if node.op == "placeholder":
                self._recipes[node] = _Recipe(None, len(self.weights))
                self.weights.append(node)
            else:
                self._recipes[node] = _Recipe(node.target, *torch.fx.map_arg((node.args, node.kwargs), self._recipe))
        return self._recipes[node]

    def __call__(self, *weights: Any) -> list[Any]:
        identity, known = tuple(map(id, weights)), self._prepared
        state = list(map(_revision, weights))
        if (prepared := known.get(identity)) is None or prepared.state != state:
            # A storage may end before its weight, and leave its address to the next one.
            owners = *weights, *(weight.untyped_storage() for weight in weights if torch._C._has_storage(weight))
            watchers = [weakref.ref(owner, lambda _: known.pop(identity, None)) for owner in owners]
            serials = (_frozen.setdefault(weight, next(_serials)) for weight in weights)
            revisions = list(zip(serials, state, strict=True))
            detached = [weight.detach() for weight in weights]  # A view would keep its weight alive.
            keys = [recipe.evaluate(revisions, _digest) for recipe in self.wanted]
            values = [_shared.get(key) for key in keys]
            known.pop(identity, None)
            prepared = None  # The values that have changed go before their new ones come.
            for position, (key, recipe) in enumerate(zip(keys, self.wanted, strict=True)):
                if values[position] is None:
                    values[position] = _shared[key] = recipe.evaluate(detached, operator.call)
            prepared = known[identity] = _Prepared(state, values, watchers)
        return prepared.values
