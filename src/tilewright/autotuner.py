"""Searches a kernel's compile-time parameters for the fastest."""

from tilewright.tuning.decorator import autotune
from tilewright.tuning.problem import AutotuneResult
from tilewright.tuning.trials import set_autotune_inputs
from tilewright.tuning.tuner import AutoTuner

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "set_autotune_inputs"]
