"""Timing and checking: `from tilewright.profiler import do_bench`."""

from tilewright.tuning.profile import Profile
from tilewright.tuning.profiler import Profiler
from tilewright.tuning.supply import TensorSupplyType, get_tensor_supply
from tilewright.tuning.timing import do_bench

__all__ = ["Profile", "Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]
