"""A fused kernel as a value that names no tensor, so that like layers give equal ones, and its tile program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.frontend.functions import PrimFunc, build
from tilewright.ops.operands import Parameter
from tilewright.torch.backend.fusion import Fusion
from tilewright.torch.backend.indexing import ZERO, Axis, Index, Size, hint, is_row_major
from tilewright.torch.backend.loops import Loops, unravel
from tilewright.torch.backend.products import ProductLaunch, only_where
from tilewright.torch.backend.tensors import Apply, Constant, Load, Position, Product, Step, View


class Access(NamedTuple):
    parameter: int
    at: tuple[Index, ...]


@dataclass(frozen=True)
class Epilogue:
    """A product's launch, whose operands are the first two parameters. Each of its coordinates spans some axes."""

    launch: ProductLaunch
    coordinates: tuple[tuple[Axis, ...], ...]
    sizes: tuple[int | str, ...]

    def __call__(self, body: Body) -> None:
        extents = [[body.size(axis.extent) for axis in axes] for axes in self.coordinates]

        def finish(total: Any, *position: Any) -> None:
            at: dict[Axis, Any] = {}
            for axes, sizes, index in zip(self.coordinates, extents, position, strict=True):
                at |= zip(axes, unravel(index, sizes), strict=True)
            # A store is dropped past the end of any axis, but a coordinate of one element has none.
            with only_where([index < 1 for axes, index in zip(self.coordinates, position, strict=True) if not axes]):
                body.element(at, lambda n: total if isinstance(body.program.steps[n], Product) else None).store(
                    body.program.stores
                )

        left, right, *_ = body.tensors
        self.launch(left, right, list(map(math.prod, extents)), list(map(body.size, self.sizes)), finish)


@dataclass(frozen=True)
class Program:
    """A size that changes between calls is a name. `scalars` are those that no parameter's shape or strides give."""

    name: str
    parameters: tuple[Parameter, ...]
    scalars: tuple[str, ...]
    steps: tuple[Any, ...]
    stores: tuple[tuple[Access, int], ...]
    launch: Loops | Epilogue

    def traced(self) -> PrimFunc:
        def types() -> Iterator[tuple[str, Any]]:
            yield from ((f"tensor{number}", parameter.type) for number, parameter in enumerate(self.parameters))
            yield from ((name, T.int64) for name in self.scalars)

        def body(*values: Any) -> None:
            T.annotate_independent_blocks()  # Its results are new, so a misaligned weight need not make it serial.
            self.launch(Body(self, values))

        return build(self.name, dict(types()), body)


class Call(NamedTuple):
    program: Program
    views: list[View]
    scalars: list[Size]


def describe(fusion: Fusion) -> Call:
    names: dict[Size, str] = {}
    numbers: dict[Axis, int] = {}
    views: list[View] = []

    def size(value: Size) -> int | str:
        return value if type(value) is int else names.setdefault(value, f"n{len(names)}")

    def axis(old: Axis) -> Axis:
        return Axis(numbers.setdefault(old, len(numbers)), size(old.extent))

    def index(old: Index) -> Index:
        return old.renamed(axis, size)

    def access(load: Load, *, is_store: bool = False) -> Access:
        is_strided = load.offset.is_within(load.memory.span) and all(hint(n) > 0 for _, n in load.offset.terms)
        view, at = _along_axes(load) if is_store or is_strided else _as_vector(load)
        if view not in views:
            views.append(view)
        return Access(views.index(view), tuple(map(index, at)))

    def step(old: Step) -> Any:
        match old:
            case Load():
                return access(old)
            case Position():
                return Position(index(old.index))
        return Product(()) if isinstance(old, Product) else old

    def parameter(view: View) -> Parameter:
        strides = None if is_row_major(view.shape, view.strides) else tuple(map(size, view.strides))
        return Parameter(tuple(map(size, view.shape)), view.memory.dtype, strides, "int64")

    launch: Loops | Epilogue
    if fusion.loops:
        launch, name = fusion.loops.renamed(axis), "reduction" if fusion.columns else "pointwise"
    else:
        factors = fusion.product and fusion.product.factors
        assert factors and factors.planned
        template, *views = factors.planned
        coordinates = tuple(tuple(map(axis, found.outermost_first)) for found in fusion.coordinates)
        launch, name = Epilogue(template, coordinates, tuple(map(size, factors.sizes))), template.name
    steps, stores = (
        tuple(map(step, fusion.steps)),
        tuple((access(store.target, is_store=True), store.step) for store in fusion.stores),
    )
    parameters = tuple(map(parameter, views))
    given = {entry for found in parameters for entry in (*found.shape, *(found.strides or ()))}
    scalars = {name: value for value, name in names.items() if name not in given}
    return Call(Program(name, parameters, tuple(scalars), steps, stores, launch), views, list(scalars.values()))


def _as_vector(load: Load) -> tuple[View, tuple[Index, ...]]:
    """All of the memory, outside which a load gives zero."""
    return View(load.memory, (load.memory.span,), (1,)), (load.offset,)


def _along_axes(load: Load) -> tuple[View, tuple[Index, ...]]:
    """With a dimension for each axis, so that a tile's overhang along any of them touches nothing."""
    memory, offset = load.memory, load.offset
    if not (axes := offset.outermost_first):
        return View(memory, (1,), (1,), offset.constant), (ZERO,)
    shape, strides = tuple(axis.extent for axis in axes), tuple(map(offset.factor, axes))
    return View(memory, shape, strides, offset.constant), tuple(map(Index.along, axes))


class Body:
    """A program while it is traced."""

    def __init__(self, program: Program, values: tuple[Any, ...]) -> None:
        count = len(program.parameters)
        self.program, self.tensors = program, values[:count]
        self._scalars = dict(zip(program.scalars, values[count:], strict=True))

    def size(self, size: int | str) -> Any:
        if isinstance(size, int):
            return size
        return self._scalars[size] if size in self._scalars else T.dynamic(size, "int64")

    def element(self, at: Mapping[Axis, Any], known: Callable[[int], Any]) -> Element:
        return Element(self, at, known)

    @staticmethod
    def indices_of(step: object) -> tuple[Index, ...]:
        return step.at if isinstance(step, Access) else (step.index,) if isinstance(step, Position) else ()


class Element:
    """The steps' values at one position. `known` gives those that the launch holds, and None for the others."""

    def __init__(self, body: Body, at: Mapping[Axis, Any], known: Callable[[int], Any]) -> None:
        self.body, self.at, self._known = body, at, known
        self._values: dict[int, Any] = {}

    def value(self, number: int) -> Any:
        if number not in self._values:
            known = self._known(number)
            self._values[number] = self._computed(self.body.program.steps[number]) if known is None else known
        return self._values[number]

    def store(self, stores: Iterable[tuple[Access, int]]) -> None:
        for target, number in stores:
            self.body.tensors[target.parameter][tuple(map(self._index, target.at))] = self.value(number)

    def _computed(self, step: Any) -> Any:
        match step:
            case Access():
                return self.body.tensors[step.parameter][tuple(map(self._index, step.at))]
            case Constant():
                return T.cast(step.value, step.dtype)
            case Position():
                return T.int64(self._index(step.index))
        assert isinstance(step, Apply)
        return step.evaluate(self.value)

    def _index(self, index: Index) -> Any:
        total = T.int64(0) + self.body.size(index.constant)  # A Python integer below zero would count from the end.
        for atom, factor in index.terms:
            term = (
                self.at[atom] if isinstance(atom, Axis) else self._index(atom.dividend) // self.body.size(atom.divisor)
            )
            total = total + term * self.body.size(factor)
        return total
