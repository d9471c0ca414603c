"""`@tw.autotune`: a `@tw.jit` function that chooses some of its own compile-time arguments."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.autotuner.options import Config, Options, checked_configs, parameters_of
from tilewright.autotuner.search import AutotuneResult, search
from tilewright.decorator import BoundMethod, JITFunction, jit
from tilewright.errors import ArgumentError
from tilewright.frontend.functions import PrimFunc
from tilewright.kernel import JITKernel
from tilewright.runtime.drivers.libraries import place_of
from tilewright.settings import compatibility


@dataclass(frozen=True)
class _Choice:
    """What to call for one set of arguments, and the keywords to add. With no `result`, the caller chose."""

    function: JITFunction
    keywords: Config
    result: AutotuneResult | None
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
        self._configs = configs if callable(configs) else checked_configs(configs, function)
        self._choices: dict[Hashable, _Choice] = {}
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    def __call__(self, *args: object, **keywords: object) -> Any:
        if not self._function._eager.is_kernel:
            return self.compile(*args, **keywords)
        choice = self._choose(args, keywords)
        return choice.function(*args, **keywords, **choice.keywords)

    def compile(self, *args: object, **keywords: object) -> JITKernel:
        """The best kernel, with its `config`, `latency` and `ref_latency`."""
        choice = self._choose(args, keywords)
        return choice.label(choice.function.compile(*args, **keywords, **choice.keywords))

    def get_tir(self, *args: object, **keywords: object) -> PrimFunc:
        return self.compile(*args, **keywords).prim_func

    def get_kernel_source(self, *args: object, **keywords: object) -> str:
        return self.compile(*args, **keywords).get_kernel_source()

    def _choose(self, args: tuple[object, ...], keywords: dict[str, object]) -> _Choice:
        given = self._given(args, keywords)
        parameters = self._signature.parameters.values()
        arguments = {p.name: p.default for p in parameters if p.default is not p.empty} | given
        key = self._key(arguments)
        choice = self._choices.get(key)
        if choice and choice.config.keys().isdisjoint(given):
            return choice
        configs = self._candidates(args, keywords, arguments)
        tuned = dict.fromkeys(name for config in configs for name in config)
        if not tuned.keys().isdisjoint(given):
            return _Choice(self._function, {}, None, {name: arguments[name] for name in tuned if name in arguments})
        self._choices[key] = self._search(configs, args, keywords, arguments)
        return self._choices[key]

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
        return *described, self._function._key(described), os.environ.get("TILEWRIGHT_TARGET"), compatibility.target

    def _candidates(
        self, args: tuple[object, ...], keywords: dict[str, object], arguments: Mapping[str, object]
    ) -> Sequence[Config]:
        if isinstance(self._configs, list):
            return self._configs
        wanted = inspect.signature(self._configs)
        by_name = {name: value for name, value in arguments.items() if name in wanted.parameters}
        # A function that does not take the whole call gets the arguments that it names.
        for positional, named in ((args, keywords), ((), by_name)):
            try:
                wanted.bind(*positional, **named)
            except TypeError:
                continue
            return checked_configs(self._configs(*positional, **named), self._function)
        raise ArgumentError(f"`configs`: a function of {wanted} cannot take the arguments {', '.join(arguments)}")

    def _search(
        self,
        configs: Sequence[Config],
        args: tuple[object, ...],
        keywords: dict[str, object],
        arguments: Mapping[str, object],
    ) -> _Choice:
        # Each candidate has a cache of its own, so that the losers' code is freed when the search ends.
        variants = {id(config): self._function._variant(config.get("pass_configs")) for config in configs}

        def build(config: Config) -> JITKernel:
            return variants[id(config)].compile(*args, **keywords, **parameters_of(config))

        def call_inputs(kernel: JITKernel) -> list[object] | None:
            names = [param.name for param in kernel._signature.inputs]
            is_call = self._function._eager.is_kernel and all(name in arguments for name in names)
            return [arguments[name] for name in names] if is_call else None

        result = search(build, configs, self._options, call_inputs)
        return _Choice(variants[id(result.config)], parameters_of(result.config), result, result.config)


def _geometry(value: Any) -> Hashable:
    """What a run-time argument adds to the key: a tensor's type, and nothing for a scalar."""
    if not hasattr(value, "shape"):
        return value is None
    strides = value.stride() if hasattr(value, "stride") else getattr(value, "strides", None)
    return tuple(value.shape), strides, str(value.dtype), place_of(value)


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
    `skip_check`, `manual_check_prog`, `early_stop`, `early_stop_factor` and `cache_input_tensors`.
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
