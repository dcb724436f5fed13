"""The only module that imports CuPy or loads the CUDA driver, so that the tests can substitute doubles."""

from __future__ import annotations

import ctypes
import importlib
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

MODULE = "cupy"

# CUDA's fixed addresses for the two default streams: the process's, and a different one in every thread.
# Address 0 means the first, or in CuPy the second if CUPY_CUDA_PER_THREAD_DEFAULT_STREAM is set.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


def get_cupy() -> Any:
    """Import CuPy."""
    return importlib.import_module(MODULE)


@cache
def load_driver() -> Any:
    """Load the CUDA driver library, or raise OSError."""
    return ctypes.CDLL("libcuda.so.1")


def is_cupy_array(value: object) -> bool:
    """Whether `value` is a CuPy array. It does not import CuPy."""
    return isinstance(value, getattr(sys.modules.get(MODULE), "ndarray", ()))


def get_queue_key() -> Hashable:
    """Identify the current device and stream. Work is ordered, and pooled memory reusable, only within one key.

    The key refers to the stream, so that its address cannot be reused for another.
    """
    cuda = get_cupy().cuda
    stream = cuda.get_current_stream()
    return cuda.runtime.getDevice(), stream, stream.ptr == PER_THREAD_STREAM and threading.current_thread()


@contextmanager
def use_stream(address: int) -> Iterator[None]:
    """Make a stream that CuPy does not own its current one. The stream must never be destroyed, as torch's are not."""
    cuda = get_cupy().cuda
    previous_stream = cuda.get_current_stream()
    try:
        with cuda.Stream.from_external(_ExternalStream(address)):
            yield
    finally:
        previous_stream.use()  # leaving a `with` restores the enclosing one, and discards the caller's `use()`


def from_torch(tensor: Any) -> Any:
    """Return a CuPy array that shares a CUDA tensor's memory, ready on the current stream.

    torch does not export to a per-thread stream. Those synchronize with the legacy stream, so it is used instead.
    """
    per_thread = get_cupy().cuda.get_current_stream().ptr == PER_THREAD_STREAM
    with use_stream(LEGACY_STREAM) if per_thread else nullcontext():
        return get_cupy().from_dlpack(tensor)


class _ExternalStream(NamedTuple):
    """A stream in the protocol that CuPy reads."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address
