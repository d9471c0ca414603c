"""Finds the Python state that some functions can read.

The search starts from each name in a function's code, and follows its access paths through the objects as they are now.
Every look-up on the way is a `Read`. The value at the end of a path escapes: the code may do anything with it. So all
that a container holds is read, a function is searched in turn, and any other object is searched along every path that
starts with one of its attributes, wherever in the code that stands.

Code is of three kinds. The user's is searched in full, and so is the package of any kernel or macro. In other installed
libraries only data is expected to change: the search takes in the nearest functions and their settings, but does not
explore the objects that these reach. In the platform, which is Python's own library, NumPy and PyTorch, it follows only
what a method does with its object.
"""

from __future__ import annotations

import array
import builtins
import gc
import inspect
import io
import logging
import os
import sys
import sysconfig
import weakref
from collections import defaultdict, deque
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    ValuesView,
)
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import cache, partial, partialmethod, singledispatchmethod
from importlib.util import resolve_name
from itertools import chain
from operator import getitem
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tilewright.caching import cached_property
from tilewright.frontend import reads
from tilewright.frontend.reads import (
    ATOMS,
    CONTENTS,
    MISSING,
    NO_NAMES,
    Read,
    closure_of,
    held_by,
    is_same,
    namespace_of,
    wrapped,
)
from tilewright.frontend.references import Path, Paths, References, Step, references

_OURS = ("tilewright", "tilelang")
_PLATFORM = {*sys.stdlib_module_names, *_OURS, "numpy", "torch", "ml_dtypes"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MAX_LIBRARY_FUNCTIONS = 32

_COLLECTIONS = (list, set, deque, dict, MappingProxyType)
_RANDOM = ("random.Random", "numpy.random.Generator", "numpy.random.RandomState", "torch.Generator")
_SINKS = (io.IOBase, logging.Logger, logging.LoggerAdapter)
"""What is written to them has no bearing on a kernel."""
_CACHED: Any = type(cache(abs))
_DESCRIPTORS = (FunctionType, property, cached_property, partialmethod, singledispatchmethod, classmethod, staticmethod)

_PICKS_ATTRIBUTES = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "methodcaller", "getmembers", "model_dump"}
_PICKS_LOCALS = {"super", "locals", "vars", "eval"}
_PICKS_GLOBALS = {"globals", "eval"}
_PICKS_MODULES = {"import_module", "__import__", "modules"}
_WRITE_ONLY = {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "clear"}
GEOMETRY = {"shape", "dtype", "ndim", "itemsize", "requires_grad", "is_cuda", "is_cpu", "is_floating_point", "device"}
GEOMETRY |= {"size", "stride", "dim", "numel", "element_size", "is_contiguous", "get_device", "__len__"}
_TORCH_MODES = {"is_grad_enabled", "is_inference_mode_enabled", "are_deterministic_algorithms_enabled"}
_TORCH_MODES |= {"get_default_dtype", "get_default_device", "get_float32_matmul_precision", "get_num_threads"}
_TORCH_DEVICE_MODES = {"is_autocast_enabled", "get_autocast_dtype"}
_LIFECYCLE = {"__init__", "__new__", "__post_init__", "__del__", "__init_subclass__", "__getstate__", "__setstate__"}
_PROTOCOLS = {f"__{name}__" for name in ("getitem", "iter", "next", "len", "contains", "call", "enter", "exit", "bool")}


def is_constant(value: object) -> bool:
    """Whether nothing can be read from it that might change."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _OURS
    if isinstance(value, type):
        return _package(value) in _PLATFORM
    if _package(type(value)) in _OURS:
        return wrapped(value) is None and not isinstance(value, partial)
    return _is_atom(type(value)) or value is MISSING or value is sys.modules or isinstance(value, _SINKS)


def is_platform(value: object) -> bool:
    """Whether it is a module or a plain function of Python's own library, NumPy, PyTorch or Tilewright."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PLATFORM
    return isinstance(value, FunctionType | BuiltinMethodType) and _package(value) in _PLATFORM


def mutable_results(function: Any) -> int:
    """How many a cache holds. One that is first made in a run-time loop is there for the next iteration to change."""
    return sum(not (is_constant(result) or callable(result)) for result in reads.cached_results(function))


def _is_atom(kind: type) -> bool:
    """An enumeration or another subclass of the user's may have state and methods of its own."""
    return issubclass(kind, ATOMS) and kind is not np.void and _package(kind) in _PLATFORM


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_code(member: object) -> bool:
    """Whether a class's attribute runs Python when it is used."""
    return isinstance(member, _DESCRIPTORS) or (wrapped(member) is not None and hasattr(type(member), "__get__"))


def _is_instance(value: object, *classes: str) -> bool:
    """Whether it is an instance of a class that is given by its path. A module that is not imported yet has no
    instances.
    """
    paths = (path.rpartition(".") for path in classes)
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for module, _, name in paths))


class Captures:
    """With `with_effects`, also what code only writes or uses up, such as a log or an iterator.

    What a cell holds is always searched, but is itself a read only where the cell `is_watched`. A tensor's elements
    count only if its identity is in `tensors_read`, as most that escape are weights, of which a trace reads the shape.
    """

    def __init__(
        self,
        *,
        with_effects: bool = False,
        is_watched: Callable[[str, CellType], bool] = lambda name, cell: True,
        tensors_read: Container[int] = (),
    ) -> None:
        self._with_effects, self._is_watched, self._tensors_read = with_effects, is_watched, tensors_read
        self._reads: dict[Hashable, Read] = {}
        self._seen: dict[Hashable, object] = {}
        """The values keep the identities in the keys from being used again."""
        self._pending: deque[Callable[[], None]] = deque()
        self._escaped: list[tuple[object, str]] = []
        self._library_functions = 0
        self._launching: object = None
        self._methods: list[References] = []
        """Those of libraries, which may reach other objects than their own, as `parameters()` does."""
        self._users_code: list[References] = []
        self._users_packages: set[str] = set()

    def add(
        self, function: FunctionType, found: References, arguments: Mapping[str, object], cells: Mapping[str, CellType]
    ) -> None:
        """A function that is traced. `arguments` and `cells` hold the values of names that are not globals."""
        self._users_packages.add(_package(function))
        self._launching = arguments.get("self", held_by(cells["self"]) if "self" in cells else None)
        self._pending.append(partial(self._search, function, found, arguments, cells, False))

    def reads(self) -> list[Read]:
        """Each stands after the one that found its owner."""
        while self._pending:
            while self._pending:
                self._pending.popleft()()
            if self._escaped:
                self._search_escaped()
        return list(self._reads.values())

    def _is_new(self, owner: object, *purpose: Hashable) -> bool:
        count = len(self._seen)
        self._seen.setdefault((id(owner), *purpose), owner)
        return len(self._seen) > count

    def _read(self, function: Callable[..., Any], owner: object, *keys: object, label: str) -> Any:
        read = Read(function, owner, keys, label)
        if self._reads.setdefault(read.place, read) is read:
            read.value = read.again()
        return self._reads[read.place].value

    # Whose code it is, by its module's globals

    def _is_library(self, namespace: Mapping[str, Any]) -> bool:
        package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
        if package in _OURS or package in self._users_packages:
            return package in _OURS
        return str(file).startswith(_INSTALLED) if file else package in _PLATFORM

    def _is_platform(self, namespace: Mapping[str, Any]) -> bool:
        return str(namespace.get("__name__")).partition(".")[0] in _PLATFORM and self._is_library(namespace)

    def _is_users(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return not self._is_library(vars(module) if module else {"__name__": kind.__module__})

    # Functions. A value is `in_library` if it was reached from a library's globals.

    def _search(
        self,
        function: FunctionType,
        found: References,
        arguments: Mapping[str, object],
        cells: Mapping[str, CellType],
        in_library: bool,
    ) -> None:
        namespace = function.__globals__
        escaping: list[Path] = [] if _PICKS_LOCALS.isdisjoint(found.globals) else [()]
        for name, value in arguments.items():
            self._follow_all(value, [*found.locals.get(name, ()), *escaping], name, in_library)
        if arguments and self._is_library(namespace):
            self._methods.append(found)
        if self._is_platform(namespace):
            return
        in_library = self._is_library(namespace)
        for name, cell in cells.items():
            value = self._read(getattr, cell, CONTENTS, label=name) if self._is_watched(name, cell) else held_by(cell)
            self._follow_all(value, [*found.locals.get(name, ()), *escaping], name, in_library)
        for name, paths in found.globals.items():
            if name in namespace or name not in vars(builtins):
                self._follow_all(self._global(namespace, name, name), paths, name, in_library)
        if not in_library:
            self._users_code.append(found)
            self._search_by_strings(found, namespace)

    def _search_by_strings(self, found: References, namespace: dict[str, Any]) -> None:
        """The modules that a function imports, and the modules and globals that it may pick by a string."""
        modules = [*found.strings, namespace.get("__name__", "")] if found.mentions(_PICKS_MODULES) else []
        for name, level in found.imports:
            if not level:
                modules += (name, name.partition(".")[0])
            elif level <= len(str(namespace.get("__package__") or "").split(".")):
                modules.append(resolve_name("." * level + name, namespace.get("__package__") or "__main__"))
        for name in modules:
            self._follow(sys.modules.get(name), (), name, False)
        if found.mentions(_PICKS_GLOBALS):
            for name in [name for name in namespace if not name.startswith("__")]:
                self._follow(self._global(namespace, name, name), (), name, False)

    def _global(self, namespace: dict[str, Any], name: str, label: str) -> Any:
        value = namespace.get(name, MISSING)
        is_code = callable(value) or isinstance(value, ModuleType)
        if self._is_platform(namespace) or (is_code and self._is_library(namespace)):
            return value
        return self._read(dict.get, namespace, name, MISSING, label=label)

    def _call(self, callee: Any, receiver: object, label: str, in_library: bool) -> None:
        """`receiver` is the first argument, or MISSING where that is not known."""
        if not self._is_new(callee, "call", id(receiver), in_library):
            return
        if (inner := wrapped(callee)) is not None:
            if _package(type(callee)) in _OURS:
                self._users_packages.add(_package(inner))
            for implementation in (inner, *namespace_of(callee).get("registry", NO_NAMES).values()):  # `singledispatch`
                self._call(implementation, receiver, label, in_library)
        if not isinstance(callee, FunctionType):
            self._follow(callee, (), label, in_library)
            self._follow(receiver if inner is None else MISSING, (), label, in_library)
            return
        code, is_library = callee.__code__, self._is_library(callee.__globals__)
        if not is_library:
            self._read(getattr, callee, "__code__", label=label)  # A notebook's autoreload replaces it.
            for name in (name for name in ("__defaults__", "__kwdefaults__") if getattr(callee, name)):
                self._follow(self._read(getattr, callee, name, label=label), (), f"{label}.{name}", in_library)
        arguments = {code.co_varnames[0]: receiver} if receiver is not MISSING and code.co_argcount else NO_NAMES
        if not arguments and inner is None:
            self._follow(receiver, (), label, in_library)
        is_platform = self._is_platform(callee.__globals__)
        if is_library and not is_platform and not arguments:
            self._library_functions += 1
        if arguments or not is_library or (not is_platform and self._library_functions <= _MAX_LIBRARY_FUNCTIONS):
            self._pending.append(
                partial(self._search, callee, references(code), arguments, closure_of(callee), in_library)
            )

    def _hidden_state(self, function: Any, label: str, in_library: bool) -> None:
        """What some of the platform's functions read or use up."""
        torch = sys.modules.get("torch")
        if function is os.getenv:
            self._follow(os.environ, (), "os.environ", in_library)
        elif isinstance(function, _CACHED):
            if self._with_effects:
                self._read(mutable_results, function, label=label)
            for result in reads.cached_results(function):
                self._follow(result, (), f"{label}()", in_library)
        elif torch and vars(torch).get(name := function.__name__) is function:
            if name in _TORCH_MODES:
                self._read(reads.answer, function, label=label)
            for device in ("cpu", "cuda") if name in _TORCH_DEVICE_MODES else ():
                self._read(reads.answer, function, device, label=label)
            if name.startswith("rand"):
                self._follow(torch.default_generator, (), "torch.default_generator", in_library)

    def _method(self, holder: type, name: str, owner: object, label: str, in_library: bool) -> None:
        member, is_class = vars(holder)[name], isinstance(owner, type)
        if self._is_users(holder):
            self._read(reads.own_attribute, holder, name, label=label)
        receiver = MISSING if is_class else owner
        match member:
            case property():
                if member.fset and self._with_effects:
                    self._call(member.fset, receiver, label, in_library)
                member = member.fget
            case cached_property() | partialmethod():
                self._follow(getattr(member, "args", ()), (), label, in_library)
                member = member.func
            case singledispatchmethod():
                member = member.dispatcher
            case classmethod():
                member, receiver = member.__func__, owner if is_class else type(owner)
            case staticmethod():
                member, receiver = member.__func__, MISSING
        self._call(member, receiver, label, in_library)

    # Paths

    def _follow_all(self, value: object, paths: Iterable[Path], label: str, in_library: bool) -> None:
        for path in () if is_constant(value) else paths:
            self._follow(value, path, label, in_library)

    def _follow(self, value: object, path: Path, label: str, in_library: bool) -> None:
        if not is_constant(value) and self._is_new(value, path, in_library):
            self._pending.append(partial(self._step, value, path, label, in_library))

    def _step(self, owner: Any, path: Path, label: str, in_library: bool) -> None:
        if not path:
            return self._escape(owner, label, in_library)
        step, rest, kind = path[0], path[1:], type(owner)
        indexer = next((holder for holder in kind.__mro__ if "__getitem__" in vars(holder)), None)
        is_readable = indexer and not self._is_users(indexer) and not hasattr(kind, "__missing__")
        match step.kind:
            case "store":
                return None
            case "attribute":
                return self._attribute(owner, step.key, rest, label, in_library)
            case "length" if isinstance(owner, (*_COLLECTIONS, np.ndarray)) or _is_instance(owner, "torch.Tensor"):
                self._read(len, owner, label=label)
                return None
            case "item" | "get" if is_readable and indexer is dict:
                label = f"{label}[{step.key!r}]"
                return self._follow(
                    self._read(dict.get, owner, step.key, MISSING, label=label), rest, label, in_library
                )
            case "item" | "get" if is_readable and (step.kind == "item" or isinstance(owner, Mapping)):
                return self._look_up(getitem, owner, step.key, rest, label, in_library)
            case "get":
                return self._attribute(owner, "get", (), label, in_library)
        return self._follow(owner, (), label, in_library)

    def _look_up(
        self, function: Callable[..., Any], owner: object, key: object, rest: Path, label: str, in_library: bool
    ) -> None:
        """A look-up that makes a new object each time, such as a view or a bound method, counts as any use of its
        owner.
        """
        trial = Read(function, owner, (key,), f"{label}.{key}" if function is getattr else f"{label}[{key!r}]")
        if is_same(trial.again(), trial.again()):
            self._follow(self._read(function, owner, key, label=trial.label), rest, trial.label, in_library)
        else:
            self._follow(owner, (), label, in_library)

    def _attribute(self, owner: Any, name: str, rest: Path, label: str, in_library: bool) -> None:
        """The user's methods and properties are searched rather than run, as they may build a kernel's values."""
        spelled, own = f"{label}.{name}", namespace_of(owner)
        if isinstance(owner, ModuleType) and not hasattr(type(owner), name):
            self._follow(self._global(vars(owner), name, spelled), rest, spelled, in_library)
            if name not in own and not self._is_library(own):
                self._follow(own.get("__getattr__"), (), spelled, in_library)
            return
        if name in _WRITE_ONLY and type(owner) in _COLLECTIONS and not self._with_effects:
            return
        if name in GEOMETRY and _is_instance(owner, "torch.Tensor"):
            self._read(reads.tensor_geometry, owner, label=label)
            return
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        is_found = name in own or any(name in vars(holder) for holder in classes)
        method = name if is_found else "__getattr__"
        holders = [holder for holder in classes if method in vars(holder)]
        member = vars(holders[0])[method] if holders else None
        is_computed = not is_found or isinstance(member, property | cached_property)
        is_hidden = name in own and not inspect.isdatadescriptor(member)
        if is_hidden or not _is_code(member) or (is_computed and not self._is_users(holders[0])):
            self._look_up(getattr, owner, name, rest, label, in_library)
            return
        if own is not NO_NAMES and self._is_users(type(owner)) and not isinstance(member, property | cached_property):
            self._read(reads.own_attribute, owner, name, label=spelled)
        for holder in holders:  # It may call those that it overrides.
            self._method(holder, method, owner, spelled, in_library)
        if rest and isinstance(member, FunctionType):
            self._follow(member, rest, spelled, in_library)

    # Values that escape

    def _escape(self, value: Any, label: str, in_library: bool) -> None:
        inner: Collection[object] = ()
        if isinstance(value, FunctionType | BuiltinMethodType | _CACHED):
            self._hidden_state(value, label, in_library)
        match value:
            case _ if _is_instance(value, "torch.Tensor"):
                unread = reads.tensor_version if self._with_effects else reads.tensor_geometry
                self._read(reads.tensor_elements if id(value) in self._tensors_read else unread, value, label=label)
            case _ if _is_instance(value, *_RANDOM):
                if self._with_effects:
                    self._read(reads.random_state, value, label=label)
                return
            case tuple() | frozenset():
                inner = value
            case list() | set() | deque() | dict() | MappingProxyType():
                inner = self._read(reads.contents, value, label=label)
            case KeysView() | ValuesView() | ItemsView():
                inner = gc.get_referents(value)
            case weakref.ref():
                inner = [value()]
            case np.ndarray() | np.void() | bytearray() | array.array() | memoryview():
                self._read(reads.array_elements, value, label=label)
                inner = tuple(value.flat) if isinstance(value, np.ndarray) and value.dtype == object else ()
            case type() if self._is_users(type(value)):
                self._call(type(value).__call__, value, label, in_library)
            case ContextVar():
                inner = [self._read(ContextVar.get, value, label=label)]
            case MethodType():
                self._call(value.__func__, value.__self__, label, in_library)
                return
            case BuiltinMethodType() | MethodWrapperType():
                self._follow(None if inspect.ismodule(value.__self__) else value.__self__, (), label, in_library)
                return
            case partial():
                inner = [self._read(getattr, value, name, label=label) for name in ("func", "args", "keywords")]
            case _ if isinstance(value, FunctionType) or wrapped(value) is not None:
                self._call(value, MISSING, label, in_library)
            case Iterator() if self._with_effects and not self._is_users(type(value)):
                self._read(reads.iterator_position, value, label=label)
                inner = gc.get_referents(value)
        varied = {kind for kind in set(map(type, inner)) if not _is_atom(kind)}
        for item in (item for item in inner if type(item) in varied) if varied else ():
            self._follow(item, (), f"{label}[...]", in_library)
        is_bare = type(value) in (*_COLLECTIONS, tuple, np.ndarray, FunctionType) and not namespace_of(value)
        if not is_bare and not in_library and _package(type(value)) not in _OURS:
            self._escaped.append((value, label))

    def _search_escaped(self) -> None:
        """Follow, in each escaped object, the paths that the code found so far may take in it."""
        paths: Paths = defaultdict(dict)
        for name, found in chain.from_iterable(code.attributes.items() for code in self._users_code):
            paths[name].update(found)
        for name, found in chain.from_iterable(code.attributes.items() for code in self._methods):
            if name.startswith("_") and not name.startswith("__"):
                paths[name].update(found)
        for name in chain.from_iterable(code.strings - code.attributes.keys() for code in self._users_code):
            paths[name][()] = None
        picks_any = any(code.mentions(_PICKS_ATTRIBUTES) for code in self._users_code)
        for value, label in self._escaped:
            # From one module of a library, all the others could be reached.
            in_library = isinstance(value, ModuleType) and self._is_library(vars(value))
            for name in self._attributes_used(value, paths, label, picks_any=picks_any):
                for rest in [*paths.get(name, ()), *([()] if picks_any or name not in paths else [])]:
                    self._follow(value, (Step("attribute", name), *rest), label, in_library)

    def _attributes_used(self, value: Any, named: Paths, label: str, *, picks_any: bool) -> Iterator[str]:
        """The attributes that the code names or that Python looks up for it; all of them where the code computes the
        names.
        """
        is_class, own = isinstance(value, type), namespace_of(value)
        if isinstance(value, ModuleType) and self._is_library(own):
            yield from [name for name in own if name in named]
            return
        if own is not NO_NAMES:
            self._read(reads.attribute_count, value, label=label)
        takes_all = picks_any or is_dataclass(value) or isinstance(value, SimpleNamespace)
        yield from [name for name in own if name in named or (takes_all and not name.startswith("__"))]
        for holder in () if _is_instance(value, "torch.Tensor") else (value if is_class else type(value)).__mro__:
            is_users = self._is_users(holder)
            for name, member in () if holder.__module__ == "builtins" else list(vars(holder).items()):
                if not is_users:
                    is_implied = name in _PROTOCOLS and not (name == "__call__" and _package(holder) == "torch")
                elif name.startswith("__"):
                    is_implied = _is_code(member) and (is_class or name not in _LIFECYCLE)
                else:
                    # Calling a PyTorch module runs its `forward`, but a kernel does not call the one that launches it.
                    is_implied = picks_any or (name == "forward" and value is not self._launching)
                if is_implied or name in named:
                    yield name
            if "__getattr__" in vars(holder) and not is_users and not is_class:
                yield from (name for name in named if Read(getattr, value, (name,)).again() is not MISSING)
