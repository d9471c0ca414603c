"""Memory that ends at an inaccessible page, so that an access past it stops the process."""

import ctypes
import mmap

import numpy as np

_LIBC = ctypes.CDLL(None)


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
