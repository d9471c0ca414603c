"""Searches a kernel's compile-time parameters for the fastest."""

from tilewright.autotuner.decorator import autotune
from tilewright.autotuner.problem import AutotuneResult
from tilewright.autotuner.trials import set_autotune_inputs
from tilewright.autotuner.tuner import AutoTuner

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "set_autotune_inputs"]
