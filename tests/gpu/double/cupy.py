"""A double of CuPy 14. Add a name only after reading CuPy's own source for it.

test_doubles.py compares every public name and signature with real CuPy. There is no `@` or `matmul` on purpose:
they obey CUPY_TF32, so the product must not use them.
"""

import builtins as _builtins
from types import SimpleNamespace as _Namespace

import numpy as _np

from tests.gpu.double import array as _array
from tests.gpu.double import cuda  # noqa: F401
from tests.gpu.double import machine as _machine
from tests.gpu.double.array import ndarray

__version__ = "14.2.0"

_ELEMENTWISE = (
    "abs add clip exp expm1 isinf isnan log log1p logical_and maximum minimum multiply sign sqrt tanh trunc where"
)
globals().update({name: _array.make_elementwise(getattr(_np, name)) for name in _ELEMENTWISE.split()})


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def full(shape, fill_value, dtype=None):
    result = ndarray(shape, dtype or _np.asarray(fill_value).dtype)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def empty_like(prototype, dtype=None):
    return ndarray(prototype.shape, dtype or prototype.dtype)


def zeros_like(a, dtype=None):
    return zeros(a.shape, dtype or a.dtype)


def arange(start, stop=None, step=1, dtype=None):
    return _array.make_result(_np.arange(start, stop, step, dtype))


def broadcast_to(array, shape):
    return _array.make_view(array, _np.broadcast_to(array._host, shape))


def repeat(a, repeats, axis=None):
    return _array.make_result(_np.repeat(_array.read_operand(a), repeats, axis))


def sort(a, axis=-1):
    return _array.make_result(_np.sort(_array.read_operand(a), axis))


def asarray(a, dtype=None, order=None):
    """An upload is queued, so the host does not wait. Fortran order is kept."""
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, order or "K", copy=False)
    host = _np.asarray(a, dtype)
    _machine.record_upload(host)
    return _array.make_result(host.astype(host.dtype.newbyteorder("="), order or ("F" if host.flags.fnc else "C")))


def array(obj, dtype=None, order="K"):
    result = asarray(obj, dtype, None if order == "K" else order)
    return result.copy("K") if result is obj else result


def ascontiguousarray(a, dtype=None):
    return a.astype(dtype or a.dtype, "C", copy=False)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else _np.asarray(a)


def get_default_memory_pool():
    def free_all_blocks():
        if _machine.current.full == "pool":
            _machine.current.full = None

    return _Namespace(free_all_blocks=free_all_blocks)


def from_dlpack(array):
    raise TypeError("CPU arrays cannot be directly imported to CuPy.")


def concatenate(tup, axis=0):
    return _join_arrays(_np.concatenate, tup, axis)


def stack(tup, axis=0):
    return _join_arrays(_np.stack, tup, axis)


def may_share_memory(a, b):
    return a._memory is b._memory and _np.may_share_memory(a._host, b._host)


def _join_arrays(function, parts, axis):
    if not _builtins.all(isinstance(part, ndarray) for part in parts):
        raise TypeError("Only cupy arrays can be concatenated")
    return _array.make_result(_np.ascontiguousarray(function([_array.read_operand(part) for part in parts], axis)))


def _as_strided(x, shape=None, strides=None):
    """Unlike CuPy's, it refuses a view that leaves the allocation."""
    offset = x._host.ctypes.data - x._memory.ptr
    return _array.make_view(x, _np.ndarray(shape or x.shape, x.dtype, x._memory.bytes, offset, strides or x.strides))


lib = _Namespace(stride_tricks=_Namespace(as_strided=_as_strided))
