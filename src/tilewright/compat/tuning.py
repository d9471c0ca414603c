"""TileLang's entry points to a search, with its default tolerances."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright import autotuner
from tilewright.compat.tolerances import DEFAULTS, adopted, jit
from tilewright.jit import decorator
from tilewright.tuning.options import Options


def _with_defaults(options: Options) -> Options:
    """They are for a reference. TileLang does not compare candidates with each other."""
    return replace(options, **vars(options.tolerance.or_else(DEFAULTS))) if options.ref_prog else options


@functools.wraps(autotuner.autotune)
def autotune(func: Callable[..., Any] | None = None, **keywords: Any) -> Any:
    make = autotuner.autotune(**keywords)

    def decorate(function: Any) -> Any:
        tuned = make(function if isinstance(function, decorator.JITFunction) else jit(function))
        tuned._options = _with_defaults(tuned._options)
        return tuned

    return decorate if func is None else decorate(func)


class AutoTuner(autotuner.AutoTuner):
    def _search(self, options: Options) -> autotuner.AutotuneResult:
        result = super()._search(_with_defaults(options))
        adopted(result.kernel)
        return result
