"""One GPU, as the driver and the engines see it."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from pylstm.engines.gpu.kernels.launch import get_gpu
from pylstm.errors import DeviceError, InputError
from pylstm.support import cuda
from pylstm.support.arrays import HOST, Array, Device, is_tensor

# CuPy stages an upload in pinned memory, which it then keeps. Larger arrays go through the driver's own small buffer.
_PINNED_BYTES = 1 << 24

# cudaDataType, cublasComputeType_t and cublasGemmAlgo_t.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT32, _COMPUTE_FLOAT64, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1

# cuBLAS takes alpha and beta by address: 0 and 1, in float32 and in float64.
_SCALARS = np.arange(2, dtype=np.float32), np.arange(2, dtype=np.float64)
_SCALAR_ADDRESSES = [(scalars.ctypes.data, scalars[1:].ctypes.data) for scalars in _SCALARS]


class GpuDevice(Device):
    def __init__(self, index: int, tf32: bool) -> None:
        self.index, self.tf32, self.name, self.xp = index, tf32, f"cuda:{index}", cuda.get_cupy()
        self.gpu, self._cupy_device, self._process_id = get_gpu(index), self.xp.cuda.Device(index), os.getpid()

    def use_context(self, example: object = None) -> AbstractContextManager[Any]:
        if os.getpid() != self._process_id:
            raise DeviceError(
                f"This model was loaded on {self.name} before a fork, and CUDA cannot be used after one. "
                "Start worker processes with the 'spawn' method."
            )
        first_item: Any = example[0] if isinstance(example, list | tuple) and example else example
        return self._use_torch_stream() if is_tensor(first_item) and first_item.is_cuda else self._cupy_device

    @contextmanager
    def _use_torch_stream(self) -> Iterator[None]:
        """DLPack orders the work of two streams, but not the reuse of memory by two pools. One stream orders both."""
        with self._cupy_device:
            address = sys.modules["torch"].cuda.current_stream(self.index).cuda_stream
            if address == self.xp.cuda.get_current_stream().ptr:  # CuPy reports a per-thread default stream as 2
                yield
            else:
                with cuda.use_stream(address or cuda.LEGACY_STREAM):  # torch's 0 is never a per-thread stream
                    yield

    def check_device(self, array: Array, name: str) -> None:
        if not isinstance(array, np.ndarray) and array.size and array.device.id != self.index:
            raise InputError(
                f"{name} is on cuda:{array.device.id}, but this model runs on {self.name}. Copy it there, or load "
                f"the model with device='cuda:{array.device.id}'."
            )

    def to_device(self, array: Array, dtype: np.dtype) -> Array:
        if not isinstance(array, np.ndarray):
            if array.dtype != dtype and "V" in (array.dtype.kind, dtype.kind):
                array = array.astype(np.float32, copy=False)  # the one type that CuPy's bfloat16 is sure to convert to
            return array.astype(dtype, order="C", copy=False)
        return self._upload_array(HOST.to_device(array, dtype))

    def _upload_array(self, host_array: np.ndarray) -> Array:
        if host_array.nbytes <= _PINNED_BYTES:
            uploaded = self.xp.array(host_array, order="C")  # on unified memory, `asarray` may not copy
        else:
            uploaded = self.xp.empty(host_array.shape, host_array.dtype)
            uploaded.set(host_array)
        runtime = self.xp.cuda.runtime
        if host_array.size and runtime.pointerGetAttributes(host_array.ctypes.data).type == runtime.memoryTypeHost:
            # Pinned memory is read asynchronously, without staging, and the caller may reuse it once this returns.
            self.xp.cuda.get_current_stream().synchronize()
        return uploaded

    def upload_weights(self, array: np.ndarray, dtype: np.dtype) -> Array:
        with self.allocate_unpooled(array.shape, dtype) as uploaded:
            uploaded.set(HOST.to_device(array, dtype))
        return uploaded

    @contextmanager
    def allocate_unpooled(self, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[Array]:
        """Yield an array to fill in this block. After it, any thread may read the array on any stream.

        It is outside CuPy's pool, which could reuse it on this stream while another was still reading.
        """
        with self.xp.cuda.using_allocator(None):
            array = self._allocate_or_evict(shape, dtype)
        yield array
        self.xp.cuda.get_current_stream().synchronize()

    def _allocate_or_evict(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """CuPy's pool caches freed blocks, and releases them only when one of its own allocations fails."""
        error_class = self.xp.cuda.runtime.CUDARuntimeError
        with suppress(error_class):
            return self.xp.empty(shape, dtype)
        self.xp.get_default_memory_pool().free_all_blocks()
        try:
            return self.xp.empty(shape, dtype)
        except error_class as error:
            size = math.prod(shape) * dtype.itemsize
            raise DeviceError(
                f"{self.name} cannot allocate {size:,} more bytes for weights. CUDA reports: {error}"
            ) from None

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> Array:
        """As on the host, but through cuBLAS directly, since `@` would obey CUPY_TF32.

        The matrices may be 16-bit, column slices or torch tensors, and a and b may be transposed.
        """
        (row_count, inner_size), column_count = a.shape, b.shape[1]
        (a_transposed, *a_matrix), (b_transposed, *b_matrix), (_, *out_matrix) = map(_describe_matrix, (a, b, out))
        compute_type, zero, one = self._get_arithmetic(out)
        cupy_cuda = self.xp.cuda
        # cuBLAS is column-major, so this computes out.T = b.T @ a.T.
        cupy_cuda.cublas.gemmEx(
            *(cupy_cuda.get_cublas_handle(), b_transposed, a_transposed, column_count, row_count, inner_size),
            *(one, *b_matrix, *a_matrix, one if add else zero, *out_matrix, compute_type, _DEFAULT_ALGORITHM),
        )
        return out

    def batched_matmul(self, a: Array, b: Array) -> Array:
        (batch, M, K), N = a.shape, b.shape[2]
        if 0 in (batch, M, K, N):
            return self.xp.zeros((batch, M, N), a.dtype)
        a, b, out = self.to_device(a, a.dtype), self.to_device(b, b.dtype), self.xp.empty((batch, M, N), a.dtype)
        data_type, (compute_type, zero, one) = _get_data_type(a.dtype), self._get_arithmetic(out)
        self.xp.cuda.cublas.gemmStridedBatchedEx(
            *(self.xp.cuda.get_cublas_handle(), 0, 0, N, M, K, one),
            *(b.data.ptr, data_type, N, K * N, a.data.ptr, data_type, K, M * K),
            *(zero, out.data.ptr, data_type, N, M * N, batch, compute_type, _DEFAULT_ALGORITHM),
        )
        return out

    def _get_arithmetic(self, out: Array) -> tuple[int, int, int]:
        """Return the cublasComputeType_t for a result, and the addresses of 0 and 1 in that type."""
        is_double = out.itemsize == 8
        compute_type = _COMPUTE_FLOAT64 if is_double else _COMPUTE_TF32 if self.tf32 else _COMPUTE_FLOAT32
        zero, one = _SCALAR_ADDRESSES[is_double]
        return compute_type, zero, one


def _describe_matrix(matrix: Array) -> tuple[int, int, int, int]:
    """Return whether it is stored transposed, its address, its cudaDataType and its leading dimension."""
    row_count, column_count = matrix.shape
    if is_tensor(matrix):
        address, (row_stride, column_stride) = matrix.data_ptr(), matrix.stride()
    else:
        itemsize, strides = matrix.itemsize, matrix.strides
        address, row_stride, column_stride = matrix.data.ptr, strides[0] // itemsize, strides[1] // itemsize
    if column_stride == 1 or column_count == 1:
        return 0, address, _get_data_type(matrix.dtype), row_stride if row_count > 1 else column_count
    return 1, address, _get_data_type(matrix.dtype), column_stride


@cache
def _get_data_type(dtype: Any) -> int:
    return _DATA_TYPES[str(dtype).removeprefix("torch.")]
