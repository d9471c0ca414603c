"""Timing and checking: `from tilewright.profiler import do_bench`."""

from tilewright.profiling.profiler import Profiler
from tilewright.profiling.roofline import Profile
from tilewright.profiling.supply import TensorSupplyType, get_tensor_supply
from tilewright.profiling.timing import do_bench

__all__ = ["Profile", "Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]
