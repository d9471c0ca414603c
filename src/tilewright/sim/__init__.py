"""Runs GPU code on the CPU, and checks it strictly."""

from tilewright.sim.amdgcn.run import run_amdgcn
from tilewright.sim.ptx.run import run_ptx
from tilewright.sim.ptx.tensor_maps import tensor_map
from tilewright.sim.statistics import Statistics

__all__ = ["Statistics", "run_amdgcn", "run_ptx", "tensor_map"]
