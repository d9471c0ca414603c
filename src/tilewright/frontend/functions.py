"""`@T.prim_func` and `@T.macro`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NoReturn

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Variable
from tilewright.frontend.control import Frame
from tilewright.frontend.finishing import finish
from tilewright.frontend.names import current_value
from tilewright.frontend.parameters import Ref, make_parameter
from tilewright.frontend.side_effects import Memos, allowing_memos
from tilewright.frontend.source import Source
from tilewright.frontend.tracer import tracer, tracing
from tilewright.frontend.values import describe
from tilewright.ir.encoding import decode, encode
from tilewright.ir.printer import format_function
from tilewright.ir.statements import Function


@dataclass(frozen=True, repr=False)
class PrimFunc:
    """A traced kernel, ready for `tw.compile`. `outputs` are the positions of an eager function's `T.empty` tensors."""

    function: Function
    outputs: tuple[int, ...] = ()

    def script(self) -> str:
        """The program as text."""
        return format_function(self.function)

    __repr__ = script

    def show(self) -> None:
        print(self.script())

    def is_same(self, other: PrimFunc) -> bool:
        """Whether two traces gave one program."""
        return self.outputs == other.outputs and encode(self.function)[0] == encode(other.function)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _decoded, (encode(self.function)[0], self.outputs)

    def __call__(self, *_: object) -> NoReturn:
        raise CompileError(f"`{self.function.name}` is not compiled", "Pass it to tw.compile, and call the result.")


def _decoded(document: dict[str, Any], outputs: tuple[int, ...]) -> PrimFunc:
    return PrimFunc(decode(document)[0], outputs)


def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Trace a kernel now. Each parameter is annotated with a tensor type or, for a scalar, a dtype."""
    source = Source(function)

    def trace(memos: Memos) -> PrimFunc:
        with tracing(source.location, memos) as active:
            made = [make_parameter(name, source.annotation(name)) for name in source.signature.parameters]
            if Frame(source).run(value for _, value in made) is not None:
                raise CompileError("a @T.prim_func returns nothing", "Write to a parameter, and name it in `out_idx`.")
            return PrimFunc(finish(active, source, [param for param, _ in made]))

    return allowing_memos(trace, PrimFunc.is_same)


class Macro:
    """A function that is traced inline at each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Source(function)
        update_wrapper(self, function)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __call__(self, *args: object, **keywords: object) -> Any:
        if tracer().inside("lazy"):
            raise CompileError(
                "a macro cannot be called in the lazy part of a run-time `and`, `or` or conditional",
                "Call it beforehand, or use an `if` statement.",
            )
        try:
            bound = self._source.signature.bind(*args, **keywords)
        except TypeError as error:
            raise CompileError(f"the macro `{self._source.function.__name__}`: {error}") from None
        bound.apply_defaults()
        values = [self._passed(name, value) for name, value in bound.arguments.items()]
        with tracer().calling_macro():
            return Frame(self._source).run(values)

    def _passed(self, name: str, value: object) -> object:
        annotation = self._source.signature.parameters[name].annotation
        if annotation is not Ref and not (isinstance(annotation, str) and annotation.rpartition(".")[2] == "Ref"):
            return current_value(value)
        if not isinstance(value, Element):
            raise CompileError(f"the T.Ref parameter `{name}` needs a T.alloc_var or an element, not {describe(value)}")
        return Variable(value.whole, tracer().freeze(*value.place().indices))


def macro(function: Callable[..., Any] | None = None) -> Any:
    """Make a function traceable inside kernels. Buffers pass by reference, and scalars by value unless `T.Ref`."""
    return macro if function is None else Macro(function)
