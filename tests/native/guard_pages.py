"""Arrays between guard pages, so that an out-of-bounds access terminates the process."""

import ctypes
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def copy_with_guard_pages(array, at_end=True):
    """A copy of `array` whose last byte (or first, if `at_end` is false) is adjacent to a guard page."""
    accessible_bytes = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, accessible_bytes + mmap.PAGESIZE):
        assert _protect(memory.ctypes.data + start, mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + (accessible_bytes - array.nbytes) * at_end)
    copy[...] = array
    return copy
