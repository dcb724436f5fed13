"""The GPU engine needs a driver, CuPy and cuDNN. An error names what is missing and how to install it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pylstm.engines.gpu import installation
from pylstm.engines.gpu.installation import CUDA_VERSIONS_PER_MAJOR, get_cupy_advice
from pylstm.engines.gpu.library import format_version, load_library
from pylstm.errors import DeviceError
from pylstm.support import cuda

# cudaError_t values of a failed initialization.
_INITIALIZATION_ERROR, _INSUFFICIENT_DRIVER, _NO_DEVICE = 3, 35, 100

# CUDA 13.0 and cuDNN 9.11 dropped the GPUs before Turing.
_TURING, _CUDA_13, _CUDNN_9_11 = (7, 5), 13000, 91100
_OLDER_GPUS = "For this GPU, use an environment with CuPy for CUDA 12 and 'nvidia-cudnn-cu12<9.11'."
_AMPERE, _CUDNN_9_13 = (8, 0), 91300  # the first with bfloat16

_NO_DRIVER = (
    "No NVIDIA driver was found. Install one for CUDA 12 or later (https://www.nvidia.com/drivers); "
    "start a container with --gpus all."
)


def get_status() -> dict[str, str]:
    """Return the version of the driver, CuPy and cuDNN, or for each, "missing: " and how to install it."""
    probes: dict[str, Callable[[], str]] = {
        "driver": _describe_driver,
        "CuPy": lambda: import_cupy().__version__,
        "cuDNN": lambda: f"{format_version(load_library().version)} ({load_library().path})",
    }
    report = {}
    for name, probe in probes.items():
        try:
            report[name] = probe()
        except DeviceError as error:
            report[name] = f"missing: {error}"
    return report


def import_cupy() -> Any:
    try:
        cupy = cuda.get_cupy()
    except ImportError as error:
        reason = "is not installed" if error.name == cuda.MODULE else f"cannot be imported ({str(error).strip()})"
        raise DeviceError(f"CuPy {reason}. {get_cupy_advice()}") from None
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise DeviceError(f"CuPy must be version 14 or later, but it is {cupy.__version__}. {get_cupy_advice()}")
    return cupy


def resolve_device_index(index: int | None) -> int:
    """Return `index`, or the current device for None, after checking that the GPU runs CuPy's kernels."""
    try:
        cupy = import_cupy()
    except DeviceError as error:
        raise DeviceError(str(error) if installation.get_driver_version() else f"{_NO_DRIVER} {error}") from None
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
        index = runtime.getDevice() if index is None else index
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"{_explain_status(error.status)} CUDA reports: {error}") from None
    if index >= count:
        raise DeviceError(f"device is 'cuda:{index}', but CUDA sees {count} GPU{'s' * (count != 1)}, indexed from 0.")
    if runtime.runtimeGetVersion() >= _CUDA_13:
        _require_capability(index, _TURING, "CUDA 13", _OLDER_GPUS)
    _run_test_kernel(cupy, index)
    return index


def check_cudnn(version: int, index: int, dtype: np.dtype) -> None:
    """Raise unless this version of cuDNN can run `dtype` on GPU `index`."""
    if version >= _CUDNN_9_11:
        _require_capability(index, _TURING, f"cuDNN {format_version(version)}", _OLDER_GPUS)
    if dtype.name == "bfloat16" and version < _CUDNN_9_13:
        raise DeviceError(f"bfloat16 needs cuDNN 9.13 or later, but it is {format_version(version)}.")


def get_bfloat16_dtype(index: int) -> np.dtype:
    """Return the dtype, after checking that GPU `index` supports it."""
    import ml_dtypes

    _require_capability(index, _AMPERE, "bfloat16", "Try precision='float16'.")
    return np.dtype(ml_dtypes.bfloat16)


def _get_capability(index: int) -> tuple[int, int]:
    """GPU `index`'s compute capability, which CuPy gives as "90" for 9.0."""
    return divmod(int(cuda.get_cupy().cuda.Device(index).compute_capability), 10)


def _require_capability(index: int, minimum: tuple[int, int], subject: str, advice: str) -> None:
    if _get_capability(index) < minimum:
        required, actual = ("{}.{}".format(*version) for version in (minimum, _get_capability(index)))
        raise DeviceError(
            f"{subject} needs compute capability {required} or later, but cuda:{index} has {actual}. {advice}"
        )


@cache
def _run_test_kernel(cupy: Any, index: int) -> None:
    """CuPy compiles its kernels when they are first used, with parts of CUDA that its wheel does not include."""
    try:
        with cupy.cuda.Device(index):
            cupy.zeros(1, "float32").astype("float64")
        cupy.cuda.cublas  # noqa: B018  # this loads it, wherever it is installed, for cuDNN to find too
    except Exception as error:  # each missing part has its own type of error
        raise DeviceError(
            f"CuPy cannot run a kernel on cuda:{index}: {error}\nCuPy needs a GPU with free memory, cuBLAS, NVRTC and "
            f"the CUDA headers. {get_cupy_advice()}"
        ) from error


def _explain_status(code: int) -> str:
    version = installation.get_driver_version()
    if not version:
        return _NO_DRIVER
    major = version // CUDA_VERSIONS_PER_MAJOR
    return {
        _INITIALIZATION_ERROR: "CUDA cannot be used after a fork: start worker processes with the 'spawn' method.",
        _INSUFFICIENT_DRIVER: f"The NVIDIA driver supports CUDA {major}, too old for this CuPy. Update the driver, or "
        "use an environment whose CuPy and cuDNN are for its CUDA (12 or later).",
        _NO_DEVICE: "The NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    }.get(code, "The NVIDIA driver is not usable. Check nvidia-smi.")


def _describe_driver() -> str:
    version = installation.get_driver_version()
    if not version:
        raise DeviceError(_NO_DRIVER)
    major, remainder = divmod(version, CUDA_VERSIONS_PER_MAJOR)
    return f"for CUDA {major}.{remainder // 10}"
