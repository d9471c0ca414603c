"""TileLang's entry points that lead to a check, with its default tolerances. Tilewright's own have stricter ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.jit import decorator, kernel
from tilewright.profiling.comparison import Tolerance, assert_close
from tilewright.profiling.profiler import Profiler

_Made = TypeVar("_Made")

DEFAULTS = Tolerance(rtol=1e-2, atol=1e-2, max_mismatched_ratio=0.01)


class _Kernel(kernel.JITKernel):
    def get_profiler(self, *args: Any, **keywords: Any) -> Profiler:
        profiler = super().get_profiler(*args, **keywords)
        profiler._defaults = DEFAULTS
        return profiler


class _Function(decorator.JITFunction):
    def _kernel(self, *args: Any, **keywords: Any) -> kernel.JITKernel:
        return adopted(super()._kernel(*args, **keywords))

    def _variant(self, *args: Any, **keywords: Any) -> decorator.JITFunction:
        return adopted(super()._variant(*args, **keywords))


def adopted(made: _Made) -> _Made:
    """A new kernel, or a function that makes them, as TileLang's."""
    for own, tilelangs in ((kernel.JITKernel, _Kernel), (decorator.JITFunction, _Function)):
        if type(made) is own:
            made.__class__ = tilelangs  # type: ignore[assignment]
    return made


@functools.wraps(kernel.compile)
def compile(*args: Any, **keywords: Any) -> kernel.JITKernel:
    return adopted(kernel.compile(*args, **keywords))


@functools.wraps(decorator.jit)
def jit(func: Callable[..., Any] | None = None, **keywords: Any) -> Any:
    made = decorator.jit(func, **keywords)
    return adopted(made) if func is not None else lambda function: adopted(made(function))


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    *args: Any,
    **keywords: Any,
) -> None:
    assert_close(tensor_a, tensor_b, rtol, atol, max_mismatched_ratio, *args, **keywords)
