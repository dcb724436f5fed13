"""CuPy's ndarray. It refuses what CuPy refuses, and also what CuPy would silently get wrong."""

import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.gpu.double import machine
from tests.gpu.double.machine import Memory

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class ndarray:
    __slots__ = "_host", "_memory"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float):
        dtype, shape = np.dtype(dtype), (shape,) if np.ndim(shape) == 0 else tuple(shape)
        if not dtype.isnative or (dtype.char not in "?bhilqBHILQefdFD" and dtype != BFLOAT16):
            raise ValueError(f"Unsupported dtype {dtype}")
        self._memory = Memory(math.prod(shape) * dtype.itemsize)
        self._host = np.ndarray(shape, dtype, self._memory.bytes)

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    T = property(lambda self: make_view(self, self._host.T))
    data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data if len(self._memory.bytes) else 0))
    device = property(lambda self: SimpleNamespace(id=self._memory.device))

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._host.flags.c_contiguous, f_contiguous=self._host.flags.f_contiguous)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[k] for k in range(len(self)))

    def __repr__(self):
        return f"<double of CuPy's {self._host!r}>"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def get(self):
        previous_device, machine.thread.device = machine.thread.device, self._memory.device
        try:
            self._memory.record_access()
            machine.get_queue().synchronize()
        finally:
            machine.thread.device = previous_device
        return self._host.copy()

    def tolist(self):
        return self.get().tolist()

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a numpy.ndarray of the same dtype can be set to a cupy.ndarray")
        if arr.shape != self.shape or not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise ValueError("Shape mismatch, or the array is not contiguous")
        machine.record_upload(arr)
        get_writable(self)[...] = arr

    def fill(self, value):
        if np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        get_writable(self)[...] = read_operand(value)

    def view(self, dtype=None):
        return make_view(self, self._host.view(dtype or self.dtype))

    def transpose(self, *axes):
        return make_view(self, self._host.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return make_view(self, self._host.swapaxes(axis1, axis2))

    def reshape(self, *shape):
        result = self._host.reshape(*shape)
        if self.size and not np.may_share_memory(result, self._host):
            return self.copy().reshape(*shape)
        return make_view(self, result)

    def astype(self, dtype, order="K", copy=True):
        if not copy and dtype == self.dtype and (order == "K" or self._host.flags[order]):
            return self
        with np.errstate(all="ignore"):
            return make_result(read_operand(self).astype(dtype, order))

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        return self._reduce_values(np.sum, out, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis=None, dtype=None, out=None, keepdims=False):
        return self._reduce_values(np.mean, out, axis=axis, dtype=dtype, keepdims=keepdims)

    def max(self, axis=None, out=None, keepdims=False):
        return self._reduce_values(np.max, out, axis=axis, keepdims=keepdims)

    def min(self, axis=None, out=None, keepdims=False):
        return self._reduce_values(np.min, out, axis=axis, keepdims=keepdims)

    def any(self, axis=None, out=None, keepdims=False):
        return self._reduce_values(np.any, out, axis=axis, keepdims=keepdims)

    def all(self, axis=None, out=None, keepdims=False):
        return self._reduce_values(np.all, out, axis=axis, keepdims=keepdims)

    def cumsum(self, axis=None, dtype=None, out=None):
        return self._reduce_values(np.cumsum, out, axis=axis, dtype=dtype)

    def _reduce_values(self, function, out, **options):
        """The result is an array even if it has no axes, as in CuPy."""
        return make_elementwise(lambda values: function(values, **options))(self, out=out)

    def take(self, indices, axis=None):
        machine.current.counts["take"] += 1
        return make_result(
            read_operand(self).take(_read_index(indices), axis)
        )  # CuPy would wrap an index that is out of range

    def __getitem__(self, key):
        key, fancy = _read_key(key)
        machine.current.counts["take"] += fancy
        return make_result(np.ascontiguousarray(read_operand(self)[key])) if fancy else make_view(self, self._host[key])

    def __setitem__(self, key, value):
        key, fancy = _read_key(key)
        machine.current.counts["scatter"] += fancy
        if not isinstance(value, ndarray) and not fancy:
            return make_view(self, self._host[key]).fill(value)
        if isinstance(value, ndarray) and np.shares_memory(self._host if fancy else self._host[key], value._host):
            if fancy or self._host[key].__array_interface__ != value._host.__array_interface__:
                raise machine.record_fault("An assignment overlaps its source, which CuPy does not always notice.")
        source = read_operand(value) if isinstance(value, ndarray) else value
        with np.errstate(all="ignore"):
            get_writable(self)[key] = source

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return make_elementwise(ufunc)(*inputs, **options) if method == "__call__" else NotImplemented

    def __neg__(self):
        return make_elementwise(np.negative)(self)

    def __invert__(self):
        return make_elementwise(np.invert)(self)


def make_view(array, host):
    view = object.__new__(ndarray)
    view._host, view._memory = host, array._memory
    return view


def make_result(host):
    """A new array with these values and, as in CuPy, in the same order of axes."""
    host = np.asarray(host)
    axes = sorted(range(host.ndim), key=lambda axis: 0 if host.flags.c_contiguous else -abs(host.strides[axis]))
    array = ndarray([host.shape[axis] for axis in axes], host.dtype)
    array._host = array._host.transpose(np.argsort(axes))
    get_writable(array)[...] = host
    return array


def read_operand(value):
    """An operand's values. CuPy takes its own arrays and scalars."""
    if isinstance(value, ndarray):
        value._memory.record_access()
        return value._host
    if isinstance(value, int | float | np.generic):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def get_writable(array):
    array._memory.record_access(write=True)
    return array._host


def make_elementwise(function):
    def apply_function(*operands, out=None):
        machine.current.counts["elementwise"] += 1
        with np.errstate(all="ignore"):
            values = function(*map(read_operand, operands))
            if out is None:
                return make_result(values)
            np.copyto(get_writable(out), values)
            return out

    return apply_function


def _read_index(index):
    """CuPy uploads a host index by itself. A boolean one makes it wait for the count."""
    if not isinstance(index, ndarray):
        machine.current.counts["upload"] += 1
    host = read_operand(index) if isinstance(index, ndarray) else np.asarray(index)
    if host.dtype == bool:
        machine.get_queue().synchronize()
    return host


def _read_key(key):
    parts = key if isinstance(key, tuple) else (key,)
    arrays = [isinstance(part, ndarray | np.ndarray | list) for part in parts]
    parts = tuple(_read_index(part) if is_array else part for part, is_array in zip(parts, arrays, strict=True))
    return parts if any(part is ... for part in parts) else (*parts, ...), any(arrays)  # never a scalar, as in CuPy


def _add_operators(name, function, arithmetic):
    apply = make_elementwise(function)
    setattr(ndarray, f"__{name}__", lambda self, other: apply(self, other))
    if arithmetic:
        setattr(ndarray, f"__r{name}__", lambda self, other: apply(other, self))
        setattr(ndarray, f"__i{name}__", lambda self, other: apply(self, other, out=self))


for _name, _function in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}.items():
    _add_operators(_name, _function, arithmetic=True)
for _name, _function in {"and": np.bitwise_and, "or": np.bitwise_or, "pow": np.power}.items():
    _add_operators(_name, _function, arithmetic=True)
for _name, _function in {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}.items():
    _add_operators(_name, _function, arithmetic=False)
for _name, _function in {"eq": np.equal, "ne": np.not_equal}.items():
    _add_operators(_name, _function, arithmetic=False)
