"""Eager functions: the decorated function is itself the kernel, and declares its parameters' types in its body.

Such a function is run twice. First only its declarations run, with the `T.const` sizes as symbols, to learn which
argument supplies each. Then the whole of it is traced with their values.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from tilewright.caching import cached_property
from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.control import Frame
from tilewright.frontend.finishing import finish, sizes_bound_by
from tilewright.frontend.functions import PrimFunc, prim_func
from tilewright.frontend.packed import in_bytes
from tilewright.frontend.parameters import POINTER, Placeholder, TensorType, is_run_time_annotation, make_parameter
from tilewright.frontend.rewriter import parameter_names, stored_names
from tilewright.frontend.side_effects import Memos, allowing_memos
from tilewright.frontend.source import Selection, Source, whole_body
from tilewright.frontend.tracer import tracing
from tilewright.frontend.values import Value
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Block, Function

_MUTATORS = {*dir(list), *dir(dict)} - {"copy", "clear"}


_ONLY_IN_KERNELS: list[object] = []
F = TypeVar("F")


def only_in_kernels(member: F) -> F:
    """Marks a function of the language whose use makes a `@tw.jit` function a kernel, and not a factory."""
    _ONLY_IN_KERNELS.append(member)
    return member


@dataclass(frozen=True)
class SizeSource:
    """An entry of a parameter's shape or strides that is a `T.const` size by itself."""

    parameter: str
    rank: int
    axis: int
    is_stride: bool
    values_per_element: int = 1


class EagerFunction:
    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def _annotations(self) -> dict[str, object]:
        """The run-time parameters that the signature declares."""
        with tracing(self.source.location):
            annotations = {name: self._annotation(name) for name in self.source.signature.parameters}
        return {name: annotation for name, annotation in annotations.items() if is_run_time_annotation(annotation)}

    def _annotation(self, name: str) -> object:
        try:
            return self.source.annotation(name)
        except NameError:
            if self._is_tensor_type(self.source.signature.parameters[name].annotation):
                raise
            return None  # A compile-time parameter's annotation may name something imported only for type checkers.

    def _is_tensor_type(self, annotation: str) -> bool:
        """Whether it calls or subscripts one of the language's, whatever is wrong with the arguments."""
        match ast.parse(annotation, mode="eval").body:
            case ast.Constant(value=str(quoted)):
                return self._is_tensor_type(quoted)
            case ast.Call(func=maker) | ast.Subscript(value=maker):
                with suppress(NameError):
                    return is_run_time_annotation(self.source.evaluate(ast.unparse(maker)))
        return False

    @cached_property
    def _declared(self) -> set[str]:
        """The parameters that the body declares."""
        return {name for name, _ in _declarations(self.source.tree, self.source.tree)}

    @cached_property
    def run_time_parameters(self) -> list[str]:
        return [
            name for name in self.source.signature.parameters if name in self._declared or name in self._annotations
        ]

    @cached_property
    def is_kernel(self) -> bool:
        """False for a factory: a function that makes a `@T.prim_func`."""
        try:
            referents = list(self.source.referents())
        except CompileError:  # A factory needs no source of its own.
            return self._has_tensors
        spelled = {thing for thing in referents if type(thing) is str}  # As through a local import.
        if "prim_func" in spelled or any(thing is prim_func for thing in referents):
            return False
        launches = "Kernel" in spelled or any(thing is member for thing in referents for member in _ONLY_IN_KERNELS)
        return launches or self._has_tensors or bool(self._declared)

    @property
    def _has_tensors(self) -> bool:
        return any(isinstance(annotation, TensorType | Placeholder) for annotation in self._annotations.values())

    @property
    def result_count(self) -> int:
        match self.source.tree.body[-1]:
            case ast.Return(value=ast.Tuple(elts=results) | ast.List(elts=results)):
                return len(results)
            case ast.Return(value=ast.expr()):
                return 1
        return 0

    def size_sources(self, compile_time: Mapping[str, object]) -> dict[str, list[SizeSource]]:
        return self.declarations(compile_time)[1]

    def declarations(
        self, compile_time: Mapping[str, object]
    ) -> tuple[dict[str, Buffer | Var], dict[str, list[SizeSource]]]:
        """The run-time parameters, and for each `T.const` size the places that could supply it."""
        with tracing(self.source.location) as active:
            symbols: dict[str, object] = {}
            active.constants = symbols
            frame = _DeclaringFrame(self.source)
            try:
                self._run(frame, compile_time, _declaring_statements)
            except Exception:  # Code that needs a size's value fails here. Any real fault shows again in the trace.
                if not symbols or not all(any(_places(symbol, frame.params.values())) for symbol in symbols.values()):
                    raise
            return frame.params, {
                name: list(_places(symbol, frame.params.values())) for name, symbol in symbols.items()
            }

    def outline(self, traced: Function, compile_time: Mapping[str, object], sizes: Mapping[str, int]) -> Function:
        """The parameters of one of its traces, with no body, and with symbols for the `T.const` sizes not in `sizes`.

        It raises whatever the function does, if a shape needs a size's value.
        """
        with tracing(self.source.location) as active:
            active.constants = dict(sizes)
            select = partial(_declaring_statements, makers=("const", "empty"))
            declared, _ = self._run(_DeclaringFrame(self.source), compile_time, select)
            outputs = {output.name: output for output in active.outputs}
            params = [*declared, *(outputs.pop(output.name) for output in traced.params[len(declared) :])]
        return Function(traced.name, tuple(params), sizes_bound_by(params), Block())

    def trace(self, compile_time: Mapping[str, object], sizes: Mapping[str, int]) -> PrimFunc:
        return allowing_memos(partial(self._trace, compile_time, sizes), PrimFunc.is_same)

    def _trace(self, compile_time: Mapping[str, object], sizes: Mapping[str, int], memos: Memos) -> PrimFunc:
        with tracing(self.source.location, memos) as active:
            active.constants = dict(sizes)
            params, result = self._run(_DeclaringFrame(self.source), compile_time, whole_body)
            returned = [] if result is None else result if isinstance(result, tuple | list) else [result]
            outputs = [item.storage for item in returned if isinstance(item, WholeBuffer)]
            if len(returned) != len(active.outputs) or set(outputs) != set(active.outputs):
                names = ", ".join(output.name for output in active.outputs) or "none"
                raise CompileError(f"an eager kernel returns each of its T.empty tensors ({names}), and nothing else")
            positions = tuple(range(len(params), len(params) + len(outputs)))
            name, location = self.source.function.__name__, self.source.location
            return PrimFunc(finish(active, name, location, [*params, *outputs]), positions)

    def _run(
        self, frame: _DeclaringFrame, compile_time: Mapping[str, object], select: Selection
    ) -> tuple[list[Buffer | Var], object]:
        values = {**compile_time, **{name: _Undeclared(name) for name in self.run_time_parameters}}
        for name, annotation in self._annotations.items():
            if not isinstance(annotation, Placeholder) or (annotation is POINTER and name not in self._declared):
                values[name] = frame.declare(name, annotation, values[name])
        result = frame.run((values[name] for name in self.source.signature.parameters), select)
        return [frame.params[name] for name in self.run_time_parameters if name in frame.params], result


class _DeclaringFrame(Frame):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.params: dict[str, Buffer | Var] = {}

    def declare(self, name: str, annotation: object, value: object) -> Any:
        if name in self.params:
            raise CompileError(f"the parameter `{name}` is given a type twice")
        if not isinstance(value, _Undeclared):
            return value
        self.params[name], held = make_parameter(name, annotation)
        return self.bind(name, held)


@dataclass(repr=False)
class _Undeclared:
    name: str

    def __repr__(self) -> str:
        return f"the parameter `{self.name}`, which has no type yet"

    def __getitem__(self, *_: object) -> NoReturn:
        raise CompileError(f"`{self.name}` has no type yet", f"Write `{self.name}: T.Tensor(shape, dtype)` first.")

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`{self.name}` has no type yet, so no `.{name}`. A declaration is not inferred from the argument: "
            "take sizes from T.const, and a dtype from a parameter such as `dtype=T.float32`"
        )


def _places(symbol: object, params: Iterable[Buffer | Var]) -> Iterator[SizeSource]:
    assert isinstance(symbol, Value)
    for tensor in (param for param in params if isinstance(param, Buffer)):
        for is_stride, entries in ((False, tensor.shape), (True, tensor.strides or ())):
            for axis, entry in enumerate(entries):
                if entry is (symbol.wide or symbol.expr):
                    yield SizeSource(tensor.name, len(entries), axis, is_stride)
                elif tensor.is_packed and entry is in_bytes(symbol.wide or symbol.expr):
                    yield SizeSource(tensor.name, len(entries), axis, is_stride, 2)


def _mentioned(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name | ast.Attribute):
            yield inner.id if isinstance(inner, ast.Name) else inner.attr


def _declarations(node: ast.AST, definition: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    parameters = parameter_names(definition.args)
    for inner in ast.walk(node):
        match inner:
            case ast.AnnAssign(annotation=ast.Name(id="int" | "float" | "bool" | "str")):
                pass
            case ast.AnnAssign(target=ast.Name(id=name), value=None) if name in parameters:
                yield name, inner.annotation


def _declaring_statements(definition: ast.FunctionDef, makers: Iterable[str] = ("const",)) -> list[ast.stmt]:
    """The declarations of parameters, the assignments that name one of `makers`, and what those may depend on."""
    needed: set[str] = set()
    kept: list[ast.stmt] = []
    for stmt in reversed(definition.body):
        mentioned = set(_mentioned(stmt))
        changed = stored_names(stmt) | _changed_in_place(stmt) | {getattr(stmt, "name", "")}
        makes = isinstance(stmt, ast.Assign) and not mentioned.isdisjoint(makers)
        declares = makes or any(_declarations(stmt, definition))
        if declares or changed & needed or (kept and isinstance(stmt, ast.Import | ast.ImportFrom)):
            kept.insert(0, stmt)
            needed |= mentioned
    return kept or [ast.copy_location(ast.Pass(), definition)]


def _changed_in_place(stmt: ast.stmt) -> set[str]:
    changed = set()
    for node in ast.walk(stmt):
        match node:
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                changed.add(name)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))) if (
                method in _MUTATORS
            ):
                changed.add(name)
    return changed
