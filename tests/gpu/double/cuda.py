"""The double of `cupy.cuda`: devices, streams and cuBLAS."""

import contextlib as _contextlib
from types import SimpleNamespace as _Namespace

import numpy as _np

from tests.gpu.double import machine as _machine
from tests.gpu.double.array import BFLOAT16 as _BFLOAT16
from tests.gpu.double.machine import thread as _thread


class Device:
    def __init__(self, device=None):
        self.id = _thread.device if device is None else device

    def __enter__(self):
        if self.id >= _machine.current.gpus:
            raise runtime.CUDARuntimeError(101)
        _thread.devices.append(_thread.device)
        _thread.device = self.id
        return self

    def __exit__(self, *args):
        _thread.device = _thread.devices.pop()

    @property
    def compute_capability(self):
        return _machine.current.capability


class Stream:
    """`Device` has no `synchronize` here, so nothing can wait for a whole GPU."""

    def __init__(self, null=False, non_blocking=False, ptds=False):
        self._queue = _machine.DEFAULT if null else _machine.PER_THREAD if ptds else _machine.Queue(not non_blocking)
        self.ptr = self._queue.address

    @classmethod
    def from_external(cls, obj):
        stream, (version, address) = cls(null=True), obj.__cuda_stream__()
        assert version == 0
        stream._queue, stream.ptr = _machine.Queue.by_address[address], address
        return stream

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        _thread.entered.setdefault(_thread.device, [Stream.null]).append(self)
        return self.use()

    def __exit__(self, *args):
        _thread.entered[_thread.device].pop()
        _thread.entered[_thread.device][-1].use()

    def use(self):
        _thread.streams[_thread.device] = self
        return self

    def synchronize(self):
        self._queue.synchronize()


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


def get_current_stream():
    return _thread.streams.get(_thread.device, Stream.ptds if _machine.current.per_thread_default else Stream.null)


@_contextlib.contextmanager
def using_allocator(allocator=None):
    assert allocator is None, "None, which turns the pool off, is all that the double offers"
    previous, _thread.pooled = _thread.pooled, False
    try:
        yield
    finally:
        _thread.pooled = previous


def get_cublas_handle():
    return 0xB1A5


def _require_initialized(answer):
    if _machine.current.cuda_error:
        raise runtime.CUDARuntimeError(_machine.current.cuda_error)
    return answer


_TYPES = {0: _np.dtype("f4"), 1: _np.dtype("f8"), 2: _np.dtype("f2"), 14: _BFLOAT16}
_PRODUCTS = {
    (0, 0, 68),
    (0, 0, 77),
    (1, 1, 70),
    (2, 0, 68),
    (2, 2, 68),
    (14, 0, 68),
}  # of A and B, of C, of the arithmetic


def _view_matrix(address, code, rows, columns, leading, write=False):
    """cuBLAS's view of memory, by columns."""
    dtype = _TYPES[code]
    assert leading >= rows and address % dtype.itemsize == 0
    memory = _machine.Memory.find_range(address, ((columns - 1) * leading + rows) * dtype.itemsize)
    memory.record_access(write)
    strides = dtype.itemsize, leading * dtype.itemsize
    return _np.ndarray((rows, columns), dtype, memory.bytes, address - memory.ptr, strides)


def _gemm(handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, computeType, algo):
    assert (handle, algo) == (get_cublas_handle(), -1) and {transa, transb} <= {0, 1} and min(m, n, k) > 0
    assert Atype == Btype and (Atype, Ctype, computeType) in _PRODUCTS
    _machine.current.counts["product"] += 1
    real = _TYPES[int(computeType == 70)]
    alpha, beta = (_np.ctypeslib.as_ctypes_type(real).from_address(address).value for address in (alpha, beta))
    a = (_view_matrix(A, Atype, k, m, lda).T if transa else _view_matrix(A, Atype, m, k, lda)).astype(real)
    b = (_view_matrix(B, Btype, n, k, ldb).T if transb else _view_matrix(B, Btype, k, n, ldb)).astype(real)
    if computeType == 77:
        a, b = (((part.view("u4") + 0x1000) & 0xFFFFE000).view("f4") for part in (a, b))
    c = _view_matrix(C, Ctype, m, n, ldc, write=True)
    with _np.errstate(all="ignore"):
        c[...] = alpha * (a @ b) + (beta * c if beta else 0)


def _gemm_strided_batched(*arguments):
    *leading, a, a_type, lda, a_stride, b, b_type, ldb, b_stride, beta = arguments[:16]
    c, c_type, ldc, c_stride, count, *trailing = arguments[16:]
    for index in range(count):
        offset = index * _TYPES[c_type].itemsize
        factors = a + offset * a_stride, a_type, lda, b + offset * b_stride, b_type, ldb
        _gemm(*leading, *factors, beta, c + offset * c_stride, c_type, ldc, *trailing)


cublas = _Namespace(gemmEx=_gemm, gemmStridedBatchedEx=_gemm_strided_batched)
runtime = _Namespace(
    CUDARuntimeError=_machine.CUDARuntimeError,
    getDevice=lambda: _require_initialized(_thread.device),
    getDeviceCount=lambda: _require_initialized(_machine.current.gpus),
    runtimeGetVersion=lambda: _machine.current.cuda_version,
    memoryTypeHost=1,
    pointerGetAttributes=lambda ptr: _Namespace(type=int(_machine.is_pinned(ptr))),
)
