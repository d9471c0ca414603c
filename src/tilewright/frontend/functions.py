"""`@T.prim_func`, `tw.build` and `@T.macro`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from itertools import starmap
from typing import Any, NoReturn, Self, overload

from tilewright.dynamo import in_graph
from tilewright.errors import CompileError, Location
from tilewright.frontend.buffers import Element, Variable, WholeBuffer
from tilewright.frontend.control import Frame
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.finishing import finish
from tilewright.frontend.names import current_value
from tilewright.frontend.parameters import Ref, make_parameters
from tilewright.frontend.side_effects import Memos, allowing_memos
from tilewright.frontend.source import Source
from tilewright.frontend.tracer import tracer, tracing
from tilewright.frontend.values import describe
from tilewright.ir.encoding import decode, encode
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.printer import format_function
from tilewright.ir.statements import Function

_NAME = "global_symbol"
"""The attribute that is the function's name."""
_OF_TVMS_IR = ("body", "specialize", "struct_info", "struct_info_", "with_body")


@dataclass(frozen=True)
class Parameter:
    """A tensor's has the dtype "handle", and is its key in the `buffer_map`."""

    name: str
    dtype: str

    @classmethod
    def of(cls, param: Buffer | Var) -> Parameter:
        if isinstance(param, Buffer):
            return cls(f"{param.name}_handle", "handle")
        return cls(param.name, dtype(param.dtype))


class Attributes(dict[str, Any]):
    """Its keys can be read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the function has no attribute {name!r}")
        return self[name]


@dataclass(frozen=True, repr=False)
class PrimFunc:
    """A traced kernel, ready for `tw.compile`. `outputs` are the positions of an eager function's `T.empty` tensors."""

    function: Function
    outputs: tuple[int, ...] = ()
    orig_func: Callable[..., Any] | None = field(default=None, compare=False)
    """What was traced, if that was in this process."""
    _attributes: Mapping[str, Any] = field(default_factory=dict, compare=False)

    ret_type = None

    def __new__(cls, function: object = None, *args: object, **keywords: object) -> Self:
        if not isinstance(function, Function):
            raise CompileError("a `PrimFunc` cannot be made from its parts", "Decorate a function with @T.prim_func.")
        return super().__new__(cls)

    @property
    def params(self) -> tuple[Parameter, ...]:
        return tuple(map(Parameter.of, self.function.params))

    @property
    def buffer_map(self) -> dict[Parameter, WholeBuffer]:
        return {Parameter.of(param): WholeBuffer(param) for param in self.function.params if isinstance(param, Buffer)}

    @property
    def span(self) -> Location | None:
        return self.function.location

    @property
    def attrs(self) -> Attributes:
        """The function's name is "global_symbol". The others are kept for whoever reads them."""
        return Attributes({_NAME: self.function.name, **self._attributes})

    def with_attrs(self, attr_map: Mapping[str, Any]) -> PrimFunc:
        attributes = {**self.attrs, **attr_map}
        if not isinstance(name := attributes.pop(_NAME), str) or not name.isidentifier():
            raise CompileError(f"a function's name must be an identifier, not {name!r}")
        return replace(self, function=replace(self.function, name=name), _attributes=attributes)

    def with_attr(self, attr_key_or_dict: str | Mapping[str, Any], attr_value: object = None) -> PrimFunc:
        given = attr_key_or_dict
        return self.with_attrs({given: attr_value} if isinstance(given, str) else given)

    def without_attr(self, attr_key: str) -> PrimFunc:
        """A function always keeps a name."""
        return replace(self, _attributes={key: value for key, value in self._attributes.items() if key != attr_key})

    def __getattr__(self, name: str) -> NoReturn:
        if name in _OF_TVMS_IR:
            raise CompileError(
                f"`PrimFunc.{name}` is not supported: it works on TVM's IR, which Tilewright does not use",
                "Read the program with `.script()`, and change it by tracing it again with other arguments.",
            )
        raise AttributeError(f"a @T.prim_func has no attribute {name!r}")

    def script(self, **printing: object) -> str:
        """The program as text. The keywords are hints."""
        return format_function(self.function)

    __repr__ = script

    def show(self, style: object = None, black_format: object = None, **printing: object) -> None:
        print(self.script())

    def same_as(self, other: object) -> bool:
        return self is other

    is_ = same_as

    @property
    def id_(self) -> int:
        return id(self)

    def is_same(self, other: PrimFunc) -> bool:
        """Whether two traces gave one program."""
        return self.outputs == other.outputs and encode(self.function)[0] == encode(other.function)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _decoded, (encode(self.function)[0], self.outputs)

    def __call__(self, *_: object) -> NoReturn:
        raise CompileError(f"`{self.function.name}` is not compiled", "Pass it to tw.compile, and call the result.")


def _decoded(document: dict[str, Any], outputs: tuple[int, ...]) -> PrimFunc:
    return PrimFunc(decode(document)[0], outputs)


@overload
def prim_func(func: Callable[..., Any], *, eager_jit: bool = False) -> PrimFunc: ...
@overload
def prim_func(func: None = None, *, eager_jit: bool = False) -> Callable[[Callable[..., Any]], PrimFunc]: ...
@in_graph("building")
def prim_func(func: Callable[..., Any] | None = None, *, eager_jit: bool = False) -> Any:
    """Trace a kernel now. Each parameter is annotated with a tensor type or, for a scalar, a dtype.

    A dict of those by name stands for that many parameters, and the body gets a dict of them.
    """
    if eager_jit:
        raise CompileError("@T.prim_func cannot take `eager_jit`", "Decorate an eager function with @tw.jit.")
    if func is None:
        return prim_func
    source = Source(func)

    def annotations() -> dict[str, object]:
        return {name: source.annotation(name) for name in source.signature.parameters}

    traced = _traced(func.__name__, source.location, annotations, lambda *values: Frame(source).run(values))
    return replace(traced, orig_func=func)


def build(name: str, parameters: Mapping[str, object], body: Callable[..., object]) -> PrimFunc:
    """A program with no source text. `body` is plain Python, and is given a value for each of `parameters`.

    Those are annotations by name. Its run-time loops and branches are `with` statements: `with T.Parallel(n) as i`.
    """
    if not isinstance(parameters, Mapping) or not callable(body):
        raise CompileError("tw.build takes a name, a dict of the parameters' types, and a function")
    for word in (name, *parameters):
        if not isinstance(word, str) or not word.isidentifier():
            raise CompileError(f"a function's or a parameter's name must be an identifier, not {word!r}")
    caller = sys._getframe(1)
    return _traced(name, Location(caller.f_code.co_filename, caller.f_lineno, name), lambda: parameters, body)


def _traced(
    name: str, location: Location, annotations: Callable[[], Mapping[str, object]], body: Callable[..., object]
) -> PrimFunc:
    def trace(memos: Memos) -> PrimFunc:
        with tracing(location, memos) as active:
            made = list(starmap(make_parameters, annotations().items()))
            if body(*(value for _, value in made)) is not None:
                raise CompileError("a @T.prim_func returns nothing", "Write to a parameter, and name it in `out_idx`.")
            return PrimFunc(finish(active, name, location, [param for params, _ in made for param in params]))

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
        return Variable(value.whole, tracer().freeze(*value.place().origin))


def macro(func: Callable[..., Any] | None = None) -> Any:
    """Make a function traceable inside kernels. Buffers pass by reference, and scalars by value unless `T.Ref`."""
    return macro if func is None else Macro(func)
