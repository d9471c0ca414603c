"""Memory that ends at an inaccessible page, so that an access past it stops the process."""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

_LIBC = ctypes.CDLL(None)
_MOST_BYTES = 1 << 26


def against_a_guard_page(array, at_end):
    """A contiguous copy that touches an inaccessible page on one side."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def spans(arrays):
    """The ranges of addresses that arrays occupy, merged where they overlap."""
    merged = []
    for start, end in sorted(map(byte_bounds, arrays)):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def call_guarded(launch, at_end, *args):
    """Call on copies of the NumPy arguments, which keep their strides and overlaps, and copy back what changed."""
    arrays = [arg for arg in args if type(arg) is np.ndarray and arg.size and arg.flags.aligned]
    moved, copies = {}, []
    for start, end in spans(arrays):
        if end - start <= _MOST_BYTES:
            original = np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint8)
            copy = against_a_guard_page(original, at_end)
            copies.append((original, original.copy(), copy))
            for array in (array for array in arrays if start <= array.ctypes.data < end):
                moved[id(array)] = np.ndarray(array.shape, array.dtype, copy, array.ctypes.data - start, array.strides)
                moved[id(array)].flags.writeable = array.flags.writeable
    result = launch(*(moved.get(id(arg), arg) for arg in args))
    for original, before, copy in copies:
        np.copyto(original, copy, where=copy != before)
    return result
