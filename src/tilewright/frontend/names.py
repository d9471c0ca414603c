"""The rules for Python names in a kernel: snapshots, scopes, and the rebindings that would trace to nonsense."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, Variable, WholeBuffer
from tilewright.frontend.tracer import Scope, tracer
from tilewright.frontend.values import Value, describe, of_same_type
from tilewright.ir.expressions import Var

_COLLECTIONS = (list, dict, set, deque)
_PLACES = {"branch": "a run-time `if`", "launch": "T.Kernel", "lazy": "a run-time `and`, `or` or conditional"}


def _remedy(name: str, value: object) -> str:
    if isinstance(value, WholeBuffer | Slice):
        return "Allocate the tile once, beforehand. To alternate between tiles, index one larger tile."
    return f"Make it with `{name} = T.alloc_var(dtype, init)` beforehand; assignments to it then store."


def _not_carried(name: str, value: object) -> CompileError:
    return CompileError(
        f"`{name}` is read and then rebound in a run-time loop, but no binding carries to the next iteration",
        _remedy(name, value),
    )


def _traced_once(what: str) -> CompileError:
    return CompileError(
        f"{what} is updated inside a run-time loop or `if`, which traces once",
        "Keep values that change at run time in a tile, or in T.alloc_var variables.",
    )


def snapshot(thing: Any, name: str = "t") -> Any:
    """A value as it is now, no longer a place. A variable stays one, and so does each in a container."""
    if isinstance(thing, Variable):
        thing.is_named = True
    elif isinstance(thing, Value):
        thing.freeze(name)
        if isinstance(thing, Element):
            return of_same_type(thing, thing.expr)
    elif isinstance(thing, tuple | list):
        for item in thing:
            if isinstance(item, Variable):
                item.is_named = True
    return thing


def current_value(thing: Any) -> Any:
    return thing.current() if isinstance(thing, Variable) else thing


@dataclass
class _Binding:
    value: object
    scope: Scope
    expires: bool
    previous: _Binding | None
    is_assigned: bool = False
    """False for a loop's index, which nobody expects to carry."""
    read_in_loops: set[Scope] = field(default_factory=set)

    @property
    def in_force(self) -> _Binding:
        """Under `else`, the binding from before the `if`."""
        binding = self
        while binding.previous and _is_on_the_other_side(binding.scope):
            binding = binding.previous
        return binding


class Names:
    """The names of one call of a kernel function or macro."""

    def __init__(self) -> None:
        self._bindings: dict[str, _Binding] = {}
        self._inherited: dict[str, Scope] = {}
        """The `global` and `nonlocal` names, with the scope in which each got its value."""

    def inherit(self, name: str, value: object) -> None:
        self._inherited[name] = _outer_home(name, value)
        self._bindings[name] = _Binding(value, self._inherited[name], expires=False, previous=None)

    def read(self, name: str, value: object) -> Any:
        latest = self._bindings.get(name)
        if latest and latest.value is value:
            binding = latest.in_force
            value = binding.value
            if binding.expires and not binding.scope.is_open:
                place = _PLACES.get(binding.scope.kind, "a run-time loop")
                raise CompileError(f"`{name}` was bound inside {place}, and is read after it", _remedy(name, value))
            loops = _scopes_since(binding.scope, ("loop", "parallel"))
            if latest.is_assigned and latest is not binding and any(map(latest.scope.is_within, loops)):
                raise _not_carried(name, value)
            binding.read_in_loops.update(loops)
        return current_value(value)

    def assign(self, name: str, value: object) -> Any:
        """`name = value`: a store if the name holds a variable, otherwise a new binding."""
        allocation = _is_allocation(value)
        old = self._bindings[name].in_force if name in self._bindings else None
        if old and isinstance(old.value, Variable) and old.scope.is_open and not allocation:
            old.value.store(value)
            return self._bindings[name].value
        if old and not _same(old.value, value):
            if any(loop.is_open for loop in old.read_in_loops):
                raise _not_carried(name, value)
            if name in self._inherited and _is_frozen(self._inherited[name]):
                raise _traced_once(f"`{name}`, which belongs to an outer scope,")
        value = self.bind(name, value if allocation else current_value(value))
        self._bindings[name].is_assigned = True
        return value

    def bind(self, name: str, value: object) -> Any:
        value = snapshot(value, name)
        if isinstance(value, WholeBuffer | Variable):
            tracer().offer_name(value.buffer, name)
        elif isinstance(value, Value) and isinstance(counter := value.wide or value.expr, Var):
            tracer().offer_name(counter, name)
        old, scope = self._bindings.get(name), tracer().scopes[-1]
        tracer().binding_scopes[name, id(value)] = scope
        if isinstance(value, _COLLECTIONS):
            tracer().homes.setdefault(id(value), (value, scope))
        if old and _same(old.value, value) and old.scope.is_open:
            old.value = value
        else:
            # A Python value outlives its scope, unless which value the name has would depend on the run.
            changes = old is not None and scope.kind != "launch" and (old.scope is not scope or old.expires)
            is_run_time = isinstance(value, Value | WholeBuffer | Slice)
            is_conditional = scope.kind in ("branch", "lazy")
            previous = old.previous if old and old.scope is scope else old
            self._bindings[name] = _Binding(value, scope, changes or is_run_time or is_conditional, previous)
        return value

    def container(self, name: str | None, target: Any) -> Any:
        """The object to subscript in `target[...] = value`, where `name` is the name that the target starts with."""
        if isinstance(target, Element) and target.buffer.space == "var":
            return Variable(target.whole, ())
        if isinstance(target, WholeBuffer):
            return target
        if isinstance(target, Value | Slice | str) or not hasattr(target, "__getitem__"):
            remedy = "Index a whole buffer, with one index per axis."
            raise CompileError(f"cannot assign to an element of {describe(target)}", remedy)
        return _Container(target, frozen=_is_frozen(self._home(name, target)))

    def changed(self, name: str, target: Any) -> Any:
        """The object that `+=`, or a method such as `append`, is about to change in place."""
        if isinstance(target, _COLLECTIONS) and _is_frozen(self._home(name, target)):
            raise _traced_once(f"a Python {type(target).__name__}")
        return target

    def _home(self, name: str | None, target: object) -> Scope:
        binding, homes = self._bindings.get(name or ""), tracer().homes
        born = binding.scope if binding else _outer_home(name or "", target)
        for container in (binding and binding.value, target):  # The name may be an alias, or a macro's parameter.
            born = homes[id(container)][1] if binding and id(container) in homes else born
        return born


@dataclass
class _Container:
    """A Python list or dictionary that is being assigned into."""

    target: Any
    frozen: bool

    def __getitem__(self, key: object) -> Any:
        return current_value(self.target[key])

    def __setitem__(self, key: object, value: object) -> None:
        is_new = isinstance(self.target, dict) and key not in self.target
        if not is_new and isinstance(old := self.target[key], Variable) and not _is_allocation(value):
            old.store(value)
        elif self.frozen:
            raise _traced_once(f"a Python {type(self.target).__name__}")
        else:
            self.target[key] = snapshot(value)


def _is_on_the_other_side(scope: Scope) -> bool:
    """Whether a scope lies in the first side of a branch whose `else` is being traced."""
    while not scope.is_open and not (scope.alternative and scope.alternative.is_open) and scope.parent:
        scope = scope.parent
    return not scope.is_open


def _scopes_since(outer: Scope, kinds: tuple[str, ...]) -> list[Scope]:
    scopes = tracer().scopes
    return [scope for scope in scopes[scopes.index(outer) + 1 :] if scope.kind in kinds] if outer.is_open else []


def _outer_home(name: str, value: object) -> Scope:
    """The open scope in which a name of an enclosing function, or of the module, got its value."""
    scope = tracer().binding_scopes.get((name, id(value)), tracer().scopes[0])
    while not scope.is_open and scope.parent:
        scope = scope.parent
    return scope


def _is_frozen(home: Scope) -> bool:
    """Whether an update of Python's state from that scope would act once, however often the code around it runs."""
    return bool(_scopes_since(home, ("loop", "parallel", "branch")))


def _is_allocation(value: object) -> bool:
    return isinstance(value, WholeBuffer | Slice) or (isinstance(value, Variable) and not value.is_named)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))
