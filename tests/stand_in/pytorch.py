"""Gives PyTorch's CPU build the stand-in's GPUs. An operation waits for the current stream, and then runs at once."""

import ctypes
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stand_in import model
from tilewright.targets.host.abi import DLTensor

_NEEDS_NO_DATA = {"__get__", "data_ptr", "stride", "is_neg", "is_conj", "numel", "element_size", "view", "detach"}
_NEEDS_NO_DATA |= {"__getitem__", "resolve_conj", "__hash__", "untyped_storage", "storage_offset", "is_floating_point"}
_plain = torch._C.DisableTorchFunctionSubclass
machine = None


class _State(threading.local):
    def __init__(self):
        self.streams = {}


_state = _State()


def _current_stream(index):
    return _state.streams.get(index, 0)


def _wait(index):
    stream = machine.stream_of(index, _current_stream(index))
    assert stream.captured is None, "the stand-in cannot capture PyTorch's operations"
    machine.drain(stream)
    assert not machine.has_faulted, machine.refusals


def _on_gpu(index, tensor):
    with _plain():
        storage = tensor.untyped_storage()
        machine.adopt(index, storage.data_ptr(), storage.nbytes(), storage)
        tensor = tensor if isinstance(tensor, GpuTensor) else tensor.as_subclass(GpuTensor)
    tensor.gpu = index
    return tensor


class GpuTensor(torch.Tensor):
    is_cuda, is_cpu = True, False
    device = property(lambda self: torch.device("cuda", self.gpu))

    def get_device(self):
        return self.gpu

    def cpu(self):
        _wait(self.gpu)
        with _plain():
            return self.as_subclass(torch.Tensor).clone()

    def numpy(self, force=False):
        assert force, "a tensor on a GPU is no NumPy array"
        return self.cpu().numpy(force=True)

    def __repr__(self):
        return f"<tensor on {self.device}>"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        (index,) = {leaf.gpu for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GpuTensor)}
        if function.__name__ not in _NEEDS_NO_DATA:
            _wait(index)
        with _plain():
            result = function(*args, **kwargs or {})
        return (
            result if isinstance(result, torch.Size) else tree_map_only(torch.Tensor, partial(_on_gpu, index), result)
        )


def _gpu_named(device):
    device = torch.device(device) if isinstance(device, str) else device
    return device.index or 0 if isinstance(device, torch.device) and device.type == "cuda" else None


def _factory(original):
    def make(*args, device=None, **options):
        if (index := _gpu_named(device)) is None:
            return original(*args, device=device, **options)
        return _on_gpu(index, original(*args, **options))

    return make


def _to(tensor, *args, original=torch.Tensor.to, **options):
    if (index := _gpu_named(args[0] if args else None)) is None:
        return original(tensor, *args, **options)
    return _on_gpu(index, original(tensor.cpu().clone(), "cpu", *args[1:], **options))


class Stream:
    def __init__(self, device=0):
        self.gpu, self.cuda_stream = device, machine.new(model.Stream(device))

    def synchronize(self):
        machine.drain(machine.handles[self.cuda_stream])


@contextmanager
def _using(stream):
    previous, _state.streams = _state.streams, _state.streams | {stream.gpu: stream.cuda_stream}
    try:
        yield
    finally:
        _state.streams = previous


class Graph:
    def replay(self):
        machine.stream_of(0, _current_stream(0)).pending.extend(self.work)


@contextmanager
def _capturing(graph):
    machine.drain_all()
    with _using(side := Stream()):
        stream = machine.handles[side.cuda_stream]
        stream.captured = []
        try:
            yield
        finally:
            graph.work, stream.captured = stream.captured, None
    assert not stream.is_spoiled, machine.refusals


def _relabel_in_dlpack():
    """The CPU's launcher asks DLPack's table of C functions where a tensor is."""
    api, name = ctypes.pythonapi, b"dlpack_exchange_api"
    opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    table = (ctypes.c_void_p * 7).from_address(opener(torch.Tensor.__dlpack_c_exchange_api__, name))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    original = prototype(table[5])

    @prototype
    def describe(tensor, address):
        status = original(tensor, address)
        if isinstance(tensor, GpuTensor):
            DLTensor.from_address(address).device = {"cuda": 2, "hip": 10}[machine.vendor]
        return status

    copy = (ctypes.c_void_p * 7)(*table[:5], ctypes.cast(describe, ctypes.c_void_p), table[6])
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(("PyCapsule_New", api))
    torch.Tensor.__dlpack_c_exchange_api__, _relabel_in_dlpack.kept = new(copy, name, None), (copy, describe, name)


def install(given):
    global machine
    machine = given
    setattr(torch.version, machine.vendor, "7.0" if machine.vendor == "hip" else "13.0")
    for name in ("empty", "empty_strided", "zeros", "ones", "rand", "randn"):
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.Tensor.to, torch.Tensor.cuda = _to, lambda tensor, index=0: _to(tensor, f"cuda:{index}")
    torch._C._cuda_getCurrentRawStream = _current_stream
    torch.accelerator.is_available = lambda: True
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: len(machine.gpus),
        synchronize=lambda device=None: machine.drain_all(),
        empty_cache=lambda: None,
        device=nullcontext,
        current_stream=lambda index=0: SimpleNamespace(cuda_stream=_current_stream(index)),
        Stream=Stream,
        stream=_using,
        CUDAGraph=Graph,
        graph=_capturing,
    )
    _relabel_in_dlpack()
