"""The doubles' GPUs. Work is done at once, but every access is checked as if it were queued on its stream.

The machine catches memory that is out of bounds, freed or on another GPU; a read or write that is not ordered after
another stream's; and pooled memory that is freed while another stream may still use it.
"""

import itertools
import math
import threading
import weakref
from collections import Counter

import numpy as np


class Fault(AssertionError):
    """An operation that is incorrect on a real GPU, possibly without an error."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class Machine:
    """The settings that a test may change, and the records that it may inspect."""

    def __init__(self):
        self.gpus, self.capability, self.multiprocessors, self.shared_bytes = 2, "90", 132, 232448  # two H100s
        self.cuda_error = None  # the status with which CUDA fails to start
        self.cuda_version, self.cudnn_version = 13000, 91900
        self.is_capturing = self.fails_launches = False
        self.edit_source = lambda source: source  # applied to each kernel before it is compiled
        self.get_status = lambda call: 0  # the status for a `cudnn.RecordedCall`
        self.layout_by_algorithm = False  # whether each algorithm lays out its weights differently
        self.full = None  # "pool" if CuPy's pool holds all the free memory, or "gpu" if there is none
        self.largest_block = math.inf  # the most bytes that the pool can find for one array
        self.per_thread_default = False  # as with CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1
        self.pinned, self.unread = [], []  # pinned host arrays; the queue and sequence number of each upload from one
        self.counts = Counter()  # synchronize, upload, take, scatter, elementwise, product, launch, compile
        self.calls, self.allocations, self.faults = [], [], []  # cudnn.RecordedCall; bytes; Fault


current = Machine()


class _Thread(threading.local):
    def __init__(self):
        self.device, self.devices, self.pooled = 0, [], True
        self.streams, self.entered = {}, {}  # by GPU: the current stream, and those of the `with` blocks


thread = _Thread()


def record_fault(message):
    """Return a fault, and record it in case the caller swallows the exception."""
    current.faults.append(Fault(message))
    return current.faults[-1]


class Queue:
    """The order of work on one stream. Only `synchronize` and the legacy stream's implicit rule order two."""

    _addresses = itertools.count(0x1000, 0x10)
    by_address = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(self, blocking, address=None):
        self.address = next(self._addresses) if address is None else address
        self.blocking, self.queued, self.finished = blocking, 0, 0
        self.by_address[self.address] = self

    def synchronize(self):
        current.counts["synchronize"] += 1
        self.finished = self.queued

    def is_ordered_after(self, other, sequence_number):
        implicit = self.blocking and other.blocking and 0 in (self.address, other.address)
        return other is self or implicit or sequence_number <= other.finished


DEFAULT = Queue.by_address[1] = Queue(blocking=True, address=0)  # 1 is CUDA's other name for it
PER_THREAD = Queue(blocking=True, address=2)


def get_queue():
    stream = thread.streams.get(thread.device)
    return Queue.by_address[stream.ptr] if stream else PER_THREAD if current.per_thread_default else DEFAULT


def is_pinned(address):
    return any(0 <= address - array.ctypes.data < array.nbytes for array in current.pinned)


def record_upload(host):
    """Pageable memory is copied before the call returns. Pinned memory is read only when the stream gets there."""
    current.counts["upload"] += 1
    if is_pinned(host.ctypes.data):
        current.unread.append((get_queue(), get_queue().queued + 1))


class Memory:
    """One allocation. It starts full of NaN."""

    _live = {}  # noqa: RUF012

    def __new__(cls, size):
        if current.full and not thread.pooled:
            raise CUDARuntimeError(2)
        if size > current.largest_block:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        return super().__new__(cls)

    def __init__(self, size):
        self.bytes = np.full(size, 0xFF, np.uint8)
        self.ptr, self.device = self.bytes.ctypes.data, thread.device
        self._pool, self._machine = get_queue() if thread.pooled else None, current
        self._reads, self._writes = {}, {}
        self._live[self.ptr] = size, weakref.ref(self)
        current.allocations.append(size)

    def __del__(self):
        self._live.pop(self.ptr, None)
        if self._pool and not all(self._pool.is_ordered_after(*use) for use in self._reads.items()):
            self._machine.faults.append(Fault("Memory went back to one stream's pool while another may be using it."))

    def record_access(self, write=False, queue=None):
        queue = queue or get_queue()
        if self.device != thread.device and len(self.bytes):
            raise record_fault(f"Memory on GPU {self.device} was used from GPU {thread.device}.")
        if not all(queue.is_ordered_after(*use) for use in list((self._reads if write else self._writes).items())):
            raise record_fault("Memory was used on one stream with no order after its use on another.")
        queue.queued += 1
        self._reads[queue] = queue.queued
        if write:
            self._writes[queue] = queue.queued

    @classmethod
    def find_range(cls, address, size):
        """The allocation that holds all of these bytes."""
        if memory := cls.find_containing(address, size):
            return memory
        raise record_fault(f"{size} bytes at {address:#x} are not within a live allocation on the GPU.")

    @classmethod
    def find_containing(cls, address, size=1):
        for start, (length, reference) in cls._live.copy().items():
            if start <= address and address + size <= start + length and (memory := reference()):
                return memory
        return None
