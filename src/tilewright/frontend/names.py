"""The rules for Python names in a kernel: snapshots, scopes, and the rebindings that would trace to nonsense."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Real
from types import FunctionType
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Loaded, Slice, Variable, WholeBuffer
from tilewright.frontend.carrying import may_follow
from tilewright.frontend.reads import closure_of, held_by, is_same, wrapped
from tilewright.frontend.side_effects import Call
from tilewright.frontend.tracer import Scope, tracer
from tilewright.frontend.values import Value, describe, of_same_type
from tilewright.frontend.vectors import WideVector
from tilewright.ir.expressions import Var

_RUN_TIME = Value | WideVector | WholeBuffer | Slice
_PLACES = {"branch": "a run-time `if`", "launch": "T.Kernel", "lazy": "a run-time `and`, `or` or conditional"}


def _remedy(name: str, value: object) -> str:
    if isinstance(value, WholeBuffer | Slice):
        return "Allocate the tile once, beforehand. To alternate between tiles, index one larger tile."
    return f"Make it with `{name} = T.alloc_var(dtype, init)` beforehand; assignments to it then store."


def _not_carried(name: str, value: object) -> CompileError:
    return CompileError(
        f"`{name}` is read and then rebound in a run-time loop, but no binding carries to the next iteration",
        _remedy(name, value),
        tracer().here(),
    )


def snapshot(thing: Any, name: str = "t") -> Any:
    """A value as it is now, no longer a place. A variable stays one, and so does each in a container."""
    if isinstance(thing, Variable):
        thing.is_named = True
    elif isinstance(thing, Value):
        thing.freeze(name)
        if isinstance(thing, Element):
            return of_same_type(thing, thing.expr) if thing.is_vector else Loaded(thing)
    elif isinstance(thing, tuple | list):
        for item in thing:
            if isinstance(item, Variable):
                item.is_named = True
    return thing


def current_value(thing: Any) -> Any:
    return thing.current() if isinstance(thing, Variable) else thing


@dataclass(eq=False)
class _Binding:
    value: object
    scope: Scope
    expires: bool
    previous: _Binding | None
    is_assigned: bool = False
    """False for a loop's index, which nobody expects to carry."""
    read_in: set[Scope] = field(default_factory=set)

    @property
    def in_force(self) -> _Binding:
        """Under `else`, the binding from before the `if`."""
        binding = self
        while binding.previous and _is_on_the_other_side(binding.scope):
            binding = binding.previous
        return binding

    def and_shadowed(self) -> Iterator[_Binding]:
        """This binding, and those before it that assignments have hidden."""
        yield self
        if self.is_assigned and self.previous:
            yield from self.previous.and_shadowed()


class Names:
    """The names of one call of a kernel function or macro."""

    def __init__(self, function: FunctionType) -> None:
        self._bindings: dict[str, _Binding] = {}
        self._call = Call(function)
        self._unread: dict[_Binding, CompileError] = {}
        """Bindings that pass for the reuse of a name only if their own scope reads them."""

    def enter(self, mentions_all: FunctionType) -> None:
        """Takes a function whose closure has each local name."""
        cells = closure_of(mentions_all)
        self._call.cells = {name: cells[name] for name in cells if name not in self._call.function.__code__.co_freevars}

    def leave(self) -> None:
        for error in self._unread.values():
            raise error

    def inherit(self, name: str, value: object) -> None:
        """A `global` or `nonlocal` name."""
        self._bindings[name] = _Binding(value, _outer_home(name, value), expires=False, previous=None)

    def read(self, name: str, value: object) -> Any:
        latest = self._bindings.get(name)
        if latest and latest.value is value:
            binding = latest.in_force
            value = binding.value
            if binding.expires and not binding.scope.is_open:
                place = _PLACES.get(binding.scope.kind, "a run-time loop")
                raise CompileError(f"`{name}` was bound inside {place}, and is read after it", _remedy(name, value))
            for other in takewhile(lambda other: other is not binding, latest.and_shadowed()):
                if other.is_assigned:
                    self._refuse_carrying(name, binding, other, tracer().scopes[-1])
            self._note_read(binding)
        if callable(value):
            self._read_through(value, set())
        return current_value(value)

    def _note_read(self, binding: _Binding) -> None:
        binding.read_in.add(tracer().scopes[-1])
        self._unread.pop(binding, None)

    def _refuse_carrying(self, name: str, old: _Binding, new: _Binding, reader: Scope) -> None:
        """Refuse a new binding that, as Python would run the loop, a later iteration could read in place of the old."""
        if _differ_in_rank(old.value, new.value) or _is_same_value(old.value, new.value):
            return
        for loop in _open_loops_since(old.scope):
            if not (reader.is_within(loop) and new.scope.is_within(loop)):
                continue
            if any(scope.kind == "parallel" for scope in (loop, *new.scope.up_to(loop))):
                # No iteration of T.Parallel is the last. But a Python number there is the start of an accumulation.
                if not isinstance(old.value, _RUN_TIME):
                    raise _not_carried(name, new.value)
                if not new.read_in:
                    self._unread[new] = _not_carried(name, new.value)
            elif may_follow(new.scope, reader, loop):
                raise _not_carried(name, new.value)

    def _read_through(self, helper: object, seen: set[str]) -> None:
        """Using a nested function or macro counts as reading the names that it takes from this one."""
        function = wrapped(helper) or helper
        for name, cell in closure_of(function).items() if isinstance(function, FunctionType) else ():
            if cell is self._call.cells.get(name) and name not in seen:
                seen.add(name)
                if binding := name in self._bindings and self._bindings[name].in_force:
                    self._note_read(binding)
                self._read_through(held_by(cell), seen)

    def assign(self, name: str, value: object) -> Any:
        """`name = value`: a store if the name holds a variable, otherwise a new binding."""
        allocation = _is_allocation(value)
        old = self._bindings[name].in_force if name in self._bindings else None
        if old and isinstance(old.value, Variable) and old.scope.is_open and not allocation:
            old.value.store(value)
            return self._bindings[name].value
        value = self.bind(name, value if allocation else current_value(value))
        (new := self._bindings[name]).is_assigned = True
        for hidden in old.and_shadowed() if old else ():
            for reader in hidden.read_in:
                self._refuse_carrying(name, hidden, new, reader)
        return value

    def bind(self, name: str, value: object) -> Any:
        value = snapshot(value, name)
        if isinstance(value, WholeBuffer | Variable):
            tracer().offer_name(value.storage, name)
        elif isinstance(value, Value) and isinstance(counter := value.wide or value.expr, Var):
            tracer().offer_name(counter, name)
        old, scope = self._bindings.get(name), tracer().scopes[-1]
        tracer().binding_scopes[name, id(value)] = scope
        if self._call.is_shared(name):
            for watch in filter(None, (outer.watch for outer in tracer().scopes)):
                watch.release(self._call.cells[name])
        if old and is_same(old.value, value) and old.scope.is_open:
            old.value = value
        else:
            # A Python value outlives its scope, unless which value the name has would depend on the run.
            changes = (
                old is not None
                and scope.kind != "launch"
                and (old.expires or (old.scope is not scope and not is_same(old.value, value)))
            )
            is_run_time = isinstance(value, _RUN_TIME)
            previous = old.previous if old and old.scope is scope else old
            self._bindings[name] = _Binding(value, scope, changes or is_run_time, previous)
        return value

    def container(self, target: Any) -> Any:
        """The object to subscript in `target[...] = value`."""
        if isinstance(target, Element) and target.storage.space == "var":
            return Variable(target.whole, ())
        if isinstance(target, WholeBuffer):
            return target
        if isinstance(target, Value | Slice | str) or not hasattr(target, "__getitem__"):
            remedy = "Index a whole buffer, with one index per axis."
            raise CompileError(f"cannot assign to an element of {describe(target)}", remedy)
        return _Container(target)


@dataclass
class _Container:
    """A Python list or dictionary that is being assigned into."""

    target: Any

    def __getitem__(self, key: object) -> Any:
        return current_value(self.target[key])

    def __setitem__(self, key: object, value: object) -> None:
        is_new = isinstance(self.target, dict) and key not in self.target
        if not is_new and isinstance(old := self.target[key], Variable) and not _is_allocation(value):
            old.store(value)
        else:
            self.target[key] = snapshot(value)


def _is_on_the_other_side(scope: Scope) -> bool:
    """Whether a scope lies in the first side of a branch whose `else` is being traced."""
    while not scope.is_open and not (scope.alternative and scope.alternative.is_open) and scope.parent:
        scope = scope.parent
    return not scope.is_open


def _open_loops_since(outer: Scope) -> list[Scope]:
    scopes = tracer().scopes[-1].up_to(outer) if outer.is_open else ()
    return [scope for scope in scopes if scope.kind in ("loop", "parallel")]


def _differ_in_rank(*values: object) -> bool:
    """Code that reads an array can take neither a scalar nor an array of another rank in its place."""
    ranks = {len(value.shape) if isinstance(value, WholeBuffer | Slice) else None for value in values}
    return len(ranks) > 1 and all(isinstance(value, _RUN_TIME | Real) for value in values)


def _is_same_value(old: object, new: object) -> bool:
    if isinstance(old, Value) and isinstance(new, Value):
        return (old.expr, old.wide, old.dtype) == (new.expr, new.wide, new.dtype)
    return is_same(old, new)


def _outer_home(name: str, value: object) -> Scope:
    """The open scope in which a name of an enclosing function, or of the module, got its value."""
    scope = tracer().binding_scopes.get((name, id(value)), tracer().scopes[0])
    while not scope.is_open and scope.parent:
        scope = scope.parent
    return scope


def _is_allocation(value: object) -> bool:
    return isinstance(value, WholeBuffer | Slice) or (isinstance(value, Variable) and not value.is_named)
