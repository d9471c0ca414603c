"""A machine with two GPUs, for a machine with none: `STAND_IN=cuda pytest -m gpu`, or `STAND_IN=hip`.

It is a shared library under the driver's own name, so the real `cuda-bindings` and ctypes stand between it and
Tilewright. It launches into the simulator, as late as the rules of streams allow, and refuses what the driver's
documentation calls an error. PyTorch gets just enough of a GPU build to hold tensors on it, and there is a small CuPy.
"""

import importlib

machine = None


def install(vendor):
    global machine
    from stand_in import cupy, pytorch

    machine = importlib.import_module(f"stand_in.{vendor}").install()
    pytorch.install(machine)
    cupy.install(machine)
