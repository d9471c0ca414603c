"""Lets a `score_mod` index the arrays that it can reach with run-time values, which the arrays themselves would refuse.

The function runs as a copy that sees its closure, globals and defaults through stand-ins, so nothing of the user's is
changed. An array's stand-in gives loads, and any other object's gives more stand-ins.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.captures import is_constant, is_platform
from tilewright.frontend.dtypes import element_type
from tilewright.frontend.functions import Macro
from tilewright.frontend.reads import held_by, wrapped
from tilewright.frontend.references import references
from tilewright.frontend.values import Value, as_index
from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Load
from tilewright.runtime.arrays import NamedLibrary, library_of

_MET_AN_ARRAY = ("are valid indices", "'Value' and 'Tensor'", "'Tensor' and 'Value'")
"""How NumPy and PyTorch refuse a run-time value."""


@cache
def _table(position: int, rank: int, dtype: str) -> Buffer:
    return Buffer(f"score_mod_array{position}", (build.ONE,) * rank, element_type(dtype), "global")


class StandIns:
    """Those of one trace."""

    def __init__(self) -> None:
        self.read: dict[int, tuple[Buffer, Any]] = {}
        """Each array that was read, with the table that stands for it, by its identity."""
        self._holders: dict[int, _Holder] = {}

    def call(self, function: Any, *args: Any) -> Any:
        try:
            return self.exposed(function)(*args)
        except (IndexError, TypeError) as error:
            if not any(sign in str(error) for sign in _MET_AN_ARRAY):
                raise
            problem = "`score_mod` uses an array that it reaches through a class, or in another way that is not traced"
            remedy = "Give the array a name outside the function, or reach it through an instance."
            raise CompileError(problem, remedy).with_traceback(error.__traceback__) from None

    def exposed(self, value: Any) -> Any:
        if isinstance(library_of(value), NamedLibrary):
            return _Array(self, value)[()]
        if isinstance(value, type | Enum) or is_constant(value) or is_platform(value):
            return value
        return self._holders.setdefault(id(value), _Holder(self, value))

    def load(self, array: Any, subscript: tuple[Any, ...]) -> Value:
        library = library_of(array)
        assert isinstance(library, NamedLibrary)
        shape, _, dtype = library.layout(array)
        table, _ = self.read.setdefault(id(array), (_table(len(self.read), len(shape), dtype), array))
        from_start = (n + at if isinstance(at, int) and at < 0 else at for at, n in zip(subscript, shape, strict=True))
        return Value(Load(table, tuple(as_index(at, "an index in `score_mod`") for at in from_start)))

    def callable(self, function: Any) -> Any:
        """The same function, seeing stand-ins for all that it holds."""
        match function:
            case FunctionType():
                return self._function(function)
            case Macro():
                return Macro(self.callable(wrapped(function)))
            case MethodType():
                return partial(self.callable(function.__func__), self.exposed(function.__self__))
            case partial():
                keywords = {name: self.exposed(value) for name, value in function.keywords.items()}
                return partial(self.exposed(function.func), *map(self.exposed, function.args), **keywords)
        method = getattr(function, "forward", None) or function.__call__  # A PyTorch module's, or any object's.
        return self.callable(method) if isinstance(method, MethodType) else function

    def _function(self, function: FunctionType) -> FunctionType:
        def changed(values: Mapping[Any, Any]) -> dict[Any, Any]:
            return {name: new for name, old in values.items() if (new := self.exposed(old)) is not old}

        space, cells, keywords = function.__globals__, function.__closure__ or (), function.__kwdefaults__ or {}
        names = changed({name: space[name] for name in references(function.__code__).globals if name in space})
        held = changed(dict(enumerate(map(held_by, cells))))
        closure = tuple(CellType(held[n]) if n in held else cell for n, cell in enumerate(cells))
        defaults = tuple(map(self.exposed, function.__defaults__ or ()))
        copy = FunctionType(function.__code__, space | names if names else space, None, defaults, closure)
        copy.__kwdefaults__, copy.__annotations__ = keywords | changed(keywords), function.__annotations__
        return copy


class _Array:
    """Stands for an array, of which the first indices may have been given."""

    __iter__ = None

    def __init__(self, stand_ins: StandIns, array: Any, leading: tuple[Any, ...] = ()) -> None:
        self._stand_ins, self._array, self._leading = stand_ins, array, leading
        self.shape = tuple(array.shape[len(leading) :])

    def __getitem__(self, subscript: Any) -> Any:
        indices = (*self._leading, *(subscript if isinstance(subscript, tuple) else (subscript,)))
        if len(indices) > self._array.ndim:
            raise CompileError(f"`score_mod` gives {len(indices)} indices to an array of rank {self._array.ndim}")
        if len(indices) < self._array.ndim:
            return _Array(self._stand_ins, self._array, indices)
        return self._stand_ins.load(self._array, indices)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`score_mod` can only index an array or read its `.shape`, not use `.{name}`")

    def __repr__(self) -> str:
        return f"an array of shape {self.shape}"


class _Holder:
    """Stands for a function, a container or any other object from which an array may be reached."""

    __slots__ = ("__stand_ins", "__value")

    def __init__(self, stand_ins: StandIns, value: Any) -> None:
        self.__stand_ins, self.__value = stand_ins, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sees the object."""
        return type(self.__value)

    def __getattr__(self, name: str) -> Any:
        return self.__stand_ins.exposed(getattr(self.__value, name))

    def __getitem__(self, key: Any) -> Any:
        return self.__stand_ins.exposed(self.__value[key])

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.__stand_ins.exposed(self.__stand_ins.callable(self.__value)(*args, **keywords))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__stand_ins.exposed, self.__value)

    def __len__(self) -> int:
        return len(self.__value)

    def __bool__(self) -> bool:
        return bool(self.__value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__value == (other.__value if type(other) is _Holder else other))

    def __hash__(self) -> int:
        return hash(self.__value)
