"""The autotuner as an object."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from tilewright.errors import ArgumentError, CompileError
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.schedule import Schedule, as_schedule
from tilewright.jit.decorator import JITFunction
from tilewright.jit.kernel import JITKernel
from tilewright.jit.pass_configs import apply_pass_configs, as_pass_configs
from tilewright.runtime.target import resolve_target
from tilewright.tuning.candidates import Config, Recipe, Space
from tilewright.tuning.options import Options
from tilewright.tuning.problem import AutotuneResult
from tilewright.tuning.recall import best_candidate
from tilewright.tuning.trials import enclosing_inputs


class AutoTuner:
    """Tunes a function that takes a candidate's entries as keywords, and returns a `@T.prim_func` or a kernel."""

    def __init__(self, fn: Callable[..., Any], configs: Iterable[Config] | Callable[[], Iterable[Config]]) -> None:
        if not callable(fn):
            raise ArgumentError(f"AutoTuner: expected a function that makes a kernel, got a {type(fn).__name__}")
        self._function = fn
        self.configs = Space(fn, configs() if callable(configs) else configs, None).configs
        self._options = Options(timeout=180)
        self.set_compile_args()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> Self:
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: object = None,
        target: object = None,
        execution_backend: object = None,
        target_host: object = None,
        verbose: object = None,
        pass_configs: object = None,
        compile_flags: object = None,
        *,
        schedule: Schedule | None = None,
    ) -> Self:
        """The keywords of `tw.compile`."""
        resolve_target(target)
        self._out_idx, self._target, self._pass_configs = out_idx, target, as_pass_configs(pass_configs)
        self._schedule = as_schedule(schedule)
        return self

    def set_profile_args(self, **options: Any) -> Self:
        """The checking and timing keywords of `tw.autotune`."""
        if (inputs := enclosing_inputs.get()) is not None:  # `run` may come after the `with` block has ended.
            options["supply_prog"] = lambda _: inputs
        self._options = self._options.updated(options)
        return self

    def run(
        self, warmup: float | None = None, rep: float | None = None, timeout: float | None = None, **options: Any
    ) -> AutotuneResult:
        """Search. The defaults are those of `set_profile_args`, or else 25 ms, 100 ms and 180 s."""
        budgets = {"warmup": warmup, "rep": rep, "timeout": timeout}
        options |= {name: budget for name, budget in budgets.items() if budget is not None}
        return self._search(self._options.updated(options))

    __call__ = run

    def _search(self, options: Options) -> AutotuneResult:
        space = Space(self._function, self.configs, options.schedules)
        winner = best_candidate(self._function, {}, space.configs, partial(self._trace, space), options)
        return AutotuneResult(winner.label(self._trace(space, winner.config).build()), *winner)

    def _trace(self, space: Space, config: Config) -> Recipe:
        if isinstance(self._function, JITFunction):
            recipe = Recipe.traced(self._function, **space.parameters(config))
        elif isinstance(made := self._function(**space.parameters(config)), JITKernel):
            recipe = Recipe.of(made)
        elif isinstance(made, PrimFunc):
            recipe = Recipe(made, self._out_idx, resolve_target(self._target), self._schedule)
        else:
            raise CompileError(f"expected a @T.prim_func or a kernel, got {made!r}")
        func = apply_pass_configs(recipe.func, {**self._pass_configs, **space.pass_configs(config)})
        return replace(recipe, func=func, schedule=space.schedule(config, recipe.schedule))
