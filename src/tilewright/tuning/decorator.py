"""`@tw.autotune`: a `@tw.jit` function that chooses some of its own compile-time arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tilewright.caching import BoundedCache
from tilewright.config import target_setting
from tilewright.dynamo import in_graph
from tilewright.errors import ArgumentError
from tilewright.frontend.functions import PrimFunc
from tilewright.jit.decorator import BoundMethod, JITFunction, jit
from tilewright.jit.kernel import JITKernel
from tilewright.jit.shortcuts import MAX_KERNELS, cache_key
from tilewright.runtime.arrays import place_of, view_anywhere
from tilewright.runtime.views import Unusable, element_strides
from tilewright.targets.host.signature import Signature
from tilewright.tuning.candidates import Config, Recipe, Space
from tilewright.tuning.file import spelled, tensor_type
from tilewright.tuning.options import Options
from tilewright.tuning.problem import Winner
from tilewright.tuning.recall import best_candidate


class _Outdated(Exception):
    """The program is no longer the one that was searched."""


@dataclass(frozen=True)
class _Choice:
    """What to call for one set of arguments, and the keywords to add. With no `result`, the caller chose."""

    function: JITFunction
    keywords: Config
    result: Winner | None
    config: Config

    def label(self, kernel: JITKernel) -> JITKernel:
        if self.result:
            return self.result.label(kernel)
        kernel.config = self.config
        return kernel


class TunedFunction:
    """Is called as its `@tw.jit` function is. The first call with each set of arguments searches."""

    def __init__(self, function: JITFunction, configs: Any, options: Options, unspecialized: Iterable[str]) -> None:
        self._function, self._options, self._unspecialized = function, options, frozenset(unspecialized)
        self._signature = function._source.signature
        self._configs = configs if callable(configs) else Space(function, configs, options.schedules)
        self._choices = BoundedCache[Hashable, _Choice](MAX_KERNELS)
        self._by_spelling = BoundedCache[Hashable, _Choice](MAX_KERNELS)
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        functools.update_wrapper(self, function, updated=())

    @in_graph("bind")
    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    @in_graph("tuned_call")
    def __call__(self, *args: object, **keywords: object) -> Any:
        if not self._function._eager.is_kernel:
            return self.compile(*args, **keywords)
        choice = self._choose(args, keywords)
        try:
            return choice.function(*args, **keywords, **choice.keywords)
        except _Outdated:
            choice = self._choose_again(choice, args, keywords)
        return choice.function(*args, **keywords, **choice.keywords)

    @in_graph("tuned_compile")
    def compile(self, *args: object, **keywords: object) -> JITKernel:
        """The best kernel, with its `config`, `latency` and `ref_latency`."""
        choice = self._choose(args, keywords)
        try:
            return choice.label(choice.function.compile(*args, **keywords, **choice.keywords))
        except _Outdated:
            choice = self._choose_again(choice, args, keywords)
        return choice.label(choice.function.compile(*args, **keywords, **choice.keywords))

    def get_tir(self, *args: object, **keywords: object) -> PrimFunc:
        return self.compile(*args, **keywords).prim_func

    def get_kernel_source(self, *args: object, **keywords: object) -> str:
        return self.compile(*args, **keywords).get_kernel_source()

    def _choose(self, args: tuple[object, ...], keywords: dict[str, object]) -> _Choice:
        """Binding the arguments takes longer than a small kernel, so calls that are spelled alike skip it."""
        run_time, named = self._function._run_time, chain(zip(self._positional, args, strict=False), keywords.items())
        try:
            values = [_geometry(value) if name in run_time else cache_key(value) for name, value in named]
            spelling = (
                target_setting(),
                len(args),
                *keywords,
                *values,
                cache_key(args[len(self._positional) :]),
            )
            choice = self._by_spelling.get(spelling)
        except TypeError:  # The long way explains what is wrong.
            return self._bind_and_choose(args, keywords)
        return choice or self._by_spelling.setdefault(spelling, self._bind_and_choose(args, keywords))

    def _choose_again(self, outdated: _Choice, args: tuple[object, ...], keywords: dict[str, object]) -> _Choice:
        self._by_spelling.clear()
        for key, choice in list(self._choices.items()):
            if choice is outdated:
                self._choices.pop(key, None)
        return self._choose(args, keywords)

    def _bind_and_choose(self, args: tuple[object, ...], keywords: dict[str, object]) -> _Choice:
        given = self._given(args, keywords)
        parameters = self._signature.parameters.values()
        arguments = {p.name: p.default for p in parameters if p.default is not p.empty} | given
        key = self._key(arguments)
        choice = self._choices.get(key)
        if choice and choice.keywords.keys().isdisjoint(given):
            return choice
        space = self._candidates(args, keywords, arguments)
        tuned = dict.fromkeys(name for config in space.configs for name in config)
        if not tuned.keys().isdisjoint(given):
            return _Choice(self._function, {}, None, {name: arguments[name] for name in tuned if name in arguments})
        return self._choices.put(key, self._search(space, args, keywords, arguments))

    def _given(self, args: tuple[object, ...], keywords: dict[str, object]) -> dict[str, object]:
        """The arguments by name. Keywords that are not parameters, such as `T.const` sizes, are among them."""
        named = {name: value for name, value in keywords.items() if name in self._signature.parameters}
        try:
            return {**self._signature.bind_partial(*args, **named).arguments, **keywords}
        except TypeError as error:
            raise self._function._error(str(error)) from None

    def _key(self, arguments: Mapping[str, object]) -> Hashable:
        described = {
            name: _geometry(value) if name in self._function._run_time else value
            for name, value in sorted(arguments.items())
            if name not in self._unspecialized
        }
        return *described, self._function._key(described), target_setting()

    def _candidates(
        self, args: tuple[object, ...], keywords: dict[str, object], arguments: Mapping[str, object]
    ) -> Space:
        if isinstance(self._configs, Space):
            return self._configs
        wanted = inspect.signature(self._configs)
        by_name = {name: value for name, value in arguments.items() if name in wanted.parameters}
        # A function that does not take the whole call gets the arguments that it names.
        for positional, named in ((args, keywords), ((), by_name)):
            try:
                wanted.bind(*positional, **named)
            except TypeError:
                continue
            return Space(self._function, self._configs(*positional, **named), self._options.schedules)
        raise ArgumentError(f"`configs`: a function of {wanted} cannot take the arguments {', '.join(arguments)}")

    def _search(
        self,
        space: Space,
        args: tuple[object, ...],
        keywords: dict[str, object],
        arguments: Mapping[str, object],
    ) -> _Choice:
        function = self._function

        def variant(config: Config) -> JITFunction:
            return function._variant(space.pass_configs(config), space.schedule(config, function._schedule))

        def call_inputs(signature: Signature) -> list[object] | None:
            names = [param.name for param in signature.inputs]
            is_call = function._eager.is_kernel and all(name in arguments for name in names)
            return [arguments[name] for name in names] if is_call else None

        tuned = {name for config in space.configs for name in config}
        described = {
            name: text
            for name, value in arguments.items()
            if name not in tuned and name not in self._unspecialized
            if (text := _tensor_type(value) if name in function._run_time else spelled(value))
        }
        winner = best_candidate(
            function,
            dict(sorted(described.items())),
            space.configs,
            lambda config: Recipe.traced(variant(config), *args, **keywords, **space.parameters(config)),
            self._options,
            call_inputs,
            is_specialized=not self._unspecialized,
        )
        chosen = variant(winner.config)
        if not self._unspecialized:
            _hold_to_one_program(chosen)
        return _Choice(chosen, space.parameters(winner.config), winner, winner.config)


def _hold_to_one_program(function: JITFunction) -> None:
    """Its own cache traces again when a captured value changes, and a winner may be wrong for the new program."""
    trace, first = function._trace, list[PrimFunc]()

    def held(*args: Any) -> PrimFunc:
        func = trace(*args)
        if not first:
            first.append(func)
        elif not first[0].is_same(func):
            raise _Outdated
        return func

    vars(function)["_trace"] = held


def _geometry(value: Any) -> Hashable:
    """What a run-time argument adds to the key: a tensor's type and place, and nothing for a scalar."""
    if not hasattr(value, "shape"):
        return value is None
    strides = value.stride() if hasattr(value, "stride") else getattr(value, "strides", None)
    return tuple(value.shape), strides, value.dtype, place_of(value)


def _tensor_type(value: Any) -> str:
    try:
        view = view_anywhere(value)
    except Unusable:
        return ""
    strides = None if view.flags.c_contiguous else list(element_strides(view))
    return tensor_type(view.dtype.name, view.shape, strides)


def autotune(
    func: Callable[..., Any] | None = None,
    *,
    configs: Iterable[Config] | Callable[..., Iterable[Config]],
    do_not_specialize: Iterable[str] | None = None,
    **options: Any,
) -> Any:
    """Decorate a `@tw.jit` function, so that it searches `configs` for the parameters that its caller leaves out.

    `configs` is a list of dicts, or a function of the call's arguments that returns one. The other keywords are
    `warmup`, `rep`, `timeout`, `supply_type`, `supply_prog`, `ref_prog`, `rtol`, `atol`, `max_mismatched_ratio`,
    `skip_check`, `manual_check_prog`, `early_stop`, `early_stop_factor`, `cache_input_tensors`, `schedules`,
    `executor`, `tuning_file` and `progress`.
    """
    checked = Options().updated(options)
    candidates = list(configs) if isinstance(configs, Iterator) else configs
    unspecialized = [do_not_specialize] if isinstance(do_not_specialize, str) else list(do_not_specialize or ())

    def decorate(function: Any) -> TunedFunction:
        jitted = function if isinstance(function, JITFunction) else jit(function)
        if not isinstance(jitted, JITFunction):
            raise ArgumentError("a @T.prim_func has no parameters to tune", "Decorate the function that makes it.")
        return TunedFunction(jitted, candidates, checked, unspecialized)

    return decorate if func is None else decorate(func)
