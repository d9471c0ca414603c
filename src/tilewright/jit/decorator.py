"""`@tw.jit`: a kernel factory or an eager kernel, with a cache of what it has compiled."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from tilewright.caching import BoundedCache, cached_property
from tilewright.config import target_setting
from tilewright.dynamo import in_graph, outside_dynamo
from tilewright.errors import ArgumentError, CompileError
from tilewright.frontend.eager import EagerFunction, SizeSource
from tilewright.frontend.functions import PrimFunc
from tilewright.frontend.guards import Guards
from tilewright.frontend.source import Source
from tilewright.frontend.tracer import OutsideKernelError
from tilewright.ir.schedule import Schedule, as_schedule
from tilewright.jit.kernel import JITKernel
from tilewright.jit.pass_configs import apply_pass_configs, as_pass_configs
from tilewright.jit.shortcuts import MAX_KERNELS, Shortcut, cache_key, is_all_in_key
from tilewright.runtime.arrays import is_torch, view_anywhere
from tilewright.runtime.target import resolve_target
from tilewright.runtime.views import Unusable

_MAX_SPECIALIZATIONS = 32
"""For one key. A value that changes at every call must not leave a kernel behind each time."""


class BoundMethod(functools.partial[Any]):
    """A decorated method with its instance, which `compile` and the like are also given."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.func, name)
        takes_instance = name in ("compile", "get_tir", "get_kernel_source")
        return functools.partial(member, *self.args) if takes_instance else member


@dataclass(eq=False)
class _Specialization:
    """What a function gives for some compile-time arguments, for as long as its guards hold."""

    key: Hashable
    guards: Guards
    size_sources: dict[str, list[SizeSource]] = field(default_factory=dict)
    kernels: BoundedCache[Hashable, JITKernel] = field(default_factory=lambda: BoundedCache(MAX_KERNELS))
    """By the `T.const` sizes and the target."""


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
        self._start_caches()
        functools.update_wrapper(self, function)

    def _start_caches(self) -> None:
        self._specializations = BoundedCache[Hashable, list[_Specialization]](MAX_KERNELS)
        self._shortcuts = BoundedCache[Hashable, Shortcut](MAX_KERNELS)

    @in_graph("bind")
    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    @in_graph("jit_call")
    def __call__(self, *args: object, **keywords: object) -> Any:
        if shortcut := self._shortcuts.get((len(args), *keywords)):
            values = (*args, *keywords.values(), *shortcut.defaults)
            if action := shortcut.find(values):
                return action(values)
        return self._call_and_remember(args, keywords)

    @outside_dynamo
    def _call_and_remember(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        arguments, sizes = self._bind_with_sizes(args, dict(keywords), partial=False)
        specialization = self._specialize(arguments)
        kernel = self._kernel(specialization, arguments, sizes)
        if (shortcut := self._shortcuts.get(spelling := (len(args), *keywords))) is None:
            shortcut = Shortcut(self._source.signature.parameters, self._run_time, len(args), keywords)
            self._shortcuts.put(spelling, shortcut)
        has_result = bool(kernel.prim_func.outputs) or self._out_idx is not None
        action = shortcut.runner(kernel, has_result=has_result) if self._eager.is_kernel else lambda values: kernel
        values = (*args, *keywords.values(), *shortcut.defaults)
        sources = [places for name, places in specialization.size_sources.items() if name not in sizes]
        shortcut.remember(values, specialization.guards, sources, action)
        return action(values)

    def __getattr__(self, name: str) -> Any:
        if name[0] != "_" and hasattr(JITKernel, name):
            raise AttributeError(f"`{name}` belongs to a compiled kernel: write {self.__name__}.compile(...).{name}")
        raise AttributeError(f"a @tw.jit function has no attribute {name!r}")

    def __reduce__(self) -> str:
        """It is pickled by name, as a function is."""
        return self._source.function.__qualname__

    def __copy__(self) -> JITFunction:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        copied._start_caches()
        return copied

    @in_graph("jit_compile")
    @outside_dynamo
    def compile(self, *args: object, **keywords: object) -> JITKernel:
        """The kernel, without running it. An eager function's sizes, given by name, can stand for its tensors."""
        arguments, sizes = self._bind_with_sizes(args, keywords)
        return self._kernel(self._specialize(arguments), arguments, sizes)

    @outside_dynamo
    def get_tir(self, *args: object, **keywords: object) -> PrimFunc:
        """The traced program."""
        arguments, sizes = self._bind_with_sizes(args, keywords)
        specialization = self._specialize(arguments)
        with specialization.guards.tracing(arguments):
            return self._trace(arguments, self._sizes(specialization, arguments, sizes))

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

    def _bind_with_sizes(
        self, args: tuple[object, ...], keywords: dict[str, Any], *, partial: bool = True
    ) -> tuple[dict[str, Any], dict[str, int]]:
        parameters = self._source.signature.parameters
        takes_any = not partial and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name in keywords if self._eager.is_kernel and not takes_any and name not in parameters]
        sizes = {name: keywords.pop(name) for name in names}
        for name in (name for name, size in sizes.items() if not isinstance(size, Integral) or size < 0):
            raise self._error(f"`{name}`: expected a size, got {sizes[name]!r}")
        return self._bind(args, keywords, partial=partial), sizes

    def _compile_time(self, arguments: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in arguments.items() if name not in self._run_time}

    def _key(self, compile_time: Mapping[str, object]) -> Hashable:
        return tuple(self._key_of(name, value) for name, value in compile_time.items())

    def _key_of(self, name: str, value: object) -> Any:
        try:
            return cache_key(value)
        except TypeError as error:
            if hasattr(value, "shape"):
                self._source.require_text()
                remedy = f"Annotate it as `{name}: T.Tensor(shape, dtype)`, or pass only what the program is made from."
                raise self._error(f"`{name}` is a tensor with no annotation, and cannot be cached", remedy) from None
            remedy = "Pass numbers, strings, and lists or dicts of them."
            raise self._error(f"`{name}` cannot be a compile-time argument: {error}", remedy) from None

    def _specialize(self, arguments: Mapping[str, Any]) -> _Specialization:
        compile_time = self._compile_time(arguments)
        known = self._specializations.setdefault(key := self._key(compile_time), [])
        for found in known[::-1]:
            if found.guards.hold([compile_time[name] for name in found.guards.names]):
                return found
        unkeyed = {name: value for name, value in compile_time.items() if not is_all_in_key(value)}
        made = _Specialization(key, Guards(self._source.function, unkeyed, is_eager=self._eager.is_kernel))
        if self._eager.is_kernel:
            with made.guards.tracing(arguments):
                made.size_sources = self._eager.size_sources(compile_time)
        known.append(made)
        del known[:-_MAX_SPECIALIZATIONS]
        return made

    def _sizes(
        self, specialization: _Specialization, arguments: Mapping[str, Any], given: Mapping[str, int]
    ) -> dict[str, int]:
        """The values of the `T.const` sizes."""
        sources = specialization.size_sources
        for name in given.keys() - sources.keys():
            raise self._error(f"`{name}` is neither a parameter nor a T.const size")
        return {name: given[name] if name in given else self._size(name, sources[name], arguments) for name in sources}

    def _size(self, name: str, sources: list[SizeSource], arguments: Mapping[str, Any]) -> int:
        for source in sources:
            if (tensor := arguments.get(source.parameter)) is None:
                continue
            try:
                is_viewed = (source.is_stride and not is_torch(tensor)) or not hasattr(tensor, "shape")
                array = view_anywhere(tensor) if is_viewed else tensor
            except Unusable as what:
                raise self._error(
                    f"`{source.parameter}`: expected a NumPy array or PyTorch tensor, got {what}"
                ) from None
            if len(array.shape) != source.rank:
                raise self._error(f"`{source.parameter}`: expected rank {source.rank}, got shape {tuple(array.shape)}")
            size: int = array.shape[source.axis]  # Under `torch.compile` it may be symbolic.
            if source.is_stride:
                size = array.strides[source.axis] // array.itemsize if is_viewed else array.stride(source.axis)
            return (size if is_torch(array) else int(size)) * source.values_per_element
        if not sources:
            problem = f"the T.const size `{name}` is not an entry of any parameter's shape or strides"
            raise self._error(problem, f"Pass `{name}=`, or use it by itself in an annotation.")
        raise self._error(f"the size `{name}` is not known", f"Pass `{sources[0].parameter}`, or `{name}=` to compile.")

    def _trace(self, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> PrimFunc:
        if self._eager.is_kernel:
            return self._eager.trace(self._compile_time(arguments), sizes)
        bound = self._source.signature.bind_partial()
        bound.arguments.update(arguments)
        try:
            func = self._source.function(*bound.args, **bound.kwargs)
        except OutsideKernelError:
            self._source.require_text()
            raise
        if not isinstance(func, PrimFunc):
            raise CompileError(
                f"`{self._source.function.__name__}` returned {func!r}, not a @T.prim_func",
                "Return the prim_func that it defines, or annotate its tensors to make it an eager kernel.",
                self._source.location,
            )
        return func

    def _kernel(
        self, specialization: _Specialization, arguments: Mapping[str, Any], given_sizes: Mapping[str, int]
    ) -> JITKernel:
        sizes = self._sizes(specialization, arguments, given_sizes)
        key = (*sizes.values(), target_setting())
        if (kernel := specialization.kernels.get(key)) is None:
            with specialization.guards.tracing(arguments):
                func = self._trace(arguments, sizes)
            # What changed since an earlier trace may have made no difference to the program.
            earlier = (other.kernels.get(key) for other in self._specializations.get(specialization.key, [])[::-1])
            func = apply_pass_configs(func, self._pass_configs)
            made = next((other for other in earlier if other and other.prim_func.is_same(func)), None)
            made = made or JITKernel(func, self._out_idx, target=self._target, schedule=self._schedule)
            kernel = specialization.kernels.setdefault(key, made)
        return kernel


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
