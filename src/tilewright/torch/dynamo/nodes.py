"""Records a call as a custom operator that is made for it.

The operator takes the call's tensors and symbolic numbers, and holds the rest. PyTorch's disk caches know an operator
by its name alone, so the name has a digest of all that decides its schema and its results' shapes.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.config import __version__
from tilewright.jit.shortcuts import cache_key
from tilewright.torch.dynamo.tracer import Tracer, Variable, example, is_variable
from tilewright.torch.operators import as_returned, refuse_gradients, schema_of

_PASSED = (torch.Tensor, torch.SymInt, torch.SymFloat)
_library = torch.library.Library("tilewright_calls", "DEF")
_operators: defaultdict[str, dict[Hashable, Any]] = defaultdict(dict)
"""By the digest, and then by whatever else tells two callees apart."""


@dataclass(frozen=True)
class Callee:
    """`run` and `infer` take a list of all the arguments, and give a list of the new tensors."""

    name: str
    description: str
    """The same in every process, and different for callees that may give other shapes or dtypes."""
    identity: Hashable
    """Callees with one description and identity do the same."""
    run: Callable[[list[Any]], Sequence[Any]]
    infer: Callable[[list[Any]], Sequence[Any]]


def value_of(tracer: Tracer, argument: Any) -> Any:
    """A fake tensor, a symbolic number or a constant, for a variable or a constant."""
    if not is_variable(argument):
        return argument
    return found if isinstance(found := example(argument), _PASSED) else tracer.constant(argument)


def record(tracer: Tracer, callee: Callee, arguments: Sequence[Any], written: Collection[int]) -> list[Variable]:
    """Gives the results. `written` has the positions of the tensors that are changed in place."""
    values = [value_of(tracer, argument) for argument in arguments]
    result_count = len(callee.infer(values))  # It raises for bad arguments.
    positions = [n for n, value in enumerate(values) if isinstance(value, _PASSED)]
    floats = [n for n in positions if isinstance(values[n], torch.SymFloat)]
    template = [None if n in positions else value for n, value in enumerate(values)]
    kinds = ["SymInt" if isinstance(values[n], torch.SymInt) else "Tensor" for n in positions]
    schema = schema_of(kinds, [at for at, n in enumerate(positions) if n in written], result_count)

    numbers = [value for value in template if isinstance(value, int | float)]
    text = repr((__version__, callee.description, schema, positions, floats, numbers))
    alike = _operators[digest := hashlib.sha256(text.encode()).hexdigest()[:16]]
    if (key := (callee.identity, cache_key(template))) not in alike:
        name = f"{re.sub(r'[^A-Za-z0-9]', '_', callee.name)}_{digest}_{len(alike)}"
        alike[key] = _define(name, schema, callee, template, positions, floats)

    passed = [tracer.call(_as_tensor, arguments[n]) if n in floats else arguments[n] for n in positions]
    results = tracer.call(alike[key], *passed)
    return [results] if result_count == 1 else tracer.items(results) if result_count else []


def _as_tensor(number: float) -> Any:
    """Given to an operator as a float, each new value would compile the graph again."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _define(
    name: str, schema: str, callee: Callee, template: list[Any], positions: list[int], floats: list[int]
) -> Any:
    def completed(args: Sequence[Any]) -> list[Any]:
        values = template.copy()
        for position, arg in zip(positions, args, strict=True):
            values[position] = arg
        return values

    def run(*args: Any) -> Any:
        values = completed(args)
        for position in floats:
            values[position] = values[position].item()
        return as_returned(callee.run(values))

    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, run, "CompositeExplicitAutograd")
    overload = getattr(torch.ops.tilewright_calls, name).default
    torch.library.register_fake(overload, lambda *args: as_returned(callee.infer(completed(args))), lib=_library)
    refuse_gradients(_library, overload, callee.name)
    if not overload._schema.returns and not overload._schema.is_mutable:  # It can only print or assert.
        torch.fx.node.has_side_effect(overload)
    return overload
