"""`@tw.jit`: a kernel factory or an eager kernel, with a cache of what it has compiled."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

from tilewright.errors import ArgumentError, CompileError
from tilewright.frontend.captures import Captures
from tilewright.frontend.eager import EagerFunction, SizeSource
from tilewright.frontend.functions import PrimFunc
from tilewright.frontend.source import Source
from tilewright.kernel import JITKernel
from tilewright.pass_configs import as_pass_configs
from tilewright.runtime.arrays import Unusable
from tilewright.runtime.drivers.libraries import view_anywhere
from tilewright.runtime.target import resolve_target
from tilewright.schedule import Schedule, as_schedule
from tilewright.settings import compatibility, target_setting
from tilewright.shortcuts import Shortcut, cache_key


class BoundMethod(functools.partial[Any]):
    """A decorated method with its instance, which `compile` and the like are also given."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.func, name)
        takes_instance = name in ("compile", "get_tir", "get_kernel_source")
        return functools.partial(member, *self.args) if takes_instance else member


class JITFunction:
    """Calling a factory gives a kernel. Calling an eager function runs its kernel on the tensors given."""

    def __init__(
        self, function: Callable[..., Any], out_idx: object, target: object, pass_configs: object, schedule: object
    ) -> None:
        resolve_target(target)
        self._schedule = as_schedule(schedule)
        self._pass_configs = as_pass_configs(pass_configs)
        self._source, self._out_idx, self._target = Source(function), out_idx, target
        self._eager = EagerFunction(self._source)
        self._kernels: dict[Hashable, JITKernel] = {}
        self._size_sources: dict[Hashable, dict[str, list[SizeSource]]] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._captures: Captures | None = None
        functools.update_wrapper(self, function)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    def __call__(self, *args: object, **keywords: object) -> Any:
        shortcut = self._shortcuts.get((len(args), *keywords))
        if shortcut and self._captures and not self._captures.have_changed():
            values = (*args, *keywords.values(), *shortcut.defaults)
            if action := shortcut.find(values):
                return action(values)
        return self._call_and_remember(args, keywords)

    def _call_and_remember(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        arguments = self._bind(args, keywords)
        key, kernel = self._key(self._compile_time(arguments)), self._kernel(arguments, {})
        if (shortcut := self._shortcuts.get(spelling := (len(args), *keywords))) is None:
            shortcut = Shortcut(self._source.signature.parameters, self._run_time, len(args), keywords)
            self._shortcuts[spelling] = shortcut
        has_result = bool(kernel.prim_func.outputs) or self._out_idx is not None
        action = shortcut.runner(kernel, has_result=has_result) if self._eager.is_kernel else lambda values: kernel
        values = (*args, *keywords.values(), *shortcut.defaults)
        shortcut.remember(values, self._sources(key, self._compile_time(arguments)).values(), action)
        return action(values)

    def __getattr__(self, name: str) -> Any:
        if name[0] != "_" and hasattr(JITKernel, name):
            raise AttributeError(f"`{name}` belongs to a compiled kernel: write {self.__name__}.compile(...).{name}")
        raise AttributeError(f"a @tw.jit function has no attribute {name!r}")

    def __reduce__(self) -> str:
        """It is pickled by name, as a function is."""
        return self._source.function.__qualname__

    def __copy__(self) -> JITFunction:
        copied = object.__new__(JITFunction)
        vars(copied).update(vars(self), _kernels={}, _shortcuts={})
        return copied

    def compile(self, *args: object, **keywords: object) -> JITKernel:
        """The kernel, without running it. An eager function's sizes, given by name, can stand for its tensors."""
        return self._kernel(*self._bind_for_compiling(args, keywords))

    def get_tir(self, *args: object, **keywords: object) -> PrimFunc:
        """The traced program."""
        arguments, sizes = self._bind_for_compiling(args, keywords)
        return self._trace(arguments, self._specialize(arguments, sizes)[1])

    def get_kernel_source(self, *args: object, **keywords: object) -> str:
        return self.compile(*args, **keywords).get_kernel_source()

    def _variant(self, pass_configs: object, schedule: Schedule) -> JITFunction:
        """The same function with more `pass_configs`, another schedule, and a cache of its own."""
        variant = copy.copy(self)
        variant._pass_configs = {**self._pass_configs, **as_pass_configs(pass_configs)}
        variant._schedule = schedule
        return variant

    def _error(self, problem: str, remedy: str = "") -> ArgumentError:
        return ArgumentError(f"{self._source.function.__name__}: {problem}", remedy)

    @cached_property
    def _run_time(self) -> frozenset[str]:
        return frozenset(self._eager.run_time_parameters if self._eager.is_kernel else ())

    def _bind(
        self, args: tuple[object, ...], keywords: Mapping[str, object], *, partial: bool = False
    ) -> dict[str, Any]:
        signature = self._source.signature
        try:
            bound = (signature.bind_partial if partial else signature.bind)(*args, **keywords)
        except TypeError as error:
            raise self._error(str(error)) from None
        bound.apply_defaults()
        for name in signature.parameters:
            if name not in bound.arguments and name not in self._run_time:
                raise self._error(f"missing a required argument: {name!r}")
        return dict(bound.arguments)

    def _bind_for_compiling(
        self, args: tuple[object, ...], keywords: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, int]]:
        names = [name for name in keywords if self._eager.is_kernel and name not in self._source.signature.parameters]
        sizes = {name: keywords.pop(name) for name in names}
        for name in (name for name, size in sizes.items() if not isinstance(size, Integral) or size < 0):
            raise self._error(f"`{name}`: expected a size, got {sizes[name]!r}")
        return self._bind(args, keywords, partial=True), sizes

    def _compile_time(self, arguments: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in arguments.items() if name not in self._run_time}

    def _key(self, compile_time: Mapping[str, object]) -> Hashable:
        return tuple(self._key_of(name, value) for name, value in compile_time.items())

    def _key_of(self, name: str, value: object) -> Any:
        try:
            return cache_key(value)
        except TypeError as error:
            if hasattr(value, "shape"):
                remedy = f"Annotate it as `{name}: T.Tensor(shape, dtype)`, or pass only what the program is made from."
                raise self._error(f"`{name}` is a tensor with no annotation, and cannot be cached", remedy) from None
            remedy = "Pass numbers, strings, and lists or dicts of them."
            raise self._error(f"`{name}` cannot be a compile-time argument: {error}", remedy) from None

    def _specialize(self, arguments: Mapping[str, Any], given: Mapping[str, int]) -> tuple[Hashable, dict[str, int]]:
        """The key of the compile-time arguments, and the values of the `T.const` sizes."""
        if self._captures is None or self._captures.have_changed():
            self._kernels, self._size_sources, self._shortcuts = {}, {}, {}
            self._captures = Captures(self._source.function)
        compile_time = self._compile_time(arguments)
        key = self._key(compile_time)
        if not self._eager.is_kernel:
            return key, {}
        sources = self._sources(key, compile_time)
        for name in given.keys() - sources.keys():
            raise self._error(f"`{name}` is neither a parameter nor a T.const size")
        return key, {
            name: given[name] if name in given else self._size(name, sources[name], arguments) for name in sources
        }

    def _sources(self, key: Hashable, compile_time: Mapping[str, object]) -> dict[str, list[SizeSource]]:
        if key not in (known := self._size_sources):
            known[key] = self._eager.size_sources(compile_time) if self._eager.is_kernel else {}
        return known[key]

    def _size(self, name: str, sources: list[SizeSource], arguments: Mapping[str, Any]) -> int:
        for source in sources:
            if (tensor := arguments.get(source.parameter)) is None:
                continue
            try:
                array = view_anywhere(tensor) if source.is_stride or not hasattr(tensor, "shape") else tensor
            except Unusable as what:
                raise self._error(
                    f"`{source.parameter}`: expected a NumPy array or PyTorch tensor, got {what}"
                ) from None
            if len(array.shape) != source.rank:
                raise self._error(f"`{source.parameter}`: expected rank {source.rank}, got shape {tuple(array.shape)}")
            entry = array.strides[source.axis] // array.itemsize if source.is_stride else array.shape[source.axis]
            return int(entry) * source.values_per_element
        raise self._error(f"the size `{name}` is not known", f"Pass `{sources[0].parameter}`, or `{name}=` to compile.")

    def _trace(self, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> PrimFunc:
        if self._eager.is_kernel:
            return self._eager.trace(self._compile_time(arguments), sizes)
        bound = self._source.signature.bind_partial()
        bound.arguments.update(arguments)
        func = self._source.function(*bound.args, **bound.kwargs)
        if not isinstance(func, PrimFunc):
            raise CompileError(
                f"`{self._source.function.__name__}` returned {func!r}, not a @T.prim_func",
                "Return the prim_func that it defines, or annotate its tensors to make it an eager kernel.",
                self._source.location,
            )
        return func

    def _kernel(self, arguments: Mapping[str, Any], given_sizes: Mapping[str, int]) -> JITKernel:
        key, sizes = self._specialize(arguments, given_sizes)
        key = (key, *sizes.values(), target_setting(), compatibility.target)
        if key not in (kernels := self._kernels):
            func = self._trace(arguments, sizes)
            made = JITKernel(
                func, self._out_idx, target=self._target, pass_configs=self._pass_configs, schedule=self._schedule
            )
            kernels.setdefault(key, made)  # Threads that race all get the same one.
        return kernels[key]


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: object = None,
    target: object = None,
    target_host: object = None,
    execution_backend: object = None,
    verbose: object = None,
    pass_configs: object = None,
    debug_root_path: object = None,
    compile_flags: object = None,
    schedule: Schedule | None = None,
) -> Any:
    """Decorate a function that returns a `@T.prim_func`, or is itself a kernel. The keywords are `compile`'s."""
    if func is None:
        return lambda function: jit(
            function, out_idx=out_idx, target=target, pass_configs=pass_configs, schedule=schedule
        )
    if isinstance(func, PrimFunc):
        return JITKernel(func, out_idx, target=target, pass_configs=pass_configs, schedule=schedule)
    return JITFunction(func, out_idx, target, pass_configs, schedule)
