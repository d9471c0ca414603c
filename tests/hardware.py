"""The GPU that the tests marked `gpu` run on: a real one, or the stand-in if STAND_IN names a vendor."""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import stand_in
from guard_pages import spans
from numpy.lib.array_utils import byte_bounds
from stand_in.model import MEMORY_BYTES

import tilewright as tw
from tilewright.ir.statements import Attach
from tilewright.ir.traversal import walk
from tilewright.runtime.gpu.device import BoundTensorMap
from tilewright.runtime.gpu.memory import Memory
from tilewright.runtime.gpu.places import VENDORS, current_gpu
from tilewright.runtime.gpu.submission import Submission
from tilewright.runtime.views import device_view


def _find():
    if vendor := os.environ.get("STAND_IN"):
        stand_in.install(vendor)
        return current_gpu(vendor)
    if os.path.exists("/dev/kfd"):  # PyTorch's own HIP runtime must be loaded before any other.
        import torch  # noqa: F401
    for vendor in VENDORS:
        with suppress(tw.DeviceError):
            if (gpu := current_gpu(vendor)).architecture:
                return gpu
    return None


GPU = _find()


def launch_on_copies(device, program, kernel, blocks, arguments):
    """Replaces the simulator's launch, so that a test written for host arrays runs its kernels on the GPU.

    The copies have the arrays' alignment, and overlap as they do.
    """
    if any(isinstance(stmt, Attach) for stmt in walk(program.host)):
        pytest.skip("the test passes an address in the host's memory")
    views = [each.tensor if isinstance(each, BoundTensorMap) else each for each in arguments]
    views = [view for view in views if isinstance(view, np.ndarray) and view.size]
    ranges = spans(views)
    if stand_in.machine and any(end - start > MEMORY_BYTES for start, end in ranges):
        pytest.skip("the stand-in has too little memory")
    submission, copies = Submission(GPU, GPU.architecture, []), []
    for start, end in ranges:
        memory = Memory(GPU, end - start + 256)
        copies.append((start, end, memory.address + start % 256 - start, memory))
        GPU.upload(memory.address + start % 256, start, end - start, submission.stream)

    def shift(address):
        return next((by for start, end, by, _ in copies if start <= address < end), 0)

    def moved(argument):
        if isinstance(argument, BoundTensorMap):
            return replace(argument, tensor=moved(argument.tensor))
        if isinstance(argument, np.generic):
            return argument
        address = argument.ctypes.data + shift(argument.ctypes.data)
        return device_view(address, argument.shape, argument.strides, argument.dtype)

    submission.launch(program, kernel, blocks, list(map(moved, arguments)))
    GPU.synchronize(submission.stream)
    for start, end in (byte_bounds(view) for view in views if view.flags.writeable):
        GPU.download(start, start + shift(start), end - start, submission.stream)
