"""Traces a `score_mod` that Dynamo holds. It may be a closure over tensors and sizes that exist only in the graph.

The function runs as a copy that sees all that it holds through Dynamo, which thereby guards whatever was read.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any

import torch

from tilewright.errors import ArgumentError, Error
from tilewright.frontend.captures import is_constant, is_platform
from tilewright.frontend.functions import Macro
from tilewright.frontend.reads import MISSING
from tilewright.frontend.values import Value
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.expressions import Var
from tilewright.ops.score_mod import TracedScoreMod, traced_with
from tilewright.ops.stand_ins import StandIns
from tilewright.torch.dynamo.tracer import Tracer, Variable, example, is_variable


def trace_score_mod(tracer: Tracer, score_mod: Variable) -> Variable:
    """As `ops.score_mod.traced`."""
    if score_mod.python_type() is TracedScoreMod:
        return score_mod
    if not tracer.constant(tracer.call(callable, score_mod)):
        raise ArgumentError(f"`score_mod`: expected a function, got a {score_mod.python_type().__name__}")
    with suppress(Error, TypeError):  # Python may need the value of a symbolic number.
        return _GraphStandIns(tracer, keeps_symbols=True).traced(score_mod)
    return _GraphStandIns(tracer, keeps_symbols=False).traced(score_mod)


@cache
def _symbol(position: int, dtype: DType) -> Var:
    return Var(f"score_mod_symbol{position}", dtype)


class _GraphStandIns(StandIns):
    def __init__(self, tracer: Tracer, *, keeps_symbols: bool) -> None:
        super().__init__()
        self.tracer, self._keeps_symbols = tracer, keeps_symbols
        self._tensors: dict[int, Variable] = {}
        """By the identity of the array that stands for each."""
        self._symbols: dict[Var, Variable] = {}

    def traced(self, score_mod: Variable) -> Variable:
        code = score_mod.get_code() if hasattr(score_mod, "get_code") else trace_score_mod.__code__
        mod = traced_with(self, score_mod, code)
        symbols = {var: variable for var, variable in self._symbols.items() if var in mod.formula.expr.variables}
        formula = self.tracer.held(mod.formula._replace(numbers=(*mod.formula.numbers, *symbols)))
        tables = tuple(self._tensors[id(table)] for table in mod.tables)
        return self.tracer.call(self.tracer.held(TracedScoreMod), formula, tables, (*mod.numbers, *symbols.values()))

    def exposed(self, value: Any) -> Any:
        if not is_variable(value):
            return value
        variable, found = value.realize(), example(value)
        if isinstance(found, torch.Tensor):
            if not self._keeps_symbols:
                found = torch.empty([int(size) for size in found.shape], dtype=found.dtype, device="meta")
            self._tensors[id(found)] = variable
            return super().exposed(found)
        if self._keeps_symbols and isinstance(found, torch.SymInt | torch.SymFloat):
            self._symbols[var := _symbol(len(self._symbols), INT32 if type(found) is torch.SymInt else FLOAT32)] = value
            return Value(var)
        if found is not None:
            return self.tracer.constant(variable)
        known = MISSING if issubclass(variable.python_type(), tuple) else self.tracer.peek(variable)
        if known is not MISSING and (is_constant(known) or is_platform(known) or isinstance(known, Enum)):
            return self.tracer.constant(variable)
        return _Held(self, variable)


class _Held:
    """Stands for a function, a container or any other object. Whatever is done to it, Dynamo does."""

    __slots__ = ("__stand_ins", "__variable")

    def __init__(self, stand_ins: _GraphStandIns, variable: Variable) -> None:
        self.__stand_ins, self.__variable = stand_ins, variable

    def __apply(self, function: Any, *args: Any) -> Variable:
        return self.__stand_ins.tracer.call(function, self.__variable, *args)

    def __constant(self, function: Any, *args: Any) -> Any:
        return self.__stand_ins.tracer.constant(self.__apply(function, *args))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` sees the object."""
        return self.__variable.python_type()

    def __getattr__(self, name: str) -> Any:
        if not self.__constant(hasattr, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return self.__stand_ins.exposed(self.__apply(getattr, name))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Value):
            raise TypeError(f"a {self.__class__.__name__} cannot be indexed by a run-time value")
        return self.__stand_ins.exposed(self.__apply(operator.getitem, key))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        tracer, exposed = self.__stand_ins.tracer, self.__stand_ins.exposed
        if self.__class__ is Macro:
            function = Macro(tracer.function(self.__apply(getattr, "__wrapped__").realize(), exposed))
        elif not (function := tracer.function(self.__variable, exposed)):
            is_module = issubclass(self.__class__, torch.nn.Module)
            method = self.__apply(getattr, "forward" if is_module else "__call__").realize()
            if not (function := tracer.function(method, exposed)):  # It is built in, as a dict's `get` is.
                return exposed(tracer.call(self.__variable, *args, **keywords))
        return function(*args, **keywords)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__stand_ins.exposed, self.__stand_ins.tracer.items(self.__apply(list)))

    def __len__(self) -> int:
        return int(self.__constant(len))

    def __bool__(self) -> bool:
        return bool(self.__constant(bool))

    def __eq__(self, other: object) -> bool:
        return bool(self.__constant(operator.eq, other.__variable if type(other) is _Held else other))
