"""A built-in's parameter types, to which a call converts its arguments as C does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.pointers import Pointer
from tilewright.frontend.values import as_value_or_vector, describe


@dataclass(frozen=True)
class Builtin:
    """`parameters` has a word for each: a dtype, "any" for an overloaded one, or "pointer". A `?` makes it optional."""

    parameters: str
    function: Callable[..., Any]

    def __call__(self, name: str, arguments: Sequence[object]) -> Any:
        kinds = self.parameters.replace("?", "").split()
        counts = range(len(kinds) - self.parameters.count("?"), len(kinds) + 1)
        if len(arguments) not in counts:
            wanted = " or ".join(map(str, counts))
            raise CompileError(f"`{name}` takes {wanted} argument{'s' * (wanted != '1')}, not {len(arguments)}")
        return self.function(*(_passed(name, *pair) for pair in zip(kinds, arguments, strict=False)))


def _passed(name: str, kind: str, argument: object) -> Any:
    if kind != "pointer":
        return as_value_or_vector(argument) if kind == "any" else dtype(kind)(argument)
    if not isinstance(argument, Pointer):
        raise CompileError(f"`{name}` takes a pointer, not {describe(argument)}", "Give T.address_of(x[i]).")
    return argument.element().place()
