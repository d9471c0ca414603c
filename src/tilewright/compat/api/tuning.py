"""TileLang's entry points to a search, with its default tolerances and the members of its objects."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from tilewright import autotuner
from tilewright.compat.api.functions import jit
from tilewright.compat.api.kernels import adopted
from tilewright.compat.api.profilers import DEFAULTS
from tilewright.compat.refusals import refusing
from tilewright.errors import ArgumentError, CompileError
from tilewright.jit.decorator import JITFunction
from tilewright.jit.kernel import load
from tilewright.tuning.candidates import Space
from tilewright.tuning.decorator import TunedFunction
from tilewright.tuning.options import Options
from tilewright.tuning.trials import enclosing_inputs

_PROFILE_ARGS = """warmup rep timeout supply_type ref_prog supply_prog rtol atol max_mismatched_ratio skip_check
    manual_check_prog cache_input_tensors backend""".split()  # noqa: SIM905
"""In the order that `set_profile_args` takes them."""
_KERNEL_FILE = "kernel.tw"


def get_autotune_inputs() -> list[Any] | None:
    return enclosing_inputs.get()


def _with_defaults(options: Options) -> Options:
    """The tolerances are for a reference: TileLang does not compare candidates with each other."""
    return replace(options, **vars(options.tolerance.or_else(DEFAULTS))) if options.ref_prog else options


class AutoTuneImpl(TunedFunction):
    """Each of the search's options is an attribute."""

    def __init__(self, *args: object, **keywords: object) -> None:
        raise CompileError("`AutoTuneImpl` cannot be made from its parts", "Decorate with `tilelang.autotune`.")

    def __getattr__(self, name: str) -> Any:
        if name not in (option.name for option in fields(Options)):
            raise AttributeError(f"a tuned function has no attribute {name!r}")
        return getattr(self._options, name)

    @property
    def jit_impl(self) -> JITFunction:
        return self._function

    @property
    def configs(self) -> Any:
        return self._configs.configs if isinstance(self._configs, Space) else self._configs

    @property
    def do_not_specialize(self) -> tuple[str, ...]:
        return tuple(sorted(self._unspecialized))

    def get_tunner(self) -> AutoTuner:
        """TileLang spells it so."""
        return AutoTuner(self._function, self.configs).set_profile_args(**vars(self._options))


@functools.wraps(autotuner.autotune)
def autotune(func: Callable[..., Any] | None = None, **keywords: Any) -> Any:
    make = autotuner.autotune(**keywords)

    def adopt(function: Any) -> Any:
        tuned = make(function if isinstance(function, JITFunction) else jit(function))
        tuned.__class__, tuned._options = AutoTuneImpl, _with_defaults(tuned._options)
        return tuned

    return adopt if func is None else adopt(func)


class AutotuneResult(autotuner.AutotuneResult):
    """`libcode` and `func` are always the kernel's."""

    def __init__(
        self,
        latency: Any = None,
        config: Any = None,
        ref_latency: float | None = None,
        libcode: object = None,
        func: object = None,
        kernel: Any = None,
        hardware: str = "",
    ) -> None:
        super().__init__(kernel and adopted(kernel), config, latency, ref_latency, hardware)

    def save_to_disk(self, path: str | os.PathLike[str], verbose: bool = False) -> None:
        os.makedirs(path, exist_ok=True)
        self.kernel.save(Path(path, _KERNEL_FILE))

    @classmethod
    def load_from_disk(cls, path: str | os.PathLike[str], compile_args: object = None) -> Self | None:
        if not (file := Path(path, _KERNEL_FILE)).exists():
            return None
        kernel = load(file)
        return cls(kernel.latency, kernel.config, kernel.ref_latency, kernel=kernel)


@refusing(
    """cache_dir generate_cache_key jit_compile jit_elaborate jit_input_tensors ref_input_tensors ref_latency_cache
    set_kernel_parameters write_cache_dir"""
)
class AutoTuner(autotuner.AutoTuner):
    @property
    def fn(self) -> Callable[..., Any]:
        return self._function

    @property
    def compile_args(self) -> SimpleNamespace:
        return SimpleNamespace(out_idx=self._out_idx, target=self._target, pass_configs=self._pass_configs)

    @property
    def profile_args(self) -> Options:
        return self._options

    def set_profile_args(self, *values: Any, **options: Any) -> Self:
        return super().set_profile_args(**dict(zip(_PROFILE_ARGS, values, strict=False)), **options)

    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        use_pipeline: object = None,
        enable_grouped_compile: object = None,
        group_compile_size: object = None,
        benchmark_devices: object = None,
        benchmark_multi_gpu: object = None,
        early_stop: bool | None = None,
        early_stop_factor: float | None = None,
        on_trial: object = None,
        **options: Any,
    ) -> autotuner.AutotuneResult:
        """The five parameters after `timeout` say how TileLang shares out the work, and are hints."""
        if on_trial is not None:
            raise ArgumentError(
                "`on_trial` is not supported: candidates are timed in rounds, and not one by one",
                'Call `set_log_level("INFO")` to see each candidate.',
            )
        stopping = {"early_stop": early_stop, "early_stop_factor": early_stop_factor}
        return super().run(warmup, rep, timeout, **{k: v for k, v in stopping.items() if v is not None}, **options)

    __call__ = run

    def _search(self, options: Options) -> AutotuneResult:
        return AutotuneResult(**vars(super()._search(_with_defaults(options))))
