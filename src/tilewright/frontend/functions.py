"""`@T.prim_func` and `@T.macro`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Variable
from tilewright.frontend.control import Frame
from tilewright.frontend.names import current_value, snapshot
from tilewright.frontend.parameters import Ref, make_parameter
from tilewright.frontend.races import privatize_variables
from tilewright.frontend.source import Source
from tilewright.frontend.tracer import Tracer, tracer, tracing
from tilewright.frontend.values import describe
from tilewright.ir.affine import atom_order
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.printer import format_function
from tilewright.ir.statements import Function
from tilewright.ir.traversal import substitute
from tilewright.ir.verifier import verify


@dataclass(frozen=True, repr=False)
class PrimFunc:
    """A traced kernel, ready for `tw.compile`. `outputs` are the positions of an eager function's `T.empty` tensors."""

    function: Function
    outputs: tuple[int, ...] = ()

    def script(self) -> str:
        """The program as text."""
        return format_function(self.function)

    __repr__ = script

    def __call__(self, *_: object) -> NoReturn:
        raise CompileError(f"`{self.function.name}` is not compiled", "Pass it to tw.compile, and call the result.")


def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Trace a kernel now. Each parameter is annotated with a tensor type or, for a scalar, a dtype."""
    source = Source(function)
    with tracing(source.location) as active:
        made = [make_parameter(name, source.annotation(name)) for name in source.signature.parameters]
        if source.rewritten()(Frame(), *(value for _, value in made)) is not None:
            raise CompileError("a @T.prim_func returns nothing", "Write to a parameter, and name it in `out_idx`.")
        return PrimFunc(finish(active, source, [param for param, _ in made]))


def finish(active: Tracer, source: Source, params: Sequence[Buffer | Var]) -> Function:
    """Turn a completed trace into a verified function."""
    body = active.close(active.scopes[0])
    tensors = [param for param in params if isinstance(param, Buffer)]
    extents = (extent for tensor in tensors for extent in (*tensor.shape, *(tensor.strides or ())))
    sizes = {var for extent in extents for var in extent.variables}.difference(params)
    annotated = {buffer: replace(buffer, safe_value=value) for buffer, value in active.safe_values.items()}
    function = Function(
        source.function.__name__,
        tuple(annotated.get(param, param) if isinstance(param, Buffer) else param for param in params),
        tuple(sorted(sizes, key=atom_order)),
        privatize_variables(substitute(body, {}, annotated) if annotated else body),
        source.location,
    )
    verify(function)
    return function


class Macro:
    """A function that is traced inline at each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Source(function)
        functools.update_wrapper(self, function)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: object, **keywords: object) -> Any:
        if tracer().lazy_depth:
            raise CompileError(
                "a macro cannot be called in the lazy part of a run-time `and`, `or` or conditional",
                "Call it beforehand, or use an `if` statement.",
            )
        bound = self._source.signature.bind(*args, **keywords)
        bound.apply_defaults()
        values = [self._passed(name, value) for name, value in bound.arguments.items()]
        return self._source.rewritten()(Frame(), *values)

    def _passed(self, name: str, value: object) -> object:
        annotation = self._source.signature.parameters[name].annotation
        if annotation is not Ref and not (isinstance(annotation, str) and annotation.rpartition(".")[2] == "Ref"):
            return snapshot(current_value(value), name)
        if not isinstance(value, Element):
            raise CompileError(f"the T.Ref parameter `{name}` needs a T.alloc_var or an element, not {describe(value)}")
        return Variable(value.buffer, tracer().freeze(*value.indices))


def macro(function: Callable[..., Any] | None = None) -> Any:
    """Make a function traceable inside kernels. Buffers pass by reference, and scalars by value unless `T.Ref`."""
    return macro if function is None else Macro(function)
