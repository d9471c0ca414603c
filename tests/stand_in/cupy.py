"""The little of CuPy that Tilewright and its tests use, on the stand-in's GPUs."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from stand_in import model

machine = None
_devices, _streams = [0], []


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        _devices.append(self.id)

    def __exit__(self, *error):
        _devices.pop()


class Stream:
    def __init__(self, non_blocking):
        self.device_id, self.ptr = _devices[-1], machine.new(model.Stream(_devices[-1]))

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *error):
        _streams.pop()


def get_current_stream(device_id):
    return next((each for each in reversed(_streams) if each.device_id == device_id), SimpleNamespace(ptr=0))


def alloc(size):
    return machine.new_memory(_devices[-1], size)


class ndarray:
    def __init__(self, shape, dtype, memptr, strides):
        self._hold(np.ndarray(shape, dtype, memptr, strides=strides), _devices[-1])

    def _hold(self, array, index):
        self._array, self.device = array, Device(index)
        self.data = SimpleNamespace(ptr=array.ctypes.data if array.size else 0, device_id=index)
        self.shape, self.strides, self.dtype, self.itemsize = array.shape, array.strides, array.dtype, array.itemsize
        return self

    def _viewed(self, array):
        assert np.shares_memory(array, self._array)
        return object.__new__(ndarray)._hold(array, self.device.id)

    def __getitem__(self, index):
        return self._viewed(self._array[index])

    def reshape(self, shape):
        return self._viewed(self._array.reshape(shape))

    def view(self, dtype):
        return self._viewed(self._array.view(dtype))

    def get(self):
        machine.drain(machine.stream_of(self.device.id, get_current_stream(self.device.id).ptr))
        return self._array.copy()


def empty(shape, dtype):
    return ndarray(shape, dtype, alloc(np.empty(shape, dtype).nbytes), None)


def asarray(values):
    result = empty(values.shape, values.dtype)
    result._array[...] = values
    return result


def copyto(target, source):
    assert target.device.id == source.device.id == _devices[-1]
    target._array[...] = source.get()


def install(given):
    global machine
    machine, module = given, ModuleType("cupy")
    runtime = SimpleNamespace(is_hip=machine.vendor == "hip")
    cuda = SimpleNamespace(
        Device=Device, Stream=Stream, get_current_stream=get_current_stream, alloc=alloc, runtime=runtime
    )
    vars(module).update(ndarray=ndarray, empty=empty, asarray=asarray, copyto=copyto, cuda=cuda)
    module.ascontiguousarray = lambda array: asarray(array.get())
    sys.modules["cupy"] = module
