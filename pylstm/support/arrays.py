"""Conversion of NumPy, CuPy and torch inputs, and of results back to the input's array type."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.support import cuda

type Array = Any  # a NumPy or a CuPy array
_SCALAR_TYPES = frozenset({float, int, bool})


class Device:
    """The device that holds an engine's arrays. This class is the host; the GPU is a subclass."""

    name = "cpu"
    xp: Any = np

    def use_context(self, example: object = None) -> AbstractContextManager[Any]:
        """The context in which to allocate and run. If the input `example` is a CUDA tensor, it uses torch's stream."""
        return nullcontext()

    def check_device(self, array: Array, name: str) -> None:
        """Raise InputError if the argument `name` is on a device that this one cannot read."""
        if not isinstance(array, np.ndarray):
            raise InputError(
                f"{name} is on the GPU, but this model runs on the CPU. Load the model with device='cuda', "
                f"or copy {name} to the host."
            )

    def to_device(self, array: Array, dtype: np.dtype) -> Array:
        """`array` on this device, as aligned, contiguous `dtype`. It is copied only if necessary."""
        if is_contiguous_aligned(array, dtype):
            return array
        with np.errstate(all="ignore"):  # what overflows becomes infinite, and saturates
            return np.array(array, dtype, order="C")

    def upload_weights(self, array: np.ndarray, dtype: np.dtype) -> Array:
        """Like `to_device`, for weights: the result is safe to read from any thread and any CUDA stream."""
        return self.to_device(array, dtype)

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> Array:
        """Write `a @ b` to `out`, or add it. All three are contiguous matrices."""
        return np.add(out, a @ b, out=out) if add else np.matmul(a, b, out=out)

    def batched_matmul(self, a: Array, b: Array) -> Array:
        """Return `a @ b` for (B, M, K) and (B, K, N) arrays of float32 or float64, with any strides."""
        return a @ b


HOST = Device()


def is_contiguous_aligned(array: Array, dtype: np.dtype) -> bool:
    """Whether native code can read `array` in place as contiguous `dtype` on the host."""
    return isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned


def is_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is a floating-point type of NumPy or ml_dtypes."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name.startswith(("bfloat", "float")))


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "ndim") and hasattr(value, "shape")


def get_namespace(array: Array) -> Any:
    """The module of `array`: `numpy` or `cupy`."""
    return cuda.get_cupy() if cuda.is_cupy_array(array) else np


def as_array(value: Any, name: str) -> Array:
    """`value` as a NumPy or CuPy array of real numbers on its current device, without a copy if possible."""
    if type(value) is np.ndarray or cuda.is_cupy_array(value):
        array = value
    elif is_tensor(value):
        array = _from_torch(value, name)
    elif _has_masked_entries(value):
        raise InputError(f"{name} is a masked array with masked entries. Fill them; mask= skips whole steps.")
    elif _is_pandas(value):
        array = _from_pandas(value, name)
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} must be an array of numbers, but it cannot be read as one: {error}") from None
    if array.dtype.kind not in "fiub" and not is_float(array.dtype):
        raise InputError(f"{name} must hold real numbers, but it is a {type(value).__name__} of dtype {array.dtype}.")
    return array


def to_host(value: Any, name: str) -> np.ndarray:
    """`value` as a NumPy array of real numbers, copied from the GPU if it is there."""
    return _copy_to_host(as_array(value.detach().cpu() if is_tensor(value) and value.is_cuda else value, name))


def get_result_converter(example: object) -> Callable[[Array], Any]:
    """The function that converts a result to the array type of `example`."""
    if is_tensor(example):
        return _to_torch if example.is_cuda else lambda array: _to_torch(_copy_to_host(array))  # type: ignore[attr-defined]
    return (lambda array: array) if cuda.is_cupy_array(example) else _copy_to_host


def _copy_to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def _has_masked_entries(value: Any) -> bool:
    """Whether `value` has masked entries at any depth of a list, where `np.asarray` would drop the mask."""
    masked_module = sys.modules.get("numpy.ma")
    if masked_module is None or not isinstance(value, list | tuple):
        return (
            masked_module is not None
            and isinstance(value, masked_module.MaskedArray)
            and masked_module.is_masked(value)
        )
    return not _SCALAR_TYPES.issuperset(map(type, value)) and any(map(_has_masked_entries, value))


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        value, pandas.DataFrame | pandas.Series | pandas.api.extensions.ExtensionArray
    )


def _from_pandas(table: Any, name: str) -> np.ndarray:
    """Columns may be boolean or nullable, and differ in type. NaN in a plain float column is a number."""
    frame = sys.modules["pandas"].DataFrame(table)
    dtypes = []
    for k, (label, dtype) in enumerate(frame.dtypes.items()):
        description = f"{name}'s column {label!r}" if table.ndim == 2 else name
        if dtype.kind not in "fiub":
            raise InputError(f"{description} must hold real numbers, but it is of dtype {dtype}.")
        if not isinstance(dtype, np.dtype) and (missing := frame.iloc[:, k].isna().to_numpy()).any():
            raise InputError(f"{description} has a missing value in row {missing.argmax()}. Fill it, or drop the row.")
        dtypes.append(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))
    return frame.to_numpy(np.result_type(bool, *dtypes)).reshape(table.shape)


def _from_torch(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"{name} must be dense, on the CPU or a CUDA GPU, but is {tensor.layout} on {tensor.device}.")
    if tensor.is_complex() or tensor.is_quantized:
        raise InputError(f"{name} must hold real numbers, but it is a tensor of {tensor.dtype}.")
    tensor = tensor.detach().resolve_neg()
    convert = cuda.from_torch if tensor.is_cuda else torch.Tensor.numpy
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type, so it is converted as int16 and viewed again
        import ml_dtypes

        return convert(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    return convert(tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor)


def _to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if not array.size and cuda.is_cupy_array(array):  # it has no address, from which DLPack could tell its device
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=f"cuda:{array.device.id}")
    convert = torch.from_numpy if isinstance(array, np.ndarray) else torch.from_dlpack
    if array.dtype.itemsize == 2 and array.dtype != np.float16:
        return convert(array.view(np.int16)).view(torch.bfloat16)
    return convert(array)
