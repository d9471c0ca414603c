"""`jit`, and a decorated function with the members of TileLang's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from tilewright.compat.api.kernels import JITKernel, adopted, compile, compile_each, following_attributes
from tilewright.errors import CompileError
from tilewright.frontend.functions import PrimFunc
from tilewright.jit import decorator, kernel
from tilewright.jit.pass_configs import as_pass_configs

_KERNEL_HINTS = ("execution_backend", "target_host", "verbose", "compile_flags")


def _option(name: str, check: Callable[[object], object] = lambda value: value) -> property:
    """One of the decorator's arguments. Assigning to it drops the kernels that were made with the old value."""

    def assign(function: JITImpl, value: object) -> None:
        setattr(function, name, check(value))
        function._start_caches()

    return property(lambda function: getattr(function, name), assign)


class JITImpl(decorator.JITFunction):
    execution_backend = target_host = verbose = compile_flags = debug_root_path = None
    out_idx, target, pass_configs = _option("_out_idx"), _option("_target"), _option("_pass_configs", as_pass_configs)

    def __init__(self, *args: object, **keywords: object) -> None:
        raise CompileError("`JITImpl` cannot be made from its parts", "Decorate a function with `tilelang.jit`.")

    @property
    def signature(self) -> inspect.Signature:
        return self._source.signature

    @property
    def func(self) -> Callable[..., PrimFunc]:
        """Takes the function's arguments, and gives its program."""

        @functools.wraps(self._source.function)
        def trace(*args: object, **keywords: object) -> PrimFunc:
            return self.get_tir(*args, **keywords)

        vars(trace).update(orig_func=self._source.function, signature=self.signature)
        return trace

    @property
    def func_source(self) -> str:
        self._source.require_text()
        return inspect.getsource(self._source.function)

    @property
    def mode(self) -> str:
        return "eager" if self._eager.is_kernel else "lazy"

    def is_lazy_mode(self) -> bool:
        return self.mode == "lazy"

    def initialize_jit_mode(self, *args: object, **kwargs: object) -> str:
        return self.mode

    def parse_cache_key(self, *args: object, **kwargs: object) -> Hashable:
        """Equal for calls whose compile-time arguments are."""
        return self._key(self._compile_time(self._bind(args, kwargs, partial=True)))

    def par_compile(
        self,
        configs: Iterable[Mapping[str, object] | tuple[object, ...]],
        num_workers: int | None = None,
        ignore_error: bool = False,
        executor: object = None,
    ) -> list[JITKernel | None]:
        """A kernel for each dict of keywords, or tuple of arguments."""

        def make(config: Mapping[str, object] | tuple[object, ...]) -> kernel.JITKernel:
            return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)

        return compile_each(configs, make, ignore_error)

    def _trace(self, *args: Any) -> PrimFunc:
        return following_attributes(super()._trace(*args))

    def _kernel(self, *args: Any, **keywords: Any) -> kernel.JITKernel:
        hints = {name: getattr(self, name) for name in (*_KERNEL_HINTS, "pass_configs")}
        return adopted(super()._kernel(*args, **keywords), _named_target=self.target, **hints)


@functools.wraps(decorator.jit)
def jit(func: Any = None, *, debug_root_path: object = None, **keywords: Any) -> Any:
    decorate = decorator.jit(**keywords)

    def adopt(function: Any) -> JITKernel | decorator.JITFunction:
        if isinstance(function, PrimFunc):
            return compile(function, **keywords)
        made: decorator.JITFunction = decorate(function)
        made.__class__ = JITImpl
        vars(made).update({name: keywords.get(name) for name in _KERNEL_HINTS}, debug_root_path=debug_root_path)
        return made

    return adopt if func is None else adopt(func)
