"""Loading and launching kernels through the CUDA driver API, on raw addresses and streams of any array library."""

from __future__ import annotations

from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any, NamedTuple

from pylstm.engines.gpu.kernels import nvrtc
from pylstm.errors import DeviceError
from pylstm.support import cuda

_INVALID_CONTEXT = 201  # CUresult
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_SHARED_BYTES = 16, 75, 76, 97  # CUdevice_attribute
_MAX_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER_SIZE = 8, 14  # CUfunction_attribute
_MAX_PORTABLE_CLUSTER_SIZE = 8


class GpuProperties(NamedTuple):
    capability: tuple[int, int]
    multiprocessor_count: int
    max_shared_bytes: int  # of one block


class LaunchConfig(NamedTuple):
    thread_count: int  # of one block
    shared_bytes: int = 0
    cluster_size: int = 1
    cooperative: bool = False  # every block must be resident at once


class Gpu:
    """One GPU. It must be the calling thread's current device."""

    def __init__(self, driver: Any, index: int) -> None:
        self._driver, self._handle = driver, c_int()
        self.call_driver("cuInit", 0)
        self.call_driver("cuDeviceGet", byref(self._handle), index)
        attributes = _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT, _MAX_SHARED_BYTES
        major, minor, *limits = map(self._get_attribute, attributes)
        self.properties = GpuProperties((major, minor), *limits)

    def call_driver(self, name: str, *arguments: Any) -> None:
        function = getattr(self._driver, name)
        status = function(*arguments)
        if status == _INVALID_CONTEXT:  # the CUDA runtime binds its context to a new thread lazily
            context = c_void_p()
            self._driver.cuDevicePrimaryCtxRetain(byref(context), self._handle)
            self._driver.cuCtxSetCurrent(context)
            status = function(*arguments)
        if status:
            status_name = c_char_p()
            self._driver.cuGetErrorName(status, byref(status_name))
            raise DeviceError(f"{name} failed with {(status_name.value or b'').decode()} ({status}).")

    def is_capturing(self, stream: int) -> bool:
        """Whether `stream` is being captured into a CUDA graph."""
        capture_status = c_int()
        self.call_driver("cuStreamIsCapturing", c_void_p(stream), byref(capture_status))
        return bool(capture_status.value)

    def _get_attribute(self, attribute: int) -> int:
        value = c_int()
        self.call_driver("cuDeviceGetAttribute", byref(value), attribute, self._handle)
        return value.value


class Kernel:
    """The function `run_kernel` of `source`, which takes one struct. It stays loaded, since graphs may refer to it."""

    def __init__(self, gpu: Gpu, source: str, config: LaunchConfig) -> None:
        self._gpu, self._config, self._function = gpu, config, c_void_p()
        module = c_void_p()
        gpu.call_driver("cuModuleLoadData", byref(module), nvrtc.get_cubin(source, gpu.properties.capability))
        gpu.call_driver("cuModuleGetFunction", byref(self._function), module, b"run_kernel")
        gpu.call_driver("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, config.shared_bytes)
        if config.cluster_size > _MAX_PORTABLE_CLUSTER_SIZE:
            gpu.call_driver("cuFuncSetAttribute", self._function, _NON_PORTABLE_CLUSTER_SIZE, 1)

    def launch(self, grid: tuple[int, int], stream: int, arguments: bytes) -> None:
        """Queue the kernel. `arguments` is its packed struct."""
        config, parameters = self._config, byref(c_char_p(arguments))
        launch = self._function, *grid, 1, config.thread_count, 1, 1, config.shared_bytes, c_void_p(stream), parameters
        if config.cooperative:
            self._gpu.call_driver("cuLaunchCooperativeKernel", *launch)
        else:
            self._gpu.call_driver("cuLaunchKernel", *launch, None)


def get_gpu(index: int) -> Gpu:
    return _open_gpu(cuda.load_driver(), index)


_open_gpu = cache(Gpu)
load_kernel = cache(Kernel)
