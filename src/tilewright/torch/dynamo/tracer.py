"""What we need of Dynamo's interpreter. It has no public way to add a guard or to read a closure.

Most uses of its internals are here. Others are in `calls`, `score_mod`, `tilewright.dynamo` and the backend.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import TorchDynamoException, unimplemented
from torch._dynamo.guards import get_verbose_code_parts, install_guard
from torch._dynamo.types import FrameAction, FrameExecStrategy

from tilewright.errors import ArgumentError, Error
from tilewright.frontend.reads import MISSING, Read, held_by, is_same, namespace_of
from tilewright.frontend.references import references

Variable = Any
"""Dynamo's stand-in for a value. If the value was there before the compiled call began, it has a source."""
Convert = Callable[[Variable], Any]

shares_storage = torch._C._is_alias_of


def never_compile(code: CodeType) -> None:
    """After a graph break the function runs as Python, and Dynamo would try to compile it and all that it calls."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


@contextmanager
def breaking_graph_on_error() -> Iterator[None]:
    """The call is then made outside the graph, where it may raise that error. With `fullgraph`, Dynamo shows it."""
    try:
        yield
    except TorchDynamoException:
        raise
    except Exception as error:  # It may come from the user's factory.
        problem = str(error) if isinstance(error, Error) else repr(error)
        kind = "Tilewright call cannot join the graph"
        unimplemented(gb_type=kind, context="", explanation=problem, hints=[], from_exc=error)


def is_variable(value: object) -> bool:
    return isinstance(value, variables.VariableTracker)


def example(variable: Variable) -> Any:
    """The fake tensor or symbolic number that a variable stands for, or None if it is neither."""
    if isinstance(variable := variable.realize(), variables.NumpyNdarrayVariable):
        raise ArgumentError("a graph of PyTorch's cannot pass a NumPy value", "Use a tensor or a Python number.")
    if isinstance(variable, variables.SymNodeVariable):
        return variable.sym_num
    return variable.as_proxy().node.meta["example_value"] if variable.is_tensor() else None


def _guard_code(source: Any, condition: str) -> None:
    def add(builder: Any, guard: Any) -> None:
        names = {"___shares_storage": shares_storage}
        builder.add_python_lambda_leaf_guard_to_root([condition], get_verbose_code_parts(condition, guard), names)

    install_guard(source.make_guard(add))


def _inputs_under(graph: Any, fake: Any) -> list[Any]:
    """The graph's inputs that share its storage."""
    inputs = (arg for arg in graph.graphargs if arg.fake_tensor is not None and not arg.pass_arg_as_tensor)
    return [arg for arg in inputs if shares_storage(arg.fake_tensor, fake)]


def guard_leaves(written: Any) -> None:
    """A leaf that is written keeps its history, and no other input may. Dynamo does not tell them apart."""
    frame = getattr(symbolic_convert.tls, "current_tx", None)  # Other tracers have fake tensors too.
    for given in _inputs_under(frame.output, written) if frame else ():
        if given.fake_tensor.requires_grad:
            _guard_code(given.source, f"{given.source.name}.is_leaf == {given.fake_tensor.is_leaf}")


class Tracer:
    """Dynamo, stopped at a `comptime` call."""

    def __init__(self, context: Any) -> None:
        self._frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output, self._build = self._frame.output, partial(variables.VariableTracker.build, self._frame)
        self.locals: dict[str, Variable] = self._frame.symbolic_locals
        self.caller_name: str = self._frame.parent.f_code.co_name
        self.is_exporting: bool = self._output.export

    def variable(self, value: Any) -> Variable:
        """For a literal, a function, or a tuple, list or dict of those and variables."""
        return value if is_variable(value) else self._build(value)

    def held(self, value: object) -> Variable:
        """For any object, which the compiled code then keeps."""
        return self._build(value, self._global_for(value))

    def call(self, function: Any, *args: Any, **keywords: Any) -> Variable:
        """Traces a call."""
        named = {name: self.variable(value) for name, value in keywords.items()}
        return self.variable(function).call_function(self._frame, list(map(self.variable, args)), named)

    def items(self, iterable: Variable) -> list[Variable]:
        return list(iterable.unpack_var_sequence(self._frame))

    def entries(self, mapping: Variable) -> dict[Any, Variable]:
        return {self.constant(key): self.call(operator.getitem, mapping, key) for key in self.items(mapping)}

    def constant(self, variable: Variable) -> Any:
        """Its value. The compiled code is used again only while that stays the same."""
        variable = variable.realize()
        if isinstance(variable, variables.SymNodeVariable):
            return variable.evaluate_expr()
        if isinstance(variable, variables.ConstantVariable):
            return variable.value
        if variable.is_tensor():
            raise ArgumentError("a tensor or a NumPy value is given where a constant is needed")
        if (kind := variable.python_type()) in (tuple, list, torch.Size):
            return kind(map(self.constant, self.items(variable)))
        if kind is dict:
            return {key: self.constant(value) for key, value in self.entries(variable).items()}
        if kind is MethodType:  # Each look-up makes another.
            return self.function(variable, self.constant)
        if variable.source is not None:
            value = self.peek(variable)
            self.guard(variable, partial(is_same, value), f"the same {kind.__name__}")
            return value
        if function := self.function(variable, self.constant, converts_globals=False):
            return function
        if variable.is_python_constant():
            return variable.as_python_constant()
        if isinstance(variable, variables.UserDefinedObjectVariable) and kind.__new__ is object.__new__:
            made = object.__new__(kind)
            for name, value in self._output.side_effects.store_attr_mutations.get(variable, {}).items():
                object.__setattr__(made, name, self.constant(value))
            return made
        problem = f"a {kind.__name__} that the compiled function makes is given where a constant is needed"
        raise ArgumentError(problem, "Make it outside.")

    def peek(self, variable: Variable) -> Any:
        """What it was as the compiled call began, with no guard. MISSING if the compiled function made it."""
        if variable.source is not None:
            return self._output.resolve_source_value(variable.source)
        return variable.as_python_constant() if variable.is_python_constant() else MISSING

    def real_tensor(self, variable: Variable) -> Any:
        """It runs the graph so far, on copies."""
        return variable.get_real_value()

    def guard(self, variable: Variable | None, test: Callable[[Any], bool], expected: str) -> None:
        """The compiled code is used again only while `test` holds. It gets the value of the variable, if any."""

        def add(builder: Any, guard: Any) -> None:
            manager = builder.guard_manager.root if variable is None else builder.get_guard_manager(guard)
            manager.add_lambda_guard(test, get_verbose_code_parts(f"{guard.name}: {expected}", guard), guard.user_stack)

        install_guard((sources.GlobalStateSource() if variable is None else variable.source).make_guard(add))

    def guard_apart(self, first: Any, second: Any) -> None:
        """Two fake tensors have storages of their own. If those are the graph's inputs', they must stay apart."""
        for one, other in product(_inputs_under(self._output, first), _inputs_under(self._output, second)):
            _guard_code(one.source, f"not ___shares_storage({one.source.name}, {other.source.name})")

    def entry_of_attribute(self, owner: Variable, name: str, key: str) -> Variable:
        """`owner.name[key]`, with guards on that entry alone."""
        source = sources.DictGetItemSource(sources.AttrSource(owner.source, name), key)
        return self._build(self._output.resolve_source_value(source), source)

    def function(self, variable: Variable, convert: Convert, *, converts_globals: bool = True) -> Any:
        """A Python function, method or partial, with all that it holds converted. None for anything else."""
        if variable.python_type() is MethodType:
            return MethodType(*(convert(self.call(getattr, variable, name)) for name in ("__func__", "__self__")))
        if isinstance(variable, variables.FunctoolsPartialVariable):
            keywords = {name: convert(value) for name, value in variable.keywords.items()}
            return partial(convert(variable.func), *map(convert, variable.args), **keywords)
        if isinstance(variable, variables.NestedUserFunctionVariable):
            cells = list(map(self._output.side_effects.load_cell, variable.closure.items if variable.closure else ()))
            defaults, keywords = variable.defaults, variable.kwdefaults
        elif isinstance(variable, variables.UserFunctionVariable) and (source := variable.source):
            cells = [self._cell(source, position, cell) for position, cell in enumerate(variable.fn.__closure__ or ())]
            defaults, keywords = (
                self._build(getattr(variable.fn, name), sources.AttrSource(source, name))
                for name in ("__defaults__", "__kwdefaults__")
            )
        else:
            return None
        code, space = variable.get_code(), variable.get_globals()
        if converts_globals:
            space = space | {n: convert(self._global(space, n)) for n in references(code).globals if n in space}
        closure = tuple(CellType() if cell is None else CellType(convert(cell)) for cell in cells)
        function = FunctionType(code, space, None, None, closure)
        if defaults is not None and not defaults.is_constant_none():
            function.__defaults__ = tuple(map(convert, self.items(defaults)))
        if keywords is not None and not keywords.is_constant_none():
            function.__kwdefaults__ = {name: convert(value) for name, value in self.entries(keywords).items()}
        function.__annotations__ = getattr(getattr(variable, "fn", None), "__annotations__", {})
        return function

    def require_unchanged(self, reads: Iterable[Read], reader: str) -> None:
        """Dynamo makes a compiled function's assignments after its graph has run, so a trace would not see them."""
        changed = self._changed_places()
        for read in reads:
            names = changed.get(id(read.owner))
            if names is not None and (not names or not read.keys or read.keys[0] in names):
                raise ArgumentError(
                    f"{reader} reads `{read.label}`, which the compiled function has changed",
                    "Pass it as an argument, or change it outside.",
                )

    def _changed_places(self) -> Mapping[int, Sequence[object]]:
        """By each object's identity, the attributes that have been assigned; none for a container that has changed."""
        effects, changed = self._output.side_effects, dict[int, Sequence[object]]()
        for owner in effects.keepalive:
            if owner in effects and effects.is_modified(effects[owner]):
                changed[id(owner)] = list(effects.store_attr_mutations.get(effects[owner], ()))
                if attributes := namespace_of(owner):
                    changed[id(attributes)] = changed[id(owner)]
        if assigned := list(self._output.root_tx.symbolic_globals):
            changed[id(self._output.global_scope)] = [*changed.get(id(self._output.global_scope), ()), *assigned]
        return changed

    def _global_for(self, value: object) -> Any:
        return sources.GlobalSource(self._output.install_global_by_id("___tilewright", value))

    def _global(self, space: dict[str, Any], name: str) -> Variable:
        self.require_unchanged([Read(dict.get, space, (name,), name)], "a function")
        is_own = space is self._output.global_scope
        source = sources.GlobalSource(name) if is_own else sources.DictGetItemSource(self._global_for(space), name)
        return self._build(space[name], source)

    def _cell(self, function_source: Any, position: int, cell: CellType) -> Variable | None:
        if cell in (effects := self._output.side_effects):
            return effects.load_cell(effects[cell])
        if (value := held_by(cell)) is MISSING:
            return None
        source = sources.GetItemSource(sources.ClosureSource(function_source), position)
        return self._build(value, sources.AttrSource(source, "cell_contents"))
